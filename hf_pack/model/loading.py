"""Loading a model by its name: the `AutoModelFor...` class that its config asks for, its adapter, and its tokenizer."""

import copy
import json
import logging
import zlib
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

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
from safetensors import safe_open
from torch import nn
from transformers.utils import cached_file, find_adapter_config_file, is_bitsandbytes_available

from hf_pack.core.machine import world_size
from hf_pack.core.pictures import Sight
from hf_pack.model.experts import warn_of_whole_experts
from hf_pack.model.families import MEDIA
from hf_pack.model.inspection import backbones, unwrap
from hf_pack.model.parallel import Parallel
from hf_pack.model.towers import sight_of
from hf_pack.model.zero import loading_whole

HEADS = {
    "causal": "CausalLM",
    "masked": "MaskedLM",
    "seq2seq": "Seq2SeqLM",
    "sequence": "SequenceClassification",
    "token": "TokenClassification",
}
BASE_OPTIONS = "base_model_options.json"  # beside an adapter: what `from_pretrained` needs for its head
LOADED_FROM = "_hf_pack_loaded_from"  # on a model: its folder or hub name, which for an adapter is not its base's
NEW_WEIGHTS = "_hf_pack_new_weights"  # on a model: the names of those that no file had, and that are random
PEFT_HEADS = {"CAUSAL_LM": "causal", "SEQ_2_SEQ_LM": "seq2seq", "SEQ_CLS": "sequence", "TOKEN_CLS": "token"}
_OTHER_PEFT_HEADS = {"FEATURE_EXTRACTION": "AutoModel", "QUESTION_ANS": "AutoModelForQuestionAnswering"}
SAMPLES, SAMPLE_BYTES = 512, 4096
_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")
_WHERE = ("revision", "token")
_OF_LOADING = ("dtype", "trust_remote_code", "cache_dir", "subfolder", "local_files_only")


class Stored(NamedTuple):
    """What a folder or a hub name holds, as far as that is known without its weights."""

    config: transformers.PreTrainedConfig  # of the model, or of an adapter's base model with the adapter's head
    adapter: PeftConfig | None
    base: str
    base_options: dict[str, Any]  # where the base model is, for `from_pretrained`

    @classmethod
    def of(cls, name: str, trust_remote_code: bool = False, **where: Any) -> "Stored":
        """`where` may hold a revision and a token. An adapter names the revision of its base model itself."""
        base, adapter, head = base_of(name, **where), None, {}
        if base is not None:
            adapter, head = PeftConfig.from_pretrained(name, **where), _base_options(name, **where)
            where = where | {"revision": adapter.revision}
        options = where | {"trust_remote_code": trust_remote_code}
        try:
            return cls(
                transformers.AutoConfig.from_pretrained(base or name, **options, **head), adapter, base or name, options
            )
        except OSError as error:
            if base is None:
                raise
            raise OSError(
                f"{name} is an adapter for {base}, which could not be read. If that has moved, correct "
                f"base_model_name_or_path in the adapter_config.json. {error}"
            ) from None

    @property
    def task(self) -> str | None:
        """That of its head. None if the config names none that we train."""
        if self.adapter is not None and self.adapter.task_type is not None:
            return PEFT_HEADS.get(self.adapter.task_type)
        mapped = getattr(self.adapter, "auto_mapping", None) or {}
        architecture = mapped.get("base_model_class") or (self.config.architectures or [""])[0]
        return next((task for task, head in HEADS.items() if architecture.endswith(f"For{head}")), None)


def load_pretrained(
    name: str,
    task: str | None = None,
    trust_remote_code: bool = False,
    trainable: bool = False,
    whole_experts: bool = False,
    sees: bool = False,
    sharded: bool = False,
    **options: Any,
) -> transformers.PreTrainedModel:
    """A model, or an adapter on its base model. Without a `task`, it has the head that it was saved with.

    `options` are those of `from_pretrained`. A `quantization_config` for 4 bits also quantises the experts of a
    mixture, unless `whole_experts` is set. If it `sees`, it has its tower also where a causal LM would go without.
    If it is to be `sharded` by FSDP2 in a `PackingTrainer`, each process keeps only its share of what it quantises.
    """
    where = {key: options.pop(key) for key in _WHERE if key in options}
    stored = Stored.of(name, trust_remote_code, **where)
    adapter, task = stored.adapter, task or stored.task
    other = adapter and _OTHER_PEFT_HEADS.get(adapter.task_type, (adapter.auto_mapping or {}).get("base_model_class"))
    weights = {} if adapter is None else load_peft_weights(name, "cpu", **where)
    if task is None and other and hasattr(transformers, other):
        kind = getattr(transformers, other)
    else:
        kind = auto_class(stored.config, task, sees or any(".language_model." in key for key in weights))
    if adapter is not None and stored.task == task:
        options = _base_options(name, **where) | {"ignore_mismatched_sizes": True} | options
    options = stored.base_options | options
    if not whole_experts:
        options = with_experts(stored.base, stored.config, options, trainable or adapter is not None, sharded)
    with loading_whole() if "quantization_config" in options else nullcontext():  # ZeRO 3 partitions it afterwards
        model = _from_pretrained(kind, stored.base, **options)
    warn_of_whole_experts(model, "They were so in training." if whole_experts else None)
    if adapter is not None:
        model = _with_adapter(model, name, stored, task, weights, trainable=trainable, **where)
    vars(model)[LOADED_FROM] = name
    return model


def load_renamed(checkpoint: Path, model: nn.Module) -> bool:
    """Loads a whole model's weights if they were saved under other names than it has, and says whether they were.

    transformers saves a mixture's experts, among others, as they were published. The stock Trainer passes over those.
    """
    if not isinstance(model, transformers.PreTrainedModel) or Parallel.of(model).units:
        return False
    files = [safe_open(file, "pt") for file in checkpoint.glob("model*.safetensors")]
    stored = {name: file.get_slice(name) for file in files for name in file.keys()}  # noqa: SIM118
    shapes = {name: list(weight.shape) for name, weight in model.state_dict().items()}
    as_named = {name for name, weight in stored.items() if weight.get_shape() == shapes.get(name)}
    if as_named == stored.keys() or any(checkpoint.glob("pytorch_model_fsdp*")):
        return False
    dtype = max((weight.dtype for weight in model.parameters()), key=lambda dtype: dtype.itemsize)
    options = {"config": copy.deepcopy(model.config), "dtype": dtype, "ignore_mismatched_sizes": True}
    twin = type(model).from_pretrained(checkpoint, **options).state_dict()
    weights = {name: weight for name, weight in twin.items() if list(weight.shape) == shapes.get(name)}
    of_a_script = {name: stored[name][...] for name in as_named - weights.keys()}  # such as another head
    model.load_state_dict(weights | of_a_script)
    return True


def with_experts(
    name: str, config: transformers.PreTrainedConfig, options: dict[str, Any], trains: bool, sliced: bool = False
) -> dict[str, Any]:
    """`options` for `from_pretrained`, such that 4 bits include the experts. MXFP4 is unpacked if it `trains`."""
    asked, stored = options.get("quantization_config"), getattr(config, "quantization_config", None)
    is_mxfp4 = isinstance(stored, dict) and stored.get("quant_method") == "mxfp4"
    if isinstance(asked, dict) and asked.get("load_in_4bit"):
        asked = transformers.BitsAndBytesConfig.from_dict(asked)
    if is_mxfp4 and asked is None and trains:
        return options | {"quantization_config": transformers.Mxfp4Config(dequantize=True)}
    in_4bit = isinstance(asked, transformers.BitsAndBytesConfig) and asked.load_in_4bit and is_bitsandbytes_available()
    if not in_4bit or (stored and not is_mxfp4):
        return options
    from hf_pack.model.quantising import WithExperts

    if is_mxfp4:  # transformers would insist on the checkpoint's own quantisation
        kept = {key: value for key, value in options.items() if key in (*_WHERE, *_OF_LOADING)}
        settings = {key: value for key, value in options.items() if key not in ("dtype", "quantization_config")}
        config, unused = transformers.AutoConfig.from_pretrained(name, return_unused_kwargs=True, **settings)
        del config.quantization_config
        options = {key: value for key, value in unused.items() if key in options} | kept | {"config": config}
    return options | {"quantization_config": WithExperts(asked, is_mxfp4, sliced and world_size() > 1)}


def _from_pretrained(kind: type[transformers.AutoModel], name: str, **options: Any) -> transformers.PreTrainedModel:
    """The table of weights that are new or unused is held back unless it shows a fault. A new head is none."""
    logger, held = logging.getLogger("transformers.modeling_utils"), list[logging.LogRecord]()

    def lets_pass(record: logging.LogRecord) -> bool:
        if is_report := "LOAD REPORT" in record.getMessage():
            held.append(record)
        return not is_report

    logger.addFilter(lets_pass)
    try:
        model, report = kind.from_pretrained(name, output_loading_info=True, **options)
        new = vars(model)[NEW_WEIGHTS] = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
        inside = "" if model.base_model is model else f"{model.base_model_prefix}."
        if not any(key.startswith(inside) and "pooler" not in key for key in new):
            held.clear()
        return model
    finally:
        logger.removeFilter(lets_pass)
        for record in held:
            logger.handle(record)


def _with_adapter(
    model: transformers.PreTrainedModel,
    name: str,
    stored: Stored,
    task: str | None,
    weights: dict[str, Any],
    *,
    trainable: bool,
    **where: Any,
) -> PeftModel:
    adapter: Any = stored.adapter
    if _file_of(name, "tokenizer_config.json", **where):  # tokens may have been added
        trust = stored.base_options["trust_remote_code"]
        size = len(transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=trust, **where))
        if size > model.get_input_embeddings().num_embeddings:
            model.resize_token_embeddings(size)
    if PEFT_HEADS.get(adapter.task_type, stored.task or task) != task:
        return _under_a_new_head(model, name, adapter, task, weights)
    if not trainable and model.can_generate() and _file_of(name, "generation_config.json", **where):
        model.generation_config = transformers.GenerationConfig.from_pretrained(name, **where)  # PEFT reads none
    adapted = PeftModel.from_pretrained(model, name, is_trainable=trainable, **where)
    layers = {path for path, _ in adapted.named_modules()}
    if lost := {key.partition(".lora_")[0] for key in weights if ".lora_" in key} - layers:  # PEFT would only warn
        raise ValueError(
            f"{name} adapts layers that {type(model).__name__} lacks, such as {min(lost)}. It was trained in another "
            "module, so load it with PEFT, into that one."
        )
    vars(model)[NEW_WEIGHTS] -= {key.removeprefix("base_model.model.") for key in weights}
    return adapted


def refuse_new_weights(model: nn.Module, name: str) -> None:
    """For a model that is used as it is, and not trained."""
    if new := vars(unwrap(model)).get(NEW_WEIGHTS):
        raise ValueError(
            f"{name} lacks weights that a {type(unwrap(model)).__name__} needs, such as {min(new)}, so its outputs "
            "would be random. It has another head, or none that is trained. Choose a model saved for this task."
        )


def weight_options(device: torch.device, dtype: str, in_4bit: bool, sees: bool = False) -> dict[str, Any]:
    """For `load_pretrained`. Weights in 4 bits are quantised on `device` as they load, and compute in `dtype`.

    The tower of a model that `sees` is a small part of it, and stays whole so that it can be trained.
    """
    if not in_4bit:
        return {"dtype": dtype}
    quantisation = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
    )
    quantisation.llm_int8_skip_modules = ["lm_head", rf".*({MEDIA}).*"] if sees else None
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


def sight_in(config: transformers.PreTrainedConfig) -> Sight | None:
    """Of the model that has its tower."""
    kind = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(config), None)
    return kind and sight_of(kind, config)


def load_processor(
    name: str, trust_remote_code: bool = False, settings: Any = None, **where: Any
) -> transformers.ProcessorMixin:
    """`settings` are those of `from_pretrained`, which would pass over one that it does not know."""
    if Path(name).is_dir() and not any(Path(name).glob("*processor_config.json")):
        name = base_of(name) or name
    try:
        processor = transformers.AutoProcessor.from_pretrained(
            name, trust_remote_code=trust_remote_code, **where, **settings or {}
        )
    except ImportError as error:
        raise ImportError(
            f"The processor of {name} needs the images extra: pip install pillow torchvision. {error}"
        ) from None
    if not hasattr(processor, "image_processor"):
        raise ValueError(f"The data has images, but {name} has no processor for them. Copy its base model's there.")
    known = {*dir(processor), *dir(processor.image_processor), *processor.image_processor.valid_kwargs.__annotations__}
    if unknown := set(settings or ()) - known:
        raise ValueError(f"processor_kwargs has {min(unknown)!r}, which is no setting of {processor.image_processor}")
    return processor


def base_of(name: str, **where: Any) -> str | None:
    """The model that the adapter `name` was trained on. None if `name` is a model.

    A relative path starts where the run did: here, or else in a folder above the adapter.
    """
    if (file := find_adapter_config_file(name, **where)) is None or Path(name, "config.json").is_file():
        return None
    if not (base := json.loads(Path(file).read_bytes()).get("base_model_name_or_path")):
        raise ValueError(f"{name} is an adapter that names no base model. Set base_model_name_or_path in {file}.")
    above = Path(name).resolve().parents if Path(name).is_dir() and not Path(base).exists() else ()
    return next((str(folder / base) for folder in above if (folder / base / "config.json").is_file()), base)


def digest_of_weights(name: str) -> str | None:
    """Of samples from all over a folder's weight files. None for a hub name."""
    files, digest = [file for kind in _WEIGHTS for file in sorted(Path(name).glob(kind))], 0
    for file in files:
        with file.open("rb") as opened:
            for start in range(0, size := file.stat().st_size, max(SAMPLE_BYTES, size // SAMPLES)):
                opened.seek(start)
                digest = zlib.crc32(opened.read(SAMPLE_BYTES), digest)
    return f"{digest:08x}" if files else None


def auto_class(
    config: transformers.PreTrainedConfig, task: str | None = None, sees: bool = False
) -> type[transformers.AutoModel]:
    """Some families leave their tower out as a causal LM, which serves unless it `sees`."""
    task = task or _named_task(config)
    if task not in HEADS:
        raise ValueError(f"task must be one of {', '.join(HEADS)}, not {task!r}.")
    also_sees = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if task == "causal" and also_sees and (sees or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING):
        return transformers.AutoModelForImageTextToText
    return getattr(transformers, f"AutoModelFor{HEADS[task]}")


def _named_task(config: transformers.PreTrainedConfig) -> str:
    architecture = (config.architectures or [""])[0]
    for task, head in HEADS.items():
        if architecture.endswith(f"For{head}"):
            return task
    if getattr(config, "is_encoder_decoder", False):
        return "seq2seq"
    return "masked" if type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING else "causal"


def base_names(model: nn.Module) -> list[str]:
    """The hub names or folders that its backbones were loaded from."""
    return [backbone.name_or_path for backbone in backbones(unwrap(model)) if backbone.name_or_path]


def is_on_hub(name: str) -> bool:
    return name.count("/") <= 1 and not Path(name).exists() and not Path(name).is_absolute()


def public_name(name: str) -> str:
    """Of a local path, only the last part."""
    return name if is_on_hub(name) else Path(name).name


def _file_of(name: str, file: str, **where: Any) -> str | None:
    return cached_file(name, file, _raise_exceptions_for_missing_entries=False, **where)


def _base_options(adapter: str, **where: Any) -> dict[str, Any]:
    file = _file_of(adapter, BASE_OPTIONS, **where)
    return json.loads(Path(file).read_bytes()) if file else {}


def _under_a_new_head(
    model: transformers.PreTrainedModel, name: str, adapter: PeftConfig, task: str | None, weights: dict[str, Any]
) -> PeftModel:
    """A language model's adapter, as the start of a scoring model."""
    if isinstance(rows := getattr(adapter, "trainable_token_indices", None), dict):  # the head's go with the head
        adapter.trainable_token_indices = {
            table: indices for table, indices in rows.items() if table != "lm_head"
        } or None
        weights = {key: weight for key, weight in weights.items() if ".lm_head.token_adapter." not in key}
    if task != "sequence" or adapter.task_type != "CAUSAL_LM" or any(".lm_head." in key for key in weights):
        raise ValueError(
            f"{name} is an adapter for {adapter.task_type}, with a head that a {task} model has no place for. Run "
            "hf-pack merge on it, and start from the merged model."
        )
    adapter.task_type, adapter.inference_mode = "SEQ_CLS", False
    model = get_peft_model(model, adapter)
    set_peft_model_state_dict(model, get_peft_model_state_dict(model) | weights)
    return model
