"""Continue training ESM-2 on a FASTA file, or any masked LM on a text file.

    accelerate launch examples/protein_mlm.py --dataset proteome.fasta

It prints loss, perplexity, accuracy, precision, recall, F1 and MCC on the masked tokens of held-out sequences, before
and after. They do not depend on the batch size: no sequence is cut to fill a batch, and each one's mask is fixed.
"""

from dataclasses import dataclass, field

from peft import LoraConfig
from transformers import AutoModelForMaskedLM, AutoTokenizer, set_seed

from hf_pack import PackingArguments, PackingTrainer, load_examples
from hf_pack.scripts import (
    held_out,
    load_held_out,
    parse_flags,
    plain_errors,
    refuse_switches,
    save_config,
    weights_dtype,
)

METRICS = ["loss", "perplexity", "accuracy", "precision", "recall", "f1", "mcc"]


@dataclass
class Flags:
    dataset: str = field(metadata={"help": "A FASTA file, token shards, or anything else that load_examples reads."})
    eval_dataset: str | None = field(default=None, metadata={"help": "Default: a tenth of the data, at most 500."})
    model_name_or_path: str = "facebook/esm2_t6_8M_UR50D"
    lora: bool = False


def main() -> None:
    flags, args = parse_flags(
        Flags, PackingArguments, output_dir="outputs/protein_mlm", per_device_train_batch_size=4, num_train_epochs=1
    )
    refuse_switches(args)
    tokenizer = AutoTokenizer.from_pretrained(flags.model_name_or_path)
    data = load_examples(flags.dataset, tokenizer=tokenizer)
    train, evaluation = (
        (data, load_held_out(flags.eval_dataset, tokenizer=tokenizer)) if flags.eval_dataset else held_out(data, args)
    )
    set_seed(args.seed)
    trainer = PackingTrainer(
        model=AutoModelForMaskedLM.from_pretrained(
            flags.model_name_or_path, dtype=weights_dtype(args, frozen=flags.lora)
        ),
        args=args,
        train_dataset=train,
        eval_dataset=evaluation,
        processing_class=tokenizer,
        peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear") if flags.lora else None,
        eval_metrics=METRICS,
    )
    save_config(flags, args)
    before = trainer.evaluate()
    trainer.train(args.resume_from_checkpoint)
    after = trainer.evaluate()
    trainer.save_model()
    trainer.accelerator.print(f"{'':12}{'before':>10}{'after':>10}")
    for name in METRICS:
        trainer.accelerator.print(f"{name:12}{before[f'eval_{name}']:10.4f}{after[f'eval_{name}']:10.4f}")


if __name__ == "__main__":
    with plain_errors("protein_mlm.py"):
        main()
