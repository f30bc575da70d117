"""Records in `datasets`, with their values as they were written. It is imported only where that library is in use.

Text files are parsed once into an Arrow file in its cache, which every later run and rank maps. Keys and types may vary
from one record to the next. A column of objects, or of several types, is stored as JSON text.
"""

import copy
import json
import marshal
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from inspect import iscoroutinefunction
from pathlib import Path
from typing import Any

import pyarrow as pa
from datasets import Dataset, Features, Image, IterableDataset, Json, List, Value, config
from datasets.arrow_dataset import update_metadata_with_features
from filelock import FileLock

from hf_pack.data.files.formats import Records, TextFile
from hf_pack.data.records import Record, in_batches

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


def read_exactly(dataset: Dataset | IterableDataset) -> Dataset | IterableDataset:
    """The same rows, sized or streamed, with every JSON feature decoded exactly."""
    if not any(isinstance(feature, Json) for feature in _parts(dataset.features)):
        return dataset
    exact = copy.copy(dataset)
    if type(exact) is Dataset:
        exact.__class__ = ExactDataset
    exact._info = dataset.info.copy()
    for feature in _parts(exact._info.features):
        if type(feature) is Json:
            feature.__class__ = ExactJson
    return exact


def undecoded(dataset: Dataset | IterableDataset) -> Dataset | IterableDataset:
    """The same rows, with each image as its path or its bytes."""
    if not any(isinstance(feature, Image) and feature.decode for feature in _parts(getattr(dataset, "features", None))):
        return dataset
    plain = copy.copy(dataset)
    plain._info = dataset.info.copy()
    for feature in _parts(plain._info.features):
        if isinstance(feature, Image):
            feature.decode = False
    if isinstance(plain, Dataset):
        plain._data = update_metadata_with_features(plain._data, plain._info.features)
    return plain


class ExactJson(Json):
    """The stock feature reads 0.3 as 0.30000000000000004. This one is saved as the stock one, and equals it."""

    def decode_example(self, example_data: str | None, token_per_repo_id: object = None) -> object:
        if not self.decode:
            return super().decode_example(example_data, token_per_repo_id)
        return None if example_data is None else json.loads(example_data, strict=False)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Json) and (self.decode, self.id) == (other.decode, other.id)

    def __repr__(self) -> str:
        return repr(Json(self.decode))


class ExactDataset(Dataset):
    """These methods of the stock class pass over the feature, and read or write JSON with ten digits."""

    def to_list(self) -> list[Record]:
        return list(self.with_format(None))

    def to_dict(self, batch_size: int | None = None, batched: bool = False) -> Record | Iterator[Record]:
        rows = self.with_format(None)
        return rows.iter(batch_size or 1000) if batched else rows[:]

    def map(self, function: Callable[..., object] | None = None, *args: Any, **options: Any) -> Dataset:
        features = options.get("features") or self.features
        columns = [name for name, feature in features.items() if isinstance(feature, Json)]
        removed = [removed] if isinstance(removed := options.get("remove_columns") or [], str) else removed
        if function and columns and not args and not iscoroutinefunction(function):
            function = partial(_with_json_texts, function, columns, removed, options.get("batched", False))
        return read_exactly(super().map(function, *args, **options))

    def select(self, *args: Any, **options: Any) -> Dataset:
        """Shuffling, sorting and splitting all end here."""
        return read_exactly(super().select(*args, **options))

    def add_column(self, *args: Any, **options: Any) -> Dataset:
        return read_exactly(super().add_column(*args, **options))


def _with_json_texts(
    function: Callable[..., object], columns: list[str], removed: list[str], batched: bool, /, *args: Any, **kwargs: Any
) -> object:
    """`datasets` stores a text that is JSON already as it is."""

    def text(value: object) -> object:
        is_parsed = isinstance(value, dict | list | float)
        return json.dumps(value, default=lambda array: array.tolist()) if is_parsed else value

    if not isinstance(result := function(*args, **kwargs), Mapping):
        return result
    row = next((given for given in args[:1] if isinstance(given, Mapping)), {})  # it may have been edited in place
    for name in columns:
        holder: Any = result if name in result else {} if name in removed else row
        if name in holder:
            holder[name] = list(map(text, holder[name])) if batched else text(holder[name])
    return result


def padded_columns(features: Features | None) -> tuple[str, ...]:
    """Those that hold structs. Arrow gives all objects in one place the same keys, and fills the gaps with nulls."""

    def pads(feature: object) -> bool:
        parts = list(_parts(feature))
        return any(isinstance(part, dict) for part in parts) and not any(isinstance(part, Json) for part in parts)

    return tuple(name for name, feature in (features or {}).items() if pads(feature))


def _parts(feature: object) -> Iterator[object]:
    yield feature
    inner = feature.values() if isinstance(feature, dict) else feature if isinstance(feature, list) else ()
    for part in (*inner, *filter(None, [getattr(feature, "feature", None)])):
        yield from _parts(part)
