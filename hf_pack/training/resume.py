"""What a checkpoint records about packing, so that a resumed run either continues its packs or says why it cannot.

Changed records stop a resume. The same records may give other tokens in another release: the run then goes on with
those, and says so. Checkpoints without a fingerprint of the records, as those of release 0.2.0, get the benefit of that
doubt.
"""

import json
import warnings
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, Any

from transformers import TrainingArguments

from hf_pack import __version__
from hf_pack.core.machine import gather
from hf_pack.data.source import Corpus
from hf_pack.training.old_checkpoints import has_fingerprint

if TYPE_CHECKING:
    from hf_pack.training.loaders import PackLoader

STATE_FILE = "packing_state.json"
FORMAT_VERSION = 1
_OPTIMIZER = ("weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon")  # a checkpoint's would overrule them
_DATA, _TOKENS, _EXAMPLES = "the training data", "tokens per batch", "examples per batch"
_BATCHES = "processes x gradient_accumulation_steps"


class DataOrder(dict[str, Any]):
    """Everything that decides which examples make which update, by the names that errors give them."""

    @classmethod
    def of(cls, loader: "PackLoader") -> "DataOrder":
        source, batching = loader.source, loader.batching
        order = {
            _DATA: source.fingerprint,
            "max_length": source.overlong.limit,
            "overlong": source.overlong.policy,
            _TOKENS: batching.capacity if batching.examples is None else None,
            _EXAMPLES: batching.examples,
            "train_sampling_strategy": batching.order,
            "the data seed": batching.seed,
            "dataloader_drop_last": batching.drop_last and batching.ranks,
            _BATCHES: batching.ranks * batching.accumulation,
            "masking rates": list(vars(loader.packer.rates).values()),
            "stream_buffer_size": None if isinstance(source, Corpus) else loader.buffer_size,
        }
        for images in filter(None, (part.spec.images for part in source.parts.values())):
            order |= {f"the processor's {name}": value for name, value in images.processing.settings.items()}
        return cls(order)

    @property
    def tokens_per_batch(self) -> int | None:
        return self.get(_TOKENS)

    @property
    def examples_per_update(self) -> int | None:
        return self.get(_EXAMPLES) and self[_EXAMPLES] * self[_BATCHES]

    @property
    def rows_per_batch(self) -> int:
        return (self[_TOKENS] or 0) // self["max_length"]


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
    def order(self) -> DataOrder:
        return DataOrder(self.state.get("data_order", {}))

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


def save_state(
    checkpoint: Path, loader: "PackLoader", args: TrainingArguments, *, tokens_per_forward: int, **facts: object
) -> None:
    fixed = (*_OPTIMIZER, "learning_rate") if args.deepspeed_plugin else _OPTIMIZER  # its schedules keep no first rate
    state = {
        "version": FORMAT_VERSION,
        "release": __version__,
        "records": loader.source.records_fingerprint,
        "data_order": DataOrder.of(loader),
        "tokens_per_forward": tokens_per_forward,
        "optimizer": {name: getattr(args, name) for name in fixed if not args.save_only_model},
    }
    checkpoint.mkdir(parents=True, exist_ok=True)
    (checkpoint / STATE_FILE).write_text(json.dumps(state | facts, indent=2) + "\n")


def check_order(resumed: Resumed, loader: "PackLoader", ignore_data_skip: bool, length_given: bool) -> int | None:
    """The pass size that the checkpoint's run had reached. Raises if this run would not continue that one."""
    changes = _changes(resumed, loader, length_given) if resumed.order else ["it was not written by PackingTrainer"]
    if not changes:
        return resumed.state["tokens_per_forward"]
    message = f"The packs of {resumed.folder} cannot be continued: {'; '.join(changes)}."
    if not ignore_data_skip:
        raise ValueError(f"{message} Restore that, or set ignore_data_skip=True to go on from the start of an epoch.")
    warnings.warn(f"hf_pack: {message}", stacklevel=2)
    return None


def _changes(resumed: Resumed, loader: "PackLoader", length_given: bool) -> list[str]:
    before, now, source = resumed.order, DataOrder.of(loader), loader.source
    free = {_DATA}  # the entries that are not compared
    if loader.batching.basis == "chosen" and before.examples_per_update == now.examples_per_update:
        free |= {_EXAMPLES, _BATCHES}  # the same updates, on another number of processes
    # Each rank may have a stream of its own, and the first one's is stored.
    same_tokens, records = gather((has_fingerprint(source, before[_DATA]), source.records_fingerprint))[0]
    data_changed = resumed.state.get("records", records) != records
    if resumed.state.get("release") == __version__ or not any(part.spec.raw for part in source.parts.values()):
        data_changed |= not same_tokens  # no release can be the cause
    elif not (same_tokens or data_changed):
        _warn_of_other_tokens(resumed)
        if not length_given and before.rows_per_batch == now.rows_per_batch:
            free |= {"max_length", _TOKENS}  # which follow from the lengths
    changed = [name for name in before if name not in free and before[name] != now.get(name)]
    changes = [f"{name} changed from {before[name]} to {now.get(name)}" for name in changed]
    return [f"{_DATA} changed", *changes] if data_changed else changes


def _warn_of_other_tokens(resumed: Resumed) -> None:
    release = f"release {resumed.state['release']}" if "release" in resumed.state else "an earlier release"
    if "records" in resumed.state:
        cause = (
            "The records are the same, so that release read them otherwise, or the tokenizer or an option has changed"
        )
    else:
        cause = "Either that release read some records otherwise, or the data has changed"
    warnings.warn(
        f"hf_pack: {resumed.folder} is of {release}, and the data does not give the tokens that it recorded. {cause}. "
        "Training resumes with the data as it is now. If its lengths differ, some examples may be seen twice or not at "
        "all in the rest of this epoch.",
        stacklevel=2,
    )
