"""Finding a model's backbones and heads, and giving each its forward."""

from collections.abc import Iterator
from typing import TypeVar

from torch import nn
from transformers import PreTrainedModel

from hf_pack.compat.backbone import PaddedBackbone
from hf_pack.compat.heads import PaddedModel
from hf_pack.core.traits import Traits
from hf_pack.model.inspection import parameters_of, read_traits, unwrap
from hf_pack.model.runner import Runner
from hf_pack.training.forward import Installed, refuse_data_parallel

Model = TypeVar("Model", bound=nn.Module)
_OURS, _REPLICATE = "_hf_pack_padded", "_replicate_for_data_parallel"


def enable_packing(model: Model) -> Model:
    """Makes `model` skip the padding of ordinary batches, and compute their common prefixes once. Returns it.

    Its inputs and outputs keep their padded shape. At real positions the results are those of each example run alone.
    It may be any module that holds a transformers model, with adapters or before they are added.
    """
    base = unwrap(model)
    disable_packing(base)
    if not (backbones := _wrap_inside(base, base)):
        raise ValueError(
            f"{type(base).__name__} holds no transformers model that reads input_ids, so nothing can be packed."
        )
    if _OURS not in vars(base):
        _install(base, PaddedModel(Runner(base), backbones, None))
    return model


def disable_packing(model: Model) -> Model:
    """Undoes `enable_packing`, and returns the model."""
    for module in model.modules():
        if _OURS in vars(module):
            ours = vars(module).pop(_OURS)
            ours.enabled, stock = False, ours.runner.stock  # all that can be done if somebody has wrapped it since
            if vars(module).get("forward") is ours:
                module.forward = stock
                if getattr(stock, "__func__", None) is type(module).forward:
                    del module.forward
                    vars(module).pop(_REPLICATE, None)
    return model


def _wrap_inside(module: nn.Module, owner: nn.Module) -> list[PaddedBackbone]:
    """The outermost transformers models in `module`: their backbones, and the heads around those."""
    parts = list(_backbones(module)) if isinstance(module, PreTrainedModel) else []
    if not parts:
        return [backbone for child in module.children() for backbone in _wrap_inside(child, owner)]
    for part in parts:
        if _OURS not in vars(part):  # two heads may share it
            _install(part, PaddedBackbone(Runner(part), owner))
    backbones = [vars(part)[_OURS] for part in parts]
    if _OURS not in vars(module):
        _install(module, PaddedModel(Runner(module), backbones, _traits_if_stock(module)))
    return backbones


def _backbones(model: PreTrainedModel) -> Iterator[PreTrainedModel]:
    """Those inside the backbone too, as some heads call a part of it. A decoder's few tokens stay padded."""
    base = model.base_model
    if getattr(model.config, "is_encoder_decoder", False) and "decoder_input_ids" in parameters_of(type(base).forward):
        base = model.get_encoder()
    inner = [part for part in base.modules() if isinstance(part, PreTrainedModel)]
    if base is model and len(inner) > 1 and not type(model).forward.__module__.startswith("transformers."):
        return  # a user's own, whose backbone has another name
    for part in inner:
        names = parameters_of(type(part).forward)
        if part.main_input_name == "input_ids" and "input_ids" in names and not {"labels", "return_loss"} & set(names):
            yield part


def _traits_if_stock(model: PreTrainedModel) -> Traits | None:
    if "forward" in vars(model) or not type(model).forward.__module__.startswith("transformers."):
        return None
    try:
        return read_traits(model)
    except ValueError:  # a head that we do not know
        return None


def _install(module: nn.Module, forward: Installed) -> None:
    module.forward = vars(module)[_OURS] = forward
    vars(module)[_REPLICATE] = refuse_data_parallel  # a replica would call the original's forward
