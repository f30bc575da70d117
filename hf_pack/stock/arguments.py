"""The packing options that a script gives in any of its ways, and the model that it names."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from transformers import AutoConfig, PreTrainedModel, TrainingArguments

from hf_pack.core.options import PackingOptions
from hf_pack.model.auto import auto_class

FIELDS = tuple(field.name for field in fields(PackingOptions))
# Fields of TRL's SFTConfig that have no counterpart: the values that change nothing, and what to do instead.
_SFT_ONLY: dict[str, tuple[tuple[Any, ...], str]] = {
    "loss_type": (("nll", "chunked_nll"), "Write an Objective"),
    "truncation_mode": (("keep_start",), "Shorten the examples beforehand"),
    "packing_strategy": (("bfd", "bfd_split"), "Examples are never joined here. Use 'bfd_split'"),
    "chat_template_path": ((), "Set tokenizer.chat_template"),
    "eos_token": ((), "Set tokenizer.eos_token"),
    "router_aux_loss_coef": ((), "Set it, and output_router_logits, in the model's config"),
    "activation_offloading": ((False,), "Turn it off: passes are offloaded where memory needs it"),
}


def options_of(args: TrainingArguments, keywords: Mapping[str, Any]) -> PackingOptions:
    """From the arguments' fields or attributes, and above those from the trainer's keywords."""
    values = {name: value for name in FIELDS if (value := getattr(args, name, None)) is not None}
    if is_sft_config(args):
        values = _from_sft_config(args, values)
    options = PackingOptions(**values | dict(keywords))
    options.validate()
    return options


def is_sft_config(args: TrainingArguments) -> bool:
    return any(kind.__name__ == "SFTConfig" for kind in type(args).__mro__)


def load_model(name: str, args: TrainingArguments) -> PreTrainedModel:
    """With the head that its config names, in fp32 unless `model_init_kwargs` says otherwise."""
    remote = {"trust_remote_code": getattr(args, "trust_remote_code", False)}
    options = {"dtype": "float32"} | remote | (getattr(args, "model_init_kwargs", None) or {})
    where = {key: options[key] for key in ("trust_remote_code", "revision", "token", "cache_dir") if key in options}
    task = "causal" if is_sft_config(args) else None
    return auto_class(AutoConfig.from_pretrained(name, **where), task).from_pretrained(name, **options)


def _from_sft_config(args: Any, values: dict[str, Any]) -> dict[str, Any]:
    for name, (harmless, instead) in _SFT_ONLY.items():
        if (value := getattr(args, name, None)) is not None and value not in harmless:
            raise ValueError(
                f"PackingTrainer has no counterpart of SFTConfig's {name}={value!r}. {instead}, or keep SFTTrainer and "
                "call enable_packing(model)."
            )
    meant = {
        "packing_ratio": "auto" if args.packing else 1,
        "overlong": "auto" if args.packing and args.packing_strategy == "bfd_split" else "truncate",
        "text_column": None if args.dataset_text_field == "text" else args.dataset_text_field,
    }
    return meant | {name: value for name, value in values.items() if (name, value) != ("pad_to_multiple_of", "auto")}
