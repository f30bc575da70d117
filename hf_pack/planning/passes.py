"""Dividing a batch into forward passes. This follows from the hardware and never changes the result."""

from collections.abc import Sequence

import numpy as np

from hf_pack.core.example import Example, Task
from hf_pack.planning.binpack import plan_packs
from hf_pack.planning.sharing import MIN_SAVED_SHARE, shared_lengths

SHARED_TOKEN_COST = 0.125  # a shared token still has its keys and values gathered, which takes some memory


def split_into_passes(examples: Sequence[Example], task: Task, limit: int, sharing: bool) -> list[list[int]]:
    """Positions in `examples`, in groups that cost at most `limit` tokens. A longer example stands alone."""
    lengths = np.array([example.tokens(task) for example in examples])
    if lengths.sum() <= limit:
        return [list(range(len(examples)))]
    if sharing:
        order, shared = shared_lengths([example.inputs for example in examples])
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
