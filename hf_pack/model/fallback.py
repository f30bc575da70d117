"""Running a pack as padded blocks through the unmodified model, for models whose examples cannot be isolated."""

import numpy as np
import torch

from hf_pack.core.example import IGNORE
from hf_pack.core.pack import on_device
from hf_pack.core.row import pack_labels, padding_id
from hf_pack.model.call import Call, Layout, Strategy
from hf_pack.model.head import Head, Split
from hf_pack.model.inspection import loss_and_logits
from hf_pack.model.padding import Blocks, length_groups
from hf_pack.model.patches import override, patched
from hf_pack.model.recompute import run_saving, without_checkpointing
from hf_pack.model.states import States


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
            if pack.watched is not None and hidden.requires_grad:
                pack.watched.append(hidden)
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
    # A model's own loss may be a batch statistic: training keeps the batch whole, evaluation must not depend on it.
    if strategy.layout is Layout.SINGLE or weighted or (strategy.own_loss and not call.model.training):
        return [[index] for index in everything]
    return [everything] if strategy.own_loss else length_groups(call.pack.lengths)
