"""The kinds of record that an objective can ask for.

Each `Schema` says which columns it reads, how they are tokenised, and how the tokens and labels make an `Example`.
The one for preference pairs is in `pairs.py`.
"""

import re
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import ClassVar

import numpy as np
from transformers import PreTrainedTokenizerBase

from hf_pack.core.example import DECODER, END, IGNORE, MAIN, START, TURN, Example, TokenSequence
from hf_pack.core.pictures import NO_SIGHT, VALUES
from hf_pack.core.text import one_line
from hf_pack.core.traits import Traits
from hf_pack.data import parse, shapes
from hf_pack.data.causal import encode_causal, encode_scored
from hf_pack.data.encode import encode_choices, encode_spans, encode_tagged, encode_texts, encode_translations
from hf_pack.data.images import image_column, showing
from hf_pack.data.parse import LABELS, PART_SUFFIX, PER_TOKEN, SHOWN, TURNS
from hf_pack.data.records import CHECKSUM, NOTES, BadExample, Record
from hf_pack.data.shapes import ColumnMatcher, Columns
from hf_pack.planning.prefixes import distinct_tokens

_USUAL = frozenset({"input_ids", *PER_TOKEN, *LABELS, TURNS, NOTES, SHOWN})
_ENDS = ("start_positions", "end_positions")
_OF_A_SEQUENCE = ("input_ids", "labels", "mm_token_type_ids", *PER_TOKEN)
SHOWN_CHARACTERS = 400  # of one stretch of text; a longer one loses its middle


@dataclass(frozen=True)
class Schema:
    traits: Traits
    sequences: tuple[str, ...] = ()  # the names of each example's sequences, if the objective gives them
    weight_column: str | None = None
    carries_all: bool = False  # other columns go along with the example
    per_token: tuple[str, ...] = ()  # those of them that hold a value per token
    unlabelled_id: int | None = None  # a collator labels every token but this one, whatever labels there are
    predicts: bool = False  # nothing is learned from these records
    generates: bool = False  # texts are generated from them, so they need no answers

    encode = staticmethod(encode_texts)
    labels_tokens: ClassVar[bool] = False
    models_text: ClassVar[bool] = False  # a text is its own target, so a long one can be split
    plain: ClassVar[bool] = True  # tokenised, it is input_ids and perhaps labels, which Arrow can measure by itself
    masks: ClassVar[bool] = False  # the targets of an example without labels are drawn when it is packed
    names_classes: ClassVar[bool] = False  # the labels of a raw record may be the names of the model's classes
    compares: ClassVar[bool] = False  # its sequences are the two sides of a preference pair
    windowed: ClassVar[bool] = False  # a long one is split into windows on its context, each after its question

    @property
    def grouped(self) -> bool:
        return bool(self.sequences)

    @property
    def splits(self) -> bool:
        """A long example can be trained on in pieces."""
        return not self.grouped and (self.labels_tokens or self.windowed)

    @property
    def shares_prompts(self) -> bool:
        return self.traits.causal

    @property
    def takes_images(self) -> bool:
        """In raw records. Any model that sees takes those that its processor has been applied to."""
        return False

    @property
    def _of_sight(self) -> tuple[str | None, ...]:
        return () if (sight := self.traits.sight) is None else (*sight.inputs, sight.types)

    def recognise(self, names: Iterable[str], named: Columns) -> Columns:
        """The parts that the columns of a raw record play. Raises unless there is exactly one reading."""
        names = [name for name in names if name != self.weight_column]
        images = image_column(names, named) if self.takes_images or named.images else None
        if named.images and not (images and self.takes_images):
            cause = (
                f"the columns are {names}. Name one of them"
                if self.takes_images
                else f"this model takes none. {NO_SIGHT}"
            )
            raise ValueError(f"image_column is {named.images!r}, but {cause.removesuffix('.')}.")
        found = ColumnMatcher(
            [name for name in names if name not in (images or "").split(",")], replace(named, images=None)
        )
        if not found.named.names():
            self.refuse_unpackable(found.by_name)
        elif images:
            self.refuse_unpackable(name for name in found.by_name if name.startswith(("video", "audio")))
        if "," in (named.text or "") and not self.grouped:
            raise ValueError(f"text_column names {named.text}, but this model reads one text. Use text_pair_column.")
        return replace(self._columns(found), images=images)

    def parse(self, record: Record | Example, index: int) -> Example:
        """A tokenised record, with lists, arrays or tensors."""
        if isinstance(record, Example):
            return record
        try:
            if not isinstance(record, Mapping):
                raise ValueError(f"it is a {type(record).__name__}. Pass a dict such as {{'input_ids': [...]}}.")
            fields = {name: value for name, value in record.items() if value is not None}
            self.refuse_unpackable(fields, self.traits.uncarried)
            columns = {name: value for name, value in fields.items() if self.carries(name)}
            if "label" in columns and not np.ndim(columns["label"]):  # of the whole example, so not its tokens'
                del fields["label"]
            sequences, weighted_by = self._sequences(fields), self.weight_column
            if self.traits.sight is not None:
                inputs = {name: sequence for name, sequence in sequences.items() if name != DECODER}
                sequences |= showing(inputs, fields, self.traits.sight, turns=TURNS in fields)
            aligned = {name for sequence in sequences.values() for name in sequence.columns}
            return Example(
                sequences,
                label=self._label(fields),
                columns={name: value for name, value in columns.items() if name not in aligned},
                weight=1.0 if weighted_by is None else parse.parse_weight(fields.get(weighted_by), weighted_by),
                index=index,
                notes=int(fields.get(NOTES, 0)),
            )
        except ValueError as error:
            raise BadExample(index, str(error)) from None

    def size(self, example: Example) -> int:
        """The tokens that it counts as when it is packed."""
        return example.tokens

    def targets(self, example: Example) -> int:
        """The most that it can have."""
        return example.tokens if self.masks and example.labels is None else example.targets

    def reads(self, name: str) -> bool:
        return (
            name in _USUAL
            or name in (self.weight_column, *self._of_sight)
            or self._of_a_sequence(name)
            or self.carries(name)
        )

    def carries(self, name: str) -> bool:
        if name in _USUAL or name in ("pack", CHECKSUM, *self._of_sight):
            return name == "label" and self.carries_all and self.traits.causal
        unfit = name in parse.UNPACKABLE or name in self.traits.uncarried
        return name in self.traits.arguments or (self.carries_all and not unfit and not self._of_a_sequence(name))

    def refuse_unpackable(self, names: Iterable[str], uncarried: tuple[str, ...] = ()) -> None:
        names = [name for name in names if not self._is_a_sequence(name)]
        if self.traits.sight is not None and VALUES in names:  # the images that those were made of may stay beside them
            names = [name for name in names if name not in (VALUES, *shapes.IMAGES)]
        elif self.traits.sight is not None and (raw := [name for name in names if name in shapes.IMAGES[:2]]):
            raise ValueError(
                f"The column {raw[0]!r} would be left unread. Apply the processor to each record, and pass its "
                f"{VALUES} beside its input_ids; or remove the column."
            )
        parse.refuse_unpackable(names, uncarried)

    def check_tokenised(self, record: Record, tokenizer: PreTrainedTokenizerBase | None) -> None:
        """Raises if the first of a dataset's tokenised records shows that its ids lack part of it."""

    def fitted_to(self, records: Sequence[Record]) -> "Schema":
        """With the columns that have a value per token in all of these tokenised records."""
        if not (self.carries_all and records) or self.grouped:
            return self

        def aligned(record: Record, name: str) -> bool:
            return parse.per_token_values(record.get(name), np.size(record.get("input_ids", ()))) is not None

        names = [name for name in records[0] if self.carries(name)]
        return replace(self, per_token=tuple(name for name in names if all(aligned(row, name) for row in records)))

    def _is_a_sequence(self, name: str) -> bool:
        return name.removesuffix(PART_SUFFIX) in self.sequences

    def _of_a_sequence(self, name: str) -> bool:
        return any(name == f"{sequence}_{key}" for sequence in self.sequences for key in _OF_A_SEQUENCE)

    def _group(self, found: ColumnMatcher) -> tuple[tuple[str, str], ...]:
        if missing := [name for name in self.sequences if shapes.normal_name(name) not in found.by_name]:
            raise ValueError(f"The objective reads the sequences {missing}, but the columns are {found.columns}.")
        return tuple((name, found.by_name[shapes.normal_name(name)]) for name in self.sequences)

    def _columns(self, found: ColumnMatcher) -> Columns:
        return shapes.text_or_pair(found)

    def _sequences(self, fields: Record) -> dict[str, TokenSequence]:
        prefixes = {name: f"{name}_" for name in self.sequences} or {MAIN: ""}
        return {
            name: parse.parse_sequence(
                fields, prefix, self.traits, labelled=self.labels_tokens, per_token=self.per_token
            )
            for name, prefix in prefixes.items()
        }

    def _label(self, fields: Record) -> np.ndarray | None:
        return None


class Completions(Schema):
    """Running text, prompts with their answers, or conversations."""

    encode = staticmethod(encode_causal)
    labels_tokens = models_text = True

    @property
    def takes_images(self) -> bool:
        return self.traits.sight is not None

    def size(self, example: Example) -> int:
        if not example.has_turns:
            return example.tokens
        return distinct_tokens([turn.inputs for turn in example.sequences.values()])

    def _sequences(self, fields: Record) -> dict[str, TokenSequence]:
        if len(fields.get(TURNS, ())) > 2:
            return _turns(super()._sequences(fields)[MAIN], np.reshape(fields[TURNS], (-1, 2)))
        if self.unlabelled_id is None or self.sequences:
            return super()._sequences(fields)
        plain = {name: value for name, value in fields.items() if name not in (*LABELS, *parse.TARGET_MASKS)}
        sequence = super()._sequences(plain)[MAIN]
        labelled = sequence.input_ids != self.unlabelled_id
        sequence = replace(sequence, labels=np.where(labelled, sequence.input_ids, IGNORE))
        return {MAIN: sequence.take(slice(np.flatnonzero(labelled).max(initial=0) + 1))}  # what follows teaches nothing

    def _columns(self, found: ColumnMatcher) -> Columns:
        if not self.sequences:
            others = () if found.named.prompt else (*shapes.MESSAGES, *shapes.TEXT)
            bare = self.generates and not found.has((*shapes.COMPLETION, *others))
            if bare and not (found.named.completion or found.named.messages or found.named.text):
                return replace(shapes.prompt_and_answer(found, self.traits.task, decoder=True), **found.beside_turns())
            return shapes.prompt_and_answer(found, self.traits.task, decoder=False)
        prompt = found.prompt(never=self.sequences)
        prompt |= {part: None for part in ("lead", "context") if not found.named.prompt}  # the objective's to read
        beside = found.beside_turns() if prompt["prompt"] else {}
        return replace(Columns(group=self._group(found), **prompt, **beside), history=None)


def _turns(stored: TokenSequence, sizes: np.ndarray) -> dict[str, TokenSequence]:
    """What a turn has of the one before is no target again."""
    turns, positions = {}, np.zeros(0, np.int64)
    for number, ((kept, added), end) in enumerate(zip(sizes, np.cumsum(sizes[:, 1]), strict=True)):
        positions = np.r_[positions[:kept], end - added : end]
        turns[f"{TURN}{number}"] = turn = stored.take(positions)
        np.asarray(turn.labels)[:kept] = IGNORE
    return turns


class MaskedTexts(Schema):
    labels_tokens = models_text = masks = True


class TaggedWords(Schema):
    encode = staticmethod(encode_tagged)
    labels_tokens = names_classes = True

    def _columns(self, found: ColumnMatcher) -> Columns:
        return Columns(text=found.need("text", shapes.WORDS), label=found.one("label", shapes.TAGS))


class Translations(Schema):
    """A source, and the target that a decoder makes of it."""

    encode = staticmethod(encode_translations)

    def _columns(self, found: ColumnMatcher) -> Columns:
        return shapes.prompt_and_answer(found, self.traits.task, decoder=True)

    def _sequences(self, fields: Record) -> dict[str, TokenSequence]:
        if (given := parse.given_labels(fields)) is None:
            return super()._sequences(fields)
        labels = parse.decoder_labels(given, self.traits)
        return super()._sequences(fields) | {DECODER: TokenSequence(labels, labels)}


class LabelledTexts(Schema):
    """A text, a pair of texts or a conversation in one sequence, with a class, a score or several of either."""

    encode = staticmethod(encode_scored)
    names_classes = True

    def _columns(self, found: ColumnMatcher) -> Columns:
        named, label = found.named, found.one("label", shapes.LABEL)
        texts = named.text or found.has(shapes.TEXT) or any(set(pair) <= set(found.by_name) for pair in shapes.PAIRS)
        answers = found.has(shapes.PROMPT) and found.has(set(shapes.COMPLETION) - {shapes.normal_name(label or "")})
        if not texts and (named.messages or named.completion or answers or found.has(shapes.MESSAGES)):
            others = ColumnMatcher([name for name in found.columns if name != label], named)
            return replace(shapes.prompt_and_answer(others, self.traits.task, decoder=False), label=label)
        return shapes.text_or_pair(found, label)

    def _label(self, fields: Record) -> np.ndarray | None:
        given = parse.given_labels(fields)
        return None if given is None else parse.example_label(given, self.traits)


class Spans(Schema):
    """A question and a context in one sequence. The answer's ends are labels of its tokens, so they move with them."""

    encode = staticmethod(encode_spans)
    plain = False
    windowed = True

    def reads(self, name: str) -> bool:
        return name in _ENDS or super().reads(name)

    def _columns(self, found: ColumnMatcher) -> Columns:
        question, context = found.need("text", ("question",)), found.need("text_pair", ("context",))
        return Columns(text=question, text_pair=context, label=found.one("label", ("answers",)))

    def _sequences(self, fields: Record) -> dict[str, TokenSequence]:
        if not (given := [name for name in _ENDS if name in fields]):
            return super()._sequences(fields)
        ends = [parse.as_array(fields[name], name) for name in given]
        if len(ends) < 2 or any(end.size != 1 or end.dtype.kind != "i" for end in ends):
            raise ValueError("start_positions and end_positions must each be one token's position.")
        tokens = np.arange(np.size(fields.get("input_ids", ())))  # as in transformers, an end past them is no target
        marks = START * (tokens == max(ends[0].item(), 0)) + END * (tokens == max(ends[1].item(), 0))
        marked = {"input_ids": (), **fields, "labels": np.where(marks > 0, marks, IGNORE)}
        return {MAIN: parse.parse_sequence(marked, "", replace(self.traits, outputs=START + END + 1), labelled=True)}


class Choices(Schema):
    """One sequence for each choice, and the number of the right one."""

    encode = staticmethod(encode_choices)

    @property
    def grouped(self) -> bool:
        return True

    def _columns(self, found: ColumnMatcher) -> Columns:
        question = found.need("text", ("question", "context", "ctx", "prompt"))
        choices = found.need("text_pair", ("choices", "endings", "options"))
        return Columns(text=question, text_pair=choices, label=found.one("label", ("label", "answer")))

    def _sequences(self, fields: Record) -> dict[str, TokenSequence]:
        if not len(choices := fields.get("input_ids", ())) or not np.ndim(choices[0]):
            raise ValueError("input_ids must hold one list of token ids for each choice.")
        columns = [name for name in ("input_ids", *PER_TOKEN) if name in fields]
        return {
            str(at): parse.parse_sequence({name: fields[name][at] for name in columns}, "", self.traits, labelled=False)
            for at in range(len(choices))
        }

    def _label(self, fields: Record) -> np.ndarray | None:
        if (given := parse.given_labels(fields)) is None:
            return None
        label, count = parse.as_array(given, "label"), len(fields["input_ids"])
        if label.size != 1 or label.item() not in (IGNORE, *range(count)):
            raise ValueError(f"its label is {given}, but its choices are numbered from 0 to {count - 1}.")
        return label.astype(np.int64).reshape(())


class TextGroups(Schema):
    """Texts that are each encoded alone, and any numbers as a label."""

    @property
    def grouped(self) -> bool:
        return True

    def targets(self, example: Example) -> int:
        return 1

    def _of_a_sequence(self, name: str) -> bool:
        if self.sequences:
            return super()._of_a_sequence(name)
        return name.endswith((PART_SUFFIX, "_attention_mask"))

    def _columns(self, found: ColumnMatcher) -> Columns:
        label = found.one("label", (name for name in shapes.LABEL if name not in self.sequences))
        if self.sequences and self.traits.pooled and "prompt" in set(found.by_name) - set(self.sequences):
            raise ValueError(
                "This model would score each text without its prompt. Join them in the objective's encode."
            )
        if self.sequences:
            return Columns(group=self._group(found), label=label)
        if not found.named.text and {"src", "mt"} <= set(found.by_name):
            texts = ",".join(found.by_name[name] for name in ("src", "mt", "ref") if name in found.by_name)
            return Columns(text=texts, label=label)
        return shapes.text_or_pair(found, label)

    def _sequences(self, fields: Record) -> dict[str, TokenSequence]:
        if self.sequences:
            return super()._sequences(fields)
        columns = [name for name in fields if parse.is_tokenised([name])] or [MAIN]
        return {
            column.removesuffix(PART_SUFFIX): parse.parse_sequence(
                fields, column.removesuffix(MAIN), self.traits, labelled=False
            )
            for column in columns
        }

    def _label(self, fields: Record) -> np.ndarray | None:
        given = parse.given_labels(fields)
        return None if given is None else parse.as_array(given, "labels")


@dataclass(frozen=True)
class MaskingRates:
    selected: float = 0.15  # share of the tokens that become targets
    masked: float = 0.8  # share of those that is replaced by the mask token
    randomised: float = 0.1  # share of those that is replaced by a random token; the rest stay

    def __post_init__(self) -> None:
        if not 0 < self.selected <= 1:
            raise ValueError(f"mlm_probability must be above 0 and at most 1, not {self.selected}.")
        if min(self.masked, self.randomised) < 0 or self.masked + self.randomised > 1 + 1e-9:
            raise ValueError(
                f"mask_replace_prob ({self.masked}) and random_replace_prob ({self.randomised}) must not be negative "
                "and must add up to at most 1."
            )


class Masker:
    """Draws the targets of `MaskedTexts`. An example's mask never depends on the examples beside it."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, vocab_size: int | None) -> None:
        self.mask_id = tokenizer.mask_token_id
        self.special = np.zeros(max(len(tokenizer), vocab_size or 0), dtype=bool)
        self.special[tokenizer.all_special_ids] = True
        self.ordinary_ids = np.flatnonzero(~self.special[: min(len(tokenizer), vocab_size or len(tokenizer))])

    @classmethod
    def of(cls, tokenizer: PreTrainedTokenizerBase | None, schema: Schema) -> "Masker | None":
        wanted = schema.masks and getattr(tokenizer, "mask_token_id", None) is not None
        return cls(tokenizer, schema.traits.vocab_size) if wanted else None

    def __call__(self, example: Example, rates: MaskingRates, key: tuple[int, ...]) -> Example:
        """`example` masked by a draw that follows from `key` and its own tokens."""
        sequence = example.sequences[MAIN]
        ids = sequence.input_ids
        rng = np.random.default_rng([*key, zlib.crc32(ids.tobytes())])
        pick, action = rng.random((2, len(ids)))
        selected = (pick < rates.selected) & ~self.special[ids]
        if sequence.special_tokens_mask is not None:
            selected &= sequence.special_tokens_mask == 0
        replacement = np.where(action < rates.masked, self.mask_id, rng.choice(self.ordinary_ids, len(ids)))
        replaced = selected & (action < rates.masked + rates.randomised)
        sequence = replace(
            sequence, input_ids=np.where(replaced, replacement, ids), labels=np.where(selected, ids, IGNORE)
        )
        return replace(example, sequences={MAIN: sequence})


def preview(examples: Sequence[Example], schema: Schema, tokenizer: PreTrainedTokenizerBase | None) -> str:
    """Examples as the model will see them, for a person to check."""

    def text(ids: np.ndarray) -> str:
        shown = " ".join(map(str, ids)) if tokenizer is None else one_line(tokenizer.decode(ids.tolist()))
        if tokenizer is not None and (sight := schema.traits.sight) is not None and sight.token in ids:
            token = tokenizer.decode([sight.token])
            shown = re.sub(f"(?:{re.escape(token)} ?){{2,}}", lambda run: f"{token}x{run[0].count(token)} ", shown)
        half = SHOWN_CHARACTERS // 2
        return shown if len(shown) <= SHOWN_CHARACTERS else f"{shown[:half]} ... {shown[-half:]}"

    def marked(sequence: TokenSequence) -> str:
        ids, labels = sequence.input_ids, sequence.target_labels
        stretches = []
        for is_target, group in groupby(range(len(ids)), key=lambda position: labels[position] != IGNORE):
            at = list(group)
            if not is_target:
                stretches.append(text(ids[at][ids[at] != IGNORE]))
            elif schema.names_classes or schema.windowed:  # a target is no token, so it is shown beside its own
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
