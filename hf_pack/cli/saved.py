"""A saved model, loaded and given its data as in the run that saved it."""

import os
import re
import shutil
from argparse import Namespace
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import yaml
from transformers import PrinterCallback, ProcessorMixin

from hf_pack.arguments import PackingArguments
from hf_pack.core.machine import has_bf16
from hf_pack.core.progress import progress
from hf_pack.data.images import holds_images
from hf_pack.data.records import Data
from hf_pack.data.shapes import Columns, normal_name
from hf_pack.finetuning import Model
from hf_pack.model.loading import (
    Stored,
    load_pretrained,
    load_processor,
    load_tokenizer,
    refuse_new_weights,
    sight_in,
    weight_options,
)
from hf_pack.trainer import PackingTrainer
from hf_pack.trainer.earlier import MERGED, RESUMED_CONFIG, RUN_CONFIG, set_aside, weights_in
from hf_pack.trainer.record import COLUMNS, INHERITED, OF_READING, OF_SCORING, RunRecord, digest_of
from hf_pack.training.checkpoints import by_age

_PRECISIONS = {"float32": "no", "bfloat16": "bf16", "float16": "fp16"}
_INPUT_COLUMNS = frozenset(COLUMNS) - {"label_column", "completion_column", "image_column"}


class Saved:
    """An adapter, a checkpoint or a whole model, and what is known of its run. A command's `flags` overrule that.

    Attributes:
        config: The run's resolved config, which alone has its paths. Empty if that is not at hand.
        dtype: What the weights are loaded in.
        precision: What is computed in, as `mixed_precision`.
    """

    def __init__(self, flags: Namespace) -> None:
        self.name, self.flags = flags.model, flags
        _refuse_missing(self.name)
        with progress("Reading the tokenizer"):
            self.stored = Stored.of(self.name, flags.trust_remote_code)
            record = RunRecord.read(self.name)
            self.tokenizer = load_tokenizer(self.name, flags.trust_remote_code)
        self.config_file = _config_of(Path(self.name), record)
        self.config: dict[str, Any] = (self.config_file and yaml.safe_load(self.config_file.read_bytes())) or {}
        self.record = record or _record_from(self.config, is_adapter=self.stored.adapter is not None)
        self.record.refuse_another_base(self.name, self.stored)
        self.processor: ProcessorMixin | None = None
        self._settle_the_reader(self.record.images)
        kind = torch.accelerator.current_accelerator(check_available=True)
        self.device = torch.device("cpu")
        if kind is not None and not flags.use_cpu:
            self.device = torch.device(kind.type, int(os.environ.get("LOCAL_RANK", 0)))
        self.dtype, self.precision = self._precision(getattr(flags, "dtype", None))

    def expect(self, datasets: Iterable[Data]) -> None:
        """Before the model is loaded: it needs its tower if these have images."""
        named = Columns(
            images=self.options(["image_column"]).get("image_column"),
            unused=tuple(self.options(["unused_columns"]).get("unused_columns", ())),
        )
        if self.processor is None and sight_in(self.stored.config):
            self._settle_the_reader(any(holds_images(dataset, named) for dataset in datasets))

    def _settle_the_reader(self, sees: bool) -> None:
        if sees:
            self.processor = load_processor(self.name, self.flags.trust_remote_code)
            self.processor.tokenizer.chat_template = self.tokenizer.chat_template
            self.tokenizer = self.processor.tokenizer
        if self.record.eos_token and self.flags.command != "merge":
            self.tokenizer.eos_token = self.record.eos_token

    def _precision(self, asked: str | None) -> tuple[str, str]:
        """The run's, on its kind of device, and else what is usual on this one."""
        record = self.record
        usual = "float32" if self.device.type == "cpu" else "bfloat16" if has_bf16() else "float16"
        runs_here = record.device == self.device.type and not (record.precision == "bf16" and usual == "float16")
        if asked is None and runs_here and record.dtype and record.precision:
            return record.dtype, record.precision
        return asked or usual, _PRECISIONS[asked or usual]

    def options(self, names: Collection[str], columns: Collection[str] | None = None) -> dict[str, Any]:
        """The run's values of those arguments, unless the flags have others.

        If the data has other `columns` than the run named, they are recognised by their names.
        """
        given = {name: value for name in names if (value := getattr(self.flags, name, None)) is not None}
        replaced = set() if _INPUT_COLUMNS.isdisjoint(given) else set(_INPUT_COLUMNS)
        if "generation_max_new_tokens" in given:
            replaced.add("generation_max_length")
        options = {name: value for name, value in self.record.options.items() if name in set(names) - replaced}
        for name in set(COLUMNS) & set(options) if columns is not None else ():
            if set(map(normal_name, columns or ())).isdisjoint(map(normal_name, options[name].split(","))):
                del options[name]
        return options | given

    def load(self) -> Model:
        options = weight_options(
            self.device, self.dtype, getattr(self.flags, "load_in_4bit", False), self.processor is not None
        )
        if self.stored.adapter is not None and self.record.quantization:
            options |= {"device_map": {"": self.device}, "quantization_config": self.record.bitsandbytes}
            options["whole_experts"] = self.record.whole_experts
        return self._load(self.name, None, options)

    def hand_config_to(self, folder: Path) -> None:
        """So that a model made from this one knows what the run held out and compared with."""
        if self.config_file and self.record.config and _config_of(folder, self.record) is None:
            set_aside(folder, folder.glob(RUN_CONFIG))
            shutil.copyfile(self.config_file, folder / RUN_CONFIG)

    def load_other(self, name: str, task: str | None, revision: str | None) -> Model:
        """A reference or a teacher."""
        options = weight_options(
            self.device, self.dtype, bool(self.config.get("load_in_4bit")), self.processor is not None
        )
        return self._load(name, task, options | {"revision": revision, "whole_experts": self.record.whole_experts})

    def _load(self, name: str, task: str | None, options: Mapping[str, Any]) -> Model:
        model = load_pretrained(name, task, self.flags.trust_remote_code, sees=self.processor is not None, **options)
        refuse_new_weights(model, name)
        return model

    @contextmanager
    def trainer(self, model: Model, options: Mapping[str, Any], **given: Any) -> Iterator[PackingTrainer]:
        """One that prints no logs, and leaves no files."""
        on_cpu = self.device.type == "cpu"
        machine: dict[str, Any] = {"use_cpu": on_cpu, "dataloader_pin_memory": not on_cpu, "report_to": "none"}
        machine |= {name: self.precision == name for name in ("bf16", "fp16")}
        with TemporaryDirectory() as folder:
            machine["fetch_image_urls"] = getattr(self.flags, "fetch_image_urls", False)
            args = PackingArguments(folder, **machine | dict(options))
            args._n_gpu = min(args.n_gpu, 1)
            trainer = PackingTrainer(model, args, processing_class=self.processor or self.tokenizer, **given)
            trainer.remove_callback(PrinterCallback)
            yield trainer


def _refuse_missing(name: str) -> None:
    folder = Path(name)
    if folder.is_dir() and not weights_in(folder):
        last = f"Its last checkpoint is {found[0]}, which works too" if (found := by_age(folder)) else ""
        raise FileNotFoundError(f"{name} holds no saved model. {last or 'Pass the output_dir of a run'}.")
    is_on_hub = re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not folder.parent.exists()
    if not (folder.is_dir() or is_on_hub):
        raise FileNotFoundError(f"{name} is no folder. Pass the output_dir of a run, or a hub name with its owner.")


def _config_of(folder: Path, record: RunRecord | None) -> Path | None:
    """A checkpoint and a merged model have it in the folder above."""
    is_inside = record is not None or re.fullmatch(rf"checkpoint-\d+|{MERGED}", folder.resolve().name)
    places = [folder, folder.resolve().parent] if is_inside else [folder]
    for file in (place / name for place in places for name in (RUN_CONFIG, RESUMED_CONFIG)):
        if (
            folder.is_dir()
            and file.is_file()
            and (record is None or record.config == digest_of(file.read_text("utf-8")))
        ):
            return file
    return None


def _record_from(config: Mapping[str, Any], is_adapter: bool) -> RunRecord:
    """Releases before 0.4.0 saved none, but the config of a command says most of it."""
    names = (*OF_READING, *OF_SCORING, *INHERITED)
    record = RunRecord({name: config[name] for name in names if config.get(name) is not None})
    if is_adapter and config.get("load_in_4bit"):
        record.dtype = "bfloat16" if config.get("bf16") else "float16" if config.get("fp16") else "float32"
        record.quantization = weight_options(torch.device("cpu"), record.dtype, True)["quantization_config"].to_dict()
    return record
