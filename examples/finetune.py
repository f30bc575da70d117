"""Finetune a causal or encoder-decoder language model, with LoRA unless told otherwise.

    accelerate launch examples/finetune.py
    accelerate launch examples/finetune.py --model_name_or_path M --dataset FILE_OR_HUB_NAME --output_dir out

With no flags, SmolLM2-135M-Instruct learns to write docstrings for functions of Python's standard library. It prints
the held-out loss before and after, and saves an adapter that plain `peft` loads. Every `PackingArguments` field is a
flag too. On a GPU it trains in bf16, or in fp16 where there is none, unless a flag says otherwise.
"""

import ast
import random
import sysconfig
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from peft import LoraConfig
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, BitsAndBytesConfig

from hf_pack import PackingArguments, PackingTrainer, load_examples
from hf_pack.scripts import held_out, load_held_out, load_tokenizer, parse_flags, plain_errors, weights_dtype

DOCSTRING_EXAMPLES = 220


@dataclass
class Flags:
    model_name_or_path: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    dataset: list[str] | None = field(default=None, metadata={"help": "Files, globs, folders or hub names."})
    dataset_config: str | None = field(default=None, metadata={"help": "The configuration of a hub dataset."})
    dataset_split: str = "train"
    eval_dataset: str | None = field(default=None, metadata={"help": "Default: a tenth of the data, at most 500."})
    eval_dataset_split: str | None = field(default=None, metadata={"help": "Default: validation, or else test."})
    streaming: bool = field(default=False, metadata={"help": "Read the data as a stream. Needs --max_steps."})
    chat_template: str | None = field(default=None, metadata={"help": "A Jinja file to use as the chat template."})
    lora: bool = field(default=True, metadata={"help": "--no_lora trains all weights."})
    lora_r: int = 16
    lora_alpha: int = 32
    lora_dropout: float = 0.0
    lora_target_modules: list[str] | None = field(default=None, metadata={"help": "Default: all linear layers."})
    load_in_4bit: bool = field(default=False, metadata={"help": "QLoRA. Needs the qlora extra."})
    merge: bool = field(default=False, metadata={"help": "Also save a plain model, in output_dir/merged."})
    trust_remote_code: bool = False


def docstring_pairs() -> list[dict[str, str]]:
    """Short functions of the standard library without their docstrings, and those docstrings."""
    pairs = {}
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.FunctionDef) and len(node.body) > 1 and (docstring := ast.get_docstring(node)):
                node.body = node.body[1:]
                if len(code := ast.unparse(node)) < 900 and len(docstring) < 600:
                    pairs[code] = {
                        "instruction": f"Write the docstring of this function.\n\n{code}",
                        "response": docstring,
                    }
    return random.Random(0).sample(list(pairs.values()), min(DOCSTRING_EXAMPLES, len(pairs)))


def load_data(flags: Flags, tokenizer: Any) -> tuple[Any, ...]:
    """What to train on and what to evaluate. Several datasets are a dict, and each has a part held out."""
    names, config = flags.dataset or [], flags.dataset_config
    where = {"name": config, "split": flags.dataset_split, "streaming": flags.streaming, "tokenizer": tokenizer}
    train = {name: load_examples(name, **where) for name in names} or {"docstrings": docstring_pairs()}
    if name := flags.eval_dataset:
        config = config if name in names else None
        evaluation = {name: load_held_out(name, flags.eval_dataset_split, name=config, tokenizer=tokenizer)}
        if name in names and next(iter(evaluation[name])) == next(iter(train[name])):
            warnings.warn(f"{name} is both trained on and evaluated.", stacklevel=2)
    else:
        parts = {name: held_out(data) for name, data in train.items()}
        train, evaluation = ({name: part[side] for name, part in parts.items()} for side in (0, 1))
    return tuple(own if len(own) > 1 else own.popitem()[1] for own in (train, evaluation))


def held_out_loss(trainer: PackingTrainer) -> str:
    return ", ".join(f"{value:.3f}" for name, value in trainer.evaluate().items() if name.endswith("_loss"))


def load_model(flags: Flags, args: Any) -> Any:
    dtype = weights_dtype(args, frozen=flags.lora)
    options: dict[str, Any] = {"dtype": dtype}
    if flags.load_in_4bit:
        options["device_map"] = {"": args.device}
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
        )
    config = AutoConfig.from_pretrained(flags.model_name_or_path, trust_remote_code=flags.trust_remote_code)
    kind = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    return kind.from_pretrained(flags.model_name_or_path, trust_remote_code=flags.trust_remote_code, **options)


def main() -> None:
    flags, args = parse_flags(
        Flags,
        PackingArguments,
        output_dir="outputs/finetune",
        per_device_train_batch_size=2,
        num_train_epochs=1,
        learning_rate=None,
    )
    if not flags.lora and (flags.load_in_4bit or flags.merge):
        raise ValueError("--load_in_4bit and --merge need adapters. Remove them, or remove --no_lora.")
    args.learning_rate = (3e-4 if flags.lora else 2e-5) if args.learning_rate is None else args.learning_rate
    tokenizer = load_tokenizer(flags.model_name_or_path, flags.trust_remote_code)
    if flags.chat_template:
        tokenizer.chat_template = Path(flags.chat_template).read_text(encoding="utf-8")
    train, evaluation = load_data(flags, tokenizer)

    targets = flags.lora_target_modules or "all-linear"
    lora = LoraConfig(
        r=flags.lora_r, lora_alpha=flags.lora_alpha, lora_dropout=flags.lora_dropout, target_modules=targets
    )
    trainer = PackingTrainer(
        model=load_model(flags, args),
        args=args,
        train_dataset=train,
        eval_dataset=evaluation,
        processing_class=tokenizer,
        peft_config=lora if flags.lora else None,
    )
    before = held_out_loss(trainer)
    trainer.train(args.resume_from_checkpoint)
    after = held_out_loss(trainer)
    trainer.save_model()
    if flags.merge:
        trainer.save_merged_model(Path(args.output_dir, "merged"))
    trainer.accelerator.print(f"Held-out loss: {before} before, {after} after. Saved in {args.output_dir}.")


if __name__ == "__main__":
    with plain_errors("finetune.py"):
        main()
