"""The `AutoModelFor...` class that a config asks for."""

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


def _named_task(config: transformers.PreTrainedConfig) -> str:
    architecture = (config.architectures or [""])[0]
    for task, head in HEADS.items():
        if architecture.endswith(f"For{head}"):
            return task
    if getattr(config, "is_encoder_decoder", False):
        return "seq2seq"
    return "masked" if type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING else "causal"
