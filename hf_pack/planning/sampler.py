"""The batches of each epoch, of a sized dataset or of a stream, which is packed through a bounded buffer.

Everything follows from the lengths, the options, the seed and the epoch's number.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from transformers.trainer_pt_utils import get_length_grouped_indices

from hf_pack.planning.binpack import Plan, Planner, plan_in_order, plan_packs
from hf_pack.planning.passes import compute_cost, share_of_rank
from hf_pack.planning.prefixes import Hashes, bounds_by_tokens, in_full_updates, shuffled_groups

BY_PREFIX = "group_by_prefix"
INCOMPLETE = 0.9  # under `drop_last`, a batch below this share of the usual fill counts as the incomplete one
T = TypeVar("T")


@dataclass(frozen=True)
class Batching:
    capacity: int  # tokens per batch, when `examples` is None
    examples: int | None = None  # examples per batch, under a numeric packing ratio
    order: str = "random"  # a `train_sampling_strategy`, or BY_PREFIX
    seed: int = 0
    drop_last: bool = False
    accumulation: int = 1
    rank: int = 0
    ranks: int = 1
    hidden_size: int | None = None
    balance: bool = True
    basis: str = "given"  # batching its size was decided, for the summary

    def examples_per_update(self, lengths: np.ndarray) -> int:
        """On average, where a batch is a number of tokens."""
        per_batch = self.examples or self.capacity / float(lengths.mean())
        return max(1, int(per_batch * self.accumulation * self.ranks))

    def costs(self, lengths: np.ndarray) -> np.ndarray | None:
        return compute_cost(lengths, self.hidden_size) if self.balance and self.ranks > 1 else None


class Draw(NamedTuple):
    """One micro-batch. It carries its epoch because persistent dataloader workers never hear of a new one."""

    indices: list[int]
    epoch: int


class PackSampler:
    """Yields this rank's micro-batches: equally many in every epoch and on every rank."""

    def __init__(self, lengths: np.ndarray, batching: Batching, hashes: Hashes | None = None) -> None:
        """`hashes` are needed to order by prefix."""
        self.lengths, self.batching, self.epoch = lengths, batching, 0
        self._groups = None if hashes is None else hashes.groups(batching.examples_per_update(lengths))
        self._planner = None
        if batching.examples is None and batching.order not in ("sequential", "group_by_length"):
            self._planner = Planner(np.minimum(lengths, batching.capacity), batching.capacity)  # turns may exceed it
        fills = self._planner.fills() if self._planner else self._all_packs(0).totals(lengths)
        self.packs = len(fills)
        if batching.drop_last:
            if batching.examples is None:
                self.packs -= int(fills.min() < INCOMPLETE * np.median(fills))
            else:
                self.packs = len(lengths) // batching.examples
            self.packs -= self.packs % batching.ranks
            if not self.packs:
                raise ValueError("dataloader_drop_last=True would drop every example. Turn it off or add data.")
        self._drops = self.packs < len(fills)

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return -(-self.packs // self.batching.ranks)

    def __iter__(self) -> Iterator[Draw]:
        batching, epoch = self.batching, self.epoch
        plan, costs = self.plan(epoch), batching.costs(self.lengths)
        per_update = batching.ranks * batching.accumulation
        for start in range(0, len(plan), per_update):
            packs = plan[start : start + per_update]
            batches = -(-len(packs) // batching.ranks)
            for indices in share_of_rank(packs, costs, rank=batching.rank, ranks=batching.ranks, batches=batches):
                yield Draw(indices, epoch)

    def plan(self, epoch: int) -> Plan:
        """The epoch's batches over all ranks, in training order."""
        plan = self._all_packs(epoch)
        if self._drops and self.batching.examples is None and self._groups is None:
            plan = plan[np.delete(np.arange(len(plan)), plan.totals(self.lengths).argmin())]
        return plan[: self.packs]

    def _all_packs(self, epoch: int) -> Plan:
        batching, count = self.batching, len(self.lengths)
        if self._groups is not None:
            return self._by_prefix(self._groups, np.random.default_rng([batching.seed, epoch]))
        if batching.examples is not None:
            return self._in_fixed_batches(self._trainer_order(epoch))
        if self._planner is not None:
            return self._planner.plan([batching.seed, epoch])
        if batching.order == "sequential":
            return plan_in_order(self.lengths, batching.capacity, np.arange(count))
        rng = np.random.default_rng([batching.seed, epoch])
        plan = plan_in_order(self.lengths, batching.capacity, np.lexsort((rng.random(count), -self.lengths)))
        return plan[rng.permutation(len(plan))]

    def _by_prefix(self, groups: np.ndarray, rng: np.random.Generator) -> Plan:
        """As many batches as the random order has."""
        batching = self.batching
        per_update = batching.examples_per_update(self.lengths)
        order, sizes = shuffled_groups(groups, per_update, rng)
        if self._planner is None:
            return self._in_fixed_batches(in_full_updates(order, sizes, per_update))
        bounds = bounds_by_tokens(
            self.lengths[order], sizes, len(self._planner), batching.ranks * batching.accumulation
        )
        return Plan(order, bounds)

    def _in_fixed_batches(self, order: np.ndarray) -> Plan:
        return Plan(order, np.append(np.arange(0, len(order), self.batching.examples), len(order)))

    def _trainer_order(self, epoch: int) -> np.ndarray:
        """The order of the stock Trainer's sampler, drawn as accelerate's seedable sampler draws it."""
        batching = self.batching
        generator = torch.Generator().manual_seed(batching.seed + epoch)
        if batching.order == "sequential":
            return np.arange(len(self.lengths))
        if batching.order == "group_by_length":
            group = (batching.examples or 1) * batching.accumulation
            return np.array(get_length_grouped_indices(self.lengths.tolist(), group, generator=generator))
        return torch.randperm(len(self.lengths), generator=generator).numpy()


def pack_stream(
    items: Iterable[T], length: Callable[[T], int], batching: Batching, buffer_size: int, epoch: int = 0
) -> Iterator[list[T]]:
    """Batches that hold each item once. At most `buffer_size` items and one batch are read ahead."""
    stream = iter(items)
    if batching.examples is not None:
        while batch := list(islice(stream, batching.examples)):
            if len(batch) == batching.examples or not batching.drop_last:
                yield batch
    elif batching.order in ("sequential", BY_PREFIX):
        yield from pack_in_order(stream, length, batching.capacity)
    else:
        rng = np.random.default_rng([batching.seed, epoch])
        held: list[T] = []
        while fresh := list(islice(stream, buffer_size)):
            buffer = held + fresh
            lengths = np.minimum([length(item) for item in buffer], batching.capacity)
            plan = plan_packs(lengths, batching.capacity, seed=int(rng.integers(2**32)))
            emptiest = int(plan.totals(lengths).argmin())  # waits for company from the next buffer
            held = [buffer[index] for index in plan[emptiest]]
            yield from ([buffer[index] for index in pack] for number, pack in enumerate(plan) if number != emptiest)
        if held and not batching.drop_last:
            yield held


def grouped_by_prefix(
    items: Iterable[T], tokens: Callable[[T], np.ndarray], batching: Batching, buffer_size: int, epoch: int
) -> Iterator[T]:
    """The items, reordered within each buffer so that those with a common prefix follow each other."""
    stream, rng = iter(items), np.random.default_rng([batching.seed, epoch])
    whole = (batching.examples or 0) * batching.accumulation * batching.ranks or 1  # a buffer ends where an update does
    while buffer := list(islice(stream, -(-buffer_size // whole) * whole)):
        openings = list(map(tokens, buffer))
        lengths = np.array(list(map(len, openings)))
        per_update = batching.examples_per_update(lengths)
        groups = Hashes.of([(np.concatenate(openings), lengths)]).groups(per_update)
        order, sizes = shuffled_groups(groups, per_update, rng)
        if batching.examples:
            order = in_full_updates(order, sizes, per_update)
        yield from map(buffer.__getitem__, order.tolist())


def pack_in_order(items: Iterable[T], length: Callable[[T], int], capacity: int) -> Iterator[list[T]]:
    """Consecutive items, cut where the next would pass `capacity`. A longer item stands alone."""
    batch: list[T] = []
    used = 0
    for item in items:
        if batch and used + length(item) > capacity:
            yield batch
            batch, used = [], 0
        batch.append(item)
        used += length(item)
    if batch:
        yield batch
