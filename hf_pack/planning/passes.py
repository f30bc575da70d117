"""Dividing a batch into forward passes. This follows from the hardware and never changes the result."""

from collections.abc import Sequence

import numpy as np

from hf_pack.planning.binpack import plan_packs
from hf_pack.planning.sharing import MIN_SAVED_SHARE, shared_lengths

SHARED_TOKEN_COST = 0.125  # a shared token still has its keys and values gathered, which takes some memory


def split_into_passes(lengths: np.ndarray, limit: int, openings: Sequence[np.ndarray] | None = None) -> list[list[int]]:
    """Positions in `lengths`, in groups that cost at most `limit` tokens. A longer example stands alone.

    With each example's first sequence as `openings`, those that begin alike stay together.
    """
    if lengths.sum() <= limit:
        return [list(range(len(lengths)))]
    if openings is not None:
        order, shared = shared_lengths(openings)
        if shared.sum() >= MIN_SAVED_SHARE * lengths.sum():
            return _keeping_prefixes_together(order, lengths, lengths - shared * (1 - SHARED_TOKEN_COST), limit)
    return [sorted(pack) for pack in plan_packs(np.minimum(lengths, limit), limit)]


def _keeping_prefixes_together(order: list[int], lengths: np.ndarray, costs: np.ndarray, limit: int) -> list[list[int]]:
    passes: list[list[int]] = []
    used = float("inf")
    for position in order:
        if used + costs[position] <= limit:
            passes[-1].append(position)
            used += costs[position]
        else:  # the first of a pass has nobody to share with
            passes.append([position])
            used = lengths[position]
    return passes
