"""How much of a GPU this process may use, and how much of that it has used.

Running out cannot be left to the driver: on Windows and WSL2 it spills into RAM, and training crawls on without an
error. So PyTorch's allocator is held to the memory that is really free, and what a pass takes is measured.
"""

import gc
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from hf_pack.core.machine import free_host_bytes
from hf_pack.core.text import GIB
from hf_pack.training.memory.search import CUDA_CONTEXT, usable_bytes

HEADROOM = GIB // 2  # left free for what comes later from outside the allocator: kernels, NCCL's buffers, a desktop
_SIGNS = ("out of memory", "can't allocate memory", "_STATUS_ALLOC_FAILED", "CUBLAS_STATUS_NOT_INITIALIZED")


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and any(sign in str(error) for sign in _SIGNS)
    )


def release_memory(collect: bool = True) -> None:
    if collect:
        gc.collect()
    torch.cuda.empty_cache()
    if torch.backends.mps.is_available():
        torch.mps.empty_cache()


def release_pinned_memory() -> None:
    """What offloading has pinned stays in a cache of PyTorch's, where it counts as taken."""
    if torch.cuda.is_initialized():
        (getattr(torch.accelerator, "empty_host_cache", None) or vars(torch._C)["_host_emptyCache"])()  # torch 2.11


def devices_of(model: nn.Module, main: torch.device) -> list[torch.device]:
    """`main`, and the others of its kind that a `device_map` has spread the model over."""
    others = {parameter.device for parameter in model.parameters() if parameter.device.type == main.type}
    if main.index is None and (backend := _backend(main)) is not None:
        main = torch.device(main.type, backend.current_device())
    return [main, *(device for device in others if (device.index or 0) != (main.index or 0))]


def room(device: torch.device, limit: int | None) -> int | None:
    """The bytes that PyTorch may hold on `device`, with those that it holds already. None if there is no telling."""
    if device.type == "mps":
        return min(torch.mps.recommended_max_memory(), limit or 2**62)
    if (backend := _backend(device)) is None:
        return None
    free, total = backend.mem_get_info(device)
    allowed = [
        max(0, free - HEADROOM) + backend.memory_reserved(device),
        int(backend.get_per_process_memory_fraction(device) * total),
    ]
    return min(allowed if limit is None else [*allowed, max(0, limit - CUDA_CONTEXT)])


def spare_bytes(device: torch.device, limit: int | None, weights: int) -> int:
    """What may still be allocated."""
    if (backend := _backend(device)) is not None:
        return usable_bytes(room(device, limit) or 0, "cpu") - backend.memory_allocated(device)
    return usable_bytes(room(device, limit) or limit or free_host_bytes() + weights, "cpu") - weights


@contextmanager
def capped(devices: Iterable[torch.device], limit: int | None) -> Iterator[None]:
    """Inside, the allocator empties its cache, and then raises, where it would pass `room`."""
    with ExitStack() as stack:
        for device in devices:
            if (backend := _backend(device)) is not None:
                before = min(1.0, backend.get_per_process_memory_fraction(device))  # cudaMallocAsync says more
                total = backend.mem_get_info(device)[1]
                backend.set_per_process_memory_fraction(min(before, (room(device, limit) or 0) / total), device)
                stack.callback(backend.set_per_process_memory_fraction, before, device)
        yield


def share_used(devices: list[torch.device], limit: int | None, work: Callable[[], None]) -> float:
    """Does `work`, and returns the largest share of its `room` that a device needed."""
    for device in devices:
        if (backend := _backend(device)) is not None:
            backend.reset_peak_memory_stats(device)
    with capped(devices, limit):
        work()
    rooms = {device: size for device in devices if (size := room(device, limit)) is not None}
    return max((_peak(device) / max(size, 1) for device, size in rooms.items()), default=0.0)


def _peak(device: torch.device) -> int:
    """MPS keeps no peak, but its cache still holds all that it took."""
    return (
        torch.mps.driver_allocated_memory() if device.type == "mps" else _backend(device).max_memory_allocated(device)
    )


def _backend(device: torch.device) -> Any:
    """`torch.cuda`, or its like."""
    backend = getattr(torch, device.type, None)
    return backend if hasattr(backend, "mem_get_info") and hasattr(backend, "get_per_process_memory_fraction") else None
