"""Any dataset that a Trainer accepts, raw or tokenised, as a `Corpus` or a `Stream` of examples."""

import os
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import chain, count, islice
from typing import Any

import torch
from tqdm.auto import tqdm

from hf_pack.core.example import Example, Task, Traits
from hf_pack.core.ranks import world_size
from hf_pack.data.corpus import Corpus
from hf_pack.data.encode import Encoder
from hf_pack.data.overlong import Losses, Overlong, frame_ids
from hf_pack.data.parse import (
    LABELS,
    TARGET_MASKS,
    is_tokenised,
    parse_example,
    refuse_unpackable,
    used_columns,
)
from hf_pack.data.scan import is_arrow, reads_plainly, scan
from hf_pack.data.shapes import Columns, recognise

RECORDS_AT_A_TIME = 256


def is_stream(dataset: Any) -> bool:
    return isinstance(dataset, torch.utils.data.IterableDataset) or not hasattr(dataset, "__getitem__")


def column_values(dataset: Any, column: str) -> Iterable[Any]:
    return (
        dataset.with_format(None)[column]
        if reads_plainly(dataset)
        else (dataset[row][column] for row in range(len(dataset)))
    )


@dataclass(frozen=True)
class Reading:
    """How one dataset's records are read, decided from its first record."""

    encoder: Encoder | None  # None: tokenised already
    running_text: bool
    unused_columns: tuple[str, ...]


@dataclass(frozen=True)
class Preparation:
    """The options that decide what an example's tokens are."""

    traits: Traits
    tokenizer: Any = None
    columns: Columns = field(default_factory=Columns)
    max_length: int | None = None
    overlong: str = "auto"
    completion_only: bool = True
    pair_format: str = "auto"
    progress: bool = True

    def reading(self, record: Any) -> Reading:
        if not isinstance(record, Mapping):
            raise ValueError(f"An example must be a dict such as {{'text': ...}}, not a {type(record).__name__}.")
        names, models_text = list(record), self.traits.task in (Task.CAUSAL, Task.MASKED)
        if is_tokenised(names):
            refuse_unpackable(names, self.traits.uncarried)
            used = used_columns(names, self.traits)
            labelled = any(name in names for name in (*LABELS, *TARGET_MASKS))
            return Reading(None, models_text and not labelled, tuple(name for name in names if name not in used))
        columns = recognise(names, self.traits.task, self.columns)
        if self.tokenizer is None:
            raise ValueError(f"The columns {names} hold no input_ids. Pass a tokenizer as processing_class.")
        encoder = Encoder(self.tokenizer, self.traits, columns, self.completion_only, self.pair_format)
        unused = tuple(name for name in names if name not in (*columns.names(), *self.traits.arguments))
        return Reading(encoder, models_text and columns.text is not None and columns.text_pair is None, unused)

    def policy(self, reading: Reading, longest: int | None = None) -> Overlong:
        context = self.traits.context
        if self.max_length and context and self.max_length > context and (longest is None or longest > context):
            raise ValueError(f"max_length is {self.max_length} but the model reads at most {context} tokens. Lower it.")
        limit = self.max_length or min(filter(None, [longest, context]), default=None)
        if limit is None:
            raise ValueError("Neither the stream nor the model says how long an example can be. Set max_length.")
        policy = ("split" if reading.running_text else "truncate") if self.overlong == "auto" else self.overlong
        return Overlong(policy, limit, self.traits.task, frame_ids(self.tokenizer))

    def tokenised(self, dataset: Any) -> tuple[Any, Reading]:
        if not len(dataset):
            raise ValueError("The dataset is empty. Check its path, its split and any filter applied to it.")
        listed = isinstance(dataset, list) and all(isinstance(record, Mapping) for record in dataset)
        reading = self.reading({name: None for record in dataset for name in record} if listed else dataset[0])
        if reading.encoder is None:
            return dataset, reading
        if reads_plainly(dataset):
            return self._map(dataset.with_format(None), reading.encoder), reading
        if is_arrow(dataset):
            warnings.warn("hf_pack: the dataset's transform is applied once, when its text is tokenised.", stacklevel=2)
        rows = tqdm(range(len(dataset)), desc="Tokenising", delay=2, disable=not self.progress)
        return list(_encode_records((dataset[row] for row in rows), self)), reading

    def corpus(self, dataset: Any, reading: Reading) -> Corpus:
        """Of what `tokenised` returned."""
        sizes = scan(dataset, self.traits, progress=self.progress)
        overlong = self.policy(reading, int(sizes.longest_text.max()))
        corpus = Corpus(dataset, sizes, self.traits, overlong, self.progress)
        if not len(corpus):
            raise ValueError(f"Every example is longer than {overlong.limit} and was dropped. Raise max_length.")
        return corpus

    def _map(self, dataset: Any, encoder: Encoder) -> Any:
        """Cached by `datasets`, so the ranks that come second on a machine find the first one's work."""
        from datasets import config
        from datasets.fingerprint import Hasher

        from hf_pack import __version__

        encoder({name: [dataset[0][name]] for name in encoder.columns.names()}, [0])  # settles the tokenizer's state
        fingerprint, cache_file = Hasher.hash([__version__, dataset._fingerprint, encoder]), None
        if not dataset.cache_files and world_size() > 1:
            os.makedirs(config.HF_DATASETS_CACHE, exist_ok=True)
            cache_file = os.path.join(config.HF_DATASETS_CACHE, f"hf_pack-{fingerprint}.arrow")
        return dataset.map(
            encoder,
            batched=True,
            with_indices=True,
            remove_columns=[name for name in dataset.column_names if name not in _passed_on(encoder)],
            new_fingerprint=fingerprint,
            cache_file_name=cache_file,
            desc="Tokenising",
        )


class Stream:
    """An iterable dataset, a generator function or a generator, as checked examples."""

    def __init__(self, source: Iterable[Any] | Callable[[], Iterable[Any]], preparation: Preparation) -> None:
        self.traits, self.losses = preparation.traits, Losses()
        self._source: Any = source
        self._preparation = preparation
        self.restarts = not isinstance(source, Iterator)
        records = self._records()
        first = next(records, None)
        if first is None:
            raise ValueError("The stream is empty. Check its source and any filter applied to it.")
        if not self.restarts:
            self._source = chain([first], records)
        self.reading = preparation.reading(first)
        self.overlong = preparation.policy(self.reading)
        self.first = next(self._parsed(iter([first])))  # a template for filler and for sizing passes
        self.fingerprint = f"stream-{zlib.crc32(self.first.input_ids.tobytes()):08x}"
        self.first = replace(self.overlong, policy="truncate").pieces(self.first, Losses())[0]

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self._source, "set_epoch"):
            self._source.set_epoch(epoch)

    def whole_examples(self) -> Iterator[Example]:
        return self._parsed(self._records())

    def _parsed(self, records: Iterator[Any]) -> Iterator[Example]:
        for index, record in enumerate(
            records if self.reading.encoder is None else _encode_records(records, self._preparation)
        ):
            yield parse_example(record, index, self.traits)

    def shortened(self, examples: Iterable[Example]) -> Iterator[Example]:
        return (piece for example in examples for piece in self.overlong.pieces(example, self.losses))

    def __iter__(self) -> Iterator[Example]:
        return self.shortened(self.whole_examples())

    def _records(self) -> Iterator[Any]:
        return iter(self._source if isinstance(self._source, Iterable) else self._source())


def _passed_on(encoder: Encoder) -> set[str]:
    """Columns that a custom module's forward asks for by name."""
    return set(encoder.traits.arguments) - {*LABELS, *encoder.columns.names()}


def _encode_records(records: Iterator[Any], preparation: Preparation) -> Iterator[dict[str, Any]]:
    """The columns are recognised again for each chunk, because a later record may bring an optional one."""
    names: dict[str, None] = {}
    for start in count(step=RECORDS_AT_A_TIME):
        if not (chunk := list(islice(records, RECORDS_AT_A_TIME))):
            return
        names |= {name: None for record in chunk for name in record}
        encoder = preparation.reading(names).encoder
        if encoder is None:
            raise ValueError("Some examples are tokenised and others are not. Give them all in one form.")
        batch = {name: [record.get(name) for record in chunk] for name in encoder.columns.names()}
        encoded, passed_on = encoder(batch, range(start, start + len(chunk))), _passed_on(encoder)
        for row, record in enumerate(chunk):
            yield {name: record.get(name) for name in passed_on} | {name: encoded[name][row] for name in encoded}
