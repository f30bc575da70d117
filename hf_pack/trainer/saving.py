"""Free space on the disk: checked before the first step, and named if it runs out all the same.

JOINED The part of `PackingTrainer` that writes models and checkpoints. Each override says why it exists.
"""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from peft import PeftModel
from safetensors import SafetensorError
from torch import nn
from transformers import Trainer, TrainingArguments

from hf_pack.arguments import CONFIG_TEXT, public_copy
from hf_pack.core.machine import gather
from hf_pack.core.modes import Patch, patched
from hf_pack.core.text import format_size
from hf_pack.data.source import Source
from hf_pack.model.adapters import adapter_config
from hf_pack.model.inspection import is_sharded, unwrap
from hf_pack.model.merging import merged_bytes, merged_copy
from hf_pack.trainer.earlier import Outputs, outputs_of, public_uploads
from hf_pack.trainer.model_files import (
    CARD,
    adapter_usage,
    card_text,
    save_base_options,
    with_generation_config,
    with_saved_template,
)
from hf_pack.training import checkpoints, stops
from hf_pack.training.counting import optimizer_bytes
from hf_pack.training.session import Session


def bytes_in(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def refuse_full_disk(folder: Path, needed: int, what: str) -> None:
    usage = shutil.disk_usage(next(path for path in (folder.resolve(), *folder.resolve().parents) if path.exists()))
    if usage.total and usage.free < needed:  # some network disks report no size
        raise OSError(
            f"{what} will take about {format_size(needed)}, and the disk of {folder} has {format_size(usage.free)} "
            "free. Make room, or choose another output_dir."
        )


@contextmanager
def failures_named(staging: Path, destination: Path, weights: str) -> Iterator[None]:
    """Each library reports a failed write in its own way, and few name the file. `weights` is that of safetensors."""
    try:
        yield
    except Exception as error:
        written = sorted(
            (path for path in staging.rglob("*") if path.is_file()), key=lambda path: path.stat().st_mtime_ns
        )
        if (found := _cause(error, written)) is None:
            raise
        cause, file = found
        name = weights if isinstance(error, SafetensorError) else file.name if file else ""
        raise OSError(
            f"{destination / name} could not be written: {cause}. Nothing that was saved before is lost. Make room, "
            "and run again; resume_from_checkpoint=True goes on from the last checkpoint, if there is one."
        ) from error


def _cause(error: Exception, written: list[Path]) -> tuple[str, Path | None] | None:
    """In the system's words, with the file."""
    last = written[-1] if written else None
    if isinstance(error, OSError) and error.strerror:
        return error.strerror, Path(error.filename) if isinstance(error.filename, str) else last
    if number := re.search(r"os error (\d+)", str(error)):  # from Rust
        return os.strerror(int(number[1])), last
    for path in reversed(written) if isinstance(error, RuntimeError) else ():  # torch.save only knows that it failed
        try:
            with path.open("ab") as file:
                file.write(bytes(2**16))
        except OSError as again:
            return again.strerror or str(again), path
    return None


SHARD_SIZE = "5GB"  # of a merged model. Writing a shard may copy it.


class SavingTrainer(Trainer):
    args: TrainingArguments
    _session: Session | None
    _is_training: bool
    _outputs: Outputs
    _processor_files: dict[str, bytes]

    def save_merged_model(self, output_dir: str | os.PathLike[str]) -> None:
        """Saves the model with its adapters merged in, for plain transformers to load. Training can go on."""
        self._refuse_merging(folder := Path(output_dir))
        if self._session is None:  # the adapter was trained elsewhere
            stops.adopt_stop_tokens(
                self.model, None, getattr(self.processing_class, "tokenizer", self.processing_class)
            )
        if self.args.should_save:
            with self._staged(folder, "model.safetensors") as staging:
                merged = merged_copy(self.model, scratch=staging)
                with with_saved_template(self.processing_class, self._trained_on):
                    with with_generation_config(merged, staging):
                        merged.save_pretrained(staging, max_shard_size=SHARD_SIZE)
                    if self.processing_class is not None:
                        self.processing_class.save_pretrained(staging)
                self._add_companions(staging, folder.resolve().name, usage=None)

    def _save(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        """Whole or not at all, over nothing earlier, without secrets, and with what the model needs beside it."""
        folder, writes = Path(output_dir or self.args.output_dir), self.args.should_save
        is_staged = checkpoints.STAGING in folder.parts
        with self._staged(folder, self._weights_file) if writes and not is_staged else nullcontext(folder) as staging:
            with (
                with_saved_template(self.processing_class, self._trained_on),
                with_generation_config(self.model, staging if writes else None),
                patched([Patch(self, "args", public_copy(self.args))]),
            ):
                super()._save(str(staging), *args, **kwargs)
            if writes:
                name = Path(self.args.output_dir if is_staged else folder).resolve().name
                self._add_companions(staging, name, self._adapter_usage(staging))

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        """Adds what decides the packs, and makes the checkpoint appear whole."""
        args, state, folder = self.args, self.state, Path(self._get_output_dir(trial=trial))
        name = f"checkpoint-{state.global_step}"
        with (
            checkpoints.staged(folder, name, args, self._outputs.before_checkpoint) as staging,
            failures_named(staging, folder / name, self._weights_file),
        ):
            elsewhere = {"_get_output_dir": lambda trial: str(staging), "_push_from_checkpoint": lambda _: None}
            with patched(Patch(self, *item) for item in elsewhere.items()):
                super()._save_checkpoint(model, trial)
            if state.best_global_step == state.global_step:
                state.best_model_checkpoint = os.path.join(self._get_output_dir(trial=trial), name)
            if args.should_save:
                state.save_to_json(str(staging / name / "trainer_state.json"))
                self._save_packing(staging / name)
        self._outputs.after_checkpoint(folder / name)
        if args.push_to_hub:
            self._push_from_checkpoint(str(folder / name))
        if args.should_save:
            checkpoints.rotate(folder, args.save_total_limit, state.best_model_checkpoint)

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Uploads no secret and nothing earlier. The card stays ours, unless this call has fields for the stock one."""
        token, fields = token or self.args.hub_token, set(kwargs) - {"revision", "private"}
        our_card = [] if fields else [Patch(self, "create_model_card", lambda **_: None)]
        with public_uploads(token, self._earlier_models), patched(our_card):
            return super().push_to_hub(commit_message, blocking, token, *args, **kwargs)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        """It writes the model and the arguments into `output_dir` by itself."""
        if not self.is_world_process_zero() or self.args.hub_strategy == "end":
            return
        self._outputs.before_push(Path(checkpoint_folder), Path(self.args.output_dir))
        with (
            public_uploads(self.args.hub_token, self._earlier_models),
            with_saved_template(self.processing_class, self._trained_on),
            patched([Patch(self, "args", public_copy(self.args))]),
        ):
            super()._push_from_checkpoint(checkpoint_folder)

    def _init_training_state(self, max_steps: int, per_epoch: int, epochs: int, *args: Any) -> tuple[int, int]:
        """Resumed at its last step, in the middle of an epoch, the stock loop would take one more."""
        done = super()._init_training_state(max_steps, per_epoch, epochs, *args)
        if checkpoint := args[0]:
            self.state.best_model_checkpoint = checkpoints.best_beside(
                Path(checkpoint), self.state.best_model_checkpoint
            )
        return (epochs, 0) if self.state.global_step >= max_steps else done

    def _prepare_saving(self, checkpoint: str | None) -> None:
        """For a run that is about to take its first step."""
        args, run = self.args, Path(self._get_output_dir(self._trial)).resolve()
        self._outputs = outputs = outputs_of(self.model)
        outputs.config = getattr(args, CONFIG_TEXT, None)
        saves = args.save_strategy != "no" or args.push_to_hub or outputs.config is not None
        if checkpoint is None or Path(checkpoint).resolve().parent != run:
            outputs.untouched = run
            endangered = [path for path in checkpoints.by_age(run) if path in outputs.origins]
            if saves and (endangered or run in outputs.bases):
                raise ValueError(
                    f"This run starts from the model in {endangered[0] if endangered else run}, whose files its own "
                    "would replace. Choose another output_dir."
                )
        if saves:
            self._rehearse_saving()

    def _rehearse_saving(self) -> None:
        """Saves once where nobody looks, so that whatever would make a save fail shows before the first step."""
        folder = Path(self.args.output_dir)
        with checkpoints.staging_in(folder, self.args) as staging:
            try:
                with failures_named(staging, folder, self._weights_file):
                    Trainer.save_model(self, str(staging / "rehearsal"), _internal_call=True)
            except OSError:
                raise
            except Exception as error:
                raise ValueError(
                    f"The model could not be saved as it is, so training has not begun: {error}"
                ) from error
            size = bytes_in(staging)
        trained = [weight for weight in self.model.parameters() if weight.requires_grad]
        state = 0 if self.args.save_only_model else optimizer_bytes(self.optimizer, self.model, trained)
        if self.args.should_save:
            refuse_full_disk(folder, size + (size + state) * (self.args.save_strategy != "no"), "What this run saves")
        gather(None)

    def _rehearse_merging(self, folder: Path) -> None:
        """LoRA always merges. Whether another kind of adapter does is tried."""
        self._refuse_merging(folder)
        if self.model.active_peft_config.peft_type != "LORA":
            with checkpoints.staging_in(Path(self.args.output_dir), self.args) as staging:
                staging.mkdir(parents=True, exist_ok=True)
                merged_copy(self.model, scratch=staging)

    def _refuse_merging(self, folder: Path) -> None:
        if not isinstance(self.model, PeftModel) or is_sharded(self.model) or self.is_fsdp_enabled:
            raise ValueError("Merging needs an unsharded model with adapters. Use save_model, and PEFT to merge later.")
        if folder.resolve() in self._outputs.bases:
            raise ValueError(
                f"{folder} is the base model of the adapter, which would be applied twice if the merged model took its "
                "place. Choose another output_dir."
            )
        if self.args.should_save:
            refuse_full_disk(folder, merged_bytes(self.model), "The merged model")

    @contextmanager
    def _staged(self, folder: Path, weights: str) -> Iterator[Path]:
        existed, staging = folder.exists(), folder / checkpoints.STAGING / f"rank-{self.args.process_index}"
        try:
            shutil.rmtree(staging, ignore_errors=True)
            with failures_named(staging, folder, weights):
                staging.mkdir(parents=True)
                yield staging
            self._outputs.put_in_place(staging, folder, self._is_training)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
            for path in (staging.parent, *[folder] * (not existed)):
                if path.is_dir() and not any(path.iterdir()):
                    path.rmdir()

    def _adapter_usage(self, staging: Path) -> str | None:
        if (config := adapter_config(self.model)) is None:
            return None
        base = getattr(unwrap(self.model), "config", None)
        options = save_base_options(self.model, staging)
        quantisation = getattr(base, "quantization_config", None)
        own_stops = stops.stops_elsewhere_than_its_base(self.model)
        return adapter_usage(config.task_type, options, quantisation, own_stops) if base else ""

    def _add_companions(self, staging: Path, name: str, usage: str | None) -> None:
        for file, content in self._processor_files.items():
            if not (staging / file).exists():
                (staging / file).write_bytes(content)
        summary = "" if self._session is None else self._session.summary
        text = card_text(name, self.model, self.args, self.state, summary, self.train_dataset, usage)
        (staging / CARD).write_text(text, encoding="utf-8")

    def _earlier_models(self) -> list[str]:
        return self._outputs.earlier_subfolders(Path(self.args.output_dir))

    @property
    def _weights_file(self) -> str:
        return "adapter_model.safetensors" if adapter_config(self.model) else "model.safetensors"

    @property
    def _trained_on(self) -> Source | None:
        return None if self._session is None else self._session.loader.source

    def _save_packing(self, checkpoint: Path) -> None:
        raise NotImplementedError
