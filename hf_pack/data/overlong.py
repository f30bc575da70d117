"""What happens to an example that is longer than `max_length`, and the count of what that cost.

A question with a long context becomes several windows, as is the practice in extractive question answering:

    [CLS] question [SEP] a b c d e f g [SEP]   ->   [CLS] question [SEP] a b c d [SEP]
                                                    [CLS] question [SEP] c d e f [SEP]
                                                    [CLS] question [SEP] e f g [SEP]
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from transformers import PreTrainedTokenizerBase

from hf_pack.core.example import DECODER, END, IGNORE, MAIN, START, Example, TokenSequence
from hf_pack.data.chat.template import Template
from hf_pack.data.options import DataOptions, DatasetSpec
from hf_pack.data.records import BadExample
from hf_pack.data.tokens import single_ids
from hf_pack.planning.prefixes import common_length

_OPENING = 8  # tokens
Cut = slice | np.ndarray  # the positions that one piece keeps of a sequence
OVERLAP = 128  # tokens, or half of a window's context if that is less


@dataclass
class Removed:
    examples: int = 0  # longer than the limit
    tokens: int = 0
    targets: int = 0  # no longer trained on; a split loses the target that opens each later piece
    prompts_cut: int = 0  # shortened at the front, because cutting the end would have left no target
    dropped: int = 0
    made_alike: int = 0  # pairs whose sides differed only in what was cut


@dataclass(frozen=True)
class Overlong:
    policy: str  # "truncate", "split", "drop" or "error"
    limit: int
    frame_ids: tuple[int, ...] = ()  # BOS, EOS, CLS and SEP, where a tokenizer is known
    cuts_alike: bool = True  # an example's sequences answer one prompt, so they all lose the same part of it
    pairs: bool = False
    windowed: bool = False  # a split is into windows on a context, each after the question
    chosen: bool = False  # by us, so nothing may be lost
    labelled: bool = False  # a token without a label is then part of a prompt
    turn_ids: tuple[int, ...] = ()  # a text that opens with one is a chat
    context: int | None = None  # of the model
    evaluates: bool = False  # what fits the model then runs whole rather than be refused
    closes_targets: bool = False  # a decoder's cut target keeps its EOS, as it did before release 0.4

    @classmethod
    def of(cls, options: DataOptions, spec: DatasetSpec, longest: int | None = None) -> "Overlong":
        """For a dataset whose `longest` example is known, unless it is a stream."""
        schema, context = options.schema, options.schema.traits.context
        if options.max_length and context and options.max_length > context and (longest is None or longest > context):
            raise ValueError(
                f"max_length is {options.max_length} but the model reads at most {context} tokens. Lower it."
            )
        limit = options.max_length or min(filter(None, [longest, context]), default=None)
        if limit is None:
            raise ValueError("Neither the stream nor the model says how long an example can be. Set max_length.")
        policy, chosen = options.overlong, options.overlong == "auto" and not options.as_before_0_4
        if chosen:
            policy = "split" if spec.running_text or (schema.splits and not schema.traits.causal) else "error"
        elif policy == "auto":
            policy = "split" if spec.running_text else "truncate"
        if policy == "split" and not schema.splits:
            raise ValueError("overlong='split' needs a label per token, and one sequence per example. Use 'truncate'.")
        return cls(
            policy,
            limit,
            frame_ids(options.tokenizer),
            cuts_alike=bool(schema.sequences),
            pairs=schema.compares,
            windowed=schema.windowed,
            chosen=chosen,
            labelled=spec.labelled,
            turn_ids=_turn_ids(options) if chosen and policy == "split" and schema.traits.causal else (),
            context=context,
            evaluates=options.evaluates,
            closes_targets=options.as_before_0_4,
        )

    def refuses(self, example: Example) -> bool:
        return self._cannot_shorten(example) and not self._runs_whole(example)

    def refusal(self, first: Example, lengths: Sequence[int], among: str) -> BadExample:
        """`lengths` are of all that it refuses."""
        longest, limit = max(lengths), f"max_length is {self.limit:,}"
        if self.context and (self.evaluates or self.limit == self.context) and first.longest > self.context:
            limit = f"the model reads at most {self.context:,}"
        fits = "" if self.context and longest > self.context else f"max_length={longest} fits them all; "
        generates = any(name == DECODER or sequence.causal for name, sequence in first.sequences.items())
        cut = "and with it any stop token" if generates else "where a tokenizer would"
        drop = "" if self.evaluates else "overlong='drop' leaves them out; "  # predictions need every row
        other = f"overlong='truncate' cuts text off, {cut}"
        if _is_bound(first) and self._loses_a_picture(first):
            other = "an image's tokens are never cut, but the processor can be set to make fewer"
        return BadExample(
            first.index,
            f"it has {first.longest:,} tokens but {limit}. Too long: {len(lengths):,} {among}, the longest with "
            f"{longest:,} tokens. {fits}{drop}{other}.",
        )

    def pieces(self, example: Example, removed: Removed) -> list[Example]:
        """What is left of `example`. Adds what is not to `removed`."""
        if example.longest <= self.limit or self._runs_whole(example):
            return [example]
        cuts = [] if self.refuses(example) else self.cuts(example)
        pieces = [self.take(example, cut) for cut in cuts]
        removed.dropped += not cuts
        removed.examples += 1
        removed.tokens += max(0, example.tokens - sum(piece.tokens for piece in pieces))
        removed.targets += max(0, example.targets - sum(piece.targets for piece in pieces))
        removed.prompts_cut += any(
            example.sequences[name].causal and isinstance(kept, np.ndarray)
            for cut in cuts
            for name, kept in cut.items()
        )
        removed.made_alike += self.pairs and not _alike(example) and any(map(_alike, pieces))
        return pieces

    def truncated(self, example: Example) -> Example:
        """For an example that only stands for its kind, and so may lose pictures."""
        if example.pictures:
            return example.with_each(lambda sequence: sequence.resized(min(self.limit, len(sequence))))
        cutting = replace(self, policy="truncate", chosen=False)
        return example if example.longest <= self.limit else cutting.take(example, cutting.cuts(example)[0])

    def cuts(self, example: Example) -> list[dict[str, Cut]]:
        """For each piece, what it keeps of each sequence."""
        if self._runs_whole(example):
            return [dict.fromkeys(example.sequences, slice(None))]
        if self.policy == "drop":
            return []
        if _is_bound(example):
            return [dict.fromkeys(example.sequences, slice(self.limit))]
        if self.policy == "split":
            sequence = example.sequences[MAIN]
            if self.windowed:
                return [{MAIN: window} for window in _answer_windows(sequence, self.limit, self.frame_ids)]
            return [{MAIN: self.piece(sequence.input_ids, sequence.causal, at)} for at in range(self._count(sequence))]
        sequences = example.sequences
        if self.pairs and len(sequences) == 2:
            return [self._of_a_pair(sequences)]
        if self.pairs and not (text := sequences[MAIN]).causal:  # one text to score loses its front, as a side does
            bos = int(self.limit > 3 and text.input_ids[0] in self.frame_ids)
            return [{MAIN: np.r_[:bos, len(text) - self.limit + bos : len(text)]}]
        skipped = max((self._to_skip(sequence) for sequence in sequences.values() if sequence.causal), default=0)
        cut: dict[str, Cut] = {}
        for name, sequence in sequences.items():
            if sequence.causal:
                cut[name] = self._keep_a_target(sequence, skipped if self.cuts_alike else self._to_skip(sequence))
            elif name == DECODER and not self.closes_targets:
                cut[name] = slice(self.limit)  # with its EOS, a cut target would teach to stop in mid-text
            else:
                cut[name] = self._keep_frame(sequence.input_ids)
        return [cut]

    def describe(self, removed: Removed) -> str:
        verb = {"truncate": "truncated", "split": "split"}.get(self.policy, "dropped")
        verb += f" ({removed.dropped:,} dropped)" if self.policy == "split" and removed.dropped else ""
        text = (
            f"{removed.examples:,} examples over {self.limit:,} tokens {verb}: "
            f"{removed.tokens:,} tokens and {removed.targets:,} targets lost"
        )
        others = {
            "cut at the front to keep a target": removed.prompts_cut,
            "now have identical sides": removed.made_alike,
        }
        return text + "".join(f"; {count:,} {what}" for what, count in others.items() if count)

    def take(self, example: Example, cut: dict[str, Cut]) -> Example:
        piece = _take(example, cut)
        if self.policy != "split" or self._runs_whole(example) or (whole := example.sequences[MAIN]).causal:
            return piece
        piece = replace(piece, positions=np.arange(len(whole))[cut[MAIN]])
        if not self.windowed or not whole.targets or piece.targets == whole.targets:
            return piece
        # A window without all of the answer points at its first token, as a question without an answer does.
        labels = np.r_[START + END, np.full(piece.tokens - 1, IGNORE)]
        return replace(piece, sequences={MAIN: replace(piece.sequences[MAIN], labels=labels)})

    def _loses_a_picture(self, example: Example) -> bool:
        """Or every target, if only its start were kept."""
        return any(
            one.shortest >= self.limit or (one.targets and not one.take(slice(self.limit)).targets)
            for one in example.sequences.values()
        )

    def _cannot_shorten(self, example: Example) -> bool:
        if example.longest > self.limit and _is_bound(example) and self.policy != "drop":
            return self.policy != "truncate" or self._loses_a_picture(example)
        if example.longest <= self.limit or self.policy != "split":
            return example.longest > self.limit and self.policy == "error"
        if example.has_turns:
            return True
        sequence = example.sequences[MAIN]
        if self.windowed:
            return not _answer_windows(sequence, self.limit, self.frame_ids)
        has_prompt = self.labelled and sequence.targets < len(sequence) - 1
        is_chat = bool(np.isin(sequence.input_ids[:_OPENING], self.turn_ids).any())
        return self.chosen and sequence.causal and (has_prompt or is_chat)

    def _runs_whole(self, example: Example) -> bool:
        fits = example.longest <= (self.context or example.longest)
        return self.chosen and self.evaluates and fits and self._cannot_shorten(example)

    def _of_a_pair(self, sides: dict[str, TokenSequence]) -> dict[str, Cut]:
        """Both lose the same front of the prompt, until the answers fit or have half of the limit."""
        one, other = sides.values()
        prompt = int(np.argmax(one.target_labels != IGNORE)) if one.causal else common_length(one.inputs, other.inputs)
        skipped = max(0, min(max(len(one), len(other)) - self.limit, prompt - max(1, self.limit // 2)))
        bos = int(self.limit > 3 and one.input_ids[0] in self.frame_ids)

        def cut(side: TokenSequence) -> Cut:
            kept = np.r_[:bos, bos + skipped : len(side)][: self.limit]
            if not side.causal:  # a score is read at the closing token
                return np.r_[kept[:-1], len(side) - 1]
            return kept if skipped else slice(self.limit)

        return {name: cut(side) for name, side in sides.items()}

    def _to_skip(self, sequence: TokenSequence) -> int:
        """Tokens of its prompt that a causal sequence has to lose, if its start would hold no target."""
        targets = np.flatnonzero(sequence.target_labels != IGNORE)
        if not len(targets) or targets[0] < self.limit:
            return 0
        return min(len(sequence), targets[0] + max(1, self.limit // 2)) - self.limit

    def _keep_a_target(self, sequence: TokenSequence, skipped: int) -> Cut:
        """BOS stays."""
        bos = int(self.limit > 2 and sequence.input_ids[0] in self.frame_ids)
        if not skipped or not sequence.targets or (sequence.target_labels[:skipped] != IGNORE).any():
            return slice(self.limit)
        return np.r_[:bos, bos + skipped : min(len(sequence), skipped + self.limit)]

    def _keep_frame(self, ids: np.ndarray) -> np.ndarray:
        """Shortens the longest stretch between special tokens first, as tokenizers do for a sentence pair."""
        if len(ids) <= self.limit:
            return np.arange(len(ids))
        frame = np.isin(ids, self.frame_ids)
        frame[-1] |= not self.frame_ids  # without a tokenizer, assume that the last token closes the text
        position = np.arange(len(ids))
        depth = position - np.maximum.accumulate(np.where(frame, position, -1))  # 0 on special tokens
        return np.sort(np.argsort(depth, kind="stable")[: self.limit])

    def piece(self, ids: Sequence[int] | np.ndarray, causal: bool, number: int) -> Cut:
        """One of a split's consecutive pieces. For an encoder, each is wrapped in the opening and closing token."""
        head, tail = self._frame(ids, causal)
        start, end = head + number * (self.limit - head - tail), len(ids) - tail
        if not head and not tail:
            return slice(start, start + self.limit)
        return np.r_[:head, start : min(start + self.limit - head - tail, end), end : len(ids)]

    def _count(self, sequence: TokenSequence) -> int:
        frame = sum(self._frame(sequence.input_ids, sequence.causal))
        return -(-(len(sequence) - frame) // (self.limit - frame))

    def _frame(self, ids: Sequence[int] | np.ndarray, causal: bool) -> tuple[int, int]:
        framed = not causal and self.limit > 2
        return int(framed and int(ids[0]) in self.frame_ids), int(framed and int(ids[-1]) in self.frame_ids)


def stretched(example: Example, length: int) -> Example:
    """An example like `example` whose every sequence is `length` tokens long."""
    return example.with_each(lambda sequence: sequence.resized(length))


def frame_ids(tokenizer: PreTrainedTokenizerBase | None) -> tuple[int, ...]:
    ids = (getattr(tokenizer, f"{name}_token_id", None) for name in ("bos", "eos", "cls", "sep"))
    return tuple(sorted({token for token in ids if token is not None}))


def _is_bound(example: Example) -> bool:
    """It has pictures, or tokens that attend both ways, so only its end can be cut."""
    return any(sequence.marks is not None for sequence in example.sequences.values())


def _alike(example: Example) -> bool:
    first, *others = example.sequences.values()
    return bool(others) and np.array_equal(first.input_ids, others[0].input_ids)


def _take(example: Example, cut: dict[str, Cut]) -> Example:
    return replace(example, sequences={name: sequence.take(cut[name]) for name, sequence in example.sequences.items()})


def _answer_windows(sequence: TokenSequence, limit: int, frame_ids: tuple[int, ...]) -> list[np.ndarray]:
    """The positions of each. None if the context cannot be found, or if the question leaves the answer no room."""
    start, end = _context_start(sequence, frame_ids), len(sequence) - 1
    answer = np.flatnonzero(sequence.target_labels[start:] > 0) + start
    if not start or (room := limit - start - 1) < max(2, np.ptp(answer) + 1 if len(answer) else 0):
        return []
    overlap = min(OVERLAP, room // 2)
    firsts = list(range(start, end - overlap, room - overlap))
    if len(answer) and not any(first <= answer[0] and answer[-1] < first + room for first in firsts):
        firsts = sorted([*firsts, int(answer[0])])
    return [np.r_[:start, first : min(first + room, end), end] for first in firsts]


def _context_start(sequence: TokenSequence, frame_ids: tuple[int, ...]) -> int:
    if sequence.token_type_ids is not None and sequence.token_type_ids.any():
        return int(np.argmax(sequence.token_type_ids != 0))
    is_frame = np.isin(sequence.input_ids, frame_ids)
    after_a_separator = np.flatnonzero(is_frame[1:-1] & ~is_frame[2:]) + 2
    return int(after_a_separator[0]) if len(after_a_separator) else 0


def _turn_ids(options: DataOptions) -> tuple[int, ...]:
    """The control tokens that only a conversation has."""
    if (tokenizer := options.tokenizer) is None or not options.template:
        return ()
    controls = set(Template(tokenizer, options.template, options.template_kwargs).controls)
    return tuple(sorted(single_ids(tokenizer, controls - {tokenizer.bos_token, tokenizer.eos_token}).values()))
