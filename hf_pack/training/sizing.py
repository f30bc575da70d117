"""Verifying the model and sizing its passes, on the device and in the precision that it will train in.

The passes that are measured are made up of the worst that the data could bring.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import nn

from hf_pack.attention.portable import KEPT_SCORES
from hf_pack.core.example import Example, TokenSequence
from hf_pack.core.hooks import has_users_code
from hf_pack.core.machine import free_host_bytes
from hf_pack.core.memory import MemoryLevel, MemoryPlan
from hf_pack.core.options import PackingOptions, memory_limit_bytes
from hf_pack.core.pack import RunOptions
from hf_pack.core.patches import patched
from hf_pack.core.text import format_size
from hf_pack.data.overlong import stretched
from hf_pack.data.source import Source
from hf_pack.model import towers
from hf_pack.model.inspection import backbones, evaluating, unwrap
from hf_pack.model.parallel import Parallel
from hf_pack.model.recompute import FLAG, enable_checkpointing, layers_of, without_checkpointing
from hf_pack.model.runner import runners_in
from hf_pack.model.targets import routed_parts
from hf_pack.objectives.objective import models_of
from hf_pack.planning.sampler import PackSampler
from hf_pack.training.budget import (
    CPU_PASS,
    Budget,
    capacity,
    checkpoint_bytes,
    efficient_pass,
    has_host,
    host_bytes,
    memory_plan_for,
    size_memory_plan,
    worst_pack,
    worst_shared_pack,
)
from hf_pack.training.loaders import PackLoader
from hf_pack.training.loss import BatchRules, Loss
from hf_pack.training.measuring import MemoryMeter, Step, Workload, release_memory
from hf_pack.training.packer import Packer

HOST_SHARE = 0.8  # of the free RAM, that checkpoints may pin
BALANCING_ROOM = 1.25  # evening out compute gives a rank with short examples more tokens than a batch's worth


def verify_in_place(loss: Loss, packer: Packer, source: Source, device: torch.device, announces: bool = False) -> None:
    """Through an ordinary call, so that verification runs beneath the same wrappers and autocast as the real ones."""
    model, pictured = loss.model, source.most_pictured()
    batches = [packer.dummy(source.first)]
    if Parallel.of(model).agree(any, pictured is not None) and loss.traits.sight is not None:
        for runner in runners_in(model):
            runner.sees = True
        if pictured is not None and loss.traits.sight.form is None:  # only the model can tell whether its tensors fit
            batches.append(packer.batch([pictured], dummy=True))
    with evaluating(model, device):
        for batch in batches:
            batch = batch.replace(options=RunOptions(announces=announces))
            loss.read(model, loss.to_device(batch), lambda states: states.pack)
    if not (reports := [runner.last for runner in runners_in(model) if runner.last is not None]):
        raise ValueError("The module takes `pack` but never passes it to encode_pack, so its examples could mix.")
    packer.model_shares = all(report.strategy.sharing for report in reports)


def size_passes(
    loss: Loss, optimizer: torch.optim.Optimizer, loader: PackLoader, options: PackingOptions, device: torch.device
) -> Budget:
    """Leaves weights, gradients, random state and optimizer as they were."""
    model, rules, agree = loss.model, loss.rules(), Parallel.of(loss.model).agree
    if others := models_of(loss.objective):  # they are verified at their first call, which must not be measured
        with evaluating(model, device):
            like = loader.source.most_pictured() or loader.source.first
            loss.dry_run(loader.packer.batch(worst_pack(like, 2 * like.tokens)))
    given = None if isinstance(options.max_tokens_per_forward, str) else int(options.max_tokens_per_forward)
    longest, wanted = agree(max, _longest(loader, rules)), agree(max, _wanted(loader, rules, given, device))
    reads_values = not rules.all_ours or any(routed_parts(one) or has_users_code(one) for one in (model, *others))
    meter = MemoryMeter(Workload(model, optimizer, device, memory_limit_bytes(options), longest, others, reads_values))
    host = agree(min, int(HOST_SHARE * free_host_bytes())) if has_host(device) else 0
    plan = _memory_plan(model, longest, host, rules) if options.auto_checkpointing else MemoryPlan.of()
    lone, crowded = _worst_steps(loader, loss, rules)
    remark = _of_own_checkpointing(meter.work, lone[0], wanted)
    whole = agree(max, _whole_batch(loader, rules))
    if not _trains_a_tower(model, loader) and meter.has_plenty(
        max(wanted, longest, 2 * whole)
    ):  # twice, for a loss that reads all logits
        return Budget(given or wanted, "given" if given else "well within memory", plan, remark)

    release_memory()  # garbage would be measured too
    shares = [[partial(meter.share, step) for step in steps] for steps in (lone, crowded)]
    tokens, fits = size_memory_plan(plan, *shares, longest=longest, wanted=wanted, efficient=efficient_pass(device))
    fits = fits or meter.share(lone[0], plan.levels[-1], longest) * meter.margin <= 1
    if not fits and options.auto_checkpointing and len(plan.levels) == 1 and _checkpoint_throughout(model):
        verify_in_place(loss, loader.packer, loader.source, device)
        return replace(size_passes(loss, optimizer, loader, options, device), remark="is turned on for all passes")
    skips = options.skip_oom_examples and device.type != "cpu"
    if not fits and not skips:
        lacks_host = has_host(device) and plan.levels[-1].offloaded < plan.layers
        raise torch.OutOfMemoryError(_too_long(meter.work, plan, host if lacks_host else None))
    if tokens < wanted and meter.only_says_yes_or_no:
        tokens = max(1, int(tokens * meter.margin))
    budget = Budget(tokens, "measured on the device", plan, remark)
    if whole and fits:
        _fit_whole_batch(budget, meter, loader, loss, tokens=whole, skips=skips)
    if not fits:
        budget.basis += "; the longest example does not fit and will be skipped"
    if given and budget.tokens == wanted:
        budget.tokens, budget.basis = given, "given"
    elif given:
        budget.basis = f"fewer than given, to fit; {budget.basis}"
    return budget


def _trains_a_tower(model: nn.Module, loader: PackLoader) -> bool:
    """It keeps the states of many patches for each token, which no bound by tokens allows for."""
    return Parallel.of(model).agree(any, towers.learns(unwrap(model)) and loader.source.has_pictures)


def _memory_plan(model: nn.Module, longest: int, host: int, rules: BatchRules) -> MemoryPlan:
    """Somebody else's code may look for the embedding on the device."""
    spare = max(0, host - host_bytes(model, MemoryLevel(host_embedding=True), 0))
    offloads = spare // max(1, longest * checkpoint_bytes(model))
    return memory_plan_for(model, offloads, moves_embedding=host > 0 and rules.all_ours)


def _worst_steps(loader: PackLoader, loss: Loss, rules: BatchRules) -> tuple[list[Step], list[Step]]:
    """The worst passes of one example, and of several. Short examples cost the varlen kernel 128 tokens of workspace
    each, and keep their scores where no kernel is fused. Shared prefixes are gathered for each sequence.
    """
    source, packer, longest = loader.source, loader.packer, loader.source.longest()
    if longest.has_turns and rules.all_ours:
        longest = max(packer.parts(longest, 0), key=lambda part: part.tokens)

    def step(make: Callable[[int], list[Example]], shares: bool = False) -> Step:
        def run(level: MemoryLevel, tokens: int) -> None:
            options = RunOptions(packer.chunk_tokens, MemoryPlan.only(level), padded=rules.padded)
            batch = replace(packer, share_prefixes=shares).batch(make(tokens), limit=0)
            loss.dry_run(batch.replace(options=options)).backward()

        return run

    lone = [step(partial(worst_pack, longest))]
    crowded = [step(lambda tokens: worst_pack(source.short(tokens), tokens))]
    if Parallel.of(loss.model).agree(any, source.has_pictures):
        pictured = source.most_pictured() or longest
        lone.append(
            step(lambda tokens: worst_pack(stretched(pictured, max(1, tokens // len(pictured.sequences))), tokens))
        )
        shortest = max(sequence.shortest for sequence in pictured.sequences.values())
        crowded.append(step(partial(worst_pack, stretched(pictured, shortest + 1))))
    reports = [runner.last for runner in runners_in(loss.model) if runner.last is not None]
    if longest.longest > KEPT_SCORES and any("varlen" not in report.kernel for report in reports):
        crowded.append(step(partial(worst_pack, stretched(longest, KEPT_SCORES))))
    if packer.shares:
        shared = step(
            partial(
                worst_shared_pack,
                longest.with_each(TokenSequence.without_pictures),
                vocabulary=loss.traits.vocab_size or 1,
            ),
            shares=True,
        )
        (lone if len(longest.sequences) > 1 else crowded).append(shared)
    return lone, crowded


def _fit_whole_batch(
    budget: Budget, meter: MemoryMeter, loader: PackLoader, loss: Loss, *, tokens: int, skips: bool
) -> None:
    """A loss that sees a batch whole holds all its outputs, beside a pass. Makes passes smaller until that fits."""
    rules, longest, plan = loss.rules(), meter.work.longest, budget.memory_plan
    packer, example = replace(loader.packer, share_prefixes=False), loader.source.longest()

    def share_with(limit: int, memory_plan: MemoryPlan) -> Callable[[MemoryLevel, int], float]:
        def step(_: MemoryLevel, size: int) -> None:
            options = RunOptions(memory_plan=memory_plan)
            (batch,) = loss.passes(packer.batch(worst_pack(example, size)), packer, limit, rules, options)
            loss.dry_run(batch).backward()

        return partial(meter.share, step)

    if share_with(budget.tokens, plan)(MemoryLevel(), tokens) <= 1:
        return
    frugal = share_with(min(budget.tokens, longest), MemoryPlan.only(plan.levels[-1]))
    if (most := capacity([frugal], MemoryLevel(), 1, tokens)) < tokens and not skips:
        assert rules.whole_for is not None
        raise torch.OutOfMemoryError(
            f"{rules.whole_for.name} sees each batch whole, and one of {tokens:,} tokens does not fit in "
            f"{_memory_of(meter.work)}. Lower per_device_train_batch_size to {most / tokens:.0%} of what it is; or, "
            f"{rules.whole_for.advice}."
        )
    while share_with(budget.tokens, plan)(MemoryLevel(), tokens) > 1:
        if budget.tokens > longest and not rules.one_pass:
            budget.tokens = max(longest, budget.tokens // 2)
        elif not plan.raise_level(tokens if rules.one_pass else min(budget.tokens, longest)):
            return


def _of_own_checkpointing(work: Workload, step: Step, wanted: int) -> str | None:
    layers = [layer for runner in runners_in(work.model) for layer in layers_of(runner.model)]
    if not (switches := without_checkpointing(layers)):
        return None
    with patched(switches):
        meter, short = MemoryMeter(work), min(wanted, efficient_pass(work.device))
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


def _memory_of(work: Workload) -> str:
    return format_size(work.limit) if work.limit else f"the memory of {work.device}"


def _too_long(work: Workload, plan: MemoryPlan, host: int | None) -> str:
    """`host` is the host's free memory, if that is what keeps checkpoints on the device."""
    top = plan.levels[-1]
    text = (
        f"The longest example, {work.longest:,} tokens, does not fit in {_memory_of(work)} even alone, in a pass that "
        f"{top.describe(plan.layers)}. "
    )
    if host is not None:
        needed = host_bytes(work.model, MemoryLevel(offloaded=plan.layers), work.longest)
        text += (
            f"Offloading all checkpoints would take {format_size(needed)} of host memory, and this process can have "
            f"{format_size(host)}. "
        )
    text += "Lower max_length, train LoRA adapters on a bf16 or 4-bit model, "
    if top == MemoryLevel():
        text += "allow auto_checkpointing, "
    return text + "or raise memory_limit. `hf-pack fit MODEL` shows what each would give."


def _longest(loader: PackLoader, rules: BatchRules) -> int:
    """The most tokens that have to run together. A pair counts its prompt once, which may not be shared after all."""
    example, packer = loader.source.longest(), loader.packer
    size = packer.schema.size(example)
    if example.has_turns:
        return min(size, loader.source.overlong.limit) if rules.all_ours else packer.tokens(example)
    return size if packer.shares or size == example.tokens else 2 * min(size, loader.source.overlong.limit)


def _wanted(loader: PackLoader, rules: BatchRules, given: int | None, device: torch.device) -> int:
    """The largest pass that is of any use."""
    most = _most_tokens(loader, loader.batching.accumulation if rules.whole_for is None else 1)
    if given:
        return min(given, most)
    whole_example = loader.packer.schema.size(loader.source.longest())
    return max(_longest(loader, rules), whole_example, min(most, CPU_PASS) if device.type == "cpu" else most)


def _most_tokens(loader: PackLoader, batches: int) -> int:
    """That so many micro-batches could hold."""
    batching, sampler = loader.batching, loader.batch_sampler
    margin = BALANCING_ROOM if batching.ranks > 1 and batching.balance else 1
    if not isinstance(sampler, PackSampler):
        return int(batches * batching.capacity * (margin if batching.examples is None else 1))
    if batching.examples is None:
        tokens = batches * batching.capacity
    else:
        tokens = np.sort(sampler.lengths)[-batches * batching.examples :].sum()
    return min(int(tokens * margin), int(sampler.lengths.sum()))


def _whole_batch(loader: PackLoader, rules: BatchRules) -> int:
    """The tokens of the largest batch of the first epoch, or of a stream's usual one. 0 if none has to be whole."""
    batching, sampler = loader.batching, loader.batch_sampler
    if rules.whole_for is None:
        return 0
    if not isinstance(sampler, PackSampler):
        return batching.capacity if batching.examples is None else batching.examples * loader.source.first.tokens
    if rules.padded and batching.examples is not None:
        return min(batching.examples, len(sampler.lengths)) * int(sampler.lengths.max())
    return int(sampler.plan(0).totals(sampler.lengths).max())
