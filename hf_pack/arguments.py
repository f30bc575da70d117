"""`PackingArguments`, the defaults that depend on the job, and the arguments as they may be shown to others."""

import copy
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from transformers import TrainingArguments

from hf_pack.core.machine import set_timeout
from hf_pack.core.options import PackingOptions
from hf_pack.core.patches import Patch

# With adapters, and without.
LEARNING_RATES = {"targets": (3e-4, TrainingArguments.learning_rate), "pairs": (2e-5, 1e-6), "reward": (1e-4, 1e-5)}
CONFIG_TEXT = "_resolved_config"  # on a script's arguments: the text of the config that repeats its run
COMMAND = "_repeating_command"  # the command that reads that config
HELD_OUT_DIGEST = "_held_out_digest"
_LOWER_IS_BETTER = ("perplexity", "mse", "rmse", "mae", "wer", "cer", "rewards/rejected", "logps/rejected")
_SECRET = re.compile(r"(^|[_-])(token|(api|access|secret|wandb)[_-]key|password|secret|authorization)$")
_MARKUP = re.compile(r"<.*>|\[.*]")  # as in `eos_token`, which is text
_LOCAL = ("_flags", CONFIG_TEXT, COMMAND)  # what a script was called with, which holds the paths of its data


@dataclass
class PackingArguments(PackingOptions, TrainingArguments):
    """`TrainingArguments`, and the options of packing. `docs/arguments.md` lists them."""

    def __post_init__(self) -> None:
        self.validate()
        direction_given = self.greater_is_better is not None
        self.fsdp: Any = {"true": True, "false": False}.get(str(self.fsdp).lower(), self.fsdp)  # as switches are typed
        super().__post_init__()
        self._guessed_direction = None if direction_given else self.greater_is_better
        settle_direction(self)
        set_timeout(self.ddp_timeout)


def gives_a_learning_rate(args: TrainingArguments) -> bool:
    """A default is known by being the very object, so a user's 5e-5 is theirs, however and whenever it was set."""
    return not any(args.learning_rate is rate for rates in LEARNING_RATES.values() for rate in rates)


def set_default_learning_rate(args: TrainingArguments, kind: str, has_adapters: bool, adds_adapters: bool) -> None:
    """A script that the stock Trainer could run, with its own adapters and plain arguments, keeps the stock rate."""
    is_stock = kind == "targets" and not adds_adapters and not isinstance(args, PackingArguments)
    if not gives_a_learning_rate(args):
        args.learning_rate = LEARNING_RATES[kind][is_stock or not has_adapters]


def settle_direction(args: TrainingArguments, datasets: Collection[str] = ()) -> None:
    """Sets `greater_is_better`, unless the user has. The stock guess is True for every name but a loss's.

    Plain `TrainingArguments` keep no trace of having guessed, so there a True is taken for the guess.
    """
    metric, direction = (args.metric_for_best_model or "").removeprefix("eval_"), args.greater_is_better
    if not metric or direction not in (None, getattr(args, "_guessed_direction", direction)):
        return
    names = {metric, *(metric.removeprefix(f"{dataset}_") for dataset in datasets)}
    if not names.isdisjoint(_LOWER_IS_BETTER):
        args.greater_is_better = args._guessed_direction = False
    elif direction is None:  # the metric was set later
        args.greater_is_better = args._guessed_direction = not metric.endswith("loss")


def without_secrets(values: Mapping[str, object]) -> dict[str, object]:
    """At any depth, as in `model_init_kwargs`."""
    return {
        name: without_secrets(value) if type(value) is dict else value
        for name, value in values.items()
        if not (isinstance(value, str) and _SECRET.search(str(name).lower()) and not _MARKUP.fullmatch(value))
    }


def public_copy(args: TrainingArguments) -> TrainingArguments:
    public = copy.copy(args)
    kept = without_secrets(vars(args))
    vars(public).update({name: None if name in _LOCAL else kept.get(name) for name in vars(args)})
    return public


def nested_secrets_hidden(args: TrainingArguments) -> list[Patch]:
    """Loggers write the arguments out, and mask only the fields whose own name ends in `_token`."""
    nested = {name: value for name, value in vars(args).items() if type(value) is dict}
    return [Patch(args, name, kept) for name, kept in without_secrets(nested).items() if kept != nested[name]]
