"""Giving a stop token that the model never learned a start from which a short run can teach it.

Pretraining pushes all unused rows of the head the same way, so they end up nearly equal. A finetune then raises them
all together, and another of them wins where the stop token should.
"""

from collections.abc import Mapping

import torch
from torch import nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from hf_pack.model.adapters import add_tokens

# Of a row's length. In SmolLM2-135M the nearest row to <|im_end|> is at 0.014, and at 0.136 after instruction tuning.
TWIN_DISTANCE = 0.05
_ROWS_AT_ONCE = 4096


@torch.no_grad()
def start_from_eos(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, stops: Mapping[str, bool]) -> list[str]:
    """Copies the head's row for EOS to those of `stops` that are new or unlearned, and returns these.

    `stops` says of each whether it is new to the tokenizer.
    """
    known = model.get_input_embeddings().num_embeddings
    rows = dict(zip(stops, add_tokens(model, tokenizer, list(stops)), strict=True))
    if (eos := tokenizer.eos_token_id) is None or (head := _whole_head(model)) is None:
        return []
    crowded = unlearned(model, rows, eos)
    started = [stop for stop, row in rows.items() if stops[stop] or row >= known or stop in crowded]
    head[[rows[stop] for stop in started]] = head[eos].clone()
    return started


@torch.no_grad()
def unlearned(model: nn.Module, stops: Mapping[str, int], eos: int | None) -> list[str]:
    """Those whose row is nearly that of a token which does not stop generation."""
    if not stops or (head := _whole_head(model)) is None:
        return []
    rows = {stop: row for stop, row in stops.items() if row < len(head)}
    return [stop for stop, row in rows.items() if _twins(head, row) - {*rows.values(), eos}]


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
