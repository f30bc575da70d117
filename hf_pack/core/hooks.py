"""The hooks and other code that a script has put on a model, told from those of libraries.

What they do cannot be known, so they see what they always saw.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_LIBRARIES = ("torch", "transformers", "peft", "accelerate", "bitsandbytes", "liger_kernel", "hf_pack")


def users_hooks(modules: Iterable[nn.Module]) -> list[Callable[..., Any]]:
    """With the global ones, which every module calls. Those of libraries, such as NEFTune's, are left out."""
    tables = [vars(module)[name] for module in modules for name in _TABLES]
    tables += [getattr(nn.modules.module, f"_global{name}") for name in _TABLES]
    return [hook for table in tables for hook in table.values() if not is_library_code(hook)]


def outer_parts(model: nn.Module) -> Iterator[nn.Module]:
    """The backbone, its embeddings, its stacks of layers and each whole layer. Nothing inside a layer, and no head."""
    for part in model.children():
        if isinstance(part, nn.ModuleList):
            yield from part
        elif isinstance(part, GradientCheckpointingLayer | nn.Embedding):
            yield part
        else:
            holds_them = any(isinstance(child, nn.Embedding | nn.ModuleList) for child in part.children())
            if holds_them or isinstance(part, PreTrainedModel):
                yield part
            yield from outer_parts(part)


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
