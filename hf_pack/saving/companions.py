"""What a saved model needs beside its weights: its stop tokens, its chat template and its processor."""

import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import nn
from transformers.utils import cached_file

from hf_pack.data.causal import stop_ids, stop_tokens
from hf_pack.data.chat.saved import saved_template
from hf_pack.data.notes import Note
from hf_pack.data.source import Source, Stream
from hf_pack.model.families import is_for_media
from hf_pack.model.inspection import unwrap
from hf_pack.model.patches import Patch, patched
from hf_pack.model.stop_rows import unlearned

_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


def adopt_stop_tokens(model: nn.Module, source: Source) -> None:
    """`generate` is to stop where the model is taught to."""
    if (config := getattr(unwrap(model), "generation_config", None)) is None:
        return
    known = [config.eos_token_id] if isinstance(config.eos_token_id, int) else list(config.eos_token_id or ())
    taught: dict[str, int] = {}
    eos = None
    for encoder in (part.reading.encoder for part in source.parts.values()):
        if encoder is not None and encoder.traits.causal:
            ids, eos = stop_ids(encoder), encoder.tokenizer.eos_token_id
            taught |= ids
            if new := [own for own in ids.values() if own not in known]:
                config.eos_token_id = known = [*known, *new]
            if split := [token for token in stop_tokens(encoder) if token not in ids]:
                warnings.warn(
                    f"hf_pack: the chat template ends a reply with {split[0]!r}, which is not one token, so the "
                    f"trained model will not stop there. Set add_tokens={split}.",
                    stacklevel=2,
                )
    for token in unlearned(unwrap(model), taught, eos):
        warnings.warn(
            f"hf_pack: replies end with {token!r}, whose row in the model's head is nearly that of other "
            "tokens, as in a base model. The trained model may not stop there. Before making the trainer, copy "
            f"the row of the token that ended texts in pretraining to row {taught[token]} of "
            f"model.get_output_embeddings().weight, and with adapters set add_tokens={[token]}. "
            "`hf-pack train --chat_template FILE` does both for a stop token other than the tokenizer's EOS.",
            stacklevel=2,
        )


def save_stop_tokens(model: nn.Module, folder: Path) -> None:
    """PEFT saves no generation config with an adapter."""
    if (config := getattr(unwrap(model), "generation_config", None)) is not None:
        config.to_json_file(folder / "generation_config.json")


@contextmanager
def with_saved_template(processing_class: Any, source: Source | None) -> Iterator[None]:
    """Inside, the chat template writes tools and roles as they were written for training."""
    patches = []
    for part in () if source is None else source.parts.values():
        encoder = part.reading.encoder
        if encoder and (
            Note.REWRITTEN in part.notes or (isinstance(part, Stream) and Note.REWRITTEN in part.first_notes)
        ):
            template = saved_template(encoder.tokenizer, encoder.chat.template, encoder.chat.kwargs)
            patches = [
                Patch(own, "chat_template", template)
                for own in (processing_class, encoder.tokenizer)
                if own is not None
            ]
    with patched(patches):
        yield


def copy_processor(model: nn.Module, folder: Path) -> None:
    """A model that can also see or hear needs these to be served, though it was trained with its tokenizer alone."""
    model = unwrap(model)
    if not (origin := getattr(model, "name_or_path", None)) or not any(map(is_for_media, dict(model.named_modules()))):
        return
    for name in _PROCESSOR_FILES:
        found = cached_file(
            origin, name, _raise_exceptions_for_missing_entries=False, _raise_exceptions_for_connection_errors=False
        )
        if found and not (folder / name).exists():
            shutil.copyfile(found, folder / name)
