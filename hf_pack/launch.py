"""What the machine and the launcher offer a script."""

import os

import psutil
import torch

_THREAD_SETTINGS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")


def has_bf16() -> bool:
    """In hardware. Asked plainly, PyTorch says yes for a T4, which only emulates it and is many times slower so."""
    if torch.cuda.is_available():
        return torch.cuda.is_bf16_supported(including_emulation=False)
    from transformers.utils import is_torch_bf16_gpu_available

    return is_torch_bf16_gpu_available()


def idle_cores() -> int | None:
    """This process's share of the cores, if `accelerate launch` holds it to one thread that nobody asked for.

    The variable reads the same either way, so the launcher's own environment and flags have to tell.
    """
    if os.environ.get("OMP_NUM_THREADS") != "1" or "ACCELERATE_MIXED_PRECISION" not in os.environ:
        return None
    try:
        launcher = psutil.Process(os.getppid())
        words, inherited = launcher.cmdline(), launcher.environ()
    except psutil.Error:
        return None
    asked = any(word.replace("-", "_").startswith("__num_cpu") for word in words)
    if asked or any(name in inherited for name in _THREAD_SETTINGS) or not any("accelerate" in word for word in words):
        return None
    cores = psutil.cpu_count(logical=False) or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else cores
    return max(1, min(cores, allowed) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
