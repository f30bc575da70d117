"""Putting adapters on a model so that everything trained is saved."""

import copy
import re
from collections.abc import Sequence
from typing import Any

from peft import PeftConfig, PeftModel, get_peft_model
from peft.tuners.tuners_utils import check_target_module_exists
from torch import nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from hf_pack.core.traits import Traits
from hf_pack.model.families import bypassed_layers, is_an_expert_layer, is_for_media
from hf_pack.model.inspection import PEFT_TASKS, backbones, read_traits


def add_tokens(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None, tokens: Sequence[str]) -> list[int]:
    """Their ids. The embeddings grow if they have no spare rows."""
    if tokenizer is None or isinstance(model, PeftModel):
        raise ValueError("add_tokens needs a tokenizer as processing_class, and adapters given as peft_config.")
    tokenizer.add_tokens([token for token in tokens if token not in tokenizer.get_added_vocab()])
    grow_embeddings(model, len(tokenizer))
    return tokenizer.convert_tokens_to_ids(list(tokens))


def grow_embeddings(model: PreTrainedModel, size: int) -> None:
    if size <= (rows := model.get_input_embeddings().num_embeddings):
        return
    model.resize_token_embeddings(size)
    for module in model.modules():  # ESM's head keeps a bias beside its decoder, which transformers leaves short
        bias = module._parameters.get("bias")
        if bias is not None and bias.shape == (rows,) and model.get_output_embeddings() in module.children():
            module.bias = nn.Parameter(nn.functional.pad(bias.data, (0, size - rows)), bias.requires_grad)


def adapter_config(model: nn.Module) -> PeftConfig | None:
    """None unless what is saved of the model is an adapter."""
    if not (isinstance(model, PeftModel) or getattr(model, "_hf_peft_config_loaded", False)):
        return None
    configs: Any = model.peft_config
    return configs.get("default") or next(iter(configs.values()))


def add_adapters(
    model: PreTrainedModel,
    config: PeftConfig,
    mixed_precision: bool,
    new_tokens: Sequence[int] = (),
    revision: str | None = None,
) -> PeftModel:
    """The base model's `revision` is saved with the adapter, so that PEFT loads the same one."""
    if isinstance(model, PeftModel):
        raise ValueError("The model already has adapters. Pass either a PeftModel or peft_config, not both.")
    traits, config = read_traits(model), copy.deepcopy(config)
    if config.task_type is None and isinstance(model, PreTrainedModel):
        config.task_type = PEFT_TASKS.get(traits.task)
    if traits.classifies or traits.takes_pack:
        config.modules_to_save = sorted({*(config.modules_to_save or ()), *_heads(model, traits)})
    if new_tokens and not getattr(config, "trainable_token_indices", None):
        config.trainable_token_indices = dict.fromkeys(_frozen_tables(model, config), list(new_tokens)) or None
    if not (is_all := str(targets := copy.copy(getattr(config, "target_modules", None))).lower() == "all-linear"):
        _refuse_unmatched_targets(model, targets, experts_count=True)
    idle = _media_parts(model, config) + (bypassed_layers(model) if is_all else [])
    if idle and not getattr(config, "exclude_modules", True):
        config.exclude_modules = rf"(.*\.)?({'|'.join(map(re.escape, idle))})(\..*)?"
    if traits.takes_pack and config.target_modules == "all-linear":  # PEFT would adapt the user's head too
        inside = {
            module for backbone in backbones(model) for module in backbone.modules() if isinstance(module, nn.Linear)
        }
        config.target_modules = {name for name, module in model.named_modules() if module in inside}
    model = get_peft_model(model, config, revision=config.revision or revision)
    if not is_all and not any("experts" in name and weight.requires_grad for name, weight in model.named_parameters()):
        _refuse_unmatched_targets(model.get_base_model(), targets, experts_count=False)
    for parameter in model.parameters():
        if mixed_precision and parameter.requires_grad:  # small updates vanish in half precision
            parameter.data = parameter.data.float()
    return model


def _refuse_unmatched_targets(model: nn.Module, targets: Any, experts_count: bool) -> None:
    """PEFT is content if any one name matches. It finds stacked experts by names that they had as layers."""
    modules = dict(model.named_modules())
    if isinstance(targets, str):
        try:
            unmatched = [] if any(map(re.compile(targets).fullmatch, modules)) else [targets]
        except re.error:
            unmatched = [targets]
    else:
        unmatched = [
            target for target in targets or () if not any(f".{name}".endswith(f".{target}") for name in modules)
        ]
    if unmatched := [target for target in unmatched if not (experts_count and is_an_expert_layer(target, modules))]:
        layers = {
            name.rpartition(".")[2]
            for name, module in modules.items()
            if type(module).__name__.startswith(("Linear", "Conv1D"))
        }
        raise ValueError(
            f"The target module {min(unmatched)!r} matches no layer of this model, whose linear layers are "
            f"{', '.join(sorted(layers))}. Name some of those, or use all-linear."
        )


def _frozen_tables(model: PreTrainedModel, config: PeftConfig) -> list[str]:
    """The embedding and the head, unless they are trained whole. PEFT follows a tie between them by itself."""
    names = {module: name for name, module in model.named_modules()}
    tables = [table for table in (model.get_input_embeddings(), model.get_output_embeddings()) if table is not None]
    frozen = [table for table in tables if not names[table].endswith(tuple(config.modules_to_save or ()))]
    tied = len(tables) == 2 and tables[0].weight is tables[1].weight
    if tied and frozen == tables[:1]:
        raise ValueError(
            "PEFT cannot train the rows of add_tokens in an embedding whose tied head is in modules_to_save. "
            f"Add {names[tables[0]].rpartition('.')[2]!r} to modules_to_save, or take the head out of it."
        )
    targets = getattr(config, "target_modules", None)
    if adapted := [names[own] for own in frozen if targets and check_target_module_exists(config, names[own])]:
        raise ValueError(
            f"PEFT cannot both adapt {adapted[0]} and train its rows for added tokens or a chat template's stop "
            "tokens. Take it out of the target modules."
        )
    return [names[table] for table in frozen[: 1 if tied else 2]]


def _media_parts(model: nn.Module, config: PeftConfig) -> list[str]:
    """Towers for images and sound, which text never reaches. None if the targets name one."""
    if is_for_media(str(getattr(config, "target_modules", ""))) or read_traits(model).takes_pack:
        return []
    parts = (
        name for name, _ in model.named_modules() if is_for_media(name) and not is_for_media(name.rpartition(".")[0])
    )
    return sorted(parts)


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
