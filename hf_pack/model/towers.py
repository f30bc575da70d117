"""The families that see images: the tensors that their towers take, and which modules those towers are."""

import inspect
from math import isqrt
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import PreTrainedConfig

from hf_pack.core.hooks import is_library_code
from hf_pack.core.pictures import GRID, VALUES, Ahead, Form, Pixels, Sight
from hf_pack.model.families import is_for_images

_INPUTS = {
    Form.SQUARES: (VALUES,),
    Form.TILES: (VALUES, "pixel_attention_mask"),
    Form.SIZED: (VALUES, "image_sizes"),
    Form.GRIDS: (VALUES, GRID),
    Form.PATCHES: (VALUES, "image_position_ids"),
}
_QWEN = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
_CLASS_TOKENS = {"clip_vision_model": 1, "siglip_vision_model": 0}
_OF_IMAGES = ("pixel", "image", "aspect", "spatial", "cross_attention_mask", "num_patches", "grid_hw")
_NOT_GIVEN = ("video", "hidden_states", "embeds", "features", "outputs")


def sight_of(kind: type, config: PreTrainedConfig | None) -> Sight | None:
    """Of a model's class. None unless it takes images in the place of tokens."""
    names = inspect.signature(kind.forward).parameters  # type: ignore[attr-defined]
    token = getattr(config, "image_token_id", getattr(config, "image_token_index", None))
    if VALUES not in names or not isinstance(token, int) or getattr(config, "vision_config", 0) is None:
        return None
    types = next((name for name in ("mm_token_type_ids", "token_type_ids") if name in names), None)
    # Somebody else's forward may do anything with the pixels, and has to get them.
    if is_library_code(kind.forward) and (family := _family(config)):  # type: ignore[attr-defined]
        return Sight(token, _INPUTS[family["form"]], types, **family)
    inputs = [name for name in names if any(word in name for word in _OF_IMAGES)]
    return Sight(token, tuple(name for name in inputs if not any(word in name for word in _NOT_GIVEN)), types)


def _family(config: Any) -> dict[str, Any] | None:
    vision: Any = getattr(config, "vision_config", None)
    name = config.model_type
    if name in _QWEN:
        return {"form": Form.GRIDS, "side": vision.spatial_merge_size}
    if name in ("idefics3", "smolvlm"):
        return {"form": Form.TILES, "side": vision.patch_size * config.scale_factor}
    if name == "gemma3":
        side = vision.image_size // isqrt(config.mm_tokens_per_image)
        return {"form": Form.SQUARES, "side": side, "ahead": Ahead.PICTURES}
    if name == "gemma4":
        ahead = Ahead.PICTURES if config.text_config.use_bidirectional_attention == "vision" else Ahead.NONE
        return {"form": Form.PATCHES, "side": vision.pooling_kernel_size, "ahead": ahead}
    if name == "paligemma":
        return {"form": Form.SQUARES, "side": vision.patch_size, "ahead": Ahead.PROMPT}
    if name == "internvl":
        return {"form": Form.SQUARES, "side": round(_first(vision.patch_size) / config.downsample_ratio)}
    if name in ("mistral3", "llava") and vision.model_type == "pixtral":
        return {"form": Form.SIZED, "side": vision.patch_size * getattr(config, "spatial_merge_size", 1)}
    if name == "llava" and vision.model_type in _CLASS_TOKENS:
        extra = _CLASS_TOKENS[vision.model_type] - (config.vision_feature_select_strategy == "default")
        return {"form": Form.SQUARES, "side": vision.patch_size, "extra": extra}
    return None


def sample_pixels(sight: Sight, config: Any) -> Pixels:
    """Noise, as the smallest picture that tells its rows from its columns, or in the only size that the tower takes."""
    vision, side, generator = config.vision_config, sight.side, torch.Generator().manual_seed(0)

    def noise(*shape: int) -> torch.Tensor:
        return torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu")

    if sight.form is Form.GRIDS:
        width = vision.in_channels * vision.temporal_patch_size * vision.patch_size**2
        return {VALUES: noise(6 * side**2, width), GRID: torch.tensor([[1, 2 * side, 3 * side]])}
    if sight.form is Form.PATCHES:
        places = torch.cartesian_prod(torch.arange(2 * side), torch.arange(3 * side)).flip(1)
        return {VALUES: noise(1, len(places), 3 * vision.patch_size**2), "image_position_ids": places[None]}
    size = _first(vision.image_size)
    if sight.form is Form.SQUARES:
        return {VALUES: noise(1, vision.num_channels, size, size)}
    size = min(size, 2 * side)
    given = {VALUES: noise(1, vision.num_channels, size, size), "image_sizes": torch.tensor([size, size])}
    return sight.split(given, 0)[0][0]


def bytes_per_token(sight: Sight, config: Any, size: int) -> tuple[int, int]:
    """For each placeholder: what a frozen tower works in, and what a trained one keeps, in numbers of that `size`.

    A tower reads the values of its input, so it cannot be counted on fake tensors. These follow from its widths,
    for layers with a gated MLP, which keep the most.
    """
    if sight.form is None:
        raise ValueError("The memory of this family's tower cannot be estimated. PackingTrainer measures it.")
    vision = config.vision_config
    patch, layers = _first(vision.patch_size), getattr(vision, "depth", None) or vision.num_hidden_layers
    width = getattr(vision, "embed_dim", None) or vision.hidden_size
    inner = getattr(vision, "intermediate_size", None) or 4 * width
    patches = (sight.side if sight.form in (Form.GRIDS, Form.PATCHES) else sight.side // patch) ** 2
    pixels = 3 * getattr(vision, "temporal_patch_size", 1) * patch**2 * (4 + size)
    working, kept = 6 * width + 3 * inner, layers * (14 * width + 4 * inner)
    return patches * (pixels + size * working), patches * (pixels + size * kept)


def tower_parts(model: nn.Module) -> dict[str, nn.Module]:
    """The tower and what projects its output, by their names."""
    named = [(name, module) for name, module in model.named_modules() if is_for_images(name)]
    return {name: module for name, module in named if not is_for_images(name.rpartition(".")[0])}


def learns(model: nn.Module) -> bool:
    """Whether its tower does. It is asked for each pass, so it looks no deeper than a backbone's own parts."""
    backbone = getattr(model, "base_model", model)
    parts = (part for name, part in backbone.named_children() if is_for_images(name))
    return any(weight.requires_grad for part in parts for weight in part.parameters())


def _first(size: Any) -> int:
    return int(np.ravel(size)[0])
