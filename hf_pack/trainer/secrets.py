"""Tokens and keys stay out of everything that is written or uploaded."""

import copy
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from transformers import TrainingArguments
from transformers.utils import hf_api

from hf_pack.model.patches import Patch, patched
from hf_pack.trainer.earlier import CONFIG_TEXT, EARLIER, RESUMED_CONFIG, RUN_CONFIG
from hf_pack.training.checkpoints import STAGING

_SECRET = re.compile(r"(^|[_-])(token|(api|access|secret|wandb)[_-]key|password|secret|authorization)$")
_MARKUP = re.compile(r"<.*>|\[.*]")  # as in `eos_token`, which is text
_LOCAL = ("_flags", CONFIG_TEXT)  # what a script was called with, which holds the paths of its data
_NOT_UPLOADED = [
    f"*{RUN_CONFIG}",
    f"*{RESUMED_CONFIG}",
    f"*/{EARLIER}/*",
    f"*/{STAGING}/*",
    "earlier_*/*",
    ".unfinished/*",
    *(f"*.{kind}" for kind in ("csv", "tsv", "jsonl", "ndjson", "parquet")),  # data, and predictions that hold it
]


def without_secrets(values: Mapping[str, Any]) -> dict[str, Any]:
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


@contextmanager
def public_uploads(token: str | None, earlier_models: Callable[[], list[str]]) -> Iterator[None]:
    """For the stock Trainer's pushes, which would take the token from the arguments and upload local paths."""
    upload = hf_api().upload_folder

    def upload_folder(**options: Any) -> Any:
        ignored = [*(options.get("ignore_patterns") or ()), *_NOT_UPLOADED, *(f"{name}/*" for name in earlier_models())]
        return upload(**options | {"token": options.get("token") or token, "ignore_patterns": ignored})

    with patched([Patch(hf_api(), "upload_folder", upload_folder)]):
        yield
