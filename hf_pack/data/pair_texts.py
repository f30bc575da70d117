"""Raw preference pairs, in the shapes that people store them in, to the tokens of each side."""

import re
from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, replace
from operator import or_
from os.path import commonprefix
from typing import Any

from hf_pack.core.example import IGNORE
from hf_pack.data import causal, notes
from hf_pack.data.chat.messages import Message, as_turns, read_history, read_messages
from hf_pack.data.chat.render import Chat, Rendered
from hf_pack.data.conversations import render
from hf_pack.data.encode import Each, Encoder, Tokenised, has_history_in_prose, one_sequence_each, text_of
from hf_pack.data.notes import Note
from hf_pack.data.parse import Record
from hf_pack.data.shapes import SIDES
from hf_pack.data.spans import Text
from hf_pack.planning.prefixes import common_length

DIFFERS = "its prompt differs between the sides{}. Give both the same prompt, or remove the pair."
_RETOKENISED = 4  # so many of a prompt's last tokens may depend on how the answer begins
_MARKUP = re.compile(r"<[^<>]*>|\[[^][]*]|\b(system|user|human|assistant|model|instruction|response)\b|[\W_]", re.I)


def encode_pairs(encoder: Encoder, each: Each) -> Tokenised:
    columns = encoder.columns
    if columns.chosen is None:  # single texts to score, which end as the sides did
        if columns.prompt and encoder.tokenizer.cls_token_id is not None:
            both = copy(encoder)
            both.columns = replace(columns, chosen=columns.completion, rejected=columns.completion)
            singles = each(lambda record: _Pair.of(both, record))
            if all(own.plain for own in singles):
                return _as_sentences(both, singles, 0)
        framed = columns.text and encoder.tokenizer.cls_token_id is None
        return causal.encode_causal(encoder, each) if framed else causal.encode_scored(encoder, each)
    if not encoder.completion_only and encoder.traits.causal:
        raise ValueError("Pairs are compared on their answers only. Leave completion_only_loss on.")
    pairs: list[_Pair] = each(lambda record: _Pair.of(encoder, record))
    if not encoder.traits.causal and encoder.tokenizer.cls_token_id is not None and all(own.plain for own in pairs):
        sides = [_as_sentences(encoder, pairs, side) for side in (0, 1)]
    else:
        chat, waiting = causal.chat_of(encoder), iter(pairs)
        rendered = each(lambda record: next(waiting).rendered(encoder, chat, record))
        sides = [causal.tokenise_rendered(encoder, list(own)) for own in zip(*rendered, strict=True)]
        sides = [
            one_sequence_each(side, each, name)
            for side, name in zip(sides, (columns.chosen, columns.rejected), strict=True)
        ]
        if encoder.traits.causal:
            _start_together(*sides)
        else:
            sides = list(map(causal.without_targets, sides))
    noted = [own.pop(notes.COLUMN, [0] * len(pairs)) for own in sides]
    result = {f"{side}_{key}": values for side, own in zip(SIDES, sides, strict=True) for key, values in own.items()}
    return result | {notes.COLUMN: list(map(or_, *noted))}


def _as_sentences(encoder: Encoder, pairs: list["_Pair"], side: int) -> Tokenised:
    texts = [filter(None, (own.prompt and own.context(encoder), own.sides[side])) for own in pairs]
    encoded = [encoder.tokenizer(*own, verbose=False) for own in texts]
    return {name: [own[name] for own in encoded] for name in ("input_ids", "token_type_ids") if name in encoded[0]}


def _start_together(*sides: Tokenised) -> None:
    """A token may span the end of the prompt on one side only. The answers start where either leaves the prompt."""
    for row in range(len(sides[0]["labels"])):
        starts = [int((side["labels"][row] != IGNORE).argmax()) for side in sides]
        same = common_length(*(side["input_ids"][row] for side in sides))
        first = same if 0 < min(starts) - same <= _RETOKENISED else min(starts)
        for own, start in zip(sides, starts, strict=True):
            own["labels"][row][first:start] = own["input_ids"][row][first:start]


@dataclass
class _Pair:
    prompt: str | list[Message] | None  # None: the sides are whole texts
    sides: list[Any]  # each a text, or messages
    record: Record

    @classmethod
    def of(cls, encoder: Encoder, record: Record) -> "_Pair":
        columns = encoder.columns
        sides = [_side(encoder, record, column) for column in (columns.chosen, columns.rejected)]
        prompt: Any = as_turns(record.get(columns.prompt or ""), columns.prompt)
        prompt = read_messages(prompt, columns.prompt in encoder.padded) if isinstance(prompt, list) else prompt
        turns = record.get(columns.messages or "")
        turns = turns and read_messages(turns, columns.messages in encoder.padded)
        if any(isinstance(side, list) and side[0]["role"] != "assistant" for side in sides):
            return cls(
                *_apart(sides, prompt or (turns if turns and turns[-1]["role"] != "assistant" else None)), record
            )
        if turns:
            prompt = _with_earlier_turns(prompt, turns)
        if isinstance(prompt, list) and prompt[-1]["role"] == "assistant":
            raise ValueError("its prompt ends with the assistant's turn. End it before the answers that are compared.")
        if not isinstance(prompt, list) and (columns.prompt or columns.messages):
            prompt = text_of(record, columns.prompt or columns.messages)
        if prompt is None and any(isinstance(side, list) for side in sides):
            raise ValueError("it has answers but no prompt. Add a column 'prompt', or name yours with prompt_column.")
        if prompt is None and (
            beside := [own for own in (columns.system, columns.history, columns.tools) if record.get(own or "")]
        ):
            raise ValueError(f"its sides are whole texts, with no place for {beside[0]!r}. Write it into both.")
        return cls(prompt, sides, record)

    @property
    def plain(self) -> bool:
        return not any(isinstance(part, list) for part in (self.prompt, *self.sides))

    def context(self, encoder: Encoder) -> str:
        system, history = (self.record.get(own or "") for own in (encoder.columns.system, encoder.columns.history))
        rounds = [] if has_history_in_prose(self.record, encoder.columns) else read_history(history)
        earlier = [message["content"] for message in rounds]
        return "\n\n".join(filter(None, (system, *earlier, encoder.prompt(self.record))))

    def rendered(self, encoder: Encoder, chat: Chat, record: Record) -> list[Rendered]:
        if self.prompt is None:
            start = len(commonprefix(self.sides).removesuffix(" "))
            if not start and encoder.traits.causal:
                raise ValueError(DIFFERS.format(": the texts have no common start, and no column holds a prompt"))
            return [
                Rendered([Text(text, [(start, len(text))] * (start < len(text)))], templated=False)
                for text in self.sides
            ]
        name = encoder.columns.prompt or "prompt"
        alone = copy(encoder)
        alone.columns = replace(encoder.columns, prompt=name, completion="chosen", messages=None)
        records = [{**record, name: self.prompt, "chosen": side} for side in self.sides]
        sides = [render(alone, chat, side, trains_history=False) for side in records]
        thinks = [Note.THINKING_ON in Note(side.notes) for side in sides]
        if sides[0].separated == sides[1].separated and thinks[0] == thinks[1]:
            return sides
        # Only one side has reasoning, and the other has to follow the same prompt.
        switch = chat.template(alone.chat.kwargs).thinking_switch if any(thinks) else {}
        alone.chat = replace(alone.chat, kwargs=alone.chat.kwargs | switch)
        again = [render(alone, chat.separating(), side, trains_history=False) for side in records]
        return [side._replace(notes=side.notes | Note.THINKING_ON * any(thinks)) for side in again]


def _with_earlier_turns(prompt: Any, turns: list[Message]) -> Any:
    """A conversation beside a prompt has to hold it. If it goes on with an answer, the sides replace that."""
    if not prompt or (isinstance(prompt, list) and len(prompt) >= len(turns) - 1 and turns[-1]["role"] == "assistant"):
        return prompt or turns
    turns = turns[:-1] if turns[-1]["role"] == "assistant" and turns[1:] else turns
    said = _MARKUP.sub("", "".join(message["content"] for message in turns))
    if _MARKUP.sub("", prompt[-1]["content"] if isinstance(prompt, list) else str(prompt)) not in said:
        raise ValueError("its prompt is not in its conversation, so one would be lost. List either in unused_columns.")
    return turns


def _side(encoder: Encoder, record: Record, column: str | None) -> str | list[Message]:
    value = as_turns(record.get(column or ""), column)
    if not value or not isinstance(value, list | Mapping):
        return text_of(record if value or value == 0 else {}, column)
    messages = read_messages(value if isinstance(value, list) else [value], column in encoder.padded)
    last = messages[-1]
    if last["role"] != "assistant" or not (last["content"].strip() or "tool_calls" in last):
        raise ValueError(
            f"{column!r} ends without an answer: it is empty, or not the assistant's. Add one, or remove the pair."
        )
    return messages


def _apart(sides: list[Any], given: str | list[Message] | None) -> tuple[list[Message], list[Any]]:
    """Two whole conversations as their prompt and their answers. `given` is what another column calls the prompt."""

    def said(message: Message) -> tuple[Any, ...]:
        return message["role"], message["content"], message.get("tool_calls")

    if not all(isinstance(side, list) for side in sides):
        raise ValueError(DIFFERS.format(": only one of them is a whole conversation"))
    count = len(commonprefix([list(map(said, side[:-1])) for side in sides]))
    if not count or any(side[count]["role"] != "assistant" for side in sides):
        raise ValueError(DIFFERS.format(f", at message {count}"))
    prompt = sides[0][:count]
    if isinstance(given, list):
        agrees = all(said(own) in map(said, prompt) for own in given)
    else:
        text, contents = str(given or "").strip(), [own["content"] for own in prompt]
        bare = _MARKUP.sub("", text)  # it may be those messages with a template's marks
        agrees = any(text in own for own in contents) or bare in "".join(_MARKUP.sub("", own) for own in contents)
    if not agrees:
        raise ValueError("its prompt differs from the one that its sides begin with. Correct it, or remove the column.")
    return prompt, [side[count:] for side in sides]
