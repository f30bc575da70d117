"""PyTorch's global modes, asked about or set aside for one device."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    enabled = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if enabled else None


@contextmanager
def random_state_kept(device: torch.device) -> Iterator[None]:
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        yield
