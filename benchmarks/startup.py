"""From the command to the end of the first update, in fresh processes with empty data caches.

Each command is watched from outside: its clocks are read when it logs its first loss, and then it is ended.
"""

import compileall
import re
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import psutil

from benchmarks import workloads
from benchmarks.harness import ENVIRONMENT, OURS, ROOT, ROUNDS, Run, take_turns
from benchmarks.workloads import DOLLY

RIVAL = "TRL's `SFTTrainer`"
EXAMPLES = 2  # to an update, as hf-pack train chooses for this file
FLAGS = {
    "hf_pack": "--held_out 0",
    "hf_pack, with its default evaluation": "",
    "hf_pack, within 2 GiB": "--held_out 0 --memory_limit 2GiB",
}
_PLAINLY = "--use_cpu --bf16 false --logging_steps 1 --disable_tqdm true"
_FIRST_LOSS = re.compile(r"(?<![\w-])loss'?:? '?\d")
# One example at a time and no checkpointing is its fastest way on a CPU.
_TRL = """
import sys

from datasets import load_dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

model, file, folder, examples = sys.argv[1:]
args = SFTConfig(
    folder,
    per_device_train_batch_size=1,
    gradient_accumulation_steps=int(examples),
    gradient_checkpointing=False,
    max_length=None,
    model_init_kwargs={"dtype": "float32"},
    use_cpu=True,
    bf16=False,
    logging_steps=1,
    disable_tqdm=True,
)
records = load_dataset("json", data_files=file, split="train").rename_column("response", "completion")
lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
SFTTrainer(model, args, train_dataset=records, peft_config=lora).train()
"""


def measure(data: Path, rounds: int = ROUNDS) -> dict[str, list[Run]]:
    workloads.load_model(lora=False), workloads.load_tokenizer()  # so that nobody waits for a download or the disk
    compileall.compile_dir(ROOT / "hf_pack", quiet=1)  # as installing it does
    file = (data / DOLLY.file).resolve()
    compared = take_turns({name: partial(first_update, name, file) for name in (RIVAL, OURS)}, rounds)
    return compared | {name: [first_update(name, file)] for name in FLAGS if name not in compared}


def first_update(name: str, file: Path) -> Run:
    with tempfile.TemporaryDirectory() as folder:
        settings = {"HF_DATASETS_CACHE": f"{folder}/cache", "HF_HUB_OFFLINE": "1"}
        result = until_first_loss([sys.executable, "-u", *_words(name, file, f"{folder}/output")], settings)
    print(name, result, flush=True)
    return result


def until_first_loss(command: list[str], settings: dict[str, str]) -> Run:
    started, said = time.perf_counter(), []
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with psutil.Popen(command, cwd=ROOT, env=ENVIRONMENT | settings, text=True, **pipes) as process:
        for line in process.stdout:
            if _FIRST_LOSS.search(line):
                result = {"seconds": time.perf_counter() - started, "cpu_seconds": sum(process.cpu_times()[:4])}
                process.kill()
                return result
            said.append(line)
    raise RuntimeError(f"The command ended before its first update:\n{''.join(said[-20:])}")


def _words(name: str, file: Path, folder: str) -> list[str]:
    if name == RIVAL:
        return ["-c", _TRL, DOLLY.model, str(file), folder, str(EXAMPLES)]
    paths = ["--model", DOLLY.model, "--dataset", str(file), "--output_dir", folder]
    flags = f"--per_device_train_batch_size {EXAMPLES} {_PLAINLY} {FLAGS[name]}"
    return ["-m", "hf_pack", "train", *paths, *flags.split()]
