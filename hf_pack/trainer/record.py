"""`packing_run.json`, which stands beside every saved model: how its run read the data and scored it.

With it, `hf-pack evaluate`, `predict` and `chat` give the model its input as training did, wherever the folder has
been copied. It may be published, so it holds no path and nothing of the data but the names of its columns.
"""

import json
import zlib
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from transformers import BitsAndBytesConfig
from transformers.utils import cached_file

from hf_pack.arguments import CONFIG_TEXT, HELD_OUT_DIGEST, without_secrets
from hf_pack.core.options import PackingOptions
from hf_pack.data.source import Source
from hf_pack.model.adapters import adapter_config
from hf_pack.model.experts import quantised_stacks, whole_experts
from hf_pack.model.inspection import unwrap
from hf_pack.model.loading import Stored, base_names, digest_of_weights
from hf_pack.training.inputs import Inputs
from hf_pack.training.loss import Loss
from hf_pack.training.stops import new_stop_token

RECORD, FORMAT_VERSION = "packing_run.json", 1
COLUMNS = tuple(
    f"{part}_column" for part in ("text", "text_pair", "prompt", "completion", "messages", "label", "image")
)
BESIDE_PROMPTS = ("lead", "context", "system", "tools", "history")
_OF_GENERATING = ("generation_max_new_tokens", "generation_max_length", "generation_num_beams")
_OF_TEMPLATES = ("pair_format", "chat_template_kwargs", "separate_turns")
_OF_MASKING = ("eval_mlm_probability", "mask_replace_prob", "random_replace_prob")
OF_READING = (*COLUMNS, "unused_columns", "max_length", "overlong", *_OF_TEMPLATES, *_OF_GENERATING)
OF_PAIRS = ("objective", "preference_beta", "preference_margin", "preference_sft_weight", "preference_centering")
OF_A_TEACHER = ("distillation_temperature", "distillation_hard_share")
_OF_THE_LOSS = ("completion_only_loss", "weight_column", *_OF_MASKING, *OF_PAIRS, *OF_A_TEACHER)
OF_SCORING = ("eval_metrics", "predict_with_generate", *_OF_THE_LOSS)
INHERITED = ("seed", "data_seed", "label_smoothing_factor")


@dataclass
class RunRecord:
    """The defaults are for a model that has none."""

    options: dict[str, Any] = field(default_factory=dict)  # arguments, of the groups above
    columns: dict[str, str] = field(default_factory=dict)  # by their part: the first dataset's, and any beside a prompt
    device: str | None = None
    precision: str | None = None  # "no", "bf16" or "fp16"
    dtype: str | None = None  # of the weights; beneath an adapter, of the frozen ones
    quantization: dict[str, Any] | None = None  # of an adapter's base model
    whole_experts: bool = True  # it has experts, and none of them quantised; earlier releases quantised none
    stop_token: str | None = None  # one that the run has taught, and that a whole model has as its EOS
    eos_token: str | None = None  # the run's own, where there is such a one
    has_teacher: bool = False
    has_users_code: bool = False  # a script had a say in the examples or the loss
    config: str | None = None  # the digest of the resolved config that belongs to this run
    held_out: str | None = None  # the digest of the records that it held out
    base: str | None = None  # the digest of an adapter's base model, if that is a folder
    images: bool = False  # it was trained on some, so it needs its tower and its processor

    @classmethod
    def of(cls, inputs: Inputs, loss: Loss, source: Source, metrics: list[Any]) -> "RunRecord":
        args, spec, model = inputs.args, next(iter(source.parts.values())).spec, unwrap(loss.model)
        names = [*(name for name in metrics if isinstance(name, str)), *(inputs.options.eval_metrics or ())]
        values = vars(inputs.options) | {"eval_metrics": list(dict.fromkeys(names)) or None}
        if spec.options.joins_prompts and spec.columns.prompt and not spec.templated:
            values["pair_format"] = "plain"
        if loss.objective._kind == "reward":
            values["objective"] = "reward"
        changed = [name for name in (*OF_READING, *OF_SCORING) if values[name] != getattr(PackingOptions, name)]
        options = {name: values[name] for name in changed} | {name: getattr(args, name) for name in INHERITED}
        quantization: Any = getattr(getattr(model, "config", None), "quantization_config", None)
        is_adapter = adapter_config(loss.model) is not None
        frozen = (weight for weight in model.parameters() if weight.is_floating_point() and not weight.requires_grad)
        config, stop = getattr(args, CONFIG_TEXT, None), new_stop_token(model, inputs.tokenizer)
        parts = [
            (name, getattr(other.spec.columns, name)) for other in source.parts.values() for name in BESIDE_PROMPTS
        ]
        parts += vars(spec.columns).items()
        return cls(
            without_secrets(options),
            {part: column for part, column in parts if isinstance(column, str)},
            args.device.type,
            args.mixed_precision,
            str(next(frozen if is_adapter else iter(()), next(model.parameters())).dtype).removeprefix("torch."),
            quantization.to_dict() if is_adapter and type(quantization).__name__ == "BitsAndBytesConfig" else None,
            whole_experts=bool(whole_experts(model)) and not quantised_stacks(model),
            stop_token=stop,
            eos_token=stop and getattr(inputs.tokenizer, "eos_token", None),
            has_teacher=getattr(loss.objective, "teacher", None) is not None and loss.objective._built_in,
            has_users_code=bool(loss.is_users or inputs.data_options.transforms),
            config=config and digest_of(config),
            held_out=getattr(args, HELD_OUT_DIGEST, None),
            base=next(map(digest_of_weights, base_names(model)), None) if is_adapter else None,
            images=source.has_pictures,
        )

    @property
    def bitsandbytes(self) -> BitsAndBytesConfig:
        """For loading the base model as the run had it."""
        return BitsAndBytesConfig(
            **{name: value for name, value in (self.quantization or {}).items() if name[0] != "_"}
        )

    def refuse_another_base(self, name: str, stored: Stored) -> None:
        if stored.adapter is not None and self.base and digest_of_weights(stored.base) not in (None, self.base):
            raise ValueError(
                f"{stored.base} holds other weights than when {name} was trained on it. Point base_model_name_or_path "
                "in the adapter_config.json at the model of that time, which a later save would have moved to "
                f'{Path(stored.base, "_earlier")}. To use these weights all the same, delete "base" from {RECORD}.'
            )

    @classmethod
    def read(cls, name: str, **where: Any) -> "RunRecord | None":
        """Of a folder or a hub name."""
        if not (file := cached_file(name, RECORD, _raise_exceptions_for_missing_entries=False, **where)):
            return None
        try:
            values = dict(json.loads(Path(file).read_bytes()))
        except (ValueError, TypeError) as error:
            raise ValueError(f"{file} is damaged ({error}). Restore it, or delete it to use the defaults.") from None
        if values.get("version", 0) > FORMAT_VERSION:
            raise ValueError(f"{name} was written by a newer hf_pack. Upgrade to use it.")
        return cls(**{part.name: values[part.name] for part in fields(cls) if part.name in values})

    def write(self, folder: Path) -> None:
        text = json.dumps({"version": FORMAT_VERSION} | asdict(self), indent=2, ensure_ascii=False, default=str)
        (folder / RECORD).write_text(text + "\n", encoding="utf-8")


def digest_of(text: str) -> str:
    return f"{zlib.crc32(text.encode(errors='replace')):08x}"
