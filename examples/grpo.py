"""GRPO on GSM8K's word problems, with TRL's trainer and one line of hf_pack. It needs `pip install trl`.

    accelerate launch examples/grpo.py --dataset train.jsonl

The file has a `question` and an `answer` that ends in "#### 18" on each line, as in openai/grade-school-math. Sampling
and rewards are TRL's. The line has each question computed once for its eight answers, when they are sampled and when
they are learned from. It prints the share of right answers to held-out questions, before and after.
"""

import re
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from datasets import load_dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, set_seed
from trl import GRPOConfig, GRPOTrainer

from hf_pack import enable_packing
from hf_pack.scripts import keep_earlier_work, parse_flags, plain_errors, weights_dtype

INSTRUCTION = "Solve the problem in a few short steps. End your reply with the result as a number."
NUMBER = re.compile(r"-?\d[\d,]*(?:\.\d+)?")


@dataclass
class Flags:
    dataset: str = field(metadata={"help": "A JSONL file with a question and an answer on each line."})
    model_name_or_path: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    held_out: int = field(default=32, metadata={"help": "Questions to evaluate on."})


def last_number(text: str) -> Decimal | None:
    numbers = NUMBER.findall(text)
    return Decimal(numbers[-1].replace(",", "")) if numbers else None


def is_right(completions: list[list[dict[str, str]]], answer: list[str], **_: Any) -> list[float]:
    replies = (last_number(completion[-1]["content"]) for completion in completions)
    pairs = zip(replies, map(last_number, answer), strict=True)
    return [float(reply is not None and reply == wanted) for reply, wanted in pairs]


def as_chat(record: dict[str, str]) -> dict[str, Any]:
    return {"prompt": [{"role": "user", "content": f"{INSTRUCTION}\n\n{record['question']}"}]}


def main() -> None:
    flags, args = parse_flags(
        Flags,
        GRPOConfig,
        output_dir="outputs/grpo",
        per_device_train_batch_size=8,
        gradient_accumulation_steps=4,
        max_completion_length=192,
        learning_rate=5e-5,
        num_train_epochs=1,
    )
    data = load_dataset("json", data_files=flags.dataset, split="train").map(as_chat)
    parts = data.train_test_split(flags.held_out, seed=args.seed)
    set_seed(args.seed)
    model = AutoModelForCausalLM.from_pretrained(flags.model_name_or_path, dtype=weights_dtype(args, frozen=True))
    enable_packing(model)
    trainer = GRPOTrainer(
        model,
        reward_funcs=is_right,
        args=args,
        train_dataset=parts["train"],
        eval_dataset=parts["test"],
        processing_class=AutoTokenizer.from_pretrained(flags.model_name_or_path, padding_side="left"),
        peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"),
    )
    before = trainer.evaluate()["eval_reward"]
    keep_earlier_work(trainer)
    trainer.train(args.resume_from_checkpoint)
    after = trainer.evaluate()["eval_reward"]
    trainer.save_model()
    trainer.accelerator.print(f"Right answers: {before:.1%} before, {after:.1%} after")


if __name__ == "__main__":
    with plain_errors("grpo.py"):
        main()
