"""Raw records to a causal LM's tokens: running text, a prompt with its answer, or a conversation.

A record is first rendered as text, through the chat template or joined without one, with the spans of its replies.
Then that text is tokenised, and the tokens in those spans become the targets.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from hf_pack.core.example import IGNORE
from hf_pack.core.pictures import Ahead
from hf_pack.data.chat.messages import (
    IMAGE,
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
    Each,
    Tokenised,
    as_text,
    encode_labels,
    encode_texts,
    has_history_in_prose,
    inputs_of,
    one_sequence_each,
    prompt_of,
    text_of,
    texts_of,
)
from hf_pack.data.images import expanded, placed
from hf_pack.data.options import DatasetSpec
from hf_pack.data.parse import SHOWN, TURNS
from hf_pack.data.records import NOTES, Note, Record
from hf_pack.data.shapes import is_a_switch, normal_name
from hf_pack.data.tokens import (
    Role,
    Span,
    Text,
    Tokens,
    single_ids,
    special_tokens_round,
    tokenise_spans,
    tokenise_texts,
)


def encode_causal(spec: DatasetSpec, each: Each) -> Tokenised:
    if spec.columns.text and spec.images:
        return tokenise_rendered(spec, each(partial(_text_with_images, spec)))
    if spec.columns.text:
        texts, frame = texts_of(each, spec.columns.text), _Frame(spec.tokenizer)
        ids = tokenise_texts(spec.tokenizer, texts)
        return {"input_ids": [frame.round(*text)[0] for text in zip(texts, ids, strict=True)]}
    chat = spec.chat
    return tokenise_rendered(spec, each(lambda record: _as_prompt(spec, chat, record) or render(spec, chat, record)))


def encode_scored(spec: DatasetSpec, each: Each) -> Tokenised:
    """For a head that pools: texts, conversations, or prompts with their answers."""
    columns = spec.columns
    if columns.text:
        return encode_texts(spec, each)
    beside = columns.context or columns.system or columns.history or columns.tools or columns.reasoning
    if columns.prompt and not (spec.templated or beside) and spec.tokenizer.cls_token_id is not None:
        # An encoder takes a prompt and its answer as it takes any pair of sentences.
        prompts, answers = each(partial(prompt_of, columns)), texts_of(each, columns.completion)
        return inputs_of(spec.tokenizer(prompts, answers, verbose=False)) | encode_labels(spec, each)
    encoded = one_sequence_each(encode_causal(spec, each), each, columns.messages or columns.completion)
    del encoded["labels"]
    return encoded | encode_labels(spec, each)


def stop_tokens(spec: DatasetSpec) -> tuple[str, ...]:
    """What the model is taught to end with."""
    if spec.templated and spec.options.template:
        return spec.chat.template(spec.options.template_kwargs).final_stops
    return tuple(filter(None, [spec.tokenizer.eos_token]))


def stop_ids(spec: DatasetSpec) -> dict[str, int]:
    return single_ids(spec.tokenizer, stop_tokens(spec))


def render(spec: DatasetSpec, chat: Chat, record: Record, trains_history: bool = True) -> Rendered:
    if spec.images is not None and record[SHOWN].texts and spec.images.processing.sight.ahead is Ahead.PROMPT:
        return _with_placeholders(spec, record, _as_prefix_and_suffix(spec, record))
    return _with_placeholders(spec, record, _render(spec, chat, record, trains_history))


def _with_placeholders(spec: DatasetSpec, record: Record, rendered: Rendered) -> Rendered:
    if spec.images is None:
        return rendered
    return rendered._replace(sequences=expanded(rendered.sequences, record[SHOWN], spec.images.processing.token))


def _placed(spec: DatasetSpec, record: Record, messages: list[Message], at: int = 0) -> list[Message]:
    """Images that have no place yet open the user's first message from `at` on."""
    if spec.images is None:
        return messages
    first = next((number for number, one in enumerate(messages) if number >= at and one["role"] == "user"), at)
    said = "".join(message["content"] for message in messages)
    content = placed(messages[first]["content"], record, spec.images.processing.token, said)
    return [*messages[:first], messages[first] | {"content": content}, *messages[first + 1 :]]


def _untemplated(spec: DatasetSpec, text: str) -> str:
    """With each image written as the template would write it."""
    if spec.images is None:
        return text
    token = spec.images.processing.token
    written = spec.chat.template(spec.options.template_kwargs).image_text if spec.options.template else ""
    return text.replace(IMAGE, written if token in written else token)


def _text_with_images(spec: DatasetSpec, record: Record) -> Rendered:
    if record[SHOWN].texts and spec.traits.sight is not None and spec.traits.sight.ahead is Ahead.PROMPT:
        raise ValueError("this model answers a prompt, such as 'caption en'. Add a column 'prompt', beside 'answer'.")
    (message,) = _placed(spec, record, [turn("user", text_of(record, spec.columns.text))])
    text = _untemplated(spec, message["content"])
    return _with_placeholders(spec, record, Rendered([Text(text, [(0, len(text))])], templated=False))


def _as_prefix_and_suffix(spec: DatasetSpec, record: Record) -> Rendered:
    """PaliGemma has no template. It reads the images and the prompt in both directions, and then writes one answer."""
    columns, tokenizer = spec.columns, spec.tokenizer
    asked, answer = (
        as_turns(record.get(name or ""), name) for name in (columns.messages or columns.prompt, columns.completion)
    )
    turns = read_messages(asked, True) if isinstance(asked, list) else [turn("user", prompt_of(columns, record))]
    if not columns.messages:
        turns += (
            read_messages(answer, True) if isinstance(answer, list) else [turn("assistant", _completion(spec, record))]
        )
    beside = any(record.get(name or "") for name in (columns.system, columns.history, columns.tools))
    if [one["role"] for one in turns] != ["user", "assistant"] or beside or not spec.completion_only:
        raise ValueError(
            "this model learns one answer to one prompt, and never the prompt. Give it no other turns, and leave "
            "completion_only_loss on."
        )
    prompt = _placed(spec, record, turns)[0]["content"]
    before, image, after = prompt.rpartition(IMAGE)
    prefix = f"{before}{image}{tokenizer.bos_token}{after}\n"
    text = prefix + turns[1]["content"] + tokenizer.eos_token
    return Rendered([Text(text, [(len(prefix), len(text))])])


def _render(spec: DatasetSpec, chat: Chat, record: Record, trains_history: bool) -> Rendered:
    columns, column = spec.columns, spec.columns.messages or spec.columns.prompt
    asked = as_turns(record.get(column or ""), column)
    answer = _answer(record.get(columns.completion or ""), columns.completion, asked)
    has_turns = bool(columns.messages) or isinstance(asked, list)
    history_is_prose = has_history_in_prose(record, columns)
    history = [] if history_is_prose else read_history(record.get(columns.history or ""))
    history = history if trains_history else _untrained(history)
    padded = {*spec.padded, *(columns.names() if is_padded(asked) or is_padded(answer) else ())}
    tools, kwargs = read_tools(record.get(columns.tools or ""), columns.tools in padded), _kwargs(spec, record)
    if not (has_turns or isinstance(answer, list) or spec.templates_prompts):
        return _joined(spec, record, history, tools)
    if not has_turns and chat.template(kwargs).has_formatted(text_of(record, columns.prompt)):
        return _continued(spec, chat, record, answer=answer, tools=tools)

    if has_turns:
        messages = read_messages(asked, column in padded)
        said = "".join(message["content"] for message in messages)
        beside = [columns.lead, columns.context, columns.history if history_is_prose else None]
        _refuse_lacking(record, said, beside, cause="its prompt is a conversation. Write it into a turn")
        if not columns.messages and spec.completion_only:
            messages = _untrained(messages)
    else:
        messages = [turn("user", prompt_of(columns, record))]
    if isinstance(answer, list):
        messages = _with_replies(messages, read_messages(answer, columns.completion in padded))
    elif not columns.messages:
        messages.append(turn("assistant", _without_stop(text_of(record, columns.completion), chat.template(kwargs))))
    if reasoning := _reasoning(spec, record):
        messages[-1] = with_reasoning(messages[-1], reasoning)
    opening, system = int(messages[0]["role"] == "system"), _system(spec, record)
    messages[opening:opening] = history
    messages = _placed(spec, record, messages, opening + len(history))
    if system and not (opening and system == messages[0]["content"]):
        messages.insert(0, turn("system", system))
    for name in kwargs.keys() - spec.options.template_kwargs:
        if kwargs[name] and isinstance(kwargs[name], str | list | dict) and not chat.template(kwargs).names(name):
            raise ValueError(
                f"its chat_template_kwargs hold text under {name!r}, which this chat template never reads. Write it "
                "into a turn, or set unused_columns=['chat_template_kwargs']."
            )
    asks_for_a_loss = any(message.get("weight") and message["role"] != "assistant" for message in messages)
    if asks_for_a_loss and spec.completion_only and spec.traits.causal and not spec.options.as_before_0_4:
        raise ValueError(
            "a turn that is not the assistant's asks for a loss. Set completion_only_loss=False to train on all turns, "
            "or remove that flag."
        )
    rendered = chat.render(messages, tools, kwargs)
    return rendered.noting(Note.WHOLE_FLOATS) if padded and has_whole_floats([asked, answer]) else rendered


def _as_prompt(spec: DatasetSpec, chat: Chat, record: Record) -> Rendered | None:
    """For a record to generate from that has no answer: the text up to where one would begin."""
    columns = spec.columns
    if not spec.schema.generates or record.get(columns.completion or "") not in (None, ""):
        return None
    if columns.messages:
        messages = read_messages(record.get(columns.messages), columns.messages in spec.padded)
        if messages[-1]["role"] == "assistant":
            return None
        rendered = render(spec, chat, {**record, columns.messages: [*messages, turn("assistant", "?")]})
    else:
        rendered = render(spec.with_columns(completion="?", reasoning=None), chat, {**record, "?": "?"})
    text = ""
    for sequence in rendered.sequences:
        text = text[: sequence.kept] + sequence.text
    prompt = text[: sequence.kept + sequence.replies[-1][0]]
    return rendered._replace(sequences=[Text(prompt, [])], open=True)


def _joined(spec: DatasetSpec, record: Record, history: list[Message], tools: Tools) -> Rendered:
    """Without a template. An earlier round of the history ends in EOS, like the last."""
    cause = "no chat template is applied. Use a model that has one, without pair_format='plain'"
    _refuse_tools(spec, record, tools, cause=cause)
    leads_on = normal_name(spec.columns.prompt or "") == "prompt"
    rounds = [*history, turn("user", prompt_of(spec.columns, record)), turn("assistant", _completion(spec, record))]
    rounds = _placed(spec, record, rounds, len(history))
    text = f"{system}\n\n" if (system := _system(spec, record)) else ""
    replies, barred = list[Span](), list[Span]()
    for message in rounds:
        start = len(text)
        text += _untemplated(spec, message["content"])
        if message["role"] == "assistant":
            text += "" if message is rounds[-1] else spec.tokenizer.eos_token or "\n"
            (replies if is_target(message) else barred).append((start, len(text)))
        elif not (leads_on or text[-1:].isspace()):
            text += "\n"
    return Rendered([Text(text, replies, barred)], templated=False)


def _continued(spec: DatasetSpec, chat: Chat, record: Record, *, answer: object, tools: Tools) -> Rendered:
    """A prompt that has been through the template stays as it is, and its answer gets the form of a reply."""
    columns, prompt, kwargs = spec.columns, text_of(record, spec.columns.prompt), _kwargs(spec, record)
    cause = "its prompt is in the chat template's form already, which leaves no place for it. Give the bare prompt"
    _refuse_tools(spec, record, tools, cause=cause)
    _refuse_lacking(record, prompt, [columns.system, columns.lead, columns.context, columns.history], cause=cause)
    template = chat.template(kwargs)
    if isinstance(answer, list):
        written, replies = "", read_messages(answer, columns.completion in spec.padded)
    else:
        written = _without_stop(_completion(spec, record), template)
        replies = [turn("assistant", written)]
    if len(replies) == 1 and is_target(replies[0]) and not written.startswith(template.controls):
        (alone,) = chat.separating().render([USER, *replies], None, kwargs).sequences
        start = alone.replies[0][0]
        header = alone.text[:start].rpartition(USER["content"])[2]
        there = next((header[:end] for end in range(len(header), 0, -1) if prompt.endswith(header[:end])), "")
        if there == header or template.control_pattern.search(there):
            return _as_formatted(prompt + header.removeprefix(there), alone.text[start:])
    if isinstance(answer, list):
        raise ValueError("its prompt is in the chat template's form already, but its answer is turns. Give both alike.")
    return _as_formatted(prompt, written + template.closing)  # the user has begun the reply, or given it its form


def _as_formatted(prompt: str, reply: str) -> Rendered:
    return Rendered([Text(prompt + reply, [(len(prompt), len(prompt + reply))])], templated=False, open=True)


def _answer(value: object, column: str | None, asked: object) -> object:
    """Turns, unless it is a text and they do not go on from the prompt: then the answer is that JSON."""
    if isinstance(asked, list) or not isinstance(value, str):
        return as_turns(value, column)
    with suppress(ValueError):
        if value.lstrip().startswith("[") and isinstance(turns := as_turns(value, column), list):
            messages = read_messages(turns)
            said = [message["content"].strip() for message in messages]
            if messages[0]["role"] == "assistant" or str(asked).strip() in said:
                return turns
    return value


def _untrained(messages: list[Message]) -> list[Message]:
    return [message | {"weight": 0} for message in messages]


def _with_replies(prompt: list[Message], replies: list[Message]) -> list[Message]:
    """The answer may be the whole conversation."""
    asks = [message["content"].strip() for message in replies if message["role"] == "user"]
    is_whole = replies[0]["role"] != "assistant" and prompt[-1]["content"].strip() in asks
    repeated = {message["content"].strip() for message in replies} if is_whole else set()
    return [message for message in prompt if message["content"].strip() not in repeated] + replies


def _without_stop(completion: str, template: Template) -> str:
    """A completion may have been closed already. A stop token that stands as a word of its last sentence is text."""
    for stop in filter(None, (*template.stops.every, template.tokenizer.eos_token)):
        rest = completion.rstrip().removesuffix(stop)
        if rest != completion.rstrip() and not re.search(r"(^|\w )\Z", rest):
            return _without_stop(rest, template)
    return completion


def _system(spec: DatasetSpec, record: Record) -> str:
    system = as_turns(record.get(spec.columns.system or ""), spec.columns.system)
    if system and isinstance(system, list):
        return "\n\n".join(message["content"] for message in read_messages(system))
    return str(system or "")


def _reasoning(spec: DatasetSpec, record: Record) -> str:
    """Of its own column, unless that is a switch or the answer holds it."""
    column, answer = spec.columns.reasoning, str(record.get(spec.columns.completion or ""))
    reasoning = as_text(record.get(column or "")).strip().removeprefix("<think>").removesuffix("</think>").strip()
    if is_a_switch(reasoning) or reasoning in answer:
        return ""
    if "</think>" in answer:
        raise ValueError(
            f"its answer has other reasoning than {column!r}. Keep one, or set unused_columns=[{column!r}]."
        )
    return reasoning


def _completion(spec: DatasetSpec, record: Record) -> str:
    reasoning, completion = _reasoning(spec, record), text_of(record, spec.columns.completion)
    return f"<think>\n{reasoning}\n</think>\n\n{completion}" if reasoning else completion


def _kwargs(spec: DatasetSpec, record: Record) -> dict[str, Any]:
    given = decoded(record.get(spec.columns.template_kwargs or "") or {}, "chat_template_kwargs")
    if not isinstance(given, Mapping):
        raise ValueError(f"chat_template_kwargs is {given!r}. Give an object such as {{'enable_thinking': false}}.")
    return spec.options.template_kwargs | {name: value for name, value in given.items() if value is not None}


def _refuse_tools(spec: DatasetSpec, record: Record, tools: Tools, *, cause: str) -> None:
    """Unless the prompt names them all."""
    prompt, column = text_of(record, spec.columns.prompt), spec.columns.tools
    if not all(f'"{tool["function"].get("name")}"' in prompt for tool in tools or ()):
        raise ValueError(f"it has {column!r}, but {cause}; or set unused_columns=[{column!r}].")


def _refuse_lacking(record: Record, prompt: str, columns: list[str | None], *, cause: str) -> None:
    """For a prompt that nothing can be added to, and so has to hold these columns already."""
    for name in ",".join(filter(None, columns)).split(","):
        if record.get(name) not in (None, [], "[]") and str(record[name]).strip() not in prompt:
            raise ValueError(f"it has {name!r}, but {cause}; or set unused_columns=[{name!r}].")


def tokenise_rendered(spec: DatasetSpec, rendered: list[Rendered]) -> Tokenised:
    frame = _Frame(spec.tokenizer)
    tokenised = iter(tokenise_spans(spec.tokenizer, [text for record in rendered for text in record.sequences]))
    result: Tokenised = {"input_ids": [], "labels": [], TURNS: [], NOTES: []}
    for record in rendered:
        parts = list(islice(tokenised, len(record.sequences)))
        if not record.templated:
            ids, before, after = frame.round(record.sequences[0].text, parts[0].ids, closes=not record.open)
            parts = [Tokens(ids, np.r_[[Role.CONTEXT] * before, parts[0].roles, [Role.REPLY] * after])]
        ids, labels = zip(*(_labelled(spec, part) for part in parts), strict=True)
        result["input_ids"].append(np.concatenate(ids, dtype=np.int32))
        result["labels"].append(np.concatenate(labels, dtype=np.int32))
        result[TURNS].append([size for part, added in zip(parts, ids, strict=True) for size in (part.kept, len(added))])
        result[NOTES].append(int(record.notes))
    return result


def _labelled(spec: DatasetSpec, tokens: Tokens) -> tuple[np.ndarray, np.ndarray]:
    """The ids and their labels. If the saved model would go on after the last reply, it is taught to stop there."""
    ids, replied, stops = np.asarray(tokens.ids, np.int32), tokens.roles == Role.REPLY, spec.options.saved_stops
    labels = np.where(replied if spec.completion_only else tokens.roles != Role.BARRED, ids, IGNORE)
    ends = np.flatnonzero(replied & ~np.append(replied[1:], False)) + 1
    if not (stops and len(ends)) or ids[ends[-1] - 1] in stops:
        return ids, labels
    labels[ends[ends < len(ids)]] = IGNORE  # nothing else is taught to follow a reply
    if not spec.completion_only and spec.tokenizer.decode(ids[ends[-1] :], skip_special_tokens=True).strip():
        return ids, labels  # a turn follows that is trained too
    return np.append(ids[: ends[-1]], stops[0]), np.append(labels[: ends[-1]], stops[0])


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
