"""Arrow column types for records whose keys and types vary from one to the next."""

import json
from collections.abc import Iterable
from typing import Any

_SCALARS = {str: "string", bool: "bool", int: "int64", float: "float64"}


def infer_kinds(records: Iterable[dict[str, Any]]) -> dict[str, tuple[bool, str]]:
    """Per column: whether it holds lists, and the type of its values ("json" for objects and mixtures)."""
    seen: dict[str, set[tuple[bool, type]]] = {}
    for record in records:
        for name, value in record.items():
            kinds = seen.setdefault(name, set())
            if isinstance(value, list):
                kinds.update((True, kind) for kind in set(map(type, value)) or [type(None)])
            elif value is not None:
                kinds.add((False, str if type(value) is int and abs(value) >= 2**63 else type(value)))
    return {name: _common_kind(kinds) for name, kinds in seen.items()}


def _common_kind(kinds: set[tuple[bool, type]]) -> tuple[bool, str]:
    listed, types = {is_list for is_list, _ in kinds}, {kind for _, kind in kinds} - {type(None)}
    if len(listed) > 1 or not types <= set(_SCALARS):
        return False, "json"
    name = "float64" if types == {int, float} else _SCALARS[types.pop()] if len(types) == 1 else "string"
    return listed == {True}, name


def features_of(kinds: dict[str, tuple[bool, str]]) -> Any:
    from datasets import Features, Json, List, Value

    def feature(is_list: bool, kind: str) -> Any:
        return Json() if kind == "json" else List(Value(kind)) if is_list else Value(kind)

    return Features({name: feature(*kind) for name, kind in kinds.items()})


def conform(record: dict[str, Any], kinds: dict[str, tuple[bool, str]]) -> dict[str, Any]:
    """`record` with every column, and with a number among strings written as it was in the file."""

    def as_text(value: Any) -> Any:
        return value if value is None or isinstance(value, str) else json.dumps(value)

    row = {}
    for name, (is_list, kind) in kinds.items():
        value = record.get(name)
        if value is not None and kind == "json":
            value = json.dumps(value)
        elif value is not None and kind == "string":
            value = [as_text(item) for item in value] if is_list else as_text(value)
        row[name] = value
    return row
