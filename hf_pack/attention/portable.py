"""Attention example by example through SDPA, on any device.

Examples of close length share one call, padded to the longest of them. Tensors are [tokens, heads, head size].
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from hf_pack.attention import blocks, scores
from hf_pack.attention.scores import Group, Scoring
from hf_pack.attention.segments import Segments
from hf_pack.core.pack import on_device, starts_of

MOST_MEMBERS = 1000  # of a group. With up to 64 key heads each, they lie along an axis of CUDA's grid of 65,535.
# Query-key pairs of padding that cost about as much as one more call.
CALL_COST = {"cpu": 2048, "other": 32768}


class _Grouping(NamedTuple):
    groups: list[Group]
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
    outputs = [
        attend_group(q, k, v).transpose(1, 2).flatten(0, 1)
        for q, k, v, attend_group in zip(
            cut(query, grouping.query_index, query_widths),
            cut(key, grouping.key_index, key_widths),
            cut(value, grouping.key_index, key_widths),
            _ways(query, key, value, groups, segments, how),
            strict=True,
        )
    ]
    output = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
    return output if grouping.restore is None else output.index_select(0, grouping.restore)


def attend_alone(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, segments: Segments, how: Scoring) -> torch.Tensor:
    """A row of one example is a group as it stands: [1, heads, positions, head size] in and out."""
    return _ways(q, k, v, [Group(segments.queries, segments.keys)], segments, how)[0](q, k, v)


def _ways(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, groups: list[Group], segments: Segments, how: Scoring
) -> list[Callable[..., torch.Tensor]]:
    """For each group, the function that attends within it. All layers share the masks."""
    copies, unfused = scores.key_copies(query, key, how), scores.makes_scores(query, value, how)
    width = query.shape[1] * query.shape[-1]

    def masks() -> dict[int, torch.Tensor | None]:
        return {
            at: scores.mask_of(group, how, query, copies=copies) if group.needs_mask(how) else None
            for at, group in enumerate(groups)
            if not blocks.is_long(group, how, unfused, width)
        }

    known = segments.cached(
        (how.band or how.pattern, query.dtype, query.device, how.plain, copies, unfused, width), masks
    )
    return [
        partial(scores.attend, mask=known[at], how=how) if at in known else partial(blocks.attend, group=group, how=how)
        for at, group in enumerate(groups)
    ]


def _group(segments: Segments, device: torch.device) -> _Grouping:
    queries, keys = segments.queries, segments.keys
    members: list[list[int]] = []
    width, height = 0, 0
    for index in np.lexsort((-keys, -queries)).tolist():
        grown = max(width, keys[index])
        padding = height * grown - queries[index] * keys[index] + (grown - width) * height * len((members or [[]])[-1])
        close = 2 * queries[index] + 8 >= height  # padding is kept for backward, so it must not double the memory
        has_room = members and len(members[-1]) < MOST_MEMBERS
        if has_room and close and padding <= CALL_COST.get(device.type, CALL_COST["other"]):
            members[-1].append(index)
            width = grown
        else:
            members.append([index])
            width, height = keys[index], queries[index]
    if len(members) == len(queries) and segments.key_source is None:
        return _Grouping([Group(queries[[i]], keys[[i]]) for i in range(len(queries))], None, None, None)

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
    groups = [Group(queries[group], keys[group]) for group in members]
    return _Grouping(groups, *(on_device(index, device) for index in (query_index, key_index, restore)))
