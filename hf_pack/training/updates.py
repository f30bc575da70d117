"""One update's gradient: the sum over all its passes, micro-batches and ranks, divided once by its weight.

Where the loss allows it, the last micro-batch forms the passes from the examples of all, so 1 x 32 and 32 x 1 do the
same work.

When memory runs out, the gradients may hold part of a pass. They are cleared and the update's earlier micro-batches
are run again, which costs nothing until it happens. That is only safe if no gradient has left the rank yet, so they
are averaged once all ranks are through.
"""

import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import nn

from hf_pack.core.example import Example, TokenSequence
from hf_pack.core.machine import gather, world_size
from hf_pack.core.modes import random_state_kept
from hf_pack.core.pack import Batch, Carried, Pack, RunOptions, on_device, row_tensors
from hf_pack.model import towers
from hf_pack.model.inspection import unwrap
from hf_pack.model.parallel import Backward, Parallel
from hf_pack.model.routing import slopes_of
from hf_pack.model.states import States
from hf_pack.objectives.objective import weight_of
from hf_pack.planning.passes import compute_cost, deal_to_ranks
from hf_pack.planning.sampler import Batching
from hf_pack.training.budget import Budget
from hf_pack.training.loss import UNDIVIDED, BatchRules, Loss, Metrics, UsersCode
from hf_pack.training.measuring import is_out_of_memory, placed_for, release_memory
from hf_pack.training.packer import Packer, examples_of, joined

T = TypeVar("T")


class Counts(NamedTuple):
    examples: int = 0
    tokens: int = 0
    weight: float = 0.0  # the loss's denominator

    @staticmethod
    def total(parts: Iterable["Counts"]) -> "Counts":
        return Counts._make(map(sum, zip(Counts(), *parts, strict=True)))


class DoesNotFit(torch.OutOfMemoryError):
    """Every exact way to run a pack in less memory has been tried."""

    def __init__(self, pack: Pack, rules: BatchRules) -> None:
        self.pack = pack
        if pack.dummy:
            message = "Not even a few tokens fit in memory. Check what else is using the device."
        elif len(pack) > 1 and rules.whole_for is not None:
            message = (
                f"{rules.whole_for.name} has to see {len(pack)} examples ({pack.tokens:,} tokens) at once, and that "
                f"does not fit in memory. Lower the batch size or max_length; or, {rules.whole_for.advice}."
            )
        else:
            message = (
                f"Example {pack.examples[0].index} ({pack.tokens:,} tokens) does not fit in memory even alone. Lower "
                "max_length, or, in training, set skip_oom_examples=True."
            )
        super().__init__(message)


@dataclass
class PassRunner:
    """Runs batches in passes that fit, for training and for evaluation."""

    model: nn.Module
    packer: Packer
    loss: Loss
    budget: Budget
    recover_from_oom: bool

    def __post_init__(self) -> None:
        self.parallel = Parallel.of(self.model)
        self.recovers = self.recover_from_oom and self.parallel.can_retry

    def run_passes(
        self,
        batches: list[Batch],
        rules: BatchRules,
        run: Callable[[Batch, bool], T],
        *,
        targets_only: bool = False,
        undo: Callable[[], list[Batch]] | None = None,
    ) -> list[T]:
        """What `run` returns for each pass of the last of `batches`. It is told whether that pass is the very last.

        After running out of memory it starts anew in less, with the batches that `undo` says are lost.
        """
        waiting, results = list(batches), list[T]()
        while waiting:
            passes, results = self._plan(waiting.pop(0), rules, targets_only), []
            for inputs in passes:
                pack = inputs["pack"]
                with placed_for(self.model, self.budget.memory_plan.level_for(pack.computed_tokens)):
                    outcome = self._attempt(partial(run, inputs, not waiting and inputs is passes[-1]), pack)
                if not outcome:
                    waiting = list(batches if undo is None else undo())
                    release_memory()
                    self._make_room(pack, rules)
                    break
                results += outcome
        return results

    def _plan(self, batch: Batch, rules: BatchRules, targets_only: bool) -> list[Batch]:
        options = RunOptions(memory_plan=self.budget.memory_plan, targets_only=targets_only)
        passes = self.loss.passes(batch, self.packer, self.budget.tokens, rules, options)
        keys = [{picture.key for picture in inputs["pack"].pictures} for inputs in passes]
        if rules.all_ours and any(keys):  # other code may call the model again, with other weights
            carried = Carried(keys, {})
            each = (
                inputs["pack"].options._replace(carried=carried._replace(number=at)) for at, inputs in enumerate(passes)
            )
            passes = [inputs.replace(options=options) for inputs, options in zip(passes, each, strict=True)]
        return self.parallel.even_out(passes, partial(self.packer.dummy, batch["pack"].examples[0]))

    def _attempt(self, run: Callable[[], T], pack: Pack) -> list[T]:
        """Empty if memory ran out. The exception holds the failed pass's tensors, so it must not leave here."""
        try:
            return [run()]
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            if self.recovers:
                return []
            why = (
                "a sharded model cannot repeat a pass on one rank"
                if self.recover_from_oom
                else "recover_from_oom is off"
            )
            raise torch.OutOfMemoryError(
                f"Out of memory on a pass of {pack.tokens:,} tokens, and {why}. Set a lower max_tokens_per_forward and "
                "resume."
            ) from error

    def _make_room(self, pack: Pack, rules: BatchRules) -> None:
        budget, sizes = self.budget, list(map(self.packer.tokens, pack.examples))
        undivided = pack.options.pass_tokens == UNDIVIDED
        if pack.dummy:
            raise DoesNotFit(pack, rules)
        if not undivided and budget.can_shrink(pack):
            budget.shrink(pack.computed_tokens if self.packer.shares else pack.tokens)
        elif not budget.raise_level(pack.computed_tokens if undivided else max(sizes)):
            raise DoesNotFit(pack, rules)


class UpdateOptions(NamedTuple):
    backward: Backward
    skips: bool  # examples that do not fit even alone
    keeps_steps: bool  # somebody's `training_step` expects each micro-batch to run when it is handed over
    balance: Batching | None  # None: examples stay on their rank


class Update:
    """Made from this rank's micro-batches before the first runs. Every rank must make one."""

    def __init__(self, runner: PassRunner, batches: list[Batch], options: UpdateOptions) -> None:
        self._runner, self._batches, self._options = runner, batches, options
        self.counts = Counts.total(gather(self._count(batch["pack"] for batch in batches)))  # over all ranks
        self.metrics: list[Metrics] = []  # the objective's, of this rank's passes
        self.skipped_examples = 0
        self.started = False
        self._done: list[Batch] = []
        self._skipped: list[Example] = []
        self._failure: str | None = None
        self._router_slopes: torch.Tensor | None = None

    def run(self, model: nn.Module, batch: Batch, last: bool) -> torch.Tensor:
        """Adds one micro-batch's gradient, and returns its share of the update's loss."""
        if not self.started:
            self._start()
        losses = []
        if self._failure is None and (last or not self._regroups):
            losses = self._learn(model, self._regrouped() if self._regroups else Batch(batch), last)
        if last:
            if self._runner.recovers:
                self._settle(model)
            self._runner.parallel.finish_update(reduced=self._overlaps)
        return torch.stack(losses).sum() if losses else torch.zeros((), device=next(model.parameters()).device)

    def _start(self) -> None:
        """After the callbacks that begin a step. One rank alone may have a hook, and all have to act alike."""
        self.started, self._rules = True, self._runner.loss.rules()
        # DDP would wait for a tower that the last pass has no picture for.
        may_miss = self._runner.parallel.can_retry and towers.learns(unwrap(self._runner.model))
        self._overlaps = not (self._runner.recovers or may_miss)
        on_ranks = gather((self._rules.regroups, self._rules.trims))
        divides = all(regroups for regroups, _ in on_ranks)
        self._regroups = divides and not self._options.keeps_steps
        self._trims = self._regroups and all(trims for _, trims in on_ranks)
        self._routes = self._awaits_routing = divides and self._rules.routes
        if self._awaits_routing and world_size() > 1:
            self._count_routing()

    def _count_routing(self) -> None:
        """A forward pass over the whole update, without gradients and with the draws that the real passes will have."""
        runner, loss = self._runner, self._runner.loss
        examples = [example for example in examples_of(self._batches) if example not in self._skipped]
        weight = self.counts.weight - self._count(Pack([example]) for example in self._skipped).weight

        def sums(inputs: Batch, _: bool) -> torch.Tensor | None:
            def read(states: States) -> torch.Tensor | None:
                return None if states.routing is None or states.pack.dummy else states.routing_sums().cpu()

            return loss.read(loss.model, loss.to_device(inputs), read)[0]

        found = []
        with torch.no_grad(), random_state_kept(next(loss.model.parameters()).device), suppress(DoesNotFit):
            found = runner.run_passes([joined(examples) if examples else self._batches[0]], self._rules, sums)
        self._awaits_routing = False
        if parts := [part for of_a_rank in gather(found) for part in of_a_rank if part is not None]:
            slopes = slopes_of(torch.stack(parts).sum(0)) * weight
            self._router_slopes = on_device(slopes, next(loss.model.parameters()).device)

    def _regrouped(self) -> Batch:
        packer, balance = self._runner.packer, self._options.balance
        examples = given = examples_of(self._batches)
        if self._trims:
            examples = list(map(packer.needed, examples))
            if balance is not None and packer.shares:
                examples = _dealt_anew(examples, packer, balance)
        if examples == given and len(self._batches) == 1:
            return self._batches[0]
        return joined(examples) if examples else packer.dummy(self._batches[0]["pack"].examples[0])

    def _learn(self, model: nn.Module, batch: Batch, last: bool) -> list[torch.Tensor]:
        runner, batches = self._runner, [batch]
        self._done.append(batch)
        if self._options.keeps_steps and _is_edited(batch, runner.packer):  # passes would be made of the examples
            editor = self._rules.whole_for or UsersCode("an edit of the batch", "the trainer", couples=True)
            self._rules = self._rules._replace(whole_for=editor, all_ours=False, unshared=True)

        def learn(inputs: Batch, last_pass: bool) -> torch.Tensor:
            is_lone = inputs["pack"].tokens >= self.counts.tokens  # then it counts its own choices
            if self._awaits_routing and not is_lone:
                self._count_routing()
            if self._router_slopes is not None and self._rules.whole_for is None:
                inputs = inputs.replace(options=inputs["pack"].options._replace(router_slopes=self._router_slopes))
            forward = partial(self._share_of_loss, model, inputs)
            return runner.parallel.backward(forward, self._options.backward, last and last_pass and self._overlaps)

        def undo() -> list[Batch]:
            model.zero_grad()
            runner.parallel.forget_backward()
            self.metrics = []
            return self._done

        while True:
            try:
                return runner.run_passes(batches, self._rules, learn, targets_only=self._trims, undo=undo)
            except DoesNotFit as failure:
                if self._options.skips and not failure.pack.dummy:
                    batches = self._skip_longest(failure.pack)
                    continue
                if world_size() == 1:
                    raise
                self._failure = str(failure)
                return []

    def _share_of_loss(self, model: nn.Module, inputs: Batch) -> torch.Tensor:
        """Gradients are averaged over ranks, so the share is scaled up by their number."""
        loss = self._runner.loss
        mean, metrics = loss.mean(model, inputs)
        self.metrics.append(metrics)
        return mean * ((weight_of(loss.objective, inputs["pack"]) or 1) * world_size() / (self.counts.weight or 1))

    def _skip_longest(self, failed: Pack) -> list[Batch]:
        """The micro-batches so far, without it."""
        packer, longest = self._runner.packer, max(failed.examples, key=lambda example: example.tokens)
        self._skipped.append(skipped := longest.whole or longest)
        self._awaits_routing = self._routes and world_size() == 1  # other ranks would not join in counting again
        warnings.warn(
            f"hf_pack: example {longest.index} ({longest.tokens:,} tokens) does not fit in memory and is skipped.",
            stacklevel=2,
        )
        for position, batch in enumerate(self._done):
            if skipped in batch["pack"].examples:
                rest = [example for example in batch["pack"].examples if example is not skipped]
                self._done[position] = packer.batch(rest) if rest else packer.dummy(skipped)
        return self._done

    def _settle(self, model: nn.Module) -> None:
        """All ranks stop together if one has to, and all take skipped examples out of the denominator."""
        reports = gather((self._failure, self._count(Pack([example]) for example in self._skipped)))
        for rank, (failure, _) in enumerate(reports):
            if failure is not None:
                raise torch.OutOfMemoryError(f"On rank {rank}: {failure}")
        skipped, before = Counts.total(counts for _, counts in reports), self.counts
        if skipped.examples:
            self.counts = Counts._make(count - less for count, less in zip(before, skipped, strict=True))
            self.skipped_examples = skipped.examples
            for parameter in model.parameters():
                if parameter.grad is not None:
                    parameter.grad.mul_(before.weight / (self.counts.weight or 1))

    def _count(self, packs: Iterable[Pack]) -> Counts:
        objective = self._runner.loss.objective
        return Counts.total(
            Counts(len(pack), pack.tokens, weight_of(objective, pack)) for pack in packs if not pack.dummy
        )


def _is_edited(batch: Batch, packer: Packer) -> bool:
    collated = row_tensors(batch["pack"], packer.schema.traits)
    return any(not torch.equal(batch[name].cpu(), row) for name, row in collated.items() if name in batch)


def _dealt_anew(mine: list[Example], packer: Packer, batching: Batching) -> list[Example]:
    """The sampler knew only lengths. The examples themselves travel, as a rank may be alone in having read them."""
    on_ranks = gather([example.with_each(_undecoded) if example.pictures else example for example in mine])
    on_ranks[batching.rank] = mine
    examples = [example for of_a_rank in on_ranks for example in of_a_rank]
    lengths = np.array([packer.tokens(example) for example in examples], dtype=np.int64)
    openings = [example.opening for example in examples]
    hands = deal_to_ranks(compute_cost(lengths, batching.hidden_size), openings, lengths, batching.ranks)
    return mine if hands is None else [examples[position] for position in hands[batching.rank]]


def _undecoded(sequence: TokenSequence) -> TokenSequence:
    return replace(sequence, pictures=tuple(picture.undecoded() for picture in sequence.pictures))
