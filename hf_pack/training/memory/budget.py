"""How many tokens go through one pass and on which rung, and what changes when memory runs out."""

import warnings
from dataclasses import dataclass, field

from hf_pack.core.ladder import Ladder
from hf_pack.core.pack import Pack

CPU_PASS = 2048  # a CPU gains nothing from longer passes


@dataclass
class Budget:
    tokens: int
    basis: str  # how that was decided, for the summary
    ladder: Ladder = field(default_factory=Ladder.of)
    remark: str | None = None  # on the user's own checkpointing
    recoveries: int = 0

    def can_shrink(self, failed: Pack) -> bool:
        """Whether smaller passes are worth another try. A lone example gets a second chance too."""
        if failed.passes is not None:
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

    def climb(self, tokens: int) -> bool:
        """For a pass that cannot be divided. Whether there is a way left to make it take less."""
        if not self.ladder.climb(tokens):
            return False
        self.recoveries += 1
        how = self.ladder.rung(tokens).describe(self.ladder.layers)
        message = f"out of memory on a pass of {tokens:,} tokens. Such a pass now {how}; the result is the same."
        warnings.warn(f"hf_pack: {message}", stacklevel=2)
        return True


def whole_batch_failure(pack: Pack) -> str:
    return (
        f"The loss has to see its {len(pack)} examples ({pack.tokens:,} tokens) at once, and that does not fit in "
        "memory. Lower the batch size or max_length."
    )
