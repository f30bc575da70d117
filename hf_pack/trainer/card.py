"""The model card."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from torch import nn
from transformers import TrainerState, TrainingArguments

from hf_pack import __version__
from hf_pack.core.text import code_block, in_markdown
from hf_pack.model.auto import BASE_OPTIONS, HEADS, PEFT_HEADS
from hf_pack.model.inspection import backbones, unwrap

CARD = "README.md"
_MARK = "## Training with hf_pack"
_MARKS = (_MARK, "# Model Card for Model ID", "This model card has been generated automatically")  # PEFT's, Trainer's


def is_generated(card: Path) -> bool:
    """Any other README is somebody's own, and stays."""
    text = card.read_bytes()
    return any(mark.encode() in text for mark in _MARKS)


def card_text(
    name: str,
    model: nn.Module,
    args: TrainingArguments,
    state: TrainerState,
    summary: str,
    dataset: Any,
    usage: str | None,
) -> str:
    """It may be published, so of a local path it has only the last part. Only an adapter needs a `usage`."""
    base = next((part.name_or_path for part in backbones(unwrap(model)) if part.name_or_path), "")
    flags = getattr(args, "_flags", None) or {}
    given = flags.get("dataset") or getattr(getattr(dataset, "info", None), "dataset_name", None)
    data = [given] if isinstance(given, str) else list(given or ())
    header: dict[str, Any] = {"library_name": "transformers" if usage is None else "peft", "tags": ["hf_pack"]}
    header |= {"base_model": base} if base and _is_on_hub(base) else {}
    header |= {"datasets": on_hub} if (on_hub := [each for each in data if _is_hub_dataset(each)]) else {}
    labels = getattr(getattr(unwrap(model), "config", None), "id2label", None) or {}
    facts = {
        "Base model": (base if _is_on_hub(base) else Path(base).name) or "built from a config",
        "Data": ", ".join(each if each in on_hub else Path(each).name for each in data) or "passed in by a script",
        "Labels, in order": ", ".join(str(labels[at]) for at in sorted(labels) if labels[at] != f"LABEL_{at}"),
        "Updates": f"{state.global_step:,}, at a learning rate of {args.learning_rate:g}, with seed {args.seed}",
        "Chat template variables": getattr(args, "chat_template_kwargs", None),
        "Version": f"hf_pack {__version__}",
    }
    results = {
        metric: value
        for entry in state.log_history
        for metric, value in entry.items()
        if (metric.startswith("eval_") or metric == "train_loss")
        and not metric.endswith(("runtime", "second", "_time"))
    }
    lines = [f"---\n{yaml.safe_dump(header)}---", "", f"# {in_markdown(name)}", ""]
    lines += ["## Loading", "", code_block(usage, "python"), ""] if usage else []
    lines += [_MARK, "", *(f"- {fact}: {in_markdown(str(value))}" for fact, value in facts.items() if value)]
    lines += ["", "The objective, the data and its packing:", "", code_block(summary, "text")] if summary else []
    if results:
        lines += ["", "## Results", "", "As last logged.", "", "| Metric | Value |", "|---|---|"]
        lines += [
            f"| {in_markdown(metric)} | {value:.5g} |"
            for metric, value in results.items()
            if isinstance(value, int | float)
        ]
    return "\n".join(lines) + "\n"


def adapter_usage(task_type: str | None, options: Mapping[str, Any], quantisation: Any, own_stops: bool) -> str:
    """The lines that load it, given its `folder`. `options` are those that its base model needs."""
    kind = "AutoPeftModel" + (f"For{HEADS[PEFT_HEADS[task_type]]}" if task_type in PEFT_HEADS else "")
    kind = "AutoPeftModelForQuestionAnswering" if task_type == "QUESTION_ANS" else kind
    lines, arguments = [f"from peft import {kind}"], "folder"
    if options:
        lines += ["", f"options = {dict(options)!r}  # also in {BASE_OPTIONS}"]
        arguments += ", **options"
    if type(quantisation).__name__ == "BitsAndBytesConfig":
        settings = {name: value for name, value in quantisation.to_diff_dict().items() if not name.startswith("_")}
        lines.insert(1, "from transformers import BitsAndBytesConfig")
        lines += ["", f"quantisation = BitsAndBytesConfig(**{settings!r})  # as in training"]
        arguments += ", quantization_config=quantisation"
    lines += ["", f"model = {kind}.from_pretrained({arguments})"]
    if own_stops:
        lines.insert(1, "from transformers import GenerationConfig")
        lines.append(
            "model.generation_config = GenerationConfig.from_pretrained(folder)  # ends at the template's token"
        )
    return "\n".join(lines)


def _is_on_hub(name: str) -> bool:
    return name.count("/") <= 1 and not Path(name).exists() and not Path(name).is_absolute()


def _is_hub_dataset(name: str) -> bool:
    return "/" in name and _is_on_hub(name) and not Path(name).suffix
