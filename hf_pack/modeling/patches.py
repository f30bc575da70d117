"""Attributes that are changed for the length of one call.

A model is rewired only while it runs a pack. Afterwards it is the stock model again, so padded batches, `generate`
and saving cannot be affected.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from torch import nn

_ABSENT = object()
_CHECKPOINT_FUNCTIONS = ("_gradient_checkpointing_func", "checkpoint_fn")  # transformers' and torch's


class Patch(NamedTuple):
    target: Any
    attribute: str
    value: Any


def override(module: nn.Module, function: Callable[..., Any], *arguments: Any) -> Patch:
    """Calls of `module` go to `function(module.forward, *arguments, ...)`."""
    return Patch(module, "forward", partial(function, module.forward, *arguments))


@contextmanager
def patched(patches: Iterable[Patch]) -> Iterator[None]:
    saved = []
    try:
        for target, attribute, value in patches:
            saved.append((vars(target), attribute, vars(target).get(attribute, _ABSENT)))
            vars(target)[attribute] = value
        yield
    finally:
        for attributes, attribute, previous in reversed(saved):
            if previous is _ABSENT:
                attributes.pop(attribute, None)
            else:
                attributes[attribute] = previous


def surviving_checkpoints(modules: Iterable[nn.Module], patches: list[Patch]) -> list[Patch]:
    """`patches`, and more that bind them to each checkpointed call, which backward repeats after they are undone."""
    return patches + [
        Patch(module, name, partial(_checkpoint, vars(module)[name], module, patches))
        for module in modules
        for name in _CHECKPOINT_FUNCTIONS
        if name in vars(module)
    ]


def _checkpoint(
    checkpoint: Callable[..., Any], owner: nn.Module, patches: list[Patch], function: Any, *args: Any, **kwargs: Any
) -> Any:
    inside = set(owner.modules())
    needed = [patch for patch in patches if not isinstance(patch.target, nn.Module) or patch.target in inside]

    def rewired(*args: Any, **kwargs: Any) -> Any:
        with patched(needed):
            return function(*args, **kwargs)

    return checkpoint(rewired, *args, **kwargs)
