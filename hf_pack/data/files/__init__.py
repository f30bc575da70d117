"""`load_examples`: a path, a glob or a hub name in, a `datasets` dataset out. It unpickles nothing and runs no code.

The dataset notes its files, so that `naming_lines` can find a bad record there by reading them again. That costs
nothing until an error has to name the record, and holds however the dataset was shuffled, filtered or split.
"""

import glob
import hashlib
import json
import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from hf_pack import __version__
from hf_pack.data.files.formats import (
    Record,
    Records,
    TextFile,
    read_conll,
    read_conllu,
    read_fasta,
    read_json,
    read_shards,
    read_text,
)
from hf_pack.data.files.tables import read_table
from hf_pack.data.records import BadExample, Data
from hf_pack.data.shapes import IMAGES, splits_named_by

if TYPE_CHECKING:
    from datasets import Dataset, DatasetDict, IterableDataset
    from transformers import PreTrainedTokenizerBase


READERS: dict[str, Callable[[TextFile], Records]] = {
    **dict.fromkeys(["jsonl", "ndjson", "json"], read_json),
    **dict.fromkeys(["csv", "tsv"], read_table),
    **dict.fromkeys(["txt", "text"], read_text),
    **dict.fromkeys(["fasta", "fa", "faa", "fna"], read_fasta),
    **dict.fromkeys(["conll", "iob", "bio"], read_conll),
    "conllu": read_conllu,
}
FORMATS = (*READERS, "parquet", "bin")
_PICKLES = ("pkl", "pickle", "pt", "pth", "joblib")
_SPREADSHEETS = ("xlsx", "xls", "xlsm", "xlsb", "ods", "numbers")


class MissingSplit(ValueError):
    """The data has splits, but not the one that was asked for."""


def load_examples(
    path_or_hub_name: str | os.PathLike[str],
    *,
    split: str = "train",
    name: str | None = None,
    streaming: bool = False,
    format: str | None = None,
    encoding: str | None = None,
    tokenizer: "PreTrainedTokenizerBase | None" = None,
) -> "Dataset | IterableDataset":
    """Loads a file, a glob, a folder or a hub dataset as a `datasets.Dataset`, or an `IterableDataset` if `streaming`.

    Args:
        split: Which split of a hub dataset, a saved `DatasetDict`, or files that are named as splits.
        name: Which configuration of a hub dataset.
        format: A file extension such as "csv", for files whose own says nothing.
        encoding: For text that is not Unicode.
        tokenizer: Needed for token shards only, which are cut at its EOS.
    """
    import datasets

    from hf_pack.data.files.cache import load_parsed, read_exactly, undecoded

    source = os.path.expanduser(os.fspath(path_or_hub_name))
    if any(Path(source, marker).is_file() for marker in ("state.json", "dataset_dict.json")):
        dataset = _from_rows(
            read_exactly(undecoded(_pick_split(datasets.load_from_disk(source), split, source))), source
        )
    elif not (paths := _find_files(source, split)):
        return _from_rows(undecoded(_load_from_hub(source, name, split=split, streaming=streaming)), source)
    elif (kind := _format_of(paths, format)) == "parquet":
        return _from_files(undecoded(_load_parquet(paths, streaming)), paths, kind)
    elif kind == "bin":
        if tokenizer is None or tokenizer.eos_token_id is None:
            raise ValueError(f"{source} is cut into documents at EOS. Pass a tokenizer that has an EOS token.")
        eos_id = tokenizer.eos_token_id
        dataset = datasets.Dataset(read_shards(paths, eos_id), fingerprint=_fingerprint(paths, eos_id))
    else:
        if streaming:
            options = {"files": tuple(TextFile.open(path, encoding) for path in paths), "kind": kind}
            dataset = datasets.IterableDataset.from_generator(_records, gen_kwargs=options)
        else:
            fingerprint = _fingerprint(paths, kind, encoding)
            dataset = load_parsed(paths, partial(_read, kind), encoding=encoding, fingerprint=fingerprint)
        return _from_files(dataset, paths, kind, encoding=encoding)
    return dataset.to_iterable_dataset() if streaming else dataset


def _from_files(dataset: Data, paths: list[Path], kind: str, *, encoding: str | None = None) -> Data:
    """Notes them where `datasets` notes its own sources, which a shuffled, filtered or mapped dataset keeps."""
    dataset.info.download_checksums = {
        str(path): {"num_bytes": path.stat().st_size, "checksum": None, "format": kind, "encoding": encoding}
        for path in paths
    }
    return dataset


def _from_rows(dataset: Data, name: str) -> Data:
    """For a table that is not read again, and whose rows are told by their numbers."""
    if hasattr(dataset, "info"):
        dataset.info.download_checksums = {name: {"num_bytes": None, "checksum": None, "rows": True}}
    return dataset


def _find_files(source: str, split: str) -> list[Path]:
    """The files meant, in natural order; none if `source` is a hub name."""
    path = Path(source)
    if path.is_file():
        return [path]
    files = _in_folder(path) if path.is_dir() else _data_files(map(Path, glob.glob(source, recursive=True)))
    if path.is_dir():
        _refuse_unread_subfolder(path, files)
    is_local = path.is_dir() or _extension(path) in FORMATS or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source)
    if is_local and not files:
        raise FileNotFoundError(f"No data file matches {source!r}. Check the path.")
    files.sort(key=lambda file: re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(file)))
    return files and _files_of_split(files, split, source)


def _files_of_split(files: list[Path], split: str, source: str) -> list[Path]:
    """Files that all say the same, or nothing, are one dataset, which is also given when `train` is asked for."""
    root = os.path.commonpath([file.absolute().parent for file in files])
    # A subfolder that names a split decides for all its files.
    named = {
        file: next(filter(None, map(splits_named_by, Path(os.path.relpath(file, root)).parts)), []) for file in files
    }
    splits = {file: names[0] if names else "train" for file, names in named.items()}
    wanted = (splits_named_by(split) or [split])[0]
    if not any(named.values()) or (len(set(splits.values())) == 1 and wanted == "train"):
        return files
    if not (chosen := [file for file in files if splits[file] == wanted]):
        raise MissingSplit(f"{source} has the splits {sorted(set(splits.values()))}, not {split!r}. Name one of them.")
    if len(chosen) < len(files) and (any(len(names) != 1 for names in named.values()) or not os.path.isdir(source)):
        other = next(file for file in files if splits[file] != wanted)
        warnings.warn(
            f"{len(files) - len(chosen)} of the files of {source}, such as {other.name}, are named as another split "
            f"than {split!r}, and are left out. To read them too, rename them.",
            stacklevel=3,
        )
    return chosen


def _extension(path: Path) -> str:
    return Path(re.sub(r"\.(gz|zstd?)$", "", path.name.lower())).suffix.lstrip(".")


def _in_folder(folder: Path) -> list[Path]:
    """Its files, and those of subfolders that are named as splits or, as on the Hub, `data`."""
    inner = [path for path in folder.iterdir() if path.is_dir() and not path.name.startswith(".")]
    splits = [path for path in inner if splits_named_by(path.name)]
    files = _data_files(folder.iterdir()) + [file for path in splits for file in _data_files(path.iterdir())]
    return files or (_in_folder(folder / "data") if folder / "data" in inner else [])


def _refuse_unread_subfolder(folder: Path, read: list[Path]) -> None:
    """It may hold more of the data, or another version of it."""
    parents = {folder, *(file.parent for file in read)}
    for name in glob.iglob("**/*.*", root_dir=folder, recursive=True):  # which passes over hidden folders
        if (file := folder / name).parent not in parents and _extension(file) in FORMATS and _data_files([file]):
            raise ValueError(
                f"{folder} has data in its subfolder {Path(name).parent}, such as {file.name}. Say with a glob which "
                f"files are meant: '{folder / '**' / ('*' + file.suffix)}' takes all, and "
                f"'{(read[0] if read else file).with_stem('*')}' those of one folder."
            )


def _data_files(found: Iterable[Path]) -> list[Path]:
    return [file for file in found if file.is_file() and not file.name.startswith((".", "README"))]


def _format_of(paths: list[Path], given: str | None) -> str:
    kinds = sorted({given.lower().lstrip(".")} if given else set(map(_extension, paths)))
    for kind in kinds:
        if kind in _PICKLES:
            raise ValueError(f".{kind} files are pickles, which can run code when loaded. Save the data as JSONL.")
        if kind in _SPREADSHEETS:
            raise ValueError(f'The format {kind!r} of {paths[0]} is not read. Save the sheet as "CSV UTF-8" instead.')
        if kind not in FORMATS:
            raise ValueError(f"The format {kind!r} of {paths[0]} is unknown. Pass one of: {', '.join(FORMATS)}.")
    if len({READERS.get(kind, kind) for kind in kinds}) > 1:
        raise ValueError(f"The files beside {paths[0]} mix the formats {kinds}. Use a glob that picks one.")
    return kinds[0]


def _fingerprint(paths: list[Path], *options: object) -> str:
    stats = zip(paths, map(os.stat, paths), strict=True)
    state = [(str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in stats]
    return hashlib.sha256(repr((__version__, state, options)).encode()).hexdigest()[:32]


def _read(kind: str, file: TextFile) -> Records:
    """An image that is found from the file's folder gets its whole path, which holds wherever the record goes."""
    folder = file.path.absolute().parent

    def located(value: object) -> object:
        if isinstance(value, list):
            return list(map(located, value))
        return str(folder / value) if isinstance(value, str) and os.path.isfile(folder / value) else value

    for line, record in READERS[kind](file):
        yield line, record | {name: located(record[name]) for name in IMAGES if name in record}


def _records(files: tuple[TextFile, ...], kind: str) -> Iterator[Record]:
    for file in files:
        yield from (record for _, record in _read(kind, file))


def _load_parquet(paths: list[Path], streaming: bool) -> Data:
    import pyarrow as pa
    import pyarrow.parquet as pq
    from datasets import load_dataset

    for path in paths:
        try:
            pq.read_schema(path)
        except pa.ArrowException as error:
            raise ValueError(f"{path} is not a readable Parquet file: {error}") from None
    files = [glob.escape(str(path)) for path in paths]
    return load_dataset("parquet", data_files=files, split="train", streaming=streaming)


def _load_from_hub(source: str, name: str | None, *, split: str, streaming: bool) -> Data:
    from datasets import load_dataset

    try:
        return load_dataset(source, name, split=split, streaming=streaming)
    except Exception as error:  # the hub's client has many kinds of failure
        if isinstance(error, ValueError) and re.search(r"(unknown|bad) split", str(error), re.IGNORECASE):
            raise MissingSplit(f"{source}: {error}") from None
        if "/" not in source:
            raise FileNotFoundError(
                f"{source!r} is no local file, and a dataset on the hub is named with its owner. Check the path, or "
                "write the name as in 'stanfordnlp/imdb'."
            ) from error
        if isinstance(error, ValueError):  # it names the configurations that exist
            raise
        raise FileNotFoundError(f"{source!r} is no local file, and loading it from the hub failed: {error}") from error


def _pick_split(dataset: "Dataset | DatasetDict", split: str, source: str) -> "Dataset":
    if not isinstance(dataset, dict):
        return dataset
    if split not in dataset:
        raise MissingSplit(f"{source} has the splits {list(dataset)}, not {split!r}. Name one of them.")
    return dataset[split]


@contextmanager
def naming_lines(dataset: Data) -> Iterator[None]:
    """An error about one of its examples gets that record's file and line, if `load_examples` has read it."""
    try:
        yield
    except BadExample as error:
        sources = getattr(getattr(dataset, "info", None), "download_checksums", None) or {}
        tables = [name for name, source in sources.items() if "rows" in source]
        if tables and getattr(dataset, "_indices", None) is not None:
            error.index, error.place = dataset._indices.column(0)[error.index].as_py(), f"{tables[0]}, counting from 0"
        if sources := {Path(name): source for name, source in sources.items() if "format" in source}:
            with suppress(OSError, ValueError), warnings.catch_warnings(action="ignore"):
                error.index, error.place = _find(_record_at(dataset, error.index), sources) or (error.index, None)
        raise


def _record_at(dataset: Data, index: int) -> Record:
    rows = dataset.with_format(None)
    return rows[index] if hasattr(rows, "__len__") else next(islice(rows, index, None), {})


def _find(record: Record, sources: dict[Path, dict[str, str]]) -> tuple[int, str] | None:
    """The number and the place of the first record like it."""
    places = (place for path, source in sources.items() for place in _places(path, source))
    columns: set[str] = set()
    for number, (place, written) in enumerate(places):
        columns |= written.keys()  # a record that lacks one of them has None there
        if record.keys() >= written.keys() and all(
            _is_same(written.get(name), value) for name, value in record.items() if name in columns or value is None
        ):
            return number, place
    return None


def _places(path: Path, source: dict[str, str]) -> Iterator[tuple[str, Record]]:
    if source["format"] == "parquet":
        from pyarrow.parquet import ParquetFile

        rows = (row for batch in ParquetFile(path).iter_batches(256) for row in batch.to_pylist())
        return ((f"{path}, row {number}", row) for number, row in enumerate(rows, start=1))
    records = _read(source["format"], TextFile.open(path, source["encoding"]))
    return ((f"{path}, line {line}", record) for line, record in records)


def _is_same(written: object, loaded: object) -> bool:
    """A number among texts is loaded as text, and NaN does not equal itself."""
    return written == loaded or json.dumps(written, default=str) in (loaded, json.dumps(loaded, default=str))
