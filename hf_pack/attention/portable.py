"""Attention example by example through SDPA, on any device.

Examples of close length share one call, padded to the longest of them. Tensors are [tokens, heads, head size].
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from hf_pack.attention.segments import CAUSAL, FULL, Band, Pattern, Segments
from hf_pack.core.pack import on_device, starts_of

# Query-key pairs of padding that cost about as much as one more call.
CALL_COST = {"cpu": 2048, "other": 32768}
CPU_TILE = 128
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


class _Group(NamedTuple):
    queries: np.ndarray  # per member
    keys: np.ndarray


class _Grouping(NamedTuple):
    groups: list[_Group]
    query_index: torch.Tensor | None  # None: the row is in this order already
    key_index: torch.Tensor | None
    restore: torch.Tensor | None


def attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, segments: Segments, how: Scoring
) -> torch.Tensor:
    grouping = segments.cached(("groups", query.device), lambda: _group(segments, query.device))
    groups = grouping.groups

    def cut(tensor: torch.Tensor, index: torch.Tensor | None, widths: list[int]) -> list[torch.Tensor]:
        ordered = tensor if index is None else tensor.index_select(0, index)
        # `split` has one backward node; a slice per group would fill a whole row of zeros for each.
        parts = ordered.split([len(group.keys) * width for group, width in zip(groups, widths, strict=True)])
        return [part.unflatten(0, (-1, width)).transpose(1, 2) for part, width in zip(parts, widths, strict=True)]

    query_widths, key_widths = [int(g.queries.max()) for g in groups], [int(g.keys.max()) for g in groups]
    attend_group, masks = _prepared(query, key, groups, segments, how)
    outputs = [
        attend_group(q, k, v, mask, how).transpose(1, 2).flatten(0, 1)
        for q, k, v, mask in zip(
            cut(query, grouping.query_index, query_widths),
            cut(key, grouping.key_index, key_widths),
            cut(value, grouping.key_index, key_widths),
            masks,
            strict=True,
        )
    ]
    output = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
    return output if grouping.restore is None else output.index_select(0, grouping.restore)


def attend_alone(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, segments: Segments, how: Scoring) -> torch.Tensor:
    """A row of one example is a group as it stands: [1, heads, positions, head size] in and out."""
    attend_group, (mask,) = _prepared(q, k, [_Group(segments.queries, segments.keys)], segments, how)
    return attend_group(q, k, v, mask, how)


def _prepared(
    query: torch.Tensor, key: torch.Tensor, groups: list[_Group], segments: Segments, how: Scoring
) -> tuple[Callable[..., torch.Tensor], list[torch.Tensor | None]]:
    """The function that attends within a group, and each group's mask."""
    folds = query.shape[1] != key.shape[1] and _is_plain(how) and query.device.type not in NATIVE_GQA
    copies = key.shape[1] if folds else 1
    masks = segments.cached(
        ("masks", how.band or how.pattern, query.dtype, query.device, _is_plain(how), copies),
        lambda: [_mask(group, how, query.dtype, query.device, copies) for group in groups],
    )
    return _attend_by_key_head if folds else _attend_group, masks


def _group(segments: Segments, device: torch.device) -> _Grouping:
    queries, keys = segments.queries, segments.keys
    members: list[list[int]] = []
    width, height = 0, 0
    for index in np.lexsort((-keys, -queries)).tolist():
        grown = max(width, keys[index])
        padding = height * grown - queries[index] * keys[index] + (grown - width) * height * len((members or [[]])[-1])
        close = 2 * queries[index] + 8 >= height  # padding is kept for backward, so it must not double the memory
        if members and close and padding <= CALL_COST.get(device.type, CALL_COST["other"]):
            members[-1].append(index)
            width = grown
        else:
            members.append([index])
            width, height = keys[index], queries[index]
    if len(members) == len(queries) and segments.key_source is None:
        return _Grouping([_Group(queries[[i]], keys[[i]]) for i in range(len(queries))], None, None, None)

    def padded(lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Row positions of each group's padded block, and which are real. Padding repeats a member's last position."""
        starts, blocks, real = starts_of(lengths), [], []
        for group in members:
            steps, sizes = np.arange(lengths[group].max()), lengths[group, None]
            blocks.append((starts[group, None] + np.minimum(steps, sizes - 1)).ravel())
            real.append((steps < sizes).ravel())
        return np.concatenate(blocks), np.concatenate(real)

    (query_index, real), (key_index, _) = padded(queries), padded(keys)
    restore = np.empty(queries.sum(), dtype=np.int64)
    restore[query_index[real]] = np.flatnonzero(real)
    key_index = key_index if segments.key_source is None else segments.key_source[key_index]
    groups = [_Group(queries[group], keys[group]) for group in members]
    return _Grouping(groups, *(on_device(index, device) for index in (query_index, key_index, restore)))


def _is_plain(how: Scoring) -> bool:
    return how.softcap is None and how.sinks is None and how.bias is None


def _mask(group: _Group, how: Scoring, dtype: torch.dtype, device: torch.device, copies: int) -> torch.Tensor | None:
    """Additive, [members x copies, 1, queries or 1, keys]. None where `is_causal`, or no mask, is exact."""
    if how.band == CAUSAL and _is_plain(how) and np.array_equal(group.queries, group.keys):
        return None  # padding follows the example, where no real query looks
    if how.band == FULL and group.keys.min() == group.keys.max():
        return None
    key_count = on_device(group.keys, device)[:, None, None, None]
    key_at = torch.arange(int(group.keys.max()), device=device)[None, None, None, :]
    allowed = key_at < key_count
    if how.band != FULL:
        first = on_device(group.keys - group.queries, device)[:, None, None, None]
        steps = torch.arange(int(group.queries.max()), device=device)[None, None, :, None]
        query_at = torch.minimum(first + steps, key_count - 1)
        if how.band is None:
            assert how.pattern is not None
            allowed = allowed & how.pattern.allows(query_at, key_at)
        else:
            left, right = (segment if segment >= 0 else int(group.keys.max()) for segment in how.band)
            allowed = allowed & (key_at >= query_at - left) & (key_at <= query_at + right)
    if copies > 1 and len(allowed) > 1:
        allowed = allowed[:, None].expand(-1, copies, -1, -1, -1).flatten(0, 1)
    return torch.zeros(allowed.shape, dtype=dtype, device=device).masked_fill_(~allowed, float("-inf"))


def _attend_by_key_head(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None, how: Scoring
) -> torch.Tensor:
    """Each key head is a member of its own, whose query heads all see one tensor. So no key is repeated in memory."""
    queries = q.unflatten(1, (k.shape[1], -1)).flatten(0, 1)
    k, v = (tensor.flatten(0, 1)[:, None].expand(-1, queries.shape[1], -1, -1) for tensor in (k, v))
    return _attend_group(queries, k, v, mask, how).unflatten(0, (len(q), -1)).flatten(1, 2)


def _attend_group(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None, how: Scoring
) -> torch.Tensor:
    """[members, heads, positions, head size] in and out."""
    causal = mask is None and how.band == CAUSAL
    if how.bias is not None:
        bias = how.bias[:, :, : q.shape[2], : k.shape[2]].to(q.dtype)
        mask = bias if mask is None else bias + mask
    if how.softcap is None and how.sinks is None:
        if q.is_cpu and len(q) == 1 and q.shape[2] > 1.5 * CPU_TILE and how.band == CAUSAL and mask is not None:
            return _in_tiles(q, k, v, mask, how)
        grouped = q.shape[1] != k.shape[1]
        return F.scaled_dot_product_attention(q, k, v, mask, how.dropout, causal, scale=how.scale, enable_gqa=grouped)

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
