"""Averaging gradients over DDP's ranks at a moment of our choosing, without running the model.

DDP's own reducer does it, so its buckets, its handling of unused parameters and any communication hook still apply.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def reduce_gradients(model: DistributedDataParallel) -> None:
    """Every rank must call it. Buffers are broadcast too, as they are once per update in the stock loop."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    model.require_forward_param_sync = True
    with torch.enable_grad(), _without_hooks(parameters):
        model._pre_forward(None)
        model._post_forward(_Visit.apply(*parameters)).backward()


class _Visit(torch.autograd.Function):
    """Backward reaches each parameter and adds nothing, which tells the reducer that its gradient is complete."""

    @staticmethod
    def forward(ctx: Any, *parameters: torch.Tensor) -> torch.Tensor:
        return parameters[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[None, ...]:
        return (None,) * len(ctx.needs_input_grad)


@contextmanager
def _without_hooks(parameters: list[nn.Parameter]) -> Iterator[None]:
    """A user's gradient hooks have seen every real gradient, and would now be called with None."""
    tables = [(hooks, dict(hooks)) for parameter in parameters if (hooks := parameter._backward_hooks)]
    for hooks, _ in tables:
        hooks.clear()
    try:
        yield
    finally:
        for hooks, before in tables:
            hooks.update(before)
