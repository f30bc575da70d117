"""Attention within one padded group of examples, in one call. Tensors are [members, heads, positions, head size]."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from hf_pack.attention.segments import CAUSAL, FULL, Band, Pattern
from hf_pack.core.modes import without_cudnn_attention
from hf_pack.core.pack import on_device

CPU_TILE = 128
CUDA_TILE = 32  # the memory-efficient kernel takes queries in multiples of this
MASK_ALIGNMENT = 8  # of a mask's rows. For that kernel, SDPA would pad a copy of any other in each layer, and keep it.
NATIVE_GQA = ("cpu",)  # CUDA's kernels for fp32, for masks and for a T4 want as many key heads as query heads


@dataclass(frozen=True)
class Scoring:
    """Everything but the boundaries that decides the attention weights."""

    scale: float | None
    band: Band | None
    pattern: Pattern | None = None  # consulted when there is no band
    dropout: float = 0.0
    softcap: float | None = None
    sinks: torch.Tensor | None = None  # [heads]
    bias: torch.Tensor | None = None  # [1, heads, longest, longest], by position within an example

    @property
    def plain(self) -> bool:
        return self.softcap is None and self.sinks is None and self.bias is None


class Group(NamedTuple):
    queries: np.ndarray  # per member
    keys: np.ndarray

    def needs_mask(self, how: Scoring) -> bool:
        """Not where `is_causal` is exact: padding follows the example, where no real query looks."""
        if how.band == CAUSAL:
            return not (how.plain and np.array_equal(self.queries, self.keys))
        return how.band != FULL or self.keys.min() < self.keys.max()


def makes_scores(query: torch.Tensor, value: torch.Tensor, how: Scoring) -> bool:
    """Whether a call holds a score for each head, query and key, because no fused kernel can do it."""
    if not how.plain:
        return True
    if query.is_cpu:
        return how.dropout > 0 or query.shape[-1] != value.shape[-1]
    if not query.is_cuda or query.shape[-1] % 8 or value.shape[-1] % 8:
        return True
    return query.dtype == torch.bfloat16 and torch.cuda.get_device_capability(query.device) < (8, 0)


def mask_of(
    group: Group,
    how: Scoring,
    like: torch.Tensor,
    rows: slice = slice(None),
    columns: slice = slice(None),
    copies: int = 0,
) -> torch.Tensor:
    """Additive, [members, 1, queries or 1, keys], for these of the queries and of the keys, and for `key_copies`."""
    device, most = like.device, int(group.keys.max())
    key_count = on_device(group.keys, device)[:, None, None, None]
    key_at = torch.arange(*columns.indices(most), device=device)[None, None, None, :]
    allowed = key_at < key_count
    if how.band != FULL:
        first = on_device(group.keys - group.queries, device)[:, None, None, None]
        steps = torch.arange(*rows.indices(int(group.queries.max())), device=device)[None, None, :, None]
        query_at = torch.minimum(first + steps, key_count - 1)
        if how.band is None:
            assert how.pattern is not None
            allowed = allowed & how.pattern.allows(query_at, key_at)
        else:
            left, right = (segment if segment >= 0 else most for segment in how.band)
            allowed = allowed & (key_at >= query_at - left) & (key_at <= query_at + right)
    if copies > 1 and len(allowed) > 1:
        allowed = allowed[:, None].expand(-1, copies, -1, -1, -1).flatten(0, 1)
    *others, keys = allowed.shape
    aligned = like.new_full((*others, keys + -keys % MASK_ALIGNMENT), float("-inf"))
    return aligned[..., :keys].masked_fill_(allowed, 0.0)


def key_copies(query: torch.Tensor, key: torch.Tensor, how: Scoring) -> int:
    """0, or the number of key heads if each has to be a member of its own."""
    return key.shape[1] * (query.shape[1] != key.shape[1] and how.plain and query.device.type not in NATIVE_GQA)


def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None, how: Scoring) -> torch.Tensor:
    if not key_copies(q, k, how):
        return _attend_group(q, k, v, mask, how)
    # Each key head's query heads all see one tensor, so no key is repeated in memory.
    queries = q.unflatten(1, (k.shape[1], -1)).flatten(0, 1)
    k, v = (tensor.flatten(0, 1)[:, None].expand(-1, queries.shape[1], -1, -1) for tensor in (k, v))
    if mask is not None and q.shape[2] % CUDA_TILE == 1:
        # Given such keys and no gradients, the kernel of torch 2.11 to 2.13 reads the mask's first row for a query
        # that is alone in the last tile (pytorch/pytorch#191937).
        k, v = k.contiguous(), v.contiguous()
    return _attend_group(queries, k, v, mask, how).unflatten(0, (len(q), -1)).flatten(1, 2)


def _attend_group(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None, how: Scoring
) -> torch.Tensor:
    causal = mask is None and how.band == CAUSAL
    if how.bias is not None:
        bias = how.bias[:, :, : q.shape[2], : k.shape[2]].to(q.dtype)
        mask = bias if mask is None else bias + mask
    if how.softcap is None and how.sinks is None:
        if q.is_cpu and len(q) == 1 and q.shape[2] > 1.5 * CPU_TILE and how.band == CAUSAL and mask is not None:
            return _in_tiles(q, k, v, mask, how)
        with without_cudnn_attention():
            return F.scaled_dot_product_attention(
                q, k, v, mask, how.dropout, causal, scale=how.scale, enable_gqa=q.shape[1] != k.shape[1]
            )

    def product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        """The query heads of one key head go through it as one tall matrix."""
        return (left.reshape(*right.shape[:2], -1, left.shape[-1]) @ right).view(*left.shape[:3], -1)

    scores = product(q, k.transpose(2, 3)) * (q.shape[-1] ** -0.5 if how.scale is None else how.scale)
    if how.softcap is not None:
        scores = torch.tanh(scores / how.softcap) * how.softcap
    if mask is not None:
        scores = scores + mask
    if how.sinks is not None:  # one more logit per head, which takes weight and gives nothing
        scores = torch.cat([scores, how.sinks.view(1, -1, 1, 1).expand(*scores.shape[:3], 1).to(scores.dtype)], dim=-1)
    weights = scores.softmax(dim=-1, dtype=torch.float32)[..., : k.shape[2]].to(v.dtype)
    return product(F.dropout(weights, how.dropout), v)


def _in_tiles(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor, how: Scoring) -> torch.Tensor:
    """Given a mask, the CPU's kernel computes the whole square. A tile of queries gets the keys up to its end."""
    end, outputs, options = k.shape[2] - q.shape[2], [], {"scale": how.scale, "enable_gqa": q.shape[1] != k.shape[1]}
    for queries, rows in zip(q.split(CPU_TILE, 2), mask.split(CPU_TILE, 2), strict=True):
        end += queries.shape[2]
        seen = k[:, :, :end], v[:, :, :end], rows[..., :end]
        outputs.append(F.scaled_dot_product_attention(queries, *seen, how.dropout, **options).transpose(1, 2))  # type: ignore[arg-type]
    return torch.cat(outputs, 1).transpose(1, 2)
