"""Running text of any length, tokenised in bounded memory with the ids that it would get whole."""

from collections.abc import Sequence

import numpy as np
from transformers import PreTrainedTokenizerBase

WINDOW = 2**18  # characters
OVERLAP = 2**12  # what a cut changes ends far closer to it than half of this


def tokenise_texts(tokenizer: PreTrainedTokenizerBase, texts: Sequence[str]) -> list[np.ndarray]:
    """Without special tokens. A tokenizer that gives no offsets takes each text whole."""
    is_long = [len(text) > WINDOW and getattr(tokenizer, "is_fast", False) for text in texts]
    short = ["" if long else text for text, long in zip(texts, is_long, strict=True)]
    encoded = tokenizer(short, add_special_tokens=False, return_attention_mask=False, verbose=False)["input_ids"]
    return [
        _in_windows(tokenizer, text) if long else np.array(ids, np.int32)
        for text, long, ids in zip(texts, is_long, encoded, strict=True)
    ]


def special_tokens_round(tokenizer: PreTrainedTokenizerBase) -> tuple[np.ndarray, np.ndarray]:
    """What the tokenizer puts before a text, and after it."""
    plain, framed = (tokenizer("a", add_special_tokens=add)["input_ids"] for add in (False, True))
    start = framed.index(plain[0]) if plain and plain[0] in framed else 0
    return np.array(framed[:start], np.int32), np.array(framed[start + len(plain) :], np.int32)


def _in_windows(tokenizer: PreTrainedTokenizerBase, text: str) -> np.ndarray:
    """Each window starts at a token of the one before, and they are joined at a later token that both have."""
    parts: list[np.ndarray] = []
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
        ids, starts, end = following[their_starts >= seam], their_starts[their_starts >= seam], start + WINDOW
    return np.concatenate([*parts, ids])


def _tokens(tokenizer: PreTrainedTokenizerBase, text: str, start: int) -> tuple[np.ndarray, np.ndarray]:
    """The ids of one window, and where in the text each starts."""
    encoded = tokenizer(
        text[start : start + WINDOW], add_special_tokens=False, return_offsets_mapping=True, verbose=False
    )
    starts = np.fromiter((first for first, _ in encoded["offset_mapping"]), np.int64)
    return np.array(encoded["input_ids"], np.int32), starts + start
