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
from hf_pack.data.chat.template import Template
from hf_pack.data.encode import Encoder
from hf_pack.data.source import Source
from hf_pack.model import stop_rows
from hf_pack.model.adapters import adapter_config
from hf_pack.model.inspection import read_traits, unwrap

_BASE_STOPS = "_hf_pack_base_stops"
_ADDED = "_hf_pack_added_stops"  # on a tokenizer: those that we have added, by the name of the model that lacked them
_STARTED = "_hf_pack_started_stops"  # on a model: those whose rows we have started


def base_stops(model: nn.Module) -> tuple[int, ...]:
    """Where the model stops as it is published. Every rank must ask."""
    return gather(_published_stops(unwrap(model)))[0]


def _published_stops(model: Any) -> tuple[int, ...]:
    """A script, or training, may have changed the config in memory."""
    if _BASE_STOPS not in vars(model):
        ids = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
        with suppress(OSError, ValueError, KeyError):
            where = {
                "revision": getattr(getattr(model, "config", None), "_commit_hash", None),
                "local_files_only": True,
            }
            if (name := getattr(model, "name_or_path", None)) and (
                file := cached_file(name, "generation_config.json", **where)
            ):
                ids = json.loads(Path(file).read_bytes())["eos_token_id"]
        vars(model)[_BASE_STOPS] = tuple(_listed(ids))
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
    tokenizer, base, can_grow = encoders[0].tokenizer, unwrap(model), may_add and stop_rows.can_grow(model)
    known, ends = single_ids(tokenizer, stops), [*base_stops(model), *_listed(tokenizer.eos_token_id)]
    is_foreign = tokenizer.chat_template != tokenizer.init_kwargs.get("chat_template")
    new = [stop for stop in stops if stop not in known and can_grow and is_foreign]
    added = vars(tokenizer).get(_ADDED, {}).get(base.name_or_path, ())  # for another copy of this model
    unlearned = [*gather(stop_rows.unlearned(base, known, ends))[0], *(stop for stop in added if stop in known)]
    if not (
        started := [stop for stop in dict.fromkeys([*unlearned, *new]) if stop not in vars(base).get(_STARTED, ())]
    ):
        return []
    unfit = gather(stop_rows.unlearned(base, {str(token): token for token in ends}, ()))[0]
    if (learned := next((token for token in ends if str(token) not in unfit), None)) is None:
        return []
    tokenizer.add_tokens(new, special_tokens=True)
    vars(tokenizer).setdefault(_ADDED, {})[base.name_or_path] = [*added, *new]
    vars(base)[_STARTED] = [*vars(base).get(_STARTED, ()), *started]
    rows = list(single_ids(tokenizer, started).values())
    return started if stop_rows.make_trainable(model, rows, len(tokenizer), like=learned) else []


def lacks_rows(model: nn.Module, encoders: Sequence[Encoder]) -> bool:
    """Whether the tokenizer has a stop token beyond the model's vocabulary, as it may after an earlier run."""
    if not encoders or len(tokenizer := encoders[0].tokenizer) <= (size := encoders[0].traits.vocab_size or 0):
        return False
    return (
        stop_rows.can_grow(model) and max(single_ids(tokenizer, _template_stops(encoders)).values(), default=0) >= size
    )


def restore_stop_tokens(model: nn.Module, encoders: Sequence[Encoder], checkpoint: Path) -> None:
    """Gives the model the stop tokens and the trained rows that a checkpoint has, of whichever release."""
    if not (stops := _template_stops(encoders)) or not (checkpoint / "tokenizer_config.json").is_file():
        return
    tokenizer: PreTrainedTokenizerBase = encoders[0].tokenizer
    added = type(tokenizer).from_pretrained(checkpoint).get_added_vocab()
    tokenizer.add_tokens([stop for stop in stops if stop in added and not single_ids(tokenizer, [stop])], True)
    rows = list(single_ids(tokenizer, stops).values())
    if (file := checkpoint / "adapter_config.json").is_file():
        trained = stop_rows.trained_rows(json.loads(file.read_bytes()).get("trainable_token_indices"))
        present = stop_rows.trained_rows(getattr(adapter_config(model), "trainable_token_indices", None))
        rows = [row for row in trained if row in rows and row not in present]
    elif adapter_config(model) is not None:
        return
    if rows:
        stop_rows.make_trainable(model, rows, len(tokenizer), like=None)


def adopt_stop_tokens(model: nn.Module, source: Source | None, tokenizer: PreTrainedTokenizerBase | None) -> None:
    """`generate` is to stop where the model is taught to. Without raw data that shows where, the template says it."""
    if (config := getattr(unwrap(model), "generation_config", None)) is None or not read_traits(model).causal:
        return
    _published_stops(unwrap(model))  # noted before the config changes
    encoders = [None] if source is None else [part.reading.encoder for part in source.parts.values()]
    taught = [token for encoder in encoders if encoder for token in stop_ids(encoder).values()]
    if None in encoders and (template := getattr(tokenizer, "chat_template", None)):
        taught += single_ids(tokenizer, Template(tokenizer, template, {}).final_stops).values()
    if new := [token for token in dict.fromkeys(taught) if token not in _listed(config.eos_token_id)]:
        config.eos_token_id = [*_listed(config.eos_token_id), *new]


def stops_elsewhere_than_its_base(model: nn.Module) -> bool:
    ids = getattr(getattr(unwrap(model), "generation_config", None), "eos_token_id", None)
    return not set(_listed(ids)) <= set(_published_stops(unwrap(model)))


def _template_stops(encoders: Sequence[Encoder]) -> list[str]:
    return list(dict.fromkeys(stop for encoder in encoders if encoder.templated for stop in stop_tokens(encoder)))


def _listed(ids: Any) -> list[int]:
    return [] if ids is None else torch.as_tensor(ids).flatten().tolist()
