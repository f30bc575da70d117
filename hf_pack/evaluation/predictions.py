"""Per-example losses and predictions as a file."""

from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from hf_pack.data.files.export import TEXT_FORMATS, replacing, write_rows
from hf_pack.evaluation.results import Result
from hf_pack.evaluation.texts import Texts

FORMAT_VERSION = 1  # columns after the first five may be added without a new one
ROWS_AT_A_TIME = 1024


def write_predictions(
    results: Iterator[Result], path: Path, whole_example: bool, with_metrics: bool, texts: Texts | None
) -> None:
    values = pa.list_(pa.float32() if whole_example else pa.int64())
    head = list(islice(results, 1))
    names, results = list(head[0].mean_metrics) if head and with_metrics else [], chain(head, results)
    schema = pa.schema(
        {"index": pa.int64(), "loss": pa.float64(), "targets": pa.int64(), "predictions": values, "labels": values}
        | dict.fromkeys(names, pa.float64())
        | dict.fromkeys(("text", "reference") if texts else (), pa.string()),
        metadata={"hf_pack.predictions.version": str(FORMAT_VERSION)},
    )

    def flat(array: np.ndarray | None) -> np.ndarray | None:
        return None if array is None else array.reshape(-1).astype(np.float32 if whole_example else np.int64)

    def row(result: Result) -> dict[str, Any]:
        text = (texts.text(result.index), texts.reference(result.index)) if texts else ()
        numbers = result.index, result.mean_loss, round(result.count), flat(result.predicted), flat(result.expected)
        return dict(zip(schema.names, (*numbers, *map(result.mean_metrics.get, names), *text), strict=True))

    if path.suffix.lower() in TEXT_FORMATS:
        return write_rows(map(row, results), path)
    with replacing(path) as partial, pq.ParquetWriter(partial, schema) as writer:
        while chunk := list(map(row, islice(results, ROWS_AT_A_TIME))):
            writer.write_table(pa.Table.from_pylist(chunk, schema))
    return None


def refuse_other_formats(path: Path) -> None:
    if path.suffix.lower() not in ("", ".parquet", ".pq", *TEXT_FORMATS):
        raise ValueError(
            f"Predictions are not written as {path.suffix}. End the name in .parquet or {', '.join(TEXT_FORMATS)}."
        )
