"""Raw records to a causal LM's tokens: running text, a prompt with its answer, or a conversation."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import islice

import numpy as np
from transformers import PreTrainedTokenizerBase

from hf_pack.core.example import IGNORE
from hf_pack.data import notes
from hf_pack.data.chat.messages import read_messages, turn
from hf_pack.data.chat.render import Chat, Rendered
from hf_pack.data.chat.template import Template
from hf_pack.data.conversations import render
from hf_pack.data.encode import ChatOptions, Each, Encoder, Tokenised, one_sequence_each, text_of
from hf_pack.data.long_texts import special_tokens_round, tokenise_texts
from hf_pack.data.parse import TURNS, Record
from hf_pack.data.spans import BARRED, CONTEXT, REPLY, Text, Tokens, tokenise_spans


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
    result: Tokenised = {"input_ids": [], "labels": [], TURNS: [], notes.COLUMN: []}
    for record in rendered:
        parts = list(islice(tokenised, len(record.sequences)))
        if not record.templated:
            ids, before, after = frame.round(record.sequences[0].text, parts[0].ids, closes=not record.open)
            parts = [Tokens(ids, np.r_[[CONTEXT] * before, parts[0].roles, [REPLY] * after])]
        ids, labels = zip(*(_labelled(encoder, part) for part in parts), strict=True)
        result["input_ids"].append(np.concatenate(ids, dtype=np.int32))
        result["labels"].append(np.concatenate(labels, dtype=np.int32))
        result[TURNS].append([size for part, added in zip(parts, ids, strict=True) for size in (part.kept, len(added))])
        result[notes.COLUMN].append(int(record.notes))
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
    return {name: encoded[name] for name in ("input_ids", notes.COLUMN)}
