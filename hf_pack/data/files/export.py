"""Rows written in the format that a file's name says. The file appears under that name only when it is complete."""

import csv
import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, count
from pathlib import Path

from hf_pack.core.text import in_a_spreadsheet
from hf_pack.data.files import READERS, load_examples
from hf_pack.data.files.formats import Record, TextFile, read_json
from hf_pack.data.files.tables import read_cells, read_table
from hf_pack.data.shapes import normal_name

TEXT_FORMATS = (".csv", ".tsv", ".jsonl", ".ndjson", ".json")


def write_rows(rows: Iterable[Record], path: Path, make_room: Callable[[list[Path]], None] = lambda _: None) -> None:
    """The first row has all the columns. A table gets the byte-order mark that Excel needs, and no formulas."""
    if (kind := path.suffix.lower()) not in TEXT_FORMATS:
        raise ValueError(f"{path} names no text format. End it in one of {', '.join(TEXT_FORMATS)}.")
    is_table = kind in (".csv", ".tsv")
    with (
        replacing(path, make_room) as partial,
        partial.open("w", newline="", encoding="utf-8-sig" if is_table else "utf-8") as file,
    ):
        if is_table:
            writer = csv.writer(file, delimiter="," if kind == ".csv" else "\t")
            for number, row in enumerate(rows):
                if number == 0:
                    writer.writerow(map(_cell, row))
                writer.writerow(map(_cell, row.values()))
        elif kind == ".json":
            file.write("[")
            file.writelines(("," if number else "") + f"\n{_json(row)}" for number, row in enumerate(rows))
            file.write("\n]\n")
        else:
            file.writelines(f"{_json(row)}\n" for row in rows)


@contextmanager
def replacing(path: Path, make_room: Callable[[list[Path]], None] = lambda _: None) -> Iterator[Path]:
    """The file to write in its place."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        yield partial
        make_room([path] if path.exists() else [])
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def rows_as_written(source: str) -> Iterator[Record]:
    """Those of `load_examples`, under their own headings, and with a table's cells as text."""
    dataset = load_examples(source)
    files = {Path(name): file for name, file in (dataset.info.download_checksums or {}).items() if "format" in file}
    read = next((READERS.get(file["format"]) for file in files.values()), None)
    if read not in (read_table, read_json):
        return iter(dataset)
    opened = [TextFile.open(path, file["encoding"]) for path, file in files.items()]

    def written() -> Iterator[Record]:
        readers = (read_cells(file) if read is read_table else read_json(file, as_written=True) for file in opened)
        return (record for _, record in chain.from_iterable(readers))

    empty = dict.fromkeys(name for record in written() for name in record)
    return (empty | record for record in written())


def with_column(rows: Iterable[Record], name: str, values: Sequence[object]) -> Iterator[Record]:
    """If the rows have that name already, the new column is `name_2`."""
    for row, value in zip(rows, values, strict=True):
        taken = set(map(normal_name, row))
        names = chain([name], (f"{name}_{number}" for number in count(2)))
        yield {**row, next(free for free in names if free not in taken): value}


def _cell(value: object) -> str:
    return "" if value is None else in_a_spreadsheet(value) if isinstance(value, str) else _json(value)


def _json(value: object) -> str:
    return json.dumps(
        value, ensure_ascii=False, default=lambda other: other.tolist() if hasattr(other, "tolist") else str(other)
    )
