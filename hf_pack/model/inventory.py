"""What is worked out once from a model's modules, and kept for as long as they stay as they are.

Walking the 2,700 modules of a 32-layer model with LoRA takes longer than a GPU needs for a small pass, and even
checking that none has changed takes a millisecond or two. So an inventory stops at the layers. Each has one of its own,
which is checked when the layer's turn comes, while the GPU is busy with the one before.
"""

from collections.abc import Callable, Hashable, Iterator
from functools import cached_property
from typing import Any, TypeVar

from torch import nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from hf_pack.model.fusing import is_lora

T = TypeVar("T")
_SLOT = "_hf_pack_inventory"


class Inventory:
    def __init__(self, model: nn.Module, name: str = "", root: nn.Module | None = None) -> None:
        self.model, self.name = model, name
        self.root = model if root is None else root
        self.named = list({module: (path, module) for path, module in _walk(model, name, top=True)}.values())
        self.modules = [module for _, module in self.named]
        self._parents = [model, *(module for module in self.modules[1:] if not _is_leaf(module))]
        self._state = self._read_state()
        self._cache: dict[Hashable, Any] = {}
        self._layers: dict[nn.Module, Inventory] = {}

    @cached_property
    def parts(self) -> list[nn.Module]:
        """The transformers models inside this one."""
        return [module for module in self.modules[1:] if isinstance(module, PreTrainedModel)]

    def of_layer(self, layer: nn.Module, name: str) -> "Inventory":
        known = self._layers.get(layer)
        if known is None or not known.is_current():
            known = self._layers[layer] = Inventory(layer, name, self.root)
        return known

    def cached(self, key: Hashable, build: Callable[[], T]) -> T:
        """`build` may depend on the modules, their classes and forwards, and which attributes they have."""
        if key not in self._cache:
            self._cache[key] = build()
        return self._cache[key]

    def is_current(self) -> bool:
        return self._read_state() == self._state

    def _read_state(self) -> tuple[list[object], ...]:
        return (
            [child for parent in self._parents for child in parent._modules.values()],
            [(type(module), type(module).forward, len(module.__dict__)) for module in self.modules],
            [module.__dict__.get("forward") for module in self.modules[1:]],
        )

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A copy of the model starts without one."""
        return type(None), ()


def inventory_of(model: nn.Module) -> Inventory:
    known = vars(model).setdefault(_SLOT, None)
    if known is None or known.model is not model or not known.is_current():
        known = vars(model)[_SLOT] = Inventory(model)
    return known


def forget_inventory(model: nn.Module) -> None:
    vars(model)[_SLOT] = None


def is_layer(module: nn.Module) -> bool:
    return isinstance(module, GradientCheckpointingLayer)


def _is_leaf(module: nn.Module) -> bool:
    """The ten modules inside a LoRA layer are looked at whenever it is called."""
    return is_layer(module) or is_lora(module)


def _walk(module: nn.Module, name: str, top: bool = False) -> Iterator[tuple[str, nn.Module]]:
    yield name, module
    if top or not _is_leaf(module):
        for key, child in module.named_children():
            yield from _walk(child, f"{name}.{key}" if name else key)
