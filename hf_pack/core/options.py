"""The options that hf_pack adds to `TrainingArguments`."""

import json
from contextlib import suppress
from dataclasses import dataclass, field, fields
from math import inf
from numbers import Real
from typing import TYPE_CHECKING, Any

from hf_pack.core.text import parse_size

# HfArgumentParser cannot parse a union with str, so it is told "str" and `validate` converts.
if TYPE_CHECKING:
    NumberOrText = float | str
    ObjectOrText = dict[str, Any] | str
else:
    NumberOrText = ObjectOrText = str

PAIR_OBJECTIVES = ("dpo", "ipo", "orpo", "simpo", "reward")
_USE_TRL = "which hf_pack does not train. Use TRL's trainer for it, with enable_packing(model)"
NOT_OFFERED = dict.fromkeys(["kto", "bco"], f"learns from unpaired feedback (KTO), {_USE_TRL}") | dict.fromkeys(
    ["ppo", "grpo", "gspo", "rloo", "reinforce", "online_dpo", "onlinedpo", "xpo", "nash_md", "nashmd"],
    f"is an online method, {_USE_TRL}",
)


def _option(default: object, help: str, choices: tuple[str, ...] | None = None) -> Any:
    return field(default=default, metadata={"help": help} | ({"choices": choices} if choices else {}))


@dataclass
class PackingOptions:
    """Apart from `TrainingArguments`, so that a trainer given plain ones can use the defaults."""

    max_length: int | None = _option(
        None,
        "The longest example allowed. Under packing_ratio='auto' it is also the length of a row. Default: the longest "
        "example, at most the model's context.",
    )
    packing_ratio: NumberOrText | None = _option(
        None,
        "Examples per row. Default: batches hold the stock Trainer's examples. 'auto' fills "
        "per_device_train_batch_size rows at the highest ratio that wastes nothing. With a number r, every batch is "
        "round(r * batch size) examples in the Trainer's own order.",
    )
    overlong: str = _option(
        "auto",
        "What to do with an example over max_length. 'auto' splits running text, tagged words and a question's "
        "context, and stops at anything else.",
        ("auto", "truncate", "split", "drop", "error"),
    )
    stream_buffer_size: int = _option(2048, "Examples of a stream that are read ahead and packed together.")
    share_prefixes: bool = _option(True, "In a causal LM, compute once what several examples of a batch begin with.")
    pad_to_multiple_of: int | None = _option(
        None, "Adds filler up to a multiple of this. Default: none, or 64 in a compile mode that uses CUDA graphs."
    )

    text_column: str | None = _option(None, "The column of text, or of words. For a custom module: a,b,c.")
    text_pair_column: str | None = _option(None, "The column of a pair's second text.")
    prompt_column: str | None = _option(None, "The column of prompts or sources. Several are joined in order: a,b.")
    completion_column: str | None = _option(None, "The column of completions.")
    messages_column: str | None = _option(None, "The column of conversations.")
    label_column: str | None = _option(None, "The column of labels, scores or tags.")
    image_column: str | None = _option(
        None, "The column of images, or several with commas: paths, bytes or PIL images."
    )
    fetch_image_urls: bool = _option(False, "Download the images that records give as URLs.")
    unused_columns: list[str] | None = _option(None, "Columns to leave out, though they hold text or a verdict.")
    completion_only_loss: bool = _option(True, "Train on completions and assistant turns only, not on prompts.")
    pair_format: str = _option(
        "auto",
        "How a prompt and its completion are joined. 'auto' uses the chat template if there is one, unless the prompt "
        "has been through it already.",
        ("auto", "chat", "plain"),
    )
    preview: int = _option(0, "Print this many packed examples, with their targets marked, before training.")

    mlm_probability: float = _option(0.15, "Share of a masked LM's tokens that become targets in training.")
    eval_mlm_probability: float = _option(0.15, "The same in evaluation, where an example's mask never changes.")
    mask_replace_prob: float = _option(0.8, "Share of those targets that is replaced by the mask token.")
    random_replace_prob: float = _option(0.1, "Share of those targets that is replaced by a random token.")

    max_tokens_per_forward: NumberOrText = _option(
        "auto", "An update runs in passes of at most this size, and of less if less fits. The result is the same."
    )
    memory_limit: str | None = _option(None, "Device memory to stay within, such as 24GB. Default: all of it.")
    auto_checkpointing: bool = _option(
        True, "Recompute, offload and tile in those passes that memory forces to, and in no others."
    )
    recover_from_oom: bool = _option(
        True, "Redo an update in smaller passes when memory runs out. Off, DDP overlaps its all-reduce with backward."
    )
    skip_oom_examples: bool = _option(False, "Skip and count a training example that does not fit even alone.")
    logits_chunk_tokens: int | None = _option(None, "Positions per application of the head. Default: by vocabulary.")
    freeze_embeddings: bool = _option(False, "Do not train the input embeddings, nor a head that is tied to them.")
    vision_tower: str | None = _option(
        None,
        "How the tower and its projector are trained. Default: frozen under adapters and in hf-pack train, and else as "
        "the model has it.",
        ("frozen", "lora", "full"),
    )
    add_tokens: list[str] | None = _option(None, "Tokens to add to the tokenizer and the model, and to train.")

    eval_metrics: list[str] | None = _option(
        None, "Metrics that keep no logits: built-in ones such as accuracy and f1, or names of evaluate modules."
    )
    eval_logits: str = _option("all", "The positions whose logits are returned.", ("all", "supervised"))
    eval_top_k: int | None = _option(None, "Return each position's k largest logits, as (values, token ids).")
    eval_logits_dtype: str = _option("float32", "The precision of returned logits.", ("float32", "float16"))
    eval_host_memory: str | None = _option(
        None, "Returned logits beyond this size go to disk. Default: a quarter of the free RAM."
    )
    eval_offload_dir: str | None = _option(None, "Where those logits go. Default: output_dir.")

    weight_column: str | None = _option(None, "The column that says how many times each example's loss counts.")
    distillation_temperature: float = _option(1.0, "With a teacher: both models' logits are divided by it.")
    distillation_hard_share: float = _option(0.0, "With a teacher: the share of the loss that comes from the labels.")

    chat_template_kwargs: ObjectOrText | None = _option(
        None, 'Variables for the chat template, such as {"enable_thinking": false}. A column of this name adds to them.'
    )
    separate_turns: bool | None = _option(
        None,
        "Train each reply in the context that it has at inference. Default: where the template would otherwise hide "
        "any of a reply, such as its reasoning.",
    )
    dataset_weights: list[float] | None = _option(
        None, "With several datasets: each one's share of the examples. Default: every example once an epoch."
    )
    group_by_prefix: bool = _option(False, "Put examples that share a long prefix into the same update.")

    objective: str = _option(
        "auto",
        "For pairs: dpo, ipo, orpo, simpo or reward. 'auto' takes dpo for a causal LM and reward for a scoring head, "
        "and for other data the loss that the head was made for.",
    )
    preference_beta: float = _option(0.1, "The beta of dpo, ipo, orpo and simpo.")
    preference_margin: float | None = _option(None, "SimPO's gamma (default: 0.5), or a reward model's margin (0).")
    preference_sft_weight: float = _option(0.0, "Adds so many times the chosen answer's mean cross-entropy.")
    preference_centering: float = _option(
        0.0, "For a reward model: adds so many times the squared sum of both rewards."
    )
    preference_dropout: bool = _option(False, "Keep dropout on when training on pairs.")

    predict_with_generate: bool = _option(False, "Evaluation also generates a text from each prompt, and scores it.")
    generation_max_new_tokens: int | None = _option(
        None, "The most tokens of such a text. Default: the model's, or 256."
    )
    generation_max_length: int | None = _option(
        None, "In place of that, as in Seq2SeqTrainer: a causal LM's prompt counts."
    )
    generation_num_beams: int | None = _option(None, "Default: the model's.")
    generation_batch_limit: int | None = _option(
        None, "The most prompts to generate from at a time. Default: by memory."
    )

    def validate(self) -> None:
        self._validate_preference()
        if self.packing_ratio is not None:
            self.packing_ratio = _auto_or_number(self.packing_ratio, "packing_ratio", float)
        self.max_tokens_per_forward = _auto_or_number(self.max_tokens_per_forward, "max_tokens_per_forward", int)
        for option in fields(PackingOptions):
            value, choices = getattr(self, option.name), option.metadata.get("choices")
            if choices and value not in (*choices, option.default):
                raise ValueError(f"{option.name} must be one of {', '.join(choices)}, not {value!r}.")
        counts = ["max_length", "stream_buffer_size", "pad_to_multiple_of", "logits_chunk_tokens", "eval_top_k"]
        counts += [option.name for option in fields(PackingOptions) if option.name.startswith("generation_")]
        for name in counts:
            if (value := getattr(self, name)) is not None and (not hasattr(value, "__index__") or value < 1):
                raise ValueError(f"{name} must be a positive integer, not {value!r}.")
        for name in ("memory_limit", "eval_host_memory"):
            if (value := getattr(self, name)) is not None:
                parse_size(value, name)
        if not 0 < self.distillation_temperature < inf:
            raise ValueError(f"distillation_temperature must be positive, not {self.distillation_temperature!r}.")
        if not 0 <= self.distillation_hard_share <= 1:
            raise ValueError(f"distillation_hard_share must be from 0 to 1, not {self.distillation_hard_share!r}.")
        self.chat_template_kwargs = json_object(
            self.chat_template_kwargs, "chat_template_kwargs", '{"enable_thinking": false}'
        )
        weights = self.dataset_weights
        if weights is not None and not (isinstance(weights, list | tuple) and all(map(_is_positive, weights))):
            raise ValueError(
                f"dataset_weights must list a positive number for each dataset, in order, not {weights!r}."
            )
        for name in ("eval_metrics", "add_tokens", "unused_columns"):
            if isinstance(value := getattr(self, name), str):
                setattr(self, name, [value])

    def _validate_preference(self) -> None:
        name = str(self.objective).lower()
        choices = ", ".join(("auto", *PAIR_OBJECTIVES))
        if name in NOT_OFFERED:
            raise ValueError(f"objective={self.objective!r} {NOT_OFFERED[name]}. Choose from {choices}.")
        if name not in ("auto", *PAIR_OBJECTIVES):
            raise ValueError(f"objective must be one of {choices}, not {self.objective!r}.")
        self.objective = name
        if not 0 < self.preference_beta < inf:
            raise ValueError(f"preference_beta must be positive, not {self.preference_beta!r}.")
        for name in ("preference_margin", "preference_sft_weight", "preference_centering"):
            if not 0 <= (getattr(self, name) or 0) < inf:
                raise ValueError(f"{name} must be a number that is not negative, not {getattr(self, name)!r}.")


def memory_limit_bytes(options: PackingOptions) -> int | None:
    return None if options.memory_limit is None else parse_size(options.memory_limit, "memory_limit")


def _is_positive(value: object) -> bool:
    return isinstance(value, Real) and 0 < float(value) < inf


def json_object(value: object, name: str, example: str) -> dict[str, Any] | None:
    with suppress(json.JSONDecodeError):
        value = json.loads(value) if isinstance(value, str) else value
    if value is not None and not isinstance(value, dict):
        raise ValueError(f"{name} must be a dict, or JSON such as {example}, not {value!r}.")
    return value


def _auto_or_number(value: float | str, name: str, kind: type) -> float | str:
    if value == "auto":
        return value
    try:
        number = kind(value)
    except (TypeError, ValueError, OverflowError):
        number = 0
    if not 0 < number < inf:
        raise ValueError(f"{name} must be 'auto' or a positive number, not {value!r}.")
    return number
