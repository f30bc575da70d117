"""Tests and benchmarks on one GPU under a 24 GiB cap, on models built from configs.

    python -m benchmarks.gpu --output FOLDER                 every stage
    python -m benchmarks.gpu --output FOLDER tests lora-8b   some stages
    python -m benchmarks.gpu --miniature                     the same steps on a CPU, with tiny models

Each result is printed, and saved in FOLDER/STAGE.json, as it comes. Nothing is downloaded.
The stage "tools" runs those of axolotl, LLaMA-Factory and unsloth that have an environment in $HF_PACK_TOOLS.
"""

import argparse
import copy
import os
import re
import subprocess
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from importlib.util import find_spec
from math import ceil
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch
import transformers
from transformers import PretrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from benchmarks import harness, one_line, shapes, tools, workloads
from benchmarks.harness import ENVIRONMENT, GIB, OURS, OUT_OF_MEMORY, Run, SetUp, contest, quiet_folder, speed
from benchmarks.rivals import PAIRS_PER_UPDATE, Contender, Epoch, PairEpoch, timed
from benchmarks.workloads import GROUPED, Record, lora_config
from hf_pack import DataCollatorForPacking, PackingArguments, PackingTrainer, estimate_fit
from hf_pack.attention import varlen
from hf_pack.core.machine import has_bf16
from hf_pack.model.adapters import add_adapters
from hf_pack.model.experts import is_stacked, run_one_at_a_time, stacks_of
from hf_pack.model.loading import weight_options
from hf_pack.model.recompute import enable_checkpointing
from hf_pack.training.counting import allocator_peak, tensor_bytes
from hf_pack.training.measuring import capped, is_out_of_memory, release_memory

CAP = 24 * GIB
SMALL = "Llama-3.2-1B"
LARGE = "Llama-3.1-8B"
TINY = {
    "vocab_size": workloads.SMALL_VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "num_experts": 4,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 16),
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 4),
}
FAMILIES: dict[str, dict[str, int]] = {  # with what is changed, so that a rival has room in half precision
    "qwen3_5": {"num_hidden_layers": 16},
    "qwen3_moe": {"num_hidden_layers": 8},
    "gemma4": {},
}
NO_BITSANDBYTES = "bitsandbytes is not installed"
OUT_OF_TIME = "out of time; raise --minutes"
SECONDS_PER_CASE = 45  # of memory, on a slow card
POOL = 2048  # examples that `group_by_length` sorts among
SLOWER = 0.97  # of the best speed so far; less of a fall may be noise
# The closest rivals come first, in case time runs out. hf_pack and TRL count rows of 1,024 tokens. At a batch size of 1
# the stock set-ups are all the same run.
BATCH_SIZES = {
    OURS: (1, 2, 4, 8),
    "group_by_length": (2, 4, 8, 16, 32, 64),
    "flattening": (2, 4, 8, 16, 32, 64),
    "padded": (1, 2, 4, 8, 16, 32),
    "TRL": (1, 2, 4, 8),
    "batch_rebalance": (2, 4, 8, 16),
}
UPDATE_RIVALS = [
    *(SetUp("group_by_length", size) for size in (4, 8, 2, 16)),
    SetUp("padded", 1),
    SetUp("flattening", 4),
]
PAIR_MEDIANS = {"prompt": 130, "chosen": 270, "rejected": 220}  # tokens


class Case(NamedTuple):
    shape: str
    method: str
    checkpointing: bool
    examples: int
    length: int


CASES = [
    Case(LARGE, "lora", checkpointing=True, examples=4, length=2048),
    Case(LARGE, "lora", checkpointing=False, examples=1, length=1024),
    Case(LARGE, "lora", checkpointing=True, examples=410, length=20),  # the kernel's workspace grows with the examples
    Case(LARGE, "qlora", checkpointing=True, examples=8, length=2048),
    Case(SMALL, "lora", checkpointing=False, examples=2, length=2048),
    Case(SMALL, "qlora", checkpointing=False, examples=2, length=2048),
]
LONGEST = [(LARGE, "lora"), (LARGE, "qlora"), ("Qwen3-32B", "qlora")]
MIXTURES = {"Qwen3-30B-A3B": 8192, "gpt-oss-20b": 8192, "Qwen3.5-35B-A3B": 4096}  # tokens that QLoRA has to take


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.gpu", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("stages", nargs="*", help=f"any of: {', '.join(STAGES)}")
    parser.add_argument("--output", type=Path, default="outputs/gpu", metavar="FOLDER", help="default: %(default)s")
    parser.add_argument("--minutes", type=float, default=4.5, help="for each stage (default: %(default)s)")
    parser.add_argument("--miniature", action="store_true")
    options = parser.parse_args()
    if unknown := [stage for stage in options.stages if stage not in STAGES]:
        parser.error(f"unknown stages: {', '.join(unknown)}. Choose from {', '.join(STAGES)}.")
    if not options.miniature and torch.cuda.device_count() != 1:
        parser.error("This needs one CUDA device. Choose it with CUDA_VISIBLE_DEVICES, or rehearse with --miniature.")
    options.output.mkdir(parents=True, exist_ok=True)
    transformers.logging.set_verbosity_error()
    torch.backends.cuda.enable_cudnn_sdp(False)  # for the rivals: hf_pack leaves it out by itself
    failed = []
    for stage in options.stages or STAGES:
        started = time.monotonic()
        passed = run_stage(stage, Bench(options.miniature, started + 60 * options.minutes), options.output)
        print(f"{stage}: {'passed' if passed else 'FAILED'} in {time.monotonic() - started:.0f} s", flush=True)
        if not passed:
            failed.append(stage)
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


def run_stage(stage: str, bench: "Bench", folder: Path) -> bool:
    """Whether the stage passed."""
    results: list[Run] = []

    def record(result: Run) -> None:
        results.append(result)
        shown = {name: f"{value:.5g}" if isinstance(value, float) else value for name, value in result.items()}
        print(f"{stage}:", ", ".join(f"{name} {value}" for name, value in shown.items()), flush=True)
        harness.save(stage, results, folder)

    try:
        for result in STAGES[stage](bench):
            record(result)
    except Exception:  # the other stages are still worth having
        record({"failed": traceback.format_exc()})
    release_memory()
    return not any("failed" in result for result in results)


@dataclass(frozen=True)
class Bench:
    """What every stage works with: a device, a deadline, and models and a tokenizer that need no download."""

    miniature: bool
    deadline: float  # of `time.monotonic`

    @property
    def device(self) -> torch.device:
        return torch.device("cpu") if self.miniature else torch.device("cuda", 0)

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.miniature or has_bf16() else torch.float16

    @property
    def arguments(self) -> dict[str, Any]:
        return {"use_cpu": self.miniature, "bf16": self.dtype == torch.bfloat16, "fp16": self.dtype == torch.float16}

    @property
    def seconds_left(self) -> float:
        return max(0.0, self.deadline - time.monotonic())

    @property
    def rounds(self) -> int:
        return 1 if self.miniature else harness.ROUNDS

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        return workloads.small_tokenizer()

    def config(self, shape: str) -> PretrainedConfig:
        """`shape` is a model's name, or a family, of whose published shape the part that reads text is taken."""
        if shape in FAMILIES:
            vocabulary = dict.fromkeys(["vocab_size", "vocab_size_per_layer_input"], workloads.SMALL_VOCABULARY)
            config = (
                shapes.shrunk(shape, **vocabulary) if self.miniature else shapes.published(shape)
            ).get_text_config()
            changes = {} if self.miniature else FAMILIES[shape]
        else:
            config = copy.deepcopy(workloads.SHAPES[shape])
            changes = {name: size for name, size in TINY.items() if self.miniature and hasattr(config, name)}
        config.update({"use_cache": False} | workloads.SPECIAL_IDS | changes)
        if getattr(config, "layer_types", None):
            config.layer_types = config.layer_types[: config.num_hidden_layers]
        return config

    def model(self, shape: str, quantised: bool = False) -> PreTrainedModel:
        torch.manual_seed(0)
        with torch.device("meta") if quantised else self.device:
            model = transformers.AutoModelForCausalLM.from_config(self.config(shape), dtype=self.dtype)
        if quantised:
            self._fill_in_4_bits(model)
        return model.requires_grad_(False)

    def _fill_in_4_bits(self, model: PreTrainedModel) -> None:
        """As `--load_in_4bit` gives it, but without a file. Only one module at a time is whole."""
        from bitsandbytes.nn import Linear4bit, Params4bit

        from hf_pack.model.quantising import quantised_stack

        settings = weight_options(self.device, str(self.dtype).removeprefix("torch."), True)["quantization_config"]
        for name, module in list(model.named_modules()):
            module.to_empty(device=self.device, recurse=False)
            for weight in module.parameters(recurse=False):
                weight.data.normal_(std=0.02)
            if not any(weight.is_meta for weight in module.parameters()):
                model._init_weights(module)
            if is_stacked(module):
                for stack in stacks_of(module):
                    setattr(module, stack, quantised_stack(getattr(module, stack), module.is_transposed, settings))
                run_one_at_a_time(model.get_submodule(name.rpartition(".")[0]), module)
            elif isinstance(module, torch.nn.Linear) and module is not model.get_output_embeddings():
                layer = Linear4bit(*module.weight.T.shape, False, self.dtype, quant_type="nf4", device="meta")
                layer.weight = Params4bit(module.weight.data, False, quant_type="nf4", module=layer).to(self.device)
                layer.bias = module.bias
                del module.weight
                model.set_submodule(name, layer)
        model.tie_weights()
        model.is_loaded_in_4bit = True  # PEFT chooses its layers by this

    def contender(self, set_up: SetUp, base: PreTrainedModel, checkpointing: bool) -> Contender:
        """All share a process and the frozen weights, because a card's peak can be reset and start-up is slow."""
        # With the filter, the stock loop waits for the card after every batch.
        arguments = self.arguments | {"gradient_checkpointing": checkpointing, "logging_nan_inf_filter": False}
        return Contender(set_up, workloads.with_lora(workloads.twin(base)), self.tokenizer, arguments=arguments)

    def fit(self, shape: str, limit: int, **options: Any) -> Any:
        dtype = str(self.dtype).removeprefix("torch.")
        return estimate_fit(self.config(shape), limit, dtype=dtype, device=self.device.type, compare=False, **options)

    def reset_peak(self) -> None:
        if not self.miniature:
            torch.cuda.reset_peak_memory_stats()

    def attempt(self, measure: Callable[[], Run], seconds: float = 0.0) -> Run:
        """Its result, or why it is skipped: it may take `seconds`, or it does not fit."""
        if self.seconds_left <= seconds:
            return {"skipped": OUT_OF_TIME}
        release_memory()
        self.reset_peak()
        try:
            return measure()
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
        return {"skipped": OUT_OF_MEMORY}


def tests(bench: Bench) -> Iterator[Run]:
    flags = ["-q", "--tb=short", "-rs", "--disable-warnings"]
    code, output = _run_module(bench, ["pytest", *flags, "tests/end_to_end/test_gpu.py"])
    yield {"failed": output[-8000:]} if code else {"outcome": output.splitlines()[-1]}


def job(bench: Bench) -> Iterator[Run]:
    """`accelerate launch examples/finetune.py` with no precision flag, on random weights."""
    with quiet_folder() as folder:
        model = f"{folder}/model"
        bench.model(SMALL).save_pretrained(model)
        bench.tokenizer.save_pretrained(model)
        release_memory()
        flags = ["--model_name_or_path", model, "--output_dir", f"{folder}/out", "--memory_limit", str(CAP)]
        if bench.miniature:
            flags += ["--max_steps", "10"]
        code, output = _run_module(bench, ["accelerate.commands.launch", "examples/finetune.py", *flags])
    losses = re.search(r"Held-out loss: (\S+) before, (\S+) after", output)
    if code or losses is None:
        yield {"failed": output[-8000:]}
        return
    before, after = map(float, losses.groups())
    lines = dict(re.findall(r"^  (passes|check) +(.*)", output, flags=re.M))
    precision = re.findall(r"computing in (\w+)", output)[-1]
    yield {"before": before, "after": after, "precision": precision} | lines
    if not after < before:
        yield {"failed": "the held-out loss did not fall"}
    if precision == "fp32" and not bench.miniature:
        yield {"failed": "it did not choose half precision"}
    kernel = "varlen attention" if varlen.runs_on(bench.device) else "SDPA per example"
    if not re.fullmatch(rf"{kernel}; matches [^;]*", lines["check"]):
        yield {"failed": "it did not take the tuned path"}


def _run_module(bench: Bench, words: list[str]) -> tuple[int, str]:
    # hf_pack need not be installed.
    path = os.pathsep.join(filter(None, [str(harness.ROOT), ENVIRONMENT.get("PYTHONPATH")]))
    environment = ENVIRONMENT | {"HF_PACK_TEST_DEVICE": bench.device.type, "HF_HUB_OFFLINE": "1", "PYTHONPATH": path}
    if bench.miniature:
        environment["CUDA_VISIBLE_DEVICES"] = ""
    command = [sys.executable, "-m", *words]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, cwd=harness.ROOT, env=environment
    ) as process:
        try:
            output = process.communicate(timeout=bench.seconds_left)[0]
        except subprocess.TimeoutExpired:
            for member in [*psutil.Process(process.pid).children(recursive=True), process]:
                with suppress(psutil.NoSuchProcess):
                    member.kill()
            output = f"{process.communicate()[0]}\n{OUT_OF_TIME}"
    return process.returncode, output


def best_speeds(bench: Bench, shape: str, quantised: bool) -> Iterator[Run]:
    """Training speed of hf_pack and of the stock set-ups, each at its best batch size."""
    if quantised and not find_spec("bitsandbytes"):
        yield {"skipped": NO_BITSANDBYTES}
        return
    results = []
    with capped([bench.device], CAP):
        base = bench.model(shape, quantised)
        pool = _instructions(base.config.vocab_size, longest=64 if bench.miniature else 1024)
        count = 8 if bench.miniature else {SMALL: 256, LARGE: 64}[shape]
        search = BatchSizeSearch(bench, partial(_speed, bench, base, pool, count))
        for name in BATCH_SIZES:
            for result in search.results(name):
                results.append(result)
                yield result
    yield verdict(results)


@dataclass
class BatchSizeSearch:
    """Batch sizes double until a contender gets slower. One that runs out of memory goes on with checkpointing."""

    bench: Bench
    measure: Callable[[SetUp, bool], Run]  # without or with checkpointing
    longest_run: float = 0.0  # seconds

    def results(self, name: str) -> Iterator[Run]:
        if name == "TRL" and not (find_spec("trl") and find_spec("datasets")):
            yield {"contender": name, "skipped": "trl is not installed"}
            return
        sizes = list(BATCH_SIZES[name][: 1 if self.bench.miniature else None])
        checkpointing = False
        best = 0.0
        while sizes:
            started = time.monotonic()
            result = self.bench.attempt(partial(self.measure, SetUp(name, sizes[0]), checkpointing), self.longest_run)
            self.longest_run = max(self.longest_run, time.monotonic() - started)
            yield {"contender": name, "batch_size": sizes[0], "checkpointing": checkpointing} | result
            if result.get("skipped") == OUT_OF_MEMORY and not checkpointing:
                checkpointing = True
                best = 0.0
            elif result.get("tokens_per_second", 0.0) <= SLOWER * best:
                return
            else:
                sizes.pop(0)
                best = max(best, result["tokens_per_second"])


def _speed(
    bench: Bench, base: PreTrainedModel, pool: list[Record], count: int, set_up: SetUp, checkpointing: bool
) -> Run:
    contender = bench.contender(set_up, base, checkpointing)
    contender.packing = {"packing_ratio": "auto"}
    if set_up.name in ("flattening", "TRL") and not bench.miniature and find_spec("flash_attn"):
        contender.model.set_attn_implementation("flash_attention_2")
    examples = pool[:count]
    if set_up.name == "group_by_length":
        examples = workloads.grouped_sample(pool, set_up.batch_size, workloads.count_tokens(examples))
    with quiet_folder() as folder, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "hf_pack: packing leaves only")
        contender.trainer(examples, folder, max_steps=1).train()  # warm-up
        bench.reset_peak()
        result = timed(contender.trainer(examples, folder), examples)
    return {"tokens_per_second": speed(result)} | result


def verdict(results: list[Run]) -> Run:
    measured = sorted((run for run in results if "tokens_per_second" in run), key=lambda run: -run["tokens_per_second"])
    ours = [run for run in measured if run["contender"] == OURS]
    rivals = [run for run in measured if run["contender"] != OURS]
    if not (ours and rivals):
        return {"failed": "hf_pack, or all of its rivals, gave no figure"}
    ratio = ours[0]["tokens_per_second"] / rivals[0]["tokens_per_second"]
    unfinished = sorted({run["contender"] for run in results if run.get("skipped") not in (None, OUT_OF_MEMORY)})
    return {"hf_pack_against_the_fastest": ratio, "fastest": rivals[0]["contender"], "not_fully_measured": unfinished}


def _instructions(vocabulary: int, longest: int) -> list[Record]:
    """Random tokens, in lengths spread like those of short instruction data; the last 40% are targets."""
    rng = np.random.default_rng(0)
    examples = []
    for length in np.clip(rng.lognormal(5.0, 0.75, POOL), 20, longest).astype(int).tolist():
        ids = rng.integers(3, vocabulary, size=(length,)).tolist()
        prompt = int(0.6 * length)
        examples.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})
    return examples


def _questions(vocabulary: int, *, prompts: int, each: int, length: int) -> list[Record]:
    """Random prompts of this length, each with so many short questions and answers."""
    rng = np.random.default_rng(0)

    def tokens(most: int) -> list[int]:
        return rng.integers(3, vocabulary, size=(rng.integers(1, most + 2),)).tolist()

    examples = []
    for prompt in rng.integers(3, vocabulary, (prompts, length)).tolist():
        for _ in range(each):
            question = prompt + tokens(length // 12)
            answer = tokens(length // 24)
            examples.append({"input_ids": question + answer, "labels": [-100] * len(question) + answer})
    return examples


def updates(bench: Bench, shape: str, works: int = 3) -> Iterator[Run]:
    """The first of the causal headline workloads, as random tokens of their shapes, at 16 examples per update."""
    scale = 12 if bench.miniature else 1
    count = 16 if bench.miniature else 80
    rivals = UPDATE_RIVALS[: 1 if bench.miniature else None]
    with capped([bench.device], CAP):
        base = bench.model(shape)
        vocabulary = base.config.vocab_size
        data = {
            "a shared prompt": (OURS, _questions(vocabulary, prompts=1, each=count, length=560 // scale)),
            "five questions per passage": (
                GROUPED,
                _questions(vocabulary, prompts=ceil(count / 5), each=5, length=290 // scale),
            ),
            "short instructions": (OURS, _instructions(vocabulary, longest=1024 // scale)),
        }
        for work, (ours, examples) in list(data.items())[:works]:
            runs = _contest_of_updates(bench, base, [SetUp(ours, 1), *rivals], examples=examples, count=count)
            yield from _against_the_fastest(work, runs)


def _contest_of_updates(
    bench: Bench, base: PreTrainedModel, set_ups: list[SetUp], *, examples: list[Record], count: int
) -> list[Run]:
    workload = workloads.DOLLY._replace(examples=count)
    checkpointed: set[SetUp] = set()  # those that ran out of memory without

    def run(set_up: SetUp) -> Run:
        checkpointing = set_up in checkpointed
        result = bench.attempt(lambda: Epoch(bench.contender(set_up, base, checkpointing), workload, examples)())
        if result.get("skipped") == OUT_OF_MEMORY and not checkpointing:
            checkpointed.add(set_up)
            return run(set_up)
        return result | {"gradient_checkpointing": checkpointing}

    return contest(set_ups, run, bench.rounds)


def other_tools(bench: Bench, shape: str) -> Iterator[Run]:
    """Short instructions and a shared prompt at 16 examples per update, beside each tool that is installed."""
    installed = [tool for tool in tools.TOOLS if tools.python_of(tool)]
    yield from ({"name": tool, "skipped": tools.NOT_INSTALLED} for tool in tools.TOOLS if tool not in installed)
    if not installed:
        return
    scale, count = (12, 32) if bench.miniature else (1, 128)
    rivals = {name: sizes for name, sizes in tools.ON_GPU.items() if name.partition(",")[0] in installed}
    workload = workloads.DOLLY._replace(rivals=rivals, also=())
    with capped([bench.device], CAP):
        base = bench.model(shape).float() if bench.miniature else bench.model(shape)  # axolotl has no bf16 on a CPU
        instructions = _instructions(base.config.vocab_size, longest=1024 // scale)
        data = {
            "short instructions": instructions[:count],
            "a shared prompt": _questions(base.config.vocab_size, prompts=1, each=count // 2, length=560 // scale),
        }

        def ours() -> Contender:
            contender = bench.contender(workload.ours, base, checkpointing=False)
            return contender.with_new_modules(bf16=False) if bench.miniature else contender

        limits = {"gpu_bytes": 0 if bench.miniature else CAP, "deadline": bench.deadline}
        with tools.comparison(base, ours, instructions[-workload.per_update :], **limits) as comparison:
            for work, examples in data.items():
                yield from _against_the_fastest(work, comparison.contest(workload, examples, rounds=1))


def _against_the_fastest(work: str, runs: list[Run]) -> Iterator[Run]:
    """hf_pack's run is the first."""
    best = max(run["speed"] for run in runs[1:])
    yield from ({"work": work} | run | {"against_the_fastest": best and run["speed"] / best} for run in runs)


def _pairs(bench: Bench) -> list[Record]:
    """Random, of about 600 tokens."""
    rng = np.random.default_rng(0)
    scale, count = (20, PAIRS_PER_UPDATE) if bench.miniature else (1, 12 * PAIRS_PER_UPDATE)

    def text(median: int) -> str:
        return " a" * int(1 + min(rng.lognormal(np.log(median), 0.7), 3 * median) / scale)

    return [{name: text(median) + name for name, median in PAIR_MEDIANS.items()} for _ in range(count)]


def pairs(bench: Bench, shape: str) -> Iterator[Run]:
    """DPO, by `PackingTrainer` and by TRL."""
    sample = []
    for pair in _pairs(bench):
        both_sides = pair["prompt"] * 2 + pair["chosen"] + pair["rejected"]
        sample.append({"pair": pair, "input_ids": bench.tokenizer(both_sides)["input_ids"]})
    set_ups = [SetUp(OURS, 1)]
    if find_spec("trl"):
        sizes = (1,) if bench.miniature else (1, 2, 4)
        set_ups += [SetUp(name, size) for name in ("TRL", "TRL, checkpointing") for size in sizes]

    def run(set_up: SetUp) -> Run:
        checkpointing = set_up.name.endswith("checkpointing")
        return bench.attempt(lambda: PairEpoch(bench.contender(set_up, base, checkpointing), sample)())

    with capped([bench.device], CAP):
        base = bench.model(shape)
        yield from contest(set_ups, run, bench.rounds)


def with_the_line(bench: Bench, shape: str) -> Iterator[Run]:
    """TRL's DPO and GRPO with `enable_packing` and without. A prompt is four times as long as a sampled answer."""
    if not (find_spec("trl") and find_spec("datasets")):
        yield {"skipped": "trl is not installed"}
        return
    answer, rng = 8 if bench.miniature else 128, np.random.default_rng(0)
    prompts = [{"prompt": "".join(rng.choice([" a", " in"], 4 * answer))} for _ in range(one_line.PROMPTS)]
    works: dict[str, tuple[Callable[..., one_line.TrlUpdates], tuple[int, ...]]] = {
        "DPO": (partial(one_line.DpoUpdates, records=_pairs(bench)), (4, 2, 1)),
        "GRPO": (partial(one_line.GrpoUpdates, records=prompts, answer_tokens=answer), (16, 8, 4)),
    }

    def run(updates: Callable[[Contender], Callable[[], Run]], set_up: SetUp) -> Run:
        return bench.attempt(lambda: updates(bench.contender(set_up, base, checkpointing=False))())

    with capped([bench.device], CAP):
        base = bench.model(shape)
        for work, (updates, sizes) in works.items():
            set_ups = [SetUp(one_line.WITH_THE_LINE, sizes[1])]
            set_ups += [SetUp("TRL", size) for size in sizes[: 1 if bench.miniature else None]]
            yield from _against_the_fastest(work, contest(set_ups, partial(run, updates), bench.rounds))


def memory(bench: Bench) -> Iterator[Run]:
    """What `hf-pack fit` predicts for a pass, against the allocator's peak."""
    for case in CASES:
        if bench.miniature:
            case = case._replace(examples=min(case.examples, 8), length=min(case.length, 64))
        yield case._asdict() | (_obstacle(bench, case.method) or _predicted_and_measured(bench, case))


def _obstacle(bench: Bench, method: str) -> Run | None:
    if method == "qlora" and not find_spec("bitsandbytes"):
        return {"skipped": NO_BITSANDBYTES}
    return {"skipped": OUT_OF_TIME} if bench.seconds_left < SECONDS_PER_CASE else None


def _predicted_and_measured(bench: Bench, case: Case) -> Run:
    sizes = {"max_length": case.length, "tokens": case.examples * case.length}
    # Nothing fits in a byte, so there is no search: only `tokens` are counted.
    (row,) = bench.fit(case.shape, limit=1, method=case.method, checkpointing=case.checkpointing, **sizes).rows

    def measure() -> Run:
        with capped([bench.device], CAP):
            peak = _peak_of_a_pass(bench, case)
        return {"measured_gib": peak / GIB, "error": row.total / peak - 1}

    return {"predicted_gib": row.total / GIB} | bench.attempt(measure)


def _peak_of_a_pass(bench: Bench, case: Case) -> int:
    """With weights, gradients and AdamW's state in place."""
    others = 0 if bench.miniature else torch.cuda.memory_allocated()
    base = bench.model(case.shape, case.method == "qlora")
    model = add_adapters(base, lora_config(), mixed_precision=True).train()
    if case.checkpointing:
        enable_checkpointing(base)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained)
    batch = DataCollatorForPacking(model=model)([{"input_ids": [5] * case.length}] * case.examples)
    inputs = {name: value.to(bench.device) for name, value in batch.items()}

    def one_pass() -> None:
        with torch.autocast(bench.device.type, bench.dtype):
            loss = model(**inputs).loss
        loss.backward()

    one_pass()
    optimizer.step()
    if bench.miniature:
        return tensor_bytes(model.parameters()) + 3 * tensor_bytes(trained) + allocator_peak(one_pass)
    bench.reset_peak()
    one_pass()
    return torch.cuda.max_memory_allocated() - others


def longest(bench: Bench) -> Iterator[Run]:
    """One update on the longest example that `hf-pack fit` promises, through the trainer and under the cap."""
    for shape, method in LONGEST:
        yield {"shape": shape, "method": method} | (_obstacle(bench, method) or _longest(bench, shape, method))


def quantised_experts(bench: Bench) -> Iterator[Run]:
    """QLoRA on whole mixtures: one update on a long example through the trainer, under the cap."""
    for shape, tokens in MIXTURES.items():
        yield {"shape": shape} | (_obstacle(bench, "qlora") or _longest(bench, shape, "qlora", tokens))


def _longest(bench: Bench, shape: str, method: str, tokens: int | None = None) -> Run:
    """Running out of memory is a failure here."""
    release_memory()
    limit = 2**21 if bench.miniature else CAP
    promised = bench.fit(shape, limit, method=method).longest_example
    length = tokens if tokens and not bench.miniature else int(0.95 * promised)
    data = [{"input_ids": np.random.default_rng(0).integers(3, workloads.SMALL_VOCABULARY, length).tolist()}]
    bench.reset_peak()
    with quiet_folder() as folder:
        args = PackingArguments(folder, max_steps=1, save_strategy="no", memory_limit=str(limit), **bench.arguments)
        model = bench.model(shape, method == "qlora")
        metrics = PackingTrainer(model, args, train_dataset=data, peft_config=lora_config()).train().metrics
    figures = {
        "estimated_tokens": promised,
        "tokens": metrics["train_tokens"],
        "peak_gib": harness.peak_gib(bench.device),
    }
    return figures | {name: metrics.get(f"train_{name}", 0) for name in ("tokens_per_second", "oom_recoveries")}


# A stage yields its results. One with the key "failed" fails the run; "skipped" says why something was not measured.
STAGES: dict[str, Callable[[Bench], Iterator[Run]]] = {
    "tests": tests,
    "job": job,
    "lora-1b": partial(best_speeds, shape=SMALL, quantised=False),
    "lora-8b": partial(best_speeds, shape=LARGE, quantised=False),
    "qlora-1b": partial(best_speeds, shape=SMALL, quantised=True),
    "qlora-8b": partial(best_speeds, shape=LARGE, quantised=True),
    "updates-1b": partial(updates, shape=SMALL),
    "updates-8b": partial(updates, shape=LARGE),
    "hybrid": partial(updates, shape="qwen3_5", works=1),
    "mixture": partial(updates, shape="qwen3_moe", works=1),
    "gemma4": partial(updates, shape="gemma4", works=1),
    "tools": partial(other_tools, shape=SMALL),
    "experts-4bit": quantised_experts,
    "pairs-8b": partial(pairs, shape=LARGE),
    "trl-1b": partial(with_the_line, shape=SMALL),
    "memory": memory,
    "longest": longest,
}

if __name__ == "__main__":
    main()
