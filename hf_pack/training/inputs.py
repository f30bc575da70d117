"""From a trainer's datasets to loaders of packs."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property

from transformers import PreTrainedTokenizerBase, TrainingArguments

from hf_pack.core.options import PackingOptions
from hf_pack.core.text import printable
from hf_pack.data.files import naming_lines
from hf_pack.data.mixture import mix
from hf_pack.data.options import DataOptions, DatasetSpec
from hf_pack.data.records import (
    Data,
    RecordStream,
    as_written,
    is_of_datasets,
    is_stream,
    named_datasets,
    reads_plainly,
    warnings_of,
)
from hf_pack.data.source import Corpus, Source, Stream
from hf_pack.planning.sampler import BY_PREFIX, Batching
from hf_pack.training.loaders import PackLoader, batch_size, make_loader
from hf_pack.training.packer import Packer
from hf_pack.training.resume import DataOrder

NO_TARGET = (
    "No example has a target, so nothing can be learned. Check that labels are present and not all -100, that "
    "completion_mask, assistant_masks or weights are not all 0, and that examples have at least two tokens."
)


@dataclass
class DatasetCache:
    """What is remembered of a trainer's own datasets, by their ids. Any other is read anew, as it may have changed."""

    trained: list[Data] = field(default_factory=list)
    evaluated: list[Data] = field(default_factory=list)
    streams: dict[int, RecordStream] = field(default_factory=dict)  # which may not start again
    firsts: dict[int, object] = field(default_factory=dict)  # records of streams, which may be used up by now
    corpora: dict[int, tuple[object, Corpus]] = field(default_factory=dict)  # of Arrow tables, which cannot change
    warned: set[str] = field(default_factory=set)
    decodes_images: bool = False  # for a user's transform

    @property
    def datasets(self) -> list[Data]:
        return self.trained + self.evaluated

    def only(self, trained: list[Data], evaluated: list[Data]) -> None:
        self.trained, self.evaluated = trained, evaluated
        for remembered in (self.streams, self.firsts, self.corpora):
            for key in remembered.keys() - map(id, self.datasets):
                del remembered[key]

    def holds(self, dataset: Data) -> bool:
        return id(dataset) in map(id, self.datasets)

    def first_record(self, dataset: Data) -> object:
        """None if it has none, or if looking would use it up."""
        if not is_stream(dataset):
            return as_written(dataset, self.decodes_images)[0] if len(dataset) else None
        if self.holds(dataset):
            self.firsts[id(dataset)] = next(iter(self.records_of(dataset).head(1)), self.firsts.get(id(dataset)))
            return self.firsts[id(dataset)]
        return next(iter(as_written(dataset, self.decodes_images)), None) if is_of_datasets(dataset) else None

    def records_of(self, stream: Data) -> RecordStream:
        """A generator that is evaluated again and again has to be kept whole."""
        if not self.holds(stream):
            return RecordStream(stream, self.decodes_images)
        if id(stream) not in self.streams:
            repeated = isinstance(stream, Iterator) and id(stream) in map(id, self.evaluated)
            self.streams[id(stream)] = RecordStream(list(stream) if repeated else stream, self.decodes_images)
        return self.streams[id(stream)]


@dataclass
class Inputs:
    args: TrainingArguments
    options: PackingOptions
    data_options: DataOptions
    packer: Packer  # for training
    keeps_batches: bool  # the loss may depend on which examples are in a batch together
    needs_targets: bool
    cache: DatasetCache
    resumed_order: DataOrder = field(default_factory=DataOrder)  # of a checkpoint
    saved_stops: tuple[int, ...] = ()  # training data is made to end with one of these

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase | None:
        return self.data_options.tokenizer

    @cached_property
    def causal_specs(self) -> list[DatasetSpec]:
        """How a causal LM's raw training data will be read, judging by its first records."""
        options, specs = self.data_options, []
        if not options.schema.traits.causal or options.tokenizer is None:
            return []
        for first in (self.cache.first_record(dataset) for dataset in self.cache.trained if dataset is not None):
            with suppress(ValueError):  # reading the data will say what is wrong, and where
                if isinstance(first, Mapping):
                    specs.append(DatasetSpec.of(options, options.transformed(first)))
        return [spec for spec in specs if spec.raw]

    def evaluation_source(self, dataset: Data, every_row: bool = False) -> Source:
        """With `every_row`, overlong examples are not dropped."""
        options, schema = self.data_options, self.data_options.schema
        schema = replace(schema, generates=self.options.predict_with_generate, predicts=every_row and schema.compares)
        overlong = "truncate" if every_row and options.overlong == "drop" else options.overlong
        return self._source(dataset, replace(options, schema=schema, overlong=overlong, evaluates=True), "evaluation")

    def whole_examples(self, dataset: Data) -> Corpus:
        """To generate from: never cut, and with targets on the answers only."""
        schema = self.data_options.schema
        schema = replace(schema, traits=replace(schema.traits, context=None), generates=True, unlabelled_id=None)
        uncut = replace(self.data_options, schema=schema, max_length=None, overlong="truncate")
        return Corpus(dataset, replace(uncut, completion_only=True, assistant_only=None))

    def listed(self, dataset: Data) -> Data:
        """So that it can be read twice."""
        return list(self.cache.records_of(dataset)) if is_stream(dataset) else dataset

    def warn_of_losses(self, source: Source, name: str) -> None:
        for label, part in source.parts.items():
            loses = part.removed.examples if part.overlong.policy != "split" else part.removed.dropped
            texts = [part.overlong.describe(part.removed)] if loses else []
            where = f"{name} ({label})" if label else name
            self._warn(f"in the {where} data, {text}" for text in texts + warnings_of(part.notes))

    def training_loader(self, dataset: Data) -> PackLoader:
        args, source = self.args, self._training_source(dataset)
        if (column := self.options.weight_column) and source.spec.schema.weight_column is None:
            raise ValueError(f"weight_column is {column!r}, but the training data has no such column. Check its name.")
        if isinstance(source, Corpus) and not source.targets and self.needs_targets:
            raise ValueError(NO_TARGET)
        size = batch_size(source, args, self.options, self.resumed_order)
        batching = Batching(
            capacity=size.tokens,
            examples=size.examples,
            basis=size.basis,
            order=self._order(),
            seed=self.packer.seed or 0,
            drop_last=args.dataloader_drop_last,
            accumulation=args.gradient_accumulation_steps,
            rank=args.process_index,
            ranks=args.world_size,
            hidden_size=self.data_options.schema.traits.hidden_size,
            balance=not (self.keeps_batches or self.packer.pad_to_multiple_of),  # fixed shapes cost the same anyway
        )
        return make_loader(source, replace(self.packer), batching, args, self.options.stream_buffer_size)

    def evaluation_loader(self, source: Source, most_tokens: int | None = None) -> PackLoader:
        """Consecutive examples. Nothing is padded, so nothing is gained by reordering them."""
        args, size = self.args, self.args.per_device_eval_batch_size
        capacity, ratio = source.row_length * size, self.options.packing_ratio or 1
        batching = Batching(
            min(capacity, most_tokens or capacity),
            max(1, round(ratio * size)) if self.keeps_batches and not isinstance(ratio, str) else None,
            order="sequential",
            rank=args.process_index,
            ranks=args.world_size,
            balance=False,
        )
        rates = replace(self.packer.rates, selected=self.options.eval_mlm_probability)
        packer = replace(self.packer, rates=rates, training=False)
        return make_loader(source, packer, batching, args, self.options.stream_buffer_size)

    def _training_source(self, given: Data) -> Source:
        options, weights = replace(self.data_options, saved_stops=self.saved_stops), self.options.dataset_weights
        if (datasets := named_datasets(given)) is None:
            if weights is not None and len(weights) > 1:
                raise ValueError(
                    "dataset_weights needs several datasets. Pass train_dataset as a list or a dict of them."
                )
            return self._source(given, options, "training")
        parts = {}
        for name, dataset in datasets.items():
            try:
                parts[name] = self._source(dataset, options, f"training ({name})")
            except ValueError as error:
                raise ValueError(f"In the dataset {name!r}: {error}") from None
        return mix(parts, weights, seed=self.packer.seed or 0, named=options.columns)

    def _source(self, dataset: Data, options: DataOptions, name: str) -> Source:
        """`name` is what warnings call it."""
        with naming_lines(dataset):
            if is_stream(dataset):
                stream = Stream(self.cache.records_of(dataset), options, naming_lines)
                self._warn(f"at the start of the {name} data, {text}" for text in warnings_of(stream.first_notes))
                return stream
            unchanging = reads_plainly(dataset) and not options.transforms
            corpus = self._cached_corpus(dataset, options) if unchanging else Corpus(dataset, options)
        self.warn_of_losses(corpus, name)
        return corpus

    def _cached_corpus(self, dataset: Data, options: DataOptions) -> Corpus:
        tokenizer = [getattr(self.tokenizer, name, None) for name in ("chat_template", "special_tokens_map")]
        key = (
            dataset._fingerprint,
            options,
            tokenizer,
            len(self.tokenizer or ()),
            repr(getattr(options.processor, "image_processor", None)),
        )
        before, corpus = self.cache.corpora.get(id(dataset), (None, None))
        if corpus is None or before != key:
            with self.args.main_process_first(desc="tokenising"):
                corpus = Corpus(dataset, options)
        if self.cache.holds(dataset):
            self.cache.corpora[id(dataset)] = key, corpus
        return corpus

    def _order(self) -> str:
        order = self.args.train_sampling_strategy
        if not self.options.group_by_prefix:
            return order
        if not (self.data_options.schema.shares_prompts and self.options.share_prefixes):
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
            if text not in self.cache.warned and self.args.process_index == 0:
                self.cache.warned.add(text)
                warnings.warn(f"hf_pack: {printable(text)}.", stacklevel=2)
