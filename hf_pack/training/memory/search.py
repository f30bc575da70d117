"""The largest pass that fits, in few trials."""

from collections.abc import Callable
from dataclasses import replace
from math import inf

import numpy as np

from hf_pack.core.example import DECODER, Example
from hf_pack.core.text import GIB
from hf_pack.data.overlong import Overlong, stretched

CUDA_CONTEXT = GIB  # the driver, kernels, cuBLAS workspaces and NCCL
ALLOCATOR_SHARE = 0.08  # of the memory that is left, for rounding and fragmentation
PRECISION = 0.03
TRIALS = 10
MARKS = 3  # tokens that tell the copies of an example apart


def usable_bytes(limit: int, device_type: str) -> int:
    """What live tensors may take of `limit`."""
    return int(max(0, limit - CUDA_CONTEXT * (device_type != "cpu")) * (1 - ALLOCATOR_SHARE))


def most_tokens(peak: Callable[[int], float], room: float, low: int, high: int) -> int:
    """The most tokens in [low, high] with `peak(tokens) <= room`, or 0. `peak` may answer only 0 and infinity."""
    if (above := peak(high)) <= room:
        return high
    if low >= high or (below := peak(low)) > room:
        return 0
    least = below
    for _ in range(TRIALS):
        if high - low <= max(1, PRECISION * low) or room - below < PRECISION / 2 * (below - least):
            break
        # Memory is nearly linear in tokens, so interpolation lands close; the margins make each trial narrow things.
        guess = (low * high) ** 0.5 if above == inf else low + (high - low) * (room - below) / (above - below)
        tokens = min(max(int(guess * (1 - PRECISION / 4)), int(low * (1 + PRECISION)), low + 1), high - 1)
        if (measured := peak(tokens)) <= room:
            low, below = tokens, measured
        else:
            high, above = tokens, measured
    return low


def worst_pack(example: Example, tokens: int) -> list[Example]:
    """`tokens` tokens in copies of `example`, with every position of a causal sequence a target."""
    sequences = {
        name: replace(sequence, labels=sequence.input_ids) if sequence.causal else sequence
        for name, sequence in example.sequences.items()
    }
    example = replace(example, sequences=sequences, weight=1.0)
    whole, rest = divmod(tokens, example.tokens)
    length = rest // len(sequences)
    even = example if len(sequences) == 1 or DECODER in sequences else stretched(example, example.longest)
    return [example] * whole + ([Overlong("truncate", length).truncated(even)] if length else [])


def worst_shared_pack(example: Example, tokens: int, vocabulary: int) -> list[Example]:
    """`tokens` computed tokens, in sequences that share as much as they can while attention still keeps their keys."""
    length = min(example.longest, -(-tokens * 5 // 8))
    prefix = max(0, length // 5 - MARKS)
    first = next(iter(example.sequences))
    template = worst_pack(stretched(replace(example, sequences={first: example.sequences[first]}), length), length)[0]
    sequences = []
    for number, start in enumerate(range(prefix, tokens, length - prefix)):
        sequence = template.sequences[first].take(slice(prefix + min(length - prefix, tokens - start)))
        ids = sequence.input_ids.copy()
        ids[prefix : prefix + MARKS] = (number // 16 ** np.arange(MARKS) % 16 % vocabulary)[: len(ids) - prefix]
        sequences.append(replace(sequence, input_ids=ids, labels=ids if sequence.causal else None))
    names = list(example.sequences)
    sequences += [sequences[-1].take(slice(prefix + 1))] * (-len(sequences) % len(names))
    groups = (sequences[start : start + len(names)] for start in range(0, len(sequences), len(names)))
    return [replace(template, sequences=dict(zip(names, group, strict=True))) for group in groups]
