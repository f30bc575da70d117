"""Peak memory of a real forward and backward pass, counted on tensors that have shapes but no data."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hf_pack.model.patches import Patch, patched


class LiveBytes(TorchDispatchMode):
    """Adds up the storages that operations create, and takes them off again when they are freed."""

    def __init__(self, existing: Iterable[torch.Tensor] = ()) -> None:
        super().__init__()
        self.live = self.peak = 0
        existing = list(existing)
        self._trained_shapes = {tensor.shape for tensor in existing if tensor.requires_grad}
        self._existing = [tensor.untyped_storage() for tensor in existing]
        self._known = set(map(id, self._existing))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for tensor in (result,) if isinstance(result, torch.Tensor) else tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and id(storage := tensor.untyped_storage()) not in self._known:
                self._known.add(id(storage))
                self.live += storage.nbytes()
                weakref.finalize(storage, self._free, id(storage), storage.nbytes())
        if not self._sums_gradients(func, result):
            self.peak = max(self.peak, self.live + _workspace(func, args))
        return result

    def _sums_gradients(self, func: Any, result: Any) -> bool:
        """Autograd adds up a tied weight's gradients in place, except under a dispatch mode such as this one."""
        in_backward = func is torch.ops.aten.add.Tensor and not torch.is_grad_enabled()
        return in_backward and result.shape in self._trained_shapes

    def _free(self, key: int, size: int) -> None:
        self._known.discard(key)
        self.live -= size


def _workspace(func: Any, args: Any) -> int:
    """What the varlen kernel's backward allocates inside, where no dispatch mode sees it."""
    if func is not torch.ops.aten._flash_attention_backward.default or args[6] is None:
        return 0
    query, key, segments = args[1], args[2], len(args[6]) - 1
    tokens, heads, size = query.shape
    sums = (
        (tokens + 128 * segments) * heads * (-(-size // 32) * 32 + 1) * 4
    )  # the query's gradient and a row sum, in fp32
    per_query_head = 2 * len(key) * heads * size * key.element_size()  # the gradients of grouped keys and values
    return sums + per_query_head * (key.shape[1] < heads)


def tensor_bytes(tensors: Iterable[torch.Tensor]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def count_pass(model: nn.Module, step: Callable[[], None]) -> int:
    """The peak of `step` beyond weights and gradients, which are taken to exist already, as in a later micro-batch.

    The model's tensors are swapped for fake ones while it runs, so it may be real or on the meta device.
    """
    fakes: dict[int, Any] = {}

    def fake(tensor: torch.Tensor | None) -> Any:
        if tensor is not None and id(tensor) not in fakes:
            twin = fakes[id(tensor)] = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
            if isinstance(tensor, nn.Parameter):
                twin = fakes[id(tensor)] = nn.Parameter(twin, tensor.requires_grad)
                twin.grad = torch.empty_like(twin) if tensor.requires_grad else None
        return None if tensor is None else fakes[id(tensor)]

    with FakeTensorMode(allow_non_fake_inputs=True):
        patches = [
            Patch(module, table, {name: fake(tensor) for name, tensor in vars(module)[table].items()})
            for module in model.modules()
            for table in ("_parameters", "_buffers")
        ]
        patches += [Patch(module, "training", True) for module in model.modules()]
        existing = [*fakes.values(), *(twin.grad for twin in fakes.values() if twin.grad is not None)]
        with patched(patches), LiveBytes(existing) as counter:
            step()
    return counter.peak
