"""Training speed and peak memory of hf_pack and its alternatives, at the same examples per update.

python -m benchmarks.training --data FILE [--workload dolly]
"""

import argparse
import json
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from multiprocessing import get_context
from pathlib import Path
from pkgutil import resolve_name
from statistics import median
from typing import Any

from benchmarks.harness import ENVIRONMENT, save
from benchmarks.workloads import OURS, WORKLOADS, SetUp, tokenise

ROUNDS = 3
Run = dict[str, Any]


def contest(
    set_ups: Sequence[SetUp], run: Callable[[SetUp], Run], rounds: int = ROUNDS, retire: Callable[[SetUp], Any] = id
) -> list[Run]:
    """Every set-up runs once. Then hf_pack and the fastest other take turns, until each has run `rounds` times."""
    runs: dict[SetUp, list[Run]] = {}
    best = None
    for set_up in set_ups:
        runs[set_up] = [run(set_up)]
        if not set_up.name.startswith(OURS):
            best, *slower = sorted(filter(None, (best, set_up)), key=lambda own: -speed(runs[own][0]))
            for own in slower:
                retire(own)
    for _ in range(rounds - 1):
        for set_up in (own for own in set_ups if own.name.startswith(OURS) or own == best):
            runs[set_up].append(run(set_up))
    return [
        own._asdict() | results[-1] | {"speeds": list(map(speed, results)), "speed": median(map(speed, results))}
        for own, results in runs.items()
    ]


def speed(run: Run) -> float:
    return run["tokens"] / run["seconds"] if "seconds" in run else 0.0


def measure(name: str, data: str, rounds: int = ROUNDS) -> list[Run]:
    build = "benchmarks.contenders:contender"
    return in_processes(WORKLOADS[name].set_ups, build, (name, tokenise(name, data)), rounds)


def in_processes(set_ups: Sequence[SetUp], build: str, arguments: tuple[Any, ...], rounds: int) -> list[Run]:
    """Each set-up has a process of its own, which waits while the others run.

    `build` is a `module:function` that takes the set-up and `arguments`, and returns something that can `run`.
    """
    pools = dict[SetUp, ProcessPoolExecutor]()

    def run(set_up: SetUp) -> Run:
        if set_up not in pools:
            pools[set_up] = ProcessPoolExecutor(
                1, get_context("spawn"), _start, (ENVIRONMENT, build, (set_up, *arguments))
            )
        try:
            result = pools[set_up].submit(_run).result()
        except BrokenProcessPool:  # the operating system has ended it
            result = {"failed": "out of memory"}
        print(*set_up, result, flush=True)
        return result

    try:
        return contest(set_ups, run, rounds, lambda set_up: pools.pop(set_up).shutdown())
    finally:
        for pool in pools.values():
            pool.shutdown()


_contender: list[Any] = []  # of this process


def _start(environment: dict[str, str], build: str, arguments: tuple[Any, ...]) -> None:
    os.environ.clear()
    os.environ.update(environment)
    _contender.append(resolve_name(build)(*arguments))


def _run() -> Run:
    return _contender[0].run()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, type=Path, help="a file of the workload's kind")
    parser.add_argument("--workload", default="dolly", choices=WORKLOADS)
    parser.add_argument("--repeats", type=int, default=ROUNDS)
    parser.add_argument("--save", action="store_true", help="replace the published result")
    options = parser.parse_args()
    result = measure(options.workload, str(options.data), options.repeats)
    if options.save:
        save(options.workload, result)
    print(json.dumps(result, indent=1))


if __name__ == "__main__":
    main()
