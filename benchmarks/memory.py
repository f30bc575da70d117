"""The memory estimate against real runs, and what it says of well-known models on a 24 GiB card."""

from dataclasses import asdict
from itertools import accumulate, product
from typing import Any

import torch
import transformers
from peft import LoraConfig

from benchmarks.shapes import SHAPES
from hf_pack import DataCollatorForPacking, estimate_fit
from hf_pack.memory.budget import enable_checkpointing
from hf_pack.memory.counting import tensor_bytes
from hf_pack.modeling.adapters import add_adapters
from hf_pack.modeling.auto import auto_class

MODELS = ("HuggingFaceTB/SmolLM2-135M", "FacebookAI/xlm-roberta-base")
EXAMPLE_TOKENS = 64
PACK_SIZES = (128, 256, 512)


def accuracy() -> list[dict[str, Any]]:
    rows = []
    for name, method in product(MODELS, ("full", "lora")):
        config = transformers.AutoConfig.from_pretrained(name)
        model = auto_class(config).from_pretrained(name, dtype="float32").train()
        model = add_adapters(model, LoraConfig(r=16, target_modules="all-linear"), False) if method == "lora" else model
        collator = DataCollatorForPacking(model=model)
        example = {"input_ids": [5] * EXAMPLE_TOKENS, "labels": [5] * EXAMPLE_TOKENS}
        model(**collator([example])).loss.backward()  # gradients exist from here on
        for checkpointing, tokens in product((False, True), PACK_SIZES):
            if checkpointing:
                enable_checkpointing(model)
            case: dict[str, Any] = {"method": method, "checkpointing": checkpointing, "tokens": tokens}
            (row,) = estimate_fit(
                config, 1, dtype="float32", device="cpu", max_length=EXAMPLE_TOKENS, compare=False, **case
            ).rows
            passing = _allocator_peak(model, collator([example] * (tokens // EXAMPLE_TOKENS)))
            held = tensor_bytes([*model.parameters(), *(p.grad for p in model.parameters() if p.grad is not None)])
            sizes = {"measured": held + passing, "estimated": row.total - row.optimizer}
            rows.append(
                {"model": name}
                | case
                | sizes
                | {"measured_pass": passing, "estimated_pass": row.activations + row.logits}
            )
    return rows


def _allocator_peak(model: Any, batch: dict[str, Any]) -> int:
    """From the allocator's own events, which also see what kernels allocate inside. The estimate does not use them."""
    with torch.profiler.profile(profile_memory=True) as profile:
        model(**batch).loss.backward()
    results: Any = profile.profiler
    events = sorted(
        (event for event in results.kineto_results.events() if event.name() == "[memory]"),
        key=lambda event: event.start_ns(),
    )
    return max(accumulate(event.nbytes() for event in events))


def what_fits() -> dict[str, Any]:
    return {name: asdict(estimate_fit(config, "24GiB")) for name, config in SHAPES.items() if name != "Llama-3.2-1B"}
