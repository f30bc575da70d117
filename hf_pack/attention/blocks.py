"""Attention for long examples that would need a mask or scores of [queries, keys], in memory linear in the tokens.

A block of queries at a time attends to the keys that it can see. Only queries, keys and values are kept, and backward
computes each block again.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.autograd.function import once_differentiable

from hf_pack.attention import scores
from hf_pack.attention.scores import Group, Scoring
from hf_pack.attention.segments import FULL
from hf_pack.core.modes import Replay, as_needed, learning_apart

KEPT_SCORES = 128  # keys per query, up to which scores are kept for backward
BLOCK_ENTRIES = {"cpu": 2**18, "other": 2**24}  # of one block's mask or scores, unless the queries have more
FEWEST_QUERIES, MOST_QUERIES = 64, 1024


def is_long(group: Group, how: Scoring, unfused: bool, width: int) -> bool:
    """A mask serves all layers, so it may take twice as much as the queries, which are `width` wide."""
    keys = int(group.keys.max())
    return keys > KEPT_SCORES and (unfused or (keys > 2 * width and group.needs_mask(how)))


class _Block(NamedTuple):
    group: Group
    how: Scoring
    rows: slice
    columns: slice

    def parts(self, tensors: Sequence[Any]) -> list[Any]:
        """Of query, key, value, sinks and bias, or of their gradients."""
        queries, keys = (np.s_[:, :, span] for span in (self.rows, self.columns))
        places = queries, keys, keys, np.s_[:], np.s_[:, :, self.rows, self.columns]
        return [None if tensor is None else tensor[place] for tensor, place in zip(tensors, places, strict=True)]

    def attend(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, sinks: Any, bias: Any) -> torch.Tensor:
        how, mask = replace(self.how, sinks=sinks, bias=bias), None
        if how.band != FULL or self.group.needs_mask(how):
            mask = scores.mask_of(self.group, how, q, self.rows, self.columns, scores.key_copies(q, k, how))
        return scores.attend(q, k, v, mask, how).transpose(1, 2)


def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, group: Group, how: Scoring) -> torch.Tensor:
    """[members, heads, positions, head size] in and out."""
    queries, keys = q.shape[2], k.shape[2]
    left, right = (keys if reach < 0 else reach for reach in how.band or FULL)
    per_query = len(q) * min(keys, left + right + MOST_QUERIES) * (q.shape[1] if scores.makes_scores(q, v, how) else 1)
    entries = max(q.numel(), BLOCK_ENTRIES.get(q.device.type, BLOCK_ENTRIES["other"]))
    size = min(MOST_QUERIES, max(FEWEST_QUERIES, entries // per_query))
    first, blocks = group.keys - group.queries, []
    for start in range(0, queries, size):
        lowest = int(np.minimum(first + start, group.keys - 1).min()) - left
        seen = slice(max(0, lowest), min(keys, int(first.max()) + start + size + right))
        rows = slice(start, min(queries, start + size))
        blocks.append(
            _Block(group, replace(how, sinks=None, bias=None), rows, slice(keys) if how.band == FULL else seen)
        )
    return _Blocks.apply(as_needed(blocks, q), q, k, v, how.sinks, how.bias).transpose(1, 2)


def _learning(parts: list[Any]) -> list[Any]:
    return [None if part is None else part.detach().requires_grad_() for part in parts]


class _Blocks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, blocks: Sequence[_Block], *tensors: Any) -> torch.Tensor:
        q, _, v, *_ = tensors
        ctx.blocks, ctx.replay = blocks, Replay(q.device)
        ctx.save_for_backward(*tensors)
        output = v.new_empty((len(q), q.shape[2], q.shape[1], v.shape[-1]))
        for block in blocks:
            if block.how.dropout:  # without gradients SDPA may choose another kernel, which would drop other weights
                with learning_apart():
                    values = block.attend(*_learning(block.parts(tensors))).detach()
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
                parts = _learning(block.parts(tensors))
                pairs = [pair for pair in zip(block.parts(sums), parts, strict=True) if pair[0] is not None]
                grads = ctx.replay.gradients(block.attend, parts, [part for _, part in pairs], grad[:, block.rows])
                for (total, _), own in zip(pairs, grads, strict=True):
                    total.add_(own)
                del grads, own
        return None, *sums
