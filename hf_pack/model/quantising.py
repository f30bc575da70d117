"""Loading a mixture with its experts in 4 bits. transformers quantises linear layers only, and experts are none.

Its own quantiser does the loading, and is given the stacks too. So only one stack at a time is whole, on its way from
the file to 4 bits. Afterwards the model has the `BitsAndBytesConfig` that was asked for. This needs bitsandbytes.
"""

import math
from typing import Any

import bitsandbytes as bnb
import torch
from bitsandbytes.functional import QuantState, quantize_4bit, quantize_blockwise
from torch import nn
from transformers import BitsAndBytesConfig, PreTrainedModel
from transformers.core_model_loading import ConversionOps, WeightConverter
from transformers.integrations.bitsandbytes import Bnb4bitQuantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from transformers.quantizers.auto import register_quantizer
from transformers.quantizers.quantizer_bnb_4bit import Bnb4BitHfQuantizer
from transformers.quantizers.quantizers_utils import get_module_from_name, should_convert_module

from hf_pack.model.experts import is_stacked, quantised_stacks, run_one_at_a_time, stacks_of, unpacked
from hf_pack.model.families import NEVER_QUANTISED
from hf_pack.model.slices import keep_a_slice

METHOD = "hf_pack_4bit"
BLOCK, BLOCK_OF_SCALES = 64, 256  # as in bitsandbytes' linear layers


class WithExperts(BitsAndBytesConfig):
    """Has `from_pretrained` choose our quantiser."""

    def __init__(self, plain: BitsAndBytesConfig | None = None, from_mxfp4: bool = False, sliced: bool = False) -> None:
        self.__dict__.update(vars(plain or BitsAndBytesConfig(load_in_4bit=True)))
        self.quant_method: Any = METHOD
        self.from_mxfp4, self.sliced = from_mxfp4, sliced


class Params4bit(bnb.nn.Params4bit):
    """A stack. PEFT and accelerate know 4-bit weights by this name."""

    @property
    def ds_shape(self) -> torch.Size:
        """Where PEFT looks for the true shape of a weight that it adapts."""
        state: Any = self.quant_state
        return state.stack_shape


@register_quantizer(METHOD)
class _Quantiser(Bnb4BitHfQuantizer):
    def __init__(self, quantization_config: WithExperts, **kwargs: Any) -> None:
        super().__init__(BitsAndBytesConfig.from_dict(_settings_of(quantization_config)), **kwargs)
        self._from_mxfp4, self.sliced = quantization_config.from_mxfp4, quantization_config.sliced
        self._stacks: set[str] = set()

    def _process_model_before_weight_loading(self, model: PreTrainedModel, *args: Any, **kwargs: Any) -> None:
        super()._process_model_before_weight_loading(model, *args, **kwargs)
        for name, module in model.named_modules():
            if _fills_blocks(module) and should_convert_module(name, self.modules_to_not_convert):
                self._stacks |= {f"{name}.{stack}" for stack in stacks_of(module)}
                run_one_at_a_time(model.get_submodule(name.rpartition(".")[0]), module)

    def get_modules_to_not_convert(self, *args: Any, **kwargs: Any) -> list[str]:
        return [*super().get_modules_to_not_convert(*args, **kwargs), *NEVER_QUANTISED]

    def param_needs_quantization(self, model: PreTrainedModel, param_name: str, **kwargs: Any) -> bool:
        return param_name in self._stacks or super().param_needs_quantization(model, param_name, **kwargs)

    def get_quantize_ops(self) -> ConversionOps:
        return _Quantise(self)

    def get_weight_conversions(self) -> list[WeightConverter]:
        stacks = ("gate_up_proj", "down_proj") if self._from_mxfp4 else ()
        return [WeightConverter([f"{stack}_blocks", f"{stack}_scales"], stack, [_FromMxfp4()]) for stack in stacks]

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        """transformers could not read the stacks again."""
        return not self._stacks

    def _dequantize(self, model: PreTrainedModel, dtype: torch.dtype | None = None) -> PreTrainedModel:
        for _, experts, stack in quantised_stacks(model):
            setattr(experts, stack, nn.Parameter(unpacked(experts, stack).to(dtype).contiguous(), requires_grad=False))
        return super()._dequantize(model, dtype)


def _settings_of(config: WithExperts) -> dict[str, Any]:
    ours = ("quant_method", "from_mxfp4", "sliced")
    return {name.removeprefix("_"): value for name, value in vars(config).items() if name not in ours}


def _fills_blocks(module: nn.Module) -> bool:
    stacks = [module.get_parameter(stack) for stack in stacks_of(module)] if is_stacked(module) else []
    return bool(stacks) and all(stack.ndim == 3 and math.prod(stack.shape[1:]) % BLOCK == 0 for stack in stacks)


class _Quantise(Bnb4bitQuantize):
    def convert(self, input_dict: dict[str, Any], *args: Any, model: Any = None, **kwargs: Any) -> dict[str, Any]:
        converted = {}
        for name, value in input_dict.items():
            experts, _ = get_module_from_name(model, name)
            if is_stacked(experts):
                stack = value[0] if isinstance(value, list) else value
                if stack.shape != (shape := model.get_parameter(name).shape):
                    raise ValueError(f"{name} is {list(stack.shape)} in the file, and {list(shape)} by the config.")
                converted[name] = quantised_stack(stack, experts.is_transposed, self.hf_quantizer.quantization_config)
            else:
                converted |= (matrices := super().convert({name: value}, *args, model=model, **kwargs))
                for matrix in matrices.values() if self.hf_quantizer.sliced else ():
                    keep_a_slice(matrix)
        return converted


def quantised_stack(stack: torch.Tensor, is_transposed: bool, config: BitsAndBytesConfig) -> Params4bit:
    """What bitsandbytes makes of the matrices [E, out, in], without its temporaries for all of them at once."""
    matrices, kind = (stack.mT if is_transposed else stack).detach(), config.bnb_4bit_quant_type
    packed = stack.new_empty((len(stack), matrices[0].numel() // 2), dtype=torch.uint8)
    scales = stack.new_empty((len(stack), matrices[0].numel() // BLOCK), dtype=torch.float32)
    for at, matrix in enumerate(matrices):
        codes, one = quantize_4bit(matrix.contiguous(), blocksize=BLOCK, quant_type=kind)
        packed[at], scales[at] = codes.flatten(), one.absmax
    scales, offset, inner = scales.flatten(), None, None
    if config.bnb_4bit_use_double_quant:
        offset = scales.mean()
        scales, inner = quantize_blockwise(scales - offset, blocksize=BLOCK_OF_SCALES)
    state: Any = QuantState(scales, matrices.shape, one.code, BLOCK, kind, stack.dtype, offset, inner)
    state.stack_shape = stack.shape
    return Params4bit(packed.view(-1, 1), False, state, BLOCK, state.nested, kind, bnb_quantized=True)


class _FromMxfp4(ConversionOps):
    """gpt-oss's published format, for which there is no backward."""

    def convert(self, input_dict: dict[str, Any], *_: Any, **given: Any) -> dict[str, torch.Tensor]:
        name = given["full_layer_name"]
        (blocks,), (scales,) = (parts for _, parts in sorted(input_dict.items()))
        empty = given["model"].get_parameter(name)
        stack = torch.empty_like(empty, device=blocks.device)
        for at in range(len(stack)):
            stack[at] = convert_moe_packed_tensors(blocks[at, None], scales[at, None], dtype=empty.dtype)[0]
        return {name: stack}
