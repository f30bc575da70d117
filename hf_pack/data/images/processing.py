"""From an image to its pictures, through the model's processor.

Its placeholders follow from its size alone, so they are found on a blank one, once for each size. Its pixels wait until
a tower needs them.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch

from hf_pack.core.patches import Patch, patched
from hf_pack.core.pictures import Ahead, Picture, Pixels, Sight, Tensors, key_of
from hf_pack.data.images.files import Original, Size, pillow

_QUICKLY = {"do_rescale": False, "do_normalize": False, "resample": 0}  # none of these changes a shape
_OFFSETS = "text_replacement_offsets"


class Shown(NamedTuple):
    """A record's images."""

    texts: list[str]  # what each one's token is replaced by
    pictures: list[Picture]

    def __str__(self) -> str:
        return " ".join(picture.key.hex() for picture in self.pictures)


class _Expansion(NamedTuple):
    texts: tuple[str, ...]
    tokens: tuple[int, ...]  # of each picture


@dataclass(eq=False)
class _Pixels:
    """The part of a processor that reads images. It travels with examples, as the tokenizer could not."""

    image_processor: Callable[..., Mapping[str, Any]]
    options: dict[str, Any]
    sight: Sight

    def __call__(self, originals: Sequence[Original]) -> list[Pixels]:
        given = self.image_processor([[original.shown() for original in originals]], **self.options)
        return [pixels for pixels, _ in self.sight.split(_for_the_tower(given, self.sight), 0)]


@lru_cache(maxsize=1)  # an image's tiles are asked for one after another
def _processed(read: _Pixels, originals: tuple[Original, ...]) -> list[Pixels]:
    return read(originals)


@dataclass
class _Waiting:
    read: _Pixels
    originals: tuple[Original, ...]
    decoded: Tensors | None = None

    def pixels(self, number: int) -> Pixels:
        return self.decoded.pixels(number) if self.decoded else _processed(self.read, self.originals)[number]

    def decode(self, done: dict[Any, Any]) -> None:
        """Into arrays: tensors would go through shared memory, of which a container has 64 MB."""
        if (keys := tuple(original.key for original in self.originals)) not in done:
            done[keys] = Tensors([{name: part[name].numpy() for name in part} for part in self.read(self.originals)])
        self.decoded = done[keys]

    def undecoded(self) -> "_Waiting":
        return replace(self, decoded=None)


@dataclass(eq=False)
class Processing:
    processor: Any
    sight: Sight
    _read: _Pixels | None = None
    _by_size: dict[tuple[Size, ...], _Expansion] = field(default_factory=dict)
    _distinct: dict[_Expansion, _Expansion] = field(default_factory=dict)  # many sizes have the same, which is long

    @property
    def token(self) -> str:
        """What stands for an image in a rendered text."""
        return str(self.processor.image_token)

    @property
    def settings(self) -> dict[str, Any]:
        """Those that decide an image's pixels."""
        settings = json.loads(self.processor.image_processor.to_json_string())
        return {name: value for name, value in settings.items() if not name.endswith(("_type", "_class"))}

    def shown(self, originals: Sequence[Original]) -> Shown:
        """A family that we do not know may treat an image by those beside it."""
        result = Shown([], [])
        for group in [(one,) for one in originals] if self.sight.form or not originals else [tuple(originals)]:
            if (sizes := tuple(original.size for original in group)) not in self._by_size:
                expansion = self._expansion(sizes)
                self._by_size[sizes] = self._distinct.setdefault(expansion, expansion)
            assert self._read is not None
            (texts, tokens), image = self._by_size[sizes], _Waiting(self._read, group)
            result.texts.extend(texts)
            for number, count in enumerate(tokens):
                key = key_of(*(original.key for original in group), np.array([number, count]))
                result.pictures.append(Picture(key, count, image, number))
        return result

    def _expansion(self, sizes: tuple[Size, ...]) -> _Expansion:
        processor, options = self.processor, dict[str, Any]()
        blanks, text = [pillow().new("RGB", size, "white") for size in sizes], f"a\n{self.token * len(sizes)}\nb"
        quick = partial(_quickly, processor.image_processor.preprocess, options, _QUICKLY if self.sight.form else {})
        try:
            with patched([Patch(processor.image_processor, "preprocess", quick)]):
                asked = {"add_special_tokens": False, f"return_{_OFFSETS}": True, "return_tensors": "pt"}
                given = processor(images=[blanks], text=[text], **asked)
        except Exception as error:  # such as an image that is too narrow for it
            size = " and ".join(f"{wide}x{high}" for wide, high in sizes)
            raise ValueError(f"the processor refuses an image of {size} pixels ({error}). Resize it.") from None
        texts = tuple(found["replacement"] for found in given.get(_OFFSETS, [()])[0])
        ids = given["input_ids"][0].tolist()
        ours = processor.tokenizer(f"a\n{''.join(texts)}\nb", add_special_tokens=False, verbose=False)["input_ids"]
        unknown = (set(given) & {"cross_attention_mask", "image_patches_indices"}) or len(texts) != len(sizes)
        if unknown or (ours != ids and self.sight.ahead is not Ahead.PROMPT):
            raise ValueError(
                f"{type(processor).__name__} does more than put placeholders in the place of each image. Apply it to "
                "each record yourself, and pass what it returns with labels."
            )
        self._read = self._read or _Pixels(processor.image_processor, options | {"return_tensors": "pt"}, self.sight)
        count = ids.count(self.sight.token)
        tokens = tuple(tokens for _, tokens in self.sight.split(_for_the_tower(given, self.sight), count))
        if sum(tokens) != count or not count:
            raise ValueError(
                f"the processor gives its image {count:,} of the model's placeholders, and the model makes "
                f"{sum(tokens):,} tokens of it. Use the model's own processor."
            )
        return _Expansion(texts, tokens)


def _quickly(
    preprocess: Callable[..., Any], noted: dict[str, Any], quick: dict[str, Any], images: Any, **options: Any
) -> Any:
    noted.update(options)
    return preprocess(images, **options | quick)


def _for_the_tower(given: Mapping[str, Any], sight: Sight) -> Pixels:
    return {name: torch.as_tensor(given[name]) for name in sight.inputs if name in given}
