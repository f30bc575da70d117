"""Tensor functions that give what the stock layers give, and keep less for backward. They know no model.

`project`, a linear layer with its LoRA adapter. PEFT computes `W x + s * B(A(dropout(x)))` with two elementwise passes
over the output, and autograd adds two more on the way back. Here the low-rank product is accumulated straight into the
output, and likewise into the input's gradient. PEFT also keeps a cast or thinned copy of x for every adapter. Here x
itself is kept, with a byte per entry for dropout.

`gated_mlp`, and `gated` for its second half, keep gate and up of the four wide tensors that autograd would keep.
`by_expert` keeps no unpacked matrix. `rms_norm` and `in_tiles` keep only their input.
All of them run hundreds of times a pass, so microseconds count.

Matrix products go through the faster of PyTorch's two CPU libraries. MKL, its default, is slow on AMD processors.
`HF_PACK_ONEDNN=0` keeps to the default, so that a benchmark can compare on equal kernels.
"""

import os
import platform
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial, wraps
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.autograd.function import once_differentiable

from hf_pack.core.modes import Replay, as_needed, cast, without_gradient_hooks

if TYPE_CHECKING:
    from bitsandbytes.functional import QuantState


CACHED_SHAPES = 64  # every pack has new shapes, and oneDNN's default of 1,024 grows to about 700 MiB
MIN_WORK = 2**22  # multiply-adds; below this, oneDNN's set-up for a new shape costs more than it saves
WIDE = 8  # outputs per row from which oneDNN wins without AVX-512 too, as in a language model's head
FUSED_BY_PYTORCH = ("cuda",)
TILES = 8

Function = Callable[[torch.Tensor], torch.Tensor]
Gradients = tuple[torch.Tensor | None, ...]


@dataclass(frozen=True)
class Quantised:
    """A frozen 4-bit matrix of bitsandbytes, unpacked only for the moment of each product."""

    packed: torch.Tensor
    state: "QuantState"
    dtype: torch.dtype  # of the arithmetic

    def linear(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        """x W^T + bias, without a gradient."""
        from bitsandbytes import matmul_4bit

        bias = None if bias is None else bias.to(self.dtype)
        return matmul_4bit(x.to(self.dtype), self.packed, self.state, bias=bias).to(x.dtype)

    def backward(self, grad: torch.Tensor) -> torch.Tensor:
        """grad W"""
        from bitsandbytes.functional import dequantize_4bit

        weight = dequantize_4bit(self.packed.view(-1, 1), self.state).to(self.dtype)
        return (grad.to(self.dtype) @ weight).to(grad.dtype)


@dataclass(frozen=True)
class QuantisedStack:
    """The same for matrices [E, out, in] that each fill whole blocks. Indexing unpacks one of them."""

    packed: torch.Tensor
    state: "QuantState"
    dtype: torch.dtype

    @property
    def shape(self) -> torch.Size:
        return self.state.shape

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, at: int) -> torch.Tensor:
        from bitsandbytes.functional import QuantState, dequantize_4bit

        (packed, scales), state = self._parts, self.state
        one = QuantState(scales[at], self.shape[1:], state.code, state.blocksize, state.quant_type, state.dtype)
        return cast(dequantize_4bit(packed[at], one), self.dtype)

    @cached_property
    def _parts(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Each matrix's bytes, and the scales of its blocks."""
        from bitsandbytes.functional import dequantize_blockwise

        state = self.state
        scales = dequantize_blockwise(state.absmax, state.state2).add_(state.offset) if state.nested else state.absmax
        return self.packed.data.view(len(self), -1, 1), scales.view(len(self), -1)


class Weights(NamedTuple):
    """The adapter, a and b, may be in a higher precision than the rest."""

    weight: torch.Tensor | Quantised
    bias: torch.Tensor | None
    a: torch.Tensor | None = None
    b: torch.Tensor | None = None
    scale: float = 1.0
    dropout: float = 0.0  # on the adapter's input; below 1


class Activation(NamedTuple):
    forward: Callable[[torch.Tensor], torch.Tensor]
    backward: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]  # (the output's gradient, the input)


SILU = Activation(F.silu, torch.ops.aten.silu_backward)
GELU_TANH = Activation(partial(F.gelu, approximate="tanh"), partial(torch.ops.aten.gelu_backward, approximate="tanh"))
_FIELDS = len(Weights._fields)


def project(x: torch.Tensor, weights: Weights) -> torch.Tensor:
    """x W^T + bias + scale * (dropout(x) A^T) B^T"""
    return _Projection.apply(x, *weights)


def gated(activation: Activation, gate: torch.Tensor, up: torch.Tensor, down: Weights | None) -> torch.Tensor:
    """activation(gate) * up, projected by `down` if that is given."""
    return _Gated.apply(activation, gate, up, *(down or ()))


def gated_mlp(activation: Activation, x: torch.Tensor, gate: Weights, up: Weights, down: Weights) -> torch.Tensor:
    """`gated` on the two projections of x, in one step of autograd instead of four."""
    return _GatedMLP.apply(activation, x, *gate, *up, *down)


def by_expert(rows: torch.Tensor, sizes: Sequence[int], matrices: torch.Tensor | QuantisedStack) -> torch.Tensor:
    """x W^T, where the first `sizes[0]` rows take the first of the `matrices` [E, out, in], and so on."""
    return _ByExpert.apply(rows, sizes, matrices)


def rms_norm(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    """Computed in fp32, for x and weight of one dtype."""
    if x.device.type in FUSED_BY_PYTORCH:
        with torch.autocast(x.device.type, enabled=False):  # or it would return fp32, which the stock layer does not
            return F.rms_norm(x, weight.shape, weight, eps)
    return _RMSNorm.apply(x, weight, eps)


def in_tiles(function: Function, x: torch.Tensor, trained: Sequence[torch.Tensor]) -> torch.Tensor:
    """`function(x)` on a part of the tokens at a time, so that its wide tensors never exist for all of them.

    Backward computes each tile again, with the same random draws. `trained` are the tensors beside x that it needs
    gradients for.
    """
    kept = _Keep.apply(x.detach(), x.new_empty(0).requires_grad_()) if torch.is_grad_enabled() else None
    return _Tiled.apply(function, [kept], x, *trained)


def _first_order(backward: Callable[..., Gradients]) -> Callable[..., Gradients]:
    """`once_differentiable`, whose cost only a backward pass that builds a graph pays."""
    guarded = once_differentiable(backward)

    @wraps(backward)
    def chosen(ctx: Any, *grads: torch.Tensor) -> Gradients:
        return (guarded if torch.is_grad_enabled() else backward)(ctx, *grads)

    return chosen


class _Projection(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, *fields: Any) -> torch.Tensor:
        weights, flat = Weights._make(fields), _rows(x)
        output, low, mask = _project_forward(flat, weights)
        _save_layers(ctx, [weights], flat if _needs_input(ctx.needs_input_grad) else None, low, mask)
        return _shaped(output, x)

    @staticmethod
    @_first_order
    def backward(ctx: Any, grad: torch.Tensor) -> Gradients:
        (weights,), (x, low, mask) = _saved_layers(ctx)
        grad_x, *others = _project_backward(_rows(grad), x, low, mask, weights, ctx.needs_input_grad)
        return None if grad_x is None else grad_x.view(*grad.shape[:-1], grad_x.shape[-1]), *others


def _project_forward(
    x: torch.Tensor, weights: Weights
) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None]:
    """The output for x [T, in], and what `_project_backward` needs: the low-rank product and the dropout mask."""
    weight, bias, a, b, scale, dropout = weights
    output = weight.linear(x, bias) if isinstance(weight, Quantised) else linear(x, weight, bias)
    if a is None or b is None:
        return output, None, None
    seen, mask = torch.native_dropout(cast(x, a.dtype), dropout, True) if dropout else (cast(x, a.dtype), None)
    low = linear(seen, a)
    if low.dtype == output.dtype:
        return output.addmm_(low, b.t(), alpha=scale), low, mask
    return output.add_(linear(low, b), alpha=scale), low, mask


def _project_backward(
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
            grad_a = _over_tokens(seen, grad_low).t() if seen.is_cpu else _over_tokens(grad_low, seen)
            del seen
        grad_b = _over_tokens(wide, low, scale) if for_b else None
    grad_weight = linear(grad.t(), x.t()) if for_weight else None
    return grad_x, grad_weight, grad.sum(0) if for_bias else None, grad_a, grad_b, None, None


def _needs_input(wanted: Sequence[bool]) -> bool:
    """Whether `_project_backward` reads x. `wanted` has one entry for x and one for each field of `Weights`."""
    return wanted[1] or wanted[3]  # the weight's gradient, or a's


def _add_product(total: torch.Tensor, low: torch.Tensor, a: torch.Tensor, mask: torch.Tensor | None) -> None:
    if mask is not None:
        total.addcmul_(low @ a, mask)
    elif total.dtype == a.dtype:
        total.addmm_(low, a)
    else:
        total.add_(low @ a)


def _save_layers(ctx: Any, layers: Sequence[Weights], *tensors: torch.Tensor | None) -> None:
    """A quantised weight stays out of the saved tensors, as in bitsandbytes: it is no activation."""
    ctx.layers, matrices = [], list[torch.Tensor | None]()
    for weight, _, a, b, scale, dropout in layers:
        quantised, plain = (weight, None) if isinstance(weight, Quantised) else (None, weight)
        ctx.layers.append((quantised, scale, dropout))
        matrices += plain, a, b
    ctx.save_for_backward(*matrices, *tensors)


def _saved_layers(ctx: Any) -> tuple[list[Weights], tuple[Any, ...]]:
    layers, tensors = [], ctx.saved_tensors
    for quantised, scale, dropout in ctx.layers:
        layers.append(Weights(quantised or tensors[0], None, tensors[1], tensors[2], scale, dropout))
        tensors = tensors[3:]
    return layers, tensors


def _rows(x: torch.Tensor) -> torch.Tensor:
    """[..., N] -> [T, N]"""
    return x.reshape(-1, x.shape[-1])


def _shaped(flat: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """The inverse of `_rows`. Detached, because autograd would not let a model edit a function's view in place."""
    return flat.view(*like.shape[:-1], flat.shape[-1]).detach()


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, activation: Activation, gate: torch.Tensor, up: torch.Tensor, *down: Any) -> torch.Tensor:
        ctx.activation = activation
        output = activation.forward(gate).mul_(up)
        if not down:
            _save_layers(ctx, [], gate, up)
            return output
        output, *kept = _project_forward(_rows(output), Weights(*down))
        _save_layers(ctx, [Weights(*down)], gate, up, *kept)
        return _shaped(output, gate)

    @staticmethod
    @_first_order
    def backward(ctx: Any, grad: torch.Tensor) -> Gradients:
        down, (gate, up, *kept) = _saved_layers(ctx)
        if not down:
            grad_up = ctx.activation.forward(gate).mul_(grad)
            return None, ctx.activation.backward(grad * up, gate), grad_up
        grad_gate, grad_up, for_down = _through_down(ctx, _rows(grad), _rows(gate), _rows(up), down[0], kept)
        return None, grad_gate.view_as(gate), grad_up.view_as(up), *for_down


class _GatedMLP(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, activation: Activation, x: torch.Tensor, *fields: Any) -> torch.Tensor:
        layers = [Weights._make(fields[start : start + _FIELDS]) for start in (0, _FIELDS, 2 * _FIELDS)]
        flat = _rows(x)
        (gate, *for_gate), (up, *for_up) = _project_forward(flat, layers[0]), _project_forward(flat, layers[1])
        output, *for_down = _project_forward(activation.forward(gate).mul_(up), layers[2])
        ctx.activation = activation
        _save_layers(ctx, layers, flat, gate, up, *for_gate, *for_up, *for_down)
        return _shaped(output, x)

    @staticmethod
    @_first_order
    def backward(ctx: Any, grad: torch.Tensor) -> Gradients:
        (gates, ups, down), (x, gate, up, *kept) = _saved_layers(ctx)
        _, for_x, *wanted = ctx.needs_input_grad
        grad_gate, grad_up, for_down = _through_down(ctx, _rows(grad), gate, up, down, kept[4:])
        grad_x, *for_gate = _project_backward(grad_gate, x, kept[0], kept[1], gates, (for_x, *wanted))
        del grad_gate
        more, *for_up = _project_backward(grad_up, x, kept[2], kept[3], ups, (for_x, *wanted[_FIELDS:]))
        grad_x = grad_x.add_(more).view(*grad.shape[:-1], x.shape[-1]) if for_x else None
        return None, grad_x, *for_gate, *for_up, *for_down


def _through_down(
    ctx: Any, grad: torch.Tensor, gate: torch.Tensor, up: torch.Tensor, down: Weights, kept: Sequence[Any]
) -> tuple[torch.Tensor, torch.Tensor, list[Any]]:
    """The gradients of gate and up, and those of the fields of `down`, which are the function's last inputs."""
    activated, wanted = ctx.activation.forward(gate), (True, *ctx.needs_input_grad[-_FIELDS:])
    hidden = activated * up if _needs_input(wanted) else None
    grad, *for_down = _project_backward(grad, hidden, kept[0], kept[1], down, wanted)
    del hidden
    grad_up = activated.mul_(grad)
    return ctx.activation.backward(grad.mul_(up), gate), grad_up, for_down


class _ByExpert(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, sizes: Sequence[int], matrices: Any) -> torch.Tensor:
        is_plain = isinstance(matrices, torch.Tensor)
        ctx.sizes, ctx.quantised = sizes, None if is_plain else replace(matrices)  # a copy, without unpacked scales
        ctx.save_for_backward(rows if ctx.needs_input_grad[2] else None, matrices if is_plain else None)
        output = rows.new_empty((len(rows), matrices.shape[1]))
        for at, part in _groups(sizes):
            torch.mm(rows[part], matrices[at].t(), out=output[part])
        return output

    @staticmethod
    @_first_order
    def backward(ctx: Any, grad: torch.Tensor) -> Gradients:
        rows, plain = ctx.saved_tensors
        matrices = replace(ctx.quantised) if plain is None else plain
        grad_rows = grad.new_empty((len(grad), matrices.shape[2])) if ctx.needs_input_grad[0] else None
        grad_matrices = None if rows is None else plain.new_zeros(plain.shape)
        for at, part in _groups(ctx.sizes):
            if grad_rows is not None:
                torch.mm(grad[part], matrices[at], out=grad_rows[part])
            if grad_matrices is not None:
                torch.mm(grad[part].t(), rows[part], out=grad_matrices[at])
        return grad_rows, None, grad_matrices


def _groups(sizes: Sequence[int]) -> Iterator[tuple[int, slice]]:
    for at, (size, end) in enumerate(zip(sizes, accumulate(sizes), strict=True)):
        if size:
            yield at, slice(end - size, end)


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
        factor = torch.full_like(length, eps).addcmul_(length, length, value=1 / x.shape[-1]).rsqrt_()
        ctx.save_for_backward(x, weight, factor)
        return cast(x * factor, x.dtype).mul_(weight)

    @staticmethod
    @_first_order
    def backward(ctx: Any, grad: torch.Tensor) -> Gradients:
        x, weight, factor = ctx.saved_tensors
        grad_weight = (x * factor).mul_(grad).flatten(0, -2).sum(0) if ctx.needs_input_grad[1] else None
        grad_x = cast(grad, torch.float32) * weight
        along_x = (grad_x * x).sum(-1, keepdim=True).mul_(factor).mul_(factor)
        return grad_x.addcmul_(x, along_x, value=-1 / x.shape[-1]).mul_(factor), grad_weight, None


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
    def backward(ctx: Any, grad: torch.Tensor) -> Gradients:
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


def _tiles(x: torch.Tensor) -> list[tuple[slice, ...]]:
    axis = max(range(x.ndim - 1), key=x.size)
    size = -(-x.shape[axis] // TILES)
    return [(*[slice(None)] * axis, slice(start, start + size)) for start in range(0, x.shape[axis], size)]


def _added(total: torch.Tensor | None, part: torch.Tensor | None) -> torch.Tensor | None:
    """In fp32 at least."""
    if part is None or total is None:
        return total if part is None else part.to(torch.promote_types(part.dtype, torch.float32), copy=True)
    return total.add_(part)


@cache
def has_onednn_gain() -> bool:
    cpuinfo = Path("/proc/cpuinfo")
    amd = "AuthenticAMD" in (cpuinfo.read_text() if cpuinfo.exists() else platform.processor())
    if not (amd and torch.backends.mkldnn.is_available()) or os.environ.get("HF_PACK_ONEDNN") == "0":
        return False
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):  # read when oneDNN is first used
        os.environ.setdefault(name, str(CACHED_SHAPES))
    return True


@cache
def has_avx512() -> bool:
    """MKL leaves it unused on an AMD processor, so oneDNN is about twice as fast at every shape."""
    return torch.backends.cpu.get_cpu_capability() == "AVX512"


def suits_onednn(x: torch.Tensor, weight: torch.Tensor) -> bool:
    if not x.is_cpu or x.numel() * weight.shape[0] < MIN_WORK:
        return False
    if not (type(x) is torch.Tensor and x.dtype == weight.dtype == torch.float32):
        return False
    if not (has_onednn_gain() and torch.backends.mkldnn.enabled):
        return False
    return has_avx512() or (weight.is_contiguous() and weight.numel() >= WIDE * x.numel())


def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None, scale: float = 1.0) -> torch.Tensor:
    """`F.linear`, without a gradient. With a `scale` there is no bias."""
    if suits_onednn(x, weight):
        output = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
        return output if scale == 1 else output.mul_(scale)
    return F.linear(x, weight, bias) if scale == 1 else _product(x, weight.t(), scale)


def _over_tokens(wide: torch.Tensor, narrow: torch.Tensor, scale: float = 1.0) -> torch.Tensor:
    """[T, N] and [T, r] -> [N, r]. Each library has an order of the factors in which it is much the faster."""
    if wide.is_cpu and wide.numel() * narrow.shape[1] >= MIN_WORK and suits_onednn(narrow.t(), wide.t()):
        return linear(narrow.t(), wide.t(), scale=scale).t()
    return _product(wide.t(), narrow, scale)


def _product(left: torch.Tensor, right: torch.Tensor, scale: float) -> torch.Tensor:
    """Scaled in the same operator, before it is rounded."""
    return left.new_empty((left.shape[0], right.shape[1])).addmm_(left, right, beta=0, alpha=scale)
