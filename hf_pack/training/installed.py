"""What is put in the place of a model's `forward` has to pass for a method, and to copy and pickle with the model."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from hf_pack.model.runner import Runner

_INSTALLED = "_hf_pack_forwards"
STANDS_FOR = "_hf_pack_stands_for"  # on a function that calls one: its class


class Installed:
    def __init__(self, runner: Runner) -> None:
        self.runner, self.__name__ = runner, "forward"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.runner.stock)

    @property
    def __func__(self) -> Callable[..., Any]:
        """This as a function of the model, as a method has one.

        accelerate wraps it for mixed precision and binds the result, which a copy of the model binds to itself. A
        forward without it is captured in a closure, so that the copy would go on calling the original.
        """
        installed = vars(self.runner.model).setdefault(_INSTALLED, [])
        if self not in installed:
            installed.append(self)
        position, signature = installed.index(self), self.__signature__

        def forward(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            return vars(model)[_INSTALLED][position](*args, **kwargs)

        first = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
        vars(forward).update(__signature__=signature.replace(parameters=[first, *signature.parameters.values()]))
        vars(forward)[STANDS_FOR] = type(self)
        return forward

    def named(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """A call's arguments by name, without those that are None."""
        names = list(inspect.signature(type(self.runner.model).forward).parameters)[1:] if args else ()
        return {name: value for name, value in (*zip(names, args, strict=False), *kwargs.items()) if value is not None}
