"""The tiny pack that verification runs, and what the unmodified model makes of its examples."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import PreTrainedModel

from hf_pack.core.example import Example, Task, Traits
from hf_pack.core.pack import Pack
from hf_pack.core.row import row_tensors
from hf_pack.model.call import Call
from hf_pack.model.families import PROBE_SETTINGS
from hf_pack.model.inspection import text_config
from hf_pack.model.patches import Patch, override
from hf_pack.planning.sharing import find_sharing

LENGTHS = (7, 3, 12, 9)
TARGET_LENGTHS = (4, 8, 2, 6)
MOST_CLASSES = 64
SHARED_PREFIX = 5  # the last two examples open alike


def probe_examples(model: Any, traits: Traits) -> list[Example]:
    rng, config = np.random.default_rng(0), text_config(model)
    settings = getattr(config, "__dict__", {}) | getattr(getattr(model, "config", None), "__dict__", {})
    named = [value for name, value in settings.items() if name.endswith(("_token_id", "_token_index"))]
    ordinary = np.setdiff1d(
        np.arange(min(traits.vocab_size or 16, 8192)), [token for token in named if isinstance(token, int)]
    )
    texts = [rng.choice(ordinary, min(length, traits.context or length)) for length in LENGTHS]
    texts[3][:SHARED_PREFIX] = texts[2][:SHARED_PREFIX]
    if isinstance(mask_id := getattr(config, "mask_token_id", None), int) and mask_id < (traits.vocab_size or 0):
        texts[0][1:4] = mask_id  # unevenly, since ESM rescales by their share
    if getattr(config, "is_encoder_decoder", False) and isinstance(config.eos_token_id, int):
        for text in texts:
            text[-1] = config.eos_token_id
    return [
        Example(
            text,
            _labels(text, target_length, ordinary, traits, rng),
            token_type_ids=(np.arange(len(text)) > 1).astype(np.int64) if traits.token_types > 1 else None,
        )
        for text, target_length in zip(texts, TARGET_LENGTHS, strict=True)
    ]


def _labels(text: np.ndarray, length: int, ordinary: np.ndarray, traits: Traits, rng: np.random.Generator) -> Any:
    outputs = traits.outputs or 1
    if traits.task is Task.SEQ2SEQ:
        return rng.choice(ordinary, length)
    if traits.task is not Task.SEQUENCE:
        return None if traits.task is Task.FEATURES else text % outputs
    if outputs > 1 and traits.problem_type in (None, "single_label_classification"):
        return np.array(length % outputs)
    return np.array(rng.integers(2, size=outputs if outputs > 1 else None), dtype=np.float32)


def probe_call(
    model: Any, forward: Callable[..., Any], traits: Traits, examples: list[Example], device: torch.device
) -> Call:
    sharing = find_sharing([example.inputs for example in examples]) if traits.task is Task.CAUSAL else None
    pack = Pack(examples, traits.task, sharing=sharing)
    tensors = {name: tensor.to(device) for name, tensor in row_tensors(pack, traits).items()}
    labels = tensors.pop("labels", None)
    del tensors["sequence_id"]
    return Call(model, forward, traits, pack, {name: tensor[0] for name, tensor in tensors.items()}, labels)


def run_alone(call: Call) -> list[Any]:
    """The stock forward's output for each example, unpadded."""
    outputs = []
    for example in call.pack.examples:
        columns = {"input_ids": example.input_ids, "attention_mask": np.ones_like(example.input_ids)}
        if example.token_type_ids is not None:
            columns["token_type_ids"] = example.token_type_ids
        if example.labels is not None and call.traits.task is Task.SEQ2SEQ:
            columns["labels"] = example.labels
        tensors = {name: torch.tensor(values[None], device=call.device) for name, values in columns.items()}
        outputs.append(call.forward(**call.arguments(**tensors)))
    return outputs


def labelled_batch(call: Call) -> dict[str, torch.Tensor]:
    """Rows of one length, whose labels go through as many classes as a small batch can hold."""
    traits, first = call.traits, call.pack.examples[0]
    assert first.labels is not None
    classifies = traits.task in (Task.SEQUENCE, Task.TOKENS)
    rows = min(max(traits.outputs or 2, 2), MOST_CLASSES) if classifies else 2
    if traits.task is Task.SEQUENCE and traits.pad_id is None and isinstance(call.model, PreTrainedModel):
        rows = 1  # a decoder's classifier refuses more
    ids, labels = np.stack([first.input_ids] * rows), np.stack([first.labels] * rows)
    if classifies and labels.dtype.kind == "i":
        labels = np.arange(labels.size).reshape(labels.shape) % (traits.outputs or 1)
    elif traits.task in (Task.CAUSAL, Task.MASKED):  # a loss may weigh the end of a text differently
        ends = getattr(text_config(call.model), "eos_token_id", None)
        for at, token in enumerate((ends if isinstance(ends, list) else [ends])[: labels.shape[1] - 1], start=1):
            labels[-1, -at] = (
                token if isinstance(token, int) and 0 <= token < (traits.outputs or 0) else labels[-1, -at]
            )
    columns = {"input_ids": ids, "attention_mask": np.ones_like(ids), "labels": labels}
    return {name: torch.tensor(values, device=call.device) for name, values in columns.items()}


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


def rounding_noise(model: nn.Module, step: float) -> list[Patch]:
    """Moves each embedding by one rounding step. What that does to the output is the noise to expect of this model."""

    def nudged(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        vectors = forward(*args, **kwargs)
        if not isinstance(vectors, torch.Tensor):
            return vectors
        signs = torch.randint(2, vectors.shape, generator=torch.Generator().manual_seed(0), device="cpu") * 2 - 1
        return (vectors * (1 + step * signs.to(vectors.device))).to(vectors.dtype)

    return [override(module, nudged) for module in model.modules() if isinstance(module, nn.Embedding)]
