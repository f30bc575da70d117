"""How a run ends: its held-out figures and one held-out example, before and after, and what to do next."""

import re
import shlex
import warnings
from collections.abc import Mapping
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from transformers import TrainerCallback, TrainerState, TrainingArguments

from hf_pack.core.text import one_line
from hf_pack.data.chat.messages import as_turns, read_messages
from hf_pack.data.encode import as_text, prompt_of
from hf_pack.data.options import DatasetSpec
from hf_pack.data.records import Data, Record, is_of_datasets
from hf_pack.evaluation.metrics import refuse_missing_metric
from hf_pack.finetuning.data import listed
from hf_pack.finetuning.predictions import PREDICTION, PROBABILITY, class_names, predictions
from hf_pack.objectives.objective import TOKEN_ACCURACY
from hf_pack.trainer import PackingTrainer
from hf_pack.trainer.earlier import MERGED

REPLY_TOKENS, OPENING_TOKENS = 64, 24
SHOWN_CHARACTERS = 300
CANDIDATES = 16  # held-out records, of which the shortest is shown
_NAMES = {
    TOKEN_ACCURACY: "token accuracy",
    "rewards/accuracies": "reward accuracy",
    "f1_macro": "macro F1",
    "entity_f1": "entity F1",
    "mse": "mean squared error",
    **{name: name.upper() for name in ("f1", "mcc")},
    **{name: f"{name.title()} correlation" for name in ("pearson", "spearman", "kendall")},
}
_LEFT_OUT = re.compile(r"runtime|.*_(second|time)|examples|targets|.*(chosen|rejected|margins)|log_odds_.*")


class Sample(NamedTuple):
    prompt: str
    reply: str
    expected: str | None


class Beginning(TrainerCallback):
    """Evaluates before the first step, and so after the summary. A resumed run has done that already."""

    def __init__(self, trainer: PackingTrainer) -> None:
        self._trainer = trainer
        self.sample: Sample | None = None

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *_: Any, **__: Any) -> None:
        if state.global_step:
            return
        metrics, args.eval_on_start = self._trainer.evaluate(), False
        if args.metric_for_best_model:
            refuse_missing_metric(args.metric_for_best_model, metrics)
        self.sample = sample_of(self._trainer)


def first_metrics(state: TrainerState) -> dict[str, float]:
    return {name: value for entry in state.log_history if not entry["step"] for name, value in entry.items()}


def figures(
    after: Mapping[str, float], before: Mapping[str, float] = {}, datasets: Any = None
) -> list[tuple[str, str]]:
    """Each metric's name in words, and its values. Several `datasets` stand side by side."""
    prefixes = [f"eval_{name}_" for name in datasets] if isinstance(datasets, dict) else ["eval_"]
    first = [key.removeprefix(prefixes[0]) for key in after if key.startswith(prefixes[0])]
    lines = []
    for name in first:
        keys = [prefix + name for prefix in prefixes if prefix + name in after]
        if not _LEFT_OUT.fullmatch(name) and isinstance(after[keys[0]], int | float):
            earlier, last = (
                ", ".join(f"{values[key]:.3f}" for key in keys if key in values) for values in (before, after)
            )
            lines.append(
                (_NAMES.get(name, name.replace("_", " ")), f"{earlier} before, {last} after" if earlier else last)
            )
    return lines


def sample_of(trainer: PackingTrainer) -> Sample | None:
    """None for a model whose outputs say little one at a time. Whatever fails here, the run goes on."""
    records = list(islice(data := listed(trainer.eval_dataset)[0], CANDIDATES))
    try:
        with warnings.catch_warnings(action="ignore"):
            at = min(range(len(records)), key=lambda at: len(str(records[at])))
            alone = data.skip(at).take(1) if is_of_datasets(data) else [records[at]]  # which knows its images' folder
            return _sample(trainer, records[at], alone)
    except Exception as error:
        warnings.warn(f"hf_pack: no held-out example is shown, as this failed: {error}", stacklevel=2)
        return None


def _sample(trainer: PackingTrainer, record: Record, alone: Data) -> Sample | None:
    options, traits = trainer._setup.inputs.data_options, trainer._setup.traits
    spec = DatasetSpec.of(options, options.transformed(record))
    if traits.causal or traits.has_decoder:
        texts = trainer._evaluator().texts(alone, OPENING_TOKENS, max_new_tokens=REPLY_TOKENS)
        prompt = _question(record, spec) or spec.tokenizer.decode(texts.prompts[0].ids, skip_special_tokens=True)
        return Sample(prompt, texts.text(0) + ("" if texts.has_stopped(0) else " ..."), texts.reference(0))
    if not (spec.raw and spec.columns.label):
        return None
    columns = {name: values[0] for name, values in predictions(trainer, [record]).items()}
    expected = record[spec.columns.label]
    if spec.class_names:
        names = class_names(traits)
        expected = [names[at] for at in expected] if isinstance(expected, list) else names[expected]
    inputs = " | ".join(_words(record[name]) for name in spec.columns.names() if name != spec.columns.label)
    chance = f" ({columns[PROBABILITY]:.0%} sure)" if isinstance(columns.get(PROBABILITY), float) else ""
    return Sample(inputs, _words(columns[PREDICTION]) + chance, _words(expected))


def _question(record: Record, spec: DatasetSpec) -> str | None:
    """What the user said last, without the template's frame."""
    if not (column := spec.columns.messages or spec.columns.prompt):
        return None
    if not isinstance(turns := as_turns(record[column], column), list):
        return prompt_of(spec.columns, record)
    messages = read_messages(turns, True)
    while spec.columns.messages and not spec.schema.compares and messages[1:] and messages[-1]["role"] != "assistant":
        messages.pop()
    return next((message["content"] for message in reversed(messages) if message["role"] != "assistant"), None)


def _words(value: object) -> str:
    if isinstance(value, list):
        return " ".join(map(_words, value))
    return f"{value:.3f}" if isinstance(value, float) else as_text(value)


def closing_words(
    trainer: PackingTrainer, metrics: Mapping[str, float], samples: tuple[Sample | None, Sample | None], merged: bool
) -> str:
    """`samples` are those before and after training."""
    state, args, (before, after) = trainer.state, trainer.args, samples
    lines = []
    if args.load_best_model_at_end and state.best_global_step:
        stop = f"Stopped early, after update {state.global_step:,}. " if state.global_step < state.max_steps else ""
        lines.append(
            f"{stop}The model of update {state.best_global_step:,} was the best, and is the one that is saved."
        )
    if isinstance(trainer.eval_dataset, dict):
        lines.append(f"The figures are for {', '.join(trainer.eval_dataset)}, in that order.")
    lines += [
        f"Held-out {name}: {text}." for name, text in figures(metrics, first_metrics(state), trainer.eval_dataset)
    ]
    if after is not None:
        parts = {
            "input": after.prompt,
            "before": before and before.reply,
            "after": after.reply,
            "expected": after.expected,
        }
        lines += ["", "A held-out example:"]
        lines += [f"  {name:10}{_shortened(text)}" for name, text in parts.items() if text is not None]
    return "\n".join([*lines, "", *_next_steps(trainer, merged)])


def _next_steps(trainer: PackingTrainer, merged: bool) -> list[str]:
    traits, folder = trainer._setup.traits, trainer.args.output_dir
    is_adapter, name = hasattr(trainer.model, "peft_config"), shlex.quote(folder)
    what = "an adapter, which needs its base model" if is_adapter else "the whole model"
    lines = [f"Saved in {folder}: {what}." + (f" The merged model is in {Path(folder, MERGED)}." if merged else "")]
    if traits.causal or traits.has_decoder:
        lines.append(f"To try it:  hf-pack chat {name}")
    else:
        lines.append(f"To try it:  hf-pack predict {name} --dataset NEW.csv --output predictions.csv")
    if is_adapter and not merged:
        target = shlex.quote(str(Path(folder, MERGED)))
        lines.append(f"For a model that stands alone:  hf-pack merge {name} --output_dir {target}")
    return lines


def _shortened(text: str) -> str:
    text, half = one_line(text.strip()), SHOWN_CHARACTERS // 2
    return text if len(text) <= SHOWN_CHARACTERS else f"{text[:half]} ... {text[-half:]}"
