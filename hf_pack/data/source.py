"""A user's dataset seen as checked examples that respect `max_length`: a `Corpus` if it has a size, or a `Stream`.

A corpus is checked and measured in one pass before training. An Arrow dataset is read through its list offsets for
that, with no Python loop over rows.
"""

import zlib
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property
from operator import length_hint
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from tqdm.auto import tqdm

from hf_pack.core.example import IGNORE, Example
from hf_pack.core.pack import positions_of
from hf_pack.core.pictures import VALUES
from hf_pack.core.traits import Traits
from hf_pack.data.encode import SAMPLED_RECORDS, tokenise, tokenise_records
from hf_pack.data.options import DataOptions, DatasetSpec
from hf_pack.data.overlong import Overlong, Removed, stretched
from hf_pack.data.parse import LABELS, PER_TOKEN, SHOWN, TARGET_MASKS, TURNS, outside_the_head
from hf_pack.data.records import (
    CHECKSUM,
    NOTES,
    Data,
    Note,
    Record,
    RecordStream,
    checksum_of,
    column_values,
    count_notes,
    digest,
    reads_plainly,
)
from hf_pack.data.schemas import Schema
from hf_pack.planning.prefixes import Chunk, Hashes

CHECKED_IN_A_STREAM = 64  # examples at its head, before the first step
TOKENS_AT_A_TIME = 2**19  # of the openings that are compared
SHORT_IN_A_STREAM = 20  # tokens; a stream's shortest examples are not known beforehand
SCANNED_ROWS = 8192
SCANNED_TOKENS = 2**22
_EMPTY_STREAM = "The stream is empty. Check its source and any filter applied to it."


class Sizes(NamedTuple):
    """One entry per row."""

    tokens: np.ndarray
    longest: np.ndarray
    targets: np.ndarray
    checksums: np.ndarray
    placeholders: np.ndarray


class Source(ABC):
    spec: DatasetSpec
    overlong: Overlong
    removed: Removed
    notes: Counter[Note]  # how many examples have each
    first: Example  # a template for dummy batches
    fingerprint: str  # of the tokens, which may depend on the release
    records_fingerprint: str  # of the columns that are read, as the user gave them
    row_length: int  # `max_length`, unless an example has several sequences that are each limited to it

    @property
    def parts(self) -> Mapping[str, "Source"]:
        """The datasets that it is made of, by name. One that stands alone has no name."""
        return {"": self}

    def most_pictured(self) -> Example | None:
        """The one with the most placeholders, of a stream's head. None if there are no images."""
        examples = filter(None, (part.most_pictured() for part in self.parts.values()))
        return max(examples, key=placeholders_of, default=None)

    @cached_property
    def has_pictures(self) -> bool:
        return self.most_pictured() is not None

    @abstractmethod
    def __iter__(self) -> Iterator[Example]: ...

    @abstractmethod
    def longest(self) -> Example:
        """As long as any that will be read."""

    @abstractmethod
    def short(self, tokens: int) -> Example:
        """One whose copies fill `tokens` with at least as many examples as any real pass of that size can hold."""


class Corpus(Source):
    """Random access to the pieces that `overlong` leaves of each row. Tokens stay where they are until fetched."""

    def __init__(self, dataset: Data, options: DataOptions, spec: DatasetSpec | None = None) -> None:
        """With a `spec`, the dataset is tokenised already."""
        self._given, self._rows = dataset, len(dataset)
        self.notes, self.removed = Counter(), Removed()
        checksums = None
        if spec is None:
            dataset, spec = tokenise(dataset, options)
            if spec.raw and not spec.images:
                checksums = np.array(column_values(dataset, CHECKSUM), np.int64)
                self.notes = count_notes(column_values(dataset, NOTES) if NOTES in dataset[0] else ())
        self.spec, schema = spec, spec.schema
        if (
            reads_plainly(dataset) and VALUES in dataset.column_names
        ):  # as lists, they would take a hundred times as long
            dataset = dataset.with_format("numpy", columns=list(filter(schema.reads, dataset.column_names)))
        sizes = scan(dataset, schema, progress=options.progress, notes=self.notes)
        self.fingerprint = digest(b"".join(column.tobytes() for column in sizes[:4]))
        self.records_fingerprint = self.fingerprint if checksums is None else digest(checksums.tobytes())
        self.overlong = Overlong.of(options, spec, int(sizes.longest.max()))
        self._dataset = dataset
        if reads_plainly(dataset):
            self._dataset = dataset.with_format("numpy", columns=list(filter(schema.reads, dataset.column_names)))
        self._has_turns = sizes.tokens != sizes.longest
        self._find_pieces(sizes, options.progress)
        self.placeholders = sizes.placeholders[self._row]
        self.row_length = self.overlong.limit
        if schema.grouped or schema.traits.has_decoder:
            self.row_length = max(self.row_length, int(self.lengths.max()))

    def _find_pieces(self, sizes: Sizes, progress: bool) -> None:
        """Which row each example is from, and its size once the long ones are shortened."""
        schema, overlong = self.spec.schema, self.overlong
        too_long = np.flatnonzero(sizes.longest > overlong.limit)
        self._overlong_lengths = dict(zip(too_long.tolist(), sizes.tokens[too_long].tolist(), strict=True))
        self._cut_rows: set[int] = set()
        counts = np.ones(self._rows, dtype=np.int64)
        piece_lengths, piece_targets, refused = [], [], []
        for row in tqdm(too_long.tolist(), desc="Shortening long examples", delay=2, disable=not progress):
            if overlong.refuses(example := self._read(row)):
                refused.append(row)
                continue
            pieces = overlong.pieces(example, self.removed)
            counts[row] = len(pieces)
            if pieces != [example]:
                self._cut_rows.add(row)
            piece_targets += [sizes.targets[row] and schema.targets(piece) for piece in pieces]
            piece_lengths += [schema.size(piece) for piece in pieces]
        if refused:
            among = f"of {self._rows:,} examples"
            raise overlong.refusal(self._read(refused[0]), sizes.longest[refused].tolist(), among)
        if not counts.any():
            raise ValueError(f"Every example is longer than {overlong.limit} and was dropped. Raise max_length.")
        self._row, self._piece = np.repeat(np.arange(self._rows), counts), positions_of(counts)
        self.lengths, self.target_counts = sizes.tokens[self._row], sizes.targets[self._row]
        shortened = sizes.longest[self._row] > overlong.limit
        self.lengths[shortened], self.target_counts[shortened] = piece_lengths, piece_targets
        self.without_target = int(np.count_nonzero(sizes.targets[counts > 0] == 0))

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, position: int) -> Example:
        row = int(self._row[position])
        is_split = self.overlong.policy == "split" and row in self._cut_rows and not self.overlong.windowed
        if is_split and (piece := self._read_piece(row, int(self._piece[position]))) is not None:
            return piece
        example = self._read(row)
        if example.longest <= self.overlong.limit:
            return example
        if self._overlong_lengths.get(example.index) != self.spec.schema.size(example):
            raise ValueError(
                f"Example {example.index} has another length each time it is read, and is now over the limit of "
                f"{self.overlong.limit}. Set a max_length that the dataset's transform never exceeds."
            )
        return self.overlong.take(example, self.overlong.cuts(example)[self._piece[position]])

    def __iter__(self) -> Iterator[Example]:
        return map(self.__getitem__, range(len(self)))

    @property
    def first(self) -> Example:  # type: ignore[override]
        return self[0]

    @property
    def targets(self) -> int:
        return int(self.target_counts.sum())

    def longest(self) -> Example:
        return self[int(self.lengths.argmax())]

    def short(self, tokens: int) -> Example:
        totals = np.sort(self.lengths)[:tokens].cumsum()
        count = max(1, int(np.searchsorted(totals, tokens, side="right")))
        return self[int(np.where(self.lengths <= totals[count - 1] // count, self.lengths, 0).argmax())]

    def most_pictured(self) -> Example | None:
        return self[int(self.placeholders.argmax())] if self.placeholders.any() else None

    @cached_property
    def hashes(self) -> Hashes:
        return Hashes.of(self.openings(np.arange(len(self)), grouping=True))

    def openings(self, positions: np.ndarray, grouping: bool = False) -> Iterator[Chunk]:
        """The tokens that these examples begin with, or those of `grouped_by`, a bounded number at a time."""
        bounds = np.flatnonzero(np.diff(np.cumsum(self.lengths[positions]) // TOKENS_AT_A_TIME)) + 1
        for part in np.split(positions, bounds) if len(positions) else ():
            rows, lengths = self._row[part], self.lengths[part]
            are_whole = self._cut_rows.isdisjoint(rows.tolist()) and not (
                self._has_turns[rows].any() or self.placeholders[part].any()
            )
            if are_whole and (tokens := _whole_rows(self._dataset, rows, lengths)) is not None:
                yield tokens, lengths
            else:
                examples = map(self.__getitem__, part.tolist())
                openings = [example.grouped_by if grouping else example.opening for example in examples]
                yield np.concatenate(openings), np.array(list(map(len, openings)))

    def check_size(self) -> None:
        if len(self._given) != self._rows:
            raise ValueError(
                f"The dataset went from {self._rows:,} to {len(self._given):,} examples during train(), whose steps "
                "were planned at its start. Change it between two calls of train(), or pass a stream."
            )

    def _read(self, row: int) -> Example:
        return self.spec.schema.parse(self._dataset[row], row)

    def _read_piece(self, row: int, number: int) -> Example | None:
        """Parses the piece alone, so that a document's pieces do not each cost the whole. None if that would differ."""
        schema = self.spec.schema
        record = _unconverted(self._dataset, row) if reads_plainly(self._dataset) else self._dataset[row]
        if (
            not isinstance(record, Mapping)
            or schema.unlabelled_id is not None
            or schema.carries_all
            or self.placeholders.any()
        ):
            return None
        names = [name for name in ("input_ids", *PER_TOKEN, *LABELS) if record.get(name) is not None]
        if any(length_hint(record[name]) != self._overlong_lengths[row] for name in names):
            return None  # padded, or in rows of a tensor
        cut = self.overlong.piece(record["input_ids"], schema.traits.causal, number)
        if isinstance(cut, slice):
            piece = schema.parse({**record, **{name: record[name][cut] for name in names}}, row)
        else:
            piece = schema.parse({**record, **{name: [record[name][at] for at in cut] for name in names}}, row)
        positions = np.arange(cut.start, cut.start + piece.tokens) if isinstance(cut, slice) else cut
        return piece if schema.traits.causal else replace(piece, positions=positions)


def _whole_rows(dataset: Data, rows: np.ndarray, lengths: np.ndarray) -> np.ndarray | None:
    """Their input_ids end to end, if those are all that the examples hold."""
    if not reads_plainly(dataset) or "input_ids" not in dataset.column_names:
        return None
    chosen = slice(rows[0], rows[-1] + 1) if (np.diff(rows) == 1).all() else rows.tolist()
    tokens = pc.list_flatten(dataset.with_format("arrow", columns=["input_ids"])[chosen]["input_ids"]).to_numpy()
    return tokens if tokens.dtype.kind in "iu" and len(tokens) == lengths.sum() else None


def _unconverted(dataset: Data, row: int) -> Record:
    """A row whose lists are views of the table."""
    table = dataset.with_format("arrow", columns=dataset.format["columns"])[row]
    record = {}
    for name in table.column_names:
        is_list = isinstance(cell := table[name][0], pa.ListScalar) and cell.is_valid
        record[name] = cell.values.to_numpy(zero_copy_only=False) if is_list else cell.as_py()
    return record


class Stream(Source):
    """Its head is checked like a `Corpus`. A later example that cannot be shortened is too late to refuse, so unless
    the user has asked for errors, training leaves it out and counts it.
    """

    def __init__(
        self,
        records: RecordStream,
        options: DataOptions,
        naming: Callable[[Data], AbstractContextManager] = nullcontext,
    ) -> None:
        """Errors about its examples are raised inside `naming` of the dataset."""
        self._records, self._options, self._naming = records, options, naming
        self.forget_counts()
        if not (head := records.head(SAMPLED_RECORDS if options.schema.carries_all else 1)):
            raise ValueError(_EMPTY_STREAM)
        sample = list(map(options.transformed, head))
        self.spec = spec = DatasetSpec.of(options, sample[0], sample, dataset=records.dataset)
        self.overlong = Overlong.of(options, spec)
        first, *_ = examples = list(self._parsed(records.head(CHECKED_IN_A_STREAM)))
        if refused := list(filter(self.overlong.refuses, examples)):
            among = f"of the stream's first {len(examples)} examples"
            raise self.overlong.refusal(refused[0], [example.longest for example in refused], among)
        self.first_notes = count_notes(example.notes for example in examples)
        self.fingerprint = self.records_fingerprint = f"stream-{zlib.crc32(first.input_ids.tobytes()):08x}"
        self._pictured = max(examples, key=placeholders_of)
        if spec.raw and not first.pictures:
            self.records_fingerprint = f"stream-{checksum_of(spec.columns.values(sample[0])):08x}"
        self.first = self.overlong.truncated(first)
        self.row_length = self.overlong.limit * (len(first.sequences) if spec.schema.grouped else 1)

    def __iter__(self) -> Iterator[Example]:
        return self.shortened(self.whole_examples())

    def longest(self) -> Example:
        return stretched(self.first, self.overlong.limit)

    def short(self, tokens: int) -> Example:
        return stretched(self.first, min(SHORT_IN_A_STREAM, self.first.longest))

    def most_pictured(self) -> Example | None:
        return self._pictured if self._pictured.pictures else None

    def head(self, count: int) -> list[Example]:
        return [self.overlong.truncated(example) for example in self._parsed(self._records.head(count))]

    def whole_examples(self) -> Iterator[Example]:
        with self._naming(self._records.dataset):
            yield from self._parsed(self._records)

    def shortened(self, examples: Iterable[Example]) -> Iterator[Example]:
        for example in examples:
            self.notes.update(Note(example.notes))
            if (self.overlong.evaluates or not self.overlong.chosen) and self.overlong.refuses(example):
                with self._naming(self._records.dataset):
                    raise self.overlong.refusal(example, [example.longest], "example so far")
            yield from self.overlong.pieces(example, self.removed)

    @property
    def starts_anew(self) -> bool:
        return self._records.starts_anew

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self._records.dataset, "set_epoch"):
            self._records.dataset.set_epoch(epoch)

    def forget_counts(self) -> None:
        self.removed, self.notes = Removed(), Counter()

    def settled(self) -> Corpus:
        """A finite stream read into memory, for an evaluation that has to know its size."""
        if not (examples := list(self.whole_examples())):
            raise ValueError(_EMPTY_STREAM)
        corpus = Corpus(examples, self._options, self.spec)
        corpus.notes = count_notes(example.notes for example in examples)
        return corpus

    def _parsed(self, records: Iterable[Record]) -> Iterator[Example]:
        records = map(self._options.transformed, records)
        if self.spec.raw:
            records = tokenise_records(records, self._options, self._records.dataset)
        return (self.spec.schema.parse(record, index) for index, record in enumerate(records))


def scan(dataset: Data, schema: Schema, *, progress: bool = True, notes: Counter[Note] | None = None) -> Sizes:
    """Raises, as `Schema.parse` does, for the first example that cannot be used. Identical pairs go into `notes`."""
    with tqdm(total=len(dataset), desc="Checking examples", delay=2, disable=not progress) as bar:
        table = np.zeros((len(dataset), len(Sizes._fields)), dtype=np.int64)
        one_by_one = np.arange(len(dataset))
        is_plain = schema.plain and not (schema.grouped or schema.per_token)
        if is_plain and reads_plainly(dataset) and {"input_ids", VALUES} & set(dataset.column_names) == {"input_ids"}:
            table, doubtful = _scan_arrow(dataset, schema, bar)
            one_by_one = np.flatnonzero(doubtful)
        for index in one_by_one.tolist():
            example = schema.parse(record := dataset[index], index)
            checksum = int(example.input_ids.sum()) + int(_weight_bits(np.array(example.weight)))
            checksum += zlib.crc32(b"".join(picture.key for picture in example.pictures))
            targets = schema.targets(example) if example.weight else 0
            table[index] = schema.size(example), example.longest, targets, checksum, placeholders_of(example)
            if notes is not None and isinstance(record, Mapping) and SHOWN in record:  # tokenised just now
                notes.update(Note(example.notes) & ~Note.IDENTICAL)
            if notes is not None and example.notes & Note.IDENTICAL:
                notes[Note.IDENTICAL] += 1
            bar.update(bar.n < bar.total)
    return Sizes(*np.ascontiguousarray(table.T))


def placeholders_of(example: Example) -> int:
    return sum(picture.tokens for picture in example.pictures)


def _weight_bits(weights: np.ndarray) -> np.ndarray:
    """0 for the usual weight, so that data without weights keeps the fingerprint that checkpoints hold."""
    return (weights.astype(np.float32).view(np.int32) ^ np.float32(1).view(np.int32)).astype(np.int64)


def _scan_arrow(dataset: Data, schema: Schema, bar: tqdm) -> tuple[np.ndarray, np.ndarray]:
    table = dataset.data.table.select(dataset.column_names)
    rows = None if dataset._indices is None else dataset._indices.column(0).to_numpy()
    sizes, doubtful = [], []
    for batch in table.to_batches(SCANNED_ROWS):
        step = max(1, len(batch) * SCANNED_TOKENS * 4 // max(batch.nbytes, 1))
        for start in range(0, len(batch), step):
            part = batch.slice(start, step)
            try:
                measured, unsure = _measure_batch(part, schema)
            except (AttributeError, TypeError, ValueError):  # an unusual Arrow type: leave these rows to the parser
                measured, unsure = np.zeros((len(part), len(Sizes._fields)), np.int64), np.ones(len(part), bool)
            sizes.append(measured)
            doubtful.append(unsure)
            bar.update(min(len(part), len(dataset) - bar.n))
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
    unsure = (tokens == 0) | _any_in_row((ids < 0) | (ids >= (traits.vocab_size or np.inf)), lengths)
    if traits.sight is not None:
        unsure |= _any_in_row(ids == traits.sight.token, lengths)
    if TURNS in names:
        unsure |= _lengths(batch[TURNS]) > 2
    targets = tokens if schema.masks else np.zeros_like(tokens)
    if traits.causal or "labels" in columns:
        labels = columns["labels"][0] if "labels" in columns else ids
        supervised = kept & (labels != IGNORE)
        for name in set(TARGET_MASKS) & set(columns):
            supervised &= columns[name][0] != 0
        unsure |= _any_in_row(outside_the_head(labels, traits), lengths)
        if traits.causal and "labels" in columns:  # the parser keeps a labelled token that closes the text
            unsure |= _any_in_row(~kept & np.roll(kept, 1) & (labels != IGNORE), lengths)
        if schema.unlabelled_id is not None:
            unsure |= _any_in_row(ids == schema.unlabelled_id, lengths) | bool({"labels", *TARGET_MASKS} & set(columns))
        if traits.causal:  # an example's first token is never a target
            firsts = (np.cumsum(tokens) - tokens)[tokens > 0]
            supervised[firsts if kept.all() else np.flatnonzero(kept)[firsts]] = False
        targets = _row_sums(supervised, lengths)
    elif label_column is not None and traits.has_decoder:
        labels, label_lengths = _flat(label_column)
        unsure |= (label_lengths == 0) | _any_in_row(
            outside_the_head(labels, traits) | (labels == IGNORE), label_lengths
        )
        tokens, longest, targets = tokens + label_lengths, np.maximum(tokens, label_lengths), label_lengths
    elif label_column is not None:
        unsure |= ~_plain_example_labels(label_column, traits)
        targets = np.ones_like(tokens)
    weights = np.ones(len(batch))
    if schema.weight_column is not None:
        weights = batch[schema.weight_column].to_numpy(zero_copy_only=False)
        unsure |= ~(np.isfinite(weights) & (weights >= 0))
    checksums = _row_sums(ids * kept, lengths) + _weight_bits(weights)
    return np.stack([tokens, longest, targets * (weights > 0), checksums, 0 * tokens], axis=1), unsure


def _plain_example_labels(column: pa.Array, traits: Traits) -> np.ndarray:
    if not pa.types.is_primitive(column.type):
        values, lengths = column.flatten().to_numpy(zero_copy_only=False), _lengths(column)
        fits = (lengths == traits.outputs) & (traits.problem_type != "single_label_classification")
        return fits & ~_any_in_row(~np.isfinite(values), lengths)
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


def _row_sums(values: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    sums = np.zeros(len(lengths), dtype=np.int64)
    if len(values):
        sums[lengths > 0] = np.add.reduceat(values, (np.cumsum(lengths) - lengths)[lengths > 0], dtype=np.int64)
    return sums


def _any_in_row(flags: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    return _row_sums(flags, lengths) > 0
