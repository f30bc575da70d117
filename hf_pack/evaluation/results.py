"""What evaluation keeps of each example, how the pieces of a split one are joined, and the file of predictions."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch.utils._pytree import tree_map, tree_map_only

from hf_pack.core.example import IGNORE, Example
from hf_pack.core.traits import Traits
from hf_pack.data.files.export import TEXT_FORMATS, replacing, write_rows
from hf_pack.evaluation.generation import Texts
from hf_pack.objectives.objective import NLL

FORMAT_VERSION = 1  # columns after the first five may be added without a new one
ROWS_AT_A_TIME = 1024


@dataclass(frozen=True)
class LogitOptions:
    """Which logits are wanted. The default is none."""

    logits: bool = False
    supervised_only: bool = False
    top_k: int | None = None
    dtype: torch.dtype = torch.float32
    preprocess: Callable[..., object] | None = None
    predicted: bool = False  # the most likely class at each target, or everywhere if there are no labels

    def rows(self, pieces: list[Example], traits: Traits) -> int:
        """Positions whose logits are kept, of one example."""
        if traits.pooled:
            return 1
        if self.supervised_only and pieces[0].labels is not None and not traits.head_kind.labels_are_positions:
            return sum(piece.targets for piece in pieces)
        if (positions := pieces[-1].positions) is not None:
            return int(positions[-1]) + 1
        return sum(sum(traits.output_lengths(piece)) for piece in pieces)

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
    positions: np.ndarray | None = None  # of a window's tokens in the whole text
    span_scores: torch.Tensor | None = None  # [positions, 2], of a window on a question's context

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


def rejoined(results: Iterable[Result], join_windows: Callable[[list[Result]], Result]) -> Iterator[Result]:
    """One result per row of the dataset, as if a split example had run whole."""
    for _, group in groupby(results, key=lambda result: result.index):
        pieces = list(group)
        yield end_to_end(pieces) if pieces[0].span_scores is None else join_windows(pieces)


def end_to_end(pieces: list[Result]) -> Result:
    """Of the tokens that several pieces have, as an encoder's opening and closing ones, the first is kept."""
    if len(pieces) == 1:
        return pieces[0]
    first = pieces[0]
    values: dict[str, Any] = {
        name: np.concatenate([getattr(piece, name) for piece in pieces])
        for name in ("input_ids", "labels", "predicted", "expected", "positions")
        if getattr(first, name) is not None
    }
    logits = first.logits if first.logits is None else tree_map(_joined, *(piece.logits for piece in pieces))
    if (positions := values.pop("positions", None)) is not None:
        kept = np.unique(positions, return_index=True)[1]
        values = {name: array[kept] if len(array) == len(positions) else array for name, array in values.items()}
        logits = tree_map_only(
            torch.Tensor, lambda rows: rows[:, kept] if rows.shape[1:2] == positions.shape else rows, logits
        )
    return replace(first, logits=logits, positions=None, **values, **sums_of(pieces))


def sums_of(pieces: list[Result]) -> dict[str, Any]:
    names = {name for piece in pieces for name in piece.metrics}
    metrics = {name: sum(piece.metrics.get(name, 0.0) for piece in pieces) for name in names}
    return {name: sum(getattr(piece, name) for piece in pieces) for name in ("count", "loss")} | {"metrics": metrics}


def _joined(*pieces: torch.Tensor) -> torch.Tensor:
    return torch.cat(pieces, dim=int(pieces[0].ndim > 1 and all(len(piece) == 1 for piece in pieces)))


def write_predictions(
    results: Iterator[Result], path: Path, whole_example: bool, with_metrics: bool, texts: Texts | None
) -> None:
    values = pa.list_(pa.float32() if whole_example else pa.int64())
    head = list(islice(results, 1))
    names = list(head[0].mean_metrics) if head and with_metrics else []
    results = chain(head, results)
    schema = pa.schema(
        {"index": pa.int64(), "loss": pa.float64(), "targets": pa.int64(), "predictions": values, "labels": values}
        | dict.fromkeys(names, pa.float64())
        | dict.fromkeys(("text", "reference") if texts else (), pa.string()),
        metadata={"hf_pack.predictions.version": str(FORMAT_VERSION)},
    )

    def flat(array: np.ndarray | None) -> np.ndarray | None:
        return None if array is None else array.reshape(-1).astype(np.float32 if whole_example else np.int64)

    def row(result: Result) -> dict[str, object]:
        text = (texts.text(result.index), texts.reference(result.index)) if texts else ()
        numbers = result.index, result.mean_loss, round(result.count), flat(result.predicted), flat(result.expected)
        return dict(zip(schema.names, (*numbers, *map(result.mean_metrics.get, names), *text), strict=True))

    if path.suffix.lower() in TEXT_FORMATS:
        write_rows(map(row, results), path)
        return
    with replacing(path) as partial, pq.ParquetWriter(partial, schema) as writer:
        while chunk := list(map(row, islice(results, ROWS_AT_A_TIME))):
            writer.write_table(pa.Table.from_pylist(chunk, schema))


def refuse_other_formats(path: Path) -> None:
    if path.suffix.lower() not in ("", ".parquet", ".pq", *TEXT_FORMATS):
        formats = ", ".join(TEXT_FORMATS)
        raise ValueError(f"Predictions are not written as {path.suffix}. End the name in .parquet or {formats}.")
