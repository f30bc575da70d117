"""The largest pass that fits, in few trials."""

from collections.abc import Callable
from dataclasses import replace
from math import inf

from hf_pack.core.example import Example
from hf_pack.core.sizes import GIB
from hf_pack.data.overlong import Overlong

CUDA_CONTEXT = GIB  # the driver, kernels, cuBLAS workspaces and NCCL
ALLOCATOR_SHARE = 0.08  # of the memory that is left, for rounding and fragmentation
PRECISION = 0.03
TRIALS = 10


def usable_bytes(limit: int, device_type: str) -> int:
    """What live tensors may take of `limit`."""
    return int(max(0, limit - CUDA_CONTEXT * (device_type != "cpu")) * (1 - ALLOCATOR_SHARE))


def most_tokens(peak: Callable[[int], float], room: float, low: int, high: int) -> int:
    """The most tokens in [low, high] with `peak(tokens) <= room`, or 0. `peak` may answer only 0 and infinity."""
    if (above := peak(high)) <= room:
        return high
    if low >= high or (below := peak(low)) > room:
        return 0
    for _ in range(TRIALS):
        if high - low <= max(1, PRECISION * low):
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
    return [example] * whole + ([Overlong("truncate", length).truncated(example)] if length else [])
