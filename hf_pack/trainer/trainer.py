"""`logging_nan_inf_filter` on the device. The stock loop's own test makes the host wait after every micro-batch.

JOINED `PackingTrainer`: connects the parts to the stock training loop. Each override says why it exists.
"""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import wraps
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import TorchDynamoPlugin, compare_versions
from accelerate.utils.memory import clear_device_cache
from peft import PeftConfig
from torch import nn
from torch.utils.data import Dataset
from transformers import (
    PreTrainedTokenizerBase,
    ProcessorMixin,
    TrainerControl,
    TrainingArguments,
)
from transformers.integrations.integration_utils import TensorBoardCallback, default_logdir
from transformers.trainer_utils import EvalLoopOutput, PredictionOutput, TrainOutput

from hf_pack.arguments import (
    PackingArguments,
    gives_a_learning_rate,
    nested_secrets_hidden,
    set_default_learning_rate,
    settle_direction,
)
from hf_pack.compat.arguments import FIELDS, Collator, hub_options, load_model, options_of, trusts_remote_code
from hf_pack.core.machine import gather, set_timeout
from hf_pack.core.modes import Patch, is_library_code, patched, without_cudnn_attention
from hf_pack.core.options import memory_limit_bytes
from hf_pack.core.pack import Batch, on_device
from hf_pack.data.records import is_stream, named_datasets, without_frames
from hf_pack.evaluation import metrics
from hf_pack.evaluation.evaluator import Evaluator, Limits
from hf_pack.evaluation.metrics import load_metrics
from hf_pack.evaluation.results import Prediction
from hf_pack.model.adapters import adapter_config
from hf_pack.model.inspection import inventory_of, is_sharded
from hf_pack.model.loading import load_tokenizer
from hf_pack.model.runner import runners_in
from hf_pack.objectives.choice import choose_objective
from hf_pack.objectives.objective import Objective, models_of
from hf_pack.objectives.preference import DPO
from hf_pack.objectives.reference import Reference
from hf_pack.trainer.earlier import outputs_of
from hf_pack.trainer.model_files import processor_files
from hf_pack.trainer.refusals import (
    FOREIGN_LOADER,
    refuse_arguments,
    refuse_missing_hooks,
    refuse_overrides,
    refuse_setup,
    refuse_unjoined_ranks,
)
from hf_pack.trainer.saving import SavingTrainer
from hf_pack.trainer.setup import (
    are_pairs,
    collator_like,
    make_inputs,
    make_loss,
    place_companions,
    set_up_model,
    use_cache_kept,
)
from hf_pack.training import checkpoints, old_checkpoints, resume, stops
from hf_pack.training.forward import prepare
from hf_pack.training.inputs import DatasetCache, Inputs
from hf_pack.training.loaders import PackLoader
from hf_pack.training.measuring import capped, devices_of, release_memory, release_pinned_memory
from hf_pack.training.packer import examples_of
from hf_pack.training.session import Session


class _Finite(torch.Tensor):
    """Says that it is neither NaN nor infinite without looking. Whatever is computed from it is a plain tensor."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.isnan, torch.isinf):
            return torch.zeros((), dtype=torch.bool, device="cpu")
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))


def finite_or(loss: torch.Tensor, instead: torch.Tensor) -> torch.Tensor:
    return loss.where(loss.isfinite(), instead).as_subclass(_Finite)


_SHARDS_ONLY_WITH_AN_OPTIMIZER = compare_versions("accelerate", "<", "1.16")
_OVERRIDDEN = (
    "_build_accelerator_args",
    "_finalize_training",
    "_init_training_state",
    "_load_from_checkpoint",
    "_load_optimizer_and_scheduler",
    "_save",
    "_maybe_log_save_evaluate",
    "_prepare_for_training",
    "_prepare_input",
    "_push_from_checkpoint",
    "_save_checkpoint",
    "_track_num_input_tokens",
)
_CUDA_GRAPHS = {"cudagraphs", "reduce-overhead", "max-autotune"}  # a backend and two modes of torch.compile

Data = Dataset[Any] | Iterable[Mapping[str, Any]] | Callable[[], Iterable[Mapping[str, Any]]]


class PackingTrainer(SavingTrainer):
    """A `Trainer` that packs its examples exactly. It takes everything that `Trainer` takes, and:

    Args:
        peft_config: Adapters to put on the model, such as a `LoraConfig`.
        eval_metrics: Streaming metrics, beside those in `args.eval_metrics`: built-in names, names of `evaluate`
            modules, such modules themselves, or pairs of a module and the options for its `compute`.
        objective: What to learn, in place of the loss that the model's head was made for. For pairs, a name.
        teacher: A model to distil. It needs the student's tokenizer, and is put in evaluation mode.
        formatting_func: Makes the text of a record, as in TRL.
        ref_model: The reference of DPO and IPO, in place of the model as training starts.
        **trainer_kwargs: Also any field of `PackingArguments`, such as `packing_ratio="auto"`.

    `model` and `ref_model` may be names. Datasets may hold raw records or tokenised ones, and may be streams.
    `train_dataset` may be a list or a dict of several.
    """

    data_collator: Collator
    control: TrainerControl
    optimizer: Any
    _inputs: Inputs
    _metrics: tuple[list[Any], list[Any]]  # as they were asked for, and loaded

    def __init__(
        self,
        model: nn.Module | str | None = None,
        args: TrainingArguments | None = None,
        data_collator: Collator | None = None,
        train_dataset: Data | Sequence[Data] | Mapping[str, Data] | None = None,
        eval_dataset: Data | Mapping[str, Data] | None = None,
        processing_class: PreTrainedTokenizerBase | ProcessorMixin | None = None,
        model_init: Callable[..., nn.Module] | None = None,
        *trainer_args: Any,
        peft_config: PeftConfig | None = None,
        eval_metrics: Sequence[Any] = (),
        objective: Objective | str | None = None,
        teacher: nn.Module | None = None,
        formatting_func: Callable[[Mapping[str, Any]], str] | None = None,
        ref_model: nn.Module | str | None = None,
        **trainer_kwargs: Any,
    ) -> None:
        args = PackingArguments("tmp_trainer") if args is None else args
        refuse_missing_hooks(_OVERRIDDEN)
        refuse_arguments(args)
        set_timeout(args.ddp_timeout)
        refuse_overrides(type(self), PackingTrainer, training=True, evaluating=eval_dataset is not None)
        self._keywords = {name: trainer_kwargs.pop(name) for name in FIELDS if name in trainer_kwargs}
        if isinstance(objective, str):
            self._keywords["objective"], objective = objective, None
        self._formatting_func = formatting_func
        train_dataset, eval_dataset = without_frames(train_dataset), without_frames(eval_dataset)
        if isinstance(model, str):
            processing_class = processing_class or load_tokenizer(model, trusts_remote_code(args), **hub_options(args))
            model = load_model(model, args, options_of(args, self._keywords).objective)
        self._objective, self._teacher, self._given_metrics = objective, teacher, eval_metrics
        self._session: Session | None = None
        self._resumed, self._adds_adapters = resume.Resumed(), peft_config is not None
        self._unlogged: dict[str, float] = {}
        self._generation: dict[str, Any] = {}
        self._is_training, self._kept, self._limits = False, DatasetCache(), Limits.agreed()
        tokenizer, labelled = (
            getattr(processing_class, "tokenizer", processing_class),
            None if objective else train_dataset,
        )

        def set_up(model: nn.Module) -> nn.Module:
            return set_up_model(model, args, options_of(args, self._keywords), tokenizer, peft_config, labelled)

        if model_init is not None:
            model_init = wraps(model_init)(lambda *trial, build=model_init: set_up(build(*trial)))
        model = set_up(model) if isinstance(model, nn.Module) else None
        given = (model, args, None, train_dataset, eval_dataset, processing_class, model_init, *trainer_args)
        with use_cache_kept(model, args):
            super().__init__(*given, **trainer_kwargs)
        self._outputs = outputs_of(self.model)
        has_processor = isinstance(processing_class, ProcessorMixin)
        self._processor_files = {} if has_processor else processor_files(self.model, hub_options(args))
        refuse_setup(args, self.accelerator, self.model)
        if args.use_liger_kernel:  # its fused loss would replace the forward in which ours runs
            args.liger_kernel_config = (args.liger_kernel_config or {}) | {"fused_linear_cross_entropy": False}
        ref_model = load_model(ref_model, args, "dpo") if isinstance(ref_model, str) else ref_model
        self._reference = Reference(ref_model, self.accelerator.autocast)
        self._given_collator, self._shown_collator, self._metrics = data_collator, self.data_collator, ([], [])
        # Bad data is reported now, not after the first epoch.
        self._connect()
        if stops.lacks_rows(self.model, self._inputs.causal_specs):
            self._prepare_stop_tokens(self._resumed)
            self._connect()
        if not old_checkpoints.may_go_on_from_before_0_4(args):  # only train() knows how to read the data then
            if train_dataset is not None:
                self._training_loader()
            for dataset in self._eval_datasets():
                self._evaluator().loader(dataset, logits=False, sized=not is_stream(dataset))
        for callback in self.callback_handler.callbacks:  # an evaluation before training would log to ./runs
            if isinstance(callback, TensorBoardCallback) and getattr(callback, "logging_dir", "") is None:
                callback.logging_dir = os.path.join(args.output_dir, default_logdir())

    def iter_predictions(self, dataset: Data) -> Iterator[Prediction]:
        """Each example's `.index`, `.logits` (on the CPU), `.loss` and `.labels`, in order and in constant memory.

        With several processes, every one must iterate, and every one sees all examples.
        """
        self._place_model()
        return self._evaluator(dataset := without_frames(dataset)).iter_predictions(dataset)

    def save_predictions(self, dataset: Data, path: str | os.PathLike[str]) -> None:
        """Writes each example's loss and predictions to a file: Parquet, CSV, TSV or JSON Lines, by its name."""
        self._place_model()
        self._evaluator(dataset := without_frames(dataset)).save_predictions(dataset, Path(path))

    # Loading. The stock loaders would shard packs a second time and repeat some to fill the last round.

    def get_train_dataloader(self) -> PackLoader:
        if self.train_dataset is None:
            raise ValueError("Training needs a train_dataset.")
        self._connect()
        return self._training_loader()

    def get_eval_dataloader(self, eval_dataset: Data | str | None = None) -> PackLoader:
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        dataset = self.eval_dataset[dataset] if isinstance(dataset, str) else dataset
        if dataset is None:
            raise ValueError("Evaluation needs an eval_dataset.")
        return self._evaluator(dataset).loader(
            dataset, logits=bool(self.compute_metrics) and not self.args.prediction_loss_only
        )

    def get_test_dataloader(self, test_dataset: Data) -> PackLoader:
        return self._evaluator(test_dataset).loader(
            test_dataset, logits=not self.args.prediction_loss_only, every_row=True
        )

    # Training.

    @without_cudnn_attention()
    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> TrainOutput:
        """Stays within the free memory, and passes over a damaged checkpoint."""
        resume_from_checkpoint = checkpoints.to_resume(resume_from_checkpoint, self.args.output_dir)
        self._resumed = resume.Resumed.of(resume_from_checkpoint)
        self._session = None  # it holds the last model, which `model_init` replaces
        if self.model_init is None:
            self._begin_run()
        devices = devices_of(nn.Module() if self.model is None else self.model, self.args.device)  # None in a search
        limit = memory_limit_bytes(options_of(self.args, self._keywords))
        try:
            with capped(devices, limit), patched(nested_secrets_hidden(self.args)):
                return super().train(resume_from_checkpoint, *args, **kwargs)
        finally:
            self._is_training = False
            release_pinned_memory()

    def call_model_init(self, trial: Any = None) -> nn.Module:
        self.model = super().call_model_init(trial)
        if getattr(self, "is_in_train", False):  # and not in the constructor
            self.optimizer = None  # the last model's
            self._begin_run()
        return self.model

    def hyperparameter_search(
        self, hp_space: Any = None, compute_objective: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        """The stock default would add up our counts of examples and targets."""
        return super().hyperparameter_search(hp_space, compute_objective or metrics.search_objective, *args, **kwargs)

    def _build_accelerator_args(self, **kwargs: Any) -> dict[str, Any]:
        """Takes compilation away from accelerate, which would compile the boundaries in."""
        arguments = super()._build_accelerator_args(**kwargs)
        plugin, arguments["dynamo_plugin"] = arguments["dynamo_plugin"], TorchDynamoPlugin(backend="no")
        backend = plugin.backend.value.lower()
        self._compiler = None if backend == "no" else (backend, None if plugin.mode == "default" else plugin.mode)
        return arguments

    def _prepare_for_training(
        self, max_steps: int, train_dataloader: PackLoader, resume_from_checkpoint: str | None
    ) -> Any:
        """Verifies, sizes the passes and prints the summary, once the model is as it will train."""
        if not isinstance(train_dataloader, PackLoader):
            raise ValueError(FOREIGN_LOADER.format("get_train_dataloader"))
        self._is_training = True
        self._settle_best_metric()
        prepare(self.model)
        for shard in inventory_of(self.model).shards:  # transformers 5.17 would optimise what evaluation left gathered
            shard.reshard()
        for runner in runners_in(self.model):
            runner.compiler = self._compiler
        if self.args.world_size > 1 and self.model_wrapped is self.model and not is_sharded(self.model):
            # An evaluation or another trainer has left this mark, and accelerate puts no marked model in DDP.
            self.model.__dict__.pop("_is_accelerate_prepared", None)
        prepared = super()._prepare_for_training(max_steps, train_dataloader, resume_from_checkpoint)
        refuse_unjoined_ranks(self.model_wrapped)
        if self.model_init is not None:  # a prepared model is a reference cycle, so the last one is still in memory
            release_memory()
        self._session = Session(
            self._inputs,
            self._loss,
            train_dataloader,
            model=self.model,
            wrapped=self.model_wrapped,
            optimizer=self.optimizer,
            backward=self.accelerator.backward,
            state=self.state,
            steps=max_steps,
            resumed=self._resumed,
            keeps_steps=getattr(self.training_step, "__func__", None) is not PackingTrainer.training_step,
        )
        stops.adopt_stop_tokens(self.model, train_dataloader.source, self._inputs.tokenizer)
        self._prepare_saving(resume_from_checkpoint)
        self._limits.training = self._session.updates.budget
        if isinstance(self._loss.objective, DPO):
            if not resume_from_checkpoint:
                self._remember_the_start(resuming=False)
            others = [self._inputs.evaluation_source(dataset) for dataset in self._eval_datasets()]
            self._reference.begin(self._evaluator(), train_dataloader, others, resume_from_checkpoint)
        return prepared

    def _save_packing(self, checkpoint: Path) -> None:
        resume.save_state(
            checkpoint,
            self._running.loader,
            self.args,
            tokens_per_forward=self._running.updates.budget.tokens,
            base=self._base_digest,
            date=self._inputs.data_options.date,
            teaches_stops=self._resumed.teaches_stops,
            began_before_0_4=self._resumed.began_before_0_4,
        )
        if isinstance(self._loss.objective, DPO):
            self._reference.save(checkpoint)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        """These are the last moments of the weights that the run started from."""
        if isinstance(self._loss.objective, DPO):
            self._remember_the_start(resuming=True)
        super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """Takes an optimizer of release 0.1.0 too, and does not let the checkpoint overrule a given learning rate."""
        optimizer: Any = getattr(self.optimizer, "optimizer", self.optimizer)
        excludes = any(getattr(own, "exclude_modules", None) for own in getattr(self.model, "peft_config", {}).values())
        asked = checkpoints.learning_rates(optimizer)
        with (
            optimizer.register_load_state_dict_pre_hook(old_checkpoints.without_idle_parameters)
            if excludes
            else nullcontext()
        ):
            super()._load_optimizer_and_scheduler(checkpoint)
        if gives_a_learning_rate(self.args):
            checkpoints.refuse_another_rate(self._resumed, asked, checkpoints.learning_rates(optimizer))
        elif (restored := checkpoints.learning_rates(optimizer)[0]) and restored != self.args.learning_rate:
            self.args.learning_rate = (
                restored  # an earlier release's default, which the summary and the card are to show
            )

    def get_batch_samples(
        self, epoch_iterator: Iterator[Batch], num_batches: int, device: torch.device
    ) -> tuple[list[Batch], float]:
        """Counts the update's true weight, over all ranks."""
        batches = self._running.next_update(epoch_iterator, num_batches)
        if batches and isinstance(self._loss.objective, DPO):
            self._reference.cover(self._evaluator(), self._running.loader, examples_of(batches))
        return batches, self._running.updates.counts.weight

    def training_step(self, model: nn.Module, inputs: Batch, num_items_in_batch: float | None = None) -> torch.Tensor:
        """The passes of an update need not be its micro-batches, and may have to be repeated."""
        model.train()
        if callable(getattr(self.optimizer, "train", None)):
            self.optimizer.train()
        if (every := self.args.torch_empty_cache_steps) and self.state.global_step % every == 0:
            clear_device_cache()
        loss = self._running.step(model, inputs, last=self.accelerator.sync_gradients).to(self.args.device)
        if not self.args.logging_nan_inf_filter:
            return loss
        return finite_or(loss, self._tr_loss / (1 + self.state.global_step - self._globalstep_last_logged))

    def _prepare_input(self, data: Any) -> Any:
        """The stock copy waits for all work that is queued on the GPU."""
        return on_device(data, self.args.device) if isinstance(data, torch.Tensor) else super()._prepare_input(data)

    def compute_loss(
        self,
        model: nn.Module,
        inputs: Batch,
        return_outputs: bool = False,
        num_items_in_batch: torch.Tensor | None = None,
    ) -> Any:
        """The mean over the targets of this one pass. An override returns the same; the trainer weights it."""
        loss, _, outputs = self._loss.compute(model, inputs)
        return (loss, outputs) if return_outputs else loss

    # Counting. Samples are examples and tokens are real ones, never packs or filler.

    def _track_num_input_tokens(self, inputs: Batch) -> None:
        if self.accelerator.sync_gradients:
            self.state.num_input_tokens_seen += self._running.updates.counts.tokens

    def floating_point_ops(self, inputs: Batch) -> int:
        return 6 * inputs["pack"].tokens * self._running.matmul_parameters

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        control = self.control
        pauses = control.should_log or control.should_save or control.should_evaluate or control.should_training_stop
        if pauses and self.args.device.type != "cpu":  # the work that is still queued belongs to this update's time
            for device in devices_of(self.model, self.args.device):
                torch.accelerator.synchronize(device)
        self._running.meter.stop(self._running.updates.counts, self._running.updates.metrics)
        self._unlogged = self._running.meter.recent_metrics() if self.control.should_log else {}
        super()._maybe_log_save_evaluate(*args, **kwargs)

    def _finalize_training(self, *args: Any) -> TrainOutput:
        """The stock `train_loss` takes the steps since the last log from this rank alone, which has only a share."""
        losses = gather(self._tr_loss.item())
        self._tr_loss.fill_(sum(losses) / len(losses))
        return super()._finalize_training(*args)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if self._session is not None and "train_loss" in logs:
            logs.update(self._session.closing_figures(logs["train_runtime"]))
        elif self._session is not None and "loss" in logs:
            logs.update(self._unlogged, tokens_per_second=self._session.meter.recent_rate())
        super().log(logs, start_time)

    # Evaluation.

    def evaluate(
        self,
        eval_dataset: Any = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
        **generation: Any,
    ) -> dict[str, float]:
        """Takes settings for `generate`, as `Seq2SeqTrainer` does."""
        with self._generating(generation):
            return super().evaluate(without_frames(eval_dataset), ignore_keys, metric_key_prefix)

    def predict(
        self,
        test_dataset: Data,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "test",
        **generation: Any,
    ) -> PredictionOutput:
        with self._generating(generation):
            return super().predict(without_frames(test_dataset), ignore_keys, metric_key_prefix)

    def _generating(self, settings: dict[str, Any]) -> AbstractContextManager[None]:
        if settings and not options_of(self.args, self._keywords).predict_with_generate:
            raise TypeError(
                f"{next(iter(settings))}= is a setting for generating, which needs predict_with_generate=True."
            )
        return patched([Patch(self, "_generation", self._generation | settings)])

    @without_cudnn_attention()
    def evaluation_loop(
        self,
        dataloader: PackLoader,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        """The stock loop averages batch means, and keeps every logit on the device."""
        if not isinstance(dataloader, PackLoader):
            raise ValueError(FOREIGN_LOADER.format("get_eval_dataloader or get_test_dataloader"))
        refuse_overrides(type(self), PackingTrainer, training=False, evaluating=True)
        if "logits" in (ignore_keys or ()):
            raise ValueError(
                "ignore_keys holds 'logits', which is all that PackingTrainer returns. Use prediction_loss_only."
            )
        loss_only = self.args.prediction_loss_only if prediction_loss_only is None else prediction_loss_only
        self._place_model()
        self.callback_handler.eval_dataloader = dataloader

        def on_batch() -> None:
            self.control = self.callback_handler.on_prediction_step(self.args, self.state, self.control)

        evaluator = self._evaluator()
        return evaluator.evaluate(dataloader, not loss_only, description == "Prediction", metric_key_prefix, on_batch)

    def _place_model(self) -> None:
        """The stock loop over no batches: it places, wraps and casts the model, and does nothing else."""
        if self.accelerator.is_fsdp2 and _SHARDS_ONLY_WITH_AN_OPTIMIZER and not is_sharded(self.model):
            self.accelerator._prepare_fsdp2(self.model)
        casts = [name for name in ("bf16_full_eval", "fp16_full_eval") if getattr(self.args, name)]
        casts = casts if self.train_dataset is not None and not self._is_training else []
        for name in casts:
            warnings.warn(
                f"hf_pack: {name} is not followed, as it would round the weights that are trained and saved. "
                f"Set {name[:4]}=True, or evaluate with a trainer that has no train_dataset.",
                stacklevel=2,
            )
        with patched(Patch(self.args, name, False) for name in casts):
            super().evaluation_loop([], "Evaluation")

    # The parts.

    def _connect(self, dataset: Data | None = None) -> None:
        """From the attributes as they are now: scripts and searches change them between runs."""
        args, options, traits = self.args, options_of(self.args, self._keywords), prepare(self.model)
        ways = {"objective": self._objective, "teacher": self._teacher, "compute_loss_func": self.compute_loss_func}
        self._kept.only(self._train_datasets(), self._eval_datasets())
        pairs = self._formatting_func is None and are_pairs([*self._kept.datasets, dataset], self._kept, options)
        objective = choose_objective(
            traits, options, args.label_smoothing_factor, **ways, pairs=pairs, reference=self._reference.scores
        )
        if (
            self._reference.given is not None
            and not isinstance(objective, DPO)
            and (self.train_dataset is not None or dataset is not None)
        ):
            raise ValueError("ref_model is for dpo and ipo on pairs, and this run has another objective. Remove it.")
        if self.train_dataset is not None:
            set_default_learning_rate(
                args, objective._kind, adapter_config(self.model) is not None, self._adds_adapters
            )
        place_companions(objective, self.model, args.device)
        overridden = getattr(self.compute_loss, "__func__", None) is not PackingTrainer.compute_loss
        override, weighted = self._overridden_loss if overridden else None, options.weight_column is not None
        self._loss = make_loss(
            self.model, traits, objective, self._prepare_inputs, override, self.compute_loss_func, weighted
        )
        if self.data_collator is not self._shown_collator:
            self._given_collator = self.data_collator
        graphs = args.device.type == "cuda" and not _CUDA_GRAPHS.isdisjoint(self._compiler or ())
        self._inputs = make_inputs(
            self._loss,
            args,
            options,
            self.processing_class,
            self._given_collator,
            graphs,
            self._kept,
            self._formatting_func,
            named_datasets(self.train_dataset) is not None,
            self._resumed,
        )
        self.data_collator = self._shown_collator = collator_like(self._inputs, self.model)
        wanted, generates = [*(options.eval_metrics or ()), *self._given_metrics], options.predict_with_generate
        if [*wanted, generates] != self._metrics[0]:
            self._metrics = [*wanted, generates], load_metrics(wanted, traits, objective, generates)

    def _training_loader(self) -> PackLoader:
        inputs = self._inputs
        inputs.resumed_order = self._resumed.order
        if self._resumed.teaches_stops and self._loss.objective._teaches_text:
            inputs.saved_stops = stops.saved_stops(self.model, inputs.causal_specs)
        return inputs.training_loader(self.train_dataset)

    def _prepare_stop_tokens(self, resumed: resume.Resumed) -> None:
        self._resumed = resumed
        self._connect()
        encoders = self._inputs.causal_specs
        # A teacher, and an optimizer that exists already, have the rows that they have.
        may_add, before = self.optimizer is None and not models_of(self._loss.objective), set(self.model.parameters())
        starts = resumed.teaches_stops and self._reference.given is None  # a given reference would not start alike
        if starts and (started := stops.prepare_stop_tokens(self.model, encoders, may_add)):
            names = ", ".join(started)
            self.accelerator.print(f"hf_pack: the model has not learned {names}, so its row starts as that of EOS.")
        if resumed.folder:
            stops.restore_stop_tokens(self.model, encoders, resumed.folder)
        if self.optimizer is not None:
            new = [weight for weight in self.model.parameters() if weight.requires_grad and weight not in before]
            self.optimizer.param_groups[0]["params"] += new

    def _begin_run(self) -> None:
        """Once the model exists, and before a checkpoint is loaded into it."""
        self._prepare_stop_tokens(self._resumed)
        self._base_digest = checkpoints.base_digest(self.model)
        if self._resumed.folder:
            checkpoints.refuse_another_model(self._resumed, self.model, self._base_digest)
            checkpoints.refuse_another_optimizer(self._resumed, self.args)

    def _settle_best_metric(self) -> None:
        args, asked, objective = self.args, self._metrics[1], self._loss.objective
        if (metric := args.metric_for_best_model) is None:
            return
        datasets = self.eval_dataset if isinstance(self.eval_dataset, dict) else ()
        settle_direction(args, datasets)
        hooks = [self.evaluate, self.log, *(callback.on_evaluate for callback in self.callback_handler.callbacks)]
        only_ours = objective._built_in and not self.compute_metrics and all(isinstance(name, str) for name in asked)
        if only_ours and args.eval_strategy != "no" and all(map(is_library_code, hooks)):
            generates = self._inputs.options.predict_with_generate
            metrics.refuse_unforeseen_metric(metric, asked, objective, generates, datasets)

    def _evaluator(self, dataset: Data | None = None) -> Evaluator:
        """With a `dataset`, a new evaluation begins."""
        if dataset is not None and not self._is_training:
            self._connect(dataset)
        cover = self._reference.cover if isinstance(self._loss.objective, DPO) else None
        hooks = self.compute_metrics, self.preprocess_logits_for_metrics
        return Evaluator(
            self.model, self._inputs, self._loss, self._limits, self._metrics[1], *hooks, cover, self._generation
        )

    def _remember_the_start(self, resuming: bool) -> None:
        streams = any(map(is_stream, self._train_datasets()))
        self._reference.remember(self.model, self.args.output_dir, streams, resuming)

    def _overridden_loss(self, model: nn.Module, inputs: Batch, count: float) -> torch.Tensor:
        with self.compute_loss_context_manager():
            return self.compute_loss(model, inputs, num_items_in_batch=torch.tensor(count))

    @property
    def _running(self) -> Session:
        if self._session is None:
            raise RuntimeError("This is only available during train().")
        return self._session

    def _train_datasets(self) -> list[Any]:
        return list((named_datasets(self.train_dataset) or {"": self.train_dataset}).values())

    def _eval_datasets(self) -> list[Data]:
        datasets = self.eval_dataset.values() if isinstance(self.eval_dataset, dict) else [self.eval_dataset]
        return [dataset for dataset in datasets if dataset is not None]
