"""Timing a process while also timing the machine, whose speed may halve from one minute to the next.

Every second the process is suspended, and this one multiplies matrices for a moment. The pauses are not counted.
"""

import statistics
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import psutil
import torch

from benchmarks.harness import isolated
from hf_pack.fused import linear

PRODUCTS = 5


class Pause(NamedTuple):
    start: float
    end: float
    rate: float  # FLOP/s


class Pace:
    def __init__(self, interval: float = 1.0) -> None:
        self.interval = interval
        self.pauses: list[Pause] = []
        self._factors = torch.randn(1024, 576), torch.randn(1536, 576)  # as in SmolLM2's MLP

    def run(self, function: str, **arguments: Any) -> dict[str, Any]:
        return isolated(function, every=(self.interval, self._pause), **arguments)

    def figures(self, tokens: int, span: Sequence[float]) -> dict[str, float]:
        """For work that the process did between two readings of `time.monotonic`."""
        start, end = span
        seconds = end - start - sum(max(0.0, min(own.end, end) - max(own.start, start)) for own in self.pauses)
        near = [own.rate for own in self.pauses if start - self.interval < own.end and own.start < end + self.interval]
        return {"tokens_per_second": tokens / seconds, "matmul_rate": statistics.mean(near)}

    def _pause(self, process: psutil.Process) -> None:
        (x, weight), start = self._factors, time.monotonic()
        process.suspend()
        try:
            linear(x, weight)  # wakes the threads and fills the caches
            warm = time.monotonic()
            for _ in range(PRODUCTS):
                linear(x, weight)
            rate = PRODUCTS * 2 * x.numel() * len(weight) / (time.monotonic() - warm)
            time.sleep(0.02)  # until the threads have stopped spinning
        finally:
            process.resume()
        self.pauses.append(Pause(start, time.monotonic(), rate))


def paced(function: str, **arguments: Any) -> dict[str, Any]:
    """Like `isolated`, for a function that returns its `tokens` and the `span` of time that they took."""
    result = (pace := Pace()).run(function, **arguments)
    if "failed" in result:
        return result
    figures = pace.figures(result["tokens"], result.pop("span"))
    return result | figures
