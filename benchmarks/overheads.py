"""What planning costs, and what skipping the last layer's untargeted positions gains."""

import time
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset

from benchmarks.contenders import spread_sample
from benchmarks.markdown import stored
from benchmarks.workloads import WORKLOADS, load_model, tokenise
from hf_pack import DataCollatorForPacking
from hf_pack.core.traits import Task, Traits
from hf_pack.data.options import DataOptions
from hf_pack.data.source import Corpus
from hf_pack.objectives.usual import schema_for
from hf_pack.planning.sampler import BY_PREFIX, Batching, PackSampler
from hf_pack.training.budget import CPU_PASS
from hf_pack.training.packer import Packer, examples_of, joined

ROUNDS, PASSES = 5, 9
SCHEMA = schema_for(Traits(Task.CAUSAL))


def measure(folder: Path) -> dict[str, Any]:
    data = {name: tokenise(name, str(folder / WORKLOADS[name].file)) for name in ("shared", "passages", "dolly")}
    planning = {name: _planning(name, examples) for name, examples in data.items()}
    return {"planning": planning, "grouping": _grouping(), "last_layer": _last_layer(data["shared"][0])}


def _planning(name: str, everything: list[dict[str, Any]]) -> dict[str, float]:
    """At a batch size of 1, against the update's time in the stored training table."""
    workload, packer, times = WORKLOADS[name], Packer(SCHEMA, share_prefixes=True), []
    records = spread_sample(everything, workload.examples)[: workload.per_update]
    for _ in range(ROUNDS):
        started = time.perf_counter()
        examples = examples_of([packer.batch([SCHEMA.parse(record, 0)]) for record in records])
        packer.passes(joined(list(map(packer.needed, examples))), CPU_PASS)
        times.append(time.perf_counter() - started)
    ours = stored(name)["results"][0]
    seconds = ours["tokens"] / ours["speed"] * workload.per_update / ours["examples"]
    return {"planning_seconds": median(times), "update_seconds": seconds}


def _grouping(count: int = 1_000_000, passage: int = 112, question: int = 16) -> dict[str, float]:
    rng = np.random.default_rng(0)
    passages = rng.integers(49_152, size=(count // 5, passage), dtype=np.uint16)[rng.permutation(count) // 5]
    tokens = np.hstack([passages, rng.integers(49_152, size=(count, question), dtype=np.uint16)])
    column = pa.ListArray.from_arrays(np.arange(count + 1, dtype=np.int32) * tokens.shape[1], tokens.ravel())
    corpus = Corpus(
        Dataset(pa.table({"input_ids": column}), fingerprint="grouping"), DataOptions(SCHEMA, progress=False)
    )
    started = time.perf_counter()
    sampler = PackSampler(corpus.lengths, Batching(128, 1, BY_PREFIX, accumulation=16), corpus.hashes)
    ready = time.perf_counter()
    sampler.plan(1)
    return {
        "examples": count,
        "tokens": tokens.size,
        "start_seconds": ready - started,
        "epoch_seconds": time.perf_counter() - ready,
        "hash_bytes": sum(level.nbytes for level in corpus.hashes.levels),
    }


def _last_layer(example: dict[str, Any]) -> dict[str, float]:
    """A long prompt with a short answer, with and without the last layer's MLP at the other positions."""
    model = load_model(WORKLOADS["shared"]).train()
    batch, times = DataCollatorForPacking(model=model)([example]), dict[bool, list[float]]()
    for thins in [False, True] * (PASSES + 1):
        batch["pack"].targets_only, started = thins, time.perf_counter()
        model(**batch).loss.backward()
        times.setdefault(thins, []).append(time.perf_counter() - started)
    layers = model.base_model.model.model.layers
    weights = {name: weight.numel() for name, weight in layers[-1].named_parameters() if "base_layer" in name}
    tokens, targets = len(example["input_ids"]), sum(label != -100 for label in example["labels"])
    total = len(layers) * sum(weights.values()) * tokens + model.get_output_embeddings().weight.numel() * targets
    shares = {
        f"{part}_share": sum(size for name, size in weights.items() if name.startswith(names))
        * (tokens - targets)
        / total
        for part, names in {"mlp": ("mlp",), "attention": ("self_attn.q", "self_attn.o")}.items()
    }
    saved = 1 - median(thin / whole for whole, thin in zip(times[False][1:], times[True][1:], strict=True))
    return shares | {"tokens": tokens, "time_saved": saved, "rounds": PASSES}
