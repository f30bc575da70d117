"""Giving a stop token that the model never learned a start from which a short run can teach it.

Pretraining pushes all unused rows of the head the same way, so they end up nearly equal. A finetune then raises them
all together, and another of them wins where the stop token should.
"""

import copy
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import ModulesToSaveWrapper, TrainableTokensWrapper, set_additional_trainable_modules
from torch import nn
from transformers import PreTrainedModel

from hf_pack.model.adapters import adapter_config, grow_embeddings
from hf_pack.model.inspection import unwrap

# Of a row's length. In SmolLM2-135M the nearest row to <|im_end|> is at 0.014, and at 0.136 after instruction tuning.
TWIN_DISTANCE = 0.05
_ROWS_AT_ONCE = 4096
_TRAINED_BY_PEFT = BaseTunerLayer | ModulesToSaveWrapper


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


def _trained_part(table: Any) -> list[nn.Parameter]:
    is_wrapped = isinstance(table, TrainableTokensWrapper)
    return list(table.token_adapter.trainable_tokens_delta.values()) if is_wrapped else []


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
    base, ((name, config),) = unwrap(model), getattr(model, "peft_config", {}).items()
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
    own = head[row].float()
    distances = torch.cat([(part.float() - own).norm(dim=1) for part in head.split(_ROWS_AT_ONCE)])
    return set((distances <= TWIN_DISTANCE * own.norm()).nonzero().flatten().tolist())
