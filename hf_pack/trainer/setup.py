"""What a trainer's attributes amount to for one run. Scripts and searches change them, so it is worked out anew."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from peft import PeftConfig
from torch import nn
from transformers import (
    AutoConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    ProcessorMixin,
    Trainer,
    TrainingArguments,
    set_seed,
)

from hf_pack.arguments import set_default_learning_rate, settle_direction
from hf_pack.compat.arguments import (
    CollatedAlone,
    Collator,
    hub_options,
    is_sft_config,
    load_model,
    models_language,
    only_pads,
    options_of,
    trl_kind,
    trusts_remote_code,
    wants_router_loss,
)
from hf_pack.compat.collator import DataCollatorForPacking
from hf_pack.core.hooks import declared_by, is_library_code
from hf_pack.core.machine import gather, world_size
from hf_pack.core.options import PackingOptions
from hf_pack.core.pack import Batch
from hf_pack.core.traits import Traits
from hf_pack.data.chat.template import date_in
from hf_pack.data.images import holds_images
from hf_pack.data.labels import adopt_label_names
from hf_pack.data.options import DataOptions, named_columns, tokenizer_of
from hf_pack.data.overlong import frame_ids
from hf_pack.data.pairs import holds_pairs
from hf_pack.data.parse import LABELS
from hf_pack.data.records import Record, is_stream, named_datasets
from hf_pack.data.schemas import Masker, MaskingRates, Schema
from hf_pack.evaluation import Evaluator, Limits
from hf_pack.evaluation.metrics import load_metrics, refuse_unforeseen_metric
from hf_pack.model import zero
from hf_pack.model.adapters import adapter_config, add_adapters, add_tokens, set_up_tower
from hf_pack.model.experts import warn_of_whole_experts
from hf_pack.model.inputs import Compiler
from hf_pack.model.inspection import ROUTES, backbones, read_traits, text_config, unwrap
from hf_pack.model.loading import load_processor, load_tokenizer, sight_in
from hf_pack.objectives import choose_objective
from hf_pack.objectives.objective import Objective, held_by, models_of
from hf_pack.objectives.reference import Reference
from hf_pack.objectives.usual import schema_for
from hf_pack.training import stops
from hf_pack.training.forward import prepare
from hf_pack.training.inputs import DatasetCache, Inputs
from hf_pack.training.loaders import PackLoader
from hf_pack.training.loss import Loss, LossOfModule, UsersCode
from hf_pack.training.packer import Packer
from hf_pack.training.resume import Resumed

GRAPH_MULTIPLE = 64  # a CUDA graph is recorded for each length
_CUDA_GRAPHS = {"cudagraphs", "reduce-overhead", "max-autotune"}  # a backend and two modes of torch.compile
_SETTABLE = {"objective", "teacher", "formatting_func", "ref_model"}
_UNTRAINED = (
    "The objective holds {} that needs gradients, but only the model's parameters are trained and saved. Make it an "
    "attribute of the model too, or freeze it with requires_grad_(False)."
)


@dataclass
class Given:
    """What a trainer was given beside the stock arguments, and what else lasts from one run to the next."""

    keywords: dict[str, Any]  # fields of `PackingArguments`
    objective: Objective | None
    teacher: nn.Module | None
    formatting_func: Callable[[Record], str] | None
    metrics: Sequence[Any]
    adds_adapters: bool
    collator: Collator | None
    reference: Reference = field(init=False)
    compiler: Compiler | None = None
    resumed: Resumed = field(default_factory=Resumed)
    model_may_be_users: bool = False  # on any rank
    cache: DatasetCache = field(default_factory=DatasetCache)
    limits: Limits = field(default_factory=Limits.agreed)
    loaded_metrics: tuple[list[Any], list[Any]] = ([], [])  # as they were asked for, and loaded


class Setup:
    """`overrides` are the methods that the trainer does not have from us, and `dataset` is one about to be evaluated.

    With `together`, all ranks are making one.
    """

    def __init__(
        self, trainer: Trainer, given: Given, overrides: Collection[str], dataset: Any = None, together: bool = False
    ) -> None:
        self._trainer, self._given = trainer, given
        self.model, self.args, self.options = trainer.model, trainer.args, options_of(trainer.args, given.keywords)
        self.traits = prepare(self.model)
        self.train_datasets = list((named_datasets(trainer.train_dataset) or {"": trainer.train_dataset}).values())
        evaluated = trainer.eval_dataset.values() if isinstance(trainer.eval_dataset, dict) else [trainer.eval_dataset]
        self.eval_datasets = [dataset for dataset in evaluated if dataset is not None]
        given.cache.only(self.train_datasets, self.eval_datasets)
        # A script may set some arguments later, as it sets `train_dataset`. A loss of its own may be what reads them.
        read_in_step = getattr(getattr(trainer.training_step, "__code__", None), "co_names", ())
        late = set() if "compute_loss" in overrides else (_SETTABLE & vars(trainer).keys()) - set(read_in_step)
        self._late = {name: vars(trainer)[name] for name in late}
        self._formatter = self._late.get("formatting_func", given.formatting_func)
        given.cache.decodes_images = bool(self._formatter or given.objective) or not only_pads(given.collator)
        self.objective = self._choose_objective(dataset)
        if trainer.train_dataset is not None:
            adapted = adapter_config(self.model) is not None
            set_default_learning_rate(self.args, self.objective._kind, adapted, given.adds_adapters)
        _place_other_models(self.objective, self.model, self.args.device)
        self._overrides = set(overrides)
        self.loss = self._make_loss()
        if together or world_size() == 1:
            given.model_may_be_users = any(gather(self.loss.model_may_be_users))
        self.inputs = self._make_inputs()
        wanted, generates = [*(self.options.eval_metrics or ()), *given.metrics], self.options.predict_with_generate
        if [*wanted, generates] != given.loaded_metrics[0]:
            given.loaded_metrics = [*wanted, generates], load_metrics(wanted, self.traits, self.objective, generates)

    def collator(self) -> DataCollatorForPacking:
        """What a script finds as `trainer.data_collator`."""
        collator = DataCollatorForPacking.__new__(DataCollatorForPacking)
        collator._set_up(self.inputs.data_options, self.model, replace(self.inputs.packer, seed=None))
        return collator

    def training_loader(self) -> PackLoader:
        inputs, resumed = self.inputs, self._given.resumed
        inputs.resumed_order = resumed.order
        if resumed.teaches_stops and self.objective._teaches_text:
            inputs.saved_stops = stops.saved_stops(self.model, self.inputs.causal_specs)
        return inputs.training_loader(self._trainer.train_dataset)

    def evaluator(self, generation: Mapping[str, Any]) -> Evaluator:
        trainer, given = self._trainer, self._given
        return Evaluator(
            self.inputs,
            self.loss,
            given.limits,
            metrics=given.loaded_metrics[1],
            compute_metrics=trainer.compute_metrics,
            preprocess=trainer.preprocess_logits_for_metrics,
            generation=generation,
        )

    def remember_the_start(self, resuming: bool) -> None:
        streams = any(map(is_stream, self.train_datasets))
        self.objective._remember(self.model, self.args.output_dir, streams=streams, resuming=resuming)

    def prepare_stop_tokens(self) -> None:
        """This may give the model new weights, and with them other traits."""
        optimizer, resumed, before = self._trainer.optimizer, self._given.resumed, set(self.model.parameters())
        may_add = optimizer is None and not models_of(self.objective)  # those have the rows that they have
        starts = resumed.teaches_stops and self._given.reference.given is None  # a given one would not start alike
        if starts and (started := stops.prepare_stop_tokens(self.model, self.inputs.causal_specs, may_add)):
            message = f"hf_pack: the model has not learned {', '.join(started)}, so its row starts as that of EOS."
            self._trainer.accelerator.print(message)
        if resumed.folder:
            stops.restore_stop_tokens(self.model, self.inputs.causal_specs, resumed.folder)
        if optimizer is not None:
            new = [weight for weight in self.model.parameters() if weight.requires_grad and weight not in before]
            optimizer.param_groups[0]["params"] += new

    def settle_best_metric(self) -> None:
        trainer, args, asked = self._trainer, self.args, self._given.loaded_metrics[1]
        if (metric := args.metric_for_best_model) is None:
            return
        datasets = trainer.eval_dataset if isinstance(trainer.eval_dataset, dict) else ()
        settle_direction(args, datasets)
        hooks = [trainer.evaluate, trainer.log, *(back.on_evaluate for back in trainer.callback_handler.callbacks)]
        only_ours = (
            self.objective._built_in and not trainer.compute_metrics and all(isinstance(name, str) for name in asked)
        )
        if only_ours and args.eval_strategy != "no" and all(map(is_library_code, hooks)):
            refuse_unforeseen_metric(metric, asked, self.objective, self.options.predict_with_generate, datasets)

    def _choose_objective(self, dataset: Any) -> Objective:
        trainer, given, options = self._trainer, self._given, self.options
        records = (given.cache.first_record(data) for data in (*given.cache.datasets, dataset) if data is not None)
        first = None if self._formatter else next(records, None)
        pairs = isinstance(first, Mapping) and holds_pairs(first, named_columns(options))
        ref_model = (
            vars(trainer).get("ref_model", given.reference.given)
            if pairs or "ref_model" in self._late
            else given.reference.given
        )
        if ref_model is not given.reference.given:
            trainer.ref_model = (
                load_model(ref_model, self.args, "dpo", self.traits.sight is not None)
                if isinstance(ref_model, str)
                else ref_model
            )
            given.reference = Reference(trainer.ref_model, trainer.accelerator.autocast)
        late = self._late.get("objective")  # a hyperparameter search keeps its score there
        chosen = late if isinstance(late, Objective) else given.objective
        if isinstance(late, str):
            self.options = replace(options, objective=late)
        return choose_objective(
            self.traits,
            self.options,
            self.args.label_smoothing_factor,
            objective=chosen,
            teacher=self._late.get("teacher", given.teacher),
            compute_loss_func=trainer.compute_loss_func,
            pairs=pairs,
            reference=given.reference,
            has_data=trainer.train_dataset is not None or dataset is not None,
        )

    def _make_loss(self) -> Loss:
        trainer, function, overrides = self._trainer, self._trainer.compute_loss_func, self._overrides
        code = [
            UsersCode(name, "the trainer", None, returns_mean=name == "compute_loss")
            for name in ("compute_loss", "_prepare_inputs")
            if name in overrides
        ]
        if function is not None:
            code.append(UsersCode("compute_loss_func", "that function", declared_by(function), returns_mean=True))
        kind = partial(LossOfModule, function=function) if self.traits.takes_pack else Loss
        return kind(
            self.objective,
            self.model,
            self.traits,
            to_device=trainer._prepare_inputs,
            override=self._overridden_loss if "compute_loss" in overrides else None,
            given_code=code,
            declared=declared_by(trainer),
            weighted=self.options.weight_column is not None,
        )

    def _overridden_loss(self, model: nn.Module, inputs: Batch, count: float) -> torch.Tensor:
        with self._trainer.compute_loss_context_manager():
            return self._trainer.compute_loss(model, inputs, num_items_in_batch=torch.tensor(count))

    def _make_inputs(self) -> Inputs:
        args, options, objective, given = self.args, self.options, self.objective, self._given
        traits, processor = self._traits_of_all_models(), self._trainer.processing_class
        overridden = self.loss.override is not None
        collated = _Collated.of(given.collator, traits, options, tokenizer_of(processor), args)
        if collated.rates != _rates_of(options) and options.eval_mlm_probability == PackingOptions.eval_mlm_probability:
            options = replace(options, eval_mlm_probability=collated.rates.selected)  # it masks alike in evaluation
        transforms: list[Callable[[Record], Record]] = []
        if self._formatter is not None:
            transforms.append(partial(_formatted, self._formatter))
        if type(objective).encode is not Objective.encode:
            transforms.append(objective.encode)
        if collated.transform is not None:
            transforms.append(collated.transform)
        # Where a module's forward names the columns that it takes, the stock rule decides.
        with_columns = overridden and not (traits.arguments and args.remove_unused_columns)
        schema = replace(
            schema_for(traits, objective.sequences) if objective._schema is None else objective._schema(traits),
            weight_column=options.weight_column,
            carries_all=with_columns or objective._user_written,
            unlabelled_id=collated.unlabelled_id,
        )
        graphs = args.device.type == "cuda" and not _CUDA_GRAPHS.isdisjoint(given.compiler or ())
        packer = Packer(
            schema,
            Masker.of(collated.tokenizer, schema),
            collated.rates,
            frame_ids(collated.tokenizer),
            pad_to_multiple_of=collated.multiple or (GRAPH_MULTIPLE if graphs and not traits.has_decoder else None),
            chunk_tokens=collated.chunk_tokens,
            share_prefixes=options.share_prefixes,
            inputs_vary=overridden or "_prepare_inputs" in self._overrides or args.neftune_noise_alpha is not None,
            with_columns=with_columns,
            seed=args.seed if args.data_seed is None else args.data_seed,
        )
        data = replace(self._data_options(schema, collated.tokenizer, processor), transforms=tuple(transforms))
        keeps_batches = self.loss.is_users or given.model_may_be_users
        return Inputs(args, options, data, packer, keeps_batches, not objective._user_written, given.cache)

    def _data_options(
        self, schema: Schema, tokenizer: PreTrainedTokenizerBase | None, processor: ProcessorMixin | None
    ) -> DataOptions:
        args, resumed, trained = self.args, self._given.resumed, self._trainer.train_dataset
        template = getattr(tokenizer, "chat_template", None) or getattr(processor, "chat_template", None)
        today = date_in(tokenizer, template)
        return replace(
            DataOptions.of(self.options, schema, processor),
            tokenizer=tokenizer,
            progress=not args.disable_tqdm and args.local_process_index == 0,
            assistant_only=args.assistant_only_loss if is_sft_config(args) else None,
            chat_template=template,
            date=today and (resumed.date or gather(today)[0]),
            one_of_several=named_datasets(trained) is not None or (trained is None and len(self.eval_datasets) > 1),
            joins_prompts=bool(trl_kind(args)) or resumed.began_before_0_4,
            as_before_0_4=resumed.began_before_0_4,
        )

    def _traits_of_all_models(self) -> Traits:
        """The examples have to suit a teacher too."""
        others = [other for other in models_of(self.objective) if isinstance(unwrap(other), PreTrainedModel)]
        readers = [self.traits, *map(read_traits, others)]
        return replace(
            self.traits,
            context=min(filter(None, (reader.context for reader in readers)), default=None),
            rescales_above=min(filter(None, (reader.rescales_above for reader in readers)), default=None),
            token_types=max(reader.token_types for reader in readers),
        )


class _Collated(NamedTuple):
    """What the user's collator asks for, or else the options."""

    tokenizer: PreTrainedTokenizerBase | None
    rates: MaskingRates
    multiple: int | None
    chunk_tokens: int | None
    unlabelled_id: int | None = None
    transform: CollatedAlone | None = None  # one that does more than pad is applied to each example alone

    @classmethod
    def of(
        cls,
        collator: Any,
        traits: Traits,
        options: PackingOptions,
        tokenizer: PreTrainedTokenizerBase | None,
        args: TrainingArguments,
    ) -> "_Collated":
        asked = cls(tokenizer, _rates_of(options), options.pad_to_multiple_of, options.logits_chunk_tokens)
        if isinstance(collator, DataCollatorForPacking):
            multiple, chunk = collator.pad_to_multiple_of, collator.logits_chunk_tokens
            asked = cls(tokenizer, collator._packer.rates, multiple or asked.multiple, chunk or asked.chunk_tokens)
        elif not models_language(collator):
            seen = () if traits.sight is None else (*traits.sight.inputs, str(traits.sight.types))
            read = (
                *seen,
                *traits.uncarried,
                *traits.arguments,
                "input_ids",
                "attention_mask",
                "token_type_ids",
                *LABELS,
            )
            alone = (
                None if only_pads(collator) else CollatedAlone(collator, read if args.remove_unused_columns else None)
            )
            return asked._replace(transform=alone)
        elif collator.mlm != schema_for(traits).masks and not traits.takes_pack:
            raise ValueError(
                f"The data_collator has mlm={collator.mlm}, but the model is for {traits.task}. Change either."
            )
        elif collator.mlm:
            asked = asked._replace(rates=_rates_of(collator))
        else:
            asked = asked._replace(unlabelled_id=collator.tokenizer.pad_token_id)
        return asked._replace(tokenizer=collator.tokenizer) if tokenizer is None else asked


def load_by_name(
    name: str, reader: Any, args: TrainingArguments, options: PackingOptions, data: Any
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase | ProcessorMixin]:
    """With the `reader` that was given, or its own. For data with images, it has its tower and its processor."""
    where = hub_options(args) | {"trust_remote_code": trusts_remote_code(args)}
    datasets = (
        []
        if data is None
        else list(data.values())
        if isinstance(data, Mapping)
        else list((named_datasets(data) or {"": data}).values())
    )
    can_see = sight_in(AutoConfig.from_pretrained(name, **where)) is not None
    sees = can_see and any(holds_images(dataset, named_columns(options)) for dataset in datasets)
    reader = reader or (load_processor if sees else load_tokenizer)(name, **where)
    return load_model(name, args, options.objective, sees), reader


def set_up_model(
    model: nn.Module,
    args: TrainingArguments,
    options: PackingOptions,
    tokenizer: PreTrainedTokenizerBase | None,
    peft_config: PeftConfig | None,
    dataset: Any,
) -> nn.Module:
    """`dataset` is where a classifier's labels get their names."""
    zero.make_outside_whole(model)
    if (schema := schema_for(read_traits(model))).names_classes:
        adopt_label_names(unwrap(model), schema, dataset, named=named_columns(options))
    if options.add_tokens or peft_config is not None:
        set_seed(args.seed)  # new weights start alike in every run and on every rank
    new_tokens = add_tokens(model, tokenizer, options.add_tokens) if options.add_tokens else []
    if options.freeze_embeddings:
        if new_tokens and peft_config is None:
            raise ValueError("freeze_embeddings would leave add_tokens untrained. Drop one, or train adapters.")
        for backbone in backbones(unwrap(model)):
            backbone.get_input_embeddings().requires_grad_(False)
    set_up_tower(
        unwrap(model),
        options.vision_tower,
        with_adapters=peft_config is not None,
        has_adapters=adapter_config(model) is not None,
    )
    if peft_config is not None:
        revision = (getattr(args, "model_init_kwargs", None) or {}).get("revision")
        model = add_adapters(
            model, peft_config, args.mixed_precision != "no", new_tokens, revision, options.vision_tower
        )
    warn_of_whole_experts(inner := unwrap(model))
    vars(inner)[ROUTES] = wants_router_loss(args, text_config(inner))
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


def _place_other_models(objective: Objective, model: nn.Module, device: torch.device) -> None:
    """The models that an objective holds go where the trained one is, unless a `device_map` has placed them."""
    ours = set(model.parameters())
    if any(
        isinstance(value, torch.Tensor) and value.requires_grad and value not in ours for value in held_by(objective)
    ):
        raise ValueError(_UNTRAINED.format("a tensor"))
    for other in models_of(objective):
        trainable = {parameter for parameter in other.parameters() if parameter.requires_grad}
        if objective._built_in and trainable & ours:
            raise ValueError("The teacher shares trained weights with the student. Pass a copy.deepcopy of it.")
        if not objective._built_in and trainable - ours:
            raise ValueError(_UNTRAINED.format(f"a {type(other).__name__}"))
        placed = getattr(other, "hf_device_map", None) or getattr(other, "is_quantized", False)
        if not placed and ours.isdisjoint(other.parameters()):
            zero.make_whole(other.parameters())  # ranks do not call it equally often
            other.to(device)
        if objective._built_in:
            other.eval()


def _formatted(formatter: Callable[[Record], str], record: Record) -> Record:
    return {"text": formatter(record)}


def _rates_of(settings: Any) -> MaskingRates:
    return MaskingRates(settings.mlm_probability, settings.mask_replace_prob, settings.random_replace_prob)
