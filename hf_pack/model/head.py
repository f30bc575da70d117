"""Separating a model's head from its backbone without knowing either.

The model's own forward runs once while the backbone's output is taken aside. To apply the head, that forward runs
again with the backbone replaced by a stub that returns the hidden states we choose. So softcaps, scalings, poolers and
adapters on the head are the model's own.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from hf_pack.model import families
from hf_pack.model.inspection import first_output
from hf_pack.model.inventory import Inventory
from hf_pack.model.patches import SWITCHES, Patch, as_they_are, lock_of, override, patched


class Split:
    def __init__(self, inventory: Inventory, forward: Callable[..., Any]) -> None:
        self.inventory, self._forward = inventory, forward
        model: Any = inventory.model
        self._encoder = model.get_encoder() if getattr(model.config, "is_encoder_decoder", False) else None
        self._outputs: dict[nn.Module, Any] = {}
        self._inside = False
        self._hooks_off: list[Patch] = []

    def encode(self, inputs: dict[str, Any], *, whole_head: bool = False) -> tuple[torch.Tensor, Any]:
        """The hidden states [rows, T, D], and the model's output. Its head sees one position unless `whole_head`."""
        self._outputs.clear()
        with patched(override(part, self._record, part, whole_head) for part in self.inventory.parts):
            output = self._forward(**inputs)
        if not self._outputs:
            raise NotImplementedError("the model has no separate backbone")
        self._keep_head_gathered()
        return self._outputs[self._backbone][0], output

    def head(self, hidden: torch.Tensor, inputs: dict[str, Any]) -> Any:
        """The model's output had its backbone returned `hidden` for `inputs`."""
        outputs = self._outputs | {self._backbone: _with_hidden(self._outputs[self._backbone], hidden)}
        if getattr(outputs[self._backbone], "pooler_output", None) is not None:
            outputs[self._backbone]["pooler_output"] = families.pooled(self._backbone, hidden)
        stubs = [Patch(part, "forward", lambda *_, _output=output, **__: _output) for part, output in outputs.items()]
        with patched(stubs + self._hooks_off):
            return self._forward(**inputs)

    @property
    def sharded(self) -> bool:
        return bool(self._hooks_off)

    @property
    def stubbed(self) -> tuple[nn.Module, ...]:
        """The parts that `head` does not run."""
        return tuple(self._outputs)

    @property
    def beside(self) -> list[nn.Module]:
        """The modules that `head` may run."""
        inventory, parts = self.inventory, self.stubbed

        def outside() -> list[nn.Module]:
            inside = {module for part in parts for module in part.modules()}
            return [module for module in inventory.model.modules() if module not in inside]

        return inventory.cached(("head", parts), outside)

    @property
    def _backbone(self) -> nn.Module:
        return next(reversed(self._outputs))

    def _record(self, forward: Callable[..., Any], part: nn.Module, whole_head: bool, *args: Any, **kwargs: Any) -> Any:
        if self._inside:
            return forward(*args, **kwargs)
        self._inside = True
        try:
            output = self._outputs[part] = forward(*args, **kwargs)
        finally:
            self._inside = False
        return output if whole_head or part is self._encoder else _with_hidden(output, output[0][:, :1])

    def _keep_head_gathered(self) -> None:
        """Under FSDP2, ranks apply the head different numbers of times, so those calls must not communicate."""
        units = self.inventory.shards
        for unit in units:
            if unit in self.beside:
                unit.unshard()
        self._hooks_off = [
            Patch(unit, hooks, {}) for unit in units for hooks in ("_forward_pre_hooks", "_forward_hooks")
        ]


class Head:
    """The model's own head, as a function from hidden states [C, D] to logits [C, V]."""

    def __init__(
        self, split: Split, arguments: Callable[[int], dict[str, Any]], patches: list[Patch], anchor: torch.Tensor
    ) -> None:
        """`anchor` is logits from the model's ordinary call, which the hooks of DDP and FSDP are attached to."""
        self._split, self._arguments, self._anchor = split, arguments, anchor
        self._patches = patches + as_they_are(split.beside, SWITCHES)
        self.sharded, self._learns = split.sharded, torch.is_grad_enabled()

    def __call__(self, hidden: torch.Tensor) -> torch.Tensor:
        learns = self._learns and torch.is_grad_enabled()  # what ran without gradients has none in its head either
        with lock_of(self._split.inventory.model), patched(self._patches), torch.set_grad_enabled(learns):
            return first_output(self._split.head(hidden[None], self._arguments(len(hidden)))).squeeze(0)

    def nothing(self) -> torch.Tensor:
        """A zero whose backward goes through the head."""
        return self._anchor[:0].sum(dtype=torch.float32)

    def parameters(self) -> list[torch.Tensor]:
        return [weight for module in self._split.beside for weight in module._parameters.values() if weight is not None]


def _with_hidden(output: Any, hidden: torch.Tensor) -> Any:
    if isinstance(output, tuple):
        return (hidden, *output[1:])
    output = copy.copy(output)
    output[next(iter(output))] = hidden
    return output
