"""The options of packing, as `TrainingArguments`, and the defaults that depend on the job."""

from dataclasses import dataclass

from transformers import TrainingArguments

from hf_pack.core.options import PackingOptions
from hf_pack.core.ranks import set_timeout
from hf_pack.evaluation.best import lower_is_better

# With adapters, and without.
LEARNING_RATES = {"targets": (3e-4, TrainingArguments.learning_rate), "pairs": (2e-5, 1e-6), "reward": (1e-4, 1e-5)}


@dataclass
class PackingArguments(PackingOptions, TrainingArguments):
    """`TrainingArguments`, and the options of packing. `docs/arguments.md` lists them."""

    def __post_init__(self) -> None:
        self.validate()
        direction = vars(self)["greater_is_better"]
        super().__post_init__()
        if direction is None and lower_is_better(self.metric_for_best_model):
            self.greater_is_better = False
        set_timeout(self.ddp_timeout)


def gives_a_learning_rate(args: TrainingArguments) -> bool:
    """A default is known by being the very object, so a user's 5e-5 is theirs, however and whenever it was set."""
    return not any(args.learning_rate is rate for rates in LEARNING_RATES.values() for rate in rates)
