"""Changes that the options ask for in a model before it is trained.

JOINED What a trainer's attributes amount to at this moment. It is worked out anew for each run, so nothing goes stale.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from peft import PeftConfig
from torch import nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin, TrainingArguments, set_seed

from hf_pack.compat.arguments import CollatedAlone, Collator, models_language, only_pads
from hf_pack.compat.collator import DataCollatorForPacking
from hf_pack.core.options import PackingOptions
from hf_pack.core.pack import Batch
from hf_pack.core.traits import Traits
from hf_pack.data.options import named_columns
from hf_pack.data.overlong import frame_ids
from hf_pack.data.pairs import Pairs, holds_pairs
from hf_pack.data.parse import LABELS
from hf_pack.data.records import Record
from hf_pack.data.schemas import Masker, MaskingRates
from hf_pack.model.adapters import add_adapters, add_tokens
from hf_pack.model.inspection import backbones, read_traits, unwrap
from hf_pack.objectives.objective import Objective, held_by, models_of
from hf_pack.objectives.preference import PairLoss
from hf_pack.objectives.usual import TargetLoss, schema_for
from hf_pack.trainer.data_options import adopt_label_names, data_options
from hf_pack.training.forward import prepare
from hf_pack.training.inputs import DatasetCache, Inputs
from hf_pack.training.loss import Loss
from hf_pack.training.packer import Packer
from hf_pack.training.resume import Resumed


def set_up_model(
    model: nn.Module,
    args: TrainingArguments,
    options: PackingOptions,
    tokenizer: PreTrainedTokenizerBase | None,
    peft_config: PeftConfig | None,
    dataset: Any,
) -> nn.Module:
    """`dataset` is where a classifier's labels get their names."""
    adopt_label_names(model, dataset, named_columns(options))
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


GRAPH_MULTIPLE = 64  # a CUDA graph is recorded for each length


def make_inputs(
    loss: Loss,
    args: TrainingArguments,
    options: PackingOptions,
    processor: PreTrainedTokenizerBase | ProcessorMixin | None,
    collator: Collator | None,
    graphs: bool,
    kept: DatasetCache,
    formatter: Callable[[Record], str] | None,
    mixes: bool,
    resumed: Resumed,
) -> Inputs:
    """`collator` is the user's. One that does more than pad is applied to each example alone."""
    objective, overridden = loss.objective, loss.override is not None
    tokenizer: Any = getattr(processor, "tokenizer", processor)
    # The examples have to suit a teacher or a reference model too.
    others = [other for other in models_of(objective) if isinstance(unwrap(other), PreTrainedModel)]
    readers = [loss.traits, *map(read_traits, others)]
    context = min(filter(None, (reader.context for reader in readers)), default=None)
    rescales = min(filter(None, (reader.rescales_above for reader in readers)), default=None)
    traits = replace(
        loss.traits, context=context, rescales_above=rescales, token_types=max(reader.token_types for reader in readers)
    )
    rates, multiple, chunk = _rates_of(options), options.pad_to_multiple_of, options.logits_chunk_tokens
    transforms: list[Callable[[Record], Record]] = [partial(_formatted, formatter)] * (formatter is not None)
    transforms += [objective.encode] * (type(objective).encode is not Objective.encode)
    given: Any = collator
    unlabelled_id = None
    if isinstance(collator, DataCollatorForPacking):
        rates, tokenizer = collator._packer.rates, collator.tokenizer if tokenizer is None else tokenizer
        multiple, chunk = collator.pad_to_multiple_of or multiple, collator.logits_chunk_tokens or chunk
    elif models_language(collator):
        if given.mlm != schema_for(traits).masks and not traits.takes_pack:
            raise ValueError(
                f"The data_collator has mlm={given.mlm}, but the model is for {traits.task}. Change either."
            )
        rates, tokenizer = _rates_of(given) if given.mlm else rates, given.tokenizer if tokenizer is None else tokenizer
        unlabelled_id = None if given.mlm else given.tokenizer.pad_token_id
    elif not only_pads(collator):
        read = (*traits.uncarried, *traits.arguments, "input_ids", "attention_mask", "token_type_ids", *LABELS)
        transforms.append(CollatedAlone(given, read if args.remove_unused_columns else None))
    if rates != _rates_of(options) and options.eval_mlm_probability == PackingOptions.eval_mlm_probability:
        options = replace(options, eval_mlm_probability=rates.selected)  # a collator masks alike in evaluation
    # A custom module's forward takes what it names, so there the stock rule decides.
    with_columns = overridden and not (traits.takes_pack and args.remove_unused_columns)
    carries_all = with_columns or objective._user_written
    schema = replace(
        Pairs(traits) if isinstance(objective, PairLoss) else schema_for(traits, objective.sequences),
        weight_column=options.weight_column,
        carries_all=carries_all,
        unlabelled_id=unlabelled_id,
    )
    packer = Packer(
        schema,
        Masker.of(tokenizer, schema),
        rates,
        frame_ids(tokenizer),
        pad_to_multiple_of=multiple or (GRAPH_MULTIPLE if graphs and not traits.has_decoder else None),
        chunk_tokens=chunk,
        share_prefixes=options.share_prefixes,
        inputs_vary=overridden or args.neftune_noise_alpha is not None,
        with_columns=with_columns,
        seed=args.seed if args.data_seed is None else args.data_seed,
    )
    preparation = data_options(
        schema,
        args,
        options,
        tokenizer=tokenizer,
        processor=processor,
        transforms=transforms,
        mixes=mixes,
        resumed=resumed,
    )
    needs_targets = isinstance(objective, TargetLoss | PairLoss) or objective._mean_only
    return Inputs(args, options, preparation, packer, loss.may_couple, needs_targets, kept)


def are_pairs(datasets: Iterable[Any], kept: DatasetCache, options: PackingOptions) -> bool:
    """By the first record of the first dataset."""
    record = next((kept.first_record(dataset) for dataset in datasets if dataset is not None), None)
    return isinstance(record, Mapping) and holds_pairs(record, named_columns(options))


def collator_like(inputs: Inputs, model: nn.Module) -> DataCollatorForPacking:
    """What a script finds as `trainer.data_collator`."""
    packer = inputs.packer
    collator = DataCollatorForPacking.__new__(DataCollatorForPacking)
    collator._set_up(inputs.tokenizer, model, replace(packer, seed=None))
    return collator


def make_loss(
    model: nn.Module,
    traits: Traits,
    objective: Objective,
    to_device: Callable[[Batch], Batch],
    override: Callable[[nn.Module, Batch, float], torch.Tensor] | None,
    function: Callable[..., torch.Tensor] | None,
    weighted: bool,
) -> Loss:
    """Where outputs are per example, a whole batch takes little memory, so nobody's loss is trusted to be divisible."""
    declared = (
        getattr(unwrap(model), "couples_examples", None) if traits.takes_pack else objective.couples_examples or None
    )
    foreign = traits.takes_pack or (traits.pooled and not weighted and (override is not None or objective._mean_only))
    assumed = declared is None and foreign
    function = function if traits.takes_pack else None  # for any other model it has become the objective
    return Loss(objective, traits, to_device, override, function, weighted, bool(declared) or assumed, assumed)


def place_companions(objective: Objective, model: nn.Module, device: torch.device) -> None:
    """The models that an objective holds go where the trained one is, unless a `device_map` has placed them."""
    ours = set(model.parameters())
    if any(
        isinstance(value, torch.Tensor) and value.requires_grad and value not in ours for value in held_by(objective)
    ):
        raise ValueError(_UNTRAINED.format("a tensor"))
    for companion in models_of(objective):
        trainable = {parameter for parameter in companion.parameters() if parameter.requires_grad}
        if objective._built_in and trainable & ours:
            raise ValueError("The teacher shares trained weights with the student. Pass a copy.deepcopy of it.")
        if not objective._built_in and trainable - ours:
            raise ValueError(_UNTRAINED.format(f"a {type(companion).__name__}"))
        placed = getattr(companion, "hf_device_map", None) or getattr(companion, "is_quantized", False)
        if not placed and ours.isdisjoint(companion.parameters()):
            companion.to(device)
        if objective._built_in:
            companion.eval()


_UNTRAINED = (
    "The objective holds {} that needs gradients, but only the model's parameters are trained and saved. Make it an "
    "attribute of the model too, or freeze it with requires_grad_(False)."
)


def _formatted(formatter: Any, record: Record) -> Record:
    return {"text": formatter(record)}


def _rates_of(settings: Any) -> MaskingRates:
    return MaskingRates(settings.mlm_probability, settings.mask_replace_prob, settings.random_replace_prob)
