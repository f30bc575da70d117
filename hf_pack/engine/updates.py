"""One update's gradient: the sum over all its passes, micro-batches and ranks, divided once by its targets.

When memory runs out, the gradients may hold part of a pass. They are cleared and the update's earlier micro-batches
are run again, which costs nothing until it happens. Under DDP that is only safe if no gradient has left the rank yet,
so every pass runs unsynchronised, and the all-reduce follows once all ranks are through.
"""

import warnings
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.nn.parallel import DistributedDataParallel

from hf_pack.core.example import Example
from hf_pack.core.pack import Batch
from hf_pack.core.ranks import gather, world_size
from hf_pack.engine.loaders import Packer
from hf_pack.engine.memory.budget import Budget
from hf_pack.engine.memory.device import is_out_of_memory, release_memory
from hf_pack.engine.reduction import forget_backward, reduce_gradients


class Counts(NamedTuple):
    examples: int = 0
    tokens: int = 0
    targets: int = 0

    def plus(self, other: "Counts") -> "Counts":
        return Counts(*(mine + theirs for mine, theirs in zip(self, other, strict=True)))


@dataclass
class Updates:
    packer: Packer
    budget: Budget
    mean_loss: Callable[[Any, Batch], torch.Tensor]  # over the targets of one pass
    backward: Callable[[torch.Tensor], None]
    recovers: bool
    skips: bool
    sharded: bool
    sharing: bool
    counts: Counts = Counts()  # of the current update, over all ranks
    skipped_examples: int = 0
    _done: list[Batch] = field(default_factory=list)
    _skipped: list[Example] = field(default_factory=list)
    _failure: str | None = None

    def begin(self, batches: list[Batch]) -> None:
        packs = [batch["pack"] for batch in batches if not batch["pack"].weightless]
        own = Counts(sum(map(len, packs)), sum(pack.tokens for pack in packs), sum(pack.targets for pack in packs))
        self.counts = Counts(*map(sum, zip(*gather(own), strict=True)))
        self._done, self._skipped, self._failure = [], [], None

    @property
    def under_way(self) -> bool:
        return bool(self._done)

    def run(self, model: Any, batch: Batch, last: bool) -> torch.Tensor:
        """Adds one micro-batch's gradient, and returns its share of the update's loss."""
        defers = self.recovers and isinstance(model, DistributedDataParallel)
        loss = self._with_recovery(model, batch, synchronise=not defers)
        if last and self.recovers:
            self._settle(model)
            if defers:
                reduce_gradients(model)
        return loss

    def _with_recovery(self, model: Any, batch: Batch, synchronise: bool) -> torch.Tensor:
        self._done.append(batch)
        todo = [batch]
        losses: list[torch.Tensor] = []
        while todo and self._failure is None:
            passes = self._passes(todo.pop(0))
            losses = []
            for inputs in passes:
                loss = self._attempt(model, inputs, synchronise and inputs is passes[-1])
                if loss is None:
                    self._after_failure(model, inputs)
                    todo, losses = list(self._done), []
                    break
                losses.append(loss)
        if self._failure is not None and world_size() == 1:
            raise torch.OutOfMemoryError(self._failure)
        return torch.stack(losses).sum() if losses else torch.zeros((), device=next(model.parameters()).device)

    def _passes(self, batch: Batch) -> list[Batch]:
        pack = batch["pack"]
        if len(kept := [example for example in pack.examples if example not in self._skipped]) < len(pack):
            batch = self.packer.batch(kept) if kept else self.packer.filler(pack.examples[0])
        passes = self.packer.passes(batch, self.budget.tokens, self.sharing)
        if self.sharded:  # every FSDP pass communicates
            passes += [self.packer.filler(pack.examples[0]) for _ in range(max(gather(len(passes))) - len(passes))]
        return passes

    def _attempt(self, model: Any, inputs: Batch, synchronise: bool) -> torch.Tensor | None:
        """None if memory ran out. The failed pass's tensors are held by the exception, so it must not leave here."""
        holds_back = isinstance(model, DistributedDataParallel) and not synchronise
        if holds_back and self.recovers:
            model.require_forward_param_sync = False  # a repeated forward must not broadcast buffers again
        try:
            with model.no_sync() if holds_back else nullcontext():
                return self._pass(model, inputs)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            if not self.recovers:
                why = "FSDP cannot repeat a pass on one rank" if self.sharded else "recover_from_oom is off"
                tokens = inputs["pack"].tokens
                raise torch.OutOfMemoryError(
                    f"Out of memory on a pass of {tokens:,} tokens, and {why}. Set a lower "
                    "max_tokens_per_forward and resume."
                ) from error
            return None

    def _pass(self, model: Any, inputs: Batch) -> torch.Tensor:
        pack = inputs["pack"]
        # DDP and FSDP average over ranks, so the share is scaled up by their number.
        loss = self.mean_loss(model, inputs) * (pack.targets * world_size() / max(self.counts.targets, 1))
        self.backward(loss)
        return loss.detach()

    def _after_failure(self, model: Any, inputs: Batch) -> None:
        pack = inputs["pack"]
        model.zero_grad()
        forget_backward(model)
        release_memory()
        if pack.weightless:
            self._failure = "Not even a few tokens fit in memory. Check what else is using the device."
        elif len(pack) > 1 or 1 < pack.tokens <= self.budget.tokens:  # a lone example gets a second chance too
            self.budget.shrink(pack.computed_tokens if self.sharing else pack.tokens)
        elif self.skips:
            self._skipped.append(pack.examples[0])
            warnings.warn(
                f"hf_pack: example {pack.examples[0].index} ({pack.tokens:,} tokens) does not fit in memory "
                "and is skipped.",
                stacklevel=2,
            )
        else:
            self._failure = (
                f"Example {pack.examples[0].index} ({pack.tokens:,} tokens) does not fit in memory even alone. Lower "
                "max_length, turn on activation checkpointing, or set skip_oom_examples=True."
            )

    def _settle(self, model: Any) -> None:
        """All ranks stop together if one has to, and all take skipped examples out of the denominator."""
        task = self.packer.task
        own = Counts(
            len(self._skipped),
            *(sum(count(e, task) for e in self._skipped) for count in (Example.tokens, Example.targets)),
        )
        reports = gather((self._failure, own))
        for rank, (failure, _) in enumerate(reports):
            if failure is not None:
                raise torch.OutOfMemoryError(f"On rank {rank}: {failure}")
        skipped = Counts(*map(sum, zip(*(counts for _, counts in reports), strict=True)))
        if skipped.examples:
            before, self.counts = self.counts, self.counts.plus(Counts(*(-count for count in skipped)))
            self.skipped_examples += skipped.examples
            for parameter in model.parameters():
                if parameter.grad is not None:
                    parameter.grad.mul_(before.targets / max(self.counts.targets, 1))
