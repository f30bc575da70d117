"""What evaluation keeps of each example."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map

from hf_pack.core.example import IGNORE, Example
from hf_pack.core.traits import Traits
from hf_pack.objectives.objective import NLL


@dataclass(frozen=True)
class Keep:
    """Which logits are wanted. The default is none."""

    logits: bool = False
    supervised_only: bool = False
    top_k: int | None = None
    dtype: torch.dtype = torch.float32
    preprocess: Callable[[Any, Any], Any] | None = None
    predicted: bool = False  # the most likely class at each target, or everywhere if there are no labels

    def rows(self, example: Example, traits: Traits) -> int:
        """Positions whose logits are kept."""
        supervised = self.supervised_only and example.labels is not None
        return 1 if traits.pooled else example.targets if supervised else sum(traits.output_lengths(example))

    def bytes_per_row(self, width: int) -> int:
        return min(self.top_k, width) * (self.dtype.itemsize + 8) if self.top_k else width * self.dtype.itemsize

    def labels(self, example: Example) -> np.ndarray | None:
        """As the dataset has them; or, beside supervised logits only, the target of each row."""
        if example.labels is None or example.label is not None or not self.supervised_only:
            return example.labels
        targets = np.concatenate([sequence.target_labels for sequence in example.sequences.values()])
        return targets[targets != IGNORE]


@dataclass
class Result:
    index: int
    input_ids: np.ndarray
    labels: np.ndarray | None
    weight: float = 1.0
    count: float = 0  # what the objective divides by: usually the targets
    loss: float = 0.0  # summed over them
    metrics: dict[str, float] = field(default_factory=dict)  # the objective's, summed likewise
    predicted: np.ndarray | None = None  # a class per position, or a pooling head's logits
    expected: np.ndarray | None = None  # what `predicted` is compared with
    two_labels: bool = False  # `labels` are a span's ends, which the stock Trainer hands out as two arrays
    logits: Any = None  # CPU tensors with a leading axis of 1, perhaps nested

    @property
    def mean_loss(self) -> float | None:
        return self.loss / self.count if self.count else None

    @property
    def mean_metrics(self) -> dict[str, float]:
        return {name: value / self.count for name, value in self.metrics.items() if self.count and name != NLL}


@dataclass(frozen=True)
class Prediction:
    """One example. `logits` is [positions, vocabulary] or [outputs], on the CPU; under `eval_top_k`, (values, ids)."""

    index: int
    logits: Any
    loss: float | None  # the mean over its targets; None if it has none
    labels: np.ndarray | None
    metrics: dict[str, float] = field(default_factory=dict)  # the objective's, such as a pair's rewards


def rejoined(results: Iterable[Result]) -> Iterator[Result]:
    """One result per row of the dataset: the pieces of a split example are put end to end again."""
    for _, group in groupby(results, key=lambda result: result.index):
        first, *others = pieces = list(group)
        if not others:
            yield first
            continue
        arrays: dict[str, Any] = {
            name: np.concatenate([getattr(piece, name) for piece in pieces])
            for name in ("input_ids", "labels", "predicted", "expected")
            if getattr(first, name) is not None
        }
        sums: dict[str, Any] = {name: sum(getattr(piece, name) for piece in pieces) for name in ("count", "loss")}
        names = {name for piece in pieces for name in piece.metrics}
        sums["metrics"] = {name: sum(piece.metrics.get(name, 0.0) for piece in pieces) for name in names}
        logits = first.logits if first.logits is None else tree_map(_joined, *(piece.logits for piece in pieces))
        yield replace(first, logits=logits, **arrays, **sums)


def _joined(*pieces: torch.Tensor) -> torch.Tensor:
    return torch.cat(pieces, dim=int(pieces[0].ndim > 1 and all(len(piece) == 1 for piece in pieces)))
