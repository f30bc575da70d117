"""The part of `PackingTrainer` that writes models and checkpoints. Each override says why it exists."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from peft import PeftModel
from torch import nn
from transformers import Trainer

from hf_pack.data.source import Source
from hf_pack.engine import checkpoints, resume
from hf_pack.engine.session import Session
from hf_pack.model.inventory import is_sharded
from hf_pack.model.merging import merged_copy
from hf_pack.model.patches import Patch, patched
from hf_pack.saving.card import may_write_card, write_card
from hf_pack.saving.companions import copy_processor, save_stop_tokens, with_saved_template
from hf_pack.saving.leftovers import set_aside_the_other_kind


class SavingTrainer(Trainer):
    _session: Session | None

    def save_merged_model(self, output_dir: str | os.PathLike[str]) -> None:
        """Saves the model with its adapters merged in, for plain transformers to load. Training can go on."""
        if not isinstance(self.model, PeftModel) or is_sharded(self.model):
            raise ValueError("Merging needs an unsharded model with adapters. Use save_model, and PEFT to merge later.")
        if self.args.should_save:
            folder, merged = Path(output_dir), merged_copy(self.model)
            set_aside_the_other_kind(folder, self.model, saving_adapter=False)
            with (
                self._described(folder, adapter=False),
                with_saved_template(self.processing_class, self._trained_on),
            ):
                merged.save_pretrained(folder)
                if self.processing_class is not None:
                    self.processing_class.save_pretrained(folder)
            copy_processor(self.model, folder)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Adds a model card."""
        folder = Path(self.args.output_dir if output_dir is None else output_dir)
        with nullcontext() if _internal_call else self._described(folder, isinstance(self.model, PeftModel)):
            super().save_model(output_dir, _internal_call)

    def _save(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        """With the chat template as training used it, the stop tokens and the processor."""
        folder = Path(output_dir or self.args.output_dir)
        adapter = isinstance(self.model, PeftModel) or getattr(self.model, "_hf_peft_config_loaded", False)
        if self.args.should_save:
            set_aside_the_other_kind(folder, self.model, adapter)
        with with_saved_template(self.processing_class, self._trained_on):
            super()._save(output_dir, *args, **kwargs)
        if self.args.should_save:
            copy_processor(self.model, folder)
        if self.args.should_save and adapter:
            save_stop_tokens(self.model, folder)

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        """Adds what decides the packs, and makes the checkpoint appear whole."""
        args, state, folder = self.args, self.state, Path(self._get_output_dir(trial=trial))
        name = f"checkpoint-{state.global_step}"
        with checkpoints.staged(folder, name, args) as staging:
            elsewhere = {"_get_output_dir": lambda trial: str(staging), "_push_from_checkpoint": lambda _: None}
            with patched(Patch(self, *item) for item in elsewhere.items()):
                super()._save_checkpoint(model, trial)
            best = f"checkpoint-{state.best_global_step}"  # if this run did not write it, it is an earlier attempt's
            if best == name or (best == Path(state.best_model_checkpoint or "").name and (folder / best).is_dir()):
                state.best_model_checkpoint = os.path.join(self._get_output_dir(trial=trial), best)
            if args.should_save:
                state.save_to_json(str(staging / name / "trainer_state.json"))
                self._save_packing(staging / name)
        if args.push_to_hub:
            self._push_from_checkpoint(str(folder / name))
        if args.should_save:
            checkpoints.rotate(folder, args.save_total_limit, state.best_model_checkpoint)

    def _init_training_state(self, max_steps: int, per_epoch: int, epochs: int, *args: Any) -> tuple[int, int]:
        """Resumed at its last step, in the middle of an epoch, the stock loop would take one more."""
        done = super()._init_training_state(max_steps, per_epoch, epochs, *args)
        return (epochs, 0) if self.state.global_step >= max_steps else done

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """Takes an optimizer of release 0.1.0 too, and says what differs from the checkpoint's run."""
        optimizer: Any = getattr(self.optimizer, "optimizer", self.optimizer)
        excludes = any(getattr(own, "exclude_modules", None) for own in getattr(self.model, "peft_config", {}).values())
        asked = resume.learning_rates(optimizer)
        with optimizer.register_load_state_dict_pre_hook(resume.without_idle_parameters) if excludes else nullcontext():
            super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint:
            resume.warn_of_other_settings(Path(checkpoint), self.model, asked, resume.learning_rates(optimizer))

    @contextmanager
    def _described(self, folder: Path, adapter: bool) -> Iterator[None]:
        allowed = self.args.should_save and not self.args.push_to_hub and may_write_card(folder)
        yield
        if allowed and self._session is not None and folder.is_dir():
            write_card(folder, self.model, self.args, self.state, self._session.summary, self.train_dataset, adapter)

    @property
    def _trained_on(self) -> Source | None:
        return None if self._session is None else self._session.loader.source

    def _save_packing(self, checkpoint: Path) -> None:
        raise NotImplementedError
