"""What a model's name stands for: the `AutoModelFor...` class that its config asks for, and its tokenizer."""

from typing import Any

import transformers

HEADS = {
    "causal": "CausalLM",
    "masked": "MaskedLM",
    "seq2seq": "Seq2SeqLM",
    "sequence": "SequenceClassification",
    "token": "TokenClassification",
}


def auto_class(config: transformers.PreTrainedConfig, task: str | None = None) -> Any:
    task = task or _named_task(config)
    if task not in HEADS:
        raise ValueError(f"task must be one of {', '.join(HEADS)}, not {task!r}.")
    return getattr(transformers, f"AutoModelFor{HEADS[task]}")


def load_tokenizer(name: str, trust_remote_code: bool = False) -> Any:
    """With the chat template of the model's processor, if only that has one."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code)
    if not tokenizer.chat_template:
        tokenizer.chat_template = transformers.ProcessorMixin.get_processor_dict(name)[0].get("chat_template")
    return tokenizer


def _named_task(config: transformers.PreTrainedConfig) -> str:
    architecture = (config.architectures or [""])[0]
    for task, head in HEADS.items():
        if architecture.endswith(f"For{head}"):
            return task
    if getattr(config, "is_encoder_decoder", False):
        return "seq2seq"
    return "masked" if type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING else "causal"
