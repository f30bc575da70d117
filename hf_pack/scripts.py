"""What the command line and the example scripts have in common. Importing it loads no torch."""

import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from datasets import Dataset
    from transformers import TrainingArguments

    from hf_pack.arguments import PackingArguments

MOST_HELD_OUT = 500


@contextmanager
def plain_errors(program: str) -> Iterator[None]:
    """A user's mistake ends in one message and exit status 1. HF_PACK_TRACEBACK=1 shows where it was raised."""
    formatter, warnings.formatwarning = warnings.formatwarning, lambda message, *_, **__: f"warning: {message}\n"
    logging.getLogger("bitsandbytes.backends.cpu.ops").addFilter(_is_of_use)
    try:
        yield
    except Exception as error:
        expected = isinstance(error, ValueError | OSError | ImportError) or type(error).__name__ == "OutOfMemoryError"
        if not expected or os.environ.get("HF_PACK_TRACEBACK"):
            raise
        sys.exit(f"{program}: error: {error}")
    finally:
        warnings.formatwarning = formatter


def _is_of_use(record: logging.LogRecord) -> bool:
    """When PEFT imports bitsandbytes, that looks for a CPU kernel for inference, which training never calls."""
    return "gemm_4bit_forward" not in record.getMessage()


def refuse_switches(args: "TrainingArguments") -> None:
    """For a script that always trains and evaluates, and never predicts."""
    for name, always in (("do_train", True), ("do_eval", True), ("do_predict", False)):
        if name in args._given and args._flags[name] != always:
            raise ValueError(f"--{name} {str(not always).lower()} is not offered by this script. Remove it.")


def parse_flags(flags: type, arguments: type, **defaults: Any) -> Any:
    """Both dataclasses, filled from the command line and from `--config FILE`. `defaults` replace those of `arguments`.

    Unless told otherwise, a GPU computes in half precision, and a CPU on all its cores. Where neither a batch size nor
    a ratio is given, `PackingTrainer` chooses the size of an update, from the default batch size upwards.
    """
    from hf_pack.flags import parse

    return parse(flags, arguments, defaults)


def save_config(flags: Any, args: "TrainingArguments") -> None:
    """Writes what `parse_flags` returned to `output_dir`, as a file for `--config` that repeats the run."""
    from hf_pack.flags import save

    save(flags, args)


def weights_dtype(args: "TrainingArguments", frozen: bool) -> str:
    """Frozen weights are loaded in the precision that is computed in. Trained ones need fp32, or updates vanish."""
    return {"bf16": "bfloat16", "fp16": "float16"}.get(args.mixed_precision, "float32") if frozen else "float32"


def held_out(data: Any) -> tuple[Any, ...]:
    """Training and evaluation data: a seeded random tenth is held out, or the head of a stream."""
    import numpy as np

    if not hasattr(data, "__len__"):
        found = len(list(data.take(MOST_HELD_OUT // 5 + 1)))
        size = found - 1 if found > MOST_HELD_OUT // 5 else max(1, found // 10)
        return data.skip(size), data.take(size)
    if len(data) < 2:
        raise ValueError("There is only one example, so none can be held out. Pass --eval_dataset.")
    size = max(1, min(MOST_HELD_OUT, len(data) // 10))
    order = np.random.default_rng(0).permutation(len(data))
    parts = np.sort(order[size:]), np.sort(order[:size])
    return tuple([data[row] for row in rows] if isinstance(data, list) else data.select(rows) for rows in parts)


def load_held_out(path_or_hub_name: str, split: str | None = None, **options: Any) -> Any:
    """`load_examples` for evaluation: without a `split`, it takes `validation`, else `test`, else all there is."""
    from hf_pack.io.files import load_examples
    from hf_pack.io.splits import MissingSplit

    if split is not None:
        return load_examples(path_or_hub_name, split=split, **options)
    for name in ("validation", "test"):
        with suppress(MissingSplit):
            return load_examples(path_or_hub_name, split=name, **options)
    warnings.warn(f"{path_or_hub_name} has no validation or test split, so its train split is evaluated.", stacklevel=2)
    return load_examples(path_or_hub_name, **options)


def load_tokenizer(name: str, trust_remote_code: bool = False) -> Any:
    """With the chat template of the model's processor, if only that has one."""
    from hf_pack.model import auto

    return auto.load_tokenizer(name, trust_remote_code)


def describe_labels(data: "Dataset", args: "PackingArguments") -> tuple[bool, dict[str, Any]]:
    """Whether the labels tag words, and the `from_pretrained` options for a head that fits them."""
    from hf_pack.core.traits import Task, Traits
    from hf_pack.data.labels import label_names
    from hf_pack.data.shapes import WORDS, normal_name
    from hf_pack.engine.setup import named_columns
    from hf_pack.objectives.usual import schema_for

    names = [args.text_column] if args.text_column else WORDS
    words = any(
        isinstance(value, list) for name, value in data[0].items() if normal_name(name) in map(normal_name, names)
    )
    schema = schema_for(Traits(Task.TOKENS if words else Task.SEQUENCE))
    column = schema.recognise(data.column_names, named_columns(args)).label
    if column is None:
        raise ValueError(f"None of the columns {data.column_names} is known as the label. Name it with label_column.")
    values = [value for value in data[column] if value is not None]
    if classes := label_names(values):
        return words, {"id2label": dict(enumerate(classes)), "label2id": {name: at for at, name in enumerate(classes)}}
    if words:
        return True, {"num_labels": max(map(max, values)) + 1}
    if isinstance(values[0], list):
        return False, {"num_labels": len(values[0])}
    return False, {"num_labels": 1 if any(isinstance(value, float) for value in values) else max(2, max(values) + 1)}
