"""Per-example arrays gathered into the padded arrays that `compute_metrics` expects, in bounded memory.

Logits go into one array of [examples, longest, ...] in which only real positions are ever written. The operating
system backs pages when they are first written, so the padding reads as zeros and takes neither RAM nor disk.
"""

import errno
import mmap
import os
import shutil
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import IO

import numpy as np

from hf_pack.core.example import IGNORE
from hf_pack.core.text import format_size

SMALL = 2**20
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)
CHEAPER = (
    "Choose eval_metrics, which keep no logits, or keep less: preprocess_logits_for_metrics, eval_top_k, "
    "eval_logits='supervised' or eval_logits_dtype='float16'. Or stream with iter_predictions, or point "
    "eval_offload_dir at a larger disk."
)


@dataclass(frozen=True)
class Room:
    host_bytes: int
    directory: str
    sharers: int = 1  # processes on this machine, each of which holds all the predictions

    def check(self, size: int) -> None:
        if size <= self.host_bytes:
            return
        os.makedirs(self.directory, exist_ok=True)
        if size * self.sharers > (free := shutil.disk_usage(self.directory).free):
            raise OSError(
                errno.ENOSPC,
                f"The logits of this dataset take {format_size(size * self.sharers)}. That is more than "
                f"eval_host_memory ({format_size(self.host_bytes)}) and more than the {format_size(free)} free in "
                f"{self.directory}. {CHEAPER}",
            )


class Column:
    """Collects one array per example, each with a leading axis of 1. `lengths` are their expected positions."""

    def __init__(self, lengths: Sequence[int], room: Room) -> None:
        self._lengths, self._room = lengths, room
        self._small: list[np.ndarray] = []
        self._wide: np.ndarray | None = None
        self._file: IO[bytes] | None = None
        self._shape: tuple[int, ...] = ()
        self._dtype = np.dtype(np.float32)
        self._rows = 0

    def append(self, array: np.ndarray) -> None:
        if not self._rows and array.ndim > 2 and len(array) == 1 and 0 <= self._lengths[0] - array.shape[1] <= 1:
            self._open(array, dropped=self._lengths[0] - array.shape[1])
        self._rows += 1
        if not self._shape:
            self._small.append(array)
        elif len(array) != 1 or array.shape[1] > self._shape[1] or array.shape[2:] != self._shape[2:]:
            raise ValueError(f"preprocess_logits_for_metrics returned shape {array.shape} for a row of {self._shape}.")
        elif self._wide is not None:
            self._wide[self._rows - 1, : array.shape[1]] = array[0]
        else:
            self._write(np.ascontiguousarray(array, dtype=self._dtype))

    def finish(self) -> np.ndarray:
        if self._file is not None:
            mapping = mmap.mmap(self._file.fileno(), 0)
            self._wide = np.frombuffer(mapping, self._dtype).reshape(self._shape)
        self.close()
        return pad_and_join(self._small) if self._wide is None else self._wide

    def close(self) -> None:
        """The file has no name, so it is gone as soon as it is closed and the last array over it is freed."""
        if self._file is not None:
            self._file.close()
            self._file = None

    def _open(self, first: np.ndarray, dropped: int) -> None:
        self._shape, self._dtype = (len(self._lengths), max(self._lengths) - dropped, *first.shape[2:]), first.dtype
        size, span = sum(self._lengths) * prod(first.shape[2:]) * first.itemsize, prod(self._shape) * first.itemsize
        if size > self._room.host_bytes and span:
            self._room.check(size)
            self._file = tempfile.TemporaryFile(dir=self._room.directory, buffering=0)  # noqa: SIM115
            self._file.truncate(span)
        elif span < SMALL or not _NO_RESERVE:
            self._wide = np.zeros(self._shape, self._dtype)
        else:  # not np.zeros, which asks for huge pages and so would back the padding too
            mapping = mmap.mmap(-1, span, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE)
            mapping.madvise(mmap.MADV_NOHUGEPAGE)
            self._wide = np.frombuffer(mapping, self._dtype).reshape(self._shape)

    def _write(self, array: np.ndarray) -> None:
        """Through the file and not the mapping, where a full disk would be a bus error instead of an exception."""
        assert self._file is not None
        try:
            self._file.seek((self._rows - 1) * prod(self._shape[1:]) * array.itemsize)
            data = array.reshape(-1).view(np.uint8).data
            while data:
                data = data[self._file.write(data) :]
        except OSError as error:
            self.close()
            cause = f"Writing logits to {self._room.directory} failed at example {self._rows - 1}: {error.strerror}."
            raise OSError(error.errno, f"{cause} {CHEAPER}") from None


def pad_and_join(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Joins along the first axis and pads the second with -100, as the stock Trainer does."""
    arrays = [np.atleast_1d(array) for array in arrays]
    if arrays[0].ndim == 1 or len({array.shape[1] for array in arrays}) == 1:
        return np.concatenate(arrays)
    shape = (sum(map(len, arrays)), max(array.shape[1] for array in arrays), *arrays[0].shape[2:])
    joined, row = np.full(shape, IGNORE if arrays[0].dtype.kind in "if" else 0, dtype=arrays[0].dtype), 0
    for array in arrays:
        joined[row : row + len(array), : array.shape[1]] = array
        row += len(array)
    return joined
