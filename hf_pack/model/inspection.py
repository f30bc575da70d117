"""Reading a model: what lies beneath its wrappers, its task, its limits, and an inventory of its modules.

Walking the 2,700 modules of a 32-layer model with LoRA takes longer than a GPU needs for a small pass, and even
checking that none has changed takes a millisecond or two. So an inventory stops at the layers. Each has one of its own,
which is checked when the layer's turn comes, while the GPU is busy with the one before.
"""

import inspect
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from peft import PeftModel
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.models.auto import modeling_auto
from transformers.utils import ModelOutput

from hf_pack.core.modes import checked_indices, random_state_kept
from hf_pack.core.patches import Forward, Patch, lock_of, patched
from hf_pack.core.traits import Task, Traits, first_output
from hf_pack.model.families import is_for_media, position_pad_id, reuses_keys, staying_trainable
from hf_pack.model.fusing import is_lora
from hf_pack.model.towers import sight_of

ROUTES = "_hf_pack_routes"  # on a model: its trainer wants the router loss that its config leaves off
DATA_PARALLEL = (
    "DataParallel cannot run a model that packs. Start one process per GPU with "
    "`accelerate launch` or `torchrun`, or choose one GPU with CUDA_VISIBLE_DEVICES."
)
PROMPT_TUNING = (
    "adds or activates tokens once per row, so only a pack's first example would get them. Use LoRA or another "
    "method that adapts weights."
)
_CARRIED = {"input_ids", "token_type_ids", "labels", "start_positions", "end_positions", "args", "kwargs"}
_MASKS = {"attention_mask", "decoder_attention_mask"}
_TASKS_BY_SUFFIX = {
    "ForCausalLM": Task.CAUSAL,
    "ForMaskedLM": Task.MASKED,
    "ForSequenceClassification": Task.SEQUENCE,
    "ForTokenClassification": Task.TOKENS,
    "ForQuestionAnswering": Task.SPANS,
    "ForQuestionAnsweringSimple": Task.SPANS,
    "ForMultipleChoice": Task.CHOICES,
    "ForConditionalGeneration": Task.CAUSAL,
}
T = TypeVar("T")
_SLOT = "_hf_pack_inventory"


def read_traits(model: nn.Module) -> Traits:
    model = unwrap(model)
    head_config: PreTrainedConfig = getattr(model, "config", None)
    names = tuple(parameters_of(type(model).forward))[1:]
    backbone = next((module for module in model.modules() if isinstance(module, PreTrainedModel)), model)
    config = text_config(backbone)
    table = next((module for module in model.modules() if isinstance(module, nn.Embedding)), None)
    vocab_size = getattr(config, "vocab_size", None) or getattr(table, "num_embeddings", None)
    task = Task.CUSTOM if takes_pack(model) else _task_by_name(model)
    outputs = {Task.SPANS: 2, Task.CHOICES: None, Task.CUSTOM: None, None: None}.get(task, vocab_size)
    scalar = False
    if task is None:
        task, outputs, scalar = _task_by_trial(model, vocab_size)
    elif task in (Task.SEQUENCE, Task.TOKENS):
        outputs = head_config.num_labels
    pad_position = position_pad_id(backbone)
    sight = None if task is Task.CUSTOM else sight_of(type(model), head_config)
    carried = _CARRIED | _MASKS | (set() if sight is None else {*sight.inputs, sight.types})
    context = _context(config)
    return Traits(
        task,
        vocab_size=vocab_size,
        outputs=outputs,
        context=context and context - (0 if pad_position is None else pad_position + 1),
        hidden_size=getattr(config, "hidden_size", None),
        pad_id=getattr(config, "pad_token_id", None),
        position_pad_id=pad_position,
        token_types=_token_types(backbone, config),
        problem_type=getattr(head_config, "problem_type", None),
        label2id={str(name): int(index) for index, name in (getattr(head_config, "id2label", None) or {}).items()},
        uncarried=() if task is Task.CUSTOM else tuple(name for name in names if name not in carried),
        arguments=names if task is Task.CUSTOM else (),
        scalar=scalar,
        rescales_above=_rescales_above(config),
        looks_back=task is Task.CAUSAL or _causality(backbone) == {True},
        sight=sight,
    )


def unwrap(model: nn.Module) -> PreTrainedModel:
    """The model beneath DDP, DeepSpeed, torch.compile and PEFT. Raises for a wrapper that cannot run a pack."""
    while True:
        if isinstance(model, nn.DataParallel):
            raise ValueError(DATA_PARALLEL)
        for config in (vars(model).get("peft_config") or vars(model).get("_peft_config") or {}).values():
            if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
                raise ValueError(f"This {type(config).__name__} adapter is a kind of prompt tuning: it {PROMPT_TUNING}")
        if isinstance(model, nn.parallel.DistributedDataParallel) or type(model).__name__ == "DeepSpeedEngine":
            model = model.get_submodule("module")
        elif isinstance(model, PeftModel):
            model = model.get_base_model()
        elif "_orig_mod" in model._modules:
            model = model.get_submodule("_orig_mod")
        else:
            return model


def backbones(module: nn.Module) -> list[PreTrainedModel]:
    """The outermost transformers models in `module`, without their heads."""
    if isinstance(module, PreTrainedModel) and not takes_pack(module):
        return [module.base_model]
    return [backbone for child in module.children() for backbone in backbones(child)]


def takes_pack(model: nn.Module) -> bool:
    return "pack" in parameters_of(type(model).forward)


def takes_labels(model: PreTrainedModel) -> bool:
    """Gemma 3's backbone names them, and does nothing with them."""
    return "labels" in parameters_of(type(model).forward) and type(model).__name__ != "Gemma3Model"


def text_config(model: nn.Module) -> PreTrainedConfig:
    config: PreTrainedConfig = getattr(model, "config", None)
    return config.get_text_config(decoder=True) if getattr(config, "sub_configs", None) else config


def routes(model: nn.Module) -> bool:
    """It is asked for a router loss, which is a statistic of the tokens that are run together."""
    return bool(vars(model).get(ROUTES) or getattr(text_config(model), "output_router_logits", False))


def looks_ahead(model: nn.Module) -> bool:
    """Whether all its attention says that it does."""
    return _causality(model) == {False}


def parameters_of(forward: Forward) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(forward).parameters


def inputs_of(model: nn.Module, forward: Forward) -> set[str]:
    """The names by which `forward` can be given tensors. Its `**kwargs` may stand for those of a base class."""
    parameters = parameters_of(forward)
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return set(parameters)
    bases: list[type[PreTrainedModel]] = [base for base in type(model).__mro__ if issubclass(base, PreTrainedModel)]
    inherited = {name for base in bases for name in parameters_of(base.forward)}
    # A forward that names its inputs may well drop others, and a pack can do without these two.
    optional = {"position_ids", "token_type_ids"} if "input_ids" in parameters else set()
    return set(parameters) | (inherited - optional)


def loss_and_logits(output: ModelOutput) -> tuple[torch.Tensor, torch.Tensor]:
    if not isinstance(output, Mapping):
        return output[0], output[1]
    return output["loss"], first_output({name: output[name] for name in output if name != "loss"})


def example_losses(
    logits: torch.Tensor, labels: torch.Tensor, problem_type: str | None, smoothing: float = 0.0
) -> torch.Tensor:
    """The loss that transformers gives a head that pools, for each example."""
    logits = logits.float()
    if not labels.is_floating_point():
        return F.cross_entropy(logits, labels, reduction="none", label_smoothing=smoothing)
    if labels.ndim == 1 or problem_type == "regression":
        return F.mse_loss(logits, labels.view_as(logits).float(), reduction="none").mean(-1)
    return F.binary_cross_entropy_with_logits(logits, labels.float(), reduction="none").mean(-1)


@contextmanager
def evaluating(model: nn.Module, device: torch.device, patches: Iterable[Patch] = ()) -> Iterator[None]:
    """Evaluation mode without gradients. The model's modes and the random state are afterwards as they were."""
    modes = [
        patch for module in model.modules() for patch in (Patch(module, "training", False), *staying_trainable(module))
    ]
    with lock_of(unwrap(model)), torch.no_grad(), random_state_kept(device), patched([*modes, *patches]):
        yield


def _causality(model: nn.Module) -> set[bool]:
    said = ((name, vars(module).get("is_causal")) for name, module in model.named_modules())
    return {bool(causal) for name, causal in said if causal is not None and not is_for_media(name)}


def _task_by_name(model: nn.Module) -> Task | None:
    if not isinstance(model, PreTrainedModel):
        return None
    if model.main_input_name != "input_ids":
        raise ValueError(f"{type(model).__name__} reads {model.main_input_name}, and hf_pack packs only tokens.")
    generates = Task.SEQ2SEQ if getattr(model.config, "is_encoder_decoder", False) else Task.CAUSAL
    refused = ["ForPreTraining", "ForNextSentencePrediction"]
    forward = type(model).forward
    if not forward.__module__.startswith("transformers.") or "cls_index" in parameters_of(forward):
        refused += ["ForQuestionAnswering", "ForMultipleChoice"]  # their loss is not verified
    masked_lms = modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES.values()
    for name in (kind.__name__ for kind in type(model).__mro__):
        if any(head in name for head in refused):
            raise ValueError(
                f"{name} has a head that only enable_packing(model) packs. Use that, in the stock Trainer."
            )
        for suffix, task in _TASKS_BY_SUFFIX.items():
            if name.endswith(suffix):
                return generates if suffix == "ForConditionalGeneration" else task
        if name in masked_lms and not getattr(model.config, "causal", False):
            return Task.MASKED
        if name in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values():
            return Task.CAUSAL
    return None if takes_labels(model) else Task.FEATURES


def _task_by_trial(model: nn.Module, vocab_size: int | None) -> tuple[Task, int, bool]:
    """For a model that we have never seen: the shape of its logits, and whether its loss shifts the labels."""
    device = next(model.parameters()).device
    inputs = {"input_ids": torch.arange(3, 9, device=device)[None] % (vocab_size or 9)}
    if "attention_mask" in parameters_of(model.forward):
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    try:
        with evaluating(model, device), checked_indices(device):
            logits = first_output(model(**inputs)).float()
            if logits.ndim < 3:
                return Task.SEQUENCE, logits[0].numel(), logits.ndim == 1
            width = logits.shape[-1]
            labels = inputs["input_ids"] % width
            changed = labels.clone()
            changed[0, 0] = (labels[0, 0] + 1) % width
            losses = [loss_and_logits(model(**inputs, labels=given))[0].float() for given in (labels, changed)]
    except Exception as error:
        raise ValueError(
            f"{type(model).__name__} could not be called as model(input_ids=..., attention_mask=..., labels=...) for "
            f"a loss and logits ({error!r}). Give its forward those arguments, or one named `pack` (see encode_pack)."
        ) from error
    if torch.equal(*losses):  # the first label is no target
        return Task.CAUSAL, width, False
    return Task.MASKED if width == vocab_size else Task.TOKENS, width, False


def _context(config: PreTrainedConfig) -> int | None:
    names = ("max_position_embeddings", "max_seq_len", "context_length")
    context = next(
        (value for name in names if isinstance(value := getattr(config, name, None), int) and value > 0), None
    )
    rope = getattr(config, "rope_parameters", None) or {}
    if context and rope.get("rope_type") in ("dynamic", "linear", "yarn") and rope.get("factor"):
        return max(context, int(rope.get("original_max_position_embeddings", context) * rope["factor"]))
    return context


def _token_types(backbone: nn.Module, config: PreTrainedConfig) -> int:
    if "token_type_ids" not in inputs_of(backbone, type(backbone).forward):
        return 0
    return getattr(config, "type_vocab_size", None) or 1


def _rescales_above(config: PreTrainedConfig) -> int | None:
    """Dynamic RoPE and LongRoPE choose their frequencies by the longest sequence of a call."""
    given = getattr(config, "rope_parameters", None) or {}
    limits = [
        (rope.get("original_max_position_embeddings") if kind == "longrope" else None) or config.max_position_embeddings
        for rope in (given, *given.values())
        if isinstance(rope, dict) and (kind := rope.get("rope_type")) in ("dynamic", "longrope")
    ]
    return min(limits, default=None)


class Inventory:
    def __init__(self, model: nn.Module, name: str = "", root: nn.Module | None = None) -> None:
        self.model, self.name = model, name
        self.root = model if root is None else root
        self.named = list({module: (path, module) for path, module in _walk(model, name, top=True)}.values())
        self.modules = [module for _, module in self.named]
        self._parents = [model, *(module for module in self.modules[1:] if not _is_leaf(module))]
        self._state = self._read_state()
        self._cache: dict[Hashable, Any] = {}
        self._layers: dict[nn.Module, Inventory] = {}

    @cached_property
    def parts(self) -> list[nn.Module]:
        """The transformers models inside this one."""
        return [module for module in self.modules[1:] if isinstance(module, PreTrainedModel)]

    def of_layer(self, layer: nn.Module, name: str) -> "Inventory":
        known = self._layers.get(layer)
        if known is None or not known.is_current():
            known = self._layers[layer] = Inventory(layer, name, self.root)
        return known

    def cached(self, key: Hashable, build: Callable[[], T]) -> T:
        """`build` may depend on the modules, their classes and forwards, and which attributes they have."""
        if key not in self._cache:
            self._cache[key] = build()
        return self._cache[key]

    def is_current(self) -> bool:
        return self._read_state() == self._state

    def _read_state(self) -> tuple[list[object], ...]:
        return (
            [child for parent in self._parents for child in parent._modules.values()],
            [(type(module), type(module).forward, len(module.__dict__)) for module in self.modules],
            [module.__dict__.get("forward") for module in self.modules[1:]],
        )

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A copy of the model starts without one."""
        return type(None), ()


def inventory_of(model: nn.Module) -> Inventory:
    known = vars(model).setdefault(_SLOT, None)
    if known is None or known.model is not model or not known.is_current():
        known = vars(model)[_SLOT] = Inventory(model)
    return known


def forget_inventory(model: nn.Module) -> None:
    vars(model)[_SLOT] = None


def is_layer(module: nn.Module) -> bool:
    return isinstance(module, GradientCheckpointingLayer)


def last_layers(inventory: Inventory) -> list[nn.Module]:
    """Those that read text and from whose output no keys are made: the last one, and in Gemma 4 E2B the last 21."""
    layers = [module for name, module in inventory.named if is_layer(module) and not is_for_media(name)]
    return layers[max((at for at, layer in enumerate(layers) if not reuses_keys(layer)), default=0) :]


def _is_leaf(module: nn.Module) -> bool:
    """The ten modules inside a LoRA layer are looked at whenever it is called."""
    return is_layer(module) or is_lora(module)


def _walk(module: nn.Module, name: str, top: bool = False) -> Iterator[tuple[str, nn.Module]]:
    yield name, module
    if top or not _is_leaf(module):
        for key, child in module.named_children():
            yield from _walk(child, f"{name}.{key}" if name else key)


def local_part(weight: torch.Tensor) -> torch.Tensor:
    """Of a sharded weight, what this rank holds. Of any other, the weight."""
    return getattr(weight, "_local_tensor", getattr(weight, "ds_tensor", weight))


def size_of(weight: torch.Tensor) -> int:
    """Its number of parameters. One in 4 bits holds two in each byte."""
    return math.prod(getattr(getattr(weight, "quant_state", None), "shape", getattr(weight, "ds_shape", weight.shape)))
