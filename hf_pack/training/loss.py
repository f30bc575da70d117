"""The mean loss over one pass's targets."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from transformers.modeling_outputs import CausalLMOutput

from hf_pack.example import IGNORE, Task
from hf_pack.modeling.forward import Request
from hf_pack.modeling.padding import padded
from hf_pack.pack import on_device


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

    `num_items_in_batch` is this pass's own count, so the result is its mean whether the function divides or averages.
    """
    pack, labels = inputs["pack"], inputs.get("labels")
    if pack.task is Task.CUSTOM:
        outputs = model(**inputs)
    else:  # an encoder-decoder needs its labels to make the decoder's inputs
        outputs = model(
            **{name: value for name, value in inputs.items() if name != "labels" or pack.task is Task.SEQ2SEQ}
        )
    if not pack.task.labels_whole_example:
        lengths, logits = pack.output_lengths, outputs["logits"][0]
        outputs = CausalLMOutput(logits=padded(logits, lengths, 0.0))
        labels = padded(
            on_device(np.concatenate([own.labels for own in pack.examples]), logits.device), lengths, IGNORE
        )
    return function(outputs, labels, num_items_in_batch=torch.tensor(max(pack.targets, 1))), outputs
