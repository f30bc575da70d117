"""Bin packing: lengths in, packs of example indices out. No token is read or copied.

It works on a histogram, and so decides which *lengths* share a pack. A histogram h is k * (h // k) + h % k. Packing the
small histogram h // k once and repeating it k times costs the same for a million examples as for a billion; the
remainder is packed the same way with a smaller k.

Each pack opens with the longest length left, is filled at random, and is closed with the one or two lengths that fit
best. Examples are then assigned to those slots by seed. The number of packs does not depend on the seed, so every epoch
has the same length.
"""

import random
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import NamedTuple, overload

import numpy as np
from numpy.typing import ArrayLike

LEVEL_ITEMS = 30_000  # lengths that are packed one by one, in Python, at a time
PAIR_TRIES = 8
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
    def __getitem__(self, item: int | slice | np.ndarray) -> "list[int] | Plan":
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


class Rule(NamedTuple):
    mix: bool  # fill a roomy pack with random lengths first, so that it holds long and short examples alike
    tolerated_gap: int  # close a pack with one length if that leaves at most this gap; otherwise look for two


class Level(NamedTuple):
    """Packs of `sizes[i]` lengths each, laid end to end in `lengths`, used `repeats` times."""

    lengths: np.ndarray
    sizes: np.ndarray
    repeats: int


class Planner:
    """`plan_packs` for many seeds, doing the seed-independent work once."""

    def __init__(self, lengths: ArrayLike, capacity: int) -> None:
        self.lengths = checked_lengths(lengths, capacity, "capacity")
        self.capacity = capacity
        self._histogram = np.bincount(self.lengths)
        self._levels: list[Level] = []
        if len(self.lengths):
            self._rule = _choose_rule(self._histogram, capacity)
            self._levels = _lay_out(self._histogram, capacity, self._rule, random.Random(0))

    def __len__(self) -> int:
        return _count_packs(self._levels)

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
                levels = _lay_out(self._histogram, self.capacity, self._rule, random.Random(seed))
                if _count_packs(levels) == len(self):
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


def _count_packs(levels: list[Level]) -> int:
    return sum(len(level.sizes) * level.repeats for level in levels)


def _choose_rule(histogram: np.ndarray, capacity: int) -> Rule:
    """The rule that needs the fewest packs on a sample.

    Short examples are the scarce resource when two or three fill a pack: spending them on small gaps leaves none for
    the large ones. Where that line lies depends on the data, so it is searched for.
    """
    ends = np.cumsum(histogram)
    sample = np.searchsorted(ends, np.arange(0, ends[-1], -(-ends[-1] // (LEVEL_ITEMS // 3))), side="right").tolist()
    median = sample[len(sample) // 2]
    good_enough = -(-sum(sample) // capacity) * 1.002
    best, fewest = Rule(True, 0), float("inf")
    for rule in [best, *(Rule(False, gap) for gap in sorted({median * step // 24 for step in range(25)}))]:
        packs = len(_pack(list(sample), capacity, rule, random.Random(0)))
        if packs < fewest * 0.999:
            best, fewest = rule, packs
        if fewest <= good_enough:
            break
    return best


def _lay_out(histogram: np.ndarray, capacity: int, rule: Rule, rng: random.Random) -> list[Level]:
    """Packs for `histogram[n]` examples of each length n."""
    left, levels, repeats = histogram.copy(), [], int(histogram.sum())
    while total := int(left.sum()):
        repeats = max(1, min(repeats // 2, total // max(LEVEL_ITEMS, 3 * int(np.count_nonzero(left)))))
        packs = _pack_in_shards(np.repeat(np.arange(len(left)), left // repeats), capacity, rule, rng)
        if repeats > 1:
            packs.pop()  # the part-filled last pack must not be repeated
        lengths = np.array([length for pack in packs for length in pack], dtype=np.int64)
        levels.append(Level(lengths, np.array([len(pack) for pack in packs], dtype=np.int64), repeats))
        left -= np.bincount(lengths, minlength=len(left)) * repeats
    return levels


def _pack_in_shards(items: np.ndarray, capacity: int, rule: Rule, rng: random.Random) -> list[list[int]]:
    """`_pack` on interleaved shards, because deleting from one huge list is quadratic."""
    shards = max(1, len(items) // LEVEL_ITEMS)
    packs: list[list[int]] = [[]]
    for shard in range(shards):
        packs += _pack(sorted(items[shard::shards].tolist() + packs.pop()), capacity, rule, rng)
    return packs


def _pack(items: list[int], capacity: int, rule: Rule, rng: random.Random) -> list[list[int]]:
    """Empties the sorted list `items` into packs. Each pack opens with the longest length left."""
    reserve = 2 * items[len(items) // 2]  # room kept for closing a pack exactly
    packs = []
    while items:
        pack = [items.pop()]
        room = capacity - pack[0]
        while rule.mix and room >= 2 * reserve and (fitting := bisect_right(items, room - reserve)):
            pack.append(items.pop(int(rng.random() * fitting)))
            room -= pack[-1]
        while items and items[0] <= room:
            for position in _closest_fit(items, room, rule.tolerated_gap, rng):
                pack.append(items.pop(position))
                room -= pack[-1]
        packs.append(pack)
    return packs


def _closest_fit(items: list[int], room: int, tolerated_gap: int, rng: random.Random) -> tuple[int, ...]:
    """Positions, last first, of the one or two items that come closest to filling `room`."""
    best: tuple[int, ...] = (bisect_right(items, room) - 1,)
    gap = room - items[best[0]]
    if gap <= tolerated_gap or not (pairable := bisect_right(items, room - items[0])):
        return best
    for _ in range(PAIR_TRIES):
        first = int(rng.random() * pairable)
        second = bisect_right(items, room - items[first]) - 1
        second -= second == first
        if second >= 0 and (pair_gap := room - items[first] - items[second]) < gap:
            best, gap = (max(first, second), min(first, second)), pair_gap
            if gap == 0:
                break
    return best


def _rank_among_equals(values: np.ndarray) -> np.ndarray:
    """[5, 3, 5, 5, 3] -> [0, 0, 1, 2, 1]"""
    order = np.argsort(values, kind="stable")
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(values)) - np.searchsorted(values[order], values[order])
    return ranks
