"""The options of packing, as `TrainingArguments`."""

from dataclasses import dataclass

from transformers import TrainingArguments

from hf_pack.core.options import PackingOptions
from hf_pack.core.ranks import set_timeout


@dataclass
class PackingArguments(PackingOptions, TrainingArguments):
    """`TrainingArguments`, and the options of packing. `docs/arguments.md` lists them."""

    def __post_init__(self) -> None:
        self.validate()
        super().__post_init__()
        set_timeout(self.ddp_timeout)
