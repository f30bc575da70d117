"""A linear layer and its LoRA adapter as one step.

PEFT computes `W x + s * B(A(dropout(x)))` with two elementwise passes over the output, and autograd adds two more on
the way back. Here the low-rank product is accumulated straight into the output, and likewise into the input's gradient.
PEFT also keeps a cast or thinned copy of x for every adapter. Here x itself is kept, with a byte per entry for dropout.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from hf_pack.core.modes import cast
from hf_pack.fused.function import first_order, rows, shaped
from hf_pack.fused.matmul import linear, over_tokens
from hf_pack.fused.quantised import Quantised


class Weights(NamedTuple):
    """The adapter, a and b, may be in a higher precision than the rest."""

    weight: torch.Tensor | Quantised
    bias: torch.Tensor | None
    a: torch.Tensor | None = None
    b: torch.Tensor | None = None
    scale: float = 1.0
    dropout: float = 0.0  # on the adapter's input; below 1


def project(x: torch.Tensor, weights: Weights) -> torch.Tensor:
    """x W^T + bias + scale * (dropout(x) A^T) B^T"""
    return _Projection.apply(x, *weights)


def forward(x: torch.Tensor, weights: Weights) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None]:
    """The output for x [T, in], and what `backward` needs: the low-rank product and the dropout mask."""
    weight, bias, a, b, scale, dropout = weights
    output = weight.linear(x, bias) if isinstance(weight, Quantised) else linear(x, weight, bias)
    if a is None or b is None:
        return output, None, None
    seen, mask = torch.native_dropout(cast(x, a.dtype), dropout, True) if dropout else (cast(x, a.dtype), None)
    low = linear(seen, a)
    if low.dtype == output.dtype:
        return output.addmm_(low, b.t(), alpha=scale), low, mask
    return output.add_(linear(low, b), alpha=scale), low, mask


def needs_input(wanted: Sequence[bool]) -> bool:
    """Whether `backward` reads x. `wanted` has one entry for x and one for each field of `Weights`."""
    return wanted[1] or wanted[3]  # the weight's gradient, or a's


def backward(
    grad: torch.Tensor, x: Any, low: Any, mask: torch.Tensor | None, weights: Weights, wanted: Sequence[bool]
) -> tuple[Any, ...]:
    for_x, for_weight, for_bias, for_a, for_b, *_ = wanted
    weight, _, a, b, scale, dropout = weights
    grad, grad_x, grad_a, grad_b = grad.contiguous(), None, None, None
    if for_x:
        grad_x = weight.backward(grad) if isinstance(weight, Quantised) else linear(grad, weight.t())
    if a is not None and b is not None:
        wide = cast(grad, b.dtype)
        grad_low = linear(wide, b.t(), scale=scale / (1 - dropout))
        if grad_x is not None:
            _add_product(grad_x, grad_low, a, mask)
        if for_a:
            seen = cast(x if mask is None else x * mask, a.dtype)
            # A GPU takes the factors in either order, and this one spares it a copy into a's layout.
            grad_a = over_tokens(seen, grad_low).t() if seen.is_cpu else over_tokens(grad_low, seen)
            del seen
        grad_b = over_tokens(wide, low, scale) if for_b else None
    grad_weight = linear(grad.t(), x.t()) if for_weight else None
    return grad_x, grad_weight, grad.sum(0) if for_bias else None, grad_a, grad_b, None, None


def save(ctx: Any, layers: Sequence[Weights], *tensors: torch.Tensor | None) -> None:
    """A quantised weight stays out of the saved tensors, as in bitsandbytes: it is no activation."""
    ctx.layers, matrices = [], list[torch.Tensor | None]()
    for weight, _, a, b, scale, dropout in layers:
        quantised, plain = (weight, None) if isinstance(weight, Quantised) else (None, weight)
        ctx.layers.append((quantised, scale, dropout))
        matrices += plain, a, b
    ctx.save_for_backward(*matrices, *tensors)


def saved(ctx: Any) -> tuple[list[Weights], tuple[Any, ...]]:
    layers, tensors = [], ctx.saved_tensors
    for quantised, scale, dropout in ctx.layers:
        layers.append(Weights(quantised or tensors[0], None, tensors[1], tensors[2], scale, dropout))
        tensors = tensors[3:]
    return layers, tensors


def _add_product(total: torch.Tensor, low: torch.Tensor, a: torch.Tensor, mask: torch.Tensor | None) -> None:
    if mask is not None:
        total.addcmul_(low @ a, mask)
    elif total.dtype == a.dtype:
        total.addmm_(low, a)
    else:
        total.add_(low @ a)


class _Projection(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, *fields: Any) -> torch.Tensor:
        weights, flat = Weights._make(fields), rows(x)
        output, low, mask = forward(flat, weights)
        save(ctx, [weights], flat if needs_input(ctx.needs_input_grad) else None, low, mask)
        return shaped(output, x)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (weights,), (x, low, mask) = saved(ctx)
        grad_x, *others = backward(rows(grad), x, low, mask, weights, ctx.needs_input_grad)
        return None if grad_x is None else grad_x.view(*grad.shape[:-1], grad_x.shape[-1]), *others
