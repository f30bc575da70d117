"""How a model is spread over processes: not at all, as replicas under DDP, as shards under FSDP2, or by DeepSpeed.

The rest of the package asks `Parallel.of(model)` to do a thing, and never which of these it is. Every rank must make
the same calls in the same order.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel

from hf_pack.core.machine import gather, world_size
from hf_pack.core.modes import without_gradient_hooks
from hf_pack.core.patches import Patch
from hf_pack.model import zero
from hf_pack.model.inspection import Inventory, inventory_of, size_of

T = TypeVar("T")
Backward = Callable[[torch.Tensor], None]


class Parallel:
    """One process; or several that only evaluate, each with the whole model."""

    can_retry = True  # a rank may repeat, add or leave out a pass without the others
    joins_gradients = False  # those of all ranks
    units: Sequence[Any] = ()  # the modules whose weights are sharded, outermost first

    def __init__(self, model: nn.Module) -> None:
        self.model = model

    @staticmethod
    def of(model: nn.Module) -> "Parallel":
        """`model` is as the training loop calls it, in any wrapper."""
        if isinstance(model, DistributedDataParallel):
            return Replicas(model)
        if zero.is_engine(model):
            return Engine(model)
        return Parallel.within(inventory_of(model))

    @staticmethod
    def within(inventory: Inventory) -> "Parallel":
        """For code inside the model's forward, which no wrapper concerns."""
        model = inventory.model
        units = inventory.cached("units", lambda: [part for part in model.modules() if isinstance(part, FSDPModule)])
        if units:
            return Shards(model, units)
        optimizer = zero.optimizer_of(model)
        if zero.is_partitioned(model):
            return Partitions(model, optimizer)
        return Parallel(model) if optimizer is None else SplitStates(model, optimizer)

    def agree(self, choose: Callable[[list[T]], T], value: T) -> T:
        """For a value that decides how often the model is called. Where that has to be alike, all ranks get one."""
        return value

    def even_out(self, passes: list[T], dummy: Callable[[], T]) -> list[T]:
        return passes + [dummy() for _ in range(self.agree(max, len(passes)) - len(passes))]

    def share_of(self, work: list[T]) -> list[T]:
        """This rank's part, of work that needs no gradients."""
        return work[dist.get_rank() :: world_size()] if world_size() > 1 else work

    @contextmanager
    def generating(self) -> Iterator[dict[str, bool]]:
        """Inside, `generate` may be called with these options."""
        yield {}

    def backward(self, forward: Callable[[], torch.Tensor], backward: Backward, last: bool) -> torch.Tensor:
        """One pass, whose loss `forward` returns. In the `last` one of an update, gradients may leave the rank."""
        backward(loss := forward())
        return loss.detach()

    def finish_update(self, reduced: bool) -> None:
        """Averages what is left of the gradients. Unless they were `reduced`, no pass was called the last."""

    def forget_backward(self) -> None:
        """For after gradients were thrown away."""

    def check_frozen(self) -> None:
        """For when other parameters have become trainable during a run."""

    def reshard(self) -> None:
        """Afterwards, the model's parameters are those that an optimizer steps."""

    def calls(self, groups: Iterable[list[T]]) -> list[list[T]]:
        """What each call of the model takes, for a pack that is best run in these groups."""
        return list(groups)

    def allow_uneven_calls(self, reason: str) -> None:
        """Raises unless each rank may call the model as often as its own pack needs."""

    def keep_gathered(self, modules: Collection[nn.Module]) -> list[Patch]:
        """Under the patches, these modules can be called again after the model's forward, without the other ranks."""
        return []

    def tied(self, value: torch.Tensor, anchor: torch.Tensor) -> torch.Tensor:
        """`value`, whose backward also visits `anchor` if the other ranks wait for that."""
        return value

    def whole(self, weights: Iterable[T]) -> list[T]:
        """Those that stay in one piece between calls."""
        return list(weights)

    @contextmanager
    def trial(self, trained: list[nn.Parameter]) -> Iterator[None]:
        """Inside, backward leaves no trace. The weights have gradients, as in a later micro-batch."""
        gradients = [weight.grad for weight in trained]
        with without_gradient_hooks(trained, accumulated=True):
            try:
                self._begin_trial(trained)
                yield
            finally:
                for weight, gradient in zip(trained, gradients, strict=True):
                    weight.grad = gradient

    def _begin_trial(self, trained: list[nn.Parameter]) -> None:
        for weight in trained:
            weight.grad = torch.zeros_like(weight)

    def state_to_come(self, trained: list[nn.Parameter], whole: Callable[[], int]) -> int:
        """The bytes that the optimizer has yet to allocate for these. `whole` gives them for a plain optimizer."""
        return whole()


class Replicas(Parallel):
    """DDP's own reducer averages the gradients, so its buckets and any communication hook still apply."""

    model: DistributedDataParallel
    joins_gradients = True

    @cached_property
    def _known(self) -> set[torch.Tensor]:
        """To the reducer: what was trainable when DDP wrapped the model, perhaps in an earlier run."""
        return {
            weight for bucket in self.model.reducer._get_zeros_like_grad_buckets() for weight in bucket.parameters()
        }

    def backward(self, forward: Callable[[], torch.Tensor], backward: Backward, last: bool) -> torch.Tensor:
        self.model.require_forward_param_sync = False  # the ranks' passes differ in number, so none may broadcast
        with nullcontext() if last else self.model.no_sync():
            return super().backward(forward, backward, last)

    def finish_update(self, reduced: bool) -> None:
        """Buffers are broadcast too, as they are once per update in the stock loop."""
        model = self.model
        if reduced and model.broadcast_buffers:
            model._sync_buffers()
        elif not reduced:
            parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
            model.require_forward_param_sync = True
            with torch.enable_grad(), without_gradient_hooks(parameters):  # they would be called with None
                model._pre_forward(None)
                model._post_forward(_Visit.apply(*parameters)).backward()
        shared = model._module_parameters  # all but those that DDP was told to ignore
        _average([weight for weight in shared if weight.requires_grad and weight not in self._known])

    def forget_backward(self) -> None:
        """The reducer would take their parameters for used, and fail on finding no gradient."""
        if self.model.find_unused_parameters:
            self.model.reducer._reset_state()

    def check_frozen(self) -> None:
        if not self.model.find_unused_parameters and not all(weight.requires_grad for weight in self._known):
            raise ValueError("Parameters were frozen that DDP waits for. Set ddp_find_unused_parameters=True.")


class Shards(Parallel):
    """FSDP2 communicates in every call of the model, forward and backward."""

    can_retry = False
    joins_gradients = True

    def __init__(self, model: nn.Module, units: Sequence[nn.Module]) -> None:
        super().__init__(model)
        self.units = units

    def agree(self, choose: Callable[[list[T]], T], value: T) -> T:
        return choose(gather(value))

    @contextmanager
    def generating(self) -> Iterator[dict[str, bool]]:
        outermost = self.units[0]
        outermost.unshard()  # PEFT's `generate` passes by its hooks
        yield {"synced_gpus": True}
        outermost.reshard()

    def reshard(self) -> None:
        for unit in self.units:
            unit.reshard()

    def calls(self, groups: Iterable[list[T]]) -> list[list[T]]:
        return [[member for group in groups for member in group]]

    def allow_uneven_calls(self, reason: str) -> None:
        raise ValueError(f"{reason}, which sharded ranks cannot keep in step. Use DDP, or ZeRO 1 or 2.")

    def keep_gathered(self, modules: Collection[nn.Module]) -> list[Patch]:
        for unit in self.units:
            if unit in modules:
                unit.unshard()
        return [Patch(unit, hooks, {}) for unit in self.units for hooks in ("_forward_pre_hooks", "_forward_hooks")]

    def tied(self, value: torch.Tensor, anchor: torch.Tensor) -> torch.Tensor:
        return value + anchor[:0].sum(dtype=torch.float32).to(value)

    def whole(self, weights: Iterable[T]) -> list[T]:
        return []


class Engine(Parallel):
    """DeepSpeed, from outside. Backward may communicate in every pass, and the last one also ends the update."""

    model: Any
    can_retry = False
    joins_gradients = True

    def agree(self, choose: Callable[[list[T]], T], value: T) -> T:
        return choose(gather(value))

    def backward(self, forward: Callable[[], torch.Tensor], backward: Backward, last: bool) -> torch.Tensor:
        self.model.set_gradient_accumulation_boundary(last)
        return super().backward(forward, partial(self.model.backward, scale_wrt_gas=False), last)

    def finish_update(self, reduced: bool) -> None:
        self.model.step()

    def check_frozen(self) -> None:
        raise ValueError("DeepSpeed trains only what was trainable when the run began. Start a new run for the rest.")

    def reshard(self) -> None:
        Parallel.of(self.model.module).reshard()


class SplitStates(Parallel):
    """Inside ZeRO 1 or 2. The weights are whole, so only backward communicates."""

    def __init__(self, model: nn.Module, optimizer: Any) -> None:
        super().__init__(model)
        self._optimizer = optimizer

    def _begin_trial(self, trained: list[nn.Parameter]) -> None:
        if not getattr(self._optimizer, "partition_gradients", True):
            super()._begin_trial(trained)
            return
        for weight in trained:  # where DeepSpeed would have taken it
            weight.register_post_accumulate_grad_hook(lambda weight: setattr(weight, "grad", None))

    def state_to_come(self, trained: list[nn.Parameter], whole: Callable[[], int]) -> int:
        return zero.bytes_to_come(self._optimizer, sum(map(size_of, trained)), trained[0].element_size())


class Partitions(SplitStates, Shards):
    """Inside ZeRO 3. A layer's weights exist only in its call."""

    def __init__(self, model: nn.Module, optimizer: Any) -> None:
        self.model, self._optimizer = model, optimizer
        zero.gather_by_layer(model)

    @cached_property
    def units(self) -> list[nn.Module]:  # type: ignore[override]
        return [self.model, *zero.layers_in(self.model)]

    @contextmanager
    def generating(self) -> Iterator[dict[str, bool]]:
        yield {"synced_gpus": True}

    def reshard(self) -> None:
        zero.release(self.model)

    def keep_gathered(self, modules: Collection[nn.Module]) -> list[Patch]:
        return []


def _average(parameters: list[nn.Parameter]) -> None:
    """Those that were unfrozen after DDP had wrapped the model."""
    used = gather([parameter.grad is not None for parameter in parameters]) if parameters else []
    for parameter, *on_ranks in zip(parameters, *used, strict=True):
        if any(on_ranks):
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            dist.all_reduce(parameter.grad.div_(world_size()))


class _Visit(torch.autograd.Function):
    """Backward reaches each parameter and adds nothing, which tells the reducer that its gradient is complete."""

    @staticmethod
    def forward(ctx: Any, *parameters: torch.Tensor) -> torch.Tensor:
        return parameters[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[None, ...]:
        return (None,) * len(ctx.needs_input_grad)
