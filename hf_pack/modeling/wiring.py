"""Everything that is changed on a model while it runs one row."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig
from transformers.modeling_layers import GradientCheckpointingLayer

from hf_pack.modeling import attention, families
from hf_pack.modeling.isolate import per_example
from hf_pack.modeling.patches import Patch, override, surviving_checkpoints
from hf_pack.modeling.segments import Segments
from hf_pack.modeling.shortcuts import shortcuts


@dataclass
class Wiring:
    segments: Segments
    decoder_segments: Segments | None = None  # given for an encoder-decoder, whose `segments` are the encoder's
    isolated: bool = False  # attention modules run example by example, instead of through the interface
    restart_tables: bool = False  # the model takes no position_ids, so its position tables run example by example
    use_varlen: bool = False
    use_shortcuts: bool = False
    compiler: tuple[str, str | None] | None = None  # torch.compile's backend and mode
    kernels_used: set[str] = field(default_factory=set)

    def patches(self, model: nn.Module) -> list[Patch]:
        named = list(model.named_modules())
        patches = [] if self.isolated else use_attention([module for _, module in named], attention.NAME)
        cross = None if self.decoder_segments is None else Segments(self.decoder_segments.queries, self.segments.keys)
        within = None  # the module, if any, that already runs example by example
        for name, module in named:
            if within is not None and name.startswith(within):
                continue
            segments = self.segments
            if cross is not None and self.decoder_segments is not None and "decoder" in name.split("."):
                segments = cross if families.is_cross_attention(name) else self.decoder_segments
            if name and self._runs_per_example(type(module)):
                within = name + "."
                patches.append(override(module, per_example, segments.queries.tolist(), self.isolated))
                self.kernels_used.update(["per-example mixers"] * families.is_mixer(type(module)))
                continue
            if attention.uses_interface(type(module)):
                binding = attention.Binding(segments, self.use_varlen, self.kernels_used)
                patches.append(Patch(module, attention.BINDING, binding))
            patches += families.quirks(name, module, segments)
            if self.compiler is not None:
                patches += _compiled_parts(module, self.compiler)
            if self.use_shortcuts:
                patches += shortcuts(module)
        return surviving_checkpoints((module for _, module in named), patches)

    def _runs_per_example(self, kind: type[nn.Module]) -> bool:
        return (
            families.is_mixer(kind)
            or (self.isolated and families.is_attention(kind))
            or (self.restart_tables and families.is_position_table(kind))
        )


def use_attention(modules: list[nn.Module], implementation: str) -> list[Patch]:
    """Set on every distinct config, because some models hand copies to their parts."""
    configs = {
        id(config): config for module in modules if isinstance(config := vars(module).get("config"), PreTrainedConfig)
    }
    return [Patch(config, "_attn_implementation_internal", implementation) for config in configs.values()]


def _compiled_parts(layer: nn.Module, compiler: tuple[str, str | None]) -> list[Patch]:
    """Compiles a layer's parts rather than the model: one compilation serves all layers, inside any checkpoint."""
    if not isinstance(layer, GradientCheckpointingLayer):
        return []
    parts = [own for child in layer.children() for own in (child if isinstance(child, nn.ModuleList) else [child])]
    return [
        Patch(part, "forward", partial(_compiled(type(part).forward, *compiler), part))
        for part in parts
        if "forward" not in vars(part)
    ]


@cache
def _compiled(forward: Any, backend: str, mode: str | None) -> Callable[..., Any]:
    return torch.compile(forward, backend=backend, mode=mode)
