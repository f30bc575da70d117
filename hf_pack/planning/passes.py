"""Dividing an update's examples among ranks and passes. This follows from the hardware and never changes the result.

Sorted by their tokens, examples that begin alike are neighbours. A run of neighbours then costs their tokens, less
what each shares with the one before it:

    tokens   size   link
    a b c d    4     0
    a b c e    4     3      the first two cost 5, all three 8, and the last two 7
    a x y z    4     1
"""

import heapq
from collections.abc import Sequence
from itertools import pairwise
from math import inf
from typing import NamedTuple

import numpy as np

from hf_pack.planning.binpack import plan_packs
from hf_pack.planning.prefixes import MIN_SAVED_SHARE, shared_lengths

PASS_TOKENS = 128  # about what starting another pass costs
WEAK_LINK = 8  # tokens beyond what all share. Less than that is no reason to stay together.

Groups = list[list[int]]


def split_into_passes(lengths: np.ndarray, limit: int, openings: Sequence[np.ndarray] | None = None) -> Groups:
    """Positions in `lengths`, in few and even groups that compute at most `limit` tokens. A longer one stands alone.

    With each example's first sequence as `openings`, those that begin alike stay together.
    """
    if lengths.sum() <= limit or len(lengths) == 1:
        return [list(range(len(lengths)))]
    if (ordered := SortedExamples.of(lengths, openings)) is None:
        return [sorted(group) for group in _few_and_even(lengths, limit)]
    plans = [ordered.even_runs(len(ordered.runs(limit)), limit)]
    families, costs, common = ordered.families(limit, WEAK_LINK)
    if len(plans[0]) > 1 and common < limit:
        plans.insert(0, _joined(families, _few_and_even(costs.astype(np.int64), limit - int(common))))
    return ordered.positions(min(plans, key=lambda plan: sum(map(ordered.cost, plan)) + PASS_TOKENS * len(plan)))


def deal_to_ranks(costs: np.ndarray, openings: Sequence[np.ndarray], lengths: np.ndarray, ranks: int) -> Groups | None:
    """So that the slowest rank has least to do, with `costs` less what is shared. None where next to nothing is."""
    if len(lengths) < 2 or (ordered := SortedExamples.of(lengths, openings)) is None:
        return None
    per_token = costs.sum() / lengths.sum()
    links = ordered.links * np.minimum(per_token, (costs / lengths)[ordered.order])
    ordered = SortedExamples(ordered.order, costs[ordered.order], links)
    total = ordered.cost(range(len(lengths)))
    families, family_costs, _ = ordered.families(total / ranks, WEAK_LINK * per_token)
    by_family = _joined(families, deal(family_costs, ranks))
    plans = [by_family, ordered.even_runs(ranks, total + 1), deal(ordered.sizes, ranks)]
    best = min(plans, key=lambda plan: max(map(ordered.cost, plan)))
    return ordered.positions(best) + [[] for _ in range(ranks - len(best))]


def share_of_rank(packs: Sequence[list[int]], costs: np.ndarray | None, rank: int, ranks: int, batches: int) -> Groups:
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


def compute_cost(lengths: np.ndarray, hidden_size: int | None) -> np.ndarray:
    """Relative work per example. A layer spends about 24 D^2 per token on matmuls and 4 D L on attention."""
    return lengths * (1 + lengths / (6 * hidden_size)) if hidden_size else lengths.astype(np.float64)


def deal(costs: Sequence[float] | np.ndarray, hands: int) -> Groups:
    """Positions in `costs`, dealt dearest first to the cheapest hand. A hand may stay empty."""
    dealt: Groups = [[] for _ in range(hands)]
    totals = [(0.0, hand) for hand in range(hands)]
    for position in np.argsort(-np.asarray(costs), kind="stable").tolist():
        total, hand = totals[0]
        dealt[hand].append(position)
        heapq.heapreplace(totals, (total + costs[position], hand))
    return dealt


class SortedExamples(NamedTuple):
    """Examples in the order of their tokens, with costs in any one unit."""

    order: np.ndarray
    sizes: np.ndarray
    links: np.ndarray

    @classmethod
    def of(cls, lengths: np.ndarray, openings: Sequence[np.ndarray] | None) -> "SortedExamples | None":
        """None where too little is shared to matter."""
        if openings is None:
            return None
        order, shared = shared_lengths(openings)
        if shared.sum() < MIN_SAVED_SHARE * lengths.sum():
            return None
        return cls(np.array(order), lengths[order], shared[order])

    def cost(self, places: Sequence[int]) -> float:
        """Of the examples at these places in the order, run together."""
        at = np.sort(places).astype(np.int64)
        if len(at) < 2:
            return float(self.sizes[at].sum())
        return float(self.sizes[at].sum() - np.minimum.reduceat(self.links[: at[-1] + 1], at[:-1] + 1).sum())

    def runs(self, limit: float, start: int = 0, stop: int | None = None) -> Groups:
        """As few as cost at most `limit` each."""
        runs: Groups = []
        used = inf
        examples = zip(self.sizes[start:stop].tolist(), self.links[start:stop].tolist(), strict=True)
        for place, (size, link) in enumerate(examples, start):
            if (used := used + size - link) > limit:
                runs.append([])
                used = size
            runs[-1].append(place)
        return runs

    def even_runs(self, count: int, limit: float) -> Groups:
        """At most `count`, of which the dearest is as cheap as can be. `limit` is known to allow that many."""
        low, high = 0.0, float(limit)
        while high - low > max(0.5, high / 500):
            middle = (low + high) / 2
            low, high = (low, middle) if len(self.runs(middle)) <= count else (middle, high)
        return self.runs(high)

    def families(self, limit: float, weak: float) -> tuple[Groups, np.ndarray, float]:
        """Runs of close relatives; the cost of each beside any other; and that of the prefix which all share."""
        common = float(self.links[1:].min())
        bounds = [0, *(np.flatnonzero(self.links[1:] < common + weak) + 1).tolist(), len(self.sizes)]
        families = [run for start, stop in pairwise(bounds) for run in self.runs(limit, start, stop)]
        spans = [(run[0], run[-1] + 1) for run in families]
        costs = [self.sizes[start:stop].sum() - self.links[start + 1 : stop].sum() for start, stop in spans]
        return families, np.array(costs) - common, common

    def positions(self, groups: Groups) -> Groups:
        return [self.order[sorted(group)].tolist() for group in groups]


def _few_and_even(lengths: np.ndarray, limit: int) -> Groups:
    alone, others = np.flatnonzero(lengths >= limit), np.flatnonzero(lengths < limit)
    sizes = np.maximum(lengths[others], 1)
    groups: Groups = []
    if len(others):
        groups = deal(sizes, -(-int(sizes.sum()) // limit))
        if max(sizes[group].sum() for group in groups) > limit:
            packs = list(plan_packs(sizes, limit))
            dealt = deal(sizes, len(packs))
            groups = dealt if max(sizes[group].sum() for group in dealt) <= limit else packs
    return [[position] for position in alone.tolist()] + [others[group].tolist() for group in groups]


def _joined(families: Groups, groups: Groups) -> Groups:
    return [[place for family in group for place in families[family]] for group in groups]
