"""What a trainer's arguments say about reading its data."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from torch import nn
from transformers import PreTrainedTokenizerBase, ProcessorMixin, TrainingArguments

from hf_pack.compat.arguments import is_sft_config, trl_kind
from hf_pack.core.machine import gather
from hf_pack.core.options import PackingOptions
from hf_pack.data import labels
from hf_pack.data.chat.template import date_in
from hf_pack.data.options import DataOptions
from hf_pack.data.parse import is_tokenised
from hf_pack.data.records import Data, Record, column_values, is_stream, named_datasets
from hf_pack.data.schemas import Schema
from hf_pack.data.shapes import Columns
from hf_pack.model.inspection import read_traits, unwrap
from hf_pack.objectives.usual import schema_for
from hf_pack.training.resume import Resumed


def data_options(
    schema: Schema,
    args: TrainingArguments,
    options: PackingOptions,
    *,
    tokenizer: PreTrainedTokenizerBase | None,
    processor: PreTrainedTokenizerBase | ProcessorMixin | None,
    transforms: Sequence[Callable[[Record], Record]],
    mixes: bool,
    resumed: Resumed,
) -> DataOptions:
    template = getattr(tokenizer, "chat_template", None) or getattr(processor, "chat_template", None)
    today = date_in(tokenizer, template)
    return replace(
        DataOptions.of(options, schema, tokenizer),
        progress=not args.disable_tqdm and args.local_process_index == 0,
        transforms=tuple(transforms),
        assistant_only=args.assistant_only_loss if is_sft_config(args) else None,
        chat_template=template,
        date=today and (resumed.date or gather(today)[0]),
        one_of_several=mixes,
        joins_prompts=bool(trl_kind(args)) or resumed.began_before_0_4,
        as_before_0_4=resumed.began_before_0_4,
    )


def adopt_label_names(model: nn.Module, dataset: Data, named: Columns) -> None:
    """Gives a classifier whose labels are still LABEL_0, LABEL_1, ... the names that the training data uses."""
    schema = schema_for(traits := read_traits(model))
    if not schema.names_classes or traits.outputs is None or traits.outputs == 1:
        return
    if traits.problem_type == "regression" or not all(name.startswith("LABEL_") for name in traits.label2id):
        return
    several = None if dataset is None else named_datasets(dataset)
    values: list[object] = []
    declared: list[str] = []  # the first dataset's own order of its classes
    for part in several.values() if several else [dataset]:
        if part is not None and not is_stream(part) and len(part) and not is_tokenised(part[0]):
            column = schema.recognise(part[0], named.among(part[0]) if several else named).label
            classes = list(labels.class_names(part, column))
            declared = declared or classes
            values += classes or (column_values(part, column) if column else ())
    if all(value is None for value in values) or (declared and len(declared) < traits.outputs and values == declared):
        return
    config = unwrap(model).config
    if set(map(str, values)) <= set(declared):
        names = declared
    else:
        _, problem_type, names = labels.describe(values, are_tags=not traits.pooled, are_classes=True)
        config.problem_type = config.problem_type or (problem_type if problem_type.startswith("multi") else None)
    are_indices = all(name.isdecimal() and int(name) < traits.outputs for name in names)
    if labels.knows(traits, names) or (are_indices and len(names) < traits.outputs):
        return
    if len(names) != traits.outputs:
        shown = ", ".join([*names[:8], "..."] if names[8:] else names)
        raise ValueError(
            f"{column!r} holds {len(names)} different labels ({shown}), counting those once that differ only in "
            f"spelling, but the model has {traits.outputs} outputs. Load it with num_labels={len(names)}."
        )
    config.id2label, config.label2id = dict(enumerate(names)), {name: index for index, name in enumerate(names)}
