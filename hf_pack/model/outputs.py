"""What a packed call returns. Its logits are computed only if somebody reads them."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils import _pytree

from hf_pack.core.example import Task
from hf_pack.core.modes import autocast_dtype
from hf_pack.model.call import Call, Encoded


def pack_logits(call: Call, encoded: Encoded) -> torch.Tensor:
    """[examples, classes], or [1, positions, classes] for the whole row."""
    logits = encoded.logits(encoded.states)
    if encoded.sharded and encoded.anchor is not None and logits.requires_grad:
        logits = logits + 0.0 * encoded.anchor.mean()  # so that FSDP's backward takes one course on every rank
    if call.traits.task is Task.SEQUENCE:
        return logits
    return (F.pad(logits, (0, 0, 0, call.pack.filler)) if call.pack.filler else logits)[None]


class Deferred:
    """A tensor that is computed on first use, in the autocast and gradient modes of the call that promised it."""

    def __init__(self, compute: Callable[[], torch.Tensor], device: torch.device) -> None:
        kind, dtype = device.type if torch.amp.is_autocast_available(device.type) else "cpu", autocast_dtype(device)
        self._mixed, self._grad = dtype is not None, torch.is_grad_enabled()
        self._autocast = torch.autocast(kind, dtype, self._mixed)
        self._compute = compute
        self._value: torch.Tensor | None = None

    def get(self) -> torch.Tensor:
        if self._value is None:
            with self._autocast, torch.set_grad_enabled(self._grad):
                value = self._compute()
                self._value = value.float() if self._mixed else value  # as accelerate would have returned it
        return self._value


class PackOutput(dict[str, Any]):
    """Reads like a transformers `ModelOutput`: by key, by attribute or by position.

    `items()` and `values()` leave deferred logits alone, because accelerate and DDP walk every output through them.
    """

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice):
            return tuple(self[name] for name in list(self)[key])
        value = super().__getitem__(list(self)[key] if isinstance(key, int) else key)
        return value.get() if isinstance(value, Deferred) else value

    def __getattr__(self, name: str) -> Any:
        if name in self or name in ("loss", "logits", "hidden_states", "attentions", "aux_loss"):
            return self.get(name)
        raise AttributeError(name)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def to_tuple(self) -> tuple[Any, ...]:
        return self[:]


_pytree.register_pytree_node(
    PackOutput,
    lambda output: (list(output.values()), list(output)),
    lambda values, names: PackOutput(zip(names, values, strict=True)),
)
