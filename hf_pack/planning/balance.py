"""Dividing the examples of one update among ranks, so that no rank waits long for another."""

import heapq
from collections.abc import Sequence

import numpy as np


def compute_cost(lengths: np.ndarray, hidden_size: int | None) -> np.ndarray:
    """Relative work per example. A layer spends about 24 D^2 per token on matmuls and 4 D L on attention."""
    return lengths * (1 + lengths / (6 * hidden_size)) if hidden_size else lengths.astype(np.float64)


def deal(costs: Sequence[float] | np.ndarray, hands: int) -> list[list[int]]:
    """Positions in `costs`, dealt dearest first to the cheapest hand. A hand may stay empty."""
    dealt: list[list[int]] = [[] for _ in range(hands)]
    totals = [(0.0, hand) for hand in range(hands)]
    for position in np.argsort(-np.asarray(costs), kind="stable").tolist():
        total, hand = totals[0]
        dealt[hand].append(position)
        heapq.heapreplace(totals, (total + costs[position], hand))
    return dealt


def share_of_rank(
    packs: Sequence[list[int]], costs: np.ndarray | None, rank: int, ranks: int, batches: int
) -> list[list[int]]:
    """This rank's `batches` micro-batches of the update made of `packs`. An empty one stands for a dummy batch.

    With `costs` (by example index) the update's examples are dealt anew; without, whole packs are handed round.
    Either way the update holds the same examples on any number of ranks.
    """
    if ranks == 1 or costs is None:
        hand = list(packs)[rank::ranks]
        return hand + [[] for _ in range(batches - len(hand))]
    examples = np.array([index for pack in packs for index in pack], dtype=np.int64)
    mine = examples[sorted(deal(costs[examples], ranks)[rank])]  # in the update's order, however it is spelled
    middles = np.cumsum(costs[mine]) - costs[mine] / 2
    cuts = np.searchsorted(middles, np.arange(1, batches) * costs[mine].sum() / batches)
    return [part.tolist() for part in np.split(mine, cuts)]
