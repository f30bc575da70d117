"""The pictures of a padded call: which row has which, and which of them are the same.

They are on the device, so they are compared there, number by number, and their keys hold for that call alone.
"""

from collections import defaultdict

import numpy as np
import torch

from hf_pack.core.example import TokenSequence
from hf_pack.core.pictures import VALUES, Form, Picture, Pixels, Sight, Tensors, key_of
from hf_pack.core.rows import Arguments, has_values

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_MISMATCH = "a call's images do not match its placeholders"


def with_pictures(
    sequences: list[TokenSequence], given: Arguments, sight: Sight, merges: bool
) -> list[TokenSequence] | str:
    """A text is the reason why the call has to run as it is. Unless it `merges`, no two pictures count as one."""
    pixels = {name: given[name] for name in sight.inputs if name in given}
    if sight.form is None and (pixels or (sight.types == "mm_token_type_ids" and sight.types in given)):
        return "hf_pack cannot pack the images of this family"
    if not pixels:
        return [sequence.showing((), sight) for sequence in sequences]
    if not all(has_values(tensor) and not tensor.requires_grad for tensor in pixels.values()):
        return f"a call's {VALUES} need a gradient, or are no tensor"
    shown = [sequence.input_ids == sight.token for sequence in sequences]
    typed = (np.array_equal(one.token_type_ids, is_shown) for one, is_shown in zip(sequences, shown, strict=True))  # type: ignore[arg-type]
    if sight.form is Form.GRIDS and ("position_ids" in given or not all(typed)):
        return f"a call has images with position_ids of its own, or without the processor's {sight.types}"
    try:
        parts, tokens = zip(*sight.split(pixels, 0), strict=True)
    except (KeyError, RuntimeError, ValueError, IndexError):
        return _MISMATCH
    ends, counts = np.cumsum([0, *tokens]), np.cumsum([0, *map(np.count_nonzero, shown)])
    if ends[-1] != counts[-1] or not np.isin(counts, ends).all():
        return _MISMATCH
    image, firsts = Tensors(parts), _firsts(parts) if merges else range(len(parts))
    pictures = [Picture(key_of(np.array([first])), tokens[first], image, first) for first in firsts]
    bounds = np.searchsorted(ends, counts).tolist()
    return [one.showing(pictures[bounds[at] : bounds[at + 1]], sight) for at, one in enumerate(sequences)]


def _firsts(parts: tuple[Pixels, ...]) -> list[int]:
    """For each picture, the first that equals it. Only those whose bits have the same sum are compared."""
    sums = [part[VALUES].contiguous().view(_BITS[part[VALUES].element_size()]).sum() for part in parts]
    firsts, candidates = [], defaultdict[int, list[int]](list)
    for at, total in enumerate(torch.stack(sums).tolist()):
        same = (one for one in candidates[total] if all(map(torch.equal, parts[one].values(), parts[at].values())))
        firsts.append(next(same, at))
        candidates[total] += [at] * (firsts[-1] == at)
    return firsts
