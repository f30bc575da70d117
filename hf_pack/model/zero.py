"""DeepSpeed's ZeRO, made to communicate a layer at a time, and so alike on all ranks.

As it comes, it gathers weights in each module's call and sends each gradient as backward finds it. Ranks whose packs
differ call other modules, or the same in another order, and would then wait for each other or add up the gradients of
different weights. So under stage 3 a layer is gathered whole, and what is outside the layers stays whole between steps.
Under every stage, gradients leave in one fixed order, with zeros for those that a rank has none of.

DeepSpeed is imported only where it has already been.
"""

import inspect
import sys
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers.integrations import deepspeed as stock

from hf_pack.core.patches import Patch, patched
from hf_pack.model.inspection import is_layer

_HOOKS, _TIMED = "deepspeed.runtime.zero.parameter_offload", "deepspeed.utils.nvtx"  # where a module's hooks are from
_STAGES_1_AND_2 = "deepspeed.runtime.zero.stage_1_and_2"
_ENDS = ("reduce_gradients", "overlapping_partition_gradients_reduce_epilogue", "backward_epilogue")  # by stage


def is_engine(model: nn.Module) -> bool:
    return _is_started() and isinstance(model, sys.modules["deepspeed"].DeepSpeedEngine)


def is_partitioned(model: nn.Module) -> bool:
    return _is_started() and any(hasattr(weight, "ds_id") for weight in model.parameters())


def optimizer_of(model: nn.Module) -> Any:
    """ZeRO's, which only the weights know. From then on it sends their gradients in order."""
    found = map(_optimizer_of_weight, model.parameters() if _is_started() else ())
    if (optimizer := next(filter(None, found), None)) is not None and _Order.SLOT not in vars(optimizer):
        _Order(optimizer, layers_in(model))
    return optimizer


def layers_in(module: nn.Module) -> list[nn.Module]:
    """The outermost. Where transformers does not mark them, they are the members of a list."""
    if is_layer(module):
        return [module]
    if isinstance(module, nn.ModuleList) and not any(map(is_layer, module.modules())):
        return [part for part in module if not isinstance(part, nn.ModuleList | nn.ModuleDict)]
    return list(dict.fromkeys(layer for child in module.children() for layer in layers_in(child)))


def gather_by_layer(model: nn.Module) -> None:
    """Takes a new engine's hooks off all but the layers, which get the weights of their parts instead."""
    if _HOOKS not in map(_origin, model._forward_hooks.values()):
        return
    from deepspeed.runtime.zero import register_external_parameter

    layers = set(layers_in(model))
    for layer in layers:
        for weight in layer.parameters():
            register_external_parameter(layer, weight)
    inside, gather = {part for layer in layers for part in layer.modules()}, partial(_gather, _outside_layers(model))
    for module in (module for module in model.modules() if module not in layers):
        for table, origins in (
            (module._forward_pre_hooks, [_HOOKS, __name__]),
            (module._forward_hooks, [_HOOKS, _TIMED]),
        ):
            for key in [key for key, hook in table.items() if _origin(hook) in origins]:
                del table[key]
        if module not in inside:
            module.register_forward_pre_hook(gather)
    gather()


def make_outside_whole(model: nn.Module) -> None:
    """A model that was partitioned as it loaded gets plain embeddings and heads, until it has an engine."""
    make_whole(_outside_layers(model) if is_partitioned(model) and not has_hooks(model) else ())


def make_whole(weights: Iterable[Any]) -> None:
    """For good, on the host. Every rank must call it."""
    for weight in weights:
        if hasattr(weight, "ds_id"):
            weight.all_gather()
            weight.data = weight.data.cpu().clone()
            weight.__dict__ = {name: value for name, value in vars(weight).items() if name.startswith("_is_hf")}


def gathered(model: nn.Module) -> AbstractContextManager[Any]:
    """Inside, all its weights are whole."""
    if not is_partitioned(model):
        return nullcontext()
    return sys.modules["deepspeed"].zero.GatheredParameters(list(model.parameters()))


def loading_whole() -> AbstractContextManager[Any]:
    """Inside, a model that is made is not partitioned."""
    return patched([Patch(stock, "_hf_deepspeed_config_weak_ref", None)])


def has_hooks(model: nn.Module) -> bool:
    return any(_origin(hook) == _HOOKS for module in model.modules() for hook in module._forward_hooks.values())


def engine_for_inference(model: nn.Module, config: dict[str, Any]) -> Any:
    """Without one, a partitioned model cannot run."""
    import deepspeed

    kept = {name: config[name] for name in ("bf16", "fp16") if name in config}
    zero = {name: value for name, value in config["zero_optimization"].items() if value != "auto"}
    zero.pop("offload_optimizer", None)
    settings = kept | {"zero_optimization": zero, "train_micro_batch_size_per_gpu": 1}
    return deepspeed.initialize(model=model, config=settings)[0]


def release(model: nn.Module) -> None:
    """Afterwards no weight is gathered."""
    if (optimizer := optimizer_of(model)) is not None and is_partitioned(model):
        optimizer.empty_partition_cache()
    for weight in filter(_is_gathered, _outside_layers(model) if is_partitioned(model) else ()):
        weight.partition()


def bytes_to_come(optimizer: Any, entries: int, size: int) -> int:
    """What it has yet to allocate on the device for so many trained numbers: moments, gradients and buckets."""
    is_offloaded = getattr(optimizer, "cpu_offload", False) or getattr(optimizer, "offload_optimizer", False)
    moments = 0 if optimizer.optimizer.state else 8
    share = 0 if is_offloaded else entries * (moments + 4 + size) // torch.distributed.get_world_size()
    return share + 2 * min(int(optimizer.reduce_bucket_size), 2**31) * size * (not is_partitioned_by(optimizer))


def is_partitioned_by(optimizer: Any) -> bool:
    """Whether it is of stage 3."""
    return hasattr(optimizer, "parameter_offload")


def _is_started() -> bool:
    return "deepspeed" in sys.modules and sys.modules["deepspeed"].comm.is_initialized()


def _optimizer_of_weight(weight: torch.Tensor) -> Any:
    for hook in (weight._post_accumulate_grad_hooks or {}).values():
        if _origin(hook) == _STAGES_1_AND_2:
            return inspect.getclosurevars(hook).nonlocals["self"]
    return vars(weight).get("_z3_optimizer")


def _outside_layers(model: nn.Module) -> list[Any]:
    inside = {weight for layer in layers_in(model) for weight in layer.parameters()}
    return [weight for weight in model.parameters() if weight not in inside]


def _is_gathered(weight: Any) -> bool:
    return hasattr(weight, "ds_id") and weight.ds_status.name == "AVAILABLE"


def _gather(weights: list[Any], *_: object) -> None:
    """They stay until DeepSpeed steps, since no hook of its own lets go of them."""
    for weight in weights:
        if hasattr(weight, "ds_id") and not _is_gathered(weight):
            weight.all_gather()


def _origin(hook: object) -> str | None:
    return getattr(getattr(hook, "func", hook), "__module__", None)


class _Order:
    """Stands between an optimizer's hooks and its buckets. A layer's gradients go on together, and the rest go last."""

    SLOT = "_hf_pack_order"

    def __init__(self, optimizer: Any, layers: list[nn.Module]) -> None:
        self._stage_3 = is_partitioned_by(optimizer)
        groups = optimizer.fp16_groups if self._stage_3 else optimizer.bit16_groups
        self._groups = {weight: at for at, group in enumerate(groups) for weight in group}
        self._layer_of = {weight: layer for layer in layers for weight in layer.parameters() if weight in self._groups}
        self._weights: dict[nn.Module | None, list[Any]] = {layer: [] for layer in (*reversed(layers), None)}
        for weight in self._groups:
            self._weights[self._layer_of.get(weight)].append(weight)
        self._begin()
        send = "reduce_ready_partitions_and_remove_grads" if self._stage_3 else "process_gradients"
        self._send = getattr(optimizer, send)
        vars(optimizer).update(
            {name: partial(self._end, getattr(optimizer, name)) for name in _ENDS if hasattr(optimizer, name)}
        )
        vars(optimizer).update({send: self._arrive, self.SLOT: self})

    def _begin(self) -> None:
        self._waiting = deque(layer for layer, weights in self._weights.items() if weights)
        self._missing: dict[nn.Module, set[Any]] = {}
        self._is_running = False

    def _arrive(self, weight: Any, *_: int) -> None:
        self._is_running = True
        if (layer := self._layer_of.get(weight)) is None:
            return
        if layer not in self._waiting:
            raise RuntimeError("A weight got two gradients in one backward. Checkpoint with use_reentrant=False.")
        if layer not in self._missing:
            self._missing[layer] = set(filter(_gets_a_gradient, self._weights[layer]))
        self._missing[layer].discard(weight)
        while self._waiting and self._missing.get(self._waiting[0]) == set():  # type: ignore[arg-type]
            self._send_all(self._weights[self._waiting.popleft()])

    def _end(self, end: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        while self._is_running and self._waiting:
            self._send_all(self._weights[self._waiting.popleft()])
        self._begin()
        end(*args, **kwargs)

    def _send_all(self, weights: Iterable[Any]) -> None:
        for weight in weights:
            if weight.grad is None:  # a released weight is empty, and would refuse a whole gradient
                data, weight.data = weight.data, weight.new_zeros(getattr(weight, "ds_shape", weight.shape))
                weight.grad, weight.data = weight.data, data
            self._send(weight) if self._stage_3 else self._send(weight, self._groups[weight])


def _gets_a_gradient(weight: torch.Tensor) -> bool:
    """In the backward that is under way."""
    return weight.requires_grad and torch._C._will_engine_execute_node(
        torch.autograd.graph.get_gradient_edge(weight).node
    )
