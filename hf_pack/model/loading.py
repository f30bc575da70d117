"""Loading a model by its name: the `AutoModelFor...` class that its config asks for, its adapter, and its tokenizer."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import (
    PeftConfig,
    PeftModel,
    get_peft_model,
    get_peft_model_state_dict,
    load_peft_weights,
    set_peft_model_state_dict,
)
from transformers.utils import cached_file, find_adapter_config_file

HEADS = {
    "causal": "CausalLM",
    "masked": "MaskedLM",
    "seq2seq": "Seq2SeqLM",
    "sequence": "SequenceClassification",
    "token": "TokenClassification",
}
BASE_OPTIONS = "base_model_options.json"  # beside an adapter: what `from_pretrained` needs for its head
LOADED_FROM = "_hf_pack_loaded_from"  # on an adapter: its folder
PEFT_HEADS = {"CAUSAL_LM": "causal", "SEQ_2_SEQ_LM": "seq2seq", "SEQ_CLS": "sequence", "TOKEN_CLS": "token"}


def load_pretrained(
    name: str, task: str | None, trust_remote_code: bool, trainable: bool = False, **options: Any
) -> transformers.PreTrainedModel:
    """A model, or an adapter on its base model."""
    base = base_of(name)
    remote = {"trust_remote_code": trust_remote_code}
    config = transformers.AutoConfig.from_pretrained(base or name, **remote, token=options.get("token"))
    adapter: Any = base and PeftConfig.from_pretrained(name)
    task = task or (adapter and PEFT_HEADS.get(adapter.task_type))
    if task == "generates":
        task = "seq2seq" if config.is_encoder_decoder else "causal"
    if base and PEFT_HEADS.get(adapter.task_type) == task:
        options = _base_options(name) | options
    if base and adapter.revision:
        options = {"revision": adapter.revision} | options
    model = auto_class(config, task).from_pretrained(base or name, **remote, **options)
    if base is None:
        return model
    if Path(name, "tokenizer_config.json").is_file():  # tokens may have been added
        size = len(transformers.AutoTokenizer.from_pretrained(name, **remote))
        if size > model.get_input_embeddings().num_embeddings:
            model.resize_token_embeddings(size)
    if PEFT_HEADS.get(adapter.task_type, task) != task:
        model = _under_a_new_head(model, name, adapter, task)
    else:
        model = PeftModel.from_pretrained(model, name, is_trainable=trainable)
    vars(model)[LOADED_FROM] = name
    return model


def weight_options(device: torch.device, dtype: str, in_4bit: bool) -> dict[str, Any]:
    """For `load_pretrained`. Weights in 4 bits are quantised on `device` as they load, and compute in `dtype`."""
    if not in_4bit:
        return {"dtype": dtype}
    quantisation = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
    )
    return {"dtype": dtype, "device_map": {"": device}, "quantization_config": quantisation}


def load_tokenizer(name: str, trust_remote_code: bool = False, **where: Any) -> transformers.PreTrainedTokenizerBase:
    """With the chat template of the model's processor, if only that has one. `where` may hold a revision or a token."""
    if Path(name).is_dir() and not Path(name, "tokenizer_config.json").is_file():
        name = base_of(name) or name
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code, **where)
    if not tokenizer.chat_template:
        template = transformers.ProcessorMixin.get_processor_dict(name, **where)[0].get("chat_template")
        tokenizer.chat_template = tokenizer.init_kwargs["chat_template"] = template
    return tokenizer


def base_of(name: str) -> str | None:
    """The model that the adapter `name` was trained on. None if `name` is a model."""
    if (file := find_adapter_config_file(name)) is None or Path(name, "config.json").is_file():
        return None
    if not (base := json.loads(Path(file).read_bytes()).get("base_model_name_or_path")):
        raise ValueError(f"{name} is an adapter that names no base model. Set base_model_name_or_path in {file}.")
    return base


def auto_class(config: transformers.PreTrainedConfig, task: str | None = None) -> type[transformers.AutoModel]:
    task = task or _named_task(config)
    if task not in HEADS:
        raise ValueError(f"task must be one of {', '.join(HEADS)}, not {task!r}.")
    return getattr(transformers, f"AutoModelFor{HEADS[task]}")


def _named_task(config: transformers.PreTrainedConfig) -> str:
    architecture = (config.architectures or [""])[0]
    for task, head in HEADS.items():
        if architecture.endswith(f"For{head}"):
            return task
    if getattr(config, "is_encoder_decoder", False):
        return "seq2seq"
    return "masked" if type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING else "causal"


def _base_options(adapter: str) -> dict[str, Any]:
    file = cached_file(adapter, BASE_OPTIONS, _raise_exceptions_for_missing_entries=False)
    return json.loads(Path(file).read_bytes()) if file else {}


def _under_a_new_head(
    model: transformers.PreTrainedModel, name: str, adapter: PeftConfig, task: str | None
) -> PeftModel:
    """A language model's adapter, as the start of a scoring model."""
    weights = load_peft_weights(name, "cpu")
    if isinstance(rows := getattr(adapter, "trainable_token_indices", None), dict):  # the head's go with the head
        adapter.trainable_token_indices = {
            table: indices for table, indices in rows.items() if table != "lm_head"
        } or None
        weights = {key: weight for key, weight in weights.items() if ".lm_head.token_adapter." not in key}
    if task != "sequence" or adapter.task_type != "CAUSAL_LM" or any(".lm_head." in key for key in weights):
        raise ValueError(
            f"{name} is an adapter for {adapter.task_type}, with a head that a {task} model has no place for. Train it "
            "with --merge, and start from the merged model."
        )
    adapter.task_type, adapter.inference_mode = "SEQ_CLS", False
    model = get_peft_model(model, adapter)
    set_peft_model_state_dict(model, get_peft_model_state_dict(model) | weights)
    return model
