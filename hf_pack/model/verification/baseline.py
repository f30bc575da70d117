"""The probe: a tiny pack, what the unmodified model makes of its examples alone, and how far a pack may be from that.

The tolerance follows from the arithmetic that the model is seen to use, and from the noise that one rounding causes.
"""

import re
from dataclasses import replace
from enum import Enum, auto
from functools import partial
from math import inf, isfinite
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from hf_pack.core.example import DECODER, IGNORE, MAIN, Example, TokenSequence
from hf_pack.core.modes import autocast_dtype
from hf_pack.core.pack import Pack
from hf_pack.core.patches import Forward, Patch, override, patched
from hf_pack.core.pictures import Ahead, Picture, Tensors
from hf_pack.core.traits import Traits
from hf_pack.model import families
from hf_pack.model.families import PROBE_SETTINGS
from hf_pack.model.features import Features
from hf_pack.model.inputs import Call, flat_tensors
from hf_pack.model.inspection import loss_and_logits, text_config
from hf_pack.model.wiring import use_attention
from hf_pack.planning.prefixes import find_sharing

LENGTHS = (7, 3, 12, 9)
TARGET_LENGTHS = (4, 8, 2, 6)
SHARED_PREFIX = 5  # the last two examples open alike
PICTURE_TOKENS = 6
NEAR_ZERO = 1e-3
STAND_IN_SIZE = 0.02
LARGEST_COPIED_BUFFER = 2**22
_RANDOM = re.compile("drop|jitter|noise")
_PRODUCTS = (torch.matmul, torch.Tensor.matmul, torch.Tensor.__matmul__)
_SOFTMAXES = (F.softmax, torch.softmax, torch.Tensor.softmax)
_MANTISSA_LIKE = {"tf32": torch.float16, "bf16": torch.bfloat16}
NOISE_MARGIN = 4  # times the error that one rounding of the embeddings causes
SMALLEST_TOLERANCE, LARGEST_TOLERANCE = 1e-4, 0.5  # examples that mix differ by about 1


class Attention(Enum):
    """A way of running is compared with the stock attention that rounds as it does."""

    PRECISE = auto()  # eager, with fp32 scores; not SDPA, which may ignore what eager code does
    EAGER = auto()
    LOADED = auto()  # as the model was loaded


class Baseline:
    """What the probe's examples give alone."""

    def __init__(self, call: Call, attention: Attention) -> None:
        model, modules = call.model, attending(call.model)
        self._call = call
        self.patches = use_attention(model.modules(), "eager") if modules and attention is not Attention.LOADED else []
        if attention is Attention.PRECISE:
            self.patches += [override(module, with_single_precision_scores) for module in modules]
        first, *others = call.pack.examples
        with patched(self.patches):
            with Coarsest(model) as coarsest:
                outputs = run_alone(replace(call, pack=Pack([first])))
            self._outputs = self._rows(outputs + run_alone(replace(call, pack=Pack(others))))
        self.dtype = coarsest.dtype
        self._step = torch.finfo(self.dtype).eps
        self._robust = self._knows_noise = False
        self.finite = isfinite(self._error(self._outputs))
        self.tolerance = max(SMALLEST_TOLERANCE, 2 * self._step)
        # In low precision, one rounding can also make the outputs overflow. Ranks with shards must make the same calls.
        if self._step > SMALLEST_TOLERANCE or call.parallel.units:
            self._allow_for_noise()

    def allows(self, error: float, times: float = 1.0) -> bool:
        """Whether `error` is within so many `times` the tolerance."""
        if error > times * self.tolerance:
            self._allow_for_noise()
        return error <= times * self.tolerance

    def compare(self, outputs: list[torch.Tensor]) -> tuple[bool, float]:
        """Whether they match, and their error."""
        if (error := self._error(outputs)) > self.tolerance:
            self._allow_for_noise()
            error = self._error(outputs)
        return self.finite and error <= self.tolerance, error

    def _allow_for_noise(self) -> None:
        """That runs every example again and can only widen the tolerance, so it waits for an error that needs it."""
        if self._knows_noise:
            return
        model, step = self._call.model, self._step
        with patched(self.patches + rounding_noise(model, step)):
            nudged = self._rows(run_alone(self._call))
        config = text_config(model)
        experts = any(getattr(config, name, None) for name in ("num_local_experts", "num_experts", "n_routed_experts"))
        self._robust = experts and step > 1e-4  # in low precision, rounding sends the odd token to another expert
        self._robust |= NOISE_MARGIN * self._error(nudged) > LARGEST_TOLERANCE  # or to attend to another token
        noise = self._error(nudged)
        self.finite, self._knows_noise = isfinite(noise), True
        self.tolerance = min(LARGEST_TOLERANCE, max(self.tolerance, NOISE_MARGIN * noise))

    def _error(self, outputs: list[torch.Tensor]) -> float:
        """Infinite unless both sides are finite, but for tokens that the head forbids with -inf on both."""
        errors = []
        for got, wanted in zip(outputs, self._outputs, strict=True):
            if got.shape != wanted.shape:
                raise ValueError(f"the output has shape {tuple(got.shape)} instead of {tuple(wanted.shape)}")
            got, wanted = got.to(wanted.device, torch.float32), wanted.float()
            forbidden = torch.maximum(got, wanted) <= max(-1e30, torch.finfo(self.dtype).min)
            got, wanted = got.masked_fill(forbidden, 0.0), wanted.masked_fill(forbidden, 0.0)
            if forbidden.all(-1).any() or not (got.isfinite().all() and wanted.isfinite().all()):
                return inf
            scale = wanted.square().mean().sqrt().clamp(min=1e-2 if len(wanted) == len(self._call.pack) else 1e-12)
            by_row = ((got - wanted).square().mean(-1).sqrt() / scale).nan_to_num(inf, inf)
            errors.append(float((by_row.quantile(0.7) if self._robust else by_row.max()).nan_to_num(inf, inf)))
        return max(errors)

    def _rows(self, outputs: list[ModelOutput]) -> list[torch.Tensor]:
        rows = [logits_alone(self._call, outputs)]
        if self._call.options.get("output_hidden_states"):
            rows.append(torch.cat([output["hidden_states"][-1][0] for output in outputs]))
        return rows


def attending(model: torch.nn.Module) -> list[torch.nn.Module]:
    return [module for module in model.modules() if families.uses_interface(type(module))]


def probe_examples(model: PreTrainedModel, traits: Traits) -> list[Example]:
    rng = np.random.default_rng(0)
    settings = getattr(text_config(model), "__dict__", {}) | getattr(getattr(model, "config", None), "__dict__", {})
    named = [value for name, value in settings.items() if name.endswith(("_token_id", "_token_index"))]
    ordinary = np.setdiff1d(
        np.arange(min(traits.vocab_size or 16, 8192)), [token for token in named if isinstance(token, int)]
    )
    texts = [rng.choice(ordinary, min(length, traits.context or length)) for length in LENGTHS]
    _add_special_tokens(texts, settings, traits.vocab_size or 0)
    texts[3][:SHARED_PREFIX] = texts[2][:SHARED_PREFIX]
    return [_example(text, length, ordinary, traits, rng) for text, length in zip(texts, TARGET_LENGTHS, strict=True)]


def _add_special_tokens(texts: list[np.ndarray], settings: dict[str, object], vocab_size: int) -> None:
    """At the ends, where tokenizers put them, and inside, as in a conversation. Some models look for them."""

    def put(kind: str, text: np.ndarray, where: slice) -> None:
        token = settings.get(f"{kind}_token_id")
        token = token[0] if isinstance(token, list) and token else token
        if isinstance(token, int) and 0 <= token < vocab_size:
            text[where] = token

    put("mask", texts[0], slice(1, 6))  # unevenly, since ESM rescales by their share
    for text in (texts[0], texts[2]):
        put("bos", text, slice(1))
        put("cls", text, slice(1))
    counts_ends = settings.get("is_encoder_decoder")  # its classifier wants one EOS in every text
    for kind, at in {"sep": 6, "pad": 7, "eos": 9}.items():
        if not (counts_ends and settings.get(f"{kind}_token_id") == settings.get("eos_token_id")):
            put(kind, texts[2], slice(at, at + 1))
    for text in texts if counts_ends else texts[:1]:
        put("eos", text, slice(-1, None))


def _example(text: np.ndarray, length: int, ordinary: np.ndarray, traits: Traits, rng: np.random.Generator) -> Example:
    outputs = traits.outputs or 1
    types = (np.arange(len(text)) > 1).astype(np.int64) if traits.token_types > 1 else None
    labels = text % outputs if traits.head_kind.labels_per_position and not traits.has_decoder else None
    sequences = {MAIN: TokenSequence(text, labels, types, causal=traits.causal)}
    if traits.has_decoder:
        sequences[DECODER] = TokenSequence(target := rng.choice(ordinary, length), target)
    if not traits.pooled:
        return Example(sequences)
    if outputs > 1 and traits.problem_type in (None, "single_label_classification"):
        return Example(sequences, np.array(length % outputs))
    return Example(sequences, np.array(rng.integers(2, size=outputs if outputs > 1 else None), dtype=np.float32))


def with_pictures(examples: list[Example], features: Features, traits: Traits) -> list[Example]:
    """The probe, with one picture in the prefix that is shared, another after it, and an example that has none."""
    sight = traits.sight
    assert sight is not None
    first, second = (Picture(key, len(seen.rows), Tensors([])) for key, seen in features.seen.items())
    plans = [{2: second}, {}, {1: first, 8: second}, {1: first}]

    def shown(pictures: dict[int, Picture], sequence: TokenSequence) -> TokenSequence:
        places = np.repeat(list(pictures), [picture.tokens for picture in pictures.values()]).astype(np.int64)
        ids = np.insert(sequence.input_ids, places, sight.token)
        labels = None if sequence.labels is None else np.insert(sequence.labels, places, IGNORE)
        types = np.arange(len(ids)) > first.tokens + 2 if sight.ahead is Ahead.PROMPT else ids == sight.token
        typed = replace(sequence, input_ids=ids, labels=labels, token_type_ids=types.astype(np.int64))
        return (typed if sight.types else replace(typed, token_type_ids=None)).showing(list(pictures.values()), sight)

    return [example.with_each(partial(shown, plan)) for example, plan in zip(examples, plans, strict=True)]


def probe_call(
    model: PreTrainedModel, forward: Forward, traits: Traits, examples: list[Example], device: torch.device
) -> Call:
    pack = Pack(examples)
    if traits.head_kind.may_share_prefixes(traits):
        pack = pack.replace(sharing=find_sharing([sequence.inputs for sequence in pack.sequences]))
    return Call(model, forward, traits, pack=pack, tensors=flat_tensors(pack, traits, {}, device))


def run_alone(call: Call) -> list[ModelOutput]:
    """The stock forward's output for each example, unpadded."""
    outputs = []
    for example, sequence in zip(call.pack.examples, call.pack.sequences, strict=True):
        columns = {"input_ids": sequence.input_ids, "attention_mask": np.ones_like(sequence.input_ids)}
        if sequence.token_type_ids is not None:
            columns["token_type_ids"] = sequence.token_type_ids
        if call.traits.has_decoder:
            columns["labels"] = example.sequences[DECODER].input_ids
        tensors = {name: torch.tensor(values[None], device=call.device) for name, values in columns.items()}
        pictures, seeing = call.pictures([sequence])
        with patched(seeing):
            outputs.append(call.forward(**call.arguments(**tensors), **pictures))
    return outputs


def logits_alone(call: Call, outputs: list[ModelOutput]) -> torch.Tensor:
    """Of what `run_alone` returned, laid out as a pack's."""
    logits = [loss_and_logits(output)[1] if call.traits.has_decoder else call.result(output) for output in outputs]
    return torch.cat([block.reshape(1, -1) if call.traits.pooled else block[0] for block in logits])


def shortened_settings(model: nn.Module) -> list[Patch]:
    """A window of 4,096 tokens would go unnoticed by the probe, so it is narrowed while the probe runs."""
    holders = [
        holder for module in model.modules() for holder in (module, vars(module).get("config")) if holder is not None
    ]
    return [
        Patch(holder, name, small)
        for holder in {id(holder): holder for holder in holders if hasattr(holder, "__dict__")}.values()
        for name, small in PROBE_SETTINGS.items()
        if type(value := vars(holder).get(name)) is int and value > small
    ]


def swapping(model: nn.Module, table: str, stand_ins: dict[torch.Tensor, torch.Tensor]) -> list[Patch]:
    """Puts `stand_ins` in the place of some "_parameters" or "_buffers", wherever the model holds them."""
    return [
        Patch(module, table, {name: stand_ins.get(tensor, tensor) for name, tensor in vars(module)[table].items()})
        for module in model.modules()
        if any(tensor in stand_ins for tensor in vars(module)[table].values())
    ]


def is_plain(parameter: torch.Tensor) -> bool:
    """Not sharded, quantised or offloaded."""
    return type(parameter) is nn.Parameter and parameter.is_floating_point() and not parameter.is_meta


def off_zero(model: nn.Module) -> list[Patch]:
    """An adapter that starts at zero does nothing yet, so the probe would not see it mix examples."""
    generator = torch.Generator().manual_seed(0)
    stand_ins: dict[torch.Tensor, torch.Tensor] = {}
    adapted = {
        weight for layer in model.modules() if "_disable_adapters" in vars(layer) for weight in layer.parameters()
    }
    for parameter in model.parameters():
        if (
            (parameter.requires_grad or parameter in adapted)
            and is_plain(parameter)
            and parameter.numel()
            and parameter.detach()[(0,) * parameter.ndim].abs() < NEAR_ZERO  # which spares reading most weights
            and parameter.detach().abs().max() < NEAR_ZERO
        ):
            drawn = torch.randn(parameter.shape, generator=generator, dtype=torch.float32, device="cpu")
            stand_ins[parameter] = nn.Parameter((drawn * STAND_IN_SIZE).to(parameter.device, parameter.dtype))
    return swapping(model, "_parameters", stand_ins)


def without_randomness(model: nn.Module) -> list[Patch]:
    """Training mode with dropout off, on copies of the buffers that it may update."""
    return training_on_copies(model) + zero_rates(model)


def training_on_copies(model: nn.Module) -> list[Patch]:
    """Training mode, on copies of the buffers that it may update."""
    buffers = {buffer: buffer.clone() for buffer in model.buffers() if buffer.numel() <= LARGEST_COPIED_BUFFER}
    return swapping(model, "_buffers", buffers) + [Patch(module, "training", True) for module in model.modules()]


def zero_rates(model: nn.Module) -> list[Patch]:
    """Those of dropout, jitter and noise, in modules and in their configs."""
    patches = []
    for module in model.modules():
        if "Drop" in type(module).__name__ and "p" in vars(module):
            patches.append(Patch(module, "p", 0.0))
        for holder in (module, vars(module).get("config")):
            settings = getattr(holder, "__dict__", {})
            patches += [
                Patch(holder, name, 0.0) for name in settings if type(settings[name]) is float and _RANDOM.search(name)
            ]
    return patches


def rounding_noise(model: nn.Module, step: float) -> list[Patch]:
    """Moves each embedding by one rounding step. What that does to the output is the noise to expect of this model."""

    def nudged(forward: Forward, *args: Any, **kwargs: Any) -> Any:
        vectors = forward(*args, **kwargs)
        if not isinstance(vectors, torch.Tensor):
            return vectors
        signs = torch.randint(2, vectors.shape, generator=torch.Generator().manual_seed(0), device="cpu") * 2 - 1
        return (vectors * (1 + step * signs.to(vectors.device))).to(vectors.dtype)

    return [override(module, nudged) for module in model.modules() if isinstance(module, nn.Embedding)]


def without_dropout(model: nn.Module) -> list[Patch]:
    """NEFTune's noise stays: it is only there if somebody has asked for it."""
    return [
        patch
        for patch in zero_rates(model)
        if patch.attribute != "neftune_noise_alpha" and vars(patch.target).get(patch.attribute)
    ]


class Coarsest(TorchDispatchMode):
    """Notes the precisions that are computed in. Weights do not tell: sharded and quantised layers cast as they go."""

    supports_higher_order_operators = True

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._dtypes = {torch.float64}
        if any(type(getattr(module, "state", None)).__name__ == "MatmulLtState" for module in model.modules()):
            self._dtypes.add(torch.bfloat16)  # bitsandbytes' int8 matmul quantises activations about this finely

    @property
    def dtype(self) -> torch.dtype:
        return max(self._dtypes, key=lambda dtype: torch.finfo(dtype).eps)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.is_floating_point() and result.dtype.itemsize > 1:
            self._dtypes.add(result.dtype)
            if result.dtype == torch.float32:
                self._dtypes.add(single_precision_on(result.device.type, "conv" in func.__name__))
        return result


def single_precision_on(device_type: str, convolution: bool = False) -> torch.dtype:
    """A dtype with the mantissa that products of fp32 tensors are set to have."""
    backends: Any = torch.backends
    if device_type == "cuda":
        setting = backends.cudnn.conv if convolution else backends.cuda.matmul
    else:
        setting = backends.mkldnn.conv if convolution else backends.mkldnn.matmul
    return _MANTISSA_LIKE.get(setting.fp32_precision, torch.float32)


def with_single_precision_scores(forward: Forward, *args: Any, **kwargs: Any) -> Any:
    """An eager attention module's forward, with q.k in fp32 up to the softmax, as SDPA and the varlen kernel have it.

    In half precision that product overflows, or loses the differences that the softmax is about.
    """
    with _SinglePrecisionScores():
        return forward(*args, **kwargs)


class _SinglePrecisionScores(TorchFunctionMode):
    _after_softmax = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _SOFTMAXES:
            self._after_softmax = True
        elif func in _PRODUCTS and len(args) == 2 and args[0].ndim == args[1].ndim == 4:
            left, right = args
            weighs_values, self._after_softmax = self._after_softmax, False
            if (dtype := autocast_dtype(right.device) or right.dtype).itemsize == 2:
                with torch.autocast(right.device.type, enabled=False):
                    product = left.to(dtype).float() @ right.to(dtype).float()
                return product.to(dtype) if weighs_values else product
        return func(*args, **(kwargs or {}))
