"""`hf-pack profile`: what packing saves on a dataset; then its lengths, what `max_length` cuts, and the ratios."""

import json
import shlex
import sys
import warnings
from argparse import Namespace
from collections import ChainMap
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from operator import itemgetter
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from hf_pack.cli.parser import COLUMNS
from hf_pack.core.options import PackingOptions, json_object
from hf_pack.core.pictures import Sight
from hf_pack.core.progress import progress
from hf_pack.core.text import format_table
from hf_pack.core.traits import Task, Traits
from hf_pack.data.encode import tokenise
from hf_pack.data.files import load_examples, naming_lines
from hf_pack.data.images import holds_images
from hf_pack.data.options import DataOptions, named_columns, tokenizer_of
from hf_pack.data.pairs import Pairs, holds_pairs
from hf_pack.data.parse import is_tokenised
from hf_pack.data.records import NOTES, Data, count_notes, warnings_of
from hf_pack.data.schemas import preview
from hf_pack.data.shapes import WORDS, normal_name
from hf_pack.data.source import Corpus, scan
from hf_pack.model.loading import Stored, load_processor, load_tokenizer, sight_in
from hf_pack.objectives.usual import schema_for
from hf_pack.planning.profile import PackingProfile, grouped_by_length, padded_share, profile_packing
from hf_pack.planning.sampler import BY_PREFIX, Batching, PackSampler
from hf_pack.training.packer import Packer
from hf_pack.training.summary import Savings, savings

_TASKS = {
    "causal": Task.CAUSAL,
    "masked": Task.MASKED,
    "seq2seq": Task.SEQ2SEQ,
    "sequence": Task.MASKED,
    "token": Task.TOKENS,
}
_OPTIONS = ["max_length", "packing_ratio", "chat_template_kwargs", "separate_turns", "unused_columns"]
_OPTIONS += [f"{name}_column" for name in COLUMNS]
BAR_WIDTH = 40
SEED = 42  # the Trainer's default


@dataclass(frozen=True)
class Survey:
    profile: PackingProfile
    lengths: np.ndarray
    examples: str | None
    prefixes: Savings | None
    stock_tokens: dict[str, int]  # what an epoch computes, padding included, by the set-up
    tokens: int  # and with hf_pack, before prefixes are shared
    images: dict[str, int] | None = None  # placeholders that the tower makes in an epoch, by the set-up
    command: str = ""

    def verdict(self) -> str:
        """At the same examples per batch. Work is counted in tokens, so it holds on any hardware."""
        shared, batch = self.prefixes.shared if self.prefixes else 0.0, self.profile.batch_size
        ours, (best, least) = round(self.tokens * (1 - shared)), min(self.stock_tokens.items(), key=itemgetter(1))
        saved = 1 - ours / least
        lines = [
            f"Packing saves {saved:.0%} of the work of the best stock set-up: {best} at batch size {batch}.",
            f"  An epoch computes {'about ' if shared else ''}{ours:,} tokens with hf_pack"
            + "".join(f", {tokens:,} with {name}" for name, tokens in self.stock_tokens.items())
            + ".",
        ]
        lines += [f"  {self.prefixes}."] if self.prefixes and (shared or self.prefixes.grouped) else []
        if self.images:
            share = {name: f"{tokens / self.images['stock']:.0%}" for name, tokens in self.images.items()}
            lines.append(
                f"  The tower sees each image once in an update, and so does {share['hf_pack']} of the stock work, or "
                f"{share['group_by_prefix']} with group_by_prefix."
            )
        return "\n".join([*lines, "To train on it:", f"  {self.command}"])

    def histogram(self) -> list[dict[str, int]]:
        """Bins that double in width, as lengths usually spread."""
        powers = np.bincount(np.ceil(np.log2(self.lengths)).astype(int))
        first = int(np.flatnonzero(powers)[0])
        return [
            {"from": 2**power // 2 + 1, "to": 2**power, "examples": int(powers[power])}
            for power in range(first, len(powers))
        ]

    def truncation(self) -> list[dict[str, int]]:
        limits = {*(row["to"] for row in self.histogram()[:-1][-6:]), self.profile.max_length, int(self.lengths.max())}
        excess = {limit: self.lengths[self.lengths > limit] - limit for limit in sorted(limits)}
        return [{"max_length": limit, "examples": len(cut), "tokens": int(cut.sum())} for limit, cut in excess.items()]

    def as_dict(self) -> dict[str, object]:
        shown: dict[str, object] = {"preview": self.examples} if self.examples else {}
        if self.prefixes:
            shown |= {"prefixes": {"saved": self.prefixes.shared, "saved_with_group_by_prefix": self.prefixes.grouped}}
        shown |= {"tower_tokens": self.images} if self.images else {}
        shown |= {"verdict": self.verdict().partition("\n")[0], "command": self.command}
        return asdict(self.profile) | {"histogram": self.histogram(), "truncation": self.truncation()} | shown

    def __str__(self) -> str:
        bins = self.histogram()
        most, total = max(row["examples"] for row in bins), int(self.lengths.sum())
        lengths = [["length", "examples"]]
        for row in bins:
            bar = "#" * int(np.ceil(BAR_WIDTH * row["examples"] / most))
            lengths.append([f"{row['from']:,} - {row['to']:,}", f"{row['examples']:,}", bar])
        cuts = [["max_length", "examples cut", "tokens cut"]]
        for row in self.truncation():
            cuts.append([f"{row['max_length']:,}", f"{row['examples']:,}", f"{row['tokens'] / total:.1%}"])
        lines = [
            self.verdict(),
            "",
            str(self.profile),
            "",
            format_table(lengths, left=[2]),
            "",
            format_table(cuts, left=[]),
        ]
        return "\n".join(lines + (["", self.examples] if self.examples else []))

    def plot(self, path: str) -> None:
        try:
            from matplotlib.figure import Figure
        except ImportError:
            raise ImportError("--plot needs matplotlib: pip install matplotlib") from None
        figure = Figure(figsize=(10, 3.6), layout="constrained")
        lengths, ratios = figure.subplots(1, 2)
        edges = np.unique(np.geomspace(self.lengths.min(), self.lengths.max() + 1, 40).round())
        lengths.hist(self.lengths, bins=edges.tolist())
        lengths.axvline(self.profile.max_length, color="black", linestyle="--", label="row length")
        lengths.set(xscale="log", xlabel="tokens per example", ylabel="examples")
        rows = self.profile.candidates
        for name in ("padding", "waste"):
            percentages = [100 * getattr(row, name) for row in rows]
            ratios.plot([row.packing_ratio for row in rows], percentages, "o-", label=name)
        ratios.axvline(self.profile.packing_ratio, color="black", linestyle="--", label="auto")
        ratios.set(xlabel="packing ratio (examples per row)", ylabel="%")
        lengths.legend()
        ratios.legend()
        figure.savefig(path, dpi=120)


def profile(flags: Namespace) -> str:
    with progress("Reading the data and the tokenizer"):
        tokenizer = load_tokenizer(flags.tokenizer, flags.trust_remote_code) if flags.tokenizer else None
        reading = {name: getattr(flags, name) for name in ("split", "name", "format", "encoding")}
        dataset = load_examples(flags.data, tokenizer=tokenizer, **reading)
        options = PackingOptions(
            **{name: getattr(flags, name) for name in _OPTIONS}, fetch_image_urls=flags.fetch_image_urls
        )
        options.validate()
        reader, sight = reader_for(dataset, flags.tokenizer, tokenizer, options, flags)
    sizes = flags.batch_size, flags.gradient_accumulation_steps
    with naming_lines(dataset):
        result = replace(
            survey(dataset, reader, options, flags.task, *sizes, flags.preview, sight), command=_command(flags)
        )
    if flags.plot:
        result.plot(flags.plot)
    return json.dumps(result.as_dict(), indent=2) if flags.json else str(result)


def reader_for(
    dataset: Data,
    model: str | None,
    tokenizer: PreTrainedTokenizerBase | None,
    options: PackingOptions,
    flags: Namespace,
) -> tuple[Any, Sight | None]:
    """The tokenizer; or, for images and a model that sees them, its processor and its way with them."""
    sight = None
    if model and holds_images(dataset, named_columns(options)):
        with suppress(OSError, ValueError):  # a tokenizer may stand in a folder alone
            sight = sight_in(Stored.of(model, flags.trust_remote_code).config)
    if model is None or sight is None:
        return tokenizer, None
    settings = json_object(flags.processor_kwargs, "processor_kwargs", '{"do_image_splitting": false}')
    return load_processor(model, flags.trust_remote_code, settings), sight


def corpus_for(flags: Namespace, traits: Traits | None = None) -> Corpus:
    """Every record of `--dataset`, checked. Without `traits`, for a language model."""
    names = [f"{name}_column" for name in COLUMNS] + ["unused_columns", "fetch_image_urls"]
    options = PackingOptions(**{name: getattr(flags, name) for name in names})
    with progress("Reading the data and the tokenizer"):
        tokenizer = load_tokenizer(flags.model, flags.trust_remote_code)
        dataset = load_examples(flags.dataset, tokenizer=tokenizer)
        reader, sight = reader_for(dataset, flags.model, tokenizer, options, flags)
    traits = traits or Traits(Task.CAUSAL, looks_back=True, sight=sight)
    schema = Pairs(traits) if holds_pairs(next(iter(dataset), {}), named_columns(options)) else schema_for(traits)
    with naming_lines(dataset):
        return Corpus(dataset, DataOptions.of(options, schema, reader))


def _command(flags: Namespace) -> str:
    """The run that the figures are for."""
    values = {"model_name_or_path": flags.tokenizer or "MODEL", "dataset": flags.data, "dataset_config": flags.name}
    values |= {"dataset_split": None if flags.split == "train" else flags.split, "encoding": flags.encoding}
    values |= {name: getattr(flags, name) for name in ("task", *_OPTIONS, "processor_kwargs")}
    values["fetch_image_urls"] = "true" if flags.fetch_image_urls else None
    values["per_device_train_batch_size"] = flags.batch_size
    if flags.gradient_accumulation_steps > 1:
        values["gradient_accumulation_steps"] = flags.gradient_accumulation_steps
    given = {name: value if isinstance(value, list) else [value] for name, value in values.items() if value is not None}
    return "hf-pack train " + shlex.join(str(word) for name, value in given.items() for word in (f"--{name}", *value))


def survey(
    dataset: Data,
    reader: Any,
    options: PackingOptions,
    task_name: str | None,
    batch_size: int,
    accumulation: int,
    shown: int | None,
    sight: Sight | None = None,
) -> Survey:
    """`reader` is a tokenizer or a processor."""
    tokenizer = tokenizer_of(reader)
    names, named, max_length = dataset.column_names, named_columns(options), options.max_length
    usual_task = _guess_task(names, tokenizer)
    task = _TASKS[task_name] if task_name else usual_task
    schema = schema_for(Traits(task, sight=sight))
    if holds_pairs(next(iter(dataset), dict.fromkeys(names)), named):
        schema = Pairs(
            Traits(task if task is Task.CAUSAL else Task.SEQUENCE, looks_back=usual_task is Task.CAUSAL, sight=sight)
        )
    # Labels do not change lengths, and only the model knows what they mean.
    if not is_tokenised(names):
        if tokenizer is None:
            raise ValueError(f"The columns {names} hold no input_ids. Pass --tokenizer.")
        label = schema.recognise(names, named).label
        dataset = dataset.remove_columns([label] if label else [])
    elif not (shown or schema.compares or sight):
        dataset = dataset.select_columns([name for name in ("input_ids", "attention_mask") if name in names])
    dataset, spec = tokenise(dataset, DataOptions.of(options, schema, reader))
    notes = count_notes(dataset[NOTES][:] if NOTES in dataset[0] and not spec.images else ())
    sizes = scan(dataset, schema, notes=notes)
    for text in warnings_of(notes):
        warnings.warn(f"{text}.", stacklevel=2)
    lengths = sizes.longest if schema.compares else sizes.tokens
    examples = [schema.parse(dataset[index], index) for index in range(min(len(dataset), shown or 0))]
    profile, prefixes = profile_packing(lengths, max_length=max_length, batch_size=batch_size), None
    images = None
    if schema.compares or schema.shares_prompts:
        overlong = "drop" if sight else "split" if spec.running_text else "truncate"  # it only counts what would be cut
        corpus = Corpus(dataset, replace(spec.options, overlong=overlong), spec)
    if schema.compares:  # `max_length` limits each side, and a row holds the longest pair
        profile = profile_packing(corpus.lengths, max_length=max_length and corpus.row_length, batch_size=batch_size)
    if schema.shares_prompts:
        ratio = options.packing_ratio or 1
        per_batch = None if isinstance(ratio, str) else max(1, round(ratio * batch_size))
        batching = Batching(profile.max_length * batch_size, per_batch, seed=SEED, accumulation=accumulation)
        packer = Packer(schema, share_prefixes=True)
        prefixes = savings(corpus, PackSampler(corpus.lengths, batching), packer, sys.maxsize)
        images = _of_images(corpus, batching) if corpus.has_pictures else None
    shown_examples = preview(examples, schema, tokenizer) if examples else None
    if schema.compares:  # the stock trainers run both sides, each with the prompt
        sides = np.array([[len(side) for side in pair.sequences.values()] for pair in corpus])
        return Survey(
            profile, lengths, shown_examples, prefixes, _padded_tokens(sides, batch_size), int(sides.sum()), images
        )
    kept = np.minimum(lengths, max_length or lengths.max())[:, None]
    return Survey(profile, lengths, shown_examples, prefixes, _padded_tokens(kept, batch_size), int(kept.sum()), images)


def _of_images(corpus: Corpus, batching: Batching) -> dict[str, int]:
    pictures = [{picture.key: picture.tokens for picture in example.pictures} for example in corpus]

    def in_an_epoch(sampler: PackSampler) -> int:
        plan, step = sampler.plan(0), batching.accumulation
        updates = ([at for batch in plan[start : start + step] for at in batch] for start in range(0, len(plan), step))
        return sum(sum(ChainMap(*(pictures[at] for at in update)).values()) for update in updates)

    grouped = PackSampler(corpus.lengths, replace(batching, order=BY_PREFIX), corpus.hashes)
    ours = {"hf_pack": in_an_epoch(PackSampler(corpus.lengths, batching)), "group_by_prefix": in_an_epoch(grouped)}
    return {"stock": int(corpus.placeholders.sum())} | ours


def _padded_tokens(lengths: np.ndarray, batch_size: int) -> dict[str, int]:
    """`lengths` has a row for each example, with its sequences' lengths."""
    longest = np.random.default_rng(0).permutation(lengths.max(1))
    orders = {"group_by_length": grouped_by_length(longest, batch_size), "random batches": longest}
    real = int(longest.sum()) * lengths.shape[1]
    return {name: round(real / (1 - padded_share(order, batch_size))) for name, order in orders.items()}


def _guess_task(columns: list[str], tokenizer: PreTrainedTokenizerBase | None) -> Task:
    if set(map(normal_name, columns)) & set(WORDS):
        return Task.TOKENS
    return Task.MASKED if getattr(tokenizer, "cls_token_id", None) is not None else Task.CAUSAL
