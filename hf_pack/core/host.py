"""The memory of the machine that this process runs on."""

import os
from contextlib import suppress
from pathlib import Path

import psutil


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
