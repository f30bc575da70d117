"""The function that transformers calls for attention during a pack. It costs the sum of the squared lengths."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface

from hf_pack.attention import portable, varlen
from hf_pack.attention.portable import Scoring
from hf_pack.attention.segments import CAUSAL, FULL, Band, Pattern, Segments
from hf_pack.core.modes import autocast_dtype, cast

NAME = "hf_pack"  # transformers reads "flash", "sdpa" and "flex" out of a name, so it holds none of them
BINDING = "_hf_pack_binding"
# Keys that examples gather from shared prefixes, per token of the row: kept for backward, and alive at a time.
KEPT_KEYS, GATHERED_KEYS = 1.25, 2
FEW_KEYS = 4096


@dataclass(frozen=True)
class Attended:
    """How the attention of one call was computed."""

    kernels: set[str] = field(default_factory=set)
    bands: set[Band | None] = field(default_factory=set)
    varlen_uses: set[varlen.Use] = field(default_factory=set)
    sdpa_uses: set[varlen.Use] = field(default_factory=set)


class Binding(NamedTuple):
    """What an attention module is told for the length of one pack."""

    segments: Segments
    use_varlen: bool
    attended: Attended


def register() -> None:
    AttentionInterface.register(NAME, packed_attention)
    AttentionMaskInterface.register(NAME, Pattern)


@torch.compiler.disable  # boundaries differ from pack to pack; a compiler that saw them would start again each time
def packed_attention(
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Pattern | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **kwargs: Any,
) -> tuple[torch.Tensor, None]:
    """Query is [1, heads, T, size], key and value are [1, key heads, T, size]; the output is [1, T, heads, size]."""
    segments, use_varlen, attended = vars(module)[BINDING]
    if query.ndim != 4 or (query.shape[0], query.shape[2], key.shape[2]) != (1, *segments.row_lengths):
        raise NotImplementedError(f"{type(module).__name__} attends over other positions than the row's")
    if isinstance(attention_mask, Pattern):
        length = max(segments.longest, segments.most_queries)  # a target may be longer than every source
        band = segments.cached(attention_mask, lambda: attention_mask.band(length, segments.numbers is not None))
    elif attention_mask is None:
        causal = kwargs.get("is_causal")
        band = CAUSAL if (getattr(module, "is_causal", True) if causal is None else causal) else FULL
    else:
        raise NotImplementedError(f"{type(module).__name__} builds a mask of its own")
    attended.bands.add(band)
    bias = kwargs.get("position_bias")
    scoring = Scoring(
        scale=scaling,
        band=band,
        pattern=attention_mask,
        dropout=dropout,
        softcap=kwargs.get("softcap"),
        sinks=kwargs.get("s_aux"),
        bias=bias if bias is not None and bias.numel() else None,
    )
    # Under autocast, rotary embeddings leave query and key in fp32 while value has the lower precision.
    dtype = autocast_dtype(query.device) or value.dtype
    query, key, value = cast(query, dtype), cast(key, dtype), cast(value, dtype)
    use = varlen.use_for(query, value, scoring) if use_varlen else None
    kernel = "varlen" if use else "sdpa" if scoring.softcap is None and scoring.sinks is None else "eager"
    attended.kernels.add(kernel)
    if use:
        attended.varlen_uses.add(use)
    elif kernel == "sdpa":
        shape = query.shape[1], key.shape[1], query.shape[-1]
        attended.sdpa_uses.add(varlen.Use(query.device, dtype, *shape, band or CAUSAL, dropout=0.0))
    if not use and len(segments.queries) == 1:  # contiguous, since some models call `view` on it
        return portable.attend_alone(query, key, value, segments, scoring).transpose(1, 2).contiguous(), None
    query, key, value = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
    attend = (varlen if use else portable).attend
    if segments.key_source is not None and len(segments.key_source) > KEPT_KEYS * len(key):
        attend = partial(_in_parts, attend)
    return attend(query, key, value, segments, scoring).unsqueeze(0).contiguous(), None


def _in_parts(
    attend: Callable[..., torch.Tensor],
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    segments: Segments,
    scoring: Scoring,
) -> torch.Tensor:
    """Each example gets a copy of the keys that it shares. These are made a few at a time, and again in backward."""
    parts = segments.cached("parts", lambda: segments.parts(max(GATHERED_KEYS * len(key), FEW_KEYS)))
    if torch.is_grad_enabled():
        attend = partial(checkpoint, attend, use_reentrant=False, preserve_rng_state=scoring.dropout > 0)
    queries = query.split([part.row_lengths[0] for part in parts])
    return torch.cat([attend(rows, key, value, part, scoring) for rows, part in zip(queries, parts, strict=True)])
