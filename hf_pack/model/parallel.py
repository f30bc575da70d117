"""Averaging gradients over DDP's ranks at a moment of our choosing, without running the model.

DDP's own reducer does it, so its buckets, its handling of unused parameters and any communication hook still apply.
"""

from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from hf_pack.core.modes import without_gradient_hooks


def reduce_gradients(model: DistributedDataParallel) -> None:
    """Every rank must call it. Buffers are broadcast too, as they are once per update in the stock loop."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    model.require_forward_param_sync = True
    with torch.enable_grad(), without_gradient_hooks(parameters):  # they would be called with None
        model._pre_forward(None)
        model._post_forward(_Visit.apply(*parameters)).backward()


def forget_backward(model: torch.nn.Module) -> None:
    """For after gradients were thrown away. DDP would take their parameters for used, and fail on finding none."""
    if isinstance(model, DistributedDataParallel) and model.find_unused_parameters:
        model.reducer._reset_state()


class _Visit(torch.autograd.Function):
    """Backward reaches each parameter and adds nothing, which tells the reducer that its gradient is complete."""

    @staticmethod
    def forward(ctx: Any, *parameters: torch.Tensor) -> torch.Tensor:
        return parameters[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[None, ...]:
        return (None,) * len(ctx.needs_input_grad)
