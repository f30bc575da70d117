"""What examples begin with in common: exactly within a pack, and by hashes across a dataset.

Within a pack, after sorting, the longest prefix that an example shares with any earlier one is shared with its
neighbour. So one comparison per example finds the whole prefix tree: several prefixes, and prefixes of prefixes.

Across a dataset, an example is hashed at depths that grow by 9%, which is some 40 numbers for 512 tokens. At each
depth, equal hashes give the tree of all prefixes. A group is a branch that fits in an update, such as the questions on
one document. A larger branch is a group too if it is long, unless it is so common that any update shares it anyway.
Updates are then cut so that they keep groups together.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from hf_pack.core.pack import Sharing, positions_of, starts_of

STEP, GROWTH = 4, 2 ** (1 / 8)
SMALL_GAIN = 8  # tokens that a branch within one update has to add to what is shared above it
LARGE_GAIN, LARGE_SHARE = 24, 0.2  # the same for a larger one, and as a share of its examples' other tokens
COMMON = 4  # of its examples in a random update

Chunk = tuple[np.ndarray, np.ndarray]  # some examples' tokens end to end, and their lengths
MIN_PREFIX = 4  # shorter ones are chance, and cost more in masks than they save
MIN_SAVED_SHARE = 0.04


def find_sharing(texts: Sequence[np.ndarray], limit: float = np.inf) -> Sharing | None:
    """None when too little is shared to pay for gathering keys and values, unless the texts exceed `limit` tokens."""
    lengths = np.array([len(text) for text in texts])
    order, shared = shared_lengths(texts)
    if not shared.any() or (shared.sum() < MIN_SAVED_SHARE * lengths.sum() and lengths.sum() <= limit):
        return None

    queries = lengths - shared
    starts, computed_starts = starts_of(lengths), starts_of(queries)
    source = np.empty(lengths.sum(), dtype=np.int64)
    for before, this in zip([order[0], *order], order, strict=False):
        fresh = starts[this] + shared[this]
        source[starts[this] : fresh] = source[starts[before] : starts[before] + shared[this]]
        source[fresh : fresh + queries[this]] = computed_starts[this] + np.arange(queries[this])
    kept = np.arange(queries.sum()) + np.repeat(starts + shared - computed_starts, queries)
    return Sharing(kept, source, tuple(queries.tolist()))


def shared_lengths(texts: Sequence[np.ndarray]) -> tuple[list[int], np.ndarray]:
    """The texts' sorted order, and how many tokens each takes over from the one before it in that order."""
    keys = [text.tobytes() for text in texts]
    order = sorted(range(len(texts)), key=keys.__getitem__)
    shared = np.zeros(len(texts), dtype=np.int64)
    for before, this in pairwise(order):
        limit = min(len(texts[before]), len(texts[this]) - 1)  # every example keeps a query of its own
        head = MIN_PREFIX * texts[this].itemsize
        if limit >= MIN_PREFIX and keys[before][:head] == keys[this][:head]:
            shared[this] = common_length(texts[before][:limit], texts[this][:limit])
    return order, shared


def distinct_tokens(texts: Sequence[np.ndarray]) -> int:
    """What it takes to compute them with every prefix shared."""
    return sum(map(len, texts)) - (int(shared_lengths(texts)[1].sum()) if len(texts) > 1 else 0)


def common_length(one: np.ndarray, other: np.ndarray) -> int:
    differs = one[: len(other)] != other[: len(one)]
    return int(differs.argmax()) if differs.any() else len(differs)


@dataclass
class Hashes:
    lengths: np.ndarray
    levels: list[np.ndarray]  # for each depth, a hash for each example that is at least so long

    @classmethod
    def of(cls, chunks: Iterable[Chunk]) -> "Hashes":
        lengths, levels = [], list[list[np.ndarray]]()
        for tokens, sizes in chunks:
            weights = np.random.default_rng(0).integers(2**63, size=sizes.max(), dtype=np.uint64) * 2 + 1
            sums = np.r_[np.uint64(0), np.cumsum((tokens.astype(np.uint64) + 1) * weights[positions_of(sizes)])]
            starts = starts_of(sizes)
            for level, depth in enumerate(_depths()):
                if not len(long := starts[sizes >= depth]):
                    break
                if level == len(levels):
                    levels.append([])
                levels[level].append(((sums[long + depth] - sums[long]) >> np.uint64(32)).astype(np.uint32))
            lengths.append(sizes)
        return cls(np.concatenate(lengths), [np.concatenate(levels.pop(0)) for _ in range(len(levels))])

    def groups(self, per_update: int) -> np.ndarray:
        """A number for each example. It is the same within a group, and an example's own if it is in none."""
        count, lengths = len(self.lengths), self.lengths
        group, taken = np.arange(count), count
        rows, node = np.arange(count), np.zeros(count, dtype=np.int64)  # those still in a branch with others
        common, base = np.zeros((2, count), np.int32)  # depths of the last common and large branch
        in_large = np.zeros(count, dtype=bool)
        for depth, hashes in zip(_depths(), self.levels, strict=False):
            deep = lengths[rows] >= depth
            rows, node = rows[deep], node[deep]
            if not len(rows):
                break
            keys = node << 32 | hashes[np.cumsum(lengths >= depth)[rows] - 1]
            _, node, sizes = np.unique(keys, return_inverse=True, return_counts=True)
            size, mean_length = sizes[node], (np.bincount(node, lengths[rows]) / sizes)[node]
            large, above = size > per_update, common[rows]
            is_common = large & (size * per_update >= COMMON * count)
            long = large & ~is_common & (depth - above >= np.maximum(LARGE_GAIN, LARGE_SHARE * (mean_length - above)))
            # To leave a long branch, a small one has to gain more than it gives up.
            needed = np.maximum(SMALL_GAIN, in_large[rows] * (base[rows] - above))
            small = ~large & (size > 1) & (depth - base[rows] >= needed)
            group[rows[long | small]] = taken + node[long | small]
            taken += len(sizes)
            common[rows[is_common]] = base[rows[large]] = depth
            in_large[rows[long]] = True
            undecided = (size > 1) & ~small
            rows, node = rows[undecided], node[undecided]
        return group


def _depths() -> Iterator[int]:
    depth = SMALL_GAIN
    while True:
        yield depth
        depth = max(depth + STEP, int(depth * GROWTH))


def shuffled_groups(groups: np.ndarray, most: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """All examples in a new order, and the sizes of its runs: groups, or parts of at most `most` of one."""
    order = rng.permutation(len(groups))
    order = order[np.argsort(groups[order], kind="stable")]
    counts = np.diff(np.flatnonzero(np.r_[True, np.diff(groups[order]) != 0, True]))
    starts = np.flatnonzero(positions_of(counts) % most == 0)
    turn = rng.permutation(len(starts))
    starts, sizes = starts[turn], np.diff(np.r_[starts, len(order)])[turn]
    return order[np.repeat(starts, sizes) + positions_of(sizes)], sizes


def in_full_updates(order: np.ndarray, sizes: np.ndarray, per_update: int) -> np.ndarray:
    """`order`, changed so that cutting it every `per_update` examples parts few groups.

    Where the next group does not fit, a smaller one from later on does. Failing that, a group is broken up, and its
    remains fill the next gaps too.
    """
    starts, waiting = starts_of(sizes).tolist(), dict[int, list[int]]()
    for number, size in enumerate(sizes.tolist()):
        waiting.setdefault(size, []).append(number)
    used, room = bytearray(len(sizes)), per_update
    taken, broken = list[tuple[int, int]](), (0, 0)  # pieces of `order`, as their start and size

    def largest_that_fits() -> tuple[int, int] | None:
        for size in sorted((size for size in waiting if size <= room), reverse=True):
            while waiting[size]:
                if not used[number := waiting[size].pop()]:
                    used[number] = True
                    return starts[number], size
            del waiting[size]
        return None

    for number, size in enumerate(sizes.tolist()):
        while not used[number]:
            piece = (starts[number], size) if size <= room else largest_that_fits()
            used[number] = size <= room or not (piece or broken[1])
            if piece is None:
                start, left = broken if broken[1] else (starts[number], size)
                piece, broken = (start, min(room, left)), (start + min(room, left), left - min(room, left))
            taken.append(piece)
            room = room - piece[1] or per_update
    firsts, counts = np.array([*taken, broken]).T
    return order[np.repeat(firsts, counts) + positions_of(counts)]


def bounds_by_tokens(lengths: np.ndarray, sizes: np.ndarray, batches: int, per_update: int) -> np.ndarray:
    """Cuts examples into `batches` of about equal tokens. An update ends between two groups, if that is near."""
    ends, between = np.r_[0, np.cumsum(lengths)], np.r_[0, np.cumsum(sizes)]

    def nearest(places: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        after = np.searchsorted(ends[places], tokens).clip(1, len(places) - 1)
        return places[after - (tokens - ends[places[after - 1]] < ends[places[after]] - tokens)]

    every, firsts = np.arange(len(ends)), np.r_[0:batches:per_update, batches]
    even = firsts * (ends[-1] / batches)
    snapped = nearest(between, even)
    cuts = np.where(abs(ends[snapped] - even) < per_update * ends[-1] / batches / 2, snapped, nearest(every, even))
    steps = np.arange(len(cuts))  # a batch may be empty, but an update may not
    cuts = np.minimum(np.maximum.accumulate(cuts - steps), len(lengths) - steps[-1]) + steps
    return nearest(every, np.interp(np.arange(batches + 1), firsts, ends[cuts]))
