"""A record's columns as the text that a causal LM reads: through the chat template, or joined without one."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from hf_pack.data.chat.messages import (
    Message,
    Tools,
    as_turns,
    decoded,
    has_whole_floats,
    is_padded,
    is_target,
    read_history,
    read_messages,
    read_tools,
    turn,
    with_reasoning,
)
from hf_pack.data.chat.render import Chat, Rendered
from hf_pack.data.chat.template import Template
from hf_pack.data.encode import Encoder, has_history_in_prose, text_of
from hf_pack.data.notes import Note
from hf_pack.data.parse import Record
from hf_pack.data.shapes import normal_name
from hf_pack.data.spans import Span, Text


def render(encoder: Encoder, chat: Chat, record: Record, trains_history: bool = True) -> Rendered:
    columns = encoder.columns
    asked = as_turns(record.get(columns.messages or columns.prompt or ""), columns.messages or columns.prompt)
    answer = _answer(record.get(columns.completion or ""), columns.completion, asked)
    has_turns = bool(columns.messages) or isinstance(asked, list)
    history = (
        []
        if has_history_in_prose(record, columns) and not has_turns
        else read_history(record.get(columns.history or ""))
    )
    history = history if trains_history else [message | {"weight": 0} for message in history]
    padded = {*encoder.padded, *(columns.names() if is_padded(asked) or is_padded(answer) else ())}
    tools, kwargs = read_tools(record.get(columns.tools or ""), columns.tools in padded), _kwargs(encoder, record)
    if not (has_turns or isinstance(answer, list)):
        if encoder.pair_format == "plain":
            return _joined(encoder, record, history, tools)
        if (template := chat.template(kwargs)).has_formatted(text_of(record, columns.prompt)):
            return _continued(encoder, record, template, tools)

    if has_turns:
        messages = read_messages(asked, (columns.messages or columns.prompt) in padded)
        said = "".join(message["content"] for message in messages)
        _refuse_lacking(
            record, said, [columns.lead, columns.context], "its prompt is a conversation. Write it into a turn"
        )
        if not columns.messages and encoder.completion_only:
            messages = [message | {"weight": 0} for message in messages]
    else:
        messages = [turn("user", encoder.prompt(record))]
    if isinstance(answer, list):
        messages = _with_replies(messages, read_messages(answer, columns.completion in padded))
    elif not columns.messages:
        messages.append(turn("assistant", _without_stop(text_of(record, columns.completion), chat.template(kwargs))))
    if reasoning := _reasoning(encoder, record):
        messages[-1] = with_reasoning(messages[-1], reasoning)
    opening, system = int(messages[0]["role"] == "system"), record.get(columns.system or "")
    messages[opening:opening] = history
    if system and str(system) != (opening and messages[0]["content"]):
        messages.insert(0, turn("system", str(system)))
    if of_the_record := {name: kwargs[name] for name in kwargs.keys() - encoder.chat.kwargs}:
        _refuse_unread_text(of_the_record, chat.template(kwargs))
    rendered = chat.render(messages, tools, kwargs)
    return rendered._replace(
        notes=rendered.notes | Note.WHOLE_FLOATS * (bool(padded) and has_whole_floats([asked, answer]))
    )


def _answer(value: Any, column: str | None, asked: Any) -> Any:
    """Turns, unless it is a text and they do not go on from the prompt: then the answer is that JSON."""
    if isinstance(asked, list) or not isinstance(value, str):
        return as_turns(value, column)
    with suppress(ValueError):
        turns = as_turns(value, column)
        messages = read_messages(turns) if isinstance(turns, list) else []
        if messages and (messages[0]["role"] == "assistant" or any(said["content"] == asked for said in messages)):
            return turns
    return value


def _with_replies(prompt: list[Message], replies: list[Message]) -> list[Message]:
    """The answer may be the whole conversation."""
    asks = [message["content"] for message in replies if message["role"] == "user"]
    is_whole = replies[0]["role"] != "assistant" and prompt[-1]["content"] in asks
    repeated = {message["content"] for message in replies} if is_whole else set()
    return [message for message in prompt if message["content"] not in repeated] + replies


def _without_stop(completion: str, template: Template) -> str:
    """A completion may have been closed already, which the template is about to do."""
    stops = (*template.stops.every, template.tokenizer.eos_token)
    stop = next((stop for stop in stops if stop and completion.rstrip().endswith(stop)), None)
    return _without_stop(completion.rstrip().removesuffix(stop), template) if stop else completion


def _reasoning(encoder: Encoder, record: Record) -> str:
    """Of its own column, unless the answer holds it."""
    reasoning = str(record.get(encoder.columns.reasoning or "") or "").strip()
    return "" if reasoning in str(record.get(encoder.columns.completion or "")) else reasoning


def _completion(encoder: Encoder, record: Record) -> str:
    reasoning, completion = _reasoning(encoder, record), text_of(record, encoder.columns.completion)
    return f"<think>\n{reasoning}\n</think>\n\n{completion}" if reasoning else completion


def _joined(encoder: Encoder, record: Record, history: list[Message], tools: Tools) -> Rendered:
    """Without a template. An earlier round of the history ends in EOS, like the last."""
    _refuse_tools(
        encoder, record, tools, "no chat template is applied. Use a model that has one, without pair_format='plain'"
    )
    leads_on = normal_name(encoder.columns.prompt or "") == "prompt"
    rounds = [*history, turn("user", encoder.prompt(record)), turn("assistant", _completion(encoder, record))]
    text = f"{system}\n\n" if (system := record.get(encoder.columns.system or "")) else ""
    replies, barred = list[Span](), list[Span]()
    for message in rounds:
        start, text = len(text), text + message["content"]
        if message["role"] == "assistant":
            text += "" if message is rounds[-1] else encoder.tokenizer.eos_token or "\n"
            (replies if is_target(message) else barred).append((start, len(text)))
        elif not (leads_on or text[-1:].isspace()):
            text += "\n"
    return Rendered([Text(text, replies, barred)], templated=False)


def _continued(encoder: Encoder, record: Record, template: Template, tools: Tools) -> Rendered:
    """A prompt that has been through the template stays as it is, and its answer ends as the template ends one."""
    columns, prompt = encoder.columns, text_of(record, encoder.columns.prompt)
    cause = "its prompt is in the chat template's form already, which leaves no place for it. Give the bare prompt"
    _refuse_tools(encoder, record, tools, cause)
    _refuse_lacking(record, prompt, [columns.system, columns.lead, columns.context, columns.history], cause)
    reply = _completion(encoder, record)
    text = prompt + reply + (template.closing if _without_stop(reply, template) == reply else "")
    return Rendered([Text(text, [(len(prompt), len(text))])], templated=False, open=True)


def _refuse_tools(encoder: Encoder, record: Record, tools: Tools, cause: str) -> None:
    """Unless the prompt names them all."""
    prompt, column = text_of(record, encoder.columns.prompt), encoder.columns.tools
    if not all(f'"{tool["function"].get("name")}"' in prompt for tool in tools or ()):
        raise ValueError(f"it has {column!r}, but {cause}; or set unused_columns=[{column!r}].")


def _refuse_lacking(record: Record, prompt: str, columns: list[str | None], cause: str) -> None:
    """For a prompt that nothing can be added to, and so has to hold these columns already."""
    for name in ",".join(filter(None, columns)).split(","):
        if record.get(name) not in (None, [], "[]") and str(record[name]).strip() not in prompt:
            raise ValueError(f"it has {name!r}, but {cause}; or set unused_columns=[{name!r}].")


def _refuse_unread_text(kwargs: Mapping[str, Any], template: Template) -> None:
    for name, value in kwargs.items():
        if value and isinstance(value, str | list | dict) and not template.names(name):
            raise ValueError(
                f"its chat_template_kwargs hold text under {name!r}, which this chat template never reads. Write it "
                "into a turn, or set unused_columns=['chat_template_kwargs']."
            )


def _kwargs(encoder: Encoder, record: Record) -> Mapping[str, Any]:
    given = decoded(record.get(encoder.columns.template_kwargs or "") or {}, "chat_template_kwargs")
    if not isinstance(given, Mapping):
        raise ValueError(f"chat_template_kwargs is {given!r}. Give an object such as {{'enable_thinking': false}}.")
    return {**encoder.chat.kwargs, **{name: value for name, value in given.items() if value is not None}}
