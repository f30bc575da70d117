"""The modes of PyTorch and of this thread: asked about, set for a moment, or brought back for a backward pass."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any, TypeVar

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

_THREAD = threading.local()
T = TypeVar("T")
RECOVERS = ("cpu",)  # the devices that can be used again after an index out of range
_ALONG_A_DIMENSION = {"gather", "index_add", "index_copy", "index_select", "scatter", "scatter_add", "scatter_reduce"}


@contextmanager
def running() -> Iterator[None]:
    """Inside, the rows that a model is called with are ours, so `enable_packing` leaves them alone."""
    before = is_running()
    _THREAD.running = True
    try:
        yield
    finally:
        _THREAD.running = before


def is_running() -> bool:
    return getattr(_THREAD, "running", False)


def version_of(tensor: torch.Tensor) -> int:
    """How often it was changed in place. One that was made in inference mode keeps no count."""
    return 0 if tensor.is_inference() else tensor._version


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    kind = _autocast_kind(device)
    return torch.get_autocast_dtype(kind) if kind and torch.is_autocast_enabled(kind) else None


@cache
def _autocast_kind(device: torch.device) -> str | None:
    return device.type if torch.amp.is_autocast_available(device.type) else None


def cast(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return x if x.dtype is dtype else x.to(dtype)


@contextmanager
def inner_backward() -> Iterator[None]:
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
def without_gradient_hooks(tensors: Sequence[torch.Tensor], accumulated: bool = False) -> Iterator[None]:
    """Those of `register_hook`, and if asked those that follow accumulation.

    Autograd holds each tensor's table itself, so it is emptied and not replaced.
    """
    names = ["_backward_hooks", *["_post_accumulate_grad_hooks"] * accumulated]
    tables = [(hooks, dict(hooks)) for tensor in tensors for name in names if (hooks := getattr(tensor, name))]
    for hooks, _ in tables:
        hooks.clear()
    try:
        yield
    finally:
        for hooks, before in tables:
            hooks.clear()
            hooks.update(before)


def as_needed(pieces: Sequence[T], tensor: torch.Tensor) -> Sequence[T]:
    """The pieces of some work. While memory is counted on fake tensors, the last two take as much as any."""
    return pieces[-2:] if is_fake(tensor) else pieces


class Replay:
    """The random state and the precision of this moment, for a backward pass that computes something again."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._dtype = autocast_dtype(device)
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

    def precision(self) -> AbstractContextManager[object]:
        """Without autocast's cache: a weight that was cast with gradients off must not be found there later."""
        return torch.autocast(self._device.type, self._dtype, cache_enabled=False) if self._dtype else nullcontext()

    def gradients(
        self,
        function: Callable[..., torch.Tensor],
        arguments: Sequence[object],
        of: Sequence[torch.Tensor],
        upstream: torch.Tensor,
    ) -> tuple[torch.Tensor, ...]:
        with inner_backward():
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


def checked_indices(device: torch.device) -> AbstractContextManager[object]:
    """For code that is run only to see whether it works. On a GPU, a bad index ends the process's use of the device."""
    return nullcontext() if device.type in RECOVERS else CheckedIndices()


class CheckedIndices(TorchDispatchMode):
    """Checks indices on the host, where one out of range raises an error that can be caught."""

    supports_higher_order_operators = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "overloadpacket", func).__name__.rstrip("_")
        for index, low, size in _indices(name, args):
            has_values = type(index) is torch.Tensor and not index.is_meta and index.numel()
            if has_values and (int(index.min()) < low or int(index.max()) >= size):
                raise IndexError(f"{name} was given an index outside a dimension of size {size}")
        return func(*args, **(kwargs or {}))


def _indices(name: str, args: Any) -> Iterator[tuple[torch.Tensor, int, int]]:
    """Each index tensor of an operator's call, the lowest value that it may hold, and the size that it indexes."""
    if name == "embedding":
        yield args[1], 0, len(args[0])
    elif name in _ALONG_A_DIMENSION:
        yield args[2], 0, args[0].shape[args[1]] if args[0].ndim else 1
    elif name in ("nll_loss_forward", "nll_loss2d_forward"):
        yield args[1][args[1] != args[4]], 0, args[0].shape[min(1, args[0].ndim - 1)]
    elif name in ("index", "index_put"):
        dimension = 0
        for index in args[1]:
            masks = index is not None and index.dtype in (torch.bool, torch.uint8)
            if index is not None and not masks:
                yield index, -args[0].shape[dimension], args[0].shape[dimension]
            dimension += index.ndim if masks else 1
