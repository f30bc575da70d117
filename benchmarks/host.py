"""What a pass costs the host, on a model so narrow that its arithmetic costs next to nothing. A GPU waits this long."""

import copy
import statistics
import time
from typing import Any

import torch
import transformers
from peft import LoraConfig, get_peft_model

from hf_pack import DataCollatorForPacking

LAYERS, TOKENS, ROUNDS = 32, 8, 60


def measure() -> list[dict[str, Any]]:
    return [row for checkpointing in (False, True) for row in _take_turns(checkpointing)]


def _take_turns(checkpointing: bool) -> list[dict[str, Any]]:
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=128, num_hidden_layers=LAYERS, use_cache=False, **sizes)
    base = transformers.LlamaForCausalLM(config)
    if checkpointing:
        base.activation_checkpointing_enable()
    stock = get_peft_model(base, LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")).train()
    ours, ids = copy.deepcopy(stock), list(range(5, 5 + TOKENS))
    runs = {
        "stock": (stock, {"input_ids": torch.tensor([ids]), "labels": torch.tensor([ids])}),
        "hf_pack": (ours, DataCollatorForPacking(model=ours)([{"input_ids": ids}])),
    }
    reached: list[float] = []
    times: dict[str, list[tuple[float, float]]] = {name: [] for name in runs}
    for model, _ in runs.values():
        model.get_input_embeddings().register_forward_pre_hook(lambda *_: reached.append(time.perf_counter()))
    for _ in range(1 + ROUNDS):  # the first verifies
        for name, (model, batch) in runs.items():
            started = time.perf_counter()
            model(**batch).loss.backward()
            times[name].append((reached[-1] - started, time.perf_counter() - started))
    return [
        {"contender": name, "checkpointing": checkpointing}
        | {
            key: 1000 * statistics.median(values)
            for key, values in zip(("before_ms", "pass_ms"), zip(*own[1:], strict=True), strict=True)
        }
        for name, own in times.items()
    ]
