"""Measures, stores the raw results in benchmarks/results, and rewrites the pages that show them.

    python -m benchmarks --data FOLDER            everything; about four hours on two CPU cores
    python -m benchmarks --data FOLDER headlines  the README's table; under half an hour
    python -m benchmarks --data FOLDER dolly      some parts
    python -m benchmarks pages                    only the pages, from the stored results

docs/benchmarks.md lists the public files that FOLDER must hold.
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import (
    adapters,
    batches,
    evaluation,
    host,
    limits,
    long_tail,
    memory,
    objectives,
    one_line,
    overheads,
    pages,
    pairs,
    planning,
    reading,
    support,
    techniques,
    templates,
    training,
)
from benchmarks.harness import save
from benchmarks.workloads import HEADLINES, WORKLOADS

NEED_NO_DATA: dict[str, Callable[[], Any]] = {
    "host": host.measure,
    "adapters": adapters.measure,
    "estimate": memory.accuracy,
    "fits": memory.what_fits,
    "limits": limits.measure,
    "support": support.measure,
    "templates": templates.measure,
}
NEED_DATA: dict[str, Callable[[Path], Any]] = {
    "default_batches": batches.measure_defaults,
    "update_sizes": batches.measure_sizes,
    "long_tail": long_tail.measure,
    "pairs": pairs.measure,
    "techniques": techniques.measure,
    "objectives": objectives.measure,
    "one_line": one_line.measure,
    "overheads": overheads.measure,
    "evaluation": evaluation.measure,
    "evaluation_memory": evaluation.measure_memory,
    "planning": planning.measure,
    "reading": reading.measure,
}
PARTS = [*WORKLOADS, *NEED_DATA, *NEED_NO_DATA]


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", help=f"any of: {', '.join(PARTS)}, headlines, pages")
    parser.add_argument("--data", type=Path, metavar="FOLDER")
    parser.add_argument("--repeats", type=int, default=3, help="runs of hf_pack and of its fastest rival")
    options = parser.parse_args()
    parts = [own for part in options.parts or PARTS for own in {"pages": (), "headlines": HEADLINES}.get(part, [part])]
    if unknown := set(parts) - set(PARTS):
        parser.error(f"unknown parts: {sorted(unknown)}")
    if options.data is None and set(parts) - set(NEED_NO_DATA):
        parser.error("--data is needed")
    for part in parts:
        if part in WORKLOADS:
            measure: Callable[[], Any] = partial(
                training.measure, part, str(options.data / WORKLOADS[part].file), options.repeats
            )
        else:
            measure = NEED_NO_DATA.get(part) or partial(NEED_DATA[part], options.data)
        save(part, measure())
    pages.write()


if __name__ == "__main__":
    main()
