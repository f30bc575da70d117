"""What the logs say beside the loss. Speed is in real tokens, and leaves out the time of evaluating and saving.

JOINED The state of one call of `train()`.
"""

import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator

import torch
from torch import nn
from tqdm.auto import tqdm
from transformers import TrainerState

from hf_pack.core.machine import gather
from hf_pack.core.modes import patched
from hf_pack.core.pack import Batch
from hf_pack.data.source import Stream
from hf_pack.model.inspection import is_sharded
from hf_pack.model.parallel import forget_backward
from hf_pack.model.runner import runners_in, weakest
from hf_pack.model.verification.baseline import without_dropout
from hf_pack.objectives.preference import PairLoss
from hf_pack.training import resume, sizing, summary
from hf_pack.training.budget import Budget
from hf_pack.training.inputs import NO_TARGET, Inputs
from hf_pack.training.loaders import Lookahead, PackLoader, StreamBatches
from hf_pack.training.loss import Loss
from hf_pack.training.measuring import on_memory_plan, release_pinned_memory
from hf_pack.training.updates import Counts, Updates


class Meter:
    def __init__(self, has_metrics: bool) -> None:
        self.total, self._seconds = Counts(), 0.0
        self._logged, self._logged_seconds = Counts(), 0.0
        self._started: float | None = None
        self._has_metrics, self._sums, self._weight = has_metrics, dict[str, torch.Tensor](), 0.0

    def start(self) -> None:
        self._started = time.perf_counter()

    def cancel(self) -> None:
        self._started = None

    def stop(self, counts: Counts, metrics: list[dict[str, torch.Tensor]]) -> None:
        if self._started is not None:
            self._seconds += time.perf_counter() - self._started
            self.total, self._started = Counts.total([self.total, counts]), None
            self._weight += counts.weight
            for name, value in (pair for of_a_pass in metrics for pair in of_a_pass.items()):
                self._sums[name] = self._sums.get(name, 0) + value

    def recent_metrics(self) -> dict[str, float]:
        """The objective's, since the last time. Every rank must ask."""
        sums = Counter[str]()
        for of_a_rank in (
            gather({name: float(value) for name, value in self._sums.items()}) if self._has_metrics else ()
        ):
            sums.update(of_a_rank)
        weight, self._weight, self._sums = self._weight, 0.0, {}
        return {name: value / (weight or 1) for name, value in sums.items()}

    def recent_rate(self) -> float:
        tokens, seconds = self.total.tokens - self._logged.tokens, self._seconds - self._logged_seconds
        self._logged, self._logged_seconds = self.total, self._seconds
        return round(tokens / max(seconds, 1e-9), 1)

    def overall_rate(self) -> float:
        return round(self.total.tokens / max(self._seconds, 1e-9), 1)


ADVICE = "Start with them trainable, and freeze them in a callback's on_train_begin."


class Session:
    """Made once the model is wrapped and the optimizer exists, just before the first step."""

    def __init__(
        self,
        inputs: Inputs,
        loss: Loss,
        loader: PackLoader,
        *,
        model: nn.Module,
        wrapped: nn.Module,
        optimizer: torch.optim.Optimizer,
        backward: Callable[[torch.Tensor], None],
        state: TrainerState,
        steps: int,
        resumed: resume.Resumed,
        keeps_steps: bool,
    ) -> None:
        self._inputs, self._loss, self.loader = inputs, loss, loader
        self._model, self._wrapped, self._optimizer = model, wrapped, optimizer
        args, options = inputs.args, inputs.options
        resumed_tokens = None
        if resumed.folder:
            resumed_tokens = resume.check_order(resumed, loader, args.ignore_data_skip, bool(options.max_length))
        if resumed.folder and isinstance(loader.dataset, StreamBatches) and not args.ignore_data_skip:
            loader.dataset.resumed_batches = state.global_step * args.gradient_accumulation_steps
        self._awaits_targets = isinstance(loader.source, Stream) and not (
            state.global_step or loader.packer.schema.masks
        )

        quiet = isinstance(loss.objective, PairLoss) and not options.preference_dropout
        self._no_dropout = without_dropout(model) if quiet else []
        self._reduced = self._trainable()  # DDP all-reduces what was trainable when it wrapped the model
        for runner in runners_in(model):
            runner.forget()
        sizing.verify_in_place(model, loader, loss, args.device)
        budget = self._size_passes()
        self.report = weakest([runner.last for runner in runners_in(model) if runner.last is not None])
        if resumed_tokens and options.max_tokens_per_forward == "auto":  # dropout draws follow the passes
            budget.tokens = min(budget.tokens, resumed_tokens)
        sharded, how = is_sharded(model), loader.batching
        balance = how if how.balance and how.ranks > 1 else None
        recovers = options.recover_from_oom and not sharded
        self.updates = Updates(
            loader.packer, budget, loss, backward, recovers, options.skip_oom_examples, sharded, keeps_steps, balance
        )
        self.meter, self.lookahead = (
            Meter(has_metrics=loss.objective._has_metrics or not loss.objective._built_in),
            Lookahead(),
        )
        layers = (module for module in model.modules() if not isinstance(module, nn.Embedding))
        self.matmul_parameters = sum(parameter.numel() for layer in layers for parameter in layer.parameters(False))
        self.summary = ""
        if args.should_save or args.process_index == 0:
            unmerged = "training_step is overridden" if keeps_steps else loss.needs_batches(model)
            rate = (group := optimizer.param_groups[0]).get("initial_lr") or group.get("lr") or args.learning_rate
            self.summary = summary.summary(model, loader, loss, args, steps, budget, self.report, unmerged, float(rate))
            self.summary += f"\n  {'dropout':9}off for pairs; preference_dropout=True keeps it on" * bool(
                self._no_dropout
            )
            tqdm.write(self.summary)
            if options.preview:
                tqdm.write(summary.first_examples(loader, options.preview, inputs.tokenizer))

    def next_update(self, batches: Iterator[Batch], count: int) -> list[Batch]:
        self.meter.start()
        if not (window := self.lookahead.take(batches, count)):
            self.meter.cancel()
            return window
        self.updates.begin(window)
        if self._awaits_targets and not self.updates.counts.weight:
            raise ValueError(f"In the stream's first update: {NO_TARGET}")
        self._awaits_targets = False
        return window

    def step(self, model: nn.Module, batch: Batch, last: bool) -> torch.Tensor:
        if not self.updates.under_way and self._trainable() != self._planned_for:
            self._replan()
        with on_memory_plan(self._model, self.updates.budget.memory_plan), patched(self._no_dropout):
            loss = self.updates.run(model, batch, last)
        if last and loss.device.type != "cpu":  # the device is still working through the backward pass
            self.lookahead.fill(self._inputs.args.gradient_accumulation_steps)
        return loss

    def closing_figures(self, runtime: float) -> dict[str, float]:
        total, updates = self.meter.total, self.updates
        figures = {
            "train_samples_per_second": round(total.examples / max(runtime, 1e-9), 3),
            "train_tokens_per_second": self.meter.overall_rate(),
            "train_examples": total.examples,
            "train_tokens": total.tokens,
        }
        events = {"train_oom_recoveries": updates.budget.recoveries, "train_skipped_examples": updates.skipped_examples}
        self._inputs.warn_of_losses(self.loader.source, "training")
        return figures | {name: count for name, count in events.items() if count}

    def _replan(self) -> None:
        """An encoder that unfreezes needs far more memory from then on."""
        args, sharded = self._inputs.args, self.updates.sharded
        changes = {now for now, then in zip(self._trainable(), self._reduced, strict=False) if now != then}
        if True in changes and args.world_size > 1 and not sharded:
            raise ValueError(
                f"Parameters were unfrozen that DDP does not know, so the ranks would drift apart. {ADVICE}"
            )
        if False in changes and not getattr(self._wrapped, "find_unused_parameters", True):
            raise ValueError("Parameters were frozen that DDP waits for. Set ddp_find_unused_parameters=True.")
        optimised = {parameter for group in self._optimizer.param_groups for parameter in group["params"]}
        if not sharded and any(p.requires_grad and p not in optimised for p in self._model.parameters()):
            message = "parameters were unfrozen that the optimizer does not hold, so they will not be trained."
            warnings.warn(f"hf_pack: {message} {ADVICE}", stacklevel=2)
        if sharded:  # a trial's gradients could not be kept apart from this update's
            self._planned_for = self._trainable()
            return
        before, after = self.updates.budget, self._size_passes()
        if after.tokens != before.tokens and args.process_index == 0:
            passes = f"passes are now up to {after.tokens:,} tokens ({after.basis})"
            tqdm.write(f"hf_pack: the trainable parameters changed; {passes}")
        before.tokens, before.basis, before.memory_plan = after.tokens, after.basis, after.memory_plan

    def _trainable(self) -> list[bool]:
        return [parameter.requires_grad for parameter in self._model.parameters()]

    def _size_passes(self) -> Budget:
        self._planned_for, inputs = self._trainable(), self._inputs
        release_pinned_memory()
        with patched(self._no_dropout):
            budget = sizing.size_passes(
                self._model, self._optimizer, self.loader, inputs.options, self._loss, inputs.args.device
            )
        release_pinned_memory()
        forget_backward(self._wrapped)
        return budget
