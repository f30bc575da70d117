"""The state that an optimizer keeps once it has stepped."""

from collections.abc import Sequence

import torch
from torch import nn

from hf_pack.training.memory.counting import tensor_bytes

_COPIES = {"sgd": 0, "adafactor": 0, "adagrad": 1, "rmsprop": 1, "lion": 1, "ademamix": 3}  # Adam's kin have two


def state_bytes(name: str, model: nn.Module, parameters: Sequence[torch.Tensor], momentum: bool = False) -> int:
    """By a name that `optim` takes, or that of a class. The Trainer keeps an embedding's 8-bit state in 32 bits."""
    copies = next((count for kind, count in _COPIES.items() if kind in name.lower()), 2) or int(momentum)
    entry = next((size for bits, size in (("8bit", 1), ("4bit", 0.5)) if bits in name.lower()), None)
    embeddings = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}

    def entry_bytes(weight: torch.Tensor) -> float:
        return 4 if entry == 1 and id(weight) in embeddings else entry or weight.element_size()

    return int(copies * sum(tensor_bytes([each]) / each.element_size() * entry_bytes(each) for each in parameters))


def optimizer_bytes(optimizer: torch.optim.Optimizer, model: nn.Module, parameters: Sequence[torch.Tensor]) -> int:
    optimizer = getattr(optimizer, "optimizer", optimizer)
    name = f"{type(optimizer).__name__}{getattr(getattr(optimizer, 'args', None), 'optim_bits', 32)}bit"
    return state_bytes(name, model, parameters, bool(getattr(optimizer, "defaults", {}).get("momentum")))
