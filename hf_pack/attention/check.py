"""A card's attention kernels against plain arithmetic in fp32, at the edges of their tiles.

A model's probe is a few tokens long, and a kernel's faults tend to show where a tile is full or holds one query. Some
show only without gradients, for which kernels have shortcuts.
"""

from collections.abc import Callable
from functools import cache, partial

import torch
import torch.nn.functional as F

from hf_pack.attention import portable, varlen
from hf_pack.attention.scores import Scoring
from hf_pack.attention.segments import Band, Segments
from hf_pack.core.modes import random_state_kept
from hf_pack.core.pack import positions_of

# Queries and keys of each example. With fewer queries than keys, the rest is a shared prefix.
QUERIES, KEYS = (140, 3, 33, 64, 65, 128, 129), (140, 3, 50, 64, 65, 140, 133)
ROUNDINGS = 4  # the error allowed, in rounding steps; the kernel's own is under one
SMALLEST_TOLERANCE = 0.01  # the fp32 side may run in TF32
SMALLEST_WEIGHT = 1e-6  # that half precision tells from one that is dropped
RATE_STEP = 2 / 255  # the kernel draws one byte per weight
_COMPARED = ("output", "output without gradients", "query gradient", "key gradient", "value gradient")


@cache
def check_kernel(use: varlen.Use) -> None:
    """Raises if the variable-length kernel differs."""
    _check(varlen.attend, use, Segments(QUERIES, KEYS))


@cache
def check_sdpa(use: varlen.Use) -> None:
    """Raises if the portable path differs. Examples also run alone, as a group is padded to its longest."""
    _check(portable.attend, use, Segments(QUERIES, KEYS))
    for queries, keys in zip(QUERIES, KEYS, strict=True):
        _check(portable.attend, use, Segments([queries], [keys]))


def _check(attend: Callable[..., torch.Tensor], use: varlen.Use, segments: Segments) -> None:
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast(use.device.type, enabled=False):
        results = _both_ways(attend, use, segments)
    tolerance = max(SMALLEST_TOLERANCE, ROUNDINGS * torch.finfo(use.dtype).eps)
    for name, got, wanted in zip(_COMPARED, *results, strict=True):
        sizes = (segments.keys if name.startswith(("key", "value")) else segments.queries).tolist()
        pairs = zip((got.float() - wanted).split(sizes), wanted.split(sizes), strict=True)
        if not all(error.norm() <= tolerance * example.norm() for error, example in pairs):
            raise RuntimeError(f"its {name} is wrong at head size {use.size} with dropout {use.dropout}")


def _both_ways(attend: Callable[..., torch.Tensor], use: varlen.Use, segments: Segments) -> list[list[torch.Tensor]]:
    generator, queries, keys = torch.Generator().manual_seed(0), segments.queries.tolist(), segments.keys.tolist()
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
    left, right = (len(key) if reach < 0 else reach for reach in band)
    scores = torch.einsum("qhd,khd->qhk", query, key) * query.shape[-1] ** -0.5
    return scores.masked_fill((behind > left) | (behind < -right), float("-inf")).softmax(-1)


def _as_dropped(
    weights: list[torch.Tensor], of_values: Callable[[torch.Tensor], torch.Tensor], use: varlen.Use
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
