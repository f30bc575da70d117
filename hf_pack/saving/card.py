"""The model card."""

from pathlib import Path
from typing import Any

import yaml
from torch import nn
from transformers import TrainerState, TrainingArguments

from hf_pack import __version__
from hf_pack.model.inspection import backbones, unwrap

_MARK = "## Training with hf_pack"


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
