"""Attention over a whole row in one call of PyTorch's variable-length kernel. Tensors are [tokens, heads, size].

The operator is called directly. `varlen_attn`, its public wrapper, has no dropout, wants repeated keys in torch 2.11,
and in 2.14 hands long examples to cuDNN, where a check on short ones would not follow.
"""

from typing import NamedTuple

import numpy as np
import torch

from hf_pack.attention.scores import Scoring
from hf_pack.attention.segments import CAUSAL, Band, Segments
from hf_pack.core.pack import on_device

KERNEL = torch.ops.aten._flash_attention_forward.default
DTYPES = (torch.float16, torch.bfloat16)
MOST_SEQUENCES = 65_535  # of one launch: they lie along an axis of CUDA's grid, which ends there
COUNTED_CARD = (8, 6)  # the capability that is assumed while memory is counted without a GPU


class Use(NamedTuple):
    """What decides which of a kernel's compiled variants runs."""

    device: torch.device
    dtype: torch.dtype
    heads: int
    key_heads: int
    size: int
    band: Band
    dropout: float


def runs_on(device: torch.device) -> bool:
    return device.type == "cuda" and _capability(device) >= (8, 0)


def use_for(query: torch.Tensor, value: torch.Tensor, how: Scoring) -> Use | None:
    """For [1, heads, T, size]. None if the kernel cannot do this, forward and backward.

    Whether gradients are on must not matter: reentrant checkpointing has them off the first time.
    """
    if how.band is None or how.softcap is not None or how.sinks is not None or how.bias is not None:
        return None
    if query.dtype not in DTYPES or query.shape[-1] != value.shape[-1]:
        return None
    if not has_backward(_capability(query.device), query.shape[-1], how.dropout):
        return None
    return Use(query.device, query.dtype, query.shape[1], value.shape[1], query.shape[-1], how.band, how.dropout)


def has_backward(capability: tuple[int, int], size: int, dropout: float) -> bool:
    """Where large heads exceed a card's shared memory, the operator launches nothing and raises nothing."""
    if capability < (8, 0) or size % 8 or size > 256:
        return False
    roomy = capability in ((8, 0), (9, 0), (10, 0), (10, 3))  # data-centre chips
    return roomy or size <= 192 or (size == 256 and not dropout)


def attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, segments: Segments, how: Scoring
) -> torch.Tensor:
    """With fewer queries than keys the kernel aligns them at the end, which is what a shared prefix needs."""
    if (key_source := segments.key_source) is not None:
        source = segments.cached(("source", query.device), lambda: on_device(key_source, query.device))
        key, value = key.index_select(0, source), value.index_select(0, source)
    if len(segments.queries) <= MOST_SEQUENCES:
        return _launch(query, key, value, segments, how)
    cuts = range(MOST_SEQUENCES, len(segments.queries), MOST_SEQUENCES)
    parts = segments.cached(
        "launches", lambda: list(map(Segments, np.split(segments.queries, cuts), np.split(segments.keys, cuts)))
    )
    queries, keys = zip(*(part.row_lengths for part in parts), strict=True)
    launches = zip(query.split(queries), key.split(keys), value.split(keys), parts, strict=True)
    return torch.cat([_launch(*arguments, how) for arguments in launches])


def _launch(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, segments: Segments, how: Scoring
) -> torch.Tensor:
    assert how.band is not None
    device = query.device
    query_bounds, key_bounds = segments.cached(
        ("bounds", device),
        lambda: [on_device(np.r_[0, np.cumsum(n)].astype(np.int32), device) for n in (segments.queries, segments.keys)],
    )
    tensors = [tensor if tensor.stride(-1) == 1 else tensor.contiguous() for tensor in (query, key, value)]
    return KERNEL(
        *tensors,
        query_bounds,
        key_bounds,
        segments.most_queries,
        segments.longest,
        how.dropout,
        how.band == CAUSAL,
        False,
        scale=how.scale,
        window_size_left=how.band[0],
        window_size_right=how.band[1],
    )[0]


def _capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else COUNTED_CARD
