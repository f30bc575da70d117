"""Raw records to token ids and labels, a batch at a time.

Each `Schema` names one `encode_*` function. Those for a causal LM and for preference pairs have their own modules.
"""

import copy
import json
import os
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice, pairwise
from operator import or_
from typing import Any

import numpy as np
import pyarrow as pa
from tqdm.auto import tqdm
from transformers import PreTrainedTokenizerBase

from hf_pack import __version__
from hf_pack.core.example import IGNORE
from hf_pack.core.machine import world_size
from hf_pack.core.pictures import NO_SIGHT
from hf_pack.data.chat.messages import IMAGE, as_json
from hf_pack.data.images import has_image_parts, holds_images, mismatch, unread_images
from hf_pack.data.labels import encode_class, encode_label, read_label
from hf_pack.data.options import DataOptions, DatasetSpec
from hf_pack.data.parse import PART_SUFFIX, SHOWN, TURNS
from hf_pack.data.records import (
    CHECKSUM,
    NOTES,
    BadExample,
    Data,
    Record,
    as_written,
    checksum_of,
    in_batches,
    is_arrow,
    is_nan,
    reads_plainly,
    size_of,
)
from hf_pack.data.shapes import Columns
from hf_pack.data.tokens import special_tokens_round, tokenise_texts

RECORDS_AT_A_TIME = 256
MAPPED_BYTES = 2**25  # of the records that `datasets` hands over at a time
SAMPLED_RECORDS = 32  # to tell which columns have a value per token
LONGEST_WHOLE = 2**20  # characters of a record that has to be tokenised at once

Tokenised = dict[str, list[Any]]  # a value for each record, by column
# `each(read, *lists)` is `map(read, records, *lists)` over a batch. A ValueError gets the number of its record.
Each = Callable[..., list[Any]]


def tokenise(dataset: Data, options: DataOptions) -> tuple[Data, DatasetSpec]:
    """For a dataset that has a size."""
    if not len(dataset):
        raise ValueError("The dataset is empty. Check its path, its split and any filter applied to it.")
    given = as_written(dataset, decodes_images=bool(options.transforms))
    dataset = _Transformed(given, options.transformed) if options.transforms else given
    first = dataset[0]
    if isinstance(dataset, list) and all(isinstance(record, Mapping) for record in dataset):
        first = {name: None for record in dataset for name in record} | dict(first)
    sampled = range(0, len(dataset), -(-len(dataset) // SAMPLED_RECORDS)) if options.schema.carries_all else ()
    spec = DatasetSpec.of(options, first, [dataset[row] for row in sampled], dataset=given)
    if not spec.raw:
        return dataset, spec
    if spec.images or (spec.schema.takes_images and holds_images(dataset, options.columns)):
        spec = DatasetSpec.of(options, first, dataset=given, with_images=True)
        return _WhenRead(dataset.with_format(None) if reads_plainly(dataset) else dataset, spec), spec
    if reads_plainly(dataset):
        return _mapped(dataset.with_format(None), spec), spec
    if is_arrow(dataset):
        warnings.warn("hf_pack: the dataset's transform is applied once, when its text is tokenised.", stacklevel=2)
    rows = tqdm(range(len(dataset)), desc="Tokenising", delay=2, disable=not options.progress)
    return list(tokenise_records((dataset[row] for row in rows), options, given)), spec


def tokenise_records(records: Iterable[Record], options: DataOptions, dataset: Data) -> Iterator[Record]:
    """The columns are recognised again for each chunk, because a later record may bring an optional one."""
    names: dict[str, None] = {}
    first: Record = {}
    start, images = 0, None
    for chunk in in_batches(records, RECORDS_AT_A_TIME):
        names |= {name: None for record in chunk for name in record}
        first = first or chunk[0]
        with_images = images is not None or (options.schema.takes_images and holds_images(chunk, options.columns))
        spec = DatasetSpec.of(options, {**names, **first}, dataset=dataset, with_images=with_images)
        spec = replace(spec, images=(images := images or spec.images))  # which remembers sizes
        if not spec.raw:
            raise ValueError("Some examples are tokenised and others are not. Give them all in one form.")
        encoded = _encode(spec, chunk, range(start, start + len(chunk)))
        start += len(chunk)
        yield from (_row(spec, record, encoded, row) for row, record in enumerate(chunk))


def tokenise_alone(spec: DatasetSpec, record: Record, index: int) -> Record:
    return _row(spec, record, _encode(spec, [record], [index]), 0)


def _row(spec: DatasetSpec, record: Record, encoded: Tokenised, row: int) -> Record:
    return {name: record.get(name) for name in spec.passed_on} | {key: encoded[key][row] for key in encoded}


@dataclass
class _WhenRead:
    """Records with images. Nothing of them is kept: most tokens are placeholders, and files may change between runs."""

    dataset: Data
    spec: DatasetSpec

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Record:
        return tokenise_alone(self.spec, self.dataset[index], index)


@dataclass
class _Transformed:
    dataset: Data
    transform: Callable[[Record], Record]

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Record:
        return self.transform(self.dataset[index])


def _mapped(dataset: Data, spec: DatasetSpec) -> Data:
    """Cached by `datasets`, so the ranks that come second on a machine find the first one's work."""
    from datasets import config
    from datasets.fingerprint import Hasher

    def encode(batch: Tokenised, indices: Sequence[int]) -> Tokenised:
        return _encode(spec, [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)], indices)

    _encode(spec, [dataset[0]], [0])  # settles the tokenizer's state
    options = replace(spec.options, max_length=None, overlong="auto", evaluates=False, progress=False)  # no matter here
    options = replace(options, tokenizer=_quick_to_hash(options.tokenizer), processor=None)
    fingerprint, cache_file = Hasher.hash([__version__, dataset._fingerprint, replace(spec, options=options)]), None
    if not dataset.cache_files and world_size() > 1:
        os.makedirs(config.HF_DATASETS_CACHE, exist_ok=True)
        cache_file = os.path.join(config.HF_DATASETS_CACHE, f"hf_pack-{fingerprint}.arrow")
    size = _records_at_a_time(dataset.data.table)
    return dataset.map(
        encode,
        batched=True,
        batch_size=size,
        writer_batch_size=size,
        with_indices=True,
        remove_columns=[name for name in dataset.column_names if name not in spec.passed_on],
        new_fingerprint=fingerprint,
        cache_file_name=cache_file,
        desc="Tokenising",
    )


def _quick_to_hash(tokenizer: PreTrainedTokenizerBase | None) -> PreTrainedTokenizerBase | None:
    """A copy with its vocabulary and merges as texts. `datasets` would take seconds to pickle them entry by entry."""
    if not getattr(tokenizer, "is_fast", False):
        return tokenizer
    tokenizer = copy.copy(tokenizer)
    for name in vars(tokenizer).keys() & {"_vocab", "_merges"}:
        vars(tokenizer)[name] = json.dumps(vars(tokenizer)[name], sort_keys=True, default=repr)
    return tokenizer


def _records_at_a_time(table: pa.Table) -> int:
    """The most whose batches all stay within `MAPPED_BYTES`."""
    for size in (1000, 250, 64, 16, 4):
        if all(table.slice(start, size).nbytes <= MAPPED_BYTES for start in range(0, len(table), size)):
            return size
    return 1


def _encode(spec: DatasetSpec, records: Sequence[Record], indices: Sequence[int]) -> Tokenised:
    records = [{name: None if is_nan(value) else value for name, value in record.items()} for record in records]
    if spec.images is not None:
        records = _each(records, indices, partial(spec.images.looked_at, columns=spec.columns))
    _each(records, indices, partial(_check, spec))
    result: Tokenised = defaultdict(list, {CHECKSUM: [checksum_of(spec.columns.values(record)) for record in records]})
    numbers, encode = iter(indices), _encode_group if spec.columns.group else spec.schema.encode
    for batch in in_batches(records, len(records)):
        for name, values in encode(spec, partial(_each, batch, list(islice(numbers, len(batch))))).items():
            result[name] += values
    return dict(result) | ({SHOWN: [record[SHOWN] for record in records]} if spec.images else {})


def _each(records: Sequence[Record], indices: Sequence[int], read: Callable[..., object], *lists: Iterable) -> list:
    values = []
    for index, *arguments in zip(indices, records, *lists, strict=True):
        try:
            values.append(read(*arguments))
        except ValueError as error:
            raise BadExample(index, str(error)) from None
    return values


def _check(spec: DatasetSpec, record: Record) -> None:
    if not spec.running_text and (size := size_of(spec.columns.values(record))) > LONGEST_WHOLE:
        raise ValueError(
            f"it has {size:,} characters, and only running text may have over {LONGEST_WHOLE:,}. Shorten it."
        )
    if spec.images is None and any(map(has_image_parts, spec.columns.values(record))):
        raise ValueError(f"a message holds an image, which this model cannot be trained on. {NO_SIGHT}")
    if spec.schema.takes_images and (unread := unread_images(record, spec.unused_columns, spec.options.columns)):
        raise ValueError(
            f"its {unread[0]!r} holds an image, which would be left unread. Set image_column={','.join(unread)!r}, or "
            f"unused_columns={unread}."
        )
    expects_images = spec.schema.takes_images and hasattr(spec.options.processor, "image_token")
    if expects_images and spec.images is None and (places := str(spec.columns.values(record)).count(IMAGE)):
        raise ValueError(mismatch(places, 0))
    spec.unread.check(record, spec.columns)


def _encode_group(spec: DatasetSpec, each: Each) -> Tokenised:
    """Each sequence that an objective names is encoded alone: as an answer to the prompt, if there is one."""
    sequences, part = {}, "completion" if spec.columns.prompt else "text"
    for name, column in spec.columns.group:
        alone = spec.with_columns(group=(), label=None, **{part: column})
        sequences[name] = one_sequence_each(spec.schema.encode(alone, each), each, column)
    return encode_labels(spec, each) | side_by_side(sequences)


def side_by_side(sequences: Mapping[str, Tokenised]) -> Tokenised:
    """The columns of each under its name, and the notes of all."""
    result: Tokenised = {}
    for name, encoded in sequences.items():
        if notes := encoded.pop(NOTES, None):
            result[NOTES] = list(map(or_, notes, result.get(NOTES, notes)))
        result |= {f"{name}_{key}": values for key, values in encoded.items()}
    return result


def one_sequence_each(encoded: Tokenised, each: Each, column: str | None) -> Tokenised:
    """For a text that is compared or scored as a whole."""

    def check(_: Record, sizes: list[int]) -> None:
        if len(sizes) > 2:
            raise ValueError(
                f"{column!r} has several replies, which the chat template needs a sequence each for. Give it one "
                "reply, or set separate_turns=False to train on what the template shows of them."
            )

    if TURNS in encoded:
        each(check, encoded.pop(TURNS))
    return encoded


def encode_texts(spec: DatasetSpec, each: Each) -> Tokenised:
    columns, tokenizer = spec.columns, spec.tokenizer
    if spec.running_text:
        before, after = special_tokens_round(tokenizer)
        texts = tokenise_texts(tokenizer, texts_of(each, columns.text))
        return {"input_ids": [np.concatenate([before, ids, after]) for ids in texts]}
    result, names = {}, (columns.text or "").split(",")
    for name in names:
        encoded = tokenizer(*(texts_of(each, column) for column in (name, columns.text_pair) if column), verbose=False)
        if len(names) > 1:
            result[name + PART_SUFFIX] = encoded["input_ids"]
        else:
            result = inputs_of(encoded) if columns.text_pair else {"input_ids": encoded["input_ids"]}
    return result | encode_labels(spec, each)


def encode_translations(spec: DatasetSpec, each: Each) -> Tokenised:
    result = {"input_ids": spec.tokenizer(each(partial(prompt_of, spec.columns)), verbose=False)["input_ids"]}
    if spec.columns.completion:
        targets = texts_of(each, spec.columns.completion)
        result["labels"] = spec.tokenizer(text_target=targets, verbose=False)["input_ids"]
    return result


def encode_spans(spec: DatasetSpec, each: Each) -> Tokenised:
    """SQuAD's shape. The first answer is the target; a question without one points at the first token."""
    columns = spec.columns
    questions, contexts = texts_of(each, columns.text), texts_of(each, columns.text_pair)
    encoded = spec.tokenizer(questions, contexts, verbose=False)

    def ends(record: Record, row: int) -> tuple[int, int]:
        answers = record.get(columns.label or "")
        if not isinstance(answers, Mapping) or not {"text", "answer_start"} <= set(answers):
            raise ValueError(f"{columns.label!r} must be like {{'text': ['...'], 'answer_start': [0]}}.")
        if not len(answers["text"]):
            return 0, 0
        text, start = answers["text"][0], answers["answer_start"][0]
        tokens = [encoded.char_to_token(row, at, sequence_index=1) for at in range(start, start + len(text))]
        tokens = [token for token in tokens if token is not None]
        if contexts[row][start : start + len(text)] != text or not tokens:
            raise ValueError(f"its answer {text!r} does not stand at character {start} of the context.")
        return tokens[0], tokens[-1]

    if not columns.label:
        return inputs_of(encoded)
    starts, stops = zip(*each(ends, range(len(contexts))), strict=True)
    return inputs_of(encoded) | {"start_positions": list(starts), "end_positions": list(stops)}


def encode_choices(spec: DatasetSpec, each: Each) -> Tokenised:
    def pairs(record: Record) -> Record:
        if not isinstance(choices := record.get(spec.columns.text_pair or ""), list) or not choices:
            raise ValueError(f"{spec.columns.text_pair!r} must hold a list of texts.")
        return spec.tokenizer([text_of(record, spec.columns.text)] * len(choices), choices, verbose=False)

    return inputs_of_each(each(pairs)) | encode_labels(spec, each)


def encode_tagged(spec: DatasetSpec, each: Each) -> Tokenised:
    """A word's tag goes on its first token."""
    columns = spec.columns

    def tagged(record: Record) -> tuple[list[int], list[int]]:
        words, tags = (read_label(record.get(name or "")) for name in (columns.text, columns.label))
        if not isinstance(words, list) or not words or (columns.label and len(tags or ()) != len(words)):
            raise ValueError("token classification needs a non-empty list of words and one tag per word.")
        classes = [encode_class(tag, spec.traits) for tag in _named(spec, tags) or ()]
        ids, owners = word_tokens(spec.tokenizer, words)
        firsts = pairwise([None, *owners]) if columns.label else ()
        return ids, [IGNORE if word is None or word == before else classes[word] for before, word in firsts]

    ids, labels = zip(*each(tagged), strict=True)
    return {"input_ids": list(ids), "labels": list(labels)} if columns.label else {"input_ids": list(ids)}


def word_tokens(tokenizer: PreTrainedTokenizerBase, words: list[str]) -> tuple[list[int], list[int | None]]:
    """The ids, and the number of the word that each comes from."""
    encoded = tokenizer(words, is_split_into_words=True, return_special_tokens_mask=True, verbose=False)
    ids = encoded["input_ids"]
    if getattr(tokenizer, "is_fast", False):
        return ids, encoded.word_ids()
    owners: list[int | None] = [None] * [*encoded["special_tokens_mask"], 0].index(0)
    for number, word in enumerate(words):
        owners += [number] * len(tokenizer([word], is_split_into_words=True, add_special_tokens=False)["input_ids"])
    return ids, (owners + [None] * len(ids))[: len(ids)]


def encode_labels(spec: DatasetSpec, each: Each) -> Tokenised:
    if not (column := spec.columns.label):
        return {}
    return {"labels": each(lambda record: encode_label(_named(spec, record.get(column)), spec.traits))}


def _named(spec: DatasetSpec, label: Any) -> Any:
    if spec.class_names and isinstance(label, list):
        return [_named(spec, item) for item in label]
    return spec.class_names[label] if label in range(len(spec.class_names)) else label


def inputs_of(encoded: Record) -> Tokenised:
    """What a model reads of a tokenizer's output for pairs of texts."""
    return {name: encoded[name] for name in ("input_ids", "token_type_ids") if name in encoded}


def inputs_of_each(outputs: Sequence[Record]) -> Tokenised:
    return {name: [encoded[name] for encoded in outputs] for name in inputs_of(outputs[0])}


def prompt_of(columns: Columns, record: Record) -> str:
    """Its columns in order, with a blank line between. A passage that the prompt holds already is not repeated."""
    prompt = text_of(record, columns.prompt)
    lead = [as_text(record.get(name)) for name in (columns.lead or "").split(",")]
    context = [as_text(record.get(name)) for name in (columns.context or "").split(",")]
    if has_history_in_prose(record, columns):
        lead.insert(0, record[columns.history or ""])
    lead = [text for text in lead if not (" " in text and text in prompt)]
    return "\n\n".join(filter(None, [*lead, prompt, *context]))


def has_history_in_prose(record: Record, columns: Columns) -> bool:
    history = record.get(columns.history or "")
    return isinstance(history, str) and not re.match(r"\s*(\Z|\[\s*[][{(])", history)


def as_text(value: object) -> str:
    """A list of passages or of choices has one to a line."""
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return "\n".join(value)
    return as_json(value) if isinstance(value, list | dict) else "" if value is None else str(value)


def texts_of(each: Each, column: str | None) -> list[str]:
    return each(partial(text_of, column=column))


def text_of(record: Record, column: str | None) -> str:
    value = record.get(column or "")
    if isinstance(value, list | dict | bytes):
        raise ValueError(f"{column!r} holds a {type(value).__name__}, but text is needed. Name another column.")
    if value is None or not str(value).strip():
        raise ValueError(f"{column!r} is empty. Fill it in, or remove the example.")
    return str(value)
