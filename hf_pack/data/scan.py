"""One pass over a tokenised dataset before training: check every example and measure it.

An Arrow dataset is read through its list offsets, with no Python loop over rows.
"""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from tqdm.auto import tqdm

from hf_pack.core.example import IGNORE
from hf_pack.core.traits import Traits
from hf_pack.data.parse import LABELS, PER_TOKEN, TARGET_MASKS, TURNS, Note
from hf_pack.data.schemas import Schema

ROWS_AT_A_TIME = 8192
TOKENS_AT_A_TIME = 2**22


class Sizes(NamedTuple):
    """One entry per row."""

    tokens: np.ndarray
    longest: np.ndarray
    targets: np.ndarray
    checksums: np.ndarray


def is_of_datasets(dataset: Any) -> bool:
    """Sized or streamed, and recognised without importing `datasets`."""
    return any(kind.__module__.startswith("datasets.") for kind in type(dataset).__mro__)


def is_arrow(dataset: Any) -> bool:
    """A `datasets.Dataset`, recognised without importing `datasets`."""
    return hasattr(dataset, "_indices") and hasattr(dataset, "data") and hasattr(dataset, "with_format")


def reads_plainly(dataset: Any) -> bool:
    """An Arrow dataset whose rows are what its table holds, with no transform in between."""
    return is_arrow(dataset) and dataset.format["type"] != "custom"


def scan(dataset: Any, schema: Schema, *, progress: bool = True, notes: Counter[Note] | None = None) -> Sizes:
    """Raises, as `Schema.parse` does, for the first example that cannot be used. Identical pairs go into `notes`."""
    with tqdm(total=len(dataset), desc="Checking examples", delay=2, disable=not progress) as bar:
        table = np.zeros((len(dataset), len(Sizes._fields)), dtype=np.int64)
        one_by_one = np.arange(len(dataset))
        if (
            reads_plainly(dataset)
            and schema.plain
            and not (schema.grouped or schema.per_token)
            and "input_ids" in dataset.column_names
        ):
            table, doubtful = _scan_arrow(dataset, schema, bar)
            one_by_one = np.flatnonzero(doubtful)
        for index in one_by_one.tolist():
            example = schema.parse(dataset[index], index)
            checksum = int(example.input_ids.sum()) + int(_weight_bits(np.array(example.weight)))
            table[index] = (
                schema.size(example),
                example.longest,
                schema.targets(example) * bool(example.weight),
                checksum,
            )
            if notes is not None and example.notes & Note.IDENTICAL:
                notes[Note.IDENTICAL] += 1
            bar.update(bar.n < bar.total)
    return Sizes(*np.ascontiguousarray(table.T))


def _weight_bits(weights: np.ndarray) -> np.ndarray:
    """0 for the usual weight, so that data without weights keeps the fingerprint that checkpoints hold."""
    return (weights.astype(np.float32).view(np.int32) ^ np.float32(1).view(np.int32)).astype(np.int64)


def _scan_arrow(dataset: Any, schema: Schema, bar: tqdm) -> tuple[np.ndarray, np.ndarray]:
    table = dataset.data.table.select(dataset.column_names)
    rows = None if dataset._indices is None else dataset._indices.column(0).to_numpy()
    bar.reset(len(table))
    sizes, doubtful = [], []
    for batch in table.to_batches(ROWS_AT_A_TIME):
        step = max(1, len(batch) * TOKENS_AT_A_TIME * 4 // max(batch.nbytes, 1))
        for start in range(0, len(batch), step):
            part = batch.slice(start, step)
            try:
                measured, unsure = _measure_batch(part, schema)
            except (AttributeError, TypeError, ValueError):  # an unusual Arrow type: leave these rows to the parser
                measured, unsure = np.zeros((len(part), len(Sizes._fields)), np.int64), np.ones(len(part), bool)
            sizes.append(measured)
            doubtful.append(unsure)
            bar.update(len(part))
    chosen = slice(None) if rows is None else rows
    return np.concatenate(sizes)[chosen], np.concatenate(doubtful)[chosen]


def _measure_batch(batch: pa.RecordBatch, schema: Schema) -> tuple[np.ndarray, np.ndarray]:
    """The sizes of all rows at once, and the rows that the parser has to look at because something is off."""
    traits, names = schema.traits, batch.schema.names
    ids, lengths = _flat(batch["input_ids"])
    columns = {name: _flat(batch[name]) for name in PER_TOKEN if name in names}
    label_column = next((batch[name] for name in LABELS if name in names), None)
    if label_column is not None and schema.labels_tokens:
        columns["labels"] = _flat(label_column)
    if any(not np.array_equal(column_lengths, lengths) for _, column_lengths in columns.values()):
        raise ValueError("columns of different lengths")

    kept = columns["attention_mask"][0] != 0 if "attention_mask" in columns else np.ones(len(ids), dtype=bool)
    tokens = longest = _row_sums(kept, lengths)
    unsure = (tokens == 0) | (_row_sums((ids < 0) | (ids >= (traits.vocab_size or np.inf)), lengths) > 0)
    if TURNS in names:
        unsure |= _lengths(batch[TURNS]) > 2
    targets = tokens if schema.masks else np.zeros_like(tokens)
    if traits.causal or "labels" in columns:
        labels = columns["labels"][0] if "labels" in columns else ids
        supervised = kept & (labels != IGNORE)
        for name in set(TARGET_MASKS) & set(columns):
            supervised &= columns[name][0] != 0
        unsure |= _row_sums(_outside(labels, traits), lengths) > 0
        if traits.causal and "labels" in columns:  # the parser keeps a labelled token that closes the text
            closing = ~kept & np.roll(kept, 1) & (labels != IGNORE)
            unsure |= _row_sums(closing, lengths) > 0
        if schema.unlabelled_id is not None:
            unsure |= (_row_sums(ids == schema.unlabelled_id, lengths) > 0) | bool(
                {"labels", *TARGET_MASKS} & set(columns)
            )
        if traits.causal:  # an example's first token is never a target
            firsts = (np.cumsum(tokens) - tokens)[tokens > 0]
            supervised[firsts if kept.all() else np.flatnonzero(kept)[firsts]] = False
        targets = _row_sums(supervised, lengths)
    elif label_column is not None and traits.has_decoder:
        labels, label_lengths = _flat(label_column)
        unsure |= (label_lengths == 0) | (_row_sums(_outside(labels, traits) | (labels == IGNORE), label_lengths) > 0)
        tokens, longest, targets = tokens + label_lengths, np.maximum(tokens, label_lengths), label_lengths
    elif label_column is not None:
        unsure |= ~_plain_example_labels(label_column, traits)
        targets = np.ones_like(tokens)
    weights = np.ones(len(batch))
    if schema.weight_column is not None:
        weights = batch[schema.weight_column].to_numpy(zero_copy_only=False)
        unsure |= ~(np.isfinite(weights) & (weights >= 0))
    checksums = _row_sums(ids * kept, lengths) + _weight_bits(weights)
    return np.stack([tokens, longest, targets * (weights > 0), checksums], axis=1), unsure


def _plain_example_labels(column: pa.Array, traits: Traits) -> np.ndarray:
    if not pa.types.is_primitive(column.type):
        values, lengths = column.flatten().to_numpy(zero_copy_only=False), _lengths(column)
        fits = (lengths == traits.outputs) & (traits.problem_type != "single_label_classification")
        return fits & (_row_sums(~np.isfinite(values), lengths) == 0)
    values = column.to_numpy(zero_copy_only=False)
    if traits.outputs == 1:
        return np.isfinite(values)
    single_label = traits.problem_type in (None, "single_label_classification")
    return (values >= 0) & (values < traits.outputs) & (values == np.round(values)) & single_label


def _lengths(column: pa.Array) -> np.ndarray:
    return column.value_lengths().fill_null(0).to_numpy().astype(np.int64)


def _flat(column: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    values = column.flatten().to_numpy(zero_copy_only=False)
    if values.dtype.kind not in "biu":
        raise TypeError("not integers")
    return values, _lengths(column)


def _outside(labels: np.ndarray, traits: Traits) -> np.ndarray:
    return (labels != IGNORE) & ((labels < 0) | (labels >= (traits.outputs or np.inf)))


def _row_sums(values: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    sums = np.zeros(len(lengths), dtype=np.int64)
    if len(values):
        sums[lengths > 0] = np.add.reduceat(values, (np.cumsum(lengths) - lengths)[lengths > 0], dtype=np.int64)
    return sums
