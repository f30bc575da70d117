"""Rotary position embeddings without a rotated copy of the input."""

from typing import Any

import torch

from hf_pack.kernels.function import first_order


def rotate(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    """With x as halves (u, v): x * cos + (-v, u) * sin. The angles get no gradient."""
    return _Rotation.apply(x, cos, sin)


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(cos, sin)
        first, second = _halves(sin)
        if x.dtype.itemsize > 2:
            return _mixed(x, cos, first, second, -1)
        # Rounded step by step like the stock function: with large keys, one step of half precision moves attention.
        (u, v), (new_u, new_v) = _halves(x), _halves(output := x * cos)
        new_u.sub_(v * first)
        new_v.add_(u * second)
        return output

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        first, second = _halves(sin)
        return _mixed(grad, cos, second, first, 1), None, None


def _mixed(x: torch.Tensor, cos: torch.Tensor, into_u: torch.Tensor, into_v: torch.Tensor, sign: int) -> torch.Tensor:
    output = x * cos
    (u, v), (new_u, new_v) = _halves(x), _halves(output)
    new_u.addcmul_(v, into_u, value=sign)
    new_v.addcmul_(u, into_v, value=-sign)
    return output


def _halves(x: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return x.chunk(2, dim=-1)
