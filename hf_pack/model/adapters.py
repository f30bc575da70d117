"""Putting adapters on a model so that everything trained is saved, and merging them into a plain model."""

import copy
import re
from collections.abc import Sequence

import torch
from peft import PeftConfig, PeftModel, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from peft.utils.integrations import dequantize_module_weight
from torch import nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.initialization import no_init_weights

from hf_pack.core.traits import Traits
from hf_pack.model.inspection import PEFT_TASKS, backbones, read_traits

_WRAPPER_NAMES = re.compile(r"\.(base_layer|original_module|token_adapter)\b")


def add_tokens(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None, tokens: Sequence[str]) -> list[int]:
    """Their ids. The embeddings grow if they have no spare rows."""
    if tokenizer is None or isinstance(model, PeftModel):
        raise ValueError("add_tokens needs a tokenizer as processing_class, and adapters given as peft_config.")
    tokenizer.add_tokens(list(tokens))
    if len(tokenizer) > model.get_input_embeddings().num_embeddings:
        rows = model.get_input_embeddings().num_embeddings
        model.resize_token_embeddings(len(tokenizer))
        for module in model.modules():  # ESM's head keeps a bias beside its decoder, which transformers leaves short
            bias = module._parameters.get("bias")
            if bias is not None and bias.shape == (rows,) and model.get_output_embeddings() in module.children():
                module.bias = nn.Parameter(nn.functional.pad(bias.data, (0, len(tokenizer) - rows)), bias.requires_grad)
    return tokenizer.convert_tokens_to_ids(list(tokens))


def add_adapters(
    model: PreTrainedModel, config: PeftConfig, mixed_precision: bool, new_tokens: Sequence[int] = ()
) -> PeftModel:
    if isinstance(model, PeftModel):
        raise ValueError("The model already has adapters. Pass either a PeftModel or peft_config, not both.")
    traits, config = read_traits(model), copy.deepcopy(config)
    if config.task_type is None and isinstance(model, PreTrainedModel):
        config.task_type = PEFT_TASKS.get(traits.task)
    if traits.classifies or traits.takes_pack:
        config.modules_to_save = sorted({*(config.modules_to_save or ()), *_heads(model, traits)})
    if new_tokens and not getattr(config, "trainable_token_indices", None):
        tables = [model.get_input_embeddings(), model.get_output_embeddings()]
        tables = tables[:1] if tables[1] is None or tables[1].weight is tables[0].weight else tables
        config.trainable_token_indices = {
            name: list(new_tokens) for name, module in model.named_modules() if module in tables
        }
    if traits.takes_pack and config.target_modules == "all-linear":  # PEFT would adapt the user's head too
        inside = {
            module for backbone in backbones(model) for module in backbone.modules() if isinstance(module, nn.Linear)
        }
        config.target_modules = {name for name, module in model.named_modules() if module in inside}
    model = get_peft_model(model, config)
    for parameter in model.parameters():
        if mixed_precision and parameter.requires_grad:  # small updates vanish in half precision
            parameter.data = parameter.data.float()
    return model


def _heads(model: PreTrainedModel, traits: Traits) -> list[str]:
    """Everything beside the backbone. It is usually new, so no base checkpoint can restore it."""
    parts = backbones(model)
    if loose := [name for name, _ in model.named_parameters(recurse=False)]:
        raise ValueError(f"PEFT cannot save the parameters {loose}, which belong to no submodule. Move them into one.")
    names = [
        name
        for name, child in model.named_children()
        if next(child.parameters(), None) is not None and not any(module in parts for module in child.modules())
    ]
    return names + ["pooler"] * (
        traits.classifies and traits.pooled and any(getattr(part, "pooler", None) for part in parts)
    )


def merged_copy(model: PeftModel) -> PreTrainedModel:
    """A plain model on the CPU with the adapters merged in. `model` is left as it is.

    Quantised weights are unpacked first and stay so: rounding the sum back to 4 bits would lose most of the finetune.
    """
    base = model.get_base_model()
    if not isinstance(base, PreTrainedModel):
        raise ValueError("Only a transformers model can be merged and saved. Use PEFT's merge_and_unload on this one.")
    config = copy.deepcopy(base.config)
    vars(config).pop("quantization_config", None)
    dtype = base.get_input_embeddings().weight.dtype
    with no_init_weights():
        plain = type(base)._from_config(config, dtype=dtype)
    plain.tie_weights()
    weights = {_WRAPPER_NAMES.sub("", name): tensor for name, tensor in base.state_dict().items()}
    quantised = {
        _WRAPPER_NAMES.sub("", name) + ".weight": module
        for name, module in base.named_modules()
        if type(module).__module__.startswith("bitsandbytes")
    }
    with torch.no_grad():
        for name, tensor in plain.state_dict().items():
            tensor.copy_(dequantize_module_weight(quantised[name]) if name in quantised else weights[name])
    adapter = model.active_adapter
    twin = get_peft_model(plain, copy.deepcopy(model.peft_config[adapter]))
    set_peft_model_state_dict(twin, get_peft_model_state_dict(model, adapter_name=adapter, save_embedding_layers=False))
    merged = twin.merge_and_unload()
    head = merged.get_output_embeddings()
    if head is not None and head.weight is not merged.get_input_embeddings().weight:
        merged.config.tie_word_embeddings = False  # or loading would overwrite the trained head
    if hasattr(base, "generation_config"):
        merged.generation_config = base.generation_config
    return merged
