"""Weights in 4 bits under FSDP2, which shards only floating-point tensors, and only those that are whole.

As a model loads, each rank keeps one slice of each matrix, on the host. When it is sharded, FSDP is shown an empty
tensor of the compute type. Each matrix is then put together for a moment, and its bytes become the shards.
The scales, a 33rd of the bytes, stay whole.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from hf_pack.core.machine import world_size


def keep_a_slice(weight: Any) -> None:
    """The model cannot run again until it is sharded."""
    codes = weight.data.flatten().view(torch.uint8)
    slices = F.pad(codes, (0, -len(codes) % world_size())).view(world_size(), -1, 1)
    weight.data = slices[dist.get_rank()].to("cpu", copy=True)


def with_4_bits_sharded(prepare: Callable[..., Any], offloads: bool, *objects: Any) -> Any:
    """Round accelerate's `prepare` for FSDP2."""
    models = (one for one in objects if isinstance(one, nn.Module))
    layers = [layer for model in models for layer in model.modules() if _is_unsharded_4bit(layer)]
    held = [_emptied(layer) for layer in layers]
    prepared = prepare(*objects)
    for layer in layers:
        _fill(layer, held.pop(0), offloads)
    return prepared


def _is_unsharded_4bit(layer: nn.Module) -> bool:
    weight = layer._parameters.get("weight")
    return type(weight).__name__ == "Params4bit" and not hasattr(layer, "_has_shards")


def _emptied(layer: Any) -> torch.Tensor:
    weight, dtype = layer.weight, layer.compute_dtype or torch.float32
    layer.quant_state, layer.quant_storage, layer._has_shards = weight.quant_state, dtype, True
    empty = torch.empty(_bytes_of(layer) // dtype.itemsize, 1, dtype=dtype, device="meta")
    layer.weight = type(weight)(empty, False, weight.quant_state, quant_storage=dtype, bnb_quantized=True)
    return weight.data.flatten().view(torch.uint8)


def _fill(layer: Any, codes: torch.Tensor, offloads: bool) -> None:
    from torch.distributed.tensor import distribute_tensor

    empty = layer.weight
    codes = codes.to(empty.device_mesh.device_type)
    if len(codes) < _bytes_of(layer):
        mine, codes = codes, codes.new_empty(len(codes) * world_size())
        dist.all_gather_into_tensor(codes, mine)
    whole = codes[: _bytes_of(layer)].view(empty.dtype)[:, None]
    shard = distribute_tensor(whole, empty.device_mesh, empty.placements, src_data_rank=None).clone()
    weight = nn.Parameter(shard.cpu() if offloads else shard, requires_grad=False)
    vars(weight)["quant_state"], layer.weight = layer.quant_state, weight  # FSDP finds it there at the first call
    layer.register_state_dict_post_hook(_left_out)


def _left_out(layer: nn.Module, state: dict[str, Any], prefix: str, _: object) -> None:
    """Only adapters are saved, and each save would first gather all of these on one rank."""
    for name in [name for name in state if name.startswith(f"{prefix}weight.")]:
        del state[name]
    state[f"{prefix}weight"] = torch.empty(0)


def _bytes_of(layer: Any) -> int:
    return -(-layer.quant_state.shape.numel() // 2)
