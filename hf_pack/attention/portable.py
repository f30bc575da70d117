"""Attention example by example through SDPA, on any device.

Examples of close length make a group and share one call, padded to the longest of them. A row's tensors are [tokens,
heads, head size], and a group's [members, heads, positions, head size].

Long examples that would need a mask or scores of [queries, keys] run in memory linear in the tokens: a block of queries
at a time attends to the keys that it can see. Only queries, keys and values are kept, and backward computes each block
again.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch.autograd.function import once_differentiable

from hf_pack.attention.segments import CAUSAL, FULL, Band, Pattern, Segments
from hf_pack.core.modes import Replay, as_needed, inner_backward, without_cudnn_attention
from hf_pack.core.pack import on_device, starts_of

CPU_TILE = 128
CUDA_TILE = 32  # the memory-efficient kernel takes queries in multiples of this
MASK_ALIGNMENT = 8  # of a mask's rows. For that kernel, SDPA would pad a copy of any other in each layer, and keep it.
NATIVE_GQA = ("cpu",)  # CUDA's kernels for fp32, for masks and for a T4 want as many key heads as query heads
KEPT_SCORES = 128  # keys per query, up to which scores are kept for backward
BLOCK_ENTRIES = {"cpu": 2**18, "other": 2**24}  # of one block's mask or scores, unless the queries have more
FEWEST_QUERIES, MOST_QUERIES = 64, 1024
MOST_MEMBERS = 1000  # of a group. With up to 64 key heads each, they lie along an axis of CUDA's grid of 65,535.
# Query-key pairs of padding that cost about as much as one more call.
CALL_COST = {"cpu": 2048, "other": 32768}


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
    numbers: np.ndarray | None = None

    def needs_mask(self, scoring: Scoring) -> bool:
        """Not where `is_causal` is exact: padding follows the example, where no real query looks."""
        if scoring.band == CAUSAL:
            return not (scoring.plain and np.array_equal(self.queries, self.keys))
        return scoring.band != FULL or self.keys.min() < self.keys.max()


class _Grouping(NamedTuple):
    groups: list[Group]
    query_index: torch.Tensor | None  # None: the row is in this order already
    key_index: torch.Tensor | None
    restore: torch.Tensor | None


def attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, segments: Segments, scoring: Scoring
) -> torch.Tensor:
    grouping = segments.cached(("groups", query.device), lambda: _group(segments, query.device))
    groups = grouping.groups

    def cut(tensor: torch.Tensor, index: torch.Tensor | None, widths: list[int]) -> list[torch.Tensor]:
        ordered = tensor if index is None else tensor.index_select(0, index)
        # `split` has one backward node; a slice per group would fill a whole row of zeros for each.
        parts = ordered.split([len(group.keys) * width for group, width in zip(groups, widths, strict=True)])
        return [part.unflatten(0, (-1, width)).transpose(1, 2) for part, width in zip(parts, widths, strict=True)]

    query_widths, key_widths = [int(g.queries.max()) for g in groups], [int(g.keys.max()) for g in groups]
    outputs = [
        attend_group(q, k, v).transpose(1, 2).flatten(0, 1)
        for q, k, v, attend_group in zip(
            cut(query, grouping.query_index, query_widths),
            cut(key, grouping.key_index, key_widths),
            cut(value, grouping.key_index, key_widths),
            _attenders(query, key, value, groups, segments, scoring),
            strict=True,
        )
    ]
    output = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
    return output if grouping.restore is None else output.index_select(0, grouping.restore)


def attend_alone(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, segments: Segments, scoring: Scoring
) -> torch.Tensor:
    """A row of one example is a group as it stands: [1, heads, positions, head size] in and out."""
    return _attenders(q, k, v, [Group(segments.queries, segments.keys, segments.numbers)], segments, scoring)[0](
        q, k, v
    )


def _group(segments: Segments, device: torch.device) -> _Grouping:
    queries, keys = segments.queries, segments.keys
    members: list[list[int]] = []
    width, tallest = 0, 0
    for index in np.lexsort((-keys, -queries)).tolist():
        grown = max(width, keys[index])
        joined = len(members[-1]) if members else 0
        padding = tallest * grown - queries[index] * keys[index] + (grown - width) * tallest * joined
        close = 2 * queries[index] + 8 >= tallest  # padding is kept for backward, so it must not double the memory
        if 0 < joined < MOST_MEMBERS and close and padding <= CALL_COST.get(device.type, CALL_COST["other"]):
            members[-1].append(index)
            width = grown
        else:
            members.append([index])
            width, tallest = keys[index], queries[index]
    if len(members) == len(queries) and segments.key_source is None:
        return _Grouping(
            [Group(queries[[i]], keys[[i]], segments.numbers_of([i])) for i in range(len(queries))], None, None, None
        )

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
    groups = [Group(queries[group], keys[group], segments.numbers_of(group)) for group in members]
    return _Grouping(groups, *(on_device(index, device) for index in (query_index, key_index, restore)))


def _attenders(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, groups: list[Group], segments: Segments, scoring: Scoring
) -> list[Callable[..., torch.Tensor]]:
    """For each group, the function that attends within it. All layers share the masks."""
    copies, unfused = _key_copies(q, k, scoring), _makes_scores(q, v, scoring)
    width = q.shape[1] * q.shape[-1]

    def masks() -> dict[int, torch.Tensor | None]:
        return {
            at: _mask_of(group, scoring, q, copies=copies) if group.needs_mask(scoring) else None
            for at, group in enumerate(groups)
            if not is_long(group, scoring, unfused, width)
        }

    name = scoring.band or scoring.pattern, q.dtype, q.device, scoring.plain, copies, unfused, width
    known = segments.cached(name, masks)
    return [
        partial(_attend_in_one_call, mask=known[at], scoring=scoring)
        if at in known
        else partial(_attend_in_blocks, group=group, scoring=scoring)
        for at, group in enumerate(groups)
    ]


def is_long(group: Group, scoring: Scoring, unfused: bool, width: int) -> bool:
    """A mask serves all layers, so it may take twice as much as the queries, which are `width` wide."""
    keys = int(group.keys.max())
    return keys > KEPT_SCORES and (unfused or (keys > 2 * width and group.needs_mask(scoring)))


def _makes_scores(query: torch.Tensor, value: torch.Tensor, scoring: Scoring) -> bool:
    """Whether a call holds a score for each head, query and key, because no fused kernel can do it."""
    if not scoring.plain:
        return True
    if query.is_cpu:
        return scoring.dropout > 0 or query.shape[-1] != value.shape[-1]
    if not query.is_cuda or query.shape[-1] % 8 or value.shape[-1] % 8:
        return True
    return query.dtype == torch.bfloat16 and torch.cuda.get_device_capability(query.device) < (8, 0)


def _mask_of(
    group: Group,
    scoring: Scoring,
    like: torch.Tensor,
    *,
    rows: slice = slice(None),
    columns: slice = slice(None),
    copies: int = 0,
) -> torch.Tensor:
    """Additive, [members, 1, queries or 1, keys], for these of the queries and of the keys, and for `_key_copies`."""
    device, most = like.device, int(group.keys.max())
    key_count = on_device(group.keys, device)[:, None, None, None]
    key_at = torch.arange(*columns.indices(most), device=device)[None, None, None, :]
    allowed = key_at < key_count
    if scoring.band != FULL:
        first = on_device(group.keys - group.queries, device)[:, None, None, None]
        steps = torch.arange(*rows.indices(int(group.queries.max())), device=device)[None, None, :, None]
        query_at = torch.minimum(first + steps, key_count - 1)
        if scoring.band is None:
            assert scoring.pattern is not None
            examples = None if group.numbers is None else on_device(group.numbers, device)[:, None, None, None]
            allowed = allowed & scoring.pattern.allows(query_at, key_at, examples)
        else:
            left, right = (side if side >= 0 else most for side in scoring.band)
            allowed = allowed & (key_at >= query_at - left) & (key_at <= query_at + right)
    if copies > 1 and len(allowed) > 1:
        allowed = allowed[:, None].expand(-1, copies, -1, -1, -1).flatten(0, 1)
    *others, keys = allowed.shape
    aligned = like.new_full((*others, keys + -keys % MASK_ALIGNMENT), float("-inf"))
    return aligned[..., :keys].masked_fill_(allowed, 0.0)


def _key_copies(query: torch.Tensor, key: torch.Tensor, scoring: Scoring) -> int:
    """0, or the number of key heads if each has to be a member of its own."""
    is_grouped = query.shape[1] != key.shape[1]
    return key.shape[1] if is_grouped and scoring.plain and query.device.type not in NATIVE_GQA else 0


def _attend_in_one_call(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None, scoring: Scoring
) -> torch.Tensor:
    if not _key_copies(q, k, scoring):
        return _attend_group(q, k, v, mask, scoring)
    # Each key head's query heads all see one tensor, so no key is repeated in memory.
    queries = q.unflatten(1, (k.shape[1], -1)).flatten(0, 1)
    k, v = (tensor.flatten(0, 1)[:, None].expand(-1, queries.shape[1], -1, -1) for tensor in (k, v))
    if mask is not None and q.shape[2] % CUDA_TILE == 1:
        # Given such keys and no gradients, the kernel of torch 2.11 to 2.13 reads the mask's first row for a query
        # that is alone in the last tile (pytorch/pytorch#191937).
        k, v = k.contiguous(), v.contiguous()
    return _attend_group(queries, k, v, mask, scoring).unflatten(0, (len(q), -1)).flatten(1, 2)


def _attend_group(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None, scoring: Scoring
) -> torch.Tensor:
    causal = mask is None and scoring.band == CAUSAL
    if scoring.bias is not None:
        bias = scoring.bias[:, :, : q.shape[2], : k.shape[2]].to(q.dtype)
        mask = bias if mask is None else bias + mask
    if scoring.softcap is None and scoring.sinks is None:
        if q.is_cpu and len(q) == 1 and q.shape[2] > 1.5 * CPU_TILE and scoring.band == CAUSAL and mask is not None:
            return _in_tiles(q, k, v, mask, scoring)
        with without_cudnn_attention():
            return F.scaled_dot_product_attention(
                q, k, v, mask, scoring.dropout, causal, scale=scoring.scale, enable_gqa=q.shape[1] != k.shape[1]
            )

    def product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        """The query heads of one key head go through it as one tall matrix."""
        return (left.reshape(*right.shape[:2], -1, left.shape[-1]) @ right).view(*left.shape[:3], -1)

    scores = product(q, k.transpose(2, 3)) * (q.shape[-1] ** -0.5 if scoring.scale is None else scoring.scale)
    if scoring.softcap is not None:
        scores = torch.tanh(scores / scoring.softcap) * scoring.softcap
    if mask is not None:
        scores = scores + mask
    if scoring.sinks is not None:  # one more logit per head, which takes weight and gives nothing
        sinks = scoring.sinks.view(1, -1, 1, 1).expand(*scores.shape[:3], 1)
        scores = torch.cat([scores, sinks.to(scores.dtype)], dim=-1)
    weights = scores.softmax(dim=-1, dtype=torch.float32)[..., : k.shape[2]].to(v.dtype)
    return product(F.dropout(weights, scoring.dropout), v)


def _in_tiles(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor, scoring: Scoring) -> torch.Tensor:
    """Given a mask, the CPU's kernel computes the whole square. A tile of queries gets the keys up to its end."""
    end, outputs = k.shape[2] - q.shape[2], []
    options = {"scale": scoring.scale, "enable_gqa": q.shape[1] != k.shape[1]}
    for queries, rows in zip(q.split(CPU_TILE, 2), mask.split(CPU_TILE, 2), strict=True):
        end += queries.shape[2]
        seen = k[:, :, :end], v[:, :, :end], rows[..., :end]
        outputs.append(F.scaled_dot_product_attention(queries, *seen, scoring.dropout, **options).transpose(1, 2))  # type: ignore[arg-type]
    return torch.cat(outputs, 1).transpose(1, 2)


class _Block(NamedTuple):
    group: Group
    scoring: Scoring
    rows: slice
    columns: slice

    def parts(self, tensors: Sequence[Any]) -> list[Any]:
        """Of query, key, value, sinks and bias, or of their gradients."""
        queries, keys = (np.s_[:, :, span] for span in (self.rows, self.columns))
        places = queries, keys, keys, np.s_[:], np.s_[:, :, self.rows, self.columns]
        return [None if tensor is None else tensor[place] for tensor, place in zip(tensors, places, strict=True)]

    def attend(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, sinks: Any, bias: Any) -> torch.Tensor:
        scoring, mask = replace(self.scoring, sinks=sinks, bias=bias), None
        if scoring.band != FULL or self.group.needs_mask(scoring):
            mask = _mask_of(
                self.group, scoring, q, rows=self.rows, columns=self.columns, copies=_key_copies(q, k, scoring)
            )
        return _attend_in_one_call(q, k, v, mask, scoring).transpose(1, 2)


def _attend_in_blocks(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, group: Group, scoring: Scoring
) -> torch.Tensor:
    """[members, heads, positions, head size] in and out."""
    queries, keys = q.shape[2], k.shape[2]
    left, right = (keys if side < 0 else side for side in scoring.band or FULL)
    per_query = len(q) * min(keys, left + right + MOST_QUERIES) * (q.shape[1] if _makes_scores(q, v, scoring) else 1)
    entries = max(q.numel(), BLOCK_ENTRIES.get(q.device.type, BLOCK_ENTRIES["other"]))
    size = min(MOST_QUERIES, max(FEWEST_QUERIES, entries // per_query))
    first, blocks = group.keys - group.queries, []
    for start in range(0, queries, size):
        lowest = int(np.minimum(first + start, group.keys - 1).min()) - left
        seen = slice(max(0, lowest), min(keys, int(first.max()) + start + size + right))
        rows = slice(start, min(queries, start + size))
        columns = slice(keys) if scoring.band == FULL else seen
        blocks.append(_Block(group, replace(scoring, sinks=None, bias=None), rows, columns))
    return _Blocks.apply(as_needed(blocks, q), q, k, v, scoring.sinks, scoring.bias).transpose(1, 2)


def _requiring_grad(parts: list[Any]) -> list[Any]:
    return [None if part is None else part.detach().requires_grad_() for part in parts]


class _Blocks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, blocks: Sequence[_Block], *tensors: Any) -> torch.Tensor:
        q, _, v, *_ = tensors
        ctx.blocks, ctx.replay = blocks, Replay(q.device)
        ctx.save_for_backward(*tensors)
        output = v.new_empty((len(q), q.shape[2], q.shape[1], v.shape[-1]))
        for block in blocks:
            if block.scoring.dropout:  # without gradients SDPA may choose a kernel that drops other weights
                with inner_backward():
                    values = block.attend(*_requiring_grad(block.parts(tensors))).detach()
            else:
                values = block.attend(*block.parts(tensors))
            output[:, block.rows] = values
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        tensors = ctx.saved_tensors
        sums = [
            torch.zeros_like(tensor, dtype=torch.promote_types(tensor.dtype, torch.float32) if at else None)
            if needed
            else None
            for at, (tensor, needed) in enumerate(zip(tensors, ctx.needs_input_grad[1:], strict=True))
        ]
        with ctx.replay.draws():
            for block in ctx.blocks:
                parts = _requiring_grad(block.parts(tensors))
                pairs = [pair for pair in zip(block.parts(sums), parts, strict=True) if pair[0] is not None]
                grads = ctx.replay.gradients(block.attend, parts, [part for _, part in pairs], grad[:, block.rows])
                for (total, _), part_grad in zip(pairs, grads, strict=True):
                    total.add_(part_grad)
                del grads, part_grad
        return None, *sums
