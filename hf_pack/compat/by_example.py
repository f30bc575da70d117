"""One row per example, where a stock Trainer or `generate` would take a pack for one example.

A stock Trainer tells a collator nothing of what a batch is for, and its `compute_loss` has to see the same flat layout
in evaluation as in training. So a batch finds the evaluation loop that fetches it, and has that trainer's
`prediction_step` hand out rows.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_map_only
from transformers import PreTrainedModel, Trainer, TrainingArguments

from hf_pack.core.example import IGNORE
from hf_pack.core.pack import Batch, Pack, PackedIds, on_device
from hf_pack.core.row import padding_id
from hf_pack.core.traits import Traits
from hf_pack.model.inspection import unwrap
from hf_pack.model.padding import padded

TRAITS = "_hf_pack_traits"
_FLAT = ("pack", "input_ids", "attention_mask", "token_type_ids", "position_ids", "sequence_id", "labels")


class StockBatch(Batch):
    """accelerate builds it anew as it moves it to the device, so this also runs when workers collate."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        frame = inspect.currentframe()
        while frame is not None and frame.f_code is not Trainer.evaluation_loop.__code__:
            frame = frame.f_back
        trainer = None if frame is None else frame.f_locals["self"]
        if trainer is not None and getattr(trainer.prediction_step, "func", None) is not _prediction_step:
            trainer.prediction_step = partial(_prediction_step, trainer.prediction_step, trainer.args)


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
        outputs = tree_map_only(torch.Tensor, partial(_by_example, pack, traits), outputs)
        if labels is not None and not (traits.pooled or traits.spans):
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
    return generate(rows["input_ids"], *args[1:], attention_mask=rows["attention_mask"], **others)


def _by_example(pack: Pack, traits: Traits, values: torch.Tensor) -> torch.Tensor:
    """An output with a row per position, or else `values` as they are."""
    outputs = [length for example in pack.examples for length in traits.output_lengths(example)]
    lengths = pack.lengths if traits.pooled else outputs
    if values.shape[:2] != (1, sum(lengths) + pack.filler) or (traits.pooled and values.ndim < 3):
        return values
    return padded(values[0, : sum(lengths)], lengths, IGNORE if traits.spans else 0.0)


def _padded_batch(pack: Pack, traits: Traits, device: torch.device, left: bool) -> dict[str, torch.Tensor]:
    def pad(rows: Sequence[Any], value: int) -> torch.Tensor:
        longest = max(map(len, rows))
        gaps = [longest - len(row) for row in rows]
        filled = [
            np.pad(row, (gap, 0) if left else (0, gap), constant_values=value)
            for row, gap in zip(rows, gaps, strict=True)
        ]
        return on_device(np.stack(filled), device)

    ids, labels = [sequence.input_ids for sequence in pack.sequences], [example.labels for example in pack.examples]
    batch = {"input_ids": pad(ids, padding_id(traits)), "attention_mask": pad(list(map(np.ones_like, ids)), 0)}
    return batch if labels[0] is None or traits.pooled or traits.spans else batch | {"labels": pad(labels, IGNORE)}
