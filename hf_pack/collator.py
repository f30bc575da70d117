"""Examples in, one packed row out."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils.data import default_collate

from hf_pack.core.example import Example, Task, Traits
from hf_pack.core.pack import Batch, Pack, PackedIds
from hf_pack.core.row import row_tensors
from hf_pack.data.masking import Masker, MaskingRates
from hf_pack.data.parse import parse_example
from hf_pack.model.inspection import read_traits, unwrap
from hf_pack.model.prepare import prepare
from hf_pack.planning.sharing import find_sharing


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
    """

    def __init__(
        self,
        tokenizer: Any = None,
        *,
        model: Any,
        mlm_probability: float = 0.15,
        mask_replace_prob: float = 0.8,
        random_replace_prob: float = 0.1,
        pad_to_multiple_of: int | None = None,
        share_prefixes: bool = False,
        logits_chunk_tokens: int | None = None,
    ) -> None:
        for name, value in (("pad_to_multiple_of", pad_to_multiple_of), ("logits_chunk_tokens", logits_chunk_tokens)):
            if value is not None and value < 1:
                raise ValueError(f"{name} must be positive, not {value}.")
        self.tokenizer = tokenizer
        self.pad_to_multiple_of, self.share_prefixes = pad_to_multiple_of, share_prefixes
        self.logits_chunk_tokens = logits_chunk_tokens
        self._rates = MaskingRates(mlm_probability, mask_replace_prob, random_replace_prob)
        self._traits = prepare(model)
        self._model: Callable[[], Any] | None = weakref.ref(unwrap(model))  # `model_init` replaces the model
        if pad_to_multiple_of and self._traits.task is Task.SEQ2SEQ:
            raise ValueError("pad_to_multiple_of is not supported for encoder-decoder models. Leave it unset.")
        masks = self._traits.task is Task.MASKED and getattr(tokenizer, "mask_token_id", None) is not None
        self._masker = Masker(tokenizer, self._traits.vocab_size) if masks else None

    def __call__(self, features: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        if not len(features):
            raise ValueError("The batch is empty. Pass at least one example.")
        try:
            examples = [parse_example(feature, index, self._traits) for index, feature in enumerate(features)]
        except ValueError:
            if (traits := self._current_traits()) == self._traits:
                raise
            self._traits = traits  # the vocabulary has grown since the collator was made
            return self(features)
        if self._traits.task is Task.MASKED:  # from torch's generator, which the Trainer seeds and restores
            keys = torch.randint(2**62, (len(examples),)).tolist()
            examples = [self._masked(example, self._rates, (key,)) for example, key in zip(examples, keys, strict=True)]
        return self._collate(examples)

    def __getstate__(self) -> dict[str, Any]:
        """A dataloader worker gets the facts about the model, not the model."""
        return vars(self) | {"_model": None, "_traits": self._current_traits()}

    def _current_traits(self) -> Traits:
        model = self._model and self._model()
        return self._traits if model is None else read_traits(model)

    def _masked(self, example: Example, rates: MaskingRates, key: tuple[int, ...]) -> Example:
        if example.labels is not None or self._traits.task is not Task.MASKED:
            return example
        if self._masker is None:
            raise ValueError("A masked LM needs labels, or a tokenizer with a mask token to make them. Pass either.")
        return self._masker(example, rates, key)

    def _collate(self, examples: Sequence[Example], weightless: bool = False) -> Batch:
        traits = self._traits
        tokens = sum(len(example.input_ids) for example in examples)
        shares = self.share_prefixes and traits.task is Task.CAUSAL and not self.pad_to_multiple_of
        pack = Pack(
            examples,
            traits.task,
            filler=0 if weightless else -tokens % (self.pad_to_multiple_of or 1),
            sharing=find_sharing([example.inputs for example in examples]) if shares else None,
            chunk_tokens=self.logits_chunk_tokens,
            weightless=weightless,
        )
        batch = Batch(row_tensors(pack, traits), pack=pack)
        batch["input_ids"] = PackedIds.wrap(batch["input_ids"], pack)
        if traits.task is Task.CUSTOM:
            batch.update(default_collate([example.extras for example in examples]))
            return Batch({name: value for name, value in batch.items() if name in traits.arguments})
        return batch
