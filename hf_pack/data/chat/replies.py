"""What the model generates for each reply of a conversation, found in the text that the chat template renders.

`Trace` finds where each message's text stands. From that, `Replies` finds what is generated in the whole conversation,
and `separate_turns` gives each reply the context that it has at inference. All take time linear in the conversation.
"""

import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Hashable
from contextlib import suppress
from enum import Enum, auto
from functools import partial
from itertools import pairwise, takewhile
from typing import Any, NamedTuple

from hf_pack.data.chat.messages import REASONING, Message, Tools, is_target, with_reasoning
from hf_pack.data.chat.template import CLOSED_THOUGHT, REPLY, TOOLS, USER, Refusal, Template, calling
from hf_pack.data.records import Note
from hf_pack.data.tokens import Span, Text

_DIGITS = 8
_OPENED = re.compile(r"<think>\s*\Z")
_OPENING = re.compile(r"\A\s*<think>\s*")
_EMPTY = re.compile(r"\A\s*(<think>)?\s*</think>\s*")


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
    """Where each message's text stands in the rendered conversation, and which text the template left out.

    The conversation is rendered a second time with numbered marks round its texts. The marks are made of digits that
    the real rendering does not hold, and are believed only if taking them out again gives the real rendering. They go
    inside white space and inside the template's own tags, so that trimming and splitting at `</think>` still work.
    """

    def __init__(self, template: Template, messages: list[Message], tools: Tools) -> None:
        self.template, self.messages, self.tools = template, messages, tools
        self.text = template.render(messages, tools)
        ones = 6
        while (key := f"9{'1' * ones}0") in self.text:  # no end of it is its start, so text cannot run into it
            ones *= 2
        self.key = key
        self._mark = re.compile(rf"{key}(\d{{{_DIGITS}}})")
        self.lost: set[Stretch] = set()
        self.anchors: list[Anchor]
        self.stretches: list[Stretch]
        for self._blank_kinds in _BLANK_KINDS:
            self.stretches, self._blanks = [], set[int]()
            self.marked = [self._marked_turn(at, message) for at, message in enumerate(messages)]
            with suppress(Refusal):
                text, self.anchors = self.unmarked(template.render(self.marked, tools))
                shown = {anchor.mark // 2 for anchor in self.anchors} | self._blanks
                self.lost = {stretch for at, stretch in enumerate(self.stretches) if at not in shown}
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
        is_blank = "tool_calls" not in message and not self.template.tags.sub("", content).strip()
        if is_blank and kind in self._blank_kinds:
            self._blanks.add(len(self.stretches))
            content = content.rstrip() + self._between_marks(at, kind, "") + content[len(content.rstrip()) :]
            return with_reasoning(message, marked(Kind.REASONING, message.get(REASONING[0]))) | {"content": content}
        if kind is Kind.CONTEXT:
            return message | {"content": marked(Kind.CONTEXT, content)}
        thought, closing, text = content.rpartition("</think>")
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


class NotFound(ValueError):
    pass


class Reply(NamedTuple):
    spans: list[Span]  # several where a template puts a tool's result inside the turn
    stops: bool  # it ends with a stop token
    unmatched: str  # the end of the generation prompt, where the rendered conversation does not have it


class Replies:
    r"""A reply starts where the generation prompt ends, and ends with the first stop token after its own text:

        <|im_start|>user\nTide?<|im_end|>\n<|im_start|>assistant\nAt six.<|im_end|>\n
                              ^ the last anchor before the reply  [     target     ]

    What the prompt has after that anchor is the same for every turn of a kind, so it is rendered once per kind.
    """

    def __init__(self, trace: Trace) -> None:
        self._trace, self._text, self._template = trace, trace.text, trace.template
        self._positions = [anchor.position for anchor in trace.anchors]
        self._by_mark = {anchor.mark: anchor for anchor in trace.anchors}
        self._runs: dict[int, list[list[int]]] = defaultdict(list)  # by turn: the first and last of adjacent anchors
        self._last_of: dict[int, int] = {}
        for number, anchor in enumerate(trace.anchors):
            turn, kind = trace.stretch(anchor)
            self._last_of[turn] = number
            if kind is not Kind.CONTEXT:
                runs = self._runs[turn]
                if runs and runs[-1][1] == number - 1:
                    runs[-1][1] = number
                else:
                    runs.append([number, number])
        self._tails: dict[Hashable, tuple[str, int]] = {}

    def find(self, turn: int) -> Reply:
        runs = self._runs[turn]
        before = runs[0][0] - 1 if runs else -1
        if before < 0 or self._trace.stretch(self._trace.anchors[before]).turn >= turn:
            before = self._last_of.get(turn - 1, -1)
        try:
            start, unmatched = self._rendered_end(turn, before, prompt=True)
        except Refusal:  # there is no prompt for a greeting, where the template insists on a question
            if not runs:
                raise
            start, unmatched = self._positions[runs[0][0]], ""
        texts = [(self._positions[first], self._positions[last]) for first, last in runs]
        if not texts or bisect_right(self._positions, start) < runs[0][0]:  # a call need not hold any text
            texts.insert(0, (start, start))
        ends = [self._end(turn, last) for _, last in texts]
        starts = [min(start, texts[0][0]), *(first for first, _ in texts[1:])]
        goes_on = len(ends) > 1 and turn + 1 < len(self._trace.messages)  # text after a result runs into the next reply
        spans = [(first, end) for first, (end, _) in zip(starts, ends, strict=True)]
        return Reply(spans, ends[0 if goes_on else -1][1], unmatched)

    def _end(self, turn: int, last: int) -> tuple[int, bool]:
        """Where generation ends, given where the reply's own text does, and whether that is at a stop token."""
        messages, following = self._trace.messages, bisect_right(self._positions, last)
        bound = self._positions[following] if following < len(self._positions) else len(self._text)
        stop = self._template.stops.call if "tool_calls" in messages[turn] and self._positions else None
        if stop and (found := self._text.find(stop, last, bound)) >= 0:
            return found + len(stop), True
        if match := self._template.stop_pattern.search(self._text, last, bound):
            return match.end(), True
        end = bound if turn + 1 == len(messages) else self._rendered_end(turn + 1, self._last_of.get(turn, -1))[0]
        return last + len(self._text[last : min(end, bound)].rstrip()), False

    def _rendered_end(self, turns: int, before: int, prompt: bool = False) -> tuple[int, str]:
        """How far the text agrees with that of its first `turns` messages, and what is left of the latter.

        `before` numbers the anchor that is expected to be the last in those messages.
        """
        trace = self._trace
        anchor, kind = None, None
        if before >= 0:
            anchor = trace.anchors[before]
            kind = (prompt, *map(trace.unmarked_end, range(trace.stretch(anchor).turn, turns)))
            tail, least = self._tails.get(kind, ("", 1))
            if (matched := self._matched(tail, anchor.position)) >= least:
                return anchor.position + matched, tail[matched:]
        last, tail = self._tail(turns, prompt)
        position = last.position if last else 0
        matched = self._matched(tail, position)
        if last is not None and last == anchor:
            self._tails[kind] = tail, matched
        between = range(trace.stretch(last).turn + 1 if last else 0, turns)
        unanchored = any(at not in self._last_of and trace.messages[at]["role"] != "assistant" for at in between)
        if prompt and unanchored and self._in_history(tail[matched:], turns):
            raise NotFound(
                f"the chat template rewrites earlier turns, and message {turns} cannot be found in its text. Leave "
                "separate_turns unset, or use another template."
            )
        return position + matched, tail[matched:]

    def _in_history(self, end: str, turns: int) -> bool:
        """Whether this `end` of a prompt holds more than `add_generation_prompt` adds."""
        prompt = self._render(turns, prompt=True)
        return len(prompt) - len(end) < len(self._template.common_start(self._render(turns), prompt).rstrip())

    def _matched(self, tail: str, position: int) -> int:
        return len(self._template.common_start(tail, self._text[position : position + 2 * len(tail)]))

    def _render(self, turns: int, prompt: bool = False) -> str:
        trace = self._trace
        return self._template.render(trace.marked[:turns], trace.tools, prompt) if turns else ""

    def _tail(self, turns: int, prompt: bool) -> tuple[Anchor | None, str]:
        """The last anchor of the first `turns` messages, and what their rendering has after it."""
        trace = self._trace
        rendered = self._render(turns, prompt)
        if prompt and not (turns and self._template.prompts):  # then the prompt is what opens a plain reply
            opened = self._template.render([*trace.marked[:turns], REPLY], trace.tools).rpartition(REPLY["content"])[0]
            rendered = opened if opened.rstrip() != rendered.rstrip() else rendered
        text, anchors = trace.unmarked(rendered)
        last = next((anchor for anchor in reversed(anchors) if anchor.mark in self._by_mark), None)
        return (self._by_mark[last.mark], text[last.position :]) if last else (None, text)


def separate_turns(whole: Trace, trains_all: bool) -> tuple[list[Text], Note]:
    """Each reply after its generation prompt. With `trains_all`, the prompts are targets too, each message once.

    A template may hide a reply's reasoning once the user has spoken again, so no one text holds all that was generated:

        Q1 <think>R1</think> A1
        Q1 A1 Q2 <think>R2</think> A2

    Where one such text continues the one before it, they are one sequence. Each is kept as what it changes of the one
    before, and is found by rendering only the turns near it.
    """
    turns = _Turns(whole, trains_all)
    return turns.sequences(rounds=1) or turns.sequences(rounds=2) or turns.sequences(rounds=0) or ([], Note(0))


class _Turn(NamedTuple):
    prompt: str
    reply: str
    notes: Note = Note(0)
    fresh: int = 0  # characters at the prompt's end that are of the messages since the turn before


class _Turns:
    def __init__(self, whole: Trace, trains_all: bool) -> None:
        self._whole, self._messages, self._trains_all = whole, whole.messages, trains_all
        roles = [message["role"] for message in whole.messages]
        self._system = list(takewhile(lambda at: roles[at] in ("system", "developer"), range(len(roles))))
        self._users = [at for at, role in enumerate(roles) if role == "user"]
        self._replies = [at for at, role in enumerate(roles) if role == "assistant"]
        trained = [at for at in self._replies if is_target(whole.messages[at])]
        self._ends = sorted({*self._replies, len(roles) - 1}) if trains_all else trained

    def sequences(self, rounds: int) -> tuple[list[Text], Note] | None:
        """Each prompt from the one before and so many earlier `rounds`, or with 0 from the whole conversation.

        None if a run of spliced prompts ends in one that the template does not render.
        """
        sequences: list[Text] = []
        notes, last = Note(0), _Turn("", "")
        checked = True  # the last prompt is one that the template itself has rendered
        for before, at in pairwise([-1, *self._ends]):
            spliced = self._spliced(last.prompt, before, at, rounds=rounds) if rounds and at < self._ends[-1] else None
            if not (spliced or checked) and self._rendered(-1, before).prompt != last.prompt:
                return None
            turn = spliced or self._rendered(before, at)
            checked = not spliced
            self._add(sequences, last.prompt + last.reply, turn, is_trained=is_target(self._messages[at]))
            notes |= turn.notes
            last = turn
        return sequences, notes

    def _add(self, sequences: list[Text], previous: str, turn: _Turn, *, is_trained: bool) -> None:
        same = _common_length(previous, turn.prompt)
        if sequences and same == len(previous):
            _, replies, barred, kept = sequences.pop()
        else:
            kept, replies = self._boundary(previous, same), []
            repeated = len(turn.prompt) - turn.fresh - kept
            barred = [(0, repeated)] if sequences and self._trains_all and repeated > 0 else []
        text = turn.prompt[kept:] + turn.reply
        reply = [(len(turn.prompt) - kept, len(text))] if turn.reply else []
        replies, barred = ([*replies, *reply], barred) if is_trained else (replies, [*barred, *reply])
        sequences.append(Text(text, replies, barred, kept=kept))

    def _boundary(self, text: str, end: int) -> int:
        """Where the last control token before `end` starts. No token before it depends on what follows."""
        return max([0, *(text.rfind(token, 0, end) for token in self._whole.template.boundaries)])

    def _rendered(self, before: int, at: int) -> _Turn:
        try:
            return self._turn(self._messages[: at + 1], at - before)
        except Refusal:  # a greeting, where the template renders nothing until the user has spoken
            whole = self._whole
            if any(turn == at for turn, _ in whole.lost):
                raise
            start, end = Replies(whole).find(at).spans[0]
            return _Turn(whole.text[:start], whole.text[start:end])

    def _spliced(self, previous: str, before: int, at: int, *, rounds: int) -> _Turn | None:
        """What this turn changes in a conversation of just the turns near it, it changes in the `previous` prompt."""
        if (asked := bisect_left(self._users, before)) < rounds:
            return None
        question = self._users[asked - rounds]
        start = question + 1  # a new question may hide all reasoning since the last
        earlier = bisect_left(self._replies, before)
        if earlier and rounds == 1 and bisect_left(self._users, at + 1) == asked:
            start = max(start, self._replies[earlier - 1])
        near = [self._messages[index] for index in (*self._system, question, *range(start, at + 1))]
        if 2 * len(near) > at + 1:  # it would save nothing
            return None
        with suppress(Refusal):
            old = _generation(self._whole.template, near[: before - at], self._whole.tools).prompt
            new = self._turn(near, at - before)
            same = _common_length(old, new.prompt)
            if previous.endswith(old[same:]):
                return new._replace(prompt=previous[: len(previous) - len(old) + same] + new.prompt[same:])
        return None

    def _turn(self, messages: list[Message], new: int) -> _Turn:
        """Of the last message. The last `new` ones follow the turn before."""
        template, tools, replied = self._whole.template, self._whole.tools, messages[-1]["role"] == "assistant"
        turn = _generation(template, messages, tools) if replied else _Turn(template.render(messages, tools), "")
        if not self._trains_all or new in (len(messages), int(replied)):
            return turn
        others = [message | {"content": "\0"} for message in messages[-new : -1 if replied else None]]
        changed = template.render([*messages[:-new], *others], tools, prompt=replied)
        return turn._replace(fresh=len(turn.prompt) - _common_length(turn.prompt, changed))


def _common_length(one: str, other: str) -> int:
    """By bisection, as `commonprefix` would compare long texts a character at a time."""
    low, high = 0, min(len(one), len(other))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if one[low:middle] == other[low:middle] else (low, middle - 1)
    return low


def _generation(template: Template, messages: list[Message], tools: Tools) -> _Turn:
    """The prompt for the last message, and what the model makes of it. What the template drops is written back."""
    *history, message = messages
    trace = Trace(template, messages, tools)
    lost = {kind for kind in Kind if Stretch(len(history), kind) in trace.lost}
    thought = message.get(REASONING[0]) if Kind.REASONING in lost else None
    inline = "</think>" in message["content"]
    content = message["content"] if Kind.TEXT in lost or (Kind.REASONING in lost and inline) else None
    stand_in = f"{trace.key}text"
    if thought or content:
        bare = with_reasoning(message, None) if thought else message
        bare = bare | {"content": "" if "tool_calls" in message else stand_in} if content else bare
        trace = Trace(template, [*history, bare], tools)
    prompt, reply, unmatched = _last_turn(trace)

    if written_thought := bool(thought or (content and inline)):
        reply = _EMPTY.sub("", reply)
    if content:
        reply = reply.replace(stand_in, content) if stand_in in reply else f"{content}\n{reply}"
    if thought:
        opening, closing = _reasoning_frame(template)
        reply = opening + thought.strip() + closing + reply

    if _OPENED.search(prompt):  # the prompt has opened a thought, which the reply has to close
        reply = _OPENING.sub("", reply)
        return _Turn(prompt, reply if "</think>" in reply else f"\n</think>\n\n{reply}")
    if (inline or message.get(REASONING[0])) and (unmatched or (written_thought and CLOSED_THOUGHT.search(prompt))):
        prompt = prompt.removesuffix(unmatched)
        return _Turn(CLOSED_THOUGHT.sub("", prompt) if written_thought else prompt, reply, Note.THINKING_OFF)
    return _Turn(prompt, reply)


def _last_turn(trace: Trace) -> tuple[str, str, str]:
    """The prompt, the reply with a stop token, and the end of the prompt that a finished turn does not have."""
    template, (*history, message) = trace.template, trace.messages
    spans, stops, unmatched = Replies(trace).find(len(history))
    if len(spans) > 1:
        raise ValueError("a reply holds tool results. Give each a message of its own, with the role 'tool'.")
    (start, end), stop = spans[0], template.stops.call if "tool_calls" in message else template.stops.reply
    prompt = template.render(history, trace.tools, prompt=True) if history and template.prompts else trace.text[:start]
    return prompt, trace.text[start:end] + ("" if stops else stop or ""), unmatched if template.prompts else ""


def _reasoning_frame(template: Template) -> tuple[str, str]:
    """The template's own, if it has one that it uses beside calls only."""
    try:
        plain = template.render([USER, calling("")], TOOLS)
        reasoned = template.render([USER, with_reasoning(calling(""), "probe")], TOOLS)
    except Refusal:
        plain = reasoned = ""
    start = len(template.common_start(plain, reasoned))
    opening, found, closing = reasoned[start:].removesuffix(plain[start:]).partition("probe")
    framed = found and opening.strip() and reasoned.endswith(plain[start:])
    return (opening, closing) if framed else ("<think>\n", "\n</think>\n\n")
