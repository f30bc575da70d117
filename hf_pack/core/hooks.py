"""The hooks that a script has put on a model. What they do cannot be known, so they see what they always saw."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from hf_pack.core.modes import is_library_code

_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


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
