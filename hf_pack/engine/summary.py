"""The few lines that say, before the first step, what is about to be trained."""

import warnings
from itertools import islice
from math import ceil
from typing import Any

import numpy as np

from hf_pack.core.example import Example, Task
from hf_pack.data.corpus import Corpus
from hf_pack.data.preview import preview
from hf_pack.data.source import Reading
from hf_pack.engine.loaders import PackLoader
from hf_pack.engine.memory.budget import Budget
from hf_pack.model.verification.verify import Verification
from hf_pack.planning.profile import padded_share
from hf_pack.planning.sampler import PackSampler

FEW_UPDATES = 30
SAMPLED_BATCHES = 4  # for the share of tokens that prefixes save


def summary(loader: PackLoader, reading: Reading, args: Any, steps: int, budget: Budget, report: Verification) -> str:
    source, how = loader.source, loader.batching
    lines = {}
    if reading.encoder is not None or reading.unused_columns:
        read = "tokenised" if reading.encoder is None else reading.encoder.describe()
        lines["columns"] = read + (f"; not used: {', '.join(reading.unused_columns)}" if reading.unused_columns else "")
    if isinstance(source, Corpus):
        lines |= _corpus_lines(source, loader, args, steps)
        if report.strategy.sharing and (saved := _shared_share(source, loader, budget)):
            lines["prefixes"] = f"{saved:.0%} of the tokens are shared prefixes and are not computed again"
    else:
        batch = f"{how.capacity:,} tokens" if how.examples is None else f"{how.examples} examples"
        lines["data"] = f"a stream, packed {loader.buffer_size:,} examples at a time into batches of {batch}"
        lines["overlong"] = f"{source.overlong.policy} at {source.overlong.limit:,} tokens; counted at the end"
    lines["passes"] = f"up to {budget.tokens:,} tokens ({budget.basis})"
    lines["kernel"] = str(report)
    return "\n".join([f"hf_pack: {source.traits.task}", *(f"  {name:9}{text}" for name, text in lines.items())])


def _corpus_lines(corpus: Corpus, loader: PackLoader, args: Any, steps: int) -> dict[str, str]:
    sampler, how, rows = _sampler(loader), loader.batching, args.per_device_train_batch_size
    examples, tokens = len(corpus), int(corpus.lengths.sum())
    targets = "" if corpus.traits.task is Task.MASKED else f", {corpus.targets:,} targets"
    idle = f"; {corpus.without_target:,} examples have no target" if corpus.without_target else ""
    padding = padded_share(np.random.default_rng(0).permutation(corpus.lengths), rows)
    per_update = how.ranks * how.accumulation
    updates, unpacked = ceil(sampler.packs / per_update), ceil(examples / (rows * per_update))
    lines = {
        "data": f"{examples:,} examples, {tokens:,} tokens{targets}{idle}",
        "packing": (
            f"ratio {examples / (sampler.packs * rows):.2f} ({'auto' if how.examples is None else 'given'}): "
            f"{sampler.packs * rows:,} packs of {how.capacity // rows:,} tokens, {rows} to a batch; "
            f"padded batches would be {padding:.0%} padding"
        ),
        "updates": (
            f"{examples / updates:,.1f} examples each, {updates:,} per epoch, {steps:,} in all "
            f"(unpacked: {min(rows * per_update, examples):,} each, {unpacked:,} per epoch)"
        ),
        "overlong": corpus.overlong.describe(corpus.losses) if corpus.losses.examples else "none",
    }
    if how.drop_last and (left_out := examples - int(sampler.plan(0).totals(np.ones(examples, dtype=np.int64)).sum())):
        lines["dropped"] = f"dataloader_drop_last leaves out {left_out:,} examples of the first epoch"
    if corpus.without_target:
        warnings.warn(
            f"hf_pack: {corpus.without_target:,} training examples have no target and teach nothing.", stacklevel=2
        )
    if args.max_steps <= 0 and steps < FEW_UPDATES and unpacked >= 2 * updates:
        warnings.warn(
            f"hf_pack: packing leaves only {steps} updates, where the unpacked run has "
            f"{ceil(unpacked * args.num_train_epochs):,}. For more, lower per_device_train_batch_size, "
            "gradient_accumulation_steps or max_length, or set packing_ratio=1 to keep the unpacked batches.",
            stacklevel=2,
        )
    return lines


def _sampler(loader: PackLoader) -> PackSampler:
    assert isinstance(loader.batch_sampler, PackSampler)
    return loader.batch_sampler


def _first_batches(corpus: Corpus, loader: PackLoader, count: int) -> list[list[Example]]:
    return [[corpus[position] for position in pack] for pack in _sampler(loader).plan(0)[:count]]


def _shared_share(corpus: Corpus, loader: PackLoader, budget: Budget) -> float:
    packer = loader.packer
    if not packer.collator.share_prefixes:
        return 0.0
    batches = map(packer.batch, _first_batches(corpus, loader, SAMPLED_BATCHES))
    packs = [inputs["pack"] for batch in batches for inputs in packer.passes(batch, budget.tokens, sharing=True)]
    return 1 - sum(pack.computed_tokens for pack in packs) / sum(pack.tokens for pack in packs)


def first_examples(loader: PackLoader, count: int) -> str:
    source, packer = loader.source, loader.packer
    if isinstance(source, Corpus):
        examples = [example for batch in _first_batches(source, loader, count) for example in batch][:count]
    else:
        examples = list(islice(source, count)) if source.restarts else [source.first]
    return preview([packer.masked(example) for example in examples], packer.task, packer.collator.tokenizer)
