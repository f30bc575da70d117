"""One update's gradient: the sum over all its passes, micro-batches and ranks, divided once by its weight.

Where the loss allows it, micro-batches only collect the examples. The last one forms the passes from all of them, so
1 x 32 and 32 x 1 do the same work.

When memory runs out, the gradients may hold part of a pass. They are cleared and the update's earlier micro-batches
are run again, which costs nothing until it happens. Under DDP that is only safe if no gradient has left the rank yet,
so every pass runs unsynchronised, and the all-reduce follows once all ranks are through.
"""

import warnings
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from hf_pack.core.example import Example
from hf_pack.core.machine import gather, world_size
from hf_pack.core.pack import Batch, Pack
from hf_pack.model.parallel import forget_backward, reduce_gradients
from hf_pack.model.runner import PassChanged
from hf_pack.model.wiring import is_observed
from hf_pack.objectives.objective import weight_of
from hf_pack.planning.passes import compute_cost, deal_to_ranks
from hf_pack.planning.sampler import Batching
from hf_pack.training.budget import Budget, whole_batch_failure
from hf_pack.training.loss import Loss, output_is_hooked
from hf_pack.training.measuring import is_out_of_memory, placed_for, release_memory
from hf_pack.training.packer import Packer, examples_of, joined


class Counts(NamedTuple):
    examples: int = 0
    tokens: int = 0
    weight: float = 0.0  # the loss's denominator

    @staticmethod
    def total(parts: Iterable["Counts"]) -> "Counts":
        return Counts._make(map(sum, zip(Counts(), *parts, strict=True)))


class _LossEdited(Exception):
    """A hook has changed the loss of a merged pass. What it added may depend on the micro-batches."""


@dataclass
class Updates:
    packer: Packer
    budget: Budget
    loss: Loss
    backward: Callable[[torch.Tensor], None]
    recovers: bool
    skips: bool
    sharded: bool
    keeps_steps: bool  # somebody's `training_step` expects each micro-batch to run when it is handed over
    balance: Batching | None  # None: examples stay on their rank
    counts: Counts = Counts()  # of the current update, over all ranks
    metrics: list[dict[str, torch.Tensor]] = field(default_factory=list)  # the objective's, of this rank's passes
    skipped_examples: int = 0
    _done: list[Batch] = field(default_factory=list)
    _skipped: list[Example] = field(default_factory=list)
    _failure: str | None = None
    _window: list[Batch] = field(default_factory=list)
    _waiting: list[Batch] | None = None  # the micro-batches so far, if they are to be merged

    def begin(self, batches: list[Batch]) -> None:
        self.counts = Counts.total(gather(self._count(batch["pack"] for batch in batches)))
        self._done, self._skipped, self._failure, self.metrics = [], [], None, []
        self._window, self._waiting = batches, None

    @property
    def under_way(self) -> bool:
        return bool(self._done or self._waiting)

    def run(self, model: nn.Module, batch: Batch, last: bool) -> torch.Tensor:
        """Adds one micro-batch's gradient, and returns its share of the update's loss."""
        if not self.under_way and self._merges(model):
            self._waiting = []
        if self._waiting is None:
            loss = self._with_recovery(model, batch, synchronise=not self.recovers)
        else:
            self._waiting.append(batch)
            loss = self._run_merged(model, self._waiting) if last else _zero(model)
        if last and self.recovers:
            self._settle(model)
            if isinstance(model, DistributedDataParallel):
                reduce_gradients(model)
        return loss

    def _merges(self, model: nn.Module) -> bool:
        if self.keeps_steps or (len(self._window) == 1 and self.loss.may_couple):
            return False
        if world_size() > 1 and output_is_hooked(model):  # it may change the loss, and ranks cannot start again alone
            return False
        return self.loss.merges(model, examples_of(self._window), self.packer, self.budget.tokens)

    def _run_merged(self, model: nn.Module, batches: list[Batch]) -> torch.Tensor:
        try:
            return self._with_recovery(model, self._merged(model, batches), synchronise=not self.recovers)
        except _LossEdited:
            model.zero_grad()
            self._waiting, self._done, self.metrics = None, [], []
        return torch.stack([self._with_recovery(model, batch, synchronise=False) for batch in batches]).sum()

    def _merged(self, model: nn.Module, batches: list[Batch]) -> Batch:
        examples = given = examples_of(batches)
        if self.loss.reads_targets_only(model):
            examples = list(map(self.packer.needed, examples))
            if self.balance is not None and self.packer.shares:
                examples = self._dealt_anew(examples, self.balance)
        if examples == given and len(batches) == 1:
            return batches[0]
        return joined(examples) if examples else self.packer.dummy(batches[0]["pack"].examples[0])

    def _dealt_anew(self, mine: list[Example], how: Batching) -> list[Example]:
        """The sampler knew only lengths. The examples themselves travel, as a rank may be alone in having read them."""
        examples = [example for own in gather(mine) for example in own]
        lengths = np.array([self.packer.tokens(example) for example in examples], dtype=np.int64)
        hands = deal_to_ranks(
            compute_cost(lengths, how.hidden_size), [own.opening for own in examples], lengths, how.ranks
        )
        return mine if hands is None else [examples[position] for position in hands[how.rank]]

    def _with_recovery(self, model: nn.Module, batch: Batch, synchronise: bool) -> torch.Tensor:
        self._done.append(batch)
        todo = [batch]
        losses: list[torch.Tensor] = []
        while todo and self._failure is None:
            passes = self._passes(model, todo.pop(0))
            losses = []
            for inputs in passes:
                with placed_for(model, self.budget.memory_plan.level_for(inputs["pack"].computed_tokens)):
                    loss = self._attempt(model, inputs, synchronise and inputs is passes[-1])
                if loss is None:
                    self._after_failure(model, inputs)
                    todo, losses = list(self._done), []
                    break
                losses.append(loss)
        if self._failure is not None and world_size() == 1:
            raise torch.OutOfMemoryError(self._failure)
        return torch.stack(losses).sum() if losses else _zero(model)

    def _passes(self, model: nn.Module, batch: Batch) -> list[Batch]:
        pack = batch["pack"]
        if len(kept := [example for example in pack.examples if example not in self._skipped]) < len(pack):
            batch = self.packer.batch(kept) if kept else self.packer.dummy(pack.examples[0])
        passes = self.loss.passes(model, batch, self.packer, self.budget.tokens)
        if self._waiting is not None and self.loss.reads_targets_only(model) and not is_observed(model):
            for inputs in passes:
                inputs["pack"].targets_only = True
        if self.sharded:  # every FSDP pass communicates
            passes += [self.packer.dummy(pack.examples[0]) for _ in range(max(gather(len(passes))) - len(passes))]
        return passes

    def _attempt(self, model: nn.Module, inputs: Batch, synchronise: bool) -> torch.Tensor | None:
        """None if memory ran out. The failed pass's tensors are held by the exception, so it must not leave here."""
        held_back = model if isinstance(model, DistributedDataParallel) and not synchronise else None
        if held_back is not None and self.recovers:
            held_back.require_forward_param_sync = False  # a repeated forward must not broadcast buffers again
        try:
            with nullcontext() if held_back is None else held_back.no_sync():
                return self._pass(model, inputs)
        except PassChanged:
            if not (self.recovers and self.loss.stop_assuming("the loss changes the model that it has run")):
                raise
            return None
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

    def _pass(self, model: nn.Module, inputs: Batch) -> torch.Tensor:
        mean, metrics = self.loss.mean(model, inputs)
        if self.loss.edited and len(self._waiting or ()) > 1:
            raise _LossEdited
        self.metrics.append(metrics)
        # DDP and FSDP average over ranks, so the share is scaled up by their number.
        loss = mean * ((weight_of(self.loss.objective, inputs["pack"]) or 1) * world_size() / (self.counts.weight or 1))
        self.backward(loss)
        return loss.detach()

    def _after_failure(self, model: nn.Module, inputs: Batch) -> None:
        pack = inputs["pack"]
        model.zero_grad()
        forget_backward(model)
        release_memory()
        self.metrics = []
        if pack.passes is not None and not self.loss.whole:  # it will be divided
            return
        if pack.dummy:
            self._failure = "Not even a few tokens fit in memory. Check what else is using the device."
        elif self.budget.can_shrink(pack):
            self.budget.shrink(pack.computed_tokens if self.packer.shares else pack.tokens)
        elif self.loss.stop_assuming("a whole batch does not fit in memory"):
            self.budget.recoveries += 1
        elif self.budget.raise_level(max(map(self.packer.tokens, pack.examples))):
            pass
        elif len(pack) > 1 and not self.skips:
            self._failure = whole_batch_failure(pack)
        elif self.skips:
            longest = max(pack.examples, key=lambda example: example.tokens)
            self._skipped.append(longest.whole or longest)
            warnings.warn(
                f"hf_pack: example {longest.index} ({longest.tokens:,} tokens) does not fit in memory and is skipped.",
                stacklevel=2,
            )
        else:
            self._failure = (
                f"Example {pack.examples[0].index} ({pack.tokens:,} tokens) does not fit in memory even alone. Lower "
                "max_length, or set skip_oom_examples=True."
            )

    def _settle(self, model: nn.Module) -> None:
        """All ranks stop together if one has to, and all take skipped examples out of the denominator."""
        reports = gather((self._failure, self._count(Pack([example]) for example in self._skipped)))
        for rank, (failure, _) in enumerate(reports):
            if failure is not None:
                raise torch.OutOfMemoryError(f"On rank {rank}: {failure}")
        skipped = Counts.total(counts for _, counts in reports)
        if skipped.examples:
            before, self.counts = (
                self.counts,
                Counts.total([self.counts, Counts(-skipped.examples, -skipped.tokens, -skipped.weight)]),
            )
            self.skipped_examples += skipped.examples
            for parameter in model.parameters():
                if parameter.grad is not None:
                    parameter.grad.mul_(before.weight / (self.counts.weight or 1))

    def _count(self, packs: Iterable[Pack]) -> Counts:
        real = (pack for pack in packs if not pack.dummy)
        return Counts.total(Counts(len(pack), pack.tokens, weight_of(self.loss.objective, pack)) for pack in real)


def _zero(model: nn.Module) -> torch.Tensor:
    return torch.zeros((), device=next(model.parameters()).device)
