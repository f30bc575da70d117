"""How a dataset's records become tokenised ones: which columns are read, by what encoder, and up to what length."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tqdm.auto import tqdm
from transformers import PreTrainedTokenizerBase

from hf_pack import __version__
from hf_pack.core.machine import world_size
from hf_pack.data.causal import turn_ids
from hf_pack.data.chat.messages import spells_turns
from hf_pack.data.encode import ChatOptions, Encoder
from hf_pack.data.labels import class_names, knows
from hf_pack.data.overlong import Overlong, frame_ids
from hf_pack.data.pairs import Pairs
from hf_pack.data.parse import LABELS, TARGET_MASKS, is_tokenised
from hf_pack.data.records import BadExample, Record, in_batches, is_arrow, is_of_datasets, reads_plainly
from hf_pack.data.schemas import Schema
from hf_pack.data.shapes import Columns, Unread, normal_name

RECORDS_AT_A_TIME = 256
MAPPED_BYTES = 2**25  # of the records that `datasets` hands over at a time
SAMPLED_RECORDS = 32  # to tell which columns have a value per token


@dataclass(frozen=True)
class DatasetSpec:
    """How one dataset's records are read, decided from its first ones."""

    schema: Schema
    encoder: Encoder | None  # None: tokenised already
    running_text: bool
    passed_on: tuple[str, ...]  # columns that stay beside what the encoder makes
    unused_columns: tuple[str, ...]
    labelled: bool = False  # it came with its labels


@dataclass(frozen=True)
class DataOptions:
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
    class_names: dict[str, tuple[str, ...]] = field(default_factory=dict)  # by column
    evaluates: bool = False
    joins_prompts: bool = False  # a text in the column `prompt` goes through no template, as in TRL
    as_before_0_4: bool = False  # a run that is resumed keeps the defaults that it began with

    def suited_to(self, dataset: Any) -> tuple[Any, "DataOptions"]:
        """For a dataset of `datasets`, whose storage changes some values unless they are read with care."""
        if not is_of_datasets(dataset) or not getattr(dataset, "features", None):
            return dataset, self
        from hf_pack.data.exact import padded_columns, read_exactly

        classes = {column: names for column in dataset.features if (names := class_names(dataset, column))}
        return read_exactly(dataset), replace(self, padded=padded_columns(dataset.features), class_names=classes)

    def transformed(self, record: Record) -> Record:
        for transform in self.transforms:
            column = self.schema.weight_column
            record = {**({column: record[column]} if column and column in record else {}), **transform(record)}
        return record

    def spec(self, record: Any, sample: Sequence[Record] = ()) -> DatasetSpec:
        if not isinstance(record, Mapping):
            raise ValueError(f"An example must be a dict such as {{'text': ...}}, not a {type(record).__name__}.")
        names, schema = list(record), self.schema
        schema = schema if schema.weight_column in names else replace(schema, weight_column=None)
        splits = schema.models_text and not schema.grouped
        if is_tokenised(names):
            schema.refuse_unpackable(names, schema.traits.uncarried)
            if not self.as_before_0_4:
                kept = {name: record[name] for name in names if name not in self.columns.unused}
                schema.check_tokenised(kept, self.tokenizer)
            labelled = any(name in names for name in (*LABELS, *TARGET_MASKS))
            unused = tuple(name for name in names if not schema.reads(name))
            running_text = splits and not (labelled and self.as_before_0_4)
            return DatasetSpec(schema.fitted_to(sample) if sample else schema, None, running_text, (), unused, labelled)
        named = self.columns.among(names) if self.one_of_several else self.columns
        columns = schema.recognise(names, named)
        if self.tokenizer is None:
            raise ValueError(f"The columns {names} hold no input_ids. Pass a tokenizer as processing_class.")
        if schema.traits.causal and not named.text and spells_turns(record.get(columns.text)):
            raise BadExample(
                0,
                f"its {columns.text!r} holds a conversation's turns. To read them so, set messages_column="
                f"{columns.text!r}; to train on that text, text_column={columns.text!r}.",
            )
        schema = replace(schema, unlabelled_id=None)  # the collator would not have taken raw records
        others = [name for name in names if name not in columns.names()]
        passed_on = tuple(name for name in others if name == schema.weight_column or schema.carries(name))
        unused = tuple(name for name in others if name not in passed_on)
        running_text = splits and columns.text is not None and columns.text_pair is None
        teaches_replies = schema.models_text and not columns.text
        classes = self.class_names.get(columns.label or "", ())
        is_joined = self.joins_prompts and (self.pair_format, normal_name(columns.prompt or "")) == ("auto", "prompt")
        encoder = Encoder(
            how=type(schema).encode,
            tokenizer=self.tokenizer,
            traits=schema.traits,
            columns=columns,
            completion_only=self.assistant_only
            if columns.messages and self.assistant_only is not None
            else self.completion_only,
            pair_format="plain" if is_joined else self.pair_format,
            chat=self.chat,
            padded=tuple(name for name in self.padded if name in columns.names()),
            listed=any(_holds_turns(record.get(name)) for name in (columns.prompt, columns.chosen)),
            generates=schema.generates,
            saved_stops=self.saved_stops,
            unread=Unread.of(unused, named, teaches_replies or schema.traits.has_decoder),
            class_names=classes if knows(schema.traits, classes) else (),
            running_text=running_text,
        )
        return DatasetSpec(schema, self._as_it_began(encoder), running_text, passed_on, unused)

    def _as_it_began(self, encoder: Encoder) -> Encoder:
        if not self.as_before_0_4:
            return encoder
        columns, prompt = encoder.columns, normal_name(encoder.columns.prompt or "")
        context = columns.context if prompt in ("instruction", "question") else None
        system = columns.system if normal_name(columns.system or "") == "system" else None
        tools = columns.tools if encoder.templated else None
        return replace(
            encoder,
            columns=replace(columns, lead=None, context=context, system=system, reasoning=None, tools=tools),
            refuses_idle_flags=False,
            chat=replace(self.chat, separate_turns=bool(self.chat.separate_turns)),
            unread=Unread(),
        )

    def policy(self, reading: DatasetSpec, longest: int | None = None) -> Overlong:
        schema, context = self.schema, self.schema.traits.context
        if self.max_length and context and self.max_length > context and (longest is None or longest > context):
            raise ValueError(f"max_length is {self.max_length} but the model reads at most {context} tokens. Lower it.")
        limit = self.max_length or min(filter(None, [longest, context]), default=None)
        if limit is None:
            raise ValueError("Neither the stream nor the model says how long an example can be. Set max_length.")
        splits = not schema.grouped and (schema.labels_tokens or schema.traits.spans)
        policy, chosen = self.overlong, self.overlong == "auto" and not self.as_before_0_4
        if chosen:
            policy = "split" if reading.running_text or (splits and not schema.traits.causal) else "error"
        elif policy == "auto":
            policy = "split" if reading.running_text else "truncate"
        if policy == "split" and not splits:
            raise ValueError("overlong='split' needs a label per token, and one sequence per example. Use 'truncate'.")
        return Overlong(
            policy,
            limit,
            frame_ids(self.tokenizer),
            cuts_alike=bool(schema.sequences),
            pairs=isinstance(schema, Pairs),
            spans=schema.traits.spans,
            chosen=chosen,
            labelled=reading.labelled,
            turn_ids=turn_ids(self.tokenizer, self.chat)
            if chosen and policy == "split" and schema.traits.causal
            else (),
            context=context,
            evaluates=self.evaluates,
            closes_targets=self.as_before_0_4,
        )

    def tokenised(self, dataset: Any) -> tuple[Any, DatasetSpec]:
        if not len(dataset):
            raise ValueError("The dataset is empty. Check its path, its split and any filter applied to it.")
        dataset = _Transformed(dataset, self.transformed) if self.transforms else dataset
        listed = isinstance(dataset, list) and all(isinstance(record, Mapping) for record in dataset)
        sampled = range(0, len(dataset), -(-len(dataset) // SAMPLED_RECORDS)) if self.schema.carries_all else ()
        first = {name: None for record in dataset for name in record} | dict(dataset[0]) if listed else dataset[0]
        reading = self.spec(first, [dataset[row] for row in sampled])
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
        first: dict[str, Any] = {}
        start = 0
        for chunk in in_batches(records, RECORDS_AT_A_TIME):
            names |= {name: None for record in chunk for name in record}
            reading = self.spec(names | (first := first or dict(chunk[0])))
            if reading.encoder is None:
                raise ValueError("Some examples are tokenised and others are not. Give them all in one form.")
            encoded = reading.encoder.encode(chunk, range(start, start := start + len(chunk)))
            for row, record in enumerate(chunk):
                yield {name: record.get(name) for name in reading.passed_on} | {
                    key: encoded[key][row] for key in encoded
                }


def _holds_turns(value: Any) -> bool:
    return isinstance(value, list | Mapping) or spells_turns(value)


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

    encoder.encode([dataset[0]], [0])  # settles the tokenizer's state
    fingerprint, cache_file = Hasher.hash([__version__, dataset._fingerprint, encoder, passed_on]), None
    if not dataset.cache_files and world_size() > 1:
        os.makedirs(config.HF_DATASETS_CACHE, exist_ok=True)
        cache_file = os.path.join(config.HF_DATASETS_CACHE, f"hf_pack-{fingerprint}.arrow")
    return dataset.map(
        encoder,
        batched=True,
        batch_size=(size := _records_at_a_time(dataset.data.table)),
        writer_batch_size=size,
        with_indices=True,
        remove_columns=[name for name in dataset.column_names if name not in passed_on],
        new_fingerprint=fingerprint,
        cache_file_name=cache_file,
        desc="Tokenising",
    )


def _records_at_a_time(table: Any) -> int:
    """The most whose batches all stay within `MAPPED_BYTES`."""
    for size in (1000, 250, 64, 16, 4):
        if all(table.slice(start, size).nbytes <= MAPPED_BYTES for start in range(0, len(table), size)):
            return size
    return 1
