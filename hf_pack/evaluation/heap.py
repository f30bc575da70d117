"""glibc keeps freed memory that lies beneath anything in use. Chunks of logits, each of another size, pile it up."""

import ctypes
import sys

import psutil

SLACK = 2**26
_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


class Heap:
    def __init__(self) -> None:
        self._process = psutil.Process()
        self._least = self._process.memory_info().rss

    def tidy(self) -> None:
        """Gives free pages back once the process has grown. Doing so every time would cost a page fault for each."""
        if _TRIM is not None and self._process.memory_info().rss > self._least + SLACK:
            _TRIM(0)
            self._least = self._process.memory_info().rss
