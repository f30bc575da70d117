"""Checkpoints are whole or absent.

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

from safetensors import SafetensorError, safe_open
from transformers import TrainingArguments

from hf_pack.core.machine import gather

MANIFEST, FORMAT_VERSION = "checkpoint_manifest.json", 1
STAGING = "_unfinished"  # the stock Trainer uploads nothing that starts with an underscore
LARGEST_SUMMED = 2**28  # larger files are checked by their size only


@contextmanager
def staging_in(folder: Path, args: TrainingArguments) -> Iterator[Path]:
    """A folder for unfinished files, which is gone afterwards. Every rank must enter."""
    staging = folder / STAGING
    for _ in _on_each_disk(args):
        shutil.rmtree(staging, ignore_errors=True)
    try:
        yield staging
    except Exception:
        shutil.rmtree(staging, ignore_errors=True)
        raise
    gather(None)
    for _ in _on_each_disk(args):
        shutil.rmtree(staging, ignore_errors=True)


@contextmanager
def staged(folder: Path, name: str, args: TrainingArguments, make_room: Callable[[Path, Path], None]) -> Iterator[Path]:
    """Yields the folder in which to write the checkpoint `name`. `make_room` gets it when complete, and `folder`."""
    with staging_in(folder, args) as staging:
        yield staging
        gather(None)
        for _ in _on_each_disk(args):
            if (staging / name).is_dir():
                _write_manifest(staging / name, 1 + max((_number(own) for own in by_age(folder)), default=0))
                make_room(staging / name, folder)
                if (folder / name).exists():
                    (folder / name).rename(staging / "replaced")
                (staging / name).rename(folder / name)


def best_beside(checkpoint: Path, best: str | None) -> str | None:
    """The best checkpoint that `checkpoint` names. They may have moved, and another run may have that path now."""
    stored = json.loads((checkpoint / "trainer_state.json").read_bytes()).get("best_model_checkpoint")
    return str(beside) if stored and (beside := checkpoint.parent / Path(stored).name).is_dir() else best


def rotate(folder: Path, limit: int | None, best: str | None) -> None:
    """Keeps the newest and the best, and others up to `limit`."""
    found = by_age(folder)
    kept = {*found[:1], *(own for own in found if best and own.name == Path(best).name)}
    for old in [own for own in found if own not in kept][max(0, limit - len(kept)) :] if limit and limit > 0 else ():
        shutil.rmtree(folder / STAGING, ignore_errors=True)
        shutil.rmtree(old.rename(folder / STAGING))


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
    """As release 0.1.0 and the stock Trainer write them."""
    files = sorted(path for path in checkpoint.rglob("*") if path.is_file())
    names = {str(path.relative_to(checkpoint)) for path in files}
    ranks = [int(found[1]) for name in names if (found := re.fullmatch(r"rng_state_(\d+)\.pth", name))]
    needed = ["trainer_state.json"]
    if any(name.startswith(("optimizer", "scheduler", "rng_state")) for name in names):  # else only the model was saved
        needed += [f"rng_state_{rank}.pth" for rank in range(max(*ranks, 1) + 1)] if ranks else ["rng_state.pth"]
        needed += ["scheduler.pt"] + ["optimizer.pt"] * (not any(name.startswith("optimizer") for name in names))
    if broken := [path.name for path in files if not _opens(path)]:
        return f"{broken[0]} is cut short or damaged"
    for index in checkpoint.glob("*.index.json"):
        needed += json.loads(index.read_bytes())["weight_map"].values()
    if not any(re.search(r"model.*\.(safetensors|bin|distcp)$", name) for name in names):
        needed.append("model.safetensors")
    return next((f"{name} is missing" for name in needed if name not in names), None)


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


def _on_each_disk(args: TrainingArguments) -> Iterator[None]:
    """The main process goes first. Then each machine's first, which finds nothing to do if the disk is shared."""
    for mine in (args.process_index == 0, args.process_index > 0 and args.local_process_index == 0):
        if mine:
            yield
        gather(None)


def _write_manifest(checkpoint: Path, number: int) -> None:
    files = sorted(path for path in checkpoint.rglob("*") if path.is_file())
    listed = {path.relative_to(checkpoint).as_posix(): _measure(path) for path in files}
    (checkpoint / MANIFEST).write_text(
        json.dumps({"version": FORMAT_VERSION, "number": number, "files": listed}, indent=2)
    )
    for path in (*files, checkpoint / MANIFEST):  # or a power cut could leave the name without the contents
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


def by_age(folder: Path) -> list[Path]:
    """The newest first."""
    found = [
        path for path in folder.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name) and path.is_dir()
    ]
    return sorted(found, key=lambda path: (_number(path), _step(path)), reverse=True)
