"""Verifying the model and sizing its passes, on the device and in the precision that it will train in."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from hf_pack.attention.portable import KEPT_SCORES
from hf_pack.core.example import Example
from hf_pack.core.machine import free_host_bytes, gather
from hf_pack.core.memory import MemoryLevel, MemoryPlan
from hf_pack.core.modes import Patch, patched
from hf_pack.core.options import PackingOptions, memory_limit_bytes
from hf_pack.core.text import format_size
from hf_pack.data.overlong import stretched
from hf_pack.model.inspection import backbones, evaluating, is_sharded, unwrap
from hf_pack.model.recompute import FLAG, enable_checkpointing, layers_of, without_checkpointing
from hf_pack.model.runner import runners_in
from hf_pack.objectives.objective import models_of
from hf_pack.planning.sampler import PackSampler
from hf_pack.training import budget, measuring
from hf_pack.training.budget import CPU_PASS, Budget, worst_pack, worst_shared_pack
from hf_pack.training.loaders import PackLoader
from hf_pack.training.loss import Loss
from hf_pack.training.measuring import Step, Workload

HOST_SHARE = 0.8  # of the free RAM, that checkpoints may pin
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
    """Leaves weights, gradients, random state and optimizer as they were."""
    given = None if isinstance(options.max_tokens_per_forward, str) else int(options.max_tokens_per_forward)
    agreed: Callable[..., Any] = (
        (lambda how, value: how(gather(value))) if is_sharded(model) else lambda _, value: value
    )
    longest, whole = agreed(max, _longest(loader, loss)), loader.packer.schema.size(loader.source.longest())
    batch = _largest(loader, 1 if loss.whole else loader.batching.accumulation)
    wanted = agreed(
        max,
        min(given, batch) if given else max(longest, whole, min(batch, CPU_PASS if device.type == "cpu" else batch)),
    )
    work = Workload(model, optimizer, device, memory_limit_bytes(options), longest, models_of(loss.objective))
    host = agreed(min, int(HOST_SHARE * free_host_bytes())) if budget.has_host(device) else 0
    offloads = max(0, host - budget.host_bytes(model, MemoryLevel(host_embedding=True), 0)) // max(
        1, longest * budget.checkpoint_bytes(model)
    )
    memory_plan = (
        budget.memory_plan_for(model, offloads, host > 0 and not loss.may_couple)
        if options.auto_checkpointing
        else MemoryPlan.of()
    )
    lone, crowded = _shapes(model, loader, loss)
    remark = _of_own_checkpointing(work, lone[0], wanted)
    meter = measuring.meter_for(work)
    if meter.has_plenty(max(wanted, longest)):
        return Budget(given or wanted, "given" if given else "well within memory", memory_plan, remark)

    shares = [[partial(meter.share, step) for step in steps] for steps in (lone, crowded)]
    tokens, fits = budget.size_memory_plan(memory_plan, shares[0], shares[1], longest, wanted, _efficient(device))
    fits = fits or meter.share(lone[0], memory_plan.levels[-1], longest) * meter.margin <= 1
    if not fits and options.auto_checkpointing and len(memory_plan.levels) == 1 and _checkpoint_throughout(model):
        verify_in_place(model, loader, loss, device)
        return replace(
            size_passes(model, optimizer, loader, options, loss, device), remark="is turned on for all passes"
        )
    if not fits and not (options.skip_oom_examples and device.type != "cpu"):
        lacks_host = budget.has_host(device) and memory_plan.levels[-1].offloaded < memory_plan.layers
        raise torch.OutOfMemoryError(_too_long(work, memory_plan, host if lacks_host else None))
    basis = meter.basis(lone[0], memory_plan.level_for(tokens), tokens)
    if tokens < wanted and not meter.share(
        lone[0], memory_plan.level_for(tokens), tokens
    ):  # the device only says yes or no
        tokens = max(1, int(tokens * meter.margin))
    basis += "" if fits else "; the longest example does not fit and will be skipped"
    if given:
        tokens, basis = (given, "given") if tokens == wanted else (tokens, f"fewer than given, to fit; {basis}")
    return Budget(tokens, basis, memory_plan, remark)


def _shapes(model: nn.Module, loader: PackLoader, loss: Loss) -> tuple[list[Step], list[Step]]:
    """The worst passes of one example, and of several. Short examples cost the varlen kernel 128 tokens of workspace
    each, and keep their scores where no kernel is fused. Shared prefixes are gathered for each sequence.
    """
    source, packer, longest = loader.source, loader.packer, loader.source.longest()
    if longest.has_turns and not loss.may_couple:
        longest = max(packer.parts(longest, 0), key=lambda part: part.tokens)
    uncompiled = [Patch(runner, "dry_run", True) for runner in runners_in(model)]

    def step(make: Callable[[int], list[Example]], shares: bool = False) -> Step:
        def run(tokens: int) -> None:
            with patched([Patch(packer, "share_prefixes", shares), *uncompiled]):
                loss.dry_run(model, packer.batch(make(tokens), limit=0)).backward()

        return run

    lone = [step(partial(worst_pack, longest))]
    crowded = [step(lambda tokens: worst_pack(source.short(tokens), tokens))]
    reports = [runner.last for runner in runners_in(model) if runner.last is not None]
    if longest.longest > KEPT_SCORES and any("varlen" not in report.kernel for report in reports):
        crowded.append(step(partial(worst_pack, stretched(longest, KEPT_SCORES))))
    if packer.shares:
        shared = step(partial(worst_shared_pack, longest, vocabulary=loss.traits.vocab_size or 1), shares=True)
        (lone if len(longest.sequences) > 1 else crowded).append(shared)
    return lone, crowded


def _efficient(device: torch.device) -> int:
    return budget.EFFICIENT_PASS.get(device.type, budget.EFFICIENT_PASS["other"])


def _of_own_checkpointing(work: Workload, step: Step, wanted: int) -> str | None:
    layers = [layer for runner in runners_in(work.model) for layer in layers_of(runner.model)]
    if not (switches := without_checkpointing(layers)):
        return None
    with patched(switches):
        meter, short = measuring.meter_for(work), min(wanted, _efficient(work.device))
        tokens = max(work.longest, short)
        if meter.has_plenty(tokens) or meter.share(step, MemoryLevel(), tokens) <= 1:
            return "is on as you asked, but not needed: every example fits without it, and would train faster"
        if meter.share(step, MemoryLevel(), short) <= 1:
            return "is on as you asked, but not needed for short passes; turned off, only long examples are recomputed"
    return "is on as you asked"


def _checkpoint_throughout(model: nn.Module) -> bool:
    """For a model whose layers are not transformers' own kind, and so cannot be told pass by pass."""
    parts = [part for part in backbones(unwrap(model)) if part.supports_gradient_checkpointing]
    if not parts or any(vars(module).get(FLAG) for module in model.modules()):
        return False
    for part in parts:
        enable_checkpointing(part)
    return True


def _too_long(work: Workload, memory_plan: MemoryPlan, host: int | None) -> str:
    room, top = format_size(work.limit) if work.limit else f"the memory of {work.device}", memory_plan.levels[-1]
    needed = budget.host_bytes(work.model, MemoryLevel(offloaded=memory_plan.layers), work.longest)
    return (
        f"The longest example, {work.longest:,} tokens, does not fit in {room} even alone, in a pass that "
        f"{top.describe(memory_plan.layers)}. "
        + (
            f"Offloading all checkpoints would take {format_size(needed)} of host memory, and this process can have "
            f"{format_size(host)}. "
            if host is not None
            else ""
        )
        + "Lower max_length, train LoRA adapters on a bf16 or 4-bit model, "
        + "allow auto_checkpointing, " * (top == MemoryLevel())
        + "or raise memory_limit. `hf-pack fit MODEL` shows what each would give."
    )


def _longest(loader: PackLoader, loss: Loss) -> int:
    """The most tokens that have to run together. A pair counts its prompt once, which may not be shared after all."""
    example, size = loader.source.longest(), loader.packer.schema.size
    if example.has_turns:
        return loader.packer.tokens(example) if loss.may_couple else min(size(example), loader.source.overlong.limit)
    if loader.packer.shares or size(example) == example.tokens:
        return size(example)
    return 2 * min(size(example), loader.source.overlong.limit)


def _largest(loader: PackLoader, batches: int) -> int:
    """The most tokens that so many micro-batches hold."""
    how, sampler = loader.batching, loader.batch_sampler
    room = BALANCING_ROOM if how.ranks > 1 and how.balance else 1
    if not isinstance(sampler, PackSampler):
        return int(batches * how.capacity * (room if how.examples is None else 1))
    tokens = (
        batches * how.capacity if how.examples is None else np.sort(sampler.lengths)[-batches * how.examples :].sum()
    )
    return min(int(tokens * room), int(sampler.lengths.sum()))
