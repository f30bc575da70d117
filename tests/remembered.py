"""Most tests verify the same few tiny models. A report is reused where nothing that it could depend on differs."""

import torch

from hf_pack.core.modes import autocast_dtype
from hf_pack.model.verification import verify

_REPORTS = {}
_PLAIN = (bool, int, float, str, type(None), torch.dtype)


def remembering_verify(model, forward, traits, device, sees=False):
    if not _is_stock(model, forward) or torch._C._len_torch_dispatch_stack():
        return verify(model, forward, traits, device, sees)
    key = repr(
        (
            traits,
            device,
            sees,
            autocast_dtype(device),
            torch.get_float32_matmul_precision(),
            *map(_state, model.modules()),
        )
    )
    if key not in _REPORTS:
        _REPORTS[key] = verify(model, forward, traits, device, sees)
    return _REPORTS[key]


def _is_stock(model, forward):
    def is_plain(module):
        attributes = vars(module)
        changed = "forward" in attributes and module is not model or attributes.get("_loss_function") is not None
        tables = (table for name, table in attributes.items() if name.endswith("_hooks") and isinstance(table, dict))
        hooks = (hook for table in tables for hook in table.values())
        library = type(module).__module__.startswith(("torch.", "transformers.", "peft."))
        return (
            library
            and not changed
            and all(getattr(hook, "__module__", "").startswith(("hf_pack", "transformers")) for hook in hooks)
        )

    weights = all(
        type(weight) is torch.nn.Parameter and not weight.is_meta and not weight._backward_hooks
        for weight in model.parameters()
    )
    return weights and getattr(forward, "__func__", None) is type(model).forward and all(map(is_plain, model.modules()))


def _state(module):
    attributes = vars(module)
    settings = {name: value for name, value in attributes.items() if isinstance(value, _PLAIN) and name != "training"}
    tensors = [
        (name, tensor.shape, tensor.dtype, tensor.requires_grad, float(tensor.detach().double().sum()))
        for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
    ]
    settings.pop("name_or_path", None)
    config = vars(attributes["config"]) | {"_name_or_path": ""} if hasattr(type(module), "base_model_prefix") else None
    return type(module), settings, tensors, config, attributes.get("scaling"), attributes.get("_active_adapter")
