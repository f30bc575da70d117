"""Moving chunks of logits to the host while the device computes the next ones."""

from dataclasses import dataclass
from typing import Any

import torch


@dataclass
class _Slot:
    buffer: torch.Tensor | None = None  # pinned bytes, reused
    staged: torch.Tensor | None = None
    destination: torch.Tensor | None = None
    done: Any = None


class Offloader:
    """On CUDA, a side stream copies into one pinned buffer while the host empties the other."""

    def __init__(self) -> None:
        self._slots = [_Slot(), _Slot()]
        self._stream: Any = None

    def copy(self, source: torch.Tensor, destination: torch.Tensor) -> None:
        """`destination` holds `source` once `wait` has returned."""
        if source.is_cuda:
            self._stage(source, destination)
        else:
            destination.copy_(source)

    def wait(self) -> None:
        for slot in self._slots:
            self._deliver(slot)

    def _stage(self, source: torch.Tensor, destination: torch.Tensor) -> None:
        self._slots.reverse()
        slot, size = self._slots[0], source.numel() * source.element_size()
        self._deliver(slot)
        if slot.buffer is None or len(slot.buffer) < size:
            slot.buffer = _pinned(size)
        self._stream = self._stream or torch.cuda.Stream(source.device)
        self._stream.wait_stream(torch.cuda.current_stream(source.device))
        slot.staged, slot.destination = slot.buffer[:size].view(source.dtype).view(source.shape), destination
        with torch.cuda.stream(self._stream):
            slot.staged.copy_(source, non_blocking=True)
        source.record_stream(self._stream)  # or the allocator could hand its memory out before the copy has read it
        slot.done = self._stream.record_event()

    @staticmethod
    def _deliver(slot: _Slot) -> None:
        if slot.destination is not None and slot.staged is not None:
            slot.done.synchronize()
            slot.destination.copy_(slot.staged)
            slot.destination = slot.staged = None


def _pinned(size: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, pin_memory=True)
