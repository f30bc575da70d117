"""Where a record stands in the user's files.

It is found by its contents, by reading them again. That costs nothing until an error has to name it, and holds however
the dataset was shuffled, filtered or split.
"""

import json
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any

from hf_pack.data.errors import BadExample
from hf_pack.data.files.files import READERS
from hf_pack.data.files.textfile import TextFile


@contextmanager
def naming_lines(dataset: Any) -> Iterator[None]:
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


def _record_at(dataset: Any, index: int) -> Mapping[str, Any]:
    rows = dataset.with_format(None)
    return rows[index] if hasattr(rows, "__len__") else next(islice(rows, index, None), {})


def _find(record: Mapping[str, Any], sources: dict[Path, Any]) -> tuple[int, str] | None:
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


def _places(path: Path, source: Mapping[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    if source["format"] == "parquet":
        from pyarrow.parquet import ParquetFile

        rows = (row for batch in ParquetFile(path).iter_batches(256) for row in batch.to_pylist())
        return ((f"{path}, row {number}", row) for number, row in enumerate(rows, start=1))
    records = READERS[source["format"]](TextFile.open(path, source["encoding"]))
    return ((f"{path}, line {line}", record) for line, record in records)


def _is_same(written: Any, loaded: Any) -> bool:
    """A number among texts is loaded as text, and NaN does not equal itself."""
    return written == loaded or json.dumps(written, default=str) in (loaded, json.dumps(loaded, default=str))
