"""What the machine and the launcher offer a script."""

import os
from contextlib import suppress
from typing import NamedTuple

import psutil
import torch

_THREAD_SETTINGS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")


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
    return max(1, min(cores, allowed) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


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
