"""Running a pack by a strategy: as flat rows, or as padded blocks through the unmodified model."""

from collections.abc import Callable, Iterator, Sequence
from operator import itemgetter
from typing import NamedTuple

import numpy as np
import torch
from transformers.utils import ModelOutput

from hf_pack import attention
from hf_pack.attention.segments import Segments
from hf_pack.core.modes import running
from hf_pack.core.pack import on_device, pack_labels
from hf_pack.core.patches import patched
from hf_pack.model.head import Head, Split
from hf_pack.model.inputs import Call, Layout, Strategy, Tensors
from hf_pack.model.inspection import loss_and_logits, text_config
from hf_pack.model.mixers import unambiguous_length
from hf_pack.model.recompute import saving_patches, without_checkpointing
from hf_pack.model.routing import router_logits, routing_of
from hf_pack.model.states import Blocks, States, length_groups
from hf_pack.model.wiring import Options, Row, sides_of, thinned, wiring_of
from hf_pack.planning.sampler import pack_in_order

FILLER_SEGMENT = 128  # filler is cut up, so that its attention costs next to nothing
ISOLATED_ROW = 1024  # a model in the isolated layout builds a mask for its whole row, so rows stay short
ISOLATED_MARGIN = 16  # room under the model's context for the filler that makes a row's length unambiguous


class _FlatRow(NamedTuple):
    tensors: Tensors
    segments: Segments
    restore: Callable[[torch.Tensor], torch.Tensor]  # from its positions to the pack's
    kept: np.ndarray | None = None  # its positions in the pack, where prefixes are shared


@running()
def run(call: Call, strategy: Strategy) -> States:
    if strategy.layout.packed:
        return _run_flat(call, strategy)
    with patched(saving_patches(call.model, call.savings(strategy))):
        return _run_padded(call, strategy)


def _run_flat(call: Call, strategy: Strategy) -> States:
    attention.register()
    split = Split(call.inventory, call.forward) if strategy.split_head else None
    attended = attention.Attended()
    savings = call.savings(strategy)
    options = Options(
        isolated=strategy.layout is Layout.ISOLATED,
        restart_tables=not call.takes_positions,
        fused=strategy.fused,
        compiler=call.compiler,
    )
    wiring = wiring_of(call.inventory, options)
    decoder_segments = Segments(call.output_lengths) if call.traits.has_decoder else None
    thins = strategy.thins and call.pack.options.targets_only and call.compiler is None
    states, layers, routers, routings = [], [], [], []
    for tensors, segments, restore, kept in _rows(call, strategy):
        thin = thinned(call, segments.key_source, segments.row_lengths[0]) if thins else None
        patches = wiring.for_row(Row(sides_of(segments, decoder_segments), strategy.varlen, attended, thin, savings))
        pictures, seeing = call.pictures(call.pack.sequences, kept)
        with patched(wiring.whole(patches) + without_checkpointing(savings)), patched(seeing):
            hidden, output = _encode(call, split, call.row_arguments(tensors, segments, kept) | pictures)
        source = None if call.traits.pooled else segments.key_source
        states.append(restore(hidden.squeeze(0)) if source is None else hidden.squeeze(0))
        if call.options.get("output_hidden_states"):
            layers.append([restore(layer.squeeze(0)) for layer in output["hidden_states"]])
        if call.options.get("output_router_logits"):
            routers.append(list(map(restore, router_logits(output))))
        if (routing := routing_of(call.model, output)) is not None:
            routings.append(restore(routing))

    result = call.states(rows := _joined(states))
    if split is not None and call.traits.pooled:
        result.rows = call.parallel.tied(_classify(call, split, rows), call.result(output))
    elif split is not None:
        result.head = Head(split, call.head_arguments, wiring.beside(split.stubbed, patches), call.result(output))
    result.source = source
    result.attended = attended
    result.hidden_states = tuple(map(_joined, zip(*layers, strict=True))) or None
    result.router_logits = tuple(map(_joined, zip(*routers, strict=True))) if routers else None
    result.routing = _joined(routings) if routings else None
    return result


def _encode(call: Call, split: Split | None, arguments: dict[str, object]) -> tuple[torch.Tensor, ModelOutput]:
    """The hidden states if the head is set apart, and else the logits; and the model's output."""
    if split is not None:
        return split.encode(arguments, whole_head=call.traits.pooled)
    output = call.forward(**arguments)
    return call.result(output), output


def _joined(parts: Sequence[torch.Tensor]) -> torch.Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))


def _rows(call: Call, strategy: Strategy) -> list[_FlatRow]:
    pack, lengths = call.pack, list(call.pack.lengths)
    if strategy.layout is Layout.ISOLATED:
        return list(_isolated_rows(call))
    if pack.sharing is not None and strategy.sharing:
        kept, source, queries = pack.sharing
        segments = Segments(queries, lengths, source, np.arange(len(lengths)) if call.looks_ahead else None)
        return [
            _FlatRow(
                call.select(kept), segments, lambda rows: rows.index_select(0, on_device(source, rows.device)), kept
            )
        ]
    real = sum(call.output_lengths if call.traits.has_decoder else lengths)
    lengths += _filler_segments(pack.filler, max(lengths))
    segments = Segments(lengths, numbers=np.arange(len(lengths)) if call.looks_ahead else None)
    return [_FlatRow(call.tensors, segments, lambda rows: rows[:real] if pack.filler else rows)]


def _isolated_rows(call: Call) -> Iterator[_FlatRow]:
    model = call.model
    widths = call.inventory.cached("widths", lambda: {size for weight in model.parameters() for size in weight.shape})
    sizes = widths | {value for value in vars(text_config(model)).values() if isinstance(value, int)} | {1, 3}
    capacity = min(ISOLATED_ROW, (call.traits.context or ISOLATED_ROW) - ISOLATED_MARGIN)
    start = 0
    for members in call.parallel.calls(pack_in_order(call.pack.lengths, int, capacity)):
        real = sum(members)
        filler = 0 if len(members) == 1 else unambiguous_length(real, sizes) - real
        tensors = call.select(np.r_[start : start + real, np.full(filler, start)])
        yield _FlatRow(tensors, Segments(members + _filler_segments(filler, max(members))), itemgetter(slice(real)))
        start += real


def _filler_segments(filler: int, longest: int) -> list[int]:
    size = min(FILLER_SEGMENT, longest)
    return [min(size, filler - start) for start in range(0, filler, size)]


def _classify(call: Call, split: Split, hidden: torch.Tensor) -> torch.Tensor:
    """Shows the head padded examples, so that it pools the token that it always pools."""
    lengths = call.pack.lengths
    pad_id = getattr(text_config(call.model), "pad_token_id", None)
    groups = [[index] for index in range(len(lengths))] if pad_id is None else length_groups(lengths)
    inputs, outputs = (Blocks(rows, groups, call.device) for rows in (lengths, call.output_lengths))
    blocks = zip(inputs.pad(hidden, 0.0), call.padded(inputs, outputs, pad_id=pad_id), strict=True)
    results = [split.head(states, call.head_arguments(1) | call.arguments(**tensors)) for states, tensors in blocks]
    return outputs.flatten([call.result(output)[:, None] for output in results])


def _run_padded(call: Call, strategy: Strategy) -> States:
    pack, traits = call.pack, call.traits
    own_loss = strategy.own_loss and (traits.causal or len(pack.lengths) == len(pack)) and pack_labels(pack) is not None
    groups = _groups(call, strategy)
    inputs, outputs = (Blocks(lengths, groups, call.device) for lengths in (pack.lengths, call.output_lengths))
    split = Split(call.inventory, call.forward) if strategy.split_head else None
    states, layers, losses, routers, routings = [], [], [], [], []
    for group, tensors in zip(groups, call.padded(inputs, outputs, labelled=own_loss), strict=True):
        pictures, seeing = call.pictures([pack.sequences[at] for at in group])
        with patched(seeing):
            if own_loss:
                loss, hidden = loss_and_logits(output := call.forward(**call.arguments(**tensors), **pictures))
                losses.append(loss.expand(len(group), 1))
            else:
                hidden, output = _encode(call, split, call.arguments(**tensors) | pictures)
        states.append(hidden.reshape(len(group), 1, -1) if traits.pooled else hidden)
        if call.options.get("output_hidden_states"):
            layers.append(output["hidden_states"])
        if call.options.get("output_router_logits"):
            routers.append([layer.unflatten(0, (len(group), -1)) for layer in router_logits(output)])
        if not strategy.own_loss and (routing := routing_of(call.model, output)) is not None:
            routings.append(routing.unflatten(0, (len(group), -1)))

    head = None if split is None else Head(split, call.head_arguments, [], call.result(output))
    result = call.states(outputs.flatten(states), head)
    result.hidden_states = tuple(map(inputs.flatten, zip(*layers, strict=True))) or None
    result.router_logits = tuple(map(inputs.flatten, zip(*routers, strict=True))) if routers else None
    result.routing = inputs.flatten(routings) if routings else None
    result.model_losses = Blocks([1] * len(pack.lengths), groups, call.device).flatten(losses) if losses else None
    return result


def _groups(call: Call, strategy: Strategy) -> list[list[int]]:
    everything = list(range(len(call.pack.lengths)))
    alone = [[index] for index in everything]
    weighted = strategy.own_loss and np.ptp(call.pack.weights) > 0  # one mean cannot stand for unlike weights
    if weighted:
        call.parallel.allow_uneven_calls("weight_column makes a model with a loss of its own run one example at a time")
    if call.pack.options.padded:
        return [everything]
    if weighted or strategy.layout is Layout.SINGLE:
        return alone
    if not strategy.own_loss:
        return call.parallel.calls(length_groups(call.pack.lengths))
    # Such a loss may be a batch statistic: training keeps the batch whole, and evaluation must not depend on it.
    return [everything] if call.model.training else call.parallel.calls(alone)
