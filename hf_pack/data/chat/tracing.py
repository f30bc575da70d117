"""Where each message's text stands in the rendered conversation, and which text the template left out.

The conversation is rendered a second time with numbered marks round its texts. The marks are made of digits that the
real rendering does not hold, and are believed only if taking them out again gives the real rendering. They go inside
white space and inside the template's own tags, so that trimming and splitting at `</think>` work as before.
"""

import re
from contextlib import suppress
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple

from hf_pack.data.chat.messages import REASONING, Message, Tools, with_reasoning
from hf_pack.data.chat.template import Refusal, Template

_DIGITS = 8


class Kind(Enum):
    CONTEXT = auto()  # what the model is given
    TEXT = auto()
    REASONING = auto()
    CALL = auto()


# Which empty messages get marks. A template may treat them in a way of its own, so fewer are tried next.
_BLANK_KINDS: tuple[tuple[Kind, ...], ...] = ((Kind.CONTEXT, Kind.TEXT), (Kind.CONTEXT,), ())


class Stretch(NamedTuple):
    turn: int
    kind: Kind


class Anchor(NamedTuple):
    """Where a stretch ends or starts. Mark `2 n` opens stretch n, and mark `2 n + 1` closes it."""

    position: int
    mark: int


class Trace:
    def __init__(self, template: Template, messages: list[Message], tools: Tools) -> None:
        self.template, self.messages, self.tools = template, messages, tools
        self.text = template.render(messages, tools)
        ones = 6
        while (key := f"9{'1' * ones}0") in self.text:  # no end of it is its start, so text cannot run into it
            ones *= 2
        self.key, self._mark = key, re.compile(rf"{key}(\d{{{_DIGITS}}})")
        self.lost: set[Stretch] = set()
        self.anchors: list[Anchor]
        self.stretches: list[Stretch]
        for self._blank_kinds in _BLANK_KINDS:
            self.stretches, self._blanks = [], set[int]()
            self.marked = [self._marked_turn(at, message) for at, message in enumerate(messages)]
            with suppress(Refusal):
                text, self.anchors = self.unmarked(template.render(self.marked, tools))
                shown = {anchor.mark // 2 for anchor in self.anchors} | self._blanks
                self.lost = {own for at, own in enumerate(self.stretches) if at not in shown}
                if text == self.text:
                    return
        self.marked, self.anchors = messages, []  # it looks into the texts in a way that the marks disturb

    def stretch(self, anchor: Anchor) -> Stretch:
        return self.stretches[anchor.mark // 2]

    def unmarked(self, text: str) -> tuple[str, list[Anchor]]:
        pieces, anchors, position = self._mark.split(text), [], 0
        for piece, mark in zip(pieces[::2], pieces[1::2], strict=False):
            anchors.append(Anchor(position := position + len(piece), int(mark)))
        return "".join(pieces[::2]), anchors

    def unmarked_end(self, turn: int) -> tuple[str, str]:
        """A message's role, and what its content has after the last mark."""
        message = self.marked[turn]
        return message["role"], self._mark.split(message["content"])[-1]

    def _marked_turn(self, at: int, message: Message) -> Message:
        marked = partial(self._marked, at)
        kind, content = Kind.TEXT if message["role"] == "assistant" else Kind.CONTEXT, message["content"]
        if (
            kind in self._blank_kinds
            and "tool_calls" not in message
            and not self.template.tags.sub("", content).strip()
        ):
            self._blanks.add(len(self.stretches))
            content = content.rstrip() + self._between_marks(at, kind, "") + content[len(content.rstrip()) :]
            return with_reasoning(message, marked(Kind.REASONING, message.get(REASONING[0]))) | {"content": content}
        if kind is Kind.CONTEXT:
            return message | {"content": marked(Kind.CONTEXT, message["content"])}
        thought, closing, text = message["content"].rpartition("</think>")
        message = with_reasoning(message, marked(Kind.REASONING, message.get(REASONING[0])))
        message["content"] = marked(Kind.REASONING, thought) + closing + marked(Kind.TEXT, text)
        if "tool_calls" in message:
            message["tool_calls"] = [
                call | {"function": call["function"] | {"arguments": marked(Kind.CALL, call["function"]["arguments"])}}
                for call in message["tool_calls"]
            ]
        if "tool_responses" in message:  # Gemma 4's own form puts the results in the assistant's message
            message["tool_responses"] = marked(Kind.CONTEXT, message["tool_responses"])
        return message

    def _marked(self, at: int, kind: Kind, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._marked(at, kind, item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._marked(at, kind, item) for item in value]
        if not isinstance(value, str):
            return value
        pieces = self.template.tags.split(value)
        for number, piece in enumerate(pieces):
            if number % 2 == 0 and (core := piece.strip()):
                pieces[number] = piece.replace(core, self._between_marks(at, kind, core), 1)
        return "".join(pieces)

    def _between_marks(self, at: int, kind: Kind, text: str) -> str:
        opening, closing = (f"{self.key}{2 * len(self.stretches) + end:0{_DIGITS}}" for end in (0, 1))
        self.stretches.append(Stretch(at, kind))
        return opening + text + closing
