"""RMS normalisation, computed in fp32, that keeps only its input for backward."""

from typing import Any

import torch
import torch.nn.functional as F

from hf_pack.core.modes import cast
from hf_pack.fused.function import first_order

FUSED_BY_PYTORCH = ("cuda",)


def rms_norm(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    """For x and weight of one dtype."""
    if x.device.type in FUSED_BY_PYTORCH:
        with torch.autocast(x.device.type, enabled=False):  # or it would return fp32, which the stock layer does not
            return F.rms_norm(x, weight.shape, weight, eps)
    return _RMSNorm.apply(x, weight, eps)


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
        factor = torch.full_like(length, eps).addcmul_(length, length, value=1 / x.shape[-1]).rsqrt_()
        ctx.save_for_backward(x, weight, factor)
        return cast(x * factor, x.dtype).mul_(weight)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, weight, factor = ctx.saved_tensors
        grad_weight = (x * factor).mul_(grad).flatten(0, -2).sum(0) if ctx.needs_input_grad[1] else None
        grad_x = cast(grad, torch.float32) * weight
        along_x = (grad_x * x).sum(-1, keepdim=True).mul_(factor).mul_(factor)
        return grad_x.addcmul_(x, along_x, value=-1 / x.shape[-1]).mul_(factor), grad_weight, None
