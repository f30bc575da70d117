"""Masks for masked language modelling. An example's mask never depends on the examples beside it."""

import zlib
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hf_pack.core.example import IGNORE, Example


@dataclass(frozen=True)
class MaskingRates:
    selected: float = 0.15  # share of the tokens that become targets
    masked: float = 0.8  # share of those that is replaced by the mask token
    randomised: float = 0.1  # share of those that is replaced by a random token; the rest stay

    def __post_init__(self) -> None:
        if not 0 < self.selected <= 1:
            raise ValueError(f"mlm_probability must be above 0 and at most 1, not {self.selected}.")
        if min(self.masked, self.randomised) < 0 or self.masked + self.randomised > 1 + 1e-9:
            raise ValueError(
                f"mask_replace_prob ({self.masked}) and random_replace_prob ({self.randomised}) must not be negative "
                "and must add up to at most 1."
            )


class Masker:
    def __init__(self, tokenizer: Any, vocab_size: int | None) -> None:
        self.mask_id = tokenizer.mask_token_id
        self.special = np.zeros(max(len(tokenizer), vocab_size or 0), dtype=bool)
        self.special[tokenizer.all_special_ids] = True
        self.ordinary_ids = np.flatnonzero(~self.special[: min(len(tokenizer), vocab_size or len(tokenizer))])

    def __call__(self, example: Example, rates: MaskingRates, key: tuple[int, ...]) -> Example:
        """`example` masked by a draw that follows from `key` and its own tokens."""
        ids = example.input_ids
        rng = np.random.default_rng([*key, zlib.crc32(ids.tobytes())])
        pick, action = rng.random((2, len(ids)))
        selected = (pick < rates.selected) & ~self.special[ids]
        if example.special_tokens_mask is not None:
            selected &= example.special_tokens_mask == 0
        replacement = np.where(action < rates.masked, self.mask_id, rng.choice(self.ordinary_ids, len(ids)))
        replaced = selected & (action < rates.masked + rates.randomised)
        return replace(example, input_ids=np.where(replaced, replacement, ids), labels=np.where(selected, ids, IGNORE))
