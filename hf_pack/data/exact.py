"""Values that pass through `datasets` and come back as they were written. It is imported only where that is in use."""

import copy
import json
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from inspect import iscoroutinefunction
from typing import Any

from datasets import Dataset, Features, IterableDataset, Json

from hf_pack.data.records import Record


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
