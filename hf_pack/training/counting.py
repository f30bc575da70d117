"""Counting bytes: of tensors, of an optimizer's state, and at the peak of a pass.

`allocator_peak` watches a real pass on a CPU. `Counter` runs one on tensors that have shapes but no data, which is how
`hf-pack fit` does without weights.
"""

import logging
import os
import re
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from hf_pack.core.modes import is_on_host
from hf_pack.core.patches import Forward, Patch, override, patched
from hf_pack.model.experts import is_stacked, run_experts
from hf_pack.model.families import is_mixer, uses_interface
from hf_pack.model.inspection import is_layer, local_part
from hf_pack.training.faking import Faker

SHORT_RUNS = (128, 256)  # tokens; whole chunks of the recurrences that loop over chunks
_NUMBERING = re.compile(r"idx|index|layer_(id|num)")
_COPIES = {"sgd": 0, "adafactor": 0, "adagrad": 1, "rmsprop": 1, "lion": 1, "ademamix": 3}  # Adam's kin have two


def tensor_bytes(tensors: Iterable[torch.Tensor]) -> int:
    """Of a sharded tensor, this rank's part."""
    return sum(local_part(tensor).numel() * tensor.element_size() for tensor in tensors)


def state_bytes(name: str, model: nn.Module, parameters: Sequence[torch.Tensor], momentum: bool = False) -> int:
    """By a name that `optim` takes, or that of a class. The Trainer keeps an embedding's 8-bit state in 32 bits."""
    copies = next((count for kind, count in _COPIES.items() if kind in name.lower()), 2) or int(momentum)
    entry = next((size for bits, size in (("8bit", 1), ("4bit", 0.5)) if bits in name.lower()), None)
    embeddings = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}

    def entry_bytes(weight: torch.Tensor) -> float:
        return 4 if entry == 1 and id(weight) in embeddings else entry or weight.element_size()

    return int(copies * sum(tensor_bytes([each]) / each.element_size() * entry_bytes(each) for each in parameters))


def optimizer_bytes(optimizer: torch.optim.Optimizer, model: nn.Module, parameters: Sequence[torch.Tensor]) -> int:
    optimizer = getattr(optimizer, "optimizer", optimizer)
    name = f"{type(optimizer).__name__}{getattr(getattr(optimizer, 'args', None), 'optim_bits', 32)}bit"
    return state_bytes(name, model, parameters, bool(getattr(optimizer, "defaults", {}).get("momentum")))


def allocator_peak(function: Callable[..., object], *arguments: object) -> int:
    """The most bytes that a real call holds on a CPU. The allocator's events also see what kernels allocate inside."""
    return max(accumulate(allocations_in(profiled(function, *arguments))[1]), default=0)


def profiled(function: Callable[..., object], *arguments: object) -> list[Any]:
    """The profiler's events of a call."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it announces each start and stop
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        function(*arguments)
    results: Any = profile.profiler
    return results.kineto_results.events()


def allocations_in(events: list[Any]) -> tuple[list[int], list[int]]:
    """Their times in order, and their bytes, which are negative where memory is freed."""
    ordered = sorted((event for event in events if event.name() == "[memory]"), key=lambda event: event.start_ns())
    return [event.start_ns() for event in ordered], [event.nbytes() for event in ordered]


class Counter:
    """The model's tensors, which may be on the meta device, are swapped for fake ones while it is counted."""

    def __init__(self, model: nn.Module) -> None:
        self._mode = FakeTensorMode(allow_non_fake_inputs=True)
        self._faker = Faker(self._mode)
        with self._mode:
            fakes = {tensor: _fake(tensor) for tensor in (*model.parameters(), *model.buffers())}
        self._patches = [
            Patch(module, table, {name: fakes.get(tensor) for name, tensor in vars(module)[table].items()})
            for module in model.modules()
            for table in ("_parameters", "_buffers")
        ]
        self._patches += [Patch(module, "training", True) for module in model.modules()]
        self._one_at_a_time = [
            Patch(module, "forward", partial(run_experts, module, count_rows=_all_to_the_first))
            for module in model.modules()
            if is_stacked(module)
        ]
        self._stand_ins = _StandIns(model)
        self._patches += self._stand_ins.patches()
        self._existing = [*fakes.values(), *(fake.grad for fake in fakes.values() if fake.grad is not None)]
        stacks = [stack for stack in model.modules() if isinstance(stack, nn.ModuleList) and all(map(is_layer, stack))]
        self._stacks = [{layer: _kind(layer) for layer in stack} for stack in stacks]

    def peak(self, step: Callable[[], None], ways: Mapping[nn.Module, Hashable], in_4bit: bool = False) -> int:
        """Beyond weights and gradients, which are taken to exist already, as in a later micro-batch.

        `ways` tells apart the layers that are run differently. With `in_4bit`, experts run as they do in 4 bits.
        """
        self._stand_ins.begin(live := LiveBytes(self._existing, self._faker), in_4bit)
        kinds = [{layer: (kind, ways.get(layer)) for layer, kind in stack.items()} for stack in self._stacks]
        shortcuts = [patch for stack in kinds for patch in _Shortcuts(stack, live).patches()]
        experts = self._one_at_a_time if in_4bit else []
        with _unlogged(), self._mode, patched(self._patches + experts + shortcuts), live:
            step()
        return live.peak


@contextmanager
def _unlogged() -> Iterator[None]:
    """PyTorch logs the traceback of a fake operation's error, and then raises it."""
    with patched([Patch(logging.getLogger(FakeTensorMode.__module__), "disabled", True)]):
        yield


def _all_to_the_first(chosen: torch.Tensor, experts: int) -> list[int]:
    """The router's choices are unknown, and the memory does not depend on them."""
    return [len(chosen)]


def _fake(tensor: torch.Tensor) -> torch.Tensor:
    fake = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    if isinstance(tensor, nn.Parameter):
        fake = nn.Parameter(fake, tensor.requires_grad)
        fake.grad = torch.empty_like(fake) if tensor.requires_grad else None
    return fake


class LiveBytes(TorchDispatchMode):
    """Adds up the storages that operations create, and takes them off again when they are freed."""

    def __init__(self, existing: Iterable[torch.Tensor] = (), faker: Faker | None = None) -> None:
        super().__init__()
        self._faker = faker
        self.live = self.peak = self.operations = 0
        existing = list(existing)
        self._trained_shapes = {tensor.shape for tensor in existing if tensor.requires_grad}
        self._existing = [tensor.untyped_storage() for tensor in existing]
        self._known = set(map(id, self._existing))

    def __torch_dispatch__(self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None) -> object:
        result = self._faker(func, args, kwargs or {}) if self._faker else func(*args, **(kwargs or {}))
        if isinstance(result, torch.device):  # two of three calls
            return result
        self.operations += 1
        for tensor in (result,) if isinstance(result, torch.Tensor) else tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and id(storage := tensor.untyped_storage()) not in self._known:
                self._known.add(id(storage))
                self.live += (size := 0 if is_on_host() else storage.nbytes())
                weakref.finalize(storage, self._free, id(storage), size)
        if not self._sums_gradients(func, result):
            self.peak = max(self.peak, self.live + _workspace(func, args))
        return result

    def _sums_gradients(self, func: object, result: torch.Tensor) -> bool:
        """Autograd adds up a tied weight's gradients in place, except under a dispatch mode such as this one."""
        in_backward = func is torch.ops.aten.add.Tensor and not torch.is_grad_enabled()
        return in_backward and result.shape in self._trained_shapes

    def _free(self, key: int, size: int) -> None:
        self._known.discard(key)
        self.live -= size


def _workspace(func: object, args: Sequence[torch.Tensor]) -> int:
    """What the varlen kernel's backward allocates inside, where no dispatch mode sees it."""
    if func is not torch.ops.aten._flash_attention_backward.default or args[6] is None:
        return 0
    query, key, segments = args[1], args[2], len(args[6]) - 1
    tokens, heads, size = query.shape
    # The query's gradient and a row sum, in fp32.
    sums = (tokens + 128 * segments) * heads * (-(-size // 32) * 32 + 1) * 4
    per_query_head = 2 * len(key) * heads * size * key.element_size()  # the gradients of grouped keys and values
    return sums + per_query_head if key.shape[1] < heads else sums


def _kind(layer: nn.Module) -> tuple[object, ...]:
    """Layers of one kind take the same memory."""
    kind: list[object] = []
    for module in layer.modules():
        settings = (value for name, value in vars(module).items() if not _NUMBERING.search(name))
        kind += [type(module), *(value for value in settings if isinstance(value, str | int | None))]
        kind += [(weight.shape, weight.dtype, weight.requires_grad) for weight in module.parameters(recurse=False)]
    return tuple(kind)


class _Shortcuts:
    """Of each kind of layer, the first builds what all share, the second shows what one keeps, and the last one's
    backward is where they peak. The others only take what the second has kept, which makes counting ten times faster.
    """

    def __init__(self, kinds: Mapping[nn.Module, Hashable], live: LiveBytes) -> None:
        self._kinds, self._live, self._alike = kinds, live, defaultdict(list)
        for layer, kind in kinds.items():
            self._alike[kind].append(layer)
        self._kept: dict[nn.Module, int] = {}
        self._previous: tuple[nn.Module, int] | None = None
        self._others: tuple[object, ...] | None = None  # what a layer returns beside the hidden states

    def patches(self) -> list[Patch]:
        return [Patch(layer, "_call_impl", partial(self._call, layer, layer._call_impl)) for layer in self._kinds]

    def _call(self, layer: nn.Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._previous is not None and torch._C._current_graph_task_id() < 0:
            self._kept[self._previous[0]] = self._live.live - self._previous[1]
        self._previous = layer, self._live.live
        alike = self._alike[self._kinds[layer]]
        if layer in alike[2:-1] and alike[1] in self._kept and args and self._others is not None:
            hidden = _Keeping.apply(args[0], max(0, self._kept[alike[1]]), *layer.parameters())
            return (hidden, *self._others[1:]) if self._others else hidden
        output = call(*args, **kwargs)
        self._others = (None, *output[1:]) if isinstance(output, tuple) else () if torch.is_tensor(output) else None
        return output


class _Keeping(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: torch.Tensor, size: int, *weights: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(hidden.new_empty(size, dtype=torch.uint8))
        return torch.empty_like(hidden)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return torch.empty_like(grad), *[None] * (len(ctx.needs_input_grad) - 1)


class _Needs(NamedTuple):
    """Of one call, in bytes beyond its input."""

    kept: int  # for backward, with the recurrent states
    forward: int  # at its peak
    backward: int  # at its peak, beyond what is kept
    operations: int
    keeps_input: bool
    dtype: torch.dtype  # of its output


class _StandIns:
    """In hybrids and mixtures, each kind of mixer, attention and block of experts is counted alone, once for each
    length. From then on it only takes that memory.

    A recurrence that loops over its tokens or their chunks would still take minutes. It is counted at two short
    lengths, since its memory is linear in the tokens.
    """

    def __init__(self, model: nn.Module) -> None:
        parts = [module for module in model.modules() if is_mixer(type(module)) or _holds_experts(module)]
        parts += [module for module in model.modules() if parts and uses_interface(type(module))]
        self._kinds = {module: _kind(module) for module in parts}
        self._needs: dict[Hashable, _Needs] = {}
        self._others: dict[Hashable, list[bool]] = {}  # beside a kind's hidden states: whether each output is given

    def patches(self) -> list[Patch]:
        return [override(part, self._call, part) for part in self._kinds]

    def begin(self, live: LiveBytes, in_4bit: bool) -> None:
        """Attention's needs depend on the pack."""
        self._live, self._in_4bit, self._of_this_pack = live, in_4bit, dict[Hashable, _Needs]()

    def _call(self, forward: Forward, part: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        hidden, kind = args[0] if args else kwargs["hidden_states"], self._kinds[part]
        attends = uses_interface(type(part))
        if hidden.ndim != 3 or any(_is_shared(value) for value in (*args, *kwargs.values()) if value is not hidden):
            return forward(*args, **kwargs)
        trained = [weight for weight in part.parameters() if weight.requires_grad]
        known = self._of_this_pack if attends else self._needs
        tokens, (few, more) = hidden.shape[1], SHORT_RUNS

        def at(length: int) -> _Needs:
            if (key := (kind, hidden.dtype, length, self._in_4bit and _holds_experts(part))) not in known:
                positional, named = tree_map(partial(_shortened, hidden, length), (args, kwargs))
                known[key], self._others[kind] = self._count(forward, positional, named, trained)
            return known[key]

        # Filling up a chunk takes a few operations too.
        if is_mixer(type(part)) and tokens > more and at(few).operations + 8 < at(more).operations:
            pairs = zip(at(few)[:3], at(more)[:3], strict=True)
            kept, ahead, back = (high + max(0, high - low) * (tokens - more) // (more - few) for low, high in pairs)
            needs = at(more)._replace(kept=kept, forward=ahead, backward=back)
        else:
            needs = at(tokens)
        if attends and any(self._others[kind]):  # later layers may read that
            return forward(*args, **kwargs)
        output = _Taking.apply(hidden, needs, *trained)
        return (output, *[None] * len(self._others[kind])) if self._others[kind] else output

    def _count(
        self, forward: Forward, args: Any, kwargs: Any, trained: list[nn.Parameter]
    ) -> tuple[_Needs, list[bool]]:
        """Unseen by the count under way, and by a checkpoint around it."""
        live, peak, hidden = self._live, self._live.peak, args[0] if args else kwargs["hidden_states"]
        uncached = torch.autocast("cpu", enabled=torch.is_autocast_enabled("cpu"), cache_enabled=False)
        saved = set()

        def note(tensor: torch.Tensor) -> torch.Tensor:
            saved.add(id(tensor.untyped_storage()))
            return tensor.detach()

        with torch.enable_grad(), uncached, torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            start = live.peak = live.live
            operations, output = live.operations, forward(*args, **kwargs)
        output, *others = output if isinstance(output, tuple) else (output,)
        others = [other is not None for other in others]
        kept, in_forward = live.live - start - output.nbytes, live.peak - start
        operations, upstream = live.operations - operations, torch.empty_like(output)
        after = live.peak = live.live
        with torch.autocast("cpu", enabled=False):
            torch.autograd.grad(output, [hidden, *trained], upstream, allow_unused=True)
        keeps_input = id(hidden.untyped_storage()) in saved
        needs = _Needs(max(0, kept), in_forward, live.peak - after, operations, keeps_input, output.dtype)
        live.peak = peak
        return needs, others


def _holds_experts(module: nn.Module) -> bool:
    return not is_layer(module) and any(map(is_stacked, module.children()))


def _is_shared(argument: object) -> bool:
    """With other layers, as keys and values can be."""
    return isinstance(argument, Mapping | list) or getattr(argument, "requires_grad", False)


def _shortened(hidden: torch.Tensor, length: int, value: Any) -> object:
    if value is hidden:
        return hidden.detach()[:, :length].clone().requires_grad_()
    return value[:, :length] if isinstance(value, torch.Tensor) and value.shape[:2] == hidden.shape[:2] else value


class _Taking(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: torch.Tensor, needs: _Needs, *weights: torch.Tensor) -> torch.Tensor:
        ctx.needs, ctx.dtype = needs, hidden.dtype
        hidden.new_empty(needs.forward, dtype=torch.uint8)
        ctx.save_for_backward(hidden.new_empty(needs.kept, dtype=torch.uint8), hidden if needs.keeps_input else None)
        return torch.empty_like(hidden, dtype=needs.dtype)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        ctx.saved_tensors[0].new_empty(ctx.needs.backward)
        return torch.empty_like(grad, dtype=ctx.dtype), *[None] * (len(ctx.needs_input_grad) - 1)
