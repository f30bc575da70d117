"""What every benchmark shares: alternating runs, processes of their own, peaks of memory, and stored results.

A machine's speed drifts, so whatever is compared takes turns, and medians count.
"""

import io
import json
import os
import platform
import resource
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager, redirect_stdout
from functools import partial
from importlib import metadata
from multiprocessing import get_context
from pathlib import Path
from shutil import which
from statistics import median
from typing import Any, NamedTuple, TypeVar

import psutil
import torch
from torch.utils._python_dispatch import TorchDispatchMode

ROOT = Path(__file__).parent.parent
RESULTS = Path(__file__).parent / "results"
ONEDNN = "HF_PACK_ONEDNN"
ENVIRONMENT = dict(os.environ) | {ONEDNN: "0"}  # of every process that is timed: all use the same matmul library
GIB = 2**30
ROUNDS = 3
OURS = "hf_pack"
OUT_OF_MEMORY = "out of memory"

Run = dict[str, Any]  # the figures of one measurement, as they are stored
Key = TypeVar("Key")
Value = TypeVar("Value")


class SetUp(NamedTuple):
    name: str
    batch_size: int  # examples; for TRL, rows. Accumulation makes up the rest of an update.

    @property
    def is_ours(self) -> bool:
        return self.name.startswith(OURS)


def take_turns(works: Mapping[Key, Callable[[], Value]], rounds: int = ROUNDS) -> dict[Key, list[Value]]:
    results: dict[Key, list[Value]] = {name: [] for name in works}
    for _ in range(rounds):
        for name, work in works.items():
            results[name].append(work())
    return results


def time_in_turns(works: Mapping[Key, Callable[[], object]], rounds: int = ROUNDS) -> dict[Key, list[float]]:
    return take_turns({name: partial(seconds, work) for name, work in works.items()}, rounds)


def seconds(work: Callable[[], object], clock: Callable[[], float] = time.perf_counter) -> float:
    started = clock()
    work()
    return clock() - started


def speed(run: Run) -> float:
    """Tokens per second; 0 for a run that failed or was skipped."""
    return run["tokens"] / run["seconds"] if "seconds" in run else 0.0


def summarised(runs: list[Run]) -> Run:
    """The last run, with the speeds of all and their median."""
    speeds = [speed(run) for run in runs]
    return runs[-1] | {"speeds": speeds, "speed": median(speeds)}


def contest(
    set_ups: Sequence[SetUp],
    run: Callable[[SetUp], Run],
    rounds: int = ROUNDS,
    retire: Callable[[SetUp], object] = lambda set_up: None,
) -> list[Run]:
    """Every set-up runs once. Then hf_pack and the fastest other take turns, until each has run `rounds` times."""
    first: dict[SetUp, Run] = {}
    rivals: list[SetUp] = []
    for set_up in set_ups:
        first[set_up] = run(set_up)
        if not set_up.is_ours:
            rivals = sorted([*rivals, set_up], key=lambda rival: -speed(first[rival]))
        if len(rivals) > 1:
            retire(rivals.pop())
    finalists = [set_up for set_up in set_ups if set_up.is_ours or set_up in rivals]
    later = take_turns({set_up: partial(run, set_up) for set_up in finalists}, rounds - 1)
    return [set_up._asdict() | summarised([first[set_up], *later.get(set_up, [])]) for set_up in set_ups]


def contest_in_processes(
    set_ups: Sequence[SetUp], build: Callable[[SetUp], Callable[[], Run]], rounds: int = ROUNDS
) -> list[Run]:
    """Each set-up is built once, in a process of its own, which waits while the others run."""
    processes: dict[SetUp, ProcessPoolExecutor] = {}

    def run(set_up: SetUp) -> Run:
        if set_up in processes:
            result = _call(processes[set_up], _run_again)
        else:
            processes[set_up] = _new_process()
            result = _call(processes[set_up], partial(_build_and_run, build, set_up))
        print(*set_up, result, flush=True)
        return result

    try:
        return contest(set_ups, run, rounds, retire=lambda set_up: processes.pop(set_up).shutdown())
    finally:
        for process in processes.values():
            process.shutdown()


def isolated_turns(works: Mapping[Key, Callable[[], Run]], rounds: int = ROUNDS) -> dict[Key, Run]:
    """A fresh process for every run, for those that would not fit in memory side by side."""
    runs = take_turns({name: partial(isolated, work) for name, work in works.items()}, rounds)
    return {name: summarised(results) for name, results in runs.items()}


def isolated(work: Callable[[], Run]) -> Run:
    """Runs `work` in a fresh interpreter. Running out of memory is a result, not a failure."""
    with _new_process() as process:
        return _call(process, work)


def _new_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, get_context("spawn"), initializer=_set_environment, initargs=(ENVIRONMENT,))


def _set_environment(variables: dict[str, str]) -> None:
    os.environ.clear()
    os.environ.update(variables)


def _call(process: ProcessPoolExecutor, work: Callable[[], Run]) -> Run:
    try:
        return process.submit(work).result()
    except BrokenProcessPool:  # the operating system has ended it
        return {"failed": OUT_OF_MEMORY}


_built: list[Callable[[], Run]] = []  # the set-up of this process


def _build_and_run(build: Callable[[SetUp], Callable[[], Run]], set_up: SetUp) -> Run:
    _built.append(build(set_up))
    return _run_again()


def _run_again() -> Run:
    return _built[0]()


@contextmanager
def quiet_folder(parent: Path | None = None) -> Iterator[str]:
    """An output folder for a trainer, whose printing is dropped meanwhile."""
    with tempfile.TemporaryDirectory(dir=parent) as folder, redirect_stdout(io.StringIO()):
        yield folder


class Operators(TorchDispatchMode):
    """Counts those that compute, each of which a GPU would have to launch."""

    count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not (func.is_view or "empty" in func.__name__ or "view" in func.__name__):
            self.count += 1
        return func(*args, **(kwargs or {}))


def peak_gib(device: torch.device | None = None) -> float:
    """Of a card's tensors, or else of the process's resident set."""
    if device is not None and device.type == "cuda":
        return torch.cuda.max_memory_allocated() / GIB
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
    peak = [0.0]
    stop = threading.Event()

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


def save(name: str, results: object, folder: Path = RESULTS) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    text = json.dumps({"environment": _environment(), "results": results}, indent=1)
    (folder / f"{name}.json").write_text(text + "\n")


def stored(name: str) -> dict[str, Any]:
    return json.loads((RESULTS / f"{name}.json").read_text())


def _environment() -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    processor = names[0] if names else platform.processor()
    installed = {package.name.lower(): package.version for package in metadata.distributions()}
    git = ["git", "rev-parse", "--short", "HEAD"]
    return {
        "cpu": f"{processor}, {psutil.cpu_count()} cores, {torch.backends.cpu.get_cpu_capability()}",
        "ram_gib": round(psutil.virtual_memory().total / GIB),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "versions": {name: installed[name] for name in ("torch", "transformers", "peft", "trl") if name in installed},
        "commit": subprocess.run(git, capture_output=True, text=True, cwd=ROOT).stdout.strip() if which("git") else "",
    }
