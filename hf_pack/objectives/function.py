"""The Trainer's `compute_loss_func` as an objective."""

from collections.abc import Callable

import numpy as np
import torch
from transformers.modeling_outputs import CausalLMOutput, SequenceClassifierOutput

from hf_pack.core.example import IGNORE, Example
from hf_pack.core.pack import on_device
from hf_pack.core.row import pack_labels
from hf_pack.core.traits import Traits
from hf_pack.model.padding import Blocks, length_groups
from hf_pack.model.states import States
from hf_pack.objectives.objective import Objective, Terms


class FunctionLoss(Objective):
    """The function gets what it gets unpacked: one padded row of logits and labels per example.

    `num_items_in_batch` counts those rows' own targets, so it returns their mean whether it divides or averages.
    """

    _mean_only = _teaches_text = True

    def __init__(self, function: Callable[..., torch.Tensor], traits: Traits) -> None:
        self.function, self._has_perplexity = function, not traits.classifies

    def count(self, example: Example) -> float:
        return example.targets

    def _terms(self, states: States) -> Terms:
        logits, pack, device = states.logits(), states.pack, states.device
        logits = logits.float() if torch.is_autocast_enabled(device.type) else logits  # as accelerate returns them
        with torch.autocast(device.type, enabled=False):
            if states.traits.pooled:
                labels = on_device(np.asarray(pack_labels(pack)), device)
                output = SequenceClassifierOutput(logits=logits)
                means = self.function(output, labels, num_items_in_batch=torch.tensor(pack.targets)).expand(len(pack))
            else:
                means = self._by_length(states, logits)
        return self._from_means(states, means)

    def _by_length(self, states: States, logits: torch.Tensor) -> torch.Tensor:
        """In groups that need little padding, unless the function has to see the batch whole."""
        examples, device = states.pack.examples, logits.device
        groups = length_groups(states.lengths) if states.pack.passes is None else [list(range(len(states.lengths)))]
        blocks = Blocks(states.lengths, groups, device)
        labels = on_device(np.concatenate([np.asarray(example.labels) for example in examples]), device)
        targets = [own.targets for example in examples for own in example.sequences.values() if own.labels is not None]
        means = []
        for group, rows, wanted in zip(groups, blocks.pad(logits, 0.0), blocks.pad(labels, IGNORE), strict=True):
            count = torch.tensor(sum(targets[member] for member in group))
            mean = (
                self.function(CausalLMOutput(logits=rows), wanted, num_items_in_batch=count)
                if count
                else rows[:0].sum()
            )
            means.append(mean.float().expand(len(group), 1))
        return Blocks([1] * len(targets), groups, device).flatten(means)
