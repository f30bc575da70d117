"""Running the batches of an evaluation: every rank ends up with every example's result, in dataset order."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from itertools import islice
from operator import itemgetter

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from hf_pack.core.example import Example
from hf_pack.core.machine import gather, world_size
from hf_pack.core.pack import Batch
from hf_pack.data.source import Corpus
from hf_pack.evaluation.reader import Reader
from hf_pack.evaluation.results import Result, end_to_end, rejoined
from hf_pack.model.inspection import evaluating, is_sharded
from hf_pack.model.runner import runners_in
from hf_pack.training.budget import Budget, whole_batch_failure
from hf_pack.training.loaders import PackLoader
from hf_pack.training.loss import Loss
from hf_pack.training.measuring import is_out_of_memory, on_memory_plan, release_memory
from hf_pack.training.packer import examples_of, joined


@dataclass
class Evaluation:
    model: nn.Module
    loader: PackLoader
    loss: Loss
    reader: Reader
    budget: Budget
    device: torch.device
    within_memory: Callable[[], AbstractContextManager[None]]
    on_batch: Callable[[], None]
    recovers: bool
    window: int  # batches whose examples are divided into passes together
    before: Callable[[list[Example]], None] = lambda examples: None  # is told each window's examples

    def results(self) -> Iterator[Result]:
        """Joining pieces looks one example ahead, and so would hold its logits through the next batch."""
        source = self.loader.source
        whole = source.overlong.policy != "split" or (isinstance(source, Corpus) and not source.removed.examples)
        return self._pieces() if whole else rejoined(self._pieces(), self.reader.joined_windows)

    def _pieces(self) -> Iterator[Result]:
        batches = iter(self.loader)
        while window := list(islice(batches, self.window)):
            outcomes = self.run_window(window)[::-1]
            while outcomes:
                for results in gather(outcomes.pop()):  # consecutive batches went to consecutive ranks
                    if isinstance(results, str):
                        raise torch.OutOfMemoryError(results)
                    results.reverse()
                    while results:  # so that what the caller has finished with can be freed
                        yield results.pop()
                self.on_batch()

    def run_window(self, window: list[Batch]) -> list[list[Result] | str]:
        """Each batch's results, from passes that take no notice of the batches if the loss allows that."""
        packer, loss, examples = self.loader.packer, self.loss, examples_of(window)
        if any(runner.last is None for runner in runners_in(self.model)):  # what is shared depends on the verdict
            with evaluating(self.model, self.device), self.within_memory():
                loss.read(
                    self.model, loss.to_device(packer.dummy(self.loader.source.first)), lambda states: states.pack
                )
        packer.model_shares = all(runner.last and runner.last.strategy.sharing for runner in runners_in(self.model))
        self.before(examples)
        if (self.window == 1 and loss.may_couple) or not loss.merges(self.model, examples, packer, self.budget.tokens):
            return [self._run(batch) for batch in window]
        keep = self.reader.keep
        trims = loss.reads_targets_only(self.model) and not keep.logits
        needed = [packer.needed(own) if trims and own.labels is not None else own for own in examples]
        if isinstance(results := self._run(joined(needed) if needed else window[0]), str):
            return [results] * len(window)
        for result, example, run in zip(results, examples, needed, strict=True):
            if run is not example:
                result.input_ids, result.labels = example.input_ids, keep.labels(example)
        ordered = iter(results)
        return [list(islice(ordered, len(examples_of([batch])))) for batch in window]

    def _run(self, batch: Batch) -> list[Result] | str:
        """The batch's results, or why it cannot be run."""
        packer, sharded = self.loader.packer, is_sharded(self.model)
        waiting = self._passes(batch)
        if sharded:  # every FSDP pass communicates
            waiting += [packer.dummy(self.loader.source.first) for _ in range(max(gather(len(waiting))) - len(waiting))]
        results: defaultdict[int, list[tuple[int, Result]]] = defaultdict(
            list
        )  # by example, with the first turn of each part
        while waiting:
            inputs = waiting.pop()
            pack = inputs["pack"]
            try:
                for example, result in zip(pack.examples, self._forward(inputs), strict=True):
                    whole = example.whole or example
                    results[id(whole)].append((list(whole.sequences).index(next(iter(example.sequences))), result))
                continue
            except RuntimeError as error:
                if not is_out_of_memory(error) or sharded or not self.recovers:
                    raise
            release_memory()  # outside the handler, whose traceback holds the failed pass's tensors
            if self.budget.can_shrink(pack) or self.loss.stop_assuming("a whole batch does not fit in memory"):
                self.budget.shrink(pack.computed_tokens if packer.shares else pack.tokens)
            elif not self.budget.raise_level(max(map(packer.tokens, pack.examples))):
                alone = f"Example {pack.examples[0].index} ({pack.tokens:,} tokens) does not fit in memory even alone."
                return f"{alone} Lower max_length." if len(pack) == 1 else whole_batch_failure(pack)
            waiting += self._passes(inputs)
        parts = (sorted(results[id(example)], key=itemgetter(0)) for example in examples_of([batch]))
        return [end_to_end([result for _, result in ordered]) for ordered in parts]

    def _passes(self, batch: Batch) -> list[Batch]:
        return self.loss.passes(self.model, batch, self.loader.packer, self.budget.tokens, training=False)

    def _forward(self, batch: Batch) -> list[Result]:
        with (
            evaluating(self.model, self.device),
            self.within_memory(),
            on_memory_plan(self.model, self.budget.memory_plan),
        ):
            results, _ = self.loss.read(self.model, self.loss.to_device(batch), self.reader)
            if self.loss.override is not None and (any(result.count for result in results) or is_sharded(self.model)):
                if self.loss.weighted:  # an example of weight 0 has a loss too
                    batch = self.loader.packer.batch(
                        [replace(example, weight=1.0) for example in batch["pack"].examples]
                    )
                mean = float(self.loss.mean(self.model, batch)[0])
                for result in results:
                    result.loss = mean * result.count if result.count else 0.0
        self.reader.heap.tidy()
        if world_size() > 1:  # pickling a view would send all that it is a view of
            for result in results:
                result.logits = tree_map_only(torch.Tensor, torch.clone, result.logits)
        return results
