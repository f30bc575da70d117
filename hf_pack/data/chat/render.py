"""A conversation as the texts to train on, with their targets and notes on what the template did to it.

Where a template lacks a role or a form, the conversation is rewritten so that nothing is lost. `preamble.jinja` does
the same inside the template that is saved, so that inference sees what training did.
"""

import json
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from copy import copy
from itertools import product, takewhile
from pathlib import Path
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from hf_pack.data.chat.messages import (
    REASONING,
    ROLES,
    Message,
    Tools,
    as_json,
    has_reasoning,
    is_target,
    stray_keys,
    turn,
    with_reasoning,
    with_reasoning_apart,
)
from hf_pack.data.chat.replies import Kind, NotFound, Replies, Trace, separate_turns
from hf_pack.data.chat.template import REPLY, RESULT, SYSTEM, TOOLS, USER, Refusal, Template, TemplateSource, calling
from hf_pack.data.records import Note
from hf_pack.data.tokens import Text, quoted

# Each step includes those before it.
AS_GIVEN, RENAMED, ONE_SYSTEM, NO_SYSTEM = _ROLE_STEPS = range(4)
COMPLETED, TEXT_AS_REASONING, RESULTS_AS_TEXT, ALL_AS_TEXT = range(1, 5)
_STEPS = sorted(product(_ROLE_STEPS, range(ALL_AS_TEXT + 1)), key=lambda steps: steps[::-1])
NO_TEMPLATE = (
    "The data holds conversations, but the tokenizer has no chat template. Use an instruction-tuned model, or train "
    "with --chat_template chatml (in a script, set tokenizer.chat_template)."
)
_LEFT_OUT = "the chat template leaves out a message or a tool call, however it is put. Use another chat_template."
_PREAMBLE = Path(__file__).with_name("preamble.jinja")


class Rendered(NamedTuple):
    sequences: list[Text]
    notes: Note = Note(0)
    templated: bool = True  # the chat template wrote the special tokens
    open: bool = False  # no EOS is to close it
    separated: bool = False  # each reply follows its generation prompt

    def noting(self, note: Note) -> "Rendered":
        return self._replace(notes=self.notes | note)


class Chat:
    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        source: TemplateSource | None,
        separate: bool | None,
        *,
        date: str | None = None,
        trains_all: bool = False,
        with_images: bool = False,
    ) -> None:
        """Unless `separate` says, turns are separated where the whole conversation would lose any part of a reply."""
        self._tokenizer, self._source, self._date, self._with_images = tokenizer, source, date, with_images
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
            self._templates[key] = Template(
                self._tokenizer, self._source, kwargs, date=self._date, with_images=self._with_images
            )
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
        notes = Note(0) if all(map(template.names, kwargs)) else Note.KWARGS_UNREAD
        if any(is_target(message) and has_reasoning(message) for message in messages) and template.thinking_switch:
            template = self.template({**kwargs, **template.thinking_switch})
            notes |= Note.THINKING_ON
        if any("</think>" in message["content"] for message in messages) and template.needs_reasoning_apart:
            messages = list(map(with_reasoning_apart, messages))
        messages, tools = quoted([messages, tools], template.control_pattern)
        trace, notes = _fitted(template, _Conversation(messages, tools, notes))
        if self.separate is None:
            with suppress(NotFound):
                if not (whole := _whole(trace, self._trains_all)).notes:
                    return whole.noting(notes)
        if self.separate is not False:
            sequences, remarks = separate_turns(trace, self._trains_all)
            if len(sequences) > 1:
                remarks |= Note.SEPARATED
            if sequences:
                return Rendered(sequences, notes | remarks, separated=True)
        return _whole(trace, self._trains_all).noting(notes)


def _whole(trace: Trace, trains_all: bool) -> Rendered:
    """As one text. Its notes say what the replies lose by that."""
    text, messages, stops = trace.text, trace.messages, trace.template.stops
    replies = Replies(trace)
    spans, barred = [], []
    notes = Note.HIDDEN if any(is_target(messages[number]) for number, _ in trace.lost) else Note(0)
    for number, message in enumerate(messages):
        if not is_target(message):
            barred += replies.find(number).spans if trains_all and message["role"] == "assistant" else []
            continue
        reply = replies.find(number)
        (start, end), stop = reply.spans[-1], stops.call if "tool_calls" in message else stops.reply
        if not reply.stops and stop and number + 1 == len(messages):  # GLM stops by opening the next turn
            text = text[:end] + stop
            reply.spans[-1] = start, len(text)
        elif not reply.stops:
            notes |= Note.NO_STOP
        generated = "".join(text[start:end] for start, end in reply.spans)
        if any(call["function"]["name"] not in generated for call in message.get("tool_calls", ())):
            raise ValueError(_LEFT_OUT)
        spans += reply.spans
    return Rendered([Text(text, spans, barred)], notes)


class _Conversation(NamedTuple):
    messages: list[Message]
    tools: Tools
    notes: Note = Note(0)


def _fitted(template: Template, given: _Conversation) -> tuple[Trace, Note]:
    """The least rewriting under which the template shows every message and every call."""
    causes = []
    for messages, tools, notes in _rewritings(template, given):
        try:
            trace = Trace(template, messages, tools)
        except Refusal as error:
            causes.append(str(error))
            continue
        if not any(kind in (Kind.CONTEXT, Kind.CALL) for _, kind in trace.lost):
            return trace, notes
        causes.append(_LEFT_OUT)
    raise ValueError(causes[0])


def _rewritings(template: Template, given: _Conversation) -> Iterator[_Conversation]:
    """The ways to put a conversation to the template, from the least changed to the most."""
    tried = []
    for roles, calls in _STEPS:
        if (conversation := _rewritten(template, given, roles=roles, calls=calls))[:2] not in tried:
            tried.append(conversation[:2])
            yield conversation


def _rewritten(template: Template, given: _Conversation, *, roles: int, calls: int) -> _Conversation:
    messages, tools, notes = given
    if roles >= RENAMED:
        renamed = {"developer": "system", "ipython": "tool"}
        messages = [message | {"role": renamed.get(message["role"], message["role"])} for message in messages]
    if calls >= COMPLETED:
        messages, tools = _with_ids(messages), tools and [_described(tool) for tool in tools]
    if calls >= TEXT_AS_REASONING:
        messages = list(map(_text_as_reasoning, messages))
    native = calls < ALL_AS_TEXT and template.takes_calls
    if (
        native
        and any(len(message.get("tool_calls", ())) > 1 for message in messages)
        and not template.takes_parallel_calls
    ):
        messages = _one_call_at_a_time(messages)
        notes |= Note.CALLS_IN_TURN
    before = messages, tools
    if tools and (calls >= ALL_AS_TEXT or not template.takes_tools):
        system, *others = messages if messages[0]["role"] == "system" else [turn("system", ""), *messages]
        written = f"{system['content']}\n\n<tools>\n{as_json(tools)}\n</tools>".lstrip()
        messages, tools = [system | {"content": written}, *others], None
    if not native:
        messages = list(map(_calls_as_text, messages))
    if any(message["role"] == "tool" for message in messages) and (
        calls >= RESULTS_AS_TEXT or not template.takes_results
    ):
        messages = _as_user(messages, "tool", form="<tool_response>\n{}\n</tool_response>", separator="\n")
    if roles >= ONE_SYSTEM:
        opening = list(takewhile(lambda message: message["role"] == "system", messages if roles == ONE_SYSTEM else ()))
        messages = _as_user(messages[len(opening) :], "system")
        if opening:
            messages.insert(0, turn("system", "\n\n".join(message["content"] for message in opening)))
    if roles >= RENAMED or (messages, tools) != before:
        notes |= Note.REWRITTEN
    return _Conversation(messages, tools, notes)


def _as_user(messages: list[Message], role: str, *, form: str = "{}", separator: str = "\n\n") -> list[Message]:
    """Messages of `role` become the user's, joined to any beside them, as many templates insist on alternation."""
    result: list[Message] = []
    was_changed = False
    for message in messages:
        changed = message["role"] == role
        message = turn("user", form.format(message["content"])) if changed else message
        if (changed or was_changed) and result and result[-1]["role"] == message["role"] == "user":
            message = message | {"content": result.pop()["content"] + separator + message["content"]}
        result.append(message)
        was_changed = changed
    return result


def _calls_as_text(message: Message) -> Message:
    written = [f"<tool_call>\n{as_json(call['function'])}\n</tool_call>" for call in message.get("tool_calls", ())]
    content = "\n".join(filter(None, [message["content"], *written]))
    return {key: value for key, value in message.items() if key != "tool_calls"} | {"content": content}


def _text_as_reasoning(message: Message) -> Message:
    """gpt-oss takes either beside a call, and renders both alike."""
    if not (message.get("tool_calls") and message["content"] and message.get(REASONING[0])):
        return message
    return with_reasoning(message | {"content": ""}, f"{message[REASONING[0]]}\n\n{message['content']}")


def _described(tool: Message) -> Message:
    defaults = {"description": "", "parameters": {"type": "object", "properties": {}}}
    return tool | {"function": defaults | tool["function"]}


def _answers(messages: list[Message], at: int) -> list[int | None]:
    """For each call of message `at`, where its result is: by id, else by the function's name, else in order."""
    following = list(takewhile(lambda later: messages[later]["role"] == "tool", range(at + 1, len(messages))))
    calls = messages[at]["tool_calls"]
    ids, names = [call.get("id") for call in calls], [call["function"]["name"] for call in calls]
    for key, wanted in (("tool_call_id", ids), ("name", names)):
        waiting, answers = list(following), list[int | None]()
        for value in wanted:
            answers.append(next((later for later in waiting if value and messages[later].get(key) == value), None))
            waiting = [later for later in waiting if later != answers[-1]]
        if not waiting:
            return answers
    return [*[None] * (len(calls) - len(following)), *following][: len(calls)]  # a joint result follows the last call


def _with_ids(messages: list[Message]) -> list[Message]:
    """Ids of the nine characters that Mistral's templates demand, and the function's name on each result."""
    result, made = list(messages), 0
    for at, message in enumerate(messages):
        if "tool_calls" in message:
            calls = [call | {"id": f"call{made + number:05}"} for number, call in enumerate(message["tool_calls"])]
            result[at] = message | {"tool_calls": calls}
            made += len(calls)
            for call, answer in zip(calls, _answers(messages, at), strict=True):
                if answer is not None:
                    result[answer] = messages[answer] | {"tool_call_id": call["id"], "name": call["function"]["name"]}
    return result


def _one_call_at_a_time(messages: list[Message]) -> list[Message]:
    result: list[Message] = []
    moved: set[int | None] = set()
    for at, message in enumerate(messages):
        if len(message.get("tool_calls", ())) < 2:
            result += [] if at in moved else [message]
            continue
        for call, answer in zip(message["tool_calls"], _answers(messages, at), strict=True):
            result += [message | {"tool_calls": [call]}, *([] if answer is None else [messages[answer]])]
            message = with_reasoning(message | {"content": ""}, None)
            moved.add(answer)
    return result


def saved_template(
    tokenizer: PreTrainedTokenizerBase, source: TemplateSource, kwargs: dict[str, Any]
) -> TemplateSource:
    """One that rewrites by itself what `source` has no form for."""
    template = Template(tokenizer, source, kwargs)
    takes = {
        "tools": template.takes_tools,
        "calls": template.takes_calls,
        "argument objects": not (template.takes_calls and template.arguments_as_text),
        "results": template.takes_results,
        "text": not template.in_parts,
        "system": template.shows("probe_system", [SYSTEM, USER, REPLY]),
        "later system": template.shows("probe_system", [USER, REPLY, SYSTEM, USER, REPLY]),
        "developer": template.shows("probe_system", [SYSTEM | {"role": "developer"}, USER, REPLY]),
    }
    if not (lacks := [name for name, taken in takes.items() if not taken]):
        return source
    opening = "{#- Added by hf_pack: writes into the text what this template has no form for. -#}\n"
    opening += f"{{%- set lacks = {lacks!r} -%}}\n{_PREAMBLE.read_text(encoding='utf-8').rstrip()}"

    saved = _opened_with(opening, source)
    messages = [SYSTEM, USER, calling("probe_value"), RESULT, REPLY]
    with suppress(ValueError):
        (trained,) = Chat(tokenizer, source, separate=False).render(messages, TOOLS, kwargs).sequences
        if trained.text.startswith(Template(tokenizer, saved, kwargs).render(messages, TOOLS)):
            return saved
    warnings.warn(
        "hf_pack: the saved chat template does not write every tool conversation as training did. Compare "
        "apply_chat_template with what preview=1 shows, before you serve the model.",
        stacklevel=2,
    )
    return saved


def with_defaults(source: TemplateSource, kwargs: dict[str, Any]) -> TemplateSource:
    """The variables that training gave the template hold unless a caller gives others."""
    values = {name: json.loads(json.dumps(value, default=str)) for name, value in kwargs.items() if name.isidentifier()}
    lines = [
        f"{{%- if {name} is not defined %}}{{%- set {name} = {value!r} %}}{{%- endif -%}}\n"
        for name, value in values.items()
    ]
    opening = "{#- Added by hf_pack: the variables of training. -#}\n" + "".join(lines)
    return _opened_with(opening, source) if lines and not str(source).startswith(opening) else source


def _opened_with(opening: str, source: TemplateSource) -> TemplateSource:
    if not isinstance(source, str):
        return {name: str(_opened_with(opening, text)) for name, text in source.items()}
    return opening + "{{- '' }}" + source  # so that white space at its start stays
