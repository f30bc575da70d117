"""An example: a group of named token sequences, and what belongs to the group as a whole.

a text or a chat     {"input_ids": ...}
a translation        {"input_ids": ..., "decoder": ...}
a pair               {"chosen": ..., "rejected": ...}
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from hf_pack.core.pictures import Picture, Sight, key_of

IGNORE = -100  # the label of a position that has no target
START, END = 1, 2  # the labels of the two ends of a span; a span of one token has their sum
MAIN = "input_ids"  # the name of an example's only sequence
DECODER = "decoder"  # the name of the sequence that an encoder-decoder produces
TURN = "turn_"  # begins the names of a chat's sequences, where each reply follows its own prompt
GROUPED_PICTURE = (
    1024  # tokens that a picture counts as when examples are grouped, since the tower costs more than they
)


@dataclass(frozen=True, eq=False)
class TokenSequence:
    """Tokens that attend to each other and to no others. Every array has one entry per token, and no padding."""

    input_ids: np.ndarray
    labels: np.ndarray | None = None
    token_type_ids: np.ndarray | None = None
    special_tokens_mask: np.ndarray | None = None
    columns: dict[str, np.ndarray] = field(default_factory=dict)
    causal: bool = False  # each label is predicted from the position before it, so the first is no target
    pictures: tuple[Picture, ...] = ()
    picture_rows: np.ndarray | None = None  # which of their tokens, end to end, a placeholder stands for; else -1
    marks: np.ndarray | None = (
        None  # what the ids do not tell: a token's picture, and the later ones that it attends to
    )

    def __len__(self) -> int:
        return len(self.input_ids)

    def take(self, positions: slice | np.ndarray) -> "TokenSequence":
        arrays: dict[str, Any] = {
            name: values[positions] for name, values in vars(self).items() if isinstance(values, np.ndarray)
        }
        return replace(self, **arrays, columns={name: values[positions] for name, values in self.columns.items()})

    @property
    def target_labels(self) -> np.ndarray:
        """`labels`, with IGNORE wherever there is no target."""
        if self.labels is None:
            return np.full(len(self), IGNORE)
        return np.concatenate([[IGNORE], self.labels[1:]]) if self.causal else self.labels

    @cached_property
    def targets(self) -> int:
        return 0 if self.labels is None else int(np.count_nonzero(self.labels[int(self.causal) :] != IGNORE))

    @property
    def inputs(self) -> np.ndarray:
        """One number for all that the model reads at each position. A prefix is shared only where these agree."""
        ids = self.input_ids.astype(np.int64, copy=False)
        ids = ids if self.marks is None else ids + self.marks
        return ids if self.token_type_ids is None else ids + (self.token_type_ids.astype(np.int64) << 32)

    def types_or(self, usual: int) -> np.ndarray:
        return np.full(len(self), usual) if self.token_type_ids is None else self.token_type_ids

    def showing(self, pictures: Sequence[Picture], sight: Sight) -> "TokenSequence":
        """With the pictures that its placeholders stand for, in their order."""
        spans = sight.spans_ahead(self.token_type_ids)
        if not (pictures or spans):
            return self
        marks, rows = np.zeros(len(self), np.int64), None
        if pictures:
            is_shown = self.input_ids == sight.token
            marks[is_shown] = np.concatenate([picture.marks for picture in pictures])
            rows = np.where(is_shown, np.cumsum(is_shown) - 1, -1)
        inputs = replace(self, marks=marks).inputs
        for span in spans:
            marks[span] += np.frombuffer(key_of(inputs[span]), np.int64)[0]
        return replace(self, pictures=tuple(pictures), picture_rows=rows, marks=marks)

    @property
    def shortest(self) -> int:
        """The tokens that it must keep: up to the end of its last picture, or of what attends both ways."""
        return 0 if self.marks is None else int(np.flatnonzero(self.marks).max(initial=-1)) + 1

    def resized(self, length: int) -> "TokenSequence":
        """One like it, for sizing. Its tokens are repeated, but a picture is there once and whole, or not at all."""
        if self.picture_rows is None:
            return self.take(np.arange(length) % len(self))
        start = self.take(np.arange(length).clip(max=len(self) - 1))
        rows, ends = np.asarray(start.picture_rows), np.cumsum([0, *(picture.tokens for picture in self.pictures)])
        whole = int(np.searchsorted(ends, rows[: len(self)].max() + 1, side="right")) - 1
        lost = (rows >= ends[whole]) | ((np.arange(length) >= len(self)) & (rows >= 0))
        return start._as_text(lost, self.pictures[:whole])

    def without_pictures(self) -> "TokenSequence":
        """For an example that counts for nothing."""
        return self if self.picture_rows is None else self._as_text(self.picture_rows >= 0, ())

    def _as_text(self, lost: np.ndarray, pictures: tuple[Picture, ...]) -> "TokenSequence":
        types = None if self.token_type_ids is None else self.token_type_ids * ~lost
        rows = np.where(lost, -1, np.asarray(self.picture_rows)) if pictures else None
        changed = replace(self, input_ids=self.input_ids * ~lost, token_type_ids=types, picture_rows=rows)
        return replace(changed, pictures=pictures, marks=self.marks if pictures else None)


@dataclass(frozen=True, eq=False)
class Example:
    """It is not divided between passes, unless it has turns that are too many for one."""

    sequences: dict[str, TokenSequence]
    label: np.ndarray | None = None  # a class, a score, or a vector of either
    columns: dict[str, Any] = field(default_factory=dict)
    weight: float = 1.0
    index: int = 0  # the row in the user's dataset; the pieces of a split example share it
    notes: int = 0  # what tokenising found in its record, as bits
    dataset: int = 0  # which of several it is from
    positions: np.ndarray | None = None  # of a window's tokens in the whole text
    whole: "Example | None" = None  # the chat whose turns these are some of

    @property
    def input_sequences(self) -> dict[str, TokenSequence]:
        return {name: sequence for name, sequence in self.sequences.items() if name != DECODER}

    @property
    def has_turns(self) -> bool:
        return len(self.sequences) > 1 and next(iter(self.sequences)).startswith(TURN)

    @property
    def opening(self) -> np.ndarray:
        """What it may share with other examples."""
        return next(iter(self.sequences.values())).inputs

    @property
    def pictures(self) -> list[Picture]:
        """Each once."""
        return list({one.key: one for sequence in self.sequences.values() for one in sequence.pictures}.values())

    @property
    def grouped_by(self) -> np.ndarray:
        """Its opening, after its first picture, which need not stand at the start."""
        if not (pictures := self.pictures):
            return self.opening
        return np.r_[np.resize(pictures[0].marks, GROUPED_PICTURE), self.opening]

    def with_each(self, change: Callable[[TokenSequence], TokenSequence]) -> "Example":
        return replace(self, sequences={name: change(sequence) for name, sequence in self.sequences.items()})

    def up_to_last_target(self) -> "Example":
        """In a causal LM, no later token can change the loss."""
        ends = {
            name: max(int(np.flatnonzero(part.target_labels != IGNORE).max(initial=0)) + 1, part.shortest)
            for name, part in self.sequences.items()
        }
        if sum(ends.values()) == self.tokens:
            return self
        return replace(self, sequences={name: part.take(slice(ends[name])) for name, part in self.sequences.items()})

    @property
    def input_ids(self) -> np.ndarray:
        return np.concatenate([sequence.input_ids for sequence in self.input_sequences.values()])

    @property
    def labels(self) -> np.ndarray | None:
        """As the dataset has them: the example's own, or those of its sequences end to end."""
        parts = [sequence.labels for sequence in self.sequences.values() if sequence.labels is not None]
        return np.concatenate(parts) if parts else self.label

    @property
    def tokens(self) -> int:
        """Positions that the model computes, the decoder's included."""
        return sum(map(len, self.sequences.values()))

    @property
    def longest(self) -> int:
        """What `max_length` limits."""
        return max(map(len, self.sequences.values()))

    @property
    def targets(self) -> int:
        if self.label is not None:
            return int(self.label.dtype.kind == "f" or bool((self.label != IGNORE).any()))
        return sum(sequence.targets for sequence in self.sequences.values())


def pad_rows(rows: Sequence[ArrayLike], value: int | Sequence[int], *, left: bool = False) -> np.ndarray:
    """[[1, 2, 3], [4]] -> [[1, 2, 3], [4, value, value]], in int64. There may be a `value` for each row."""
    lengths = np.array([np.size(row) for row in rows])[:, None]
    columns = np.arange(lengths.max())
    padded = np.full((len(rows), len(columns)), np.reshape(value, (-1, 1)), dtype=np.int64)
    padded[(columns[::-1] if left else columns) < lengths] = np.concatenate(rows)
    return padded
