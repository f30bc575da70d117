"""Trains with another tool, through that tool's own entry point: `ENVIRONMENT/bin/python tool_worker.py TOOL`.

Each line of the input is a `Job`, and each line of the output its result. What the tool prints goes to stderr.
This runs in the tool's environment, so it imports nothing of hf_pack, and no library before the tool.
"""

import gc
import json
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from importlib import import_module, metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

RANK = 16
LAYERS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
PAD = 0  # in no example
PACKING = "packing"
PADDING_FREE = "padding-free"
GROUPED = "group_by_length"


class Job(NamedTuple):
    """One epoch."""

    model: str  # a folder, whose tokenizer reads each `word` as its token
    examples: list[dict[str, list[int]]]
    batching: str  # one of the three above, or "" for none
    batch_size: int
    accumulation: int
    max_length: int  # of an example or a pack
    dtype: str
    gpu_bytes: int  # the cap; 0 on a CPU

    def arguments(self, folder: Path) -> dict[str, Any]:
        """Those that all three tools name as Transformers does."""
        return {
            "output_dir": str(folder / "output"),
            "gradient_accumulation_steps": self.accumulation,
            "gradient_checkpointing": False,
            "learning_rate": 5e-5,
            "logging_steps": 1,
            "save_strategy": "no",
            "bf16": self.dtype == "bfloat16",
            "fp16": self.dtype == "float16",
        }

    def trainer_arguments(self, folder: Path) -> dict[str, Any]:
        grouping = {"train_sampling_strategy": GROUPED} if self.batching == GROUPED else {}
        return self.arguments(folder) | {
            "per_device_train_batch_size": self.batch_size,
            "num_train_epochs": 1,
            "use_cpu": not self.gpu_bytes,
            "report_to": "none",
            "logging_nan_inf_filter": False,  # with it, the loop waits for the card after every batch
            **grouping,
        }

    def has(self, package: str) -> bool:
        """Whether this package of GPU kernels can be used."""
        return bool(self.gpu_bytes and find_spec(package))


class Batch(NamedTuple):
    """Tensors, which are read only when the clock has stopped."""

    input_ids: Any
    targets: Any
    summed_loss: Any


def word(token: int) -> str:
    return f"<{token}>"


def axolotl(job: Job, folder: Path, callback: Any) -> None:
    from axolotl.cli.config import load_cfg
    from axolotl.common.datasets import load_datasets
    from axolotl.train import execute_training, setup_model_and_trainer

    rows = [example | {"attention_mask": [1] * len(example["input_ids"])} for example in job.examples]
    (folder / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    config = job.arguments(folder) | {
        "base_model": job.model,
        "datasets": [{"path": str(folder / "data.jsonl"), "ds_type": "json", "type": None}],
        "dataset_prepared_path": str(folder / "prepared"),
        "skip_prepare_dataset": job.batching != PACKING,
        "dataset_num_proc": 1,
        "adapter": "lora",
        "lora_r": RANK,
        "lora_alpha": RANK,
        "lora_dropout": 0.0,
        "lora_target_linear": True,
        "micro_batch_size": job.batch_size,
        "num_epochs": 1,
        "sequence_len": job.max_length,
        "sample_packing": job.batching == PACKING,
        "group_by_length": job.batching == GROUPED,
        "pad_to_sequence_len": False,
        "dataloader_drop_last": False,
        "dataloader_num_workers": 0,  # starting one would weigh on so short an epoch
        "include_tkps": False,  # its count of tokens waits for the card after every batch
        "attn_implementation": "flash_attention_2" if job.has("flash_attn") else "sdpa",
    }
    if not job.gpu_bytes:  # these are on by default, and need a GPU
        config |= {f"lora_{part}_kernel": False for part in ("mlp", "qkv", "o", "embedding")} | {"sdpa_varlen": False}
    if job.has("liger_kernel"):
        config |= {f"liger_{part}": True for part in ("rope", "rms_norm", "fused_linear_cross_entropy")}
        config["plugins"] = ["axolotl.integrations.liger.LigerPlugin"]
    (folder / "config.yaml").write_text(import_module("yaml").safe_dump(config))
    settings = load_cfg(str(folder / "config.yaml"))
    trainer = setup_model_and_trainer(settings, load_datasets(cfg=settings))[0]
    trainer.add_callback(callback)
    execute_training(settings, trainer, None)


def llamafactory(job: Job, folder: Path, callback: Any) -> None:
    """It packs only what it has tokenised itself, so it is given text."""
    from llamafactory.train.tuner import run_exp

    def record(example: dict[str, list[int]]) -> dict[str, str]:
        words, prompt = list(map(word, example["input_ids"])), example["labels"].count(-100)
        return {"instruction": " ".join(words[:prompt]), "input": "", "output": " ".join(words[prompt:])}

    (folder / "data.json").write_text(json.dumps(list(map(record, job.examples))))
    (folder / "dataset_info.json").write_text(json.dumps({"data": {"file_name": "data.json"}}))
    config = job.trainer_arguments(folder) | {
        "model_name_or_path": job.model,
        "stage": "sft",
        "do_train": True,
        "dataset": "data",
        "dataset_dir": str(folder),
        "template": "empty",
        "cutoff_len": job.max_length,
        "finetuning_type": "lora",
        "lora_rank": RANK,
        "lora_alpha": RANK,
        "lora_dropout": 0.0,
        "lora_target": "all",
        "neat_packing": job.batching == PACKING,
        "disable_gradient_checkpointing": True,
        "flash_attn": "fa2" if job.has("flash_attn") else "sdpa",
        "enable_liger_kernel": job.has("liger_kernel"),
    }
    run_exp(config, callbacks=[callback])


def unsloth(job: Job, folder: Path, callback: Any) -> None:
    import torch
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer
    from unsloth import FastLanguageModel

    model, tokenizer = FastLanguageModel.from_pretrained(
        job.model,
        max_seq_length=job.max_length,
        dtype=getattr(torch, job.dtype),
        load_in_4bit=False,
        use_gradient_checkpointing=False,
    )
    model = FastLanguageModel.get_peft_model(
        model, r=RANK, target_modules=LAYERS, lora_alpha=RANK, lora_dropout=0, use_gradient_checkpointing=False
    )
    packs = job.batching == PACKING
    batching = {"packing": packs, "padding_free": packs or job.batching == PADDING_FREE}
    args = SFTConfig(**job.trainer_arguments(folder), **batching, max_length=job.max_length if packs else None)
    data = Dataset.from_list(job.examples)
    SFTTrainer(model=model, args=args, train_dataset=data, processing_class=tokenizer, callbacks=[callback]).train()


TOOLS: dict[str, Callable[[Job, Path, Any], None]] = {
    "axolotl": axolotl,
    "llamafactory": llamafactory,
    "unsloth": unsloth,
}


def measure(tool: str, job: Job) -> dict[str, Any]:
    """From the first batch to the last update, with a count of what the model was given meanwhile."""
    import_module(tool)  # unsloth must come before Transformers
    import torch
    from transformers import TrainerCallback

    batches: list[Batch] = []
    result: dict[str, Any] = {}

    def record(model: torch.nn.Module, args: Any, inputs: dict[str, Any], output: Any) -> None:
        targets = (inputs["labels"] != -100).sum()
        divisor = inputs.get("num_items_in_batch")
        loss = output.loss.detach() * (targets if divisor is None else divisor)
        batches.append(Batch(inputs["input_ids"], targets, loss))

    def now() -> float:
        if job.gpu_bytes:
            torch.cuda.synchronize()
        return time.perf_counter()

    class Observer(TrainerCallback):
        def on_train_begin(self, *args: Any, model: torch.nn.Module, **kwargs: Any) -> None:
            model.register_forward_hook(record, with_kwargs=True)
            frozen = next(weight for name, weight in model.named_parameters() if "up_proj.base_layer" in name)
            result["trained_weights"] = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
            result["dtype"] = str(frozen.dtype).removeprefix("torch.")
            result["checkpointing"] = model.is_gradient_checkpointing
            gc.freeze()  # a tool may collect once an epoch, which would weigh on so short a one
            self.started = now()

        def on_step_end(self, args: Any, state: Any, *others: Any, **kwargs: Any) -> None:
            result.update(seconds=now() - self.started, updates=state.global_step)

        def on_log(self, *args: Any, logs: dict[str, float], **kwargs: Any) -> None:
            if "loss" in logs:
                result.setdefault("logged_loss", float(logs["loss"]))

    if job.gpu_bytes:
        torch.cuda.set_per_process_memory_fraction(min(1.0, job.gpu_bytes / torch.cuda.mem_get_info()[1]))
        torch.backends.cuda.enable_cudnn_sdp(False)  # as for every other contender
    with tempfile.TemporaryDirectory(dir=".") as folder:
        TOOLS[tool](job, Path(folder).absolute(), Observer())
    targets = sum(int(batch.targets) for batch in batches)
    return result | {
        "tokens": sum(int((batch.input_ids != PAD).sum()) for batch in batches),
        "computed": sum(batch.input_ids.numel() for batch in batches),
        "targets": targets,
        "loss": sum(float(batch.summed_loss) for batch in batches) / targets,  # a tool may log a mean of means
    }


def versions(tool: str) -> dict[str, str]:
    installed = {package.name.lower().replace("-", "_"): package.version for package in metadata.distributions()}
    names = (tool, "unsloth_zoo", "torch", "transformers", "peft", "trl", "flash_attn")
    return {name: installed[name] for name in names if name in installed}


def main(tool: str) -> None:
    results = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for line in sys.stdin:
        try:
            result = measure(tool, Job(**json.loads(line)))
        except Exception as error:
            traceback.print_exc()
            result = {"failed": f"{type(error).__name__}: {error}"}
        gc.unfreeze()
        gc.collect()
        if "torch" in sys.modules:
            sys.modules["torch"].cuda.empty_cache()  # the others run while this process waits
        print(json.dumps(result | {"versions": versions(tool)}), file=results, flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
