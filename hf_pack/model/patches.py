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
            attributes = target.__dict__
            saved.append((attributes, attribute, attributes.get(attribute, _ABSENT)))
            attributes[attribute] = value
        yield
    finally:
        for attributes, attribute, previous in reversed(saved):
            if previous is _ABSENT:
                attributes.pop(attribute, None)
            else:
                attributes[attribute] = previous
