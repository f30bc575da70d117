"""Writing models and checkpoints: whole or not at all, and rehearsed before the first step."""

import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from safetensors import SafetensorError
from transformers import PreTrainedModel, Trainer, TrainingArguments

from hf_pack.arguments import CONFIG_TEXT, public_copy
from hf_pack.core.machine import gather
from hf_pack.core.patches import Patch, patched
from hf_pack.core.progress import progress
from hf_pack.core.text import format_size
from hf_pack.data.source import Source
from hf_pack.model.adapters import adapter_config
from hf_pack.model.experts import quantised_stacks
from hf_pack.model.inspection import read_traits, unwrap
from hf_pack.model.loading import LOADED_FROM, load_pretrained
from hf_pack.model.merging import merged_bytes, merged_copy
from hf_pack.model.parallel import Parallel
from hf_pack.model.zero import loading_whole
from hf_pack.trainer.earlier import outputs_of, public_uploads
from hf_pack.trainer.engine import saving_whole
from hf_pack.trainer.model_files import (
    CARD,
    adapter_usage,
    card_of_merged,
    card_text,
    save_base_options,
    set_eos_token,
    usage_with_experts,
    with_generation_config,
    with_saved_template,
)
from hf_pack.trainer.record import RunRecord
from hf_pack.training import checkpoints, stops
from hf_pack.training.counting import optimizer_bytes
from hf_pack.training.session import Session

SHARD_SIZE = "5GB"  # of a merged model. Writing a shard may copy it.


class Saver:
    """What `PackingTrainer` puts round the stock methods that save. It reads the trainer's attributes as they are."""

    def __init__(self, trainer: Trainer, processor_files: dict[str, bytes]) -> None:
        self._trainer, self._processor_files = trainer, processor_files
        self._outputs = outputs_of(trainer.model)
        self.session: Session | None = None  # the last one
        self.record: RunRecord | None = None  # of that session
        self.is_training = False

    @property
    def args(self) -> TrainingArguments:
        return self._trainer.args

    @property
    def model(self) -> PreTrainedModel | PeftModel:
        return self._trainer.model

    @contextmanager
    def model_in(self, folder: Path) -> Iterator[Path]:
        """Yields where to write. The model then appears over nothing earlier, with what it needs beside it."""
        writes, is_staged = self.args.should_save, checkpoints.STAGING in folder.parts
        with self._staged(folder, self._weights_file) if writes and not is_staged else nullcontext(folder) as staging:
            with (
                self._as_published(),
                with_generation_config(self.model, staging if writes else None),
                progress("Saving", quiet=self.args.disable_tqdm),
            ):
                yield staging
            if writes:
                name = Path(self.args.output_dir if is_staged else folder).resolve().name
                self._add_files(staging, name, self._adapter_usage(staging), is_final=not is_staged)

    def checkpoint(self, run: str, save_stock: Callable[[], None], save_ours: Callable[[Path], None]) -> None:
        """`run` is the folder of this run's checkpoints."""
        trainer, args, state, folder = self._trainer, self.args, self._trainer.state, Path(run)
        name = f"checkpoint-{state.global_step}"
        with (
            checkpoints.staged(folder, name, args, self._outputs.before_checkpoint) as staging,
            failures_named(staging, folder / name, self._weights_file),
        ):
            elsewhere = {"_get_output_dir": lambda trial: str(staging), "_push_from_checkpoint": lambda _: None}
            with patched(Patch(trainer, *item) for item in elsewhere.items()):
                save_stock()
            if state.best_global_step == state.global_step:
                state.best_model_checkpoint = os.path.join(run, name)
            if args.should_save:
                state.save_to_json(str(staging / name / "trainer_state.json"))
                save_ours(staging / name)
        self._outputs.after_checkpoint(folder / name)
        if args.push_to_hub:
            trainer._push_from_checkpoint(str(folder / name))
        for _ in checkpoints.on_each_disk(args):
            checkpoints.rotate(folder, args.save_total_limit, state.best_model_checkpoint)

    @contextmanager
    def pushing(self, token: str | None, keeps_card: bool) -> Iterator[None]:
        our_card = [Patch(self._trainer, "create_model_card", lambda **_: None)] if keeps_card else []
        with public_uploads(token, self._earlier_models), patched(our_card):
            yield

    @contextmanager
    def pushing_checkpoint(self, checkpoint: Path) -> Iterator[None]:
        self._outputs.before_push(checkpoint, Path(self.args.output_dir))
        with public_uploads(self.args.hub_token, self._earlier_models), self._as_published():
            yield

    def save_merged(self, folder: Path, dtype: torch.dtype | None) -> None:
        processor = self._trainer.processing_class
        self._refuse_merging(folder)
        if self.session is None:  # the adapter was trained elsewhere
            stops.adopt_stop_tokens(self.model, None, getattr(processor, "tokenizer", processor))
        if (whole := self._whole_model()) is not None:
            with (
                self._staged(folder, "model.safetensors") as staging,
                progress("Merging the adapter", quiet=self.args.disable_tqdm),
                loading_whole(),
            ):
                merged = merged_copy(whole, staging, dtype)
                with with_saved_template(processor, self._trained_on):
                    with with_generation_config(merged, staging):
                        merged.save_pretrained(staging, max_shard_size=SHARD_SIZE)
                    if processor is not None:
                        processor.save_pretrained(staging)
                self._add_files(staging, folder.resolve().name, usage=None, is_final=True)

    def _whole_model(self) -> PeftModel | None:
        """On the ranks that save. Of a sharded model, they load the base again, with the adapter as it is now."""
        if not self._is_sharded:
            return self.model if self.args.should_save else None
        whole = None
        with checkpoints.staging_in(Path(self.args.output_dir), self.args) as staging:
            self._save_in(staging / "adapter")
            if self.args.should_save:
                record = RunRecord.read(str(staging / "adapter")) or RunRecord()
                options: dict[str, Any] = {"dtype": record.dtype or "auto", "whole_experts": record.whole_experts}
                if record.quantization:
                    options |= {"quantization_config": record.bitsandbytes, "device_map": {"": "cpu"}}
                with loading_whole():
                    whole = load_pretrained(str(staging / "adapter"), token=self.args.hub_token, **options)
                whole.get_base_model().generation_config = getattr(self.model, "generation_config", None)
        return whole

    def _save_in(self, folder: Path) -> None:
        """Past any override of a user's."""
        with saving_whole(self._trainer):
            Trainer.save_model(self._trainer, str(folder), _internal_call=True)

    @property
    def _is_sharded(self) -> bool:
        return self._trainer.is_fsdp_enabled or bool(Parallel.of(self.model).units)

    def prepare(self, run: Path, checkpoint: str | None) -> None:
        """For a run that is about to take its first step."""
        args = self.args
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
                    self._save_in(staging / "rehearsal")
            except OSError:
                raise
            except Exception as error:
                raise ValueError(
                    f"The model could not be saved as it is, so training has not begun: {error}"
                ) from error
            size = bytes_in(staging)
        trained = [weight for weight in self.model.parameters() if weight.requires_grad]
        state = 0 if self.args.save_only_model else optimizer_bytes(self._trainer.optimizer, self.model, trained)
        if self.args.should_save:
            refuse_full_disk(folder, size + (size + state) * (self.args.save_strategy != "no"), "What this run saves")
        gather(None)

    def rehearse_merging(self, folder: Path) -> None:
        """LoRA always merges. Whether another kind of adapter does is tried."""
        self._refuse_merging(folder)
        if self.model.active_peft_config.peft_type != "LORA" and not self._is_sharded:
            with checkpoints.staging_in(Path(self.args.output_dir), self.args) as staging:
                staging.mkdir(parents=True, exist_ok=True)
                merged_copy(self.model, scratch=staging)

    def _refuse_merging(self, folder: Path) -> None:
        if not isinstance(self.model, PeftModel):
            raise ValueError("Merging needs a model with adapters. This one is whole, so save_model saves all of it.")
        if self._is_sharded and not self.model.active_peft_config.base_model_name_or_path:
            raise ValueError("Merging a sharded model loads its base again, so that has to come from from_pretrained.")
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
            self._outputs.put_in_place(staging, folder, self.is_training)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
            for path in [staging.parent] if existed else [staging.parent, folder]:
                if path.is_dir() and not any(path.iterdir()):
                    path.rmdir()

    def _adapter_usage(self, staging: Path) -> str | None:
        if (config := adapter_config(self.model)) is None:
            return None
        base = getattr(unwrap(self.model), "config", None)
        options = save_base_options(self.model, staging)
        quantisation = getattr(base, "quantization_config", None)
        own_stops = stops.stops_elsewhere_than_its_base(self.model)
        if quantised_stacks(self.model):
            return usage_with_experts(quantisation)
        sees = (traits := read_traits(self.model)).causal and traits.sight is not None
        return adapter_usage(config.task_type, options, quantisation, own_stops, sees) if base else ""

    def _add_files(self, staging: Path, name: str, usage: str | None, is_final: bool) -> None:
        """Only an adapter has a `usage`. A checkpoint is not final: its tokenizer stays that of the run."""
        for file, content in self._processor_files.items():
            if not (staging / file).exists():
                (staging / file).write_bytes(content)
        summary = "" if self.session is None else self.session.summary
        text = card_text(name, self.model, self.args, self._trainer.state, summary, self._trainer.train_dataset, usage)
        record, origin = self.record, vars(self.model).get(LOADED_FROM)
        if self.session is None and origin and usage is None:  # it was trained elsewhere
            record, text = RunRecord.read(origin), card_of_merged(Path(origin, CARD), name) or text
        (staging / CARD).write_text(text, encoding="utf-8")
        if record is not None:
            (record if usage is not None else replace(record, quantization=None)).write(staging)
            if record.stop_token and is_final and usage is None:
                set_eos_token(staging, record.stop_token)

    def _earlier_models(self) -> list[str]:
        return self._outputs.earlier_subfolders(Path(self.args.output_dir))

    @property
    def _weights_file(self) -> str:
        return "adapter_model.safetensors" if adapter_config(self.model) else "model.safetensors"

    @property
    def _trained_on(self) -> Source | None:
        return None if self.session is None else self.session.loader.source

    @contextmanager
    def _as_published(self) -> Iterator[None]:
        """With the template that was trained on, and arguments without secrets."""
        trainer = self._trainer
        with (
            with_saved_template(trainer.processing_class, self._trained_on),
            patched([Patch(trainer, "args", public_copy(self.args))]),
        ):
            yield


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
