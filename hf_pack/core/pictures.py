"""Pictures in examples, and how a model takes them.

A picture is what a tower encodes by itself: an image, or one tile of an image that the processor has cut up. Each
stands in the text as a run of placeholders, which all have the same id.
"""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any, Protocol

import numpy as np
import torch
import torch.nn.functional as F

Pixels = dict[str, torch.Tensor]  # by the names that the model's forward has for them
VALUES, GRID = "pixel_values", "image_grid_thw"
KEY_BYTES = 16
NO_SIGHT = "Load a vision-language model, with AutoModelForImageTextToText."


class Image(Protocol):
    """Where the tensors of some pictures come from."""

    def pixels(self, number: int) -> Pixels: ...

    def decode(self, done: dict[Any, Any]) -> None:
        """Does now what `pixels` would do, and keeps the result. `done` is shared by the images of a batch."""

    def undecoded(self) -> "Image": ...


@dataclass
class Tensors:
    """An image that the processor has seen already."""

    parts: Sequence[Mapping[str, Any]]

    def pixels(self, number: int) -> Pixels:
        return {name: torch.as_tensor(values) for name, values in self.parts[number].items()}

    def decode(self, done: dict[Any, Any]) -> None:
        pass

    def undecoded(self) -> "Tensors":
        return self


@dataclass(frozen=True, eq=False)
class Picture:
    key: bytes  # two pictures have the same one only if the tower is given the same numbers
    tokens: int
    image: Image
    number: int = 0  # within that image

    def pixels(self) -> Pixels:
        return self.image.pixels(self.number)

    def undecoded(self) -> "Picture":
        return replace(self, image=self.image.undecoded())

    @property
    def marks(self) -> np.ndarray:
        """A number for each placeholder, which no other has."""
        return np.resize(np.frombuffer(self.key, np.int64), self.tokens) + np.arange(self.tokens)


def key_of(*contents: Any) -> bytes:
    """Of buffers."""
    digest = hashlib.sha256()
    for content in contents:
        digest.update(memoryview(content).nbytes.to_bytes(8))
        digest.update(content)
    return digest.digest()[:KEY_BYTES]


class Form(Enum):
    """What a processor returns for several pictures."""

    SQUARES = auto()  # pixel_values [pictures, 3, H, W]
    TILES = auto()  # pixel_values [examples, tiles, 3, H, W], filled up with zeros, and pixel_attention_mask
    SIZED = auto()  # as SQUARES, padded to the largest, and image_sizes [pictures, 2]
    GRIDS = auto()  # pixel_values [patches, width] of all, and image_grid_thw [pictures, 3]
    PATCHES = auto()  # pixel_values [pictures, patches, width], and image_position_ids, which are -1 on padding


class Ahead(Enum):
    """Which tokens attend to later ones, by their token type."""

    NONE = auto()
    PICTURES = auto()  # each run of type 1, within itself
    PROMPT = auto()  # all of type 0


@dataclass(frozen=True)
class Sight:
    """How a model takes images, as plain values."""

    token: int  # the placeholder
    inputs: tuple[str, ...]  # the tensors that go with it
    types: str | None = None  # its name for token types, if it takes any
    form: Form | None = None  # None: not known, so an example's tensors stay together and it runs alone
    side: int = 1  # pixels, or patches, along the side of what makes one token
    extra: int = 0  # tokens that a picture has beside those
    ahead: Ahead = Ahead.NONE

    @property
    def needs_types(self) -> bool:
        """Without them, the model computes something else than in generation."""
        return self.ahead is not Ahead.NONE or self.form is Form.GRIDS

    @property
    def text_type(self) -> int:
        """Of tokens that only look back."""
        return int(self.ahead is Ahead.PROMPT)

    def spans_ahead(self, types: np.ndarray | None) -> list[slice]:
        """Stretches in which the last token bears on the first."""
        if types is None or self.ahead is Ahead.NONE:
            return []
        if self.ahead is Ahead.PROMPT:
            return [slice(last + 1) for last in np.flatnonzero(types == 0)[-1:].tolist()]
        edges = np.flatnonzero(np.diff(types != 0, prepend=False, append=False))
        return [slice(*pair) for pair in edges.reshape(-1, 2).tolist()]

    def split(self, given: Pixels, placeholders: int) -> list[tuple[Pixels, int]]:
        """A processor's tensors, with or without an axis of examples, as each picture's and its number of tokens."""
        values, side = given[VALUES], self.side
        if self.form is None:
            return [(given, placeholders)]
        if self.form is Form.GRIDS:
            grids = given[GRID].reshape(-1, 1, 3)
            parts = values.flatten(0, -2).split(grids.prod(-1).flatten().tolist())
            return [({VALUES: part, GRID: grid}, len(part) // side**2) for part, grid in zip(parts, grids, strict=True)]
        if self.form is Form.PATCHES:
            places = given["image_position_ids"].reshape(-1, 1, values.shape[-2], 2)
            counts = ((places != -1).all(-1).sum((1, 2)) // side**2).tolist()
            rows = zip(values.reshape(-1, 1, *values.shape[-2:]), places, counts, strict=True)
            return [({VALUES: part, "image_position_ids": at}, count) for part, at, count in rows]
        parts = [{VALUES: part} for part in values.reshape(-1, 1, *values.shape[-3:])]
        if self.form is Form.SIZED:
            sizes = given["image_sizes"].reshape(-1, 1, 2)
            cuts = zip(parts, sizes, sizes.flatten(1).tolist(), strict=True)
            parts = [{VALUES: part[VALUES][..., :high, :wide], "image_sizes": at} for part, at, (high, wide) in cuts]
        if self.form is Form.TILES:
            mask = given.get(
                "pixel_attention_mask", values.new_ones((), dtype=torch.bool).expand_as(values[..., 0, :, :])
            )
            tiles = zip(parts, mask.reshape(-1, 1, 1, *values.shape[-2:]), strict=True)
            parts = [{VALUES: part[VALUES][None], "pixel_attention_mask": seen} for part, seen in tiles]
            is_real = values.reshape(len(parts), -1).any(1).tolist()
            parts = [part for part, real in zip(parts, is_real, strict=True) if real]
        shapes = (part[VALUES].shape[-2:] for part in parts)
        return list(zip(parts, ((high // side) * (wide // side) + self.extra for high, wide in shapes), strict=True))


def joined(parts: Iterable[Pixels]) -> Pixels:
    """The tensors of several pictures for one call: end to end, and padded with zeros to the largest."""
    first, *others = parts
    result = {}
    for name in first if others else ():
        tensors = [part[name] for part in (first, *others)]
        sizes = np.array([tensor.shape[:0:-1] for tensor in tensors], np.int64)
        gaps = np.stack([np.zeros_like(sizes), sizes.max(0) - sizes], -1).reshape(len(tensors), -1).tolist()
        result[name] = torch.cat([F.pad(one, gap) if any(gap) else one for one, gap in zip(tensors, gaps, strict=True)])
    return result or first
