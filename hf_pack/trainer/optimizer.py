"""The stock optimizer holds only what is trainable when it is made. This adds what is unfrozen later."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from peft import PeftModel
from torch import nn

UNFROZEN = "hf_pack_unfrozen"  # in a parameter group, and so in checkpoints: the names added, and whether they train


def adopt_unfrozen(optimizer: torch.optim.Optimizer, model: nn.Module, decayed: list[str]) -> None:
    """`optimizer` has the stock groups, with weight decay and without. `decayed` are the names of the first kind."""
    weights, held = dict(model.named_parameters()), _held_by(optimizer)
    new = [name for name, weight in weights.items() if weight.requires_grad and weight not in held]
    for name in new:
        if isinstance(model, PeftModel) and not set(name.split(".")) & set(model.peft_config):
            raise ValueError(
                f"{name} was unfrozen, but an adapter is saved without it. Name its module in modules_to_save, and "
                "freeze that for as long as you like."
            )
    for group, decays in zip(optimizer.param_groups, (True, False), strict=True):
        added = [name for name in new if (name in decayed) is decays]
        group["params"] += [weights[name] for name in added]
        if names := [*group.get(UNFROZEN, ()), *added]:
            group[UNFROZEN] = {name: weights[name].requires_grad for name in names}


def warn_of_unfrozen(optimizer: torch.optim.Optimizer, model: nn.Module) -> None:
    """For an optimizer of the user's, whose groups are theirs to fill."""
    if not _held_by(optimizer).issuperset(weight for weight in model.parameters() if weight.requires_grad):
        warnings.warn(
            "hf_pack: some trainable parameters are not in your optimizer, so they will not be trained. Add them with "
            "optimizer.add_param_group.",
            stacklevel=2,
        )


def restoring_unfrozen(model: nn.Module) -> Callable[[torch.optim.Optimizer, dict[str, Any]], None]:
    """A hook for before a checkpoint's state is loaded: the groups get the members that they had then."""

    def restore(optimizer: torch.optim.Optimizer, state: dict[str, Any]) -> None:
        weights = dict(model.named_parameters())
        for group, saved in zip(optimizer.param_groups, state["param_groups"], strict=False):
            late = [weights[name].requires_grad_(trains) for name, trains in saved.get(UNFROZEN, {}).items()]
            known = set(late)
            group["params"][:] = [weight for weight in group["params"] if weight not in known] + late

    return restore


def _held_by(optimizer: torch.optim.Optimizer) -> set[torch.Tensor]:
    return {weight for group in optimizer.param_groups for weight in group["params"]}
