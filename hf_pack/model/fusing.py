"""Which of a model's layers can hand their work to `hf_pack.fused`, and with which tensors.

A layer qualifies by what its code does, not by its name, and only while nothing else is attached to it. The
bytecode is compared because a tiny probe would miss a clamp or a dropout that a lookalike adds.
"""

import dis
import inspect
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from transformers.activations import GELUTanh, SiLUActivation
from transformers.models.llama import modeling_llama as llama

from hf_pack import fused
from hf_pack.core.modes import autocast_dtype, cast
from hf_pack.core.patches import Forward, Patch, override, patched
from hf_pack.fused import GELU_TANH, SILU, Quantised, Weights, gated, gated_mlp, project, rms_norm
from hf_pack.model.experts import is_adapted, run_experts

# By name, so that their modules need not be imported.
_ROLES = {
    ("torch.nn.modules.linear", "Linear"): "plain",
    ("bitsandbytes.nn.modules", "Linear4bit"): "4-bit",
    ("peft.tuners.lora.layer", "Linear"): "lora",
    ("peft.tuners.lora.bnb", "Linear4bit"): "lora",
    ("transformers.activations", "NewGELUActivation"): "gelu",
    ("transformers.models.esm.modeling_esm", "EsmIntermediate"): "dense, gelu",
}
_NO_ADAPTER: Any = (None, None, 1.0, 0.0)
ACTIVATIONS = {nn.SiLU: SILU, SiLUActivation: SILU, GELUTanh: GELU_TANH}


def fused_forms(module: nn.Module) -> list[Patch]:
    table = (  # how a kind of layer is recognised, and what runs in the place of its forward
        (is_lora, lora_forward),
        (_gains_from_onednn, plain_forward),
        (is_gated_mlp, _mlp_forward),
        (_is_rms_norm, _norm_forward),
        (is_adapted, _experts_forward),
        (_spells_out_gelu, _gelu_forward),
    )
    forms = [form for is_one, form in table if is_one(module)]
    return [override(module, forms[0], module)] if forms and not is_replaced(module) else []


def is_lora(module: nn.Module) -> bool:
    return _role_of(type(module)) == "lora"


def _gains_from_onednn(module: nn.Module) -> bool:
    return type(module) is nn.Linear and fused.has_onednn_gain() and next(module.parameters()).is_cpu


def is_gated_mlp(module: nn.Module) -> bool:
    return _same_code(type(module).forward, llama.LlamaMLP.forward)


def _is_rms_norm(module: nn.Module) -> bool:
    return _same_code(type(module).forward, llama.LlamaRMSNorm.forward)


def _spells_out_gelu(module: nn.Module) -> bool:
    """In five to eight operators, each of which keeps a tensor of the MLP's width."""
    role, names = _role_of(type(module)), getattr(type(module).forward, "__globals__", {})
    return role == "gelu" or (role == "dense, gelu" and is_written_in(names.get("gelu"), type(module).__module__))


def _gelu_forward(forward: Forward, module: Any, x: torch.Tensor) -> torch.Tensor:
    return F.gelu(x, approximate="tanh") if _role_of(type(module)) == "gelu" else F.gelu(module.dense(x))


def lora_forward(forward: Forward, layer: nn.Module, x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    weights = None if args or kwargs else weights_of(layer, x)
    if weights is None:
        with patched(fused_forms(layer.get_submodule("base_layer"))):
            return forward(x, *args, **kwargs)
    return as_returned(project(cast(x, autocast_dtype(x.device) or x.dtype), weights), weights, x)


def plain_forward(forward: Forward, layer: nn.Linear, input: torch.Tensor) -> torch.Tensor:
    suits = fused.suits_onednn(input, layer.weight) and not autocast_dtype(input.device)
    weights = weights_of(layer, input) if suits else None
    return forward(input) if weights is None else project(input, weights)


def _mlp_forward(forward: Forward, mlp: llama.LlamaMLP, x: torch.Tensor) -> torch.Tensor:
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


def _norm_forward(forward: Forward, norm: llama.LlamaRMSNorm, hidden_states: torch.Tensor) -> torch.Tensor:
    x, weight = hidden_states, norm.weight
    if x.dtype != weight.dtype or x.dtype == torch.float64 or x.shape[-1:] != weight.shape:
        return forward(x)
    return rms_norm(x, weight, norm.variance_epsilon)


def _experts_forward(forward: Forward, wrapper: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    experts = wrapper.get_base_layer()
    stacks = experts.parameters(recurse=False)
    is_plain = all(type(stack) is nn.Parameter and stack.itemsize > 1 for stack in stacks) and not is_watched(experts)
    takes_over = is_plain or hasattr(experts.down_proj, "quant_state")
    return run_experts(wrapper, *args, **kwargs) if takes_over else forward(*args, **kwargs)


def weights_of(layer: Any, x: torch.Tensor) -> Weights | None:
    """Of a linear layer, plain or 4-bit, with or without plain LoRA, in the precisions that it would use for x.

    It reads a module's tables directly: `getattr` on a module would cost more than the rest of this.
    """
    base, adapter = layer, _NO_ADAPTER
    if is_lora(layer):
        base, adapter = layer._modules["base_layer"], _adapter(layer)
        if adapter is None or is_watched(base):
            return None
    dtype = autocast_dtype(x.device)
    role = _role_of(type(base))
    table = base._parameters
    weight = table.get("weight") if role == "plain" else _quantised(base, dtype) if role == "4-bit" else None
    if weight is None or "bias" not in table or (role == "plain" and dtype is None and weight.dtype is not x.dtype):
        return None
    tensors = [weight, table["bias"], *adapter[:2]]
    for at, tensor in enumerate(tensors):
        if isinstance(tensor, torch.Tensor):
            if type(tensor) is not nn.Parameter and is_traceable_wrapper_subclass(tensor):
                return None  # distributed, or quantised by another library
            tensors[at] = tensor if dtype is None else cast(tensor, dtype)
    return Weights._make([*tensors, *adapter[2:]])


def _lora_weights(layer: nn.Module, x: torch.Tensor) -> Weights | None:
    return weights_of(layer, x) if is_lora(layer) and not is_watched(layer) else None


def _adapter(layer: Any) -> Any:
    """A, B, the scale and the dropout of the one active adapter, if it is plain LoRA with nothing attached."""
    if layer.disable_adapters or layer.merged or layer.lora_variant or len(names := layer.active_adapters) != 1:
        return None
    name = names[0]
    parts = layer._modules
    a, b = parts["lora_A"]._modules.get(name), parts["lora_B"]._modules.get(name)
    dropout = parts["lora_dropout"]._modules.get(name)
    if not (type(a) is type(b) is nn.Linear and type(dropout) in (nn.Identity, nn.Dropout)):
        return None
    rate = dropout.p if type(dropout) is nn.Dropout and dropout.training else 0.0
    if rate >= 1 or is_watched(a) or is_watched(b) or is_watched(dropout):
        return None
    first, second = a._parameters.get("weight"), b._parameters.get("weight")
    plain = first is not None and second is not None and b._parameters.get("bias", True) is None
    return (first, second, layer.scaling[name], rate) if plain else None


def _quantised(base: Any, autocast: torch.dtype | None) -> Quantised | None:
    """None until the layer has settled on a precision, and for a weight that was repacked for inference."""
    state = getattr(base.weight, "quant_state", None) or base.quant_state  # FSDP gathers a weight without it
    if state is None or not base.compute_type_is_set or base.compute_dtype is None:
        return None
    if getattr(state, "packing_format_for_cpu", False) or tuple(state.shape) != (base.out_features, base.in_features):
        return None
    return Quantised(base.weight, state, autocast or base.compute_dtype)


def as_returned(output: torch.Tensor, weights: Weights, x: torch.Tensor) -> torch.Tensor:
    """A 4-bit layer answers in its input's precision, also under autocast."""
    return cast(output, x.dtype) if isinstance(weights.weight, Quantised) else output


def is_watched(module: nn.Module) -> bool:
    """Whether somebody would notice that the module is not called."""
    hooks = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return bool(hooks) or is_replaced(module)


def is_replaced(module: nn.Module) -> bool:
    """By offloading, say, or by a kernel library. Other layers than the linear ones are told by their code."""
    forward = module.__dict__.get("forward")
    if forward is not None and getattr(forward, "func", None) not in (plain_forward, lora_forward):
        return True
    kind: type = type(module)
    return _is_patched(kind, type(module).forward)


def _role_of(kind: type) -> str | None:
    return _ROLES.get((kind.__module__, kind.__name__))


@cache
def _is_patched(kind: type, forward: Forward) -> bool:
    return (_role_of(kind) is not None or kind is nn.Dropout) and not is_written_in(forward, kind.__module__)


def is_written_in(function: object, module_name: str) -> bool:
    """`__module__` would not tell, because `functools.wraps` copies it."""
    return getattr(function, "__globals__", {}).get("__name__") == module_name


@cache
def _same_code(function: Forward, known: Forward) -> bool:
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
