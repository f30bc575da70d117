"""Memory and speed of evaluation, on SmolLM2-135M and its vocabulary of 49,152."""

import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import transformers

from benchmarks.harness import anonymous_gib, anonymous_peak, isolated
from benchmarks.pace import paced
from benchmarks.workloads import WORKLOADS, count_tokens, load_model, load_tokenizer, tokenise
from hf_pack import PackingArguments, PackingTrainer
from hf_pack.core.text import GIB

RUNS = [
    ("stock", "compute_metrics", 48),
    ("hf_pack", "compute_metrics", 48),
    ("stock", "loss", 48),
    ("hf_pack", "loss", 48),
]
UNTIMED = [("hf_pack", "streaming", 100), ("hf_pack", "streaming", 1000), ("hf_pack", "predict", 96)]


def measure(folder: Path) -> list[dict[str, Any]]:
    return _measure(folder, RUNS, paced)


def measure_memory(folder: Path) -> list[dict[str, Any]]:
    return [
        {name: value for name, value in run.items() if name != "span"} for run in _measure(folder, UNTIMED, isolated)
    ]


def _measure(folder: Path, cases: list[tuple[str, str, int]], how: Callable[..., Any]) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as scratch:
        (file := Path(scratch, "examples.json")).write_text(
            json.dumps(tokenise("dolly", str(folder / WORKLOADS["dolly"].file)))
        )
        runs = [{"contender": contender, "wanted": wanted, "count": count} for contender, wanted, count in cases]
        return [run | how("benchmarks.evaluation:evaluate", examples_file=str(file), **run) for run in runs]


def accuracy(prediction: Any) -> dict[str, float]:
    labels = prediction.label_ids[:, 1:]
    return {"accuracy": float((prediction.predictions.argmax(-1)[:, :-1] == labels)[labels != -100].mean())}


def evaluate(examples_file: str, contender: str, wanted: str, count: int) -> dict[str, Any]:
    workload, examples = WORKLOADS["dolly"], json.loads(Path(examples_file).read_text())[:count]
    model, compute = load_model(workload, lora=False), accuracy if wanted == "compute_metrics" else None
    with tempfile.TemporaryDirectory(dir=Path.cwd()) as folder:  # a system's temporary folder may be held in RAM
        common: dict[str, Any] = {
            "output_dir": folder,
            "use_cpu": True,
            "per_device_eval_batch_size": 4,
            "disable_tqdm": True,
        }
        if contender == "stock":
            args = transformers.TrainingArguments(**common, eval_accumulation_steps=1)
            trainer = transformers.Trainer(
                model, args, transformers.DataCollatorForSeq2Seq(load_tokenizer(workload)), compute_metrics=compute
            )
        else:
            names = ["accuracy", "f1", "mcc"] if wanted == "streaming" else None
            trainer = PackingTrainer(
                model,
                PackingArguments(**common, eval_host_memory="256MiB", eval_metrics=names),
                compute_metrics=compute,
            )
        with anonymous_peak() as peak:
            started, before = time.monotonic(), anonymous_gib()
            metrics = trainer.predict(examples).metrics if wanted == "predict" else trainer.evaluate(examples)
            ended = time.monotonic()
    return {
        "tokens": count_tokens(examples),
        "span": (started, ended),
        "peak_gib": peak[0],
        "added_gib": peak[0] - before,
        "logits_gib": count_tokens(examples) * model.config.vocab_size * 4 / GIB,
        "accuracy": metrics.get("eval_accuracy"),
    }
