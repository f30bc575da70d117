"""Recognising what a record holds from the names of its columns."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, fields

from hf_pack.core.example import Task
from hf_pack.data.parse import refuse_unpackable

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
WORDS = ("tokens", "words")
TAGS = ("tags", "ner_tags", "labels", "label")
TEXT_COLUMNS = frozenset({*TEXT, *PROMPT, *COMPLETION, *CONTEXT, *sum(PAIRS, ()), "ref", "system"} - {"target"})


@dataclass(frozen=True)
class Columns:
    """Which column plays which part. Users name some; `recognise` fills in the rest."""

    text: str | None = None  # for a custom module: one or several, joined by commas
    text_pair: str | None = None
    prompt: str | None = None
    completion: str | None = None
    messages: str | None = None
    label: str | None = None
    context: str | None = None
    system: str | None = None
    tools: str | None = None

    def names(self) -> list[str]:
        return [name for field in fields(self) for name in (getattr(self, field.name) or "").split(",") if name]


def normal_name(name: str) -> str:
    """Lower case, with underscores for spaces."""
    return re.sub(r"\s+", "_", name.strip().lower())


def recognise(columns: Iterable[str], task: Task, named: Columns) -> Columns:
    """The parts that the columns play for `task`. Raises unless there is exactly one reading."""
    found = _Found(list(columns), named)
    if not named.names():
        refuse_unpackable(found.by_name)
    if task in (Task.CAUSAL, Task.SEQ2SEQ):
        return _generation(found, task)
    if task is Task.TOKENS:
        return Columns(text=found.need("text", WORDS), label=found.one("label", TAGS))
    if task is Task.CUSTOM and not named.text and {"src", "mt"} <= set(found.by_name):
        texts = ",".join(found.by_name[name] for name in ("src", "mt", "ref") if name in found.by_name)
        return Columns(text=texts, label=found.one("label", LABEL))
    label = found.one("label", LABEL) if task.labels_whole_example else None
    pairs = [pair for pair in PAIRS if set(pair) <= set(found.by_name)]
    if len(pairs) == 1 and not named.text:
        return Columns(text=found.by_name[pairs[0][0]], text_pair=found.one("text_pair", pairs[0][1:]), label=label)
    return Columns(text=found.need("text", TEXT), text_pair=found.one("text_pair", ()), label=label)


def _generation(found: "_Found", task: Task) -> Columns:
    named = found.named
    wanted = {
        "messages": named.messages is not None,
        "prompt": named.prompt is not None or named.completion is not None,
        "text": named.text is not None,
    }
    if not any(wanted.values()):
        pair = found.has(PROMPT) and (found.has(COMPLETION) or task is Task.SEQ2SEQ)
        text = found.has(name for name in TEXT if not (pair and name in PROMPT))
        wanted = {"messages": found.has(MESSAGES), "prompt": pair, "text": text}
    readings = [reading for reading, possible in wanted.items() if possible]
    if len(readings) != 1 or (task is Task.SEQ2SEQ and readings != ["prompt"]):
        flags = "prompt_column and completion_column"
        flags += ", text_column, or messages_column" if task is Task.CAUSAL else ""
        cause = f"fit more than one shape ({' and '.join(readings)})" if len(readings) > 1 else "fit no known shape"
        raise ValueError(f"The columns {found.columns} {cause} for {task}. Name them with {flags}.")
    if readings == ["text"]:
        return Columns(text=found.need("text", TEXT))
    system, tools = found.by_name.get("system"), found.by_name.get("tools")
    if readings == ["messages"]:
        return Columns(messages=found.need("messages", MESSAGES), system=system, tools=tools)
    prompt = found.need("prompt", ("instruction",) if found.has(["instruction"]) else PROMPT)
    context = found.one("context", CONTEXT) if normal_name(prompt) in ("instruction", "question") else None
    completion = (found.need if task is Task.CAUSAL else found.one)("completion", COMPLETION)
    return Columns(prompt=prompt, completion=completion, context=context, system=system, tools=tools)


class _Found:
    def __init__(self, columns: list[str], named: Columns) -> None:
        self.columns, self.named = columns, named
        self.by_name = {normal_name(column): column for column in columns}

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
