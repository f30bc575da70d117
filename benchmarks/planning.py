"""How full, how fast and how evenly packs are planned."""

import json
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import isolated, peak_rss_gib
from hf_pack.planning.binpack import plan_packs
from hf_pack.planning.passes import compute_cost, deal

HISTOGRAMS = {"Wikipedia": "hist_wikipedia_512.json", "SQuAD": "hist_squad_384.json"}
RANKS = 64


def measure(folder: Path) -> dict[str, Any]:
    from benchmarks.workloads import WORKLOADS, tokenise

    dolly = np.array([len(own["input_ids"]) for own in tokenise("dolly", str(folder / WORKLOADS["dolly"].file), 2048)])
    return {
        "fill": {
            name: isolated("benchmarks.planning:fill", path=str(folder / file)) for name, file in HISTOGRAMS.items()
        },
        "scaling": [scaling(count) for count in (100_000, 1_000_000, 10_000_000)],
        "balance": [balance(dolly, rows, hidden) for hidden in (576, 4096) for rows in (1, 2, 8)],
        "start_up": isolated("benchmarks.planning:start_up", rows=1_000_000),
    }


def fill(path: str) -> dict[str, Any]:
    """`path` holds a JSON list whose element i counts the sequences of length i + 1."""
    counts = json.loads(Path(path).read_text())
    lengths = np.random.default_rng(0).permutation(np.repeat(np.arange(1, len(counts) + 1), counts))
    seconds = {"plan": [], "argsort": []}  # type: dict[str, list[float]]
    for _ in range(3):
        for name, run in (("argsort", np.argsort), ("plan", lambda own: plan_packs(own, len(counts)))):
            started = time.perf_counter()
            packs = len(run(lengths))
            seconds[name].append(time.perf_counter() - started)
    medians = {f"{name}_seconds": float(np.median(values)) for name, values in seconds.items()}
    return {
        "sequences": len(lengths),
        "fill": float(lengths.sum() / packs / len(counts)),
        "peak_gib": peak_rss_gib(),
    } | medians


def scaling(count: int, capacity: int = 131_072) -> dict[str, Any]:
    lengths = np.clip(np.random.default_rng(0).lognormal(7.5, 1.3, count).astype(np.int64), 1, capacity)
    started = time.perf_counter()
    packs = len(plan_packs(lengths, capacity))
    return {
        "sequences": count,
        "seconds": time.perf_counter() - started,
        "fill": float(lengths.sum() / packs / capacity),
    }


def balance(sample: np.ndarray, rows: int, hidden_size: int, steps: int = 20) -> dict[str, Any]:
    """The slowest rank's cost over the mean, per step, on lengths drawn from `sample`."""
    capacity = rows * int(sample.max())
    lengths = np.random.default_rng(0).choice(sample, int((steps + 1) * RANKS * capacity / sample.mean()))
    plan, costs, excess = plan_packs(lengths, capacity), compute_cost(lengths, hidden_size), []
    for step in range(steps):
        update = costs[[index for pack in plan[step * RANKS : (step + 1) * RANKS] for index in pack]]
        work = np.array([update[hand].sum() for hand in deal(update, RANKS)])
        excess.append(work.max() / work.mean() - 1)
    return {
        "rows": rows,
        "hidden_size": hidden_size,
        "mean_excess": float(np.mean(excess)),
        "worst_excess": float(max(excess)),
    }


def start_up(rows: int) -> dict[str, Any]:
    """Constructing a trainer, and drawing its first batch, on a shuffled Arrow dataset."""
    import pyarrow as pa
    from datasets import Dataset
    from transformers import LlamaConfig, LlamaForCausalLM

    from hf_pack import PackingArguments, PackingTrainer

    offsets = np.r_[0, np.cumsum(np.random.default_rng(0).integers(20, 200, rows))]
    ids = pa.LargeListArray.from_arrays(offsets, np.full(offsets[-1], 7, dtype=np.int32))
    dataset = Dataset(pa.table({"input_ids": ids, "labels": ids}), fingerprint="start-up").shuffle(seed=0)
    model = LlamaForCausalLM(LlamaConfig(vocab_size=16, hidden_size=32, intermediate_size=32, num_hidden_layers=1))
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        next(
            iter(
                PackingTrainer(
                    model, PackingArguments(folder, use_cpu=True, packing_ratio="auto"), train_dataset=dataset
                ).get_train_dataloader()
            )
        )
        return {"rows": rows, "tokens": int(offsets[-1]), "seconds": time.perf_counter() - started}
