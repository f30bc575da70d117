"""An objective applied to a batch: how the model is called, and whether the batch may be divided into passes."""

import sys
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn
from torch._subclasses.fake_tensor import is_fake
from torch.nn.parallel import DistributedDataParallel

from hf_pack.core.example import Example
from hf_pack.core.machine import gather
from hf_pack.core.modes import Patch, patched
from hf_pack.core.pack import Batch, Pack, Passes, on_device
from hf_pack.core.traits import Traits
from hf_pack.model.inspection import is_sharded, routes, unwrap
from hf_pack.model.runner import runners_in
from hf_pack.model.states import States, TokenStatesNeeded
from hf_pack.model.verification.gradients import raised
from hf_pack.objectives.distillation import Distillation
from hf_pack.objectives.objective import Objective, Terms, held_by, models_of, terms_of, weight_of
from hf_pack.objectives.preference import PairLoss
from hf_pack.objectives.usual import NoLoss
from hf_pack.training import trials
from hf_pack.training.forward import Request
from hf_pack.training.packer import Packer

T = TypeVar("T")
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
    edited: bool = False  # a hook on the model has been seen to change the loss
    _tried: bool = False
    _independent: bool = False  # a trial has shown that
    _pools_only: bool = True
    _backbone_divides: bool = True
    _keeps_state: bool = False  # the objective changes with each call, so their number matters
    _applied: bool = False

    @property
    def may_couple(self) -> bool:
        """Known before anything has run, so that which examples make a batch never depends on the card."""
        return self.override is not None or not self.objective._built_in

    @property
    def takes_means(self) -> bool:
        return self.override is not None or self.objective._mean_only

    def read(self, model: nn.Module, batch: Batch, read: Callable[[States], T]) -> tuple[T, Any]:
        """What `read` makes of the batch's states, and the model's output. The batch is on the device."""
        if not self.traits.takes_pack:
            outputs = model(**batch, pack_request=Request(read, unedited=self.override is None))
            return outputs["result"], outputs
        outputs = model(**batch)
        return read(self._module_states(batch, outputs, model.training)), outputs

    def compute(self, model: nn.Module, batch: Batch) -> tuple[torch.Tensor, Terms, Any]:
        """The objective's mean, as any hook on the model has left it; its terms; and the model's output."""
        self._applied = True
        terms, outputs = self.read(model, batch, partial(terms_of, self.objective))
        if not self.traits.takes_pack and output_is_hooked(model):
            self.edited |= outputs["loss"] is not terms.mean or (
                not terms.mean.is_inference() and terms.mean._version > 0
            )
        return terms.mean if self.traits.takes_pack else outputs["loss"], terms, outputs

    def mean(self, model: nn.Module, batch: Batch) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        """The weighted mean over one pass, and the weighted sum of each of the objective's metrics."""
        try:
            return self._mean(model, self.to_device(batch))
        except TokenStatesNeeded:
            self._pools_only, batch["pack"].passes = False, batch["pack"].passes._replace(pools_only=False)
        if isinstance(model, DistributedDataParallel):
            model.require_forward_param_sync = False  # the other ranks do not repeat their forward
        return self._mean(model, self.to_device(batch))

    def dry_run(self, model: nn.Module, batch: Batch) -> torch.Tensor:
        """The batch's summed loss, from a copy of the objective, so that any state of its own stays as it is."""
        objective = self.objective._for_dry_runs()
        if objective._user_written:
            with suppress(TypeError, RuntimeError):  # it holds something that cannot be copied
                objective = deepcopy(
                    objective, {id(part): part for part in (*models_of(objective), *model.parameters())}
                )
        with patched([Patch(self, "objective", objective)]):
            mean = self.mean(model, batch)[0]
        self._keeps_state |= not _same(held_by(objective), held_by(self.objective))
        return mean * (weight_of(objective, batch["pack"]) or 1)

    def try_passes(self, model: nn.Module, examples: list[Example], packer: Packer) -> None:
        """At start-up: whether a loss that gets whole batches can have its backbone run in passes."""
        if self.whole and self.override is None and not is_sharded(model):
            passes = Passes(1, self._pools_only)
            self._backbone_divides = not trials.notices_passes(
                model, partial(self.dry_run, model), examples, packer, passes
            )
            self.whole = self._backbone_divides or not self.assumed

    def passes(self, model: nn.Module, batch: Batch, packer: Packer, limit: int, training: bool = True) -> list[Batch]:
        """The calls that a batch takes. Under FSDP, every rank must ask."""
        foreign = self.may_couple or (training and _has_own_loss(model))  # evaluation gives that loss single examples
        passes = [batch] if self.whole else packer.passes(batch, limit, self.weighted and self.takes_means, not foreign)
        regroups = len(passes) > 1 or (self.objective._mean_only and len(batch["pack"]) > 1 and not self.traits.pooled)
        if foreign and not (self.whole or self._tried) and (any(gather(regroups)) if is_sharded(model) else regroups):
            self._try_dividing(model, batch["pack"], packer, limit)
        if not self.whole:
            batch["pack"].passes = None
            return passes
        if self.weighted and self.takes_means and not (self.traits.takes_pack and self.override is None):
            raise ValueError(COUPLED_WEIGHTS)
        batch["pack"].passes = Passes(limit if self._backbone_divides else sys.maxsize, self._pools_only and training)
        return [batch]

    def needs_batches(self, model: nn.Module) -> str | None:
        """Why the examples of different batches cannot share a pass, if that is known without a trial."""
        if self.whole:
            return "the loss sees each batch whole"
        if any(routes(runner.model) for runner in runners_in(model)):
            return "a router loss depends on the batch"
        # No trial can rule out what such a loss does with a rare class, or from a later step on.
        declared = self.traits.takes_pack and not self.assumed and self.override is None and self.function is None
        if self.edited or _has_own_loss(model) or (self.takes_means and not declared):
            return "the loss is a mean over a batch that the script or the model takes"
        return None

    def merges(self, model: nn.Module, examples: list[Example], packer: Packer, limit: int) -> bool:
        """Whether these examples of several batches may be regrouped freely. Under FSDP, every rank must ask."""
        if self.needs_batches(model):
            return False
        if not self.may_couple:
            return True
        enough = sum(1 for example in examples if self.objective.count(example)) > 1
        if not self._tried and (all(gather(enough)) if is_sharded(model) else enough):
            self._try_dividing(model, Pack(examples), packer, limit)
        return self._independent and not self.whole

    def reads_targets_only(self, model: nn.Module) -> bool:
        return not (self.may_couple or output_is_hooked(model))

    def stop_assuming(self, cause: str) -> bool:
        """For when whole batches do not work. Whether dividing them is worth a try."""
        if not (self.whole and self.assumed and not self._tried):
            return False
        self.whole = False
        warnings.warn(
            f"hf_pack: {cause}. Batches are divided, unless a trial shows that the loss couples them.", stacklevel=2
        )
        return True

    def _try_dividing(self, model: nn.Module, pack: Pack, packer: Packer, limit: int) -> None:
        model, self._tried = model.module if isinstance(model, DistributedDataParallel) else model, True
        examples = [example for example in pack.examples if self.objective.count(example)] or pack.examples
        passes = Passes(limit, pools_only=False) if self._backbone_divides else None
        try:
            self.whole = (
                trials.couples(model, partial(self.dry_run, model), examples, packer, passes) or self._keeps_state
            )
        except NoLoss:
            return
        except Exception as problem:
            if is_sharded(model):
                raise
            self.whole = True
            message = f"whether the loss couples the examples of a batch is unknown, as a trial {raised(problem)}"
            warnings.warn(f"hf_pack: {message}. Each batch is given to it whole.", stacklevel=2)
            return
        self._independent = not self.whole and len(examples) > 1
        if self.whole:
            warnings.warn("hf_pack: the loss couples the examples of a batch, so it is given each whole.", stacklevel=2)

    def _mean(self, model: nn.Module, batch: Batch) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        pack: Pack = batch["pack"]
        if self.override is not None and weight_of(self.objective, pack):  # a mean over nothing would be NaN
            self._applied = False
            mean = self.override(model, batch, sum(map(self.objective.count, pack.examples)))
            if self.chosen and not self._applied:
                raise ValueError("teacher= and objective= apply in super().compute_loss, which yours does not call.")
            return mean, {}
        mean, terms, _ = self.compute(model, batch)
        weights = pack.weights.astype(np.float32)
        return mean, {name: values @ on_device(weights, values.device) for name, values in terms.metrics.items()}

    @property
    def chosen(self) -> bool:
        """The user has asked for this objective."""
        return isinstance(self.objective, Distillation | PairLoss) or self.objective._user_written

    def _module_states(self, batch: Batch, outputs: Any, model_trains: bool) -> States:
        pack: Pack = batch["pack"]
        loss, logits = (outputs.get(name) if isinstance(outputs, Mapping) else None for name in ("loss", "logits"))
        if self.function is not None and not pack.dummy and (model_trains or "labels" in batch):
            loss = self.function(outputs, batch.get("labels"), num_items_in_batch=torch.tensor(len(pack)))
        if loss is not None and loss.shape != (len(pack),):
            if self.weighted and self.whole and self.override is None:
                raise ValueError(COUPLED_WEIGHTS)
            loss = loss.mean()
        others = (
            [logits]
            if logits is not None or not isinstance(outputs, Mapping)
            else [outputs[name] for name in outputs if name != "loss"]
        )
        rows = [value for value in others if isinstance(value, torch.Tensor) and value.shape[:1] == (len(pack),)]
        return replace(States.of(pack, self.traits, rows[0] if len(rows) == 1 else None), model_losses=loss)


def _same(after: list[Any], before: list[Any]) -> bool:
    def same(one: Any, other: Any) -> bool:
        if isinstance(one, torch.Tensor):
            return isinstance(other, torch.Tensor) and (one is other or is_fake(one) or torch.equal(one, other))
        return not isinstance(one, int | float) or one == other

    return len(after) == len(before) and all(map(same, after, before))


def output_is_hooked(model: nn.Module) -> bool:
    """By a forward hook on the model or on a wrapper round it, which can read its logits and change its loss."""
    inner = unwrap(model)
    for module in model.modules():
        if any(not getattr(hook, "__module__", "").startswith("torch.") for hook in module._forward_hooks.values()):
            return True
        if module is inner:
            break
    return False


def _has_own_loss(model: nn.Module) -> bool:
    return any(runner.last is not None and runner.last.strategy.own_loss for runner in runners_in(model))
