"""The head and the cross-entropy in chunks, so that the logits of a whole pass never exist.

Each chunk's gradient is taken while its logits exist, so no chunk is computed twice: a frozen head costs two matmuls
and a trained one three. Backward then only scales the stored gradients.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

from hf_pack.core.modes import autocast_dtype, without_gradient_hooks

Head = Callable[[torch.Tensor], torch.Tensor]  # [C, D] -> [C, V]


def token_losses(log_probs: torch.Tensor, targets: torch.Tensor, smoothing: float) -> torch.Tensor:
    losses = -log_probs.gather(1, targets[:, None]).squeeze(1)
    return (1 - smoothing) * losses - smoothing * log_probs.mean(-1) if smoothing else losses


def chunked_loss(head: Head, states: torch.Tensor, targets: torch.Tensor, chunk: int, smoothing: float) -> torch.Tensor:
    """The cross-entropy of `head(states)`, summed over the rows."""
    pieces = -(-len(states) // chunk)
    if torch.is_grad_enabled() and not _needs_the_loss_scale(head, states):
        return _with_gradients_taken(head, states, targets, pieces, smoothing)

    def loss(hidden: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
        log_probs = head(hidden).log_softmax(-1, dtype=torch.float32)
        return token_losses(log_probs, wanted.to(log_probs.device), smoothing).sum()

    sizes = [len(wanted) for wanted in targets.tensor_split(pieces)]
    chunks = zip(states.split(sizes), targets.split(sizes), strict=True)
    if torch.is_grad_enabled():
        return torch.stack([checkpoint(loss, *own, use_reentrant=False) for own in chunks]).sum()
    return torch.stack([loss(*own) for own in chunks]).sum()


def _needs_the_loss_scale(head: Head, states: torch.Tensor) -> bool:
    """A weight's gradient is a sum over tokens, which fits the range of fp16 only at the scale that backward brings.

    So in fp16 a trained head is computed again in backward, and overflows exactly when the stock one would.
    """
    return torch.float16 in (states.dtype, autocast_dtype(states.device)) and head(states[:1].detach()).requires_grad


def _with_gradients_taken(
    head: Head, states: torch.Tensor, targets: torch.Tensor, pieces: int, smoothing: float
) -> torch.Tensor:
    losses, state_grads = [], []
    parameter_grads: dict[torch.Tensor, torch.Tensor] = {}
    for hidden, wanted in zip(states.detach().tensor_split(pieces), targets.tensor_split(pieces), strict=True):
        logits = head(hidden.requires_grad_())  # [C, V]
        with torch.no_grad():
            wanted = wanted.to(logits.device)
            log_probs = logits.log_softmax(-1, dtype=torch.float32)
            losses.append(token_losses(log_probs, wanted, smoothing).sum())
            # d loss / d logits = softmax - target distribution
            slope = log_probs.exp_().sub_(smoothing / logits.shape[-1]) if smoothing else log_probs.exp_()
            slope.scatter_add_(1, wanted[:, None], slope.new_full((len(slope), 1), smoothing - 1))
        parameters = [leaf for leaf in _leaves(logits) if leaf is not hidden]
        with without_gradient_hooks(parameters):  # they get the whole gradient, once, in backward
            own, *others = torch.autograd.grad(logits, [hidden, *parameters], slope.to(logits.dtype), allow_unused=True)
        state_grads.append(own)
        for leaf, grad in zip(parameters, others, strict=True):
            if grad is not None:
                parameter_grads[leaf] = parameter_grads[leaf].add_(grad) if leaf in parameter_grads else grad
        slope = others = grad = logits = log_probs = None  # type: ignore[assignment]  # or the next chunk's would join them
    grads = [torch.cat(state_grads), *parameter_grads.values()]
    return _WithGradients.apply(torch.stack(losses).sum(), grads, states, *parameter_grads)


def _leaves(output: torch.Tensor) -> list[torch.Tensor]:
    """The trained tensors that `output` depends on. A head's graph is far shorter than the list of all parameters."""
    nodes: dict[Any, None] = {}
    waiting: list[Any] = [output.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in nodes:
            nodes[node] = None
            waiting += [earlier for earlier, _ in node.next_functions]
    return [node.variable for node in nodes if hasattr(node, "variable")]


class _WithGradients(torch.autograd.Function):
    """A value whose gradients with respect to `inputs` are already known."""

    @staticmethod
    def forward(ctx: Any, value: torch.Tensor, grads: list[torch.Tensor], *inputs: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(*grads)
        return value.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, scale: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, None, *(_times(grad, scale.to(grad.device)) for grad in ctx.saved_tensors)


def _times(grad: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    """A GPU would round a scale without dimensions to the gradient's precision, and so bias the whole pass."""
    return grad * scale if grad.is_cpu else torch.mul(grad, scale.view(1), out=torch.empty_like(grad))
