"""A language model's loss on a padded batch, from chunks of logits at the targets.

JOINED The forward of a model around packed backbones. It keeps padding out of the loss, and chunks the head.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves
from transformers.loss.loss_utils import LOSS_MAPPING

from hf_pack.compat.backbone import CACHES, PaddedBackbone
from hf_pack.compat.calls import Rows, has_values
from hf_pack.core.example import IGNORE, Example, TokenSequence
from hf_pack.core.modes import Patch, is_running, lock_of, patched, running
from hf_pack.core.pack import Pack, on_device
from hf_pack.core.traits import Traits
from hf_pack.model import families, fusing
from hf_pack.model.head import Head, Split, cross_entropy, default_chunk_tokens, map_chunks
from hf_pack.model.inputs import Call
from hf_pack.model.inspection import evaluating, is_sharded
from hf_pack.model.runner import Runner
from hf_pack.model.verification.baseline import off_zero, without_randomness
from hf_pack.training.forward import Deferred, Installed, PackOutput

_FOR_THE_BACKBONE = {
    "input_ids",
    "attention_mask",
    "token_type_ids",
    "position_ids",
    "use_cache",
    "output_hidden_states",
}
_FOR_THE_DECODER = {"decoder_input_ids", "decoder_attention_mask"}


class _Habits(NamedTuple):
    """Of the stock loss. A script was tuned with them, so they are kept."""

    shifts: bool
    uses_count: bool  # it divides by `num_items_in_batch`


@dataclass
class ChunkedLoss:
    runner: Runner
    traits: Traits
    logits_are_read: bool = False  # then they are computed with the loss, and not a second time

    def __call__(self, given: dict[str, Any]) -> PackOutput | None:
        """None where the stock head and loss have to run."""
        inputs, model = dict(given), self.runner.model
        labels, items = inputs.pop("labels"), inputs.pop("num_items_in_batch", None)
        as_dict = inputs.pop("return_dict", getattr(model.config, "return_dict", True))
        if vars(model).get("_loss_function") not in (None, *LOSS_MAPPING.values()):
            return None
        if self.logits_are_read or not as_dict or not has_values(labels) or labels.ndim != 2:
            return None
        if {name for name, value in inputs.items() if value is not False} - _FOR_THE_BACKBONE - _FOR_THE_DECODER:
            return None
        device, pack = inputs["input_ids"].device, Pack([Example({"": TokenSequence(np.zeros(1))})])
        call = Call(model, self.runner.stock, self.traits, pack, {"input_ids": inputs["input_ids"]})
        if call.routes or call.inventory.shards:
            return None
        traits, report = self.runner.verified(device, announces=False)
        if not (report.exact and report.strategy.split_head) or (habits := self._habits) is None:
            return None
        targets = labels.cpu().numpy()
        targets = np.pad(targets[:, 1:], ((0, 0), (0, 1)), constant_values=IGNORE) if habits.shifts else targets
        if not len(positions := np.flatnonzero(targets != IGNORE)):
            return None
        if self.traits.has_decoder and "decoder_input_ids" not in inputs:
            inputs["decoder_input_ids"] = families.decoder_inputs(model, labels)

        split = Split(call.inventory, self.runner.stock)
        hidden, output = split.encode(inputs)
        patches = fusing.fused_forms(model.get_output_embeddings()) if report.strategy.fused else []  # type: ignore[operator]
        head, flat = Head(split, call.head_arguments, patches, call.result(output)), hidden.flatten(0, 1)
        wanted, rows = on_device(targets.ravel()[positions], flat.device), flat[on_device(positions, flat.device)]

        def losses(chunk: torch.Tensor, span: slice) -> torch.Tensor:
            logits = head(chunk)
            return cross_entropy(logits, wanted[span].to(logits.device))

        def logits() -> torch.Tensor:
            self.logits_are_read = True
            return head(flat).unflatten(0, hidden.shape[:2])

        ones = torch.ones(len(rows), device=rows.device)
        total = map_chunks(losses, rows, default_chunk_tokens(device.type, traits.outputs), ones).sum()
        count = items if items is not None and habits.uses_count else len(rows)
        loss = total / (count.to(total.device) if isinstance(count, torch.Tensor) else count)
        return PackOutput(loss=loss, **{**output, "logits": Deferred(logits, hidden, head)})

    @cached_property
    def _habits(self) -> _Habits | None:
        model = self.runner.model
        device = next(model.parameters()).device
        ids = (torch.arange(5, 12, device=device) % (self.traits.vocab_size or 12))[None]
        counted = {"num_items_in_batch": torch.tensor(100, device=device)}
        with running(), evaluating(model, device):
            try:
                output = self.runner.stock(input_ids=ids, labels=ids, **counted)
            except TypeError:
                output = self.runner.stock(input_ids=ids, labels=ids)
        torch.clear_autocast_cache()
        logits, loss = output["logits"][0].float(), output["loss"]
        gaps = {}
        for shifts in (False, True):
            each = F.cross_entropy(
                logits[: len(logits) - shifts], ids[0, int(shifts) :].to(logits.device), reduction="none"
            )
            for uses_count, value in ((False, each.mean()), (True, each.sum() / 100)):
                gaps[_Habits(shifts, uses_count)] = abs(float(value) / float(loss) - 1)
        closest = min(gaps, key=gaps.__getitem__)
        return closest if gaps[closest] <= max(1e-4, 2 * torch.finfo(loss.dtype).eps) else None


HIDDEN_SCORE = -1e4  # of a padded position, as the start or the end of a span


class PaddedModel(Installed):
    def __init__(self, runner: Runner, backbones: list[PaddedBackbone], traits: Traits | None) -> None:
        """`traits` are None unless transformers wrote the head, so that it is known to leave padding alone."""
        super().__init__(runner)
        self.enabled, self._backbones, self._traits = True, backbones, traits
        self._tried = traits is not None
        language = traits is not None and not (traits.classifies or traits.pooled or traits.headless)
        self._chunked = ChunkedLoss(runner, traits) if traits is not None and language else None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            output = self._uncompiled(args, kwargs) if self.enabled else None
            return self.runner.stock(*args, **kwargs) if output is None else output
        if not self.enabled or is_running() or torch.jit.is_tracing():
            return self.runner.stock(*args, **kwargs)
        with lock_of(self.runner.model):
            return self._padded(args, kwargs)

    @torch.compiler.disable
    def _uncompiled(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """None where there is no padding to keep out of the head, which can then be compiled as it stands."""
        given = self.named(args, kwargs)
        rows = Rows.of(given.get("input_ids"), given.get("attention_mask"))
        if self._tried and (self._traits is None or rows is None or not rows.padded):
            return None
        with lock_of(self.runner.model), self._backbones_set(compiles=True):
            return self._padded(args, kwargs)

    def _padded(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        stock, traits = self.runner.stock, self._traits
        if not self._tried and not is_sharded(self.runner.model):
            return self._with_a_trial(args, kwargs)
        given = self.named(args, kwargs) if traits is not None else {}
        labelled = any(name in given for name in ("labels", "start_positions"))
        if traits is None or any(name in given for name in CACHES) or not (labelled or traits.spans):
            return stock(*args, **kwargs)
        if (rows := Rows.of(given.get("input_ids"), given.get("attention_mask"))) is None:
            return stock(*args, **kwargs)
        if traits.spans:
            return self._spans(given, rows)
        if rows.padded and not (traits.pooled or traits.has_decoder) and has_values(given["labels"]):
            given = _without_first_labels(given, rows) if traits.causal else given
            targets = given["labels"].cpu().numpy() != IGNORE
            if (targets[:, 1:] & ~rows.real[:, :-1] if traits.causal else targets & ~rows.real).any():
                self._backbones[0].fall_back("its labels make targets of padding; set those to -100")
                with self._backbones_set(enabled=False):
                    return stock(*args, **kwargs)
        output = self._chunked(given) if self._chunked is not None and torch.is_grad_enabled() else None
        return stock(**given) if output is None else output

    def _spans(self, given: dict[str, Any], rows: Rows) -> Any:
        """A span's softmax covers its example's own tokens. The stock one covers the padding too."""
        if not rows.padded:
            return self.runner.stock(**given)
        positions = [given.pop(f"{end}_positions", None) for end in ("start", "end")]
        output = self.runner.stock(**given | {"return_dict": True})
        real = on_device(rows.real, output["start_logits"].device)
        scores = {name: output[name].masked_fill(~real, HIDDEN_SCORE) for name in ("start_logits", "end_logits")}
        if positions[0] is not None and positions[1] is not None:
            losses = [_span_loss(logits, at, real) for logits, at in zip(scores.values(), positions, strict=True)]
            scores["loss"] = (losses[0] + losses[1]) / 2
        output = type(output)(**{**output, **scores})
        return output if given.get("return_dict", True) else output.to_tuple()

    def _with_a_trial(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """At the first padded batch: if other values at padded positions change its outputs, it stays stock."""
        model, stock, seen, results = self.runner.model, self.runner.stock, list[Rows](), []
        fresh = partial(_copied, _copied(args))  # a forward may edit a dict that it is given
        before = sum(backbone.padded_calls for backbone in self._backbones)
        output = stock(*args, **kwargs)
        if sum(backbone.padded_calls for backbone in self._backbones) == before:
            return output
        self._tried, device = True, next(model.parameters()).device
        for disturbs in (False, True):
            settings = patched(off_zero(model) + without_randomness(model))
            with evaluating(model, device), settings, self._backbones_set(seen=seen, disturbs=disturbs):
                leaves = tree_leaves(_plain(stock(*fresh(), **kwargs)))
            results.append([_at_real_positions(leaf, seen) for leaf in leaves if has_values(leaf)])
        torch.clear_autocast_cache()
        if all(map(partial(torch.allclose, rtol=1e-3, atol=1e-5, equal_nan=True), *results)):
            return output
        self._backbones[0].fall_back("its outputs depend on the hidden states of padding")
        for backbone in self._backbones:
            backbone.enabled = False
        return stock(*fresh(), **kwargs)

    @contextmanager
    def _backbones_set(self, **values: Any) -> Iterator[None]:
        with patched(Patch(backbone, *pair) for backbone in self._backbones for pair in values.items()):
            yield


def _without_first_labels(given: dict[str, Any], rows: Rows) -> dict[str, Any]:
    """Alone, an example's first token is no target. After left padding, the stock model predicts it from a pad."""
    labels = given["labels"]
    if not rows.starts.any():
        return given
    first = on_device(np.arange(labels.shape[1]) == rows.starts[:, None], labels.device)
    edited, items = labels.masked_fill(first, IGNORE), given.get("num_items_in_batch")
    if items is not None and int(items) in (int((labels[:, start:] != IGNORE).sum()) for start in (0, 1)):
        given = given | {"num_items_in_batch": items - (labels != edited)[:, 1:].sum()}  # it counted this batch alone
    return given | {"labels": edited}


def _span_loss(logits: torch.Tensor, positions: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
    positions = positions.to(logits.device).reshape(-1).clamp(min=0)
    inside = (positions < real.shape[1]) & real.gather(1, positions.clamp(max=real.shape[1] - 1)[:, None])[:, 0]
    return F.cross_entropy(logits.float(), positions.where(inside, IGNORE), ignore_index=IGNORE)


def _copied(args: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(copy(value) if isinstance(value, Mapping) else value for value in args)


def _plain(value: Any) -> Any:
    """With every kind of mapping as a dict, such as a tokenizer's `BatchEncoding`."""
    if isinstance(value, Mapping):
        return {name: _plain(item) for name, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, tuple | list) else value


def _at_real_positions(values: torch.Tensor, seen: list[Rows]) -> torch.Tensor:
    for rows in seen:
        if values.shape[:2] == rows.real.shape or values.shape[:1] == (rows.real.size,):
            return values.reshape(rows.real.size, -1)[on_device(rows.real.ravel(), values.device)].float()
    return values.float()
