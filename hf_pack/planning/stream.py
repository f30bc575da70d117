"""Packing a stream through a bounded buffer."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import TypeVar

import numpy as np

from hf_pack.planning.binpack import plan_packs
from hf_pack.planning.prefixes import Hashes, in_full_updates, shuffled_groups
from hf_pack.planning.sampler import BY_PREFIX, Batching

T = TypeVar("T")


def pack_stream(
    items: Iterable[T], length: Callable[[T], int], how: Batching, buffer_size: int, epoch: int = 0
) -> Iterator[list[T]]:
    """Batches that hold each item once. At most `buffer_size` items and one batch are read ahead."""
    stream = iter(items)
    if how.examples is not None:
        while batch := list(islice(stream, how.examples)):
            if len(batch) == how.examples or not how.drop_last:
                yield batch
    elif how.order in ("sequential", BY_PREFIX):
        yield from pack_in_order(stream, length, how.capacity)
    else:
        yield from _pack_buffered(stream, length, how, buffer_size, np.random.default_rng([how.seed, epoch]))


def grouped_by_prefix(
    items: Iterable[T], tokens: Callable[[T], np.ndarray], how: Batching, buffer_size: int, epoch: int
) -> Iterator[T]:
    """The items, reordered within each buffer so that those with a common prefix follow each other."""
    stream, rng = iter(items), np.random.default_rng([how.seed, epoch])
    whole = (how.examples or 0) * how.accumulation * how.ranks or 1  # a buffer ends where an update does
    while buffer := list(islice(stream, -(-buffer_size // whole) * whole)):
        openings = list(map(tokens, buffer))
        lengths = np.array([len(own) for own in openings])
        per_update = how.examples_per_update(lengths)
        order, sizes = shuffled_groups(
            Hashes.of([(np.concatenate(openings), lengths)]).groups(per_update), per_update, rng
        )
        yield from map(
            buffer.__getitem__, (in_full_updates(order, sizes, per_update) if how.examples else order).tolist()
        )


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


def _pack_buffered(
    stream: Iterator[T], length: Callable[[T], int], how: Batching, buffer_size: int, rng: np.random.Generator
) -> Iterator[list[T]]:
    held: list[T] = []
    while fresh := list(islice(stream, buffer_size)):
        buffer = held + fresh
        lengths = np.minimum([length(item) for item in buffer], how.capacity)
        plan = plan_packs(lengths, how.capacity, seed=int(rng.integers(2**32)))
        emptiest = int(plan.totals(lengths).argmin())  # waits for company from the next buffer
        held = [buffer[index] for index in plan[emptiest]]
        yield from ([buffer[index] for index in pack] for number, pack in enumerate(plan) if number != emptiest)
    if held and not how.drop_last:
        yield held
