"""What goes into one run of a pack, and the ways in which it can be run."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel

from hf_pack.core.example import DECODER, IGNORE
from hf_pack.core.pack import Pack, on_device
from hf_pack.core.traits import Traits
from hf_pack.model import families
from hf_pack.model.head import Head
from hf_pack.model.inspection import Inventory, inventory_of, parameters_of, routes, text_config
from hf_pack.model.recompute import Saving, savings_of
from hf_pack.model.states import Blocks, States

Compiler = tuple[str, str | None]  # torch.compile's backend and mode


class Layout(StrEnum):
    """From fastest to safest."""

    FLAT = "flat"  # one row; attention goes through our function
    ISOLATED = "isolated"  # one row; each attention module runs example by example
    PADDED = "padded"  # length-sorted padded blocks
    SINGLE = "single"  # one example at a time, for models that padding disturbs


@dataclass(frozen=True)
class Strategy:
    layout: Layout = Layout.FLAT
    varlen: bool = False
    split_head: bool = True  # the head can be applied to chunks of hidden states
    sharing: bool = False  # computing a common prefix once is exact
    fused: bool = False  # layers that qualify run through hf_pack.fused
    own_loss: bool = False  # the model's loss is not the task's usual one, so the model has to compute it
    thins: bool = False  # the last layer may leave out the positions that the loss does not read
    tiles: bool = False  # MLPs and norms may take a part of the tokens at a time


@dataclass
class Call:
    model: PreTrainedModel
    forward: Callable[..., Any]  # the model's stock forward
    traits: Traits
    pack: Pack
    tensors: dict[str, torch.Tensor]  # input_ids, position_ids and any token_type_ids, each [T]
    options: dict[str, Any] = field(default_factory=dict)  # passed on to the model
    compiler: Compiler | None = None

    @property
    def device(self) -> torch.device:
        return self.tensors["input_ids"].device

    @cached_property
    def inventory(self) -> Inventory:
        return inventory_of(self.model)

    @cached_property
    def parameters(self) -> set[str]:
        return self.inventory.cached(("parameters", self.forward), lambda: set(parameters_of(self.forward)))

    @cached_property
    def output_lengths(self) -> list[int]:
        return [length for example in self.pack.examples for length in self.traits.output_lengths(example)]

    def savings(self, strategy: Strategy) -> dict[torch.nn.Module, Saving]:
        if (memory_plan := self.pack.options.memory_plan) is None:
            return {}
        level = memory_plan.level_for(self.pack.computed_tokens if strategy.sharing else self.pack.tokens)
        return savings_of(self.model, level._replace(tiled=level.tiled and strategy.tiles and not self.routes))

    def states(self, rows: torch.Tensor | None, head: Head | None = None) -> States:
        return States.of(self.pack, self.traits, rows, head)

    def arguments(self, **tensors: torch.Tensor) -> dict[str, Any]:
        """Keyword arguments for the stock forward: those of `tensors` that it names, and no cache."""
        as_input = self.traits.head_kind.as_input
        arguments: dict[str, Any] = {
            name: as_input(value) for name, value in tensors.items() if name in self.parameters
        }
        caches = "kwargs" in self.parameters and getattr(text_config(self.model), "use_cache", False)
        if isinstance(self.model, PreTrainedModel) and ("use_cache" in self.parameters or caches):
            arguments["use_cache"] = False
        return arguments | self.options

    def decoder_input_ids(self) -> torch.Tensor:
        """Flat, shifted within each example. Without labels, each example has just the decoder's start token."""
        lengths, decoded = self.output_lengths, [example.sequences.get(DECODER) for example in self.pack.examples]
        labels = np.concatenate([[IGNORE] if sequence is None else sequence.target_labels for sequence in decoded])
        blocks = Blocks(lengths, [list(range(len(lengths)))], self.device)
        return blocks.flatten(
            [families.decoder_inputs(self.model, blocks.pad(on_device(labels, self.device), IGNORE)[0])]
        )

    def head_arguments(self, positions: int) -> dict[str, Any]:
        """Stand-ins that let the stock forward reach its head when the backbone is a stub."""
        ids = self.tensors["input_ids"].new_zeros((1, positions))
        arguments = self.arguments(input_ids=ids, **({"decoder_input_ids": ids} if self.traits.has_decoder else {}))
        arguments.pop("output_hidden_states", None)
        return arguments | ({"output_router_logits": False} if self.routes else {})

    @property
    def routes(self) -> bool:
        """The model adds a mixture-of-experts router loss."""
        return bool(self.options.get("output_router_logits", routes(self.model)))

    def router_loss(self, output: Any) -> torch.Tensor | None:
        auxiliary = getattr(output, "aux_loss", None)
        if not isinstance(auxiliary, torch.Tensor):
            return None
        config = text_config(self.model)
        return auxiliary * getattr(config, "router_aux_loss_coef", getattr(config, "aux_loss_coef", 0.0))

    def result(self, output: Any) -> torch.Tensor:
        return self.traits.head_kind.read(output)
