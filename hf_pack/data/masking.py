"""Masks for masked language modelling. An example's mask never depends on the examples beside it."""

import zlib
from dataclasses import dataclass, replace

import numpy as np
from transformers import PreTrainedTokenizerBase

from hf_pack.core.example import IGNORE, MAIN, Example
from hf_pack.data.schemas import Schema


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
    def __init__(self, tokenizer: PreTrainedTokenizerBase, vocab_size: int | None) -> None:
        self.mask_id = tokenizer.mask_token_id
        self.special = np.zeros(max(len(tokenizer), vocab_size or 0), dtype=bool)
        self.special[tokenizer.all_special_ids] = True
        self.ordinary_ids = np.flatnonzero(~self.special[: min(len(tokenizer), vocab_size or len(tokenizer))])

    @classmethod
    def of(cls, tokenizer: PreTrainedTokenizerBase | None, schema: Schema) -> "Masker | None":
        wanted = schema.masks and getattr(tokenizer, "mask_token_id", None) is not None
        return cls(tokenizer, schema.traits.vocab_size) if wanted else None

    def __call__(self, example: Example, rates: MaskingRates, key: tuple[int, ...]) -> Example:
        """`example` masked by a draw that follows from `key` and its own tokens."""
        sequence = example.sequences[MAIN]
        ids = sequence.input_ids
        rng = np.random.default_rng([*key, zlib.crc32(ids.tobytes())])
        pick, action = rng.random((2, len(ids)))
        selected = (pick < rates.selected) & ~self.special[ids]
        if sequence.special_tokens_mask is not None:
            selected &= sequence.special_tokens_mask == 0
        replacement = np.where(action < rates.masked, self.mask_id, rng.choice(self.ordinary_ids, len(ids)))
        replaced = selected & (action < rates.masked + rates.randomised)
        sequence = replace(
            sequence, input_ids=np.where(replaced, replacement, ids), labels=np.where(selected, ids, IGNORE)
        )
        return replace(example, sequences={MAIN: sequence})
