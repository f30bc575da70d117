"""Training within a memory limit, on conversations of which a few are long."""

import io
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import transformers

from benchmarks.contenders import build, spread_sample, timed
from benchmarks.markdown import stored, table
from benchmarks.training import ROUNDS, Run, in_processes
from benchmarks.workloads import OURS, WORKLOADS, SetUp, count_tokens, load_model, load_tokenizer, tokenise, twin
from hf_pack.core.text import GIB
from hf_pack.training.counting import allocator_peak, tensor_bytes

FILE, EXAMPLES, LIMIT = "glaive_toolcall_sharegpt.json", 12, 2 * GIB
CONTEXT = 8192
# By name: every how many layers a rival recomputes. At a batch size of 1 nothing is padded, and any more needs more.
EVERY = {"stock": 0, "stock, every other layer": 2, "stock, checkpointing": 1}
EVERY |= {name.replace("stock", "TRL"): every for name, every in EVERY.items()}


def measure(folder: Path) -> dict[str, Any]:
    everything = [own for own in tokenise("dolly", str(folder / FILE), None) if len(own["input_ids"]) <= CONTEXT]
    longest = max(everything, key=lambda example: len(example["input_ids"]))
    sample = spread_sample(everything, EXAMPLES)
    sample[sample.index(max(sample, key=lambda example: len(example["input_ids"])))] = longest
    set_ups = [SetUp(name, 1) for name in (OURS, *EVERY)]
    runs = in_processes(set_ups, f"{__name__}:Limited", (sample,), ROUNDS)
    return {"lengths": sorted(len(example["input_ids"]) for example in sample), "runs": runs}


class Limited:
    def __init__(self, set_up: SetUp, examples: list[dict[str, Any]]) -> None:
        self.name, self.examples, self.peak = set_up.name, examples, 0
        self.model, self.tokenizer = load_model(WORKLOADS["dolly"]), load_tokenizer(WORKLOADS["dolly"])

    def run(self) -> Run:
        with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
            if not self.peak:  # on the longest example, which is the warm-up too
                longest = max(self.examples, key=lambda example: len(example["input_ids"]))
                trainer = self._trainer([longest], folder)
                trained = tensor_bytes(weight for weight in self.model.parameters() if weight.requires_grad)
                self.peak = tensor_bytes(self.model.parameters()) + 3 * trained + allocator_peak(trainer.train)
            if self.peak > LIMIT:
                return {"tensors_gib": self.peak / GIB}
            trainer = self._trainer(self.examples, folder)
            trainer.add_callback(layers := Layers(trainer.model))
            result = timed(trainer, self.examples)
        start, end = result.pop("span")
        forwards = layers.tokens / count_tokens(self.examples)
        return result | {"seconds": end - start, "tensors_gib": self.peak / GIB, "forwards": forwards}

    def _trainer(self, examples: list[dict[str, Any]], folder: str) -> Any:
        self.model.zero_grad()
        model, every = twin(self.model), EVERY.get(self.name)
        common = {"output_dir": folder, "use_cpu": True, "per_device_train_batch_size": 1}
        common |= {"gradient_accumulation_steps": len(examples)}
        if every:
            common |= {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"every_n_layers": every}}
        options = {"packing_ratio": 1, "memory_limit": str(LIMIT), "max_length": None}
        kind = "unpacked TRL" if self.name.startswith("TRL") else OURS if self.name == OURS else "padded"
        return build(
            kind, model, self.tokenizer, transformers.DataCollatorForSeq2Seq(self.tokenizer), examples, common, options
        )


class Layers(transformers.TrainerCallback):
    """The tokens that go forward through an average layer."""

    def __init__(self, model: Any) -> None:
        self._layers, self.tokens = model.get_decoder().layers, 0.0

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        for layer in self._layers:
            layer.input_layernorm.register_forward_pre_hook(self._count)

    def _count(self, module: Any, inputs: tuple[Any]) -> None:
        self.tokens += inputs[0].shape[:2].numel() / len(self._layers)


def long_tail() -> str:
    result = stored("long_tail")["results"]
    best, lengths = max(run["speed"] for run in result["runs"][1:]), result["lengths"]
    rows = [
        [run["name"], f"{run['tensors_gib']:.2f}"]
        + (
            [
                f"{run['speed']:.0f}",
                f"{run['speed'] / best:.2f}x",
                ", ".join(f"{own:.0f}" for own in run["speeds"]),
                f"{run['forwards']:.2f}",
            ]
            if run["speed"]
            else ["over the limit"]
        )
        for run in result["runs"]
    ]
    header = ["", "peak GiB of tensors", "tokens/s", "vs best other", "runs", "layers run forward, per token"]
    sample = f"{len(lengths)} conversations of {lengths[0]:,} to {lengths[-1]:,} tokens, {sum(lengths):,} in all"
    return f"{sample}; the limit is {LIMIT / GIB:.0f} GiB.\n\n{table(header, rows)}"
