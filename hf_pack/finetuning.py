"""The steps of `hf-pack train` and of `examples/finetune.py`.

A `Job` reads the flags, the tokenizer and the data, and refuses what would be left without effect, before a model
loads.
"""

import ast
import random
import re
import sysconfig
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from peft import LoraConfig, PeftConfig, PeftModel
from transformers import MODEL_FOR_MASKED_LM_MAPPING, AutoConfig, PreTrainedConfig, PreTrainedModel, set_seed

from hf_pack import flags as command_line
from hf_pack.arguments import PackingArguments
from hf_pack.compat.arguments import hub_options
from hf_pack.core.options import PackingOptions
from hf_pack.data.files import load_examples
from hf_pack.data.holding_out import NOTHING
from hf_pack.data.options import named_columns
from hf_pack.data.pairs import holds_pairs
from hf_pack.data.parse import is_tokenised
from hf_pack.data.records import Data, Record
from hf_pack.data.shapes import LABEL, TEXT, normal_name
from hf_pack.evaluation.metrics import refuse_missing_metric
from hf_pack.model.inspection import looks_ahead
from hf_pack.model.loading import base_of, load_pretrained, load_tokenizer, weight_options
from hf_pack.scripts import held_out_of_each, load_held_out, weights_dtype
from hf_pack.trainer import PackingTrainer
from hf_pack.trainer.earlier import MERGED
from hf_pack.training import checkpoints
from hf_pack.training.resume import Resumed

__all__ = ["Job"]

DOCSTRING_EXAMPLES = 220
# Flags, and the one without which each would do nothing.
_NEEDS = {
    "eval_dataset_split": "eval_dataset",
    **dict.fromkeys(["dataset_config", "dataset_split", "streaming", "encoding"], "dataset"),
    "stream_buffer_size": "streaming",
    **dict.fromkeys(["merge", "push_to_hub", "resume_from_checkpoint"], "do_train"),
    **dict.fromkeys(["eval_dataset", "eval_metrics", "eval_on_start"], "do_eval"),
    **dict.fromkeys(["predict_with_generate", "metric_for_best_model"], "do_eval"),
}
_OF_MASKING = ["mlm_probability", "eval_mlm_probability", "mask_replace_prob", "random_replace_prob"]
_NOT_HERE = {
    "do_predict": "In a script, call trainer.save_predictions",
    **dict.fromkeys(_OF_MASKING, "For a masked LM, use examples/protein_mlm.py"),
    **dict.fromkeys(["label_column", "text_pair_column"], "For a classifier, use examples/classify.py"),
}
_OF_EVALUATION = {"do_eval", *(name for name, needed in _NEEDS.items() if needed == "do_eval")}
_OTHER_HEAD = re.compile(r"For\w*(Classification|QuestionAnswering|MultipleChoice|MaskedLM)")
_NOT_A_GENERATOR = (
    "{} {}, so it cannot be trained to write. For a classifier use examples/classify.py, and for a masked LM "
    "examples/protein_mlm.py. hf-pack train makes a reward model of it, given preference pairs."
)
_SHOWN = {"loss": "loss", "rewards/accuracies": "reward accuracy", "exact_match": "exact match"}


def main(words: Sequence[str]) -> None:
    job = Job(words, "hf-pack train")
    data = {"train_dataset": job.train_dataset, "eval_dataset": job.eval_dataset, "processing_class": job.tokenizer}
    job.run(
        PackingTrainer(job.load_model(), job.args, **data, peft_config=job.adapters, ref_model=job.load_reference())
    )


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
    encoding: str | None = field(default=None, metadata={"help": "Of files that are not Unicode, such as cp1252."})
    streaming: bool = field(default=False, metadata={"help": "Read the data as a stream. Needs --max_steps."})
    chat_template: str | None = field(default=None, metadata={"help": "A Jinja file to use as the chat template."})
    lora: bool = field(default=True, metadata={"help": "--no_lora trains all weights."})
    lora_r: int = 16
    lora_alpha: int = 32
    lora_dropout: float = 0.0
    lora_target_modules: list[str] | None = field(
        default=None, metadata={"help": "Names, or a pattern. Default: all-linear."}
    )
    load_in_4bit: bool = field(default=False, metadata={"help": "QLoRA. Needs the qlora extra."})
    merge: bool = field(default=False, metadata={"help": "Also save a plain model, in output_dir/merged."})
    trust_remote_code: bool = False
    ref_model: str | None = field(default=None, metadata={"help": "For dpo and ipo. Default: the model as it starts."})


class Job:
    """What the flags ask for: `args`, `tokenizer`, `train_dataset`, `eval_dataset` and `adapters`."""

    def __init__(self, words: Sequence[str] | None = None, program: str | None = None) -> None:
        """`words` stand in for the command line."""
        defaults = {"output_dir": "outputs/finetune", "per_device_train_batch_size": 2, "num_train_epochs": 1}
        defaults |= {"do_train": True, "do_eval": True}
        self.flags, self.args = flags, args = command_line.parse(Flags, PackingArguments, defaults, words, program)
        self._base = base_of(flags.model_name_or_path)
        if not flags.lora and (flags.load_in_4bit or flags.merge or self._base):
            raise ValueError("--load_in_4bit, --merge and an adapter as the model need adapters. Remove --no_lora.")
        _refuse_idle_flags(flags, args)
        self.adapters = self._adapters()
        self._checkpoint = checkpoints.to_resume(args.resume_from_checkpoint, args.output_dir)
        self.tokenizer = load_tokenizer(flags.model_name_or_path, flags.trust_remote_code, **hub_options(args))
        if flags.chat_template:
            self.tokenizer.chat_template = Path(flags.chat_template).read_text(encoding="utf-8-sig")
        self.train_dataset, self.eval_dataset = self._data()
        several = self.train_dataset.values() if isinstance(self.train_dataset, dict) else [self.train_dataset]
        firsts: list[Record] = [next(iter(dataset), {}) for dataset in several]
        pairs = args.objective != "auto" or holds_pairs(firsts[0], named_columns(args))
        config = AutoConfig.from_pretrained(
            self._base or flags.model_name_or_path, trust_remote_code=flags.trust_remote_code, **hub_options(args)
        )
        scores = "ForSequenceClassification" in str(config.architectures) or self.tokenizer.cls_token_id is not None
        scores |= bool(self._base) and PeftConfig.from_pretrained(flags.model_name_or_path).task_type == "SEQ_CLS"
        self._scores = args.objective == "reward" or (pairs and args.objective == "auto" and scores)
        if not self._scores:
            _refuse_model_that_cannot_generate(flags.model_name_or_path, config)
        if not (pairs or args.text_column or config.is_encoder_decoder):
            for first in firsts:
                _refuse_labelled_texts(first, args)
        args.preference_dropout |= pairs and flags.lora_dropout > 0

    def load_model(self) -> PreTrainedModel | PeftModel:
        set_seed(self.args.seed)  # for a new head
        name, frozen = self.flags.model_name_or_path, self.flags.lora
        if not self._scores:
            model = self._load(name, "generates", frozen=frozen, trainable=True)
            if not model.config.is_encoder_decoder and looks_ahead(model):  # it would see each token that it predicts
                raise ValueError(_NOT_A_GENERATOR.format(name, "reads its text in both directions"))
            return model
        model = self._load(name, "sequence", frozen=frozen, trainable=True, num_labels=1, ignore_mismatched_sizes=True)
        config = model.config.get_text_config()
        if config.pad_token_id is None:  # without one, the saved model could score only one text at a time
            config.pad_token_id = self.tokenizer.pad_token_id
        return model

    def load_reference(self) -> PreTrainedModel | PeftModel | None:
        """None unless `--ref_model` names one."""
        return self.flags.ref_model and self._load(self.flags.ref_model, "causal", frozen=True)

    def run(self, trainer: PackingTrainer) -> None:
        """Evaluates, trains, evaluates again and saves."""
        args, merged = self.args, Path(self.args.output_dir, MERGED)
        if not args.do_train:
            _report(trainer, trainer.evaluate())
            return
        trainer._given.resumed = Resumed.of(self._checkpoint)
        trainer._begin_run()  # so that both evaluations read the same tokens
        if self.flags.merge:
            trainer._saver.rehearse_merging(merged)
        before = trainer.evaluate() if args.do_eval else {}
        if args.metric_for_best_model and args.do_eval:
            refuse_missing_metric(args.metric_for_best_model, before)
        command_line.save(self.flags, args)
        trainer.train(self._checkpoint)
        after = trainer.evaluate() if args.do_eval else {}
        trainer.save_model(_internal_call=True)  # which pushes nothing yet
        if self.flags.merge:
            trainer.save_merged_model(merged)
        if args.push_to_hub:
            trainer.push_to_hub()
        _report(trainer, before, after)
        trainer.accelerator.print(f"Saved in {args.output_dir}.")

    def _adapters(self) -> LoraConfig | None:
        flags = self.flags
        given = flags.lora_target_modules or ["all-linear"]
        is_pattern = len(given) == 1 and re.search(r"[*|(\\^]", given[0])
        names = given if is_pattern else re.findall(r"[^\s,\[\]'\"]+", " ".join(given))
        if "all-linear" in names and len(names) > 1:
            raise ValueError("--lora_target_modules takes all-linear alone, or the names of layers. Keep either.")
        changed = [name for name, value in vars(flags).items() if "lora_" in name and value != getattr(Flags, name)]
        if self._base and changed:
            raise ValueError(
                f"{flags.model_name_or_path} is an adapter, which keeps its shape. Remove --{changed[0]}, "
                "or train on its merged model."
            )
        if changed and not flags.lora:
            raise ValueError(f"--{changed[0]} does nothing with --no_lora. Remove either.")
        if self._base or not flags.lora:
            return None
        targets = names[0] if is_pattern or names == ["all-linear"] else names
        return LoraConfig(
            r=flags.lora_r, lora_alpha=flags.lora_alpha, lora_dropout=flags.lora_dropout, target_modules=targets
        )

    def _data(self) -> tuple[Data, Data | None]:
        """What to train on and what to evaluate. Several datasets are a dict, and each has a part held out."""
        flags, args = self.flags, self.args
        where = {"name": flags.dataset_config, "split": flags.dataset_split, "streaming": flags.streaming}
        reading = {"tokenizer": self.tokenizer, "encoding": flags.encoding}
        train = {name: load_examples(name, **where, **reading) for name in flags.dataset or ()}
        if not train:
            train["docstrings"] = docstring_pairs()
            args.overlong = "truncate" if args.overlong == "auto" else args.overlong  # so that it runs on any model
        if name := flags.eval_dataset:
            config = flags.dataset_config if name in train else None
            evaluation = load_held_out(name, flags.eval_dataset_split, name=config, **reading)
            same = [other for other in flags.dataset or () if Path(other).resolve() == Path(name).resolve()]
            if same and not flags.eval_dataset_split and next(iter(evaluation)) == next(iter(train[same[0]])):
                raise ValueError(
                    f"{name} would be both trained on and evaluated. Leave out --eval_dataset, and a part is held out; "
                    f"or, if that is meant, pass --eval_dataset_split {flags.dataset_split}."
                )
            return _one_or_several(train), evaluation
        if not args.do_eval:
            return _one_or_several(train), None
        parts = dict(zip(train, held_out_of_each(list(train.values()), args), strict=True))
        held_out = {name: part for name, (_, part) in parts.items() if part is not None}
        if not held_out:  # training goes on alone, unless the flags ask for an evaluation
            if args.eval_strategy != "no" or not args.do_train or args._given & _OF_EVALUATION:
                raise ValueError(NOTHING)
            warnings.warn(f"{NOTHING} This run does not evaluate.", stacklevel=2)
            args.do_eval = False
        return _one_or_several({name: part for name, (part, _) in parts.items()}), _one_or_several(held_out)

    def _load(self, name: str, task: str, *, frozen: bool, **options: Any) -> PreTrainedModel | PeftModel:
        weights = weight_options(self.args.device, weights_dtype(self.args, frozen), self.flags.load_in_4bit)
        return load_pretrained(name, task, self.flags.trust_remote_code, **hub_options(self.args), **weights, **options)


def _report(trainer: PackingTrainer, *evaluations: Mapping[str, float]) -> None:
    """One evaluation, or those before and after training."""
    for ending, name in _SHOWN.items():
        if keys := [key for key in evaluations[-1] if key.endswith(f"_{ending}") and not key.endswith("_nll_loss")]:
            *before, last = (", ".join(f"{metrics[key]:.3f}" for key in keys) for metrics in evaluations)
            trainer.accelerator.print(f"Held-out {name}: {f'{before[0]} before, {last} after' if before else last}.")


def _one_or_several(datasets: dict[str, Data]) -> Data | None:
    """Several get short names. Metrics carry those, so they must not depend on where the command is run from."""
    if len(datasets) < 2:
        return next(iter(datasets.values()), None)
    paths = [Path(name).resolve().parts if Path(name).exists() else Path(name).parts for name in datasets]
    for depth in range(1, max(map(len, paths)) + 1):
        if len(set(names := ["/".join(parts[-depth:]) for parts in paths])) == len(paths):
            return dict(zip(names, datasets.values(), strict=True))
    return datasets


def _refuse_idle_flags(flags: object, args: PackingArguments) -> None:
    defaults = vars(type(flags)) | vars(PackingOptions)
    values = args._flags | {"resume_from_checkpoint": args.resume_from_checkpoint}
    needs = _NEEDS | {name: "predict_with_generate" for name in values if name.startswith("generation_")}
    for name, needed in needs.items():
        if values.get(name) not in (None, False, defaults.get(name)) and not values[needed]:
            without = f"with --{needed} false" if needed.startswith("do_") else f"without --{needed}"
            raise ValueError(f"--{name} does nothing {without}. Remove it, or change that.")
    if args.do_eval and not values["do_eval"]:  # the stock arguments have turned it on again
        raise ValueError("--eval_strategy and --eval_steps do nothing with --do_eval false. Remove either.")
    if not (args.do_train or args.do_eval):
        raise ValueError("With --do_train false and --do_eval false there is nothing to do. Remove either.")
    for name, instead in _NOT_HERE.items():
        if values[name] not in (None, False, defaults.get(name)):
            raise ValueError(f"--{name} does nothing here. {instead}.")


def _refuse_model_that_cannot_generate(name: str, config: PreTrainedConfig) -> None:
    """Loaded as a language model, it would lose its own head, and perhaps get a random one."""
    if head := _OTHER_HEAD.search(str(config.architectures)):
        raise ValueError(_NOT_A_GENERATOR.format(name, f"has a head {head[0]}"))
    decodes = config.is_encoder_decoder or getattr(config, "is_decoder", False)
    if type(config) in MODEL_FOR_MASKED_LM_MAPPING and not decodes:
        raise ValueError(_NOT_A_GENERATOR.format(name, "is an encoder"))


def _refuse_labelled_texts(record: Record, args: PackingArguments) -> None:
    """A text's label would be left out. Among other spare columns, a `category` is no label."""
    if args.prompt_column or args.messages_column:
        return
    record = {name: value for name, value in record.items() if name not in (args.unused_columns or ())}
    texts = [name for name in record if normal_name(name) in TEXT]
    others = [name for name in record if name not in texts and normal_name(name) not in ("id", "idx", "index")]
    labels = [name for name in others if normal_name(name) in (LABEL if len(others) == 1 else LABEL[:2])]
    if texts and labels and not is_tokenised(record) and labels[0] != args.weight_column:
        raise ValueError(
            f"The data has texts with a {labels[0]!r}, which a language model would not be trained on. To have it "
            f"write the label, pass --prompt_column {texts[0]} --completion_column {labels[0]}; to train on the texts "
            f"alone, --text_column {texts[0]}. For a classifier, use examples/classify.py."
        )


def docstring_pairs() -> list[dict[str, str]]:
    """What the command trains on if it is given no data: short functions of the standard library, to document."""
    docstrings = {}
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.FunctionDef) and len(node.body) > 1 and (docstring := ast.get_docstring(node)):
                node.body = node.body[1:]
                if len(code := ast.unparse(node)) < 900 and len(docstring) < 600:
                    docstrings[f"Write the docstring of this function.\n\n{code}"] = docstring
    chosen = random.Random(0).sample(list(docstrings), min(DOCSTRING_EXAMPLES, len(docstrings)))
    return [{"instruction": instruction, "response": docstrings[instruction]} for instruction in chosen]
