"""What the command line and the example scripts have in common. Importing it loads no torch."""

from __future__ import annotations

import logging
import os
import re
import signal
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hf_pack.core.text import printable

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase, Trainer, TrainingArguments

    from hf_pack.arguments import PackingArguments
    from hf_pack.data.holding_out import Halves
    from hf_pack.data.records import Data


_RANK_IS_GONE = "(?i)connection (closed|reset) by peer|gloo.*(broken pipe|timed out)|remote process exit"


@contextmanager
def plain_errors(program: str) -> Iterator[None]:
    """A user's mistake ends in one message and exit status 1. HF_PACK_TRACEBACK=1 shows where it was raised."""
    formatter = warnings.formatwarning
    warnings.formatwarning = lambda message, *_, **__: f"warning: {printable(str(message))}\n"
    logging.getLogger("bitsandbytes.backends.cpu.ops").addFilter(_is_of_use)
    warnings.filterwarnings("ignore", ".*(reduce_scatter|all_gather_into)_tensor.* deprecated")  # by ZeRO, in each step
    try:
        yield
    except KeyboardInterrupt as stop:
        print(f"\n{program}: {stop if stop.args else 'stopped.'}", file=sys.stderr)
        sys.exit(128 + signal.SIGINT)
    except Exception as error:
        expected = isinstance(error, ValueError | OSError | ImportError) or type(error).__name__ == "OutOfMemoryError"
        is_alone = isinstance(error, RuntimeError) and re.search(_RANK_IS_GONE, str(error))
        if not (expected or is_alone) or os.environ.get("HF_PACK_TRACEBACK"):
            raise
        if is_alone:
            sys.exit(
                f"{program}: error: another process of this run has ended, or cannot be reached. Its output says why. "
                "--resume_from_checkpoint true goes on from the last checkpoint."
            )
        sys.exit(f"{program}: error: {printable(str(error))}")
    finally:
        warnings.formatwarning = formatter


def _is_of_use(record: logging.LogRecord) -> bool:
    """When PEFT imports bitsandbytes, that looks for a CPU kernel for inference, which training never calls."""
    return "gemm_4bit_forward" not in record.getMessage()


def refuse_switches(args: TrainingArguments) -> None:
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


def save_config(flags: object, args: TrainingArguments) -> None:
    """Writes what `parse_flags` returned to `output_dir`, as a file for `--config` that repeats the run."""
    from hf_pack.flags import save

    save(flags, args)


def keep_earlier_work(trainer: Trainer) -> None:
    """For a trainer other than ours: unless it resumes, what a run has left in `output_dir` moves to `_earlier`."""
    from hf_pack.trainer.earlier import set_aside_run

    if trainer.args.should_save and not trainer.args.resume_from_checkpoint:
        set_aside_run(Path(trainer.args.output_dir), trainer.model)


def weights_dtype(args: TrainingArguments, frozen: bool) -> str:
    """Frozen weights are loaded in the precision that is computed in. Trained ones need fp32, or updates vanish."""
    return {"bf16": "bfloat16", "fp16": "float16"}.get(args.mixed_precision, "float32") if frozen else "float32"


def held_out(data: Data, args: PackingArguments | None = None, by: str | None = None) -> tuple[Data, Data]:
    """Training and evaluation data, which share no prompt: a seeded random tenth is held out, or a stream's first.

    `args` say which columns hold the prompt, unless `by` names one, and which checkpoint is resumed.
    """
    from hf_pack.data.holding_out import NOTHING

    ((train, evaluation),) = held_out_of_each([data], args, by)
    if evaluation is None:
        raise ValueError(NOTHING)
    return train, evaluation


def held_out_of_each(
    datasets: Sequence[Data], args: PackingArguments | None, by: str | None = None, amount: float | None = None
) -> list[Halves]:
    """No prompt that one holds out is trained on in another. One whose examples are all the same holds out None."""
    from hf_pack.data.holding_out import hold_out, hold_out_before_0_4
    from hf_pack.data.options import named_columns
    from hf_pack.data.shapes import Columns

    if args is not None and _began_before_0_4(args):
        return list(map(hold_out_before_0_4, datasets))
    return hold_out(datasets, Columns(text=by) if by or args is None else named_columns(args), amount)


def _began_before_0_4(args: PackingArguments) -> bool:
    from hf_pack.training.checkpoints import to_resume
    from hf_pack.training.resume import Resumed

    return Resumed.of(to_resume(args.resume_from_checkpoint, args.output_dir)).began_before_0_4


def load_held_out(path_or_hub_name: str, split: str | None = None, **options: Any) -> Data:
    """`load_examples` for evaluation: without a `split`, it takes `validation`, else `test`, else all there is."""
    from hf_pack.data.files import MissingSplit, load_examples

    if split is not None:
        return load_examples(path_or_hub_name, split=split, **options)
    for name in ("validation", "test"):
        with suppress(MissingSplit):
            return load_examples(path_or_hub_name, split=name, **options)
    warnings.warn(f"{path_or_hub_name} has no validation or test split, so its train split is evaluated.", stacklevel=2)
    return load_examples(path_or_hub_name, **options)


def load_tokenizer(name: str, trust_remote_code: bool = False) -> PreTrainedTokenizerBase:
    """With the chat template of the model's processor, if only that has one."""
    from hf_pack.model import loading

    return loading.load_tokenizer(name, trust_remote_code)


def describe_labels(data: Data, args: PackingArguments, model: str | None = None) -> tuple[bool, dict[str, Any]]:
    """Whether the labels tag words, and the `from_pretrained` options for a head that fits them.

    If `model` has a head for just these labels, they keep its order. A head of another size is replaced.
    """
    from transformers import AutoConfig

    from hf_pack.core.traits import Task, Traits
    from hf_pack.data import labels
    from hf_pack.data.options import named_columns
    from hf_pack.data.shapes import WORDS, normal_name
    from hf_pack.objectives.usual import schema_for
    from hf_pack.training.old_checkpoints import head_before_0_4

    names = map(normal_name, [args.text_column] if args.text_column else WORDS)
    first = {normal_name(name): value for name, value in data[0].items()}
    words = any(isinstance(labels.read_label(first.get(name)), list) for name in names)
    schema = schema_for(Traits(Task.TOKENS if words else Task.SEQUENCE))
    column = schema.recognise(data.column_names, named_columns(args)).label
    if column is None:
        raise ValueError(f"None of the columns {data.column_names} is known as the label. Name it with label_column.")
    if _began_before_0_4(args):
        return words, head_before_0_4(data[column])
    known = AutoConfig.from_pretrained(model).label2id if model else None
    described = labels.describe(data[column], are_tags=words)
    return words, labels.head_options(described, labels.class_names(data, column), known or {})


def save_with_column(source: str, path: str | os.PathLike[str], name: str, values: Sequence[object]) -> None:
    """The rows of `source` as they were written, each with its value in a new column. `path` says the format.

    A file that is there already moves to `_earlier`.
    """
    from hf_pack.data.files import load_examples
    from hf_pack.data.files.export import write_beside
    from hf_pack.trainer.earlier import set_aside

    write_beside(load_examples(source), {name: values}, Path(path), partial(set_aside, Path(path).parent))
