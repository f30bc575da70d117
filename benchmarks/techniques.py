"""One technique after another on one pack. They take turns in one process, so that small gains can be told."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.pace import Pace
from benchmarks.workloads import MAX_LENGTH, WORKLOADS, count_tokens, load_model, tokenise, twin
from hf_pack import DataCollatorForPacking, fused
from hf_pack.attention import portable
from hf_pack.core.text import GIB
from hf_pack.model import fusing
from hf_pack.training.counting import allocator_peak

ROUNDS = 7
BASE, CHUNKED = "attention per example", "+ chunked head"
SWITCHES_OFF: dict[str, Any] = {
    "+ grouped attention calls": mock.patch.dict(portable.CALL_COST, cpu=-1),
    "+ folded LoRA": mock.patch.object(fusing, "_adapter", lambda layer: None),
    "+ fused gated MLP": mock.patch.dict(fusing.ACTIVATIONS, clear=True),
    "+ fused norms": mock.patch.object(fusing, "_norm_forward", lambda forward, norm, x: forward(x)),
    "+ oneDNN where it is faster": mock.patch.object(fused, "has_onednn_gain", lambda: False),
}
TECHNIQUES = [BASE, CHUNKED, *SWITCHES_OFF]


def measure(folder: Path) -> dict[str, Any]:
    pace = Pace(0.5)
    result = pace.run("benchmarks.techniques:take_turns", data=str(folder / WORKLOADS["dolly"].file))
    for row in result["rows"].values():
        row["runs"] = [pace.figures(result["tokens"], span) for span in row.pop("spans")]
    return result


def take_turns(data: str) -> dict[str, Any]:
    examples: list[dict[str, Any]] = []
    for example in tokenise("dolly", data):
        if count_tokens([*examples, example]) <= MAX_LENGTH:
            examples.append(example)
    loaded = load_model(WORKLOADS["dolly"]).train()
    # A model's rewiring is worked out once, so each technique gets modules of its own around the same weights.
    models = {name: twin(loaded) for name in TECHNIQUES}
    batches = {name: DataCollatorForPacking(model=model)(examples) for name, model in models.items()}

    def run(technique: str) -> None:
        model, batch = models[technique], batches[technique]
        with _up_to(technique):
            if technique != BASE:
                return model(**batch).loss.backward()
            logits = model(**{name: value for name, value in batch.items() if name != "labels"}).logits
            return torch.nn.functional.cross_entropy(logits[0, :-1], batch["labels"][0, 1:]).backward()

    spans: dict[str, list[tuple[float, float]]] = {name: [] for name in TECHNIQUES}
    for name in TECHNIQUES:  # warm-up and verification
        run(name)
    for number in range(ROUNDS):
        for name in TECHNIQUES[:: -1 if number % 2 else 1]:
            started = time.monotonic()
            run(name)
            spans[name].append((started, time.monotonic()))
    rows: dict[str, dict[str, Any]] = {
        name: {"spans": own, "peak_gib": allocator_peak(run, name) / GIB} for name, own in spans.items()
    }
    for name, row in rows.items():
        with _Operators() as operators:
            run(name)
        row["operators"] = operators.count
    return {"examples": len(examples), "tokens": count_tokens(examples), "rounds": ROUNDS, "rows": rows}


class _Operators(TorchDispatchMode):
    """Counts those that compute, each of which a GPU would have to launch."""

    count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += not (func.is_view or "empty" in func.__name__ or "view" in func.__name__)
        return func(*args, **(kwargs or {}))


@contextmanager
def _up_to(technique: str) -> Iterator[None]:
    with ExitStack() as stack:
        for name, switch in SWITCHES_OFF.items():
            if TECHNIQUES.index(name) > TECHNIQUES.index(technique):
                stack.enter_context(switch)
        yield
