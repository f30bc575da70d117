"""What a saved model needs beside its weights: its generation config, chat template, labels and processor."""

import json
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import nn
from transformers import GenerationConfig
from transformers.utils import cached_file

from hf_pack.data.chat.saved import saved_template, with_defaults
from hf_pack.data.chat.template import Template
from hf_pack.data.notes import Note
from hf_pack.data.source import Source, Stream
from hf_pack.model.auto import BASE_OPTIONS
from hf_pack.model.families import is_for_media
from hf_pack.model.inspection import read_traits, unwrap
from hf_pack.model.patches import Patch, patched

_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


@contextmanager
def with_generation_config(model: nn.Module, folder: Path | None) -> Iterator[None]:
    """Writes it to `folder` as it is, after the save that is made inside.

    PEFT saves none. transformers refuses settings that it has loaded, such as a temperature without `do_sample`, as
    soon as anything else in the config has changed.
    """
    if (config := vars(model := unwrap(model)).get("generation_config")) is None:
        yield
        return
    with patched([Patch(model, "generation_config", GenerationConfig())]):
        yield
    if folder is not None:
        config.to_json_file(folder / "generation_config.json", keys_to_pop=["compile_config"])


@contextmanager
def with_saved_template(processing_class: Any, source: Source | None) -> Iterator[None]:
    """Inside, the chat template has the variables of training, and writes tools and roles as training did."""
    parts = [] if source is None else list(source.parts.values())
    encoders = [encoder for part in parts if (encoder := part.reading.encoder) and encoder.chat.template]
    notes = {note for part in parts for note in (*part.notes, *(part.first_notes if isinstance(part, Stream) else ()))}
    patches = []
    if encoders:
        tokenizer, template, kwargs = encoders[0].tokenizer, encoders[0].chat.template, encoders[0].chat.kwargs
        if Note.THINKING_ON in notes:
            kwargs = kwargs | Template(tokenizer, template, kwargs).thinking_switch
        if Note.REWRITTEN in notes or kwargs:
            template = saved_template(tokenizer, template, kwargs) if Note.REWRITTEN in notes else template
            holders = [holder for holder in (processing_class, tokenizer) if holder is not None]
            patches = [Patch(holder, "chat_template", with_defaults(template, kwargs)) for holder in holders]
    with patched(patches):
        yield


def save_base_options(model: nn.Module, folder: Path) -> dict[str, Any]:
    """An adapter has no config of the model. These are the options of `from_pretrained` that give its head back."""
    if not read_traits(model).classifies or (config := getattr(unwrap(model), "config", None)) is None:
        return {}
    options = {name: getattr(config, name, None) for name in ("num_labels", "id2label", "label2id", "problem_type")}
    options["pad_token_id"] = getattr(config, "pad_token_id", None)  # a decoder's head finds the last token by it
    options = {name: value for name, value in options.items() if value is not None}
    (folder / BASE_OPTIONS).write_text(json.dumps(options, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
    return options


def processor_files(model: nn.Module, where: Mapping[str, Any]) -> dict[str, bytes]:
    """A model that can also see or hear needs these to be served, though it is trained with its tokenizer alone.

    `where` has the token, the revision and the cache that the model was loaded with, as far as they are known.
    """
    model = unwrap(model)
    if not (origin := getattr(model, "name_or_path", None)) or not any(map(is_for_media, dict(model.named_modules()))):
        return {}
    options = {"revision": getattr(model.config, "_commit_hash", None), "_raise_exceptions_for_missing_entries": False}
    try:
        found = {name: cached_file(origin, name, **options | dict(where)) for name in _PROCESSOR_FILES}
        return {name: Path(path).read_bytes() for name, path in found.items() if path}
    except OSError as error:
        warnings.warn(
            f"hf_pack: the processor of {origin} cannot be read ({str(error).splitlines()[0]}), so it is not saved. To "
            "save it, pass the processor as processing_class.",
            stacklevel=2,
        )
        return {}
