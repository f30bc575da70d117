"""The trained weights as they were when training started."""

import os
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from peft import PeftModel
from torch import nn

from hf_pack.model.inventory import inventory_of

SAMPLED = 1024  # numbers of each weight, for the digest


class Start:
    """Adapters wait in the host's memory. A whole model waits in a file without a name, unless it is needed `often`."""

    def __init__(self, model: nn.Module, folder: str, often: bool) -> None:
        _reshard(model)
        self.model, self._names = model, [name for name, weight in model.named_parameters() if weight.requires_grad]
        samples = (weight.flatten()[:: 1 + weight.numel() // SAMPLED].float().cpu() for weight in self._weights())
        self.digest = f"{zlib.crc32(b''.join(own.numpy().tobytes() for own in samples)):08x}"
        self._copies: list[torch.Tensor] | None = None
        if often or isinstance(model, PeftModel):
            self._copies = [weight.to("cpu", copy=True) for weight in self._weights()]
        else:
            os.makedirs(folder, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
            torch.save(self._weights(), self._file)

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Inside, the model has those weights, and the present ones wait in their place."""
        if (others := self._copies) is None:
            self._file.seek(0)
            others = torch.load(self._file, map_location="cpu", weights_only=True)
        swapped = 0
        try:
            for swapped in self._swaps(others, len(others)):  # noqa: B007
                pass
            yield
        finally:
            for _ in self._swaps(others, swapped):
                pass

    def _swaps(self, others: list[torch.Tensor], count: int) -> Iterator[int]:
        _reshard(self.model)
        torch.clear_autocast_cache()
        for at, weight in enumerate(self._weights()[:count]):
            present = weight.to("cpu", copy=True)
            weight.copy_(others[at])
            others[at] = present
            yield at + 1

    def _weights(self) -> list[torch.Tensor]:
        """Of a sharded one, this rank's part."""
        weights = dict(self.model.named_parameters())
        return [getattr(weights[name], "_local_tensor", weights[name]).detach() for name in self._names]


def _reshard(model: nn.Module) -> None:
    for unit in inventory_of(model).shards:
        unit.reshard()
