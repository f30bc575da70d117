"""Where this process runs: the machine's memory and cores, the launcher that started it, and the other ranks.

Every rank must make the same calls of `gather` in the same order.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import psutil
import torch
import torch.distributed as dist

T = TypeVar("T")
_timeout: timedelta | None = None
_THREAD_SETTINGS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")


def local_processes() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def free_host_bytes() -> int:
    """This process's share of the free RAM, within its container's limit."""
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError, KeyError):  # no container, or "max"
        limit, usage = (Path("/sys/fs/cgroup", name).read_text().split() for name in ("memory.max", "memory.stat"))
        taken = dict(zip(usage[::2], map(int, usage[1::2]), strict=True))
        free = min(free, int(limit[0]) - taken["anon"] - taken["shmem"])
    return max(0, free) // local_processes()


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def gather(value: T) -> list[T]:
    """Every rank's `value`, in rank order, on every rank."""
    if world_size() == 1:
        return [value]
    values = [value] * world_size()
    dist.all_gather_object(values, value, group=_host_group(dist.group.WORLD, _timeout))
    return values


def broadcast(make: Callable[[], T], source: int) -> T:
    """What `make` returns on the rank `source`, on every rank."""
    values: list[Any] = [make() if dist.get_rank() == source else None]
    dist.broadcast_object_list(values, source, _host_group(dist.group.WORLD, _timeout))
    return values[0]


def set_timeout(seconds: float) -> None:
    """How long a rank waits in `gather`. A new group would not take the main one's."""
    global _timeout
    _timeout = timedelta(seconds=seconds)


@cache
def _host_group(world: "dist.ProcessGroup", timeout: timedelta | None) -> "dist.ProcessGroup":
    """Through NCCL, objects would pass through device memory, and would wait for the work queued there."""
    if "gloo" in dist.get_backend(world) or not dist.is_gloo_available():
        return world
    try:
        return dist.new_group(backend="gloo", timeout=timeout)
    except RuntimeError:  # gloo found no interface that reaches the other nodes
        return world


def has_bf16() -> bool:
    """In hardware. Asked plainly, PyTorch says yes for a T4, which only emulates it and is many times slower so."""
    if torch.cuda.is_available():
        return torch.cuda.is_bf16_supported(including_emulation=False)
    from transformers.utils import is_torch_bf16_gpu_available

    return is_torch_bf16_gpu_available()


def launched_with_a_precision() -> bool:
    """`accelerate launch` says "no" also when nobody has asked it to, so its own flags have to tell."""
    return os.environ.get("ACCELERATE_MIXED_PRECISION", "no") != "no" or _launcher().has_flag("mixed_p")


def idle_cores() -> int | None:
    """This process's share of the cores, if `accelerate launch` holds it to one thread that nobody asked for."""
    launcher = _launcher()
    asked = launcher.has_flag("num_cpu") or any(name in launcher.environment for name in _THREAD_SETTINGS)
    if asked or not launcher.words or os.environ.get("OMP_NUM_THREADS") != "1":
        return None
    cores = psutil.cpu_count(logical=False) or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else cores
    return max(1, min(cores, allowed) // local_processes())


class _Launcher(NamedTuple):
    words: list[str]
    environment: dict[str, str]

    def has_flag(self, start: str) -> bool:
        """Flags may be shortened, and spelled with hyphens."""
        return any(word.replace("-", "_").startswith(f"__{start}") for word in self.words)


def _launcher() -> _Launcher:
    """The command line and the environment of the `accelerate launch` that started this process. Empty if none did."""
    with suppress(psutil.Error):
        parent = psutil.Process(os.getppid())
        if "ACCELERATE_MIXED_PRECISION" in os.environ and any("accelerate" in word for word in parent.cmdline()):
            return _Launcher(parent.cmdline(), parent.environ())
    return _Launcher([], {})
