"""How a dataset's records become tokenised ones: which columns are read, by what encoder, and up to what length."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count, islice
from typing import Any

from tqdm.auto import tqdm
from transformers import PreTrainedTokenizerBase

from hf_pack import __version__
from hf_pack.core.ranks import world_size
from hf_pack.data.encode import ChatOptions, Encoder
from hf_pack.data.overlong import Overlong, frame_ids
from hf_pack.data.pairs import Pairs
from hf_pack.data.parse import LABELS, TARGET_MASKS, Record, is_tokenised
from hf_pack.data.scan import is_arrow, reads_plainly
from hf_pack.data.schemas import Schema
from hf_pack.data.shapes import Columns

RECORDS_AT_A_TIME = 256
SAMPLED_RECORDS = 32  # to tell which columns have a value per token


def column_values(dataset: Any, column: str) -> Sequence[Any]:
    if reads_plainly(dataset):
        return dataset.with_format(None)[column][:]
    return [dataset[row][column] for row in range(len(dataset))]


@dataclass(frozen=True)
class Reading:
    """How one dataset's records are read, decided from its first ones."""

    schema: Schema
    encoder: Encoder | None  # None: tokenised already
    running_text: bool
    passed_on: tuple[str, ...]  # columns that stay beside what the encoder makes
    unused_columns: tuple[str, ...]


@dataclass(frozen=True)
class Preparation:
    """The options that decide what an example's tokens are."""

    schema: Schema
    tokenizer: PreTrainedTokenizerBase | None = None
    columns: Columns = field(default_factory=Columns)
    max_length: int | None = None
    overlong: str = "auto"
    completion_only: bool = True
    pair_format: str = "auto"
    progress: bool = True
    transforms: tuple[Callable[[Record], Record], ...] = ()  # the user's, applied to each record first
    assistant_only: bool | None = None  # for conversations, in place of `completion_only`
    chat: ChatOptions = field(default_factory=ChatOptions)
    one_of_several: bool = False  # the named columns may be meant for another dataset
    padded: tuple[str, ...] = ()  # see `Encoder`
    saved_stops: tuple[int, ...] = ()  # see `Encoder`

    def suited_to(self, dataset: Any) -> tuple[Any, "Preparation"]:
        """For a dataset of `datasets`, whose storage changes some values unless they are read with care."""
        if not type(dataset).__module__.startswith("datasets.") or not getattr(dataset, "features", None):
            return dataset, self
        from hf_pack.data.exact import padded_columns, read_exactly

        return read_exactly(dataset), replace(self, padded=padded_columns(dataset.features))

    def transformed(self, record: Record) -> Record:
        for transform in self.transforms:
            column = self.schema.weight_column
            record = {**({column: record[column]} if column and column in record else {}), **transform(record)}
        return record

    def reading(self, record: Any, sample: Sequence[Record] = ()) -> Reading:
        if not isinstance(record, Mapping):
            raise ValueError(f"An example must be a dict such as {{'text': ...}}, not a {type(record).__name__}.")
        names, schema = list(record), self.schema
        schema = schema if schema.weight_column in names else replace(schema, weight_column=None)
        splits = schema.models_text and not schema.grouped
        if is_tokenised(names):
            schema.refuse_unpackable(names, schema.traits.uncarried)
            labelled = any(name in names for name in (*LABELS, *TARGET_MASKS))
            unused = tuple(name for name in names if not schema.reads(name))
            return Reading(schema.fitted_to(sample) if sample else schema, None, splits and not labelled, (), unused)
        columns = schema.recognise(names, self.columns.among(names) if self.one_of_several else self.columns)
        if self.tokenizer is None:
            raise ValueError(f"The columns {names} hold no input_ids. Pass a tokenizer as processing_class.")
        how = type(schema).encode
        only = self.assistant_only if columns.messages and self.assistant_only is not None else self.completion_only
        if self.chat.separate_turns and not only:
            raise ValueError(
                "separate_turns repeats each prompt, so only replies can be targets. Turn either option off."
            )
        padded, listed = (
            tuple(name for name in self.padded if name in columns.names()),
            any(isinstance(record.get(name), list | Mapping) for name in (columns.prompt, columns.chosen)),
        )
        encoder = Encoder(
            how,
            self.tokenizer,
            schema.traits,
            columns,
            only,
            self.pair_format,
            self.chat,
            padded,
            listed,
            schema.generates,
            self.saved_stops,
        )
        schema = replace(schema, unlabelled_id=None)  # the collator would not have taken raw records
        others = [name for name in names if name not in columns.names() or name == columns.feedback]
        passed_on = tuple(name for name in others if name == schema.weight_column or schema.carries(name))
        running_text = splits and columns.text is not None and columns.text_pair is None
        return Reading(
            schema, encoder, running_text, passed_on, tuple(name for name in others if name not in passed_on)
        )

    def policy(self, reading: Reading, longest: int | None = None) -> Overlong:
        context = self.schema.traits.context
        if self.max_length and context and self.max_length > context and (longest is None or longest > context):
            raise ValueError(f"max_length is {self.max_length} but the model reads at most {context} tokens. Lower it.")
        limit = self.max_length or min(filter(None, [longest, context]), default=None)
        if limit is None:
            raise ValueError("Neither the stream nor the model says how long an example can be. Set max_length.")
        policy = ("split" if reading.running_text else "truncate") if self.overlong == "auto" else self.overlong
        if policy == "split" and self.chat.separate_turns and not reading.running_text:
            raise ValueError(
                "overlong='split' would part a turn from its context, which separate_turns keeps. Use 'truncate'."
            )
        if policy == "split" and (self.schema.grouped or not self.schema.labels_tokens):
            raise ValueError("overlong='split' needs a label per token, and one sequence per example. Use 'truncate'.")
        return Overlong(
            policy, limit, frame_ids(self.tokenizer), bool(self.schema.sequences), isinstance(self.schema, Pairs)
        )

    def tokenised(self, dataset: Any) -> tuple[Any, Reading]:
        if not len(dataset):
            raise ValueError("The dataset is empty. Check its path, its split and any filter applied to it.")
        dataset = _Transformed(dataset, self.transformed) if self.transforms else dataset
        listed = isinstance(dataset, list) and all(isinstance(record, Mapping) for record in dataset)
        sampled = range(0, len(dataset), -(-len(dataset) // SAMPLED_RECORDS)) if self.schema.carries_all else ()
        first = {name: None for record in dataset for name in record} | dict(dataset[0]) if listed else dataset[0]
        reading = self.reading(first, [dataset[row] for row in sampled])
        if reading.encoder is None:
            return dataset, reading
        if reads_plainly(dataset):
            return _mapped(dataset.with_format(None), reading.encoder, reading.passed_on), reading
        if is_arrow(dataset):
            warnings.warn("hf_pack: the dataset's transform is applied once, when its text is tokenised.", stacklevel=2)
        rows = tqdm(range(len(dataset)), desc="Tokenising", delay=2, disable=not self.progress)
        return list(self.encoded(dataset[row] for row in rows)), reading

    def encoded(self, records: Iterable[Record]) -> Iterator[Record]:
        """The columns are recognised again for each chunk, because a later record may bring an optional one."""
        names: dict[str, None] = {}
        records = iter(records)
        for start in count(step=RECORDS_AT_A_TIME):
            if not (chunk := list(islice(records, RECORDS_AT_A_TIME))):
                return
            names |= {name: None for record in chunk for name in record}
            reading = self.reading(names)
            if reading.encoder is None:
                raise ValueError("Some examples are tokenised and others are not. Give them all in one form.")
            batch = {name: [record.get(name) for record in chunk] for name in reading.encoder.columns.names()}
            encoded = reading.encoder(batch, range(start, start + len(chunk)))
            for row, record in enumerate(chunk):
                yield {name: record.get(name) for name in reading.passed_on} | {
                    key: encoded[key][row] for key in encoded
                }


class _Transformed:
    def __init__(self, dataset: Any, transform: Callable[[Record], Record]) -> None:
        self._dataset, self._transform = dataset, transform

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> Record:
        return self._transform(self._dataset[index])


def _mapped(dataset: Any, encoder: Encoder, passed_on: tuple[str, ...]) -> Any:
    """Cached by `datasets`, so the ranks that come second on a machine find the first one's work."""
    from datasets import config
    from datasets.fingerprint import Hasher

    encoder({name: [dataset[0][name]] for name in encoder.columns.names()}, [0])  # settles the tokenizer's state
    fingerprint, cache_file = Hasher.hash([__version__, dataset._fingerprint, encoder, passed_on]), None
    if not dataset.cache_files and world_size() > 1:
        os.makedirs(config.HF_DATASETS_CACHE, exist_ok=True)
        cache_file = os.path.join(config.HF_DATASETS_CACHE, f"hf_pack-{fingerprint}.arrow")
    return dataset.map(
        encoder,
        batched=True,
        with_indices=True,
        remove_columns=[name for name in dataset.column_names if name not in passed_on],
        new_fingerprint=fingerprint,
        cache_file_name=cache_file,
        desc="Tokenising",
    )
