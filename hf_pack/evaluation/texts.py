"""Generated texts beside their references: as strings, as metrics, and as the arrays that `compute_metrics` takes.

JOINED Per-example losses and predictions as a file.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from transformers import EvalPrediction, GenerationConfig

from hf_pack.core.example import IGNORE
from hf_pack.data.files.export import TEXT_FORMATS, replacing, write_rows
from hf_pack.evaluation.generation import Prompt
from hf_pack.evaluation.results import Result

EXACT_MATCH = "exact_match"


def reads_text(module: Any) -> bool:
    """Of an `evaluate` module, as for ROUGE or BLEU."""
    return any(getattr(own.get("predictions"), "dtype", None) == "string" for own in _features(module))


def _features(module: Any) -> list[Any]:
    features = getattr(module, "features", None) or []
    return features if isinstance(features, list) else [features]


@dataclass
class Texts:
    prompts: list[Prompt]
    generated: list[np.ndarray]
    config: GenerationConfig
    tokenizer: Any
    has_decoder: bool

    def text(self, at: int) -> str:
        return self._decoded(self.generated[at][self.has_decoder :])

    def reference(self, at: int) -> str | None:
        return None if (answer := self.prompts[at].answer) is None else self._decoded(answer)

    def metrics(self, modules: Sequence[tuple[Any, dict[str, Any]]]) -> dict[str, Any]:
        pairs = [
            (self.text(at), answer) for at in range(len(self.prompts)) if (answer := self.reference(at)) is not None
        ]
        if not pairs:
            return {}
        texts, references = ([own.strip() for own in side] for side in zip(*pairs, strict=True))
        values = {EXACT_MATCH: float(np.mean([text == wanted for text, wanted in zip(texts, references, strict=True)]))}
        values["generated_tokens"] = float(np.mean([len(own) - self.has_decoder for own in self.generated]))
        for module, options in modules:
            single = any(getattr(own.get("references"), "dtype", None) == "string" for own in _features(module))
            given = references if single else [[own] for own in references]
            scores = module.compute(predictions=texts, references=given, **options) or {}
            values |= {f"{module.name}_{name}" if name == "score" else name: value for name, value in scores.items()}
        return values

    def prediction(self, with_inputs: bool) -> EvalPrediction:
        """Padded as by `Seq2SeqTrainer`: texts with the pad token, and labels with -100."""
        answers = [own.answer for own in self.prompts]
        labelled = any(own is not None for own in answers)
        return EvalPrediction(
            _padded(self.generated, self.config.pad_token_id),
            _padded([() if own is None else own for own in answers], IGNORE) if labelled else None,
            _padded([own.ids for own in self.prompts], IGNORE) if with_inputs else None,
        )

    def _decoded(self, ids: np.ndarray) -> str:
        """Without the stop token. Without a tokenizer, the ids stand for the text."""
        kept = ids[: len(ids) - bool(len(ids) and ids[-1] in (self.config.eos_token_id or ()))].tolist()
        return (
            " ".join(map(str, kept))
            if self.tokenizer is None
            else self.tokenizer.decode(kept, skip_special_tokens=True)
        )


def _padded(rows: Sequence[Any], value: int) -> np.ndarray:
    padded = np.full((len(rows), max(map(len, rows))), value)
    for at, row in enumerate(rows):
        padded[at, : len(row)] = row
    return padded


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
