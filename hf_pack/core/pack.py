"""A pack: examples end to end in one row. Its boundaries stay on the host, so that no pass has to ask the device.

input_ids     [  11, 12, 13,   21, 22,    0]
sequence_id   [   0,  0,  0,    1,  1,   -1]     -1: filler, only under `pad_to_multiple_of`
position_ids  [   0,  1,  2,    0,  1,    0]
labels        [-100, 12, 13, -100, 22, -100]
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any, Final, NamedTuple

import numpy as np
import torch
from torch.overrides import get_default_nowrap_functions
from torch.utils._pytree import tree_leaves

from hf_pack.core.example import DECODER, Example, TokenSequence
from hf_pack.core.memory import MemoryPlan
from hf_pack.core.pictures import Picture
from hf_pack.core.traits import Traits, span_of

STRAY_PACK = (
    "A pack's input_ids were embedded outside a packed call, where its examples would mix. For a second model, use "
    "PackingTrainer(teacher=...), or prepare it once with DataCollatorForPacking(model=that_model). A pack cannot be "
    "passed as inputs_embeds, as prompt tuning does. Use LoRA instead of that, and input_ids.plain() to look the ids "
    "up in a table of your own."
)


class Sharing(NamedTuple):
    """A pack in which each distinct prefix is computed once.

    examples   [7, 8, 9]  [7, 8, 5, 6]
    kept       [0, 1, 2, 5, 6]            positions of the pack that are computed
    source     [0, 1, 2, 0, 1, 3, 4]      for each position of the pack, the computed one that stands for it
    queries    (3, 2)                     computed positions per example: always its last ones
    """

    kept: np.ndarray
    source: np.ndarray
    queries: tuple[int, ...]


class Carried(NamedTuple):
    """Lets the passes of a batch hand on what a tower has made of their pictures."""

    keys: Sequence[Collection[bytes]]  # of each pass's pictures
    held: dict[Any, dict[bytes, Any]]  # for each model
    number: int = 0  # of this pass

    def last_use(self, key: bytes, in_a_row: bool) -> int:
        later = range(self.number, len(self.keys))
        if in_a_row:
            return next((at - 1 for at in later if key not in self.keys[at]), later[-1])
        return next(at for at in reversed(later) if key in self.keys[at])


class RunOptions(NamedTuple):
    """How a pack is to be run. They travel with it, as a user's module hands on nothing but the pack."""

    chunk_tokens: int | None = None  # positions per application of the head
    memory_plan: MemoryPlan | None = None
    pass_tokens: int | None = None  # the loss sees the pack whole, and the backbone takes it in passes of this size
    pools_only: bool = False  # of those passes, nothing but the pooled vectors is kept
    padded: bool = False  # the model is called as a stock Trainer calls it, for the sake of a hook
    targets_only: bool = False  # nobody reads the outputs at other positions
    router_slopes: torch.Tensor | None = None  # of the whole update, times its weight; None: the pack is its own batch
    dry_run: bool = False  # the examples are made up: nothing is compiled for them, and no objective remembers them
    announces: bool = True  # a slower path is warned of; off where a trainer's summary says it
    carried: Carried | None = None


USUAL = RunOptions()


# Not a dataclass: FSDP rebuilds dataclasses that it finds among a call's arguments.
class Pack:
    """The examples of one row. It travels in the batch under the key `pack`, and never changes."""

    def __init__(
        self,
        examples: Sequence[Example],
        *,
        filler: int = 0,
        sharing: Sharing | None = None,
        dummy: bool = False,
        options: RunOptions = USUAL,
    ) -> None:
        named = [pair for example in examples for pair in example.input_sequences.items()]
        self.examples: Final = tuple(examples)
        self.filler: Final = filler
        self.sharing: Final = sharing
        self.dummy: Final = dummy  # run only to keep this rank in step; counts for nothing
        self.options: Final = options
        self.names: Final = tuple(name for name, _ in named)
        self.sequences: Final[tuple[TokenSequence, ...]] = tuple(sequence for _, sequence in named)
        self.lengths: Final = tuple(map(len, self.sequences))
        self.tokens: Final = 0 if dummy else sum(example.tokens for example in examples)
        self.targets: Final = 0 if dummy else sum(example.targets for example in examples)

    def replace(self, **changes: Any) -> "Pack":
        """A pack with other values for these arguments of the constructor."""
        given = {name: vars(self)[name] for name in ("examples", "filler", "sharing", "dummy", "options")}
        return Pack(**given | changes)

    def __len__(self) -> int:
        return len(self.examples)

    def __repr__(self) -> str:
        return f"Pack({len(self)} examples, {self.tokens} tokens)"

    @property
    def computed_tokens(self) -> int:
        return self.tokens if self.sharing is None else len(self.sharing.kept)

    @property
    def pictures(self) -> list[Picture]:
        return [picture for sequence in self.sequences for picture in sequence.pictures]

    @property
    def weights(self) -> np.ndarray:
        return np.array([example.weight for example in self.examples])

    @property
    def owners(self) -> np.ndarray:
        """For each sequence, the position of its example."""
        return np.repeat(np.arange(len(self)), [len(example.input_sequences) for example in self.examples])

    @property
    def column_names(self) -> list[str]:
        holders: list[Example | TokenSequence] = [*self.examples, *self.sequences]
        return list({name: None for holder in holders for name in holder.columns})

    def to(self, *args: Any, **kwargs: Any) -> "Pack":
        """Stays on the host. Here so that `{k: v.to(device) for k, v in batch.items()}` works."""
        return self

    cuda = cpu = to


class PackedIds(torch.Tensor):
    """`input_ids` that remember their pack.

    A script that calls `model(input_ids=batch["input_ids"])` would otherwise leave the boundaries behind and train on
    mixed examples. Whatever integers are made of them keep the pack, as long as they span more than one sequence. So
    they reach a prepared model with it, and any other model's embedding with an error.
    """

    pack: Pack
    guarded: bool  # not for a custom module, which may well have an embedding of its own

    @staticmethod
    def wrap(ids: torch.Tensor, pack: Pack, guarded: bool = True) -> Any:
        if type(ids) is not torch.Tensor:  # a fake one, while memory is counted
            return ids
        tagged = ids.as_subclass(PackedIds)
        tagged.pack, tagged.guarded = pack, guarded
        return tagged

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
            ids = next((leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, PackedIds)), None)
            if func in get_default_nowrap_functions():  # such as `_base`, whose tagged view would have one again
                return result
            if ids is None or not isinstance(result, torch.Tensor):
                return result if ids is None or type(result) is not tuple else tuple(map(ids._if_spanning, result))
            indexes = func is torch.Tensor.__getitem__ and args[1] is ids and result.ndim > ids.ndim
            if (func is torch.nn.functional.embedding or indexes) and ids.guarded and ids._spans(ids):
                raise ValueError(STRAY_PACK)
            return ids._if_spanning(result)

    def _spans(self, values: torch.Tensor) -> bool:
        return values.ndim > 0 and values.shape[-1] > max(self.pack.lengths)

    def _if_spanning(self, result: Any) -> Any:
        is_ids = isinstance(result, torch.Tensor) and result.dtype in (torch.int32, torch.int64)
        return self._tag(result) if is_ids and self._spans(result) else result

    def _tag(self, ids: torch.Tensor) -> "PackedIds":
        return self.wrap(ids, self.pack, self.guarded)

    def plain(self) -> torch.Tensor:
        return self.as_subclass(torch.Tensor)

    def to(self, *args: Any, **kwargs: Any) -> "PackedIds":
        return self._tag(self.plain().to(*args, **kwargs))

    def cuda(self, *args: Any, **kwargs: Any) -> "PackedIds":
        return self._tag(self.plain().cuda(*args, **kwargs))

    def pin_memory(self, *args: Any, **kwargs: Any) -> "PackedIds":
        return self._tag(self.plain().pin_memory(*args, **kwargs))

    def __deepcopy__(self, memo: dict[int, Any]) -> "PackedIds":
        return self._tag(self.plain().clone())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return PackedIds.wrap, (self.plain(), self.pack, self.guarded)


class Batch(dict[str, Any]):
    """A collated pack. It needs no `attention_mask`, but answers a script that looks one up."""

    def replace(self, **changes: Any) -> "Batch":
        """The same tensors, with a pack that has these changes."""
        pack, ids = self["pack"].replace(**changes), self.get("input_ids")
        batch = Batch(self, pack=pack)
        if isinstance(ids, PackedIds):
            batch["input_ids"] = PackedIds.wrap(ids.plain(), pack, ids.guarded)
        return batch

    def __missing__(self, key: str) -> torch.Tensor:
        if key != "attention_mask" or "sequence_id" not in self:
            raise KeyError(key)
        mask = (self["sequence_id"] >= 0).long()
        return PackedIds.wrap(mask, self["pack"], guarded=False) if "pack" in self else mask


def starts_of(lengths: Sequence[int] | np.ndarray) -> np.ndarray:
    """[3, 2, 4] -> [0, 3, 5]"""
    return np.cumsum(lengths, dtype=np.int64) - np.asarray(lengths, dtype=np.int64)


def positions_of(lengths: Sequence[int] | np.ndarray) -> np.ndarray:
    """[3, 2] -> [0, 1, 2, 0, 1]"""
    return np.arange(np.sum(lengths, dtype=np.int64)) - np.repeat(starts_of(lengths), lengths)


def on_device(values: np.ndarray | torch.Tensor, device: torch.device) -> torch.Tensor:
    """`values` as a tensor on `device`. On CUDA the host does not wait for the work that is queued there.

    Elsewhere it does: only pinned memory is kept alive until a copy has read it.
    """
    tensor = torch.from_numpy(np.ascontiguousarray(values)) if isinstance(values, np.ndarray) else values
    if device.type == "cuda" and tensor.is_cpu and tensor.layout is torch.strided:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


class Values(list[Any]):
    """A column that makes no tensor. Like a pack, it can be moved with the rest of its batch and stays where it is."""

    def to(self, *args: Any, **kwargs: Any) -> "Values":
        return self

    cuda = cpu = to


def row_tensors(pack: Pack, traits: Traits) -> dict[str, torch.Tensor]:
    def row(values: np.ndarray, filler: int) -> torch.Tensor:
        return torch.from_numpy(np.append(values, np.full(pack.filler, filler)).astype(np.int64, copy=False))[None]

    ids = np.concatenate([sequence.input_ids for sequence in pack.sequences])
    first_position = 0 if traits.position_pad_id is None else traits.position_pad_id + 1
    tensors = {
        "input_ids": row(ids, padding_id(traits)),
        "sequence_id": row(np.repeat(pack.owners, pack.lengths), -1),
        "position_ids": row(_position_ids(ids, pack.lengths, traits.position_pad_id), first_position),
    }
    if any(sequence.token_type_ids is not None for sequence in pack.sequences):
        usual = text_type(traits)
        tensors["token_type_ids"] = row(np.concatenate([one.types_or(usual) for one in pack.sequences]), usual)
    if (labels := pack_labels(pack)) is not None:
        tensors |= traits.head_kind.label_tensors(labels, pack.examples, pack.filler)
    return tensors


def pack_labels(pack: Pack) -> np.ndarray | None:
    """The examples' own labels, stacked; or their sequences' targets, end to end and without filler."""
    stacked = [example.label for example in pack.examples if example.label is not None]
    parts = [
        [sequence.target_labels for sequence in example.sequences.values() if sequence.labels is not None]
        for example in pack.examples
    ]
    unlabelled = [
        example for example, found in zip(pack.examples, parts, strict=True) if example.label is None and not found
    ]
    if len(unlabelled) == len(pack):
        return None
    if unlabelled:
        raise ValueError(f"Example {unlabelled[0].index} has no labels, while others do. Label all examples or none.")
    if len({label.shape for label in stacked}) > 1:
        raise ValueError("The labels differ in shape from one example to the next. Give each the same shape.")
    return np.stack(stacked) if stacked else np.concatenate([labels for found in parts for labels in found])


def span_ends(pack: Pack) -> np.ndarray:
    """[examples, 2]: where each span starts and ends within its example, or IGNORE."""
    return np.array([span_of(sequence) for sequence in pack.sequences])


def with_labels(pack: Pack, labels: np.ndarray, traits: Traits) -> Pack:
    """The pack as it would be had it been collated with the `labels` that a script has put in its batch."""
    collated = pack_labels(pack)
    lengths = [length for example in pack.examples for length in traits.output_lengths(example)]
    labels = labels if traits.pooled else labels.reshape(-1)[: sum(lengths)]
    if collated is not None and collated.dtype == labels.dtype and np.array_equal(collated, labels):
        return pack
    if len(labels) != (len(pack) if traits.pooled else sum(lengths)):
        raise ValueError(f"{len(labels)} labels do not fit {pack}. Keep the shape of the batch's labels.")
    pieces: Iterator[np.ndarray] = iter(labels if traits.pooled else np.split(labels, np.cumsum(lengths)[:-1]))

    def relabelled(example: Example) -> Example:
        if traits.pooled:
            return replace(example, label=np.asarray(next(pieces)))
        names = [DECODER] if traits.has_decoder else list(example.sequences)
        edited = {name: replace(example.sequences[name], labels=next(pieces)) for name in names}
        return replace(example, sequences=example.sequences | edited)

    return pack.replace(examples=[relabelled(example) for example in pack.examples])


def column_of(pack: Pack, name: str) -> torch.Tensor | Values:
    """[tokens] for a column with a value per token, [examples, ...] for other numbers, and else a list."""
    aligned = [sequence.columns.get(name) for sequence in pack.sequences]
    if all(values is not None for values in aligned):
        return torch.from_numpy(np.concatenate([sequence.columns[name] for sequence in pack.sequences]))
    if any(values is not None for values in aligned):
        return Values(example.columns.get(name, values) for example, values in zip(pack.examples, aligned, strict=True))
    values = Values(example.columns.get(name) for example in pack.examples)
    try:
        array = np.array([value.tolist() if isinstance(value, torch.Tensor) else value for value in values])
    except ValueError:  # of different lengths
        return values
    if array.dtype.kind not in "biuf":
        return values
    return torch.from_numpy(array.astype(np.float32) if array.dtype.kind == "f" else array)


def padding_id(traits: Traits) -> int:
    """Padding is never attended to and never a target, so a model without a pad token can use any id."""
    return traits.pad_id if traits.pad_id is not None and 0 <= traits.pad_id < (traits.vocab_size or np.inf) else 0


def text_type(traits: Traits) -> int:
    """The token type of padding, and of a sequence that was given none."""
    return 0 if traits.sight is None else traits.sight.text_type


def _position_ids(ids: np.ndarray, lengths: tuple[int, ...], pad_id: int | None) -> np.ndarray:
    if pad_id is None:
        return positions_of(lengths)
    counts = ids != pad_id  # as in RoBERTa, a pad token inside a text sits at `pad_id` and is not counted
    running = np.cumsum(counts)
    before = (running - counts)[starts_of(lengths)]
    return (running - np.repeat(before, lengths)) * counts + pad_id
