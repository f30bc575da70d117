"""What a script has attached to a backbone since it was verified, and whether its layers draw random numbers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from hf_pack.model.patches import Patch
from hf_pack.model.verification.probe import without_chance

_TABLES = ("_forward_hooks", "_forward_pre_hooks")


class Attached:
    """A hook that only looks changes no result. One that edits has to be verified like the rest of the model."""

    def __init__(self, backbone: nn.Module) -> None:
        self._tables = [(module, name) for module in list(backbone.modules())[1:] for name in _TABLES]
        self._verified = {key for module, name in self._tables for key in vars(module)[name]}
        rates = [patch for patch in without_chance(backbone) if type(patch.value) is float]
        self._rates = [(patch.target, patch.attribute) for patch in rates if isinstance(patch.target, nn.Module)]
        self.edited = False

    def has_dropout(self) -> bool:
        return any(module.training and getattr(module, name, 0.0) for module, name in self._rates)

    def watching(self) -> list[Patch]:
        """Under these, a new hook that edits sets `edited`."""
        hooked = [(module, name, table) for module, name in self._tables if (table := vars(module)[name])]
        return [
            Patch(
                module,
                name,
                {key: hook if key in self._verified else partial(self._watch, hook) for key, hook in table.items()},
            )
            for module, name, table in hooked
            if not self._verified.issuperset(table)
        ]

    def _watch(self, hook: Callable[..., Any], *call: Any) -> Any:
        tensors = [leaf for leaf in tree_leaves(call[1:]) if isinstance(leaf, torch.Tensor)]
        versions = [None if tensor.is_inference() else tensor._version for tensor in tensors]
        result = hook(*call)
        in_place = any(
            version is None or tensor._version != version for tensor, version in zip(tensors, versions, strict=True)
        )
        self.edited |= in_place or result is not None
        return result


def has_an_adapter_per_row(backbone: nn.Module) -> bool:
    """PEFT passes `adapter_names` through hooks on its layers."""
    layer = next((module for module in backbone.modules() if "_active_adapter" in vars(module)), None)
    hooks = () if layer is None else layer._forward_pre_hooks.values()
    return any("adapter_names" in getattr(hook, "keywords", ()) for hook in hooks)
