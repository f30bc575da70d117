"""What the logs say beside the loss. Speed is in real tokens, and leaves out the time of evaluating and saving."""

import time
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import torch

from hf_pack.core.machine import gather


class Counts(NamedTuple):
    examples: int = 0
    tokens: int = 0
    weight: float = 0.0  # the loss's denominator

    @staticmethod
    def total(parts: Iterable["Counts"]) -> "Counts":
        return Counts._make(map(sum, zip(Counts(), *parts, strict=True)))


class Meter:
    def __init__(self, has_metrics: bool) -> None:
        self.total, self._seconds = Counts(), 0.0
        self._logged, self._logged_seconds = Counts(), 0.0
        self._started: float | None = None
        self._has_metrics, self._sums, self._weight = has_metrics, dict[str, torch.Tensor](), 0.0

    def start(self) -> None:
        self._started = time.perf_counter()

    def cancel(self) -> None:
        self._started = None

    def stop(self, counts: Counts, metrics: list[dict[str, torch.Tensor]]) -> None:
        if self._started is not None:
            self._seconds += time.perf_counter() - self._started
            self.total, self._started = Counts.total([self.total, counts]), None
            self._weight += counts.weight
            for name, value in (pair for of_a_pass in metrics for pair in of_a_pass.items()):
                self._sums[name] = self._sums.get(name, 0) + value

    def recent_metrics(self) -> dict[str, float]:
        """The objective's, since the last time. Every rank must ask."""
        sums = Counter[str]()
        for of_a_rank in (
            gather({name: float(value) for name, value in self._sums.items()}) if self._has_metrics else ()
        ):
            sums.update(of_a_rank)
        weight, self._weight, self._sums = self._weight, 0.0, {}
        return {name: value / (weight or 1) for name, value in sums.items()}

    def recent_rate(self) -> float:
        tokens, seconds = self.total.tokens - self._logged.tokens, self._seconds - self._logged_seconds
        self._logged, self._logged_seconds = self.total, self._seconds
        return round(tokens / max(seconds, 1e-9), 1)

    def overall_rate(self) -> float:
        return round(self.total.tokens / max(self._seconds, 1e-9), 1)
