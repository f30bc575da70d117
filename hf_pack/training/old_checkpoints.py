"""What only checkpoints of earlier releases need. `tests/released` holds some.

A run that began before release 0.4.0 also keeps its ways of reading data: see `DataOptions.as_before_0_4`.
"""

import json
import re
from collections.abc import Iterable
from itertools import islice, product
from pathlib import Path
from typing import Any

import torch
from transformers import TrainingArguments

from hf_pack.core.machine import gather
from hf_pack.data.labels import head_for
from hf_pack.data.mixture import Mixed
from hf_pack.data.source import Source

_CORRECTED = "+corrected"  # releases 0.2.0 and 0.3.0 end a fingerprint so if 0.1.0 read the data otherwise
_MOST_TRIED = 2**16  # beyond that many ways to mark a mixture's datasets, its tokens count as changed


def has_fingerprint(source: Source, stored: str) -> bool:
    """Whether it gives the tokens that a checkpoint recorded. A mixture's hash hides which datasets were marked."""
    if not isinstance(source, Mixed):
        return source.fingerprint == stored.removesuffix(_CORRECTED)
    spellings = ([part.fingerprint, part.fingerprint + _CORRECTED] for part in source.parts.values())
    return stored in map(source.fingerprint_of, islice(product(*spellings), _MOST_TRIED))


def may_go_on_from_before_0_4(args: TrainingArguments) -> bool:
    """By the checkpoint that the arguments name, or else those in their `output_dir`."""
    named = Path(str(args.resume_from_checkpoint), "packing_state.json")
    files = [named] if named.is_file() else Path(args.output_dir).glob(f"checkpoint-*/{named.name}")
    return any(gather(any(b'"began_before_0_4": false' not in file.read_bytes() for file in files)))


def head_before_0_4(column: Iterable[Any]) -> dict[str, object]:
    """The head that a checkpoint of an earlier release has for these labels."""
    values = [value for value in column if value is not None]
    items = [item for value in values for item in (value if isinstance(value, list) else [value])]
    if names := sorted({item.strip() for item in items if isinstance(item, str)} - {""}):
        return head_for(names)
    if isinstance(values[0], list) and len(set(map(len, values))) == 1:
        return {"num_labels": len(values[0])}
    return {"num_labels": 1 if any(isinstance(item, float) for item in items) else max(2, max(items) + 1)}


def usual_files(checkpoint: Path, present: set[str]) -> list[str]:
    """What a checkpoint without a manifest has to hold, as release 0.1.0 and the stock Trainer write them."""
    needed = ["trainer_state.json"]
    if any(name.startswith(("optimizer", "scheduler", "rng_state")) for name in present):  # else only the model
        ranks = [int(found[1]) for name in present if (found := re.fullmatch(r"rng_state_(\d+)\.pth", name))]
        needed += [f"rng_state_{rank}.pth" for rank in range(max(*ranks, 1) + 1)] if ranks else ["rng_state.pth"]
        needed.append("scheduler.pt")
        if not any(name.startswith("optimizer") for name in present):
            needed.append("optimizer.pt")
    for index in checkpoint.glob("*.index.json"):
        needed += json.loads(index.read_bytes())["weight_map"].values()
    if not any(re.search(r"model.*\.(safetensors|bin|distcp)$", name) for name in present):
        needed.append("model.safetensors")
    return needed


def without_idle_parameters(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    """Release 0.1.0 also put adapters on a vision tower. They never had a gradient, so they have no state."""
    for group, stored in zip(optimizer.param_groups, saved["param_groups"], strict=False):
        used = [key for key in stored["params"] if key in saved["state"]] or stored["params"][: len(group["params"])]
        if len(stored["params"]) > len(group["params"]) == len(used):
            stored["params"] = used
    return saved
