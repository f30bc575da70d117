"""A user's dataset seen as checked examples that respect `max_length`. Tokens stay where they are until fetched."""

import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from hf_pack.core.example import Example, Traits
from hf_pack.core.pack import positions_of
from hf_pack.data.overlong import Losses, Overlong
from hf_pack.data.parse import parse_example, used_columns
from hf_pack.data.scan import Sizes, reads_plainly


class Corpus:
    """Random access to the pieces that `overlong` leaves of each row, with their `lengths` known up front."""

    def __init__(self, dataset: Any, sizes: Sizes, traits: Traits, overlong: Overlong, progress: bool = True) -> None:
        self.traits, self.overlong, self.losses = traits, overlong, Losses()
        self.rows = len(dataset)
        self._dataset = dataset
        if reads_plainly(dataset):
            self._dataset = dataset.with_format("numpy", columns=used_columns(dataset.column_names, traits))

        too_long = np.flatnonzero(sizes.longest_text > overlong.limit)
        self._overlong_lengths = dict(zip(too_long.tolist(), sizes.tokens[too_long].tolist(), strict=True))
        counts, piece_lengths = np.ones(self.rows, dtype=np.int64), []
        for row in tqdm(too_long.tolist(), desc="Shortening long examples", delay=2, disable=not progress):
            pieces = overlong.pieces(self._read(row), self.losses)
            counts[row] = len(pieces)
            piece_lengths += [piece.tokens(traits.task) for piece in pieces]
        self._row, self._piece = np.repeat(np.arange(self.rows), counts), positions_of(counts)
        self.lengths = sizes.tokens[self._row]
        self.lengths[sizes.longest_text[self._row] > overlong.limit] = piece_lengths
        self.targets = int(sizes.targets.sum()) - self.losses.targets
        self.without_target = int(np.count_nonzero(sizes.targets[counts > 0] == 0))
        self.fingerprint = hashlib.sha256(b"".join(column.tobytes() for column in sizes)).hexdigest()[:16]

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, position: int) -> Example:
        example = self._read(int(self._row[position]))
        if example.longest_text(self.traits.task) <= self.overlong.limit:
            return example
        if self._overlong_lengths.get(example.index) != example.tokens(self.traits.task):
            raise ValueError(
                f"Example {example.index} has another length each time it is read, and is now over the limit of "
                f"{self.overlong.limit}. Set a max_length that the dataset's transform never exceeds."
            )
        return self.overlong.take(example, self.overlong.cuts(example)[self._piece[position]])

    def __iter__(self) -> Iterator[Example]:
        return map(self.__getitem__, range(len(self)))

    @property
    def first(self) -> Example:
        return self[0]

    def _read(self, row: int) -> Example:
        return parse_example(self._dataset[row], row, self.traits)
