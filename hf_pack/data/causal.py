"""A record's columns as the text that a causal LM reads: through the chat template, or joined without one.

JOINED Raw records to a causal LM's tokens: running text, a prompt with its answer, or a conversation.
"""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from hf_pack.core.example import IGNORE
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
from hf_pack.data.chat.template import USER, Template
from hf_pack.data.encode import (
    ChatOptions,
    Each,
    Encoder,
    Tokenised,
    as_text,
    has_history_in_prose,
    one_sequence_each,
    text_of,
)
from hf_pack.data.parse import TURNS
from hf_pack.data.records import COLUMN, Note, Record
from hf_pack.data.shapes import is_a_switch, normal_name
from hf_pack.data.tokens import (
    BARRED,
    CONTEXT,
    REPLY,
    Span,
    Text,
    Tokens,
    special_tokens_round,
    tokenise_spans,
    tokenise_texts,
)


def render(encoder: Encoder, chat: Chat, record: Record, trains_history: bool = True) -> Rendered:
    columns = encoder.columns
    asked = as_turns(record.get(columns.messages or columns.prompt or ""), columns.messages or columns.prompt)
    answer = _answer(record.get(columns.completion or ""), columns.completion, asked)
    has_turns = bool(columns.messages) or isinstance(asked, list)
    history = [] if has_history_in_prose(record, columns) else read_history(record.get(columns.history or ""))
    history = history if trains_history else [message | {"weight": 0} for message in history]
    padded = {*encoder.padded, *(columns.names() if is_padded(asked) or is_padded(answer) else ())}
    tools, kwargs = read_tools(record.get(columns.tools or ""), columns.tools in padded), _kwargs(encoder, record)
    if not (has_turns or isinstance(answer, list)) and encoder.pair_format == "plain":
        return _joined(encoder, record, history, tools)
    if not has_turns and chat.template(kwargs).has_formatted(text_of(record, columns.prompt)):
        return _continued(encoder, record, chat, answer, tools)

    if has_turns:
        messages = read_messages(asked, (columns.messages or columns.prompt) in padded)
        said = "".join(message["content"] for message in messages)
        beside = [columns.lead, columns.context, columns.history if has_history_in_prose(record, columns) else None]
        _refuse_lacking(record, said, beside, "its prompt is a conversation. Write it into a turn")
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
    opening, system = int(messages[0]["role"] == "system"), _system(encoder, record)
    messages[opening:opening] = history
    if system and str(system) != (opening and messages[0]["content"]):
        messages.insert(0, turn("system", str(system)))
    if of_the_record := {name: kwargs[name] for name in kwargs.keys() - encoder.chat.kwargs}:
        _refuse_unread_text(of_the_record, chat.template(kwargs))
    asks_for_a_loss = any(message.get("weight") and message["role"] != "assistant" for message in messages)
    if asks_for_a_loss and encoder.completion_only and encoder.refuses_idle_flags and encoder.traits.causal:
        raise ValueError(
            "a turn that is not the assistant's asks for a loss. Set completion_only_loss=False to train on all turns, "
            "or remove that flag."
        )
    rendered = chat.render(messages, tools, kwargs)
    return rendered._replace(
        notes=rendered.notes | Note.WHOLE_FLOATS * (bool(padded) and has_whole_floats([asked, answer]))
    )


def _answer(value: Any, column: str | None, asked: Any) -> Any:
    """Turns, unless it is a text and they do not go on from the prompt: then the answer is that JSON."""
    if isinstance(asked, list) or not isinstance(value, str):
        return as_turns(value, column)
    if not value.lstrip().startswith("["):
        return value
    with suppress(ValueError):
        turns = as_turns(value, column)
        messages = read_messages(turns) if isinstance(turns, list) else []
        if messages and (
            messages[0]["role"] == "assistant"
            or any(said["content"].strip() == str(asked).strip() for said in messages)
        ):
            return turns
    return value


def _with_replies(prompt: list[Message], replies: list[Message]) -> list[Message]:
    """The answer may be the whole conversation."""
    asks = [message["content"].strip() for message in replies if message["role"] == "user"]
    is_whole = replies[0]["role"] != "assistant" and prompt[-1]["content"].strip() in asks
    repeated = {message["content"].strip() for message in replies} if is_whole else set()
    return [message for message in prompt if message["content"].strip() not in repeated] + replies


def _without_stop(completion: str, template: Template) -> str:
    """A completion may have been closed already. A stop token that stands as a word of its last sentence is text."""
    for stop in filter(None, (*template.stops.every, template.tokenizer.eos_token)):
        if (rest := completion.rstrip().removesuffix(stop)) != completion.rstrip() and not re.search(
            r"(^|\w )\Z", rest
        ):
            return _without_stop(rest, template)
    return completion


def _system(encoder: Encoder, record: Record) -> Any:
    system = as_turns(record.get(encoder.columns.system or ""), encoder.columns.system)
    return (
        "\n\n".join(message["content"] for message in read_messages(system))
        if system and isinstance(system, list)
        else system
    )


def _reasoning(encoder: Encoder, record: Record) -> str:
    """Of its own column, unless that is a switch or the answer holds it."""
    column, answer = encoder.columns.reasoning, str(record.get(encoder.columns.completion or ""))
    reasoning = as_text(record.get(column or "")).strip().removeprefix("<think>").removesuffix("</think>").strip()
    if is_a_switch(reasoning) or reasoning in answer:
        return ""
    if "</think>" in answer:
        raise ValueError(
            f"its answer has other reasoning than {column!r}. Keep one, or set unused_columns=[{column!r}]."
        )
    return reasoning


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
    text = f"{system}\n\n" if (system := _system(encoder, record)) else ""
    replies, barred = list[Span](), list[Span]()
    for message in rounds:
        start, text = len(text), text + message["content"]
        if message["role"] == "assistant":
            text += "" if message is rounds[-1] else encoder.tokenizer.eos_token or "\n"
            (replies if is_target(message) else barred).append((start, len(text)))
        elif not (leads_on or text[-1:].isspace()):
            text += "\n"
    return Rendered([Text(text, replies, barred)], templated=False)


def _continued(encoder: Encoder, record: Record, chat: Chat, answer: Any, tools: Tools) -> Rendered:
    """A prompt that has been through the template stays as it is, and its answer gets the form of a reply."""
    columns, prompt, kwargs = encoder.columns, text_of(record, encoder.columns.prompt), _kwargs(encoder, record)
    cause = "its prompt is in the chat template's form already, which leaves no place for it. Give the bare prompt"
    _refuse_tools(encoder, record, tools, cause)
    _refuse_lacking(record, prompt, [columns.system, columns.lead, columns.context, columns.history], cause)
    template = chat.template(kwargs)
    written = None if isinstance(answer, list) else _without_stop(_completion(encoder, record), template)
    replies = (
        read_messages(answer, columns.completion in encoder.padded) if written is None else [turn("assistant", written)]
    )
    if len(replies) == 1 and is_target(replies[0]) and not (written or "").startswith(template.controls):
        (alone,) = chat.separating().render([USER, *replies], None, kwargs).sequences
        start = alone.replies[0][0]
        header = alone.text[:start].rpartition(USER["content"])[2]
        there = next((header[:end] for end in range(len(header), 0, -1) if prompt.endswith(header[:end])), "")
        if there == header or template.control_pattern.search(there):
            prompt += header.removeprefix(there)
            return _as_formatted(prompt, alone.text[start:])
    if written is None:
        raise ValueError("its prompt is in the chat template's form already, but its answer is turns. Give both alike.")
    return _as_formatted(prompt, written + template.closing)  # the user has begun the reply, or given it its form


def _as_formatted(prompt: str, reply: str) -> Rendered:
    return Rendered([Text(prompt + reply, [(len(prompt), len(prompt + reply))])], templated=False, open=True)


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


def encode_causal(encoder: Encoder, each: Each) -> Tokenised:
    if column := encoder.columns.text:
        texts, frame = each(lambda record: text_of(record, column)), _Frame(encoder.tokenizer)
        ids = tokenise_texts(encoder.tokenizer, texts)
        return {"input_ids": [frame.round(*text)[0] for text in zip(texts, ids, strict=True)]}
    chat = chat_of(encoder)
    return tokenise_rendered(
        encoder, each(lambda record: _as_prompt(encoder, chat, record) or render(encoder, chat, record))
    )


def _as_prompt(encoder: Encoder, chat: Chat, record: Record) -> Rendered | None:
    """For a record to generate from that has no answer: the text up to where one would begin."""
    columns = encoder.columns
    if not encoder.generates or record.get(columns.completion or "") not in (None, ""):
        return None
    if columns.messages:
        messages = read_messages(record.get(columns.messages), columns.messages in encoder.padded)
        if messages[-1]["role"] == "assistant":
            return None
        record = {**record, columns.messages: [*messages, turn("assistant", "?")]}
    else:
        encoder, record = (
            replace(encoder, columns=replace(columns, completion="?", reasoning=None)),
            {**record, "?": "?"},
        )
    rendered, text = render(encoder, chat, record), ""
    for sequence in rendered.sequences:
        text = text[: sequence.kept] + sequence.text
    prompt = text[: sequence.kept + sequence.replies[-1][0]]
    return rendered._replace(sequences=[Text(prompt, [])], open=True)


def tokenise_rendered(encoder: Encoder, rendered: list[Rendered]) -> Tokenised:
    frame = _Frame(encoder.tokenizer)
    tokenised = iter(tokenise_spans(encoder.tokenizer, [text for record in rendered for text in record.sequences]))
    result: Tokenised = {"input_ids": [], "labels": [], TURNS: [], COLUMN: []}
    for record in rendered:
        parts = list(islice(tokenised, len(record.sequences)))
        if not record.templated:
            ids, before, after = frame.round(record.sequences[0].text, parts[0].ids, closes=not record.open)
            parts = [Tokens(ids, np.r_[[CONTEXT] * before, parts[0].roles, [REPLY] * after])]
        ids, labels = zip(*(_labelled(encoder, part) for part in parts), strict=True)
        result["input_ids"].append(np.concatenate(ids, dtype=np.int32))
        result["labels"].append(np.concatenate(labels, dtype=np.int32))
        result[TURNS].append([size for part, added in zip(parts, ids, strict=True) for size in (part.kept, len(added))])
        result[COLUMN].append(int(record.notes))
    return result


def _labelled(encoder: Encoder, tokens: Tokens) -> tuple[np.ndarray, np.ndarray]:
    """The ids and their labels. If the saved model would go on after the last reply, it is taught to stop there."""
    ids, replied = np.asarray(tokens.ids, np.int32), tokens.roles == REPLY
    labels = np.where(replied if encoder.completion_only else tokens.roles != BARRED, ids, IGNORE)
    ends = np.flatnonzero(replied & ~np.append(replied[1:], False)) + 1
    if not (encoder.saved_stops and len(ends)) or ids[ends[-1] - 1] in encoder.saved_stops:
        return ids, labels
    end, stop = ends[-1], encoder.saved_stops[0]
    labels[ends[ends < len(ids)]] = IGNORE  # nothing else is taught to follow a reply
    if not encoder.completion_only and encoder.tokenizer.decode(ids[end:], skip_special_tokens=True).strip():
        return ids, labels  # a turn follows that is trained too
    return np.append(ids[:end], stop), np.append(labels[:end], stop)


def stop_tokens(encoder: Encoder) -> tuple[str, ...]:
    """What the model is taught to end with."""
    if encoder.templated and encoder.chat.template:
        return chat_of(encoder).template(encoder.chat.kwargs).final_stops
    return tuple(filter(None, [encoder.tokenizer.eos_token]))


def stop_ids(encoder: Encoder) -> dict[str, int]:
    return single_ids(encoder.tokenizer, stop_tokens(encoder))


def single_ids(tokenizer: PreTrainedTokenizerBase, texts: Iterable[str]) -> dict[str, int]:
    """Of those that are one token."""
    ids = {text: tokenizer(text, add_special_tokens=False)["input_ids"] for text in texts}
    return {text: own[0] for text, own in ids.items() if len(own) == 1}


def turn_ids(tokenizer: PreTrainedTokenizerBase | None, chat: ChatOptions) -> tuple[int, ...]:
    """The control tokens that only a conversation has."""
    if tokenizer is None or not (source := chat.template or getattr(tokenizer, "chat_template", None)):
        return ()
    controls = set(Template(tokenizer, source, chat.kwargs).controls) - {tokenizer.bos_token, tokenizer.eos_token}
    return tuple(sorted(single_ids(tokenizer, controls).values()))


def chat_of(encoder: Encoder) -> Chat:
    """A head scores a conversation as the template shows it, also at inference."""
    options = encoder.chat
    separate = options.separate_turns if encoder.traits.causal else bool(options.separate_turns)
    return Chat(encoder.tokenizer, options.template, separate, options.date, not encoder.completion_only)


class _Frame:
    """BOS and EOS, once each, round a text that no chat template wrote."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._opening = special_tokens_round(tokenizer)[0].tolist()
        self._eos, self._eos_id = tokenizer.eos_token, tokenizer.eos_token_id

    def round(self, text: str, ids: list[int] | np.ndarray, closes: bool = True) -> tuple[np.ndarray, int, int]:
        """The ids, and how many were added at either end. Many chat templates leave white space after their EOS."""
        before = [] if list(ids[: len(self._opening)]) == self._opening else self._opening
        is_closed = self._eos_id is None or list(ids[-1:]) == [self._eos_id] or text.rstrip().endswith(self._eos)
        after = [self._eos_id] if closes and not is_closed else []
        return np.concatenate([np.asarray(part, np.int32) for part in (before, ids, after)]), len(before), len(after)


def encode_scored(encoder: Encoder, each: Each) -> Tokenised:
    """For a head that pools: texts, conversations, or prompts with their answers."""
    columns = encoder.columns
    if columns.text:
        return encoder.texts(each)
    if reads_two_texts(encoder):
        pairs = each(lambda record: (encoder.prompt(record), text_of(record, columns.completion)))
        encoded = encoder.tokenizer(*map(list, zip(*pairs, strict=True)), verbose=False)
        return {name: encoded[name] for name in ("input_ids", "token_type_ids") if name in encoded} | encoder.labels(
            each
        )
    encoded = one_sequence_each(encode_causal(encoder, each), each, columns.messages or columns.completion)
    return without_targets(encoded) | encoder.labels(each)


def reads_two_texts(encoder: Encoder) -> bool:
    """An encoder takes a prompt and its answer as it takes any pair of sentences."""
    columns = encoder.columns
    beside = columns.context or columns.system or columns.history or columns.tools or columns.reasoning
    return bool(columns.prompt) and not (encoder.templated or beside) and encoder.tokenizer.cls_token_id is not None


def without_targets(encoded: Tokenised) -> Tokenised:
    return {name: encoded[name] for name in ("input_ids", COLUMN)}
