"""The batches of each epoch. Everything follows from the lengths, the options, the seed and the epoch's number."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from transformers.trainer_pt_utils import get_length_grouped_indices

from hf_pack.planning.balance import compute_cost, share_of_rank
from hf_pack.planning.binpack import Plan, Planner, plan_in_order

INCOMPLETE = 0.9  # under `drop_last`, a batch below this share of the usual fill counts as the incomplete one


@dataclass(frozen=True)
class Batching:
    capacity: int  # tokens per batch, when `examples` is None
    examples: int | None = None  # examples per batch, under a numeric packing ratio
    order: str = "random"  # a `train_sampling_strategy`
    seed: int = 0
    drop_last: bool = False
    accumulation: int = 1
    rank: int = 0
    ranks: int = 1
    hidden_size: int | None = None
    balance: bool = True

    def costs(self, lengths: np.ndarray) -> np.ndarray | None:
        return compute_cost(lengths, self.hidden_size) if self.balance and self.ranks > 1 else None


class Draw(NamedTuple):
    """One micro-batch. It carries its epoch because persistent dataloader workers never hear of a new one."""

    indices: list[int]
    epoch: int


class PackSampler:
    """Yields this rank's micro-batches: equally many in every epoch and on every rank."""

    def __init__(self, lengths: np.ndarray, batching: Batching) -> None:
        self.lengths, self.batching, self.epoch = lengths, batching, 0
        self._planner = None
        if batching.examples is None and batching.order not in ("sequential", "group_by_length"):
            self._planner = Planner(lengths, batching.capacity)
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
        how, epoch = self.batching, self.epoch
        plan, costs, per_update = self.plan(epoch), how.costs(self.lengths), how.ranks * how.accumulation
        for start in range(0, len(plan), per_update):
            packs = plan[start : start + per_update]
            for indices in share_of_rank(packs, costs, how.rank, how.ranks, -(-len(packs) // how.ranks)):
                yield Draw(indices, epoch)

    def plan(self, epoch: int) -> Plan:
        """The epoch's batches over all ranks, in training order."""
        plan = self._all_packs(epoch)
        if self._drops and self.batching.examples is None:
            plan = plan[np.delete(np.arange(len(plan)), plan.totals(self.lengths).argmin())]
        return plan[: self.packs]

    def _all_packs(self, epoch: int) -> Plan:
        how, count = self.batching, len(self.lengths)
        if how.examples is not None:
            return Plan(self._trainer_order(epoch), np.append(np.arange(0, count, how.examples), count))
        if self._planner is not None:
            return self._planner.plan([how.seed, epoch])
        if how.order == "sequential":
            return plan_in_order(self.lengths, how.capacity, np.arange(count))
        rng = np.random.default_rng([how.seed, epoch])
        plan = plan_in_order(self.lengths, how.capacity, np.lexsort((rng.random(count), -self.lengths)))
        return plan[rng.permutation(len(plan))]

    def _trainer_order(self, epoch: int) -> np.ndarray:
        """The order of the stock Trainer's sampler, drawn as accelerate's seedable sampler draws it."""
        how = self.batching
        generator = torch.Generator().manual_seed(how.seed + epoch)
        if how.order == "sequential":
            return np.arange(len(self.lengths))
        if how.order == "group_by_length":
            group = (how.examples or 1) * how.accumulation
            return np.array(get_length_grouped_indices(self.lengths.tolist(), group, generator=generator))
        return torch.randperm(len(self.lengths), generator=generator).numpy()
