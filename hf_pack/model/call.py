"""What goes into one run of a pack, and what comes out of it, whichever way it is run."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import Any

import torch
from transformers import PreTrainedModel

from hf_pack.attention.interface import Attended
from hf_pack.core.example import IGNORE, Task, Traits
from hf_pack.core.pack import Pack
from hf_pack.model import families
from hf_pack.model.inspection import first_output, parameters_of, text_config
from hf_pack.model.inventory import Inventory, inventory_of
from hf_pack.model.padding import Blocks


class Layout(StrEnum):
    """From fastest to safest."""

    FUSED = "fused"  # one row; attention goes through our function
    ISOLATED = "isolated"  # one row; each attention module runs example by example
    PADDED = "padded"  # length-sorted padded blocks
    SINGLE = "single"  # one example at a time, for models that padding disturbs


@dataclass(frozen=True)
class Strategy:
    layout: Layout = Layout.FUSED
    varlen: bool = False
    split_head: bool = True  # the head can be applied to chunks of hidden states
    sharing: bool = False  # computing a common prefix once is exact
    shortcuts: bool = False  # layers that qualify run through hf_pack.fused
    own_loss: bool = False  # the model's loss is not the task's usual one, so the model has to compute it


@dataclass
class Call:
    model: Any
    forward: Callable[..., Any]  # the model's stock forward
    traits: Traits
    pack: Pack
    tensors: dict[str, torch.Tensor]  # input_ids, position_ids and any token_type_ids, each [T]
    labels: torch.Tensor | None = None
    options: dict[str, Any] = field(default_factory=dict)  # passed on to the model
    compiler: tuple[str, str | None] | None = None

    @property
    def device(self) -> torch.device:
        return self.tensors["input_ids"].device

    @cached_property
    def inventory(self) -> Inventory:
        return inventory_of(self.model)

    @cached_property
    def parameters(self) -> set[str]:
        return self.inventory.cached(("parameters", self.forward), lambda: set(parameters_of(self.forward)))

    def arguments(self, **tensors: Any) -> dict[str, Any]:
        """Keyword arguments for the stock forward: those of `tensors` that it names, and no cache."""
        arguments = {name: value for name, value in tensors.items() if name in self.parameters}
        caches = "kwargs" in self.parameters and getattr(text_config(self.model), "use_cache", False)
        if isinstance(self.model, PreTrainedModel) and ("use_cache" in self.parameters or caches):
            arguments["use_cache"] = False
        return arguments | self.options

    def decoder_input_ids(self) -> torch.Tensor:
        """Flat, shifted within each example. Without labels, each example has just the decoder's start token."""
        lengths = self.pack.output_lengths
        labels = self.tensors["input_ids"].new_full((len(lengths),), IGNORE) if self.labels is None else self.labels[0]
        blocks = Blocks(lengths, [list(range(len(lengths)))], self.device)
        return blocks.flatten([families.decoder_inputs(self.model, blocks.pad(labels, IGNORE)[0])])

    def head_arguments(self, positions: int) -> dict[str, Any]:
        """Stand-ins that let the stock forward reach its head when the backbone is a stub."""
        ids = self.tensors["input_ids"].new_zeros((1, positions))
        arguments = self.arguments(input_ids=ids, decoder_input_ids=ids if self.traits.task is Task.SEQ2SEQ else None)
        arguments.pop("output_hidden_states", None)
        return arguments | ({"output_router_logits": False} if self.routes else {})

    @property
    def routes(self) -> bool:
        """The model adds a mixture-of-experts router loss."""
        default = getattr(text_config(self.model), "output_router_logits", False)
        return bool(self.options.get("output_router_logits", default))

    def router_loss(self, output: Any) -> torch.Tensor | None:
        auxiliary = getattr(output, "aux_loss", None)
        if not isinstance(auxiliary, torch.Tensor):
            return None
        config = text_config(self.model)
        return auxiliary * getattr(config, "router_aux_loss_coef", getattr(config, "aux_loss_coef", 0.0))

    def result(self, output: Any) -> torch.Tensor:
        return first_output(output, "last_hidden_state" if self.traits.task is Task.FEATURES else "logits")


@dataclass
class Encoded:
    """A pack after the backbone. `states` has one row per row of logits, in the pack's order and without filler."""

    states: torch.Tensor
    head: Callable[[torch.Tensor], torch.Tensor] | None = None  # [C, D] -> [C, V]; None if `states` are the logits
    layers: tuple[torch.Tensor, ...] | None = None  # under output_hidden_states, each [T, D]
    router_loss: torch.Tensor | None = None
    own_losses: torch.Tensor | None = None  # under `own_loss`: the mean loss that stands for each example
    anchor: torch.Tensor | None = None  # logits from the model's ordinary call, which sharded heads hook into
    sharded: bool = False
    attended: Attended = field(default_factory=Attended)

    def logits(self, states: torch.Tensor) -> torch.Tensor:
        return states if self.head is None else self.head(states)
