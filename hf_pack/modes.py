"""PyTorch's global modes, asked about or set aside for one device."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    kind = _autocast_kind(device)
    return torch.get_autocast_dtype(kind) if kind and torch.is_autocast_enabled(kind) else None


@cache
def _autocast_kind(device: torch.device) -> str | None:
    return device.type if torch.amp.is_autocast_available(device.type) else None


@contextmanager
def random_state_kept(device: torch.device) -> Iterator[None]:
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        yield
