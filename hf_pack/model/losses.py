"""A pack's loss, on supervised positions only."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from hf_pack.core.example import IGNORE, Task
from hf_pack.core.pack import on_device, starts_of
from hf_pack.core.row import targets_of
from hf_pack.model.call import Call, Encoded
from hf_pack.model.chunked import chunked_loss

CHUNK_LOGITS = {"cpu": 2**23, "other": 2**26}  # entries of one chunk: 32 MiB and 256 MiB in fp32


def default_chunk_tokens(device_type: str, outputs: int | None) -> int:
    return max(64, CHUNK_LOGITS.get(device_type, CHUNK_LOGITS["other"]) // (outputs or 1))


def chunk_tokens(call: Call) -> int:
    return call.pack.chunk_tokens or default_chunk_tokens(call.device.type, call.traits.outputs)


def pack_loss(call: Call, encoded: Encoded, labels: np.ndarray, smoothing: float, items: Any) -> torch.Tensor:
    """The mean over the pack's targets, or their sum over `items` if a stock Trainer has counted those."""
    if call.traits.task is Task.SEQUENCE:
        targets = labels
        _record_problem_type(call.model, targets)
        items = None if items is None else items / targets[0].size  # a stock Trainer counts each label of an example
    else:
        targets = targets_of(call.pack, labels.reshape(-1))
    total, count = _summed_loss(call, encoded, targets, smoothing)
    if items is None:
        return total / max(count, 1)
    return total / on_device(torch.as_tensor(items), total.device).clamp(min=1)


def _record_problem_type(model: Any, labels: np.ndarray) -> None:
    """The stock forward writes this to the config, and pipelines read it there to choose sigmoid or softmax."""
    if getattr(getattr(model, "config", None), "problem_type", "") is None:
        kinds = "single_label_classification", "regression", "multi_label_classification"
        model.config.problem_type = kinds[labels.ndim if labels.dtype.kind == "f" else 0]


def _summed_loss(call: Call, encoded: Encoded, targets: np.ndarray, smoothing: float) -> tuple[torch.Tensor, int]:
    """The loss summed over the pack's targets, and their number. `targets` has one entry per row of logits."""
    whole = call.traits.task is Task.SEQUENCE
    supervised = np.ones(len(targets), dtype=bool) if targets.dtype.kind == "f" else targets != IGNORE
    count, device = int(supervised.sum()), encoded.states.device
    if encoded.own_losses is not None:
        weights = on_device(np.add.reduceat(supervised, starts_of(call.pack.output_lengths), dtype=np.int64), device)
        return (encoded.own_losses.float().where(weights > 0, 0.0) * weights).sum(), count
    if whole:
        total = example_losses(encoded.states, on_device(targets, device), call.traits.problem_type, smoothing).sum()
    else:
        states = encoded.states.index_select(0, on_device(np.flatnonzero(supervised), device))
        wanted = on_device(targets[supervised], device)
        if encoded.head is None or not count:
            total = (
                F.cross_entropy(states.float(), wanted, reduction="sum", label_smoothing=smoothing)
                if count
                else states.float().sum()
            )
        else:
            total = chunked_loss(encoded.head, states, wanted, chunk_tokens(call), smoothing)
    if encoded.anchor is not None and (encoded.sharded or not count):
        total = total + 0.0 * encoded.anchor.float().mean()  # DDP and FSDP wait for the head's backward
    return total if encoded.router_loss is None else total + encoded.router_loss.to(total) * count, count


def example_losses(
    logits: torch.Tensor, labels: torch.Tensor, problem_type: str | None, smoothing: float
) -> torch.Tensor:
    """One loss per example of a sequence-level task, chosen as transformers chooses it."""
    logits = logits.float()
    if not labels.is_floating_point():
        return F.cross_entropy(logits, labels, reduction="none", label_smoothing=smoothing)
    if labels.ndim == 1 or problem_type == "regression":
        return F.mse_loss(logits, labels.view_as(logits).float(), reduction="none").mean(-1)
    return F.binary_cross_entropy_with_logits(logits, labels.float(), reduction="none").mean(-1)
