"""Preference pairs, raw or tokenised, in the shapes that people store them in.

A pair is one example: two sequences that open with the same prompt.

    chosen     [ 7,  8,  9,  4,  2]      labels   [-100, -100, -100,  4,  2]
    rejected   [ 7,  8,  9,  5,  6,  2]           [-100, -100, -100,  5,  6,  2]
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from os.path import commonprefix
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from hf_pack.core.example import IGNORE, MAIN, Example, TokenSequence
from hf_pack.data import causal, parse, shapes
from hf_pack.data.chat.messages import Message, as_turns, read_history, read_messages
from hf_pack.data.chat.render import Chat, Rendered
from hf_pack.data.encode import (
    Each,
    Tokenised,
    has_history_in_prose,
    inputs_of_each,
    one_sequence_each,
    prompt_of,
    side_by_side,
    text_of,
)
from hf_pack.data.options import DatasetSpec
from hf_pack.data.parse import PART_SUFFIX
from hf_pack.data.records import NOTES, BadExample, Note, Record
from hf_pack.data.schemas import Schema
from hf_pack.data.shapes import SIDES, ColumnMatcher, Columns, normal_name
from hf_pack.data.tokens import Text
from hf_pack.planning.prefixes import common_length, distinct_tokens

DIFFERS = "its prompt differs between the sides{}. Give both the same prompt, or remove the pair."
_RETOKENISED = 4  # so many of a prompt's last tokens may depend on how the answer begins
_MARKUP = re.compile(r"<[^<>]*>|\[[^][]*]|\b(system|user|human|assistant|model|instruction|response)\b|[\W_]", re.I)
MARGIN = "margin"
_PROMPT_IDS = ("prompt_ids", "prompt_input_ids")
_COMPARED = 60  # characters at either end of a prompt, to find it in the ids
_CHARACTERS_PER_TOKEN = 10  # at most
_PROMPT_TEXTS = {*shapes.PROMPT, *shapes.MESSAGES} - {"source", "src"}
_NAMES = {name for side, names in SIDES.items() for name in (*names, f"{side}_ids", side + PART_SUFFIX)}


def holds_pairs(record: Record, named: Columns) -> bool:
    """Unless the user has named the columns of ordinary examples. A conversation that awaits a reply is a prompt."""
    present = {normal: record[name] for normal, name in ColumnMatcher(list(record), named).by_name.items()}
    if present.keys().isdisjoint(_NAMES):
        return False
    turns = present.get(normal_name(named.messages or ""))
    conversation = named.messages and not (turns and read_messages(turns, True)[-1]["role"] != "assistant")
    answered = named.completion or (named.prompt and not present.keys().isdisjoint(shapes.COMPLETION))
    return not (named.text or conversation or named.label or answered)


@dataclass(frozen=True)
class Pairs(Schema):
    """For a causal LM, or for a head that gives each sequence a score."""

    sequences: tuple[str, ...] = tuple(SIDES)
    compares = True

    @property
    def takes_images(self) -> bool:
        return self.traits.sight is not None and self.traits.causal

    @property
    def shares_prompts(self) -> bool:
        return self.traits.looks_back

    def size(self, example: Example) -> int:
        texts = [sequence.inputs for sequence in example.sequences.values()]
        return distinct_tokens(texts) if self.shares_prompts else example.tokens

    def targets(self, example: Example) -> int:
        return example.targets if self.traits.causal else int(len(example.sequences) == len(SIDES))

    def reads(self, name: str) -> bool:
        return name in _NAMES or name in (*_PROMPT_IDS, "prompt_attention_mask") or super().reads(name)

    def carries(self, name: str) -> bool:
        return (name == MARGIN and not self.traits.causal) or (name not in _NAMES and super().carries(name))

    def _is_a_sequence(self, name: str) -> bool:
        return name in _NAMES

    def parse(self, record: Record | Example, index: int) -> Example:
        example = super().parse(record, index)
        first, *others = example.sequences.values()
        if not others or not np.array_equal(first.inputs, others[0].inputs):
            return example
        return replace(example, notes=example.notes | Note.IDENTICAL)

    @staticmethod
    def encode(spec: DatasetSpec, each: Each) -> Tokenised:
        columns = spec.columns
        if columns.chosen is None:
            return _encode_singles(spec, each)
        if not spec.completion_only and spec.traits.causal:
            raise ValueError("Pairs are compared on their answers only. Leave completion_only_loss on.")
        pairs: list[_Pair] = each(partial(_Pair.of, spec))
        if not spec.traits.causal and spec.tokenizer.cls_token_id is not None and all(pair.plain for pair in pairs):
            sides = [inputs_of_each([pair.as_sentences(side) for pair in pairs]) for side in (0, 1)]
        else:
            chat = spec.chat
            rendered = zip(*each(lambda _, pair: pair.rendered(chat), pairs), strict=True)
            sides = [
                one_sequence_each(causal.tokenise_rendered(spec, list(texts)), each, column)
                for texts, column in zip(rendered, (columns.chosen, columns.rejected), strict=True)
            ]
            if spec.traits.causal:
                _start_together(*sides)
            else:
                del sides[0]["labels"], sides[1]["labels"]
        return {NOTES: [0] * len(pairs)} | side_by_side(dict(zip(SIDES, sides, strict=True)))

    def _columns(self, found: ColumnMatcher) -> Columns:
        sides = {side: found.one(side, names) for side, names in SIDES.items()}
        if self.predicts and not (self.traits.causal or any(sides.values())):
            return shapes.prompt_and_answer(found, "a reward model", decoder=False)
        if not any(sides.values()) and found.has(("label", "kto_tag")):
            raise ValueError(
                f"The columns {found.columns} are unpaired feedback, as for KTO, which hf_pack does not train. Give "
                "each prompt a 'chosen' and a 'rejected' answer."
            )
        if missing := [side for side, column in sides.items() if column is None]:
            raise ValueError(
                f"Example 0: it has no {missing[0]!r}, only {found.columns}. A pair needs the columns 'chosen' and "
                "'rejected'. Add or rename them."
            )
        parts = found.prompt(never=("source", "src")) | found.beside_turns()
        messages = found.one("messages", shapes.MESSAGES)
        return Columns(messages=messages, chosen=sides["chosen"], rejected=sides["rejected"], **parts)

    def check_tokenised(self, record: Record, tokenizer: PreTrainedTokenizerBase | None) -> None:
        """A prompt that is still text has to be in the ids too."""
        texts = {name: record[name] for name in record if normal_name(name) in _PROMPT_TEXTS}
        if not any(texts.values()) or any(record.get(name) is not None for name in _PROMPT_IDS):
            return
        name, prompt = next(item for item in texts.items() if item[1])
        turns = read_messages(prompt, True) if isinstance(prompt, list) else []
        prompt = next((turn["content"] for turn in reversed(turns) if turn["role"] == "user"), str(prompt))
        chosen, *others = (side.input_ids for side in self.parse(record, 0).sequences.values())
        rejected = others[0] if others else chosen
        if tokenizer is None:
            holds_it = common_length(chosen, rejected) > len(prompt) / _CHARACTERS_PER_TOKEN
        else:  # either end may have been cut
            prompt_ids = tokenizer(prompt, add_special_tokens=False, verbose=False)["input_ids"]
            wanted, text = ("".join(tokenizer.decode(ids).split()) for ids in (prompt_ids, chosen))
            holds_it = wanted[:_COMPARED] in text or wanted[-_COMPARED:] in text
        if not holds_it:
            raise BadExample(
                0,
                f"its {name!r} is text that the ids of its sides do not begin with, so they would be trained without "
                f"it. Add its tokens as 'prompt_ids', or give the answers as text too; or set "
                f"unused_columns=[{name!r}].",
            )

    def _sequences(self, fields: Record) -> dict[str, TokenSequence]:
        if self.predicts and not self.traits.causal and _NAMES.isdisjoint(fields):
            return {MAIN: parse.parse_sequence(fields, "", self.traits, labelled=False)}
        if MARGIN in fields and self.carries(MARGIN) and not np.isfinite(parse.as_array(fields[MARGIN], MARGIN)).all():
            raise ValueError(f"its margin is {fields[MARGIN]}. Give it a number.")
        fields = _with_prompt(fields)
        sides = {
            side: parse.parse_sequence(fields, f"{side}_", self.traits, labelled=self.traits.causal) for side in SIDES
        }
        if not self.traits.causal:
            return sides
        chosen, rejected = sides.values()
        same = common_length(chosen.inputs, rejected.inputs)
        if not any(f"{side}_{key}" in fields for side in SIDES for key in ("labels", *parse.TARGET_MASKS)):
            start = min(same, len(chosen) - 1, len(rejected) - 1)
            for name, side in sides.items():
                sides[name] = replace(side, labels=np.where(np.arange(len(side)) < start, IGNORE, side.input_ids))
        if empty := [name for name, side in sides.items() if not side.targets]:
            raise ValueError(f"{empty[0]!r} is empty: it has no target. Label its answer, or remove the pair.")
        starts = {int(np.argmax(np.asarray(side.labels) != IGNORE)) for side in sides.values()}
        if len(starts) > 1 or same < min(starts):
            raise ValueError(DIFFERS.format(f", at token {min(same, *starts)}"))
        return sides


def _with_prompt(fields: Record) -> Record:
    """TRL tokenises the prompt apart, and calls a side `chosen_ids`."""
    result = dict(fields)
    prompt = next((list(fields[name]) for name in _PROMPT_IDS if name in fields), None)
    if prompt is not None and (mask := fields.get("prompt_attention_mask")) is not None:
        prompt = [token for token, seen in zip(prompt, mask, strict=True) if seen]
    for side in SIDES:
        if (ids := fields.get(side + PART_SUFFIX, fields.get(f"{side}_ids"))) is None:
            raise ValueError(
                f"it has no {side}{PART_SUFFIX}, only {sorted(fields)}. Add that side, or remove the pair."
            )
        if prompt is not None and f"{side}_labels" not in fields:
            whole = side + PART_SUFFIX in fields and list(ids[: len(prompt)]) == prompt
            answer = list(ids[len(prompt) :] if whole else ids)
            ids = prompt + answer
            result[f"{side}_labels"] = [IGNORE] * len(prompt) + answer
        result[side + PART_SUFFIX] = ids
    return result


def _encode_singles(spec: DatasetSpec, each: Each) -> Tokenised:
    """Texts to score, which end as the sides did."""
    columns, is_encoder = spec.columns, spec.tokenizer.cls_token_id is not None
    if columns.prompt and is_encoder:
        singles = each(partial(_Pair.of, spec.with_columns(chosen=columns.completion, rejected=columns.completion)))
        if all(single.plain for single in singles):
            return inputs_of_each([single.as_sentences(0) for single in singles])
    return causal.encode_causal(spec, each) if columns.text and not is_encoder else causal.encode_scored(spec, each)


def _start_together(*sides: Tokenised) -> None:
    """A token may span the end of the prompt on one side only. The answers start where either leaves the prompt."""
    for row in range(len(sides[0]["labels"])):
        starts = [int((side["labels"][row] != IGNORE).argmax()) for side in sides]
        same = common_length(*(side["input_ids"][row] for side in sides))
        first = same if 0 < min(starts) - same <= _RETOKENISED else min(starts)
        for side, start in zip(sides, starts, strict=True):
            side["labels"][row][first:start] = side["input_ids"][row][first:start]


@dataclass
class _Pair:
    spec: DatasetSpec
    record: Record
    prompt: str | list[Message] | None  # None: the sides are whole texts
    sides: list[Any]  # each a text, or messages

    @classmethod
    def of(cls, spec: DatasetSpec, record: Record) -> "_Pair":
        columns = spec.columns
        sides = [_side(spec, record, column) for column in (columns.chosen, columns.rejected)]
        prompt = as_turns(record.get(columns.prompt or ""), columns.prompt)
        prompt = read_messages(prompt, columns.prompt in spec.padded) if isinstance(prompt, list) else prompt
        turns = record.get(columns.messages or "")
        turns = turns and read_messages(turns, columns.messages in spec.padded)
        if any(isinstance(side, list) and side[0]["role"] != "assistant" for side in sides):
            awaits_a_reply = turns and turns[-1]["role"] != "assistant"
            prompt, sides = _apart(sides, prompt or (turns if awaits_a_reply else None))
            return cls(spec, record, prompt=prompt, sides=sides)
        if turns:
            prompt = _with_earlier_turns(prompt, turns)
        if isinstance(prompt, list) and prompt[-1]["role"] == "assistant":
            raise ValueError("its prompt ends with the assistant's turn. End it before the answers that are compared.")
        if not isinstance(prompt, list) and (columns.prompt or columns.messages):
            prompt = text_of(record, columns.prompt or columns.messages)
        if prompt is None and any(isinstance(side, list) for side in sides):
            raise ValueError("it has answers but no prompt. Add a column 'prompt', or name yours with prompt_column.")
        beside = [name for name in (columns.system, columns.history, columns.tools) if record.get(name or "")]
        if prompt is None and beside:
            raise ValueError(f"its sides are whole texts, with no place for {beside[0]!r}. Write it into both.")
        return cls(spec, record, prompt=prompt, sides=sides)

    @property
    def plain(self) -> bool:
        return not any(isinstance(part, list) for part in (self.prompt, *self.sides))

    def as_sentences(self, side: int) -> Record:
        """For an encoder: all that comes before the answer, and the answer, as a pair of sentences."""
        if not self.prompt:
            return self.spec.tokenizer(self.sides[side], verbose=False)
        columns, record = self.spec.columns, self.record
        rounds = [] if has_history_in_prose(record, columns) else read_history(record.get(columns.history or ""))
        before = [record.get(columns.system or ""), *(turn["content"] for turn in rounds), prompt_of(columns, record)]
        return self.spec.tokenizer("\n\n".join(filter(None, before)), self.sides[side], verbose=False)

    def rendered(self, chat: Chat) -> list[Rendered]:
        if self.prompt is None:
            start = len(commonprefix(self.sides).removesuffix(" "))
            if not start and self.spec.traits.causal:
                raise ValueError(DIFFERS.format(": the texts have no common start, and no column holds a prompt"))
            texts = [Text(text, [(start, len(text))] if text[start:] else []) for text in self.sides]
            return [Rendered([text], templated=False) for text in texts]
        name = self.spec.columns.prompt or "prompt"
        spec = self.spec.with_columns(prompt=name, completion="chosen", messages=None)
        records = [{**self.record, name: self.prompt, "chosen": side} for side in self.sides]
        sides = [causal.render(spec, chat, side, trains_history=False) for side in records]
        thinks = [Note.THINKING_ON in side.notes for side in sides]
        if sides[0].separated == sides[1].separated and thinks[0] == thinks[1]:
            return sides
        # Only one side has reasoning, and the other has to follow the same prompt.
        if any(thinks):
            kwargs = spec.options.template_kwargs | chat.template(spec.options.template_kwargs).thinking_switch
            spec = replace(spec, options=replace(spec.options, template_kwargs=kwargs))
        sides = [causal.render(spec, chat.separating(), side, trains_history=False) for side in records]
        return [side.noting(Note.THINKING_ON) for side in sides] if any(thinks) else sides


def _side(spec: DatasetSpec, record: Record, column: str | None) -> str | list[Message]:
    value = as_turns(record.get(column or ""), column)
    if not value or not isinstance(value, list | Mapping):
        return text_of(record if value or value == 0 else {}, column)
    messages = read_messages(value if isinstance(value, list) else [value], column in spec.padded)
    last = messages[-1]
    if last["role"] != "assistant" or not (last["content"].strip() or "tool_calls" in last):
        raise ValueError(
            f"{column!r} ends without an answer: it is empty, or not the assistant's. Add one, or remove the pair."
        )
    return messages


def _with_earlier_turns(prompt: str | list[Message] | None, turns: list[Message]) -> str | list[Message]:
    """A conversation beside a prompt has to hold it. If it goes on with an answer, the sides replace that."""
    if not prompt or (isinstance(prompt, list) and len(prompt) >= len(turns) - 1 and turns[-1]["role"] == "assistant"):
        return prompt or turns
    turns = turns[:-1] if turns[-1]["role"] == "assistant" and turns[1:] else turns
    said = _MARKUP.sub("", "".join(message["content"] for message in turns))
    if _MARKUP.sub("", prompt[-1]["content"] if isinstance(prompt, list) else str(prompt)) not in said:
        raise ValueError("its prompt is not in its conversation, so one would be lost. List either in unused_columns.")
    return turns


def _apart(sides: list[Any], given: str | list[Message] | None) -> tuple[list[Message], list[Any]]:
    """Two whole conversations as their prompt and their answers. `given` is what another column calls the prompt."""

    def said(message: Message) -> tuple[object, ...]:
        return message["role"], message["content"], message.get("tool_calls")

    if not all(isinstance(side, list) for side in sides):
        raise ValueError(DIFFERS.format(": only one of them is a whole conversation"))
    count = len(commonprefix([list(map(said, side[:-1])) for side in sides]))
    if not count or any(side[count]["role"] != "assistant" for side in sides):
        raise ValueError(DIFFERS.format(f", at message {count}"))
    prompt = sides[0][:count]
    if isinstance(given, list):
        agrees = all(said(message) in map(said, prompt) for message in given)
    else:
        text, contents = str(given or "").strip(), [message["content"] for message in prompt]
        bare = _MARKUP.sub("", text)  # it may be those messages with a template's marks
        agrees = any(text in part for part in contents) or bare in "".join(_MARKUP.sub("", part) for part in contents)
    if not agrees:
        raise ValueError("its prompt differs from the one that its sides begin with. Correct it, or remove the column.")
    return prompt, [side[count:] for side in sides]
