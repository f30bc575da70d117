"""Results turned into what the stock Trainer hands to `compute_metrics` and returns from `predict`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from itertools import islice
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten
from transformers import EvalPrediction

from hf_pack.evaluation.results import Result
from hf_pack.evaluation.store import Column, Room, pad_and_join


class Collector:
    """One row per example. `lengths` gives each example's number of kept positions."""

    def __init__(self, lengths: Sequence[int], room: Room, include: Sequence[str]) -> None:
        self._lengths, self._room, self._include = lengths, room, include
        self._columns: list[Column] = []
        self._structure: Any = None
        self._labels: list[np.ndarray] = []
        self._inputs: list[np.ndarray] = []
        self._losses: list[float] = []
        self._two_labels = False

    def add(self, result: Result) -> None:
        leaves, self._structure = tree_flatten(result.logits)
        if not self._columns:
            room = Room(self._room.host_bytes // len(leaves), self._room.directory, self._room.sharers)
            self._columns = [Column(self._lengths, room) for _ in leaves]
        for column, leaf in zip(self._columns, leaves, strict=True):
            column.append(np.asarray(leaf))
        if result.labels is not None:
            self._labels.append(result.labels[None])
            self._two_labels = result.two_labels
        if "inputs" in self._include:
            self._inputs.append(result.input_ids[None])
        self._losses.append(np.nan if result.mean_loss is None else result.mean_loss)

    def finish(self) -> EvalPrediction:
        labels = pad_and_join(self._labels) if self._labels else None
        return EvalPrediction(
            predictions=tree_unflatten([column.finish() for column in self._columns], self._structure),
            label_ids=tuple(labels.T) if labels is not None and self._two_labels else labels,
            inputs=pad_and_join(self._inputs) if self._inputs else None,
            losses=np.array(self._losses, dtype=np.float32) if "loss" in self._include else None,
        )

    def close(self) -> None:
        for column in self._columns:
            column.close()


def collect(results: Iterable[Result], lengths: Sequence[int], room: Room, include: Sequence[str]) -> EvalPrediction:
    with closing(Collector(lengths, room, include)) as collector:
        for result in results:
            collector.add(result)
            del result
        return collector.finish()


def in_batches(
    results: Iterator[Result], lengths: Sequence[int], size: int, room: Room, include: Sequence[str]
) -> Iterator[tuple[EvalPrediction, bool]]:
    """`collect` for `size` examples at a time, and whether that batch is the last."""
    for start in range(0, len(lengths), size):
        yield collect(islice(results, size), lengths[start : start + size], room, include), start + size >= len(lengths)
    next(results, None)  # lets the evaluation end


def as_tensors(prediction: EvalPrediction, device: torch.device) -> EvalPrediction:
    """As `batch_eval_metrics` passes it. Logits stay on the host, and take their labels with them."""
    wide = any(leaf.ndim > 2 for leaf in tree_flatten(prediction.predictions)[0])

    def convert(value: Any) -> Any:
        return tree_map_only(np.ndarray, lambda array: torch.from_numpy(array).to("cpu" if wide else device), value)

    inputs = None if prediction.inputs is None else {"input_ids": convert(prediction.inputs)}
    return EvalPrediction(
        convert(prediction.predictions), convert(prediction.label_ids), inputs, convert(prediction.losses)
    )


def as_lists(batches: Sequence[EvalPrediction]) -> EvalPrediction:
    """As under `eval_do_concat_batches=False`."""
    parts = {
        name: [getattr(batch, name) for batch in batches] for name in ("predictions", "label_ids", "inputs", "losses")
    }
    return EvalPrediction(**{name: None if values[0] is None else values for name, values in parts.items()})


def call_metrics(compute_metrics: Callable[..., Any], prediction: EvalPrediction, **options: Any) -> Any:
    try:
        return compute_metrics(prediction, **options)
    except Exception as error:
        shapes = [tuple(leaf.shape) for leaf in tree_flatten(prediction.predictions)[0]][:4]
        error.add_note(
            f"Raised by compute_metrics, which was given predictions of shape {shapes}, one row per example."
        )
        raise


def slices(prediction: EvalPrediction, size: int) -> Iterator[tuple[EvalPrediction, bool]]:
    """What `in_batches` yields, cut from a finished prediction."""
    count = len(tree_flatten(prediction.predictions)[0][0])
    for start in range(0, count, size):
        parts = (prediction.predictions, prediction.label_ids, prediction.inputs, prediction.losses)
        yield (
            EvalPrediction(*tree_map_only(np.ndarray, itemgetter(slice(start, start + size)), parts)),
            start + size >= count,
        )
