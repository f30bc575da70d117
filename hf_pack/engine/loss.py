"""An objective applied to a batch: how the model is called, and whether the batch may be divided into passes."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from hf_pack.core.pack import Batch, Pack, Passes, on_device
from hf_pack.core.ranks import gather
from hf_pack.core.traits import Traits
from hf_pack.engine.forward import Request
from hf_pack.engine.packer import Packer
from hf_pack.model.inspection import evaluating
from hf_pack.model.inventory import is_sharded
from hf_pack.model.patches import patched
from hf_pack.model.runner import runners_in
from hf_pack.model.states import States, TokenStatesNeeded
from hf_pack.model.verification.learning import without_chance
from hf_pack.objectives.objective import Objective, terms_of, weight_of

T = TypeVar("T")
TRIED_EXAMPLES = 6
SMALLEST_COUPLING = 2e-5  # relative to the loss; in half precision it has to stand out from rounding as well
COUPLED_WEIGHTS = (
    "weight_column cannot be applied to one mean over a batch that has to stay whole. Return a loss per example, from "
    "the module or from an Objective; or, if a module's examples do not affect each other, set its attribute "
    "couples_examples = False."
)


@dataclass
class Loss:
    objective: Objective
    traits: Traits
    to_device: Callable[[Batch], Batch]
    override: Callable[[nn.Module, Batch, float], torch.Tensor] | None = None  # a subclass's `compute_loss`
    function: Callable[..., torch.Tensor] | None = None  # `compute_loss_func`, where the model is a custom module
    weighted: bool = False
    whole: bool = False  # the loss sees each batch whole, and only the backbone runs in passes
    assumed: bool = False  # that is only a precaution: nobody has said that the examples are coupled
    _tried: bool = False
    _pools_only: bool = True

    @property
    def may_couple(self) -> bool:
        """Known before anything has run, so that which examples make a batch never depends on the card."""
        return self.override is not None or not self.objective._built_in

    def read(self, model: nn.Module, batch: Batch, read: Callable[[States], T]) -> tuple[T, Any]:
        """What `read` makes of the batch's states, and the model's output. The batch is on the device."""
        if not self.traits.takes_pack:
            outputs = model(**batch, pack_request=Request(read, unedited=self.override is None))
            return outputs["result"], outputs
        outputs = model(**batch)
        return read(self._module_states(batch, outputs)), outputs

    def mean(self, model: nn.Module, batch: Batch) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        """The weighted mean over one pass, and the weighted sum of each of the objective's metrics."""
        try:
            return self._mean(model, self.to_device(batch))
        except TokenStatesNeeded:
            self._pools_only, batch["pack"].passes = False, batch["pack"].passes._replace(pools_only=False)
        if isinstance(model, DistributedDataParallel):
            model.require_forward_param_sync = False  # the other ranks do not repeat their forward
        return self._mean(model, self.to_device(batch))

    def passes(self, model: nn.Module, batch: Batch, packer: Packer, limit: int, training: bool = True) -> list[Batch]:
        """The calls that a batch takes. Under FSDP, every rank must ask."""
        foreign = self.may_couple or (training and _has_own_loss(model))  # evaluation gives that loss single examples
        passes = [batch] if self.whole else packer.passes(batch, limit, self.weighted and self.takes_means)
        regroups = len(passes) > 1 or (self.objective._mean_only and len(batch["pack"]) > 1 and not self.traits.pooled)
        if foreign and not (self.whole or self._tried) and (any(gather(regroups)) if is_sharded(model) else regroups):
            self._tried, self.whole = True, self._couples(model, batch["pack"], packer, limit)
            if self.whole:
                warnings.warn(
                    "hf_pack: the loss couples the examples of a batch, so it is given each whole.", stacklevel=2
                )
        if not self.whole:
            batch["pack"].passes = None
            return passes
        if self.weighted and self.takes_means and not (self.traits.takes_pack and self.override is None):
            raise ValueError(COUPLED_WEIGHTS)
        batch["pack"].passes = Passes(limit, self._pools_only and training)
        return [batch]

    def stop_assuming(self) -> bool:
        """For when a whole batch does not fit. Whether dividing it is worth a try."""
        if not (self.whole and self.assumed and not self._tried):
            return False
        self.whole = False
        message = "a whole batch does not fit in memory. It is divided, unless a trial shows that the loss couples it."
        warnings.warn(f"hf_pack: {message}", stacklevel=2)
        return True

    @property
    def takes_means(self) -> bool:
        return self.override is not None or self.objective._mean_only

    def _mean(self, model: nn.Module, batch: Batch) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        pack: Pack = batch["pack"]
        if self.override is not None and weight_of(self.objective, pack):  # a mean over nothing would be NaN
            return self.override(model, batch, sum(map(self.objective.count, pack.examples))), {}
        terms, _ = self.read(model, batch, partial(terms_of, self.objective))
        weights = pack.weights.astype(np.float32)
        return terms.mean, {name: values @ on_device(weights, values.device) for name, values in terms.metrics.items()}

    def _module_states(self, batch: Batch, outputs: Any) -> States:
        pack: Pack = batch["pack"]
        loss, logits = (outputs.get(name) if isinstance(outputs, Mapping) else None for name in ("loss", "logits"))
        if self.function is not None and not pack.weightless and (torch.is_grad_enabled() or "labels" in batch):
            loss = self.function(outputs, batch.get("labels"), num_items_in_batch=torch.tensor(len(pack)))
        if loss is None and torch.is_grad_enabled() and not (pack.weightless and logits is not None):
            raise ValueError(
                "A module that takes `pack` must return a dict whose 'loss' is the mean over the examples."
            )
        if loss is not None and loss.shape != (len(pack),):
            if self.weighted and self.whole and self.override is None:
                raise ValueError(COUPLED_WEIGHTS)
            loss = loss.mean()
        has_rows = isinstance(logits, torch.Tensor) and logits.shape[:1] == (len(pack),)
        return replace(States.of(pack, self.traits, logits if has_rows else None), model_losses=loss)

    def _couples(self, model: nn.Module, pack: Pack, packer: Packer, limit: int) -> bool:
        """Whether a few examples have another loss together than alone. Nothing of the run is disturbed."""
        model = model.module if isinstance(model, DistributedDataParallel) else model
        sharded = is_sharded(model)
        examples = sorted(
            (replace(example, weight=1.0) for example in pack.examples), key=lambda example: example.tokens
        )
        examples = [example for example in examples if self.objective.count(example)][:TRIED_EXAMPLES] or examples[:1]
        if sharded:  # every rank must make the same number of calls
            examples = (examples * TRIED_EXAMPLES)[:TRIED_EXAMPLES]
        batches = [packer.batch(members) for members in (examples, *([example] for example in examples))]
        batches[0]["pack"].passes = Passes(limit, pools_only=False)
        with evaluating(model, next(model.parameters()).device), patched(without_chance(model)):
            together, *alone = (
                float(self.mean(model, batch)[0]) * weight_of(self.objective, batch["pack"]) for batch in batches
            )
        rounding = max((runner.last.tolerance / 10 for runner in runners_in(model) if runner.last), default=0.0)
        couples = not abs(together - sum(alone)) <= max(SMALLEST_COUPLING, rounding) * sum(map(abs, alone))
        return any(gather(couples)) if sharded else couples


def _has_own_loss(model: nn.Module) -> bool:
    return any(runner.last is not None and runner.last.strategy.own_loss for runner in runners_in(model))
