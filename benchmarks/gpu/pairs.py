"""DPO on a card, on random pairs of about 600 tokens."""

from collections.abc import Iterator

import numpy as np
import torch
from peft import LoraConfig, get_peft_model

from benchmarks.gpu.bench import CAP, OUT_OF_TIME, Bench, Result, has, tokenizer
from benchmarks.pairs import PAIRS, Epoch
from benchmarks.training import contest
from benchmarks.workloads import OURS, SetUp, twin
from hf_pack.training.measuring import capped, is_out_of_memory, release_memory

MEDIANS = {"prompt": 130, "chosen": 270, "rejected": 220}  # tokens


def compare(bench: Bench, shape: str) -> Iterator[Result]:
    rng, words, scale = np.random.default_rng(0), tokenizer(), 20 if bench.miniature else 1

    def text(median: int) -> str:
        return " a" * int(1 + min(rng.lognormal(np.log(median), 0.7), 3 * median) / scale)

    records = [
        {name: text(size) + name for name, size in MEDIANS.items()}
        for _ in range(PAIRS * (1 if bench.miniature else 8))
    ]
    sample = [
        {"pair": own, "input_ids": words(own["prompt"] * 2 + own["chosen"] + own["rejected"])["input_ids"]}
        for own in records
    ]
    common = {"use_cpu": bench.miniature, "bf16": bench.dtype == torch.bfloat16, "fp16": bench.dtype == torch.float16}
    sizes = (1,) if bench.miniature else (1, 2, 3, 6)
    rivals = [SetUp(name, size) for name in ("TRL", "TRL, checkpointing") for size in sizes] * has("trl")

    def run(set_up: SetUp) -> Result:
        if not bench.seconds_left:
            return {"skipped": OUT_OF_TIME}
        release_memory()
        if not bench.miniature:
            torch.cuda.reset_peak_memory_stats()
        model = get_peft_model(twin(base), LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"))
        try:
            return Epoch(set_up, model, words, sample, common | {"gradient_checkpointing": "," in set_up.name}).run()
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
        return {"skipped": "out of memory"}

    with capped([bench.device], CAP):
        base = bench.model(shape)
        yield from contest([SetUp(OURS, 1), *rivals], run, 1 if bench.miniature else 3)
