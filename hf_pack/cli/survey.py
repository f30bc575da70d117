"""What `hf-pack profile` shows of a dataset: its lengths, what each `max_length` would cut, and the packing ratios."""

import sys
import warnings
from dataclasses import asdict, dataclass, replace
from itertools import islice

import numpy as np
from transformers import PreTrainedTokenizerBase

from hf_pack.core.options import PackingOptions
from hf_pack.core.text import format_table
from hf_pack.core.traits import Task, Traits
from hf_pack.data.encode import tokenise
from hf_pack.data.options import DataOptions, named_columns
from hf_pack.data.pairs import Pairs, holds_pairs
from hf_pack.data.parse import is_tokenised
from hf_pack.data.records import NOTES, Data, count_notes, warnings_of
from hf_pack.data.schemas import preview
from hf_pack.data.shapes import WORDS, normal_name
from hf_pack.data.source import Corpus, scan
from hf_pack.objectives.usual import schema_for
from hf_pack.planning.profile import PackingProfile, profile_packing
from hf_pack.planning.sampler import Batching, PackSampler
from hf_pack.training.packer import Packer
from hf_pack.training.summary import Savings, savings

_TASKS = {
    "causal": Task.CAUSAL,
    "masked": Task.MASKED,
    "seq2seq": Task.SEQ2SEQ,
    "sequence": Task.MASKED,
    "token": Task.TOKENS,
}
BAR_WIDTH = 40
SEED = 42  # the Trainer's default


@dataclass(frozen=True)
class Survey:
    profile: PackingProfile
    lengths: np.ndarray
    examples: str | None
    prefixes: Savings | None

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
        lines = [str(self.profile), "", format_table(lengths, left=[2]), "", format_table(cuts, left=[])]
        lines += ["", f"{self.prefixes}."] if self.prefixes else []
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


def survey(
    dataset: Data,
    tokenizer: PreTrainedTokenizerBase | None,
    options: PackingOptions,
    task_name: str | None,
    batch_size: int,
    accumulation: int,
    shown: int | None,
) -> Survey:
    names, named, max_length = dataset.column_names, named_columns(options), options.max_length
    usual_task = _guess_task(names, tokenizer)
    task = _TASKS[task_name] if task_name else usual_task
    schema = schema_for(Traits(task))
    if holds_pairs(next(iter(dataset), dict.fromkeys(names)), named):
        schema = Pairs(Traits(task if task is Task.CAUSAL else Task.SEQUENCE, looks_back=usual_task is Task.CAUSAL))
    # Labels do not change lengths, and only the model knows what they mean.
    if not is_tokenised(names):
        if tokenizer is None:
            raise ValueError(f"The columns {names} hold no input_ids. Pass --tokenizer.")
        label = schema.recognise(names, named).label
        dataset = dataset.remove_columns([label] if label else [])
    elif not (shown or schema.compares):
        dataset = dataset.select_columns([name for name in ("input_ids", "attention_mask") if name in names])
    dataset, spec = tokenise(dataset, DataOptions.of(options, schema, tokenizer))
    notes = count_notes(dataset[NOTES][:] if NOTES in dataset[0] else ())
    sizes = scan(dataset, schema, notes=notes)
    for text in warnings_of(notes):
        warnings.warn(f"{text}.", stacklevel=2)
    lengths = sizes.longest if schema.compares else sizes.tokens
    examples = [schema.parse(record, index) for index, record in enumerate(islice(dataset, shown or 0))]
    profile, prefixes = profile_packing(lengths, max_length=max_length, batch_size=batch_size), None
    if schema.compares or schema.shares_prompts:
        overlong = "split" if spec.running_text else "truncate"  # it only counts what would be cut
        corpus = Corpus(dataset, replace(spec.options, overlong=overlong), spec)
    if schema.compares:  # `max_length` limits each side, and a row holds the longest pair
        profile = profile_packing(corpus.lengths, max_length=max_length and corpus.row_length, batch_size=batch_size)
    if schema.shares_prompts:
        ratio = options.packing_ratio or 1
        per_batch = None if isinstance(ratio, str) else max(1, round(ratio * batch_size))
        batching = Batching(profile.max_length * batch_size, per_batch, seed=SEED, accumulation=accumulation)
        packer = Packer(schema, share_prefixes=True)
        prefixes = savings(corpus, PackSampler(corpus.lengths, batching), packer, sys.maxsize)
    return Survey(profile, lengths, preview(examples, schema, tokenizer) if examples else None, prefixes)


def _guess_task(columns: list[str], tokenizer: PreTrainedTokenizerBase | None) -> Task:
    if set(map(normal_name, columns)) & set(WORDS):
        return Task.TOKENS
    return Task.MASKED if getattr(tokenizer, "cls_token_id", None) is not None else Task.CAUSAL
