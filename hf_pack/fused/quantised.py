"""A frozen 4-bit matrix of bitsandbytes, unpacked only for the moment of each product."""

from dataclasses import dataclass
from typing import Any

import torch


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
