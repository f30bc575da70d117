"""What is worked out once from a model's modules, and kept for as long as they stay as they are.

Walking the 2,700 modules of a 32-layer model with LoRA takes longer than a GPU needs for a small pass. Checking that
nothing has changed since the last walk takes a fiftieth of that, because every loop of the check runs in C.
"""

from collections.abc import Callable, Hashable
from itertools import chain, repeat
from operator import itemgetter
from typing import Any, TypeVar

from torch import nn
from torch.distributed.fsdp import FSDPModule
from transformers import PreTrainedModel

T = TypeVar("T")
_SLOT = "_hf_pack_inventory"


class Inventory:
    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.named = list(model.named_modules())
        self.modules = [module for _, module in self.named]
        self.parts = [module for module in self.modules[1:] if isinstance(module, PreTrainedModel)]
        self.shards = [module for module in self.modules if isinstance(module, FSDPModule)]
        self._attributes = list(map(vars, self.modules))
        self._kinds = list(set(map(type, self.modules)))
        self._state = self._read_state()
        self._cache: dict[Hashable, Any] = {}

    def cached(self, key: Hashable, build: Callable[[], T]) -> T:
        """`build` may depend on the modules, their classes and forwards, and which attributes they have."""
        if key not in self._cache:
            self._cache[key] = build()
        return self._cache[key]

    def is_current(self) -> bool:
        return self._read_state() == self._state

    def _read_state(self) -> list[list[Any]]:
        attributes = self._attributes
        return [
            list(chain.from_iterable(map(dict.values, filter(None, map(itemgetter("_modules"), attributes))))),
            list(map(type, self.modules)),
            list(map(len, attributes)),
            list(map(dict.get, attributes, repeat("forward"))),
            [kind.forward for kind in self._kinds],
        ]

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model starts without one."""
        return type(None), ()


def inventory_of(model: nn.Module) -> Inventory:
    known = vars(model).setdefault(_SLOT, None)
    if known is None or known.model is not model or not known.is_current():
        known = vars(model)[_SLOT] = Inventory(model)
    return known


def forget_inventory(model: nn.Module) -> None:
    vars(model)[_SLOT] = None


def is_sharded(model: nn.Module) -> bool:
    return bool(inventory_of(model).shards)
