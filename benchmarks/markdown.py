"""Stored results in, Markdown tables out."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from benchmarks.harness import RESULTS


def stored(name: str) -> Any:
    return json.loads((RESULTS / f"{name}.json").read_text())


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """A short row, such as that of a run that failed, is filled up with empty cells."""
    lines = [header, ["---"] * len(header), *([*row, *[""] * (len(header) - len(row))] for row in rows)]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)
