"""Attributes that are changed for the length of one call.

A model is rewired only while it runs a pack. Afterwards it is the stock model again, so padded batches, `generate`
and saving cannot be affected.
"""

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from copy import copy
from functools import partial
from typing import Any, NamedTuple

from torch import nn

SWITCHES = ("training", "_disable_adapters", "_active_adapter", "scaling")  # PyTorch's and PEFT's
FORWARD_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_ABSENT = object()
_LOCKS: weakref.WeakValueDictionary[int, AbstractContextManager[bool]] = weakref.WeakValueDictionary()
_MAKING_A_LOCK = threading.Lock()
Forward = Callable[..., Any]  # a module's, or what stands in for one


class Patch(NamedTuple):
    target: object
    attribute: str
    value: object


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


def override(module: nn.Module, function: Forward, *arguments: object) -> Patch:
    """Calls of `module` go to `function(module.forward, *arguments, ...)`."""
    return Patch(module, "forward", partial(function, module.forward, *arguments))


def as_they_are(modules: Iterable[nn.Module], names: tuple[str, ...]) -> list[Patch]:
    """Brings back the present value of these attributes, for work that is done later on behalf of this moment."""
    return [
        Patch(module, name, copy(vars(module)[name])) for module in modules for name in names if name in vars(module)
    ]


def as_now(model: nn.Module) -> Callable[[], AbstractContextManager[None]]:
    """For a forward that backward repeats. By then, the caller may have switched adapters or removed a hook."""
    hooks = [name + suffix for name in FORWARD_HOOKS for suffix in ("", "_with_kwargs")]
    settings = as_they_are(model.modules(), (*SWITCHES, *hooks, "gradient_checkpointing"))
    trained = [(parameter, parameter.requires_grad) for parameter in model.parameters()]

    @contextmanager
    def again() -> Iterator[None]:
        with patched(settings), ExitStack() as stack:
            for parameter, flag in trained:
                if parameter.requires_grad != flag:
                    stack.callback(parameter.requires_grad_, not flag)
                    parameter.requires_grad_(flag)
            yield

    return again


def lock_of(model: nn.Module) -> AbstractContextManager[bool]:
    """Held while a model is rewired, so that threads take turns. Models that share a config share the lock."""
    with _MAKING_A_LOCK:
        return _LOCKS.setdefault(id(vars(model).get("config", model)), threading.RLock())
