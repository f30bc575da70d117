"""Room on the disk: checked before the first step, and named if it runs out all the same."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from hf_pack.core.text import format_size


def bytes_in(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def refuse_full_disk(folder: Path, needed: int, what: str) -> None:
    usage = shutil.disk_usage(next(path for path in (folder.resolve(), *folder.resolve().parents) if path.exists()))
    if usage.total and usage.free < needed:  # some network disks report no size
        raise OSError(
            f"{what} will take about {format_size(needed)}, and the disk of {folder} has {format_size(usage.free)} "
            "free. Make room, or choose another output_dir."
        )


@contextmanager
def failures_named(staging: Path, destination: Path, weights: str) -> Iterator[None]:
    """Each library reports a failed write in its own way, and few name the file. `weights` is that of safetensors."""
    try:
        yield
    except Exception as error:
        written = sorted(
            (path for path in staging.rglob("*") if path.is_file()), key=lambda path: path.stat().st_mtime_ns
        )
        if (found := _cause(error, written)) is None:
            raise
        cause, file = found
        name = weights if isinstance(error, SafetensorError) else file.name if file else ""
        raise OSError(
            f"{destination / name} could not be written: {cause}. Nothing that was saved before is lost. Make room, "
            "and run again; resume_from_checkpoint=True goes on from the last checkpoint, if there is one."
        ) from error


def _cause(error: Exception, written: list[Path]) -> tuple[str, Path | None] | None:
    """In the system's words, with the file."""
    last = written[-1] if written else None
    if isinstance(error, OSError) and error.strerror:
        return error.strerror, Path(error.filename) if isinstance(error.filename, str) else last
    if number := re.search(r"os error (\d+)", str(error)):  # from Rust
        return os.strerror(int(number[1])), last
    for path in reversed(written) if isinstance(error, RuntimeError) else ():  # torch.save only knows that it failed
        try:
            with path.open("ab") as file:
                file.write(bytes(2**16))
        except OSError as again:
            return again.strerror or str(again), path
    return None
