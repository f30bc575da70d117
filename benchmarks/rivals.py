"""One epoch of training by hf_pack or by one of its rivals, in this process: its time, and the work that it did."""

import os
import time
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from math import ceil
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch._subclasses.fake_tensor import is_fake
from transformers import PreTrainedModel, PreTrainedTokenizerBase, Trainer, TrainerCallback

from benchmarks import workloads
from benchmarks.harness import ONEDNN, Run, SetUp, peak_gib, quiet_folder, seconds
from benchmarks.workloads import MAX_LENGTH, Record, Workload, count_tokens, length, load_model, load_tokenizer
from hf_pack import PackingArguments, PackingTrainer
from hf_pack.core.traits import Task
from hf_pack.planning.prefixes import distinct_tokens

MASKED_SHARE = 0.15
PAIRS_PER_UPDATE = 4
ONE_EPOCH = {
    "num_train_epochs": 1,
    "save_strategy": "no",
    "disable_tqdm": True,
    "use_cpu": True,
    "bf16": False,
    "gradient_checkpointing": False,
}
# The set-ups of the stock Trainer. "group_by_length" is given batches that are grouped already.
STOCK: dict[str, dict[str, Any]] = {
    "padded": {"train_sampling_strategy": "random"},
    "flattening": {"train_sampling_strategy": "random"},
    "group_by_length": {"train_sampling_strategy": "sequential"},
    "batch_rebalance": {"train_sampling_strategy": "batch_rebalance", "gradient_accumulation_steps": 4},  # to regroup
}
COLLATORS = {
    Task.CAUSAL: transformers.DataCollatorForSeq2Seq,
    Task.MASKED: transformers.DataCollatorForLanguageModeling,
    Task.SEQUENCE: transformers.DataCollatorWithPadding,
}


@dataclass
class Contender:
    """A set-up with its model."""

    set_up: SetUp
    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    arguments: dict[str, Any] = field(default_factory=dict)  # for any trainer
    packing: dict[str, Any] = field(default_factory=dict)  # for hf_pack's alone
    task: Task = Task.CAUSAL

    def with_new_modules(self, **arguments: Any) -> "Contender":
        return replace(self, model=workloads.twin(self.model), arguments=self.arguments | arguments)

    def trainer(self, examples: list[Record], folder: str, **arguments: Any) -> Trainer:
        name = self.set_up.name
        settings = self.settings(folder, **arguments)
        if name in STOCK:
            args = transformers.TrainingArguments(**STOCK[name] | settings)
            flattens = name == "flattening"
            collator = transformers.DataCollatorWithFlattening() if flattens else COLLATORS[self.task](self.tokenizer)
            return Trainer(self.model, args, collator, examples)
        settings.setdefault("max_length", MAX_LENGTH)
        if self.set_up.is_ours:
            return self._ours(examples, settings)
        from datasets import Dataset
        from trl import SFTConfig, SFTTrainer

        args = SFTConfig(**settings, packing=name == "TRL")
        return SFTTrainer(self.model, args, train_dataset=Dataset.from_list(examples), processing_class=self.tokenizer)

    def dpo_trainer(self, pairs: list[Record], folder: str) -> Trainer:
        """The reference is the model with its adapter off, so its cost is in the time."""
        settings = self.settings(folder, learning_rate=1e-6)
        settings.setdefault("max_length", None)
        if self.set_up.is_ours:
            return self._ours(pairs, settings)
        from datasets import Dataset
        from trl import DPOConfig, DPOTrainer

        data = {"train_dataset": Dataset.from_list(pairs), "processing_class": self.tokenizer}
        return DPOTrainer(self.model, args=DPOConfig(**settings), **data)

    def _ours(self, records: list[Record], settings: dict[str, Any]) -> PackingTrainer:
        packing: dict[str, Any] = {"packing_ratio": 1, "group_by_prefix": self.set_up.name == workloads.GROUPED}
        args = PackingArguments(**settings, **packing | self.packing)
        return PackingTrainer(self.model, args, train_dataset=records, processing_class=self.tokenizer)

    def settings(self, folder: str, **arguments: Any) -> dict[str, Any]:
        batches = {"output_dir": folder, "per_device_train_batch_size": self.set_up.batch_size}
        return ONE_EPOCH | batches | self.arguments | arguments


def timed(trainer: Trainer, examples: list[Record]) -> Run:
    trainer.add_callback(stopwatch := Stopwatch())
    loss = trainer.train().training_loss
    peak = peak_gib(trainer.args.device)
    return {"tokens": count_tokens(examples), "seconds": stopwatch.seconds, "peak_gib": peak, "loss": loss}


class Stopwatch(TrainerCallback):
    """From the first batch to the last update. Loading, tokenising and start-up checks are outside, for everyone."""

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._started = self._now()

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        self.seconds = self._now() - self._started

    def _now(self) -> float:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return time.perf_counter()


class Positions(TrainerCallback):
    """For each call of a model, its positions, padding included. As a callback, it leaves out those of start-up."""

    def __init__(self) -> None:
        self.calls: list[int] = []

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.calls.clear()

    def counting(self, model: PreTrainedModel) -> AbstractContextManager[object]:
        """Not by a hook on the embeddings, for whose sake hf_pack would run the stock Trainer's batches."""
        embedding = F.embedding
        shape = model.get_input_embeddings().weight.shape

        def counted(ids: torch.Tensor, weight: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
            if weight.shape == shape and not is_fake(ids):
                self.calls.append(ids.numel())
            return embedding(ids, weight, *args, **kwargs)

        return mock.patch.object(F, "embedding", counted)


@dataclass
class Epoch:
    """Each call trains one epoch on a sample of `everything`, at the workload's number of examples per update."""

    contender: Contender
    workload: Workload
    everything: list[Record]
    warm: bool = False

    @classmethod
    def on_cpu(cls, workload: Workload, everything: list[Record], set_up: SetUp) -> "Epoch":
        if set_up.name == workloads.WITH_ONEDNN:
            del os.environ[ONEDNN]
        contender = Contender(set_up, load_model(workload), load_tokenizer(workload), task=workload.task)
        return cls(contender, workload, everything)

    def __call__(self) -> Run:
        name, size = self.contender.set_up
        sample = workloads.spread_sample(self.everything, self.workload.examples)
        examples = self._examples(sample)
        per_update = self.workload.per_update
        rows = max(1, ceil(count_tokens(examples) / len(examples) * per_update / MAX_LENGTH))
        with quiet_folder() as folder:
            if not self.warm:  # on a full row, or on a full batch if that is more
                row = int(np.searchsorted(np.cumsum(list(map(length, examples))), MAX_LENGTH)) + 1
                first = examples[: max(row, size)]
                self.contender.trainer(first, folder, gradient_accumulation_steps=per_update // size).train()
                self.warm = True
            accumulation = (rows if name == "TRL" else per_update) // size
            trainer = self.contender.trainer(examples, folder, gradient_accumulation_steps=accumulation)
            trainer.add_callback(positions := Positions())
            with positions.counting(trainer.model):
                result = timed(trainer, examples)
        computed = sum(positions.calls)
        has_full_logits = name in STOCK or getattr(trainer.args, "loss_type", "") == "nll"
        flops = self._flops(computed, computed if has_full_logits else self._targets(examples))
        least = self._flops(self._least_tokens(sample), self._targets(sample))
        over = flops / count_tokens(examples) / (least / count_tokens(sample))
        counts = {"examples": len(examples), "computed": computed, "passes": len(positions.calls)}
        return result | counts | {"flops_over_least": over}

    def _examples(self, sample: list[Record]) -> list[Record]:
        set_up = self.contender.set_up
        examples = sample if set_up.is_ours else sample[: self.workload.rivals_examples]
        if set_up.name != "group_by_length":
            return examples
        tokens = len(examples) * count_tokens(self.everything) // len(self.everything)
        return workloads.grouped_sample(self.everything, set_up.batch_size, tokens)

    def _flops(self, tokens: int, head_positions: float) -> float:
        """Of the weights' matmuls: two for a frozen weight and three for a trained one."""

        def per_position(weights: list[torch.Tensor]) -> int:
            return sum((6 if weight.requires_grad else 4) * weight.numel() for weight in weights)

        model = self.contender.model
        layers = [weight for name, weight in model.named_parameters() if ".layer" in name and weight.ndim == 2]
        stacks = [weight for name, weight in model.named_parameters() if ".experts." in name and weight.ndim == 3]
        layers += [stack[: model.config.num_experts_per_tok] for stack in stacks]
        head = [] if self.workload.task is Task.SEQUENCE else [model.get_output_embeddings().weight]
        return per_position(layers) * tokens + per_position(head) * head_positions

    def _targets(self, examples: list[Record]) -> float:
        if self.workload.task is not Task.CAUSAL:
            return MASKED_SHARE * count_tokens(examples)
        rows = (example.get("labels") or example["input_ids"] for example in examples)
        return sum(label != -100 for labels in rows for label in labels[1:])

    def _least_tokens(self, examples: list[Record]) -> int:
        """In a causal LM: each distinct prefix once. The last token is a target and need not be read."""
        if self.workload.task is not Task.CAUSAL:
            return count_tokens(examples)
        return distinct_tokens([np.array(example["input_ids"][:-1]) for example in examples])


@dataclass
class PairEpoch:
    """Each call trains one epoch of DPO. All of `train()` is timed, so hf_pack's checks at start-up are inside."""

    contender: Contender
    sample: list[Record]  # each has its "pair", and the "input_ids" of both sides
    warm: bool = False

    def __call__(self) -> Run:
        with quiet_folder() as folder:
            if not self.warm:
                self._trainer(sorted(self.sample, key=length)[:2], folder).train()
                self.warm = True
            trainer = self._trainer(self.sample, folder)
            positions = Positions()  # not as a callback: the reference may be computed before training begins
            with positions.counting(trainer.model):
                result = {"tokens": count_tokens(self.sample), "seconds": seconds(trainer.train)}
        return result | {"peak_gib": peak_gib(trainer.args.device), "computed": sum(positions.calls)}

    def _trainer(self, sample: list[Record], folder: str) -> Trainer:
        accumulation = {"gradient_accumulation_steps": PAIRS_PER_UPDATE // self.contender.set_up.batch_size}
        return self.contender.with_new_modules(**accumulation).dpo_trainer([row["pair"] for row in sample], folder)
