"""Machines without a common disk. Each gets the files that only others have written, and so a whole checkpoint."""

import os
from pathlib import Path

from hf_pack.core.machine import broadcast, gather, local_processes, world_size

CHUNK = 2**26  # bytes


def share_files(folder: Path, is_first_of_a_node: bool) -> None:
    """Every rank must call it. Where two have a file of one name, the lower rank's counts."""
    if world_size() <= local_processes():
        return
    files = (path for path in folder.rglob("*") if path.is_file())
    mine = {path.relative_to(folder).as_posix(): path.stat().st_size for path in files} if is_first_of_a_node else None
    nodes = {rank: sizes for rank, sizes in enumerate(gather(mine)) if sizes is not None}
    for name in sorted({name for sizes in nodes.values() for name in sizes}):
        source, size = next((rank, sizes[name]) for rank, sizes in nodes.items() if name in sizes)
        if any(sizes.get(name) != size for sizes in nodes.values()):
            _copy(folder / name, size, source, receives=mine is not None and mine.get(name) != size)
    gather(None)


def _copy(file: Path, size: int, source: int, receives: bool) -> None:
    def read(start: int) -> bytes:
        with file.open("rb") as opened:
            opened.seek(start)
            return opened.read(CHUNK)

    if receives:
        file.parent.mkdir(parents=True, exist_ok=True)
    with open(file if receives else os.devnull, "wb") as target:
        for start in range(0, size, CHUNK):
            target.write(broadcast(lambda start=start: read(start), source))  # type: ignore[misc]
