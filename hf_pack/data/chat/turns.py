"""Each reply in the context that it will have at inference: the generation prompt, and then the reply as a last turn.

A template may hide a reply's reasoning once the user has spoken again, so no single text holds all that was generated:

    Q1 <think>R1</think> A1
    Q1 A1 Q2 <think>R2</think> A2

Where one such text continues the one before it, they are one sequence. Each is kept as what it changes of the one
before, and is found by rendering only the turns near it, so time and storage are linear in the conversation.
"""

import re
from bisect import bisect_left
from contextlib import suppress
from itertools import pairwise, takewhile
from typing import NamedTuple

from hf_pack.data.chat.messages import REASONING, Message, Tools, is_target, with_reasoning
from hf_pack.data.chat.replies import Kind, Replies, Stretch, Trace
from hf_pack.data.chat.template import CLOSED_THOUGHT, TOOLS, USER, Refusal, Template, calling
from hf_pack.data.parse import Note
from hf_pack.data.tokens import Text

_OPENED = re.compile(r"<think>\s*\Z")
_OPENING = re.compile(r"\A\s*<think>\s*")
_EMPTY = re.compile(r"\A\s*(<think>)?\s*</think>\s*")


class _Turn(NamedTuple):
    prompt: str
    reply: str
    notes: Note = Note(0)
    fresh: int = 0  # characters at the prompt's end that are of the messages since the turn before


def separate_turns(whole: Trace, trains_all: bool) -> tuple[list[Text], Note]:
    """With `trains_all`, the prompts are targets too, each message once."""
    turns = _Turns(whole, trains_all)
    return turns.sequences(rounds=1) or turns.sequences(rounds=2) or turns.sequences(rounds=0) or ([], Note(0))


class _Turns:
    def __init__(self, whole: Trace, trains_all: bool) -> None:
        self._whole, self._messages, self._trains_all = whole, whole.messages, trains_all
        roles = [message["role"] for message in whole.messages]
        self._system = list(takewhile(lambda at: roles[at] in ("system", "developer"), range(len(roles))))
        self._users, self._replies = (
            [at for at, role in enumerate(roles) if role == name] for name in ("user", "assistant")
        )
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
            spliced = self._spliced(last.prompt, before, at, rounds) if rounds and at < self._ends[-1] else None
            if not (spliced or checked) and self._rendered(-1, before).prompt != last.prompt:
                return None
            turn, checked = spliced or self._rendered(before, at), not spliced
            self._add(sequences, last.prompt + last.reply, turn, is_target(self._messages[at]))
            notes, last = notes | turn.notes, turn
        return sequences, notes

    def _add(self, sequences: list[Text], previous: str, turn: _Turn, is_trained: bool) -> None:
        same = _common_length(previous, turn.prompt)
        if sequences and same == len(previous):
            _, replies, barred, kept = sequences.pop()
        else:
            kept, replies = self._boundary(previous, same), []
            repeated = len(turn.prompt) - turn.fresh - kept
            barred = [(0, repeated)] if sequences and self._trains_all and repeated > 0 else []
        text = turn.prompt[kept:] + turn.reply
        reply = [(len(turn.prompt) - kept, len(text))] if turn.reply else []
        sequences.append(
            Text(text, replies + reply, barred, kept) if is_trained else Text(text, replies, [*barred, *reply], kept)
        )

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

    def _spliced(self, previous: str, before: int, at: int, rounds: int) -> _Turn | None:
        """What this turn changes in a conversation of just the turns near it, it changes in the `previous` prompt."""
        if (asked := bisect_left(self._users, before)) < rounds:
            return None
        question = self._users[asked - rounds]
        start = question + 1  # a new question may hide all reasoning since the last
        if (
            rounds == 1
            and bisect_left(self._users, at + 1) == asked
            and (earlier := bisect_left(self._replies, before))
        ):
            start = max(start, self._replies[earlier - 1])
        near = [self._messages[index] for index in (*self._system, question, *range(start, at + 1))]
        if 2 * len(near) > at + 1:  # it would save nothing
            return None
        with suppress(Refusal):
            old = _generation(self._whole.template, near[: before - at], self._whole.tools)[0]
            new = self._turn(near, at - before)
            same = _common_length(old, new.prompt)
            if previous.endswith(old[same:]):
                return new._replace(prompt=previous[: len(previous) - len(old) + same] + new.prompt[same:])
        return None

    def _turn(self, messages: list[Message], new: int) -> _Turn:
        """Of the last message. The last `new` ones follow the turn before."""
        template, tools, replied = self._whole.template, self._whole.tools, messages[-1]["role"] == "assistant"
        turn = (
            _Turn(*_generation(template, messages, tools)) if replied else _Turn(template.render(messages, tools), "")
        )
        if not self._trains_all or new in (len(messages), int(replied)):
            return turn
        others = [message | {"content": "\0"} for message in messages[-new : -1 if replied else None]]
        changed = template.render([*messages[:-new], *others], tools, prompt=replied)
        return turn._replace(fresh=len(turn.prompt) - _common_length(turn.prompt, changed))


def _common_length(one: str, other: str) -> int:
    low, high = 0, min(len(one), len(other))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if one[low:middle] == other[low:middle] else (low, middle - 1)
    return low


def _generation(template: Template, messages: list[Message], tools: Tools) -> tuple[str, str, Note]:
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
        return prompt, reply if "</think>" in reply else f"\n</think>\n\n{reply}", Note(0)
    if (inline or message.get(REASONING[0])) and (unmatched or (written_thought and CLOSED_THOUGHT.search(prompt))):
        prompt = prompt.removesuffix(unmatched)
        return CLOSED_THOUGHT.sub("", prompt) if written_thought else prompt, reply, Note.THINKING_OFF
    return prompt, reply, Note(0)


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
        plain, reasoned = (template.render([USER, with_reasoning(calling(""), own)], TOOLS) for own in (None, "probe"))
    except Refusal:
        plain = reasoned = ""
    start = len(template.common_start(plain, reasoned))
    opening, found, closing = reasoned[start:].removesuffix(plain[start:]).partition("probe")
    framed = found and opening.strip() and reasoned.endswith(plain[start:])
    return (opening, closing) if framed else ("<think>\n", "\n</think>\n\n")
