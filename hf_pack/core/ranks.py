"""The little that processes have to tell each other. Every rank must make the same calls in the same order."""

from functools import cache
from typing import Any, TypeVar

import torch.distributed as dist

T = TypeVar("T")


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def gather(value: T) -> list[T]:
    """Every rank's `value`, in rank order, on every rank."""
    if world_size() == 1:
        return [value]
    values = [value] * world_size()
    dist.all_gather_object(values, value, group=_host_group(dist.group.WORLD))
    return values


@cache
def _host_group(world: Any) -> Any:
    """Through NCCL, objects would pass through device memory, and would wait for the work queued there."""
    if "gloo" in dist.get_backend(world) or not dist.is_gloo_available():
        return world
    try:
        return dist.new_group(backend="gloo")
    except RuntimeError:  # gloo found no interface that reaches the other nodes
        return world
