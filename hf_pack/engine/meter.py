"""Real tokens per second: no padding in the count, and no evaluation or saving in the time."""

import time

from hf_pack.engine.updates import Counts


class Meter:
    def __init__(self) -> None:
        self.total, self._seconds = Counts(), 0.0
        self._logged, self._logged_seconds = Counts(), 0.0
        self._started: float | None = None

    def start(self) -> None:
        self._started = time.perf_counter()

    def cancel(self) -> None:
        self._started = None

    def stop(self, counts: Counts) -> None:
        if self._started is not None:
            self._seconds += time.perf_counter() - self._started
            self.total, self._started = self.total.plus(counts), None

    def recent_rate(self) -> float:
        tokens, seconds = self.total.tokens - self._logged.tokens, self._seconds - self._logged_seconds
        self._logged, self._logged_seconds = self.total, self._seconds
        return round(tokens / max(seconds, 1e-9), 1)

    def overall_rate(self) -> float:
        return round(self.total.tokens / max(self._seconds, 1e-9), 1)
