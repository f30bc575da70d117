"""Raw records to token ids and labels, a batch at a time."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from transformers import PreTrainedTokenizerBase

from hf_pack.core.example import IGNORE
from hf_pack.core.traits import Traits
from hf_pack.data.chat import Chat, Span, read_messages, read_tools
from hf_pack.data.labels import encode_class, encode_label
from hf_pack.data.parse import PART_SUFFIX, Record
from hf_pack.data.shapes import Columns, normal_name
from hf_pack.data.spans import SpanTokenizer

Tokenised = dict[str, list[Any]]
Each = Callable[[Callable[[Record], Any]], list[Any]]  # applies a function to every record of the batch


class _Rendered(NamedTuple):
    text: str
    targets: list[Span]
    templated: bool  # the chat template wrote the special tokens


@dataclass
class Encoder:
    """Picklable, and hashed by `datasets` to find its cached output."""

    how: Callable[["Encoder", Each], Tokenised]  # one of the public methods below
    tokenizer: PreTrainedTokenizerBase
    traits: Traits
    columns: Columns
    completion_only: bool = True
    pair_format: str = "auto"

    def __post_init__(self) -> None:
        if self.pair_format == "auto":  # a column called "prompt" is taken to be formatted already
            formatted = normal_name(self.columns.prompt or "") == "prompt"
            self.pair_format = "plain" if formatted or not getattr(self.tokenizer, "chat_template", None) else "chat"

    def describe(self) -> str:
        columns = self.columns
        if not self.traits.causal or columns.text:
            return ", ".join(columns.names())
        how = "chat template" if columns.messages or self.pair_format == "chat" else "joined"
        return f"{', '.join(columns.names())}; {how}; loss on {'replies' if self.completion_only else 'all tokens'}"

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
        result = self._labels(each)
        for name, column in self.columns.group:
            alone = replace(self, columns=self.columns.only(column))
            result |= {f"{name}_{key}": values for key, values in self.how(alone, each).items()}
        return result

    def causal(self, each: Each) -> Tokenised:
        if self.columns.text:
            texts = each(lambda record: _text(record, self.columns.text))
            encoded = self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
            opening = self._opening()
            return {"input_ids": [self._framed(ids, opening)[0] for ids in encoded]}
        chats: list[Chat] = []  # built on first need: plain pairs need no template
        rendered = each(lambda record: self._render(record, chats))
        texts, spans, templated = map(list, zip(*rendered, strict=True))
        result: Tokenised = {"input_ids": [], "labels": []}
        opening = self._opening()
        for (ids, supervised), whole in zip(
            SpanTokenizer(self.tokenizer)(texts, spans, templated), templated, strict=True
        ):
            if not whole:
                ids, before, after = self._framed(ids, opening)
                supervised = np.r_[np.zeros(before, dtype=bool), supervised, np.ones(after, dtype=bool)]
            result["input_ids"].append(ids)
            result["labels"].append(np.where(supervised, ids, IGNORE).tolist() if self.completion_only else ids)
        return result

    def _render(self, record: Record, chats: list[Chat]) -> _Rendered:
        columns = self.columns
        system = record.get(columns.system or "")
        asked = record.get(columns.messages or columns.prompt or "")
        if columns.messages:
            messages, first_target = read_messages(asked), 0
        else:
            answer = record.get(columns.completion or "")
            if not isinstance(asked, list) and self.pair_format == "plain":
                prompt = "\n\n".join(filter(None, [system, self._prompt(record)]))
                prompt += "" if normal_name(columns.prompt or "") == "prompt" or prompt[-1:].isspace() else "\n"
                text = prompt + _text(record, columns.completion)
                return _Rendered(text, [(len(prompt), len(text))], templated=False)
            messages = read_messages(asked) if isinstance(asked, list) else [_turn("user", self._prompt(record))]
            first_target = len(messages)
            plain_answer = not isinstance(answer, list)
            messages += (
                [_turn("assistant", _text(record, columns.completion))] if plain_answer else read_messages(answer)
            )
        if system and messages[0]["role"] != "system":
            messages, first_target = [_turn("system", system), *messages], first_target + 1
        if not chats:
            chats.append(Chat(self.tokenizer))
        tools = read_tools(record.get(columns.tools or ""))
        return _Rendered(*chats[0].render(messages, tools, first_target), templated=True)

    def _prompt(self, record: Record) -> str:
        context = record.get(self.columns.context or "")
        return _text(record, self.columns.prompt) + (f"\n\n{context}" if context else "")

    def _opening(self) -> list[int]:
        """The special tokens that the tokenizer puts before a text."""
        plain, framed = (self.tokenizer("a", add_special_tokens=add)["input_ids"] for add in (False, True))
        return framed[: framed.index(plain[0])] if plain and plain[0] in framed else []

    def _framed(self, ids: list[int], opening: list[int]) -> tuple[list[int], int, int]:
        """`ids` with BOS and EOS once each, and how many tokens that added at either end."""
        eos = self.tokenizer.eos_token_id
        before = [] if ids[: len(opening)] == opening else opening
        after = [] if eos is None or ids[-1:] == [eos] else [eos]
        return before + ids + after, len(before), len(after)

    def translations(self, each: Each) -> Tokenised:
        result = {"input_ids": self.tokenizer(each(self._prompt), verbose=False)["input_ids"]}
        if self.columns.completion:
            targets = each(lambda record: _text(record, self.columns.completion))
            result["labels"] = self.tokenizer(text_target=targets, verbose=False)["input_ids"]
        return result

    def texts(self, each: Each) -> Tokenised:
        columns, result = self.columns, {}
        names = (columns.text or "").split(",")
        for name in names:
            texts = [each(partial(_text, column=column)) for column in (name, columns.text_pair) if column]
            encoded = self.tokenizer(*texts, verbose=False)
            result["input_ids" if len(names) == 1 else name + PART_SUFFIX] = encoded["input_ids"]
            if columns.text_pair and "token_type_ids" in encoded and len(names) == 1:
                result["token_type_ids"] = encoded["token_type_ids"]
        return result | self._labels(each)

    def spans(self, each: Each) -> Tokenised:
        """SQuAD's shape. The first answer is the target; a question without one points at the first token."""
        columns = self.columns
        encoded = self.tokenizer(
            *(each(partial(_text, column=name)) for name in (columns.text, columns.text_pair)), verbose=False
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
            return self.tokenizer([_text(record, self.columns.text)] * len(choices), choices, verbose=False)

        encoded = each(pairs)
        names = [name for name in ("input_ids", "token_type_ids") if name in encoded[0]]
        return {name: [example[name] for example in encoded] for name in names} | self._labels(each)

    def _labels(self, each: Each) -> Tokenised:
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
        encoded = self.tokenizer(list(words), is_split_into_words=True, verbose=False)
        result: Tokenised = {"input_ids": encoded["input_ids"]}
        if self.columns.label:
            result["labels"] = [
                [
                    IGNORE if word is None or word == before else row_tags[word]
                    for before, word in _with_previous(encoded, row)
                ]
                for row, row_tags in enumerate(tags)
            ]
        return result


def _with_previous(encoded: Any, row: int) -> Any:
    words = encoded.word_ids(row)
    return zip([None, *words], words, strict=False)


def _turn(role: str, content: str) -> dict[str, Any]:
    return {"role": role, "content": content}


def _text(record: Record, column: str | None) -> str:
    value = record.get(column or "")
    if isinstance(value, list | dict | bytes):
        raise ValueError(f"{column!r} holds a {type(value).__name__}, but text is needed. Name another column.")
    if value is None or not str(value).strip():
        raise ValueError(f"{column!r} is empty. Fill it in, or remove the example.")
    return str(value)
