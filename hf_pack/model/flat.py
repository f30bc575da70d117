"""Running a pack as flat rows."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from hf_pack.attention import interface as attention
from hf_pack.attention.segments import Segments
from hf_pack.core.example import Task
from hf_pack.core.pack import on_device
from hf_pack.core.row import padding_id
from hf_pack.model.call import Call, Encoded, Layout, Strategy
from hf_pack.model.head import Split
from hf_pack.model.inspection import text_config
from hf_pack.model.isolate import unambiguous_length
from hf_pack.model.padding import Blocks, length_groups
from hf_pack.model.patches import Patch, patched
from hf_pack.model.wiring import Options, Row, sides_of, wiring_of
from hf_pack.planning.stream import pack_in_order

FILLER_SEGMENT = 128  # filler is cut up, so that its attention costs next to nothing
ISOLATED_ROW = 1024  # a model in the isolated layout builds a mask for its whole row, so rows stay short
ISOLATED_MARGIN = 16  # room under the model's context for the filler that makes a row's length unambiguous


def run_flat(call: Call, strategy: Strategy) -> Encoded:
    attention.register()
    split = Split(call.inventory, call.forward) if strategy.split_head else None
    attended = attention.Attended()
    states, layers, router_losses = [], [], []
    wiring = wiring_of(call.inventory, _options(call, strategy))
    decoder_segments = Segments(call.pack.output_lengths) if call.traits.task is Task.SEQ2SEQ else None
    for tensors, segments, restore in _rows(call, strategy):
        patches = wiring.for_row(Row(sides_of(segments, decoder_segments), strategy.varlen, attended))
        with patched(wiring.whole(patches)):
            inputs = _inputs(call, tensors)
            if split is None:
                output = call.forward(**inputs)
                hidden = call.result(output)
            else:
                hidden, output = split.encode(inputs, whole_head=call.traits.task is Task.SEQUENCE)
        states.append(restore(hidden.squeeze(0)))
        if call.options.get("output_hidden_states"):
            layers.append([restore(layer.squeeze(0)) for layer in output["hidden_states"]])
        router_losses.append(call.router_loss(output))

    encoded = Encoded(_joined(states), attended=attended)
    encoded.layers = tuple(map(_joined, zip(*layers, strict=True))) if layers else None
    if router_losses[0] is not None:
        encoded.router_loss = torch.stack([loss for loss in router_losses if loss is not None]).mean()
    if split is not None:
        encoded.anchor, encoded.sharded = call.result(output), split.sharded
        if call.traits.task is Task.SEQUENCE:
            encoded.states = _classify(call, split, encoded.states)
        else:
            encoded.head = chunk_head(call, split, wiring.beside(split.stubbed, patches))
    return encoded


def chunk_head(call: Call, split: Split, patches: list[Patch]) -> Callable[[torch.Tensor], torch.Tensor]:
    def head(hidden: torch.Tensor) -> torch.Tensor:
        with patched(patches):
            return call.result(split.head(hidden[None], call.head_arguments(len(hidden)))).squeeze(0)

    return head


def _joined(parts: Any) -> torch.Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))


def _rows(
    call: Call, strategy: Strategy
) -> list[tuple[dict[str, torch.Tensor], Segments, Callable[..., torch.Tensor]]]:
    """Each row's tensors and boundaries, and the way back from its positions to the pack's."""
    pack, lengths = call.pack, list(call.pack.lengths)
    if strategy.layout is Layout.ISOLATED:
        return _isolated_rows(call)
    if pack.sharing is not None and strategy.sharing and not call.routes:
        kept, source = (on_device(index, call.device) for index in (pack.sharing.kept, pack.sharing.source))
        segments = Segments(pack.sharing.queries, lengths, pack.sharing.source)
        tensors = {name: tensor.index_select(0, kept) for name, tensor in call.tensors.items()}
        return [(tensors, segments, lambda states: states.index_select(0, source.to(states.device)))]
    real = sum(pack.output_lengths if call.traits.task is Task.SEQ2SEQ else lengths)
    segments = Segments(lengths + _filler_segments(pack.filler, max(lengths)))
    return [(call.tensors, segments, lambda states: states[:real] if pack.filler else states)]


def _isolated_rows(call: Call) -> list[Any]:
    config, lengths = text_config(call.model), call.pack.lengths
    widths = call.inventory.cached("widths", lambda: {size for own in call.model.parameters() for size in own.shape})
    sizes = widths | {value for value in vars(config).values() if isinstance(value, int)} | {1, 3}
    capacity = min(ISOLATED_ROW, (call.traits.context or ISOLATED_ROW) - ISOLATED_MARGIN)
    rows, start = [], 0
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
        restart_tables=call.traits.task is Task.SEQ2SEQ or "position_ids" not in call.parameters,
        shortcuts=strategy.shortcuts,
        compiler=call.compiler,
    )


def _inputs(call: Call, tensors: dict[str, torch.Tensor]) -> dict[str, Any]:
    """With a mask present, transformers does not search position_ids for boundaries, which would stall a GPU."""
    row = {name: tensor[None] for name, tensor in tensors.items()}
    row["attention_mask"] = torch.ones_like(row["input_ids"])
    if call.routes and call.pack.filler:
        row["attention_mask"][:, sum(call.pack.lengths) :] = 0  # keeps filler out of the router's statistics
    if call.traits.task is Task.SEQ2SEQ:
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
            split.head(states, call.head_arguments(1) | call.arguments(input_ids=own, attention_mask=mask.long()))
        )
        for states, own, mask in zip(blocks.pad(hidden, 0.0), ids, blocks.masks, strict=True)
    ]
    return Blocks([1] * len(lengths), groups, call.device).flatten([block[:, None] for block in logits])
