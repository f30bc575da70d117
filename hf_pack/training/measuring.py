"""How much of a device's memory this process may use, and how much of that a pass takes.

Running out cannot be left to the driver: on Windows and WSL2 it spills into RAM, and training crawls on without an
error. So PyTorch's allocator is held to the memory that is really free, and real passes are measured against that.
"""

import gc
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from math import inf
from typing import Any

import torch
from torch import nn

from hf_pack.core.machine import free_host_bytes
from hf_pack.core.memory import MemoryLevel
from hf_pack.core.modes import random_state_kept
from hf_pack.core.patches import patched
from hf_pack.core.text import GIB
from hf_pack.model.families import is_attention
from hf_pack.model.inspection import backbones, text_config
from hf_pack.model.parallel import Parallel
from hf_pack.model.recompute import embedding_on_host, movable_embedding
from hf_pack.model.runner import runners_in
from hf_pack.model.verification.baseline import training_on_copies
from hf_pack.training.budget import CUDA_CONTEXT, usable_bytes
from hf_pack.training.counting import allocator_peak, optimizer_bytes, tensor_bytes
from hf_pack.training.repeats import peak_without_repeats

HEADROOM = GIB // 2  # left free for what comes later from outside the allocator: kernels, NCCL's buffers, a desktop
_SIGNS = ("out of memory", "can't allocate memory", "_STATUS_ALLOC_FAILED", "CUBLAS_STATUS_NOT_INITIALIZED")
TRIAL_MARGIN = 0.95  # real packs fragment memory more than a single trial does
FIRST_PASS = 32  # tokens
AIM = 0.995  # of the tokens that should just fit, since a pass that is a little over has to be measured again
NEAR = 1.01  # a pass that has fitted stands for those that are shorter by no more than this
FEW_WEIGHTS = 2**24  # bytes; below this, computing a product takes less time than recognising it
Step = Callable[[MemoryLevel, int], None]  # forward and backward on that many tokens


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and any(sign in str(error) for sign in _SIGNS)
    )


def release_memory(collect: bool = True) -> None:
    if collect:
        gc.collect()
    torch.cuda.empty_cache()
    if torch.backends.mps.is_available():
        torch.mps.empty_cache()


def release_pinned_memory() -> None:
    """What offloading has pinned stays in a cache of PyTorch's, where it counts as taken."""
    if torch.cuda.is_initialized():
        (getattr(torch.accelerator, "empty_host_cache", None) or vars(torch._C)["_host_emptyCache"])()  # torch 2.11


def devices_of(model: nn.Module, main: torch.device) -> list[torch.device]:
    """`main`, and the others of its kind that a `device_map` has spread the model over."""
    others = {parameter.device for parameter in model.parameters() if parameter.device.type == main.type}
    if main.index is None and (backend := _backend(main)) is not None:
        main = torch.device(main.type, backend.current_device())
    return [main, *(device for device in others if (device.index or 0) != (main.index or 0))]


def free_bytes(device: torch.device, limit: int | None) -> int | None:
    """The bytes that PyTorch may hold on `device`, with those that it holds already. None if there is no telling."""
    if device.type == "mps":
        return min(torch.mps.recommended_max_memory(), limit or 2**62)
    if (backend := _backend(device)) is None:
        return None
    free, total = backend.mem_get_info(device)
    allowed = [
        max(0, free - HEADROOM) + backend.memory_reserved(device),
        int(backend.get_per_process_memory_fraction(device) * total),
    ]
    return min(allowed if limit is None else [*allowed, max(0, limit - CUDA_CONTEXT)])


def spare_bytes(device: torch.device, limit: int | None, weights: int) -> int:
    """What may still be allocated."""
    if (backend := _backend(device)) is not None:
        return usable_bytes(free_bytes(device, limit) or 0, "cpu") - backend.memory_allocated(device)
    return usable_bytes(free_bytes(device, limit) or limit or free_host_bytes() + weights, "cpu") - weights


@contextmanager
def capped(devices: Iterable[torch.device], limit: int | None) -> Iterator[None]:
    """Inside, the allocator empties its cache, and then raises, where it would pass `free_bytes`."""
    with ExitStack() as stack:
        for device in devices:
            if (backend := _backend(device)) is not None:
                before = min(1.0, backend.get_per_process_memory_fraction(device))  # cudaMallocAsync says more
                total = backend.mem_get_info(device)[1]
                backend.set_per_process_memory_fraction(min(before, (free_bytes(device, limit) or 0) / total), device)
                stack.callback(backend.set_per_process_memory_fraction, before, device)
        yield


def share_used(devices: list[torch.device], limit: int | None, work: Callable[[], None]) -> float:
    """Does `work`, and returns the largest share of its `free_bytes` that a device needed."""
    for device in devices:
        if (backend := _backend(device)) is not None:
            backend.reset_peak_memory_stats(device)
    with capped(devices, limit):
        work()
    free = {device: size for device in devices if (size := free_bytes(device, limit)) is not None}
    return max((_peak(device) / max(size, 1) for device, size in free.items()), default=0.0)


def _peak(device: torch.device) -> int:
    """MPS keeps no peak, but its cache still holds all that it took."""
    return (
        torch.mps.driver_allocated_memory() if device.type == "mps" else _backend(device).max_memory_allocated(device)
    )


def _backend(device: torch.device) -> Any:
    """`torch.cuda`, or its like."""
    backend = getattr(torch, device.type, None)
    return backend if hasattr(backend, "mem_get_info") and hasattr(backend, "get_per_process_memory_fraction") else None


@dataclass
class Workload:
    model: nn.Module
    optimizer: torch.optim.Optimizer
    device: torch.device
    limit: int | None
    longest: int  # tokens that the longest example computes
    companions: list[nn.Module]  # other models that the objective runs
    reads_values: bool  # what a pass allocates may depend on them, as with a router or somebody else's code

    @property
    def trained(self) -> list[nn.Parameter]:
        return [parameter for parameter in self.model.parameters() if parameter.requires_grad]


@contextmanager
def placed_for(model: nn.Module, level: MemoryLevel) -> Iterator[None]:
    """Round forward and backward, and round the handler of an error in them, whose traceback holds their tensors."""
    table = movable_embedding(runners_in(model)[0].model) if level.host_embedding else None
    with nullcontext() if table is None else embedding_on_host(table, release_memory):
        yield


class MemoryMeter:
    """Real passes, with gradients and optimizer state in place. They leave no trace.

    Running out of memory would leave other ranks waiting, or kill a process on a CPU. So passes grow step by step, and
    one is only run if those before it say that it fits.
    """

    margin = TRIAL_MARGIN

    def __init__(self, work: Workload) -> None:
        self.work, self._parallel = work, Parallel.of(work.model)
        self._known: dict[tuple[Step, MemoryLevel], dict[int, float]] = {}

    def has_plenty(self, tokens: int) -> bool:
        return self._parallel.agree(all, _is_well_within_memory(self.work, tokens))

    @property
    def only_says_yes_or_no(self) -> bool:
        """Of the device, once something has been measured."""
        return not any(0 < share < inf for known in self._known.values() for share in known.values())

    def share(self, step: Step, level: MemoryLevel, tokens: int) -> float:
        """Of the free memory, that `step` takes on so many tokens."""
        known = self._known.setdefault((step, level), {})
        while tokens not in known:
            if near := [share for size, share in known.items() if tokens < size <= NEAR * tokens and share <= 1]:
                return max(near)
            if any(share == inf for size, share in known.items() if size < tokens):
                return inf
            fitted = sorted(size for size, share in known.items() if share < inf)
            size = min(tokens, 2 * fitted[-1] if fitted else self._first_size(step, level, tokens))
            if len(fitted) > 1 and size > (last := fitted[-1]):
                before = max(smaller for smaller in fitted if smaller <= last // 2 or smaller == fitted[0])
                slope = max(known[last] - known[before], 1e-12) / (last - before)
                if size > (most := last + (1 - known[last]) / slope):
                    size = int(AIM * most)
                if size < min(tokens, 1.05 * last + 1):
                    return known[last] + slope * (tokens - last)
            known[size] = self._parallel.agree(max, self._measure(step, level, size))
        return known[tokens]

    def _first_size(self, step: Step, level: MemoryLevel, tokens: int) -> int:
        """What has fitted on a lower level fits on this one. Half of that leaves room for a second size."""
        lower = (known for (other, below), known in self._known.items() if other is step and below < level)
        most = max((size for known in lower for size, share in known.items() if share <= 1), default=0)
        return tokens if tokens <= most else max(FIRST_PASS, most // 2)

    def _measure(self, step: Step, level: MemoryLevel, tokens: int) -> float:
        work = self.work
        self._parallel.reshard()
        parameters, devices = work.trained, devices_of(work.model, work.device)
        stepped = getattr(work.optimizer, "state", {})

        def attempt() -> None:
            ballast = []
            for device in {parameter.device for parameter in parameters}:
                trained = [weight for weight in parameters if weight.device == device]
                new = [weight for weight in trained if weight not in stepped]
                size = self._parallel.state_to_come(trained, partial(optimizer_bytes, work.optimizer, work.model, new))
                ballast.append(torch.empty(size, dtype=torch.uint8, device=device))
            with self._parallel.trial(parameters):
                step(level, tokens)

        with placed_for(work.model, level), _training_in_private(work.model, devices):
            try:
                return self._share_used(devices, attempt)
            except RuntimeError as error:
                if not (is_out_of_memory(error) and self._parallel.can_retry):
                    raise
            finally:
                release_memory(collect=False)
        release_memory()
        return inf

    def _share_used(self, devices: list[torch.device], attempt: Callable[[], None]) -> float:
        if self.work.device.type == "cpu" and _backend(self.work.device) is None:
            weights, free = _weights_and_free_bytes(self.work)  # that has its own allowance
            computes_all = self.work.reads_values or weights < FEW_WEIGHTS
            return (weights + (allocator_peak if computes_all else peak_without_repeats)(attempt)) / free
        return share_used(devices, self.work.limit, attempt) / self.margin


@contextmanager
def _training_in_private(model: nn.Module, devices: list[torch.device]) -> Iterator[None]:
    """Training mode, after which the random state and the buffers, such as a batch norm's, are as they were."""
    with patched(training_on_copies(model)), ExitStack() as stack:
        for device in devices:
            stack.enter_context(random_state_kept(device))
        yield


def _weights_and_free_bytes(work: Workload) -> tuple[int, int]:
    weights = tensor_bytes(nn.ModuleList([work.model, *work.companions]).parameters())
    return weights, max(1, usable_bytes(work.limit or free_host_bytes() + weights, "cpu"))


def _is_well_within_memory(work: Workload, tokens: int) -> bool:
    """By an upper bound, which spares small models on a CPU the seconds that measuring takes."""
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
    weights, free = _weights_and_free_bytes(work)
    fixed = weights + 2 * tensor_bytes(trained) + optimizer_bytes(work.optimizer, work.model, trained)
    return fixed + tokens * 4 * (2 * widths + 3 * scores) < free
