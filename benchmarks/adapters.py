"""The activations that the fused layers save under QLoRA and adapter dropout, on real weights."""

from itertools import product
from typing import Any

import torch
import transformers
from peft import LoraConfig, get_peft_model

from benchmarks.workloads import SMOLLM
from hf_pack import DataCollatorForPacking
from hf_pack.training.counting import allocator_peak

TOKENS = 512


def measure() -> list[dict[str, Any]]:
    return [_compare(quantised, dropout) for quantised, dropout in product((False, True), (0.0, 0.05))]


def _compare(quantised: bool, dropout: float) -> dict[str, Any]:
    """One example with one target, and logits there alone, so that the chunked head has no part in the gain."""
    nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    options = {"quantization_config": nf4, "device_map": "cpu"} if quantised else {}
    base = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype="float32", **options)
    torch.manual_seed(0)
    model = get_peft_model(base, LoraConfig(r=16, target_modules="all-linear", lora_dropout=dropout)).train()
    for name, parameter in model.named_parameters():
        if "lora_B" in name:  # or A would have no gradient
            parameter.data.normal_(std=0.01)
    ids = torch.randint(base.config.vocab_size, (1, TOKENS))
    batch = DataCollatorForPacking(model=model)(
        [{"input_ids": ids[0].tolist(), "labels": [-100] * (TOKENS - 1) + [int(ids[0, -1])]}]
    )

    def stock() -> torch.Tensor:
        logits = model(input_ids=ids, logits_to_keep=2, use_cache=False).logits
        return torch.nn.functional.cross_entropy(logits[0, 0], ids[0, -1])

    peaks, gradients = {}, []
    for name, loss in (("stock", stock), ("hf_pack", lambda: model(**batch).loss)):
        loss().backward()  # verifies, and allocates the gradients
        model.zero_grad(set_to_none=False)
        torch.manual_seed(1)  # both draw the same masks
        peaks[name] = allocator_peak(lambda loss=loss: loss().backward())
        gradients.append(torch.cat([own.grad.flatten() for own in model.parameters() if own.requires_grad]))
    error = float((gradients[1] - gradients[0]).norm() / gradients[0].norm())
    return {"quantised": quantised, "dropout": dropout, "gradient_error": error} | peaks
