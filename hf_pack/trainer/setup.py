"""Changes that the options ask for in a model before it is trained."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from peft import PeftConfig
from torch import nn
from transformers import PreTrainedTokenizerBase, TrainingArguments, set_seed

from hf_pack.core.machine import gather
from hf_pack.core.options import PackingOptions
from hf_pack.data import labels
from hf_pack.data.chat.template import date_in
from hf_pack.data.encode import ChatOptions
from hf_pack.data.mixture import named_datasets
from hf_pack.data.parse import is_tokenised
from hf_pack.data.preparation import column_values
from hf_pack.data.shapes import Columns
from hf_pack.data.source import is_stream
from hf_pack.model.adapters import add_adapters, add_tokens
from hf_pack.model.inspection import backbones, read_traits, unwrap
from hf_pack.objectives.usual import schema_for
from hf_pack.training.forward import prepare


def named_columns(options: PackingOptions) -> Columns:
    parts = ("text", "text_pair", "prompt", "completion", "messages", "label")
    named = {part: getattr(options, f"{part}_column") for part in parts}
    return Columns(**named, unused=tuple(options.unused_columns or ()))


def chat_options(
    options: PackingOptions, tokenizer: PreTrainedTokenizerBase | None, processor: Any, date: str | None = None
) -> ChatOptions:
    """`date` is the day on which a resumed run began."""
    template = getattr(tokenizer, "chat_template", None) or getattr(processor, "chat_template", None)
    kwargs, today = options.chat_template_kwargs, date_in(tokenizer, template)
    today = today and (date or gather(today)[0])
    return ChatOptions(template, dict(kwargs) if isinstance(kwargs, dict) else {}, options.separate_turns, today)


def set_up_model(
    model: nn.Module,
    args: TrainingArguments,
    options: PackingOptions,
    tokenizer: PreTrainedTokenizerBase | None,
    peft_config: PeftConfig | None,
    dataset: Any,
) -> nn.Module:
    """`dataset` is where a classifier's labels get their names."""
    _adopt_label_names(model, dataset, named_columns(options))
    if options.add_tokens or peft_config is not None:
        set_seed(args.seed)  # new weights start alike in every run and on every rank
    new_tokens = add_tokens(model, tokenizer, options.add_tokens) if options.add_tokens else []
    if options.freeze_embeddings:
        if new_tokens and peft_config is None:
            raise ValueError("freeze_embeddings would leave add_tokens untrained. Drop one, or train adapters.")
        for backbone in backbones(unwrap(model)):
            backbone.get_input_embeddings().requires_grad_(False)
    if peft_config is not None:
        revision = (getattr(args, "model_init_kwargs", None) or {}).get("revision")
        model = add_adapters(model, peft_config, args.mixed_precision != "no", new_tokens, revision)
    prepare(model)
    return model


@contextmanager
def use_cache_kept(model: nn.Module | None, args: TrainingArguments) -> Iterator[None]:
    """The stock Trainer turns it off in the config, and so in what is saved. A pack never makes a cache anyway."""
    settings = getattr(getattr(model, "config", None), "__dict__", {})
    before = settings.get("use_cache")
    yield
    if not args.use_cache:
        settings.pop("use_cache", None)
        settings.update({} if before is None else {"use_cache": before})


def _adopt_label_names(model: nn.Module, dataset: Any, named: Columns) -> None:
    """Gives a classifier whose labels are still LABEL_0, LABEL_1, ... the names that the training data uses."""
    traits = read_traits(model)
    if not traits.classifies or traits.outputs in (None, 1) or traits.spans or traits.choices:
        return
    if traits.problem_type == "regression" or not all(name.startswith("LABEL_") for name in traits.label2id):
        return
    several = None if dataset is None else named_datasets(dataset)
    values: list[Any] = []
    declared: list[str] = []  # the first dataset's own order of its classes
    for part in several.values() if several else [dataset]:
        if part is not None and not is_stream(part) and len(part) and not is_tokenised(part[0]):
            column = schema_for(traits).recognise(part[0], named.among(part[0]) if several else named).label
            classes = list(labels.class_names(part, column))
            declared, values = (
                declared or classes,
                [*values, *(classes or (column_values(part, column) if column else ()))],
            )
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
        raise ValueError(
            f"{column!r} holds {len(names)} different labels ({', '.join(names[:8])}{', ...' * (len(names) > 8)}), "
            f"counting those once that differ only in spelling, but the model has {traits.outputs} outputs. Load it "
            f"with num_labels={len(names)}."
        )
    config.id2label, config.label2id = dict(enumerate(names)), {name: index for index, name in enumerate(names)}
