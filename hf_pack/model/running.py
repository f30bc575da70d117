"""Running a pack as flat rows.

JOINED Running a pack as padded blocks through the unmodified model, for models whose examples cannot be isolated.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from hf_pack.attention import interface as attention
from hf_pack.attention.segments import Segments
from hf_pack.core.example import IGNORE
from hf_pack.core.modes import override, patched
from hf_pack.core.pack import on_device, pack_labels, padding_id
from hf_pack.model.head import Head, Split
from hf_pack.model.inputs import Call, Layout, Strategy
from hf_pack.model.inspection import loss_and_logits, text_config
from hf_pack.model.mixers import unambiguous_length
from hf_pack.model.recompute import run_saving, without_checkpointing
from hf_pack.model.states import Blocks, States, length_groups
from hf_pack.model.wiring import Options, Row, sides_of, thinned, wiring_of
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
        thins = strategy.thins and call.pack.options.targets_only and call.compiler is None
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


def run_padded(call: Call, strategy: Strategy) -> States:
    savings = call.savings(strategy)
    saving = [override(layer, run_saving, layer, own, call.model, []) for layer, own in savings.items()]
    with patched(saving + without_checkpointing(savings)):
        return _run(call, strategy)


def _run(call: Call, strategy: Strategy) -> States:
    pack, traits = call.pack, call.traits
    own_loss = strategy.own_loss and (traits.causal or len(pack.lengths) == len(pack)) and pack_labels(pack) is not None
    groups = _groups(call, strategy)
    inputs, outputs = (Blocks(lengths, groups, call.device) for lengths in (pack.lengths, call.output_lengths))
    columns = {
        "input_ids": inputs.pad(call.tensors["input_ids"], padding_id(traits)),
        "attention_mask": [mask.long() for mask in inputs.masks],
    }
    if "token_type_ids" in call.tensors:
        columns["token_type_ids"] = inputs.pad(call.tensors["token_type_ids"], 0)
    if traits.has_decoder:
        columns["decoder_input_ids"] = outputs.pad(call.decoder_input_ids(), padding_id(traits))
    if own_loss:  # as the dataset has them: whether a first label is a target is for that loss to say
        given = [np.asarray(example.labels) for example in pack.examples]
        labels = outputs.pad(
            on_device(np.stack(given) if traits.pooled else np.concatenate(given), call.device), IGNORE
        )
        columns["labels"] = [block[:, 0] for block in labels] if traits.pooled else labels

    split = Split(call.inventory, call.forward) if strategy.split_head else None
    states, layers, losses, router_losses = [], [], [], []
    for number, group in enumerate(groups):
        arguments = call.arguments(**{name: blocks[number] for name, blocks in columns.items()})
        if split is not None:
            hidden, output = split.encode(arguments)
        elif own_loss:
            loss, hidden = loss_and_logits(output := call.forward(**arguments))
            losses.append(loss.expand(len(group), 1))
        else:
            hidden = call.result(output := call.forward(**arguments))
        states.append(hidden.reshape(len(group), 1, -1) if traits.pooled else hidden)
        if call.options.get("output_hidden_states"):
            layers.append(output["hidden_states"])
        if not own_loss and (router_loss := call.router_loss(output)) is not None:
            router_losses.append(router_loss * len(group) / len(pack.lengths))

    head = None if split is None else Head(split, call.head_arguments, [], call.result(output))
    result = call.states(outputs.flatten(states), head)
    result.hidden_states = tuple(map(inputs.flatten, zip(*layers, strict=True))) or None
    result.router_loss = torch.stack(router_losses).sum() if router_losses else None
    result.model_losses = Blocks([1] * len(pack.lengths), groups, call.device).flatten(losses) if losses else None
    return result


def _groups(call: Call, strategy: Strategy) -> list[list[int]]:
    everything = list(range(len(call.pack.lengths)))
    weighted = strategy.own_loss and np.ptp(call.pack.weights) > 0  # one mean cannot stand for unlike weights
    if call.inventory.shards and strategy.layout is Layout.PADDED:  # every rank must call the model equally often
        if weighted:
            raise ValueError("Under FSDP, weight_column cannot be applied to a model's own loss. Use DDP.")
        return [everything]
    if call.pack.options.padded:
        return [everything]
    # A model's own loss may be a batch statistic: training keeps the batch whole, evaluation must not depend on it.
    if strategy.layout is Layout.SINGLE or weighted or (strategy.own_loss and not call.model.training):
        return [[index] for index in everything]
    return [everything] if strategy.own_loss else length_groups(call.pack.lengths)
