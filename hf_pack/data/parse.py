"""One tokenised record in, one checked `Example` out. Every complaint about an example's contents is worded here."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from hf_pack.core.example import IGNORE, Example, Task, Traits

TARGET_MASKS = ("completion_mask", "assistant_masks")
PER_TOKEN = ("attention_mask", "token_type_ids", "special_tokens_mask", *TARGET_MASKS)
LABELS = ("labels", "label", "label_ids")
PART_SUFFIX = "_input_ids"

_MEDIA = "hf_pack packs text only. Use the stock Trainer for images, video and audio"
_PREFERENCE = "preference pairs need a pairwise loss. Use a DPO or reward trainer, or keep only the chosen replies"
_DERIVED = "hf_pack derives it for each example. Remove the column"
UNPACKABLE = {
    **dict.fromkeys(["pixel_values", "pixel_values_videos", "input_features", "input_values"], _MEDIA),
    **dict.fromkeys(["image", "images", "video", "videos", "audio"], _MEDIA),
    **dict.fromkeys(["chosen", "rejected", "chosen_input_ids", "rejected_input_ids", "rejected_ids"], _PREFERENCE),
    **dict.fromkeys(["position_ids", "decoder_input_ids", "shift_labels"], _DERIVED),
    "inputs_embeds": "a pack is made of token ids. Pass input_ids instead",
    "seq_lengths": "these rows are already packed. Pass the examples one per row",
}


def refuse_unpackable(columns: Any, uncarried: tuple[str, ...] = ()) -> None:
    for name in columns:
        if name in uncarried and name not in UNPACKABLE:
            raise ValueError(f"The model reads the column {name!r}, which a pack cannot carry. Use the stock Trainer.")
        if name in UNPACKABLE:
            raise ValueError(f"The column {name!r} cannot be packed: {UNPACKABLE[name]}.")


def is_tokenised(columns: Any) -> bool:
    return any(name == "input_ids" or name.endswith(PART_SUFFIX) for name in columns)


def used_columns(columns: Any, traits: Traits) -> list[str]:
    known = {"input_ids", *PER_TOKEN, *LABELS, *traits.arguments}
    custom = traits.task is Task.CUSTOM
    return [name for name in columns if name in known or (custom and name.endswith(("_input_ids", "_attention_mask")))]


def parse_example(record: Mapping[str, Any] | Example, index: int, traits: Traits) -> Example:
    """Takes lists, arrays or tensors, drops any padding, and folds target masks into the labels."""
    if isinstance(record, Example):
        return record
    try:
        if not isinstance(record, Mapping):
            raise ValueError(f"it is a {type(record).__name__}. Pass a dict such as {{'input_ids': [...]}}.")
        fields = {name: value for name, value in record.items() if value is not None}
        refuse_unpackable(fields, traits.uncarried)
        if traits.task is Task.CUSTOM:
            return _parse_custom(fields, index, traits)
        return _parse_single(fields, index, traits)
    except ValueError as error:
        raise ValueError(f"Example {index}: {error}") from None


def _parse_single(fields: dict[str, Any], index: int, traits: Traits) -> Example:
    ids = _token_ids(fields, "input_ids", traits)
    columns = {name: _aligned(fields[name], name, len(ids)) for name in PER_TOKEN if name in fields}
    keep = _unpadded(columns.get("attention_mask"))
    labels = next((fields[name] for name in LABELS if name in fields), None)
    if traits.task.labels_every_token:
        labels = _token_labels(ids, labels, [columns[name] for name in TARGET_MASKS if name in columns], traits)
        labels = None if labels is None else labels[keep]
    elif labels is not None:
        labels = _decoder_labels(labels, traits) if traits.task is Task.SEQ2SEQ else _example_label(labels, traits)
    types, special = columns.get("token_type_ids"), columns.get("special_tokens_mask")
    return Example(
        ids[keep],
        labels,
        token_type_ids=types[keep] if types is not None and traits.token_types else None,
        special_tokens_mask=None if special is None else special[keep],
        index=index,
    )


def _parse_custom(fields: dict[str, Any], index: int, traits: Traits) -> Example:
    texts = {}
    for column in [name for name in fields if is_tokenised([name])] or ["input_ids"]:
        ids, mask_column = _token_ids(fields, column, traits), column.replace("input_ids", "attention_mask")
        mask = _aligned(fields[mask_column], mask_column, len(ids)) if mask_column in fields else None
        texts[column.removesuffix(PART_SUFFIX)] = ids[_unpadded(mask)]
    types = None
    if "token_type_ids" in fields and traits.token_types and list(texts) == ["input_ids"]:
        types = _aligned(fields["token_type_ids"], "token_type_ids", len(ids))[_unpadded(mask)]
    labels = next((_array(fields[name], name) for name in LABELS if name in fields), None)
    taken = {"input_ids", "pack", *PER_TOKEN, *LABELS}
    return Example(
        np.concatenate(list(texts.values())),
        labels,
        token_type_ids=types,
        parts={name: len(ids) for name, ids in texts.items()},
        extras={name: fields[name] for name in traits.arguments if name in fields and name not in taken},
        index=index,
    )


def _array(value: Any, name: str) -> np.ndarray:
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu()
        value = value.float() if value.is_floating_point() else value
    array = np.asarray(value)
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold numbers, but holds {str(value)[:60]!r}. Convert it to ids first.")
    return array.astype(np.float32 if array.dtype.kind == "f" else np.int64, copy=False)


def _integers(value: Any, name: str) -> np.ndarray:
    array = _array(value, name)
    if array.ndim == 2 and len(array) == 1:  # as `tokenizer(text, return_tensors="pt")` gives it
        array = array[0]
    if array.ndim != 1:
        raise ValueError(f"{name} has shape {array.shape}, but must hold one value per token.")
    if array.dtype.kind == "f" and not np.array_equal(array, np.round(array)):
        raise ValueError(f"{name} holds fractions or missing values. It must hold integers.")
    return array.astype(np.int64, copy=False)


def _token_ids(fields: dict[str, Any], name: str, traits: Traits) -> np.ndarray:
    if name not in fields:
        raise ValueError(
            f"it has no {name}, only {sorted(fields)}. Tokenise it, or give the raw data to PackingTrainer. "
            "If a stock Trainer removed the column, set remove_unused_columns=False."
        )
    ids = _integers(fields[name], name)
    if not len(ids):
        raise ValueError(f"{name} is empty. Remove empty examples from the dataset.")
    if ids.min() < 0 or (traits.vocab_size and ids.max() >= traits.vocab_size):
        raise ValueError(
            f"token id {ids.min() if ids.min() < 0 else ids.max()} is outside the model's vocabulary of "
            f"{traits.vocab_size}. Use the model's own tokenizer, or call model.resize_token_embeddings after adding "
            "tokens."
        )
    return ids


def _aligned(value: Any, name: str, length: int) -> np.ndarray:
    array = _integers(value, name)
    if len(array) != length:
        raise ValueError(f"{name} has length {len(array)} but input_ids has length {length}. Give one per token.")
    return array


def _unpadded(attention_mask: np.ndarray | None) -> slice | np.ndarray:
    if attention_mask is None or attention_mask.all():
        return slice(None)
    if not attention_mask.any():
        raise ValueError("attention_mask is all zeros, so the example is empty. Remove it from the dataset.")
    return attention_mask != 0


def _check_classes(labels: np.ndarray, traits: Traits) -> None:
    wrong = labels[(labels != IGNORE) & ((labels < 0) | (labels >= (traits.outputs or np.inf)))]
    if wrong.size:
        classifies = traits.task in (Task.TOKENS, Task.SEQUENCE)
        raise ValueError(
            f"label {wrong.flat[0]} is outside the model's {traits.outputs} "
            + ("classes. Load it with a larger num_labels" if classifies else "vocabulary entries. Use its tokenizer")
            + f", and write {IGNORE} where there is no target."
        )


def _token_labels(ids: np.ndarray, given: Any, masks: list[np.ndarray], traits: Traits) -> np.ndarray | None:
    if given is None and traits.task is not Task.CAUSAL:
        return None
    labels = ids if given is None else _aligned(given, "labels", len(ids))
    for mask in masks:
        labels = np.where(mask != 0, labels, IGNORE)
    _check_classes(labels, traits)
    return labels


def _decoder_labels(given: Any, traits: Traits) -> np.ndarray:
    labels = _integers(given, "labels")
    if not len(labels):
        raise ValueError("labels is empty. Give the target's token ids, or remove the example.")
    _check_classes(labels, traits)
    return labels[: np.flatnonzero(labels != IGNORE).max(initial=0) + 1]


def _example_label(given: Any, traits: Traits) -> np.ndarray:
    """A class as an integer scalar; a score as a float scalar; several labels or scores as a float vector."""
    label = _array(given, "label")
    if not np.isfinite(label).all():
        raise ValueError(f"its label is {label}. Remove examples that have no label.")
    if label.size == 1 and traits.outputs == 1:
        return label.astype(np.float32).reshape(())
    if label.shape == (traits.outputs,) and traits.problem_type != "single_label_classification":
        return label.astype(np.float32)
    if label.size != 1 or traits.problem_type in ("regression", "multi_label_classification"):
        raise ValueError(
            f"its label has shape {label.shape}, but the model has {traits.outputs} outputs. Give one class index, or "
            "one value per output for multi-label and regression."
        )
    if label != np.round(label):
        raise ValueError(f"its label {label} is no class index. For regression, load the model with num_labels=1.")
    _check_classes(label, traits)
    return label.astype(np.int64).reshape(())
