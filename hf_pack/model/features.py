"""What a tower makes of a pack's pictures, computed once for each, and how a call of the model is given that.

The tower runs first, as it is. The model's own forward then finds `get_image_features` answered already, with a row for
each placeholder that it was given, and does the rest itself.

Passes that have a picture in common hand its features on. A frozen tower's are kept until their last use. A trained
tower's go from one pass to the next only, which would hold their activations anyway: the earlier passes collect a
gradient, and the last takes it through the tower with its own.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import wraps
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from hf_pack.core.example import TokenSequence
from hf_pack.core.pack import Carried, on_device, starts_of
from hf_pack.core.patches import Forward, Patch, as_now, override
from hf_pack.core.pictures import GRID, VALUES, Picture, Pixels, Sight, joined
from hf_pack.model import towers
from hf_pack.model.parallel import Parallel

TOKENS_AT_A_TIME = {"cpu": 1, "other": 1024}  # of one call of the tower. A CPU is fastest on one picture.
_DEEP = "deepstack_features"  # Qwen3-VL adds these to the states of its first layers


class Seen(NamedTuple):
    """Of one picture."""

    rows: torch.Tensor  # [tokens, 1 + deep layers, D]
    grid: torch.Tensor | None
    kind: type[ModelOutput]  # what the tower returns
    axes: tuple[int, ...]  # of each of its features there; 0 for a list with a tensor per picture
    collector: torch.Tensor | None = None  # stands for trained `rows` in earlier passes


@dataclass
class Features:
    model: PreTrainedModel
    seen: Mapping[bytes, Seen]
    zero: torch.Tensor | None = None  # from calls that only kept this rank's tower in step

    def shown(self, sequences: Sequence[TokenSequence], kept: np.ndarray | None = None) -> tuple[Pixels, list[Patch]]:
        """Arguments and patches for a call on these sequences, of whose tokens it may have `kept` some."""
        backbone = self.model.base_model
        patches = [] if self.zero is None else [override(self.model.get_input_embeddings(), _plus, self.zero)]
        starts = dict(zip(self.seen, starts_of([len(seen.rows) for seen in self.seen.values()]), strict=True))
        index = np.concatenate([_rows_of(sequence, starts) for sequence in sequences])
        index = index if kept is None else index[kept]
        if not len(index := index[index >= 0]):
            return {}, patches
        first, rows = next(iter(self.seen.values())), torch.cat([seen.rows for seen in self.seen.values()])
        layers = rows.index_select(0, on_device(index, rows.device)).unbind(1)

        @wraps(backbone.get_image_features)  # `generate` reads its signature
        def answer(*_: object, **__: object) -> ModelOutput:
            pooled, *deep = map(_shaped, layers, first.axes)
            return first.kind(pooler_output=pooled, **{_DEEP: deep} if _DEEP in dir(first.kind) else {})

        arguments = {VALUES: rows.new_zeros(0)}
        if first.grid is not None:
            arguments[GRID] = on_device(
                torch.cat([grid for one in sequences for grid in self._grids(one)]), rows.device
            )
        return arguments, [*patches, Patch(backbone, "get_image_features", answer)]

    def offsets(self, sequences: Sequence[TokenSequence]) -> np.ndarray | None:
        """[tokens, 3]: how far the model's rotary positions are from the plain ones. None if it has only those."""
        if not any(seen.grid is not None for seen in self.seen.values()):
            return None
        parts = [np.zeros((len(sequence), 3), np.int64) for sequence in sequences]
        for part, sequence in zip(parts, sequences, strict=True):
            if sequence.pictures:
                ids, types = (torch.tensor(values)[None] for values in (sequence.input_ids, sequence.token_type_ids))
                given = {"mm_token_type_ids": types, GRID: torch.cat(self._grids(sequence))}
                part += self.model.base_model.get_rope_index(ids, **given)[0][-3:, 0].T.numpy()
                part -= np.arange(len(part))[:, None]
        return np.concatenate(parts)

    def _grids(self, sequence: TokenSequence) -> list[torch.Tensor]:
        grids = (self.seen[picture.key].grid for picture in sequence.pictures)
        return [grid for grid in grids if grid is not None]


def features_of(
    model: PreTrainedModel,
    sight: Sight,
    sequences: Iterable[TokenSequence],
    device: torch.device,
    *,
    carried: Carried | None = None,
    recomputes: bool = False,
) -> Features:
    """If it `recomputes`, a trained tower keeps nothing for backward but its input."""
    parallel, learns = Parallel.of(model), torch.is_grad_enabled() and towers.learns(model)
    pictures = {picture.key: picture for sequence in sequences for picture in sequence.pictures}
    if carried is None or (learns and not parallel.can_retry):
        carried = Carried([pictures.keys()], {})
    held = carried.held.setdefault(model, {})
    last_use = {key: carried.last_use(key, in_a_row=learns) for key in pictures}
    seen: dict[bytes, Seen] = {key: held.pop(key) for key in pictures if key in held}
    chunks = list(_chunks([picture for key, picture in pictures.items() if key not in seen], last_use, device))
    zeros = []
    with torch.set_grad_enabled(learns):
        for chunk in parallel.even_out(chunks, list):
            parts = [picture.pixels() for picture in chunk] or [towers.sample_pixels(sight, model.config)]
            whole = encoded(model, joined(parts), device, recomputes and learns)
            zeros += [] if chunk or not learns else [whole.rows[:0].sum()]
            seen |= _of_each(whole, chunk, parts) if chunk else {}
    for key, one in seen.items():
        if last_use[key] > carried.number:
            if learns and one.collector is None:
                one = one._replace(collector=one.rows.detach().requires_grad_())
            held[key], seen[key] = one, one if one.collector is None else one._replace(rows=one.collector)
        elif one.collector is not None and one.collector.grad is not None:
            one.rows.register_hook(one.collector.grad.add)
    return Features(model, seen, torch.stack(zeros).sum() if zeros else None)


def encoded(model: PreTrainedModel, pixels: Pixels, device: torch.device, recomputes: bool = False) -> Seen:
    """One call of the tower. The rows of its pictures are end to end."""
    given, forms = {name: on_device(values, device) for name, values in pixels.items()}, list[Any]()
    settings = as_now(model.base_model) if recomputes else None

    def rows(*_: torch.Tensor) -> torch.Tensor:
        output = model.base_model.get_image_features(**given, return_dict=True)
        layers = [output.pooler_output, *(output.get(_DEEP) or ())]
        forms[:] = type(output), tuple(getattr(layer, "ndim", 0) for layer in layers)
        flat = ([layer] if isinstance(layer, torch.Tensor) else layer for layer in layers)
        return torch.stack([torch.cat([part.flatten(0, -2) for part in parts]) for parts in flat], 1)

    if settings is None:
        return Seen(rows(), pixels.get(GRID), *forms)
    found = checkpoint(rows, given[VALUES], use_reentrant=False, context_fn=lambda: (settings(), settings()))
    return Seen(found, pixels.get(GRID), *forms)


def probe_features(model: PreTrainedModel, sight: Sight, device: torch.device, most: int) -> Features:
    """Of two pictures of at `most` so many tokens. The tower runs once: the second is the first, reversed."""
    ((pixels, tokens),) = sight.split(towers.sample_pixels(sight, model.config), 0)
    seen = encoded(model, pixels, device)
    if len(seen.rows) != tokens:
        raise ValueError(f"its tower makes {len(seen.rows)} tokens of a picture, where its config says {tokens}")
    rows = seen.rows[:most], -seen.rows[:most].flip(0)
    return Features(model, {bytes([at + 1] * 16): seen._replace(rows=part) for at, part in enumerate(rows)})


def as_leaves(features: Features) -> Features:
    """With rows that collect the gradient which the tower would get."""
    seen = {key: one._replace(rows=one.rows.detach().requires_grad_()) for key, one in features.seen.items()}
    return replace(features, seen=seen)


def _chunks(pictures: list[Picture], last_use: dict[bytes, int], device: torch.device) -> Iterator[list[Picture]]:
    """Pictures that share a call of the tower also share its backward, and so their last pass."""
    most, chunk = TOKENS_AT_A_TIME.get(device.type, TOKENS_AT_A_TIME["other"]), list[Picture]()
    for picture in sorted(pictures, key=lambda picture: last_use[picture.key]):
        is_full = sum(one.tokens for one in chunk) + picture.tokens > most
        if chunk and (is_full or last_use[chunk[0].key] != last_use[picture.key]):
            yield chunk
            chunk = []
        chunk.append(picture)
    yield from [chunk] if chunk else []


def _of_each(whole: Seen, pictures: list[Picture], parts: list[Pixels]) -> dict[bytes, Seen]:
    if len(whole.rows) != (tokens := sum(counts := [picture.tokens for picture in pictures])):
        raise ValueError(
            f"The model makes {len(whole.rows):,} tokens of images that have {tokens:,} placeholders. Use the model's "
            "own processor."
        )
    grids = (part[GRID].cpu() if GRID in part else None for part in parts)
    each = zip(pictures, whole.rows.split(counts), grids, strict=True)
    return {picture.key: whole._replace(rows=rows, grid=grid) for picture, rows, grid in each}


def _rows_of(sequence: TokenSequence, starts: Mapping[bytes, int]) -> np.ndarray:
    """For each token, its row among the features, or -1."""
    if sequence.picture_rows is None:
        return np.full(len(sequence), -1)
    rows = [starts[picture.key] + np.arange(picture.tokens) for picture in sequence.pictures]
    return np.concatenate([*rows, [-1]])[sequence.picture_rows]


def _shaped(rows: torch.Tensor, axes: int) -> torch.Tensor | list[torch.Tensor]:
    return rows.view(*[1] * (axes - 2), *rows.shape) if axes else [rows]


def _plus(forward: Forward, zero: torch.Tensor, /, *args: Any, **kwargs: Any) -> torch.Tensor:
    vectors = forward(*args, **kwargs)
    return vectors + zero.to(vectors)
