"""Examples as the model will see them, for a person to check."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np

from hf_pack.core.example import IGNORE, Example, Task

SHOWN_CHARACTERS = 400  # of one stretch of text; a longer one loses its middle


def preview(examples: Sequence[Example], task: Task, tokenizer: Any) -> str:
    def text(ids: Any) -> str:
        ids = [int(token) for token in ids]
        shown = " ".join(map(str, ids)) if tokenizer is None else tokenizer.decode(ids).replace("\n", "\\n")
        half = SHOWN_CHARACTERS // 2
        return shown if len(shown) <= SHOWN_CHARACTERS else f"{shown[:half]} ... {shown[-half:]}"

    lines = ["Packed examples; targets are in [[double brackets]]."]
    for example in examples:
        ids, labels = example.input_ids, example.labels
        lines.append(f"--- example {example.index}: {example.tokens(task)} tokens, {example.targets(task)} targets")
        if labels is None:
            lines.append(text(ids))
        elif not task.labels_every_token:
            lines.append(f"{text(ids)} [[{text(labels[labels != IGNORE]) if task is Task.SEQ2SEQ else labels}]]")
        else:
            supervised = (labels != IGNORE) & ((np.arange(len(ids)) > 0) | (task is not Task.CAUSAL))
            stretches = []
            for is_target, group in groupby(range(len(ids)), key=supervised.__getitem__):
                at = list(group)
                if not is_target:
                    stretches.append(text(ids[at]))
                elif task is Task.TOKENS:
                    stretches += [f" {text(ids[[position]])}[[{labels[position]}]]" for position in at]
                else:
                    stretches.append(f"[[{text(labels[at])}]]")
            lines.append("".join(stretches))
    return "\n".join(lines)
