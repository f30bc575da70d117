"""A trained model has to stop where its replies end, also when a plain library call loads it.

A whole model is saved with the template's stop tokens in its generation config. An adapter gets its base model's, so
where that would go on, the data ends with one of its stop tokens too: `Hello.<|im_end|><|endoftext|>`.
"""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedTokenizerBase
from transformers.utils import cached_file

from hf_pack.core.ranks import gather
from hf_pack.data.causal import single_ids, stop_ids, stop_tokens
from hf_pack.data.encode import Encoder
from hf_pack.data.source import Source
from hf_pack.model import stop_rows
from hf_pack.model.adapters import adapter_config
from hf_pack.model.inspection import unwrap

_BASE_STOPS = "_hf_pack_base_stops"


def base_stops(model: nn.Module) -> tuple[int, ...]:
    """Where the model stops as it is published. A script, or training, may have changed the config in memory."""
    model = unwrap(model)
    if _BASE_STOPS not in vars(model):
        ids = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
        with suppress(OSError, ValueError, KeyError):
            revision = getattr(model.config, "_commit_hash", None)
            if file := cached_file(
                model.name_or_path, "generation_config.json", revision=revision, local_files_only=True
            ):
                ids = json.loads(Path(file).read_bytes())["eos_token_id"] if model.name_or_path else ids
        vars(model)[_BASE_STOPS] = tuple(gather(_listed(ids))[0])
    return vars(model)[_BASE_STOPS]


def saved_stops(model: nn.Module, encoders: Sequence[Encoder]) -> tuple[int, ...]:
    """Where the saved model will stop. The first is the one to teach."""
    if not encoders:
        return ()
    stops, eos = list(base_stops(model)), encoders[0].tokenizer.eos_token_id
    if adapter_config(model) is None:
        stops += [*_listed(eos), *(token for encoder in encoders for token in stop_ids(encoder).values())]
    return tuple(sorted(dict.fromkeys(stops), key=lambda token: token != eos))


def prepare_stop_tokens(model: nn.Module, encoders: Sequence[Encoder], may_add: bool) -> list[str]:
    """Makes learnable the template's stop tokens that the model has never learned, and returns them.

    One that the tokenizer lacks is added, unless the template came with the tokenizer: then the model knows it as text.
    """
    if not (stops := _template_stops(encoders)):
        return []
    tokenizer, new = encoders[0].tokenizer, []
    if may_add and stop_rows.can_grow(model) and tokenizer.chat_template != tokenizer.init_kwargs.get("chat_template"):
        new = [stop for stop in stops if not single_ids(tokenizer, [stop])]
    known = single_ids(tokenizer, stops)
    ends = [*base_stops(model), *_listed(tokenizer.eos_token_id)]
    unlearned = gather(stop_rows.unlearned(unwrap(model), known, ends))[0]
    if not (started := [*unlearned, *new]):
        return []
    unfit = gather(stop_rows.unlearned(unwrap(model), {str(token): token for token in ends}, ()))[0]
    if (learned := next((token for token in ends if str(token) not in unfit), None)) is None:
        return []
    tokenizer.add_tokens(new, special_tokens=True)
    rows = list(single_ids(tokenizer, started).values())
    return started if stop_rows.make_trainable(model, rows, len(tokenizer), like=learned) else []


def restore_stop_tokens(model: nn.Module, encoders: Sequence[Encoder], checkpoint: Path) -> None:
    """For a run that release 0.2.0 or an earlier one began: gives the model the rows that its checkpoint has."""
    if not (stops := _template_stops(encoders)) or not (checkpoint / "tokenizer_config.json").is_file():
        return
    tokenizer: PreTrainedTokenizerBase = encoders[0].tokenizer
    added = type(tokenizer).from_pretrained(checkpoint).get_added_vocab()
    tokenizer.add_tokens([stop for stop in stops if stop in added and not single_ids(tokenizer, [stop])], True)
    rows = list(single_ids(tokenizer, stops).values())
    if (file := checkpoint / "adapter_config.json").is_file():
        trained = stop_rows.trained_rows(json.loads(file.read_bytes()).get("trainable_token_indices"))
        rows = [row for row in trained if row in rows]
    if rows:
        stop_rows.make_trainable(model, rows, len(tokenizer), like=None)


def adopt_stop_tokens(model: nn.Module, source: Source) -> None:
    """`generate` is to stop where the model is taught to."""
    if (config := getattr(unwrap(model), "generation_config", None)) is None:
        return
    for encoder in (part.reading.encoder for part in source.parts.values()):
        if encoder is not None and encoder.traits.causal:
            known = _listed(config.eos_token_id)
            if new := [token for token in stop_ids(encoder).values() if token not in known]:
                config.eos_token_id = [*known, *new]


def _template_stops(encoders: Sequence[Encoder]) -> list[str]:
    return list(dict.fromkeys(stop for encoder in encoders if encoder.templated for stop in stop_tokens(encoder)))


def _listed(ids: Any) -> list[int]:
    return [] if ids is None else torch.as_tensor(ids).flatten().tolist()
