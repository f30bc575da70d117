"""`PackingTrainer`: connects the parts to the stock training loop. Each override says why it exists."""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import wraps
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import TorchDynamoPlugin, compare_versions
from accelerate.utils.memory import clear_device_cache
from peft import PeftModel
from transformers import Trainer

from hf_pack.arguments import PackingArguments, PackingOptions, memory_limit_bytes
from hf_pack.core.pack import Batch, on_device
from hf_pack.engine import resume
from hf_pack.engine.finite import finite_or
from hf_pack.engine.inputs import Inputs
from hf_pack.engine.loaders import PackLoader
from hf_pack.engine.loss import function_loss, model_loss
from hf_pack.engine.memory.device import capped, devices_of, release_memory
from hf_pack.engine.refusals import refuse_arguments, refuse_missing_hooks, refuse_setup
from hf_pack.engine.session import Session
from hf_pack.engine.setup import set_up_model
from hf_pack.evaluation.evaluator import Evaluator
from hf_pack.evaluation.results import Prediction
from hf_pack.model.adapters import merged_copy
from hf_pack.model.forward import Request
from hf_pack.model.inventory import inventory_of, is_sharded
from hf_pack.model.prepare import prepare, runtimes_in

_SHARDS_ONLY_WITH_AN_OPTIMIZER = compare_versions("accelerate", "<", "1.16")
_OVERRIDDEN = (
    "_build_accelerator_args",
    "_maybe_log_save_evaluate",
    "_prepare_for_training",
    "_prepare_input",
    "_save_checkpoint",
    "_track_num_input_tokens",
)
_CUDA_GRAPHS = {"cudagraphs", "reduce-overhead", "max-autotune"}  # a backend and two modes of torch.compile


class PackingTrainer(Trainer):
    """A `Trainer` that packs its examples exactly. It takes everything that `Trainer` takes, and:

    Args:
        peft_config: Adapters to put on the model, such as a `LoraConfig`.
        eval_metrics: Streaming metrics, beside those in `args.eval_metrics`: built-in names, names of `evaluate`
            modules, such modules themselves, or pairs of a module and the options for its `compute`.

    Datasets may hold raw records or tokenised ones, and may be streams.
    """

    def __init__(
        self,
        model: Any = None,
        args: Any = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        model_init: Callable[..., Any] | None = None,
        *trainer_args: Any,
        peft_config: Any = None,
        eval_metrics: Sequence[Any] = (),
        **trainer_kwargs: Any,
    ) -> None:
        args = PackingArguments("tmp_trainer") if args is None else args
        options = args if isinstance(args, PackingOptions) else PackingOptions()
        self._session: Session | None = None
        refuse_missing_hooks(_OVERRIDDEN)
        refuse_arguments(args)
        tokenizer = getattr(processing_class, "tokenizer", processing_class)

        def set_up(model: Any) -> Any:
            return set_up_model(model, args, options, tokenizer, peft_config, train_dataset)

        if model_init is not None:
            model_init = wraps(model_init)(lambda *trial, build=model_init: set_up(build(*trial)))
        model = None if model is None else set_up(model)
        super().__init__(
            model,
            args,
            None,
            train_dataset,
            eval_dataset,
            processing_class,
            model_init,
            *trainer_args,
            **trainer_kwargs,
        )

        # A subclass's compute_loss may edit input_ids, and NEFTune's noise differs from one example to the next.
        shares = not self._overrides_loss and args.neftune_noise_alpha is None
        graphs = args.device.type == "cuda" and not _CUDA_GRAPHS.isdisjoint(self._compiler or ())
        self._inputs = Inputs(self.model, args, options, tokenizer, data_collator, shares, graphs)
        self.data_collator = self._inputs.collator
        refuse_setup(args, self.accelerator, self.model, self._inputs.traits)
        metrics = [*(options.eval_metrics or ()), *eval_metrics]
        self._evaluator = Evaluator(
            self, self._inputs, metrics, self._place_model, self._mean_loss, self._overrides_loss
        )
        if args.use_liger_kernel:  # its fused loss would replace the forward in which ours runs
            args.liger_kernel_config = (args.liger_kernel_config or {}) | {"fused_linear_cross_entropy": False}
        # Bad data is reported now, not after the first epoch.
        if train_dataset is not None:
            self.get_train_dataloader()
        for dataset in self._own_eval_datasets():
            self._inputs.source(dataset, "evaluation", keep=True)

    def iter_predictions(self, dataset: Any) -> Iterator[Prediction]:
        """Each example's `.index`, `.logits` (on the CPU), `.loss` and `.labels`, in order and in constant memory.

        With several processes, every one must iterate, and every one sees all examples.
        """
        return self._evaluator.iter_predictions(dataset)

    def save_predictions(self, dataset: Any, path: str | os.PathLike[str]) -> None:
        """Writes each example's loss and predictions to a Parquet file."""
        self._evaluator.save_predictions(dataset, Path(path))

    def save_merged_model(self, output_dir: str | os.PathLike[str]) -> None:
        """Saves the model with its adapters merged in, for plain transformers to load. Training can go on."""
        if not isinstance(self.model, PeftModel) or is_sharded(self.model):
            raise ValueError("Merging needs an unsharded model with adapters. Use save_model, and PEFT to merge later.")
        if self.args.should_save:
            merged_copy(self.model).save_pretrained(output_dir)
            if self.processing_class is not None:
                self.processing_class.save_pretrained(output_dir)

    # Loading. The stock loaders would shard packs a second time and repeat some to fill the last round.

    def get_train_dataloader(self) -> PackLoader:
        if self.train_dataset is None:
            raise ValueError("Training needs a train_dataset.")
        return self._inputs.training_loader(self.train_dataset)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> PackLoader:
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        dataset = self.eval_dataset[dataset] if isinstance(dataset, str) else dataset
        if dataset is None:
            raise ValueError("Evaluation needs an eval_dataset.")
        keep = any(dataset is own for own in self._own_eval_datasets())
        return self._evaluator.loader(
            dataset, keep=keep, logits=bool(self.compute_metrics) and not self.args.prediction_loss_only
        )

    def get_test_dataloader(self, test_dataset: Any) -> PackLoader:
        return self._evaluator.loader(test_dataset, logits=not self.args.prediction_loss_only, every_row=True)

    # Training.

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Stays within the free memory, and passes over a last checkpoint that a killed run left unfinished."""
        if resume_from_checkpoint is True:
            resume_from_checkpoint = resume.last_complete_checkpoint(self.args.output_dir)
        with capped(devices_of(self.model, self.args.device), memory_limit_bytes(self._inputs.options)):
            return super().train(resume_from_checkpoint, *args, **kwargs)

    def _build_accelerator_args(self, **kwargs: Any) -> dict[str, Any]:
        """Takes compilation away from accelerate, which would compile the boundaries in."""
        arguments = super()._build_accelerator_args(**kwargs)
        plugin, arguments["dynamo_plugin"] = arguments["dynamo_plugin"], TorchDynamoPlugin(backend="no")
        backend = plugin.backend.value.lower()
        self._compiler = None if backend == "no" else (backend, None if plugin.mode == "default" else plugin.mode)
        return arguments

    def _prepare_for_training(self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: Any) -> Any:
        """Verifies, sizes the passes and prints the summary, once the model is as it will train."""
        self._session = None
        prepare(self.model)
        for shard in inventory_of(self.model).shards:  # transformers 5.17 would optimise what evaluation left gathered
            shard.reshard()
        for runtime in runtimes_in(self.model):
            runtime.compiler = self._compiler
        prepared = super()._prepare_for_training(max_steps, train_dataloader, resume_from_checkpoint)
        if self.model_init is not None:  # a prepared model is a reference cycle, so the last one is still in memory
            release_memory()
        self._session = Session(
            self, self._inputs, self._mean_loss, train_dataloader, max_steps, resume_from_checkpoint
        )
        self._evaluator.training_budget = self._session.updates.budget
        return prepared

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: Any
    ) -> tuple[list[Batch], int]:
        """Counts the update's true targets, over all ranks."""
        return self._running.next_update(epoch_iterator, num_batches), self._running.updates.counts.targets

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> torch.Tensor:
        """A micro-batch may take several passes, and may have to be repeated."""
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
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """The mean over the targets of this one pass. An override returns the same; the trainer weights it."""
        if self.compute_loss_func is not None:
            loss, outputs = function_loss(self.compute_loss_func, model, inputs)
        else:
            request = Request(self.args.label_smoothing_factor, unedited=not self._overrides_loss)
            loss, outputs = model_loss(model, inputs, request)
        return (loss, outputs) if return_outputs else loss

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        """Adds what decides the packs. It goes first, so that a checkpoint that looks complete has it."""
        if self.args.should_save:
            checkpoint = Path(self._get_output_dir(trial=trial), f"checkpoint-{self.state.global_step}")
            resume.save_state(checkpoint, self._running.loader, self._running.updates.budget.tokens)
        super()._save_checkpoint(model, trial)

    # Counting. Samples are examples and tokens are real ones, never packs or filler.

    def _track_num_input_tokens(self, inputs: Any) -> None:
        if self.accelerator.sync_gradients:
            self.state.num_input_tokens_seen += self._running.updates.counts.tokens

    def floating_point_ops(self, inputs: Any) -> int:
        return 6 * inputs["pack"].tokens * self._running.matmul_parameters

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        self._running.meter.stop(self._running.updates.counts)
        super()._maybe_log_save_evaluate(*args, **kwargs)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if self._session is not None and "train_loss" in logs:
            logs.update(self._session.closing_figures(logs["train_runtime"]))
        elif self._session is not None and "loss" in logs:
            logs["tokens_per_second"] = self._session.meter.recent_rate()
        super().log(logs, start_time)

    # Evaluation.

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        """The stock loop averages batch means, and keeps every logit on the device."""
        if not isinstance(dataloader, PackLoader):
            raise ValueError("evaluation_loop needs a loader from get_eval_dataloader or get_test_dataloader.")
        loss_only = self.args.prediction_loss_only if prediction_loss_only is None else prediction_loss_only
        return self._evaluator.evaluate(dataloader, not loss_only, description == "Prediction", metric_key_prefix)

    def _place_model(self) -> None:
        """The stock loop over no batches: it places, wraps and casts the model, and does nothing else."""
        if self.accelerator.is_fsdp2 and _SHARDS_ONLY_WITH_AN_OPTIMIZER and not is_sharded(self.model):
            self.accelerator._prepare_fsdp2(self.model)
        super().evaluation_loop([], "Evaluation")

    # What the parts call back.

    def _mean_loss(self, model: Any, inputs: Batch) -> torch.Tensor:
        pack, inputs = inputs["pack"], self._prepare_inputs(inputs)
        if not pack.targets:  # a user's mean over nothing would be NaN, even at weight zero
            return model_loss(model, inputs, Request())[0]
        with self.compute_loss_context_manager():
            return self.compute_loss(model, inputs, num_items_in_batch=torch.tensor(pack.targets))

    @property
    def _overrides_loss(self) -> bool:
        return type(self).compute_loss is not PackingTrainer.compute_loss

    @property
    def _running(self) -> Session:
        if self._session is None:
            raise RuntimeError("This is only available during train().")
        return self._session

    def _own_eval_datasets(self) -> list[Any]:
        datasets = self.eval_dataset.values() if isinstance(self.eval_dataset, dict) else [self.eval_dataset]
        return [dataset for dataset in datasets if dataset is not None]
