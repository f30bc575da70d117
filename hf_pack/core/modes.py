"""PyTorch's modes and hooks, asked about or set aside for a moment."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any, TypeVar

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.utils._python_dispatch import _disable_current_modes

T = TypeVar("T")
_THREAD = threading.local()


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
def without_cudnn_attention() -> Iterator[None]:
    """On an H100, SDPA prefers cuDNN, which builds a plan for every new shape. Ours change from call to call."""
    before = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(before)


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


def as_needed(pieces: Sequence[T], tensor: torch.Tensor) -> Sequence[T]:
    """The pieces of some work. While memory is counted on fake tensors, the last two take as much as any."""
    return pieces[-2:] if is_fake(tensor) else pieces


class Replay:
    """The random state and the precision of this moment, for a backward pass that computes something again."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._dtype = device, autocast_dtype(device)
        self._backend: Any = None if device.type in ("cpu", "meta") else torch.get_device_module(device)
        with _disable_current_modes():
            self._states = torch.get_rng_state(), self._backend and self._backend.get_rng_state(device)

    @contextmanager
    def draws(self) -> Iterator[None]:
        present = Replay(self._device)
        self._restore()
        try:
            yield
        finally:
            present._restore()

    def precision(self) -> AbstractContextManager[Any]:
        """Without autocast's cache: a weight that was cast with gradients off must not be found there later."""
        return torch.autocast(self._device.type, self._dtype, cache_enabled=False) if self._dtype else nullcontext()

    def gradients(
        self, function: Callable[..., torch.Tensor], arguments: Sequence[Any], of: Sequence[Any], upstream: torch.Tensor
    ) -> tuple[Any, ...]:
        with learning_apart():
            with self.precision():
                output = function(*arguments)
            return torch.autograd.grad(output, of, upstream.to(output.dtype), allow_unused=True)

    def _restore(self) -> None:
        with _disable_current_modes():
            torch.set_rng_state(self._states[0])
            if self._backend:
                self._backend.set_rng_state(self._states[1], self._device)


@contextmanager
def on_host() -> Iterator[None]:
    """What is allocated inside is no part of the device's memory, even where a CPU stands in for the device."""
    _THREAD.on_host = True
    try:
        yield
    finally:
        _THREAD.on_host = False


def is_on_host() -> bool:
    return getattr(_THREAD, "on_host", False)
