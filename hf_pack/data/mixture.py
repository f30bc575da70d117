"""Several datasets as one source. Each is read in its own way, and a pack may hold examples of all."""

import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from hf_pack.core.example import Example
from hf_pack.core.pack import starts_of
from hf_pack.data.records import digest
from hf_pack.data.shapes import Columns, normal_name
from hf_pack.data.source import Corpus, Source, Stream
from hf_pack.planning.prefixes import Chunk

_CANNOT_RESTART = (
    "hf_pack: the dataset {!r} has ended and cannot start again, so it gets less than its share from here on. Pass a "
    "generator function, not a generator."
)


def mix(parts: Mapping[str, Source], weights: Sequence[float] | None, *, seed: int, named: Columns) -> Source:
    if weights is not None and len(weights) != len(parts):
        raise ValueError(f"There are {len(weights)} dataset_weights for {len(parts)} datasets. Give one for each.")
    read = {normal_name(name) for part in parts.values() for name in part.spec.columns.names()}
    if read and (unread := [name for name in named.names() if normal_name(name) not in read]):
        raise ValueError(f"The column {unread[0]!r} is named in the arguments, but no dataset has it. Check its name.")
    corpora = {name: part for name, part in parts.items() if isinstance(part, Corpus)}
    return Mixture(corpora, weights, seed) if len(corpora) == len(parts) else MixedStream(parts, weights, seed)


class Mixed(Source):
    """What a mixture of corpora and one with streams have in common."""

    def __init__(self, parts: Mapping[str, Source], weights: Sequence[float] | None) -> None:
        self._named, self._parts = parts, list(parts.values())
        self.shares = None if weights is None else np.array(weights) / sum(weights)
        self.overlong = max((part.overlong for part in self._parts), key=lambda overlong: overlong.limit)
        self.row_length = max(part.row_length for part in self._parts)
        self.spec = max((part.spec for part in self._parts), key=lambda spec: bool(spec.schema.weight_column))
        self.fingerprint = self.fingerprint_of(part.fingerprint for part in self._parts)
        self.records_fingerprint = self.fingerprint_of(part.records_fingerprint for part in self._parts)

    def fingerprint_of(self, parts: Iterable[str]) -> str:
        """Given one for each of its datasets. Checkpoints hold it, so it must never change."""
        described = list(zip(parts, (part.overlong.policy for part in self._parts), strict=True))
        shares = None if self.shares is None else self.shares.round(12).tolist()
        return "mixture-" + digest(repr((described, shares)).encode())

    @property
    def parts(self) -> Mapping[str, Source]:
        return self._named


class Mixture(Mixed, Corpus):
    """An epoch holds every example at least once. A dataset reaches its share by repeats, the last partial."""

    def __init__(self, parts: Mapping[str, Corpus], weights: Sequence[float] | None, seed: int) -> None:
        Mixed.__init__(self, parts, weights)
        self._corpora = corpora = list(parts.values())
        sizes = np.array([len(corpus) for corpus in corpora])
        self.counts = sizes if self.shares is None else np.rint(self.shares * (sizes / self.shares).max()).astype(int)
        self._starts = starts_of(self.counts)
        rng = np.random.default_rng(seed)
        self._positions = [
            np.r_[np.tile(np.arange(size), count // size), np.sort(rng.choice(size, count % size, replace=False))]
            for size, count in zip(sizes, self.counts, strict=True)
        ]
        drawn = list(zip(corpora, self._positions, strict=True))
        self.lengths = np.concatenate([corpus.lengths[positions] for corpus, positions in drawn])
        self.target_counts = np.concatenate([corpus.target_counts[positions] for corpus, positions in drawn])
        self.placeholders = np.concatenate([corpus.placeholders[positions] for corpus, positions in drawn])
        self.without_target = sum(corpus.without_target for corpus in corpora)

    def __getitem__(self, position: int) -> Example:
        number = int(np.searchsorted(self._starts, position, side="right")) - 1
        corpus, within = self._corpora[number], position - int(self._starts[number])
        example = corpus[int(self._positions[number][within])]
        repeat = within // len(corpus) if self.spec.schema.masks else 0  # its index seeds its mask
        return replace(example, dataset=number, index=example.index + repeat * len(corpus))

    def describe(self) -> str:
        tokens = np.add.reduceat(self.lengths, self._starts) / self.lengths.sum()
        return "; ".join(
            f"{name}: {count / len(self):.0%} of the examples, {share:.0%} of the tokens, "
            f"{count / len(corpus):.2f} times an epoch"
            for name, corpus, count, share in zip(self.parts, self._corpora, self.counts, tokens, strict=True)
        )

    def openings(self, positions: np.ndarray, grouping: bool = False) -> Iterator[Chunk]:
        """`positions` ascend."""
        parts = np.split(positions, np.searchsorted(positions, self._starts[1:]))
        for corpus, drawn, start, chosen in zip(self._corpora, self._positions, self._starts, parts, strict=True):
            yield from corpus.openings(drawn[chosen - start], grouping)

    def check_size(self) -> None:
        for corpus in self._corpora:
            corpus.check_size()


class MixedStream(Mixed, Stream):
    """Each example comes from a dataset drawn by its share, until all have ended once.

    With weights, a dataset that ends early starts again. Without, the others go on alone.
    """

    def __init__(self, parts: Mapping[str, Source], weights: Sequence[float] | None, seed: int) -> None:
        Mixed.__init__(self, parts, weights)
        self._seed, self._epoch = seed, 0
        self.first = self._parts[0].first
        self.first_notes = Counter()

    @property
    def starts_anew(self) -> bool:
        """Never in a worker: shares are of shortened examples, and what shortening removes is counted here."""
        return False

    def most_pictured(self) -> Example | None:
        return Source.most_pictured(self)

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch
        for part in self._parts:
            if isinstance(part, Stream):
                part.set_epoch(epoch)

    def describe(self) -> str:
        if self.shares is None:
            return "drawn from each dataset alike, and each example once an epoch"
        return "; ".join(
            f"{name}: {share:.0%} of the examples" for name, share in zip(self.parts, self.shares, strict=True)
        )

    def head(self, count: int) -> list[Example]:
        heads = [part.head(count) if isinstance(part, Stream) else islice(part, count) for part in self._parts]
        return [example for alike in zip(*heads, strict=False) for example in alike][:count]

    def whole_examples(self) -> Iterator[Example]:
        rng = np.random.default_rng([self._seed, self._epoch])
        open_parts = {number: self._opened(part, rng) for number, part in enumerate(self._parts)}
        upcoming = {number: next(examples, None) for number, examples in open_parts.items()}
        unfinished = {number for number, example in upcoming.items() if example is not None}
        shares = np.ones(len(self._parts)) if self.shares is None else self.shares
        while unfinished:
            bounds = np.cumsum([0 if upcoming[at] is None else share for at, share in enumerate(shares)])
            number = int(np.searchsorted(bounds, rng.random() * bounds[-1], side="right"))
            example, upcoming[number] = upcoming[number], next(open_parts[number], None)
            assert example is not None
            yield replace(example, dataset=number)
            if upcoming[number] is None:
                unfinished.discard(number)
                if self.shares is not None and unfinished:
                    open_parts[number] = self._opened(self._parts[number], rng)
                    if (again := next(open_parts[number], None)) is None:
                        warnings.warn(_CANNOT_RESTART.format(list(self.parts)[number]), stacklevel=2)
                    upcoming[number] = again

    def shortened(self, examples: Iterable[Example]) -> Iterator[Example]:
        return iter(examples)

    @staticmethod
    def _opened(part: Source, rng: np.random.Generator) -> Iterator[Example]:
        if isinstance(part, Stream):
            return iter(part)
        assert isinstance(part, Corpus)
        return map(part.__getitem__, rng.permutation(len(part)).tolist())
