"""The flags of `hf-pack train` beside its arguments: what they imply, and which would be left without effect."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from peft import LoraConfig

from hf_pack.arguments import PackingArguments
from hf_pack.core.options import ObjectOrText, PackingOptions, json_object
from hf_pack.core.text import near_spelling
from hf_pack.help import DTYPES, TRAINED_TASKS

LANGUAGE_MODEL, ENCODER = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilbert-base-uncased"
EVALUATIONS = 10  # in a run that may stop early, unless the flags say when
# Flags, and the one without which each would do nothing.
_NEEDS = {
    "eval_dataset_split": "eval_dataset",
    **dict.fromkeys(["dataset_config", "dataset_split", "streaming", "encoding"], "dataset"),
    "stream_buffer_size": "streaming",
    "early_stopping_threshold": "early_stopping_patience",
    **dict.fromkeys(["distillation_temperature", "distillation_hard_share"], "teacher"),
    **dict.fromkeys(["merge", "push_to_hub", "resume_from_checkpoint", "save_dtype"], "do_train"),
    **dict.fromkeys(["eval_dataset", "eval_metrics", "eval_on_start", "held_out"], "do_eval"),
    **dict.fromkeys(["predict_with_generate", "early_stopping_patience", "metric_for_best_model"], "do_eval"),
}
OF_EVALUATION = {"do_eval", *(name for name, needed in _NEEDS.items() if needed == "do_eval")}
_LORA_FLAGS = {"r": "lora_r", "target_modules": "lora_target_modules"} | {
    name: name for name in ("lora_alpha", "lora_dropout")
}
_LORA_STARTS = (True, False, "gaussian", "orthogonal", "pissa", "olora")  # others need data, or differ when loaded


def _flag(default: object, help: str, **more: object) -> Any:
    return field(default=default, metadata={"help": help, **more})


@dataclass
class Flags:
    model_name_or_path: str = _flag(
        LANGUAGE_MODEL, f"A hub name or a folder, of a model or an adapter. For labels: {ENCODER}.", aliases="--model"
    )
    model_revision: str | None = _flag(None, "Its branch, tag or commit on the hub.")
    task: str | None = _flag(None, "What to train. Default: what the model and the data say.", choices=TRAINED_TASKS)
    dataset: list[str] | None = _flag(None, "Files, globs, folders or hub names.")
    dataset_config: str | None = _flag(None, "The configuration of a hub dataset.")
    dataset_split: str = _flag("train", "The split to train on.")
    max_examples: int | None = _flag(None, "Read only so many of each dataset: a seeded sample, or a stream's first.")
    held_out: float | None = _flag(
        None, "Examples to hold out: a count, or a share below 1. 0 does not evaluate. Default: a tenth, at most 500."
    )
    eval_dataset: str | None = _flag(None, "Data to evaluate on, in place of a held-out part.")
    eval_dataset_split: str | None = _flag(None, "Its split. Default: validation, or else test.")
    encoding: str | None = _flag(None, "Of files that are not Unicode, such as cp1252.")
    streaming: bool = _flag(False, "Read the data as a stream. Needs --max_steps.")
    chat_template: str | None = _flag(None, "chatml, or a Jinja file, to use as the chat template.")
    processor_kwargs: ObjectOrText | None = _flag(
        None, 'Settings of the processor, which is saved with them: \'{"size": {"longest_edge": 1024}}\'.'
    )
    lora: bool = _flag(True, "Train LoRA adapters. --no_lora trains all weights.")
    lora_r: int = _flag(16, "Their rank.")
    lora_alpha: int = _flag(32, "Their scale, times the rank.")
    lora_dropout: float = _flag(0.0, "The dropout of their input.")
    lora_target_modules: list[str] | None = _flag(None, "Names of layers, or a pattern. Default: all-linear.")
    lora_config: ObjectOrText | None = _flag(None, "Any other fields of PEFT's LoraConfig: '{\"use_dora\": true}'.")
    load_in_4bit: bool = _flag(False, "QLoRA. Needs the qlora extra.")
    early_stopping_patience: int | None = _flag(
        None, "Stop after so many evaluations in a row that are not the best, and keep the best model."
    )
    early_stopping_threshold: float = _flag(0.0, "By how much an evaluation has to be better to count.")
    merge: bool = _flag(False, "Also save a plain model, in output_dir/merged.")
    save_dtype: str | None = _flag(
        None, "Of a whole or merged model. Default: what keeps all it learned.", choices=DTYPES
    )
    trust_remote_code: bool = _flag(False, "Allow code from the model's repository.")
    ref_model: str | None = _flag(None, "For dpo and ipo. Default: the model as it starts.")
    teacher: str | None = _flag(None, "A model to distil, with the same tokenizer.")

    def __post_init__(self) -> None:
        self.lora_config = json_object(self.lora_config, "lora_config", '{"use_dora": true}')
        self.processor_kwargs = json_object(self.processor_kwargs, "processor_kwargs", '{"do_image_splitting": false}')
        for name in ("max_examples", "early_stopping_patience"):
            if (value := getattr(self, name)) is not None and value < 1:
                raise ValueError(f"--{name} must be at least 1, not {value}.")
        if self.held_out and not (0 < self.held_out < 1 or (self.held_out > 0 and self.held_out % 1 == 0)):
            raise ValueError(f"--held_out is a whole number of examples, or a share below 1, not {self.held_out:g}.")
        if self.held_out and self.eval_dataset:
            raise ValueError("--held_out and --eval_dataset each say what is evaluated. Remove either.")
        if self.model_revision and Path(self.model_name_or_path).exists():
            raise ValueError(f"{self.model_name_or_path} is a folder, which has no revisions. Remove --model_revision.")

    @staticmethod
    def implied(values: Mapping[str, Any], given: Collection[str]) -> dict[str, object]:
        """What other flags are to be, unless they are given too."""
        if values["held_out"] == 0 and not values["eval_dataset"]:
            return {"do_eval": False}
        if not (values["early_stopping_patience"] and values["do_eval"]):
            return {}
        when = values["eval_strategy" if "eval_strategy" in given else "save_strategy"]
        every = values["eval_steps"] or (values["save_steps"] if "save_steps" in given else 1 / EVALUATIONS)
        when = "epoch" if when == "epoch" else "steps"
        implied: dict[str, object] = {"eval_strategy": when, "save_strategy": when, "load_best_model_at_end": True}
        implied |= {"eval_steps": every, "save_steps": every} if when == "steps" else {}
        return implied | {"restore_callback_states_from_checkpoint": True}


def refuse_idle_flags(flags: Flags, args: PackingArguments, is_adapter: bool) -> None:
    if not flags.lora and (flags.load_in_4bit or flags.merge or is_adapter):
        raise ValueError("--load_in_4bit, --merge and an adapter as the model need adapters. Remove --no_lora.")
    defaults = vars(Flags) | vars(PackingOptions)
    values = args._flags | {"resume_from_checkpoint": args.resume_from_checkpoint}
    unevaluated = "--held_out 0" if flags.held_out == 0 and not flags.eval_dataset else "--do_eval false"
    needs = _NEEDS | {name: "predict_with_generate" for name in values if name.startswith("generation_")}
    for name, needed in needs.items():
        if values.get(name) not in (None, False, defaults.get(name)) and not values[needed]:
            without = {"do_train": "with --do_train false", "do_eval": f"with {unevaluated}"}
            raise ValueError(f"--{name} does nothing {without.get(needed, f'without --{needed}')}. Remove either.")
    if args.do_eval and (not values["do_eval"] or unevaluated == "--held_out 0"):  # the stock arguments turn it on
        raise ValueError(f"--eval_strategy and --eval_steps do nothing with {unevaluated}. Remove either.")
    if not (args.do_train or args.do_eval):
        raise ValueError(f"With --do_train false and {unevaluated} there is nothing to do. Remove either.")
    if args.do_predict:
        raise ValueError("--do_predict does nothing here. After training, run hf-pack predict.")
    if flags.early_stopping_patience and not (args.load_best_model_at_end and args.eval_strategy != "no"):
        raise ValueError("Early stopping needs evaluations and checkpoints. Remove the flags that turn those off.")
    if flags.save_dtype and flags.lora and not flags.merge:
        raise ValueError("--save_dtype is for a whole model, and an adapter is saved in float32. Add --merge.")


def adapters_of(flags: Flags, is_adapter: bool) -> LoraConfig | None:
    """None if the model has its adapter already, or is to have none."""
    changed = [name for name, value in vars(flags).items() if "lora_" in name and value != getattr(Flags, name)]
    if is_adapter and changed:
        raise ValueError(
            f"{flags.model_name_or_path} is an adapter, which keeps its shape. Remove --{changed[0]}, "
            "or train on its merged model."
        )
    if changed and not flags.lora:
        raise ValueError(f"--{changed[0]} does nothing with --no_lora. Remove either.")
    if is_adapter or not flags.lora:
        return None
    others = flags.lora_config if isinstance(flags.lora_config, dict) else {}
    known = [option.name for option in fields(LoraConfig)]
    for name in others:
        if name not in known:
            hint = f" Did you mean {near}?" if (near := near_spelling(str(name), known)) else ""
            raise ValueError(f"--lora_config has {name!r}, which is no field of PEFT's LoraConfig.{hint}")
        if _LORA_FLAGS.get(name) in changed:
            raise ValueError(f"--lora_config has {name!r}, and --{_LORA_FLAGS[name]} sets that too. Remove either.")
    if (start := others.get("init_lora_weights", True)) not in _LORA_STARTS:
        offered = ", ".join(str(name).lower() for name in _LORA_STARTS)
        raise ValueError(f"init_lora_weights={start!r} needs a script of your own. Choose from {offered}.")
    settings = {name: getattr(flags, flag) for name, flag in _LORA_FLAGS.items()}
    return LoraConfig(**settings | {"target_modules": _targets(flags.lora_target_modules or ["all-linear"])} | others)


def _targets(given: list[str]) -> str | list[str]:
    if len(given) == 1 and re.search(r"[*|(\\^]", given[0]):
        return given[0]
    names = re.findall(r"[^\s,\[\]'\"]+", " ".join(given))
    if "all-linear" in names and len(names) > 1:
        raise ValueError("--lora_target_modules takes all-linear alone, or the names of layers. Keep either.")
    return names[0] if names == ["all-linear"] else names
