"""The tensors of a pack. `pack.py` shows the layout."""

import numpy as np
import torch

from hf_pack.core.example import IGNORE, Example, Task, Traits
from hf_pack.core.pack import Pack, positions_of, starts_of


def row_tensors(pack: Pack, traits: Traits) -> dict[str, torch.Tensor]:
    def row(values: np.ndarray, filler: int) -> torch.Tensor:
        return torch.from_numpy(np.append(values, np.full(pack.filler, filler)).astype(np.int64, copy=False))[None]

    examples = pack.examples
    ids = np.concatenate([example.input_ids for example in examples])
    lengths = [len(example.input_ids) for example in examples]
    first_position = 0 if traits.position_pad_id is None else traits.position_pad_id + 1
    tensors = {
        "input_ids": row(ids, padding_id(traits)),
        "sequence_id": row(np.repeat(np.arange(len(examples)), lengths), -1),
        "position_ids": row(_position_ids(ids, pack.lengths, traits.position_pad_id), first_position),
    }
    if any(example.token_type_ids is not None for example in examples):
        types = [np.zeros_like(e.input_ids) if e.token_type_ids is None else e.token_type_ids for e in examples]
        tensors["token_type_ids"] = row(np.concatenate(types), 0)
    if (labels := pack_labels(pack)) is not None:
        if pack.task.labels_every_token:
            tensors["labels"] = row(labels, IGNORE)
        else:
            tensors["labels"] = torch.from_numpy(labels[None] if pack.task is Task.SEQ2SEQ else labels)
    return tensors


def pack_labels(pack: Pack) -> np.ndarray | None:
    """Stacked for whole-example tasks, otherwise end to end and without filler."""
    labels = [example.labels for example in pack.examples if example.labels is not None]
    if not labels:
        return None
    if len(labels) < len(pack):
        index = next(example.index for example in pack.examples if example.labels is None)
        raise ValueError(f"Example {index} has no labels, while others do. Label all examples or none.")
    if pack.task.labels_whole_example:
        if len({label.shape for label in labels}) > 1:
            raise ValueError("The labels differ in shape from one example to the next. Give each the same shape.")
        return np.stack(labels)
    flat = np.concatenate(labels)
    if pack.task is Task.CAUSAL:
        flat[starts_of(pack.lengths)] = IGNORE
    return flat


def targets_of(pack: Pack, labels: np.ndarray) -> np.ndarray:
    """What each position's logits should predict. In a causal pack, an example's last position predicts nothing."""
    targets = labels[: sum(pack.output_lengths)]
    if pack.task is Task.CAUSAL:
        targets = np.roll(targets, -1)
        targets[np.cumsum(pack.lengths) - 1] = IGNORE
    return targets


def targets_of_example(example: Example, task: Task) -> np.ndarray:
    assert example.labels is not None
    return targets_of(Pack([example], task), example.labels)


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
