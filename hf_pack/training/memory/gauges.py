"""The share of the room that a pass takes on a rung: tried on a GPU, counted on a CPU, and approached under FSDP."""

import logging
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache, cached_property
from math import inf

import torch
from torch import nn

from hf_pack.core.ladder import Ladder, Rung
from hf_pack.core.machine import free_host_bytes, gather
from hf_pack.core.modes import random_state_kept
from hf_pack.core.text import format_size
from hf_pack.model.families import is_attention
from hf_pack.model.inspection import backbones, text_config
from hf_pack.model.inventory import inventory_of, is_sharded
from hf_pack.model.offload import embedding_on_host, movable_embedding
from hf_pack.model.patches import Patch, has_foreign_hooks, patched
from hf_pack.model.recompute import layers_of, savings_of
from hf_pack.model.runner import runners_in
from hf_pack.training.memory.counting import Counter, allocator_peak, tensor_bytes
from hf_pack.training.memory.device import devices_of, is_out_of_memory, release_memory, share_used
from hf_pack.training.memory.optimizers import optimizer_bytes
from hf_pack.training.memory.search import usable_bytes

TRIAL_MARGIN = 0.95  # real packs fragment memory more than a single trial does
FIRST_APPROACH = 32  # tokens
Step = Callable[[int], None]  # forward and backward on that many tokens


@dataclass
class Workload:
    model: nn.Module
    optimizer: torch.optim.Optimizer
    device: torch.device
    limit: int | None
    longest: int  # tokens that the longest example computes
    companions: list[nn.Module]  # other models that the objective runs

    @property
    def trained(self) -> list[nn.Parameter]:
        return [parameter for parameter in self.model.parameters() if parameter.requires_grad]


def on_ladder(model: nn.Module, ladder: Ladder) -> AbstractContextManager[None]:
    return patched(Patch(runner, "ladder", ladder) for runner in runners_in(model))


@contextmanager
def placed_for(model: nn.Module, rung: Rung) -> Iterator[None]:
    """Round forward and backward, and round the handler of an error in them, whose traceback holds their tensors."""
    runner = runners_in(model)[0] if rung.host_embedding else None
    if runner is None or (table := movable_embedding(runner.model)) is None:
        yield
        return
    with patched([Patch(runner, "device", table.weight.device)]), embedding_on_host(table, release_memory):
        yield


class Tried:
    """Real passes, with gradients and optimizer state in place. They leave no trace."""

    margin = TRIAL_MARGIN

    def __init__(self, work: Workload) -> None:
        self.work, self.share = work, cache(self._share)

    def basis(self, step: Step, rung: Rung, tokens: int) -> str:
        return "tried on the device"

    def has_plenty(self, tokens: int) -> bool:
        return False

    def _share(self, step: Step, rung: Rung, tokens: int) -> float:
        work = self.work
        for unit in inventory_of(work.model).shards:
            unit.reshard()
        parameters, devices = work.trained, devices_of(work.model, work.device)
        stepped, gradients = getattr(work.optimizer, "state", {}), [parameter.grad for parameter in parameters]

        def attempt() -> None:
            ballast = []
            for device in {parameter.device for parameter in parameters}:
                to_come = [weight for weight in parameters if weight.device == device and weight not in stepped]
                size = optimizer_bytes(work.optimizer, work.model, to_come)
                ballast.append(torch.empty(size, dtype=torch.uint8, device=device))
            for parameter in parameters:  # as in a later micro-batch
                parameter.grad = torch.zeros_like(parameter)
            step(tokens)

        with placed_for(work.model, rung), on_ladder(work.model, Ladder.only(rung)), ExitStack() as stack:
            stack.enter_context(patched(Patch(module, "training", True) for module in work.model.modules()))
            for device in devices:
                stack.enter_context(random_state_kept(device))
            try:
                return self._measured(devices, attempt) / self.margin
            except RuntimeError as error:
                if not is_out_of_memory(error) or is_sharded(work.model):
                    raise
            finally:
                for parameter, gradient in zip(parameters, gradients, strict=True):
                    parameter.grad = gradient
                release_memory(collect=False)
        release_memory()
        return inf

    def _measured(self, devices: list[torch.device], attempt: Callable[[], None]) -> float:
        return share_used(devices, self.work.limit, attempt)


class Approached(Tried):
    """Trials that must not run out of memory: it would leave FSDP's other ranks waiting, and kill a CPU process.

    So passes grow step by step, and one is only run if those before it say that it fits. All ranks get one answer.
    """

    def __init__(self, work: Workload) -> None:
        super().__init__(work)
        self._known: dict[tuple[Step, Rung], dict[int, float]] = {}
        self._agreed = (lambda share: max(gather(share))) if is_sharded(work.model) else float

    def has_plenty(self, tokens: int) -> bool:
        return not self._agreed(not _is_well_within_memory(self.work, tokens))

    def _share(self, step: Step, rung: Rung, tokens: int) -> float:
        known = self._known.setdefault((step, rung), {})
        while tokens not in known:
            size = min(tokens, 2 * max(known, default=FIRST_APPROACH // 2))
            if len(known) > 1 and size > (last := max(known)):
                before = max(own for own in known if own <= last // 2 or own == min(known))
                slope = max(known[last] - known[before], 1e-12) / (last - before)
                size = min(size, last + int((1 - known[last]) / slope))
                if size < min(tokens, 1.05 * last + 1):
                    return known[last] + slope * (tokens - last)
            known[size] = self._agreed(super()._share(step, rung, size))
        return known[tokens]

    def _measured(self, devices: list[torch.device], attempt: Callable[[], None]) -> float:
        if self.work.device.type != "cpu":
            return super()._measured(devices, attempt)
        weights, room = _weights_and_room(self.work)
        return (weights + allocator_peak(attempt)) / room * self.margin  # the room has its allowance


class Counted:
    """On fake tensors. A model that needs real values to run, as routed experts do, is approached instead."""

    margin = 1.0

    def __init__(self, work: Workload) -> None:
        self.work, self.share = work, cache(self._share)
        layers = nn.ModuleList(own for runner in runners_in(work.model) for own in layers_of(runner.model))
        self._instead = Approached(work) if has_foreign_hooks(layers.modules()) else None  # one may keep a fake tensor
        weights, self._room = _weights_and_room(work)
        self._fixed = weights + tensor_bytes(work.trained) + optimizer_bytes(work.optimizer, work.model, work.trained)

    def basis(self, step: Step, rung: Rung, tokens: int) -> str:
        size = format_size(self.share(step, rung, tokens) * self._room)
        return f"{'measured' if self._instead else 'estimated'} at {size}"

    def has_plenty(self, tokens: int) -> bool:
        return _is_well_within_memory(self.work, tokens)

    @cached_property
    def _counter(self) -> Counter:
        return Counter(nn.ModuleList([self.work.model, *self.work.companions]))

    def _share(self, step: Step, rung: Rung, tokens: int) -> float:
        model = self.work.model
        ways = {layer: way for runner in runners_in(model) for layer, way in savings_of(runner.model, rung).items()}
        if self._instead is None:
            quiet = patched([Patch(logging.getLogger("torch._subclasses.fake_tensor"), "disabled", True)])
            with suppress(Exception), quiet, on_ladder(model, Ladder.only(rung)), random_state_kept(self.work.device):
                return (self._fixed + self._counter.peak(lambda: step(tokens), ways)) / self._room
            self._instead = Approached(self.work)
        return self._instead.share(step, rung, tokens)


Gauge = Tried | Counted


def gauge_for(work: Workload) -> Gauge:
    return (Approached if is_sharded(work.model) else Counted if work.device.type == "cpu" else Tried)(work)


def _weights_and_room(work: Workload) -> tuple[int, int]:
    weights = tensor_bytes(nn.ModuleList([work.model, *work.companions]).parameters())
    return weights, max(1, usable_bytes(work.limit or free_host_bytes() + weights, "cpu"))


def _is_well_within_memory(work: Workload, tokens: int) -> bool:
    """By an upper bound, which spares small models on a CPU the seconds that counting takes."""
    if work.limit is not None or work.device.type != "cpu":
        return False
    model, trained = nn.ModuleList([work.model, *work.companions]), work.trained
    layers = [module for module in model.modules() if not isinstance(module, nn.Embedding)]
    widths = sum(
        sum(weight.shape) for layer in layers for weight in layer.parameters(False) if min(weight.shape, default=1) > 1
    )
    configs = [vars(text_config(backbone)) for backbone in backbones(model)]
    # With dropout or softcap, a model's own attention keeps every layer's scores.
    keeps_scores = any(
        value
        for config in configs
        for name, value in config.items()
        if re.search("att.*(drop|softcap)|dropout_rate", name)
    )
    scores = sum(1 for layer in layers if is_attention(type(layer))) * 32 * work.longest if keeps_scores else 0
    weights, room = _weights_and_room(work)
    fixed = weights + 2 * tensor_bytes(trained) + optimizer_bytes(work.optimizer, work.model, trained)
    return fixed + tokens * 4 * (2 * widths + 3 * scores) < room
