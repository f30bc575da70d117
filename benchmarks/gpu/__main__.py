"""Tests and benchmarks on one GPU under a 24 GiB cap, on models built from configs.

    python -m benchmarks.gpu --output FOLDER                 every stage
    python -m benchmarks.gpu --output FOLDER tests lora-8b   some stages
    python -m benchmarks.gpu --miniature                     the same steps on a CPU, with tiny models

Each result is printed, and saved in FOLDER/STAGE.json, as it comes. Nothing is downloaded.
"""

import argparse
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
import transformers

from benchmarks.gpu import commands, memory, pairs, speed, updates
from benchmarks.gpu.bench import LARGE, SMALL, Bench, Result
from benchmarks.harness import save
from hf_pack.training.measuring import release_memory

# A stage yields its results. One with the key "failed" fails the run; "skipped" says why something was not measured.
STAGES: dict[str, Callable[[Bench], Iterator[Result]]] = {
    "tests": commands.tests,
    "job": commands.main_job,
    "lora-1b": partial(speed.compare, shape=SMALL, quantised=False),
    "lora-8b": partial(speed.compare, shape=LARGE, quantised=False),
    "qlora-1b": partial(speed.compare, shape=SMALL, quantised=True),
    "qlora-8b": partial(speed.compare, shape=LARGE, quantised=True),
    "updates-1b": partial(updates.compare, shape=SMALL),
    "updates-8b": partial(updates.compare, shape=LARGE),
    "pairs-8b": partial(pairs.compare, shape=LARGE),
    "memory": memory.compare,
    "longest": memory.longest,
}


def run(stage: str, bench: Bench, folder: Path) -> bool:
    """Whether the stage passed."""
    results: list[Result] = []

    def record(result: Result) -> None:
        results.append(result)
        shown = {name: f"{value:.5g}" if isinstance(value, float) else value for name, value in result.items()}
        print(f"{stage}:", ", ".join(f"{name} {value}" for name, value in shown.items()), flush=True)
        save(stage, results, folder)

    try:
        for result in STAGES[stage](bench):
            record(result)
    except Exception:  # the other stages are still worth having
        record({"failed": traceback.format_exc()})
    release_memory()
    return not any("failed" in result for result in results)


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.gpu", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("stages", nargs="*", help=f"any of: {', '.join(STAGES)}")
    parser.add_argument(
        "--output", type=Path, default=Path("outputs/gpu"), metavar="FOLDER", help="default: %(default)s"
    )
    parser.add_argument("--minutes", type=float, default=4.5, help="for each stage (default: %(default)s)")
    parser.add_argument("--miniature", action="store_true")
    options = parser.parse_args()
    if unknown := [stage for stage in options.stages if stage not in STAGES]:
        parser.error(f"unknown stages: {', '.join(unknown)}. Choose from {', '.join(STAGES)}.")
    if not options.miniature and torch.cuda.device_count() != 1:
        parser.error("This needs one CUDA device. Choose it with CUDA_VISIBLE_DEVICES, or rehearse with --miniature.")
    options.output.mkdir(parents=True, exist_ok=True)
    transformers.logging.set_verbosity_error()
    torch.backends.cuda.enable_cudnn_sdp(False)  # for the rivals: hf_pack leaves it out by itself
    failed = []
    for stage in options.stages or STAGES:
        started = time.monotonic()
        passed = run(stage, Bench(options.miniature, started + 60 * options.minutes), options.output)
        print(f"{stage}: {'passed' if passed else 'FAILED'} in {time.monotonic() - started:.0f} s", flush=True)
        failed += [stage] * (not passed)
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
