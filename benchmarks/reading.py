"""How the time to read data grows with a conversation or a document, and how long a large file takes to load."""

import json
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import datasets

from benchmarks.chats import TOOLS, call, corpus_of, result, say, tokenizer_for, trl_templates
from benchmarks.markdown import stored, table
from hf_pack import load_examples
from hf_pack.core.traits import Task, Traits
from hf_pack.data.options import DataOptions
from hf_pack.data.source import Corpus
from hf_pack.objectives.usual import schema_for

FILE_BYTES = 200_000_000
RUNS = 3


def measure(folder: Path) -> dict[str, Any]:
    datasets.disable_progress_bars()
    pairs = list(load_examples(folder / "dolly_hhrlhf_small.jsonl"))
    chats = [{"messages": [say("user", own["prompt"]), say("assistant", own["response"])]} for own in pairs]
    files = {
        "Dolly, as pairs": pairs,
        "Dolly, as messages": chats,
        "Glaive, as ShareGPT with tools": list(load_examples(folder / "glaive_toolcall_sharegpt.json")),
    }
    tokenizer = tokenizer_for(trl_templates()["qwen3"])
    turns, chain = [say("user", "When is the tide?"), say("assistant", "At six.")], [call(1), result(1)]
    growing: dict[str, tuple[int, Callable[[int], Any]]] = {
        "replies in a chat": (250, lambda size: corpus_of([{"messages": turns * size}], tokenizer)),
        "calls in a chain": (
            250,
            lambda size: corpus_of([{"messages": turns[:1] + chain * size, "tools": TOOLS}], tokenizer),
        ),
        "tokens of a document, in pieces of 128": (64_000, _split),
    }
    return {
        "growth": {
            name: {
                "size": size,
                "seconds": [median(_seconds(partial(read, own)) for _ in range(RUNS)) for own in (size, 10 * size)],
            }
            for name, (size, read) in growing.items()
        },
        "loading": {name: _load(records) for name, records in files.items()},
    }


def _split(tokens: int) -> list[Any]:
    data = datasets.Dataset.from_dict({"input_ids": [list(range(tokens))]})
    return list(Corpus(data, DataOptions(schema_for(Traits(Task.CAUSAL)), max_length=128, progress=False)))


def _load(records: list[Any]) -> dict[str, float]:
    text, runs = "".join(json.dumps(record) + "\n" for record in records), []
    usual = datasets.config.HF_DATASETS_CACHE
    for _ in range(RUNS):
        with tempfile.TemporaryDirectory() as scratch:
            (path := Path(scratch, "data.jsonl")).write_text(text * round(FILE_BYTES / len(text)))
            datasets.config.HF_DATASETS_CACHE = scratch
            theirs = partial(datasets.load_dataset, "json", data_files=str(path), cache_dir=scratch)
            runs.append([_seconds(load) for load in (theirs, *[partial(load_examples, path)] * 2)])
    datasets.config.HF_DATASETS_CACHE = usual
    return dict(zip(("datasets", "hf_pack", "cached"), map(median, zip(*runs, strict=True)), strict=True))


def _seconds(work: Callable[[], Any]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def reading() -> str:
    found = stored("reading")["results"]
    growth = [
        [
            f"{run['size']:,} {name}",
            *(f"{own:.3f}" for own in run["seconds"]),
            f"{run['seconds'][1] / run['seconds'][0]:.1f}x",
        ]
        for name, run in found["growth"].items()
    ]
    loading = [
        [
            name,
            f"{run['datasets']:.2f}",
            f"{run['hf_pack']:.2f}",
            f"{run['hf_pack'] / run['datasets']:.2f}x",
            f"{run['cached']:.3f}",
        ]
        for name, run in found["loading"].items()
    ]
    return "\n\n".join(
        [
            table(["", "seconds", "with ten times as many", "ratio"], growth),
            table(["200 MB of JSONL", "`load_dataset`, s", "`load_examples`, s", "ratio", "cached, s"], loading),
        ]
    )
