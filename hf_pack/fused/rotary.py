"""Rotary position embeddings without a rotated copy of the input."""

from typing import Any

import torch

from hf_pack.fused.function import first_order


def rotate(q: torch.Tensor, k: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """For each of q and k, as halves (u, v): x * cos + (-v, u) * sin. The angles get no gradient."""
    return _Rotation.apply(q, k, cos, sin)


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: torch.Tensor, k: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> Any:
        first, second = sin.chunk(2, -1)
        ctx.save_for_backward(cos, first, second)
        # Rounded step by step like the stock function: with large keys, one step of half precision moves attention.
        outputs = _mixed(q, cos, first, second, -1, q.itemsize == 2), _mixed(k, cos, first, second, -1, k.itemsize == 2)
        ctx.mark_non_differentiable(
            *(own for own, wanted in zip(outputs, ctx.needs_input_grad, strict=False) if not wanted)
        )
        return outputs

    @staticmethod
    @first_order
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        cos, first, second = ctx.saved_tensors
        pairs = zip(grads, ctx.needs_input_grad, strict=False)
        return *(_mixed(grad, cos, second, first, 1, False) if wanted else None for grad, wanted in pairs), None, None


def _mixed(
    x: torch.Tensor, cos: torch.Tensor, into_u: torch.Tensor, into_v: torch.Tensor, sign: int, stepwise: bool
) -> torch.Tensor:
    output = x * cos
    (u, v), (new_u, new_v) = x.chunk(2, -1), output.chunk(2, -1)
    if stepwise:
        new_u.add_(v * into_u, alpha=sign)
        new_v.add_(u * into_v, alpha=-sign)
    else:
        new_u.addcmul_(v, into_u, value=sign)
        new_v.addcmul_(u, into_v, value=-sign)
    return output
