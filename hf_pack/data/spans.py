"""From texts and their spans to tokens and what is learned of each. A text gets the tokens that it has at inference."""

from collections.abc import Sequence
from os.path import commonprefix
from typing import NamedTuple

import numpy as np
from transformers import PreTrainedTokenizerBase

from hf_pack.data.quoting import Unquoter

Span = tuple[int, int]
CONTEXT, REPLY, BARRED = range(3)


class Text(NamedTuple):
    """One sequence of an example. It begins with `kept` characters of the one before, and `text` is the rest."""

    text: str
    replies: list[Span]
    barred: Sequence[Span] = ()  # no target, even where all tokens are
    kept: int = 0  # a special token starts there, so tokenising can


class Tokens(NamedTuple):
    ids: list[int] | np.ndarray
    roles: np.ndarray  # CONTEXT, REPLY or BARRED
    kept: int = 0  # tokens of the sequence before


def tokenise_spans(tokenizer: PreTrainedTokenizerBase, texts: Sequence[Text]) -> list[Tokens]:
    """A token has the role of a span that it touches."""
    fast, unquoter = getattr(tokenizer, "is_fast", False), Unquoter(tokenizer)
    encoded = tokenizer(
        [text.text for text in texts], add_special_tokens=False, return_offsets_mapping=fast, verbose=False
    )
    results, ends = [], np.zeros(0, np.int64)  # where the tokens of the sequence before end
    for row, (text, replies, barred, kept) in enumerate(texts):
        ids, offsets = unquoter(text) or (encoded["input_ids"][row], encoded["offset_mapping"][row] if fast else [])
        bounds, roles = np.array(offsets, np.int64).reshape(-1, 2), np.full(len(ids), CONTEXT, np.int8)
        for role, spans in ((BARRED, barred), (REPLY, replies)):
            for first, stop in _by_offsets(bounds, text, spans) if fast else _by_prefixes(tokenizer, text, spans, ids):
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


def _by_prefixes(tokenizer: PreTrainedTokenizerBase, text: str, spans: Sequence[Span], ids: list[int]) -> list[Span]:
    """For a tokenizer without offsets. A reply ends in a special token, so tokenising can start anew after it."""

    def agreeing(start: int, first: int, end: int) -> tuple[int, bool]:
        own = tokenizer(text[start:end], add_special_tokens=False, verbose=False)["input_ids"]
        same = len(commonprefix([own, ids[first : first + len(own)]]))
        return first + same, same == len(own)

    ranges: list[Span] = []
    settled = (0, 0)  # a character, and the token that starts there
    for start, end in spans:
        stop, exact = agreeing(*settled, end)
        if not exact:
            stop, exact = agreeing(*(settled := (0, 0)), end)
        ranges.append((agreeing(*settled, start)[0], stop))
        settled = (end, stop) if exact else settled
    return ranges
