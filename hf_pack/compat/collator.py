"""`DataCollatorForPacking`: examples in and one packed row out, for a stock Trainer.

That Trainer and `generate` would take a pack for one example. It tells a collator nothing of what a batch is for, and
its `compute_loss` has to see the same flat layout in evaluation as in training. So a batch finds the evaluation loop
that fetches it, and has that trainer's `prediction_step` hand out one row per example.
"""

import inspect
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils._pytree import tree_map_only
from transformers import PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin, Trainer, TrainingArguments

from hf_pack.core.example import IGNORE
from hf_pack.core.options import PackingOptions
from hf_pack.core.pack import Batch, Pack, PackedIds, on_device, padding_id, text_type
from hf_pack.core.pictures import joined
from hf_pack.core.traits import Traits
from hf_pack.data.encode import tokenise_alone
from hf_pack.data.options import DataOptions, DatasetSpec
from hf_pack.data.parse import is_tokenised
from hf_pack.data.records import Record
from hf_pack.data.schemas import Masker, MaskingRates, Schema
from hf_pack.data.shapes import KNOWN
from hf_pack.model.inspection import read_traits, unwrap
from hf_pack.model.states import padded
from hf_pack.objectives.usual import schema_for, usual_objective
from hf_pack.training.forward import RAW_COLUMNS, prepare
from hf_pack.training.packer import Packer

TRAITS = "_hf_pack_traits"
_FLAT = ("pack", "input_ids", "attention_mask", "token_type_ids", "position_ids", "sequence_id", "labels")
_EVALUATING = {"evaluation_loop", "prediction_step"}  # code that mentions one of these evaluates


class DataCollatorForPacking:
    """Joins the examples it is given into one row, and prepares `model` to run such rows exactly.

    It is the only change that a stock `Trainer` script needs. The task is read from the model, and calls that carry
    no pack behave as before.

    Args:
        tokenizer: Needed only to mask tokens for a masked LM. With a processor in its place, records with images may
            be raw.
        model: With or without adapters; they may also be added afterwards.
        mlm_probability: Share of a masked LM's tokens that become targets. Given labels are used as they are.
        mask_replace_prob: Share of those targets that is replaced by the mask token.
        random_replace_prob: Share of those targets that is replaced by a random token.
        pad_to_multiple_of: Adds filler, with `sequence_id` -1, so that a compiler sees few shapes.
        share_prefixes: In a causal LM, compute once what several examples of a batch begin with. The batch's
            `input_ids` must then reach the model unedited.
        logits_chunk_tokens: Positions per application of the head. By default it follows from the vocabulary.
        mlm: As in `DataCollatorForLanguageModeling`. It is not needed, and only has to agree with the model.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase | ProcessorMixin | None = None,
        *,
        model: nn.Module,
        mlm_probability: float = 0.15,
        mask_replace_prob: float = 0.8,
        random_replace_prob: float = 0.1,
        pad_to_multiple_of: int | None = None,
        share_prefixes: bool = False,
        logits_chunk_tokens: int | None = None,
        mlm: bool | None = None,
    ) -> None:
        for name, value in (("pad_to_multiple_of", pad_to_multiple_of), ("logits_chunk_tokens", logits_chunk_tokens)):
            if value is not None and value < 1:
                raise ValueError(f"{name} must be positive, not {value}.")
        usual_objective(read_traits(model))  # refuses a model that has none
        schema = schema_for(prepare(model))
        if mlm is not None and mlm != schema.masks:
            raise ValueError(
                f"mlm={mlm} does not suit a model for {schema.traits.task}. Remove it, or load the other head."
            )
        expect_rows(unwrap(model), schema.traits)
        packer = Packer(
            schema,
            Masker.of(tokenizer, schema),
            MaskingRates(mlm_probability, mask_replace_prob, random_replace_prob),
            pad_to_multiple_of=pad_to_multiple_of,
            chunk_tokens=logits_chunk_tokens,
            share_prefixes=share_prefixes,
        )
        self._set_up(reading := DataOptions.of(PackingOptions(), schema, tokenizer), model, packer)
        if reading.processor is not None and schema.takes_images:
            vars(unwrap(model))[RAW_COLUMNS] = KNOWN

    def _set_up(self, reading: DataOptions, model: nn.Module, packer: Packer) -> None:
        self.tokenizer, self._packer, self.share_prefixes = (
            reading.processor or reading.tokenizer,
            packer,
            packer.share_prefixes,
        )
        self._reading, self._specs = replace(reading, transforms=()), dict[tuple[str, ...], DatasetSpec]()
        self.pad_to_multiple_of, self.logits_chunk_tokens = packer.pad_to_multiple_of, packer.chunk_tokens
        self._model: Callable[[], nn.Module | None] | None = weakref.ref(unwrap(model))  # `model_init` replaces it

    def __call__(self, features: Sequence[Record]) -> Batch:
        if not len(features):
            raise ValueError("The batch is empty. Pass at least one example.")
        features = [self._tokenised(feature, index) for index, feature in enumerate(features)]
        try:
            examples = [self._packer.schema.parse(feature, index) for index, feature in enumerate(features)]
        except ValueError:
            if (schema := self._current_schema()) == self._packer.schema:
                raise
            self._packer.schema = schema  # the vocabulary has grown since the collator was made
            return self(features)
        packer = replace(
            self._packer,
            pad_to_multiple_of=self.pad_to_multiple_of,
            chunk_tokens=self.logits_chunk_tokens,
            share_prefixes=self.share_prefixes,
        )
        return StockBatch(packer.batch(examples))

    def _tokenised(self, record: Record, index: int) -> Record:
        if self._reading.processor is None or not isinstance(record, Mapping) or is_tokenised(record):
            return record
        if (names := tuple(record)) not in self._specs:
            self._specs[names] = DatasetSpec.of(self._reading, record, with_images=True)
        return tokenise_alone(self._specs[names], record, index)

    def __getstate__(self) -> dict[str, object]:
        """A dataloader worker gets the facts about the model, not the model."""
        return vars(self) | {"_model": None, "_packer": replace(self._packer, schema=self._current_schema())}

    def _current_schema(self) -> Schema:
        model = None if self._model is None else self._model()
        return self._packer.schema if model is None else replace(self._packer.schema, traits=read_traits(model))


class StockBatch(Batch):
    """accelerate builds it anew as it moves it to the device, so this also runs when workers collate."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for trainer in _evaluating_trainers():
            if getattr(trainer.prediction_step, "func", None) is not _prediction_step:
                trainer.prediction_step = partial(_prediction_step, trainer.prediction_step, trainer.args)


def _evaluating_trainers() -> list[Trainer]:
    """The nearest on the call stack, from the loop upwards. It may be the stock loop, a copy of it, or a callback's."""
    frame, evaluates = inspect.currentframe(), False
    while frame is not None:
        evaluates |= not _EVALUATING.isdisjoint(frame.f_code.co_names)
        if evaluates and (found := [value for value in list(frame.f_locals.values()) if isinstance(value, Trainer)]):
            return found
        frame = frame.f_back
    return []


def expect_rows(model: PreTrainedModel, traits: Traits) -> None:
    vars(model)[TRAITS] = traits
    if hasattr(model, "generate") and getattr(model.generate, "func", None) is not _generate:
        vars(model)["generate"] = partial(_generate, model.generate, traits)


def _prediction_step(
    step: Callable[..., Any], args: TrainingArguments, model: nn.Module, inputs: Any, *more: Any, **kwargs: Any
) -> Any:
    pack, traits = inputs.get("pack"), vars(unwrap(model)).get(TRAITS)
    if pack is None or traits is None or traits.takes_pack:
        return step(model, inputs, *more, **kwargs)
    generates, device = getattr(args, "predict_with_generate", False), inputs["input_ids"].device
    rows = partial(_padded_batch, pack, traits, device)
    if generates:
        loss, outputs, labels = step(model, rows(left=traits.causal), *more, **kwargs)
    else:
        loss, outputs, labels = step(model, inputs, *more, **kwargs)
        if isinstance(outputs, tuple) and getattr(outputs[-1], "ndim", None) == 0:  # a router's loss, which comes last
            outputs = outputs[:-1] if outputs[2:] else outputs[0]
        outputs = tree_map_only(torch.Tensor, partial(_by_example, pack, traits), outputs)
        if labels is not None and traits.head_kind.labels_per_position:
            labels = rows(left=False)["labels"]
    if "inputs" in args.include_for_metrics:  # the loop reads them from the batch afterwards
        inputs.update(rows(left=generates and traits.causal))
    return loss, outputs, labels


def _generate(generate: Callable[..., Any], traits: Traits, *args: Any, **kwargs: Any) -> Any:
    """As on a padded batch: a causal LM's texts start with their prompts, padded on the left."""
    ids = args[0] if args else kwargs.get("input_ids", kwargs.get("inputs"))
    pack = kwargs.get("pack") or (ids.pack if isinstance(ids, PackedIds) else None)
    if pack is None or not isinstance(ids, torch.Tensor):
        return generate(*args, **kwargs)
    collated = np.concatenate([sequence.input_ids for sequence in pack.sequences])
    if ids.shape != (1, len(collated) + pack.filler) or ids[0, : len(collated)].tolist() != collated.tolist():
        raise ValueError("generate was given a pack's input_ids after they were edited. Give it a padded batch.")
    rows = _padded_batch(pack, traits, ids.device, left=not traits.has_decoder)
    others = {name: value for name, value in kwargs.items() if name not in (*_FLAT, "inputs")}
    rows.pop("labels", None)
    return generate(rows.pop("input_ids"), *args[1:], **rows | others)


def _by_example(pack: Pack, traits: Traits, values: torch.Tensor) -> torch.Tensor:
    """An output with a row per position, or else `values` as they are."""
    outputs = [length for example in pack.examples for length in traits.output_lengths(example)]
    lengths = pack.lengths if traits.pooled else outputs
    if values.shape[:2] != (1, sum(lengths) + pack.filler) or (traits.pooled and values.ndim < 3):
        return values
    return padded(values[0, : sum(lengths)], lengths, traits.head_kind.output_padding)


def _padded_batch(pack: Pack, traits: Traits, device: torch.device, left: bool) -> dict[str, torch.Tensor]:
    def pad(rows: Iterable[np.ndarray | None], value: int) -> torch.Tensor:
        tensors = [torch.tensor(row, dtype=torch.int64) for row in rows]
        filled = pad_sequence(tensors, batch_first=True, padding_value=value, padding_side="left" if left else "right")
        return on_device(filled, device)

    ids, labels = [sequence.input_ids for sequence in pack.sequences], [example.labels for example in pack.examples]
    batch = {"input_ids": pad(ids, padding_id(traits)), "attention_mask": pad(map(np.ones_like, ids), 0)}
    if labels[0] is not None and traits.head_kind.labels_per_position:
        batch["labels"] = pad(labels, IGNORE)
    if traits.sight is not None and pack.pictures:
        batch |= {name: on_device(one, device) for name, one in joined(one.pixels() for one in pack.pictures).items()}
        if traits.sight.types:
            batch[traits.sight.types] = pad(
                (one.types_or(text_type(traits)) for one in pack.sequences), text_type(traits)
            )
    return batch
