"""The peak of a real pass on a CPU, without most of its arithmetic.

Nearly all the time of a pass goes into a few kernels, whose shapes every layer and every chunk repeats. The first call
with each shape is computed, and the allocator shows the workspace that its kernel takes. A repeat returns zeros, and is
charged that workspace. Everything else runs and allocates as always, so the peak is that of the whole computation
unless some size depends on the values.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from hf_pack.training.counting import allocations_in, profiled

_MARK = "hf_pack.kernel "
_COSTLY = {
    *(f"aten::{name}" for name in ("mm", "addmm", "addmm_", "bmm", "baddbmm", "_log_softmax", "exp_", "silu")),
    *(f"aten::_scaled_dot_product_flash_attention_for_cpu{way}" for way in ("", "_backward")),
    "mkldnn::_linear_pointwise",
}
_Layout = tuple[torch.Size, tuple[int, ...], torch.dtype, int]  # the last is the bytes of the storage


def peak_without_repeats(function: Callable[[], object]) -> int:
    """What `allocator_peak` gives, for a `function` whose values do not matter."""
    mode = _Repeats()
    events = profiled(mode.run, function)
    times, sizes = allocations_in(events)
    live = [0, *accumulate(sizes)]
    peak, workspaces = max(live), dict[str, int]()
    for call in sorted((event for event in events if event.name().startswith(_MARK)), key=lambda call: call.start_ns()):
        during = live[bisect_left(times, call.start_ns()) : bisect_right(times, call.end_ns()) + 1]
        peak = max(peak, during[-1] + workspaces.setdefault(call.name(), max(during) - during[-1]))
    return peak


class _Repeats(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self._numbers: dict[Hashable, int] = {}
        self._results: dict[int, list[_Layout]] = {}

    def run(self, function: Callable[[], object]) -> None:
        with self, _recording(False):  # an event for every operator would take a third of a short pass's time
            function()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "_name", None) not in _COSTLY or not set(types) <= {torch.Tensor, nn.Parameter}:
            return func(*args, **kwargs)
        key = func, *kwargs, *map(_described, (*args, *kwargs.values()))
        number = self._numbers.setdefault(key, len(self._numbers))
        with _recording(True), torch.profiler.record_function(f"{_MARK}{number}"):
            if (layouts := self._results.get(number)) is None:
                result = func(*args, **kwargs)
                self._results[number] = list(map(_layout, result if isinstance(result, tuple) else [result]))
                return result
            if func._schema.is_mutable:
                return args[0].zero_()
            results = tuple(map(_zeros, layouts))
            return results if len(results) > 1 else results[0]


@contextmanager
def _recording(operators: bool) -> Iterator[None]:
    """Inside the opposite setting. Allocations are recorded either way."""
    torch.autograd._enable_record_function(operators)
    try:
        yield
    finally:
        torch.autograd._enable_record_function(not operators)


def _described(argument: object) -> Hashable:
    return _layout(argument)[:3] if isinstance(argument, torch.Tensor) else repr(argument)


def _layout(tensor: torch.Tensor) -> _Layout:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.untyped_storage().nbytes()


def _zeros(layout: _Layout) -> torch.Tensor:
    shape, strides, dtype, size = layout
    storage = torch.zeros(size, dtype=torch.uint8, device="cpu").untyped_storage()
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, shape, strides)
