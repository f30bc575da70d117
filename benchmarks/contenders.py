"""One epoch of training by one contender, in this process."""

import json
import random
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.trainer_pt_utils import get_length_grouped_indices

from benchmarks.harness import peak_rss_gib
from benchmarks.workloads import MAX_LENGTH, SHARING, WORKLOADS, count_tokens, load_model, load_tokenizer
from hf_pack import PackingArguments, PackingTrainer
from hf_pack.core.sizes import GIB
from hf_pack.core.traits import Task

STOCK = ("padded", "group_by_length", "batch_rebalance", "flattening")


class Stopwatch(transformers.TrainerCallback):
    """From the first batch to the last update. Loading, tokenising and start-up checks are outside, for everyone."""

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.started = _now()

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        self.ended = _now()


def train(
    workload: str,
    examples_file: str,
    contender: str,
    batch_size: int,
    count: int,
    options: dict[str, Any] | None = None,
) -> dict[str, Any]:
    everything, spec = json.loads(Path(examples_file).read_text()), WORKLOADS[workload]
    examples = everything[:count]
    if contender == "group_by_length":
        examples = grouped_sample(everything, batch_size, count_tokens(examples))
    model, tokenizer = load_model(spec), load_tokenizer(spec)
    collator = {
        Task.CAUSAL: lambda: transformers.DataCollatorForSeq2Seq(tokenizer),
        Task.MASKED: lambda: transformers.DataCollatorForLanguageModeling(tokenizer),
        Task.SEQUENCE: lambda: transformers.DataCollatorWithPadding(tokenizer),
    }[spec.task]()
    with tempfile.TemporaryDirectory() as folder:
        common = {"output_dir": folder, "use_cpu": True, "per_device_train_batch_size": batch_size}
        warm_up = everything[-max(batch_size, count // 12) :]
        build(contender, model, tokenizer, collator, warm_up, common | {"max_steps": 1}, options or {}).train()
        return timed(build(contender, model, tokenizer, collator, examples, common, options or {}), examples)


def timed(trainer: Any, examples: list[dict[str, Any]]) -> dict[str, Any]:
    trainer.add_callback(watch := Stopwatch())
    loss = trainer.train().training_loss
    on_gpu = trainer.args.device.type == "cuda"
    peak = torch.cuda.max_memory_allocated() / GIB if on_gpu else peak_rss_gib()
    return {"tokens": count_tokens(examples), "span": (watch.started, watch.ended), "peak_gib": peak, "loss": loss}


def build(
    contender: str,
    model: Any,
    tokenizer: Any,
    collator: Any,
    examples: Any,
    common: dict[str, Any],
    options: dict[str, Any],
) -> Any:
    common = {
        "num_train_epochs": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
        "bf16": False,
        "gradient_checkpointing": False,
    } | common
    if contender == "TRL":
        from datasets import Dataset
        from trl import SFTConfig, SFTTrainer

        config = SFTConfig(**common, packing=True, max_length=options.get("max_length", MAX_LENGTH))
        return SFTTrainer(model, config, train_dataset=Dataset.from_list(examples), processing_class=tokenizer)
    if contender in STOCK:
        order = {"group_by_length": "sequential", "batch_rebalance": "batch_rebalance"}.get(contender, "random")
        accumulation = 4 if contender == "batch_rebalance" else 1  # it regroups the examples within an update
        args = transformers.TrainingArguments(
            **common, train_sampling_strategy=order, gradient_accumulation_steps=accumulation
        )
        collator = transformers.DataCollatorWithFlattening() if contender == "flattening" else collator
        return transformers.Trainer(model, args, collator, examples)
    settings: dict[str, Any] = {**common, "max_length": MAX_LENGTH, "share_prefixes": contender == SHARING, **options}
    return PackingTrainer(model, PackingArguments(**settings), train_dataset=examples, processing_class=tokenizer)


def grouped_sample(everything: list[dict[str, Any]], batch_size: int, tokens: int) -> list[dict[str, Any]]:
    """Batches that `group_by_length` forms on the whole file, spread over the lengths. A sample would pad more."""
    lengths = [len(example["input_ids"]) for example in everything]
    order = get_length_grouped_indices(lengths, batch_size, generator=torch.Generator().manual_seed(0))
    batches = [order[start : start + batch_size] for start in range(0, len(order) - batch_size + 1, batch_size)]
    batches.sort(key=lambda batch: sum(lengths[index] for index in batch))
    wanted = max(1, round(len(batches) * tokens / sum(lengths)))
    chosen = [batches[int((number + 0.5) * len(batches) / wanted)] for number in range(wanted)]
    random.Random(0).shuffle(chosen)
    return [everything[index] for batch in chosen for index in batch]


def _now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.monotonic()
