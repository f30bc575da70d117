"""From a pack to the inputs of its model, and the ways in which it can be run.

Only this file knows which tensors a model reads, and along which axis their tokens lie. The code that runs a pack has
a `Call` select, pad and name them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property

import numpy as np
import torch
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from hf_pack.attention.segments import Segments
from hf_pack.core.example import DECODER, IGNORE, TokenSequence
from hf_pack.core.pack import Pack, PackedIds, on_device, padding_id, row_tensors, text_type
from hf_pack.core.patches import Forward, Patch
from hf_pack.core.pictures import joined
from hf_pack.core.traits import Traits
from hf_pack.model import families
from hf_pack.model.features import Features
from hf_pack.model.head import Head
from hf_pack.model.inspection import ROUTES, Inventory, inputs_of, inventory_of, routes, text_config
from hf_pack.model.parallel import Parallel
from hf_pack.model.recompute import Saving, savings_of, savings_with_shared_keys
from hf_pack.model.routing import coefficient_of
from hf_pack.model.states import Blocks, States

ROW = ("input_ids", "position_ids", "token_type_ids")
Tensors = dict[str, torch.Tensor]
Compiler = tuple[str, str | None]  # torch.compile's backend and mode


class Layout(StrEnum):
    """From fastest to safest."""

    FLAT = "flat"  # one row; attention goes through our function
    ISOLATED = "isolated"  # one row; each attention module runs example by example
    PADDED = "padded"  # length-sorted padded blocks
    SINGLE = "single"  # one example at a time, for models that padding disturbs

    @property
    def packed(self) -> bool:
        return self in (Layout.FLAT, Layout.ISOLATED)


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
    """One run of a pack."""

    model: PreTrainedModel
    forward: Forward  # the model's stock one
    traits: Traits
    pack: Pack
    tensors: Tensors  # see `flat_tensors`
    options: dict[str, object] = field(default_factory=dict)  # passed on to the model
    compiler: Compiler | None = None
    features: Features | None = None  # of the pack's pictures, unless the model is to be given their pixels

    @property
    def device(self) -> torch.device:
        return next(iter(self.tensors.values())).device

    @cached_property
    def inventory(self) -> Inventory:
        return inventory_of(self.model)

    @property
    def parallel(self) -> Parallel:
        return Parallel.within(self.inventory)

    @cached_property
    def parameters(self) -> set[str]:
        return self.inventory.cached(("parameters", self.forward), lambda: inputs_of(self.model, self.forward))

    @property
    def takes_positions(self) -> bool:
        return "position_ids" in self.parameters and not self.traits.has_decoder

    @cached_property
    def output_lengths(self) -> list[int]:
        return [length for example in self.pack.examples for length in self.traits.output_lengths(example)]

    @property
    def routes(self) -> bool:
        """The model hands out its routers' logits."""
        return bool(self.options.get("output_router_logits", routes(self.model)))

    def savings(self, strategy: Strategy) -> dict[torch.nn.Module, Saving]:
        asked = savings_with_shared_keys(self.inventory)
        if (memory_plan := self.pack.options.memory_plan) is None:
            return asked
        level = memory_plan.level_for(self.pack.computed_tokens if strategy.sharing else self.pack.tokens)
        return asked | savings_of(self.model, level._replace(tiled=level.tiled and strategy.tiles and not self.routes))

    # What goes in.

    def select(self, positions: np.ndarray | slice) -> Tensors:
        index = positions if isinstance(positions, slice) else on_device(positions, self.device)
        return {name: tensor[index] for name, tensor in self.tensors.items()}

    @cached_property
    def looks_ahead(self) -> bool:
        """Some of the pack's tokens attend to later ones, and which they are differs from example to example."""
        sight = self.traits.sight
        return sight is not None and any(sight.spans_ahead(one.token_type_ids) for one in self.pack.sequences)

    def pictures(
        self, sequences: Sequence[TokenSequence], kept: np.ndarray | None = None
    ) -> tuple[Tensors, list[Patch]]:
        """What a call on these sequences needs beside their tokens, of which it may have `kept` some."""
        if self.features is not None:
            return self.features.shown(sequences, kept)
        parts = [picture.pixels() for sequence in sequences for picture in sequence.pictures]
        return {name: on_device(values, self.device) for name, values in (joined(parts) if parts else {}).items()}, []

    def row_arguments(self, tensors: Tensors, segments: Segments, kept: np.ndarray | None) -> dict[str, object]:
        """With a mask present, transformers does not search position_ids for boundaries, which would stall a GPU."""
        row = {name: tensor[None] for name, tensor in tensors.items()}
        if self.traits.sight is not None and self.traits.sight.form is not None and not self.looks_ahead:
            row.pop("token_type_ids", None)
        if (
            segments.numbers is not None
        ):  # the model reads them only for its masks, whose rule takes an example's number
            blocks = Blocks(segments.keys.tolist(), [segments.numbers.tolist()], self.device)
            (row["token_type_ids"],) = blocks.pad(self.tensors["token_type_ids"], text_type(self.traits))
        if self.features is not None and (offsets := self.features.offsets(self.pack.sequences)) is not None:
            offsets = np.pad(offsets, ((0, self.pack.filler), (0, 0))) if kept is None else offsets[kept]
            row["position_ids"] = row["position_ids"] + on_device(offsets.T[:, None], self.device)
        row["attention_mask"] = torch.ones_like(row["input_ids"])
        if self.traits.has_decoder:
            row["decoder_input_ids"] = self._decoder_input_ids()[None]
            row["decoder_attention_mask"] = torch.ones_like(row["decoder_input_ids"])
        return self.arguments(**row)

    def padded(
        self, inputs: Blocks, outputs: Blocks, labelled: bool = False, pad_id: int | None = None
    ) -> list[Tensors]:
        """For each block, what a padding collator would give. `outputs` lays out the rows of logits."""
        pad_id = padding_id(self.traits) if pad_id is None else pad_id
        columns = {
            "input_ids": inputs.pad(self.tensors["input_ids"], pad_id),
            "attention_mask": [mask.long() for mask in inputs.masks],
        }
        if "token_type_ids" in self.tensors:
            columns["token_type_ids"] = inputs.pad(self.tensors["token_type_ids"], text_type(self.traits))
        if self.traits.has_decoder:
            columns["decoder_input_ids"] = outputs.pad(self._decoder_input_ids(), pad_id)
        if labelled:  # as the dataset has them: whether a first label is a target is for the model's loss to say
            given = [np.asarray(example.labels) for example in self.pack.examples]
            joined = np.stack(given) if self.traits.pooled else np.concatenate(given)
            labels = outputs.pad(on_device(joined, self.device), IGNORE)
            columns["labels"] = [block[:, 0] for block in labels] if self.traits.pooled else labels
        return [dict(zip(columns, block, strict=True)) for block in zip(*columns.values(), strict=True)]

    def head_arguments(self, positions: int) -> dict[str, object]:
        """Stand-ins that let the stock forward reach its head when the backbone is a stub."""
        ids = torch.zeros((1, positions), dtype=torch.int64, device=self.device)
        names = ["input_ids", "decoder_input_ids"] if self.traits.has_decoder else ["input_ids"]
        arguments = self.arguments(**dict.fromkeys(names, ids))
        arguments.pop("output_hidden_states", None)
        return arguments | ({"output_router_logits": False} if self.routes else {})

    def arguments(self, **tensors: torch.Tensor) -> dict[str, object]:
        """Keyword arguments for the stock forward: those of `tensors` that it names, and no cache."""
        as_input = self.traits.head_kind.as_input
        if "token_type_ids" in tensors and self.traits.sight is not None and self.traits.sight.types:
            tensors[self.traits.sight.types] = tensors.pop("token_type_ids")
        named = {name: as_input(tensor) for name, tensor in tensors.items() if name in self.parameters}
        options = ({"output_router_logits": True} if vars(self.model).get(ROUTES) else {}) | self.options
        caches = "kwargs" in self.parameters and getattr(text_config(self.model), "use_cache", False)
        if isinstance(self.model, PreTrainedModel) and ("use_cache" in self.parameters or caches):
            return {**named, "use_cache": False, **options}
        return {**named, **options}

    def _decoder_input_ids(self) -> torch.Tensor:
        """Flat, shifted within each example. Without labels, each example has just the decoder's start token."""
        decoded = [example.sequences.get(DECODER) for example in self.pack.examples]
        labels = np.concatenate([[IGNORE] if sequence is None else sequence.target_labels for sequence in decoded])
        blocks = Blocks(self.output_lengths, [list(range(len(decoded)))], self.device)
        (rows,) = blocks.pad(on_device(labels, self.device), IGNORE)
        return blocks.flatten([families.decoder_inputs(self.model, rows)])

    # What comes out.

    def result(self, output: ModelOutput) -> torch.Tensor:
        return self.traits.head_kind.read(output)

    def states(self, rows: torch.Tensor | None, head: Head | None = None) -> States:
        states = States.of(self.pack, self.traits, rows, head)
        states.router_coefficient = coefficient_of(self.model) if self.routes else 0.0
        return states


def flat_tensors(pack: Pack, traits: Traits, row: Tensors, device: torch.device) -> Tensors:
    """The ids, positions and any token types, each [T]. `row` holds those that the caller has, as collated."""
    needed = (
        {"position_ids", "token_type_ids"} if any(one.marks is not None for one in pack.sequences) else {"position_ids"}
    )
    if missing := (needed if row else set(ROW)) - row.keys():  # the caller picked keys out of the batch, or has none
        made = row_tensors(pack, traits)
        row = row | {name: on_device(made[name], device) for name in ROW if name in missing and name in made}
    if (shape := tuple(row["input_ids"].shape)) != (1, sum(pack.lengths) + pack.filler):
        raise ValueError(f"input_ids of shape {shape} are not the row of {pack}. Pass the batch as collated.")
    return {name: (value.plain() if isinstance(value, PackedIds) else value)[0] for name, value in row.items()}
