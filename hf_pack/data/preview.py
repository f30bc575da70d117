"""Examples as the model will see them, for a person to check."""

from collections.abc import Sequence
from itertools import groupby

import numpy as np
from transformers import PreTrainedTokenizerBase

from hf_pack.core.example import DECODER, IGNORE, MAIN, Example, TokenSequence
from hf_pack.core.text import one_line
from hf_pack.core.traits import Traits

SHOWN_CHARACTERS = 400  # of one stretch of text; a longer one loses its middle


def preview(examples: Sequence[Example], traits: Traits, tokenizer: PreTrainedTokenizerBase | None) -> str:
    def text(ids: np.ndarray) -> str:
        shown = " ".join(map(str, ids)) if tokenizer is None else one_line(tokenizer.decode(ids.tolist()))
        half = SHOWN_CHARACTERS // 2
        return shown if len(shown) <= SHOWN_CHARACTERS else f"{shown[:half]} ... {shown[-half:]}"

    def marked(sequence: TokenSequence) -> str:
        ids, labels, stretches = sequence.input_ids, sequence.target_labels, []
        for is_target, group in groupby(range(len(ids)), key=lambda position: labels[position] != IGNORE):
            at = list(group)
            if not is_target:
                stretches.append(text(ids[at][ids[at] != IGNORE]))
            elif traits.classifies:
                stretches += [f" {text(ids[[position]])}[[{labels[position]}]]" for position in at]
            else:
                stretches.append(f"[[{text(labels[at])}]]")
        return "".join(stretches)

    lines = ["Packed examples; targets are in [[double brackets]]."]
    for example in examples:
        lines.append(f"--- example {example.index}: {example.tokens} tokens, {example.targets} targets")
        parts = [
            ("" if name in (MAIN, DECODER) else f"{name}: ") + marked(sequence)
            for name, sequence in example.sequences.items()
        ]
        lines.append(" ".join(parts) + ("" if example.label is None else f" [[{example.label}]]"))
    return "\n".join(lines)
