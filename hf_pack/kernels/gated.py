"""The second half of a gated MLP. Of the four wide tensors that autograd would keep, it keeps gate and up."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from hf_pack.kernels import projection
from hf_pack.kernels.function import first_order, rows, shaped
from hf_pack.kernels.projection import Weights


class Activation(NamedTuple):
    forward: Callable[[torch.Tensor], torch.Tensor]
    backward: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]  # (the output's gradient, the input)


SILU = Activation(F.silu, torch.ops.aten.silu_backward)
GELU_TANH = Activation(partial(F.gelu, approximate="tanh"), partial(torch.ops.aten.gelu_backward, approximate="tanh"))


def gated(activation: Activation, gate: torch.Tensor, up: torch.Tensor, down: Weights | None) -> torch.Tensor:
    """activation(gate) * up, projected by `down` if that is given."""
    return _Gated.apply(activation, gate, up, *(down or ()))


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, activation: Activation, gate: torch.Tensor, up: torch.Tensor, *down: Any) -> torch.Tensor:
        output, ctx.activation, ctx.projects = activation.forward(gate).mul_(up), activation, bool(down)
        if not down:
            ctx.save_for_backward(gate, up)
            return output
        output, low, mask = projection.forward(rows(output), Weights(*down))
        projection.save(ctx, Weights(*down), gate, up, low, mask)
        return shaped(output, gate)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Any) -> tuple[torch.Tensor | None, ...]:
        down, (gate, up, *kept) = projection.saved(ctx) if ctx.projects else (None, ctx.saved_tensors)
        activated, for_down = ctx.activation.forward(gate), list[torch.Tensor | None]()
        if down:
            wanted = (True, *ctx.needs_input_grad[-len(Weights._fields) :])
            hidden = rows(activated * up) if projection.needs_input(wanted) else None
            grad, *for_down = projection.backward(rows(grad), hidden, kept[0], kept[1], down, wanted)
            grad, hidden = grad.view_as(up), None
        grad_up = activated.mul_(grad)
        grad_activated = grad.mul_(up) if down else grad * up  # autograd's own gradient must stay as it is
        return None, ctx.activation.backward(grad_activated, gate), grad_up, *for_down
