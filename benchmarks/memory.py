"""The memory estimate against real runs, and what it says of well-known models on a 24 GiB card."""

from dataclasses import asdict
from itertools import product
from typing import Any

import transformers
from peft import LoraConfig

from benchmarks.harness import allocator_peak
from benchmarks.shapes import SHAPES
from hf_pack import DataCollatorForPacking, estimate_fit
from hf_pack.engine.memory.budget import enable_checkpointing
from hf_pack.engine.memory.counting import tensor_bytes
from hf_pack.model.adapters import add_adapters
from hf_pack.model.auto import auto_class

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
        _pass(model, collator([example]))  # gradients exist from here on
        for checkpointing, tokens in product((False, True), PACK_SIZES):
            if checkpointing:
                enable_checkpointing(model)
            case: dict[str, Any] = {"method": method, "checkpointing": checkpointing, "tokens": tokens}
            (row,) = estimate_fit(
                config, 1, dtype="float32", device="cpu", max_length=EXAMPLE_TOKENS, compare=False, **case
            ).rows
            passing = allocator_peak(_pass, model, collator([example] * (tokens // EXAMPLE_TOKENS)))
            held = tensor_bytes([*model.parameters(), *(p.grad for p in model.parameters() if p.grad is not None)])
            sizes = {"measured": held + passing, "estimated": row.total - row.optimizer}
            rows.append(
                {"model": name}
                | case
                | sizes
                | {"measured_pass": passing, "estimated_pass": row.activations + row.logits}
            )
    return rows


def _pass(model: Any, batch: dict[str, Any]) -> None:
    model(**batch).loss.backward()


def what_fits() -> dict[str, Any]:
    return {name: asdict(estimate_fit(config, "24GiB")) for name, config in SHAPES.items() if name != "Llama-3.2-1B"}
