"""What the rest of the package needs to know about a model, as plain values that pickle without it.

`Traits` holds its sizes and the shapes of its tensors. What differs from one kind of head to the next, in its labels
and its outputs, is in that head's `HeadKind`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from hf_pack.core.example import DECODER, END, IGNORE, START, Example, TokenSequence
from hf_pack.core.pictures import Sight

Output = torch.Tensor | Mapping[str, torch.Tensor] | Sequence[torch.Tensor]  # of a model's forward


class Task(StrEnum):
    """What a model's head was made for. It chooses the `HeadKind` and the usual objective."""

    CAUSAL = "causal language modelling"
    MASKED = "masked language modelling"
    TOKENS = "token classification"
    SEQUENCE = "sequence classification or regression"
    SEQ2SEQ = "sequence to sequence"
    SPANS = "extractive question answering"
    CHOICES = "multiple choice"
    FEATURES = "hidden states"  # a backbone without a head
    CUSTOM = "a custom module"  # its forward takes `pack`


@dataclass(frozen=True)
class Traits:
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
    scalar: bool = False  # its forward returns [examples], without an axis of outputs
    rescales_above: int | None = None  # a longer sequence changes the rotary frequencies of its whole pass
    looks_back: bool = False  # no position attends to a later one
    sight: Sight | None = None

    @property
    def head_kind(self) -> "HeadKind":
        return _HEAD_KINDS[self.task]

    @property
    def causal(self) -> bool:
        return self.task is Task.CAUSAL

    @property
    def has_decoder(self) -> bool:
        return self.task is Task.SEQ2SEQ

    @property
    def headless(self) -> bool:
        return self.task is Task.FEATURES

    @property
    def spans(self) -> bool:
        return self.task is Task.SPANS

    @property
    def choices(self) -> bool:
        return self.task is Task.CHOICES

    @property
    def takes_pack(self) -> bool:
        return self.task is Task.CUSTOM

    @property
    def pooled(self) -> bool:
        """Its outputs belong to whole sequences, not to positions."""
        return self.task in (Task.SEQUENCE, Task.CHOICES, Task.CUSTOM)

    @property
    def classifies(self) -> bool:
        """Its logits are over labels, not over the vocabulary."""
        return self.task in (Task.SEQUENCE, Task.TOKENS, Task.SPANS, Task.CHOICES)

    @property
    def label_per_output(self) -> bool:
        """Its config asks for a value for each output, and not for one class."""
        return self.problem_type in ("regression", "multi_label_classification")

    def output_lengths(self, example: Example) -> list[int]:
        """Rows of logits for each sequence. A decoder without labels has just its start token."""
        if self.task in (Task.SEQ2SEQ, Task.CUSTOM):
            return [len(example.sequences[DECODER]) if DECODER in example.sequences else 1]
        return [1 if self.pooled else len(sequence) for sequence in example.sequences.values()]


@dataclass(frozen=True)
class HeadKind:
    """A head's labels and outputs. This one is a language model's, and each subclass says where it differs."""

    peft_task: str | None = None

    output_name = "logits"
    over_vocabulary = True  # its labels are tokens, so its loss has a perplexity
    labels_per_position = True  # the model takes a label for each row of logits, shaped like input_ids
    labels_are_positions = False  # its labels point into the text, so its prediction is a position and not a class
    hides_labels = False  # only its own forward can read its labels, and make a loss of them
    named_classes = False  # its outputs are those that id2label names
    pretrained = True  # a base model's checkpoint holds it, so an adapter need not
    separable = True  # it can be applied to hidden states apart from the backbone
    output_padding = 0.0  # in its outputs, where they are handed out as padded rows

    def label_tensors(self, labels: np.ndarray, examples: Sequence[Example], filler: int) -> dict[str, torch.Tensor]:
        """The labels as a batch holds them. They come stacked, or end to end if they are those of sequences."""
        if next(iter(examples[0].input_sequences.values())).labels is not None:
            return {"labels": torch.from_numpy(np.append(labels, np.full(filler, IGNORE)).astype(np.int64))[None]}
        return {"labels": torch.from_numpy(labels[None] if examples[0].label is None else labels)}

    def row_labels(self, labels: np.ndarray | None, rows: int) -> np.ndarray:
        """The class that each row of logits should give, or IGNORE."""
        if labels is None or labels.dtype.kind == "f" or labels.shape != (rows,):
            return np.full(rows, IGNORE)
        return labels

    def as_input(self, tensor: torch.Tensor) -> torch.Tensor:
        """[sequences, tokens], as the model's forward takes them."""
        return tensor

    def read(self, output: Output) -> torch.Tensor:
        """The logits in what the model's forward has returned."""
        return first_output(output, self.output_name)

    def outputs(self, logits: torch.Tensor) -> dict[str, torch.Tensor]:
        """The inverse of `read`."""
        return {self.output_name: logits}

    def arranged(self, logits: torch.Tensor, examples: Sequence[Example]) -> torch.Tensor:
        """[rows, outputs], as the model would return them for these examples."""
        return logits

    def require_logits(self) -> None:
        """Raises if there are none."""

    def may_share_prefixes(self, traits: Traits) -> bool:
        """Whether that is worth verifying."""
        return traits.causal

    def problem_type(self, label: np.ndarray) -> str | None:
        """What the stock forward writes to a config that has none, when it is given such a label."""
        return None


class TaggingHead(HeadKind):
    over_vocabulary = pretrained = False
    named_classes = True


class SequenceHead(HeadKind):
    over_vocabulary = pretrained = labels_per_position = False
    named_classes = True

    def may_share_prefixes(self, traits: Traits) -> bool:
        return traits.looks_back

    def problem_type(self, label: np.ndarray) -> str:
        if label.dtype.kind != "f":
            return "single_label_classification"
        return "multi_label_classification" if label.ndim else "regression"


class SpanHead(HeadKind):
    """Each position gets a score as a span's start, and one as its end."""

    over_vocabulary = pretrained = labels_per_position = separable = False
    labels_are_positions = True
    output_padding = IGNORE

    def label_tensors(self, labels: np.ndarray, examples: Sequence[Example], filler: int) -> dict[str, torch.Tensor]:
        ends = np.array([span_of(sequence) for example in examples for sequence in example.sequences.values()])
        return dict(zip(("start_positions", "end_positions"), torch.from_numpy(ends.T.copy()), strict=True))

    def read(self, output: Output) -> torch.Tensor:
        assert isinstance(output, Mapping)
        return torch.stack([output["start_logits"], output["end_logits"]], dim=-1)

    def outputs(self, logits: torch.Tensor) -> dict[str, torch.Tensor]:
        return dict(zip(("start_logits", "end_logits"), logits.unbind(-1), strict=True))


class ChoiceHead(HeadKind):
    """Its forward takes [examples, choices, tokens], and gives each choice a score."""

    over_vocabulary = pretrained = labels_per_position = False

    def as_input(self, tensor: torch.Tensor) -> torch.Tensor:
        """Each sequence as an example with one choice."""
        return tensor[:, None]

    def arranged(self, logits: torch.Tensor, examples: Sequence[Example]) -> torch.Tensor:
        """An example with fewer choices than another can choose none of the rest."""
        scores = logits[:, 0].split([len(example.sequences) for example in examples])
        return pad_sequence(list(scores), batch_first=True, padding_value=max(torch.finfo(logits.dtype).min, -1e9))


class ModuleHead(HeadKind):
    """Whatever a module that takes `pack` makes of it. Only that module knows what its labels mean."""

    over_vocabulary = pretrained = labels_per_position = separable = False
    hides_labels = True

    def row_labels(self, labels: np.ndarray | None, rows: int) -> np.ndarray:
        return np.full(rows, IGNORE)


class NoHead(ModuleHead):
    """A backbone alone. Its hidden states take the place of logits."""

    output_name = "last_hidden_state"
    pretrained = True
    hides_labels = False

    def require_logits(self) -> None:
        raise ValueError("This model has no head, so it has no logits. Load it with an AutoModelFor... class.")

    def may_share_prefixes(self, traits: Traits) -> bool:
        return True


_HEAD_KINDS = {
    Task.CAUSAL: HeadKind("CAUSAL_LM"),
    Task.MASKED: HeadKind(),
    Task.SEQ2SEQ: HeadKind("SEQ_2_SEQ_LM"),
    Task.TOKENS: TaggingHead("TOKEN_CLS"),
    Task.SEQUENCE: SequenceHead("SEQ_CLS"),
    Task.SPANS: SpanHead("QUESTION_ANS"),
    Task.CHOICES: ChoiceHead(),
    Task.CUSTOM: ModuleHead(),
    Task.FEATURES: NoHead(),
}


def first_output(output: Output, name: str = "logits") -> torch.Tensor:
    """The logits, or a backbone's hidden states, out of whatever a forward without labels returned."""
    if isinstance(output, Mapping):
        return output[name] if name in output else next(value for value in output.values() if value is not None)
    return output if isinstance(output, torch.Tensor) else next(value for value in output if value is not None)


def span_of(sequence: TokenSequence) -> list[int]:
    """Where its span starts and ends, or IGNORE."""
    marks = np.maximum(sequence.target_labels, 0)
    return [np.append(np.flatnonzero(marks & end), IGNORE)[0] for end in (START, END)]
