"""One epoch of training by one contender, in this process: its time, and the work that it did."""

import io
import random
import tempfile
import time
from contextlib import redirect_stdout
from dataclasses import dataclass
from math import ceil
from typing import Any

import numpy as np
import torch
import transformers
from transformers.trainer_pt_utils import get_length_grouped_indices

from benchmarks.harness import peak_rss_gib
from benchmarks.workloads import GROUPED, MAX_LENGTH, OURS, WORKLOADS, SetUp, count_tokens, load_model, load_tokenizer
from hf_pack import PackingArguments, PackingTrainer
from hf_pack.core.example import IGNORE
from hf_pack.core.text import GIB
from hf_pack.core.traits import Task
from hf_pack.planning.prefixes import distinct_tokens

MASKED_SHARE = 0.15
STOCK = ("padded", "group_by_length", "batch_rebalance", "flattening")


class Stopwatch(transformers.TrainerCallback):
    """From the first batch to the last update. Loading, tokenising and start-up checks are outside, for everyone."""

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.started = _now()

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        self.ended = _now()


@dataclass
class Contender:
    """A set-up with its model and its examples. Each `run` is one epoch."""

    set_up: SetUp
    model: Any
    tokenizer: Any
    task: Task
    everything: list[dict[str, Any]]
    count: int
    per_update: int
    common: dict[str, Any]
    rivals_count: int | None = None
    warm: bool = False

    def run(self) -> dict[str, Any]:
        (name, size), sample = self.set_up, spread_sample(self.everything, self.count)
        count = self.count if name.startswith(OURS) else self.rivals_count or self.count
        examples = sample[:count]
        if name == "group_by_length":
            examples = grouped_sample(
                self.everything, size, count * count_tokens(self.everything) // len(self.everything)
            )
        rows = max(1, ceil(count_tokens(examples) / len(examples) * self.per_update / MAX_LENGTH))
        with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
            if not self.warm:  # on a full row, or on a full batch if that is more
                row = int(np.searchsorted(np.cumsum([len(own["input_ids"]) for own in examples]), MAX_LENGTH)) + 1
                self._trainer(examples[: max(row, size)], folder, self.per_update // size).train()
                self.warm = True
            trainer = self._trainer(examples, folder, (rows if name == "TRL" else self.per_update) // size)
            trainer.add_callback(work := Work(self.model))
            result = timed(trainer, examples)
        start, end = result.pop("span")
        heads_all = name in STOCK or getattr(trainer.args, "loss_type", "") == "nll"
        flops = _flops(self.model, self.task, work.tokens, work.tokens if heads_all else _targets(examples, self.task))
        least = _flops(self.model, self.task, _least_tokens(sample, self.task), _targets(sample, self.task))
        over = flops / count_tokens(examples) / (least / count_tokens(sample))
        counts = {"examples": len(examples), "computed": work.tokens, "passes": work.passes, "flops_over_least": over}
        return result | counts | {"seconds": end - start}

    def _trainer(self, examples: list[dict[str, Any]], folder: str, accumulation: int) -> Any:
        (name, size), tokenizer = self.set_up, self.tokenizer
        collator = {
            Task.CAUSAL: transformers.DataCollatorForSeq2Seq,
            Task.MASKED: transformers.DataCollatorForLanguageModeling,
            Task.SEQUENCE: transformers.DataCollatorWithPadding,
        }[self.task](tokenizer)
        sizes = {"output_dir": folder, "per_device_train_batch_size": size, "gradient_accumulation_steps": accumulation}
        options = {"packing_ratio": 1, "group_by_prefix": name == GROUPED}
        return build(name, self.model, tokenizer, collator, examples, self.common | sizes, options)


def contender(set_up: SetUp, name: str, everything: list[dict[str, Any]]) -> Contender:
    workload = WORKLOADS[name]
    parts = load_model(workload), load_tokenizer(workload), workload.task, everything
    return Contender(
        set_up, *parts, workload.examples, workload.per_update, {"use_cpu": True}, workload.rivals_examples
    )


class Work(transformers.TrainerCallback):
    """The calls of the model during training, and the positions in them, padding included."""

    def __init__(self, model: Any) -> None:
        self._embeddings, self.tokens, self.passes = model.get_input_embeddings(), 0, 0

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._hook = self._embeddings.register_forward_pre_hook(self._count)

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        self._hook.remove()

    def _count(self, module: Any, inputs: tuple[torch.Tensor]) -> None:
        self.tokens, self.passes = self.tokens + inputs[0].numel(), self.passes + 1


def _flops(model: Any, task: Task, tokens: int, head_positions: float) -> float:
    """Of the weights' matmuls: two for a frozen weight and three for a trained one."""
    layers = [weight for name, weight in model.named_parameters() if ".layer" in name and weight.ndim == 2]
    head = [] if task is Task.SEQUENCE else [model.get_output_embeddings().weight]
    body_flops, head_flops = (
        sum((6 if own.requires_grad else 4) * own.numel() for own in part) for part in (layers, head)
    )
    return body_flops * tokens + head_flops * head_positions


def _targets(examples: list[dict[str, Any]], task: Task) -> float:
    if task is not Task.CAUSAL:
        return MASKED_SHARE * count_tokens(examples)
    return sum(label != IGNORE for example in examples for label in example.get("labels", example["input_ids"])[1:])


def _least_tokens(examples: list[dict[str, Any]], task: Task) -> int:
    """In a causal LM: each distinct prefix once. The last token is a target and need not be read."""
    if task is not Task.CAUSAL:
        return count_tokens(examples)
    return distinct_tokens([np.array(example["input_ids"][:-1]) for example in examples])


def spread_sample(everything: list[dict[str, Any]], count: int) -> list[dict[str, Any]]:
    """At evenly spaced ranks of length, so that a few stand for the file; shuffled."""
    by_length = sorted(everything, key=lambda example: len(example["input_ids"]))
    chosen = [by_length[int((number + 0.5) * len(by_length) / count)] for number in range(count)]
    random.Random(0).shuffle(chosen)
    return chosen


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
    if contender.endswith("TRL"):
        from datasets import Dataset
        from trl import SFTConfig, SFTTrainer

        config = SFTConfig(**common, packing=contender == "TRL", max_length=options.get("max_length", MAX_LENGTH))
        return SFTTrainer(model, config, train_dataset=Dataset.from_list(examples), processing_class=tokenizer)
    if contender in STOCK:
        order = {"group_by_length": "sequential", "batch_rebalance": "batch_rebalance"}.get(contender, "random")
        accumulation = 4 if contender == "batch_rebalance" else 1  # it regroups the examples within an update
        args = transformers.TrainingArguments(
            **{"gradient_accumulation_steps": accumulation} | common, train_sampling_strategy=order
        )
        collator = transformers.DataCollatorWithFlattening() if contender == "flattening" else collator
        return transformers.Trainer(model, args, collator, examples)
    settings: dict[str, Any] = {**common, "max_length": MAX_LENGTH, "packing_ratio": "auto", **options}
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
