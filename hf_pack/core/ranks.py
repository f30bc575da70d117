"""The little that processes have to tell each other. Every rank must make the same calls in the same order."""

from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch.distributed as dist

T = TypeVar("T")
_timeout: timedelta | None = None


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def gather(value: T) -> list[T]:
    """Every rank's `value`, in rank order, on every rank."""
    if world_size() == 1:
        return [value]
    values = [value] * world_size()
    dist.all_gather_object(values, value, group=_host_group(dist.group.WORLD, _timeout))
    return values


def set_timeout(seconds: float) -> None:
    """How long a rank waits in `gather`. A new group would not take the main one's."""
    global _timeout
    _timeout = timedelta(seconds=seconds)


@cache
def _host_group(world: Any, timeout: timedelta | None) -> Any:
    """Through NCCL, objects would pass through device memory, and would wait for the work queued there."""
    if "gloo" in dist.get_backend(world) or not dist.is_gloo_available():
        return world
    try:
        return dist.new_group(backend="gloo", timeout=timeout)
    except RuntimeError:  # gloo found no interface that reaches the other nodes
        return world
