"""Linear layers and their LoRA adapters with less work around the matmul.

PEFT computes `W x + s * B(A(x))` with two elementwise passes over the output, and autograd adds two more on the way
back. Here the low-rank product is accumulated straight into the output, and likewise into the input's gradient.
"""

import os
import platform
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners.lora import Linear as LoraLinear
from torch import nn
from torch.autograd.function import once_differentiable

from hf_pack.modeling.patches import Patch, override

ONEDNN_CACHED_SHAPES = 64  # every pack has new shapes, and the default of 1,024 grows to about 700 MiB
ONEDNN_MIN_WORK = 2**22  # multiply-adds; below this its set-up for a new shape costs more than it saves


def faster_linear(module: nn.Module) -> list[Patch]:
    if "forward" in vars(module):  # offloaded, or replaced by a kernel library
        return []
    if type(module) is LoraLinear:
        return [override(module, _lora_forward, module)]
    if type(module) is nn.Linear and module.weight.device.type == "cpu" and prefers_onednn():
        return [override(module, _plain_forward, module)]
    return []


@cache
def prefers_onednn() -> bool:
    """On such a processor, oneDNN multiplies fp32 matrices about twice as fast as MKL, which PyTorch would use."""
    cpuinfo = Path("/proc/cpuinfo")
    amd = "AuthenticAMD" in (cpuinfo.read_text() if cpuinfo.exists() else platform.processor())
    if not (amd and torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"):
        return False
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):  # read when oneDNN is first used
        os.environ.setdefault(name, str(ONEDNN_CACHED_SHAPES))
    return True


def _suits_onednn(x: torch.Tensor, weight: torch.Tensor) -> bool:
    plain_cpu = type(x) is torch.Tensor and x.device.type == "cpu" and x.dtype == weight.dtype == torch.float32
    return (
        plain_cpu
        and x.numel() * len(weight) >= ONEDNN_MIN_WORK
        and prefers_onednn()
        and bool(torch.backends.mkldnn.enabled)
    )


def _linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    if _suits_onednn(x, weight):
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return F.linear(x, weight, bias)


class _Linear(torch.autograd.Function):
    """x [T, in] -> x W^T + bias + scale * (x A^T) B^T, where A and B may be None."""

    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, weight: torch.Tensor, bias: Any, a: Any, b: Any, scale: float
    ) -> torch.Tensor:
        output, low = _linear(x, weight, bias), None
        if a is not None:
            low = _linear(x, a)
            output.addmm_(low, b.t(), alpha=scale)
        ctx.scale = scale
        ctx.save_for_backward(x if ctx.needs_input_grad[1] or ctx.needs_input_grad[3] else None, weight, a, b, low)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, weight, a, b, low = ctx.saved_tensors
        for_x, for_weight, for_bias, for_a, for_b, _ = ctx.needs_input_grad
        grad = grad.contiguous()
        grad_low = None if a is None else _linear(grad, b.t()).mul_(ctx.scale)
        grad_x = _linear(grad, weight.t()) if for_x else None
        if grad_x is not None and grad_low is not None:
            grad_x.addmm_(grad_low, a)
        return (
            grad_x,
            _linear(grad.t(), x.t()) if for_weight else None,
            grad.sum(0) if for_bias else None,
            grad_low.t() @ x if for_a and grad_low is not None else None,
            (low.t() @ grad).mul_(ctx.scale).t() if for_b else None,
            None,
        )


def _autocast_dtype(x: torch.Tensor) -> torch.dtype | None:
    kind = x.device.type
    enabled = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if enabled else None


def _plain_forward(forward: Callable[..., Any], layer: nn.Linear, x: torch.Tensor) -> torch.Tensor:
    if _autocast_dtype(x) or not _suits_onednn(x, layer.weight):
        return forward(x)
    return _Linear.apply(x.reshape(-1, x.shape[-1]), layer.weight, layer.bias, None, None, 1.0).view(*x.shape[:-1], -1)


def _lora_forward(forward: Callable[..., Any], layer: Any, x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    adapter = None if args or kwargs else _foldable_adapter(layer)
    if adapter is None:
        return forward(x, *args, **kwargs)
    base = layer.base_layer
    tensors = [
        x.reshape(-1, x.shape[-1]),
        base.weight,
        base.bias,
        layer.lora_A[adapter].weight,
        layer.lora_B[adapter].weight,
    ]
    if dtype := _autocast_dtype(x):
        tensors = [None if tensor is None else tensor.to(dtype) for tensor in tensors]
    elif not x.dtype == base.weight.dtype == tensors[3].dtype:  # PEFT would compute the adapter in its own precision
        return forward(x)
    return _Linear.apply(*tensors, layer.scaling[adapter]).view(*x.shape[:-1], -1)


def _foldable_adapter(layer: Any) -> str | None:
    """The one active adapter, if it is plain LoRA and nothing else is attached to the layer's parts."""
    if layer.disable_adapters or layer.merged or layer.lora_variant or len(layer.active_adapters) != 1:
        return None
    (adapter,) = layer.active_adapters
    if adapter not in layer.lora_A or (layer.training and not isinstance(layer.lora_dropout[adapter], nn.Identity)):
        return None
    parts = (layer.base_layer, layer.lora_A[adapter], layer.lora_B[adapter])
    untouched = all(
        type(part) is nn.Linear
        and not (part._forward_hooks or part._forward_pre_hooks or part._backward_hooks or hasattr(part, "_hf_hook"))
        for part in parts
    )
    return adapter if untouched and parts[2].bias is None else None
