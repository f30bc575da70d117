"""Values that pass through `datasets` and come back as they were written. It is imported only where that is in use."""

import copy
import json
from typing import Any

from datasets import Json


class ExactJson(Json):
    """The stock feature reads 0.3 as 0.30000000000000004. This one is saved as the stock one, and equals it."""

    def decode_example(self, example_data: str | None, token_per_repo_id: Any = None) -> Any:
        if not self.decode:
            return super().decode_example(example_data, token_per_repo_id)
        return None if example_data is None else json.loads(example_data, strict=False)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Json) and (self.decode, self.id) == (other.decode, other.id)

    def __repr__(self) -> str:
        return repr(Json(self.decode))


def read_exactly(dataset: Any) -> Any:
    """The same rows, sized or streamed, with every JSON feature decoded exactly."""
    if not any(type(feature) is Json for feature in _parts(dataset.features)):
        return dataset
    exact = copy.copy(dataset)
    exact._info = dataset.info.copy()
    for feature in _parts(exact._info.features):
        if type(feature) is Json:
            feature.__class__ = ExactJson
    return exact


def padded_columns(features: Any) -> tuple[str, ...]:
    """Those that hold structs. Arrow gives all objects in one place the same keys, and fills the gaps with nulls."""

    def pads(feature: Any) -> bool:
        parts = list(_parts(feature))
        return any(isinstance(part, dict) for part in parts) and not any(isinstance(part, Json) for part in parts)

    return tuple(name for name, feature in (features or {}).items() if pads(feature))


def _parts(feature: Any) -> Any:
    yield feature
    inner = feature.values() if isinstance(feature, dict) else feature if isinstance(feature, list) else ()
    for part in (*inner, *filter(None, [getattr(feature, "feature", None)])):
        yield from _parts(part)
