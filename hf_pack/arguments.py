"""The options of packing, as `TrainingArguments`, and the defaults that depend on the job."""

from dataclasses import dataclass

from transformers import TrainingArguments

from hf_pack.core.machine import set_timeout
from hf_pack.core.options import PackingOptions
from hf_pack.evaluation.metrics import settle_direction

# With adapters, and without.
LEARNING_RATES = {"targets": (3e-4, TrainingArguments.learning_rate), "pairs": (2e-5, 1e-6), "reward": (1e-4, 1e-5)}


@dataclass
class PackingArguments(PackingOptions, TrainingArguments):
    """`TrainingArguments`, and the options of packing. `docs/arguments.md` lists them."""

    def __post_init__(self) -> None:
        self.validate()
        self._direction_given = self.greater_is_better is not None
        super().__post_init__()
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
