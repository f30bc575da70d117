"""Running the batches of an evaluation: every rank ends up with every example's result, in dataset order."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from hf_pack.core.example import Task
from hf_pack.core.pack import Batch
from hf_pack.core.ranks import gather, world_size
from hf_pack.engine.loaders import PackLoader
from hf_pack.engine.memory.budget import Budget
from hf_pack.engine.memory.device import is_out_of_memory, release_memory
from hf_pack.evaluation.reader import Reader
from hf_pack.evaluation.results import Result, rejoined
from hf_pack.model.forward import Request
from hf_pack.model.inspection import untraced
from hf_pack.model.inventory import is_sharded
from hf_pack.model.prepare import runtimes_in


@dataclass
class Evaluation:
    model: Any
    loader: PackLoader
    reader: Reader
    budget: Budget
    device: torch.device
    within_memory: Callable[[], AbstractContextManager[None]]
    to_device: Callable[[Batch], Batch]
    on_batch: Callable[[], None]
    recovers: bool
    custom_loss: Callable[[Any, Batch], torch.Tensor] | None = None  # a user's loss, as the mean over a pass's targets

    def results(self) -> Iterator[Result]:
        return rejoined(self._pieces())

    def _pieces(self) -> Iterator[Result]:
        for batch in self.loader:
            for results in gather(self._run(batch)):  # consecutive batches went to consecutive ranks
                if isinstance(results, str):
                    raise torch.OutOfMemoryError(results)
                results.reverse()
                while results:  # so that what the caller has finished with can be freed
                    yield results.pop()
            self.on_batch()

    def _run(self, batch: Batch) -> list[Result] | str:
        """The batch's results, or why it cannot be run."""
        packer, sharded = self.loader.packer, is_sharded(self.model)
        sharing = all(own.last is not None and own.last.strategy.sharing for own in runtimes_in(self.model))
        waiting = [batch] if sharded else packer.passes(batch, self.budget.tokens, sharing)
        results: dict[int, Result] = {}
        while waiting:
            inputs = waiting.pop()
            pack = inputs["pack"]
            try:
                results.update(zip(map(id, pack.examples), self._forward(inputs), strict=True))
                continue
            except RuntimeError as error:
                if not is_out_of_memory(error) or sharded or not self.recovers:
                    raise
            release_memory()  # outside the handler, whose traceback holds the failed pass's tensors
            if len(pack) == 1 and not 1 < pack.tokens <= self.budget.tokens:
                return (
                    f"Example {pack.examples[0].index} ({pack.tokens:,} tokens) does not fit in memory even "
                    "alone. Lower max_length."
                )
            self.budget.shrink(pack.computed_tokens if sharing else pack.tokens)
            waiting += packer.passes(inputs, self.budget.tokens, sharing)
        return [] if batch["pack"].weightless else [results[id(example)] for example in batch["pack"].examples]

    def _forward(self, batch: Batch) -> list[Result]:
        inputs, pack = self.to_device(batch), batch["pack"]
        with untraced(self.model, self.device), self.within_memory():
            if pack.task is Task.CUSTOM:
                self.reader.read_custom(pack, self.model(**inputs), inputs.get("labels"))
            else:
                self.model(**inputs, pack_request=Request(reader=self.reader))
            results, self.reader.results = self.reader.results, []
            if self.custom_loss is not None and "labels" in inputs:
                loss = float(self.custom_loss(self.model, inputs))
                for result in results:
                    result.loss = loss * result.targets if result.targets else 0.0
        if world_size() > 1:  # pickling a view would send all that it is a view of
            for result in results:
                result.logits = tree_map_only(torch.Tensor, torch.clone, result.logits)
        return results
