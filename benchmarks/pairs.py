"""One epoch of DPO, with the reference's cost, against TRL's DPOTrainer."""

import io
import json
import tempfile
import time
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake

from benchmarks.contenders import spread_sample
from benchmarks.harness import peak_rss_gib
from benchmarks.markdown import stored, table
from benchmarks.training import ROUNDS, Run, in_processes
from benchmarks.workloads import OURS, WORKLOADS, SetUp, count_tokens, load_model, load_tokenizer, twin
from hf_pack import PackingArguments, PackingTrainer
from hf_pack.core.text import GIB

FILE, PAIRS = "dpo_en_demo.json", 6
SET_UPS = [SetUp(OURS, 1), SetUp("TRL", 2), SetUp("TRL", 1)]  # the larger first, while no other holds memory
_ROLES = {"human": "user", "gpt": "assistant", "system": "system"}


def read_pairs(folder: Path) -> list[dict[str, Any]]:
    """In TRL's shape."""

    def turns(*messages: dict[str, str]) -> list[dict[str, str]]:
        return [{"role": _ROLES[message["from"]], "content": message["value"]} for message in messages]

    return [
        {"prompt": turns(*row["conversations"]), "chosen": turns(row["chosen"]), "rejected": turns(row["rejected"])}
        for row in json.loads((folder / FILE).read_text())
    ]


def measure(folder: Path) -> list[Run]:
    tokenizer = load_tokenizer(WORKLOADS["dolly"])

    def both_sides(pair: dict[str, Any]) -> list[int]:
        chats = (pair["prompt"] + pair[side] for side in ("chosen", "rejected"))
        return [token for chat in chats for token in tokenizer.apply_chat_template(chat)["input_ids"]]

    sample = spread_sample([{"input_ids": both_sides(pair), "pair": pair} for pair in read_pairs(folder)], PAIRS)
    return in_processes(SET_UPS, f"{__name__}:contender", (sample,), ROUNDS)


def contender(set_up: SetUp, sample: list[dict[str, Any]]) -> "Epoch":
    model, tokenizer = load_model(WORKLOADS["dolly"]), load_tokenizer(WORKLOADS["dolly"])
    return Epoch(set_up, model, tokenizer, sample, {"use_cpu": True, "bf16": False})


@dataclass
class Epoch:
    set_up: SetUp
    model: Any
    tokenizer: Any
    sample: list[dict[str, Any]]
    common: dict[str, Any]
    computed: list[int] = field(default_factory=list)

    def run(self) -> Run:
        """All of `train()` is timed, so hf_pack's checks at start-up are inside."""
        with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
            if not self.computed:
                self._trainer(sorted(self.sample, key=lambda own: len(own["input_ids"]))[:2], folder).train()
            trainer, self.computed = self._trainer(self.sample, folder), []
            trainer.model.get_input_embeddings().register_forward_pre_hook(self._count)
            started = time.monotonic()
            trainer.train()
            seconds = time.monotonic() - started
        peak = torch.cuda.max_memory_allocated() / GIB if trainer.args.device.type == "cuda" else peak_rss_gib()
        return {
            "tokens": count_tokens(self.sample),
            "seconds": seconds,
            "peak_gib": peak,
            "computed": sum(self.computed),
        }

    def _count(self, module: Any, inputs: tuple[Any]) -> None:
        self.computed.append(0 if is_fake(inputs[0]) else inputs[0].numel())

    def _trainer(self, sample: list[dict[str, Any]], folder: str) -> Any:
        (name, size), model, records = self.set_up, twin(self.model), [own["pair"] for own in sample]
        common: dict[str, Any] = {
            "per_device_train_batch_size": size,
            "gradient_accumulation_steps": PAIRS // size,
            "max_length": None,
        }
        common |= {"num_train_epochs": 1, "save_strategy": "no", "disable_tqdm": True, "learning_rate": 1e-6}
        given: dict[str, Any] = {"gradient_checkpointing": False} | common | self.common
        if name == OURS:
            args = PackingArguments(folder, packing_ratio=1, **given)
            return PackingTrainer(model, args, train_dataset=records, processing_class=self.tokenizer)
        from datasets import Dataset
        from trl import DPOConfig, DPOTrainer

        return DPOTrainer(
            model,
            args=DPOConfig(folder, **given),
            train_dataset=Dataset.from_list(records),
            processing_class=self.tokenizer,
        )


def pairs() -> str:
    runs = stored("pairs")["results"]
    best = max(run["speed"] for run in runs[1:])
    rows = [
        [
            run["name"],
            run["batch_size"],
            f"{run['speed']:.0f}",
            f"{run['speed'] / best:.2f}x",
            ", ".join(f"{own:.0f}" for own in run["speeds"]),
            f"{run['tokens']:,}",
            f"{run['computed']:,}",
            f"{run['peak_gib']:.1f}",
        ]
        if run["speed"]
        else [run["name"], run["batch_size"], run["failed"]]
        for run in runs
    ]
    return table(["", "batch", "tokens/s", "vs best other", "runs", "tokens", "computed", "peak GiB"], rows)
