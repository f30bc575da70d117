"""The ways to save memory in a pass, cheapest first, and how many tokens each holds. None changes the gradient.

For two layers:

    rung     keep all   recompute 1   recompute 2   offload 1   offload 2   tiles   embedding on the host
    reach    900        1,400         2,600         2,800       3,000       4,500   5,200
"""

from bisect import bisect_left
from dataclasses import dataclass
from itertools import accumulate
from math import inf
from typing import NamedTuple

CLIMB_STEPS = 4  # attempts that it takes to get to the end of a flight
FAILED_SHARE = 0.9  # passes of nearly the size that has failed would fail too


class Rung(NamedTuple):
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
class Ladder:
    rungs: list[Rung]
    landings: list[int]  # the heights at which one means is used up
    reach: list[float]  # tokens; never less than the rung's below

    @classmethod
    def of(
        cls, layers: int = 0, offloads: int = 0, tiles: bool = False, embedding: bool = False, given: bool = False
    ) -> "Ladder":
        """Until told otherwise, every rung holds any pass. With `given`, the model recomputes all layers anyway."""
        flights = [
            [Rung()],
            [] if given else [Rung(count + 1) for count in range(layers)],
            [Rung(layers, count + 1) for count in range(offloads)],
            [Rung(layers, offloads, True)] * tiles,
            [Rung(layers, offloads, tiles, True)] * embedding,
        ]
        rungs = [rung for flight in flights for rung in flight]
        return cls(rungs, [end - 1 for end in accumulate(map(len, filter(None, flights)))], [inf] * len(rungs))

    @classmethod
    def only(cls, rung: Rung) -> "Ladder":
        return cls([rung], [0], [inf])

    @property
    def layers(self) -> int:
        return self.rungs[-1].recomputed

    def rung(self, tokens: int) -> Rung:
        return self.rungs[bisect_left(self.reach, tokens)]

    def reaches(self, low: int, few: int, high: int, many: int) -> None:
        """Height `low` holds `few` tokens and height `high` holds `many`. A token's bytes fall evenly in between."""
        for height in range(low, high):
            share = (height - low) / (high - low)
            self.reach[height] = max(few, int(1 / ((1 - share) / few + share / many))) if few else 0

    def climb(self, tokens: int) -> bool:
        """After a pass of this size has run out of memory. Whether there was a higher rung for it."""
        if (height := bisect_left(self.reach, tokens)) == len(self.rungs) - 1:
            return False
        flight = bisect_left(self.landings, height + 1)
        start, end = self.landings[flight - 1 : flight + 1]
        for lower in range(min(end, height + -(-(end - start) // CLIMB_STEPS))):
            self.reach[lower] = min(self.reach[lower], int(FAILED_SHARE * tokens))
        return True
