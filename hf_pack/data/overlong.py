"""What happens to an example that is longer than `max_length`, and the count of what that cost."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hf_pack.core.example import IGNORE, Example, Task
from hf_pack.core.pack import starts_of

Cut = slice | np.ndarray  # the positions that one piece keeps


@dataclass
class Losses:
    examples: int = 0  # longer than the limit
    tokens: int = 0  # removed
    targets: int = 0  # no longer trained on; a split loses the target that opens each later piece
    prompts_cut: int = 0  # shortened at the front, because cutting the end would have left no target


@dataclass(frozen=True)
class Overlong:
    policy: str  # "truncate", "split", "drop" or "error"
    limit: int
    task: Task
    frame_ids: tuple[int, ...] = ()  # BOS, EOS, CLS and SEP, where a tokenizer is known

    def __post_init__(self) -> None:
        if self.policy == "split" and not self.task.labels_every_token:
            raise ValueError(f"overlong='split' needs a label per token, which {self.task} lacks. Use 'truncate'.")

    def pieces(self, example: Example, losses: Losses) -> list[Example]:
        """What is left of `example`. Adds what is not to `losses`."""
        if example.longest_text(self.task) <= self.limit:
            return [example]
        cuts = self.cuts(example)
        pieces = [self.take(example, cut) for cut in cuts]
        losses.examples += 1
        losses.tokens += max(0, example.tokens(self.task) - sum(piece.tokens(self.task) for piece in pieces))
        losses.targets += max(0, example.targets(self.task) - sum(piece.targets(self.task) for piece in pieces))
        losses.prompts_cut += self.task is Task.CAUSAL and any(isinstance(cut, np.ndarray) for cut in cuts)
        return pieces

    def cuts(self, example: Example) -> Sequence[Cut]:
        if self.policy == "error":
            raise ValueError(
                f"Example {example.index} has {example.longest_text(self.task)} tokens but max_length is {self.limit}. "
                "Raise max_length, or set overlong to 'truncate', 'split' or 'drop'."
            )
        if self.policy == "drop":
            return []
        if self.policy == "split":
            return self._split(example.input_ids)
        if self.task is Task.CAUSAL:
            return [self._keep_a_target(example)]
        lengths = list(example.parts.values()) or [len(example.input_ids)]
        texts = zip(starts_of(lengths), lengths, strict=True)
        return [np.concatenate([start + self._keep_frame(example.input_ids[start : start + n]) for start, n in texts])]

    def take(self, example: Example, cut: Cut) -> Example:
        def kept(values: Any) -> Any:
            return None if values is None else values[cut]

        labels = kept(example.labels) if self.task.labels_every_token else example.labels
        if self.task is Task.SEQ2SEQ and labels is not None:
            labels = labels[self._keep_frame(labels)]
        return replace(
            example,
            input_ids=example.input_ids[cut],
            labels=labels,
            token_type_ids=kept(example.token_type_ids),
            special_tokens_mask=kept(example.special_tokens_mask),
            parts={name: min(length, self.limit) for name, length in example.parts.items()},
        )

    def describe(self, losses: Losses) -> str:
        verb = {"truncate": "truncated", "split": "split", "drop": "dropped"}[self.policy]
        text = (
            f"{losses.examples:,} examples over {self.limit:,} tokens {verb}: "
            f"{losses.tokens:,} tokens and {losses.targets:,} targets lost"
        )
        return text + (f"; {losses.prompts_cut:,} cut at the front to keep a target" if losses.prompts_cut else "")

    def _keep_a_target(self, example: Example) -> Cut:
        """The start of a causal example; but if that holds no target, the end of its prompt and what follows."""
        assert example.labels is not None
        targets = np.flatnonzero(example.labels[1:] != IGNORE) + 1
        if not len(targets) or targets[0] < self.limit:
            return slice(self.limit)
        bos = int(self.limit > 2 and example.input_ids[0] in self.frame_ids)
        stop = min(len(example.input_ids), targets[0] + max(1, self.limit // 2))
        return np.concatenate([np.arange(bos), np.arange(stop - self.limit + bos, stop)])

    def _keep_frame(self, ids: np.ndarray) -> np.ndarray:
        """Shortens the longest stretch between special tokens first, as tokenizers do for a sentence pair."""
        if len(ids) <= self.limit:
            return np.arange(len(ids))
        frame = np.isin(ids, self.frame_ids)
        frame[-1] |= not self.frame_ids  # without a tokenizer, assume that the last token closes the text
        position = np.arange(len(ids))
        depth = position - np.maximum.accumulate(np.where(frame, position, -1))  # 0 on special tokens
        return np.sort(np.argsort(depth, kind="stable")[: self.limit])

    def _split(self, ids: np.ndarray) -> list[Cut]:
        """Consecutive pieces. For an encoder, each is wrapped in the example's opening and closing token."""
        framed = self.task is not Task.CAUSAL and self.limit > 2
        head, tail = (int(framed and ids[end] in self.frame_ids) for end in (0, -1))
        if not head and not tail:
            return [slice(start, start + self.limit) for start in range(0, len(ids), self.limit)]
        step, end = self.limit - head - tail, len(ids) - tail
        return [np.r_[:head, start : min(start + step, end), end : len(ids)] for start in range(head, end, step)]


def frame_ids(tokenizer: Any) -> tuple[int, ...]:
    ids = (getattr(tokenizer, f"{name}_token_id", None) for name in ("bos", "eos", "cls", "sep"))
    return tuple(sorted({token for token in ids if token is not None}))
