"""Teach SmolVLM to answer questions about charts. It needs the images extra.

    accelerate launch examples/charts.py --dataset chartinsights.jsonl

Each line of the file has an `image`, as a path from the file's folder, a `question` and an `answer`. Whole charts are
held out, and it prints the exact match on their questions before and after. `hf-pack train` does this too, with
recipes/charts.yaml; copy this file to change more than flags can.
"""

from dataclasses import dataclass, field

from peft import LoraConfig
from transformers import AutoModelForImageTextToText, AutoProcessor, set_seed

from hf_pack import PackingArguments, PackingTrainer, load_examples
from hf_pack.scripts import held_out, parse_flags, plain_errors, refuse_switches, save_config, weights_dtype


@dataclass
class Flags:
    dataset: str = field(metadata={"help": "A file, a glob, a folder or a hub name."})
    model_name_or_path: str = "HuggingFaceTB/SmolVLM-256M-Instruct"
    longest_edge: int = field(default=512, metadata={"help": "Images are resized to this, and cut into tiles of 512."})


def main() -> None:
    flags, args = parse_flags(
        Flags,
        PackingArguments,
        output_dir="outputs/charts",
        per_device_train_batch_size=8,
        num_train_epochs=1,
        group_by_prefix=True,  # the questions on one chart share an update, in which the chart is computed once
        predict_with_generate=True,
        generation_max_new_tokens=16,
    )
    refuse_switches(args)
    train, evaluation = held_out(load_examples(flags.dataset), args)
    set_seed(args.seed)
    name, dtype = flags.model_name_or_path, weights_dtype(args, frozen=True)
    trainer = PackingTrainer(
        model=AutoModelForImageTextToText.from_pretrained(name, dtype=dtype),
        args=args,
        train_dataset=train,
        eval_dataset=evaluation,
        processing_class=AutoProcessor.from_pretrained(name, size={"longest_edge": flags.longest_edge}),
        peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"),
    )
    save_config(flags, args)
    before = trainer.evaluate()["eval_exact_match"]
    trainer.train(args.resume_from_checkpoint)
    trainer.save_model()
    after = trainer.evaluate()["eval_exact_match"]
    trainer.accelerator.print(
        f"Exact match on {len(evaluation)} held-out questions: {before:.1%} before, {after:.1%} after"
    )


if __name__ == "__main__":
    with plain_errors("charts.py"):
        main()
