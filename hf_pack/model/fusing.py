"""Which of a model's layers can hand their work to `hf_pack.fused`.

A layer qualifies by what its code does, not by its name, and only while nothing else is attached to it.
"""

import dis
import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import nn
from transformers.activations import GELUTanh, SiLUActivation
from transformers.models.llama import modeling_llama as llama

from hf_pack.core.modes import autocast_dtype, cast
from hf_pack.fused.gated import GELU_TANH, SILU, gated, gated_mlp
from hf_pack.fused.norm import rms_norm
from hf_pack.fused.projection import Weights
from hf_pack.model.linear import (
    as_returned,
    is_replaced,
    is_watched,
    is_written_in,
    lora_forward,
    role_of,
    through_onednn,
    weights_of,
)
from hf_pack.model.patches import Patch, override

ACTIVATIONS = {nn.SiLU: SILU, SiLUActivation: SILU, GELUTanh: GELU_TANH}


def fused_forms(module: nn.Module) -> list[Patch]:
    if is_replaced(module):
        return []
    kind = type(module)
    if role_of(kind) == "lora":
        return [override(module, lora_forward, module)]
    if kind is nn.Linear:
        return through_onednn(module)
    if is_gated_mlp(module):
        return [override(module, _mlp_forward, module)]
    if _same_code(kind.forward, llama.LlamaRMSNorm.forward):
        return [override(module, _norm_forward, module)]
    return []


def is_gated_mlp(module: nn.Module) -> bool:
    return _same_code(type(module).forward, llama.LlamaMLP.forward)


@cache
def _same_code(function: Any, known: Any) -> bool:
    """transformers copies its layers from family to family. A library may have replaced `known` with its own."""
    if not (inspect.isfunction(function) and is_written_in(known, llama.__name__)):
        return False
    ours, theirs = (
        (
            [(parameter.name, parameter.default) for parameter in inspect.signature(code).parameters.values()],
            [(step.opname, step.argval) for step in dis.get_instructions(code)],
        )
        for code in (function, known)
    )
    return ours == theirs


def _mlp_forward(forward: Callable[..., Any], mlp: llama.LlamaMLP, x: torch.Tensor) -> torch.Tensor:
    activation = ACTIVATIONS.get(type(mlp.act_fn))
    if activation is None or is_watched(mlp.act_fn):
        return forward(x)
    # Not a plain layer: checkpointing stops short of its matmul, which it could not inside a fused step.
    gates, ups, down = (_lora_weights(layer, x) for layer in (mlp.gate_proj, mlp.up_proj, mlp.down_proj))
    if gates and ups and down:
        seen = cast(x, autocast_dtype(x.device) or x.dtype)
        return as_returned(gated_mlp(activation, seen, gates, ups, down), down, x)
    gate, up = mlp.gate_proj(x), mlp.up_proj(x)
    if gate.dtype != up.dtype:
        return mlp.down_proj(mlp.act_fn(gate) * up)
    if down and gate.dtype == (autocast_dtype(x.device) or x.dtype):
        return gated(activation, gate, up, down)
    return mlp.down_proj(gated(activation, gate, up, None))


def _lora_weights(layer: nn.Module, x: torch.Tensor) -> Weights | None:
    return weights_of(layer, x) if role_of(type(layer)) == "lora" and not is_watched(layer) else None


def _norm_forward(forward: Callable[..., Any], norm: llama.LlamaRMSNorm, hidden_states: torch.Tensor) -> torch.Tensor:
    x, weight = hidden_states, norm.weight
    if x.dtype != weight.dtype or x.dtype == torch.float64 or x.shape[-1:] != weight.shape:
        return forward(x)
    return rms_norm(x, weight, norm.variance_epsilon)
