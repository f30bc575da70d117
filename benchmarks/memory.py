"""The memory estimate against real runs, and what it says of well-known models on a 24 GiB card."""

from dataclasses import asdict
from itertools import product
from typing import Any

import torch
import transformers
from peft import LoraConfig

from benchmarks.shapes import SHAPES
from hf_pack import DataCollatorForPacking, estimate_fit
from hf_pack.core.memory import MemoryLevel, MemoryPlan
from hf_pack.model.adapters import add_adapters
from hf_pack.model.loading import auto_class
from hf_pack.training.counting import allocator_peak, tensor_bytes
from hf_pack.training.fit import MetaModel
from hf_pack.training.measuring import on_memory_plan

MODELS = ("HuggingFaceTB/SmolLM2-135M", "FacebookAI/xlm-roberta-base")
TOKENS = 512  # in one example


def accuracy() -> list[dict[str, Any]]:
    rows = []
    for name, method in product(MODELS, ("full", "lora")):
        config = transformers.AutoConfig.from_pretrained(name)
        lora = LoraConfig(r=16, target_modules="all-linear") if method == "lora" else None
        model = auto_class(config).from_pretrained(name, dtype="float32").train()
        model = add_adapters(model, lora, False) if lora else model
        counted = MetaModel.of(config, lora, torch.float32, (TOKENS, None), "cpu")
        batch = DataCollatorForPacking(model=model)([{"input_ids": [5] * TOKENS, "labels": [5] * TOKENS}])
        _pass(model, batch)  # gradients exist from here on
        held = tensor_bytes([*model.parameters(), *(p.grad for p in model.parameters() if p.grad is not None)])
        layers = counted.memory_plan.layers
        for level in (MemoryLevel(), MemoryLevel(layers // 2), MemoryLevel(layers), MemoryLevel(layers, tiled=True)):
            with on_memory_plan(model, MemoryPlan.only(level)):
                sizes = {"measured": allocator_peak(_pass, model, batch), "estimated": counted.peak(level, TOKENS, ())}
            rows.append({"model": name, "method": method, "level": level.describe(layers), "held": held} | sizes)
    return rows


def _pass(model: Any, batch: dict[str, Any]) -> None:
    model(**batch).loss.backward()


def what_fits() -> dict[str, Any]:
    return {name: asdict(estimate_fit(config, "24GiB")) for name, config in SHAPES.items() if name != "Llama-3.2-1B"}
