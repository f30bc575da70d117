"""Attention over a whole row in one call of PyTorch's variable-length kernel. Tensors are [tokens, heads, size]."""

import inspect
from functools import cache

import numpy as np
import torch
from torch.nn.attention.varlen import varlen_attn

from hf_pack.modeling.portable import Scoring
from hf_pack.modeling.segments import CAUSAL, Segments
from hf_pack.pack import on_device

NATIVE_GQA = "enable_gqa" in inspect.signature(varlen_attn).parameters  # absent in torch 2.11


@cache
def runs_on(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def supports(query: torch.Tensor, value: torch.Tensor, how: Scoring) -> bool:
    size = query.shape[-1]
    plain = how.band is not None and how.softcap is None and how.sinks is None and how.bias is None
    half = query.dtype in (torch.float16, torch.bfloat16)
    return plain and half and size == value.shape[-1] and size % 8 == 0 and size <= 256


def attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, segments: Segments, how: Scoring
) -> torch.Tensor:
    """With fewer queries than keys the kernel aligns them at the end, which is what a shared prefix needs."""
    assert how.band is not None
    device = query.device
    query_bounds, key_bounds = segments.cached(
        ("bounds", device),
        lambda: [on_device(np.r_[0, np.cumsum(n)].astype(np.int32), device) for n in (segments.queries, segments.keys)],
    )
    if (key_source := segments.key_source) is not None:
        source = segments.cached(("source", device), lambda: on_device(key_source, device))
        key, value = key.index_select(0, source), value.index_select(0, source)
    repeats = query.shape[1] // key.shape[1]
    if repeats > 1 and (how.dropout or not NATIVE_GQA):
        key, value, repeats = key.repeat_interleave(repeats, dim=1), value.repeat_interleave(repeats, dim=1), 1
    tensors = [tensor if tensor.stride(-1) == 1 else tensor.contiguous() for tensor in (query, key, value)]
    arguments = (*tensors, query_bounds, key_bounds, int(segments.queries.max()), segments.longest)
    left, right = how.band
    if how.dropout:  # `varlen_attn` fixes dropout at 0; the operator beneath it does not
        return torch.ops.aten._flash_attention_forward(
            *arguments,
            how.dropout,
            how.band == CAUSAL,
            False,
            scale=how.scale,
            window_size_left=left,
            window_size_right=right,
        )[0]
    options = {"enable_gqa": True} if repeats > 1 else {}
    return varlen_attn(*arguments, scale=how.scale, window_size=(left, right), **options)  # type: ignore[return-value,arg-type]


def check_backward(device: torch.device) -> None:
    """Raises if the kernel cannot train here. The model is verified without dropout or gradients; this covers both."""
    with torch.enable_grad():
        for dropout in (0.0, 0.1):
            query = torch.ones(5, 2, 16, dtype=torch.float16, device=device, requires_grad=True)
            output = attend(query, query, query, Segments([2, 3]), Scoring(None, CAUSAL, dropout=dropout))
            if not torch.autograd.grad(output.sum(), query)[0].isfinite().all():
                raise RuntimeError("the variable-length kernel gave gradients that are not finite")
