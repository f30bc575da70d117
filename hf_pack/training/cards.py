"""What each of several cards holds of a model, in each way of spreading it. For `estimate_fit`."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from torch import nn

from hf_pack.model.zero import layers_in

DDP, ZERO_2, FSDP, IN_RAM = "DDP", "ZeRO-2", "FSDP2", "FSDP2 with its shards in RAM"
SPREADS = {  # by their traffic, each with its flags for accelerate launch and for hf-pack train
    DDP: ("", ""),
    ZERO_2: (" --use_deepspeed --zero_stage 2", ""),
    FSDP: ("", " --fsdp true"),
    IN_RAM: ("", """ --fsdp true --fsdp_config '{"cpu_offload": true}'"""),
}
ZERO_BUCKETS = 2 * 10**9  # bytes, by default
NF4_BYTES = (4 + 8 / 64 + 32 / (64 * 256)) / 8  # per weight, with double quantisation


class Held(NamedTuple):
    """The bytes on a card that do not depend on the pass. What is trained is in float32."""

    weights: int
    adapters: int
    gradients: int
    optimizer: int

    def under_zero_2(self, cards: int, itemsize: int) -> "Held":
        """The trained weights are whole in the compute type. Their copies in float32 are divided."""
        saved = self.gradients - self.gradients * itemsize // 4
        weights, adapters = (self.weights, self.adapters - saved) if self.adapters else (self.weights - saved, 0)
        return Held(
            weights, adapters, self.gradients // cards, (self.optimizer + self.gradients) // cards + ZERO_BUCKETS
        )

    def shards(self, cards: int, quantised: Collection[nn.Parameter]) -> tuple["Held", int]:
        """A card's share under FSDP2, and the bytes that stay whole: the scales and experts that are in 4 bits."""
        whole = int(sum(one.numel() * (NF4_BYTES - 0.5 * (one.ndim == 2)) for one in quantised))
        return Held._make(size // cards for size in self._replace(weights=self.weights - whole)), whole


def gathered_bytes(model: nn.Module, quantised: Collection[nn.Parameter], itemsize: int) -> int:
    """What FSDP2 has whole at once: all outside the layers, and two layers, each with a buffer or a gradient."""
    packed = set(quantised)

    def size(weights: Iterable[nn.Parameter]) -> int:
        sharded = (one for one in weights if one.ndim < 3 or one not in packed)
        return int(sum(one.numel() * (0.5 if one in packed else itemsize + 4 * one.requires_grad) for one in sharded))

    layers = [size(layer.parameters()) for layer in layers_in(model)]
    return size(model.parameters()) - sum(layers) + 4 * max(layers, default=0)
