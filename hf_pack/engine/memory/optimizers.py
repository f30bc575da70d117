"""The state that an optimizer keeps once it has stepped."""

from collections.abc import Sequence

import torch

from hf_pack.engine.memory.counting import tensor_bytes

_COPIES = {"sgd": 0, "adafactor": 0, "adagrad": 1, "rmsprop": 1, "lion": 1, "ademamix": 3}  # Adam's kin have two


def state_bytes(name: str, parameters: Sequence[torch.Tensor], momentum: bool = False) -> int:
    """By a name that `optim` takes, or that of a class."""
    copies = next((count for kind, count in _COPIES.items() if kind in name.lower()), 2) or int(momentum)
    entry = next((size for bits, size in (("8bit", 1), ("4bit", 0.5)) if bits in name.lower()), None)
    return int(copies * sum(tensor_bytes([own]) * (entry / own.element_size() if entry else 1) for own in parameters))


def optimizer_bytes(optimizer: torch.optim.Optimizer, parameters: Sequence[torch.Tensor]) -> int:
    optimizer = getattr(optimizer, "optimizer", optimizer)
    bits = getattr(getattr(optimizer, "args", None), "optim_bits", 32)
    return state_bytes(
        f"{type(optimizer).__name__}{bits}bit", parameters, bool(getattr(optimizer, "defaults", {}).get("momentum"))
    )
