"""What particular model families need beyond isolated attention. Verification catches whatever is missing here."""

import inspect
import re
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import PreTrainedModel

from hf_pack.attention.segments import Segments
from hf_pack.core.pack import on_device
from hf_pack.core.patches import Forward, Patch, override

_OUT_PROJ_IN_A_KERNEL = ("mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h")
_FUSED_MAMBA = "mamba2_split_conv1d_scan_combined"
# Gemma 3n clamps these weights in training, which it cannot do in 4 bits. It then never calls the second layer.
NEVER_QUANTISED = ("altup.prediction_coefs", "altup.correction_coefs")

# These switch to blocked or hashed attention on long inputs only, where a short probe cannot follow them.
ALWAYS_ALONE = frozenset({"big_bird", "bigbird_pegasus", "reformer", "longt5", "pegasus_x", "nystromformer"})

# Settings that only matter past some length, and values at which a probe of a dozen tokens feels them.
PROBE_SETTINGS = {
    "sliding_window": 3,
    "sliding_window_size": 3,
    "attention_window_size": 3,
    "local_attention": 4,
    "attention_chunk_size": 4,
    "floor_scale": 4,
    "index_topk": 4,
    "keep_window_size": 4,
}

_MIXER = re.compile(
    r"Mixer$|Mamba\d?(Layer)?$|DeltaNet$|DeltaAttention$|ShortConv|(Linear|Lightning)Attention$|RecurrentBlock$"
)
_ATTENTION = re.compile(r"Attention|Attn|MLA$")
_POSITION_TABLE = re.compile(r"Position(al)?Embedding$|Embeddings$")
_TOKEN_WISE = re.compile(r"(MLP|Mlp|FeedForward|Mo[eE](Block)?|ActDense|RMSNorm|LayerNorm)$")
MEDIA = "vision|visual|audio|image|multi_modal|multimodal|projector|connector"
_MEDIA = re.compile(MEDIA)
BY_TOKEN = ("feed_forward_chunk", "ff_chunk")  # transformers itself calls these on slices of a sequence
SHARED_KEYS = "shared_kv_states"  # an argument of a layer: the keys and values that earlier layers left for later ones
PER_LAYER_EMBEDDING = "embed_tokens_per_layer"  # nearly half of the weights of Gemma 4 E2B
_QUIRKS = (
    "token_dropout",
    "neftune_noise_alpha",
    "has_relative_attention_bias",
    "first_kv_shared_layer_idx",
    "attn_temperature_tuning",
)
_CROSS_ATTENTION = re.compile(r"encoder_attn|EncDecAttention|cross_?att")


@cache
def _matches(pattern: re.Pattern[str], name: str) -> bool:
    return pattern.search(name) is not None


@cache
def names_in(forward: Forward) -> frozenset[str]:
    """The globals and attributes that a function mentions, beneath its decorators."""
    code = getattr(inspect.unwrap(forward), "__code__", None)
    return frozenset(() if code is None else code.co_names)


def uses_interface(kind: type[nn.Module]) -> bool:
    """Its attention is whatever function is registered with transformers."""
    return "ALL_ATTENTION_FUNCTIONS" in names_in(kind.forward)


def checkpoints_by_itself(kind: type[nn.Module]) -> bool:
    """Backward would repeat such a call after the model's rewiring has been undone."""
    return "checkpoint" in names_in(kind.forward)


def shares_keys(kind: type[nn.Module]) -> bool:
    return SHARED_KEYS in inspect.signature(kind.forward).parameters


def is_mixer(kind: type) -> bool:
    """A convolution or a recurrence over tokens."""
    return _matches(_MIXER, kind.__name__)


def is_attention(kind: type) -> bool:
    return _matches(_ATTENTION, kind.__name__)


def is_position_table(kind: type) -> bool:
    return _matches(_POSITION_TABLE, kind.__name__)


def is_token_wise(kind: type) -> bool:
    return _matches(_TOKEN_WISE, kind.__name__)


def is_sparsified_mlp(module: nn.Module) -> bool:
    """Gemma 3n's, which drops each token's smaller activations."""
    return "activation_sparsity" in vars(module)


def reuses_keys(layer: nn.Module) -> bool:
    """It attends to an earlier layer's keys and values, and so reads its own input only at each query's position."""
    return any(vars(module).get("is_kv_shared_layer") for module in layer.children())


def is_for_media(name: str) -> bool:
    """A module of this name never runs on text."""
    return _matches(_MEDIA, name)


def is_for_images(name: str) -> bool:
    return is_for_media(name) and "audio" not in name


def is_cross_attention(name: str) -> bool:
    return _CROSS_ATTENTION.search(name) is not None


def position_pad_id(model: nn.Module) -> int | None:
    """RoBERTa, XLM-R, MPNet and absolute-position ESM count positions from `padding_idx + 1`."""
    embeddings = getattr(getattr(model, "base_model", model), "embeddings", None)
    if getattr(embeddings, "position_embedding_type", "absolute") != "absolute":
        return None
    return getattr(getattr(embeddings, "position_embeddings", None), "padding_idx", None)


def pooled(backbone: PreTrainedModel, hidden: torch.Tensor) -> torch.Tensor:
    """`pooler_output` for padded hidden states [examples, length, D]."""
    if isinstance(backbone.pooler, nn.Linear):  # ALBERT
        return backbone.pooler_activation(backbone.pooler(hidden[:, 0]))
    return backbone.pooler(hidden)


def decoder_inputs(model: PreTrainedModel, labels: torch.Tensor) -> torch.Tensor:
    """Padded labels [examples, length], shifted the way this model shifts them."""
    if hasattr(model, "prepare_decoder_input_ids_from_labels"):
        return model.prepare_decoder_input_ids_from_labels(labels=labels)
    shifted = torch.cat([torch.full_like(labels[:, :1], model.config.decoder_start_token_id), labels[:, :-1]], dim=1)
    return shifted.masked_fill(shifted < 0, model.config.pad_token_id)


def has_quirks(module: nn.Module) -> bool:
    return not vars(module).keys().isdisjoint(_QUIRKS)


def quirks(name: str, module: Any, segments: Segments) -> list[Patch]:
    attributes = vars(module)
    patches = []
    if attributes.get("token_dropout") and "word_embeddings" in module._modules:  # ESM
        words = module.get_submodule("word_embeddings")
        patches += [Patch(module, "token_dropout", False), override(words, _token_dropout, module, segments)]
    if attributes.get("neftune_noise_alpha") and module.training:
        patches += [
            Patch(module, "neftune_noise_alpha", 0.0),
            override(module, _neftune, module.neftune_noise_alpha, segments),
        ]
    if "has_relative_attention_bias" in attributes:  # T5
        patches.append(Patch(module, "compute_bias", partial(_bias_of_one_example, module.compute_bias, segments)))
        if is_cross_attention(name):
            patches.append(override(module, _without_zero_bias))
    if hasattr(module, "_maybe_slice_kv_shared_inputs"):  # Gemma 4 would cut the row and its masks to logits_to_keep
        patches.append(Patch(module, "first_kv_shared_layer_idx", None))
    if attributes.get("attn_temperature_tuning") and not module.use_rope:  # Llama 4
        patches.append(Patch(module, "attn_temperature_tuning", False))
        if segments.longest >= module.floor_scale:
            patches.append(override(module.q_proj, _with_temperature, module, segments))
    return patches


def staying_trainable(module: nn.Module) -> list[Patch]:
    """In eval mode on some CPUs, bitsandbytes would repack a 4-bit weight for good, into a form for inference.

    In training mode, Mamba2 hands the bare weight of `out_proj` to a kernel, which knows no adapter and no 4 bits.
    """
    if "out_proj" in module._modules and type(module.out_proj) is not nn.Linear:
        return [Patch(module, "training", False)] if _FUSED_MAMBA in names_in(type(module).forward) else []
    flag = "support_avx512bf16_for_cpu"
    return [Patch(module, flag, False)] if flag in vars(module) else []


def _per_token(values: np.ndarray, segments: Segments, device: torch.device) -> torch.Tensor:
    return on_device(np.repeat(values, segments.queries), device)


def _token_dropout(forward: Forward, embeddings: Any, segments: Segments, ids: torch.Tensor) -> torch.Tensor:
    """ESM zeroes mask tokens and rescales by their share, which has to be the share within each example."""
    masked = ids[0] == embeddings.mask_token_id
    owner = _per_token(np.arange(len(segments.queries)), segments, ids.device)
    counts = torch.zeros(len(segments.queries), device=ids.device).index_add_(0, owner, masked.float())
    observed = (counts / on_device(segments.queries, ids.device))[owner, None]
    vectors = forward(ids)
    share_in_pretraining = 0.15 * 0.8
    return (vectors.masked_fill(masked[:, None], 0.0) * (1 - share_in_pretraining) / (1 - observed)).to(vectors.dtype)


def _neftune(forward: Forward, alpha: float, segments: Segments, ids: torch.Tensor) -> torch.Tensor:
    """NEFTune's noise shrinks with the length of the example, not of the row."""
    vectors = forward(ids)
    size = _per_token((alpha / np.sqrt(segments.keys * vectors.shape[-1])).astype(np.float32), segments, ids.device)
    return vectors + (torch.empty_like(vectors).uniform_(-1, 1) * size[:, None]).to(vectors.dtype)


def _with_temperature(forward: Forward, attention: Any, segments: Segments, hidden: torch.Tensor) -> torch.Tensor:
    """Llama 4's queries grow with their position, which has to be that in the example and not in the row."""
    counts = np.arange(1, segments.queries.sum() + 1) + np.repeat(
        segments.keys - segments.queries.cumsum(), segments.queries
    )
    scales = 1 + attention.attn_scale * np.log1p(counts // attention.floor_scale)
    queries = forward(hidden)
    return (queries * on_device(scales.astype(np.float32), queries.device)[:, None]).to(queries.dtype)


def _bias_of_one_example(compute: Forward, segments: Segments, *_: int, **options: object) -> torch.Tensor:
    return compute(segments.longest, segments.longest, **options)


def _without_zero_bias(forward: Forward, hidden: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """T5's cross-attention would allocate zeros of [heads, target row, source row]. An empty bias stands for them."""
    return forward(hidden, *args, **kwargs | {"position_bias": hidden.new_zeros(0)})


def bypassed_layers(model: nn.Module) -> list[str]:
    """Those whose weight is read without a call, so that an adapter on them would never learn."""
    refused_by_peft = getattr(getattr(model, "config", None), "model_type", None) in _OUT_PROJ_IN_A_KERNEL
    layers = ("dt_proj", "out_proj") if refused_by_peft else ("dt_proj",)
    mixers = {name: module for name, module in model.named_modules() if hasattr(module, "A_log")}
    bypassed = [f"{name}.{layer}" for name, mixer in mixers.items() for layer in layers if hasattr(mixer, layer)]
    return bypassed + [name for name, _ in model.named_modules() if name.endswith("altup.correction_coefs")]
