"""A preference pair is one example: two sequences that open with the same prompt.

chosen     [ 7,  8,  9,  4,  2]      labels   [-100, -100, -100,  4,  2]
rejected   [ 7,  8,  9,  5,  6,  2]           [-100, -100, -100,  5,  6,  2]
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from hf_pack.core.example import IGNORE, MAIN, Example, TokenSequence
from hf_pack.data import parse, shapes
from hf_pack.data.chat.messages import read_messages
from hf_pack.data.errors import BadExample
from hf_pack.data.notes import Note
from hf_pack.data.pair_texts import DIFFERS, encode_pairs
from hf_pack.data.parse import PART_SUFFIX, Record
from hf_pack.data.schemas import Schema
from hf_pack.data.shapes import SIDES, Columns, Found, normal_name
from hf_pack.planning.prefixes import common_length, distinct_tokens

MARGIN = "margin"
_PROMPT_IDS = ("prompt_ids", "prompt_input_ids")
_COMPARED, _CHARACTERS_PER_TOKEN = 60, 10  # the latter at most
_PROMPT_TEXTS = {*shapes.PROMPT, *shapes.MESSAGES} - {"source", "src"}
_NAMES = {name for side, names in SIDES.items() for name in (*names, f"{side}_ids", side + PART_SUFFIX)}


def holds_pairs(record: Mapping[str, Any], named: Columns) -> bool:
    """Unless the user has named the columns of ordinary examples. A conversation that awaits a reply is a prompt."""
    present = {normal: record[name] for normal, name in Found(list(record), named).by_name.items()}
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
    encode = encode_pairs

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

    def refuse_unpackable(self, names: Iterable[str], uncarried: tuple[str, ...] = ()) -> None:
        parse.refuse_unpackable((name for name in names if name not in _NAMES), uncarried)

    def parse(self, record: Record | Example, index: int) -> Example:
        example = super().parse(record, index)
        first, *others = example.sequences.values()
        if not others or not np.array_equal(first.inputs, others[0].inputs):
            return example
        return replace(example, notes=example.notes | Note.IDENTICAL)

    def _columns(self, found: Found) -> Columns:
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
        parts: dict[str, Any] = found.prompt(never=("source", "src")) | found.beside_turns() | sides
        return Columns(messages=found.one("messages", shapes.MESSAGES), **parts)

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
            sides = {
                side: replace(own, labels=np.where(np.arange(len(own)) < start, IGNORE, own.input_ids))
                for side, own in sides.items()
            }
        if empty := [side for side, own in sides.items() if not own.targets]:
            raise ValueError(f"{empty[0]!r} is empty: it has no target. Label its answer, or remove the pair.")
        starts = {int(np.argmax(np.asarray(own.labels) != IGNORE)) for own in sides.values()}
        if len(starts) > 1 or same < min(starts):
            raise ValueError(DIFFERS.format(f", at token {min(same, *starts)}"))
        return sides


def _with_prompt(fields: Record) -> Record:
    """TRL tokenises the prompt apart, and calls a side `chosen_ids`."""
    result, prompt = dict(fields), next((list(fields[name]) for name in _PROMPT_IDS if name in fields), None)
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
            ids, result[f"{side}_labels"] = prompt + answer, [IGNORE] * len(prompt) + answer
        result[side + PART_SUFFIX] = ids
    return result
