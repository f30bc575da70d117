"""The variable-length kernel against the portable path in fp32, forward and backward, as a model will use it.

With the identity as values, attention returns its weights. So the portable path gives the weights, and the kernel,
from a given random state, gives away which of them it drops.
"""

from functools import cache

import torch
import torch.nn.functional as F

from hf_pack.attention import portable, varlen
from hf_pack.attention.scores import Scoring
from hf_pack.attention.segments import Segments
from hf_pack.core.modes import random_state_kept
from hf_pack.core.pack import positions_of

QUERIES, KEYS = (140, 3, 37), (140, 3, 50)  # more than one of the kernel's tiles, and a shared prefix
ROUNDINGS = 4  # the error allowed, in rounding steps; the kernel's own is under one
SMALLEST_TOLERANCE = 0.01  # the fp32 side may run in TF32
SMALLEST_WEIGHT = 1e-6  # that half precision tells from one that is dropped
RATE_STEP = 2 / 255  # the kernel draws one byte per weight


@cache
def check_kernel(use: varlen.Use) -> None:
    """Raises if they differ."""
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast(use.device.type, enabled=False):
        results = _both_ways(use)
    tolerance = max(SMALLEST_TOLERANCE, ROUNDINGS * torch.finfo(use.dtype).eps)
    for name, got, wanted in zip(("output", "query gradient", "key gradient", "value gradient"), *results, strict=True):
        if not (got.float() - wanted).norm() <= tolerance * wanted.norm():
            raise RuntimeError(f"its {name} is wrong at head size {use.size} with dropout {use.dropout}")


def _both_ways(use: varlen.Use) -> list[list[torch.Tensor]]:
    generator, segments = torch.Generator().manual_seed(0), Segments(QUERIES, KEYS)
    shapes = [(sum(QUERIES), use.heads, use.size)] * 2 + [(sum(KEYS), use.key_heads, use.size)] * 2
    drawn = (torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu") for shape in shapes)
    upstream, *halves = (tensor.to(use.device, use.dtype) for tensor in drawn)
    singles = [tensor.float().requires_grad_() for tensor in halves]
    positions = torch.from_numpy(positions_of(KEYS)).to(use.device)
    identity = F.one_hot(positions, -(-max(KEYS) // use.size) * use.size)[:, None].repeat(1, use.key_heads, 1)

    def kernel(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        with random_state_kept(use.device):
            return varlen.attend(query, key, value, segments, Scoring(None, use.band, dropout=use.dropout))

    weights = portable.attend(singles[0], singles[1], identity.float(), segments, Scoring(None, use.band))
    if use.dropout:
        parts = identity.to(use.dtype).split(use.size, -1)
        kept = torch.cat([kernel(halves[0], halves[1], part) for part in parts], -1) != 0
        seen = kept[weights > SMALLEST_WEIGHT]
        rate, spread = 1 - float(seen.float().mean()), (use.dropout * (1 - use.dropout) / len(seen)) ** 0.5
        if abs(rate - use.dropout) > RATE_STEP + 5 * spread:
            raise RuntimeError(f"it drops {rate:.2f} of the weights instead of {use.dropout}")
        weights = weights * kept / (1 - use.dropout)
    values = singles[2].repeat_interleave(use.heads // use.key_heads, dim=1).split(KEYS)
    pairs = zip(weights.split(QUERIES), values, strict=True)
    wanted = torch.cat([torch.einsum("qhk,khd->qhd", rows[..., : len(value)], value) for rows, value in pairs])
    got = kernel(*(tensor.requires_grad_() for tensor in halves))
    return [
        [output.detach(), *torch.autograd.grad(output, inputs, upstream.to(output.dtype))]
        for output, inputs in ((got, halves), (wanted, singles))
    ]
