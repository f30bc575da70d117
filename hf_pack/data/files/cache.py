"""Text files parsed once into an Arrow file in the cache of `datasets`, which every later run and rank maps.

Keys and types may vary from one record to the next. A column of objects, or of several types, is stored as JSON text.
"""

import json
import marshal
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import pyarrow as pa
from datasets import Dataset, Features, Json, List, Value, config
from filelock import FileLock

from hf_pack.data.exact import read_exactly
from hf_pack.data.files.formats import Record, Records, TextFile
from hf_pack.data.records import in_batches

FORMAT_VERSION = 1
RECORDS_AT_A_TIME = 1000
CHARACTERS_AT_A_TIME = 2**24
MAX_MISSING_KEYS = 256  # beyond twice those of an average record
NUMERIC_COLUMNS = ("label", "labels", "score", "weight")  # here 1 among fractions is 1.0; elsewhere it may be an answer
_SCALARS = {str: "string", bool: "bool", int: "int64", float: "float64"}

Reader = Callable[[TextFile], Records]
Kinds = set[tuple[bool, type]]  # of a column's values: whether they stand in a list, and their type


def load_parsed(paths: list[Path], read: Reader, *, encoding: str | None, fingerprint: str) -> Dataset:
    """What parsing warned of is said again each time."""
    folder = Path(config.HF_DATASETS_CACHE, f"hf_pack-v{FORMAT_VERSION}", fingerprint)
    folder.mkdir(parents=True, exist_ok=True)
    rows, warned = folder / "records.arrow", folder / "warnings.json"
    with FileLock(folder / "lock"):
        if not (rows.is_file() and warned.is_file()):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", UserWarning)
                _parse([TextFile.open(path, encoding) for path in paths], read, unfinished := folder / "unfinished")
            messages = (str(warning.message) for warning in caught if warning.category is UserWarning)
            warned.write_text(json.dumps(list(dict.fromkeys(messages))))
            unfinished.replace(rows)
        for message in json.loads(warned.read_text()):
            warnings.warn(message, stacklevel=3)
    return read_exactly(Dataset.from_file(str(rows)))


def _parse(files: list[TextFile], read: Reader, target: Path) -> None:
    records = (record for file in files for _, record in read(file))
    with tempfile.TemporaryFile(dir=target.parent) as spill:  # a column's type is known only at the end
        sizes = []

        def spilled() -> Iterator[Record]:
            for batch in in_batches(records, RECORDS_AT_A_TIME, CHARACTERS_AT_A_TIME):
                sizes.append(spill.write(marshal.dumps(batch)))
                yield from batch

        if not (features := _infer_features(spilled(), files[0].path)):
            raise ValueError(f"{files[0].path} holds no records.")
        spill.seek(0)
        schema = features.arrow_schema
        with pa.OSFile(str(target), "wb") as sink, pa.ipc.new_stream(sink, schema) as writer:
            for batch in (marshal.loads(spill.read(size)) for size in sizes):
                columns = {name: _column(batch, name, feature) for name, feature in features.items()}
                writer.write_table(pa.table(columns, schema))


def _infer_features(records: Iterable[Record], path: Path) -> Features:
    seen: dict[str, Kinds] = {}
    keys = 0
    for number, record in enumerate(records, start=1):
        keys += len(record)
        if len(seen) > MAX_MISSING_KEYS + 2 * keys / number:
            raise ValueError(
                f"The records of {path} have {len(seen):,} different keys so far, such as {next(reversed(seen))!r}, "
                "and each would be a column. Put the keys that vary inside one object, such as 'meta'."
            )
        for name, value in record.items():
            kinds = seen.setdefault(name, set())
            if isinstance(value, list):
                types = set(map(type, value)) or {type(None)}
                too_large = types == {int} and max(max(value), -min(value)) >= 2**63
                kinds.update((True, object if too_large else kind) for kind in types)
            elif value is not None:
                kinds.add((False, str if type(value) is int and abs(value) >= 2**63 else type(value)))
    return Features({name: _feature(name, kinds) for name, kinds in seen.items()})


def _feature(column: str, kinds: Kinds) -> Json | List | Value:
    listed = {is_list for is_list, _ in kinds}
    types = {kind for _, kind in kinds} - {type(None)}
    if len(listed) > 1 or not types <= set(_SCALARS):
        return Json()
    if types == {int, float} and listed == {False} and column not in NUMERIC_COLUMNS:
        return Json()
    value = Value("float64" if types == {int, float} else _SCALARS[types.pop()] if len(types) == 1 else "string")
    return List(value) if listed == {True} else value


def _column(records: list[Record], name: str, feature: Json | List | Value) -> list[object]:
    values = [record.get(name) for record in records]
    if isinstance(feature, Json):
        return [None if value is None else json.dumps(value) for value in values]
    return list(map(_as_text, values)) if feature in (Value("string"), List(Value("string"))) else values


def _as_text(value: object) -> object:
    """A number among strings is written as it was in the file."""
    if isinstance(value, list):
        return list(map(_as_text, value))
    return value if value is None or isinstance(value, str) else json.dumps(value)
