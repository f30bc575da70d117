"""A function of the logits in chunks of rows, so that the logits of a whole pass never exist.

Where it can be, each chunk's gradient is taken while its logits exist, and backward only scales what was stored. Then
a frozen head costs two matmuls and a trained one three. Otherwise backward computes each chunk again.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

from hf_pack.core.modes import as_needed, autocast_dtype, cast, learning_apart, without_gradient_hooks

CHUNK_LOGITS = {"cpu": 2**23, "other": 2**26}  # entries of one chunk: 32 MiB and 256 MiB in fp32

RowFunction = Callable[[torch.Tensor, slice], torch.Tensor]  # rows [C, D] and where they stand -> a value for each


def default_chunk_tokens(device_type: str, outputs: int | None) -> int:
    return max(64, CHUNK_LOGITS.get(device_type, CHUNK_LOGITS["other"]) // (outputs or 1))


def map_chunks(function: RowFunction, rows: torch.Tensor, chunk: int, weights: torch.Tensor | None) -> torch.Tensor:
    """One value per row. Giving `weights` is a promise that the values are used only in their weighted sum.

    A parameter's gradient is a sum over rows, so it can be taken in advance only if their weights are known. In fp16
    it also needs the loss scale that backward brings, to overflow exactly when the stock one would.
    """
    count, pieces = len(rows), -(-len(rows) // chunk)
    spans = [slice(count * piece // pieces, count * (piece + 1) // pieces) for piece in range(pieces)]
    if not torch.is_grad_enabled():
        return torch.cat([function(rows[span], span) for span in spans])
    if weights is None or torch.float16 in (rows.dtype, autocast_dtype(rows.device)):
        if function(rows[:1].detach(), slice(0, 1)).requires_grad:
            chunks = zip(rows.split([span.stop - span.start for span in spans]), spans, strict=True)
            return torch.cat([checkpoint(function, *piece, use_reentrant=False) for piece in chunks])
        weights = None
    with learning_apart():
        values, grads, parameters = _with_gradients(function, rows.detach(), spans, weights)
    return _KnownGradients.apply(values, weights, grads, rows, *parameters)


def _with_gradients(
    function: RowFunction, rows: torch.Tensor, spans: list[slice], weights: torch.Tensor | None
) -> tuple[torch.Tensor, list[torch.Tensor], list[torch.Tensor]]:
    all_values, row_grads = rows.new_empty(len(rows), dtype=torch.float32), torch.zeros_like(rows)
    sums: dict[torch.Tensor, torch.Tensor] = {}
    for span in as_needed(spans, rows):
        values = function(chunk := rows[span].requires_grad_(), span)
        parameters = [leaf for leaf in _leaves(values) if leaf is not chunk]
        upstream = torch.ones_like(values) if weights is None else weights[span].to(values)
        with without_gradient_hooks(parameters):  # they get the whole gradient, once, in backward
            inputs = [chunk, *parameters]
            grads = torch.autograd.grad(values, inputs, upstream, allow_unused=True) if values.requires_grad else [None]
        all_values = all_values.to(values.device)
        all_values[span] = values.detach()
        if grads[0] is not None:
            row_grads[span] = grads[0]
        for leaf, grad in zip(parameters, grads[1:], strict=True):
            if grad is not None:
                sums[leaf] = sums[leaf].add_(grad) if leaf in sums else grad
        grads = grad = None  # type: ignore[assignment]  # or the next chunk's would join them
    return all_values, [row_grads, *sums.values()], list(sums)


def _leaves(output: torch.Tensor) -> list[torch.Tensor]:
    """The trained tensors that `output` depends on. A head's graph is far shorter than the list of all parameters."""
    nodes: dict[Any, None] = {}
    waiting: list[Any] = [output.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in nodes:
            nodes[node] = None
            waiting += [earlier for earlier, _ in node.next_functions]
    return [node.variable for node in nodes if hasattr(node, "variable")]


class _KnownGradients(torch.autograd.Function):
    """Values whose gradients were taken for an upstream gradient of `weights`, or of ones and for the rows only."""

    @staticmethod
    def forward(
        ctx: Any, values: torch.Tensor, weights: torch.Tensor | None, grads: list[torch.Tensor], *inputs: torch.Tensor
    ) -> torch.Tensor:
        ctx.save_for_backward(weights, *grads)
        return values.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        weights, *grads = ctx.saved_tensors
        if weights is None:
            return None, None, None, _times(grads[0], upstream[:, None])
        scale = upstream.sum() / weights.sum().clamp(min=torch.finfo(weights.dtype).tiny).to(upstream.device)
        return None, None, None, *(_times(grad, scale) for grad in grads)


def _times(grad: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    """A GPU would round a scale without dimensions to the gradient's precision, and so bias the whole pass."""
    scale = scale.to(grad.device)
    if grad.is_cpu and not scale.ndim:
        return grad * scale
    return torch.mul(grad, torch.atleast_1d(scale), out=torch.empty_like(grad))


def cross_entropy(logits: torch.Tensor, targets: torch.Tensor, smoothing: float = 0.0) -> torch.Tensor:
    """Per row, in fp32, for one backward pass. Beside the logits it needs one buffer, where autograd needs three."""
    return _CrossEntropy.apply(logits, targets, smoothing)


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: torch.Tensor, targets: torch.Tensor, smoothing: float) -> torch.Tensor:
        log_probs = logits.log_softmax(-1, dtype=torch.float32)
        ctx.save_for_backward(log_probs, targets)
        ctx.smoothing, ctx.dtype = smoothing, logits.dtype
        losses = -log_probs.gather(1, targets[:, None]).squeeze(1)
        return (1 - smoothing) * losses - smoothing * log_probs.mean(-1) if smoothing else losses

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (log_probs, targets), smoothing = ctx.saved_tensors, ctx.smoothing
        # d loss / d logits = softmax - target distribution
        slope = log_probs.exp_().sub_(smoothing / log_probs.shape[-1]) if smoothing else log_probs.exp_()
        slope.scatter_add_(1, targets[:, None], slope.new_full((len(slope), 1), smoothing - 1))
        return cast(slope.mul_(upstream[:, None]), ctx.dtype), None, None
