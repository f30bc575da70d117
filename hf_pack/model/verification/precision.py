"""The arithmetic that a model really uses, and a more careful one for its attention scores."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from hf_pack.core.modes import autocast_dtype

_PRODUCTS = (torch.matmul, torch.Tensor.matmul, torch.Tensor.__matmul__)
_SOFTMAXES = (F.softmax, torch.softmax, torch.Tensor.softmax)
_MANTISSA_LIKE = {"tf32": torch.float16, "bf16": torch.bfloat16}


class Coarsest(TorchDispatchMode):
    """Notes the precisions that are computed in. The weights do not tell: FSDP and quantised layers cast as they go."""

    supports_higher_order_operators = True

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._dtypes = {torch.float64}
        if any(type(getattr(module, "state", None)).__name__ == "MatmulLtState" for module in model.modules()):
            self._dtypes.add(torch.bfloat16)  # bitsandbytes' int8 matmul quantises activations about this finely

    @property
    def dtype(self) -> torch.dtype:
        return max(self._dtypes, key=lambda dtype: torch.finfo(dtype).eps)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.is_floating_point() and result.dtype.itemsize > 1:
            self._dtypes.add(result.dtype)
            if result.dtype == torch.float32:
                self._dtypes.add(single_precision_on(result.device.type, "conv" in func.__name__))
        return result


def single_precision_on(device_type: str, convolution: bool = False) -> torch.dtype:
    """A dtype with the mantissa that products of fp32 tensors are set to have."""
    backends: Any = torch.backends
    if device_type == "cuda":
        setting = backends.cudnn.conv if convolution else backends.cuda.matmul
    else:
        setting = backends.mkldnn.conv if convolution else backends.mkldnn.matmul
    return _MANTISSA_LIKE.get(setting.fp32_precision, torch.float32)


def with_single_precision_scores(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """An eager attention module's forward, with q.k in fp32 up to the softmax, as SDPA and the varlen kernel have it.

    In half precision that product overflows, or loses the differences that the softmax is about.
    """
    with _SinglePrecisionScores():
        return forward(*args, **kwargs)


class _SinglePrecisionScores(TorchFunctionMode):
    _after_softmax = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _SOFTMAXES:
            self._after_softmax = True
        elif func in _PRODUCTS and len(args) == 2 and args[0].ndim == args[1].ndim == 4:
            (left, right), weighs_values, self._after_softmax = args, self._after_softmax, False
            if (dtype := autocast_dtype(right.device) or right.dtype).itemsize == 2:
                with torch.autocast(right.device.type, enabled=False):
                    product = left.to(dtype).float() @ right.to(dtype).float()
                return product.to(dtype) if weighs_values else product
        return func(*args, **(kwargs or {}))
