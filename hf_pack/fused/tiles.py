"""A token-wise function on a part of the tokens at a time, so that its wide tensors never exist for all of them.

Only its input is kept. Backward computes each tile again, with the same random draws.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from hf_pack.core.modes import Replay, as_needed, without_gradient_hooks

TILES = 8
Function = Callable[[torch.Tensor], torch.Tensor]


def in_tiles(function: Function, x: torch.Tensor, trained: Sequence[torch.Tensor]) -> torch.Tensor:
    """`function(x)`. `trained` are the tensors beside x that it needs gradients for."""
    kept = _Keep.apply(x.detach(), x.new_empty(0).requires_grad_()) if torch.is_grad_enabled() else None
    return _Tiled.apply(function, [kept], x, *trained)


def _tiles(x: torch.Tensor) -> list[tuple[slice, ...]]:
    axis = max(range(x.ndim - 1), key=x.size)
    size = -(-x.shape[axis] // TILES)
    return [(*[slice(None)] * axis, slice(start, start + size)) for start in range(0, x.shape[axis], size)]


class _Keep(torch.autograd.Function):
    """Saves the input before the work is done and not after it.

    Recomputing a layer stops at its last saved tensor. So a closing MLP is computed twice in all, as without tiles.
    """

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, learns: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(x)
        return learns.clone()


class _Tiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Function, kept: list[Any], x: torch.Tensor, *trained: Any) -> torch.Tensor:
        ctx.function, ctx.kept, ctx.trained, ctx.replay = function, kept[0], trained, Replay(x.device)
        output: Any = None
        with ctx.replay.precision():
            for tile in as_needed(_tiles(x), x):
                values = function(x[tile])
                output = values.new_empty((*x.shape[:-1], values.shape[-1])) if output is None else output
                output[tile] = values
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (x,) = ctx.kept.grad_fn.saved_tensors
        grad_x, sums = torch.empty_like(x), list[Any]([None] * len(ctx.trained))
        with ctx.replay.draws(), without_gradient_hooks(ctx.trained):  # they get the sum, once
            for place in as_needed(_tiles(x), x):
                tile, upstream = x[place].detach().requires_grad_(), grad[place]
                learning = [tile, *(tensor for tensor in ctx.trained if tensor.requires_grad)]
                grads = dict(zip(learning, ctx.replay.gradients(ctx.function, [tile], learning, upstream), strict=True))
                grad_x[place] = grads[tile]
                sums = [_added(total, grads.get(tensor)) for total, tensor in zip(sums, ctx.trained, strict=True)]
                del grads
        return None, None, grad_x, *sums


def _added(total: torch.Tensor | None, part: torch.Tensor | None) -> torch.Tensor | None:
    """In fp32 at least."""
    if part is None or total is None:
        return total if part is None else part.to(torch.promote_types(part.dtype, torch.float32), copy=True)
    return total.add_(part)
