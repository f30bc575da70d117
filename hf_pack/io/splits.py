"""Which of a folder's files belong to which split, by the words in their names, as on the Hub."""

import os
import re
import warnings
from pathlib import Path

_WORDS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "val", "dev"], "validation"),
    **dict.fromkeys(["test", "testing", "eval", "evaluation"], "test"),
}


class MissingSplit(ValueError):
    pass


def split_named_by(name: str) -> str | None:
    """By the last such word: `train_test_split_val.csv` is validation data."""
    return next((_WORDS[word] for word in reversed(re.findall("[a-z]+", name.lower())) if word in _WORDS), None)


def files_of_split(files: list[Path], split: str, source: str) -> list[Path]:
    """Files that all say the same, or nothing, are one dataset, which is also given when `train` is asked for."""
    root = os.path.commonpath([file.absolute().parent for file in files])
    splits = {file: split_named_by(os.path.relpath(file, root)) for file in files}
    found, wanted = set(splits.values()), _WORDS.get(split.lower(), split)
    if found == {None} or (len(found) == 1 and wanted == "train"):
        return files
    if not (chosen := [file for file in files if (splits[file] or "train") == wanted]):
        raise MissingSplit(
            f"{source} has the splits {sorted({own or 'train' for own in found})}, not {split!r}. Name one of them."
        )
    if len(chosen) < len(files) and (None in found or not os.path.isdir(source)):
        other = next(file for file in files if file not in chosen)
        warnings.warn(
            f"{len(files) - len(chosen)} of the files of {source}, such as {other.name}, are named as another split "
            f"than {split!r}, and are left out. To read them too, rename them.",
            stacklevel=3,
        )
    return chosen
