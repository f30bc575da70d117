"""Everything that is changed on a model while it runs one row.

Which modules are changed, and how, is worked out once per model and way of running. A row adds only its boundaries.
A layer is wired when it is called, so that the first operator need not wait for the last layer's wiring.
Attention goes to a function registered with transformers, mixers run per example, and a few families get a patch. The
boundaries are bound into each checkpointed function, so they survive recomputation.
"""

from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from transformers import PreTrainedConfig

from hf_pack import attention
from hf_pack.attention.segments import Segments
from hf_pack.core.example import IGNORE
from hf_pack.core.hooks import users_hooks
from hf_pack.core.pack import on_device, starts_of
from hf_pack.core.patches import Forward, Patch, lock_of, override, patched
from hf_pack.model import families, fusing
from hf_pack.model.families import BY_TOKEN
from hf_pack.model.fusing import is_gated_mlp, is_lora
from hf_pack.model.inputs import Call, Compiler
from hf_pack.model.inspection import Inventory, is_layer, last_layers
from hf_pack.model.mixers import per_example
from hf_pack.model.recompute import Saving, run_saving

_CHECKPOINT_FUNCTIONS = ("_gradient_checkpointing_func", "checkpoint_fn")  # transformers' and torch's
MIXERS = "per-example mixers"
MOST_READ = 0.75  # of the positions; above that, nothing is gained
Thinned = tuple[list[nn.Module], torch.Tensor]  # layers, and the rows that are read after them


class Options(NamedTuple):
    isolated: bool  # attention modules run example by example, instead of through the interface
    restart_tables: bool  # the model takes no position_ids, so its position tables run example by example
    fused: bool
    compiler: Compiler | None


class Row(NamedTuple):
    sides: dict[str, Segments]  # see `sides_of`
    use_varlen: bool
    attended: attention.Attended
    thinned: Thinned | None
    savings: dict[nn.Module, Saving]


class _Place(NamedTuple):
    """A module that needs the row's boundaries."""

    name: str
    module: nn.Module
    side: str


class Wiring:
    """Of a model down to its layers, or of what is inside one layer."""

    def __init__(self, inventory: Inventory, options: Options) -> None:
        self._inventory, self._options = inventory, options
        self._configured = [module for module in inventory.modules if "config" in vars(module)]
        self._checkpoints = [
            (module, name) for module in inventory.modules for name in _CHECKPOINT_FUNCTIONS if name in vars(module)
        ]
        self._fixed: list[Patch] = []
        self._layers: list[_Place] = []
        self._per_example: list[_Place] = []
        self._attending: list[_Place] = []
        self._quirky: list[_Place] = []
        self._scopes: dict[tuple[tuple[nn.Module, ...], bool], tuple[list[Patch], set[nn.Module]]] = {}
        if inventory.name and options.compiler is not None:
            self._fixed += _compiled_parts(inventory.model, options.compiler)
        within = None  # the module, if any, that already runs example by example
        for name, module in inventory.named[1:] if inventory.name else inventory.named:  # a layer is in the model's
            if within is not None and name.startswith(within):
                continue
            if name and self._runs_per_example(type(module)):
                within = name + "."
                self._per_example.append(_place(name, module))
            else:
                self._sort(name, module)
            whole = within == name + "." or is_lora(module)
            for inner in module.modules() if whole else [module]:
                self._fixed += families.staying_trainable(inner)

    def for_row(self, row: Row) -> list[Patch]:
        """The patches that depend on the row, or on values that may have changed since the last one."""
        isolated = self._options.isolated
        patches = [] if isolated else use_attention(self._configured, attention.NAME)
        patches += [override(layer, self._run_layer, layer, name, row) for name, layer, _ in self._layers]
        for _, module, side in self._per_example:
            patches.append(override(module, per_example, row.sides[side], isolated))
            if families.is_mixer(type(module)):
                row.attended.kernels.add(MIXERS)
        for _, module, side in self._attending:
            binding = attention.Binding(row.sides[side], row.use_varlen, row.attended)
            patches.append(Patch(module, attention.BINDING, binding))
        for name, module, side in self._quirky:
            patches += families.quirks(name, module, row.sides[side])
        return patches

    def whole(self, for_row: list[Patch]) -> list[Patch]:
        """All patches, and more that bind them to each checkpointed call, which is repeated after they are undone."""
        bound = [
            Patch(module, name, partial(self._checkpoint, vars(module)[name], module, for_row))
            for module, name in self._checkpoints
        ]
        return self._fixed + for_row + bound

    def beside(self, parts: tuple[nn.Module, ...], for_row: list[Patch]) -> list[Patch]:
        """The patches that matter while `parts` are not run."""
        return self._select(parts, for_row, within=False)

    def _select(self, parts: tuple[nn.Module, ...], for_row: list[Patch], within: bool) -> list[Patch]:
        """The patches on modules within `parts`, or outside them. Those on configs and functions matter either way."""
        if (parts, within) not in self._scopes:
            inside = {module for part in parts for module in part.modules()}
            self._scopes[parts, within] = [patch for patch in self._fixed if (patch.target in inside) is within], inside
        fixed, inside = self._scopes[parts, within]
        return fixed + [
            patch for patch in for_row if not isinstance(patch.target, nn.Module) or (patch.target in inside) is within
        ]

    def _run_layer(self, forward: Forward, layer: nn.Module, name: str, row: Row, /, *args: Any, **kwargs: Any) -> Any:
        wiring = wiring_of(self._inventory.of_layer(layer, name), self._options)
        saving = row.savings.get(layer)
        tiled = saving is not None and saving.tiled
        thin = thinning(layer, row.thinned[1]) if row.thinned and layer in row.thinned[0] and not tiled else []
        with patched(patches := wiring.whole(wiring.for_row(row) + thin)):
            if saving is None:
                return forward(*args, **kwargs)
            return run_saving(forward, layer, saving, self._inventory.root, patches, *args, **kwargs)

    def _checkpoint(
        self,
        checkpoint: Forward,
        owner: nn.Module,
        for_row: list[Patch],
        function: Forward,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        needed = self._select((owner,), for_row, within=True)

        def rewired(*args: Any, **kwargs: Any) -> Any:
            with lock_of(self._inventory.root), patched(needed):
                return function(*args, **kwargs)

        return checkpoint(rewired, *args, **kwargs)

    def _sort(self, name: str, module: nn.Module) -> None:
        if families.uses_interface(type(module)):
            self._attending.append(_place(name, module))
        if families.has_quirks(module):
            self._quirky.append(_place(name, module))
        if name and is_layer(module):
            self._layers.append(_place(name, module))
        if self._options.fused:
            self._fixed += fusing.fused_forms(module)

    def _runs_per_example(self, kind: type[nn.Module]) -> bool:
        return (
            families.is_mixer(kind)
            or (self._options.isolated and families.is_attention(kind))
            or (self._options.restart_tables and families.is_position_table(kind))
        )


def sides_of(segments: Segments, decoder: Segments | None) -> dict[str, Segments]:
    """The boundaries for a module that reads the input, for one of a decoder, and for attention between the two."""
    if decoder is None:
        return dict.fromkeys(("input", "decoder", "cross"), segments)
    return {"input": segments, "decoder": decoder, "cross": Segments(decoder.queries, segments.keys)}


def wiring_of(inventory: Inventory, options: Options) -> Wiring:
    return inventory.cached(options, lambda: Wiring(inventory, options))


def use_attention(modules: Iterable[nn.Module], implementation: str) -> list[Patch]:
    """Set on every distinct config, because some models hand copies to their parts."""
    configs = {id(config): config for module in modules if (config := vars(module).get("config")) is not None}
    return [
        Patch(config, "_attn_implementation_internal", implementation)
        for config in configs.values()
        if isinstance(config, PreTrainedConfig)
    ]


def _place(name: str, module: nn.Module) -> _Place:
    side = "input" if "decoder" not in name.split(".") else "cross" if families.is_cross_attention(name) else "decoder"
    return _Place(name, module, side)


def _compiled_parts(layer: nn.Module, compiler: Compiler) -> list[Patch]:
    """Compiles a layer's parts rather than the model: one compilation serves all layers, inside any checkpoint."""
    parts = [part for child in layer.children() for part in (child if isinstance(child, nn.ModuleList) else [child])]
    return [
        Patch(part, "forward", partial(_compiled(type(part).forward, *compiler), part))
        for part in parts
        if "forward" not in vars(part)
    ]


@cache
def _compiled(forward: Forward, backend: str, mode: str | None) -> Forward:
    """For rows of any length, so that none has to be filled up."""
    return torch.compile(forward, backend=backend, mode=mode, dynamic=True)


def thinned(call: Call, source: np.ndarray | None, rows: int) -> Thinned | None:
    """The last layer's feed-forward part need only run where the loss reads. A classifier of six layers saves a ninth.

    No later attention looks at the other positions, so they are left at zero. `source` is the row that stands for each
    token, where prefixes are shared.
    """
    layers = call.inventory.cached("layers", lambda: last_layers(call.inventory))
    if not layers or call.options.get("output_hidden_states") or call.traits.has_decoder or not _token_wise(layers[-1]):
        return None
    if users_hooks(part for layer in layers for part in layer.modules()):  # one would see zeros at the other positions
        return None
    layers = layers[-1:] if call.routes else layers  # a router's statistics are of every position
    read = positions_read(call)
    read = np.unique(read if source is None else source[read])
    return (layers, on_device(read, call.device)) if 0 < len(read) <= MOST_READ * rows else None


def positions_read(call: Call) -> np.ndarray:
    """A head that pools is taken to read first tokens, until verification says otherwise."""
    if call.traits.pooled:
        return starts_of(call.pack.lengths)
    targets = np.flatnonzero(call.states(None).labels != IGNORE)
    return targets - 1 if call.traits.causal else targets


def thinning(layer: nn.Module, rows: torch.Tensor) -> list[Patch]:
    def at_rows(function: Callable[[torch.Tensor], torch.Tensor]) -> Callable[[torch.Tensor], torch.Tensor]:
        def thin(x: torch.Tensor) -> torch.Tensor:
            index = rows.to(x.device)
            values = function(x.index_select(1, index))
            return values.new_zeros((*x.shape[:2], values.shape[-1])).index_copy(1, index, values)

        return thin

    return [Patch(module, name, at_rows(getattr(module, name))) for module, name in _token_wise(layer)]


def _token_wise(layer: nn.Module) -> list[tuple[nn.Module, str]]:
    if any(getattr(module, "chunk_size_feed_forward", 0) for module in (layer, *layer.children())):
        return []
    found = [(module, name) for module in (layer, *layer.children()) for name in BY_TOKEN if hasattr(module, name)]
    return found[:1] or [(module, "forward") for module in layer.children() if _is_mlp(module)][-1:]


def _is_mlp(module: nn.Module) -> bool:
    return is_gated_mlp(module) or families.is_sparsified_mlp(module)
