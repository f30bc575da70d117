"""Examples in, one packed row out."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import nn
from transformers import PreTrainedTokenizerBase

from hf_pack.compat.by_example import StockBatch, expect_rows
from hf_pack.data.masking import Masker, MaskingRates
from hf_pack.data.schemas import Schema
from hf_pack.model.inspection import read_traits, unwrap
from hf_pack.objectives.usual import schema_for, usual_objective
from hf_pack.training.forward import prepare
from hf_pack.training.packer import Packer


class DataCollatorForPacking:
    """Joins the examples it is given into one row, and prepares `model` to run such rows exactly.

    It is the only change that a stock `Trainer` script needs. The task is read from the model, and calls that carry
    no pack behave as before.

    Args:
        tokenizer: Needed only to mask tokens for a masked LM.
        model: With or without adapters; they may also be added afterwards.
        mlm_probability: Share of a masked LM's tokens that become targets. Given labels are used as they are.
        mask_replace_prob: Share of those targets that is replaced by the mask token.
        random_replace_prob: Share of those targets that is replaced by a random token.
        pad_to_multiple_of: Adds filler, with `sequence_id` -1, so that a compiler sees few shapes.
        share_prefixes: In a causal LM, compute once what several examples of a batch begin with. The batch's
            `input_ids` must then reach the model unedited.
        logits_chunk_tokens: Positions per application of the head. By default it follows from the vocabulary.
        mlm: As in `DataCollatorForLanguageModeling`. It is not needed, and only has to agree with the model.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase | None = None,
        *,
        model: nn.Module,
        mlm_probability: float = 0.15,
        mask_replace_prob: float = 0.8,
        random_replace_prob: float = 0.1,
        pad_to_multiple_of: int | None = None,
        share_prefixes: bool = False,
        logits_chunk_tokens: int | None = None,
        mlm: bool | None = None,
    ) -> None:
        for name, value in (("pad_to_multiple_of", pad_to_multiple_of), ("logits_chunk_tokens", logits_chunk_tokens)):
            if value is not None and value < 1:
                raise ValueError(f"{name} must be positive, not {value}.")
        usual_objective(read_traits(model))  # refuses a model that has none
        schema, rates = (
            schema_for(prepare(model)),
            MaskingRates(mlm_probability, mask_replace_prob, random_replace_prob),
        )
        if mlm is not None and mlm != schema.masks:
            raise ValueError(
                f"mlm={mlm} does not suit a model for {schema.traits.task}. Remove it, or load the other head."
            )
        expect_rows(unwrap(model), schema.traits)
        packer = Packer(
            schema, Masker.of(tokenizer, schema), rates, (), pad_to_multiple_of, logits_chunk_tokens, share_prefixes
        )
        self._set_up(tokenizer, model, packer)

    def _set_up(self, tokenizer: PreTrainedTokenizerBase | None, model: nn.Module, packer: Packer) -> None:
        self.tokenizer, self._packer, self.share_prefixes = tokenizer, packer, packer.share_prefixes
        self.pad_to_multiple_of, self.logits_chunk_tokens = packer.pad_to_multiple_of, packer.chunk_tokens
        self._model: Callable[[], nn.Module | None] | None = weakref.ref(unwrap(model))  # `model_init` replaces it

    def __call__(self, features: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        if not len(features):
            raise ValueError("The batch is empty. Pass at least one example.")
        try:
            examples = [self._packer.schema.parse(feature, index) for index, feature in enumerate(features)]
        except ValueError:
            if (schema := self._current_schema()) == self._packer.schema:
                raise
            self._packer.schema = schema  # the vocabulary has grown since the collator was made
            return self(features)
        settings: dict[str, Any] = {
            "pad_to_multiple_of": self.pad_to_multiple_of,
            "share_prefixes": self.share_prefixes,
        }
        return StockBatch(replace(self._packer, chunk_tokens=self.logits_chunk_tokens, **settings).batch(examples))

    def __getstate__(self) -> dict[str, Any]:
        """A dataloader worker gets the facts about the model, not the model."""
        return vars(self) | {"_model": None, "_packer": replace(self._packer, schema=self._current_schema())}

    def _current_schema(self) -> Schema:
        model = None if self._model is None else self._model()
        return self._packer.schema if model is None else replace(self._packer.schema, traits=read_traits(model))
