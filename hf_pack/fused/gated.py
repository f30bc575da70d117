"""A gated MLP, or its second half. Of the four wide tensors that autograd would keep, it keeps gate and up."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from hf_pack.fused import projection
from hf_pack.fused.function import first_order, rows, shaped
from hf_pack.fused.projection import Weights


class Activation(NamedTuple):
    forward: Callable[[torch.Tensor], torch.Tensor]
    backward: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]  # (the output's gradient, the input)


SILU = Activation(F.silu, torch.ops.aten.silu_backward)
GELU_TANH = Activation(partial(F.gelu, approximate="tanh"), partial(torch.ops.aten.gelu_backward, approximate="tanh"))
_FIELDS = len(Weights._fields)


def gated(activation: Activation, gate: torch.Tensor, up: torch.Tensor, down: Weights | None) -> torch.Tensor:
    """activation(gate) * up, projected by `down` if that is given."""
    return _Gated.apply(activation, gate, up, *(down or ()))


def gated_mlp(activation: Activation, x: torch.Tensor, gate: Weights, up: Weights, down: Weights) -> torch.Tensor:
    """`gated` on the two projections of x, in one step of autograd instead of four."""
    return _GatedMLP.apply(activation, x, *gate, *up, *down)


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, activation: Activation, gate: torch.Tensor, up: torch.Tensor, *down: Any) -> torch.Tensor:
        output, ctx.activation = activation.forward(gate).mul_(up), activation
        if not down:
            projection.save(ctx, [], gate, up)
            return output
        output, *kept = projection.forward(rows(output), Weights(*down))
        projection.save(ctx, [Weights(*down)], gate, up, *kept)
        return shaped(output, gate)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        down, (gate, up, *kept) = projection.saved(ctx)
        if not down:
            grad_up = ctx.activation.forward(gate).mul_(grad)
            return None, ctx.activation.backward(grad * up, gate), grad_up
        grad_gate, grad_up, for_down = _through_down(ctx, rows(grad), rows(gate), rows(up), down[0], kept)
        return None, grad_gate.view_as(gate), grad_up.view_as(up), *for_down


class _GatedMLP(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, activation: Activation, x: torch.Tensor, *fields: Any) -> torch.Tensor:
        layers, flat = [Weights._make(fields[start : start + _FIELDS]) for start in (0, _FIELDS, 2 * _FIELDS)], rows(x)
        (gate, *for_gate), (up, *for_up) = projection.forward(flat, layers[0]), projection.forward(flat, layers[1])
        output, *for_down = projection.forward(activation.forward(gate).mul_(up), layers[2])
        ctx.activation = activation
        projection.save(ctx, layers, flat, gate, up, *for_gate, *for_up, *for_down)
        return shaped(output, x)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (gates, ups, down), (x, gate, up, *kept) = projection.saved(ctx)
        _, for_x, *wanted = ctx.needs_input_grad
        grad_gate, grad_up, for_down = _through_down(ctx, rows(grad), gate, up, down, kept[4:])
        grad_x, *for_gate = projection.backward(grad_gate, x, kept[0], kept[1], gates, (for_x, *wanted))
        del grad_gate
        more, *for_up = projection.backward(grad_up, x, kept[2], kept[3], ups, (for_x, *wanted[_FIELDS:]))
        return (
            None,
            grad_x.add_(more).view(*grad.shape[:-1], x.shape[-1]) if for_x else None,
            *for_gate,
            *for_up,
            *for_down,
        )


def _through_down(
    ctx: Any, grad: torch.Tensor, gate: torch.Tensor, up: torch.Tensor, down: Weights, kept: Sequence[Any]
) -> tuple[torch.Tensor, torch.Tensor, list[Any]]:
    """The gradients of gate and up, and those of the fields of `down`, which are the function's last inputs."""
    activated, wanted = ctx.activation.forward(gate), (True, *ctx.needs_input_grad[-_FIELDS:])
    hidden = activated * up if projection.needs_input(wanted) else None
    grad, *for_down = projection.backward(grad, hidden, kept[0], kept[1], down, wanted)
    del hidden
    grad_up = activated.mul_(grad)
    return ctx.activation.backward(grad.mul_(up), gate), grad_up, for_down
