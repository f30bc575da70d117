"""hf_pack beside axolotl, LLaMA-Factory and unsloth, each of which runs in an environment of its own.

The variable HF_PACK_TOOLS names a folder with the virtual environments `axolotl`, `llamafactory` and `unsloth`.
A tool's time counts only if it trained as many weights on as many tokens and targets as hf_pack, from the same loss.
"""

import json
import math
import os
import select
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from tempfile import NamedTemporaryFile, TemporaryDirectory
from typing import Any

import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedModel

from benchmarks import harness, tool_worker, workloads
from benchmarks.harness import OURS, OUT_OF_MEMORY, Run, SetUp, contest, quiet_folder
from benchmarks.rivals import Contender, timed
from benchmarks.tool_worker import GROUPED, PACKING, PAD, PADDING_FREE, TOOLS, Job, word
from benchmarks.workloads import MAX_LENGTH, WORKLOADS, Record, Workload, count_tokens, length
from hf_pack.training.measuring import release_memory

VARIABLE = "HF_PACK_TOOLS"
NOT_INSTALLED = "not installed"
OUT_OF_TIME = "out of time"
LONGEST_WAIT = 600  # seconds, for one job
EQUAL = ("tokens", "targets", "trained_weights", "dtype", "checkpointing")
LOSS_TOLERANCE = {"float32": 1e-4, "bfloat16": 2e-2, "float16": 2e-2}  # relative
OFFLINE = dict.fromkeys(
    [
        "HF_HUB_OFFLINE",
        "HF_HUB_DISABLE_TELEMETRY",
        "DO_NOT_TRACK",
        "AXOLOTL_DO_NOT_TRACK",
        "UNSLOTH_DISABLE_STATISTICS",
    ],
    "1",
)
# A set-up is "tool" or "tool, batching". With packing, a batch is one row of up to 1,024 tokens times the batch size.
BATCHINGS: dict[str, tuple[int, ...]] = {"": (1,), f", {GROUPED}": (2,), f", {PACKING}": (1,)}
ON_CPU = {
    "dolly": WORKLOADS["dolly"]._replace(
        examples=8,
        per_update=8,
        also=(),
        rivals={tool + batching: sizes for tool in TOOLS for batching, sizes in BATCHINGS.items()},
    ),
    # These examples are all about as long, and a row has room for only one.
    "shared": WORKLOADS["shared"]._replace(rivals=dict.fromkeys(TOOLS, (1,)), rivals_examples=2),
}
ON_GPU: dict[str, tuple[int, ...]] = {  # the likeliest first, in case time runs out
    f"unsloth, {PADDING_FREE}": (16, 4),
    **{f"{tool}, {PACKING}": (4, 2) for tool in TOOLS},
    **{f"{tool}, {GROUPED}": (4,) for tool in TOOLS},
}


def measure(folder: Path) -> Run | None:
    if not any(map(python_of, TOOLS)):
        print(f"No tool has an environment in ${VARIABLE}, so the stored results stay. See docs/benchmarks.md.")
        return None
    return harness.isolated(partial(_on_cpu, folder))


def _on_cpu(folder: Path) -> Run:
    base, tokenizer = workloads.load_model(lora=False), workloads.load_tokenizer()

    def contender() -> Contender:
        return Contender(SetUp(OURS, 1), workloads.with_lora(workloads.twin(base)), tokenizer)

    files = {name: workloads.tokenise(name, folder / workload.file) for name, workload in ON_CPU.items()}
    results = {}
    with comparison(base, contender, warm_up=sorted(files["dolly"], key=length)[:2]) as tools:
        for name, workload in ON_CPU.items():
            # Pairs of like length, so that grouping pads as little as it would on the whole file.
            tokens = workload.examples * count_tokens(files[name]) // len(files[name])
            results[name] = tools.contest(workload, workloads.grouped_sample(files[name], 2, tokens), harness.ROUNDS)
            print(name, *results[name], sep="\n", flush=True)
    return results


def python_of(tool: str) -> Path | None:
    if VARIABLE not in os.environ:
        return None
    python = Path(os.environ[VARIABLE], tool, "bin", "python").absolute()
    return python if python.exists() else None


@contextmanager
def comparison(
    base: PreTrainedModel, contender: Callable[[], Contender], warm_up: list[Record], **limits: Any
) -> Iterator["Comparison"]:
    """`contender` gives hf_pack with new adapters on `base`, which is saved for the tools."""
    with TemporaryDirectory() as folder, ExitStack() as processes:
        base.save_pretrained(f"{folder}/model")
        _numbered_words(base.config.vocab_size).save_pretrained(f"{folder}/model")
        dtype = str(base.dtype).removeprefix("torch.")
        yield Comparison(Path(folder), contender, warm_up, processes, dtype, **limits)


def _numbered_words(size: int) -> transformers.PreTrainedTokenizerBase:
    """Any tokens can be written for this tokenizer, so a tool that wants text gets exactly the same examples."""
    special = {"pad_token": word(PAD), "bos_token": word(1), "eos_token": word(2)}
    backend = Tokenizer(models.WordLevel({word(token): token for token in range(size)}, unk_token=word(PAD)))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special)


@dataclass
class Comparison:
    folder: Path
    contender: Callable[[], Contender]
    warm_up: list[Record]  # at most one update, which a set-up trains before its first run
    processes: ExitStack
    dtype: str
    gpu_bytes: int = 0
    deadline: float = math.inf  # of `time.monotonic`
    workers: dict[tuple[str, bool], "Worker"] = field(default_factory=dict)
    warmed: dict[SetUp, Run] = field(default_factory=dict)

    def contest(self, workload: Workload, examples: list[Record], rounds: int) -> list[Run]:
        """hf_pack's run is the first."""
        ours = partial(self._ours, per_update=workload.per_update)
        theirs = examples[: workload.rivals_examples]
        wanted = ours(theirs)

        def run(set_up: SetUp) -> Run:
            if set_up.is_ours:
                return ours(examples)
            if set_up not in self.warmed:
                self.warmed[set_up] = self._theirs(set_up, self.warm_up, workload.per_update, self._our_warm_up)
            if "seconds" not in self.warmed[set_up]:
                return self.warmed[set_up]
            return self._theirs(set_up, theirs, workload.per_update, wanted)

        return contest(workload.set_ups, run, rounds)

    @cached_property
    def _our_warm_up(self) -> Run:
        return self._ours(self.warm_up, len(self.warm_up))

    def _ours(self, examples: list[Record], per_update: int) -> Run:
        result = self._trained(examples, per_update)
        release_memory()  # for the tools
        return result

    def _trained(self, examples: list[Record], per_update: int) -> Run:
        with quiet_folder() as folder:
            trainer = self.contender().trainer(examples, folder, gradient_accumulation_steps=per_update)
            result = timed(trainer, examples)
        return result | {
            "targets": sum(label != -100 for example in examples for label in example["labels"]),
            "trained_weights": trainer.get_num_trainable_parameters(),
            "dtype": self.dtype,
            "checkpointing": False,
            "updates": trainer.state.global_step,
        }

    def _theirs(self, set_up: SetUp, examples: list[Record], per_update: int, wanted: Run) -> Run:
        tool, _, batching = set_up.name.partition(", ")
        if (python := python_of(tool)) is None:
            return {"skipped": NOT_INSTALLED}
        if (seconds := min(LONGEST_WAIT, self.deadline - time.monotonic())) <= 0:
            return {"skipped": OUT_OF_TIME}
        key = tool, tool == "axolotl" and batching == PACKING  # for which it patches Transformers for good
        if key not in self.workers:
            self.workers[key] = Worker(python, tool, self.folder, bool(self.gpu_bytes))
            self.processes.callback(self.workers[key].close)
        sizes = set_up.batch_size, per_update // set_up.batch_size, MAX_LENGTH
        if batching == PACKING:
            sizes = 1, *packs(list(map(length, examples)), per_update, set_up.batch_size * MAX_LENGTH)
        job = Job(str(self.folder / "model"), examples, batching, *sizes, self.dtype, self.gpu_bytes)
        return checked(self.workers[key].run(job, seconds), wanted)


def packs(lengths: Sequence[int], per_update: int, longest: int) -> tuple[int, int]:
    """Rows per update, and the shortest row that gives no more updates than without packing: a tool may pad rows."""
    updates = math.ceil(len(lengths) / per_update)
    rows = math.ceil(sum(lengths) / updates / longest)
    row = 8 * (max(max(lengths), sum(lengths) // (updates * rows)) // 8 + 1)
    while _first_fit(lengths, row - 1) > updates * rows:  # LLaMA-Factory keeps one position of a row free
        row += 8
    return rows, row


def _first_fit(lengths: Sequence[int], capacity: int) -> int:
    rows: list[int] = []
    for size in sorted(lengths, reverse=True):
        at = next((at for at, used in enumerate(rows) if used + size <= capacity), len(rows))
        rows[at : at + 1] = [sum(rows[at : at + 1]) + size]
    return len(rows)


def checked(run: Run, wanted: Run) -> Run:
    """A run that did other work than hf_pack's loses its time. Losses are compared where all is one update."""
    if "seconds" not in run:
        return run
    names = [name for name in EQUAL if run[name] != wanted[name]]
    if wanted["updates"] == 1 and not math.isclose(
        run["loss"], wanted["loss"], rel_tol=LOSS_TOLERANCE[wanted["dtype"]]
    ):
        names.append("loss")
    if not names:
        return run
    differences = "; ".join(f"{name} {run[name]}, not {wanted[name]}" for name in names)
    return {"failed": f"other work: {differences}", "versions": run["versions"]}


class Worker:
    """A process of tool_worker.py, which waits while the others run."""

    def __init__(self, python: Path, tool: str, folder: Path, on_gpu: bool) -> None:
        self._log = NamedTemporaryFile("w+", dir=folder, errors="replace")  # noqa: SIM115
        variables = {name: value for name, value in harness.ENVIRONMENT.items() if name != "PYTHONPATH"}
        variables |= OFFLINE | {"WANDB_MODE": "disabled", "HF_DATASETS_CACHE": str(folder / "datasets")}
        if not on_gpu:
            variables["CUDA_VISIBLE_DEVICES"] = ""
        self._process = subprocess.Popen(
            [python, tool_worker.__file__, tool],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            cwd=folder,
            env=variables,
            text=True,
        )

    def run(self, job: Job, seconds: float) -> Run:
        """Whatever goes wrong in the tool is its result."""
        assert self._process.stdin and self._process.stdout
        with suppress(BrokenPipeError):
            print(json.dumps(job._asdict()), file=self._process.stdin, flush=True)
        if not select.select([self._process.stdout], [], [], seconds)[0]:
            self._process.kill()
            return {"skipped": OUT_OF_TIME}
        if line := self._process.stdout.readline():
            result = json.loads(line)
            return {"skipped": OUT_OF_MEMORY} if result.get("failed", "").startswith("OutOfMemoryError") else result
        last_words = Path(self._log.name).read_text(errors="replace").strip().rpartition("\n")[2]
        return {"failed": f"it ended with status {self._process.wait()}: {last_words}"}

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()
        self._log.close()
