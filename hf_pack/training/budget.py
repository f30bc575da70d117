"""How many tokens go through one pass and on which memory level, and what changes when memory runs out.

Passes are as large as fit without recomputation, and each longer example gets the cheapest level that holds it. Both
are searched for in few measurements.
"""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from math import inf

import numpy as np
import torch
from torch import nn

from hf_pack.core.example import DECODER, Example, TokenSequence
from hf_pack.core.memory import MemoryLevel, MemoryPlan
from hf_pack.core.pack import Pack
from hf_pack.core.pictures import key_of
from hf_pack.core.text import GIB
from hf_pack.data.overlong import Overlong, stretched
from hf_pack.model.inspection import read_traits, text_config
from hf_pack.model.parallel import Parallel
from hf_pack.model.recompute import FLAG, learning_layers, movable_embedding
from hf_pack.model.runner import runners_in

CPU_PASS = 2048  # a CPU gains nothing from longer passes
CUDA_CONTEXT = GIB  # the driver, kernels, cuBLAS workspaces and NCCL
ALLOCATOR_SHARE = 0.08  # of the memory that is left, for rounding and fragmentation
PRECISION = 0.03
TRIALS = 10
MARKS = 3  # tokens that tell the copies of an example apart
EFFICIENT_PASS = {"cpu": 32, "other": 256}  # below this, recomputing costs less than running more passes
Share = Callable[[MemoryLevel, int], float]  # of the room, that so many tokens of one shape take on a level


@dataclass
class Budget:
    tokens: int
    basis: str  # how that was decided, for the summary
    memory_plan: MemoryPlan = field(default_factory=MemoryPlan.of)
    remark: str | None = None  # on the user's own checkpointing
    recoveries: int = 0

    def can_shrink(self, failed: Pack) -> bool:
        """Whether smaller passes are worth another try. A lone example gets a second chance too."""
        if failed.options.pass_tokens is not None:
            return self.tokens > max(example.tokens for example in failed.examples)
        if failed.examples[0].has_turns and self.tokens > failed.examples[0].longest:
            return True
        return len(failed) > 1 or 1 < failed.tokens <= self.tokens

    def shrink(self, failed_tokens: int) -> None:
        self.tokens = max(1, min(self.tokens, failed_tokens) * 3 // 4)
        self.recoveries += 1
        warnings.warn(
            f"hf_pack: out of memory on a pass of {failed_tokens:,} tokens. Redoing the work in passes of at most "
            f"{self.tokens:,}; the result is the same.",
            stacklevel=2,
        )

    def raise_level(self, tokens: int) -> bool:
        """For a pass that cannot be divided. Whether there is a way left to make it take less."""
        if not self.memory_plan.raise_level(tokens):
            return False
        self.recoveries += 1
        means = self.memory_plan.level_for(tokens).describe(self.memory_plan.layers)
        message = f"out of memory on a pass of {tokens:,} tokens. Such a pass now {means}; the result is the same."
        warnings.warn(f"hf_pack: {message}", stacklevel=2)
        return True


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
        name: replace(sequence, labels=_as_targets(sequence)) if sequence.causal else sequence
        for name, sequence in example.sequences.items()
    }
    example = replace(example, sequences=sequences, weight=1.0)
    whole, rest = divmod(tokens, example.tokens)
    length = rest // len(sequences)
    even = example if len(sequences) == 1 or DECODER in sequences else stretched(example, example.longest)
    copies = [example] * whole + ([Overlong("truncate", length).truncated(even)] if length else [])
    return (
        [one.with_each(partial(_with_other_keys, at)) for at, one in enumerate(copies)] if example.pictures else copies
    )


def _as_targets(sequence: TokenSequence) -> np.ndarray:
    """A placeholder's id may be outside the vocabulary."""
    return sequence.input_ids if sequence.picture_rows is None else sequence.input_ids * (sequence.picture_rows < 0)


def _with_other_keys(number: int, sequence: TokenSequence) -> TokenSequence:
    """So that the tower runs for each copy."""
    pictures = (replace(picture, key=key_of(picture.key, np.array([number]))) for picture in sequence.pictures)
    return replace(sequence, pictures=tuple(pictures))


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


def efficient_pass(device: torch.device) -> int:
    return EFFICIENT_PASS.get(device.type, EFFICIENT_PASS["other"])


def has_host(device: torch.device) -> bool:
    """Memory apart from the device's."""
    return device.type in ("cuda", "xpu")


def memory_plan_for(model: nn.Module, offloads: int, moves_embedding: bool) -> MemoryPlan:
    """Of a verified model. At most `offloads` checkpoints go to the host."""
    runners = runners_in(model)
    stacks = [learning_layers(runner.model) for runner in runners]
    if not (layers := max(map(len, stacks))):
        return MemoryPlan.of()
    tiles = any(runner.last is not None and runner.last.strategy.tiles for runner in runners)
    embedding = moves_embedding and Parallel.of(model).can_retry and movable_embedding(runners[0].model) is not None
    given = all(vars(layer).get(FLAG) for stack in stacks for layer in stack)
    return MemoryPlan.of(layers, min(layers, offloads), tiles, embedding, given)


def checkpoint_bytes(model: nn.Module) -> int:
    """Of one layer and token. Under autocast, an encoder's layer norms return fp32."""
    traits, table = read_traits(model), next(runners_in(model)[0].model.parameters())
    streams = getattr(text_config(runners_in(model)[0].model), "altup_num_inputs", 1)  # Gemma 3n hands on four
    width = streams * (traits.hidden_size or 0)
    return width * (table.element_size() if traits.causal and table.is_floating_point() else 4)


def host_bytes(model: nn.Module, level: MemoryLevel, tokens: int) -> int:
    table = movable_embedding(runners_in(model)[0].model) if level.host_embedding else None
    return level.offloaded * tokens * checkpoint_bytes(model) + (0 if table is None else table.weight.nbytes)


def capacity(shapes: Sequence[Share], level: MemoryLevel, low: int, high: int) -> int:
    """The most tokens in [low, high] that fit in every shape, or 0."""
    for share in shapes:
        high = high and most_tokens(partial(share, level), 1, min(low, high), high)
    return high


def cheapest(shapes: Sequence[Share], plan: MemoryPlan, tokens: int, low: int = 0) -> int | None:
    """The number of the lowest level from `low` on that holds `tokens`."""

    def share(top: int, count: int) -> float:
        return max(shape(plan.levels[top + 1 - count], tokens) for shape in shapes)

    for top in (stage_end for stage_end in plan.stage_ends if stage_end >= low):
        if share(top, 1) <= 1:
            return top + 1 - most_tokens(partial(share, top), 1, 1, top + 1 - low)
        low = top + 1
    return None


def size_memory_plan(
    plan: MemoryPlan,
    lone: Sequence[Share],
    crowded: Sequence[Share],
    *,
    longest: int,
    wanted: int,
    efficient: int,
) -> tuple[int, bool]:
    """Fills in the plan. Returns the size of a pass, up to `wanted`, and whether the longest example fits.

    `lone` are the shapes that one example can have, and `crowded` those that take several.
    """
    base, least, high = 0, min(efficient, wanted), max(wanted, longest)
    alone = capacity(lone, plan.levels[0], least, high)
    if not alone:
        base = cheapest(lone, plan, least) or 0
        alone = capacity(lone, plan.levels[base], least if base else 1, high)
    tokens = capacity(crowded, plan.levels[base], 1, min(alone, wanted))
    plan.max_tokens[:base] = [0] * base
    index, max_tokens = base, alone
    for stage_end in (stage_end for stage_end in plan.stage_ends if stage_end > base):
        if max_tokens >= longest:
            break
        most = capacity(lone, plan.levels[stage_end], max(max_tokens, 1), longest)
        top = cheapest(lone, plan, longest, index + 1) or stage_end if most == longest else stage_end
        _interpolate(plan, lone, index, max_tokens, top, max(most, max_tokens))
        index, max_tokens = top, max(most, max_tokens)
    return max(tokens, 1), max_tokens >= longest


def _interpolate(plan: MemoryPlan, shapes: Sequence[Share], low: int, few: int, high: int, many: int) -> None:
    """The middle is checked, because layers may differ and the head's chunk grows with short passes only."""
    plan.interpolate(low, few, high, many)
    if few and (middle := (low + high) // 2) > low:
        guess = int(plan.max_tokens[middle])
        if (found := max(few, capacity(shapes, plan.levels[middle], few, guess))) < guess:
            plan.interpolate(low, few, middle, found)
            plan.interpolate(middle, found, high, many)
