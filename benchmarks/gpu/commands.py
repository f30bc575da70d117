"""The stages that run a command of the README: the tests, and the main job."""

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.gpu.bench import CAP, OUT_OF_TIME, SMALL, Bench, Result, tokenizer
from benchmarks.harness import ENVIRONMENT, ROOT
from hf_pack.attention import varlen
from hf_pack.training.measuring import release_memory


def tests(bench: Bench) -> Iterator[Result]:
    code, output = _run(
        bench, "pytest", "-q", "--tb=short", "-rs", "--disable-warnings", "tests/end_to_end/test_gpu.py"
    )
    yield {"failed": output[-8000:]} if code else {"outcome": output.splitlines()[-1]}


def main_job(bench: Bench) -> Iterator[Result]:
    """`accelerate launch examples/finetune.py` with no precision flag, on random weights."""
    with tempfile.TemporaryDirectory() as folder:
        bench.model(SMALL).save_pretrained(model := Path(folder, "model"))
        tokenizer().save_pretrained(model)
        release_memory()
        flags = ["--model_name_or_path", model, "--output_dir", Path(folder, "out"), "--memory_limit", CAP]
        code, output = _run(bench, "accelerate.commands.launch", "examples/finetune.py", *map(str, flags))
    losses = re.search(r"Held-out loss: (\S+) before, (\S+) after", output)
    if code or losses is None:
        yield {"failed": output[-8000:]}
        return
    before, after = map(float, losses.groups())
    lines = dict(re.findall(r"^  (passes|kernel) +(.*)", output, flags=re.M))
    precision = re.findall(r"computing in (\w+)", output)
    yield {"before": before, "after": after, "precision": (precision or ["fp32"])[0]} | lines
    if not after < before:
        yield {"failed": "the held-out loss did not fall"}
    if not (precision or bench.miniature):
        yield {"failed": "it did not choose half precision"}
    kernel = "varlen attention" if varlen.runs_on(bench.device) else "SDPA per example"
    if not re.fullmatch(rf"{kernel}; matches [^;]*; compared [^;]*", lines["kernel"]):
        yield {"failed": "it did not take the tuned path"}


def _run(bench: Bench, module: str, *arguments: str) -> tuple[int, str]:
    path = os.pathsep.join(filter(None, [str(ROOT), ENVIRONMENT.get("PYTHONPATH")]))  # hf_pack need not be installed
    environment = ENVIRONMENT | {"HF_PACK_TEST_DEVICE": bench.device.type, "HF_HUB_OFFLINE": "1", "PYTHONPATH": path}
    environment |= {"CUDA_VISIBLE_DEVICES": ""} if bench.miniature else {}
    command = [sys.executable, "-m", module, *arguments]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, cwd=ROOT, env=environment
    ) as process:
        try:
            output = process.communicate(timeout=bench.seconds_left)[0]
        except subprocess.TimeoutExpired:
            for own in [*psutil.Process(process.pid).children(recursive=True), process]:
                with suppress(psutil.NoSuchProcess):
                    own.kill()
            output = f"{process.communicate()[0]}\n{OUT_OF_TIME}"
    return process.returncode, output
