"""The last layer's feed-forward part, at only those positions that the loss reads.

No later attention looks at the others, so they are left at zero. A classifier of six layers saves a ninth.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import nn
from transformers import PreTrainedModel

from hf_pack.core.example import IGNORE
from hf_pack.core.pack import on_device, starts_of
from hf_pack.model.call import Call
from hf_pack.model.families import BY_TOKEN
from hf_pack.model.fusing import is_gated_mlp
from hf_pack.model.inventory import is_layer
from hf_pack.model.patches import Patch

MOST_READ = 0.75  # of the positions; above that, nothing is gained

Thinned = tuple[nn.Module, torch.Tensor]  # a layer, and the rows that are read after it


def thinned(call: Call, source: np.ndarray | None, rows: int) -> Thinned | None:
    """`source` is the row that stands for each token, where prefixes are shared."""
    layers = call.inventory.cached("layers", lambda: list(filter(is_layer, call.inventory.modules)))
    if not layers or call.options.get("output_hidden_states") or call.traits.has_decoder or not _token_wise(layers[-1]):
        return None
    read = positions_read(call)
    read = np.unique(read if source is None else source[read])
    return (layers[-1], on_device(read, call.device)) if 0 < len(read) <= MOST_READ * rows else None


def positions_read(call: Call) -> np.ndarray:
    """A head that pools is taken to read first tokens, until verification says otherwise."""
    if call.traits.pooled:
        return starts_of(call.pack.lengths)
    return np.flatnonzero(call.states(None).labels != IGNORE) - call.traits.causal


def thinning(layer: nn.Module, rows: torch.Tensor) -> list[Patch]:
    def at_rows(function: Callable[[torch.Tensor], torch.Tensor]) -> Callable[[torch.Tensor], torch.Tensor]:
        def thin(x: torch.Tensor) -> torch.Tensor:
            index = rows.to(x.device)
            values = function(x.index_select(1, index))
            return values.new_zeros((*x.shape[:2], values.shape[-1])).index_copy(1, index, values)

        return thin

    return [Patch(module, name, at_rows(getattr(module, name))) for module, name in _token_wise(layer)]


def is_observed(model: nn.Module) -> bool:
    """A hook might look at the positions that are left out. Those of transformers only serve `output_hidden_states`."""
    if nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks:
        return True
    for module in model.modules():
        hooks = [
            *module._forward_hooks.values(),
            *(() if isinstance(module, PreTrainedModel) else module._forward_pre_hooks.values()),
        ]
        foreign = (hook for hook in hooks if not getattr(hook, "__module__", "").startswith("transformers."))
        if hooks and not isinstance(module, nn.Embedding) and any(foreign):
            return True
    return False


def _token_wise(layer: nn.Module) -> list[tuple[nn.Module, str]]:
    if any(getattr(module, "chunk_size_feed_forward", 0) for module in (layer, *layer.children())):
        return []
    found = [(module, name) for module in (layer, *layer.children()) for name in BY_TOKEN if hasattr(module, name)]
    return found[:1] or [(module, "forward") for module in layer.children() if is_gated_mlp(module)][-1:]
