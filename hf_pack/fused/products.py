"""Matrix products through the faster of PyTorch's two CPU libraries. MKL, its default, is slow on AMD processors.

JOINED A frozen 4-bit matrix of bitsandbytes, unpacked only for the moment of each product.
"""

import os
import platform
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

CACHED_SHAPES = 64  # every pack has new shapes, and oneDNN's default of 1,024 grows to about 700 MiB
MIN_WORK = 2**22  # multiply-adds; below this, oneDNN's set-up for a new shape costs more than it saves
WIDE = 8  # outputs per row from which oneDNN wins without AVX-512 too, as in a language model's head


@cache
def has_onednn_gain() -> bool:
    cpuinfo = Path("/proc/cpuinfo")
    amd = "AuthenticAMD" in (cpuinfo.read_text() if cpuinfo.exists() else platform.processor())
    if not (amd and torch.backends.mkldnn.is_available()):
        return False
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):  # read when oneDNN is first used
        os.environ.setdefault(name, str(CACHED_SHAPES))
    return True


@cache
def has_avx512() -> bool:
    """MKL leaves it unused on an AMD processor, so oneDNN is about twice as fast at every shape."""
    return torch.backends.cpu.get_cpu_capability() == "AVX512"


def suits_onednn(x: torch.Tensor, weight: torch.Tensor) -> bool:
    if not x.is_cpu or x.numel() * weight.shape[0] < MIN_WORK:
        return False
    if not (type(x) is torch.Tensor and x.dtype == weight.dtype == torch.float32):
        return False
    if not (has_onednn_gain() and torch.backends.mkldnn.enabled):
        return False
    return has_avx512() or (weight.is_contiguous() and weight.numel() >= WIDE * x.numel())


def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None, scale: float = 1.0) -> torch.Tensor:
    """`F.linear`, without a gradient. With a `scale` there is no bias."""
    if suits_onednn(x, weight):
        output = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
        return output if scale == 1 else output.mul_(scale)
    if scale == 1:
        return F.linear(x, weight, bias)
    return _product(x, weight.t(), scale)


def over_tokens(wide: torch.Tensor, narrow: torch.Tensor, scale: float = 1.0) -> torch.Tensor:
    """[T, N] and [T, r] -> [N, r]. Each library has an order of the factors in which it is much the faster."""
    if wide.is_cpu and wide.numel() * narrow.shape[1] >= MIN_WORK and suits_onednn(narrow.t(), wide.t()):
        return linear(narrow.t(), wide.t(), scale=scale).t()
    return _product(wide.t(), narrow, scale)


def _product(left: torch.Tensor, right: torch.Tensor, scale: float) -> torch.Tensor:
    """Scaled in the same operator, before it is rounded."""
    return left.new_empty((left.shape[0], right.shape[1])).addmm_(left, right, beta=0, alpha=scale)


@dataclass(frozen=True)
class Quantised:
    packed: torch.Tensor
    state: Any  # bitsandbytes' QuantState
    dtype: torch.dtype  # of the arithmetic

    def linear(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        """x W^T + bias, without a gradient."""
        from bitsandbytes import matmul_4bit

        bias = None if bias is None else bias.to(self.dtype)
        return matmul_4bit(x.to(self.dtype), self.packed, self.state, bias=bias).to(x.dtype)

    def backward(self, grad: torch.Tensor) -> torch.Tensor:
        """grad W"""
        from bitsandbytes.functional import dequantize_4bit

        weight = dequantize_4bit(self.packed.view(-1, 1), self.state).to(self.dtype)
        return (grad.to(self.dtype) @ weight).to(grad.dtype)
