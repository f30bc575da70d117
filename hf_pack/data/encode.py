"""Raw records to token ids and labels, a batch at a time."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count, islice, pairwise
from operator import or_
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from hf_pack.core.example import IGNORE
from hf_pack.core.traits import Traits
from hf_pack.data.chat.messages import as_json
from hf_pack.data.labels import encode_class, encode_label, read_label
from hf_pack.data.parse import PART_SUFFIX, TURNS
from hf_pack.data.records import COLUMN, BadExample, Record, in_batches, size_of
from hf_pack.data.shapes import Columns, Unread
from hf_pack.data.tokens import special_tokens_round, tokenise_texts

LONGEST_WHOLE = 2**20  # characters of a record that has to be tokenised at once
Tokenised = dict[str, list[Any]]
Each = Callable[[Callable[[Record], Any]], list[Any]]  # applies a function to every record of the batch


@dataclass(frozen=True)
class ChatOptions:
    template: str | dict[str, str] | None = None  # None: the tokenizer's
    kwargs: dict[str, Any] = field(default_factory=dict)
    separate_turns: bool | None = None
    date: str | None = None  # of the run's start, for a template that writes today's


@dataclass
class Encoder:
    """Picklable, and hashed by `datasets` to find its cached output."""

    how: Callable[["Encoder", Each], Tokenised]  # a method below, or `encode_causal`
    tokenizer: PreTrainedTokenizerBase
    traits: Traits
    columns: Columns
    completion_only: bool = True
    pair_format: str = "auto"
    chat: ChatOptions = field(default_factory=ChatOptions)
    padded: tuple[str, ...] = ()  # columns whose objects Arrow has filled with nulls
    listed: bool = False  # the first prompt is a list of messages
    generates: bool = False  # a record may lack its answer
    saved_stops: tuple[int, ...] = ()  # where the saved model will stop; the first follows a reply that ends otherwise
    unread: Unread = field(default_factory=Unread)
    class_names: tuple[str, ...] = ()  # what the dataset says that its label indices stand for
    running_text: bool = False
    refuses_idle_flags: bool = True  # a turn's wish for a loss that it would not get

    def __post_init__(self) -> None:
        self.chat = replace(self.chat, template=self.chat.template or getattr(self.tokenizer, "chat_template", None))
        if self.pair_format == "auto":
            self.pair_format = "chat" if self.chat.template else "plain"

    @property
    def templated(self) -> bool:
        columns = self.columns
        has_turns = columns.messages or self.listed or (columns.prompt and self.pair_format == "chat")
        return bool(has_turns) and not columns.text

    def describe(self) -> str:
        names = ", ".join(self.columns.names())
        if not self.traits.causal or self.columns.text:
            return names
        how = "chat template" if self.templated else "joined"
        return f"{names}; {how}; loss on {'replies' if self.completion_only else 'all tokens'}"

    def __call__(self, batch: Mapping[str, list[Any]], indices: Sequence[int]) -> Tokenised:
        return self.encode(
            [dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True)], indices
        )

    def encode(self, records: Sequence[Record], indices: Sequence[int]) -> Tokenised:
        records = [{name: None if _is_nan(value) else value for name, value in record.items()} for record in records]
        _each(records, indices, self._check)
        result: Tokenised = defaultdict(list)
        numbers = iter(indices)
        for batch in in_batches(records, len(records)):
            for name, values in self._encoded(partial(_each, batch, list(islice(numbers, len(batch))))).items():
                result[name] += values
        return dict(result)

    def _check(self, record: Record) -> None:
        if (
            not self.running_text
            and (size := size_of([record.get(name) for name in self.columns.names()])) > LONGEST_WHOLE
        ):
            raise ValueError(
                f"it has {size:,} characters, and only running text may have over {LONGEST_WHOLE:,}. Shorten it."
            )
        self.unread.check(record, self.columns)

    def _encoded(self, each: Each) -> Tokenised:
        if not self.columns.group:
            return self.how(self, each)
        result = self.labels(each)
        for name, column in self.columns.group:
            encoded = one_sequence_each(self.how(replace(self, columns=self.columns.only(column)), each), each, column)
            if noted := encoded.pop(COLUMN, None):
                result[COLUMN] = list(map(or_, noted, result.get(COLUMN, noted)))
            result |= {f"{name}_{key}": values for key, values in encoded.items()}
        return result

    def prompt(self, record: Record) -> str:
        """Its columns in order, with a blank line between. A passage that the prompt holds already is not repeated."""
        columns, prompt = self.columns, text_of(record, self.columns.prompt)
        lead, context = (
            [as_text(record.get(name)) for name in (names or "").split(",")]
            for names in (columns.lead, columns.context)
        )
        history = [record[columns.history or ""]] if has_history_in_prose(record, columns) else []
        lead = [text for text in (*history, *lead) if not (" " in text and text in prompt)]
        return "\n\n".join(filter(None, [*lead, prompt, *context]))

    def translations(self, each: Each) -> Tokenised:
        result = {"input_ids": self.tokenizer(each(self.prompt), verbose=False)["input_ids"]}
        if self.columns.completion:
            targets = each(lambda record: text_of(record, self.columns.completion))
            result["labels"] = self.tokenizer(text_target=targets, verbose=False)["input_ids"]
        return result

    def texts(self, each: Each) -> Tokenised:
        columns, result = self.columns, {}
        names = (columns.text or "").split(",")
        if self.running_text:
            ids = tokenise_texts(self.tokenizer, each(partial(text_of, column=columns.text)))
            before, after = special_tokens_round(self.tokenizer)
            return {"input_ids": [np.concatenate([before, text, after]) for text in ids]}
        for name in names:
            texts = [each(partial(text_of, column=column)) for column in (name, columns.text_pair) if column]
            encoded = self.tokenizer(*texts, verbose=False)
            result["input_ids" if len(names) == 1 else name + PART_SUFFIX] = encoded["input_ids"]
            if columns.text_pair and "token_type_ids" in encoded and len(names) == 1:
                result["token_type_ids"] = encoded["token_type_ids"]
        return result | self.labels(each)

    def spans(self, each: Each) -> Tokenised:
        """SQuAD's shape. The first answer is the target; a question without one points at the first token."""
        columns = self.columns
        encoded = self.tokenizer(
            *(each(partial(text_of, column=name)) for name in (columns.text, columns.text_pair)), verbose=False
        )
        result: Tokenised = {name: encoded[name] for name in ("input_ids", "token_type_ids") if name in encoded}
        rows = count()

        def ends(record: Record) -> tuple[int, int]:
            row, answers, context = next(rows), record.get(columns.label or ""), record[columns.text_pair or ""]
            if not isinstance(answers, Mapping) or not {"text", "answer_start"} <= set(answers):
                raise ValueError(f"{columns.label!r} must be like {{'text': ['...'], 'answer_start': [0]}}.")
            if not len(answers["text"]):
                return 0, 0
            text, start = answers["text"][0], answers["answer_start"][0]
            tokens = [encoded.char_to_token(row, at, sequence_index=1) for at in range(start, start + len(text))]
            if context[start : start + len(text)] != text or not (tokens := [at for at in tokens if at is not None]):
                raise ValueError(f"its answer {text!r} does not stand at character {start} of the context.")
            return tokens[0], tokens[-1]

        if columns.label:
            result["start_positions"], result["end_positions"] = map(list, zip(*each(ends), strict=True))
        return result

    def choices(self, each: Each) -> Tokenised:
        def pairs(record: Record) -> Any:
            if not isinstance(choices := record.get(self.columns.text_pair or ""), list) or not choices:
                raise ValueError(f"{self.columns.text_pair!r} must hold a list of texts.")
            return self.tokenizer([text_of(record, self.columns.text)] * len(choices), choices, verbose=False)

        encoded = each(pairs)
        names = [name for name in ("input_ids", "token_type_ids") if name in encoded[0]]
        return {name: [example[name] for example in encoded] for name in names} | self.labels(each)

    def labels(self, each: Each) -> Tokenised:
        column = self.columns.label
        return (
            {"labels": each(lambda record: encode_label(self._named(record.get(column)), self.traits))}
            if column
            else {}
        )

    def _named(self, label: Any) -> Any:
        if self.class_names and isinstance(label, list):
            return list(map(self._named, label))
        return self.class_names[label] if label in range(len(self.class_names)) else label

    def tagged(self, each: Each) -> Tokenised:
        """A word's tag goes on its first token."""

        def words_and_tags(record: Record) -> tuple[list[str], list[int]]:
            words, tags = (read_label(record.get(name or "")) for name in (self.columns.text, self.columns.label))
            if not isinstance(words, list) or not words or (self.columns.label and len(tags or ()) != len(words)):
                raise ValueError("token classification needs a non-empty list of words and one tag per word.")
            return words, [encode_class(tag, self.traits) for tag in self._named(tags) or ()]

        words, tags = zip(*each(words_and_tags), strict=True)
        ids, owners = zip(*(self._word_tokens(own) for own in words), strict=True)
        result: Tokenised = {"input_ids": list(ids)}
        if self.columns.label:
            result["labels"] = [
                [IGNORE if word in (None, before) else own[word] for before, word in pairwise([None, *row])]
                for row, own in zip(owners, tags, strict=True)
            ]
        return result

    def _word_tokens(self, words: list[str]) -> tuple[list[int], list[Any]]:
        """The ids, and the number of the word that each comes from."""
        encoded = self.tokenizer(words, is_split_into_words=True, return_special_tokens_mask=True, verbose=False)
        if getattr(self.tokenizer, "is_fast", False):
            return encoded["input_ids"], encoded.word_ids()
        alone = (self.tokenizer([word], is_split_into_words=True, add_special_tokens=False) for word in words)
        owners = [at for at, own in enumerate(alone) for _ in own["input_ids"]]
        opening = [*encoded["special_tokens_mask"], 0].index(0)
        return encoded["input_ids"], [*[None] * opening, *owners, *[None] * len(encoded["input_ids"])][
            : len(encoded["input_ids"])
        ]


def _each(records: Sequence[Record], indices: Sequence[int], read: Callable[[Record], Any]) -> list[Any]:
    values = []
    for index, record in zip(indices, records, strict=True):
        try:
            values.append(read(record))
        except ValueError as error:
            raise BadExample(index, str(error)) from None
    return values


def one_sequence_each(encoded: Tokenised, each: Each, column: str | None) -> Tokenised:
    """For a text that is compared or scored as a whole."""
    turns = iter(encoded.pop(TURNS, ()))

    def check(_: Record) -> None:
        if len(next(turns, ())) > 2:
            raise ValueError(
                f"{column!r} has several replies, which the chat template needs a sequence each for. Give it one "
                "reply, or set separate_turns=False to train on what the template shows of them."
            )

    each(check)
    return encoded


def has_history_in_prose(record: Record, columns: Columns) -> bool:
    history = record.get(columns.history or "")
    return isinstance(history, str) and not re.match(r"\s*(\Z|\[\s*[][{(])", history)


def _is_nan(value: Any) -> bool:
    """What pandas puts into an empty cell."""
    return isinstance(value, float) and value != value


def as_text(value: Any) -> str:
    """A list of passages or of choices has one to a line."""
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return "\n".join(value)
    return as_json(value) if isinstance(value, list | dict) else "" if value is None else str(value)


def text_of(record: Record, column: str | None) -> str:
    value = record.get(column or "")
    if isinstance(value, list | dict | bytes):
        raise ValueError(f"{column!r} holds a {type(value).__name__}, but text is needed. Name another column.")
    if value is None or not str(value).strip():
        raise ValueError(f"{column!r} is empty. Fill it in, or remove the example.")
    return str(value)
