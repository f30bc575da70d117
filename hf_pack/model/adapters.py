"""Putting adapters on a model, and giving it rows for more tokens, so that everything trained is saved.

A stop token that the model never learned counts as a new one. Pretraining pushes all unused rows of the head the same
way, so they end up nearly equal. A finetune would raise them all together, and another would win where it should.
"""

import copy
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from peft import PeftConfig, PeftModel, get_peft_model
from peft.tuners.tuners_utils import BaseTunerLayer, check_target_module_exists
from peft.utils.other import ModulesToSaveWrapper, TrainableTokensWrapper, set_additional_trainable_modules
from torch import nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from hf_pack.core.pictures import NO_SIGHT
from hf_pack.core.traits import Traits
from hf_pack.model.families import bypassed_layers, is_for_images, is_for_media
from hf_pack.model.inspection import backbones, read_traits, takes_pack, unwrap
from hf_pack.model.targets import routed_parts, target_named_experts, unrouted_targets
from hf_pack.model.towers import tower_parts

# Of a row's length. In SmolLM2-135M the nearest row to <|im_end|> is at 0.014, and at 0.136 after instruction tuning.
TWIN_DISTANCE = 0.05
UNROUTED = "_hf_pack_unrouted"  # on a mixture with adapters: what `all-linear` stood for
_ROWS_AT_ONCE = 4096
_TRAINED_BY_PEFT = BaseTunerLayer | ModulesToSaveWrapper


def add_adapters(
    model: PreTrainedModel,
    config: PeftConfig,
    mixed_precision: bool,
    new_tokens: Sequence[int] = (),
    revision: str | None = None,
    tower: str | None = None,
) -> PeftModel:
    """The base model's `revision` is saved with the adapter, so that PEFT loads the same one.

    `tower` is the option vision_tower.
    """
    if isinstance(model, PeftModel):
        raise ValueError("The model already has adapters. Pass either a PeftModel or peft_config, not both.")
    traits = read_traits(model)
    config = copy.deepcopy(config)
    if config.task_type is None and isinstance(model, PreTrainedModel):
        config.task_type = traits.head_kind.peft_task
    if not traits.head_kind.pretrained:
        config.modules_to_save = sorted({*(config.modules_to_save or ()), *_heads(model, traits)})
    if new_tokens and not getattr(config, "trainable_token_indices", None):
        config.trainable_token_indices = dict.fromkeys(_frozen_tables(model, config), list(new_tokens)) or None
    targets = copy.copy(getattr(config, "target_modules", None))
    is_all = str(targets).lower() == "all-linear"
    if not is_all:
        moved = target_named_experts(model, config)
        _refuse_unmatched_targets(model, targets if isinstance(targets, str) else set(targets or ()) - moved)
    idle = bypassed_layers(model) if is_all else []
    if not traits.takes_pack:
        idle = [name for name in _media_parts(model, config) if tower != "lora" or not is_for_images(name)] + idle
        if tower == "full":
            config.modules_to_save = sorted({*(config.modules_to_save or ()), *tower_parts(model)})
    elif targets == "all-linear":  # PEFT would adapt the user's head too
        inside = {module for part in backbones(model) for module in part.modules() if isinstance(module, nn.Linear)}
        config.target_modules = {name for name, module in model.named_modules() if module in inside}
    if idle and not getattr(config, "exclude_modules", True):
        config.exclude_modules = rf"(.*\.)?({'|'.join(map(re.escape, idle))})(\..*)?"
    if unrouted := is_all and routed_parts(model) and unrouted_targets(model, config):
        config.target_modules = set(unrouted)
    if getattr(config, "target_parameters", None) and getattr(config, "lora_dropout", 0):
        raise ValueError("PEFT has no dropout for LoRA on experts or other bare parameters. Set lora_dropout to 0.")
    start = getattr(config, "init_lora_weights", True)
    if getattr(config, "target_parameters", None) and start not in (True, False, "gaussian"):
        raise ValueError(f"LoRA on experts cannot start by {start}. Remove init_lora_weights.")
    model = get_peft_model(model, config, revision=config.revision or revision)
    if tower is not None:
        _refuse_another_tower(model, tower)
    if unrouted:  # PEFT may have shortened them to names that it would take for the experts' when it loads them
        config.target_modules = vars(model)[UNROUTED] = unrouted
    for parameter in model.parameters():
        if mixed_precision and parameter.requires_grad:  # small updates vanish in half precision
            parameter.data = parameter.data.float()
    return model


def set_up_tower(model: nn.Module, tower: str | None, *, with_adapters: bool, has_adapters: bool) -> None:
    """Follows the option vision_tower, as far as `add_adapters` is not about to."""
    if tower is None:
        return
    if not (parts := tower_parts(model)):
        raise ValueError(f"vision_tower is {tower!r}, but {type(model).__name__} has none. {NO_SIGHT}")
    weights = [weight for part in parts.values() for weight in part.parameters()]
    if tower == "full" and any(hasattr(weight, "quant_state") for weight in weights):
        raise ValueError(
            "vision_tower='full' cannot train a quantised tower. Use 'lora', or list it in llm_int8_skip_modules."
        )
    if tower == "frozen" or (tower == "full" and not (with_adapters or has_adapters)):
        for weight in weights:
            weight.requires_grad_(tower == "full")
    elif not with_adapters:
        _refuse_another_tower(model, tower)


def _refuse_another_tower(model: nn.Module, tower: str) -> None:
    inside = [module for part in tower_parts(unwrap(model)).values() for module in part.modules()]
    kinds = {"full": ModulesToSaveWrapper, "lora": BaseTunerLayer}
    found = next((name for name, kind in kinds.items() if any(isinstance(module, kind) for module in inside)), "frozen")
    if found != tower:
        raise ValueError(
            f"vision_tower is {tower!r}, but the adapters leave it {found!r}. Give new adapters as peft_config, on "
            "all-linear; or remove vision_tower."
        )


def adapter_config(model: nn.Module) -> PeftConfig | None:
    """None unless what is saved of the model is an adapter."""
    if not (isinstance(model, PeftModel) or getattr(model, "_hf_peft_config_loaded", False)):
        return None
    configs: Any = model.peft_config
    return configs.get("default") or next(iter(configs.values()))


def _refuse_unmatched_targets(model: nn.Module, targets: str | Collection[str] | None) -> None:
    """PEFT is content if any one name matches."""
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
    if unmatched:
        layers = {
            name.rpartition(".")[2]
            for name, module in modules.items()
            if type(module).__name__.startswith(("Linear", "Conv1D"))
        }
        experts = " For the routed experts, name `experts`." if routed_parts(model) else ""
        raise ValueError(
            f"The target module {min(unmatched)!r} matches no layer of this model, whose linear layers are "
            f"{', '.join(sorted(layers))}. Name some of those, or use all-linear.{experts}"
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
    if adapted := [names[table] for table in frozen if targets and check_target_module_exists(config, names[table])]:
        raise ValueError(
            f"PEFT cannot both adapt {adapted[0]} and train its rows for added tokens or a chat template's stop "
            "tokens. Take it out of the target modules."
        )
    return [names[table] for table in frozen[: 1 if tied else 2]]


def _media_parts(model: nn.Module, config: PeftConfig) -> list[str]:
    """Towers for images and sound, which stay frozen. None if the targets name one."""
    if is_for_media(str(getattr(config, "target_modules", ""))):
        return []
    names = (name for name, _ in model.named_modules())
    return sorted(name for name in names if is_for_media(name) and not is_for_media(name.rpartition(".")[0]))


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
    has_pooler = traits.pooled and not takes_pack(model) and any(getattr(part, "pooler", None) for part in parts)
    return [*names, "pooler"] if has_pooler else names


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


@torch.no_grad()
def unlearned(model: nn.Module, stops: Mapping[str, int], ends: Collection[int]) -> list[str]:
    """Those whose row is missing, or nearly that of a token which does not stop generation, as they and `ends` do."""
    if not stops or (head := _whole_head(model)) is None:
        return []
    others = {*stops.values(), *ends}
    return [stop for stop, row in stops.items() if row >= len(head) or _twins(head, row) - others]


def sample(model: nn.Module, row: int) -> list[float]:
    """Enough of a row of the head to know it again."""
    return [] if (head := _whole_head(model)) is None else head[row : row + 1, :8].flatten().tolist()


def can_grow(model: nn.Module) -> bool:
    """Whether the model can be given rows for more tokens, which are then trained and saved."""
    base, config = unwrap(model), adapter_config(model)
    if _whole_head(base) is None or any(isinstance(table, _TRAINED_BY_PEFT) for table in _tables(base)):
        return False
    return config is None or _takes_rows(model)


@torch.no_grad()
def make_trainable(model: nn.Module, rows: Sequence[int], vocabulary: int, like: int | None) -> bool:
    """Sees to it that these rows exist, start in the head as the row `like`, and are saved with an adapter.

    False if the head has an adapter of its own, which can tell the rows apart as they are.
    """
    base, config = unwrap(model), adapter_config(model)
    if isinstance(head := base.get_output_embeddings(), BaseTunerLayer):
        return False
    frozen = config is not None and not isinstance(head, ModulesToSaveWrapper)
    if frozen and not _takes_rows(model):
        raise ValueError(
            "The model has never learned the chat template's stop token, and these adapters cannot train its row, so "
            "it would not stop. Add the head to modules_to_save, or train a single LoRA adapter."
        )
    if not frozen:
        _grow(base, rows, vocabulary)
        if like is not None:
            weight = base.get_output_embeddings().weight
            weight[list(rows)] = weight[like].clone()
        return True
    # The base model's weights stay as they are, since only the adapter is saved.
    assert config is not None
    earlier = trained_rows(config.trainable_token_indices)
    starts = [table.weight[earlier] for table in _tables(base)]
    source = None if like is None else head.weight[like].clone()
    for name, module in list(base.named_modules()):
        if isinstance(module, TrainableTokensWrapper):  # PEFT cannot add rows to one, so it is made anew
            base.set_submodule(name, module.original_module)
    _grow(base, rows, vocabulary)
    _train_rows(model, every := list(dict.fromkeys([*earlier, *rows])))
    for table, start in zip(_tables(base), starts, strict=True):
        for trained in _trained_part(table):
            trained.data = trained.data.float()  # small updates vanish in half precision
            trained[: len(earlier)] = start
    if source is not None:
        (trained,) = _trained_part(base.get_output_embeddings())
        trained[[every.index(row) for row in rows]] = source.float()
    return True


def _trained_part(table: nn.Module) -> list[nn.Parameter]:
    if not isinstance(table, TrainableTokensWrapper):
        return []
    return list(table.token_adapter.trainable_tokens_delta.values())


def _grow(model: PreTrainedModel, rows: Sequence[int], vocabulary: int) -> None:
    if max(rows) >= len(model.get_output_embeddings().weight):
        with torch.random.fork_rng():
            torch.manual_seed(0)  # new rows start alike in every run and on every rank
            grow_embeddings(model, vocabulary)


def trained_rows(indices: Mapping[str, list[int]] | list[int] | None) -> list[int]:
    """Of PEFT's `trainable_token_indices`."""
    lists = indices.values() if isinstance(indices, Mapping) else [indices or []]
    return list(dict.fromkeys(row for rows in lists for row in rows))


def _train_rows(model: nn.Module, rows: list[int]) -> None:
    base = unwrap(model)
    ((name, config),) = getattr(model, "peft_config", {}).items()
    names = {module: path for path, module in base.named_modules()}
    tables = [table for table in _tables(base) if not isinstance(table, _TRAINED_BY_PEFT)]
    tables = tables[:1] if tables[0].weight is tables[-1].weight else tables  # PEFT follows a tie by itself
    config.trainable_token_indices = {names[table]: rows for table in tables}
    for table in tables:
        table.requires_grad_(False)
    only_rows = copy.copy(config)
    only_rows.modules_to_save, only_rows.modules_to_tie, only_rows.inference_mode = None, None, False
    set_additional_trainable_modules(base, only_rows, base.config.to_dict(), name)


def _takes_rows(model: nn.Module) -> bool:
    return len(getattr(model, "peft_config", ())) == 1 and hasattr(adapter_config(model), "trainable_token_indices")


def _tables(model: PreTrainedModel) -> list[Any]:
    return [model.get_input_embeddings(), model.get_output_embeddings()]


def _whole_head(model: nn.Module) -> torch.Tensor | None:
    """None if it is sharded, quantised or not loaded on this rank."""
    head = model.get_output_embeddings() if isinstance(model, PreTrainedModel) else None
    weight = getattr(head, "weight", None)
    if weight is None or type(weight) not in (torch.Tensor, nn.Parameter):
        return None
    return weight if weight.ndim == 2 and weight.is_floating_point() and not weight.is_meta else None


def _twins(head: torch.Tensor, row: int) -> set[int]:
    vector = head[row].float()
    distances = torch.cat([(part.float() - vector).norm(dim=1) for part in head.split(_ROWS_AT_ONCE)])
    return set((distances <= TWIN_DISTANCE * vector.norm()).nonzero().flatten().tolist())
