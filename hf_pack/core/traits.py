"""What the rest of the package needs to know about a model, as plain values that pickle without it."""

from dataclasses import dataclass, field
from enum import StrEnum

from hf_pack.core.example import DECODER, Example


class Task(StrEnum):
    """What a model's head was made for. It chooses the usual objective; other code asks `Traits` for the topology."""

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
        """Each position gets a score as a span's start, and one as its end."""
        return self.task is Task.SPANS

    @property
    def choices(self) -> bool:
        """Its forward takes [examples, choices, tokens], and gives each choice a score."""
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
        if self.has_decoder or self.takes_pack:
            return [len(example.sequences[DECODER]) if DECODER in example.sequences else 1]
        return [1 if self.pooled else len(sequence) for sequence in example.sequences.values()]
