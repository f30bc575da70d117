"""The same script, at a batch size of 4, with and without `enable_packing(model)`."""

import tempfile
from pathlib import Path
from typing import Any

import transformers

from benchmarks.contenders import build, timed
from benchmarks.pace import paced
from benchmarks.pairs import read_pairs
from benchmarks.workloads import SMOLLM, WORKLOADS, load_model, load_tokenizer, tokenise
from hf_pack import enable_packing

BATCH = 4
EXAMPLES, PAIRS, BLOCK, LONGEST_PAIR = 24, 8, 128, 512


def measure(folder: Path) -> dict[str, list[dict[str, Any]]]:
    examples = tokenise("dolly", str(folder / WORKLOADS["dolly"].file))[: 4 * EXAMPLES]
    ids = [token for example in examples for token in example["input_ids"]]
    blocks = [dict.fromkeys(["input_ids", "labels"], ids[at * BLOCK : (at + 1) * BLOCK]) for at in range(4 * BATCH)]
    scripts = {
        "Trainer on Dolly": ("trainer", examples[:EXAMPLES]),
        "TRL's DPOTrainer": ("dpo", read_pairs(folder)[:PAIRS]),
        "Trainer on blocks without padding": ("trainer", blocks),
    }
    return {
        name: [paced(f"benchmarks.one_line:{script}", data=data, packed=packed) for packed in (False, True)]
        for name, (script, data) in scripts.items()
    }


def trainer(data: list[dict[str, Any]], packed: bool) -> dict[str, Any]:
    model, tokenizer = load_model(WORKLOADS["dolly"]), load_tokenizer(WORKLOADS["dolly"])
    collator, model = transformers.DataCollatorForSeq2Seq(tokenizer), enable_packing(model) if packed else model
    with tempfile.TemporaryDirectory() as folder:
        common = {"output_dir": folder, "use_cpu": True, "per_device_train_batch_size": BATCH}
        warm_up = [{name: values[-16 - at :] for name, values in row.items()} for at, row in enumerate(data[:BATCH])]
        build("padded", model, tokenizer, collator, warm_up, common, {}).train()
        return timed(build("padded", model, tokenizer, collator, data, common, {}), data)


def dpo(data: list[dict[str, Any]], packed: bool) -> dict[str, Any]:
    """The reference is the model with its adapter off, so its cost is in the time."""
    from datasets import Dataset
    from peft import LoraConfig
    from trl import DPOConfig, DPOTrainer

    model = load_model(WORKLOADS["dolly"], lora=False)
    with tempfile.TemporaryDirectory() as folder:
        plain = {"bf16": False, "gradient_checkpointing": False, "save_strategy": "no", "disable_tqdm": True}
        args = DPOConfig(
            folder,
            use_cpu=True,
            per_device_train_batch_size=BATCH,
            num_train_epochs=1,
            max_length=LONGEST_PAIR,
            **plain,
        )
        script = DPOTrainer(
            enable_packing(model) if packed else model,
            args=args,
            train_dataset=Dataset.from_list(data),
            processing_class=transformers.AutoTokenizer.from_pretrained(f"{SMOLLM}-Instruct"),
            peft_config=LoraConfig(r=16, target_modules="all-linear"),
        )
        batch = script.data_collator(list(script.train_dataset))
        rows = [
            {"input_ids": ids[mask > 0].tolist()}
            for ids, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True)
        ]
        start = batch["input_ids"][:2, :8]
        model.model(start, attention_mask=(start * 0 + 1).tril(6)).last_hidden_state[:, 0].sum().backward()  # a warm-up
        model.zero_grad()
        return timed(script, rows)
