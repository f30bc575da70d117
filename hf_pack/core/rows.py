"""A padded call, as the stock model takes it."""

from dataclasses import dataclass
from typing import Any, TypeGuard

import numpy as np
import torch

from hf_pack.core.pack import starts_of

Arguments = dict[str, Any]  # of a call, by name

CACHES = ("cache", "past_key_values", "cache_params")


@dataclass(frozen=True)
class Rows:
    """Where the real tokens of a padded batch are.

    attention_mask   [[1, 1, 1],
                      [0, 1, 1]]
    nearest           [0, 1, 2,  3, 3, 4]      for each position, the real token that stands for it in the pack
    """

    real: np.ndarray  # [B, T]

    @classmethod
    def of(cls, given: Arguments) -> "Rows | None":
        """None unless each row is one run of tokens with nothing but padding on either side."""
        ids, mask = given.get("input_ids"), given.get("attention_mask")
        if not has_values(ids) or ids.ndim != 2 or not ids.numel():
            return None
        if mask is None:
            return cls(np.ones(ids.shape, dtype=bool))
        if not has_values(mask) or mask.shape != ids.shape:
            return None
        values = mask.detach().float().cpu().numpy()
        real = values == 1
        runs = np.count_nonzero(np.diff(real.astype(np.int8), prepend=0) == 1, axis=1)
        return cls(real) if (runs == 1).all() and (real | (values == 0)).all() else None

    @property
    def padded(self) -> bool:
        return not self.real.all()

    @property
    def starts(self) -> np.ndarray:
        return self.real.argmax(1)

    @property
    def nearest(self) -> np.ndarray:
        lengths = self.real.sum(1)
        within = np.clip(np.arange(self.real.shape[1]) - self.starts[:, None], 0, lengths[:, None] - 1)
        return (starts_of(lengths)[:, None] + within).ravel()

    def unpadded(self, values: torch.Tensor) -> list[np.ndarray]:
        rows = np.broadcast_to(values.cpu().numpy(), self.real.shape).astype(np.int64)
        return [row[real] for row, real in zip(rows, self.real, strict=True)]


def has_values(tensor: object) -> TypeGuard[torch.Tensor]:
    """Not a fake or a meta tensor, nor a pack's ids."""
    return type(tensor) is torch.Tensor and not tensor.is_meta
