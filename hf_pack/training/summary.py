"""The few lines that say, before the first step, what is about to be trained.

The first part is printed before any heavy work. The second needs the model verified and its passes sized.
"""

import warnings
from collections.abc import Callable
from dataclasses import replace
from math import ceil
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from transformers import PreTrainedTokenizerBase, TrainingArguments

from hf_pack.core.example import Example
from hf_pack.core.memory import MemoryLevel
from hf_pack.core.text import counted, format_size, one_line, printable
from hf_pack.core.traits import Traits
from hf_pack.data.causal import stop_tokens
from hf_pack.data.mixture import MixedStream, Mixture
from hf_pack.data.pairs import Pairs
from hf_pack.data.records import remarks_of
from hf_pack.data.schemas import preview
from hf_pack.data.source import Corpus, Source, Stream
from hf_pack.model import towers
from hf_pack.model.adapters import adapter_config
from hf_pack.model.inspection import size_of, unwrap
from hf_pack.model.loading import base_names, public_name
from hf_pack.model.verification import Verification
from hf_pack.planning.binpack import Plan
from hf_pack.planning.prefixes import Hashes, find_sharing
from hf_pack.planning.profile import padded_share
from hf_pack.planning.sampler import BY_PREFIX, Batching, PackSampler
from hf_pack.training.budget import Budget, host_bytes
from hf_pack.training.loaders import PackLoader
from hf_pack.training.loss import BatchRules, Loss, UsersCode
from hf_pack.training.packer import Packer
from hf_pack.training.updates import PassRunner

FEW_UPDATES = 30
SHOWN_LABELS = 4
_PRECISIONS = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}
FULL_PASS = 2048  # tokens. With fewer, a GPU spends much of a pass waiting for the host to launch its kernels.
COUNTED_EXAMPLES = 256  # at least, in whole updates
WORTH_GROUPING = 0.03  # of the tokens
SURVEYED_EXAMPLES, SURVEYED_TOKENS = 20_000, 2**23  # at most, to tell what grouping would do when it is off


def of_the_run(
    loader: PackLoader, loss: Loss, args: TrainingArguments, *, steps: int, optimizer: torch.optim.Optimizer
) -> str:
    source, batching, group = loader.source, loader.batching, optimizer.param_groups[0]
    lines = _model_lines(loss.model, loss.traits, args) | _reading_lines(source)
    lines["images"] = _images_line(loss.model, source)
    if isinstance(source, Corpus):
        lines |= _corpus_lines(source, loader, args, steps, loss.objective._sums_targets)
    else:
        batch = f"{batching.capacity:,} tokens" if batching.examples is None else counted(batching.examples, "example")
        lines["data"] = f"a stream, packed {loader.buffer_size:,} examples at a time into batches of {batch}"
        lines["overlong"] = _by_dataset(source, _overlong_in_a_stream)
        lines["updates"] = f"{steps:,} in all"
    rate = float(group.get("initial_lr") or group.get("lr") or args.learning_rate)
    lines["updates"] += f", at a learning rate of {rate:g}"
    return printable(f"hf_pack: {loss.objective._name(loss.traits)}\n{_listed(lines)}")


def of_the_passes(
    loader: PackLoader,
    passes: PassRunner,
    args: TrainingArguments,
    report: Verification,
    *,
    keeps_steps: bool,
    without_dropout: bool,
) -> str:
    source, batching, loss, budget = loader.source, loader.batching, passes.loss, passes.budget
    rules = loss.rules()
    unmerged = "training_step or get_batch_samples is overridden" if keeps_steps else _why_unmerged(rules)
    lines = {"check": "the model's own attention, on padded batches" if rules.padded else report.in_brief()}
    if isinstance(source, Corpus) and loader.packer.shares:
        saved = savings(source, _sampler(loader), loader.packer, budget.tokens, not unmerged)
        lines["prefixes"] = str(saved) if saved.shared or saved.grouped != 0 else ""
    lines["passes"] = f"the model reads up to {budget.tokens:,} tokens at a time ({budget.basis})"
    if unmerged and batching.accumulation > 1:
        lines["passes"] += f"; within each micro-batch, as {unmerged}"
    lines["speed"] = _speed_line(loader, args, whole_updates=not unmerged) or ""
    lines["memory"] = _memory_line(loss.model, source, budget)
    if batching.order == BY_PREFIX and not loader.packer.shares:
        warnings.warn("hf_pack: this run cannot share prefixes, so group_by_prefix gains nothing.", stacklevel=2)
    if column := source.spec.schema.weight_column:
        lines["weights"] = f"from {column!r}"
        if loss.takes_means:
            lines["weights"] += "; the loss is a mean, so only examples of one weight share a pass"
    if (code := rules.whole_for) is not None:
        lines["loss"] = _loss_line(code, rules)
    if rules.routes and rules.regroups:
        lines["router"] = "its loss is that of the whole update, so an update of several passes runs forward twice"
    if without_dropout:
        lines["dropout"] = "off for pairs; preference_dropout=True keeps it on"
    return printable(_listed(lines))


def _listed(lines: dict[str, str]) -> str:
    return "\n".join(f"  {name:9}{text}" for name, text in lines.items() if text)


def _model_lines(model: nn.Module, traits: Traits, args: TrainingArguments) -> dict[str, str]:
    weights = list(model.parameters())
    total, trained = sum(map(size_of, weights)), sum(size_of(weight) for weight in weights if weight.requires_grad)
    name = next(map(public_name, base_names(model)), type(unwrap(model)).__name__)
    in_4bit = ", stored in 4 bits" if any(hasattr(weight, "quant_state") for weight in weights) else ""
    adapters = adapter_config(model)
    total -= trained if adapters else 0
    lines = {"model": f"{name}, with {total:,} parameters{in_4bit}", "trains": "all parameters"}
    if adapters or trained < total:
        lines["trains"] = f"{trained:,} parameters ({trained / total:.1%})"
    if adapters is not None:
        kind, rank = (
            type(adapters).__name__.removesuffix("Config").replace("Lora", "LoRA"),
            getattr(adapters, "r", None),
        )
        lines["trains"] += f", in {kind} adapters" + (f" of rank {rank}" if rank else "")
        lines["trains"] += "" if traits.head_kind.pretrained else " and the head"
    device = torch.cuda.get_device_name(args.device) if args.device.type == "cuda" else args.device.type.upper()
    dtype = next(weight.dtype for weight in weights if weight.is_floating_point())
    precision = _PRECISIONS.get(dtype, dtype) if args.mixed_precision == "no" else args.mixed_precision
    processes = f", in {args.world_size} processes" if args.world_size > 1 else ""
    lines["device"] = f"{device}{processes}, computing in {precision}"
    if traits.head_kind.named_classes:
        lines["labels"] = _labels_line(traits)
    return lines


def _images_line(model: nn.Module, source: Source) -> str:
    if not source.has_pictures:
        return ""
    tower = "the tower is trained" if towers.learns(unwrap(model)) else "the tower is frozen"
    if not isinstance(source, Corpus):
        return tower
    count, share = np.count_nonzero(source.placeholders), source.placeholders.sum() / source.lengths.sum()
    return f"in {counted(int(count), 'example')}, and {share:.0%} of all tokens; {tower}"


def _labels_line(traits: Traits) -> str:
    if traits.outputs == 1 or traits.problem_type == "regression":
        return f"{counted(traits.outputs or 1, 'score')} for each example"
    names = [name.removeprefix("LABEL_") for name in sorted(traits.label2id, key=traits.label2id.__getitem__)]
    shown = one_line(", ".join(names[:SHOWN_LABELS])) + (", ..." if names[SHOWN_LABELS:] else "")
    return f"{traits.outputs} classes{', of which several may apply' if traits.label_per_output else ''}: {shown}"


def _why_unmerged(rules: BatchRules) -> str | None:
    """Why passes keep to their micro-batches, if they do."""
    return None if rules.regroups else "the loss sees each batch whole"


def _loss_line(code: UsersCode, rules: BatchRules) -> str:
    cost = "it is one pass, however large" if rules.one_pass else "one of several passes runs forward twice"
    text = f"{code.name} sees each batch of a process whole, and {cost}"
    return text if code.couples else f"{text}; for speed, {code.advice}"


def _packing(corpus: Corpus, sampler: PackSampler, rows: int) -> str:
    batching = sampler.batching
    if batching.examples is None:
        packs, length = sampler.packs * rows, batching.capacity // rows
        return f"ratio {len(corpus) / packs:.2f} (auto): {packs:,} packs of {length:,} tokens, {rows} to a batch"
    if batching.basis == "chosen":
        update = batching.examples * batching.ranks * batching.accumulation
        return f"up to {counted(update, 'example')} to an update, by the size of the data, as no batch size was given"
    basis = "as in the stock Trainer" if batching.basis == "stock" else f"at ratio {batching.examples / rows:.2f}"
    return f"{counted(batching.examples, 'example')} to a batch, {basis}"


def _speed_line(loader: PackLoader, args: TrainingArguments, whole_updates: bool) -> str | None:
    """If it is the batch, and not memory, that keeps passes small."""
    source, batching = loader.source, loader.batching
    length = float(source.lengths.mean()) if isinstance(source, Corpus) else source.first.tokens
    per_batch = batching.capacity if batching.examples is None else batching.examples * length
    tokens = per_batch * (batching.accumulation if whole_updates else 1)
    if tokens >= FULL_PASS or (isinstance(source, Corpus) and source.lengths.sum() < FULL_PASS * batching.ranks):
        return None
    rows = batching.examples if batching.basis == "chosen" and batching.examples else args.per_device_train_batch_size
    return (
        f"passes hold about {tokens:,.0f} tokens, too few to fill a GPU; "
        f"per_device_train_batch_size={ceil(rows * FULL_PASS / tokens)} would fill one, and make fewer, larger updates"
    )


def _memory_line(model: nn.Module, source: Source, budget: Budget) -> str:
    memory_plan, parts = budget.memory_plan, [f"activation checkpointing {budget.remark}"] if budget.remark else []
    lengths = source.lengths if isinstance(source, Corpus) else np.array([source.longest().tokens])
    usual, top = memory_plan.level_for(budget.tokens), memory_plan.level_for(longest := int(lengths.max()))
    if usual != MemoryLevel():
        parts.append(f"a full pass {usual.describe(memory_plan.layers)}")
    if top > usual:
        most = int(memory_plan.max_tokens[memory_plan.levels.index(usual)])
        count = f"{np.count_nonzero(lengths > most):,} " if isinstance(source, Corpus) else ""
        parts.append(
            f"{count}examples over {most:,} tokens run alone, and the longest {top.describe(memory_plan.layers)}"
        )
    if host := host_bytes(model, max(top, usual), max(longest, budget.tokens)):
        parts.append(f"{format_size(host)} of host memory")
    return "; ".join(parts)


def _reading_lines(source: Source) -> dict[str, str]:
    def columns(part: Source) -> str:
        unused = part.spec.unused_columns
        read = part.spec.describe() if part.spec.raw else "tokenised" if unused or part is not source else ""
        return read + (f"; not used: {', '.join(unused)}" if unused else "")

    def stops(part: Source) -> str | None:
        tokens = stop_tokens(part.spec) if part.spec.raw and part.spec.traits.causal else ()
        return f"{' or '.join(tokens)} ends each {'text' if part.spec.columns.text else 'reply'}" if tokens else None

    def remarks(part: Source) -> str:
        return "; ".join(remarks_of(part.first_notes if isinstance(part, Stream) else part.notes))

    return {
        "columns": _by_dataset(source, columns),
        "stop": _by_dataset(source, stops),
        "template": _by_dataset(source, remarks),
        "mixture": source.describe() if isinstance(source, Mixture | MixedStream) else "",
    }


def _by_dataset(source: Source, describe: Callable[[Source], object]) -> str:
    texts = {name: text for name, part in source.parts.items() if (text := describe(part))}
    return f"\n{'':11}".join(one_line(f"{name}: {text}" if name else str(text)) for name, text in texts.items())


def _overlong_in_a_stream(part: Source) -> str:
    policy = "drop" if part.overlong.chosen and part.overlong.policy == "error" else part.overlong.policy
    return f"{policy} at {part.overlong.limit:,} tokens; counted at the end"


def _corpus_lines(
    corpus: Corpus, loader: PackLoader, args: TrainingArguments, steps: int, needs_targets: bool
) -> dict[str, str]:
    sampler, batching, rows = _sampler(loader), loader.batching, args.per_device_train_batch_size
    examples, tokens = len(corpus), int(corpus.lengths.sum())
    schema = corpus.spec.schema
    pairs = isinstance(schema, Pairs)
    targets = " with each prompt counted once" if pairs and schema.shares_prompts else ""
    if not (schema.masks or schema.traits.pooled):
        targets += f", of which {corpus.targets:,} are targets"
    idle = f"; {corpus.without_target:,} examples have no target" if corpus.without_target and needs_targets else ""
    padding = padded_share(np.random.default_rng(0).permutation(corpus.lengths), rows)
    per_update = batching.ranks * batching.accumulation
    updates, unpacked = ceil(sampler.packs / per_update), ceil(examples / (rows * per_update))
    grown = batching.basis != "chosen" and updates != unpacked
    lines = {
        "data": f"{examples:,} {'pairs' if pairs else 'examples'}, {tokens:,} tokens{targets}{idle}",
        "overlong": _by_dataset(corpus, lambda part: part.removed.examples and part.overlong.describe(part.removed)),
        "packing": _packing(corpus, sampler, rows),
        "padding": f"none, where padded batches of {rows} would be {padding:.0%} padding" if rows > 1 else "",
        "updates": f"{examples / updates:,.1f} examples each, {updates:,} per epoch, {steps:,} in all",
    }
    if grown:
        lines["updates"] += f" (unpacked: {min(rows * per_update, examples):,} each, {unpacked:,} per epoch)"
    if batching.drop_last and (
        left_out := examples - int(sampler.plan(0).totals(np.ones(examples, dtype=np.int64)).sum())
    ):
        lines["dropped"] = f"dataloader_drop_last leaves out {left_out:,} examples of the first epoch"
    if corpus.without_target and needs_targets:
        warnings.warn(
            f"hf_pack: {corpus.without_target:,} training examples have no target, or no weight, and teach nothing.",
            stacklevel=2,
        )
    if grown and args.max_steps <= 0 and steps < FEW_UPDATES and unpacked >= 2 * updates:
        warnings.warn(
            f"hf_pack: packing leaves only {steps} updates, where the unpacked run has "
            f"{ceil(unpacked * args.num_train_epochs):,}. For more, lower per_device_train_batch_size, "
            "gradient_accumulation_steps or max_length, or leave packing_ratio out to keep the unpacked batches.",
            stacklevel=2,
        )
    return lines


def _sampler(loader: PackLoader) -> PackSampler:
    assert isinstance(loader.batch_sampler, PackSampler)
    return loader.batch_sampler


def _first_batches(corpus: Corpus, loader: PackLoader, count: int) -> list[list[Example]]:
    return [[corpus[position] for position in pack] for pack in _sampler(loader).plan(0)[:count]]


def first_examples(loader: PackLoader, count: int, tokenizer: PreTrainedTokenizerBase | None) -> str:
    source, packer = loader.source, loader.packer
    if isinstance(source, Stream):
        examples = source.head(count)
    else:
        assert isinstance(source, Corpus)
        examples = [example for batch in _first_batches(source, loader, count) for example in batch][:count]
    return preview([packer.masked(example) for example in examples], packer.schema, tokenizer)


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
        gains = self.grouped >= self.shared + WORTH_GROUPING
        return f"{text}; group_by_prefix=True would make that {self.grouped:.0%}{sample}" if gains else text


def savings(corpus: Corpus, sampler: PackSampler, packer: Packer, limit: int, merged: bool = True) -> Savings:
    """Unless `merged`, a pass holds examples of one micro-batch only."""
    batching = sampler.batching
    shared = _saved(corpus, sampler.plan(0), batching, packer, limit, merged)
    if batching.order == BY_PREFIX:
        return Savings(shared, None, None)
    count = max(1, int(np.searchsorted(np.cumsum(corpus.lengths[:SURVEYED_EXAMPLES]), SURVEYED_TOKENS)))
    hashes = Hashes.of(corpus.openings(np.arange(count), grouping=True))
    plan = PackSampler(corpus.lengths[:count], replace(batching, order=BY_PREFIX, drop_last=False), hashes).plan(0)
    return Savings(
        shared, _saved(corpus, plan, batching, packer, limit, merged), count if count < len(corpus) else None
    )


def _saved(corpus: Corpus, plan: Plan, batching: Batching, packer: Packer, limit: int, merged: bool) -> float:
    step, examples, tokens, computed = batching.accumulation * batching.ranks if merged else 1, 0, 0, 0
    for start in range(0, len(plan), step):
        update = [corpus[position] for batch in plan[start : start + step] for position in batch]
        for members in packer.plan(update, limit):
            texts = [sequence.inputs for example in members for sequence in example.sequences.values()]
            sharing, size = find_sharing(texts, limit), sum(map(len, texts))
            tokens, computed = tokens + size, computed + (size if sharing is None else len(sharing.kept))
        if (examples := examples + len(update)) >= COUNTED_EXAMPLES:
            break
    return 1 - computed / tokens
