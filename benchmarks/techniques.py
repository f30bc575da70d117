"""The smaller techniques on one pack, taking turns in one process, where a machine's drift cancels out."""

import statistics
import time
from pathlib import Path

from benchmarks.contenders import leaving_out
from benchmarks.workloads import TECHNIQUES, WORKLOADS, count_tokens, load_model, tokenise
from hf_pack import DataCollatorForPacking

ROUNDS = 5


def measure(folder: Path) -> dict[str, list[float]]:
    """Tokens per second of a forward and backward pass: the median, the slowest and the fastest round."""
    examples = tokenise("dolly", str(folder / WORKLOADS["dolly"].file))[:5]
    model = load_model(WORKLOADS["dolly"]).train()
    batch = DataCollatorForPacking(model=model)(examples)
    speeds: dict[str, list[float]] = {name: [] for name in TECHNIQUES[1:5]}
    for _ in range(1 + ROUNDS):
        for name, own in speeds.items():
            with leaving_out(name):
                started = time.perf_counter()
                model(**batch).loss.backward()
                own.append(count_tokens(examples) / (time.perf_counter() - started))
    return {name: [summarise(own[1:]) for summarise in (statistics.median, min, max)] for name, own in speeds.items()}
