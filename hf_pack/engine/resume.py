"""What a checkpoint records about packing, so that a resumed run either continues exactly or says why it cannot."""

import json
import warnings
from pathlib import Path
from typing import Any

import torch

from hf_pack.core.ranks import gather
from hf_pack.data.source import CORRECTED, Corpus
from hf_pack.engine.loaders import PackLoader

STATE_FILE = "packing_state.json"
FORMAT_VERSION = 1
_DATA = "the training data"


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


def save_state(checkpoint: Path, loader: PackLoader, tokens_per_forward: int) -> None:
    checkpoint.mkdir(parents=True, exist_ok=True)
    state = {"version": FORMAT_VERSION, "data_order": data_order(loader), "tokens_per_forward": tokens_per_forward}
    (checkpoint / STATE_FILE).write_text(json.dumps(state, indent=2) + "\n")


def check_state(checkpoint: Path, loader: PackLoader, ignore_data_skip: bool, length_given: bool) -> int | None:
    """The pass size that the checkpoint's run had reached. Raises if this run would not continue that one."""
    if not (checkpoint / STATE_FILE).is_file():
        changes, state = ["it was not written by PackingTrainer"], {}
    else:
        state = json.loads((checkpoint / STATE_FILE).read_text())
        if state["version"] > FORMAT_VERSION:
            raise ValueError(f"{checkpoint} was written by a newer hf_pack. Upgrade to resume from it.")
        before, now = state["data_order"], data_order(loader)
        now[_DATA] = gather(now[_DATA])[0]  # each rank may have a stream of its own, and the first one's is stored
        before |= _corrected(checkpoint, before, now, length_given)
        changes = [
            f"{name} changed from {value} to {now[name]}" for name, value in before.items() if now[name] != value
        ]
    if changes:
        message = f"The packs of {checkpoint} cannot be continued: {'; '.join(changes)}."
        if not ignore_data_skip:
            raise ValueError(
                f"{message} Restore that, or set ignore_data_skip=True to go on from the start of an epoch."
            )
        warnings.warn(f"hf_pack: {message}", stacklevel=2)
        return None
    return state["tokens_per_forward"]


def _corrected(checkpoint: Path, before: dict[str, Any], now: dict[str, Any], length_given: bool) -> dict[str, Any]:
    """The entries that may differ because this release reads the same data better than the one that wrote them."""
    then, fingerprint = before[_DATA], now[_DATA]
    if then.endswith(CORRECTED) or not fingerprint.endswith(CORRECTED):
        return {}
    if then + CORRECTED == fingerprint and now["stream_buffer_size"] is None:  # a stream's says nothing of targets
        return {_DATA: fingerprint}
    warnings.warn(
        f"hf_pack: {checkpoint} was written by release 0.1.0, whose targets for data of this kind have since been "
        "corrected. Training resumes with the corrected targets, so the loss may jump. If that changes the length of "
        "examples, the rest of this epoch is packed anew, and some may be seen twice or not at all in it. A change "
        "that you made to the data cannot be told from the correction.",
        stacklevel=2,
    )
    rows = [(own["tokens per batch"] or 0) // own["max_length"] for own in (before, now)]
    follow = () if length_given or rows[0] != rows[1] else ("max_length", "tokens per batch")
    return {name: now[name] for name in (_DATA, *follow)}


def learning_rates(optimizer: torch.optim.Optimizer) -> list[float | None]:
    return [group.get("initial_lr") for group in optimizer.param_groups]


def warn_of_other_settings(
    checkpoint: Path, model: torch.nn.Module, asked: list[float | None], restored: list[float | None]
) -> None:
    for new, old in [pair for pair in zip(asked, restored, strict=True) if all(pair) and pair[0] != pair[1]][:1]:
        warnings.warn(
            f"hf_pack: training goes on at the learning rate of {checkpoint}, {old:g}, not at {new:g}. For the new "
            "one, load the checkpoint as the model and start without resume_from_checkpoint.",
            stacklevel=2,
        )
    config = getattr(model, "peft_config", {}).get("default")
    if config is None or not (file := checkpoint / "adapter_config.json").is_file():
        return
    stored = json.loads(file.read_bytes())
    changes = [
        f"{name} was {stored[name]} and is {now}"
        for name in ("base_model_name_or_path", "lora_alpha", "lora_dropout", "use_rslora")
        if (now := getattr(config, name, None)) is not None
        and stored.get(name) is not None
        and Path(str(now)).resolve() != Path(str(stored[name])).resolve()
    ]
    if changes:
        warnings.warn(
            f"hf_pack: this does not continue the run of {checkpoint}, unless only a name changed: "
            f"{'; '.join(changes)}.",
            stacklevel=2,
        )


def without_idle_parameters(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    """Release 0.1.0 also put adapters on a vision tower. They never had a gradient, so they have no state."""
    for group, stored in zip(optimizer.param_groups, saved["param_groups"], strict=False):
        used = [key for key in stored["params"] if key in saved["state"]] or stored["params"][: len(group["params"])]
        if len(stored["params"]) > len(group["params"]) == len(used):
            stored["params"] = used
    return saved
