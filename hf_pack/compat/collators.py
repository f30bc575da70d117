"""What a script's own collator means for its examples."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import transformers

from hf_pack.data.parse import Record

Collator = Callable[[list[Any]], Any]

_ONLY_PAD = (
    transformers.DataCollatorForMultipleChoice,
    transformers.DataCollatorForSeq2Seq,
    transformers.DataCollatorForTokenClassification,
    transformers.DataCollatorWithFlattening,
    transformers.DataCollatorWithPadding,
    transformers.DefaultDataCollator,
)


def only_pads(collator: Collator | None) -> bool:
    return collator is None or collator is transformers.default_data_collator or type(collator) in _ONLY_PAD


def models_language(collator: Collator | None) -> bool:
    """Its rates and its pad token say all that it does."""
    return type(collator) is transformers.DataCollatorForLanguageModeling and not getattr(
        collator, "whole_word_mask", False
    )


@dataclass
class CollatedAlone:
    """A record as the collator makes it when it is the only one of its batch."""

    collator: Collator
    read: Collection[str] | None  # the columns that the stock Trainer would leave, if it removes any

    def __call__(self, record: Record) -> Record:
        try:
            batch = self.collator([dict(record)])
        except (ValueError, TypeError, RuntimeError):
            if self.read is None or set(record) <= set(self.read):
                raise
            batch = self.collator([{name: value for name, value in record.items() if name in self.read}])
        collated = {name: values[0] for name, values in batch.items()}
        mask = np.asarray(collated.get("attention_mask", ())).astype(np.int8)
        if mask.ndim == 1 and np.count_nonzero(np.diff(mask, prepend=0) == 1) > 1:
            raise ValueError(
                "The data_collator's attention_mask hides tokens inside an example, as `ids != pad` does when the pad "
                "token is EOS. Give the tokenizer a pad token of its own, or use enable_packing in the stock Trainer."
            )
        return collated
