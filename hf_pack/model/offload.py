"""What waits in the host's memory during a pass: the checkpoints of layers, and a frozen embedding."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn

from hf_pack.core.modes import on_host
from hf_pack.model.patches import override, patched

# `save_on_cpu` pins each tensor whole, which PyTorch rounds up to a power of two and keeps for that size only.
BLOCK_BYTES = 2**24


class _Waiting(NamedTuple):
    blocks: list[torch.Tensor]
    shape: torch.Size
    device: torch.device


def saving_on_host() -> torch.autograd.graph.saved_tensors_hooks:
    return torch.autograd.graph.saved_tensors_hooks(_put_away, _fetch)


def _put_away(tensor: torch.Tensor) -> _Waiting:
    """Both copies are queued on the stream that computes, so the host waits for neither."""
    pinned, parts = tensor.is_cuda, _blocks(tensor.detach().contiguous())
    with on_host():
        blocks = [torch.empty(len(part), dtype=part.dtype, device="cpu", pin_memory=pinned) for part in parts]
    for block, part in zip(blocks, parts, strict=True):
        block.copy_(part, non_blocking=pinned)
    return _Waiting(blocks, tensor.shape, tensor.device)


def _fetch(waiting: _Waiting) -> torch.Tensor:
    tensor = torch.empty(waiting.shape, dtype=waiting.blocks[0].dtype, device=waiting.device)
    for part, block in zip(_blocks(tensor), waiting.blocks, strict=True):
        part.copy_(block, non_blocking=tensor.is_cuda)
    return tensor


def _blocks(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return tensor.view(-1).split(BLOCK_BYTES // tensor.element_size())


def movable_embedding(model: Any) -> nn.Embedding | None:
    """The input embedding, if it is frozen and nothing else uses its weight."""
    table = model.get_input_embeddings() if hasattr(model, "get_input_embeddings") else None
    if not isinstance(table, nn.Embedding) or "forward" in vars(table) or type(table.weight) is not nn.Parameter:
        return None
    uses = sum(weight is table.weight for _, weight in model.named_parameters(remove_duplicate=False))
    return table if uses == 1 and not table.weight.requires_grad else None


@contextmanager
def embedding_on_host(table: nn.Embedding, before_return: Callable[[], None]) -> Iterator[None]:
    """Inside, ids go to the host and their vectors come back."""
    device = table.weight.device

    def look_up(forward: Callable[..., torch.Tensor], ids: torch.Tensor) -> torch.Tensor:
        return forward(ids.cpu()).to(device)

    table.cpu()
    try:
        with patched([override(table, look_up)]):
            yield
    finally:
        before_return()
        table.to(device)
