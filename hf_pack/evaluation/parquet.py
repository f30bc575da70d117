"""Per-example losses and predictions as a Parquet file."""

import os
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from hf_pack.evaluation.results import Result
from hf_pack.evaluation.texts import Texts

FORMAT_VERSION = 1  # columns after the first five may be added without a new one
ROWS_AT_A_TIME = 1024


def write_predictions(
    results: Iterator[Result], path: Path, whole_example: bool, with_metrics: bool, texts: Texts | None
) -> None:
    """The file appears under its name only when it is complete."""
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

    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        with pq.ParquetWriter(partial, schema) as writer:
            while chunk := list(islice(results, ROWS_AT_A_TIME)):
                rows = [
                    (
                        row.index,
                        row.mean_loss,
                        round(row.count),
                        flat(row.predicted),
                        flat(row.expected),
                        *map(row.mean_metrics.get, names),
                        *((texts.text(row.index), texts.reference(row.index)) if texts else ()),
                    )
                    for row in chunk
                ]
                writer.write_table(pa.table([list(column) for column in zip(*rows, strict=True)], schema=schema))
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)
