"""A conversation as the texts to train on, with their targets and an account of what the template did to it."""

import json
from collections.abc import Mapping
from copy import copy
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from hf_pack.data.chat.messages import ROLES, Message, Tools, has_reasoning, is_target, stray_keys, with_reasoning_apart
from hf_pack.data.chat.replies import NotFound, Replies
from hf_pack.data.chat.rewriting import Conversation, rewritings
from hf_pack.data.chat.template import Refusal, Template
from hf_pack.data.chat.tracing import Kind, Trace
from hf_pack.data.chat.turns import separate_turns
from hf_pack.data.notes import Note
from hf_pack.data.quoting import quoted
from hf_pack.data.spans import Text

NO_TEMPLATE = (
    "The data holds conversations, but the tokenizer has no chat template. Use an instruction-tuned model, or set "
    "tokenizer.chat_template."
)
_LEFT_OUT = "the chat template leaves out a message or a tool call, however it is put. Use another chat_template."


class Rendered(NamedTuple):
    sequences: list[Text]
    notes: Note = Note(0)
    templated: bool = True  # the chat template wrote the special tokens
    open: bool = False  # no EOS is to close it
    separated: bool = False  # each reply follows its generation prompt


class Chat:
    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        source: Any,
        separate: bool | None,
        date: str | None = None,
        trains_all: bool = False,
    ) -> None:
        """Unless `separate` says, turns are separated where the whole conversation would lose any part of a reply."""
        self._tokenizer, self._source, self._date = tokenizer, source, date
        self.separate, self._trains_all = separate, trains_all
        self._templates: dict[str, Template] = {}

    def separating(self) -> "Chat":
        chat = copy(self)
        chat.separate = True
        return chat

    def template(self, kwargs: Mapping[str, Any]) -> Template:
        if not self._source:
            raise ValueError(NO_TEMPLATE)
        if (key := json.dumps(kwargs, sort_keys=True, default=repr)) not in self._templates:
            self._templates[key] = Template(self._tokenizer, self._source, kwargs, self._date)
        return self._templates[key]

    def render(self, messages: list[Message], tools: Tools, kwargs: Mapping[str, Any]) -> Rendered:
        for role in {message["role"] for message in messages}.difference(ROLES):
            if not (role and self._source and self.template(kwargs).names_role(role)):
                raise ValueError(f"a message has the role {role!r}. Use one of {', '.join(ROLES)}.")
        template = self.template(kwargs)
        if stray := [key for message in messages for key in stray_keys(message) if not template.names(key)]:
            raise ValueError(
                f"a message has {stray[0]!r}, which is not read. Put it into 'content', 'reasoning_content' or "
                "'tool_calls', or into the record's 'tools'; or remove it."
            )
        notes = Note(Note.KWARGS_UNREAD * (not all(map(template.names, kwargs))))
        if any(is_target(message) and has_reasoning(message) for message in messages) and template.thinking_switch:
            template, notes = self.template({**kwargs, **template.thinking_switch}), notes | Note.THINKING_ON
        if any("</think>" in message["content"] for message in messages) and template.needs_reasoning_apart:
            messages = list(map(with_reasoning_apart, messages))
        messages, tools = quoted([messages, tools], template.control_pattern)
        trace, notes = _fitted(template, Conversation(messages, tools, notes))
        try:
            text, lost = (None, Note.HIDDEN) if self.separate else _whole(trace, self._trains_all)
        except NotFound:
            if self.separate is False:
                raise
            text, lost = None, Note.HIDDEN
        if lost and self.separate is not False:
            sequences, remarks = separate_turns(trace, self._trains_all)
            if sequences:
                return Rendered(sequences, notes | remarks | Note.SEPARATED * (len(sequences) > 1), separated=True)
        text, lost = (text, lost) if text else _whole(trace, self._trains_all)
        return Rendered([text], notes | lost)


def _fitted(template: Template, given: Conversation) -> tuple[Trace, Note]:
    """The least rewriting under which the template shows every message and every call."""
    causes = []
    for messages, tools, notes in rewritings(template, given):
        try:
            trace = Trace(template, messages, tools)
        except Refusal as error:
            causes.append(str(error))
            continue
        if not any(kind in (Kind.CONTEXT, Kind.CALL) for _, kind in trace.lost):
            return trace, Note(notes)
        causes.append(_LEFT_OUT)
    raise ValueError(causes[0])


def _whole(trace: Trace, trains_all: bool) -> tuple[Text, Note]:
    """And what its replies lose in one text."""
    text, messages, stops = trace.text, trace.messages, trace.template.stops
    replies, spans, barred = Replies(trace), [], []
    notes = Note(Note.HIDDEN * any(is_target(messages[turn]) for turn, _ in trace.lost))
    for turn, message in enumerate(messages):
        if not is_target(message):
            barred += replies.find(turn).spans if trains_all and message["role"] == "assistant" else []
            continue
        reply = replies.find(turn)
        (start, end), stop = reply.spans[-1], stops.call if "tool_calls" in message else stops.reply
        if not reply.stops and stop and turn + 1 == len(messages):  # GLM stops by opening the next turn
            text, reply.spans[-1] = text[:end] + stop, (start, end + len(stop))
        elif not reply.stops:
            notes |= Note.NO_STOP
        generated = "".join(text[start:end] for start, end in reply.spans)
        if any(call["function"]["name"] not in generated for call in message.get("tool_calls", ())):
            raise ValueError(_LEFT_OUT)
        spans += reply.spans
    return Text(text, spans, barred), notes
