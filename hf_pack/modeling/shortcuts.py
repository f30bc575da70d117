"""Which of a model's layers can hand their work to `hf_pack.kernels`.

A layer qualifies by what its code does, not by its name, and only while nothing else is attached to it.
"""

import dis
import inspect
import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from peft.tuners.lora import Linear as LoraLinear
from torch import nn
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from transformers.activations import GELUTanh, SiLUActivation
from transformers.models.llama import modeling_llama as llama

from hf_pack.kernels import matmul
from hf_pack.kernels.gated import GELU_TANH, SILU, gated
from hf_pack.kernels.norm import rms_norm
from hf_pack.kernels.projection import Weights, project
from hf_pack.kernels.rotary import rotate
from hf_pack.modeling.families import names_in
from hf_pack.modeling.patches import Patch, override
from hf_pack.modes import autocast_dtype

ACTIVATIONS = {nn.SiLU: SILU, SiLUActivation: SILU, GELUTanh: GELU_TANH}
ROTARY = ("apply_rotary_pos_emb", "rotate_half")


def shortcuts(module: nn.Module) -> list[Patch]:
    if _is_replaced(module):
        return []
    kind = type(module)
    if kind is LoraLinear:
        return [override(module, _lora_forward, module)]
    if kind is nn.Linear:
        return [override(module, _plain_forward, module)] if module.weight.is_cpu and matmul.has_onednn_gain() else []
    if _same_code(kind.forward, llama.LlamaMLP.forward):
        return [override(module, _mlp_forward, module)]
    if _same_code(kind.forward, llama.LlamaRMSNorm.forward):
        return [override(module, _norm_forward, module)]
    home = _home_of_rotary(kind.forward)
    if home is None or any("forward" in vars(own) for own in vars(module).get("_kernel_funcs", {}).values()):
        return []  # the latter: the user chose a rotary kernel from the Hub
    known = all(_same_code(getattr(home, name, None), getattr(llama, name)) for name in ROTARY)
    return [Patch(home, ROTARY[0], partial(_rotary, getattr(home, ROTARY[0])))] if known else []


def checkpoints_by_itself(model: nn.Module) -> bool:
    """Backward would repeat such a call with the stock layers, which keep other tensors than the fused ones."""
    return any("checkpoint" in names_in(type(module).forward) for module in model.modules())


@cache
def _same_code(function: Any, known: Any) -> bool:
    """transformers copies its layers from family to family. A library may have replaced `known` with its own."""
    function, known = _beneath_hub_wrapper(function), _beneath_hub_wrapper(known)
    if not (inspect.isfunction(function) and _is_written_in(known, llama.__name__)):
        return False
    ours, theirs = (
        (
            [(parameter.name, parameter.default) for parameter in inspect.signature(own).parameters.values()],
            [(step.opname, step.argval) for step in dis.get_instructions(own)],
        )
        for own in (function, known)
    )
    return ours == theirs


def _is_written_in(function: Any, module_name: str) -> bool:
    """`__module__` would not tell, because `functools.wraps` copies it."""
    return getattr(function, "__globals__", {}).get("__name__") == module_name


def _beneath_hub_wrapper(function: Any) -> Any:
    """Where the `kernels` package is installed, it turns some of transformers' functions into modules."""
    if isinstance(function, nn.Module):
        return inspect.getclosurevars(type(function).forward).nonlocals.get("func")
    return function


@cache
def _home_of_rotary(forward: Any) -> Any:
    """The Python module in which `forward` looks up the rotary function, if it does."""
    return sys.modules.get(inspect.unwrap(forward).__module__) if ROTARY[0] in names_in(forward) else None


def _rotary(stock: Callable[..., Any], q: Any, k: Any, cos: Any, sin: Any, unsqueeze_dim: int = 1) -> Any:
    if cos.requires_grad or sin.requires_grad or sin.shape[-1] != q.shape[-1] or q.shape[-1] % 2:
        return stock(q, k, cos, sin, unsqueeze_dim)
    return tuple(rotate(x, cos.unsqueeze(unsqueeze_dim), sin.unsqueeze(unsqueeze_dim)) for x in (q, k))


def _plain_forward(forward: Callable[..., Any], layer: nn.Linear, input: torch.Tensor) -> torch.Tensor:
    x = input
    weights = _weights(layer, x) if matmul.suits_onednn(x, layer.weight) and not autocast_dtype(x.device) else None
    return forward(x) if weights is None else project(x, weights)


def _lora_forward(forward: Callable[..., Any], layer: Any, x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    weights = None if args or kwargs else _weights(layer, x)
    return forward(x, *args, **kwargs) if weights is None else project(x.to(weights.weight.dtype), weights)


def _mlp_forward(forward: Callable[..., Any], mlp: Any, x: torch.Tensor) -> torch.Tensor:
    activation = ACTIVATIONS.get(type(mlp.act_fn))
    if activation is None or _is_watched(mlp.act_fn):
        return forward(x)
    gate, up = mlp.gate_proj(x), mlp.up_proj(x)
    if gate.dtype != up.dtype:
        return mlp.down_proj(mlp.act_fn(gate) * up)
    # Not a plain layer: checkpointing stops short of its matmul, which it could not inside a fused step.
    fuses = type(mlp.down_proj) is LoraLinear and not _is_watched(mlp.down_proj)
    down = _weights(mlp.down_proj, gate) if fuses else None
    if down is None or down.weight.dtype != gate.dtype:
        return mlp.down_proj(gated(activation, gate, up, None))
    return gated(activation, gate, up, down)


def _norm_forward(forward: Callable[..., Any], norm: Any, hidden_states: torch.Tensor) -> torch.Tensor:
    x, weight = hidden_states, norm.weight
    if x.dtype != weight.dtype or x.dtype == torch.float64 or x.shape[-1:] != weight.shape:
        return forward(x)
    return rms_norm(x, weight, norm.variance_epsilon)


def _weights(layer: Any, x: torch.Tensor) -> Weights | None:
    """The tensors of a plain linear layer, with or without plain LoRA, in the precision that it would use for x."""
    if type(layer) is nn.Linear:
        tensors, scale = [layer.weight, layer.bias, None, None], 1.0
    elif type(layer) is LoraLinear and (adapter := _foldable_adapter(layer)) is not None:
        base, scale = layer.base_layer, layer.scaling[adapter]
        tensors = [base.weight, base.bias, layer.lora_A[adapter].weight, layer.lora_B[adapter].weight]
    else:
        return None
    present = [tensor for tensor in tensors if tensor is not None]
    if any(map(is_traceable_wrapper_subclass, present)):  # quantised or distributed
        return None
    if dtype := autocast_dtype(x.device):
        tensors = [None if tensor is None else tensor.to(dtype) for tensor in tensors]
    elif any(tensor.dtype != x.dtype for tensor in present):  # PEFT would compute the adapter in its own precision
        return None
    return Weights._make([*tensors, scale])


def _foldable_adapter(layer: Any) -> str | None:
    """The one active adapter, if it is plain LoRA and nothing else is attached to the layer's parts."""
    if layer.disable_adapters or layer.merged or layer.lora_variant or len(layer.active_adapters) != 1:
        return None
    (adapter,) = layer.active_adapters
    if adapter not in layer.lora_A or (layer.training and not isinstance(layer.lora_dropout[adapter], nn.Identity)):
        return None
    parts = (layer.base_layer, layer.lora_A[adapter], layer.lora_B[adapter])
    untouched = all(type(part) is nn.Linear and not _is_watched(part) for part in parts)
    return adapter if untouched and parts[2].bias is None else None


def _is_replaced(module: nn.Module) -> bool:
    """By offloading, say, or by a kernel library. Other layers than the linear ones are told by their code."""
    kind, own = type(module), vars(module).get("forward")
    if own is not None and getattr(own, "func", None) not in (_plain_forward, _lora_forward):
        return True
    return kind in (nn.Linear, LoraLinear) and not _is_written_in(kind.forward, kind.__module__)


def _is_watched(module: nn.Module) -> bool:
    """Whether somebody would notice that the module is not called."""
    hooks = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks
    return any(hooks) or _is_replaced(module)
