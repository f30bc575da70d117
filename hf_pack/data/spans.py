"""From spans of a text to labels on its tokens. The text is tokenised whole, as it will be at inference."""

from collections.abc import Sequence
from os.path import commonprefix

import numpy as np
from transformers import PreTrainedTokenizerBase

from hf_pack.data.chat.replies import Span


def tokenise_spans(
    tokenizer: PreTrainedTokenizerBase, texts: Sequence[tuple[str, list[Span]]]
) -> list[tuple[list[int], np.ndarray]]:
    """Per text, its ids and which of them touch one of its spans."""
    fast = getattr(tokenizer, "is_fast", False)
    encoded = tokenizer(
        [text for text, _ in texts], add_special_tokens=False, return_offsets_mapping=fast, verbose=False
    )
    results = []
    for row, ((text, spans), ids) in enumerate(zip(texts, encoded["input_ids"], strict=True)):
        ranges = (
            _by_offsets(encoded["offset_mapping"][row], text, spans)
            if fast
            else _by_prefixes(tokenizer, text, spans, ids)
        )
        supervised = np.zeros(len(ids), dtype=bool)
        for first, stop in ranges:
            supervised[first:stop] = True
        results.append((ids, supervised))
    return results


def _by_offsets(offsets: list[Span], text: str, spans: list[Span]) -> list[Span]:
    """A trimmed offset can be empty: such a token is a space that ends where it starts."""
    (token_starts, token_ends), (starts, ends) = (np.array(own, np.int64).reshape(-1, 2).T for own in (offsets, spans))
    firsts, stops = (
        np.searchsorted(token_ends, starts, "right"),
        np.searchsorted(token_starts, ends + (ends == len(text))),
    )
    return list(zip(firsts.tolist(), stops.tolist(), strict=True))


def _by_prefixes(tokenizer: PreTrainedTokenizerBase, text: str, spans: list[Span], ids: list[int]) -> list[Span]:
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
