"""A plain model with the adapters merged in, which is checked against the trained one."""

import copy
import re
from collections import Counter
from collections.abc import Callable

import torch
from peft import PeftModel, get_peft_model
from peft.tuners.trainable_tokens import TrainableTokensLayer
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.integrations import dequantize_module_weight
from torch import nn
from transformers import PreTrainedModel
from transformers.initialization import no_init_weights

from hf_pack.model.inspection import evaluating, read_traits
from hf_pack.model.verification.probe import logits_alone, probe_call, probe_examples, run_alone

# Of the logits' size. In half precision, rounding the merged weights makes most of the difference.
TOLERANCE = {"single": 2e-3, "half": 0.1}
_WRAPPER_NAMES = re.compile(r"\.(base_layer|original_module|token_adapter)\b")
_INSTEAD = "Nothing was written. Save the adapter with save_model, and load it with PEFT."


def merged_copy(model: PeftModel) -> PreTrainedModel:
    """On the CPU. `model` is left as it is.

    Quantised weights are unpacked first and stay so: rounding the sum back to 4 bits would lose most of the finetune.
    """
    base = model.get_base_model()
    if not isinstance(base, PreTrainedModel):
        raise ValueError("Only a transformers model can be merged and saved. Use PEFT's merge_and_unload on this one.")
    kinds = " and ".join(type(model.peft_config[name]).__name__ for name in model.active_adapters)
    with torch.random.fork_rng([]):
        twin = _twin(model, base)
    _untie_adapted(twin)
    try:
        merged = twin.merge_and_unload()
    except (NotImplementedError, RuntimeError, ValueError, TypeError, AttributeError) as error:
        raise ValueError(f"PEFT cannot merge this {kinds} adapter ({error}). {_INSTEAD}") from error
    head = merged.get_output_embeddings()
    if head is not None and head.weight is not merged.get_input_embeddings().weight:
        for config in (merged.config, merged.config.get_text_config()):
            config.tie_word_embeddings = False  # or loading would overwrite the trained head
    merged.tie_weights()  # as loading will
    if hasattr(base, "generation_config"):
        merged.generation_config = base.generation_config
    _refuse_difference(base, merged, kinds)
    return merged


def _twin(model: PeftModel, base: PreTrainedModel) -> PeftModel:
    config = copy.deepcopy(base.config)
    vars(config).pop("quantization_config", None)
    with no_init_weights():
        plain = type(base)._from_config(config, dtype=base.get_input_embeddings().weight.dtype)
    plain.tie_weights()
    _copy_into(plain, base, lambda name: _WRAPPER_NAMES.sub("", name))
    configs = {name: copy.deepcopy(model.peft_config[name]) for name in model.active_adapters}
    for own in configs.values():
        if isinstance(getattr(own, "init_lora_weights", None), str):  # PiSSA and its kin would change the base again
            own.init_lora_weights = True
    first, *others = configs
    twin = get_peft_model(plain, configs[first], first)
    for name in others:
        twin.add_adapter(name, configs[name])
    twin.base_model.set_adapter(list(configs) if others else first)
    _copy_into(twin.get_base_model(), base, str)
    for name, layer in twin.get_base_model().named_modules():
        if isinstance(layer, BaseTunerLayer) and hasattr(layer, "scaling"):
            layer.scaling = copy.copy(base.get_submodule(name).scaling)
    return twin.eval()


def _copy_into(target: nn.Module, source: nn.Module, rename: Callable[[str], str]) -> None:
    weights = {rename(name): tensor for name, tensor in source.state_dict().items()}
    quantised = {
        rename(name) + ".weight": module
        for name, module in source.named_modules()
        if type(module).__module__.startswith("bitsandbytes")
    }
    with torch.no_grad():
        for name, tensor in target.state_dict().items():
            if name in weights:
                tensor.copy_(dequantize_module_weight(quantised[name]) if name in quantised else weights[name])


def _untie_adapted(twin: PeftModel) -> None:
    """An adapter on a tied head or embedding changes only that one."""
    uses = Counter(id(weight) for _, weight in twin.named_parameters(remove_duplicate=False))
    for layer in twin.modules():
        if isinstance(layer, BaseTunerLayer) and not isinstance(layer, TrainableTokensLayer):
            inner = layer.get_base_layer()
            if uses[id(getattr(inner, "weight", None))] > 1:
                inner.weight = nn.Parameter(inner.weight.detach().clone(), requires_grad=False)


def _refuse_difference(trained: PreTrainedModel, merged: PreTrainedModel, kinds: str) -> None:
    traits = read_traits(trained)
    examples, logits = probe_examples(trained, traits)[-2:], []
    for model in (trained, merged):
        device = next(model.parameters()).device
        with evaluating(model, device):
            call = probe_call(model, model.forward, traits, examples, device)
            logits.append(logits_alone(call, run_alone(call)).float().cpu())
    dtypes = {weight.dtype for weight in merged.parameters()}
    dtypes |= {getattr(module, "compute_dtype", None) or torch.float32 for module in trained.modules()}
    half = min(dtype.itemsize for dtype in dtypes) < 4
    error = float((logits[1] - logits[0]).norm() / logits[0].norm().clamp(min=1.0))
    if not error <= TOLERANCE["half" if half else "single"]:
        raise ValueError(
            f"Merged, this {kinds} adapter gives logits that are off by {error:.1e} from the trained model's, so the "
            "model computes something that its weights cannot hold: a hook, or an adapter that is not linear. "
            + _INSTEAD
        )
