"""The hooks and other code that a script has put on a model, told from those of libraries.

What they do cannot be known, so they see what they always saw.
"""

from collections.abc import Callable, Iterable, Iterator, Set
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves
from transformers.modeling_layers import GradientCheckpointingLayer

from hf_pack.core.patches import FORWARD_HOOKS, Patch

_TABLES = (*FORWARD_HOOKS, "_backward_hooks", "_backward_pre_hooks")
_LIBRARIES = ("torch", "transformers", "peft", "accelerate", "deepspeed", "bitsandbytes", "liger_kernel", "hf_pack")


def users_hooks(modules: Iterable[nn.Module]) -> list[Callable[..., Any]]:
    """With the global ones, which every module calls. Those of libraries, such as NEFTune's, are left out."""
    tables = [vars(module)[name] for module in modules for name in _TABLES]
    tables += [getattr(nn.modules.module, f"_global{name}") for name in _TABLES]
    return [hook for table in tables for hook in table.values() if _is_users(hook)]


def outer_parts(module: nn.Module, listed: bool = False) -> Iterator[nn.Module]:
    """The module, and all in it down to whole layers. A hook on a part inside a layer is a part of the model.

    Where transformers does not mark a model's layers, they are the members of its innermost lists.
    """
    yield module
    is_layer = isinstance(module, GradientCheckpointingLayer)
    if not is_layer and (not listed or any(isinstance(part, nn.ModuleList) for part in module.modules())):
        for child in module.children():
            yield from outer_parts(child, isinstance(module, nn.ModuleList))


def declared_by(*holders: object) -> bool | None:
    """What the first of these that says anything says of `couples_examples`."""
    said = (getattr(holder, "couples_examples", None) for holder in holders)
    return next((bool(couples) for couples in said if couples is not None), None)


def is_hooked(model: nn.Module) -> bool:
    """Whether a script's hook would notice packing."""
    return any(declared_by(hook, model) is not False for hook in users_hooks(outer_parts(model)))


def has_users_code(model: nn.Module) -> bool:
    """In a module's class, in a forward that was put on one, or in a hook."""
    modules = list(model.modules())
    forwards = [vars(module)["forward"] for module in modules if "forward" in vars(module)]
    is_stock = all(is_library(type(module).__module__) for module in modules) and all(map(is_library_code, forwards))
    return not is_stock or bool(users_hooks(modules))


def watching(tables: Iterable[tuple[nn.Module, str]], known: Set[int], on_edit: Callable[[], None]) -> Iterator[Patch]:
    """Under these, the hooks in those tables tell when they edit something. The keys that are `known` are left out."""
    for module, name in tables:
        if new := (table := vars(module)[name]).keys() - known:
            yield Patch(module, name, table | {key: partial(_watched, table[key], on_edit) for key in new})


def watching_users(model: nn.Module, on_edit: Callable[[], None]) -> Iterator[Patch]:
    """The same for all hooks that a script has put on the model, and has not declared to go by token."""
    tables = [(module, name) for module in model.modules() for name in FORWARD_HOOKS if vars(module)[name]]
    hooks = (pair for module, name in tables for pair in vars(module)[name].items())
    return watching(tables, {key for key, hook in hooks if not _is_users(hook) or declared_by(hook) is False}, on_edit)


def _watched(hook: Callable[..., object], on_edit: Callable[[], None], *call: object) -> object:
    tensors = [leaf for leaf in tree_leaves(call[1:]) if isinstance(leaf, torch.Tensor)]
    versions = [(tensor, None if tensor.is_inference() else tensor._version) for tensor in tensors]
    result = hook(*call)
    if result is not None or any(version is None or tensor._version != version for tensor, version in versions):
        on_edit()
    return result


def _is_users(hook: Callable[..., Any]) -> bool:
    return not (is_library_code(hook) or str(getattr(hook, "__module__", "")).startswith("trl."))  # those go by token


def is_library_code(function: object) -> bool:
    """Not a user's own, in a subclass or put on a module."""
    if isinstance(function, partial):
        inner = [first for first in function.args[:1] if callable(first) and not isinstance(first, nn.Module)]
        return all(map(is_library_code, [function.func, *inner]))
    written_in = getattr(function, "__globals__", {}).get("__name__", "torch")  # `wraps` hides this
    return is_library(str(getattr(function, "__module__", ""))) and is_library(written_in)


def is_library(module_name: str) -> bool:
    return module_name.partition(".")[0] in _LIBRARIES


def has_foreign_hooks(modules: Iterable[nn.Module]) -> bool:
    """Those of transformers only serve `output_hidden_states` and the like."""
    tables = (vars(module)[name] for module in modules for name in _TABLES)
    return any(
        not getattr(hook, "__module__", "").startswith("transformers.") for table in tables for hook in table.values()
    )
