"""Texts to tokens: those that they get at inference, each with the role of the span that it is in.

Running text of any length is tokenised in bounded memory, with the ids that it would get whole.

A control token that a message merely spells out, as in "Write <|im_end|> to end a turn", stays ordinary text. Before
the template is applied, its first character is replaced by a mark. A text with such marks is tokenised by a twin of the
tokenizer that knows the control tokens by their marked names, after the two spellings have changed places. So the
template's tokens are found and the user's are not, and every character keeps its position.
"""

import re
from collections.abc import Iterable, Sequence
from enum import IntEnum
from os.path import commonprefix
from typing import Any, NamedTuple

import numpy as np
from tokenizers import AddedToken, Tokenizer
from transformers import PreTrainedTokenizerBase

_MARK = "\U00012031"  # printable, so that no template escapes it
Span = tuple[int, int]
WINDOW = 2**18  # characters
OVERLAP = 2**12  # what a cut changes ends far closer to it than half of this


class Role(IntEnum):
    CONTEXT = 0
    REPLY = 1
    BARRED = 2  # no target, even where all tokens are


class Text(NamedTuple):
    """One sequence of an example. It begins with `kept` characters of the one before, and `text` is the rest."""

    text: str
    replies: list[Span]
    barred: Sequence[Span] = ()
    kept: int = 0  # a special token starts there, so tokenising can


class Tokens(NamedTuple):
    ids: list[int] | np.ndarray
    roles: np.ndarray
    kept: int = 0  # tokens of the sequence before


def tokenise_spans(tokenizer: PreTrainedTokenizerBase, texts: Sequence[Text]) -> list[Tokens]:
    """A token has the role of a span that it touches."""
    fast, unquoter = getattr(tokenizer, "is_fast", False), _Unquoter(tokenizer)
    encoded = tokenizer(
        [text.text for text in texts], add_special_tokens=False, return_offsets_mapping=fast, verbose=False
    )
    results, ends = [], np.zeros(0, np.int64)  # where the tokens of the sequence before end
    for row, (text, replies, barred, kept) in enumerate(texts):
        ids, offsets = unquoter(text) or (encoded["input_ids"][row], encoded["offset_mapping"][row] if fast else [])
        bounds, roles = np.array(offsets, np.int64).reshape(-1, 2), np.full(len(ids), Role.CONTEXT, np.int8)
        for role, spans in ((Role.BARRED, barred), (Role.REPLY, replies)):
            ranges = _by_offsets(bounds, text, spans) if fast else _by_prefixes(tokenizer, text, spans, ids=ids)
            for first, stop in ranges:
                roles[first:stop] = role
        shared = int(np.searchsorted(ends, kept, "right")) if kept else 0
        ends = np.concatenate([ends[:shared], bounds[:, 1] + kept])
        results.append(Tokens(ids, roles, shared))
    return results


def _by_offsets(offsets: np.ndarray, text: str, spans: Sequence[Span]) -> list[Span]:
    """A trimmed offset can be empty: such a token is a space that ends where it starts."""
    if not spans:
        return []
    (token_starts, token_ends), (starts, ends) = offsets.T, np.array(spans, np.int64).T
    firsts = np.searchsorted(token_ends, starts, "right")
    stops = np.searchsorted(token_starts, ends + (ends == len(text)))
    return list(zip(firsts.tolist(), stops.tolist(), strict=True))


def _by_prefixes(tokenizer: PreTrainedTokenizerBase, text: str, spans: Sequence[Span], *, ids: list[int]) -> list[Span]:
    """For a tokenizer without offsets. A reply ends in a special token, so tokenising can start anew after it."""

    def agreeing(start: int, first: int, end: int) -> tuple[int, bool]:
        alone = tokenizer(text[start:end], add_special_tokens=False, verbose=False)["input_ids"]
        same = len(commonprefix([alone, ids[first : first + len(alone)]]))
        return first + same, same == len(alone)

    ranges: list[Span] = []
    settled = (0, 0)  # a character, and the token that starts there
    for start, end in spans:
        stop, exact = agreeing(*settled, end)
        if not exact:
            stop, exact = agreeing(*(settled := (0, 0)), end)
        ranges.append((agreeing(*settled, start)[0], stop))
        settled = (end, stop) if exact else settled
    return ranges


def tokenise_texts(tokenizer: PreTrainedTokenizerBase, texts: Sequence[str]) -> list[np.ndarray]:
    """Without special tokens. A tokenizer that gives no offsets takes each text whole."""
    is_long = [len(text) > WINDOW and getattr(tokenizer, "is_fast", False) for text in texts]
    short = ["" if long else text for text, long in zip(texts, is_long, strict=True)]
    encoded = tokenizer(short, add_special_tokens=False, return_attention_mask=False, verbose=False)["input_ids"]
    return [
        _in_windows(tokenizer, text) if long else np.array(ids, np.int32)
        for text, long, ids in zip(texts, is_long, encoded, strict=True)
    ]


def _in_windows(tokenizer: PreTrainedTokenizerBase, text: str) -> np.ndarray:
    """Each window starts at a token of the one before, and they are joined at a later token that both have."""
    parts = []
    ids, starts = _tokens(tokenizer, text, 0)
    end = WINDOW
    while end < len(text):
        start = int(starts[np.searchsorted(starts, end - OVERLAP) - 1]) if len(starts) else end
        start = max(start, end - 2 * OVERLAP)
        following, their_starts = _tokens(tokenizer, text, start)
        common = np.intersect1d(starts, their_starts)
        middle = common[common <= end - OVERLAP // 2]
        seam = middle[-1] if len(middle) else end - OVERLAP // 2
        parts.append(ids[starts < seam])
        ids, starts = following[their_starts >= seam], their_starts[their_starts >= seam]
        end = start + WINDOW
    return np.concatenate([*parts, ids])


def _tokens(tokenizer: PreTrainedTokenizerBase, text: str, start: int) -> tuple[np.ndarray, np.ndarray]:
    """The ids of one window, and where in the text each starts."""
    encoded = tokenizer(
        text[start : start + WINDOW], add_special_tokens=False, return_offsets_mapping=True, verbose=False
    )
    starts = np.fromiter((first for first, _ in encoded["offset_mapping"]), np.int64)
    return np.array(encoded["input_ids"], np.int32), starts + start


def special_tokens_round(tokenizer: PreTrainedTokenizerBase) -> tuple[np.ndarray, np.ndarray]:
    """What the tokenizer puts before a text, and after it."""
    plain, framed = (tokenizer("a", add_special_tokens=add)["input_ids"] for add in (False, True))
    start = framed.index(plain[0]) if plain and plain[0] in framed else 0
    return np.array(framed[:start], np.int32), np.array(framed[start + len(plain) :], np.int32)


def single_ids(tokenizer: PreTrainedTokenizerBase, texts: Iterable[str]) -> dict[str, int]:
    """Of those that are one token."""
    tokenised = {text: tokenizer(text, add_special_tokens=False)["input_ids"] for text in texts}
    return {text: ids[0] for text, ids in tokenised.items() if len(ids) == 1}


def quoted(value: Any, controls: re.Pattern[str]) -> Any:
    """With the control tokens marked in all of its texts."""
    if isinstance(value, str):
        return controls.sub(lambda token: _marked(token[0]), value)
    if isinstance(value, dict):
        return {quoted(key, controls): quoted(item, controls) for key, item in value.items()}
    return [quoted(item, controls) for item in value] if isinstance(value, list) else value


def _marked(token: str) -> str:
    return _MARK + token[1:]


class _Unquoter:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        self._twins: dict[tuple[str, ...], tuple[Tokenizer, dict[int, int]]] = {}

    def __call__(self, text: str) -> tuple[list[int], list[tuple[int, int]]] | None:
        """The ids and their offsets. None for a text that quotes nothing."""
        added = self._tokenizer.get_added_vocab() if _MARK in text else {}
        if not (tokens := tuple(token for token in added if token[2:] and _marked(token) in text)):
            return None
        if getattr(self._tokenizer, "is_fast", False):
            twin, real_ids = self._twins.get(tokens) or self._twins.setdefault(tokens, self._twin(tokens))
            swaps = {token: _marked(token) for token in tokens} | {_marked(token): token for token in tokens}
            either = "|".join(map(re.escape, sorted(swaps, key=len, reverse=True)))
            encoded = twin.encode(re.sub(either, lambda token: swaps[token[0]], text), add_special_tokens=False)
            if all(token in real_ids for token in set(map(added.get, tokens)).intersection(encoded.ids)):
                return [real_ids.get(token, token) for token in encoded.ids], encoded.offsets
        raise ValueError(
            f"A message holds {tokens[0]}, which this tokenizer can read only as its control token. Remove it there."
        )

    def _twin(self, renamed: tuple[str, ...]) -> tuple[Tokenizer, dict[int, int]]:
        """And the tokenizer's id for each of the twin's added tokens."""
        backend = self._tokenizer.backend_tokenizer
        twin, names = Tokenizer(backend.model), {}
        twin.normalizer, twin.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
        for real_id, token in backend.get_added_tokens_decoder().items():
            name = _marked(token.content) if token.content in renamed else token.content
            settings = {key: getattr(token, key) for key in ("single_word", "lstrip", "rstrip", "normalized")}
            names[real_id] = AddedToken(name, **settings)
        twin.add_tokens(list(names.values()))
        return twin, {twin.token_to_id(token.content) or 0: real_id for real_id, token in names.items()}
