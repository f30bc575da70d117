"""Verifying the model and sizing its passes, on the device and in the precision that it will train in."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from hf_pack.arguments import PackingOptions, memory_limit_bytes
from hf_pack.core.example import Example
from hf_pack.core.pack import Batch
from hf_pack.data.corpus import Corpus
from hf_pack.engine.loaders import PackLoader
from hf_pack.engine.memory.budget import Budget, Workload, plan_budget
from hf_pack.engine.memory.search import stretched, worst_pack
from hf_pack.model.inspection import untraced
from hf_pack.model.inventory import is_sharded
from hf_pack.model.patches import Patch, patched
from hf_pack.model.prepare import runtimes_in, weakest
from hf_pack.model.verification.verify import Verification
from hf_pack.planning.sampler import PackSampler

BALANCING_ROOM = 1.25  # evening out compute gives a rank with short examples more tokens than a batch's worth
SHORT_IN_A_STREAM = 20  # tokens; a stream's shortest examples are not known beforehand


def verified(model: Any, loader: PackLoader, to_device: Callable[[Batch], Batch], device: torch.device) -> Verification:
    """Through an ordinary call, so that verification runs beneath the same FSDP hooks and autocast as training."""
    runtimes = runtimes_in(model)
    for runtime in runtimes:
        runtime.forget()
    quiet = [Patch(runtime, "announces", False) for runtime in runtimes]
    with untraced(model, device), patched(quiet):
        model(**to_device(loader.packer.filler(loader.source.first)))
    if not (reports := [runtime.last for runtime in runtimes if runtime.last is not None]):
        raise ValueError("The module takes `pack` but never passes it to encode_pack, so its examples could mix.")
    return weakest(reports)


def size_passes(
    model: Any,
    optimizer: Any,
    loader: PackLoader,
    options: PackingOptions,
    mean_loss: Callable[[Any, Batch], torch.Tensor],
    device: torch.device,
) -> Budget:
    given = None if isinstance(options.max_tokens_per_forward, str) else int(options.max_tokens_per_forward)
    if is_sharded(model):
        return Budget(given or _largest_batch(loader), "given" if given else "a whole batch; not measured under FSDP")
    longest, task = _longest_example(loader), loader.packer.task

    def run(example: Example, tokens: int) -> None:
        uncompiled = [Patch(runtime, "rehearses", True) for runtime in runtimes_in(model)]
        with patched([Patch(loader.packer.collator, "share_prefixes", False), *uncompiled]):
            mean_loss(model, loader.packer.batch(worst_pack(example, task, tokens))).backward()

    def crowded_step(tokens: int) -> None:
        run(_short_example(loader, tokens), tokens)

    # A given size is taken on trust, but the longest example is still tried.
    largest = longest.tokens(task) if given else _largest_batch(loader)
    steps = partial(run, longest), crowded_step
    work = Workload(model, optimizer, device, *steps, longest.tokens(task), largest, memory_limit_bytes(options))
    budget = plan_budget(work, options.auto_checkpointing, options.skip_oom_examples)
    return Budget(given, f"given; the longest example: {budget.basis}") if given else budget


def _longest_example(loader: PackLoader) -> Example:
    source = loader.source
    if isinstance(source, Corpus):
        return source[int(source.lengths.argmax())]
    return stretched(source.first, loader.packer.task, source.overlong.limit)


def _short_example(loader: PackLoader, tokens: int) -> Example:
    """One whose copies fill `tokens` with at least as many examples as any real pass of that size can hold."""
    source = loader.source
    if not isinstance(source, Corpus):
        return stretched(source.first, loader.packer.task, min(SHORT_IN_A_STREAM, len(source.first.input_ids)))
    totals = np.sort(source.lengths)[:tokens].cumsum()
    count = max(1, int(np.searchsorted(totals, tokens, side="right")))
    return source[int(np.where(source.lengths <= totals[count - 1] // count, source.lengths, 0).argmax())]


def _largest_batch(loader: PackLoader) -> int:
    how, sampler = loader.batching, loader.batch_sampler
    tokens = int(how.capacity * (BALANCING_ROOM if how.ranks > 1 and how.balance and how.examples is None else 1))
    return min(tokens, int(sampler.lengths.sum())) if isinstance(sampler, PackSampler) else tokens
