"""Collating the next update's batches while the device is still busy with this one."""

from collections.abc import Iterator
from itertools import islice
from typing import Any


class Lookahead:
    def __init__(self) -> None:
        self._source: Iterator[Any] = iter(())
        self._ready: list[Any] = []

    def take(self, source: Iterator[Any], count: int) -> list[Any]:
        if source is not self._source:  # a new epoch
            self._source, self._ready = source, []
        self.fill(count)
        taken, self._ready = self._ready[:count], self._ready[count:]
        return taken

    def fill(self, count: int) -> None:
        self._ready += islice(self._source, max(0, count - len(self._ready)))
