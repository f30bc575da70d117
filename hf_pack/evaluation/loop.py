"""Running the batches of an evaluation: every rank ends up with every example's result, in dataset order."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from itertools import islice

import torch
from torch.utils._pytree import tree_map_only

from hf_pack.core.example import Example
from hf_pack.core.machine import gather, world_size
from hf_pack.core.pack import Batch
from hf_pack.data.source import Corpus
from hf_pack.evaluation.reader import Reader
from hf_pack.evaluation.results import Result, end_to_end, rejoined
from hf_pack.model.inspection import evaluating
from hf_pack.model.runner import runners_in
from hf_pack.training.loaders import PackLoader
from hf_pack.training.loss import BatchRules
from hf_pack.training.packer import examples_of, joined
from hf_pack.training.sizing import verify_in_place
from hf_pack.training.updates import DoesNotFit, PassRunner


@dataclass
class Evaluation:
    loader: PackLoader
    passes: PassRunner
    reader: Reader
    device: torch.device
    within_memory: Callable[[], AbstractContextManager[None]]
    window: int = 1  # batches whose examples are divided into passes together
    before: Callable[[list[Example]], None] = lambda examples: None  # is told each window's examples
    on_batch: Callable[[], None] = lambda: None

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
        packer, loss, examples = self.passes.packer, self.passes.loss, examples_of(window)
        runners = runners_in(loss.model)
        if loss.needs_a_call:
            with self.within_memory():
                verify_in_place(loss, packer, self.loader.source.first, self.device, announces=True)
        packer.model_shares = all(runner.last and runner.last.strategy.sharing for runner in runners)
        self.before(examples)
        rules, keep = loss.rules(training=False), self.reader.keep
        if not self.passes.parallel.agree(all, rules.regroups):
            return [self._run(batch, rules) for batch in window]
        trims = rules.all_ours and not keep.logits
        needed = [packer.needed(example) if trims and example.labels is not None else example for example in examples]
        if isinstance(results := self._run(joined(needed) if needed else window[0], rules), str):
            return [results] * len(window)
        for result, example, run in zip(results, examples, needed, strict=True):
            if run is not example:
                result.input_ids, result.labels = example.input_ids, keep.labels(example)
        ordered = iter(results)
        return [list(islice(ordered, len(examples_of([batch])))) for batch in window]

    def _run(self, batch: Batch, rules: BatchRules) -> list[Result] | str:
        """The batch's results, or why it cannot be run."""
        try:
            passes = self.passes.run_passes([batch], rules, lambda inputs, _: (inputs["pack"], self._forward(inputs)))
        except DoesNotFit as failure:
            return str(failure)
        parts = defaultdict[Example, dict[int, Result]](dict)  # of a chat, by the number of their first turn
        for pack, results in passes:
            for example, result in zip(pack.examples, results, strict=True):
                whole = example.whole or example
                parts[whole][list(whole.sequences).index(next(iter(example.sequences)))] = result
        in_order = (parts[example] for example in examples_of([batch]))
        return [end_to_end([turns[first] for first in sorted(turns)]) for turns in in_order]

    def _forward(self, batch: Batch) -> list[Result]:
        loss, pack = self.passes.loss, batch["pack"]
        with evaluating(loss.model, self.device), self.within_memory():
            results, _ = loss.read(loss.model, loss.to_device(batch), self.reader)
            # Where the ranks keep in step, each has to make the second call.
            if loss.override is not None and (
                any(result.count for result in results) or not self.passes.parallel.can_retry
            ):
                if loss.weighted:  # an example of weight 0 has a loss too
                    batch = batch.replace(examples=[replace(example, weight=1.0) for example in pack.examples])
                mean = float(loss.mean(loss.model, batch)[0])
                for result in results:
                    result.loss = mean * result.count if result.count else 0.0
        self.reader.heap.tidy()
        if world_size() > 1:  # pickling a view would send all that it is a view of
            for result in results:
                result.logits = tree_map_only(torch.Tensor, torch.clone, result.logits)
        return results
