"""The steps of `hf-pack train` and of `examples/finetune.py`.

A `Job` reads the flags, the tokenizer and the data, decides the task, and refuses what would be left without effect,
all before a model loads.
"""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias

import torch
from accelerate.utils import parse_flag_from_env
from peft import PeftModel
from transformers import EarlyStoppingCallback, PreTrainedModel, set_seed

from hf_pack import flags as command_line
from hf_pack.arguments import HELD_OUT_DIGEST, PackingArguments
from hf_pack.compat.arguments import hub_options
from hf_pack.core.progress import progress
from hf_pack.data.holding_out import digest_of_records
from hf_pack.data.images import holds_images
from hf_pack.data.options import named_columns
from hf_pack.data.records import Record
from hf_pack.evaluation.metrics import usual_metrics
from hf_pack.finetuning import data, report, tasks
from hf_pack.finetuning.options import ENCODER, OF_EVALUATION, Flags, adapters_of, refuse_idle_flags
from hf_pack.model.inspection import looks_ahead, read_traits
from hf_pack.model.loading import (
    Stored,
    load_pretrained,
    load_processor,
    load_tokenizer,
    refuse_new_weights,
    sight_in,
    weight_options,
)
from hf_pack.model.merging import round_weights
from hf_pack.model.parallel import Parallel
from hf_pack.scripts import weights_dtype
from hf_pack.trainer import PackingTrainer
from hf_pack.trainer.earlier import MERGED
from hf_pack.trainer.record import RunRecord
from hf_pack.training import checkpoints

__all__ = ["Job"]

Model: TypeAlias = PreTrainedModel | PeftModel
_DEFAULTS = {"output_dir": "outputs/finetune", "per_device_train_batch_size": 2, "num_train_epochs": 1}
_DEFAULTS_FOR_LABELS = {"per_device_train_batch_size": 8, "num_train_epochs": 3}  # an example is only one target
_OF_IMAGES = ("processor_kwargs", "vision_tower", "fetch_image_urls")


def main(words: Sequence[str]) -> None:
    job = Job(words, "hf-pack train")
    trainer = PackingTrainer(
        job.load_model(),
        job.args,
        train_dataset=job.train_dataset,
        eval_dataset=job.eval_dataset,
        processing_class=job.tokenizer,
        peft_config=job.adapters,
        ref_model=job.load_reference(),
        teacher=job.load_teacher(),
    )
    job.run(trainer)


class Job:
    """What the flags ask for: `args`, `tokenizer`, `train_dataset`, `eval_dataset` and `adapters`.

    For data with images, `tokenizer` is the processor.
    """

    def __init__(self, words: Sequence[str] | None = None, program: str | None = None) -> None:
        """`words` stand in for the command line."""
        defaults = _DEFAULTS | {"do_train": True, "do_eval": True}
        self.flags, self.args = flags, args = command_line.parse(Flags, PackingArguments, defaults, words, program)
        if flags.model_revision:
            args.model_init_kwargs = {"revision": flags.model_revision}
        with progress("Reading the data and the tokenizer", quiet=args.disable_tqdm):
            if "model_name_or_path" not in args._given and self._suits_an_encoder():
                flags.model_name_or_path = ENCODER
            stored = Stored.of(flags.model_name_or_path, flags.trust_remote_code, **hub_options(args))
            if stored.adapter is not None and (record := RunRecord.read(flags.model_name_or_path, **hub_options(args))):
                record.refuse_another_base(flags.model_name_or_path, stored)
            refuse_idle_flags(flags, args, stored.adapter is not None)
            self.adapters = adapters_of(flags, stored.adapter is not None)
            self._checkpoint = checkpoints.to_resume(args.resume_from_checkpoint, args.output_dir)
            self.tokenizer = load_tokenizer(flags.model_name_or_path, flags.trust_remote_code, **hub_options(args))
            if flags.chat_template:
                self.tokenizer.chat_template = data.chat_template(flags.chat_template, self.tokenizer)
            datasets = data.read_datasets(flags, self.tokenizer)
            self._settle_the_task(stored, datasets)
            self.train_dataset, self.eval_dataset = data.divide(datasets, flags, args, self.tokenizer)
            self._settle_the_images(stored)
        if args.do_eval and self.eval_dataset is None:
            data.go_on_without_evaluation(args, bool(args._given & OF_EVALUATION))
        elif args.do_eval and not flags.eval_dataset:
            setattr(args, HELD_OUT_DIGEST, digest_of_records(data.listed(self.eval_dataset)))
        if not flags.dataset and args.overlong == "auto":  # so that the sample data runs on any model
            args.overlong = "truncate"
        args.preference_dropout |= self._has_pairs and flags.lora_dropout > 0

    def load_model(self) -> Model:
        set_seed(self.args.seed)  # for a new head
        name, head = self.flags.model_name_or_path, self._head
        sharded = bool(self.args.fsdp) or parse_flag_from_env("ACCELERATE_USE_FSDP")
        options = hub_options(self.args) | head.options
        model = self._load(name, head.task, self.flags.lora, trainable=True, sharded=sharded, **options)
        if head.task == "causal" and looks_ahead(model):  # it would see each token that it predicts
            raise ValueError(tasks.NOT_A_GENERATOR.format(name, "reads its text in both directions"))
        config = model.config.get_text_config()
        if head.task == "sequence" and config.pad_token_id is None:  # or it could score only one text at a time
            config.pad_token_id = getattr(self.tokenizer, "tokenizer", self.tokenizer).pad_token_id
        if self.args.do_eval and not self._has_pairs:
            usual = usual_metrics(read_traits(model))
            self.args.eval_metrics = list(dict.fromkeys([*usual, *(self.args.eval_metrics or ())])) or None
        return model

    def load_reference(self) -> Model | None:
        """None unless `--ref_model` names one."""
        return self._load_other(self.flags.ref_model, "causal")

    def load_teacher(self) -> Model | None:
        """None unless `--teacher` names one."""
        return self._load_other(self.flags.teacher, self._head.task)

    def run(self, trainer: PackingTrainer) -> None:
        """Evaluates, trains, evaluates again, saves, and says how it went."""
        flags, args, say = self.flags, self.args, trainer.accelerator.print
        if flags.teacher and getattr(trainer._setup.objective, "teacher", None) is None:
            raise ValueError("--teacher needs teacher=job.load_teacher() among the trainer's arguments.")
        if not args.do_train:
            for name, text in report.figures(trainer.evaluate(), datasets=trainer.eval_dataset):
                say(f"Held-out {name}: {text}.")
            return
        beginning = self._prepare(trainer)
        command_line.save(flags, args)
        trainer.train(self._checkpoint)
        dtype = getattr(torch, flags.save_dtype or "float32")
        try:
            if flags.save_dtype and not flags.lora:  # the last figures are to be those of what is saved
                round_weights(trainer.model, dtype, torch.Tensor.copy_)
            metrics = trainer.evaluate() if args.do_eval else {}
            sample = report.sample_of(trainer) if args.do_eval else None
        except KeyboardInterrupt:
            later = " hf-pack merge merges it." if flags.merge else ""
            raise KeyboardInterrupt(
                f"stopped in the last evaluation. The model is in {args.output_dir}.{later}"
            ) from None
        finally:  # whatever ends that, the training is not lost
            if flags.save_dtype and not flags.lora:
                round_weights(trainer.model, dtype)
            trainer.save_model(_internal_call=True)  # which pushes nothing yet
        if flags.merge:
            trainer.save_merged_model(Path(args.output_dir, MERGED), dtype if flags.save_dtype else None)
        if args.push_to_hub:
            trainer.push_to_hub()
        say("\n" + report.closing_words(trainer, metrics, (beginning.sample, sample), flags.merge).lstrip())

    def _prepare(self, trainer: PackingTrainer) -> report.Beginning:
        flags, beginning = self.flags, report.Beginning(trainer)
        if flags.merge:
            trainer._saver.rehearse_merging(Path(self.args.output_dir, MERGED))
        if flags.save_dtype and (trainer.is_fsdp_enabled or not Parallel.of(trainer.model).can_retry):
            raise ValueError("--save_dtype needs an unsharded model. Remove it, and give it to hf-pack merge later.")
        if self.args.do_eval:
            trainer.callback_handler.callbacks.insert(0, beginning)  # before the bar of the updates starts its clock
        if flags.early_stopping_patience:
            trainer.add_callback(EarlyStoppingCallback(flags.early_stopping_patience, flags.early_stopping_threshold))
        return beginning

    def _suits_an_encoder(self) -> bool:
        if self.flags.task is not None:
            return self.flags.task not in ("causal", "seq2seq")
        with suppress(ValueError):  # reading the data will say what is wrong
            first = next(iter(data.read_datasets(self.flags, None).values()))
            return tasks.has_labels(next(iter(first), {}), self.args)
        return False

    def _settle_the_task(self, stored: Stored, datasets: data.Datasets) -> None:
        flags, args = self.flags, self.args
        firsts: list[Record] = [next(iter(dataset), {}) for dataset in datasets.values()]
        task = tasks.choose_task(flags.task, flags.model_name_or_path, stored, firsts, args)
        self._has_pairs = tasks.trains_on_pairs(firsts[0], args)
        known: dict[str, int] = {}
        if flags.teacher:
            where = {"trust_remote_code": flags.trust_remote_code, "token": args.hub_token}
            if not self.tokenizer.get_vocab().items() <= load_tokenizer(flags.teacher, **where).get_vocab().items():
                raise ValueError(f"{flags.teacher} has another tokenizer than the student. Choose one of its family.")
            known = Stored.of(flags.teacher, **where).config.label2id or {}
        self._head = tasks.head_for(task, stored, list(datasets.values()), args, known)
        if task in tasks.OF_LABELS:
            command_line.change_defaults(args, _DEFAULTS_FOR_LABELS)

    def _settle_the_images(self, stored: Stored) -> None:
        flags, args = self.flags, self.args
        datasets = [*data.listed(self.train_dataset), *data.listed(self.eval_dataset)]
        self._sees = bool(sight_in(stored.config)) and any(holds_images(one, named_columns(args)) for one in datasets)
        if not self._sees:
            if idle := [name for name in _OF_IMAGES if args._flags.get(name) not in (None, False)]:
                raise ValueError(f"--{idle[0]} does nothing without images and a model that sees them. Remove it.")
            return
        template = self.tokenizer.chat_template
        self.tokenizer = load_processor(
            flags.model_name_or_path, flags.trust_remote_code, flags.processor_kwargs, **hub_options(args)
        )
        if flags.chat_template:
            self.tokenizer.chat_template = self.tokenizer.tokenizer.chat_template = template
        usual: dict[str, object] = {} if flags.lora else {"vision_tower": "frozen"}
        command_line.change_defaults(args, usual | ({} if args.device.type == "cpu" else {"dataloader_num_workers": 2}))

    def _load_other(self, name: str | None, task: str) -> Model | None:
        if name is None:
            return None
        model = self._load(name, task, True, token=self.args.hub_token)
        refuse_new_weights(model, name)
        return model

    def _load(self, name: str, task: str, frozen: bool, **options: Any) -> Model:
        weights = weight_options(
            self.args.device, weights_dtype(self.args, frozen), self.flags.load_in_4bit, self._sees
        )
        if self._checkpoint and self.flags.load_in_4bit:  # a run goes on with the experts that it began with
            weights["whole_experts"] = (RunRecord.read(str(self._checkpoint)) or RunRecord()).whole_experts
        return load_pretrained(name, task, self.flags.trust_remote_code, sees=self._sees, **weights, **options)
