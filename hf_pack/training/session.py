"""The state of one call of `train()`: its passes, the update under way, and what the logs say beside the loss.

The stock optimizer holds only what is trainable when it is made, so a session also follows parameters that unfreeze.
"""

import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any

import torch
from peft import PeftModel
from torch import nn
from tqdm.auto import tqdm

from hf_pack.core.machine import gather
from hf_pack.core.pack import Batch
from hf_pack.core.patches import patched
from hf_pack.core.progress import CHECKING, progress
from hf_pack.data.source import Stream
from hf_pack.model.inspection import size_of
from hf_pack.model.parallel import Backward
from hf_pack.model.runner import runners_in, weakest
from hf_pack.model.verification.baseline import without_dropout
from hf_pack.training import sizing, summary
from hf_pack.training.budget import Budget
from hf_pack.training.inputs import NO_TARGET, Inputs
from hf_pack.training.loaders import PackLoader, StreamBatches
from hf_pack.training.loss import Loss, Metrics
from hf_pack.training.measuring import release_pinned_memory
from hf_pack.training.updates import Counts, PassRunner, Update, UpdateOptions

UNFROZEN = "hf_pack_unfrozen"  # in a parameter group, and so in checkpoints: the names added, and whether they train


class Meter:
    """Speed is in real tokens, and leaves out the time of evaluating and saving."""

    def __init__(self) -> None:
        self.total, self._seconds = Counts(), 0.0
        self._logged, self._logged_seconds = Counts(), 0.0
        self._started, self.is_running = 0.0, False
        self._sums, self._weight = dict[str, torch.Tensor](), 0.0

    def start(self) -> None:
        self._started, self.is_running = time.perf_counter(), True

    def stop(self, counts: Counts, metrics: list[Metrics]) -> None:
        self._seconds += time.perf_counter() - self._started
        self.total, self.is_running = Counts.total([self.total, counts]), False
        self._weight += counts.weight
        for name, value in (pair for of_a_pass in metrics for pair in of_a_pass.items()):
            self._sums[name] = self._sums.get(name, 0) + value

    def recent_metrics(self) -> dict[str, float]:
        """The objective's, since the last time. Every rank must ask."""
        sums = Counter[str]()
        for of_a_rank in gather({name: float(value) for name, value in self._sums.items()}):
            sums.update(of_a_rank)
        weight, self._weight, self._sums = self._weight, 0.0, {}
        return {name: value / (weight or 1) for name, value in sums.items()}

    def recent_rate(self) -> float:
        tokens, seconds = self.total.tokens - self._logged.tokens, self._seconds - self._logged_seconds
        self._logged, self._logged_seconds = self.total, self._seconds
        return round(tokens / max(seconds, 1e-9), 1)

    def overall_rate(self) -> float:
        return round(self.total.tokens / max(self._seconds, 1e-9), 1)


class Session:
    """Made once the model is wrapped and the optimizer exists, just before the first step.

    It prints the summary's first part before it verifies the model.
    `adopt` gives the optimizer the parameters that have become trainable.
    """

    update: Update  # the one under way
    in_step = False

    def __init__(
        self,
        inputs: Inputs,
        loss: Loss,
        loader: PackLoader,
        *,
        wrapped: nn.Module,
        optimizer: torch.optim.Optimizer,
        adopt: Callable[[], None],
        backward: Backward,
        keeps_steps: bool,
        steps: int,
    ) -> None:
        self._inputs, self._loss, self.loader = inputs, loss, loader
        self._optimizer, self._adopt = optimizer, adopt
        model, packer, batching = loss.model, loader.packer, loader.batching
        runners, dropout = runners_in(model), without_dropout(model)
        self._no_dropout = [] if loss.objective._with_dropout else dropout
        for runner in runners:
            runner.forget()
        self.summary = ""
        self._say(partial(summary.of_the_run, loader, loss, inputs.args, steps=steps, optimizer=optimizer))
        with progress(CHECKING, quiet=inputs.args.disable_tqdm):
            sizing.verify_in_place(loss, packer, loader.source, inputs.args.device)
        self.report = weakest([runner.last for runner in runners if runner.last is not None])
        # One draw of dropout for a shared prefix serves a sum over targets, but not a loss that compares sequences.
        if dropout and not self._no_dropout and not (loss.objective._sums_targets and loss.rules().all_ours):
            packer.inputs_vary = True
        self.passes = PassRunner(wrapped, packer, loss, self._size_passes(), inputs.options.recover_from_oom)
        self.passes.parallel.forget_backward()
        balance = batching if batching.balance and batching.ranks > 1 else None
        self._options = UpdateOptions(backward, inputs.options.skip_oom_examples, keeps_steps, balance)
        self.meter = Meter()
        layers = (module for module in model.modules() if not isinstance(module, nn.Embedding))
        self.matmul_parameters = sum(size_of(parameter) for layer in layers for parameter in layer.parameters(False))
        self._awaits_targets = isinstance(loader.source, Stream) and not packer.schema.masks
        self._skipped_examples = 0

    def resume(self, step: int, tokens_per_forward: int | None) -> None:
        """From a checkpoint at `step`, whose passes had that size."""
        args, budget, self._awaits_targets = self._inputs.args, self.passes.budget, False
        if isinstance(self.loader.dataset, StreamBatches) and not args.ignore_data_skip:
            self.loader.dataset.resumed_batches = step * args.gradient_accumulation_steps
        if tokens_per_forward and self._inputs.options.max_tokens_per_forward == "auto":
            budget.tokens = min(budget.tokens, tokens_per_forward)  # the draws of dropout follow the passes

    def finish_summary(self) -> None:
        ways = {"keeps_steps": self._options.keeps_steps, "without_dropout": bool(self._no_dropout)}
        self._say(partial(summary.of_the_passes, self.loader, self.passes, self._inputs.args, self.report, **ways))
        if (count := self._inputs.options.preview) and self.summary:
            tqdm.write(summary.first_examples(self.loader, count, self._inputs.tokenizer))

    def next_update(self, batches: Iterator[Batch], count: int) -> list[Batch]:
        self.meter.start()
        if not (micro_batches := list(islice(batches, count))):
            self.meter.is_running = False
            return []
        self.update = Update(self.passes, micro_batches, self._options)
        if self._awaits_targets and not self.update.counts.weight:
            raise ValueError(f"In the stream's first update: {NO_TARGET}")
        self._awaits_targets = False
        return micro_batches

    def step(self, model: nn.Module, batch: Batch, last: bool) -> torch.Tensor:
        self.in_step = True
        if not self.update.started and self._trainable() != self._planned_for:
            self._follow_parameters()
        with patched(self._no_dropout):
            loss = self.update.run(model, batch, last)
        self.in_step = False
        self._skipped_examples += self.update.skipped_examples
        return loss

    def end_update(self) -> None:
        if self.meter.is_running:
            self.meter.stop(self.update.counts, self.update.metrics)

    def closing_figures(self, runtime: float) -> dict[str, float]:
        total = self.meter.total
        figures = {
            "train_samples_per_second": round(total.examples / max(runtime, 1e-9), 3),
            "train_tokens_per_second": self.meter.overall_rate(),
            "train_examples": total.examples,
            "train_tokens": total.tokens,
        }
        events = {
            "train_oom_recoveries": self.passes.budget.recoveries,
            "train_skipped_examples": self._skipped_examples,
        }
        self._inputs.warn_of_losses(self.loader.source, "training")
        return figures | {name: count for name, count in events.items() if count}

    def _say(self, part: Callable[[], str]) -> None:
        if self._inputs.args.should_save or self._inputs.args.process_index == 0:
            tqdm.write(text := part())
            self.summary = f"{self.summary}\n{text}".lstrip()

    def _follow_parameters(self) -> None:
        """An encoder that unfreezes is trained from then on, and needs far more memory."""
        parallel, budget = self.passes.parallel, self.passes.budget
        parallel.check_frozen()
        parallel.reshard()
        self._adopt()
        if not parallel.can_retry:  # the gradients of a measured pass could not be kept apart from this update's
            self._planned_for = self._trainable()
            return
        sized = self._size_passes()
        parallel.forget_backward()
        if sized.tokens != budget.tokens and self._inputs.args.process_index == 0:
            passes = f"passes are now up to {sized.tokens:,} tokens ({sized.basis})"
            tqdm.write(f"hf_pack: the trainable parameters changed; {passes}")
        budget.tokens, budget.basis, budget.memory_plan = sized.tokens, sized.basis, sized.memory_plan

    def _trainable(self) -> list[bool]:
        return [parameter.requires_grad for parameter in self._loss.model.parameters()]

    def _size_passes(self) -> Budget:
        self._planned_for, inputs = self._trainable(), self._inputs
        release_pinned_memory()
        with patched(self._no_dropout), progress("Finding how much fits in memory", quiet=inputs.args.disable_tqdm):
            budget = sizing.size_passes(self._loss, self._optimizer, self.loader, inputs.options, inputs.args.device)
        release_pinned_memory()
        return budget


def adopt_unfrozen(optimizer: torch.optim.Optimizer, model: nn.Module, decayed: list[str]) -> None:
    """`optimizer` has the stock groups, with weight decay and without. `decayed` are the names of the first kind."""
    weights, held = dict(model.named_parameters()), _held_by(optimizer)
    new = [name for name, weight in weights.items() if weight.requires_grad and weight not in held]
    for name in new:
        if isinstance(model, PeftModel) and not set(name.split(".")) & set(model.peft_config):
            raise ValueError(
                f"{name} was unfrozen, but an adapter is saved without it. Name its module in modules_to_save, and "
                "freeze that for as long as you like."
            )
    for group, decays in zip(optimizer.param_groups, (True, False), strict=True):
        added = [name for name in new if (name in decayed) is decays]
        group["params"] += [weights[name] for name in added]
        if names := [*group.get(UNFROZEN, ()), *added]:
            group[UNFROZEN] = {name: weights[name].requires_grad for name in names}


def warn_of_unfrozen(optimizer: torch.optim.Optimizer, model: nn.Module) -> None:
    """For an optimizer of the user's, whose groups are theirs to fill."""
    if not _held_by(optimizer).issuperset(weight for weight in model.parameters() if weight.requires_grad):
        warnings.warn(
            "hf_pack: some trainable parameters are not in your optimizer, so they will not be trained. Add them with "
            "optimizer.add_param_group.",
            stacklevel=2,
        )


def restoring_unfrozen(model: nn.Module) -> Callable[[torch.optim.Optimizer, dict[str, Any]], None]:
    """A hook for before a checkpoint's state is loaded: the groups get the members that they had then."""

    def restore(optimizer: torch.optim.Optimizer, state: dict[str, Any]) -> None:
        weights = dict(model.named_parameters())
        for group, saved in zip(optimizer.param_groups, state["param_groups"], strict=False):
            late = [weights[name].requires_grad_(trains) for name, trains in saved.get(UNFROZEN, {}).items()]
            known = set(late)
            group["params"][:] = [weight for weight in group["params"] if weight not in known] + late

    return restore


def _held_by(optimizer: torch.optim.Optimizer) -> set[torch.Tensor]:
    return {weight for group in optimizer.param_groups for weight in group["params"]}
