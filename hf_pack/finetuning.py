"""The steps of `hf-pack train` and of `examples/finetune.py`."""

import ast
import random
import sysconfig
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from peft import LoraConfig, PeftConfig
from transformers import AutoConfig, BitsAndBytesConfig, set_seed

from hf_pack import flags as command_line
from hf_pack.arguments import PackingArguments
from hf_pack.data.causal import single_ids
from hf_pack.data.chat.template import Template
from hf_pack.data.pairs import holds_pairs
from hf_pack.data.preparation import Preparation
from hf_pack.engine import checkpoints
from hf_pack.engine.setup import chat_options, named_columns
from hf_pack.io.files import load_examples
from hf_pack.model.auto import base_of, load_pretrained, load_tokenizer
from hf_pack.model.inspection import read_traits
from hf_pack.model.stop_rows import start_from_eos
from hf_pack.objectives.usual import schema_for
from hf_pack.scripts import held_out, load_held_out, weights_dtype
from hf_pack.trainer import PackingTrainer

__all__ = ["Job"]

DOCSTRING_EXAMPLES = 220
LEARNING_RATES = {"sft": (3e-4, 2e-5), "pairs": (2e-5, 1e-6), "reward": (1e-4, 1e-5)}  # with adapters, and without
_SHOWN = {"loss": "loss", "rewards/accuracies": "reward accuracy", "exact_match": "exact match"}


@dataclass
class Flags:
    model_name_or_path: str = field(
        default="HuggingFaceTB/SmolLM2-135M-Instruct", metadata={"help": "A model, or an adapter to train on."}
    )
    dataset: list[str] | None = field(default=None, metadata={"help": "Files, globs, folders or hub names."})
    dataset_config: str | None = field(default=None, metadata={"help": "The configuration of a hub dataset."})
    dataset_split: str = "train"
    eval_dataset: str | None = field(default=None, metadata={"help": "Default: a tenth of the data, at most 500."})
    eval_dataset_split: str | None = field(default=None, metadata={"help": "Default: validation, or else test."})
    streaming: bool = field(default=False, metadata={"help": "Read the data as a stream. Needs --max_steps."})
    chat_template: str | None = field(default=None, metadata={"help": "A Jinja file to use as the chat template."})
    lora: bool = field(default=True, metadata={"help": "--no_lora trains all weights."})
    lora_r: int = 16
    lora_alpha: int = 32
    lora_dropout: float = 0.0
    lora_target_modules: list[str] | None = field(default=None, metadata={"help": "Default: all linear layers."})
    load_in_4bit: bool = field(default=False, metadata={"help": "QLoRA. Needs the qlora extra."})
    merge: bool = field(default=False, metadata={"help": "Also save a plain model, in output_dir/merged."})
    trust_remote_code: bool = False
    ref_model: str | None = field(default=None, metadata={"help": "For dpo and ipo. Default: the model as it starts."})


class Job:
    """What the flags ask for: `args`, `tokenizer`, `train_dataset`, `eval_dataset` and `adapters`."""

    def __init__(self, words: Sequence[str] | None = None, program: str | None = None) -> None:
        """`words` stand in for the command line."""
        defaults = {
            "output_dir": "outputs/finetune",
            "per_device_train_batch_size": 2,
            "num_train_epochs": 1,
            "learning_rate": None,
        }
        self.flags, self.args = flags, args = command_line.parse(Flags, PackingArguments, defaults, words, program)
        self._base = base_of(flags.model_name_or_path)
        if not flags.lora and (flags.load_in_4bit or flags.merge or self._base):
            raise ValueError("--load_in_4bit, --merge and an adapter as the model need adapters. Remove --no_lora.")
        self.adapters = self._adapters()
        self._checkpoint = checkpoints.to_resume(args.resume_from_checkpoint, args.output_dir)
        self.tokenizer = load_tokenizer(flags.model_name_or_path, flags.trust_remote_code)
        self.train_dataset, self.eval_dataset = self._data()
        self._warn_of_idle_flags()
        self._check_the_best_metric()
        first = next(iter(self.train_dataset.values())) if isinstance(self.train_dataset, dict) else self.train_dataset
        pairs = args.objective != "auto" or holds_pairs(next(iter(first), {}), named_columns(args))
        config = AutoConfig.from_pretrained(
            self._base or flags.model_name_or_path, trust_remote_code=flags.trust_remote_code
        )
        scores = "ForSequenceClassification" in str(config.architectures) or self.tokenizer.cls_token_id is not None
        scores |= bool(self._base) and PeftConfig.from_pretrained(flags.model_name_or_path).task_type == "SEQ_CLS"
        self._kind = (
            "reward"
            if args.objective == "reward" or (pairs and args.objective == "auto" and scores)
            else "pairs"
            if pairs
            else "sft"
        )
        if args.learning_rate is None:
            args.learning_rate = LEARNING_RATES[self._kind][not flags.lora]
        args.preference_dropout |= pairs and flags.lora_dropout > 0
        self._trained_stops: dict[str, bool] = {}  # and whether the tokenizer lacked each
        if flags.chat_template:
            self._adopt_template(Path(flags.chat_template).read_text(encoding="utf-8-sig"))

    def load_model(self) -> Any:
        set_seed(self.args.seed)  # for a new head
        if self._kind != "reward":
            model = self._load(self.flags.model_name_or_path, "generates", self.flags.lora, trainable=True)
            if self._trained_stops and self._replies_use_the_template(model):
                self._start_stop_tokens(model)
            return model
        model = self._load(self.flags.model_name_or_path, "sequence", self.flags.lora, trainable=True, num_labels=1)
        config = model.config.get_text_config()
        if config.pad_token_id is None:  # without one, the saved model could score only one text at a time
            config.pad_token_id = self.tokenizer.pad_token_id
        return model

    def load_reference(self) -> Any:
        """None unless `--ref_model` names one."""
        return self.flags.ref_model and self._load(self.flags.ref_model, "causal", frozen=True)

    def run(self, trainer: PackingTrainer) -> None:
        """Evaluates, trains, evaluates again and saves."""
        command_line.save(self.flags, self.args)
        before = trainer.evaluate()
        trainer.train(self._checkpoint)
        after = trainer.evaluate()
        trainer.save_model()
        merged = Path(self.args.output_dir, "merged")
        if self.flags.merge:
            trainer.save_merged_model(merged)
        elif merged.is_dir():
            warnings.warn(f"{merged} is from an earlier run. Pass --merge to replace it.", stacklevel=2)
        for ending, name in _SHOWN.items():
            keys = [key for key in after if key.endswith(f"_{ending}") and not key.endswith("_nll_loss")]
            first, last = (", ".join(f"{own[key]:.3f}" for key in keys) for own in (before, after))
            if keys:
                trainer.accelerator.print(f"Held-out {name}: {first} before, {last} after.")
        trainer.accelerator.print(f"Saved in {self.args.output_dir}.")

    def _adapters(self) -> LoraConfig | None:
        flags = self.flags
        sizes = {"r": flags.lora_r, "lora_alpha": flags.lora_alpha, "lora_dropout": flags.lora_dropout}
        names = [name for given in flags.lora_target_modules or ["all-linear"] for name in given.split(",") if name]
        if "all-linear" in names and len(names) > 1:
            raise ValueError("--lora_target_modules takes all-linear alone, or the names of layers. Keep either.")
        changed = [
            name for name in vars(flags) if name.startswith("lora_") and getattr(flags, name) != getattr(Flags, name)
        ]
        if self._base and changed:
            raise ValueError(
                f"{flags.model_name_or_path} is an adapter, which keeps its shape. Remove --{changed[0]}, "
                "or train on its merged model."
            )
        if changed and not flags.lora:
            warnings.warn(f"--{changed[0]} does nothing with --no_lora.", stacklevel=2)
        new = flags.lora and not self._base
        return LoraConfig(**sizes, target_modules=names[0] if names == ["all-linear"] else names) if new else None

    def _warn_of_idle_flags(self) -> None:
        flags, args = self.flags, self.args
        needs = {"eval_dataset_split": "eval_dataset", "dataset_config": "dataset"}
        needs |= {name: "predict_with_generate" for name in vars(args) if name.startswith("generation_")}
        given = vars(args) | vars(flags)
        for name, needed in needs.items():
            if given[name] and not given[needed]:
                warnings.warn(f"--{name} does nothing without --{needed}.", stacklevel=2)
        if args.do_predict:
            warnings.warn("--do_predict does nothing here. In a script, call trainer.save_predictions.", stacklevel=2)

    def _check_the_best_metric(self) -> None:
        metric, names = self.args.metric_for_best_model, self.eval_dataset
        if metric and isinstance(names, dict) and not metric.removeprefix("eval_").startswith(tuple(names)):
            raise ValueError(
                f"Each dataset has metrics of its own, so there is no {metric!r} to choose the best model by. Pass "
                f"--metric_for_best_model {next(iter(names))}_{metric.removeprefix('eval_')}, or one --eval_dataset."
            )

    def _adopt_template(self, template: str) -> None:
        """A base model has not learned the template's stop tokens, or lacks them. So their rows are trained too."""
        tokenizer, args = self.tokenizer, self.args
        tokenizer.chat_template = template
        stops = Template(tokenizer, template, args.chat_template_kwargs or {}).stops.every
        new = [token for token in stops if token != tokenizer.eos_token]
        of_the_first_release = self._checkpoint and not Path(self._checkpoint, checkpoints.MANIFEST).exists()
        if new and not (self._base or of_the_first_release or args.freeze_embeddings or self._kind != "sft"):
            self._trained_stops = {token: token not in single_ids(tokenizer, new) for token in new}
            tokenizer.add_tokens([token for token in new if self._trained_stops[token]], special_tokens=True)
            args.add_tokens = list(dict.fromkeys([*(args.add_tokens or ()), *new]))

    def _replies_use_the_template(self, model: Any) -> bool:
        """If none does, its stop tokens are never taught, and do not stop generation."""
        traits, args, several = read_traits(model), self.args, isinstance(self.train_dataset, dict)
        preparation = Preparation(
            schema_for(traits),
            self.tokenizer,
            named_columns(args),
            pair_format=args.pair_format,
            chat=chat_options(args, self.tokenizer, None),
            one_of_several=several,
        )
        parts = self.train_dataset.values() if several else [self.train_dataset]
        encoders = (preparation.reading(first).encoder for part in parts for first in islice(part, 1))
        return traits.causal and any(encoder and encoder.templated for encoder in encoders)

    def _start_stop_tokens(self, model: Any) -> None:
        if started := start_from_eos(model, self.tokenizer, self._trained_stops):
            self.args.distributed_state.print(
                f"The model has not learned {', '.join(started)}, so its row starts as that of "
                f"{self.tokenizer.eos_token}."
            )

    def _data(self) -> tuple[Any, ...]:
        """What to train on and what to evaluate. Several datasets are a dict, and each has a part held out."""
        flags, tokenizer = self.flags, self.tokenizer
        names, config = flags.dataset or [], flags.dataset_config
        where = {"name": config, "split": flags.dataset_split, "streaming": flags.streaming, "tokenizer": tokenizer}
        train: dict[str, Any] = {name: load_examples(name, **where) for name in names} or {
            "docstrings": docstring_pairs()
        }
        if name := flags.eval_dataset:
            config = config if name in names else None
            evaluation = {name: load_held_out(name, flags.eval_dataset_split, name=config, tokenizer=tokenizer)}
            if name in names and next(iter(evaluation[name])) == next(iter(train[name])):
                warnings.warn(f"{name} is both trained on and evaluated.", stacklevel=2)
        else:
            parts = {name: held_out(data) for name, data in train.items()}
            train, evaluation = ({name: part[side] for name, part in parts.items()} for side in (0, 1))
        return tuple(_by_short_names(own) if len(own) > 1 else own.popitem()[1] for own in (train, evaluation))

    def _load(self, name: str, task: str, frozen: bool, **options: Any) -> Any:
        options["dtype"] = dtype = weights_dtype(self.args, frozen)
        if self.flags.load_in_4bit:
            options["device_map"] = {"": self.args.device}
            options["quantization_config"] = BitsAndBytesConfig(
                load_in_4bit=True,
                bnb_4bit_quant_type="nf4",
                bnb_4bit_use_double_quant=True,
                bnb_4bit_compute_dtype=dtype,
            )
        return load_pretrained(name, task, self.flags.trust_remote_code, **options)


def _by_short_names(datasets: dict[str, Any]) -> dict[str, Any]:
    """Metrics carry these names, which must not depend on the folder that the command is run from."""
    paths = [Path(name).resolve().parts if Path(name).exists() else Path(name).parts for name in datasets]
    for depth in range(1, max(map(len, paths)) + 1):
        if len(set(names := ["/".join(parts[-depth:]) for parts in paths])) == len(paths):
            return dict(zip(names, datasets.values(), strict=True))
    return datasets


def main(words: Sequence[str]) -> None:
    job = Job(words, "hf-pack train")
    data = {"train_dataset": job.train_dataset, "eval_dataset": job.eval_dataset, "processing_class": job.tokenizer}
    job.run(
        PackingTrainer(job.load_model(), job.args, **data, peft_config=job.adapters, ref_model=job.load_reference())
    )


def docstring_pairs() -> list[dict[str, str]]:
    """Short functions of the standard library without their docstrings, and those docstrings."""
    pairs = {}
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.FunctionDef) and len(node.body) > 1 and (docstring := ast.get_docstring(node)):
                node.body = node.body[1:]
                if len(code := ast.unparse(node)) < 900 and len(docstring) < 600:
                    pairs[code] = {
                        "instruction": f"Write the docstring of this function.\n\n{code}",
                        "response": docstring,
                    }
    return random.Random(0).sample(list(pairs.values()), min(DOCSTRING_EXAMPLES, len(pairs)))
