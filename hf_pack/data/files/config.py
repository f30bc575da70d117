"""A config file's keys and values. A value stays the text that was written, as on the command line.

Only inside an object, which is handed to a library as it is, do numbers and truth values mean what YAML says.
"""

import json
import re
from collections import Counter
from pathlib import Path
from typing import Any

import yaml

MAX_BYTES = 2**17
MAX_NESTING = 32
MAX_VALUES = 2**16  # with every alias written out
_TOO_DEEP = f"it is nested more than {MAX_NESTING} levels deep"


class _Loader(yaml.SafeLoader):
    """YAML 1.1 would read `1e-4` as text."""


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), "-+0123456789")


def read_config(path: Path) -> dict[str, Any]:
    """Each value is None, a text, a list of texts or an object."""
    with path.open("rb") as file:
        if len(content := file.read(MAX_BYTES + 1)) > MAX_BYTES:
            raise ValueError(f"{path} is over {MAX_BYTES:,} bytes, too large for a config. Data goes to --dataset.")
    try:
        pairs = _json_pairs(content) if path.suffix.lower() == ".json" else _yaml_pairs(content)
    except (ValueError, TypeError, yaml.YAMLError, RecursionError) as error:
        raise ValueError(
            f"{path} cannot be read: {_TOO_DEEP if isinstance(error, RecursionError) else error}"
        ) from None
    if pairs is None:
        raise ValueError(f"{path} must hold flags and their values, as in `learning_rate: 0.0001`.")
    pairs = [(key.strip().replace("-", "_"), value) for key, value in pairs]
    if twice := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
        raise ValueError(f"{path} sets {twice[0][:80]!r} twice. Keep one.")
    return dict(pairs)


def _json_pairs(content: bytes) -> list[tuple[str, Any]] | None:
    def text(value: Any) -> Any:
        return (
            list(map(text, value))
            if isinstance(value, list)
            else json.dumps(value)
            if isinstance(value, bool)
            else value
        )

    if not isinstance(values := json.loads(content), dict):
        return None
    _check_size(
        [values], lambda value: value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    )
    written = json.loads(content, parse_int=str, parse_float=str, parse_constant=str, object_pairs_hook=tuple)
    return [(key, values[key] if isinstance(value, tuple) else text(value)) for key, value in written]


def _yaml_pairs(content: bytes) -> list[tuple[str, Any]] | None:
    def value_of(node: yaml.Node, in_list: bool = False) -> Any:
        if isinstance(node, yaml.MappingNode):
            return loader.construct_object(node, deep=True)
        if isinstance(node, yaml.SequenceNode):
            return [value_of(item, in_list=True) for item in node.value]
        return None if node.tag.endswith(":null") and not in_list else node.value

    def children(node: yaml.Node) -> list[yaml.Node]:
        if isinstance(node, yaml.MappingNode):
            return [part for pair in node.value for part in pair]
        return node.value if isinstance(node, yaml.SequenceNode) else []

    loader = _Loader(content)
    if not isinstance(root := loader.get_single_node(), yaml.MappingNode):
        return None
    _check_size([root], children)
    keys = {str(key.value) for key, _ in root.value}
    given = [pair for pair in root.value if pair[0].value != "<<"]
    loader.flatten_mapping(root)
    merged = {str(key.value): value for key, value in root.value if str(key.value) not in keys}
    return [(key, value_of(node)) for key, node in (*merged.items(), *((str(key.value), node) for key, node in given))]


def _check_size(level: list[Any], children: Any) -> None:
    total = 0
    for _ in range(MAX_NESTING):
        if (total := total + sum(len(children(node)) for node in level)) > MAX_VALUES:
            raise ValueError(f"with its aliases written out, it has over {MAX_VALUES:,} values.")
        if not (level := [child for node in level for child in children(node)]):
            return
    raise ValueError(f"{_TOO_DEEP}, or holds itself.")
