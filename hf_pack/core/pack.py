"""A pack's boundaries, held on the host so that a forward pass never has to ask the device for them.

input_ids     [  11, 12, 13,   21, 22,    0]
sequence_id   [   0,  0,  0,    1,  1,   -1]     -1: filler, only under `pad_to_multiple_of`
position_ids  [   0,  1,  2,    0,  1,    0]
labels        [-100, 12, 13, -100, 22, -100]
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from hf_pack.core.example import Example, Task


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


# Not a dataclass: FSDP rebuilds dataclasses that it finds among a call's arguments.
class Pack:
    """The examples of one row. It travels in the batch under the key `pack`."""

    def __init__(
        self,
        examples: Sequence[Example],
        task: Task,
        *,
        filler: int = 0,
        sharing: Sharing | None = None,
        chunk_tokens: int | None = None,
        weightless: bool = False,
    ) -> None:
        self.examples = tuple(examples)
        self.task = task
        self.filler = filler
        self.sharing = sharing
        self.chunk_tokens = chunk_tokens
        self.weightless = weightless  # run only to keep this rank in step; counts for nothing
        self.lengths = tuple(n for example in examples for n in example.parts.values() or [len(example.input_ids)])
        self.tokens = 0 if weightless else sum(example.tokens(task) for example in examples)
        self.targets = 0 if weightless else sum(example.targets(task) for example in examples)

    def __len__(self) -> int:
        return len(self.examples)

    def __repr__(self) -> str:
        return f"Pack({len(self)} examples, {self.tokens} tokens)"

    @property
    def output_lengths(self) -> tuple[int, ...]:
        """Rows of logits that each example has."""
        return self.lengths if self.task is Task.FEATURES else tuple(own.outputs(self.task) for own in self.examples)

    @property
    def computed_tokens(self) -> int:
        return self.tokens if self.sharing is None else len(self.sharing.kept)

    def to(self, *args: Any, **kwargs: Any) -> "Pack":
        """Stays on the host. Here so that `{k: v.to(device) for k, v in batch.items()}` works."""
        return self

    cuda = cpu = to


class PackedIds(torch.Tensor):
    """`input_ids` that remember their pack.

    A script that calls `model(input_ids=batch["input_ids"])` would otherwise leave the boundaries behind and train on
    mixed examples. Moving the tensor keeps the pack; every other operation gives a plain tensor.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    pack: Pack

    @staticmethod
    def wrap(ids: torch.Tensor, pack: Pack) -> Any:
        if type(ids) is not torch.Tensor:  # a fake one, while memory is counted
            return ids
        tagged = ids.as_subclass(PackedIds)
        tagged.pack = pack
        return tagged

    def plain(self) -> torch.Tensor:
        return self.as_subclass(torch.Tensor)

    def to(self, *args: Any, **kwargs: Any) -> "PackedIds":
        return self.wrap(self.plain().to(*args, **kwargs), self.pack)

    def cuda(self, *args: Any, **kwargs: Any) -> "PackedIds":
        return self.wrap(self.plain().cuda(*args, **kwargs), self.pack)

    def pin_memory(self, *args: Any, **kwargs: Any) -> "PackedIds":
        return self.wrap(self.plain().pin_memory(*args, **kwargs), self.pack)

    def __deepcopy__(self, memo: dict[int, Any]) -> "PackedIds":
        return self.wrap(self.plain().clone(), self.pack)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return PackedIds.wrap, (self.plain(), self.pack)


class Batch(dict[str, Any]):
    """A collated pack. It needs no `attention_mask`, but answers a script that looks one up."""

    def __missing__(self, key: str) -> torch.Tensor:
        if key != "attention_mask" or "sequence_id" not in self:
            raise KeyError(key)
        return (self["sequence_id"] >= 0).long()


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
