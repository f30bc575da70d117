"""Running one measurement in a process of its own, and recording where it was taken."""

import json
import os
import platform
import resource
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path
from shutil import which
from typing import Any

import psutil

from hf_pack.core.text import GIB

ROOT = Path(__file__).parent.parent
RESULTS = Path(__file__).parent / "results"
_MARK = "RESULT "
ENVIRONMENT = dict(os.environ)  # before hf_pack adds its settings for oneDNN, which the others must not inherit


def isolated(
    function: str, *, every: tuple[float, Callable[[psutil.Process], None]] | None = None, **arguments: Any
) -> dict[str, Any]:
    """Calls `module:function` in a fresh interpreter. Running out of memory is a result, not a failure.

    `every` is a number of seconds, and what to do with the process each time that they have passed.
    """
    command = [sys.executable, "-m", "benchmarks.harness", function, json.dumps(arguments)]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True, cwd=ROOT, env=ENVIRONMENT) as process:
        while True:
            try:
                output, errors = process.communicate(timeout=every[0] if every else None)
                break
            except subprocess.TimeoutExpired:
                assert every is not None
                with suppress(psutil.NoSuchProcess):
                    every[1](psutil.Process(process.pid))
    for line in output.splitlines():
        if line.startswith(_MARK):
            return json.loads(line.removeprefix(_MARK))
    if process.returncode == -9 or "out of memory" in errors.lower():
        return {"failed": "out of memory"}
    raise RuntimeError(f"{function}({arguments}) failed:\n{errors[-3000:]}")


def peak_rss_gib() -> float:
    if (status := Path("/proc/self/status")).exists():  # on Linux, ru_maxrss starts at the parent's
        return int(status.read_text().partition("VmHWM:")[2].split()[0]) * 1024 / GIB
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / GIB


def anonymous_gib() -> float:
    """Resident memory that no file backs."""
    memory = psutil.Process().memory_info()
    return (memory.rss - getattr(memory, "shared", 0)) / GIB


@contextmanager
def anonymous_peak() -> Iterator[list[float]]:
    """Samples `anonymous_gib`. The kernel keeps no high-water mark of it."""
    peak, stop = [0.0], threading.Event()

    def sample() -> None:
        while not stop.wait(0.005):
            peak[0] = max(peak[0], anonymous_gib())

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield peak
    finally:
        stop.set()
        thread.join()


def environment() -> dict[str, Any]:
    import torch

    cpuinfo = Path("/proc/cpuinfo")
    names = (
        [line.partition(":")[2].strip() for line in cpuinfo.read_text().splitlines() if line.startswith("model name")]
        if cpuinfo.exists()
        else []
    )
    installed = {package.name.lower(): package.version for package in metadata.distributions()}
    asking = ["git", "rev-parse", "--short", "HEAD"]
    commit = subprocess.run(asking, capture_output=True, text=True, cwd=ROOT).stdout.strip() if which("git") else ""
    return {
        "cpu": (
            f"{names[0] if names else platform.processor()}, {psutil.cpu_count()} cores, "
            f"{torch.backends.cpu.get_cpu_capability()}"
        ),
        "ram_gib": round(psutil.virtual_memory().total / GIB),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "versions": {name: installed[name] for name in ("torch", "transformers", "peft", "trl") if name in installed},
        "commit": commit,
    }


def save(name: str, results: Any, folder: Path = RESULTS) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{name}.json").write_text(
        json.dumps({"environment": environment(), "results": results}, indent=1) + "\n"
    )


if __name__ == "__main__":
    from importlib import import_module

    module, _, name = sys.argv[1].partition(":")
    print(f"\n{_MARK}{json.dumps(getattr(import_module(module), name)(**json.loads(sys.argv[2])))}")
