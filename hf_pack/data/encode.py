"""Raw records to token ids and labels, a batch at a time."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count, pairwise
from operator import or_
from typing import Any

from transformers import PreTrainedTokenizerBase

from hf_pack.core.example import IGNORE
from hf_pack.core.traits import Traits
from hf_pack.data import notes
from hf_pack.data.labels import encode_class, encode_label
from hf_pack.data.parse import PART_SUFFIX, TURN_LENGTHS, Record
from hf_pack.data.shapes import Columns, normal_name

Tokenised = dict[str, list[Any]]
Each = Callable[[Callable[[Record], Any]], list[Any]]  # applies a function to every record of the batch


@dataclass(frozen=True)
class ChatOptions:
    template: str | dict[str, str] | None = None  # None: the tokenizer's
    kwargs: dict[str, Any] = field(default_factory=dict)
    separate_turns: bool = False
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

    def __post_init__(self) -> None:
        self.chat = replace(self.chat, template=self.chat.template or getattr(self.tokenizer, "chat_template", None))
        if self.pair_format == "auto":  # a column called "prompt" is taken to be formatted already
            formatted = normal_name(self.columns.prompt or "") == "prompt"
            self.pair_format = "plain" if formatted or not self.chat.template else "chat"

    @property
    def templated(self) -> bool:
        columns = self.columns
        return not columns.text and bool(columns.messages or self.pair_format == "chat" or self.listed)

    def describe(self) -> str:
        names = ", ".join(name for name in self.columns.names() if name != self.columns.feedback)
        if not self.traits.causal or self.columns.text:
            return names
        how = (
            "chat template" + ", each turn in its own context" * self.chat.separate_turns
            if self.templated
            else "joined"
        )
        return f"{names}; {how}; loss on {'replies' if self.completion_only else 'all tokens'}"

    def __call__(self, batch: Mapping[str, list[Any]], indices: Sequence[int]) -> Tokenised:
        records = [dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True)]

        def each(read: Callable[[Record], Any]) -> list[Any]:
            values = []
            for index, record in zip(indices, records, strict=True):
                try:
                    values.append(read(record))
                except ValueError as error:
                    raise ValueError(f"Example {index}: {error}") from None
            return values

        if not self.columns.group:
            return self.how(self, each)
        result = self.labels(each)
        for name, column in self.columns.group:
            alone = replace(self, columns=self.columns.only(column))
            encoded = self.how(alone, each)
            if any(len(lengths) > 1 for lengths in encoded.pop(TURN_LENGTHS, ())):
                raise ValueError(f"separate_turns would make several sequences of {column!r}. Give it one reply.")
            if own := encoded.pop(notes.COLUMN, None):
                result[notes.COLUMN] = list(map(or_, own, result.get(notes.COLUMN, own)))
            result |= {f"{name}_{key}": values for key, values in encoded.items()}
        return result

    def prompt(self, record: Record) -> str:
        context = record.get(self.columns.context or "")
        return text_of(record, self.columns.prompt) + ("" if context in (None, "", []) else f"\n\n{context}")

    def translations(self, each: Each) -> Tokenised:
        result = {"input_ids": self.tokenizer(each(self.prompt), verbose=False)["input_ids"]}
        if self.columns.completion:
            targets = each(lambda record: text_of(record, self.columns.completion))
            result["labels"] = self.tokenizer(text_target=targets, verbose=False)["input_ids"]
        return result

    def texts(self, each: Each) -> Tokenised:
        columns, result = self.columns, {}
        names = (columns.text or "").split(",")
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
        return {"labels": each(lambda record: encode_label(record.get(column), self.traits))} if column else {}

    def tagged(self, each: Each) -> Tokenised:
        """A word's tag goes on its first token."""

        def words_and_tags(record: Record) -> tuple[list[str], list[int]]:
            words, tags = record.get(self.columns.text or ""), record.get(self.columns.label or "")
            if not isinstance(words, list) or not words or (self.columns.label and len(tags or ()) != len(words)):
                raise ValueError("token classification needs a non-empty list of words and one tag per word.")
            return words, [encode_class(tag, self.traits) for tag in tags or ()]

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


def text_of(record: Record, column: str | None) -> str:
    value = record.get(column or "")
    if isinstance(value, list | dict | bytes):
        raise ValueError(f"{column!r} holds a {type(value).__name__}, but text is needed. Name another column.")
    if value is None or not str(value).strip():
        raise ValueError(f"{column!r} is empty. Fill it in, or remove the example.")
    return str(value)
