"""`PackingTrainer`: connects the parts to the stock training loop. Each override says why it exists."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial, wraps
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
    Trainer,
    TrainerControl,
    TrainingArguments,
)
from transformers.integrations.deepspeed import deepspeed_load_checkpoint
from transformers.integrations.integration_utils import TensorBoardCallback, default_logdir
from transformers.trainer_utils import EvalLoopOutput, PredictionOutput, TrainOutput

from hf_pack.arguments import (
    COMMAND,
    PackingArguments,
    gives_a_learning_rate,
    nested_secrets_hidden,
)
from hf_pack.compat.arguments import FIELDS, Collator, hub_options, load_model, options_of
from hf_pack.core.machine import gather, set_timeout
from hf_pack.core.modes import without_cudnn_attention
from hf_pack.core.options import memory_limit_bytes
from hf_pack.core.pack import Batch, on_device
from hf_pack.core.patches import Patch, patched
from hf_pack.data.options import tokenizer_of
from hf_pack.data.records import is_stream, without_frames
from hf_pack.evaluation import Evaluator
from hf_pack.evaluation.metrics import search_objective
from hf_pack.evaluation.results import Prediction
from hf_pack.model.adapters import adapter_config
from hf_pack.model.inspection import read_traits
from hf_pack.model.loading import load_renamed
from hf_pack.model.parallel import Parallel
from hf_pack.model.runner import runners_in
from hf_pack.objectives.objective import Objective
from hf_pack.objectives.reference import Reference
from hf_pack.trainer.callbacks import name_the_bar, saving_on_interrupt
from hf_pack.trainer.engine import Engines, adapt_sharding, name_of_engine, saving_whole
from hf_pack.trainer.model_files import processor_files
from hf_pack.trainer.record import RunRecord
from hf_pack.trainer.refusals import (
    FOREIGN_LOADER,
    refuse_arguments,
    refuse_missing_hooks,
    refuse_overrides,
    refuse_setup,
    refuse_unjoined_ranks,
)
from hf_pack.trainer.saving import Saver
from hf_pack.trainer.setup import (
    Given,
    Setup,
    load_by_name,
    set_up_model,
    use_cache_kept,
)
from hf_pack.training import checkpoints, old_checkpoints, resume, stops
from hf_pack.training.forward import prepare
from hf_pack.training.loaders import PackLoader
from hf_pack.training.measuring import capped, devices_of, release_memory, release_pinned_memory
from hf_pack.training.packer import examples_of
from hf_pack.training.session import Session, adopt_unfrozen, restoring_unfrozen, warn_of_unfrozen

_SHARDS_ONLY_WITH_AN_OPTIMIZER = compare_versions("accelerate", "<", "1.16")
_OVERRIDDEN = (
    "_build_accelerator_args",
    "_finalize_training",
    "_init_training_state",
    "_load_best_model",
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
# An override of these changes how batches may run.
_WATCHED = ("compute_loss", "_prepare_inputs", "training_step", "get_batch_samples")

Data = Dataset[Any] | Iterable[Mapping[str, Any]] | Callable[[], Iterable[Mapping[str, Any]]]


class PackingTrainer(Trainer):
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

    Attributes:
        couples_examples: Set it to False if, in your `compute_loss` or other code of yours, the examples of a batch do
            not affect each other. Otherwise that code sees each batch whole.

    `model` and `ref_model` may be names. Datasets may hold raw records or tokenised ones, and may be streams.
    `train_dataset` may be a list or a dict of several.
    """

    data_collator: Collator
    control: TrainerControl
    optimizer: Any
    args: TrainingArguments
    couples_examples: bool | None = None
    _setup: Setup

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
        keywords = {name: trainer_kwargs.pop(name) for name in FIELDS if name in trainer_kwargs}
        if isinstance(objective, str):
            keywords["objective"], objective = objective, None
        train_dataset, eval_dataset = without_frames(train_dataset), without_frames(eval_dataset)
        if isinstance(model, str):
            model, processing_class = load_by_name(
                model,
                processing_class,
                args,
                options_of(args, keywords),
                eval_dataset if train_dataset is None else train_dataset,
            )
        self._given = Given(
            keywords,
            objective=objective,
            teacher=teacher,
            formatting_func=formatting_func,
            metrics=eval_metrics,
            adds_adapters=peft_config is not None,
            collator=data_collator,
        )
        self._engines = Engines(args)
        self._unlogged: dict[str, float] = {}
        self._generation: dict[str, Any] = {}
        self._stock_optimizer: torch.optim.Optimizer | None = None
        tokenizer = tokenizer_of(processing_class)
        labelled = None if objective else train_dataset

        def set_up(model: nn.Module) -> nn.Module:
            return set_up_model(model, args, options_of(args, keywords), tokenizer, peft_config, labelled)

        if model_init is not None:
            model_init = wraps(model_init)(lambda *trial, build=model_init: set_up(build(*trial)))
        model = set_up(model) if isinstance(model, nn.Module) else None
        stock = (model, args, None, train_dataset, eval_dataset, processing_class, model_init, *trainer_args)
        with use_cache_kept(model, args):
            super().__init__(*stock, **trainer_kwargs)
        has_processor = isinstance(processing_class, ProcessorMixin)
        self._saver = Saver(self, {} if has_processor else processor_files(self.model, hub_options(args)))
        refuse_setup(args, self.accelerator, self.model)
        adapt_sharding(self.accelerator)
        if args.use_liger_kernel:  # its fused loss would replace the forward in which ours runs
            args.liger_kernel_config = (args.liger_kernel_config or {}) | {"fused_linear_cross_entropy": False}
        ref_model = (
            load_model(ref_model, args, "dpo", read_traits(self.model).sight is not None)
            if isinstance(ref_model, str)
            else ref_model
        )
        self._given.reference = Reference(ref_model, self.accelerator.autocast)
        self._shown_collator, self._stock_smoother = self.data_collator, self.label_smoother
        self._check_data()
        name_the_bar(self.callback_handler.callbacks)
        for callback in self.callback_handler.callbacks:  # an evaluation before training would log to ./runs
            if isinstance(callback, TensorBoardCallback) and getattr(callback, "logging_dir", "") is None:
                callback.logging_dir = os.path.join(args.output_dir, default_logdir())

    def iter_predictions(self, dataset: Data) -> Iterator[Prediction]:
        """Each example's `.index`, `.logits` (on the CPU), `.loss` and `.labels`, in order and in constant memory.

        With several processes, every one must iterate, and every one sees all examples.
        """
        self._place_model()
        return self._evaluator(dataset := without_frames(dataset)).iter_predictions(dataset)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        with saving_whole(self):
            super().save_model(output_dir, _internal_call)

    def save_merged_model(self, output_dir: str | os.PathLike[str], dtype: torch.dtype | None = None) -> None:
        """Saves the model with its adapters merged in, for plain transformers to load. Training can go on.

        Without a `dtype`, it has the base model's precision if that keeps what was learned, and else float32.
        """
        self._saver.save_merged(Path(output_dir), dtype)

    def save_predictions(self, dataset: Data, path: str | os.PathLike[str]) -> None:
        """Writes each example's loss and predictions to a file: Parquet, CSV, TSV or JSON Lines, by its name."""
        self._place_model()
        self._evaluator(dataset := without_frames(dataset)).save_predictions(dataset, Path(path))

    # Loading. The stock loaders would shard packs a second time and repeat some to fill the last round.

    def get_train_dataloader(self) -> PackLoader:
        if self.train_dataset is None:
            raise ValueError("Training needs a train_dataset.")
        return self._connect().training_loader()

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
        self._given.resumed = resume.Resumed.of(resume_from_checkpoint)
        self._saver.session = None  # it holds the last model, which `model_init` replaces
        if self.model_init is None:
            self._begin_run()
        devices = devices_of(nn.Module() if self.model is None else self.model, self.args.device)  # None in a search
        limit = memory_limit_bytes(options_of(self.args, self._given.keywords))
        try:
            with (
                capped(devices, limit),
                patched(nested_secrets_hidden(self.args)),
                saving_on_interrupt(self, getattr(self.args, COMMAND, None)),
            ):
                return super().train(resume_from_checkpoint, *args, **kwargs)
        finally:
            self._saver.is_training = False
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
        return super().hyperparameter_search(hp_space, compute_objective or search_objective, *args, **kwargs)

    def _build_accelerator_args(self, **kwargs: Any) -> dict[str, Any]:
        """Takes compilation away from accelerate, which would compile the boundaries in."""
        arguments = super()._build_accelerator_args(**kwargs)
        plugin, arguments["dynamo_plugin"] = arguments["dynamo_plugin"], TorchDynamoPlugin(backend="no")
        backend = plugin.backend.value.lower()
        self._given.compiler = None if backend == "no" else (backend, None if plugin.mode == "default" else plugin.mode)
        return arguments

    def _prepare_for_training(
        self, max_steps: int, train_dataloader: PackLoader, resume_from_checkpoint: str | None
    ) -> Any:
        """Verifies, sizes the passes and prints the summary, once the model is as it will train."""
        if not isinstance(train_dataloader, PackLoader):
            raise ValueError(FOREIGN_LOADER.format("get_train_dataloader"))
        self._saver.is_training, setup, args = True, self._setup, self.args
        prepare(self.model)
        parallel = Parallel.of(self.model)
        parallel.reshard()  # transformers 5.17 would optimise what an evaluation left gathered
        for runner in runners_in(self.model):
            runner.compiler = self._given.compiler
        if args.world_size > 1 and self.model_wrapped is self.model and not parallel.joins_gradients:
            # An evaluation or another trainer has left this mark, and accelerate puts no marked model in DDP.
            self.model.__dict__.pop("_is_accelerate_prepared", None)
        self._engines.before_training(self)
        self._engines.place(self, [self._given.reference.given])
        if self.is_deepspeed_enabled and resume_from_checkpoint:  # the stock way would pass by `_load_from_checkpoint`
            prepared = super()._prepare_for_training(max_steps, train_dataloader, None)
            self._load_optimizer_and_scheduler(resume_from_checkpoint)
        else:
            prepared = super()._prepare_for_training(max_steps, train_dataloader, resume_from_checkpoint)
        refuse_unjoined_ranks(self.model_wrapped)
        if self.model_init is not None:  # a prepared model is a reference cycle, so the last one is still in memory
            release_memory()
        self._start_session(train_dataloader, max_steps)
        stops.adopt_stop_tokens(self.model, train_dataloader.source, setup.inputs.tokenizer)
        metrics = self._given.loaded_metrics[1]
        self._saver.record = RunRecord.of(setup.inputs, setup.loss, train_dataloader.source, metrics)
        self._saver.prepare(Path(self._get_output_dir(self._trial)).resolve(), resume_from_checkpoint)
        if not resume_from_checkpoint:
            setup.remember_the_start(resuming=False)
        setup.objective._start(
            self._evaluator().run_on(train_dataloader),
            lambda: [setup.inputs.evaluation_source(dataset) for dataset in setup.eval_datasets],
            resume_from_checkpoint,
        )
        return prepared

    def create_optimizer(self, *args: Any, **kwargs: Any) -> torch.optim.Optimizer:
        """Notes one with the stock groups, to which parameters can be added when they unfreeze."""
        given, optimizer = self.optimizer, super().create_optimizer(*args, **kwargs)
        if given is None and [group.get("weight_decay") for group in optimizer.param_groups] == [
            self.args.weight_decay,
            0,
        ]:
            self._stock_optimizer = optimizer
        return optimizer

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        """These are the last moments of the weights that the run started from."""
        self._setup.remember_the_start(resuming=True)
        if not load_renamed(Path(resume_from_checkpoint), self.model if model is None else model):
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_best_model(self) -> None:
        if self.is_deepspeed_enabled or not load_renamed(Path(self.state.best_model_checkpoint), self.model):
            super()._load_best_model()

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """Takes groups that have changed, and does not let the checkpoint overrule a given learning rate."""
        optimizer = self._unwrapped_optimizer
        asked = checkpoints.learning_rates(optimizer)
        with ExitStack() as hooks:
            hooks.enter_context(optimizer.register_load_state_dict_pre_hook(restoring_unfrozen(self.model)))
            if any(
                getattr(config, "exclude_modules", None) for config in getattr(self.model, "peft_config", {}).values()
            ):
                hooks.enter_context(
                    optimizer.register_load_state_dict_pre_hook(old_checkpoints.without_idle_parameters)
                )
            if self.is_deepspeed_enabled and checkpoint:  # it loads the weights too
                self._setup.remember_the_start(resuming=True)
                deepspeed_load_checkpoint(self.deepspeed, checkpoint, adapter_config(self.model) is None)
            super()._load_optimizer_and_scheduler(checkpoint)
        restored = checkpoints.learning_rates(optimizer)
        if gives_a_learning_rate(self.args):
            checkpoints.refuse_another_rate(self._given.resumed, asked, restored)
        elif restored[0]:  # perhaps an earlier release's default, which the summary and the card are to show
            self.args.learning_rate = restored[0]

    def _init_training_state(self, max_steps: int, per_epoch: int, epochs: int, *args: Any) -> tuple[int, int]:
        """Resumed at its last step, in the middle of an epoch, the stock loop would take one more."""
        done, state = super()._init_training_state(max_steps, per_epoch, epochs, *args), self.state
        if checkpoint := args[0]:
            state.best_model_checkpoint = checkpoints.best_beside(Path(checkpoint), state.best_model_checkpoint)
        return (epochs, 0) if state.global_step >= max_steps else done

    def get_batch_samples(
        self, epoch_iterator: Iterator[Batch], num_batches: int, device: torch.device
    ) -> tuple[list[Batch], float]:
        """Counts the update's true weight, over all ranks."""
        batches = self._running.next_update(epoch_iterator, num_batches)
        if not batches:
            return batches, 0.0
        self._setup.objective._before(self._evaluator().run_on(self._running.loader), examples_of(batches))
        return batches, self._running.update.counts.weight

    def training_step(self, model: nn.Module, inputs: Batch, num_items_in_batch: float | None = None) -> torch.Tensor:
        """The passes of an update need not be its micro-batches, and may have to be repeated."""
        model.train()
        if callable(getattr(self.optimizer, "train", None)):
            self.optimizer.train()
        if (every := self.args.torch_empty_cache_steps) and self.state.global_step % every == 0:
            clear_device_cache()
        loss = self._running.step(model, inputs, last=self.accelerator.sync_gradients).to(self.args.device)
        if not self.args.logging_nan_inf_filter or "training_step" in self._overrides():  # that may look for a NaN
            return loss
        return _finite_or(loss, self._tr_loss / (1 + self.state.global_step - self._globalstep_last_logged))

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
        """The mean over the targets of `inputs`. An override returns the same; the trainer weights it."""
        loss, terms, outputs = self._setup.loss.compute(model, inputs)
        pasted = self._saver.is_training and model.training and self._session is not None and not self._session.in_step
        if pasted and num_items_in_batch is not None and (self.model_accepts_loss_kwargs or self.compute_loss_func):
            # A copy of the stock training_step, which expects this batch's share of the update.
            loss = loss * terms.weight * self.args.world_size / (num_items_in_batch or 1)
        return (loss, outputs) if return_outputs else loss

    # Counting. Samples are examples and tokens are real ones, never packs or filler.

    def _track_num_input_tokens(self, inputs: Batch) -> None:
        if self.accelerator.sync_gradients:
            self.state.num_input_tokens_seen += self._running.update.counts.tokens

    def floating_point_ops(self, inputs: Batch) -> int:
        return 6 * inputs["pack"].tokens * self._running.matmul_parameters

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        control = self.control
        pauses = control.should_log or control.should_save or control.should_evaluate or control.should_training_stop
        if pauses and self.args.device.type != "cpu":  # the work that is still queued belongs to this update's time
            for device in devices_of(self.model, self.args.device):
                torch.accelerator.synchronize(device)
        self._running.end_update()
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
        if settings and not options_of(self.args, self._given.keywords).predict_with_generate:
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
        if self.accelerator.is_fsdp2 and _SHARDS_ONLY_WITH_AN_OPTIMIZER and not Parallel.of(self.model).joins_gradients:
            self.accelerator._prepare_fsdp2(self.model)
        if self.is_deepspeed_enabled:
            self._engines.place(self, [self.model, self._given.reference.given])
            return
        casts = [name for name in ("bf16_full_eval", "fp16_full_eval") if getattr(self.args, name)]
        casts = casts if self.train_dataset is not None and not self._saver.is_training else []
        for name in casts:
            warnings.warn(
                f"hf_pack: {name} is not followed, as it would round the weights that are trained and saved. "
                f"Set {name[:4]}=True, or evaluate with a trainer that has no train_dataset.",
                stacklevel=2,
            )
        with patched(Patch(self.args, name, False) for name in casts):
            super().evaluation_loop([], "Evaluation")

    # Saving: whole or not at all, over nothing earlier, and without secrets.

    def _save(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        with self._saver.model_in(Path(output_dir or self.args.output_dir)) as staging:
            super()._save(str(staging), *args, **kwargs)

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        save_stock = partial(super()._save_checkpoint, model, trial)
        self._saver.checkpoint(self._get_output_dir(trial=trial), save_stock, self._save_packing)

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Uploads no secret and nothing earlier. The card stays ours, unless this call has fields for the stock one."""
        token = token or self.args.hub_token
        with self._saver.pushing(token, keeps_card=set(kwargs) <= {"revision", "private"}):
            return super().push_to_hub(commit_message, blocking, token, *args, **kwargs)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        """It writes the model and the arguments into `output_dir` by itself."""
        if self.is_world_process_zero() and self.args.hub_strategy != "end":
            with self._saver.pushing_checkpoint(Path(checkpoint_folder)):
                super()._push_from_checkpoint(checkpoint_folder)

    # None of the rest is an override.

    def _connect(self, dataset: Data | None = None, together: bool = False) -> Setup:
        if self.data_collator is not self._shown_collator:
            self._given.collator = self.data_collator
        self._setup = Setup(self, self._given, self._overrides(), dataset, together)
        self.data_collator = self._shown_collator = self._setup.collator()
        return self._setup

    def _overrides(self) -> list[str]:
        ours = {name: getattr(PackingTrainer, name) for name in _WATCHED}
        return [name for name in ours if getattr(getattr(self, name), "__func__", None) is not ours[name]]

    def _check_data(self) -> None:
        """Bad data is reported by the constructor, not after the first epoch."""
        setup = self._connect(together=True)
        if stops.lacks_rows(self.model, setup.inputs.causal_specs):
            setup.prepare_stop_tokens()
            setup = self._connect()
        if old_checkpoints.may_go_on_from_before_0_4(self.args):  # only train() knows how to read the data then
            return
        if self.train_dataset is not None:
            setup.training_loader()
        for dataset in setup.eval_datasets:
            self._evaluator().loader(dataset, logits=False, sized=not is_stream(dataset))

    def _begin_run(self) -> None:
        """Once the model exists, and before a checkpoint is loaded into it."""
        checkpoints.restore_routed_adapters(self._given.resumed, self.model)
        setup, resumed = self._connect(together=True), self._given.resumed
        if self.label_smoother is not self._stock_smoother and "compute_loss" not in self._overrides():
            raise ValueError("PackingTrainer never calls label_smoother. Set label_smoothing_factor in the arguments.")
        setup.settle_best_metric()
        setup.prepare_stop_tokens()
        self._base_digest = checkpoints.base_digest(self.model)
        if resumed.folder:
            saw = (RunRecord.read(str(resumed.folder)) or RunRecord()).images
            checkpoints.refuse_another_model(resumed, self.model, self._base_digest, saw)
            checkpoints.refuse_another_engine(resumed, name_of_engine(self))
            checkpoints.refuse_another_optimizer(resumed, self.args)

    def _start_session(self, loader: PackLoader, steps: int) -> None:
        setup, args, resumed = self._setup, self.args, self._given.resumed
        tokens_per_forward = None
        if resumed.folder:
            tokens_per_forward = resume.check_order(
                resumed, loader, args.ignore_data_skip, bool(setup.options.max_length)
            )
        self._adopt_unfrozen(warns=False)  # since the last run
        session = self._saver.session = Session(
            setup.inputs,
            setup.loss,
            loader,
            wrapped=self.model_wrapped,
            optimizer=self.optimizer,
            adopt=self._adopt_unfrozen,
            backward=self.accelerator.backward,
            keeps_steps=not {"training_step", "get_batch_samples"}.isdisjoint(self._overrides()),
            steps=steps,
        )
        if resumed.folder:
            session.resume(self.state.global_step, tokens_per_forward)
        session.finish_summary()
        self._given.limits.training = session.passes.budget

    def _adopt_unfrozen(self, warns: bool = True) -> None:
        if self.is_deepspeed_enabled:  # its optimizer holds copies, and is made anew for each run
            return
        optimizer = self._unwrapped_optimizer
        if optimizer is self._stock_optimizer and len(optimizer.param_groups) == 2:
            adopt_unfrozen(optimizer, self.model, self.get_decay_parameter_names(self.model))
        elif warns:
            warn_of_unfrozen(optimizer, self.model)

    def _save_packing(self, checkpoint: Path) -> None:
        resume.save_state(
            checkpoint,
            self._running.loader,
            self.args,
            tokens_per_forward=self._running.passes.budget.tokens,
            base=self._base_digest,
            engine=name_of_engine(self),
            date=self._setup.inputs.data_options.date,
            teaches_stops=self._given.resumed.teaches_stops,
            began_before_0_4=self._given.resumed.began_before_0_4,
        )
        self._setup.objective._save(checkpoint)

    def _evaluator(self, dataset: Data | None = None) -> Evaluator:
        """With a `dataset`, a new evaluation begins."""
        if dataset is not None and not self._saver.is_training:
            self._connect(dataset)
        return self._setup.evaluator(self._generation)

    @property
    def _unwrapped_optimizer(self) -> torch.optim.Optimizer:
        optimizer = self.optimizer
        while hasattr(optimizer, "optimizer"):  # accelerate wraps it, anew for each run
            optimizer = optimizer.optimizer
        return optimizer

    @property
    def _session(self) -> Session | None:
        return self._saver.session

    @property
    def _running(self) -> Session:
        if self._session is None:
            raise RuntimeError("This is only available during train().")
        return self._session


class _Finite(torch.Tensor):
    """Says that it is neither NaN nor infinite without looking. Whatever is computed from it is a plain tensor."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.isnan, torch.isinf):
            return torch.zeros((), dtype=torch.bool, device="cpu")
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))


def _finite_or(loss: torch.Tensor, instead: torch.Tensor) -> torch.Tensor:
    """`logging_nan_inf_filter` on the device. The stock test makes the host wait after every micro-batch."""
    return loss.where(loss.isfinite(), instead).as_subclass(_Finite)
