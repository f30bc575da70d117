"""A rung of the ladder, applied to the layers for one pass. Afterwards the model is as it was."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import wraps
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from hf_pack.core.ladder import Rung
from hf_pack.fused.tiles import in_tiles
from hf_pack.model import families
from hf_pack.model.inventory import inventory_of, is_layer
from hf_pack.model.offload import saving_on_host
from hf_pack.model.patches import Patch, as_now, has_foreign_hooks, is_library_code, lock_of, patched

FLAG = "gradient_checkpointing"  # transformers' own, on each layer
Context = Callable[[], AbstractContextManager[Any]]


class Saving(NamedTuple):
    """A layer's part in a rung."""

    recomputed: bool
    offloaded: bool
    tiled: bool


def layers_of(model: nn.Module) -> list[nn.Module]:
    """Those that read text, if transformers says that they can be recomputed."""
    named = inventory_of(model).named if getattr(model, "supports_gradient_checkpointing", False) else []
    return [module for name, module in named if is_layer(module) and not families.is_for_media(name)]


def learning_layers(model: nn.Module) -> list[nn.Module]:
    """Without those before the first trained weight, which keep nothing."""
    layers, idle = layers_of(model), set()
    for module in model.modules():
        if any(weight.requires_grad for weight in module.parameters(recurse=is_layer(module))):
            break
        idle.add(module)
    return [layer for layer in layers if layer not in idle]


def savings_of(model: nn.Module, rung: Rung) -> dict[nn.Module, Saving]:
    """A layer that the user has set to recompute does so in the user's way, unless more is asked of it."""
    if rung == Rung():
        return {}
    savings = dict.fromkeys(layers_of(model) * rung.tiled, Saving(False, False, True))
    for at, layer in enumerate(learning_layers(model)[: rung.recomputed] if torch.is_grad_enabled() else ()):
        if at < rung.offloaded or rung.tiled or not (vars(layer).get(FLAG) and layer.training):
            savings[layer] = Saving(True, at < rung.offloaded, rung.tiled)
    return savings


def enable_checkpointing(model: Any) -> None:
    """For good, in transformers' way. It was renamed after 5.17."""
    (getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable)()


def without_checkpointing(layers: Iterable[nn.Module]) -> list[Patch]:
    return [Patch(layer, FLAG, False) for layer in layers if vars(layer).get(FLAG)]


def run_saving(
    forward: Callable[..., Any],
    layer: nn.Module,
    saving: Saving,
    model: nn.Module,
    patches: list[Patch],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """A layer's forward. `patches` are those that it runs under, and that backward has to bring back."""
    by_name, settings = not args, as_now(layer)
    hidden, args = kwargs.pop("hidden_states") if by_name else args[0], args[1:]

    @contextmanager
    def again() -> Iterator[None]:
        with lock_of(model), patched(patches), settings():
            yield

    def run(hidden: torch.Tensor) -> Any:
        with again(), patched(_tiling(layer, again) if saving.tiled else ()):
            return forward(hidden_states=hidden, **kwargs) if by_name else forward(hidden, *args, **kwargs)

    if not saving.recomputed:
        return run(hidden)
    with saving_on_host() if saving.offloaded else nullcontext():
        return checkpoint(run, hidden, use_reentrant=False)


def _tiling(layer: nn.Module, again: Context) -> list[Patch]:
    return [Patch(part, name, _tiled(getattr(part, name), part, again)) for part, name in _token_wise(layer)]


def _token_wise(module: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    name = next((name for name in families.BY_TOKEN if hasattr(module, name)), "forward")
    if (name != "forward" or families.is_token_wise(type(module))) and _is_stock(module, name):
        yield module, name
    elif not families.is_mixer(type(module)):
        for child in module.children():
            yield from _token_wise(child)


def _is_stock(part: nn.Module, name: str) -> bool:
    """A user's code would be shown tiles without their gradients, and may use trained tensors from elsewhere."""
    inside = list(part.modules())[1:]
    code = [getattr(part, name), *(own.forward for own in inside)]
    return all(map(is_library_code, code)) and not has_foreign_hooks(inside)


def _tiled(function: Callable[..., Any], part: nn.Module, again: Context) -> Callable[..., Any]:
    others: list[list[None]] = []  # what it returns beside the hidden states, such as a router's scores

    def of_a_tile(tile: torch.Tensor) -> torch.Tensor:
        with again():
            output = function(tile.clone())  # a router may add its noise in place
        if isinstance(output, tuple):
            others[:] = [[None] * (len(output) - 1)]
        return (output[0] if others else output).reshape(*tile.shape[:-1], -1)

    @wraps(function)  # transformers reads its signature
    def tiled(*args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or kwargs or args[0].ndim < 2:
            return function(*args, **kwargs)
        output = in_tiles(of_a_tile, args[0], [weight for weight in part.parameters() if weight.requires_grad])
        return (output, *others[0]) if others else output

    return tiled
