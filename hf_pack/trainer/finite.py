"""`logging_nan_inf_filter` on the device. The stock loop's own test makes the host wait after every micro-batch."""

from typing import Any

import torch


class _Finite(torch.Tensor):
    """Says that it is neither NaN nor infinite without looking. Whatever is computed from it is a plain tensor."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.isnan, torch.isinf):
            return torch.zeros((), dtype=torch.bool, device="cpu")
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))


def finite_or(loss: torch.Tensor, instead: torch.Tensor) -> torch.Tensor:
    return loss.where(loss.isfinite(), instead).as_subclass(_Finite)
