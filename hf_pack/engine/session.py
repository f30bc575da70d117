"""The state of one call of `train()`."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from tqdm.auto import tqdm

from hf_pack.core.example import Task
from hf_pack.core.pack import Batch
from hf_pack.data.source import Stream
from hf_pack.engine import resume, sizing, summary
from hf_pack.engine.inputs import NO_TARGET, Inputs
from hf_pack.engine.loaders import PackLoader, StreamBatches
from hf_pack.engine.lookahead import Lookahead
from hf_pack.engine.memory.budget import Budget
from hf_pack.engine.meter import Meter
from hf_pack.engine.reduction import forget_backward
from hf_pack.engine.updates import Updates
from hf_pack.model.inventory import is_sharded

ADVICE = "Start with them trainable, and freeze them in a callback's on_train_begin."


class Session:
    """Made once the model is wrapped and the optimizer exists, just before the first step."""

    def __init__(
        self,
        trainer: Any,
        inputs: Inputs,
        mean_loss: Callable[[Any, Batch], torch.Tensor],
        loader: PackLoader,
        steps: int,
        checkpoint: str | None,
    ) -> None:
        self._trainer, self._inputs, self._mean_loss, self.loader = trainer, inputs, mean_loss, loader
        args, options, model = trainer.args, inputs.options, trainer.model
        resumed_tokens = resume.check_state(Path(checkpoint), loader, args.ignore_data_skip) if checkpoint else None
        if checkpoint and isinstance(loader.dataset, StreamBatches) and not args.ignore_data_skip:
            loader.dataset.resumed_batches = trainer.state.global_step * args.gradient_accumulation_steps

        self._reduced = self._trainable()  # DDP all-reduces what was trainable when it wrapped the model
        self.report = sizing.verified(model, loader, trainer._prepare_inputs, args.device)
        if args.label_smoothing_factor and self.report.strategy.own_loss:
            raise ValueError(
                "label_smoothing_factor cannot be applied to a loss that the model computes itself. Set it to 0."
            )
        budget = self._size_passes()
        if resumed_tokens and options.max_tokens_per_forward == "auto":  # dropout draws follow the passes
            budget.tokens = min(budget.tokens, resumed_tokens)
        collator = loader.packer.collator
        collator.share_prefixes &= self.report.strategy.sharing
        sharded = is_sharded(model)
        self.updates = Updates(
            loader.packer,
            budget,
            mean_loss=mean_loss,
            backward=trainer.accelerator.backward,
            recovers=options.recover_from_oom and not sharded,
            skips=options.skip_oom_examples,
            sharded=sharded,
            sharing=collator.share_prefixes,
        )
        self.meter, self.lookahead = Meter(), Lookahead()
        layers = (module for module in model.modules() if not isinstance(module, torch.nn.Embedding))
        self.matmul_parameters = sum(parameter.numel() for layer in layers for parameter in layer.parameters(False))
        if args.process_index == 0:
            tqdm.write(summary.summary(loader, inputs.training_reading, args, steps, budget, self.report))
            if options.preview:
                tqdm.write(summary.first_examples(loader, options.preview))

    def next_update(self, batches: Any, count: int) -> list[Batch]:
        self.meter.start()
        if not (window := self.lookahead.take(batches, count)):
            self.meter.cancel()
            return window
        self.updates.begin(window)
        first_of_stream = isinstance(self.loader.source, Stream) and not self._trainer.state.global_step
        if first_of_stream and not self.updates.counts.targets and self.loader.packer.task is not Task.MASKED:
            raise ValueError(f"In the stream's first update: {NO_TARGET}")
        return window

    def step(self, model: Any, batch: Batch, last: bool) -> torch.Tensor:
        if not self.updates.under_way:
            self._replan_if_needed(model)
        loss = self.updates.run(model, batch, last)
        if last and loss.device.type != "cpu":  # the device is still working through the backward pass
            self.lookahead.fill(self._trainer.args.gradient_accumulation_steps)
        return loss

    def _replan_if_needed(self, model: Any) -> None:
        """An encoder that unfreezes needs far more memory from then on."""
        if self._trainable() == self._planned_for:
            return
        grown = any(now and not then for now, then in zip(self._trainable(), self._reduced, strict=False))
        if grown and self._trainer.args.world_size > 1 and not self.updates.sharded:
            raise ValueError(
                f"Parameters were unfrozen that DDP does not know, so the ranks would drift apart. {ADVICE}"
            )
        shrunk = any(then and not now for now, then in zip(self._trainable(), self._reduced, strict=False))
        if shrunk and not getattr(model, "find_unused_parameters", True):
            raise ValueError("Parameters were frozen that DDP waits for. Set ddp_find_unused_parameters=True.")
        optimised = {parameter for group in self._trainer.optimizer.param_groups for parameter in group["params"]}
        if not self.updates.sharded and any(
            p.requires_grad and p not in optimised for p in self._trainer.model.parameters()
        ):
            warnings.warn(
                "hf_pack: parameters were unfrozen that the optimizer does not hold, so they will not be trained. "
                + ADVICE,
                stacklevel=2,
            )
        before, after = self.updates.budget, self._size_passes()
        if after.tokens != before.tokens and self._trainer.args.process_index == 0:
            tqdm.write(
                f"hf_pack: the trainable parameters changed; passes are now up to {after.tokens:,} tokens "
                f"({after.basis})"
            )
        before.tokens, before.basis = after.tokens, after.basis

    def closing_figures(self, runtime: float) -> dict[str, float]:
        total, updates = self.meter.total, self.updates
        figures = {
            "train_samples_per_second": round(total.examples / max(runtime, 1e-9), 3),
            "train_tokens_per_second": self.meter.overall_rate(),
            "train_examples": total.examples,
            "train_tokens": total.tokens,
        }
        events = {"train_oom_recoveries": updates.budget.recoveries, "train_skipped_examples": updates.skipped_examples}
        if isinstance(self.loader.source, Stream):
            self._inputs.warn_of_losses(self.loader.source, "training")
        return figures | {name: count for name, count in events.items() if count}

    def _trainable(self) -> list[bool]:
        return [parameter.requires_grad for parameter in self._trainer.model.parameters()]

    def _size_passes(self) -> Budget:
        trainer = self._trainer
        self._planned_for = self._trainable()
        budget = sizing.size_passes(
            trainer.model, trainer.optimizer, self.loader, self._inputs.options, self._mean_loss, trainer.args.device
        )
        forget_backward(trainer.model_wrapped)
        return budget
