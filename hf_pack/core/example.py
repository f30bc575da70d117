"""One tokenised example, and what the data side needs to know about the model that will read it."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

import numpy as np

IGNORE = -100  # the label of a position that has no target


class Task(StrEnum):
    CAUSAL = "causal language modelling"
    MASKED = "masked language modelling"
    TOKENS = "token classification"
    SEQUENCE = "sequence classification or regression"
    SEQ2SEQ = "sequence to sequence"
    FEATURES = "hidden states"  # a backbone without a head
    CUSTOM = "a custom module"  # its forward takes `pack`

    @property
    def labels_every_token(self) -> bool:
        return self in (Task.CAUSAL, Task.MASKED, Task.TOKENS)

    @property
    def labels_whole_example(self) -> bool:
        return self in (Task.SEQUENCE, Task.CUSTOM)


@dataclass(frozen=True)
class Traits:
    """Facts read from a model. Plain values, so that a collator pickles without the model."""

    task: Task
    vocab_size: int | None = None
    outputs: int | None = None  # width of the logits: the vocabulary or the number of labels
    context: int | None = None
    hidden_size: int | None = None
    pad_id: int | None = None
    position_pad_id: int | None = None  # RoBERTa-style positions count from this id + 1 and skip it
    token_types: int = 0  # how many token_type_ids the model tells apart; 0 if it takes none
    problem_type: str | None = None
    label2id: dict[str, int] = field(default_factory=dict)
    uncarried: tuple[str, ...] = ()  # inputs that the model takes and a pack has no place for
    arguments: tuple[str, ...] = ()  # the named parameters of a custom module's forward


@dataclass(frozen=True, eq=False)
class Example:
    """Unpadded arrays of one example.

    `labels` is aligned with `input_ids` for token-level tasks, is the decoder's target for seq2seq, and is a scalar
    or a vector for a whole-example task. `parts` names the lengths of separately encoded texts inside `input_ids`.
    """

    input_ids: np.ndarray
    labels: np.ndarray | None = None
    token_type_ids: np.ndarray | None = None
    special_tokens_mask: np.ndarray | None = None
    parts: dict[str, int] = field(default_factory=dict)
    extras: dict[str, Any] = field(default_factory=dict)
    index: int = 0  # the row in the user's dataset; the pieces of a split example share it

    @property
    def inputs(self) -> np.ndarray:
        """One number for all that the model reads at each position. Examples share a prefix only where these agree."""
        ids = self.input_ids.astype(np.int64, copy=False)
        return ids if self.token_type_ids is None else ids + (self.token_type_ids.astype(np.int64) << 32)

    def tokens(self, task: Task) -> int:
        """Positions that the model computes, the decoder's included."""
        return len(self.input_ids) + (len(self.labels) if task is Task.SEQ2SEQ and self.labels is not None else 0)

    def longest_text(self, task: Task) -> int:
        """What `max_length` limits."""
        if task is Task.SEQ2SEQ and self.labels is not None:
            return max(len(self.input_ids), len(self.labels))
        return max(self.parts.values(), default=len(self.input_ids))

    def outputs(self, task: Task) -> int:
        """Rows of logits."""
        if task is Task.SEQ2SEQ:
            return 1 if self.labels is None else len(self.labels)
        return 1 if task.labels_whole_example else len(self.input_ids)

    def targets(self, task: Task) -> int:
        """Terms that this example adds to the loss."""
        if task is Task.CUSTOM:
            return 1
        if self.labels is None:
            return 0
        if task is Task.SEQUENCE:
            return int(self.labels.dtype.kind == "f" or bool((self.labels != IGNORE).any()))
        return int(np.count_nonzero(self.labels[1 if task is Task.CAUSAL else 0 :] != IGNORE))
