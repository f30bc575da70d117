"""Training speed of hf_pack and of the stock set-ups, each at its best batch size.

Batch sizes double until a contender gets slower. One that runs out of memory goes on with checkpointing. All share a
process and the frozen weights, because a card's peak can be reset and start-up is slow.
"""

import io
import tempfile
import time
import warnings
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers
from peft import LoraConfig, get_peft_model

from benchmarks.contenders import build, grouped_sample, timed
from benchmarks.gpu.bench import CAP, LARGE, NO_BITSANDBYTES, OUT_OF_TIME, SMALL, Bench, Result, has, tokenizer
from benchmarks.workloads import OURS, count_tokens, twin
from hf_pack.training.measuring import capped, is_out_of_memory, release_memory

EXAMPLES = {SMALL: 256, LARGE: 64}
POOL = 2048  # examples that `group_by_length` sorts among
SLOWER = 0.97  # of the best speed so far; less of a fall may be noise
# The closest rivals come first, in case time runs out. hf_pack and TRL count rows of 1,024 tokens. At a batch size of 1
# the stock contenders are all the same run.
CONTENDERS = {
    OURS: (1, 2, 4, 8),
    "group_by_length": (2, 4, 8, 16, 32, 64),
    "flattening": (2, 4, 8, 16, 32, 64),
    "padded": (1, 2, 4, 8, 16, 32),
    "TRL": (1, 2, 4, 8),
    "batch_rebalance": (2, 4, 8, 16),
}


def instruction_like(count: int, vocabulary: int, longest: int) -> list[dict[str, Any]]:
    """Random tokens, in lengths spread like those of short instruction data; the last 40% are targets."""
    rng, examples = np.random.default_rng(0), []
    for length in np.clip(rng.lognormal(5.0, 0.75, count), 20, longest).astype(int).tolist():
        ids, prompt = rng.integers(3, vocabulary, size=(length,)).tolist(), int(0.6 * length)
        examples.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})
    return examples


def compare(bench: Bench, shape: str, quantised: bool) -> Iterator[Result]:
    if quantised and not has("bitsandbytes"):
        yield {"skipped": NO_BITSANDBYTES}
        return
    with capped([bench.device], CAP):
        base = bench.model(shape, quantised)
        pool = instruction_like(POOL, base.config.vocab_size, 64 if bench.miniature else 1024)
        race, results = _Race(bench, base, tokenizer(), pool, pool[: 8 if bench.miniature else EXAMPLES[shape]]), []
        for contender in CONTENDERS:
            for result in race.raise_level(contender):
                results.append(result)
                yield result
    yield verdict(results)


def verdict(results: list[Result]) -> Result:
    measured = sorted((own for own in results if "tokens_per_second" in own), key=lambda own: -own["tokens_per_second"])
    ours, rivals = ([own for own in measured if (own["contender"] == OURS) is side] for side in (True, False))
    if not (ours and rivals):
        return {"failed": "hf_pack, or all of its rivals, gave no figure"}
    ratio = ours[0]["tokens_per_second"] / rivals[0]["tokens_per_second"]
    unfinished = sorted({own["contender"] for own in results if own.get("skipped") not in (None, "out of memory")})
    return {"hf_pack_against_the_fastest": ratio, "fastest": rivals[0]["contender"], "not_fully_measured": unfinished}


@dataclass
class _Race:
    bench: Bench
    base: Any
    tokenizer: Any
    pool: list[dict[str, Any]]
    examples: list[dict[str, Any]]
    longest_run: float = 0.0  # seconds

    def raise_level(self, contender: str) -> Iterator[Result]:
        if contender == "TRL" and not (has("trl") and has("datasets")):
            yield {"contender": contender, "skipped": "trl is not installed"}
            return
        sizes, checkpointing, best = list(CONTENDERS[contender][: 1 if self.bench.miniature else None]), False, 0.0
        while sizes:
            result = self._attempt(contender, sizes[0], checkpointing)
            yield {"contender": contender, "batch_size": sizes[0], "checkpointing": checkpointing} | result
            if result.get("skipped") == "out of memory" and not checkpointing:
                checkpointing, best = True, 0.0
            elif result.get("tokens_per_second", 0.0) <= SLOWER * best:
                return
            else:
                sizes, best = sizes[1:], max(best, result["tokens_per_second"])

    def _attempt(self, contender: str, size: int, checkpointing: bool) -> Result:
        if self.bench.seconds_left <= self.longest_run:
            return {"skipped": OUT_OF_TIME}
        release_memory()
        started = time.monotonic()
        try:
            with redirect_stdout(io.StringIO()), warnings.catch_warnings():
                warnings.filterwarnings("ignore", "hf_pack: packing leaves only")
                return self._measure(contender, size, checkpointing)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            return {"skipped": "out of memory"}
        finally:
            self.longest_run = max(self.longest_run, time.monotonic() - started)

    def _measure(self, contender: str, size: int, checkpointing: bool) -> Result:
        bench, base, examples = self.bench, twin(self.base), self.examples
        if contender in ("flattening", "TRL") and not bench.miniature and has("flash_attn"):
            base.set_attn_implementation("flash_attention_2")
        if contender == "group_by_length":
            examples = grouped_sample(self.pool, size, count_tokens(examples))
        model = get_peft_model(base, LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"))
        arguments = contender, model, self.tokenizer, transformers.DataCollatorForSeq2Seq(self.tokenizer), examples
        with tempfile.TemporaryDirectory() as folder:
            common = {
                "output_dir": folder,
                "use_cpu": bench.miniature,
                "bf16" if bench.dtype == torch.bfloat16 else "fp16": True,
                "per_device_train_batch_size": size,
                "gradient_checkpointing": checkpointing,
                "logging_nan_inf_filter": False,  # with it, the stock loop waits for the card after every batch
            }
            build(*arguments, common | {"max_steps": 1}, {}).train()  # warm-up
            if not bench.miniature:
                torch.cuda.reset_peak_memory_stats()
            result = timed(build(*arguments, common, {}), examples)
        start, end = result.pop("span")
        return {
            "tokens_per_second": result["tokens"] / (end - start),
        } | result
