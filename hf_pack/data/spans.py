"""From spans of a text to labels on its tokens. The text is tokenised whole, as it will be at inference."""

from collections.abc import Sequence
from os.path import commonprefix
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from hf_pack.data.chat import Span


class SpanTokenizer:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer
        self.added_ids = frozenset([*tokenizer.all_special_ids, *tokenizer.get_added_vocab().values()])

    def __call__(
        self, texts: Sequence[str], spans: Sequence[list[Span]], closes_turns: Sequence[bool]
    ) -> list[tuple[list[int], np.ndarray]]:
        """Per text, its ids and which of them touch a span or, under `closes_turns`, end the turn of one."""
        fast = getattr(self.tokenizer, "is_fast", False)
        encoded = self.tokenizer(list(texts), add_special_tokens=False, return_offsets_mapping=fast, verbose=False)
        results = []
        for row, ids in enumerate(encoded["input_ids"]):
            supervised = np.zeros(len(ids), dtype=bool)
            offsets = np.array(encoded["offset_mapping"][row]).reshape(-1, 2) if fast else None
            for start, end in spans[row]:
                if offsets is None:
                    first, stop = (
                        self._tokens_before(texts[row][:start], ids),
                        self._tokens_before(texts[row][:end], ids),
                    )
                else:  # a trimmed offset can be empty: such a token is a space that ends where it starts
                    first = int(np.searchsorted(offsets[:, 1], start, side="right"))
                    stop = max(first, int(np.searchsorted(offsets[:, 0], end + (end == len(texts[row])))))
                ends_inside_token = offsets is not None and stop > first and offsets[stop - 1, 1] > end
                if closes_turns[row] and not (ends_inside_token and ids[stop - 1] in self.added_ids):
                    stop = self._end_of_turn(ids, stop)
                supervised[first:stop] = True
            results.append((ids, supervised))
        return results

    def _end_of_turn(self, ids: list[int], stop: int) -> int:
        """`stop`, moved past the special token that follows it, if only white space lies between."""
        for position in range(stop, len(ids)):
            if self.tokenizer.decode(ids[position : position + 1]).strip():
                return position + 1 if ids[position] in self.added_ids else stop
        return stop

    def _tokens_before(self, prefix: str, ids: list[int]) -> int:
        before: Any = self.tokenizer(prefix, add_special_tokens=False, verbose=False)["input_ids"]
        return len(commonprefix([before, ids]))
