"""What a packed call returns. Its logits are computed only if somebody reads them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import is_fake
from torch.utils import _pytree

from hf_pack.core.modes import autocast_dtype
from hf_pack.model.head import Head
from hf_pack.model.states import States

SAMPLED_WEIGHTS = 1021


def pack_logits(states: States) -> torch.Tensor:
    """[examples, classes], or [1, positions, classes] for the whole row."""
    logits, filler = states.logits(), states.pack.filler
    if states.head is not None and states.head.sharded and logits.requires_grad:
        logits = logits + states.head.nothing().to(logits)  # so that FSDP's backward takes one course on every rank
    if states.traits.pooled:
        return logits[:, 0] if states.traits.scalar else logits
    return (F.pad(logits, (0, 0, 0, filler)) if filler else logits)[None]


class Deferred:
    """A tensor that is computed on first use, in the modes and with the weights of the call that promised it."""

    def __init__(self, compute: Callable[[], torch.Tensor], hidden: torch.Tensor, head: Head | None) -> None:
        device = hidden.device
        kind, dtype = device.type if torch.amp.is_autocast_available(device.type) else "cpu", autocast_dtype(device)
        self._mixed, self._grad = dtype is not None, torch.is_grad_enabled()
        self._autocast = torch.autocast(kind, dtype, self._mixed)
        self._compute = compute
        self._value: torch.Tensor | None = None
        self._weights = [] if head is None or head.sharded else head.parameters()
        self._versions, self._learned = self._read_versions(), list[bool]()
        # Fused optimizers and edits through `.data` leave the version alone. On a GPU, comparing samples makes
        # the host wait, so it is done only once backward has run.
        self._samples = [(weight, _sample(weight).clone()) for weight in self._weights if weight.requires_grad]
        if self._samples and hidden.requires_grad:
            hidden.register_hook(partial(_note, self._learned))

    def get(self) -> torch.Tensor:
        if self._value is None:
            self._refuse_other_weights()
            with self._autocast, torch.set_grad_enabled(self._grad):
                value = self._compute()
                self._value = value.float() if self._mixed else value  # as accelerate would have returned it
        return self._value

    def __getattr__(self, name: str) -> Any:
        """For a script that walks the output's items. accelerate does too, and converts whatever has a `dtype`."""
        if name.startswith("_") or name == "dtype" or not hasattr(torch.Tensor, name):
            raise AttributeError(name)
        return getattr(self.get(), name)

    def _read_versions(self) -> list[tuple[int, bool]]:
        return [(0 if weight.is_inference() else weight._version, weight.requires_grad) for weight in self._weights]

    def _refuse_other_weights(self) -> None:
        samples = [pair for pair in self._samples if self._learned or (pair[0].is_cpu and not is_fake(pair[0]))]
        stepped = any(not torch.equal(_sample(weight), sample) for weight, sample in samples)
        if stepped or self._read_versions() != self._versions:
            raise RuntimeError(
                "These logits were not computed with the loss, because nobody had asked for them, and the head's "
                "weights have changed since. Read output.logits before optimizer.step()."
            )


def _note(learned: list[bool], _: torch.Tensor) -> None:
    learned.append(True)


def _sample(weight: torch.Tensor) -> torch.Tensor:
    return weight.detach().flatten()[:: weight.numel() // SAMPLED_WEIGHTS | 1]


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
        if name in self or name in (
            "loss",
            "logits",
            "hidden_states",
            "attentions",
            "aux_loss",
            "cache",
            "past_key_values",
        ):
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
