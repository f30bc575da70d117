"""Running a pack as padded blocks through the unmodified model, for models whose examples cannot be isolated."""

import numpy as np
import torch

from hf_pack.core.example import IGNORE, Task
from hf_pack.core.pack import on_device
from hf_pack.core.row import padding_id
from hf_pack.model.call import Call, Encoded, Layout, Strategy
from hf_pack.model.flat import chunk_head
from hf_pack.model.head import Split
from hf_pack.model.inspection import loss_and_logits
from hf_pack.model.padding import Blocks, length_groups


def run_padded(call: Call, strategy: Strategy) -> Encoded:
    pack, task = call.pack, call.traits.task
    own_loss = strategy.own_loss and call.labels is not None
    groups = _groups(call, strategy)
    inputs, outputs = (Blocks(lengths, groups, call.device) for lengths in (pack.lengths, pack.output_lengths))
    columns = {
        "input_ids": inputs.pad(call.tensors["input_ids"], padding_id(call.traits)),
        "attention_mask": [mask.long() for mask in inputs.masks],
    }
    if "token_type_ids" in call.tensors:
        columns["token_type_ids"] = inputs.pad(call.tensors["token_type_ids"], 0)
    if task is Task.SEQ2SEQ:
        columns["decoder_input_ids"] = outputs.pad(call.decoder_input_ids(), padding_id(call.traits))
    if own_loss and call.labels is not None:
        whole = task is Task.SEQUENCE
        labels = outputs.pad(call.labels if whole else call.labels[0], IGNORE)
        for block, group in zip(labels, groups, strict=True) if task is Task.CAUSAL else ():
            # The pack hides each first label; whether that is a target is for the model's own loss to say.
            firsts = [own[0] for at in group if (own := pack.examples[at].labels) is not None]
            block[:, 0] = on_device(np.array(firsts), call.device)
        columns["labels"] = [block[:, 0] for block in labels] if whole else labels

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
        states.append(hidden.reshape(len(group), 1, -1) if task is Task.SEQUENCE else hidden)
        if call.options.get("output_hidden_states"):
            layers.append(output["hidden_states"])
        if not own_loss and (router_loss := call.router_loss(output)) is not None:
            router_losses.append(router_loss * len(group) / len(pack))

    encoded = Encoded(outputs.flatten(states))
    encoded.layers = tuple(map(inputs.flatten, zip(*layers, strict=True))) if layers else None
    encoded.router_loss = torch.stack(router_losses).sum() if router_losses else None
    encoded.own_losses = Blocks([1] * len(pack), groups, call.device).flatten(losses) if losses else None
    if split is not None:
        encoded.head, encoded.anchor, encoded.sharded = chunk_head(call, split, []), call.result(output), split.sharded
    return encoded


def _groups(call: Call, strategy: Strategy) -> list[list[int]]:
    everything = list(range(len(call.pack.lengths)))
    if call.inventory.shards and strategy.layout is Layout.PADDED:  # every rank must call the model equally often
        return [everything]
    # A model's own loss may be a batch statistic: training keeps the batch whole, evaluation must not depend on it.
    if strategy.layout is Layout.SINGLE or (strategy.own_loss and not call.model.training):
        return [[index] for index in everything]
    return [everything] if strategy.own_loss else length_groups(call.pack.lengths)
