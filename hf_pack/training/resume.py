"""What a checkpoint records about packing, so that a resumed run either continues exactly or says why it cannot."""

import json
import warnings
import zlib
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from safetensors import safe_open
from torch import nn
from transformers import TrainingArguments

from hf_pack.core.machine import gather
from hf_pack.data.source import Corpus
from hf_pack.model.adapters import adapter_config
from hf_pack.model.families import bypassed_layers, is_for_media
from hf_pack.model.inspection import is_sharded
from hf_pack.training.loaders import PackLoader

STATE_FILE = "packing_state.json"
FORMAT_VERSION = 1
SAMPLED = 1024  # numbers of each frozen matrix, for the digest
_DATA = "the training data"
_OPTIMIZER = ("weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon")  # a checkpoint's would overrule them
_ADAPTER = ("peft_type", "r", "lora_alpha", "lora_dropout", "use_rslora", "use_dora", "rank_pattern", "alpha_pattern")
_AFRESH = "load the checkpoint as the model, and train into another output_dir without resume_from_checkpoint"


@dataclass(frozen=True)
class Resumed:
    """The checkpoint that a run goes on from, if any. Release 0.2.0 stored only the data order and the pass size."""

    folder: Path | None = None
    state: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, checkpoint: str | None) -> "Resumed":
        """Every rank must ask."""
        if checkpoint is None:
            return cls()
        file, state = Path(checkpoint, STATE_FILE), {}
        if file.is_file():
            state = {"written": date.fromtimestamp(file.stat().st_mtime).isoformat()} | json.loads(file.read_bytes())
        if (state := gather(state)[0]).get("version", 0) > FORMAT_VERSION:
            raise ValueError(f"{checkpoint} was written by a newer hf_pack. Upgrade to resume from it.")
        return cls(Path(checkpoint), state)

    @property
    def order(self) -> dict[str, Any]:
        return self.state.get("data_order", {})

    @property
    def date(self) -> str | None:
        """What the chat template took for today."""
        return self.state.get("date", self.state.get("written"))

    @property
    def teaches_stops(self) -> bool:
        """A run keeps the tokens that it began with."""
        return self.folder is None or self.state.get("teaches_stops", False)

    @property
    def began_before_0_4(self) -> bool:
        """That release changed the defaults for reading records, for long examples and for what is held out."""
        return bool(self.order) and self.state.get("began_before_0_4", True)


def may_go_on_from_before_0_4(args: TrainingArguments) -> bool:
    """By the checkpoint that the arguments name, or else those in their `output_dir`."""
    named = Path(str(args.resume_from_checkpoint), STATE_FILE)
    files = [named] if named.is_file() else Path(args.output_dir).glob(f"checkpoint-*/{STATE_FILE}")
    return any(gather(any(b'"began_before_0_4": false' not in file.read_bytes() for file in files)))


def data_order(loader: PackLoader) -> dict[str, Any]:
    """Everything that decides which examples make which update."""
    source, how = loader.source, loader.batching
    return {
        _DATA: source.fingerprint,
        "max_length": source.overlong.limit,
        "overlong": source.overlong.policy,
        "tokens per batch": how.capacity if how.examples is None else None,
        "examples per batch": how.examples,
        "train_sampling_strategy": how.order,
        "the data seed": how.seed,
        "dataloader_drop_last": how.drop_last and how.ranks,
        "processes x gradient_accumulation_steps": how.ranks * how.accumulation,
        "masking rates": list(vars(loader.packer.rates).values()),
        "stream_buffer_size": None if isinstance(source, Corpus) else loader.buffer_size,
    }


def save_state(
    checkpoint: Path, loader: PackLoader, args: TrainingArguments, *, tokens_per_forward: int, **facts: Any
) -> None:
    checkpoint.mkdir(parents=True, exist_ok=True)
    state = {"version": FORMAT_VERSION, "data_order": data_order(loader), "tokens_per_forward": tokens_per_forward}
    state |= {"optimizer": {name: getattr(args, name) for name in _OPTIMIZER if not args.save_only_model}} | facts
    (checkpoint / STATE_FILE).write_text(json.dumps(state, indent=2) + "\n")


def check_order(resumed: Resumed, loader: PackLoader, ignore_data_skip: bool, length_given: bool) -> int | None:
    """The pass size that the checkpoint's run had reached. Raises if this run would not continue that one."""
    changes, before = ["it was not written by PackingTrainer"], dict(resumed.order)
    if before:
        now = data_order(loader)
        now[_DATA] = gather(now[_DATA])[0]  # each rank may have a stream of its own, and the first one's is stored
        sizes = ("examples per batch", "processes x gradient_accumulation_steps")
        if (
            loader.batching.basis == "chosen"
            and len({order[sizes[0]] * order[sizes[1]] for order in (before, now)}) == 1
        ):
            before |= {name: now[name] for name in sizes}  # the same updates, on another number of processes
        before |= _read_otherwise(resumed, loader, now, length_given)
        changes = [
            f"{name} changed from {value} to {now[name]}" for name, value in before.items() if now[name] != value
        ]
    if changes:
        message = f"The packs of {resumed.folder} cannot be continued: {'; '.join(changes)}."
        if not ignore_data_skip:
            raise ValueError(
                f"{message} Restore that, or set ignore_data_skip=True to go on from the start of an epoch."
            )
        warnings.warn(f"hf_pack: {message}", stacklevel=2)
        return None
    return resumed.state["tokens_per_forward"]


def _read_otherwise(resumed: Resumed, loader: PackLoader, now: dict[str, Any], length_given: bool) -> dict[str, Any]:
    """The entries that may differ because an earlier release wrote them, which made other tokens of some records."""
    before = resumed.order
    if before[_DATA].removesuffix("+corrected") == now[_DATA]:  # a mark of releases 0.2 and 0.3
        return {_DATA: now[_DATA]}
    if "began_before_0_4" in resumed.state or not any(part.spec.encoder for part in loader.source.parts.values()):
        return {}
    warnings.warn(
        f"hf_pack: {resumed.folder} is of an earlier release, and the data does not give the tokens that it recorded. "
        "Either that release read some records otherwise, or the data has changed. Training resumes with the data as "
        "it is now. If its lengths differ, some examples may be seen twice or not at all in the rest of this epoch.",
        stacklevel=2,
    )
    rows = [(own["tokens per batch"] or 0) // own["max_length"] for own in (before, now)]
    follow = () if length_given or rows[0] != rows[1] else ("max_length", "tokens per batch")
    return {name: now[name] for name in (_DATA, *follow)}


def base_digest(model: nn.Module) -> str | None:
    """Of the frozen weights beneath an adapter, in bf16 so that a load in either precision gives the same.

    What a script may have drawn at random is left out: a pooler, the head that a trained copy stands in for, and added
    rows, which come after those that are sampled. A sharded model has none: what is gathered depends on what ran last.
    """
    if adapter_config(model) is None or is_sharded(model):
        return None
    samples = [
        weight.detach().flatten()[:SAMPLED].to("cpu", torch.bfloat16).view(torch.int16).numpy().tobytes()
        for name, weight in model.named_parameters()
        if weight.ndim > 1 and not (weight.requires_grad or weight.is_meta or hasattr(weight, "to_local"))
        if not any(part in name for part in ("original_module", "pooler", *getattr(model, "peft_config", ())))
    ]
    return gather(f"{zlib.crc32(b''.join(samples)):08x}" if samples else None)[0]


def refuse_another_model(resumed: Resumed, model: nn.Module, digest: str | None) -> None:
    assert resumed.folder is not None
    config, file = adapter_config(model), resumed.folder / "adapter_config.json"
    if config is None or not file.is_file():
        if config is None and file.is_file():
            raise ValueError(f"{resumed.folder} holds an adapter, and this model has none. Give it the same adapters.")
        if config is not None and (resumed.folder / "config.json").is_file():
            raise ValueError(f"{resumed.folder} holds a whole model, and this one has adapters. Leave them out.")
        return
    stored, now = json.loads(file.read_bytes()), config.to_dict()
    changes = [
        f"{name} was {stored[name]} and is {now[name]}"
        for name in _ADAPTER
        if name in stored and name in now and stored[name] != now[name]
    ]
    if untrained := _not_in(resumed.folder, model):
        changes.append(f"the adapters are on other layers, such as {untrained}")
    names = [str(values.get("base_model_name_or_path") or "") for values in (stored, now)]
    if digest and resumed.state.get("base"):
        if digest != resumed.state["base"]:
            changes.append(f"the base model {names[1]} has other weights, or another quantisation, than {names[0]} had")
    elif all(names) and Path(names[0]).resolve() != Path(names[1]).resolve():
        changes.append(f"the base model was {names[0]} and is {names[1]} (if it has only moved, correct {file.name})")
    if changes:
        raise ValueError(
            f"This would not continue the run of {resumed.folder}: {'; '.join(changes)}. Restore that, or {_AFRESH}."
        )


def _not_in(checkpoint: Path, model: nn.Module) -> str | None:
    """A layer that has an adapter in only one of the two."""
    if not (file := checkpoint / "adapter_model.safetensors").is_file() or not isinstance(model, PeftModel):
        return None
    with safe_open(file, "pt") as weights:
        stored = {name.partition(".lora_")[0] for name in weights.keys() if ".lora_" in name}  # noqa: SIM118
    now = {
        name.partition(".lora_")[0] for name, _ in model.named_parameters() if ".lora_" in name and ".default" in name
    }
    idle = set(bypassed_layers(model))  # which earlier releases adapted, as they did towers
    return min((name for name in (stored ^ now) - idle if not is_for_media(name)), default=None)


def learning_rates(optimizer: torch.optim.Optimizer) -> list[float | None]:
    return [group.get("initial_lr") for group in optimizer.param_groups]


def refuse_another_optimizer(resumed: Resumed, args: TrainingArguments) -> None:
    for name, value in resumed.state.get("optimizer", {}).items():
        if value != getattr(args, name):
            raise ValueError(_overruled(resumed, name, value, getattr(args, name)))


def refuse_another_rate(resumed: Resumed, asked: list[float | None], restored: list[float | None]) -> None:
    for new, old in zip(asked, restored, strict=True):
        if new and old and new != old:
            raise ValueError(_overruled(resumed, "learning_rate", old, new))


def _overruled(resumed: Resumed, name: str, old: float, new: float) -> str:
    return f"{resumed.folder} goes on with {name}={old:g}, not {new:g}. Restore that; or, for the new one, {_AFRESH}."


def without_idle_parameters(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    """Release 0.1.0 also put adapters on a vision tower. They never had a gradient, so they have no state."""
    for group, stored in zip(optimizer.param_groups, saved["param_groups"], strict=False):
        used = [key for key in stored["params"] if key in saved["state"]] or stored["params"][: len(group["params"])]
        if len(stored["params"]) > len(group["params"]) == len(used):
            stored["params"] = used
    return saved
