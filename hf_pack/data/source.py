"""A user's dataset seen as checked examples that respect `max_length`: a `Corpus` if it has a size, or a `Stream`."""

import hashlib
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset
from tqdm.auto import tqdm

from hf_pack.core.example import Example
from hf_pack.core.pack import positions_of
from hf_pack.data.overlong import Overlong, Removed, stretched, take
from hf_pack.data.parse import Record
from hf_pack.data.preparation import SAMPLED_RECORDS, Preparation, Reading
from hf_pack.data.scan import reads_plainly, scan

SHORT_IN_A_STREAM = 20  # tokens; a stream's shortest examples are not known beforehand


def is_stream(dataset: Any) -> bool:
    return isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__")


class Source(ABC):
    reading: Reading
    overlong: Overlong
    removed: Removed
    fingerprint: str
    row_length: int  # `max_length`, unless an example has several sequences that are each limited to it

    @property
    @abstractmethod
    def first(self) -> Example:
        """A template for dummy batches."""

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

    def __init__(self, dataset: Any, preparation: Preparation, reading: Reading | None = None) -> None:
        """With a `reading`, the dataset is tokenised already."""
        self._given, self._rows = dataset, len(dataset)
        dataset, self.reading = (dataset, reading) if reading else preparation.tokenised(dataset)
        schema, self.removed = self.reading.schema, Removed()
        sizes = scan(dataset, schema, progress=preparation.progress)
        self.overlong = overlong = preparation.policy(self.reading, int(sizes.longest.max()))
        self._dataset = dataset
        if reads_plainly(dataset):
            self._dataset = dataset.with_format("numpy", columns=list(filter(schema.reads, dataset.column_names)))

        too_long = np.flatnonzero(sizes.longest > overlong.limit)
        self._overlong_lengths = dict(zip(too_long.tolist(), sizes.tokens[too_long].tolist(), strict=True))
        counts, targets, piece_lengths = np.ones(self._rows, dtype=np.int64), sizes.targets.copy(), []
        for row in tqdm(too_long.tolist(), desc="Shortening long examples", delay=2, disable=not preparation.progress):
            pieces = overlong.pieces(self._read(row), self.removed)
            counts[row], targets[row] = len(pieces), targets[row] and sum(map(schema.targets, pieces))
            piece_lengths += [piece.tokens for piece in pieces]
        if not counts.any():
            raise ValueError(f"Every example is longer than {overlong.limit} and was dropped. Raise max_length.")
        self._row, self._piece = np.repeat(np.arange(self._rows), counts), positions_of(counts)
        self.lengths = sizes.tokens[self._row]
        self.lengths[sizes.longest[self._row] > overlong.limit] = piece_lengths
        self.targets = int(targets.sum())
        self.without_target = int(np.count_nonzero(sizes.targets[counts > 0] == 0))
        self.fingerprint = hashlib.sha256(b"".join(column.tobytes() for column in sizes)).hexdigest()[:16]
        self.row_length = max(overlong.limit, int(self.lengths.max()))

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, position: int) -> Example:
        example = self._read(int(self._row[position]))
        if example.longest <= self.overlong.limit:
            return example
        if self._overlong_lengths.get(example.index) != example.tokens:
            raise ValueError(
                f"Example {example.index} has another length each time it is read, and is now over the limit of "
                f"{self.overlong.limit}. Set a max_length that the dataset's transform never exceeds."
            )
        return take(example, self.overlong.cuts(example)[self._piece[position]])

    def __iter__(self) -> Iterator[Example]:
        return map(self.__getitem__, range(len(self)))

    @property
    def first(self) -> Example:
        return self[0]

    def longest(self) -> Example:
        return self[int(self.lengths.argmax())]

    def short(self, tokens: int) -> Example:
        totals = np.sort(self.lengths)[:tokens].cumsum()
        count = max(1, int(np.searchsorted(totals, tokens, side="right")))
        return self[int(np.where(self.lengths <= totals[count - 1] // count, self.lengths, 0).argmax())]

    def check_size(self) -> None:
        if len(self._given) != self._rows:
            raise ValueError(
                f"The dataset went from {self._rows:,} to {len(self._given):,} examples during train(), whose steps "
                "were planned at its start. Change it between two calls of train(), or pass a stream."
            )

    def _read(self, row: int) -> Example:
        return self.reading.schema.parse(self._dataset[row], row)


class Records:
    """An iterable dataset, a generator function or a generator.

    Nothing tells whether it would start again, so what was read to look at it opens the next pass.
    """

    def __init__(self, source: Iterable[Record] | Callable[[], Iterable[Record]]) -> None:
        self._source: Any = source
        self._head: list[Record] = []
        self._rest: Iterator[Record] | None = None

    @property
    def starts_anew(self) -> bool:
        """The next pass needs nothing that this process holds, so a worker can make it."""
        return self._rest is None and not isinstance(self._source, Iterator)

    def head(self, count: int) -> list[Record]:
        if type(self._source).__module__.startswith("datasets."):  # these always start again
            return list(islice(self._source, count))
        self._rest = self._rest or iter(self)
        self._head += islice(self._rest, max(0, count - len(self._head)))
        return self._head[:count]

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self._source, "set_epoch"):
            self._source.set_epoch(epoch)

    def __iter__(self) -> Iterator[Record]:
        if self._rest is None:
            return iter(self._source if isinstance(self._source, Iterable) else self._source())
        opened, self._head, self._rest = chain(self._head, self._rest), [], None
        return opened


class Stream(Source):
    def __init__(self, records: Records, preparation: Preparation) -> None:
        self.records, self.preparation, self.removed = records, preparation, Removed()
        if not (head := records.head(SAMPLED_RECORDS if preparation.schema.carries_all else 1)):
            raise ValueError("The stream is empty. Check its source and any filter applied to it.")
        sample = list(map(preparation.transformed, head))
        self.reading = preparation.reading(sample[0], sample)
        self.overlong = preparation.policy(self.reading)
        first = next(self._parsed(head[:1]))
        self.fingerprint = f"stream-{zlib.crc32(first.input_ids.tobytes()):08x}"
        self._first = self.overlong.truncated(first)
        self.row_length = self.overlong.limit * len(first.sequences)

    def __iter__(self) -> Iterator[Example]:
        return self.shortened(self.whole_examples())

    @property
    def first(self) -> Example:
        return self._first

    def longest(self) -> Example:
        return stretched(self.first, self.overlong.limit)

    def short(self, tokens: int) -> Example:
        return stretched(self.first, min(SHORT_IN_A_STREAM, self.first.longest))

    def head(self, count: int) -> list[Example]:
        return [self.overlong.truncated(example) for example in self._parsed(self.records.head(count))]

    def whole_examples(self) -> Iterator[Example]:
        return self._parsed(self.records)

    def shortened(self, examples: Iterable[Example]) -> Iterator[Example]:
        return (piece for example in examples for piece in self.overlong.pieces(example, self.removed))

    def settled(self) -> Corpus:
        """A finite stream read into memory, for an evaluation that has to know its size."""
        if not (examples := list(self.whole_examples())):
            raise ValueError("The stream is empty. Check its source and any filter applied to it.")
        return Corpus(examples, self.preparation, self.reading)

    def _parsed(self, records: Iterable[Record]) -> Iterator[Example]:
        records = map(self.preparation.transformed, records)
        if self.reading.encoder is not None:
            records = self.preparation.encoded(records)
        return (self.reading.schema.parse(record, index) for index, record in enumerate(records))
