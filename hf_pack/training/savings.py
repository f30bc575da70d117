"""What shared prefixes save on a dataset, counted on the passes of its first updates."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from hf_pack.data.source import Corpus
from hf_pack.planning.binpack import Plan
from hf_pack.planning.prefixes import Hashes, find_sharing
from hf_pack.planning.sampler import BY_PREFIX, Batching, PackSampler
from hf_pack.training.packer import Packer

COUNTED_EXAMPLES = 256  # at least, in whole updates
SURVEYED_EXAMPLES, SURVEYED_TOKENS = 20_000, 2**23  # at most, to tell what grouping would do when it is off


class Savings(NamedTuple):
    """Shares of the tokens."""

    shared: float
    grouped: float | None  # with group_by_prefix; None if that is on
    surveyed: int | None  # the examples that `grouped` was found from, unless those are all

    def __str__(self) -> str:
        text = f"{self.shared:.0%} of the tokens are shared prefixes and are not computed again"
        if self.grouped is None:
            return f"{text}, with group_by_prefix"
        sample = f" (judging by the first {self.surveyed:,} examples)" if self.surveyed else ""
        gain = f"make that {self.grouped:.0%}" if self.grouped >= self.shared + 0.01 else "save no more"
        return f"{text}; group_by_prefix=True would {gain}{sample}"


def savings(corpus: Corpus, sampler: PackSampler, packer: Packer, limit: int, merged: bool = True) -> Savings:
    """Unless `merged`, a pass holds examples of one micro-batch only."""
    how = sampler.batching
    shared = _saved(corpus, sampler.plan(0), how, packer, limit, merged)
    if how.order == BY_PREFIX:
        return Savings(shared, None, None)
    count = max(1, int(np.searchsorted(np.cumsum(corpus.lengths[:SURVEYED_EXAMPLES]), SURVEYED_TOKENS)))
    hashes = Hashes.of(corpus.openings(np.arange(count)))
    plan = PackSampler(corpus.lengths[:count], replace(how, order=BY_PREFIX, drop_last=False), hashes).plan(0)
    return Savings(shared, _saved(corpus, plan, how, packer, limit, merged), count if count < len(corpus) else None)


def _saved(corpus: Corpus, plan: Plan, how: Batching, packer: Packer, limit: int, merged: bool) -> float:
    step, examples, tokens, computed = how.accumulation * how.ranks if merged else 1, 0, 0, 0
    for start in range(0, len(plan), step):
        update = [corpus[position] for batch in plan[start : start + step] for position in batch]
        for members in packer.plan(update, limit):
            texts = [sequence.inputs for example in members for sequence in example.sequences.values()]
            sharing, size = find_sharing(texts, limit), sum(map(len, texts))
            tokens, computed = tokens + size, computed + (size if sharing is None else len(sharing.kept))
        if (examples := examples + len(update)) >= COUNTED_EXAMPLES:
            break
    return 1 - computed / tokens
