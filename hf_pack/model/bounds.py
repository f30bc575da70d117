"""Indices checked on the host, for code that is run only to see whether it works.

On a CPU an index out of range raises an error that can be caught. On a GPU it ends the process's use of the device.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

RECOVERS = ("cpu",)
_ALONG_A_DIMENSION = {"gather", "index_add", "index_copy", "index_select", "scatter", "scatter_add", "scatter_reduce"}


def checked_indices(device: torch.device) -> AbstractContextManager[Any]:
    return nullcontext() if device.type in RECOVERS else CheckedIndices()


class CheckedIndices(TorchDispatchMode):
    supports_higher_order_operators = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "overloadpacket", func).__name__.rstrip("_")
        for index, low, size in _indices(name, args):
            has_values = type(index) is torch.Tensor and not index.is_meta and index.numel()
            if has_values and (int(index.min()) < low or int(index.max()) >= size):
                raise IndexError(f"{name} was given an index outside a dimension of size {size}")
        return func(*args, **(kwargs or {}))


def _indices(name: str, args: Any) -> Iterator[tuple[torch.Tensor, int, int]]:
    """Each index tensor of an operator's call, the lowest value that it may hold, and the size that it indexes."""
    if name == "embedding":
        yield args[1], 0, len(args[0])
    elif name in _ALONG_A_DIMENSION:
        yield args[2], 0, args[0].shape[args[1]] if args[0].ndim else 1
    elif name in ("nll_loss_forward", "nll_loss2d_forward"):
        yield args[1][args[1] != args[4]], 0, args[0].shape[min(1, args[0].ndim - 1)]
    elif name in ("index", "index_put"):
        dimension = 0
        for index in args[1]:
            masks = index is not None and index.dtype in (torch.bool, torch.uint8)
            if index is not None and not masks:
                yield index, -args[0].shape[dimension], args[0].shape[dimension]
            dimension += index.ndim if masks else 1
