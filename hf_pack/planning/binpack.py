"""Lengths in, packs of example indices out. No token is read or copied."""

import random
from collections.abc import Iterator, Sequence
from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike

from hf_pack.planning.layout import Level, choose_rule, count_packs, lay_out

FRESH_LAYOUT_TRIES = 4


class Plan(Sequence[list[int]]):
    """Packs of example indices, stored flat: pack i is `indices[bounds[j]:bounds[j + 1]]` with `j = order[i]`."""

    def __init__(self, indices: np.ndarray, bounds: np.ndarray, order: np.ndarray | None = None) -> None:
        self._indices, self._bounds = indices, bounds
        self._order = np.arange(len(bounds) - 1) if order is None else order

    def __len__(self) -> int:
        return len(self._order)

    @overload
    def __getitem__(self, item: int) -> list[int]: ...
    @overload
    def __getitem__(self, item: slice | np.ndarray) -> "Plan": ...
    def __getitem__(self, item: Any) -> Any:
        if isinstance(item, slice | np.ndarray):
            return Plan(self._indices, self._bounds, self._order[item])
        pack = self._order[item]
        return self._indices[self._bounds[pack] : self._bounds[pack + 1]].tolist()

    def __iter__(self) -> Iterator[list[int]]:
        return map(self.__getitem__, range(len(self)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __repr__(self) -> str:
        return f"Plan({len(self):,} packs)"

    def totals(self, values: np.ndarray) -> np.ndarray:
        """The sum of `values[i]` over each pack's examples."""
        if not len(self):
            return np.zeros(0, dtype=np.int64)
        sums, filled = np.zeros(len(self._bounds) - 1, dtype=np.int64), np.diff(self._bounds) > 0
        sums[filled] = np.add.reduceat(values[self._indices], self._bounds[:-1][filled], dtype=np.int64)
        return sums[self._order]


def plan_packs(lengths: ArrayLike, capacity: int, *, seed: int = 0) -> Plan:
    """Puts every example in exactly one pack of at most `capacity` tokens, in as few packs as it can.

    `seed` decides which examples meet and the order of the packs, but never their number.
    """
    return Planner(lengths, capacity).plan(seed)


class Planner:
    """`plan_packs` for many seeds, doing the seed-independent work once."""

    def __init__(self, lengths: ArrayLike, capacity: int) -> None:
        self.lengths, self.capacity = checked_lengths(lengths, capacity, "capacity"), capacity
        self._histogram = np.bincount(self.lengths)
        self._levels: list[Level] = []
        if len(self.lengths):
            self._rule = choose_rule(self._histogram, capacity)
            self._levels = lay_out(self._histogram, capacity, self._rule, random.Random(0))

    def __len__(self) -> int:
        return count_packs(self._levels)

    def fills(self) -> np.ndarray:
        """Tokens in each pack of a typical plan."""
        fills = [
            np.tile(np.add.reduceat(level.lengths, np.cumsum(level.sizes) - level.sizes), level.repeats)
            for level in self._levels
            if len(level.sizes)
        ]
        return np.concatenate(fills or [np.zeros(0, dtype=np.int64)])

    def plan(self, seed: int | Sequence[int]) -> Plan:
        rng = np.random.default_rng(seed)
        by_length, cursor = self._shuffled_by_length(rng)
        indices, sizes = [by_length[:0]], [np.zeros(1, dtype=np.int64)]
        for level in self._fresh_levels(rng):
            # Each slot of the level takes the next `repeats` examples of its length, one for each repeat.
            first = cursor[level.lengths] + _rank_among_equals(level.lengths) * level.repeats
            indices.append(by_length[first[None, :] + np.arange(level.repeats)[:, None]].ravel())
            sizes.append(np.tile(level.sizes, level.repeats))
            cursor += np.bincount(level.lengths, minlength=len(cursor)) * level.repeats
        return Plan(np.concatenate(indices), np.cumsum(np.concatenate(sizes)), rng.permutation(len(self)))

    def _fresh_levels(self, rng: np.random.Generator) -> list[Level]:
        """Another layout with as many packs. Large data needs none: it has plenty of equal lengths to exchange."""
        if len(self._levels) == 1:
            for seed in rng.integers(2**32, size=FRESH_LAYOUT_TRIES).tolist():
                levels = lay_out(self._histogram, self.capacity, self._rule, random.Random(seed))
                if count_packs(levels) == len(self):
                    return levels
        return self._levels

    def _shuffled_by_length(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Indices sorted by length with ties in random order, and where each length starts."""
        short = len(self._histogram) <= 2**16  # numpy radix-sorts 16-bit keys
        order = np.argsort(self.lengths.astype(np.uint16) if short else self.lengths, kind="stable")
        starts = np.cumsum(self._histogram) - self._histogram
        for length in np.flatnonzero(self._histogram > 1):
            rng.shuffle(order[starts[length] : starts[length] + self._histogram[length]])
        return order.astype(np.int32) if len(order) < 2**31 else order, starts


def plan_in_order(lengths: np.ndarray, capacity: int, order: np.ndarray) -> Plan:
    """Packs of consecutive examples of `order`. One longer than `capacity` gets a pack of its own."""
    ends = np.cumsum(lengths[order], dtype=np.int64)
    bounds = [0]
    while (start := bounds[-1]) < len(order):
        before = ends[start - 1] if start else 0
        bounds.append(max(start + 1, int(np.searchsorted(ends, before + capacity, side="right"))))
    return Plan(order, np.array(bounds))


def checked_lengths(lengths: ArrayLike, limit: int | None, limit_name: str) -> np.ndarray:
    """`lengths` as an array of positive integers, none above `limit`."""
    array = np.asarray(lengths)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise ValueError(f"lengths must be a flat sequence of integers, not {array.dtype} of shape {array.shape}.")
    if limit is not None and (not isinstance(limit, int | np.integer) or limit < 1):
        raise ValueError(f"{limit_name} must be a positive integer, not {limit!r}.")
    if array.size and array.min() < 1:
        raise ValueError(f"Example {array.argmin()} has length {array.min()}. Remove empty examples.")
    if array.size and limit is not None and array.max() > limit:
        index = int(np.argmax(array > limit))
        raise ValueError(
            f"Example {index} has {array[index]} tokens but {limit_name} is {limit}. "
            f"Raise {limit_name}, or truncate or split the example."
        )
    return array.astype(np.int64, copy=False)


def _rank_among_equals(values: np.ndarray) -> np.ndarray:
    """[5, 3, 5, 5, 3] -> [0, 0, 1, 2, 1]"""
    order = np.argsort(values, kind="stable")
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(values)) - np.searchsorted(values[order], values[order])
    return ranks
