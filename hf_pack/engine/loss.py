"""The mean loss over one pass's targets."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from transformers.modeling_outputs import CausalLMOutput

from hf_pack.core.example import IGNORE, Task
from hf_pack.core.pack import on_device
from hf_pack.model.forward import Request
from hf_pack.model.padding import Blocks, length_groups


def model_loss(model: Any, inputs: Mapping[str, Any], request: Request) -> tuple[torch.Tensor, Any]:
    if inputs["pack"].task is not Task.CUSTOM:
        outputs = model(**inputs, pack_request=request)
        return outputs["loss"], outputs
    outputs = model(**inputs)
    if not isinstance(outputs, Mapping) or outputs.get("loss") is None:
        raise ValueError("A module that takes `pack` must return a dict whose 'loss' is the mean over the examples.")
    return outputs["loss"].mean(), outputs


def function_loss(function: Callable[..., Any], model: Any, inputs: Mapping[str, Any]) -> tuple[torch.Tensor, Any]:
    """A user's `compute_loss_func`, given what it gets unpacked: one padded row of logits and labels per example.

    `num_items_in_batch` counts the rows' own targets, so it returns their mean whether it divides or averages.
    """
    pack, labels = inputs["pack"], inputs.get("labels")
    outputs = model(**{name: value for name, value in inputs.items() if name != "labels" or pack.task is Task.CUSTOM})
    if pack.task.labels_whole_example:
        return function(outputs, labels, num_items_in_batch=torch.tensor(max(pack.targets, 1))), outputs
    logits, groups = outputs["logits"][0], length_groups(pack.output_lengths)  # in groups, to keep the padding small
    blocks = Blocks(pack.output_lengths, groups, logits.device)
    labels = on_device(np.concatenate([own.labels for own in pack.examples]), logits.device)
    total = 0.0 * logits[0, 0]
    for group, own_logits, own_labels in zip(groups, blocks.pad(logits, 0.0), blocks.pad(labels, IGNORE), strict=True):
        if count := sum(pack.examples[member].targets(pack.task) for member in group):
            mean = function(CausalLMOutput(logits=own_logits), own_labels, num_items_in_batch=torch.tensor(count))
            total = total + mean * count
    return total / max(pack.targets, 1), outputs
