"""Packing a backbone inside a module of one's own."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch

from hf_pack.core.example import Task
from hf_pack.core.pack import Pack, on_device, positions_of, starts_of
from hf_pack.core.row import row_tensors
from hf_pack.model.inspection import unwrap
from hf_pack.model.padding import padded
from hf_pack.model.prepare import runtime_of


@dataclass(frozen=True)
class PackStates:
    """Hidden states of a pack's texts, end to end. `states["src"]` narrows them to one text of each example."""

    last_hidden_state: torch.Tensor  # [tokens, D]
    hidden_states: tuple[torch.Tensor, ...] | None  # every layer's, if asked for
    lengths: tuple[int, ...]
    names: tuple[str, ...]

    def __getitem__(self, name: str) -> "PackStates":
        chosen = np.flatnonzero(np.array(self.names) == name)
        if not len(chosen):
            raise KeyError(f"The examples hold the texts {sorted(set(self.names))}, but none named {name!r}.")
        lengths = np.array(self.lengths)[chosen]
        index = self._index(np.repeat(starts_of(self.lengths)[chosen], lengths) + positions_of(lengths))
        layers = self.hidden_states and tuple(layer.index_select(0, index) for layer in self.hidden_states)
        return PackStates(
            self.last_hidden_state.index_select(0, index), layers, tuple(lengths.tolist()), (name,) * len(chosen)
        )

    def with_states(self, states: torch.Tensor) -> "PackStates":
        """The same texts with other per-token vectors, such as a mix of the layers."""
        return replace(self, last_hidden_state=states, hidden_states=None)

    def split(self) -> tuple[torch.Tensor, ...]:
        """One [length, D] per text."""
        return self.last_hidden_state.split(list(self.lengths))

    def pad(self) -> torch.Tensor:
        """[texts, longest, D], padded with zeros on the right."""
        return padded(self.last_hidden_state, self.lengths, 0.0)

    def pool(self, how: Literal["mean", "first", "last"] = "mean") -> torch.Tensor:
        """[texts, D]"""
        states, lengths = self.last_hidden_state, np.array(self.lengths)
        if how in ("first", "last"):
            return states.index_select(0, self._index(starts_of(lengths) + (lengths - 1) * (how == "last")))
        if how != "mean":
            raise ValueError(f"Pooling is 'mean', 'first' or 'last', not {how!r}.")
        owner = self._index(np.repeat(np.arange(len(lengths)), lengths))
        sums = states.new_zeros((len(lengths), states.shape[-1]), dtype=torch.float32).index_add(
            0, owner, states.float()
        )
        return (sums / self._index(lengths)[:, None]).to(states.dtype)

    def _index(self, values: np.ndarray) -> torch.Tensor:
        return on_device(values, self.last_hidden_state.device)


@torch.compiler.disable
def encode_pack(backbone: Any, pack: Pack, *, output_hidden_states: bool = False) -> PackStates:
    """Runs every text of `pack` through `backbone` in one pass, each as if it were alone.

    Name a parameter of your module's forward `pack`, and the collator and the trainer will pass it. An example holds
    several texts as columns such as `src_input_ids` and `mt_input_ids`.
    """
    model = unwrap(backbone).base_model
    runtime, device = runtime_of(model), next(model.parameters()).device
    texts = Pack(
        [replace(example, labels=None) for example in pack.examples],
        Task.FEATURES,
        filler=pack.filler,
        weightless=pack.weightless,
    )
    row = {name: on_device(tensor, device) for name, tensor in row_tensors(texts, runtime.verified(device)[0]).items()}
    _, encoded = runtime.encode(texts, row, {"output_hidden_states": True} if output_hidden_states else {})
    names = tuple(name for example in pack.examples for name in example.parts or ["input_ids"])
    return PackStates(encoded.states, encoded.layers, pack.lengths, names)
