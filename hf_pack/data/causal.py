"""Raw records to a causal LM's tokens: running text, a prompt with its answer, or a conversation."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from hf_pack.core.example import IGNORE
from hf_pack.data import notes
from hf_pack.data.chat.messages import (
    Message,
    decoded,
    has_whole_floats,
    is_padded,
    is_target,
    read_history,
    read_messages,
    read_tools,
    turn,
)
from hf_pack.data.chat.render import Chat, Rendered
from hf_pack.data.encode import Each, Encoder, Tokenised, text_of
from hf_pack.data.notes import Note
from hf_pack.data.parse import TURN_LENGTHS, Record
from hf_pack.data.shapes import normal_name
from hf_pack.data.spans import tokenise_spans


def encode_causal(encoder: Encoder, each: Each) -> Tokenised:
    tokenizer, frame = encoder.tokenizer, _Frame(encoder.tokenizer)
    if column := encoder.columns.text:
        texts = each(lambda record: text_of(record, column))
        encoded = tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
        return {
            "input_ids": [frame.round(text, ids)[0] for text, ids in zip(texts, encoded, strict=True)],
            notes.COLUMN: [int(frame.note(text)) for text in texts],
        }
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
        encoder, record = replace(encoder, columns=replace(columns, completion="?")), {**record, "?": "?"}
    rendered = render(encoder, chat, record)
    text, spans = rendered.sequences[-1]
    return rendered._replace(sequences=[(text[: spans[-1][0]], [])], open=True)


def tokenise_rendered(encoder: Encoder, rendered: list[Rendered]) -> Tokenised:
    frame = _Frame(encoder.tokenizer)
    tokenised = iter(tokenise_spans(encoder.tokenizer, [sequence for own in rendered for sequence in own.sequences]))
    result: Tokenised = {"input_ids": [], "labels": [], TURN_LENGTHS: [], notes.COLUMN: []}
    for sequences, note, templated, is_open in rendered:
        parts = list(islice(tokenised, len(sequences)))
        if not templated:
            ((ids, supervised),) = parts
            ids, before, after = frame.round(sequences[0][0], ids)
            ids, after = (ids[: len(ids) - after], 0) if is_open else (ids, after)
            parts = [(ids, np.r_[np.zeros(before, dtype=bool), supervised, np.ones(after, dtype=bool)])]
            note |= frame.note(sequences[0][0])
        labelled = [_labelled(encoder, *part) for part in parts]
        result["input_ids"].append([token for ids, _ in labelled for token in ids])
        result["labels"].append([label for _, labels in labelled for label in labels])
        result[TURN_LENGTHS].append([len(ids) for ids, _ in labelled])
        result[notes.COLUMN].append(int(note))
    return {name: values for name, values in result.items() if name != TURN_LENGTHS or encoder.chat.separate_turns}


def _labelled(encoder: Encoder, ids: list[int], replied: np.ndarray) -> tuple[list[int], list[int]]:
    """The ids and their labels. If the saved model would go on after the last reply, it is taught to stop there."""
    labels = np.where(replied | (not encoder.completion_only), ids, IGNORE)
    ends = np.flatnonzero(replied & ~np.r_[replied[1:], False]) + 1
    if not (encoder.saved_stops and len(ends)) or ids[ends[-1] - 1] in encoder.saved_stops:
        return ids, labels.tolist()
    end, stop = ends[-1], encoder.saved_stops[0]
    labels[ends[ends < len(ids)]] = IGNORE  # nothing else is taught to follow a reply
    if not encoder.completion_only and encoder.tokenizer.decode(ids[end:], skip_special_tokens=True).strip():
        return ids, labels.tolist()  # a turn follows that is trained too
    return [*ids[:end], stop], [*labels[:end].tolist(), stop]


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


def chat_of(encoder: Encoder) -> Chat:
    return Chat(encoder.tokenizer, encoder.chat.template, encoder.chat.separate_turns, encoder.chat.date)


def render(encoder: Encoder, chat: Chat, record: Record, trains_history: bool = True) -> Rendered:
    columns = encoder.columns
    if str(verdict := record.get(columns.feedback or "")).lower() in ("true", "false"):
        raise ValueError(
            f"its {columns.feedback!r} is {verdict}, which is unpaired feedback, as for KTO. Training on it would "
            "teach the bad replies too. Keep the records where it is true, and remove the column."
        )
    asked, answer = record.get(columns.messages or columns.prompt or ""), record.get(columns.completion or "")
    earlier, system = record.get(columns.history or ""), record.get(columns.system or "")
    in_prose = isinstance(earlier, str) and earlier.strip()[:1] not in ("", "[")
    history = [] if in_prose else read_history(earlier)
    history = history if trains_history else [own | {"weight": 0} for own in history]
    note = Note.CORRECTED if history or isinstance(asked, int) or isinstance(answer, int | float) else Note(0)
    note |= Note.HISTORY_UNREAD * in_prose | Note.VERDICT * (verdict in (0, "0"))
    if not (columns.messages or isinstance(asked, list) or isinstance(answer, list) or encoder.pair_format == "chat"):
        wants_template = record.get(columns.tools or "") not in (None, "", "[]", []) or _kwargs(encoder, record)
        return _joined(encoder, record, history)._replace(notes=note | Note.NEEDS_TEMPLATE * bool(wants_template))

    padded = {*encoder.padded, *(encoder.columns.names() if is_padded(asked) or is_padded(answer) else ())}
    if columns.messages:
        messages = read_messages(asked, columns.messages in padded)
    else:
        messages = read_messages(asked, columns.prompt in padded) if isinstance(asked, list) else []
        messages = [own | {"weight": 0} for own in messages] or [turn("user", encoder.prompt(record))]
        if isinstance(answer, list):
            replies = read_messages(answer, columns.completion in padded)
            asks = [own["content"] for own in replies if own["role"] == "user"]
            whole = replies[0]["role"] != "assistant" and asks and messages[-1]["content"] in asks
            repeated = {own["content"] for own in replies} if whole else set()  # the answer may be the conversation
            messages = [own for own in messages if own["content"] not in repeated] + replies
        else:
            messages.append(turn("assistant", text_of(record, columns.completion)))
    opening = int(messages[0]["role"] == "system")
    messages[opening:opening] = history
    if system and str(system) != (opening and messages[0]["content"]):
        messages.insert(0, turn("system", str(system)))
    flagged = columns.messages and any(own["role"] == "assistant" and not is_target(own) for own in messages)
    note |= Note.FLAG_OVERRULED * bool(flagged and not encoder.completion_only)
    note |= Note.WHOLE_FLOATS * (bool(padded) and has_whole_floats([asked, answer]))
    tools = read_tools(record.get(columns.tools or ""), columns.tools in padded)
    rendered = chat.render(messages, tools, _kwargs(encoder, record))
    return rendered._replace(notes=rendered.notes | note)


def _joined(encoder: Encoder, record: Record, history: list[Message]) -> Rendered:
    """Without a template. An earlier round of the history ends in EOS, like the last."""
    formatted = normal_name(encoder.columns.prompt or "") == "prompt"
    rounds = [
        *history,
        turn("user", encoder.prompt(record)),
        turn("assistant", text_of(record, encoder.columns.completion)),
    ]
    text, spans = f"{system}\n\n" if (system := record.get(encoder.columns.system or "")) else "", []
    for message in rounds:
        start, text = len(text), text + message["content"]
        if message["role"] == "assistant":
            text += "" if message is rounds[-1] else encoder.tokenizer.eos_token or "\n"
            spans += [(start, len(text))] * is_target(message)
        elif not (formatted or text[-1:].isspace()):
            text += "\n"
    return Rendered([(text, spans)], templated=False)


def _kwargs(encoder: Encoder, record: Record) -> Mapping[str, Any]:
    own = decoded(record.get(encoder.columns.template_kwargs or "") or {}, "chat_template_kwargs")
    if not isinstance(own, Mapping):
        raise ValueError(f"chat_template_kwargs is {own!r}. Give an object such as {{'enable_thinking': false}}.")
    return {**encoder.chat.kwargs, **{name: value for name, value in own.items() if value is not None}}


class _Frame:
    """BOS and EOS, once each, round a text that no chat template wrote."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        plain, framed = (tokenizer("a", add_special_tokens=add)["input_ids"] for add in (False, True))
        self._opening = framed[: framed.index(plain[0])] if plain and plain[0] in framed else []
        self._eos, self._eos_id = tokenizer.eos_token, tokenizer.eos_token_id

    def round(self, text: str, ids: list[int]) -> tuple[list[int], int, int]:
        """The ids, and how many were added at either end."""
        before = [] if ids[: len(self._opening)] == self._opening else self._opening
        after = [] if self._eos_id is None or ids[-1:] == [self._eos_id] or self.note(text) else [self._eos_id]
        return before + ids + after, len(before), len(after)

    def note(self, text: str) -> Note:
        """For a text that has white space after its EOS, as many chat templates leave."""
        spaced = self._eos and text[-1:].isspace() and text.rstrip().endswith(self._eos)
        return Note.CORRECTED if spaced else Note(0)


def encode_scored(encoder: Encoder, each: Each) -> Tokenised:
    """For a head that pools: texts, conversations, or prompts with their answers."""
    columns = encoder.columns
    if columns.text:
        return encoder.texts(each)
    if reads_two_texts(encoder):
        return replace(encoder, columns=replace(columns, text=columns.prompt, text_pair=columns.completion)).texts(each)
    return without_targets(encode_causal(encoder, each)) | encoder.labels(each)


def reads_two_texts(encoder: Encoder) -> bool:
    """An encoder takes a prompt and its answer as it takes any pair of sentences."""
    plain = encoder.columns.prompt and not (encoder.templated or encoder.columns.context or encoder.columns.system)
    return bool(plain) and encoder.tokenizer.cls_token_id is not None


def without_targets(encoded: Tokenised) -> Tokenised:
    if any(len(lengths) > 1 for lengths in encoded.get(TURN_LENGTHS, ())):
        raise ValueError(
            "separate_turns would make several sequences of a conversation that gets one score. Turn it off."
        )
    return {name: encoded[name] for name in ("input_ids", notes.COLUMN)}
