"""The headline workloads on a card, as random tokens of their shapes, at 16 examples per update."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from peft import LoraConfig, get_peft_model

from benchmarks.contenders import Contender
from benchmarks.gpu.bench import CAP, OUT_OF_TIME, Bench, Result, tokenizer
from benchmarks.gpu.speed import instruction_like
from benchmarks.training import contest
from benchmarks.workloads import GROUPED, OURS, SetUp, twin
from hf_pack.core.traits import Task
from hf_pack.training.measuring import capped, is_out_of_memory, release_memory

PER_UPDATE, EXAMPLES = 16, 80
RIVALS = [SetUp("group_by_length", size) for size in (4, 8, 2, 16)] + [SetUp("padded", 1), SetUp("flattening", 4)]


def prompted(prompts: int, each: int, length: int, vocabulary: int) -> list[dict[str, Any]]:
    rng, examples = np.random.default_rng(0), []
    for prompt in rng.integers(3, vocabulary, (prompts, length)).tolist():
        for _ in range(each):
            question, answer = (
                rng.integers(3, vocabulary, rng.integers(1, length // part + 2)).tolist() for part in (12, 24)
            )
            examples.append(
                {"input_ids": prompt + question + answer, "labels": [-100] * len(prompt + question) + answer}
            )
    return examples


def compare(bench: Bench, shape: str) -> Iterator[Result]:
    with capped([bench.device], CAP):
        base, scale = bench.model(shape), 12 if bench.miniature else 1
        count, vocabulary = PER_UPDATE if bench.miniature else EXAMPLES, base.config.vocab_size
        workloads = {
            "a shared prompt": (OURS, prompted(1, count, 560 // scale, vocabulary)),
            "five questions per passage": (GROUPED, prompted(-(-count // 5), 5, 290 // scale, vocabulary)),
            "short instructions": (OURS, instruction_like(2048, vocabulary, 1024 // scale)),
        }
        for work, (ours, examples) in workloads.items():
            set_ups = [SetUp(ours, 1), *RIVALS[: 1 if bench.miniature else None]]
            runs = contest(set_ups, _Runs(bench, base, examples, count), 1 if bench.miniature else 3)
            best = max(run["speed"] for run in runs[1:])
            yield from ({"work": work} | run | {"against_the_fastest": best and run["speed"] / best} for run in runs)


class _Runs:
    def __init__(self, bench: Bench, base: Any, examples: list[dict[str, Any]], count: int) -> None:
        self.bench, self.base, self.examples, self.count = bench, base, examples, count
        self.checkpointing: set[SetUp] = set()  # for those that ran out of memory without

    def __call__(self, set_up: SetUp) -> Result:
        if not self.bench.seconds_left:
            return {"skipped": OUT_OF_TIME}
        release_memory()
        model = get_peft_model(twin(self.base), LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"))
        checkpointing = {"gradient_checkpointing": set_up in self.checkpointing}
        precision = "bf16" if self.bench.dtype == torch.bfloat16 else "fp16"
        common = {"use_cpu": self.bench.miniature, precision: True, "logging_nan_inf_filter": False} | checkpointing
        if not self.bench.miniature:
            torch.cuda.reset_peak_memory_stats()
        try:
            parts = model, tokenizer(), Task.CAUSAL, self.examples
            return Contender(set_up, *parts, self.count, PER_UPDATE, common).run() | checkpointing
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
        if set_up in self.checkpointing:
            return {"skipped": "out of memory"}
        self.checkpointing.add(set_up)
        del model, parts
        return self(set_up)
