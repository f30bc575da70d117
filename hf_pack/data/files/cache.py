"""Arrow column types for records whose keys and types vary from one to the next.

JOINED Text files parsed once into an Arrow file in the cache of `datasets`, which every later run and rank maps.
"""

import json
import marshal
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
from datasets import Dataset, config
from filelock import FileLock

from hf_pack.data.exact import read_exactly
from hf_pack.data.files.formats import Record, Records, TextFile
from hf_pack.data.records import in_batches

Kinds = dict[str, tuple[bool, str]]

NUMERIC_COLUMNS = (
    "label",
    "labels",
    "score",
    "weight",
)  # where 1 among fractions is 1.0; elsewhere it may be an answer
MAX_MISSING_KEYS = 256  # beyond twice those of an average record
_SCALARS = {str: "string", bool: "bool", int: "int64", float: "float64"}


def infer_kinds(records: Iterable[dict[str, Any]], path: Path) -> Kinds:
    """Per column: whether it holds lists, and the type of its values ("json" for objects and mixtures)."""
    seen: dict[str, set[tuple[bool, type]]] = {}
    keys = 0
    for number, record in enumerate(records, start=1):
        if len(seen) > MAX_MISSING_KEYS + 2 * (keys := keys + len(record)) / number:
            raise ValueError(
                f"The records of {path} have {len(seen):,} different keys so far, such as {next(reversed(seen))!r}, "
                "and each would be a column. Put the keys that vary inside one object, such as 'meta'."
            )
        for name, value in record.items():
            kinds = seen.setdefault(name, set())
            if isinstance(value, list) and value and type(value[0]) is int and _too_large(value):
                kinds.add((True, object))
            elif isinstance(value, list):
                kinds.update((True, kind) for kind in set(map(type, value)) or [type(None)])
            elif value is not None:
                kinds.add((False, str if type(value) is int and abs(value) >= 2**63 else type(value)))
    return {name: _common_kind(name, kinds) for name, kinds in seen.items()}


def _too_large(values: list[Any]) -> bool:
    return set(map(type, values)) == {int} and max(max(values), -min(values)) >= 2**63


def _common_kind(column: str, kinds: set[tuple[bool, type]]) -> tuple[bool, str]:
    listed, types = {is_list for is_list, _ in kinds}, {kind for _, kind in kinds} - {type(None)}
    if len(listed) > 1 or not types <= set(_SCALARS):
        return False, "json"
    if types == {int, float} and listed == {False} and column not in NUMERIC_COLUMNS:
        return False, "json"
    name = "float64" if types == {int, float} else _SCALARS[types.pop()] if len(types) == 1 else "string"
    return listed == {True}, name


def features_of(kinds: Kinds) -> Any:
    from datasets import Features, Json, List, Value

    def feature(is_list: bool, kind: str) -> Any:
        return Json() if kind == "json" else List(Value(kind)) if is_list else Value(kind)

    return Features({name: feature(*kind) for name, kind in kinds.items()})


def storage_schema(kinds: Kinds) -> pa.Schema:
    def storage(is_list: bool, kind: str) -> pa.DataType:
        item = pa.type_for_alias("string" if kind == "json" else kind)
        return pa.list_(item) if is_list else item

    return pa.schema({name: storage(*kind) for name, kind in kinds.items()})


def table_of(records: list[dict[str, Any]], kinds: Kinds) -> pa.Table:
    """With every column, and with a number among strings written as it was in the file."""

    def as_text(value: Any) -> Any:
        return value if value is None or isinstance(value, str) else json.dumps(value)

    def stored(value: Any, is_list: bool, kind: str) -> Any:
        if value is None or kind not in ("json", "string"):
            return value
        return json.dumps(value) if kind == "json" else list(map(as_text, value)) if is_list else as_text(value)

    columns = {name: [stored(record.get(name), *kind) for record in records] for name, kind in kinds.items()}
    return pa.table(columns, storage_schema(kinds))


FORMAT_VERSION = 1
RECORDS_AT_A_TIME = 1000
CHARACTERS_AT_A_TIME = 2**24
Reader = Callable[[TextFile], Records]


def load_parsed(paths: list[Path], encoding: str | None, read: Reader, fingerprint: str) -> Dataset:
    """What parsing warned of is said again each time."""
    stem = Path(config.HF_DATASETS_CACHE, f"hf_pack-v{FORMAT_VERSION}", fingerprint)
    stem.mkdir(parents=True, exist_ok=True)
    rows, said = stem / "records.arrow", stem / "warnings.json"
    with FileLock(stem / "lock"):
        if not (rows.is_file() and said.is_file()):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", UserWarning)
                _parse([TextFile.open(path, encoding) for path in paths], read, unfinished := stem / "unfinished")
            said.write_text(json.dumps(list({str(own.message): None for own in caught if own.category is UserWarning})))
            unfinished.replace(rows)
        for message in json.loads(said.read_text()):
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

        if not (kinds := infer_kinds(spilled(), files[0].path)):
            raise ValueError(f"{files[0].path} holds no records.")
        spill.seek(0)
        return _write(kinds, (table_of(marshal.loads(spill.read(size)), kinds) for size in sizes), target)


def _write(kinds: Kinds, tables: Iterable[pa.Table], target: Path) -> None:
    schema: Any = features_of(kinds).arrow_schema
    with pa.OSFile(str(target), "wb") as sink, pa.ipc.new_stream(sink, schema) as writer:
        for table in tables:
            writer.write_table(table.cast(schema), max_chunksize=RECORDS_AT_A_TIME)
