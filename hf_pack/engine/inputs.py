"""From the datasets and the collator that a trainer was given to loaders of packs."""

import copy
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import transformers

from hf_pack.arguments import PackingOptions
from hf_pack.collator import DataCollatorForPacking
from hf_pack.core.example import Task
from hf_pack.data.corpus import Corpus
from hf_pack.data.masking import MaskingRates
from hf_pack.data.source import Preparation, Reading, Stream, is_stream
from hf_pack.engine.loaders import Packer, PackLoader, make_loader
from hf_pack.engine.setup import named_columns
from hf_pack.planning.sampler import Batching

_ONLY_PAD = (
    transformers.DataCollatorForSeq2Seq,
    transformers.DataCollatorForTokenClassification,
    transformers.DataCollatorWithFlattening,
    transformers.DataCollatorWithPadding,
    transformers.DefaultDataCollator,
)
GRAPH_MULTIPLE = 64  # a CUDA graph is recorded for each length
NO_TARGET = (
    "No example has a target, so nothing can be learned. Check that labels are present and not all -100, that "
    "completion_mask or assistant_masks are not all 0, and that examples have at least two tokens."
)


class Inputs:
    def __init__(
        self, model: Any, args: Any, options: PackingOptions, tokenizer: Any, given: Any, shares: bool, graphs: bool
    ) -> None:
        """`given` is the user's `data_collator`. One that does more than pad is applied to each example alone."""
        self.args, self.options = args, options
        self.seed = args.seed if args.data_seed is None else args.data_seed
        self._transform = None
        if isinstance(given, DataCollatorForPacking):
            self.collator = copy.copy(given)
            self.collator.pad_to_multiple_of = given.pad_to_multiple_of or options.pad_to_multiple_of
            self.collator.logits_chunk_tokens = given.logits_chunk_tokens or options.logits_chunk_tokens
            tokenizer = given.tokenizer if tokenizer is None else tokenizer
        else:
            rates: Any = options
            if type(given) is transformers.DataCollatorForLanguageModeling and not getattr(
                given, "whole_word_mask", False
            ):
                rates, tokenizer = given if given.mlm else options, given.tokenizer if tokenizer is None else tokenizer
            elif given is not None and given is not transformers.default_data_collator and type(given) not in _ONLY_PAD:
                self._transform = given
            self.collator = DataCollatorForPacking(
                tokenizer,
                model=model,
                mlm_probability=rates.mlm_probability,
                mask_replace_prob=rates.mask_replace_prob,
                random_replace_prob=rates.random_replace_prob,
                pad_to_multiple_of=options.pad_to_multiple_of,
                logits_chunk_tokens=options.logits_chunk_tokens,
            )
        self.traits = self.collator._traits
        if graphs and not self.collator.pad_to_multiple_of and self.traits.task is not Task.SEQ2SEQ:
            self.collator.pad_to_multiple_of = GRAPH_MULTIPLE
        self.collator.share_prefixes = options.share_prefixes and shares
        self._evaluation_rates: MaskingRates = replace(self.collator._rates, selected=options.eval_mlm_probability)
        self._preparation = Preparation(
            self.traits,
            tokenizer,
            named_columns(options),
            options.max_length,
            options.overlong,
            options.completion_only_loss,
            options.pair_format,
            progress=not args.disable_tqdm and args.local_process_index == 0,
        )
        self._kept: dict[tuple[int, str], tuple[Any, Corpus | Stream, Reading]] = {}

    def source(
        self, dataset: Any, name: str, *, keep: bool, every_row: bool = False
    ) -> tuple[Corpus | Stream, Reading]:
        """With `keep`, the work is done once for this dataset. With `every_row`, overlong examples are not dropped."""
        preparation = self._preparation
        if every_row and preparation.overlong == "drop":
            preparation = replace(preparation, overlong="truncate")
        key = (id(dataset), preparation.overlong)
        if key in self._kept:
            return self._kept[key][1:]
        records = dataset if self._transform is None else _transformed(dataset, self._transform)
        source: Corpus | Stream
        if is_stream(records):
            source = Stream(records, preparation)
            reading = source.reading
            if keep and name == "evaluation" and not source.restarts:  # it will be needed more than once
                source = self.settled(source)
        else:
            with self.args.main_process_first(desc="tokenising"):
                records, reading = preparation.tokenised(records)
            source = preparation.corpus(records, reading)
            self.warn_of_losses(source, name)
        if keep:
            self._kept[key] = dataset, source, reading
        return source, reading

    def warn_of_losses(self, source: Corpus | Stream, name: str) -> None:
        if source.losses.examples and self.args.process_index == 0:
            warnings.warn(f"hf_pack: in the {name} data, {source.overlong.describe(source.losses)}.", stacklevel=2)

    def training_loader(self, dataset: Any) -> PackLoader:
        args, ratio = self.args, self.options.packing_ratio
        source, self.training_reading = self.source(dataset, "training", keep=True)
        if isinstance(source, Corpus) and not source.targets:
            raise ValueError(NO_TARGET)
        examples = None if isinstance(ratio, str) else round(ratio * args.per_device_train_batch_size)
        if examples == 0:
            raise ValueError(f"packing_ratio={ratio} leaves no example in a batch. Raise it, or the batch size.")
        how = Batching(
            capacity=row_length(source) * args.per_device_train_batch_size,
            examples=examples,
            order=args.train_sampling_strategy,
            seed=self.seed,
            drop_last=args.dataloader_drop_last,
            accumulation=args.gradient_accumulation_steps,
            rank=args.process_index,
            ranks=args.world_size,
            hidden_size=self.traits.hidden_size,
            balance=not self.collator.pad_to_multiple_of,  # fixed shapes cost the same anyway
        )
        packer = Packer(self.collator, self.collator._rates, self.seed, training=True)
        return make_loader(source, packer, how, args, self.options.stream_buffer_size)

    def evaluation_loader(self, source: Corpus | Stream, most_tokens: int | None = None) -> PackLoader:
        """Consecutive examples. Nothing is padded, so nothing is gained by reordering them."""
        args = self.args
        capacity = row_length(source) * args.per_device_eval_batch_size
        how = Batching(
            min(capacity, most_tokens or capacity),
            order="sequential",
            rank=args.process_index,
            ranks=args.world_size,
            balance=False,
        )
        return make_loader(source, self.evaluation_packer(), how, args, self.options.stream_buffer_size)

    def evaluation_packer(self) -> Packer:
        return Packer(self.collator, self._evaluation_rates, self.seed, training=False)

    def settled(self, stream: Stream) -> Corpus:
        """A finite stream read into memory, for an evaluation that has to know its size."""
        corpus = replace(self._preparation, overlong=stream.overlong.policy).corpus(
            list(stream.whole_examples()), stream.reading
        )
        self.warn_of_losses(corpus, "evaluation")
        return corpus


def row_length(source: Corpus | Stream) -> int:
    """`max_length`, unless an example is made of several texts that are each limited to it."""
    if isinstance(source, Corpus):
        return max(source.overlong.limit, int(source.lengths.max()))
    return source.overlong.limit * (2 if source.traits.task is Task.SEQ2SEQ else max(1, len(source.first.parts)))


class _Transformed:
    def __init__(self, dataset: Any, collate: Callable[[list[Any]], Any]) -> None:
        self.dataset, self.collate = dataset, collate

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self._alone(self.dataset[index])

    def stream(self) -> Iterator[dict[str, Any]]:
        return map(self._alone, self.dataset() if callable(self.dataset) else self.dataset)

    def _alone(self, record: Any) -> dict[str, Any]:
        return {name: values[0] for name, values in self.collate([record]).items()}


def _transformed(dataset: Any, collate: Callable[[list[Any]], Any]) -> Any:
    view = _Transformed(dataset, collate)
    if not is_stream(dataset):
        return view
    return view.stream() if isinstance(dataset, Iterator) else view.stream
