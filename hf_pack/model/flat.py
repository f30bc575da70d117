"""Running a pack as flat rows."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from hf_pack.attention import interface as attention
from hf_pack.attention.segments import Segments
from hf_pack.core.pack import on_device
from hf_pack.core.row import padding_id
from hf_pack.model.call import Call, Layout, Strategy
from hf_pack.model.head import Head, Split
from hf_pack.model.inspection import text_config
from hf_pack.model.isolate import unambiguous_length
from hf_pack.model.padding import Blocks, length_groups
from hf_pack.model.patches import patched
from hf_pack.model.recompute import without_checkpointing
from hf_pack.model.states import States
from hf_pack.model.thinning import thinned
from hf_pack.model.wiring import Options, Row, sides_of, wiring_of
from hf_pack.planning.sampler import pack_in_order

FILLER_SEGMENT = 128  # filler is cut up, so that its attention costs next to nothing
ISOLATED_ROW = 1024  # a model in the isolated layout builds a mask for its whole row, so rows stay short
ISOLATED_MARGIN = 16  # room under the model's context for the filler that makes a row's length unambiguous

# A row's tensors and boundaries, and the way back from its positions to the pack's.
_FlatRow = tuple[dict[str, torch.Tensor], Segments, Callable[..., torch.Tensor]]


def run_flat(call: Call, strategy: Strategy) -> States:
    attention.register()
    split = Split(call.inventory, call.forward) if strategy.split_head else None
    attended, savings = attention.Attended(), call.savings(strategy)
    states, layers, router_losses = [], [], []
    wiring = wiring_of(call.inventory, _options(call, strategy))
    decoder_segments = Segments(call.output_lengths) if call.traits.has_decoder else None
    for tensors, segments, restore in _rows(call, strategy):
        thins = strategy.thins and call.pack.targets_only and call.compiler is None
        thin = thinned(call, segments.key_source, segments.row_lengths[0]) if thins else None
        patches = wiring.for_row(Row(sides_of(segments, decoder_segments), strategy.varlen, attended, thin, savings))
        with patched(wiring.whole(patches) + without_checkpointing(savings)):
            inputs = _inputs(call, tensors)
            if split is None:
                output = call.forward(**inputs)
                hidden = call.result(output)
            else:
                hidden, output = split.encode(inputs, whole_head=call.traits.pooled)
        source = None if call.traits.pooled else segments.key_source
        states.append(restore(hidden.squeeze(0)) if source is None else hidden.squeeze(0))
        if call.options.get("output_hidden_states"):
            layers.append([restore(layer.squeeze(0)) for layer in output["hidden_states"]])
        router_losses.append(call.router_loss(output))

    rows, head = _joined(states), None
    if split is not None and call.traits.pooled:
        rows = _classify(call, split, rows)
    elif split is not None:
        head = Head(split, call.head_arguments, wiring.beside(split.stubbed, patches), call.result(output))
    result = call.states(rows, head)
    result.source = source
    result.attended, result.hidden_states = attended, tuple(map(_joined, zip(*layers, strict=True))) or None
    if split is not None and split.sharded and head is None:  # FSDP waits for the backward of the ordinary call
        result.rows = rows + call.result(output)[:0].sum()
    if router_losses[0] is not None:
        result.router_loss = torch.stack([loss for loss in router_losses if loss is not None]).mean()
    return result


def _joined(parts: Sequence[torch.Tensor]) -> torch.Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))


def _rows(call: Call, strategy: Strategy) -> list[_FlatRow]:
    pack, lengths = call.pack, list(call.pack.lengths)
    if strategy.layout is Layout.ISOLATED:
        return _isolated_rows(call)
    if pack.sharing is not None and strategy.sharing and not call.routes:
        kept, source = on_device(pack.sharing.kept, call.device), pack.sharing.source
        segments = Segments(pack.sharing.queries, lengths, pack.sharing.source)
        tensors = {name: tensor.index_select(0, kept) for name, tensor in call.tensors.items()}
        return [(tensors, segments, lambda states: states.index_select(0, on_device(source, states.device)))]
    real = sum(call.output_lengths if call.traits.has_decoder else lengths)
    segments = Segments(lengths + _filler_segments(pack.filler, max(lengths)))
    return [(call.tensors, segments, lambda states: states[:real] if pack.filler else states)]


def _isolated_rows(call: Call) -> list[_FlatRow]:
    config, lengths = text_config(call.model), call.pack.lengths
    widths = call.inventory.cached(
        "widths", lambda: {size for weight in call.model.parameters() for size in weight.shape}
    )
    sizes = widths | {value for value in vars(config).values() if isinstance(value, int)} | {1, 3}
    capacity = min(ISOLATED_ROW, (call.traits.context or ISOLATED_ROW) - ISOLATED_MARGIN)
    rows, start = list[_FlatRow](), 0
    # Under FSDP2 every rank must call the backbone equally often.
    for members in [list(lengths)] if call.inventory.shards else pack_in_order(lengths, int, capacity):
        real = sum(members)
        filler = 0 if len(members) == 1 else unambiguous_length(real, sizes) - real
        index = on_device(np.r_[start : start + real, np.full(filler, start)], call.device)
        tensors = {name: tensor.index_select(0, index) for name, tensor in call.tensors.items()}
        segments = Segments(members + _filler_segments(filler, max(members)))
        rows.append((tensors, segments, lambda states, real=real: states[:real]))
        start += real
    return rows


def _filler_segments(filler: int, longest: int) -> list[int]:
    size = min(FILLER_SEGMENT, longest)
    return [size] * (filler // size) + [filler % size] * (filler % size > 0)


def _options(call: Call, strategy: Strategy) -> Options:
    return Options(
        isolated=strategy.layout is Layout.ISOLATED,
        restart_tables=call.traits.has_decoder or "position_ids" not in call.parameters,
        fused=strategy.fused,
        compiler=call.compiler,
    )


def _inputs(call: Call, tensors: dict[str, torch.Tensor]) -> dict[str, Any]:
    """With a mask present, transformers does not search position_ids for boundaries, which would stall a GPU."""
    row = {name: tensor[None] for name, tensor in tensors.items()}
    row["attention_mask"] = torch.ones_like(row["input_ids"])
    if call.routes and call.pack.filler:
        row["attention_mask"][:, sum(call.pack.lengths) :] = 0  # keeps filler out of the router's statistics
    if call.traits.has_decoder:
        row["decoder_input_ids"] = call.decoder_input_ids()[None]
        row["decoder_attention_mask"] = torch.ones_like(row["decoder_input_ids"])
    return call.arguments(**row)


def _classify(call: Call, split: Split, hidden: torch.Tensor) -> torch.Tensor:
    """Shows the head padded examples, so that it pools the token that it always pools."""
    lengths, pad_id = call.pack.lengths, getattr(text_config(call.model), "pad_token_id", None)
    groups = [[index] for index in range(len(lengths))] if pad_id is None else length_groups(lengths)
    blocks = Blocks(lengths, groups, call.device)
    ids = blocks.pad(call.tensors["input_ids"], padding_id(call.traits) if pad_id is None else pad_id)
    logits = [
        call.result(
            split.head(states, call.head_arguments(1) | call.arguments(input_ids=block_ids, attention_mask=mask.long()))
        )
        for states, block_ids, mask in zip(blocks.pad(hidden, 0.0), ids, blocks.masks, strict=True)
    ]
    return Blocks([1] * len(lengths), groups, call.device).flatten([block[:, None] for block in logits])
