"""Train a text encoder for retrieval with in-batch negatives, on a file of questions and the texts that answer them.

    accelerate launch examples/embeddings.py --dataset pairs.jsonl

Every other document of a batch is a negative, so a larger batch teaches more. It needs no more memory than one pass
and the embeddings. It prints the held-out loss, and how often a question finds its document, before and after.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from peft import LoraConfig
from transformers import AutoModel, AutoTokenizer, set_seed

from hf_pack import Objective, PackingArguments, PackingTrainer, States, load_examples
from hf_pack.scripts import (
    held_out,
    load_held_out,
    parse_flags,
    plain_errors,
    refuse_switches,
    save_config,
    weights_dtype,
)


@dataclass
class Flags:
    dataset: str = field(metadata={"help": "A file or a hub name."})
    eval_dataset: str | None = field(default=None, metadata={"help": "Default: a tenth of the data, at most 500."})
    model_name_or_path: str = "distilbert/distilbert-base-uncased"
    query_column: str | None = field(default=None, metadata={"help": "Default: the first column."})
    document_column: str | None = field(default=None, metadata={"help": "Default: the second column."})
    scale: float = field(default=20.0, metadata={"help": "What cosine similarities are multiplied by."})
    lora: bool = field(default=False, metadata={"help": "Train adapters instead of the encoder's weights."})


class InBatchNegatives(Objective):
    sequences = ("query", "document")
    couples_examples = True

    def __init__(self, query_column: str, document_column: str, scale: float) -> None:
        self.query_column, self.document_column, self.scale = query_column, document_column, scale

    def encode(self, record: Mapping[str, Any]) -> dict[str, Any]:
        return {"query": record[self.query_column], "document": record[self.document_column]}

    def loss(self, states: States) -> dict[str, torch.Tensor]:
        queries, documents = (F.normalize(states[name].pool("mean").float()) for name in self.sequences)
        with torch.autocast(queries.device.type, enabled=False):  # half precision would blur close similarities
            scores = self.scale * queries @ documents.T  # [examples, examples]
        right = torch.arange(len(scores), device=scores.device)
        return {"loss": F.cross_entropy(scores, right, reduction="none"), "found": scores.argmax(1) == right}


def main() -> None:
    flags, args = parse_flags(
        Flags,
        PackingArguments,
        output_dir="outputs/embeddings",
        packing_ratio=1,  # so that the batch size is the number of documents to choose from
        per_device_train_batch_size=64,
        per_device_eval_batch_size=64,
        num_train_epochs=1,
    )
    refuse_switches(args)
    data = load_examples(flags.dataset)
    columns = [flags.query_column or data.column_names[0], flags.document_column or data.column_names[:2][-1]]
    if len(set(columns) & set(data.column_names)) < 2:
        raise ValueError(f"The columns are {data.column_names}. Name two with --query_column and --document_column.")
    train, evaluation = (
        (data, load_held_out(flags.eval_dataset)) if flags.eval_dataset else held_out(data, args, by=columns[0])
    )
    set_seed(args.seed)
    encoder = AutoModel.from_pretrained(flags.model_name_or_path, dtype=weights_dtype(args, frozen=flags.lora))
    trainer = PackingTrainer(
        model=encoder,
        args=args,
        train_dataset=train,
        eval_dataset=evaluation,
        processing_class=AutoTokenizer.from_pretrained(flags.model_name_or_path),
        peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear") if flags.lora else None,
        objective=InBatchNegatives(columns[0], columns[1], flags.scale),
    )
    trainer.accelerator.print(f"Queries are {columns[0]!r} and documents are {columns[1]!r}.")
    save_config(flags, args)
    before = trainer.evaluate()
    trainer.train(args.resume_from_checkpoint)
    after = trainer.evaluate()
    trainer.save_model()
    trainer.accelerator.print(
        f"Found in their batch: {before['eval_found']:.1%} before, {after['eval_found']:.1%} after"
    )
    trainer.accelerator.print(f"Held-out loss: {before['eval_loss']:.3f} before, {after['eval_loss']:.3f} after")


if __name__ == "__main__":
    with plain_errors("embeddings.py"):
        main()
