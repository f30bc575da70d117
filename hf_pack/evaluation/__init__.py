"""`evaluate`, `predict` and `iter_predictions`, as a trainer's options ask for them.

Every rank runs its share of the batches, and ends up with every example's result, in dataset order.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import groupby, islice
from operator import itemgetter
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map, tree_map_only
from transformers import EvalPrediction
from transformers.trainer_utils import EvalLoopOutput, denumpify_detensorize

from hf_pack.core.example import Example
from hf_pack.core.machine import free_host_bytes, gather, local_processes, world_size
from hf_pack.core.memory import MemoryPlan
from hf_pack.core.options import memory_limit_bytes
from hf_pack.core.pack import Batch
from hf_pack.core.progress import CHECKING, progress
from hf_pack.core.text import parse_size
from hf_pack.data.files import naming_lines
from hf_pack.data.overlong import Overlong
from hf_pack.data.source import Corpus, Stream
from hf_pack.evaluation.generation import Generation, Prompts, Texts, settings_for
from hf_pack.evaluation.metrics import Metrics, is_of_texts
from hf_pack.evaluation.reader import Reader
from hf_pack.evaluation.results import (
    LogitOptions,
    LogitStorage,
    Prediction,
    Result,
    as_lists,
    as_tensors,
    call_metrics,
    collect,
    end_to_end,
    in_batches,
    refuse_other_formats,
    rejoined,
    slices,
    write_predictions,
)
from hf_pack.model.inspection import evaluating
from hf_pack.model.runner import runners_in
from hf_pack.objectives.objective import ROUTING, Objective, Run
from hf_pack.training.budget import CPU_PASS, Budget
from hf_pack.training.counting import tensor_bytes
from hf_pack.training.forward import prepare
from hf_pack.training.inputs import Inputs
from hf_pack.training.loaders import PackLoader
from hf_pack.training.loss import BatchRules, Loss
from hf_pack.training.measuring import capped, devices_of, spare_bytes
from hf_pack.training.packer import Packer, examples_of, joined
from hf_pack.training.sizing import verify_in_place
from hf_pack.training.updates import DoesNotFit, PassRunner

BATCH_LOGIT_BYTES = 2**28  # a batch's logits wait on the host until its pass has ended, so they bound the batch
SMALLEST_BATCH_LOGIT_BYTES = 2**25
WINDOW_TOKENS = 2**16  # of consecutive batches, among which shared prefixes are looked for


@dataclass
class Limits:
    """What one evaluation leaves to the next."""

    free_host_bytes: int  # the same on every rank, because it sizes batches
    training: Budget | None = None
    evaluation: Budget | None = None  # set once an evaluation has run out of memory

    @classmethod
    def agreed(cls) -> "Limits":
        return cls(min(gather(free_host_bytes())))


@dataclass
class Evaluator:
    inputs: Inputs
    loss: Loss
    limits: Limits
    metrics: Sequence[Any]
    compute_metrics: Callable[..., Any] | None
    preprocess: Callable[..., Any] | None
    generation: Mapping[str, Any] = field(default_factory=dict)  # this call's settings for `generate`

    @property
    def model(self) -> nn.Module:
        return self.loss.model

    def loader(self, dataset: Any, *, logits: bool, every_row: bool = False, sized: bool = True) -> PackLoader:
        """With `sized`, a stream whose logits are collected is read first, so that their size is known."""
        if generates := self.inputs.options.predict_with_generate and sized:
            dataset, logits = self.inputs.listed(dataset), False
        source = self.inputs.evaluation_source(dataset, every_row)
        if logits and sized and isinstance(source, Stream):
            source = source.settled()
        bounded = logits and self.loss.rules(training=False).whole_for is None and not (sized and self.preprocess)
        loader = self.inputs.evaluation_loader(source, self._tokens_with_logits() if bounded else None)
        if generates:
            loader.prompts = Prompts.of(self.inputs.whole_examples(dataset), self.loss.traits, source.overlong)
        return loader

    def evaluate(
        self, loader: PackLoader, with_logits: bool, predicting: bool, prefix: str, on_batch: Callable[[], None]
    ) -> EvalLoopOutput:
        metrics, with_logits = Metrics(self.metrics, self.loss.traits), with_logits and loader.prompts is None
        keep = self._keep(with_logits, self.preprocess, metrics.needs_predictions)
        streams = with_logits and self.inputs.args.batch_eval_metrics and not predicting
        with self._progress("Predicting" if predicting else "Evaluating", loader) as count:
            results = _tapped(self._results(loader, keep, on_batch, streams, count), metrics)
            prediction, values = self._collect(results, loader, keep, predicting) if with_logits else (None, None)
            for _ in results:
                pass
        if loader.prompts is not None and not self.inputs.args.prediction_loss_only:
            prediction, values = self._score_texts(self._generate(loader))
        if not predicting and not metrics.weight and not with_logits:
            raise ValueError("No evaluation example has a target, so there is no loss. Add labels, or only predict.")
        self.inputs.warn_of_losses(loader.source, "evaluation")
        values = denumpify_detensorize(metrics.compute() | dict(values or {}))
        named = {name if name.startswith(f"{prefix}_") else f"{prefix}_{name}": value for name, value in values.items()}
        return EvalLoopOutput(
            prediction and prediction.predictions, prediction and prediction.label_ids, named, metrics.examples
        )

    def iter_predictions(self, dataset: Any) -> Iterator[Prediction]:
        loader = self.loader(dataset, logits=True, every_row=True, sized=False)
        return (
            Prediction(
                result.index,
                tree_map(itemgetter(0), result.logits),
                result.mean_loss,
                result.labels,
                result.mean_metrics,
            )
            for result in self._results(loader, self._keep(True), streams=True)
        )

    def save_predictions(self, dataset: Any, path: Path) -> None:
        refuse_other_formats(path)
        loader = self.loader(dataset, logits=False, every_row=True)
        with self._progress("Predicting", loader) as count:
            results, texts = self._results(loader, LogitOptions(predicted=True), count=count), None
            if loader.prompts is not None:
                results, texts = iter(list(results)), self._generate(loader)
            if self.inputs.args.should_save:
                write_predictions(results, path, self.loss.traits.pooled, self.loss.objective._has_metrics, texts)
            for _ in results:  # the other ranks still have to run their share
                pass

    def texts(self, dataset: Any, opening: int | None = None, **settings: Any) -> Texts:
        """What the model writes after each prompt, and after the `opening` tokens of a running text, or all of it."""
        inputs = replace(self.inputs, options=replace(self.inputs.options, predict_with_generate=True))
        with naming_lines(dataset):
            corpus = inputs.whole_examples(dataset)
        loader = inputs.evaluation_loader(corpus)
        overlong = Overlong.of(inputs.data_options, corpus.spec, int(corpus.lengths.max()))
        loader.prompts = Prompts.of(corpus, self.loss.traits, overlong, continues=slice(opening))
        self._evaluation(loader, loader.packer, self.loss, LogitOptions()).verify()
        return replace(self, generation={**self.generation, **settings})._generate(loader)

    def run_on(self, loader: PackLoader) -> Run:
        """For an objective's hooks."""
        return Run(self.model, self.inputs.args, loader.source, partial(self._score, loader))

    @contextmanager
    def _progress(self, name: str, loader: PackLoader) -> Iterator[Callable[[int], object]]:
        """Yields what counts the examples of a pass. Every rank has about as many.

        The bar opens at the first count, since verification comes before that and has a bar of its own.
        """
        total = -(-len(loader.source) // world_size()) if isinstance(loader.source, Corpus) else None
        with ExitStack() as stack:
            bar = cache(lambda: stack.enter_context(progress(name, total, "example", self.inputs.args.disable_tqdm)))
            yield lambda examples: bar().update(min(examples, total - bar().n) if total else examples)

    def _score(
        self, loader: PackLoader, model: nn.Module, objective: Objective, examples: list[Example]
    ) -> list[dict[str, float]]:
        loss = Loss(objective, model, prepare(model), self.loss.to_device, declared=False)
        packer = replace(loader.packer, training=False, inputs_vary=False)
        batch = packer.batch(examples) if examples else packer.dummy(loader.source.first)
        (results,) = self._evaluation(loader, packer, loss, LogitOptions()).run_window([batch])
        for failure in gather(results if isinstance(results, str) else None):
            if failure:
                raise torch.OutOfMemoryError(failure)
        return [result.metrics for result in results if isinstance(result, Result)]

    def _generate(self, loader: PackLoader) -> Texts:
        args, options, tokenizer = self.inputs.args, self.inputs.options, self.inputs.tokenizer
        stops = [stop for stop in (*loader.prompts.stops, getattr(tokenizer, "eos_token_id", None)) if stop is not None]
        config = settings_for(self.model, options, getattr(args, "generation_config", None), self.generation, stops)
        limit, weights = memory_limit_bytes(options), tensor_bytes(self.model.parameters())
        with capped(devices_of(self.model, args.device), limit):
            spare = spare_bytes(args.device, limit, weights)
            generation = Generation(
                self.model,
                loader.prompts,
                config,
                tokenizer,
                args.device,
                spare,
                options.generation_batch_limit,
                args.seed,
            )
            generated = generation.texts(quiet=args.disable_tqdm or args.process_index > 0)
        return Texts(loader.prompts.rows, generated, config, tokenizer, self.loss.traits.has_decoder)

    def _score_texts(self, texts: Texts) -> tuple[EvalPrediction, dict[str, Any]]:
        args, compute = self.inputs.args, self.compute_metrics
        prediction = texts.prediction("inputs" in args.include_for_metrics)
        values = texts.metrics([metric for metric in self.metrics if is_of_texts(metric)])
        if self.preprocess is not None:
            given = as_tensors(prediction, args.device)
            kept = self.preprocess(given.predictions, given.label_ids)
            prediction = EvalPrediction(
                tree_map(lambda tensor: tensor.cpu().numpy(), kept), prediction.label_ids, prediction.inputs
            )
        if compute is not None and prediction.label_ids is not None and args.batch_eval_metrics:
            for batch, last in slices(prediction, args.per_device_eval_batch_size):
                computed = call_metrics(compute, as_tensors(batch, args.device), compute_result=last)
            values |= computed
        elif compute is not None and prediction.label_ids is not None:
            values |= call_metrics(compute, prediction)
        return prediction, values

    def _collect(
        self, results: Iterator[Result], loader: PackLoader, keep: LogitOptions, predicting: bool
    ) -> tuple[Any, Any]:
        args, compute, storage = self.inputs.args, self.compute_metrics, self._storage
        assert isinstance(loader.source, Corpus)
        rows = groupby(map(loader.packer.masked, loader.source), key=lambda example: example.index)
        lengths = [keep.rows(list(pieces), self.loss.traits) for _, pieces in rows]
        whole = predicting or not args.batch_eval_metrics
        if whole and keep.preprocess is None:
            storage.check(sum(lengths) * keep.bytes_per_row(self.loss.traits.outputs or 1))
        size, include, values = args.per_device_eval_batch_size, args.include_for_metrics, None
        if whole and args.eval_do_concat_batches:
            prediction = collect(results, lengths, storage, include)
            batches = slices(prediction, size)
        elif whole:
            share = LogitStorage(
                storage.host_bytes * size // max(len(lengths), size), storage.directory, storage.sharers
            )
            finished = list(in_batches(results, lengths, size, share, include))
            prediction, batches = as_lists([batch for batch, _ in finished]), iter(finished)
        else:
            prediction, batches = None, in_batches(results, lengths, size, storage, include)
        if compute is not None and args.batch_eval_metrics:
            for batch, last in batches:
                if batch.label_ids is not None:
                    values = call_metrics(compute, as_tensors(batch, args.device), compute_result=last)
        elif compute is not None and prediction is not None and prediction.label_ids is not None:
            values = call_metrics(compute, prediction)
        return prediction, values

    def _results(
        self,
        loader: PackLoader,
        keep: LogitOptions,
        on_batch: Callable[[], None] = lambda: None,
        streams: bool = False,
        count: Callable[[int], object] = lambda examples: None,
    ) -> Iterator[Result]:
        """If the caller `streams` logits, no more than a batch's are made at a time."""
        tokens = min(WINDOW_TOKENS, (keep.logits and self._tokens_with_logits()) or WINDOW_TOKENS)
        window = 1 if streams else max(1, tokens // loader.batching.capacity)
        evaluation = self._evaluation(loader, loader.packer, self.loss, keep)
        before = partial(self.loss.objective._before, self.run_on(loader))

        def after_batch() -> None:
            if evaluation.passes.budget.recoveries:
                self.limits.evaluation = evaluation.passes.budget
            on_batch()

        return replace(evaluation, window=window, before=before, on_batch=after_batch, count=count).results()

    def _evaluation(self, loader: PackLoader, packer: Packer, loss: Loss, keep: LogitOptions) -> "Evaluation":
        device, options = self.inputs.args.device, self.inputs.options
        budget = Budget(self._pass_limit() or loader.batching.capacity, "", self._memory_plan())
        passes = PassRunner(loss.model, packer, loss, budget, options.recover_from_oom)
        within_memory = partial(capped, devices_of(loss.model, device), memory_limit_bytes(options))
        return Evaluation(
            loader, passes, Reader(keep, loss.objective), device, within_memory, self.inputs.args.disable_tqdm
        )

    def _tokens_with_logits(self) -> int | None:
        """How many may be run before their logits are handed on."""
        if (traits := self.loss.traits).pooled:
            return None
        most = (
            BATCH_LOGIT_BYTES
            if self.inputs.keeps_batches
            else max(SMALLEST_BATCH_LOGIT_BYTES, self._storage.host_bytes // 4)
        )
        return max(1, min(BATCH_LOGIT_BYTES, most) // self._keep(True).bytes_per_row(traits.outputs or 1))

    def _pass_limit(self) -> int | None:
        """No larger than training's, so that evaluation needs less memory."""
        given = self.inputs.options.max_tokens_per_forward
        limits = [
            None if isinstance(given, str) else int(given),
            *(budget.tokens for budget in (self.limits.training, self.limits.evaluation) if budget),
            CPU_PASS if given == "auto" and self.inputs.args.device.type == "cpu" else None,
        ]
        return min(filter(None, limits), default=None)

    def _memory_plan(self) -> MemoryPlan:
        """Without gradients only tiles save memory. They start where training needs them, or where it ran out."""
        if self.limits.evaluation is not None:
            return self.limits.evaluation.memory_plan
        memory_plan, training = MemoryPlan.of(tiles=self.inputs.options.auto_checkpointing), self.limits.training
        if training is not None and len(memory_plan.levels) > 1:
            pairs = zip(training.memory_plan.levels, training.memory_plan.max_tokens, strict=True)
            memory_plan.max_tokens[0] = max(most for level, most in pairs if not level.tiled)
        return memory_plan

    def _keep(
        self, logits: bool, preprocess: Callable[..., Any] | None = None, predicted: bool = False
    ) -> LogitOptions:
        options = self.inputs.options
        dtype = getattr(torch, options.eval_logits_dtype)
        return LogitOptions(
            logits, options.eval_logits == "supervised", options.eval_top_k, dtype, preprocess, predicted
        )

    @property
    def _storage(self) -> LogitStorage:
        options = self.inputs.options
        given = None if options.eval_host_memory is None else parse_size(options.eval_host_memory, "eval_host_memory")
        host_bytes = self.limits.free_host_bytes // 4 if given is None else given // local_processes()
        return LogitStorage(host_bytes, options.eval_offload_dir or self.inputs.args.output_dir, local_processes())


def _tapped(results: Iterator[Result], metrics: Metrics) -> Iterator[Result]:
    for result in results:
        metrics.add(result)
        yield result
        del result  # with its logits, before the next batch runs


@dataclass
class Evaluation:
    loader: PackLoader
    passes: PassRunner
    reader: Reader
    device: torch.device
    within_memory: Callable[[], AbstractContextManager[None]]
    quiet: bool
    window: int = 1  # batches whose examples are divided into passes together
    before: Callable[[list[Example]], None] = lambda examples: None  # is told each window's examples
    on_batch: Callable[[], None] = lambda: None
    count: Callable[[int], object] = lambda examples: None  # is told how many each pass had

    def verify(self) -> None:
        has_yet_to_see = (
            not all(runner.sees for runner in runners_in(self.passes.model)) and self.loader.source.has_pictures
        )
        if self.passes.loss.needs_a_call or has_yet_to_see:
            with self.within_memory(), progress(CHECKING, quiet=self.quiet):
                verify_in_place(self.passes.loss, self.passes.packer, self.loader.source, self.device, announces=True)

    def results(self) -> Iterator[Result]:
        """Joining pieces looks one example ahead, and so would hold its logits through the next batch."""
        source = self.loader.source
        whole = source.overlong.policy != "split" or (isinstance(source, Corpus) and not source.removed.examples)
        return self._pieces() if whole else rejoined(self._pieces(), self.reader.joined_windows)

    def _pieces(self) -> Iterator[Result]:
        batches = iter(self.loader)
        while window := list(islice(batches, self.window)):
            outcomes = self.run_window(window)[::-1]
            while outcomes:
                for results in gather(outcomes.pop()):  # consecutive batches went to consecutive ranks
                    if isinstance(results, str):
                        raise torch.OutOfMemoryError(results)
                    results.reverse()
                    while results:  # so that what the caller has finished with can be freed
                        yield results.pop()
                self.on_batch()

    def run_window(self, window: list[Batch]) -> list[list[Result] | str]:
        """Each batch's results, from passes that take no notice of the batches if the loss allows that."""
        packer, loss, examples = self.passes.packer, self.passes.loss, examples_of(window)
        runners = runners_in(loss.model)
        self.verify()
        self.count(0)
        packer.model_shares = all(runner.last and runner.last.strategy.sharing for runner in runners)
        self.before(examples)
        rules, keep = loss.rules(training=False), self.reader.keep
        if not self.passes.parallel.agree(all, rules.regroups):
            return [self._run(batch, rules) for batch in window]
        trims = rules.trims and not keep.logits
        needed = [packer.needed(example) if trims and example.labels is not None else example for example in examples]
        if isinstance(results := self._run(joined(needed) if needed else window[0], rules), str):
            return [results] * len(window)
        for result, example, run in zip(results, examples, needed, strict=True):
            if run is not example:
                result.input_ids, result.labels = example.input_ids, keep.labels(example)
        ordered = iter(results)
        return [list(islice(ordered, len(examples_of([batch])))) for batch in window]

    def _run(self, batch: Batch, rules: BatchRules) -> list[Result] | str:
        """The batch's results, or why it cannot be run."""
        try:
            passes = self.passes.run_passes([batch], rules, lambda inputs, _: (inputs["pack"], self._forward(inputs)))
        except DoesNotFit as failure:
            return str(failure)
        parts = defaultdict[Example, dict[int, Result]](dict)  # of a chat, by the number of their first turn
        for pack, results in passes:
            for example, result in () if pack.dummy else zip(pack.examples, results, strict=True):
                whole = example.whole or example
                parts[whole][list(whole.sequences).index(next(iter(example.sequences)))] = result
        in_order = (parts[example] for example in examples_of([batch]))
        return [end_to_end([turns[first] for first in sorted(turns)]) for turns in in_order]

    def _forward(self, batch: Batch) -> list[Result]:
        loss, pack = self.passes.loss, batch["pack"]
        with evaluating(loss.model, self.device), self.within_memory():
            results, _ = loss.read(loss.model, loss.to_device(batch), self.reader)
            # Where the ranks keep in step, each has to make the second call.
            if (loss.override is not None or loss.is_hooked) and (
                any(result.count for result in results) or not self.passes.parallel.can_retry
            ):
                if loss.weighted:  # an example of weight 0 has a loss too
                    batch = batch.replace(examples=[replace(example, weight=1.0) for example in pack.examples])
                mean = float(loss.mean(loss.model, batch)[0])
                for result in results:
                    result.loss = mean * result.count if result.count else 0.0
                    result.metrics.pop(ROUTING, None)  # that mean has it already
        self.reader.heap.tidy()
        self.count(0 if pack.dummy else len(pack))
        if world_size() > 1:  # pickling a view would send all that it is a view of
            for result in results:
                result.logits = tree_map_only(torch.Tensor, torch.clone, result.logits)
        return results
