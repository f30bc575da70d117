"""What `hf-pack fit` predicts for a pass, against the allocator's peak."""

import tempfile
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from peft import LoraConfig

from benchmarks.gpu.bench import CAP, LARGE, NO_BITSANDBYTES, OUT_OF_TIME, SMALL, Bench, Result, has
from hf_pack import DataCollatorForPacking, PackingArguments, PackingTrainer, estimate_fit
from hf_pack.core.text import GIB
from hf_pack.model.adapters import add_adapters
from hf_pack.model.recompute import enable_checkpointing
from hf_pack.training.counting import allocator_peak, tensor_bytes
from hf_pack.training.measuring import capped, is_out_of_memory, release_memory

SECONDS_PER_CASE = 45  # on a slow card


class Case(NamedTuple):
    shape: str
    method: str
    checkpointing: bool
    examples: int
    length: int


CASES = [
    Case(LARGE, "lora", True, 4, 2048),
    Case(LARGE, "lora", False, 1, 1024),
    Case(LARGE, "lora", True, 410, 20),  # the attention kernel's workspace grows with the number of examples
    Case(LARGE, "qlora", True, 8, 2048),
    Case(SMALL, "lora", False, 2, 2048),
    Case(SMALL, "qlora", False, 2, 2048),
]
LONGEST = [(LARGE, "lora"), (LARGE, "qlora"), ("Qwen3-32B", "qlora")]


def compare(bench: Bench) -> Iterator[Result]:
    for case in CASES:
        case = case._replace(examples=min(case.examples, 8), length=min(case.length, 64)) if bench.miniature else case
        yield case._asdict() | _attempt(bench, case)


def longest(bench: Bench) -> Iterator[Result]:
    """One update on the longest example that `hf-pack fit` promises, through the trainer and under the cap."""
    for shape, method in LONGEST:
        if method == "qlora" and not has("bitsandbytes"):
            yield {"shape": shape, "method": method, "skipped": NO_BITSANDBYTES}
        else:
            yield {"shape": shape, "method": method} | _longest(bench, shape, method)


def _longest(bench: Bench, shape: str, method: str) -> Result:
    if bench.seconds_left < SECONDS_PER_CASE:
        return {"skipped": OUT_OF_TIME}
    release_memory()
    limit, dtype = 2**21 if bench.miniature else CAP, str(bench.dtype).removeprefix("torch.")
    fit = estimate_fit(bench.config(shape), limit, method=method, dtype=dtype, device=bench.device.type, compare=False)
    options: dict[str, Any] = {"bf16" if bench.dtype == torch.bfloat16 else "fp16": True, "use_cpu": bench.miniature}
    with tempfile.TemporaryDirectory() as folder:
        args = PackingArguments(folder, max_steps=1, save_strategy="no", memory_limit=str(limit), **options)
        data, lora = (
            [{"input_ids": [5] * int(0.95 * fit.longest_example)}],
            LoraConfig(r=16, target_modules="all-linear"),
        )
        trainer = PackingTrainer(bench.model(shape, method == "qlora"), args, train_dataset=data, peft_config=lora)
        metrics = trainer.train().metrics
    figures = {"estimated_tokens": fit.longest_example, "tokens": metrics["train_tokens"]}
    return figures | {name: metrics.get(f"train_{name}", 0) for name in ("tokens_per_second", "oom_recoveries")}


def _attempt(bench: Bench, case: Case) -> Result:
    if case.method == "qlora" and not has("bitsandbytes"):
        return {"skipped": NO_BITSANDBYTES}
    if bench.seconds_left < SECONDS_PER_CASE:
        return {"skipped": OUT_OF_TIME}
    release_memory()
    (row,) = estimate_fit(
        bench.config(case.shape),
        1,  # nothing fits in a byte, so there is no search: only `tokens` are counted
        method=case.method,
        checkpointing=case.checkpointing,
        dtype=str(bench.dtype).removeprefix("torch."),
        max_length=case.length,
        tokens=case.examples * case.length,
        device=bench.device.type,
        compare=False,
    ).rows
    try:
        with capped([bench.device], CAP):
            measured = _measure(bench, case)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        return {"predicted_gib": row.total / GIB, "skipped": "out of memory"}
    return {"predicted_gib": row.total / GIB, "measured_gib": measured / GIB, "error": row.total / measured - 1}


def _measure(bench: Bench, case: Case) -> int:
    """The peak of a pass with weights, gradients and AdamW's state in place."""
    others = 0 if bench.miniature else torch.cuda.memory_allocated()
    base = bench.model(case.shape, case.method == "qlora")
    model = add_adapters(base, LoraConfig(r=16, target_modules="all-linear"), mixed_precision=True).train()
    if case.checkpointing:
        enable_checkpointing(base)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained)
    batch = DataCollatorForPacking(model=model)([{"input_ids": [5] * case.length}] * case.examples)
    inputs: dict[str, Any] = {name: value.to(bench.device) for name, value in batch.items()}

    def one_pass() -> None:
        with torch.autocast(bench.device.type, bench.dtype):
            loss = model(**inputs).loss
        loss.backward()

    one_pass()
    optimizer.step()
    if bench.miniature:
        return tensor_bytes(model.parameters()) + 3 * tensor_bytes(trained) + allocator_peak(one_pass)
    torch.cuda.reset_peak_memory_stats()
    one_pass()
    return torch.cuda.max_memory_allocated() - others
