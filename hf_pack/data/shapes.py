"""Recognising what a record holds from the names of its columns."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

TEXT = ("text", "content", "sentence", "sequence", "document", "body")
PROMPT = ("prompt", "instruction", "question", "query", "problem", "input", "source", "src", "article", "document")
COMPLETION = ("completion", "response", "answer", "output", "target", "tgt", "solution", "summary")
CONTEXT = ("input", "context")  # Alpaca's and Dolly's second half of an instruction
MESSAGES = ("messages", "conversations", "conversation", "chat", "dialog")
PAIRS = (
    ("text", "text_pair"),
    ("sentence1", "sentence2"),
    ("text1", "text2"),
    ("text_a", "text_b"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("question", "sentence"),
    ("query", "passage"),
    ("src", "mt"),
)
LABEL = ("label", "labels", "category", "class", "intent", "score", "target")
SIDES = {
    "chosen": ("chosen", "chosen_response", "response_chosen", "chosen_completion"),
    "rejected": ("rejected", "rejected_response", "response_rejected", "rejected_completion"),
}
WORDS = ("tokens", "words")
TAGS = ("tags", "ner_tags", "labels", "label")
_BESIDE_TURNS = {
    "system": ("system",),
    "tools": ("tools", "functions"),
    "history": ("history",),
    "template_kwargs": ("chat_template_kwargs",),
    "feedback": ("label", "kto_tag"),
}
TEXT_COLUMNS = frozenset(
    {*TEXT, *PROMPT, *COMPLETION, *CONTEXT, *sum(PAIRS, ()), "ref", "system", *sum(SIDES.values(), ())} - {"target"}
)


@dataclass(frozen=True)
class Columns:
    """Which column plays which part. Users name some; the schema fills in the rest."""

    text: str | None = None  # for a custom module: one or several, joined by commas
    text_pair: str | None = None
    prompt: str | None = None
    completion: str | None = None
    messages: str | None = None
    label: str | None = None
    context: str | None = None
    system: str | None = None
    tools: str | None = None
    history: str | None = None
    template_kwargs: str | None = None
    feedback: str | None = None  # read only to refuse a verdict on the replies
    chosen: str | None = None
    rejected: str | None = None
    group: tuple[tuple[str, str], ...] = ()  # the name and the column of each sequence that an objective asks for

    def names(self) -> list[str]:
        named = [name for value in vars(self).values() if isinstance(value, str) for name in value.split(",") if name]
        return named + [column for _, column in self.group]

    def among(self, names: Iterable[str]) -> "Columns":
        """Without the names that a dataset lacks, which are meant for another."""
        present = set(map(normal_name, names))
        absent = (
            part for part, own in vars(self).items() if own and not present >= set(map(normal_name, own.split(",")))
        )
        cleared = {*absent}
        cleared |= {"prompt", "completion"} if cleared & {"prompt", "completion"} else set()
        return replace(self, **dict.fromkeys(cleared))  # type: ignore[arg-type]

    def only(self, column: str) -> "Columns":
        """For one sequence of the group: an answer to the prompt, if there is one."""
        alone = replace(self, group=(), label=None)
        return replace(alone, completion=column) if self.prompt else replace(alone, text=column)


@lru_cache(maxsize=4096)
def normal_name(name: str) -> str:
    """Lower case, with underscores for spaces."""
    return re.sub(r"\s+", "_", name.strip().lower())


def tagged_words(found: "Found") -> Columns:
    return Columns(text=found.need("text", WORDS), label=found.one("label", TAGS))


def text_or_pair(found: "Found", label: str | None = None) -> Columns:
    pairs = [pair for pair in PAIRS if set(pair) <= set(found.by_name)]
    if len(pairs) == 1 and not found.named.text:
        return Columns(text=found.by_name[pairs[0][0]], text_pair=found.one("text_pair", pairs[0][1:]), label=label)
    return Columns(text=found.need("text", TEXT), text_pair=found.one("text_pair", ()), label=label)


def prompt_and_answer(found: "Found", purpose: str, decoder: bool) -> Columns:
    """Or, unless the answer is for a `decoder`, plain text or a conversation."""
    named = found.named
    wanted = {
        "messages": named.messages is not None,
        "prompt": named.prompt is not None or named.completion is not None,
        "text": named.text is not None,
    }
    if not any(wanted.values()):
        pair = found.has(PROMPT) and (found.has(COMPLETION) or decoder)
        text = found.has(name for name in TEXT if not (pair and name in PROMPT))
        wanted = {"messages": found.has(MESSAGES), "prompt": pair, "text": text}
    readings = [reading for reading, possible in wanted.items() if possible]
    if len(readings) != 1 or (decoder and readings != ["prompt"]):
        flags = "prompt_column and completion_column"
        flags += "" if decoder else ", text_column, or messages_column"
        cause = f"fit more than one shape ({' and '.join(readings)})" if len(readings) > 1 else "fit no known shape"
        raise ValueError(f"The columns {found.columns} {cause} for {purpose}. Name them with {flags}.")
    if readings == ["text"]:
        return Columns(text=found.need("text", TEXT))
    beside = found.beside_turns() if not decoder else {}
    if readings == ["messages"]:
        return Columns(messages=found.need("messages", MESSAGES), **beside)
    prompt = found.need("prompt", ("instruction",) if found.has(["instruction"]) else PROMPT)
    context = found.one("context", CONTEXT) if normal_name(prompt) in ("instruction", "question") else None
    completion = (found.one if decoder else found.need)("completion", COMPLETION)
    return Columns(prompt=prompt, completion=completion, context=context, **beside)


class Found:
    """A record's columns, beside those that the user has named."""

    def __init__(self, columns: list[str], named: Columns) -> None:
        self.columns, self.named = columns, named
        self.by_name = {normal_name(column): column for column in columns}

    def beside_turns(self) -> dict[str, Any]:
        """The optional columns of a conversation or a pair."""
        taken = self.named.names()
        return {
            part: next((own for name in names if (own := self.by_name.get(name)) and own not in taken), None)
            for part, names in _BESIDE_TURNS.items()
        }

    def has(self, synonyms: Iterable[str]) -> bool:
        return any(name in self.by_name for name in synonyms)

    def one(self, part: str, synonyms: Iterable[str]) -> str | None:
        if (given := getattr(self.named, part)) is not None:
            if any(normal_name(name) not in self.by_name for name in given.split(",")):
                raise ValueError(f"{part}_column is {given!r}, but the columns are {self.columns}. Name one of them.")
            return ",".join(self.by_name[normal_name(name)] for name in given.split(","))
        matches = [self.by_name[name] for name in synonyms if name in self.by_name]
        if len(matches) > 1:
            raise ValueError(f"Of the columns {self.columns}, any of {matches} could be the {part}. Set {part}_column.")
        return matches[0] if matches else None

    def need(self, part: str, synonyms: Iterable[str]) -> str:
        if (column := self.one(part, synonyms)) is None:
            raise ValueError(f"None of the columns {self.columns} is known as the {part}. Name it with {part}_column.")
        return column
