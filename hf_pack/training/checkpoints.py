"""A checkpoint is whole or absent, and is loaded only into the model and the optimizer that it is of.

One is written in a staging folder, and gets its name once every rank has finished. Its manifest lists its files, and
numbers it in the order of writing. That is not the order of the steps where a run starts again in the same folder.
"""

import json
import os
import re
import shutil
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel
from peft.tuners.tuners_utils import cast_adapter_dtype
from safetensors import SafetensorError, safe_open
from torch import nn
from transformers import TrainingArguments

from hf_pack.core.machine import gather
from hf_pack.model.adapters import UNROUTED, adapter_config
from hf_pack.model.experts import quantised_stacks
from hf_pack.model.families import bypassed_layers, is_for_media
from hf_pack.model.parallel import Parallel
from hf_pack.model.targets import routed_parts
from hf_pack.training.nodes import share_files
from hf_pack.training.old_checkpoints import usual_files
from hf_pack.training.resume import Resumed

MANIFEST, FORMAT_VERSION = "checkpoint_manifest.json", 1
STAGING = "_unfinished"  # the stock Trainer uploads nothing that starts with an underscore
LARGEST_SUMMED = 2**28  # larger files are checked by their size only
DIGESTED = 1024  # numbers of each frozen matrix, for the digest
_ADAPTER = ("peft_type", "r", "lora_alpha", "lora_dropout", "use_rslora", "use_dora", "rank_pattern", "alpha_pattern")
_AFRESH = "load the checkpoint as the model, and train into another output_dir without resume_from_checkpoint"


@contextmanager
def staged(folder: Path, name: str, args: TrainingArguments, make_room: Callable[[Path, Path], None]) -> Iterator[Path]:
    """Yields the folder in which to write the checkpoint `name`. `make_room` gets it when complete, and `folder`."""
    with staging_in(folder, args) as staging:
        yield staging
        gather(None)
        share_files(staging / name, args.local_process_index == 0)
        for _ in on_each_disk(args):
            if (staging / name).is_dir():
                _write_manifest(staging / name, 1 + max(map(_number, by_age(folder)), default=0))
                make_room(staging / name, folder)
                if (folder / name).exists():
                    (folder / name).rename(staging / "replaced")
                (staging / name).rename(folder / name)


@contextmanager
def staging_in(folder: Path, args: TrainingArguments) -> Iterator[Path]:
    """A folder for unfinished files, which is gone afterwards. Every rank must enter."""
    staging = folder / STAGING
    for _ in on_each_disk(args):
        shutil.rmtree(staging, ignore_errors=True)
    try:
        yield staging
    except Exception:
        shutil.rmtree(staging, ignore_errors=True)
        raise
    gather(None)
    for _ in on_each_disk(args):
        shutil.rmtree(staging, ignore_errors=True)


def has_one_disk(args: TrainingArguments) -> bool:
    """Whether all ranks see the same `output_dir`. Every rank must ask."""
    with staging_in(Path(args.output_dir), args) as staging:
        if args.process_index == 0:
            staging.mkdir(parents=True)
        gather(None)
        return all(gather(staging.is_dir()))


def rotate(folder: Path, limit: int | None, best: str | None) -> None:
    """Keeps the newest and the best, and others up to `limit`."""
    if not limit or limit < 0:
        return
    found = by_age(folder)
    kept = {*found[:1], *(path for path in found if best and path.name == Path(best).name)}
    for old in [path for path in found if path not in kept][max(0, limit - len(kept)) :]:
        shutil.rmtree(folder / STAGING, ignore_errors=True)
        shutil.rmtree(old.rename(folder / STAGING))


def best_beside(checkpoint: Path, best: str | None) -> str | None:
    """The best checkpoint that `checkpoint` names. They may have moved, and another run may have that path now."""
    stored = json.loads((checkpoint / "trainer_state.json").read_bytes()).get("best_model_checkpoint")
    return str(beside) if stored and (beside := checkpoint.parent / Path(stored).name).is_dir() else best


def to_resume(wanted: str | os.PathLike[str] | bool | None, output_dir: str) -> str | None:
    """What `resume_from_checkpoint` stands for. Every rank must ask."""
    if wanted is None or str(wanted).lower() == "false":
        return None
    if str(wanted).lower() != "true":
        if not Path(str(wanted)).is_dir():
            raise ValueError(f"There is no checkpoint {wanted}. Pass its folder, or True for the last in output_dir.")
        if fault := gather(damage(Path(str(wanted))))[0]:
            raise ValueError(
                f"{wanted} is incomplete: {fault}. Pass resume_from_checkpoint=True for the last whole one."
            )
        return str(wanted)
    found = gather(by_age(Path(output_dir)))[0]
    chosen = next((path for path in found if not gather(damage(path))[0]), None)
    for path in found:
        if chosen is None or found.index(path) < found.index(chosen) or _step(path) > _step(chosen):
            why = f"is incomplete: {fault}" if (fault := damage(path)) else "is from an earlier attempt"
            warnings.warn(f"hf_pack: {path} {why}. It is passed over.", stacklevel=2)
    if chosen is not None:
        return str(chosen)
    raise ValueError(f"There is no complete checkpoint in {output_dir}. Train without resume_from_checkpoint.")


def by_age(folder: Path) -> list[Path]:
    """The newest first."""
    found = [path for path in folder.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    return sorted(filter(Path.is_dir, found), key=lambda path: (_number(path), _step(path)), reverse=True)


def damage(checkpoint: Path) -> str | None:
    if not (checkpoint / MANIFEST).exists():
        return _damage_without_a_manifest(checkpoint)
    if (manifest := _manifest(checkpoint)) is None:
        return f"{MANIFEST} is damaged"
    if manifest["version"] > FORMAT_VERSION:
        raise ValueError(f"{checkpoint} was written by a newer hf_pack. Upgrade to resume from it.")
    for name, stored in manifest["files"].items():
        if not (path := checkpoint / name).is_file():
            return f"{name} is missing"
        # People edit these by hand, and callbacks add to them.
        if not (_opens(path) if path.suffix in (".json", ".md", ".jinja") else _measure(path) == stored):
            return f"{name} is cut short or damaged"
    return None


def _damage_without_a_manifest(checkpoint: Path) -> str | None:
    files = _files_in(checkpoint)
    if broken := [path.name for path in files.values() if not _opens(path)]:
        return f"{broken[0]} is cut short or damaged"
    return next((f"{name} is missing" for name in usual_files(checkpoint, set(files)) if name not in files), None)


def _files_in(checkpoint: Path) -> dict[str, Path]:
    return {path.relative_to(checkpoint).as_posix(): path for path in sorted(checkpoint.rglob("*")) if path.is_file()}


def _opens(path: Path) -> bool:
    try:
        if path.suffix == ".json":
            json.loads(path.read_bytes())
        elif path.suffix == ".safetensors":
            with safe_open(path, "numpy"):
                pass
    except (ValueError, SafetensorError):
        return False
    return path.suffix not in (".pt", ".pth", ".bin") or zipfile.is_zipfile(path)


def on_each_disk(args: TrainingArguments) -> Iterator[None]:
    """The main process goes first. Then each machine's first, which finds nothing to do if the disk is shared."""
    for mine in (args.process_index == 0, args.process_index > 0 and args.local_process_index == 0):
        if mine:
            yield
        gather(None)


def _write_manifest(checkpoint: Path, number: int) -> None:
    listed = {name: _measure(path) for name, path in _files_in(checkpoint).items()}
    manifest = {"version": FORMAT_VERSION, "number": number, "files": listed}
    (checkpoint / MANIFEST).write_text(json.dumps(manifest, indent=2))
    for path in _files_in(checkpoint).values():  # or a power cut could leave the name without the contents
        with path.open("rb+") as file:
            os.fsync(file.fileno())


def _measure(path: Path) -> dict[str, int]:
    size = path.stat().st_size
    return {"bytes": size} | ({"crc32": zlib.crc32(path.read_bytes())} if size <= LARGEST_SUMMED else {})


def _manifest(checkpoint: Path) -> dict[str, Any] | None:
    with suppress(OSError, ValueError):
        return json.loads((checkpoint / MANIFEST).read_bytes())
    return None


def _number(checkpoint: Path) -> int:
    return (_manifest(checkpoint) or {}).get("number", 0)


def _step(checkpoint: Path) -> int:
    return int(checkpoint.name.partition("-")[2])


def restore_routed_adapters(resumed: Resumed, model: nn.Module) -> None:
    """Up to release 0.4.0, `all-linear` took in some families' routers and experts. Such a run goes on with them."""
    if resumed.folder is None or UNROUTED not in vars(model) or not _adapted_in_only_one(resumed.folder, model):
        return
    assert isinstance(model, PeftModel)
    config, base = adapter_config(model), model.get_base_model()
    routed = routed_parts(base)
    names = {name for name, module in model.named_modules() if module in routed}
    stored, now = _adapted_layers(resumed.folder, model)
    if now <= stored and all(name.replace(".base_layer", "") in names for name in stored - now):
        earlier = LoraConfig.from_pretrained(str(resumed.folder))
        for name in ("target_modules", "target_parameters", "rank_pattern", "alpha_pattern"):
            setattr(config, name, getattr(earlier, name))
        model.base_model.inject_adapter(base, "default")
        cast_adapter_dtype(base, "default")
        message = f"{resumed.folder} has adapters on routers or experts too, so the run goes on with those."
        warnings.warn(f"hf_pack: {message}", stacklevel=2)


def base_digest(model: nn.Module) -> str | None:
    """Of the frozen weights beneath an adapter, in bf16 so that a load in either precision gives the same.

    What a script may have drawn at random is left out: a pooler, the head that a trained copy stands in for, and added
    rows, which come after those that are sampled. A sharded model has none: what is gathered depends on what ran last.
    """
    if adapter_config(model) is None or Parallel.of(model).units:
        return None
    samples = [
        weight.detach().flatten()[:DIGESTED].to("cpu", torch.bfloat16).view(torch.int16).numpy().tobytes()
        for name, weight in model.named_parameters()
        if weight.ndim > 1 and not (weight.requires_grad or weight.is_meta or hasattr(weight, "to_local"))
        if not any(part in name for part in ("original_module", "pooler", *getattr(model, "peft_config", ())))
    ]
    return gather(f"{zlib.crc32(b''.join(samples)):08x}" if samples else None)[0]


def refuse_another_model(resumed: Resumed, model: nn.Module, digest: str | None, saw: bool) -> None:
    """Adapters on a tower count if the run `saw` images."""
    assert resumed.folder is not None
    config, file = adapter_config(model), resumed.folder / "adapter_config.json"
    if config is None and file.is_file():
        raise ValueError(f"{resumed.folder} holds an adapter, and this model has none. Give it the same adapters.")
    if config is not None and not file.is_file() and (resumed.folder / "config.json").is_file():
        raise ValueError(f"{resumed.folder} holds a whole model, and this one has adapters. Leave them out.")
    if config is None or not file.is_file():
        return
    stored, now = json.loads(file.read_bytes()), config.to_dict()
    changes = [
        f"{name} was {stored[name]} and is {now[name]}"
        for name in _ADAPTER
        if name in stored and name in now and stored[name] != now[name]
    ]
    if untrained := _adapted_in_only_one(resumed.folder, model, saw):
        changes.append(f"the adapters are on other layers, such as {untrained}")
    names = [str(values.get("base_model_name_or_path") or "") for values in (stored, now)]
    if digest and resumed.state.get("base"):
        if digest != resumed.state["base"]:
            changes.append(f"the base model {names[1]} has other weights, or another quantisation, than {names[0]} had")
            if saw:
                changes[-1] += " (or vision_tower has changed)"
            if quantised_stacks(model):
                changes[-1] += " (if its experts were unquantised, load it with from_pretrained)"
    elif all(names) and Path(names[0]).resolve() != Path(names[1]).resolve():
        changes.append(f"the base model was {names[0]} and is {names[1]} (if it has only moved, correct {file.name})")
    if changes:
        raise ValueError(
            f"This would not continue the run of {resumed.folder}: {'; '.join(changes)}. Restore that, or {_AFRESH}."
        )


def _adapted_in_only_one(checkpoint: Path, model: nn.Module, saw: bool = False) -> str | None:
    """A layer that has an adapter in only one of the two."""
    stored, now = _adapted_layers(checkpoint, model, saw)
    return min(stored ^ now, default=None)


def _adapted_layers(checkpoint: Path, model: nn.Module, saw: bool = False) -> tuple[set[str], set[str]]:
    if not (file := checkpoint / "adapter_model.safetensors").is_file() or not isinstance(model, PeftModel):
        return set(), set()
    with safe_open(file, "pt") as weights:
        stored = {name.partition(".lora_")[0] for name in weights.keys() if ".lora_" in name}  # noqa: SIM118
    names = [name for name, _ in model.named_parameters() if ".lora_" in name and ".default" in name]
    now = {name.partition(".lora_")[0] for name in names}
    idle = set(bypassed_layers(model))  # which earlier releases adapted, as they did towers
    idle |= set() if saw else set(filter(is_for_media, stored | now))
    return stored - idle, now - idle


def learning_rates(optimizer: torch.optim.Optimizer) -> list[float | None]:
    return [group.get("initial_lr") for group in optimizer.param_groups]


def refuse_another_engine(resumed: Resumed, engine: str | None) -> None:
    """Only DeepSpeed reads its optimizer's state, and the stock loop would go on without."""
    if (stored := resumed.state.get("engine")) != engine:
        was, now = (f"under {name}" if name else "without DeepSpeed" for name in (stored, engine))
        raise ValueError(f"{resumed.folder} was written {was}, and this run is {now}. Restore that, or {_AFRESH}.")


def refuse_another_optimizer(resumed: Resumed, args: TrainingArguments) -> None:
    for name, value in resumed.state.get("optimizer", {}).items():
        if value != getattr(args, name):
            raise ValueError(_overruled(resumed, name, old=value, new=getattr(args, name)))


def refuse_another_rate(resumed: Resumed, asked: list[float | None], restored: list[float | None]) -> None:
    for new, old in zip(asked, restored, strict=True):
        if new and old and new != old:
            raise ValueError(_overruled(resumed, "learning_rate", old=old, new=new))


def _overruled(resumed: Resumed, name: str, *, old: float, new: float) -> str:
    return f"{resumed.folder} goes on with {name}={old:g}, not {new:g}. Restore that; or, for the new one, {_AFRESH}."
