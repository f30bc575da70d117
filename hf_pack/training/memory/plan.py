"""Sizing a ladder: passes as large as fit without recomputation, and for each longer example its cheapest rung."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import nn

from hf_pack.core.ladder import Ladder, Rung
from hf_pack.model.inspection import read_traits
from hf_pack.model.inventory import is_sharded
from hf_pack.model.offload import movable_embedding
from hf_pack.model.recompute import FLAG, learning_layers
from hf_pack.model.runner import runners_in
from hf_pack.training.memory.search import most_tokens

EFFICIENT_PASS = {"cpu": 32, "other": 256}  # below this, recomputing costs less than running more passes
Share = Callable[[Rung, int], float]  # of the room, that so many tokens of one shape take on a rung


def has_host(device: torch.device) -> bool:
    """Memory apart from the device's."""
    return device.type in ("cuda", "xpu")


def ladder_for(model: nn.Module, offloads: int, moves_embedding: bool) -> Ladder:
    """Of a verified model. At most `offloads` checkpoints go to the host."""
    runners = runners_in(model)
    stacks = [learning_layers(runner.model) for runner in runners]
    if not (layers := max(map(len, stacks))):
        return Ladder.of()
    tiles = any(runner.last is not None and runner.last.strategy.tiles for runner in runners)
    embedding = moves_embedding and not is_sharded(model) and movable_embedding(runners[0].model) is not None
    given = all(vars(layer).get(FLAG) for stack in stacks for layer in stack)
    return Ladder.of(layers, min(layers, offloads), tiles, embedding, given)


def checkpoint_bytes(model: nn.Module) -> int:
    """Of one layer and token. Under autocast, an encoder's layer norms return fp32."""
    traits, table = read_traits(model), next(runners_in(model)[0].model.parameters())
    return (traits.hidden_size or 0) * (table.element_size() if traits.causal and table.is_floating_point() else 4)


def host_bytes(model: nn.Module, rung: Rung, tokens: int) -> int:
    table = movable_embedding(runners_in(model)[0].model) if rung.host_embedding else None
    return rung.offloaded * tokens * checkpoint_bytes(model) + (0 if table is None else table.weight.nbytes)


def capacity(shapes: Sequence[Share], rung: Rung, low: int, high: int) -> int:
    """The most tokens in [low, high] that fit in every shape, or 0."""
    for share in shapes:
        high = high and most_tokens(partial(share, rung), 1, min(low, high), high)
    return high


def cheapest(shapes: Sequence[Share], ladder: Ladder, tokens: int, low: int = 0) -> int | None:
    """The lowest height from `low` on that holds `tokens`."""

    def share(top: int, count: int) -> float:
        return max(own(ladder.rungs[top + 1 - count], tokens) for own in shapes)

    for top in (landing for landing in ladder.landings if landing >= low):
        if share(top, 1) <= 1:
            return top + 1 - most_tokens(partial(share, top), 1, 1, top + 1 - low)
        low = top + 1
    return None


def size_ladder(
    ladder: Ladder, lone: Sequence[Share], crowded: Sequence[Share], longest: int, wanted: int, efficient: int
) -> tuple[int, bool]:
    """Sets the ladder's reach. Returns the size of a pass, up to `wanted`, and whether the longest example fits.

    `lone` are the shapes that one example can have, and `crowded` those that take several.
    """
    base, least, high = 0, min(efficient, wanted), max(wanted, longest)
    alone = capacity(lone, ladder.rungs[0], least, high)
    if not alone:
        base = cheapest(lone, ladder, least) or 0
        alone = capacity(lone, ladder.rungs[base], least if base else 1, high)
    tokens = capacity(crowded, ladder.rungs[base], 1, min(alone, wanted))
    ladder.reach[:base] = [0] * base
    height, reach = base, alone
    for landing in (landing for landing in ladder.landings if landing > base):
        if reach >= longest:
            break
        most = capacity(lone, ladder.rungs[landing], max(reach, 1), longest)
        top = cheapest(lone, ladder, longest, height + 1) or landing if most == longest else landing
        _interpolate(ladder, lone, height, reach, top, max(most, reach))
        height, reach = top, max(most, reach)
    return max(tokens, 1), reach >= longest


def _interpolate(ladder: Ladder, shapes: Sequence[Share], low: int, few: int, high: int, many: int) -> None:
    """The middle is checked, because layers may differ and the head's chunk grows with short passes only."""
    ladder.reaches(low, few, high, many)
    if few and (middle := (low + high) // 2) > low:
        guess = int(ladder.reach[middle])
        if (found := max(few, capacity(shapes, ladder.rungs[middle], few, guess))) < guess:
            ladder.reaches(low, few, middle, found)
            ladder.reaches(middle, found, high, many)
