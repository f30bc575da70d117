"""Measures, stores the raw results in benchmarks/results, and rewrites the pages that show them.

    python -m benchmarks --data FOLDER            everything; over four hours on two CPU cores
    python -m benchmarks --data FOLDER headlines  the README's table; about half an hour
    python -m benchmarks --data FOLDER dolly      some parts
    python -m benchmarks pages                    only the pages, from the stored results

docs/benchmarks.md lists the public files that FOLDER must hold.
"""

import argparse
from collections.abc import Callable
from pathlib import Path

from benchmarks import chats, host, images, jobs, memory, one_line, pages, ranks, startup, support, tools, training
from benchmarks.harness import ROUNDS, save
from benchmarks.workloads import HEADLINES, WORKLOADS

NEED_DATA: dict[str, Callable[[Path], object]] = {
    "default_batches": training.default_batches,
    "update_sizes": training.update_sizes,
    "long_tail": training.long_tail,
    "tools": tools.measure,
    "techniques": training.techniques,
    "objectives": memory.objectives,
    "one_line": one_line.trainer_scripts,
    "trl_dpo": one_line.dpo,
    "trl_grpo": one_line.grpo,
    "images": images.speed,
    "image_records": images.host_memory,
    "overheads": host.overheads,
    "startup": startup.measure,
    "evaluation": memory.evaluation,
    "evaluation_memory": memory.evaluation_memory,
    "planning": host.planning,
    "ranks": ranks.measure,
    "reading": host.reading,
}
NEED_NO_DATA: dict[str, Callable[[], object]] = {
    "host": host.passes,
    "adapters": memory.adapters,
    "estimate": memory.estimate,
    "fits": memory.fits,
    "limits": host.limits,
    "support": support.measure,
    "support_jobs": jobs.measure,
    "templates": chats.measure,
}
PARTS = [*WORKLOADS, *NEED_DATA, *NEED_NO_DATA]
GROUPS = {"pages": (), "headlines": (*HEADLINES, "trl_dpo", "trl_grpo")}


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", help=f"any of: {', '.join(PARTS)}, headlines, pages")
    parser.add_argument("--data", type=Path, metavar="FOLDER")
    parser.add_argument("--repeats", type=int, default=ROUNDS, help="runs of hf_pack and of its fastest rival")
    options = parser.parse_args()
    parts = [part for name in options.parts or PARTS for part in GROUPS.get(name, [name])]
    if unknown := set(parts) - set(PARTS):
        parser.error(f"unknown parts: {sorted(unknown)}")
    if options.data is None and set(parts) - set(NEED_NO_DATA):
        parser.error("--data is needed")
    for part in parts:
        if part in WORKLOADS:
            save(part, training.compare(part, options.data / WORKLOADS[part].file, options.repeats))
        elif part in NEED_DATA:
            if (results := NEED_DATA[part](options.data)) is not None:
                save(part, results)
        else:
            save(part, NEED_NO_DATA[part]())
    pages.write()


if __name__ == "__main__":
    main()
