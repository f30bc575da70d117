"""The ways to save memory in a pass, cheapest first, and how many tokens each holds. None changes the gradient.

For two layers:

    level        keep all   recompute 1   recompute 2   offload 1   offload 2   tiles   embedding on the host
    max_tokens   900        1,400         2,600         2,800       3,000       4,500   5,200
"""

from bisect import bisect_left
from dataclasses import dataclass
from itertools import accumulate
from math import inf
from typing import NamedTuple

ATTEMPTS_PER_STAGE = 4  # attempts that it takes to get to the end of a stage
FAILED_SHARE = 0.9  # passes of nearly the size that has failed would fail too


class MemoryLevel(NamedTuple):
    recomputed: int = 0  # the first layers keep only their input, and run again in backward
    offloaded: int = 0  # of those, the ones whose input waits on the host
    tiled: bool = False  # MLPs and norms take a part of the tokens at a time
    host_embedding: bool = False

    def describe(self, layers: int) -> str:
        means = {
            f"recomputes {self.recomputed} of {layers} layers": self.recomputed,
            f"offloads {self.offloaded} checkpoints": self.offloaded,
            "runs MLPs in tiles": self.tiled,
            "keeps the embedding on the host": self.host_embedding,
        }
        return ", ".join(text for text, used in means.items() if used) or "recomputes nothing"


@dataclass
class MemoryPlan:
    levels: list[MemoryLevel]
    stage_ends: list[int]  # the levels, by number, at which one way of saving is used up
    max_tokens: list[float]  # that each level holds; never fewer than the one below

    @classmethod
    def of(
        cls, layers: int = 0, offloads: int = 0, tiles: bool = False, embedding: bool = False, given: bool = False
    ) -> "MemoryPlan":
        """Until told otherwise, every level holds any pass. With `given`, the model recomputes all layers anyway."""
        stages = [
            [MemoryLevel()],
            [] if given else [MemoryLevel(count + 1) for count in range(layers)],
            [MemoryLevel(layers, count + 1) for count in range(offloads)],
            [MemoryLevel(layers, offloads, tiled=True)] if tiles else [],
            [MemoryLevel(layers, offloads, tiles, host_embedding=True)] if embedding else [],
        ]
        levels = [level for stage in stages for level in stage]
        return cls(levels, [end - 1 for end in accumulate(map(len, filter(None, stages)))], [inf] * len(levels))

    @classmethod
    def only(cls, level: MemoryLevel) -> "MemoryPlan":
        return cls([level], [0], [inf])

    @property
    def layers(self) -> int:
        return self.levels[-1].recomputed

    def level_for(self, tokens: int) -> MemoryLevel:
        return self.levels[bisect_left(self.max_tokens, tokens)]

    def interpolate(self, low: int, few: int, high: int, many: int) -> None:
        """Level `low` holds `few` tokens and level `high` holds `many`. A token's bytes fall evenly in between."""
        for index in range(low, high):
            share = (index - low) / (high - low)
            self.max_tokens[index] = max(few, int(1 / ((1 - share) / few + share / many))) if few else 0

    def raise_level(self, tokens: int) -> bool:
        """After a pass of this size has run out of memory. Whether there was a higher level for it."""
        if (index := bisect_left(self.max_tokens, tokens)) == len(self.levels) - 1:
            return False
        stage = bisect_left(self.stage_ends, index + 1)
        start, end = self.stage_ends[stage - 1 : stage + 1]
        for lower in range(min(end, index + -(-(end - start) // ATTEMPTS_PER_STAGE))):
            self.max_tokens[lower] = min(self.max_tokens[lower], int(FAILED_SHARE * tokens))
        return True
