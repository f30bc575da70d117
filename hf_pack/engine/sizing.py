"""Verifying the model and sizing its passes, on the device and in the precision that it will train in."""

from dataclasses import replace
from functools import partial

import torch
from torch import nn

from hf_pack.core.example import Example
from hf_pack.core.options import PackingOptions, memory_limit_bytes
from hf_pack.engine.loaders import PackLoader
from hf_pack.engine.loss import Loss
from hf_pack.engine.memory.budget import Budget, Workload, plan_budget
from hf_pack.engine.memory.search import worst_pack
from hf_pack.model.inspection import evaluating
from hf_pack.model.inventory import is_sharded
from hf_pack.model.patches import Patch, patched
from hf_pack.model.runner import runners_in
from hf_pack.objectives.objective import models_of
from hf_pack.planning.sampler import PackSampler

BALANCING_ROOM = 1.25  # evening out compute gives a rank with short examples more tokens than a batch's worth


def verify_in_place(model: nn.Module, loader: PackLoader, loss: Loss, device: torch.device) -> None:
    """Through an ordinary call, so that verification runs beneath the same FSDP hooks and autocast as training."""
    packer, first, runners = loader.packer, loader.source.first, runners_in(model)
    with evaluating(model, device), patched(Patch(runner, "announces", False) for runner in runners):
        loss.read(model, loss.to_device(packer.dummy(first)), lambda states: states.pack)
        if models_of(loss.objective):  # they are verified at their first call, which must not be one that counts memory
            loss.dry_run(model, packer.batch(worst_pack(first, 2 * first.tokens)))
    if not (reports := [runner.last for runner in runners if runner.last is not None]):
        raise ValueError("The module takes `pack` but never passes it to encode_pack, so its examples could mix.")
    loss.try_passes(model, [loader.source.short(1), replace(first, weight=1.0)], packer)
    packer.model_shares = all(report.strategy.sharing for report in reports)


def size_passes(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    loader: PackLoader,
    options: PackingOptions,
    loss: Loss,
    device: torch.device,
) -> Budget:
    given = None if isinstance(options.max_tokens_per_forward, str) else int(options.max_tokens_per_forward)
    if is_sharded(model):
        return Budget(given or _largest(loader, 1), "given" if given else "a whole batch; not measured under FSDP")
    longest = loader.source.longest()

    def run(example: Example, tokens: int) -> None:
        uncompiled = [Patch(runner, "dry_run", True) for runner in runners_in(model)]
        with patched([Patch(loader.packer, "share_prefixes", False), *uncompiled]):
            loss.dry_run(model, loader.packer.batch(worst_pack(example, tokens))).backward()

    work = Workload(
        model,
        optimizer,
        device,
        step=partial(run, longest),
        crowded_step=lambda tokens: run(loader.source.short(tokens), tokens),
        longest=longest.tokens,
        batch=longest.tokens
        if given
        else _largest(loader, 1 if loss.whole else loader.batching.accumulation),  # a given size is taken on trust
        limit=memory_limit_bytes(options),
        verify=partial(verify_in_place, model, loader, loss, device),
        companions=models_of(loss.objective),
    )
    budget = plan_budget(work, options.auto_checkpointing, options.skip_oom_examples)
    return Budget(given, f"given; the longest example: {budget.basis}") if given else budget


def _largest(loader: PackLoader, batches: int) -> int:
    """The most tokens that so many micro-batches hold."""
    how, sampler = loader.batching, loader.batch_sampler
    tokens = int(
        batches * how.capacity * (BALANCING_ROOM if how.ranks > 1 and how.balance and how.examples is None else 1)
    )
    return min(tokens, int(sampler.lengths.sum())) if isinstance(sampler, PackSampler) else tokens
