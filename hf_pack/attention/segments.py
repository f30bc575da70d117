"""Which queries see which keys: the boundaries inside a row, and the model's own pattern inside an example."""

from collections.abc import Callable, Hashable
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch.utils._python_dispatch import _disable_current_modes

T = TypeVar("T")
Band = tuple[int, int]  # keys seen to the left and to the right of a query; -1 is all of them
CAUSAL: Band = (-1, 0)
FULL: Band = (-1, -1)


class Segments:
    """Segment i has `queries[i]` queries that attend to its `keys[i]` keys.

    With fewer queries than keys they are its *last* positions. `key_source` says where in the row each key is, when
    keys are shared between segments. `numbers` are given where the model's pattern differs from one example to the
    next: its rule knows each segment by one of them.
    """

    def __init__(
        self,
        queries: ArrayLike,
        keys: ArrayLike | None = None,
        key_source: np.ndarray | None = None,
        numbers: np.ndarray | None = None,
    ) -> None:
        self.queries = np.array(queries, dtype=np.int64)
        self.keys = self.queries if keys is None else np.array(keys, dtype=np.int64)
        self.key_source, self.numbers = key_source, numbers
        self.longest, self.most_queries = int(self.keys.max()), int(self.queries.max())
        rows = int(self.queries.sum())
        self.row_lengths = rows, int(self.keys.sum()) if key_source is None else rows  # of the queries and the keys
        self._cache: dict[Hashable, Any] = {}

    def cached(self, key: Hashable, build: Callable[[], T]) -> T:
        """Index tensors and masks are the same in every layer, so the first layer builds them."""
        if key not in self._cache:
            self._cache[key] = build()
        return self._cache[key]

    def numbers_of(self, members: slice | list[int]) -> np.ndarray | None:
        return None if self.numbers is None else self.numbers[members]

    def parts(self, most_keys: int) -> list["Segments"]:
        """Consecutive segments with shared keys, in parts that each gather at most so many, or one segment's."""
        assert self.key_source is not None
        ends, bounds = np.r_[0, np.cumsum(self.keys)], [0]
        while (start := bounds[-1]) < len(self.keys):
            bounds.append(max(start + 1, int(np.searchsorted(ends, ends[start] + most_keys, side="right")) - 1))
        return [
            Segments(
                self.queries[start:stop],
                self.keys[start:stop],
                self.key_source[ends[start] : ends[stop]],
                self.numbers_of(slice(start, stop)),
            )
            for start, stop in pairwise(bounds)
        ]


class Pattern:
    """What the model's mask builder returns during a pack: the rule, in place of a T x T tensor.

    The rule is the only place where every model states its sliding window. Some never pass it as an argument.
    """

    def __init__(
        self, *, mask_function: Callable[..., torch.Tensor], local_size: int | None = None, **_: object
    ) -> None:
        self._rule, self._local_size = mask_function, local_size

    def allows(self, queries: torch.Tensor, keys: torch.Tensor, examples: object = None) -> torch.Tensor:
        """For broadcastable positions within an example, and the examples' numbers if the rule tells them apart."""
        zero = queries.new_zeros((1,) * queries.ndim)
        allowed = self._rule(zero if examples is None else examples, zero, queries, keys)
        return allowed.expand(torch.broadcast_shapes(allowed.shape, queries.shape, keys.shape))

    def band(self, length: int, numbered: bool = False) -> Band | None:
        """The pattern as a window for examples of up to `length` tokens, or None if it is no window.

        Among `numbered` examples, a rule that asks which one it is has none.
        """
        edge = self._local_size or 0
        probed = [0, length - 1, length // 2, edge - 1, edge, edge + 1]
        with _disable_current_modes():  # these must be real tensors, also while memory is counted on fake ones
            rows = torch.tensor(probed, device="cpu").clamp(0, length - 1)
            columns = torch.arange(length, device="cpu")
            try:
                seen = self.allows(rows[:, None], columns[None, :], object() if numbered else None)
            except (RuntimeError, IndexError, TypeError):  # it does ask, or it holds tensors on the model's device
                return None
            if seen.device.type != "cpu":
                return None
            right, left = int(seen[0].sum()) - 1, int(seen[1].sum()) - 1
            distance = rows[:, None] - columns[None, :]
            if not torch.equal(seen, (distance <= left) & (distance >= -right)):
                return None
        return -1 if left == length - 1 else left, -1 if right == length - 1 and length > 1 else right
