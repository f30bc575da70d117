"""Data loaders that yield packs. They shard by themselves, so accelerate must not be given them to shard again."""

import warnings
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset
from transformers.trainer_utils import seed_worker

from hf_pack.collator import DataCollatorForPacking
from hf_pack.core.example import Example, Task
from hf_pack.core.pack import Batch
from hf_pack.core.ranks import gather
from hf_pack.data.corpus import Corpus
from hf_pack.data.masking import MaskingRates
from hf_pack.data.overlong import Losses, Overlong, frame_ids
from hf_pack.data.source import RECORDS_AT_A_TIME, Stream
from hf_pack.planning.balance import share_of_rank
from hf_pack.planning.passes import split_into_passes
from hf_pack.planning.sampler import Batching, Draw, PackSampler
from hf_pack.planning.stream import pack_stream

FILLER_TOKENS = 8
COMPARED_EXAMPLES = 64  # at the head of a stream, to tell whether all ranks read the same one


@dataclass(frozen=True)
class Packer:
    """The collator as a trainer uses it: with reproducible masks, filler batches and passes."""

    collator: DataCollatorForPacking
    rates: MaskingRates
    seed: int
    training: bool

    @property
    def task(self) -> Task:
        return self.collator._traits.task

    def masked(self, example: Example, epoch: int = 0) -> Example:
        key = (self.seed, 1 + epoch, example.index) if self.training else (self.seed, 0, 0)
        return self.collator._masked(example, self.rates, key)

    def batch(self, examples: Sequence[Example], epoch: int = 0) -> Batch:
        return self.collator._collate([self.masked(example, epoch) for example in examples])

    def filler(self, like: Example) -> Batch:
        """A few tokens that count for nothing, for a rank that has to stay in step."""
        shorten = Overlong("truncate", FILLER_TOKENS, self.task, frame_ids(self.collator.tokenizer))
        return self.collator._collate([self.masked(shorten.pieces(like, Losses())[0])], weightless=True)

    def passes(self, batch: Batch, limit: int, sharing: bool) -> list[Batch]:
        examples = batch["pack"].examples
        groups = split_into_passes(examples, self.task, limit, sharing and batch["pack"].sharing is not None)
        if len(groups) == 1:
            return [batch]
        return [self.collator._collate([examples[at] for at in group]) for group in groups]


class PackLoader(DataLoader[Any]):
    """Carries what it reads, for the summary and for the size of returned logits."""

    source: Corpus | Stream
    packer: Packer
    batching: Batching
    buffer_size: int

    def set_epoch(self, epoch: int) -> None:
        if isinstance(self.batch_sampler, PackSampler):
            self.batch_sampler.set_epoch(epoch)


def make_loader(source: Corpus | Stream, packer: Packer, how: Batching, args: Any, buffer_size: int) -> PackLoader:
    workers = {
        "num_workers": args.dataloader_num_workers,
        "persistent_workers": args.dataloader_persistent_workers and packer.training,
        "multiprocessing_context": args.dataloader_multiprocessing_context if args.dataloader_num_workers else None,
        "prefetch_factor": args.dataloader_prefetch_factor,
        "worker_init_fn": partial(seed_worker, num_workers=args.dataloader_num_workers, rank=how.rank),
    }
    # With a generator of its own, starting an epoch or an evaluation takes nothing from the global one.
    common = {"collate_fn": _unchanged, "generator": torch.Generator().manual_seed(how.seed)}
    pinned = args.dataloader_pin_memory and args.device.type == "cuda"
    if isinstance(source, Corpus):
        sampler = PackSampler(source.lengths, how)
        loader = PackLoader(_Draws(source, packer), batch_sampler=sampler, pin_memory=pinned, **common, **workers)  # type: ignore[arg-type]
    else:
        # One worker at most: a stream that does not divide itself among several would be read once by each.
        in_worker = source.restarts and args.dataloader_num_workers
        reading = common | (workers | {"num_workers": 1, "persistent_workers": False} if in_worker else {})
        batches = StreamBatches(source, packer, how, buffer_size, reading)
        loader = PackLoader(batches, batch_size=None, pin_memory=pinned, **common)  # type: ignore[arg-type]
    loader.source, loader.packer, loader.batching, loader.buffer_size = source, packer, how, buffer_size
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
            return self.packer.filler(self.corpus.first)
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
    rank a stream of its own, a rank that has run dry yields filler until all have.
    """

    def __init__(
        self, stream: Stream, packer: Packer, how: Batching, buffer_size: int, reading: dict[str, Any]
    ) -> None:
        self.stream, self.packer, self.how = stream, packer, how
        self.buffer_size, self.reading = buffer_size, reading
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
        how, task = self.how, self.packer.task
        if self.packer.training:
            self.stream.set_epoch(epoch)
        else:
            self.stream.losses = Losses()
        chunks = DataLoader(_Chunks(self.stream), batch_size=None, **self.reading)
        examples = self.stream.shortened(chain.from_iterable(chunks))
        head = list(islice(examples, COMPARED_EXAMPLES))
        seen = gather((zlib.crc32(b"".join(example.input_ids.tobytes() for example in head)), head[:1]))
        if not (any_example := [example for _, own in seen for example in own]):
            return
        divided = len({checksum for checksum, _ in seen}) > 1
        if divided and not self.packer.training:
            raise ValueError("The ranks read different evaluation streams. Give each the whole stream, in one order.")
        if divided and how.rank == 0:
            warnings.warn(
                "hf_pack: the ranks read different streams, so each trains on all of its own. If they are one stream "
                "in different orders, every example is repeated: seed its shuffling.",
                stacklevel=2,
            )
        rank, ranks = (0, 1) if divided else (how.rank, how.ranks)
        packs = pack_stream(chain(head, examples), lambda example: example.tokens(task), how, self.buffer_size, epoch)
        while True:
            update = list(islice(packs, ranks * how.accumulation))
            if not any(gather(bool(update))):
                return
            flat = [example for pack in update for example in pack]
            positions = iter(range(len(flat)))
            numbered = [list(islice(positions, len(pack))) for pack in update]
            costs = how.costs(np.array([example.tokens(task) for example in flat], dtype=np.int64))
            for own in share_of_rank(numbered, costs, rank, ranks, how.accumulation):
                yield self.packer.batch([flat[at] for at in own], epoch) if own else self.packer.filler(any_example[0])


def _unchanged(item: Any) -> Any:
    return item
