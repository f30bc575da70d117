"""The tensors of a pack. `pack.py` shows the layout."""

from collections.abc import Iterator
from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from hf_pack.core.example import DECODER, END, IGNORE, START, Example
from hf_pack.core.pack import Pack, positions_of, starts_of
from hf_pack.core.traits import Traits


class Values(list[Any]):
    """A column that makes no tensor. Like a pack, it can be moved with the rest of its batch and stays where it is."""

    def to(self, *args: Any, **kwargs: Any) -> "Values":
        return self

    cuda = cpu = to


def row_tensors(pack: Pack, traits: Traits) -> dict[str, torch.Tensor]:
    def row(values: np.ndarray, filler: int) -> torch.Tensor:
        return torch.from_numpy(np.append(values, np.full(pack.filler, filler)).astype(np.int64, copy=False))[None]

    ids = np.concatenate([sequence.input_ids for sequence in pack.sequences])
    first_position = 0 if traits.position_pad_id is None else traits.position_pad_id + 1
    tensors = {
        "input_ids": row(ids, padding_id(traits)),
        "sequence_id": row(np.repeat(pack.owners, pack.lengths), -1),
        "position_ids": row(_position_ids(ids, pack.lengths, traits.position_pad_id), first_position),
    }
    types = [sequence.token_type_ids for sequence in pack.sequences]
    if any(given is not None for given in types):
        filled = [np.zeros(n) if given is None else given for given, n in zip(types, pack.lengths, strict=True)]
        tensors["token_type_ids"] = row(np.concatenate(filled), 0)
    if traits.spans and pack_labels(pack) is not None:
        tensors["start_positions"], tensors["end_positions"] = torch.from_numpy(span_ends(pack).T.copy())
    elif (labels := pack_labels(pack)) is not None:
        if pack.sequences[0].labels is not None:
            tensors["labels"] = row(labels, IGNORE)
        else:
            tensors["labels"] = torch.from_numpy(labels[None] if pack.examples[0].label is None else labels)
    return tensors


def pack_labels(pack: Pack) -> np.ndarray | None:
    """The examples' own labels, stacked; or their sequences' targets, end to end and without filler."""
    stacked = [example.label for example in pack.examples if example.label is not None]
    parts = [
        [sequence.target_labels for sequence in example.sequences.values() if sequence.labels is not None]
        for example in pack.examples
    ]
    unlabelled = [
        example for example, found in zip(pack.examples, parts, strict=True) if example.label is None and not found
    ]
    if len(unlabelled) == len(pack):
        return None
    if unlabelled:
        raise ValueError(f"Example {unlabelled[0].index} has no labels, while others do. Label all examples or none.")
    if len({label.shape for label in stacked}) > 1:
        raise ValueError("The labels differ in shape from one example to the next. Give each the same shape.")
    return np.stack(stacked) if stacked else np.concatenate([labels for found in parts for labels in found])


def span_ends(pack: Pack) -> np.ndarray:
    """[examples, 2]: where each span starts and ends within its example, or IGNORE."""
    marks = [np.maximum(sequence.target_labels, 0) for sequence in pack.sequences]
    return np.array([[np.append(np.flatnonzero(row & end), IGNORE)[0] for end in (START, END)] for row in marks])


def with_labels(pack: Pack, labels: np.ndarray, traits: Traits) -> Pack:
    """The pack as it would be had it been collated with the `labels` that a script has put in its batch."""
    collated = pack_labels(pack)
    lengths = [length for example in pack.examples for length in traits.output_lengths(example)]
    labels = labels if traits.pooled else labels.reshape(-1)[: sum(lengths)]
    if collated is not None and collated.dtype == labels.dtype and np.array_equal(collated, labels):
        return pack
    if len(labels) != (len(pack) if traits.pooled else sum(lengths)):
        raise ValueError(f"{len(labels)} labels do not fit {pack}. Keep the shape of the batch's labels.")
    pieces: Iterator[np.ndarray] = iter(labels if traits.pooled else np.split(labels, np.cumsum(lengths)[:-1]))

    def relabelled(example: Example) -> Example:
        if traits.pooled:
            return replace(example, label=np.asarray(next(pieces)))
        names = [DECODER] if traits.has_decoder else list(example.sequences)
        edited = {name: replace(example.sequences[name], labels=next(pieces)) for name in names}
        return replace(example, sequences=example.sequences | edited)

    edited = copy(pack)
    fresh = Pack([relabelled(example) for example in pack.examples], weightless=pack.weightless)
    edited.examples, edited.sequences, edited.targets = fresh.examples, fresh.sequences, fresh.targets
    return edited


def column_of(pack: Pack, name: str) -> torch.Tensor | Values:
    """[tokens] for a column with a value per token, [examples, ...] for other numbers, and else a list."""
    aligned = [sequence.columns.get(name) for sequence in pack.sequences]
    if all(values is not None for values in aligned):
        return torch.from_numpy(np.concatenate(aligned))
    if any(values is not None for values in aligned):
        return Values(example.columns.get(name, values) for example, values in zip(pack.examples, aligned, strict=True))
    values = Values(example.columns.get(name) for example in pack.examples)
    try:
        array = np.array([value.tolist() if isinstance(value, torch.Tensor) else value for value in values])
    except ValueError:  # of different lengths
        return values
    if array.dtype.kind not in "biuf":
        return values
    return torch.from_numpy(array.astype(np.float32) if array.dtype.kind == "f" else array)


def padding_id(traits: Traits) -> int:
    """Padding is never attended to and never a target, so a model without a pad token can use any id."""
    return traits.pad_id if traits.pad_id is not None and 0 <= traits.pad_id < (traits.vocab_size or np.inf) else 0


def _position_ids(ids: np.ndarray, lengths: tuple[int, ...], pad_id: int | None) -> np.ndarray:
    if pad_id is None:
        return positions_of(lengths)
    counts = ids != pad_id  # as in RoBERTa, a pad token inside a text sits at `pad_id` and is not counted
    running = np.cumsum(counts)
    before = (running - counts)[starts_of(lengths)]
    return (running - np.repeat(before, lengths)) * counts + pad_id
