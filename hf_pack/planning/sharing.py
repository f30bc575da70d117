"""Finding the prefixes that the examples of a pack have in common.

After sorting, the longest prefix that an example shares with any earlier one is shared with its neighbour. So one
comparison per example finds the whole prefix tree: several prefixes per pack, and prefixes of prefixes.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from hf_pack.core.pack import Sharing, starts_of

MIN_PREFIX = 4  # shorter ones are chance, and cost more in masks than they save
MIN_SAVED_SHARE = 0.04


def common_length(one: np.ndarray, other: np.ndarray) -> int:
    differs = one[: len(other)] != other[: len(one)]
    return int(differs.argmax()) if differs.any() else len(differs)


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
