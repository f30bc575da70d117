"""What `PackingTrainer` makes of a config, a model's name and a collator that were meant for another trainer."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import transformers
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel, TrainingArguments

from hf_pack.core.options import NOT_OFFERED, PackingOptions
from hf_pack.core.pictures import VALUES
from hf_pack.core.rows import Arguments
from hf_pack.data.records import Record
from hf_pack.model.loading import auto_class, with_experts

Collator = Callable[[list[Any]], Any]

FIELDS = tuple(field.name for field in fields(PackingOptions))
_WHERE = ("revision", "token", "cache_dir", "subfolder", "local_files_only")
# Fields of TRL's SFTConfig that have no counterpart: the values that change nothing, and what to do instead.
_SFT_ONLY: dict[str, tuple[tuple[object, ...], str]] = {
    "loss_type": (("nll", "chunked_nll"), "Write an Objective"),
    "truncation_mode": (("keep_start",), "Shorten the examples beforehand"),
    "packing_strategy": (("bfd", "bfd_split"), "Examples are never joined here. Use 'bfd_split'"),
    "chat_template_path": ((), "Set tokenizer.chat_template"),
    "eos_token": ((), "Set tokenizer.eos_token"),
    "router_aux_loss_coef": ((), "Set it, and output_router_logits, in the model's config"),
    "activation_offloading": ((False,), "Turn it off: passes are offloaded where memory needs it"),
}
# The same for its configs of preference tuning.
_PAIRS_ONLY: dict[str, tuple[object, ...]] = {
    "loss_type": ("sigmoid", ["sigmoid"], "ipo", ["ipo"]),
    "f_divergence_type": ("reverse_kl",),
    "label_smoothing": (0,),
    "use_weighting": (False,),
    "sync_ref_model": (False,),
    "activation_offloading": (False,),
    "truncation_mode": ("keep_start",),
    **dict.fromkeys(["ld_alpha", "loss_weights", "chat_template_path", "eos_token", "router_aux_loss_coef"], ()),
}
_ONLY_PAD = (
    transformers.DataCollatorForMultipleChoice,
    transformers.DataCollatorForSeq2Seq,
    transformers.DataCollatorForTokenClassification,
    transformers.DataCollatorWithFlattening,
    transformers.DataCollatorWithPadding,
    transformers.DefaultDataCollator,
)


def options_of(args: TrainingArguments, keywords: Arguments) -> PackingOptions:
    """From the arguments' fields or attributes, and above those from the trainer's keywords."""
    values = {name: value for name in FIELDS if (value := getattr(args, name, None)) is not None}
    if trl_kind(args) and values.get("pad_to_multiple_of") == "auto":
        del values["pad_to_multiple_of"]
    if is_sft_config(args):
        values = _from_sft_config(args) | values
    elif kind := trl_kind(args):
        values = _from_pair_config(args, kind) | values
    options = PackingOptions(**values | keywords)
    options.validate()
    return options


def trl_kind(args: TrainingArguments) -> str | None:
    """Such as "dpo", for one of TRL's configs."""
    names = (kind.__name__ for kind in type(args).__mro__ if kind.__module__.startswith("trl."))
    return next((name.removesuffix("Config").lower() for name in names), None)


def wants_router_loss(args: TrainingArguments, config: PreTrainedConfig) -> bool:
    """TRL's trainers that have this option take the model's coefficient, also where its config leaves the loss off."""
    has_one = hasattr(config, "output_router_logits") and bool(getattr(config, "router_aux_loss_coef", None))
    return bool(has_one and trl_kind(args) and hasattr(args, "router_aux_loss_coef"))


def is_sft_config(args: TrainingArguments) -> bool:
    return any(kind.__name__ == "SFTConfig" for kind in type(args).__mro__)


def hub_options(args: TrainingArguments) -> Arguments:
    """Where the model's files are, for its config, its tokenizer and its processor too."""
    given = {"token": args.hub_token} | _model_options(args)
    return {key: given[key] for key in _WHERE if given.get(key) is not None}


def trusts_remote_code(args: TrainingArguments) -> bool:
    return _model_options(args).get("trust_remote_code", getattr(args, "trust_remote_code", False))


def load_model(name: str, args: TrainingArguments, objective: str, sees: bool = False) -> PreTrainedModel:
    """With the head that its config names, in fp32 unless `model_init_kwargs` says otherwise."""
    where = hub_options(args) | {"trust_remote_code": trusts_remote_code(args)}
    options = {"dtype": "float32"} | where | _model_options(args)
    task = "causal" if is_sft_config(args) else None
    if objective == "reward":
        task, options = "sequence", {"num_labels": 1, "ignore_mismatched_sizes": True} | options
    config = AutoConfig.from_pretrained(name, **where)
    return auto_class(config, task, sees).from_pretrained(name, **with_experts(name, config, options, trains=True))


def _model_options(args: TrainingArguments) -> Arguments:
    return getattr(args, "model_init_kwargs", None) or {}


def _from_sft_config(args: TrainingArguments) -> Arguments:
    for name, (harmless, instead) in _SFT_ONLY.items():
        if (value := getattr(args, name, None)) is not None and value not in harmless:
            raise ValueError(
                f"PackingTrainer has no counterpart of SFTConfig's {name}={value!r}. {instead}, or keep SFTTrainer and "
                "call enable_packing(model)."
            )
    return {
        "packing_ratio": "auto" if args.packing else 1,
        "overlong": "auto" if args.packing and args.packing_strategy == "bfd_split" else "truncate",
        "text_column": None if args.dataset_text_field == "text" else args.dataset_text_field,
    }


def _from_pair_config(args: TrainingArguments, kind: str) -> Arguments:
    if kind in NOT_OFFERED:
        raise ValueError(f"{type(args).__name__} {NOT_OFFERED[kind]}.")
    changed = [name for name, harmless in _PAIRS_ONLY.items() if getattr(args, name, None) not in (None, *harmless)]
    if kind not in ("dpo", "reward") or changed:
        what = f"{type(args).__name__}'s {changed[0]}={getattr(args, changed[0])!r}" if changed else type(args).__name__
        raise ValueError(
            f"PackingTrainer has no counterpart of {what}. Use PackingArguments with `objective`, or keep TRL's "
            "trainer and call enable_packing(model)."
        )
    meant = {"packing_ratio": 1, "objective": kind, "preference_dropout": not args.disable_dropout}
    if kind == "reward":
        return meant | {"overlong": "drop", "preference_centering": args.center_rewards_coefficient or 0}
    objective = "ipo" if "ipo" in args.loss_type else "dpo"
    return meant | {"objective": objective, "preference_beta": args.beta, "overlong": "truncate"}


def only_pads(collator: Collator | None) -> bool:
    return collator is None or collator is transformers.default_data_collator or type(collator) in _ONLY_PAD


def models_language(collator: Collator | None) -> bool:
    """Its rates and its pad token say all that it does."""
    whole_words = getattr(collator, "whole_word_mask", False)
    return type(collator) is transformers.DataCollatorForLanguageModeling and not whole_words


@dataclass
class CollatedAlone:
    """A record as the collator makes it when it is the only one of its batch."""

    collator: Collator
    read: Collection[str] | None  # the columns that the stock Trainer would leave, if it removes any

    def __call__(self, record: Record) -> Record:
        try:
            batch = self.collator([dict(record)])
        except (ValueError, TypeError, RuntimeError):
            if self.read is None or set(record) <= set(self.read):
                raise
            batch = self.collator([{name: value for name, value in record.items() if name in self.read}])
        shape = np.shape(batch.get("input_ids"))  # an image's tensors need not have an axis of examples
        by_example = [name for name in batch if VALUES not in batch or np.shape(batch[name])[:2] == shape]
        collated = {name: values[0] if name in by_example else values for name, values in batch.items()}
        mask = np.asarray(collated.get("attention_mask", ())).astype(np.int8)
        if mask.ndim == 1 and np.count_nonzero(np.diff(mask, prepend=0) == 1) > 1:
            raise ValueError(
                "The data_collator's attention_mask hides tokens inside an example, as `ids != pad` does when the pad "
                "token is EOS. Give the tokenizer a pad token of its own, or use enable_packing in the stock Trainer."
            )
        return collated
