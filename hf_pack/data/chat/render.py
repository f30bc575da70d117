"""A conversation as the texts to train on, with their targets and an account of what the template did to it."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from hf_pack.data.chat.messages import REASONING, ROLES, Message, Tools, is_target, stray_keys
from hf_pack.data.chat.replies import Replies, Span
from hf_pack.data.chat.rewriting import Conversation, rewritings
from hf_pack.data.chat.template import Refusal, Template
from hf_pack.data.chat.tracing import Kind, Trace
from hf_pack.data.chat.turns import separate_turns
from hf_pack.data.notes import Note

NO_TEMPLATE = (
    "The data holds conversations, but the tokenizer has no chat template. Use an instruction-tuned model, or set "
    "tokenizer.chat_template."
)
_HIDDEN = {Kind.REASONING: Note.REASONING_HIDDEN, Kind.TEXT: Note.TEXT_HIDDEN}


class Rendered(NamedTuple):
    sequences: list[tuple[str, list[Span]]]
    notes: Note = Note(0)
    templated: bool = True  # the chat template wrote the special tokens
    open: bool = False  # it is a prompt, so no EOS closes it


class Chat:
    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, source: Any, separate: bool, date: str | None = None
    ) -> None:
        self._tokenizer, self._source, self._separate, self._date = tokenizer, source, separate, date
        self._templates: dict[str, Template] = {}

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
                f"a message has no content, but {stray[0]!r}, which is not read. Rename that to 'content'."
            )
        notes = Note.FLAG_IGNORED * any(own.get("weight") and own["role"] != "assistant" for own in messages)
        notes |= Note.KWARGS_UNREAD * (not all(map(template.names, kwargs)))
        trace, notes = _fitted(template, Conversation(messages, tools, Note(notes)))
        sequences, own = separate_turns(trace) if self._separate else ([], Note(0))
        if not sequences:
            sequences, own = _whole(trace)
        return Rendered(
            sequences,
            notes | own | Note.CORRECTED * bool(tools or kwargs or not _is_plain(template, messages, sequences)),
        )


def _fitted(template: Template, given: Conversation) -> tuple[Trace, Note]:
    """The least rewriting under which the template shows every message and every call."""
    refusal, lossy = None, None
    for messages, tools, notes in rewritings(template, given):
        try:
            trace = Trace(template, messages, tools)
        except Refusal as error:
            refusal = refusal or error
            continue
        if not any(kind in (Kind.CONTEXT, Kind.CALL) for _, kind in trace.lost):
            return trace, Note(notes)
        lossy = lossy or (trace, notes | Note.LEFT_OUT)
    if lossy is None:
        raise ValueError(str(refusal))
    return lossy


def _whole(trace: Trace) -> tuple[list[tuple[str, list[Span]]], Note]:
    text, messages, stops = trace.text, trace.messages, trace.template.stops
    replies, spans, notes = Replies(trace), [], Note(0)
    for turn, kind in trace.lost:
        notes |= _HIDDEN.get(kind, Note(0)) if is_target(messages[turn]) else Note(0)
    for turn, message in enumerate(messages):
        if not is_target(message):
            continue
        reply = replies.find(turn)
        (start, end), stop = reply.spans[-1], stops.call if "tool_calls" in message else stops.reply
        if not reply.stops and stop and turn + 1 == len(messages):  # GLM stops by opening the next turn
            text, reply.spans[-1] = text[:end] + stop, (start, end + len(stop))
        elif not reply.stops:
            notes |= Note.NO_STOP
        generated = "".join(text[start:end] for start, end in reply.spans)
        if any(call["function"]["name"] not in generated for call in message.get("tool_calls", ())):
            notes |= Note.LEFT_OUT
        spans += reply.spans
    return [(text, spans)], notes


def _is_plain(template: Template, messages: list[Message], sequences: list[tuple[str, list[Span]]]) -> bool:
    """Whether the targets are just each reply's text and the token after it, which every release agrees on."""
    (text, spans), replies = sequences[0], [own for own in messages if own["role"] == "assistant"]
    usual = all(
        own["role"] in ("system", "user", "assistant") and not {"tool_calls", "weight", REASONING[0]} & set(own)
        for own in messages
    )
    if not usual or len(spans) != len(replies) or any(own["role"] == "system" for own in messages[1:]):
        return False
    return template.closes_turns and all(
        template.stop_pattern.sub("", text[start:end]) in (reply["content"], reply["content"].strip())
        for (start, end), reply in zip(spans, replies, strict=True)
    )
