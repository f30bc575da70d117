"""The limits that the manual states, tried on both sides under a cap on memory, and the cost of a long chat."""

import json
import random
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.markdown import stored, table

CAP = 3 * 10**9
RECORD, WHOLE = 2**24, 2**20
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHINESE = [chr(code) for code in range(0x4E00, 0x9FA0)]  # nearly three tokens each


def _text(characters: int, words: Iterable[str] = ("tide ", "harbour ", "at ", "six. ", "The ", "moon\n")) -> str:
    block = "".join(random.Random(0).choices(list(words), k=min(characters, 10**5)))
    return (block * (1 + characters // len(block)))[:characters]


def _chat(characters: int) -> dict[str, Any]:
    return {"question": _text(characters - 1, CHINESE), "answer": "a"}


CASES: dict[str, Callable[[], Iterable[dict[str, Any]]]] = {
    "One English text at the limit": lambda: [{"text": _text(RECORD * 15 // 16)}],
    "One Chinese text at the limit": lambda: [{"text": _text(RECORD - 20, CHINESE)}],
    "One text over the limit": lambda: [{"text": _text(RECORD + 1)}],
    "1,000 texts of 100,000 characters": lambda: [{"text": _text(10**5)}] * 1000,
    "Three Chinese prompts at the limit": lambda: [_chat(WHOLE)] * 3,
    "One prompt over the limit": lambda: [_chat(WHOLE + 1)],
    "100,000 records with a key each": lambda: ({"text": "a", f"k{at}": 1} for at in range(10**5)),
}


def measure() -> dict[str, Any]:
    return {"cases": {name: _under_the_cap(name) for name in CASES}, "chats": _chats()}


def _under_the_cap(name: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        with (path := Path(folder, "data.jsonl")).open("w", encoding="utf-8") as file:
            file.writelines(json.dumps(record, ensure_ascii=False) + "\n" for record in CASES[name]())
        command = [sys.executable, "-m", "benchmarks.limits", str(path)]
        return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines()[-1])


def _read(path: Path) -> dict[str, Any]:
    """In a process of its own."""
    resource.setrlimit(resource.RLIMIT_DATA, (CAP, CAP))
    import datasets
    from transformers import AutoTokenizer

    from hf_pack import load_examples
    from hf_pack.core.traits import Task, Traits
    from hf_pack.data.options import DataOptions
    from hf_pack.data.source import Corpus
    from hf_pack.objectives.usual import schema_for

    datasets.config.HF_DATASETS_CACHE = path.parent
    tokenizer, started = AutoTokenizer.from_pretrained(TOKENIZER), time.perf_counter()
    preparation = DataOptions(
        schema_for(Traits(Task.CAUSAL)), tokenizer, max_length=512, overlong="split", progress=False
    )
    try:
        outcome = f"{Corpus(load_examples(path), preparation).lengths.sum():,} tokens"
    except ValueError:
        outcome = "refused"
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return {"outcome": outcome, "seconds": time.perf_counter() - started, "gib": peak}


def _chats() -> dict[str, dict[str, float]]:
    """By template: 100 turns over 10."""
    from benchmarks.chats import corpus_of, reasoning_chat, tokenizer_for, trl_templates

    ratios = {}
    for name, source in trl_templates().items():
        if name.endswith("_training"):
            continue
        tokenizer, costs = tokenizer_for(source), []
        for record in map(reasoning_chat, (10, 100)):
            corpus = corpus_of([record], tokenizer)
            render = partial(tokenizer.apply_chat_template, tokenize=False)
            parts = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in record["messages"]]
            messages = parts if name.startswith(("idefics", "llava", "smolvlm")) else record["messages"]
            seconds = [_seconds(work) for work in (partial(corpus_of, [record], tokenizer), partial(render, messages))]
            costs.append([*seconds, len(corpus._dataset[0]["input_ids"])])
        ratios[name] = {
            what: long / short for what, short, long in zip(("time", "template", "storage"), *costs, strict=True)
        }
    return ratios


def _seconds(work: Callable[[], Any]) -> float:
    times = []
    for _ in range(3):
        started = time.process_time()
        work()
        times.append(time.process_time() - started)
    return min(times)


def limits() -> str:
    found = stored("limits")["results"]
    cases = [
        [name, run["outcome"], f"{run['seconds']:.1f}", f"{run['gib']:.2f}"] for name, run in found["cases"].items()
    ]
    linear = {name: ratio for name, ratio in found["chats"].items() if ratio["template"] <= 15}
    groups = {
        "at most 15 times as long": linear,
        "longer": {name: ratio for name, ratio in found["chats"].items() if name not in linear},
    }
    chats = [
        [f"{len(group)} that themselves take {how}"]
        + [
            f"{summary(ratio[what] for ratio in group.values()):.1f}x"
            for what in ("time", "storage")
            for summary in (median, max)
        ]
        for how, group in groups.items()
        if group
    ]
    return "\n\n".join(
        [
            table(["under a cap of 3 GB", "result", "seconds", "peak GiB"], cases),
            table(["100 turns over 10, on templates", "time, median", "most", "storage, median", "most"], chats),
        ]
    )


if __name__ == "__main__":
    print(json.dumps(_read(Path(sys.argv[1]))))
