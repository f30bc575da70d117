"""Which of a folder's files belong to which split."""

import os
import warnings
from pathlib import Path

from hf_pack.data.splits import splits_named_by


class MissingSplit(ValueError):
    pass


def files_of_split(files: list[Path], split: str, source: str) -> list[Path]:
    """Files that all say the same, or nothing, are one dataset, which is also given when `train` is asked for."""
    root = os.path.commonpath([file.absolute().parent for file in files])
    # A subfolder that names a split decides for all its files.
    named = {
        file: next(filter(None, map(splits_named_by, Path(os.path.relpath(file, root)).parts)), []) for file in files
    }
    splits, wanted = (
        {file: (own or ["train"])[0] for file, own in named.items()},
        (splits_named_by(split) or [split])[0],
    )
    if not any(named.values()) or (len(set(splits.values())) == 1 and wanted == "train"):
        return files
    if not (chosen := [file for file in files if splits[file] == wanted]):
        raise MissingSplit(f"{source} has the splits {sorted(set(splits.values()))}, not {split!r}. Name one of them.")
    if len(chosen) < len(files) and (any(len(own) != 1 for own in named.values()) or not os.path.isdir(source)):
        other = next(file for file in files if splits[file] != wanted)
        warnings.warn(
            f"{len(files) - len(chosen)} of the files of {source}, such as {other.name}, are named as another split "
            f"than {split!r}, and are left out. To read them too, rename them.",
            stacklevel=3,
        )
    return chosen
