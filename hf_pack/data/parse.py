"""The fields of a tokenised record as checked arrays. Every complaint about an example's contents is worded here."""

from collections.abc import Iterable

import numpy as np
import torch

from hf_pack.core.example import IGNORE, TokenSequence
from hf_pack.core.pictures import NO_SIGHT
from hf_pack.core.traits import Traits
from hf_pack.data.records import Record

TARGET_MASKS = ("completion_mask", "assistant_masks")
PER_TOKEN = ("attention_mask", "token_type_ids", "special_tokens_mask", *TARGET_MASKS)
LABELS = ("labels", "label", "label_ids")
PART_SUFFIX = "_input_ids"
# For each sequence of a chat: the tokens that it begins with of the one before, and the tokens that input_ids add.
TURNS = "hf_pack_turns"
SHOWN = "hf_pack_images"  # of a raw record, beside its tokens
_MEDIA = "hf_pack packs text and images only. Use the stock Trainer for {}"
_IMAGES = f"this model cannot be trained on images. {NO_SIGHT} Or set unused_columns"
_PREFERENCE = (
    "preference pairs need a pairwise loss. PackingTrainer has one for a causal LM or a scoring head: set objective, "
    "and give it pairs only. Or keep only the chosen replies"
)
_DERIVED = "hf_pack derives it for each example. Remove the column"
UNPACKABLE = {
    **dict.fromkeys(["pixel_values", "image", "images"], _IMAGES),
    **dict.fromkeys(["video", "videos", "pixel_values_videos"], _MEDIA.format("video")),
    **dict.fromkeys(["audio", "audios", "input_features", "input_values"], _MEDIA.format("audio")),
    **dict.fromkeys(["chosen", "rejected", "chosen_input_ids", "rejected_input_ids", "rejected_ids"], _PREFERENCE),
    **dict.fromkeys(["position_ids", "decoder_input_ids", "shift_labels"], _DERIVED),
    "inputs_embeds": "a pack is made of token ids. Pass input_ids instead",
    "seq_lengths": "these rows are already packed. Pass the examples one per row",
}


def is_tokenised(columns: Iterable[str]) -> bool:
    return any(name in ("input_ids", "chosen_ids") or name.endswith(PART_SUFFIX) for name in columns)


def refuse_unpackable(columns: Iterable[str], uncarried: tuple[str, ...] = ()) -> None:
    for name in columns:
        if name in uncarried and name not in UNPACKABLE:
            raise ValueError(f"The model reads the column {name!r}, which a pack cannot carry. Use the stock Trainer.")
        if name in UNPACKABLE:
            raise ValueError(f"The column {name!r} cannot be packed: {UNPACKABLE[name]}.")


def parse_sequence(
    fields: Record, prefix: str, traits: Traits, *, labelled: bool, per_token: Iterable[str] = ()
) -> TokenSequence:
    """From the fields whose names start with `prefix`. Drops any padding, and folds target masks into the labels."""
    ids = _token_ids(fields, prefix + "input_ids", traits)
    if (types := traits.sight and traits.sight.types) == "mm_token_type_ids":
        fields = {
            name.replace("mm_token_type", "token_type"): fields[name]
            for name in fields
            if name != f"{prefix}token_type_ids"
        }
    given = {
        name: _aligned(fields[prefix + name], prefix + name, len(ids)) for name in PER_TOKEN if prefix + name in fields
    }
    masks = [given[name] for name in TARGET_MASKS if name in given]
    sequence = TokenSequence(
        ids,
        _token_labels(
            ids, given_labels(fields, prefix), masks, traits=traits, raw=SHOWN in fields, seen="pixel_values" in fields
        )
        if labelled
        else None,
        given.get("token_type_ids") if traits.token_types or types else None,
        given.get("special_tokens_mask"),
        {name: values for name in per_token if (values := per_token_values(fields.get(name), len(ids))) is not None},
        causal=labelled and traits.causal,
    )
    mask = given.get("attention_mask")
    if mask is not None and not mask.any():
        raise ValueError("attention_mask is all zeros, so the example is empty. Remove it from the dataset.")
    if mask is None or mask.all():
        return sequence
    kept = mask != 0
    if sequence.causal and given_labels(fields, prefix) is not None:
        # `ids != pad` hides a closing EOS that is also the pad token. It is predicted from a real token all the same.
        end = np.flatnonzero(kept)[-1] + 1
        kept[end : end + 1] = np.flatnonzero(sequence.target_labels[end:] != IGNORE).tolist() == [0]
    return sequence.take(kept)


def decoder_labels(given: object, traits: Traits) -> np.ndarray:
    labels = _integers(given, "labels")
    if not len(labels):
        raise ValueError("labels is empty. Give the target's token ids, or remove the example.")
    _check_classes(labels, traits)
    return labels[: np.flatnonzero(labels != IGNORE).max(initial=0) + 1]


def example_label(given: object, traits: Traits) -> np.ndarray:
    """A class as an integer scalar; a score as a float scalar; several labels or scores as a float vector."""
    label = as_array(given, "label")
    if not np.isfinite(label).all():
        raise ValueError(f"its label is {label}. Remove examples that have no label.")
    if label.size == 1 and traits.outputs == 1:
        return label.astype(np.float32).reshape(())
    if label.shape == (traits.outputs,) and traits.problem_type != "single_label_classification":
        return label.astype(np.float32)
    if label.size != 1 or traits.label_per_output:
        raise ValueError(
            f"its label has shape {label.shape}, but the model has {traits.outputs} outputs. Give one class index, or "
            "one value per output for multi-label and regression."
        )
    if label != np.round(label):
        raise ValueError(f"its label {label} is no class index. For regression, load the model with num_labels=1.")
    _check_classes(label, traits)
    return label.astype(np.int64).reshape(())


def given_labels(fields: Record, prefix: str = "") -> object:
    return next((fields[prefix + name] for name in LABELS if prefix + name in fields), None)


def parse_weight(value: object, name: str) -> float:
    if value is None or isinstance(value, str):
        raise ValueError(f"its weight, {name!r}, is {value!r}. Give every example a number; 1 is the usual weight.")
    weight = as_array(value, name)
    if weight.size != 1 or not 0 <= weight.item() < np.inf:
        raise ValueError(f"its weight, {name!r}, is {value}. A weight is one number that is not negative.")
    return float(weight.item())


def per_token_values(value: object, length: int) -> np.ndarray | None:
    """None unless these are numbers, and one for each token."""
    try:
        array = as_array(value, "")
    except ValueError:
        return None
    array = array[0] if array.shape[:2] == (1, length) and length > 1 else array
    return array if array.shape[:1] == (length,) else None


def outside_the_head(labels: np.ndarray, traits: Traits) -> np.ndarray:
    return (labels != IGNORE) & ((labels < 0) | (labels >= (traits.outputs or np.inf)))


def as_array(value: object, name: str) -> np.ndarray:
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu()
        value = value.float() if value.is_floating_point() else value
    array = np.asarray(value)
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold numbers, but holds {str(value)[:60]!r}. Convert it to ids first.")
    return array.astype(np.float32 if array.dtype.kind == "f" else np.int64, copy=False)


def _integers(value: object, name: str) -> np.ndarray:
    array = as_array(value, name)
    if array.ndim == 2 and len(array) == 1:  # as `tokenizer(text, return_tensors="pt")` gives it
        array = array[0]
    if array.ndim != 1:
        raise ValueError(f"{name} has shape {array.shape}, but must hold one value per token.")
    if array.dtype.kind == "f" and not np.array_equal(array, np.round(array)):
        raise ValueError(f"{name} holds fractions or missing values. It must hold integers.")
    return array.astype(np.int64, copy=False)


def _token_ids(fields: Record, name: str, traits: Traits) -> np.ndarray:
    if name not in fields:
        raise ValueError(
            f"it has no {name}, only {sorted(fields)}. Tokenise it, or give the raw data to PackingTrainer. "
            "If a stock Trainer removed the column, set remove_unused_columns=False."
        )
    ids = _integers(fields[name], name)
    if not len(ids):
        raise ValueError(f"{name} is empty. Remove empty examples from the dataset.")
    words = ids if traits.sight is None else np.where(ids == traits.sight.token, 0, ids)
    if words.min() < 0 or (traits.vocab_size and words.max() >= traits.vocab_size):
        raise ValueError(
            f"token id {words.min() if words.min() < 0 else words.max()} is outside the model's vocabulary of "
            f"{traits.vocab_size}. Use the model's own tokenizer, or call model.resize_token_embeddings after adding "
            "tokens."
        )
    return ids


def _aligned(value: object, name: str, length: int) -> np.ndarray:
    array = _integers(value, name)
    if len(array) != length:
        raise ValueError(f"{name} has length {len(array)} but input_ids has length {length}. Give one per token.")
    return array


def _check_classes(labels: np.ndarray, traits: Traits) -> None:
    if (wrong := labels[outside_the_head(labels, traits)]).size:
        if traits.classifies:
            outputs = "classes. Load it with a larger num_labels"
        else:
            outputs = "vocabulary entries. Use its tokenizer"
        raise ValueError(
            f"label {wrong.flat[0]} is outside the model's {traits.outputs} {outputs}, and write {IGNORE} where there "
            "is no target."
        )


def _token_labels(
    ids: np.ndarray, given: object, masks: list[np.ndarray], *, traits: Traits, raw: bool, seen: bool
) -> np.ndarray | None:
    if given is None and not traits.causal:
        return None
    labels = ids if given is None else _aligned(given, "labels", len(ids))
    if traits.sight is not None and (raw or (given is None and seen)):  # a placeholder is never generated
        labels = np.where(ids == traits.sight.token, IGNORE, labels)
    for mask in masks:
        labels = np.where(mask != 0, labels, IGNORE)
    _check_classes(labels, traits)
    return labels
