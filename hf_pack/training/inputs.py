"""From a trainer's datasets to loaders of packs."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from typing import Any

from transformers import PreTrainedTokenizerBase, TrainingArguments

from hf_pack.core.options import PackingOptions
from hf_pack.core.text import printable
from hf_pack.data.encode import Encoder
from hf_pack.data.files.files import naming_lines
from hf_pack.data.mixture import mix
from hf_pack.data.options import DataOptions
from hf_pack.data.pairs import Pairs
from hf_pack.data.records import Records, is_of_datasets, is_stream, named_datasets, reads_plainly, warnings_of
from hf_pack.data.source import Corpus, Source, Stream
from hf_pack.planning.sampler import BY_PREFIX, Batching
from hf_pack.training.loaders import PackLoader, batch_size, make_loader
from hf_pack.training.packer import Packer

NO_TARGET = (
    "No example has a target, so nothing can be learned. Check that labels are present and not all -100, that "
    "completion_mask, assistant_masks or weights are not all 0, and that examples have at least two tokens."
)


@dataclass
class DatasetCache:
    """What is remembered of a trainer's own datasets. Any other reading is done anew, as the data may have changed."""

    datasets: list[Any] = field(default_factory=list)
    records: dict[int, Records] = field(default_factory=dict)  # of streams, which may not start again
    corpora: dict[int, tuple[object, Corpus]] = field(default_factory=dict)  # of Arrow tables, which cannot change
    firsts: dict[int, Any] = field(default_factory=dict)  # of streams, which may be used up by now
    warned: set[str] = field(default_factory=set)
    evaluated: list[Any] = field(default_factory=list)

    def only(self, trained: list[Any], evaluated: list[Any]) -> None:
        self.datasets, self.evaluated = trained + evaluated, evaluated
        wanted = set(map(id, self.datasets))
        self.records = {key: records for key, records in self.records.items() if key in wanted}
        self.firsts = {key: record for key, record in self.firsts.items() if key in wanted}
        self.corpora = {key: corpus for key, corpus in self.corpora.items() if key in wanted}

    def first_record(self, dataset: Any) -> Any:
        """None if it has none, or if looking would use it up."""
        if not is_stream(dataset):
            return dataset[0] if len(dataset) else None
        if any(dataset is kept for kept in self.datasets):
            self.firsts[id(dataset)] = next(iter(self.records_of(dataset).head(1)), self.firsts.get(id(dataset)))
            return self.firsts[id(dataset)]
        return next(iter(dataset), None) if is_of_datasets(dataset) else None

    def records_of(self, stream: Any) -> Records:
        """A generator that is evaluated again and again has to be kept whole."""
        if id(stream) not in self.records:
            repeated = isinstance(stream, Iterator) and any(stream is own for own in self.evaluated)
            self.records[id(stream)] = Records(list(stream) if repeated else stream)
        return self.records[id(stream)]


@dataclass
class Inputs:
    args: TrainingArguments
    options: PackingOptions
    preparation: DataOptions
    packer: Packer  # for training
    keeps_batches: bool  # the loss may depend on which examples are in a batch together
    needs_targets: bool
    kept: DatasetCache
    resumed_order: Mapping[str, Any] = field(default_factory=dict)  # the data order of a checkpoint
    saved_stops: tuple[int, ...] = ()  # training data is made to end with one of these

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase | None:
        return self.preparation.tokenizer

    def source(self, dataset: Any, name: str, every_row: bool = False) -> Source:
        """With `every_row`, overlong examples are not dropped."""
        with naming_lines(dataset):
            return self._source(dataset, name, every_row)

    def _source(self, dataset: Any, name: str, every_row: bool) -> Source:
        preparation = replace(self.preparation, evaluates=name == "evaluation")
        if every_row and preparation.overlong == "drop":
            preparation = replace(preparation, overlong="truncate")
        if name != "evaluation":
            preparation = replace(preparation, saved_stops=self.saved_stops)
        if name == "evaluation" and self.options.predict_with_generate:
            preparation = replace(preparation, schema=replace(preparation.schema, generates=True))
        if every_row and isinstance(preparation.schema, Pairs):
            preparation = replace(preparation, schema=replace(preparation.schema, predicts=True))
        is_kept = any(dataset is kept for kept in self.kept.datasets)
        if is_stream(dataset):
            stream = Stream(self.kept.records_of(dataset) if is_kept else Records(dataset), preparation, naming_lines)
            self._warn(f"at the start of the {name} data, {text}" for text in warnings_of(stream.first_notes))
            return stream
        unchanging = reads_plainly(dataset) and not preparation.transforms
        tokenizer = [getattr(preparation.tokenizer, name, None) for name in ("chat_template", "special_tokens_map")]
        key = (dataset._fingerprint, preparation, tokenizer, len(preparation.tokenizer or ())) if unchanging else None
        before, corpus = self.kept.corpora.get(id(dataset), (None, None))
        if corpus is None or before != key:
            with self.args.main_process_first(desc="tokenising") if unchanging else nullcontext():
                corpus = Corpus(dataset, preparation)
        if is_kept and unchanging:
            self.kept.corpora[id(dataset)] = key, corpus
        self.warn_of_losses(corpus, name)
        return corpus

    def causal_encoders(self, datasets: Iterable[Any]) -> list[Encoder]:
        """What will make a causal LM's tokens of these, judging by their first records."""
        if not self.preparation.schema.traits.causal or self.preparation.tokenizer is None:
            return []
        encoders = []
        for first in (self.kept.first_record(dataset) for dataset in datasets if dataset is not None):
            with suppress(ValueError):  # reading the data will say what is wrong, and where
                if isinstance(first, Mapping):
                    encoders.append(self.preparation.spec(self.preparation.transformed(first)).encoder)
        return [encoder for encoder in encoders if encoder is not None]

    def whole_examples(self, dataset: Any) -> Corpus:
        """To generate from: never cut, and with targets on the answers only."""
        schema = self.preparation.schema
        schema = replace(schema, traits=replace(schema.traits, context=None), generates=True, unlabelled_id=None)
        return Corpus(
            dataset,
            replace(
                self.preparation,
                schema=schema,
                max_length=None,
                overlong="truncate",
                completion_only=True,
                assistant_only=None,
            ),
        )

    def listed(self, dataset: Any) -> Any:
        """So that it can be read twice."""
        if not is_stream(dataset):
            return dataset
        records = (
            self.kept.records_of(dataset) if any(dataset is kept for kept in self.kept.datasets) else Records(dataset)
        )
        return list(Records(self.preparation.suited_to(records.source)[0]) if records.starts_anew else records)

    def warn_of_losses(self, source: Source, name: str) -> None:
        for label, part in source.parts.items():
            loses = part.removed.examples if part.overlong.policy != "split" else part.removed.dropped
            texts = [part.overlong.describe(part.removed)] if loses else []
            where = f"{name} ({label})" if label else name
            self._warn(f"in the {where} data, {text}" for text in texts + warnings_of(part.notes))

    def training_loader(self, dataset: Any) -> PackLoader:
        args, source = self.args, self._training_source(dataset)
        if (column := self.options.weight_column) and source.spec.schema.weight_column is None:
            raise ValueError(f"weight_column is {column!r}, but the training data has no such column. Check its name.")
        if isinstance(source, Corpus) and not source.targets and self.needs_targets:
            raise ValueError(NO_TARGET)
        size = batch_size(source, args, self.options, self.resumed_order)
        how = Batching(
            capacity=size.tokens,
            examples=size.examples,
            basis=size.basis,
            order=self._order(),
            seed=self.packer.seed or 0,
            drop_last=args.dataloader_drop_last,
            accumulation=args.gradient_accumulation_steps,
            rank=args.process_index,
            ranks=args.world_size,
            hidden_size=self.preparation.schema.traits.hidden_size,
            balance=not (self.keeps_batches or self.packer.pad_to_multiple_of),  # fixed shapes cost the same anyway
        )
        return make_loader(source, replace(self.packer), how, args, self.options.stream_buffer_size)

    def evaluation_loader(self, source: Source, most_tokens: int | None = None) -> PackLoader:
        """Consecutive examples. Nothing is padded, so nothing is gained by reordering them."""
        args, size = self.args, self.args.per_device_eval_batch_size
        capacity, ratio = source.row_length * size, self.options.packing_ratio or 1
        how = Batching(
            min(capacity, most_tokens or capacity),
            max(1, round(ratio * size)) if self.keeps_batches and not isinstance(ratio, str) else None,
            order="sequential",
            rank=args.process_index,
            ranks=args.world_size,
            balance=False,
        )
        rates = replace(self.packer.rates, selected=self.options.eval_mlm_probability)
        packer = replace(self.packer, rates=rates, training=False)
        return make_loader(source, packer, how, args, self.options.stream_buffer_size)

    def _training_source(self, given: Any) -> Source:
        weights = self.options.dataset_weights
        if (datasets := named_datasets(given)) is None:
            if weights is not None and len(weights) > 1:
                raise ValueError(
                    "dataset_weights needs several datasets. Pass train_dataset as a list or a dict of them."
                )
            return self.source(given, "training")
        parts = {}
        for name, dataset in datasets.items():
            try:
                parts[name] = self.source(dataset, f"training ({name})")
            except ValueError as error:
                raise ValueError(f"In the dataset {name!r}: {error}") from None
        return mix(parts, weights, self.packer.seed or 0, self.preparation.columns)

    def _order(self) -> str:
        order = self.args.train_sampling_strategy
        if not self.options.group_by_prefix:
            return order
        if not (self.preparation.schema.shares_prompts and self.options.share_prefixes):
            raise ValueError(
                "group_by_prefix gains nothing unless a causal LM runs with share_prefixes=True. Turn it off."
            )
        if order in ("sequential", "group_by_length"):
            raise ValueError(
                f"group_by_prefix and train_sampling_strategy={order!r} each choose the order. Set only one."
            )
        return BY_PREFIX

    def _warn(self, texts: Iterable[str]) -> None:
        for text in texts:
            if text not in self.kept.warned and self.args.process_index == 0:
                self.kept.warned.add(text)
                warnings.warn(f"hf_pack: {printable(text)}.", stacklevel=2)
