"""Data loaders that yield packs, and the size of their batches.

A training batch holds the stock Trainer's examples, unless the arguments ask for more or leave it to us. The loaders
shard by themselves, so accelerate must not be given them to shard again.
"""

import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset
from transformers import TrainingArguments
from transformers.trainer_utils import seed_worker

from hf_pack.core.example import Example
from hf_pack.core.machine import gather
from hf_pack.core.options import PackingOptions
from hf_pack.core.pack import Batch
from hf_pack.data.encode import RECORDS_AT_A_TIME
from hf_pack.data.source import Corpus, Source, Stream
from hf_pack.planning.passes import share_of_rank
from hf_pack.planning.profile import examples_per_update, row_length
from hf_pack.planning.sampler import BY_PREFIX, Batching, Draw, PackSampler, grouped_by_prefix, pack_stream
from hf_pack.training.packer import Packer
from hf_pack.training.resume import DataOrder

PROFILED_IN_A_STREAM = 256  # examples at its head
LEAST_BATCH = "_least_batch_size"  # on arguments from a command line that gave no batch size: the script's default
COMPARED_EXAMPLES = 64  # at the head of a stream, to tell whether all ranks read the same one


class BatchSize(NamedTuple):
    tokens: int  # what its rows hold
    examples: int | None  # None: as many as fit in `tokens`
    basis: str  # "stock", "given", "auto" or "chosen"


def batch_size(source: Source, args: TrainingArguments, options: PackingOptions, resumed: DataOrder) -> BatchSize:
    """`resumed` is the data order of a checkpoint. What the arguments leave open is taken from there."""
    rows, ratio = args.per_device_train_batch_size, options.packing_ratio
    longest, tokens_before = source.row_length * rows, resumed.tokens_per_batch
    if ratio == "auto" or (ratio is None and tokens_before):
        tokens = longest if options.max_length else rows * row_length(_lengths(source, options), rows)
        # Up to release 0.2.0, "auto" was the default, and the longest example set the length of a row.
        return BatchSize(tokens if tokens_before in (None, tokens) else longest, None, "auto")
    if ratio is None and getattr(args, LEAST_BATCH, None) == rows:
        if resumed.examples_per_update:
            update = resumed.examples_per_update
        elif isinstance(source, Corpus):
            update = examples_per_update(source.lengths, rows, args.num_train_epochs, args.max_steps)
        else:
            update = rows
        examples = max(1, update // (args.world_size * args.gradient_accumulation_steps))
        return BatchSize(source.row_length * examples, examples, "chosen")
    if not (examples := round(float(ratio or 1) * rows)):
        raise ValueError(f"packing_ratio={ratio} leaves no example in a batch. Raise it, or the batch size.")
    return BatchSize(longest, examples, "stock" if ratio is None else "given")


def _lengths(source: Source, options: PackingOptions) -> np.ndarray:
    if isinstance(source, Corpus):
        return source.lengths
    assert isinstance(source, Stream)
    head = source.head(min(PROFILED_IN_A_STREAM, options.stream_buffer_size)) or [source.first]
    return np.array(gather([source.spec.schema.size(example) for example in head])[0])


class PackLoader(DataLoader[Any]):
    """Carries what it reads, for the summary and for the size of returned logits."""

    source: Source
    packer: Packer
    batching: Batching
    buffer_size: int
    prompts: Any = None  # to generate from

    def set_epoch(self, epoch: int) -> None:
        if isinstance(self.batch_sampler, PackSampler) and isinstance(self.source, Corpus):
            self.source.check_size()
            self.batch_sampler.set_epoch(epoch)


def make_loader(
    source: Source, packer: Packer, batching: Batching, args: TrainingArguments, buffer_size: int
) -> PackLoader:
    workers = {
        "num_workers": args.dataloader_num_workers,
        "persistent_workers": args.dataloader_persistent_workers and packer.training,
        "multiprocessing_context": args.dataloader_multiprocessing_context if args.dataloader_num_workers else None,
        "prefetch_factor": args.dataloader_prefetch_factor,
        "worker_init_fn": partial(seed_worker, num_workers=args.dataloader_num_workers, rank=batching.rank),
    }
    # With a generator of its own, starting an epoch or an evaluation takes nothing from the global one.
    common: dict[str, Any] = {"collate_fn": _unchanged, "generator": torch.Generator().manual_seed(batching.seed)}
    pinned = args.dataloader_pin_memory and args.device.type == "cuda"
    if isinstance(source, Corpus):
        sampler = PackSampler(source.lengths, batching, source.hashes if batching.order == BY_PREFIX else None)
        loader = PackLoader(_Draws(source, packer), batch_sampler=sampler, pin_memory=pinned, **common, **workers)  # type: ignore[arg-type]
    else:
        # One worker at most: a stream that does not divide itself among several would be read once by each.
        assert isinstance(source, Stream)
        worker = workers | {"num_workers": 1, "persistent_workers": False} if args.dataloader_num_workers else {}
        batches = StreamBatches(
            source, packer, batching, buffer_size, partial(DataLoader, batch_size=None, **common), worker
        )
        loader = PackLoader(batches, batch_size=None, pin_memory=pinned, **common)
    loader.source, loader.packer, loader.batching, loader.buffer_size = source, packer, batching, buffer_size
    return loader


class _Draws(Dataset[Any]):
    def __init__(self, corpus: Corpus, packer: Packer) -> None:
        self.corpus, self.packer = corpus, packer

    def __len__(self) -> int:
        return len(self.corpus)

    def __getitem__(self, position: int) -> Example:
        return self.corpus[position]

    def __getitems__(self, draw: Draw) -> Batch:
        if not draw.indices:
            return self.packer.dummy(self.corpus.first)
        return self.packer.batch([self.corpus[position] for position in draw.indices], draw.epoch)


class _Chunks(IterableDataset[list[Example]]):
    def __init__(self, stream: Stream) -> None:
        self.stream = stream

    def __iter__(self) -> Iterator[list[Example]]:
        examples = self.stream.whole_examples()
        while chunk := list(islice(examples, RECORDS_AT_A_TIME // 4)):
            yield chunk


class StreamBatches(IterableDataset[Batch]):
    """Whole updates of a stream, equally many on every rank.

    When all ranks read the same stream, each plans the same packs and keeps its share. When the user has given each
    rank a stream of its own, a rank that has run dry yields dummy batches until all have.
    """

    def __init__(
        self,
        stream: Stream,
        packer: Packer,
        batching: Batching,
        buffer_size: int,
        reader: Callable[..., Iterable[list[Example]]],
        worker: dict[str, Any],
    ) -> None:
        self.stream, self.packer, self.batching = stream, packer, batching
        self.buffer_size, self.reader, self.worker = buffer_size, reader, worker
        self.resumed_batches = 0  # the Trainer skips these within one iteration, though they may span epochs
        self._epoch = 0

    def __iter__(self) -> Iterator[Batch]:
        to_skip, self.resumed_batches = self.resumed_batches, 0
        while True:
            self._epoch, before = self._epoch + 1, to_skip
            for batch in self._one_epoch(self._epoch - 1):
                to_skip -= 1
                yield batch
            if to_skip < 0 or to_skip == before:
                return

    def _one_epoch(self, epoch: int) -> Iterator[Batch]:
        batching = self.batching
        if self.packer.training:
            self.stream.set_epoch(epoch)
        else:
            self.stream.forget_counts()
        chunks = self.reader(_Chunks(self.stream), **self.worker if self.stream.starts_anew else {})
        examples = self.stream.shortened(chain.from_iterable(chunks))
        head = list(islice(examples, COMPARED_EXAMPLES))
        seen = gather((zlib.crc32(b"".join(example.input_ids.tobytes() for example in head)), head[:1]))
        if not (any_example := [example for _, first in seen for example in first]):
            return
        divided = len({checksum for checksum, _ in seen}) > 1
        if divided and not self.packer.training:
            raise ValueError("The ranks read different evaluation streams. Give each the whole stream, in one order.")
        if divided and batching.rank == 0:
            warnings.warn(
                "hf_pack: the ranks read different streams, so each trains on all of its own. If they are one stream "
                "in different orders, every example is repeated: seed its shuffling.",
                stacklevel=2,
            )
        rank, ranks = (0, 1) if divided else (batching.rank, batching.ranks)
        examples = chain(head, examples)
        if batching.order == BY_PREFIX:
            examples = grouped_by_prefix(
                examples, lambda example: example.grouped_by, replace(batching, ranks=ranks), self.buffer_size, epoch
            )
        packs = pack_stream(examples, self.packer.schema.size, batching, self.buffer_size, epoch)
        while True:
            update = list(islice(packs, ranks * batching.accumulation))
            if not any(gather(bool(update))):
                return
            flat = [example for pack in update for example in pack]
            positions = iter(range(len(flat)))
            numbered = [list(islice(positions, len(pack))) for pack in update]
            costs = batching.costs(np.array([self.packer.schema.size(example) for example in flat], dtype=np.int64))
            for hand in share_of_rank(numbered, costs, rank, ranks, batching.accumulation):
                yield self.packer.batch([flat[at] for at in hand], epoch) if hand else self.packer.dummy(any_example[0])


def _unchanged(item: Any) -> Any:
    return item
