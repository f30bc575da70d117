"""What a text is generated from, and what it is compared with."""

from dataclasses import dataclass

import numpy as np

from hf_pack.core.example import DECODER, IGNORE, MAIN, Example
from hf_pack.core.traits import Traits
from hf_pack.data.causal import stop_ids
from hf_pack.data.overlong import Overlong
from hf_pack.data.source import Corpus


@dataclass(frozen=True)
class Prompt:
    ids: np.ndarray
    answer: np.ndarray | None


@dataclass(frozen=True)
class Prompts:
    rows: list[Prompt]
    stops: list[int]  # the tokens that the data ends its answers with

    @classmethod
    def of(cls, corpus: Corpus, traits: Traits, overlong: Overlong) -> "Prompts":
        if not (traits.causal or traits.has_decoder):
            raise ValueError(
                f"predict_with_generate needs a model that generates, not one for {traits.task}. Turn it off."
            )
        rows = [_source(own, overlong) if traits.has_decoder else _before_the_last_answer(own) for own in corpus]
        if traits.causal and traits.context and (long := sum(len(own.ids) >= traits.context for own in rows)):
            if overlong.chosen or overlong.policy == "error":
                raise ValueError(
                    f"{long:,} prompts fill the model's context of {traits.context:,} tokens, so nothing can be "
                    "generated from them. Shorten them, or set overlong='truncate' to generate from their ends."
                )
            rows = [
                own if len(own.ids) < traits.context else Prompt(own.ids[-(traits.context // 2) :], own.answer)
                for own in rows
            ]
        encoder = corpus.reading.encoder
        return cls(rows, list(stop_ids(encoder).values()) if encoder and traits.causal else [])


def _source(example: Example, overlong: Overlong) -> Prompt:
    source = (example if overlong.chosen else overlong.truncated(example)).sequences[MAIN].input_ids
    answer = example.sequences.get(DECODER)
    return Prompt(source, None if answer is None else answer.input_ids[answer.input_ids != IGNORE])


def _before_the_last_answer(example: Example) -> Prompt:
    """Of a pair, the chosen side; of a chat's separate turns, the last."""
    names = list(example.sequences)
    sequence = example.sequences[names[-1 if example.has_turns else 0]]
    labels = sequence.target_labels
    if not len(targets := np.flatnonzero(labels != IGNORE)):
        return Prompt(sequence.input_ids, None)
    start = int(np.flatnonzero(labels[: targets[-1]] == IGNORE)[-1]) + 1
    if start == 1 and np.asarray(sequence.labels)[0] != IGNORE:
        raise ValueError(
            f"Example {example.index} is running text, so predict_with_generate finds no prompt in it. Evaluate on "
            "prompts with their answers, or on tokens whose labels are -100 on the prompt."
        )
    return Prompt(sequence.input_ids[:start], labels[start : targets[-1] + 1])
