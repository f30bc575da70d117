"""A linear layer and its LoRA adapter as one step.

PEFT computes `W x + s * B(A(x))` with two elementwise passes over the output, and autograd adds two more on the way
back. Here the low-rank product is accumulated straight into the output, and likewise into the input's gradient.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd.function import once_differentiable

from hf_pack.kernels.matmul import linear, over_tokens


class Weights(NamedTuple):
    weight: torch.Tensor
    bias: torch.Tensor | None
    a: torch.Tensor | None
    b: torch.Tensor | None
    scale: float


def project(x: torch.Tensor, weights: Weights) -> torch.Tensor:
    """x W^T + bias + scale * (x A^T) B^T"""
    return _Projection.apply(x.reshape(-1, x.shape[-1]), *weights).view(*x.shape[:-1], len(weights.weight))


def forward(x: torch.Tensor, weights: Weights) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The output for x [T, in], and the low-rank product that `backward` needs."""
    output = linear(x, weights.weight, weights.bias)
    if weights.a is None or weights.b is None:
        return output, None
    low = linear(x, weights.a)
    return output.addmm_(low, weights.b.t(), alpha=weights.scale), low


def needs_input(wanted: Sequence[bool]) -> bool:
    """Whether `backward` reads x. `wanted` has one entry for x and one for each field of `Weights`."""
    _, for_weight, _, for_a, _, _ = wanted
    return for_weight or for_a


def backward(
    grad: torch.Tensor, x: Any, low: Any, weights: Weights, wanted: Sequence[bool]
) -> tuple[torch.Tensor | None, ...]:
    for_x, for_weight, for_bias, for_a, for_b, _ = wanted
    grad = grad.contiguous()
    grad_x = linear(grad, weights.weight.t()) if for_x else None
    grad_a = grad_b = None
    if weights.a is not None and weights.b is not None:
        grad_low = linear(grad, weights.b.t()).mul_(weights.scale)
        grad_x = None if grad_x is None else grad_x.addmm_(grad_low, weights.a)
        grad_a = over_tokens(x, grad_low).t() if for_a else None
        grad_b = over_tokens(grad, low).mul_(weights.scale) if for_b else None
    grad_weight = linear(grad.t(), x.t()) if for_weight else None
    return grad_x, grad_weight, grad.sum(0) if for_bias else None, grad_a, grad_b, None


class _Projection(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, *weights: Any) -> torch.Tensor:
        output, low = forward(x, Weights(*weights))
        *tensors, ctx.scale = weights
        ctx.save_for_backward(x if needs_input(ctx.needs_input_grad) else None, low, *tensors)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, low, *tensors = ctx.saved_tensors
        return backward(grad, x, low, Weights._make([*tensors, ctx.scale]), ctx.needs_input_grad)
