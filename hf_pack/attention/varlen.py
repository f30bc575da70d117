"""Attention over a whole row in one call of PyTorch's variable-length kernel, and the check that a card gets it right.

Tensors are [tokens, heads, size]. The operator is called directly. `varlen_attn`, its public wrapper, has no dropout,
wants repeated keys in torch 2.11, and in 2.14 hands long examples to cuDNN, where a check on short ones would not
follow.

The check compares this kernel, or SDPA's, with plain arithmetic in fp32. A model's probe is a few tokens long, and a
kernel's faults tend to show where a tile is full or holds one query. Some show only without gradients, for which
kernels have shortcuts.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from hf_pack.attention import portable
from hf_pack.attention.portable import Scoring
from hf_pack.attention.segments import CAUSAL, Band, Segments
from hf_pack.core.modes import random_state_kept
from hf_pack.core.pack import on_device, positions_of

KERNEL = torch.ops.aten._flash_attention_forward.default
DTYPES = (torch.float16, torch.bfloat16)
MOST_SEQUENCES = 65_535  # of one launch: they lie along an axis of CUDA's grid, which ends there
COUNTED_CARD = (8, 6)  # the capability that is assumed while memory is counted without a GPU
# Queries and keys of each example of the check. With fewer queries than keys, the rest is a shared prefix.
QUERIES, KEYS = (140, 3, 33, 64, 65, 128, 129), (140, 3, 50, 64, 65, 140, 133)
ROUNDINGS = 4  # the error allowed, in rounding steps; the kernel's own is under one
SMALLEST_TOLERANCE = 0.01  # the fp32 side may run in TF32
SMALLEST_WEIGHT = 1e-6  # that half precision tells from one that is dropped
RATE_STEP = 2 / 255  # the kernel draws one byte per weight
_COMPARED = ("output", "output without gradients", "query gradient", "key gradient", "value gradient")


class Use(NamedTuple):
    """What decides which of a kernel's compiled variants runs."""

    device: torch.device
    dtype: torch.dtype
    heads: int
    key_heads: int
    size: int
    band: Band
    dropout: float


def attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, segments: Segments, scoring: Scoring
) -> torch.Tensor:
    """With fewer queries than keys the kernel aligns them at the end, which is what a shared prefix needs."""
    if (key_source := segments.key_source) is not None:
        source = segments.cached(("source", query.device), lambda: on_device(key_source, query.device))
        key, value = key.index_select(0, source), value.index_select(0, source)
    if len(segments.queries) <= MOST_SEQUENCES:
        return _launch(query, key, value, segments, scoring)
    cuts = range(MOST_SEQUENCES, len(segments.queries), MOST_SEQUENCES)
    parts = segments.cached(
        "launches", lambda: list(map(Segments, np.split(segments.queries, cuts), np.split(segments.keys, cuts)))
    )
    queries, keys = zip(*(part.row_lengths for part in parts), strict=True)
    launches = zip(query.split(queries), key.split(keys), value.split(keys), parts, strict=True)
    return torch.cat([_launch(*arguments, scoring) for arguments in launches])


def _launch(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, segments: Segments, scoring: Scoring
) -> torch.Tensor:
    assert scoring.band is not None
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
        scoring.dropout,
        scoring.band == CAUSAL,
        False,
        scale=scoring.scale,
        window_size_left=scoring.band[0],
        window_size_right=scoring.band[1],
    )[0]


def runs_on(device: torch.device) -> bool:
    return device.type == "cuda" and _capability(device) >= (8, 0)


def use_for(query: torch.Tensor, value: torch.Tensor, scoring: Scoring) -> Use | None:
    """For [1, heads, T, size]. None if the kernel cannot do this, forward and backward.

    Whether gradients are on must not matter: reentrant checkpointing has them off the first time.
    """
    if scoring.band is None or not scoring.plain or query.dtype not in DTYPES or query.shape[-1] != value.shape[-1]:
        return None
    size = query.shape[-1]
    if not has_backward(_capability(query.device), size, scoring.dropout):
        return None
    return Use(query.device, query.dtype, query.shape[1], value.shape[1], size, scoring.band, scoring.dropout)


def has_backward(capability: tuple[int, int], size: int, dropout: float) -> bool:
    """Where large heads exceed a card's shared memory, the operator launches nothing and raises nothing."""
    if capability < (8, 0) or size % 8 or size > 256:
        return False
    roomy = capability in ((8, 0), (9, 0), (10, 0), (10, 3))  # data-centre chips
    return roomy or size <= 192 or (size == 256 and not dropout)


def _capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else COUNTED_CARD


@cache
def check_kernel(use: Use) -> None:
    """Raises if the variable-length kernel differs."""
    _check(attend, use, Segments(QUERIES, KEYS))


@cache
def check_sdpa(use: Use) -> None:
    """Raises if the portable path differs. Examples also run alone, as a group is padded to its longest."""
    _check(portable.attend, use, Segments(QUERIES, KEYS))
    for queries, keys in zip(QUERIES, KEYS, strict=True):
        _check(portable.attend, use, Segments([queries], [keys]))


def _check(attend: Callable[..., torch.Tensor], use: Use, segments: Segments) -> None:
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast(use.device.type, enabled=False):
        results = _both_ways(attend, use, segments)
    tolerance = max(SMALLEST_TOLERANCE, ROUNDINGS * torch.finfo(use.dtype).eps)
    for name, got, wanted in zip(_COMPARED, *results, strict=True):
        sizes = (segments.keys if name.startswith(("key", "value")) else segments.queries).tolist()
        pairs = zip((got.float() - wanted).split(sizes), wanted.split(sizes), strict=True)
        if not all(error.norm() <= tolerance * example.norm() for error, example in pairs):
            raise RuntimeError(f"its {name} is wrong at head size {use.size} with dropout {use.dropout}")


def _both_ways(attend: Callable[..., torch.Tensor], use: Use, segments: Segments) -> list[list[torch.Tensor]]:
    generator = torch.Generator().manual_seed(0)
    queries, keys = segments.queries.tolist(), segments.keys.tolist()
    shapes = [(sum(queries), use.heads, use.size)] * 2 + [(sum(keys), use.key_heads, use.size)] * 2
    drawn = (torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu") for shape in shapes)
    upstream, *tensors = (tensor.to(use.device, use.dtype) for tensor in drawn)
    singles = [tensor.detach().float().requires_grad_() for tensor in tensors]

    def kernel(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        with random_state_kept(use.device):
            return attend(query, key, value, segments, Scoring(None, use.band, dropout=use.dropout))

    key, value = (tensor.repeat_interleave(use.heads // use.key_heads, dim=1).split(keys) for tensor in singles[1:])
    weights = [_weights(*pair, use.band) for pair in zip(singles[0].split(queries), key, strict=True)]
    if use.dropout:
        weights = _as_dropped(weights, partial(kernel, tensors[0], tensors[1]), use)
    wanted = torch.cat([torch.einsum("qhk,khd->qhd", *pair) for pair in zip(weights, value, strict=True)])
    with torch.no_grad():
        without_gradients = kernel(*tensors)
    got = kernel(*(tensor.requires_grad_() for tensor in tensors))
    return [
        [output.detach(), plain.detach(), *torch.autograd.grad(output, inputs, upstream.to(output.dtype))]
        for output, plain, inputs in ((got, without_gradients, tensors), (wanted, wanted, singles))
    ]


def _weights(query: torch.Tensor, key: torch.Tensor, band: Band) -> torch.Tensor:
    """Of one example, as [queries, heads, keys]."""
    positions = torch.arange(len(key), device=key.device)
    behind = positions[-len(query) :, None, None] - positions
    left, right = (len(key) if side < 0 else side for side in band)
    scores = torch.einsum("qhd,khd->qhk", query, key) * query.shape[-1] ** -0.5
    return scores.masked_fill((behind > left) | (behind < -right), float("-inf")).softmax(-1)


def _as_dropped(
    weights: list[torch.Tensor], of_values: Callable[[torch.Tensor], torch.Tensor], use: Use
) -> list[torch.Tensor]:
    """With the identity as values, attention returns its weights, and so gives away which of them it drops."""
    keys = [example.shape[-1] for example in weights]
    positions = torch.from_numpy(positions_of(keys)).to(use.device)
    identity = F.one_hot(positions, -(-max(keys) // use.size) * use.size)[:, None].repeat(1, use.key_heads, 1)
    rows = torch.cat([of_values(part) for part in identity.to(use.dtype).split(use.size, -1)], -1) != 0
    kept = [part[..., :count] for part, count in zip(rows.split(list(map(len, weights))), keys, strict=True)]
    seen = torch.cat([mask[example > SMALLEST_WEIGHT] for mask, example in zip(kept, weights, strict=True)])
    rate, spread = 1 - float(seen.float().mean()), (use.dropout * (1 - use.dropout) / len(seen)) ** 0.5
    if abs(rate - use.dropout) > RATE_STEP + 5 * spread:
        raise RuntimeError(f"it drops {rate:.2f} of the weights instead of {use.dropout}")
    return [example * mask / (1 - use.dropout) for example, mask in zip(weights, kept, strict=True)]
