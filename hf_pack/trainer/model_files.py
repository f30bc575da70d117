"""What a saved model has beside its weights: its generation config, chat template, labels, processor and card."""

import json
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from torch import nn
from transformers import GenerationConfig, TrainerState, TrainingArguments
from transformers.utils import cached_file

from hf_pack import __version__
from hf_pack.core.patches import Patch, patched
from hf_pack.core.text import code_block, in_markdown
from hf_pack.data.chat.render import saved_template, with_defaults
from hf_pack.data.chat.template import Template
from hf_pack.data.records import Note
from hf_pack.data.source import Source, Stream
from hf_pack.model.families import is_for_media
from hf_pack.model.inspection import read_traits, unwrap
from hf_pack.model.loading import BASE_OPTIONS, HEADS, PEFT_HEADS, base_names, is_on_hub, public_name

_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
CARD = "README.md"
_MARK = "## Training with hf_pack"
_MARKS = (_MARK, "# Model Card for Model ID", "This model card has been generated automatically")  # PEFT's, Trainer's


@contextmanager
def with_generation_config(model: nn.Module, folder: Path | None) -> Iterator[None]:
    """Writes it to `folder` as it is, after the save that is made inside.

    PEFT saves none. transformers refuses settings that it has loaded, such as a temperature without `do_sample`, as
    soon as anything else in the config has changed.
    """
    model = unwrap(model)
    if (config := vars(model).get("generation_config")) is None:
        yield
        return
    with patched([Patch(model, "generation_config", GenerationConfig())]):
        yield
    if folder is not None:
        config.to_json_file(folder / "generation_config.json", keys_to_pop=["compile_config"])


@contextmanager
def with_saved_template(processing_class: object, source: Source | None) -> Iterator[None]:
    """Inside, the chat template has the variables of training, and writes tools and roles as training did."""
    parts = [] if source is None else list(source.parts.values())
    options = next((part.spec.options for part in parts if part.spec.raw), None)
    notes = {note for part in parts for note in (*part.notes, *(part.first_notes if isinstance(part, Stream) else ()))}
    patches = []
    if options and (template := options.template):
        tokenizer, kwargs = options.tokenizer, options.template_kwargs
        if Note.THINKING_ON in notes:
            kwargs = kwargs | Template(tokenizer, template, kwargs).thinking_switch
        if Note.REWRITTEN in notes or kwargs:
            template = saved_template(tokenizer, template, kwargs) if Note.REWRITTEN in notes else template
            holders = [holder for holder in (processing_class, tokenizer) if holder is not None]
            patches = [Patch(holder, "chat_template", with_defaults(template, kwargs)) for holder in holders]
    with patched(patches):
        yield


def set_eos_token(folder: Path, token: str) -> None:
    """llama.cpp and Ollama stop at the tokenizer's EOS, and never read the generation config."""
    if (file := folder / "tokenizer_config.json").is_file():
        config = json.loads(file.read_bytes()) | {"eos_token": token}
        file.write_text(json.dumps(config, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def save_base_options(model: nn.Module, folder: Path) -> dict[str, object]:
    """An adapter has no config of the model. These are the options of `from_pretrained` that give its head back."""
    if not read_traits(model).classifies or (config := getattr(unwrap(model), "config", None)) is None:
        return {}
    options = {name: getattr(config, name, None) for name in ("num_labels", "id2label", "label2id", "problem_type")}
    options["pad_token_id"] = getattr(config, "pad_token_id", None)  # a decoder's head finds the last token by it
    options = {name: value for name, value in options.items() if value is not None}
    (folder / BASE_OPTIONS).write_text(json.dumps(options, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
    return options


def processor_files(model: nn.Module, where: Mapping[str, object]) -> dict[str, bytes]:
    """A model that can also see or hear needs these to be served, though it is trained with its tokenizer alone.

    `where` has the token, the revision and the cache that the model was loaded with, as far as they are known.
    """
    model = unwrap(model)
    if not (origin := getattr(model, "name_or_path", None)) or not any(map(is_for_media, dict(model.named_modules()))):
        return {}
    options = {"revision": getattr(model.config, "_commit_hash", None), "_raise_exceptions_for_missing_entries": False}
    try:
        found = {name: cached_file(origin, name, **options | dict(where)) for name in _PROCESSOR_FILES}
        return {name: Path(path).read_bytes() for name, path in found.items() if path}
    except OSError as error:
        warnings.warn(
            f"hf_pack: the processor of {origin} cannot be read ({str(error).splitlines()[0]}), so it is not saved. To "
            "save it, pass the processor as processing_class.",
            stacklevel=2,
        )
        return {}


def is_generated(card: Path) -> bool:
    """Any other README is somebody's work, and stays."""
    text = card.read_bytes()
    return any(mark.encode() in text for mark in _MARKS)


def card_text(
    name: str,
    model: nn.Module,
    args: TrainingArguments,
    state: TrainerState,
    summary: str,
    dataset: object,
    usage: str | None,
) -> str:
    """It may be published, so of a local path it has only the last part. Only an adapter needs a `usage`."""
    base = next(iter(base_names(model)), "")
    flags = getattr(args, "_flags", None) or {}
    given = flags.get("dataset") or getattr(getattr(dataset, "info", None), "dataset_name", None)
    data = [given] if isinstance(given, str) else list(given or ())
    header: dict[str, object] = {"library_name": "transformers" if usage is None else "peft", "tags": ["hf_pack"]}
    header |= {"base_model": base} if base and is_on_hub(base) else {}
    header |= {"datasets": on_hub} if (on_hub := [each for each in data if _is_hub_dataset(each)]) else {}
    labels = getattr(getattr(unwrap(model), "config", None), "id2label", None) or {}
    facts = {
        "Base model": public_name(base) or "built from a config",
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
        numbers = {metric: value for metric, value in results.items() if isinstance(value, int | float)}
        lines += [f"| {in_markdown(metric)} | {value:.5g} |" for metric, value in numbers.items()]
    return "\n".join(lines) + "\n"


def card_of_merged(card: Path, name: str) -> str | None:
    """That of the save which a model is made of, without the lines that load an adapter. None unless it is ours."""
    if not card.is_file() or _MARK not in (text := card.read_text(encoding="utf-8", errors="replace")):
        return None
    header = re.match(r"---\n.*?---\n", text, re.DOTALL)
    start = header[0].replace("library_name: peft", "library_name: transformers") if header else ""
    return f"{start}\n# {in_markdown(name)}\n\n{text[text.index(_MARK) :]}"


def adapter_usage(
    task_type: str | None, options: Mapping[str, object], quantisation: Any, has_stops: bool, sees: bool
) -> str:
    """The lines that load it, given its `folder`. `options` are those that its base model needs.

    PEFT has no class of its own for a language model that `sees`.
    """
    kind = "AutoPeftModel" + (f"For{HEADS[PEFT_HEADS[task_type]]}" if task_type in PEFT_HEADS else "")
    kind = "AutoPeftModelForQuestionAnswering" if task_type == "QUESTION_ANS" else kind
    lines, arguments = [f"from peft import {kind}"], "folder"
    if sees:
        kind = "AutoModelForImageTextToText"
        lines, arguments = ["from peft import PeftConfig, PeftModel", f"from transformers import {kind}"], "base"
        lines += ["", "base = PeftConfig.from_pretrained(folder).base_model_name_or_path"]
    if options:
        lines += ["", f"options = {dict(options)!r}  # also in {BASE_OPTIONS}"]
        arguments += ", **options"
    if type(quantisation).__name__ == "BitsAndBytesConfig":
        lines.insert(1, "from transformers import BitsAndBytesConfig")
        lines += ["", _quantisation_line(quantisation)]
        arguments += ", quantization_config=quantisation"
    lines += ["", f"model = {kind}.from_pretrained({arguments})"]
    lines += ["model = PeftModel.from_pretrained(model, folder)"] if sees else []
    if has_stops:
        lines.insert(1, "from transformers import GenerationConfig")
        lines += ["model.generation_config = GenerationConfig.from_pretrained(folder)  # ends at the template's token"]
    return "\n".join(lines)


def usage_with_experts(quantisation: Any) -> str:
    """The same for one that was trained on experts in 4 bits."""
    lines = [
        "from hf_pack import load_pretrained  # PEFT loads the adapter too, but leaves the experts unquantised",
        "from transformers import BitsAndBytesConfig",
        "",
        _quantisation_line(quantisation),
        "",
        "model = load_pretrained(folder, quantization_config=quantisation)",
    ]
    return "\n".join(lines)


def _quantisation_line(quantisation: Any) -> str:
    settings = {name: value for name, value in quantisation.to_diff_dict().items() if not name.startswith("_")}
    return f"quantisation = BitsAndBytesConfig(**{settings!r})  # as in training"


def _is_hub_dataset(name: str) -> bool:
    return "/" in name and is_on_hub(name) and not Path(name).suffix
