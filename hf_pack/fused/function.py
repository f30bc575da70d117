"""What the kernels' autograd functions share. They run hundreds of times a pass, so microseconds count."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch.autograd.function import once_differentiable


def first_order(backward: Callable[..., Any]) -> Callable[..., Any]:
    """`once_differentiable`, whose cost only a backward pass that builds a graph pays."""
    guarded = once_differentiable(backward)

    @wraps(backward)
    def chosen(ctx: Any, *grads: torch.Tensor) -> Any:
        return (guarded if torch.is_grad_enabled() else backward)(ctx, *grads)

    return chosen


def rows(x: torch.Tensor) -> torch.Tensor:
    """[..., N] -> [T, N]"""
    return x.reshape(-1, x.shape[-1])


def shaped(flat: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """The inverse of `rows`. Detached, because autograd would not let a model edit a function's view in place."""
    return flat.view(*like.shape[:-1], flat.shape[-1]).detach()
