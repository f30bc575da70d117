"""Between a flat row and padded blocks of its examples."""

from collections.abc import Sequence

import numpy as np
import torch

from hf_pack.core.pack import on_device, starts_of

KEPT_SHARE = 0.75  # a block is closed before its shortest member falls below this share of its longest
FREE_PADDING = 8  # tokens of padding per member that are not worth another pass


def length_groups(lengths: Sequence[int]) -> list[list[int]]:
    """Indices, longest first, in groups that need little padding."""
    groups: list[list[int]] = []
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        if groups and lengths[index] >= min(lengths[groups[-1][0]] * KEPT_SHARE, lengths[groups[-1][0]] - FREE_PADDING):
            groups[-1].append(index)
        else:
            groups.append([index])
    return groups


class Blocks:
    """The examples of a row, as one right-padded block [members, longest] per group."""

    def __init__(self, lengths: Sequence[int], groups: list[list[int]], device: torch.device) -> None:
        sizes, starts = np.array(lengths), starts_of(lengths)
        self.masks: list[torch.Tensor] = []
        self._indices: list[torch.Tensor] = []
        restore, offset = np.empty(sizes.sum(), dtype=np.int64), 0
        for group in groups:
            steps = np.arange(sizes[group].max())
            real = steps < sizes[group, None]
            index = np.where(real, starts[group, None] + steps, 0)
            restore[index[real]] = offset + np.flatnonzero(real)
            offset += real.size
            self.masks.append(on_device(real, device))
            self._indices.append(on_device(index, device))
        self._restore = on_device(restore, device)

    def pad(self, flat: torch.Tensor, value: float) -> list[torch.Tensor]:
        """[T, ...] -> one [members, longest, ...] per group."""
        blocks = flat.index_select(0, torch.cat([index.flatten() for index in self._indices]).to(flat.device))
        masks = [mask.to(flat.device) for mask in self.masks]  # a model may end on another GPU than it starts on
        return [
            block.unflatten(0, mask.shape).masked_fill(~mask.view(*mask.shape, *[1] * (flat.ndim - 1)), value)
            for block, mask in zip(blocks.split([mask.numel() for mask in masks]), masks, strict=True)
        ]

    def flatten(self, blocks: Sequence[torch.Tensor]) -> torch.Tensor:
        """The inverse of `pad`."""
        rows = [block[:, : mask.shape[1]].flatten(0, 1) for block, mask in zip(blocks, self.masks, strict=True)]
        joined = rows[0] if len(rows) == 1 else torch.cat(rows)
        return joined.index_select(0, self._restore.to(joined.device))


def padded(flat: torch.Tensor, lengths: Sequence[int], value: float) -> torch.Tensor:
    """[T, ...] -> [examples, longest, ...], as a padding collator would have laid them out."""
    return Blocks(lengths, [list(range(len(lengths)))], flat.device).pad(flat, value)[0]
