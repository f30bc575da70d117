"""Timing a process while also timing the machine, whose speed may halve from one minute to the next.

Every second the process is suspended, and this one multiplies matrices for a moment. The pauses are not counted.
"""

import statistics
import time
from typing import Any, NamedTuple

import psutil
import torch

from benchmarks.harness import isolated
from hf_pack.kernels.matmul import linear

INTERVAL = 1.0
PRODUCTS = 5


class Pause(NamedTuple):
    start: float
    end: float
    rate: float  # FLOP/s


def paced(function: str, **arguments: Any) -> dict[str, Any]:
    """Like `isolated`, for a function that returns its `tokens` and the `span` of `time.monotonic` that they took."""
    x, weight = torch.randn(1024, 576), torch.randn(1536, 576)  # as in SmolLM2's MLP
    pauses = []

    def pause(process: psutil.Process) -> None:
        start = time.monotonic()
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
        pauses.append(Pause(start, time.monotonic(), rate))

    result = isolated(function, every=(INTERVAL, pause), **arguments)
    if "failed" in result:
        return result
    start, end = result.pop("span")
    seconds = end - start - sum(max(0.0, min(own.end, end) - max(own.start, start)) for own in pauses)
    during = [own.rate for own in pauses if start - INTERVAL < own.end and own.start < end + INTERVAL]
    return result | {"tokens_per_second": result["tokens"] / seconds, "matmul_rate": statistics.mean(during)}
