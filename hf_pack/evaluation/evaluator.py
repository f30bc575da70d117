"""`evaluate`, `predict` and `iter_predictions`, as a trainer's options ask for them."""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import psutil
import torch
from transformers.trainer_utils import EvalLoopOutput, denumpify_detensorize

from hf_pack.arguments import memory_limit_bytes
from hf_pack.core.pack import Batch
from hf_pack.core.ranks import gather
from hf_pack.core.sizes import parse_size
from hf_pack.data.corpus import Corpus
from hf_pack.data.source import Stream
from hf_pack.engine.loaders import PackLoader
from hf_pack.engine.memory.budget import CPU_PASS, Budget
from hf_pack.engine.memory.device import capped, devices_of
from hf_pack.evaluation import collect as outputs
from hf_pack.evaluation.loop import Evaluation
from hf_pack.evaluation.metrics import Metrics, load_metrics
from hf_pack.evaluation.parquet import write_predictions
from hf_pack.evaluation.reader import Reader
from hf_pack.evaluation.results import Keep, Prediction, Result
from hf_pack.evaluation.store import Room
from hf_pack.model.inventory import is_sharded

BATCH_LOGIT_BYTES = 2**28  # a batch's logits wait on the host until its pass has ended, so they bound the batch
SMALLEST_BATCH_LOGIT_BYTES = 2**25


class Evaluator:
    def __init__(
        self,
        trainer: Any,
        inputs: Any,
        metrics: Sequence[Any],
        place_model: Callable[[], None],
        mean_loss: Callable[[Any, Batch], torch.Tensor],
        overrides_loss: bool,
    ) -> None:
        """`inputs` turns datasets into loaders. `mean_loss` is only called where the loss is the user's own."""
        self._trainer, self._args, self._inputs, self._options = trainer, trainer.args, inputs, inputs.options
        self._place_model, self._mean_loss, self._overrides_loss = place_model, mean_loss, overrides_loss
        self.training_budget: Budget | None = None
        self._traits = self._inputs.traits
        self._metrics = load_metrics(metrics, self._traits)
        self._room = _agreed_room(self._options, self._args.output_dir)
        self._budget: Budget | None = None  # set once an evaluation has run out of memory

    def loader(
        self, dataset: Any, *, keep: bool = False, logits: bool, every_row: bool = False, sized: bool = True
    ) -> PackLoader:
        """With `sized`, a stream whose logits are collected is read first, so that their size is known."""
        source, _ = self._inputs.source(dataset, "evaluation", keep=keep, every_row=every_row)
        if logits and sized and isinstance(source, Stream):
            source = self._inputs.settled(source)
        limits = [self._pass_limit()] if is_sharded(self._trainer.model) else []
        if (
            logits
            and not self._traits.task.labels_whole_example
            and not (sized and self._trainer.preprocess_logits_for_metrics)
        ):
            waiting = min(BATCH_LOGIT_BYTES, max(SMALLEST_BATCH_LOGIT_BYTES, self._room.host_bytes))
            limits.append(max(1, waiting // self._keep(True).bytes_per_row(self._traits.outputs or 1)))
        return self._inputs.evaluation_loader(source, min(filter(None, limits), default=None))

    def evaluate(self, loader: PackLoader, with_logits: bool, predicting: bool, prefix: str) -> EvalLoopOutput:
        trainer = self._trainer
        self._place_model()
        trainer.callback_handler.eval_dataloader = loader
        metrics = Metrics(self._metrics, self._traits)
        keep = self._keep(with_logits, trainer.preprocess_logits_for_metrics, metrics.needs_predictions)
        results = _tapped(self._results(loader, keep), metrics)
        prediction, values = None, None
        if with_logits:
            prediction, values = self._collect(results, loader, keep, predicting)
        for _ in results:
            pass
        if not predicting and not metrics.targets and not with_logits:
            raise ValueError("No evaluation example has a target, so there is no loss. Add labels, or use predict().")
        if isinstance(loader.source, Stream):
            self._inputs.warn_of_losses(loader.source, "evaluation")
        values = denumpify_detensorize(metrics.compute() | dict(values or {}))
        named = {name if name.startswith(f"{prefix}_") else f"{prefix}_{name}": value for name, value in values.items()}
        return EvalLoopOutput(
            prediction and prediction.predictions, prediction and prediction.label_ids, named, metrics.examples
        )

    def iter_predictions(self, dataset: Any) -> Iterator[Prediction]:
        loader = self.loader(dataset, logits=True, every_row=True, sized=False)
        self._place_model()
        return (
            Prediction(
                own.index,
                tuple(part[0] for part in own.logits) if isinstance(own.logits, tuple) else own.logits[0],
                own.mean_loss,
                own.labels,
            )
            for own in self._results(loader, self._keep(True), silent=True)
        )

    def save_predictions(self, dataset: Any, path: Path) -> None:
        loader = self.loader(dataset, logits=False, every_row=True)
        self._place_model()
        results = self._results(loader, Keep(predicted=True), silent=True)
        if self._args.should_save:
            write_predictions(results, path, self._traits.task.labels_whole_example)
        for _ in results:  # the other ranks still have to run their share
            pass

    def _collect(self, results: Iterator[Result], loader: PackLoader, keep: Keep, predicting: bool) -> tuple[Any, Any]:
        args, compute, room = self._args, self._trainer.compute_metrics, self._room
        assert isinstance(loader.source, Corpus)
        rows = groupby(map(loader.packer.masked, loader.source), key=lambda example: example.index)
        lengths = [sum(keep.rows(piece, self._traits.task) for piece in pieces) for _, pieces in rows]
        whole = predicting or not args.batch_eval_metrics
        if whole and keep.preprocess is None:
            room.check(sum(lengths) * keep.bytes_per_row(self._traits.outputs or 1))
        size, include, values = args.per_device_eval_batch_size, args.include_for_metrics, None
        if whole and args.eval_do_concat_batches:
            prediction = outputs.collect(results, lengths, room, include)
            batches = outputs.slices(prediction, size)
        elif whole:
            share = Room(room.host_bytes * size // max(len(lengths), size), room.directory, room.sharers)
            finished = list(outputs.in_batches(results, lengths, size, share, include))
            prediction, batches = outputs.as_lists([batch for batch, _ in finished]), iter(finished)
        else:
            prediction, batches = None, outputs.in_batches(results, lengths, size, room, include)
        if compute is not None and args.batch_eval_metrics:
            for batch, last in batches:
                if batch.label_ids is not None:
                    values = outputs.call_metrics(compute, outputs.as_tensors(batch, args.device), compute_result=last)
        elif compute is not None and prediction is not None and prediction.label_ids is not None:
            values = outputs.call_metrics(compute, prediction)
        return prediction, values

    def _results(self, loader: PackLoader, keep: Keep, silent: bool = False) -> Iterator[Result]:
        trainer, args = self._trainer, self._args
        budget = Budget(min(self._pass_limit() or loader.batching.capacity, loader.batching.capacity), "")

        def on_batch() -> None:
            self._budget = budget if budget.recoveries else self._budget
            if not silent:
                trainer.control = trainer.callback_handler.on_prediction_step(args, trainer.state, trainer.control)

        return Evaluation(
            trainer.model,
            loader,
            Reader(keep, args.label_smoothing_factor),
            budget,
            args.device,
            within_memory=partial(capped, devices_of(trainer.model, args.device), memory_limit_bytes(self._options)),
            to_device=trainer._prepare_inputs,
            on_batch=on_batch,
            recovers=self._options.recover_from_oom,
            custom_loss=self._mean_loss if self._overrides_loss or trainer.compute_loss_func else None,
        ).results()

    def _pass_limit(self) -> int | None:
        """No larger than training's, so that evaluation needs less memory."""
        given = self._options.max_tokens_per_forward
        limits = [
            None if isinstance(given, str) else given,
            *(budget.tokens for budget in (self.training_budget, self._budget) if budget),
            CPU_PASS if given == "auto" and self._args.device.type == "cpu" else None,
        ]
        return min(filter(None, limits), default=None)

    def _keep(self, logits: bool, preprocess: Any = None, predicted: bool = False) -> Keep:
        options = self._options
        dtype = getattr(torch, options.eval_logits_dtype)
        return Keep(logits, options.eval_logits == "supervised", options.eval_top_k, dtype, preprocess, predicted)


def _agreed_room(options: Any, output_dir: str) -> Room:
    given, sharers = options.eval_host_memory, int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    host = psutil.virtual_memory().available // 4 if given is None else parse_size(given, "eval_host_memory")
    return Room(min(gather(host // sharers)), options.eval_offload_dir or output_dir, sharers)  # it sizes batches


def _tapped(results: Iterator[Result], metrics: Metrics) -> Iterator[Result]:
    for result in results:
        metrics.add(result)
        yield result
