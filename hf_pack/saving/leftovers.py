"""An adapter and a whole model do not share a folder: loaders would put the one on the other, or take the older."""

import warnings
from pathlib import Path

from torch import nn

from hf_pack.model.inspection import backbones, unwrap

_FILES = {
    "adapter": ("adapter_config.json", "adapter_model.*"),
    "model": ("config.json", "model.safetensors*", "model-*-of-*.safetensors", "pytorch_model*.bin*"),
}


def set_aside_the_other_kind(folder: Path, model: nn.Module, saving_adapter: bool) -> None:
    kind = "model" if saving_adapter else "adapter"
    origins = {Path(own.name_or_path).resolve() for own in backbones(unwrap(model)) if own.name_or_path}
    files = [path for pattern in _FILES[kind] for path in folder.glob(pattern)]
    if not files or (saving_adapter and folder.resolve() in origins):  # an adapter may stand beside its own base
        return
    (aside := folder / f"earlier_{kind}").mkdir(exist_ok=True)
    for path in files:
        path.replace(aside / path.name)
    warnings.warn(
        f"hf_pack: {folder} held an earlier {kind}, which would be loaded with the new weights. It is now in {aside}.",
        stacklevel=2,
    )
