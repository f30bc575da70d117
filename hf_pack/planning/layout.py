"""Bin packing on a histogram: which *lengths* share a pack.

A histogram h is k * (h // k) + h % k. Packing the small histogram h // k once and repeating it k times costs the same
for a million examples as for a billion; the remainder is packed the same way with a smaller k.
"""

import random
from bisect import bisect_right
from typing import NamedTuple

import numpy as np

LEVEL_ITEMS = 30_000  # lengths that are packed one by one, in Python, at a time
PAIR_TRIES = 8


class Rule(NamedTuple):
    mix: bool  # fill a roomy pack with random lengths first, so that it holds long and short examples alike
    tolerated_gap: int  # close a pack with one length if that leaves at most this gap; otherwise look for two


class Level(NamedTuple):
    """Packs of `sizes[i]` lengths each, laid end to end in `lengths`, used `repeats` times."""

    lengths: np.ndarray
    sizes: np.ndarray
    repeats: int


def count_packs(levels: list[Level]) -> int:
    return sum(len(level.sizes) * level.repeats for level in levels)


def choose_rule(histogram: np.ndarray, capacity: int) -> Rule:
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


def lay_out(histogram: np.ndarray, capacity: int, rule: Rule, rng: random.Random) -> list[Level]:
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
