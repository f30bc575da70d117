"""Training speed and peak memory of hf_pack and its alternatives, each in its own process and in turn.

python -m benchmarks.training --data FILE [--workload dolly]
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.harness import save
from benchmarks.pace import paced
from benchmarks.workloads import WORKLOADS, count_tokens, load_model, tokenise
from hf_pack.core.traits import Task


def measure(name: str, data: str, repeats: int = 1, all_sizes: bool = False) -> dict[str, Any]:
    workload, everything = WORKLOADS[name], tokenise(name, data)
    examples = everything[: workload.examples]
    wider = (1, 2, 4, 8) if all_sizes else ()
    runs: dict[tuple[str, int], list[dict[str, Any]]] = {
        (contender, size): [] for contender, sizes in workload.contenders.items() for size in sorted({*sizes, *wider})
    }
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "examples.json")).write_text(json.dumps(everything))
        for _ in range(repeats):
            for (contender, size), results in runs.items():
                arguments = {"workload": name, "contender": contender, "batch_size": size, "count": len(examples)}
                results.append(paced("benchmarks.contenders:train", examples_file=str(file), **arguments))
                print(name, contender, size, results[-1], flush=True)
    rows = [
        {"contender": contender, "batch_size": size} | _summarise(results)
        for (contender, size), results in runs.items()
    ]
    result = {"examples": len(examples), "tokens": count_tokens(examples), "repeats": repeats, "rows": rows}
    if workload.task is Task.CAUSAL:
        result["flops_per_token"] = _needed_flops(load_model(workload), examples) / count_tokens(examples)
    return result


def _summarise(results: list[dict[str, Any]]) -> dict[str, Any]:
    """The median run, for the speed that the machine had."""
    if any("failed" in result for result in results):
        return {"failed": "out of memory"}
    by_pace = sorted(results, key=lambda result: result["tokens_per_second"] / result["matmul_rate"])
    return by_pace[(len(results) - 1) // 2]


def _needed_flops(model: Any, examples: list[dict[str, Any]]) -> float:
    """Frozen weights cost two matmuls and adapters three; the head runs on targets; causal attention is a triangle."""
    config = model.config
    matrices = [parameter for name, parameter in model.named_parameters() if "layers" in name and parameter.ndim == 2]
    per_token = sum((6 if matrix.requires_grad else 4) * matrix.numel() for matrix in matrices)
    targets = sum(label != -100 for example in examples for label in example.get("labels", example["input_ids"])[1:])
    pairs = sum(len(example["input_ids"]) ** 2 for example in examples) / 2
    head, attention = 4 * config.vocab_size * config.hidden_size, 12 * config.hidden_size * config.num_hidden_layers
    return per_token * count_tokens(examples) + head * targets + attention * pairs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="a file of the workload's kind")
    parser.add_argument("--workload", default="dolly", choices=WORKLOADS)
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--all_sizes", action="store_true", help="try batch sizes 1, 2, 4 and 8 for everyone")
    parser.add_argument("--save", action="store_true", help="replace the published result")
    options = parser.parse_args()
    result = measure(options.workload, options.data, options.repeats, options.all_sizes)
    if options.save:
        save(options.workload, result)
    print(json.dumps(result, indent=1))


if __name__ == "__main__":
    main()
