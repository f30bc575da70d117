"""PyTorch's modes and hooks, asked about or set aside for a moment."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache

import torch


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    kind = _autocast_kind(device)
    return torch.get_autocast_dtype(kind) if kind and torch.is_autocast_enabled(kind) else None


@cache
def _autocast_kind(device: torch.device) -> str | None:
    return device.type if torch.amp.is_autocast_available(device.type) else None


def cast(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return x if x.dtype is dtype else x.to(dtype)


@contextmanager
def learning_apart() -> Iterator[None]:
    """For a backward pass of our own inside somebody's forward, which may be checkpointed or have gradients off.

    It stays on this thread, which may hold the model's lock.
    """
    hooks = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)
    with torch.inference_mode(False), torch.enable_grad(), hooks, torch.autograd.set_multithreading_enabled(False):
        yield


@contextmanager
def random_state_kept(device: torch.device) -> Iterator[None]:
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        yield


@contextmanager
def without_gradient_hooks(tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    """Those of `register_hook`. Autograd holds each tensor's table itself, so it is emptied and not replaced."""
    tables = [(hooks, dict(hooks)) for tensor in tensors if (hooks := tensor._backward_hooks)]
    for hooks, _ in tables:
        hooks.clear()
    try:
        yield
    finally:
        for hooks, before in tables:
            hooks.update(before)
