"""What a saved model needs beside its weights: its stop tokens, its chat template, its processor and its card."""

import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from torch import nn
from transformers import TrainerState, TrainingArguments
from transformers.utils import cached_file

from hf_pack import __version__
from hf_pack.data.causal import stop_ids, stop_tokens
from hf_pack.data.chat.saved import saved_template
from hf_pack.data.notes import Note
from hf_pack.data.source import Source, Stream
from hf_pack.model.families import is_for_media
from hf_pack.model.inspection import backbones, unwrap
from hf_pack.model.patches import Patch, patched

_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
_MARK = "## Training with hf_pack"


def adopt_stop_tokens(model: nn.Module, source: Source) -> None:
    """`generate` is to stop where the model is taught to."""
    if (config := getattr(unwrap(model), "generation_config", None)) is None:
        return
    known = [config.eos_token_id] if isinstance(config.eos_token_id, int) else list(config.eos_token_id or ())
    for encoder in (part.reading.encoder for part in source.parts.values()):
        if encoder is not None and encoder.traits.causal:
            ids = stop_ids(encoder)
            if new := [own for own in ids.values() if own not in known]:
                config.eos_token_id = known = [*known, *new]
            if split := [token for token in stop_tokens(encoder) if token not in ids]:
                warnings.warn(
                    f"hf_pack: the chat template ends a reply with {split[0]!r}, which is not one token, so the "
                    f"trained model will not stop there. Set add_tokens={split}.",
                    stacklevel=2,
                )


@contextmanager
def with_saved_template(processing_class: Any, source: Source | None) -> Iterator[None]:
    """Inside, the chat template writes tools and roles as they were written for training."""
    patches = []
    for part in () if source is None else source.parts.values():
        encoder = part.reading.encoder
        if encoder and (
            Note.REWRITTEN in part.notes or (isinstance(part, Stream) and Note.REWRITTEN in part.first_notes)
        ):
            template = saved_template(encoder.tokenizer, encoder.chat.template, encoder.chat.kwargs)
            patches = [
                Patch(own, "chat_template", template)
                for own in (processing_class, encoder.tokenizer)
                if own is not None
            ]
    with patched(patches):
        yield


def copy_processor(model: nn.Module, folder: Path) -> None:
    """A model that can also see or hear needs these to be served, though it was trained with its tokenizer alone."""
    model = unwrap(model)
    if not (origin := getattr(model, "name_or_path", None)) or not any(map(is_for_media, dict(model.named_modules()))):
        return
    for name in _PROCESSOR_FILES:
        found = cached_file(
            origin, name, _raise_exceptions_for_missing_entries=False, _raise_exceptions_for_connection_errors=False
        )
        if found and not (folder / name).exists():
            shutil.copyfile(found, folder / name)


def may_write_card(folder: Path) -> bool:
    """Not over a README of somebody else's."""
    return not (card := folder / "README.md").exists() or _MARK.encode() in card.read_bytes()


def write_card(
    folder: Path,
    model: nn.Module,
    args: TrainingArguments,
    state: TrainerState,
    summary: str,
    dataset: Any,
    adapter: bool,
) -> None:
    base = next((own.name_or_path for own in backbones(unwrap(model)) if own.name_or_path), "")
    given = getattr(args, "_flags", {}).get("dataset") or getattr(getattr(dataset, "info", None), "dataset_name", None)
    data = [given] if isinstance(given, str) else list(given or ())
    on_hub = [name for name in data if name.count("/") == 1 and not Path(name).exists() and not Path(name).suffix]
    header = {"library_name": "peft" if adapter else "transformers", "tags": ["hf_pack"]}
    header |= {"base_model": base} if base and not Path(base).exists() else {}
    header |= {"datasets": on_hub} if on_hub else {}
    facts = {
        "Base model": base or "built from a config",
        "Data": ", ".join(name if name in on_hub else Path(name).name for name in data) or "passed in by a script",
        "Updates": f"{state.global_step:,}, at a learning rate of {args.learning_rate:g}, with seed {args.seed}",
        "Chat template variables": getattr(args, "chat_template_kwargs", None),
        "Version": f"hf_pack {__version__}",
    }
    results = {
        name: value
        for entry in state.log_history
        for name, value in entry.items()
        if (name.startswith("eval_") or name == "train_loss") and not name.endswith(("runtime", "second", "_time"))
    }
    lines = [f"---\n{yaml.safe_dump(header)}---", "", f"# {folder.resolve().name}", "", _MARK, ""]
    lines += [f"- {name}: {value}" for name, value in facts.items() if value]
    lines += ["", "The objective, the data and its packing:", "", "```text", summary, "```", "", "## Results", ""]
    lines += ["As last logged.", "", "| Metric | Value |", "|---|---|"]
    lines += [f"| {name} | {value:.5g} |" for name, value in results.items() if isinstance(value, int | float)]
    (folder / "README.md").write_text("\n".join(lines) + "\n", encoding="utf-8")
