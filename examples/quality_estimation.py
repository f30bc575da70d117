"""Train a COMET-style model that scores translations, on a file with the columns src, mt, score and perhaps ref.

    accelerate launch examples/quality_estimation.py --dataset scores.csv

It shows how a module of one's own packs its encoder: the forward takes `pack` and hands it to `encode_pack`. An
example's texts are encoded separately, in the same pass. It prints Kendall, Spearman and Pearson on held-out rows.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from peft import LoraConfig
from torch import nn
from transformers import AutoModel, AutoTokenizer, TrainerCallback, set_seed

from hf_pack import PackingArguments, PackingTrainer, encode_pack, load_examples
from hf_pack.scripts import held_out, load_held_out, parse_flags, plain_errors, weights_dtype

METRICS = ["kendall", "spearman", "pearson"]


@dataclass
class Flags:
    dataset: str = field(metadata={"help": "A file with the columns src, mt, score and perhaps ref."})
    eval_dataset: str | None = field(default=None, metadata={"help": "Default: a tenth of the data, at most 500."})
    model_name_or_path: str = "FacebookAI/xlm-roberta-base"
    lora: bool = field(default=False, metadata={"help": "Train adapters instead of the encoder's weights."})
    frozen_share: float = field(default=0.3, metadata={"help": "Share of the first epoch that trains the head only."})


class QualityEstimator(nn.Module):
    """Compares the translation's mean vector with those of the other texts."""

    couples_examples = False  # each is scored alone, so a large batch can be divided instead of being run twice

    def __init__(self, encoder: Any, others: list[str]) -> None:
        super().__init__()
        self.encoder, self.others = encoder, others
        width = encoder.config.hidden_size
        self.head = nn.Sequential(
            nn.Linear((1 + 3 * len(others)) * width, width), nn.Tanh(), nn.Dropout(0.1), nn.Linear(width, 1)
        )

    def forward(self, pack: Any, labels: torch.Tensor | None = None) -> dict[str, torch.Tensor]:
        states = encode_pack(self.encoder, pack)
        translation = states["mt"].pool("mean")  # [examples, D]
        features = [translation]
        for name in self.others:
            other = states[name].pool("mean")
            features += [other, translation * other, (translation - other).abs()]
        scores = self.head(torch.cat(features, dim=-1)).squeeze(-1)
        loss = {} if labels is None else {"loss": nn.functional.mse_loss(scores.float(), labels.float())}
        return loss | {"logits": scores}


class UnfreezeLater(TrainerCallback):
    """Freezes after the optimizer and DDP have taken note of the parameters, so that unfreezing needs neither anew."""

    def __init__(self, encoder: nn.Module, share: float) -> None:
        self.parameters = [parameter for parameter in encoder.parameters() if parameter.requires_grad]
        self.share = share

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        for parameter in self.parameters:
            parameter.requires_grad_((state.epoch or 0) >= self.share)


def main() -> None:
    flags, args = parse_flags(
        Flags,
        PackingArguments,
        output_dir="outputs/quality_estimation",
        per_device_train_batch_size=4,
        num_train_epochs=1,
        freeze_embeddings=True,
    )
    data = load_examples(flags.dataset)
    if not {"src", "mt", "score"} <= set(data.column_names):
        raise ValueError(f"The columns are {data.column_names}, but src, mt and score are needed.")
    train, evaluation = (data, load_held_out(flags.eval_dataset)) if flags.eval_dataset else held_out(data)
    set_seed(args.seed)
    encoder = AutoModel.from_pretrained(flags.model_name_or_path, dtype=weights_dtype(args, frozen=flags.lora))
    encoder.pooler = None
    trainer = PackingTrainer(
        model=QualityEstimator(encoder, [name for name in ("src", "ref") if name in data.column_names]),
        args=args,
        train_dataset=train,
        eval_dataset=evaluation,
        processing_class=AutoTokenizer.from_pretrained(flags.model_name_or_path),
        peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear") if flags.lora else None,
        eval_metrics=METRICS,
    )
    trainer.add_callback(UnfreezeLater(encoder, flags.frozen_share))
    trainer.train(args.resume_from_checkpoint)
    metrics = trainer.evaluate()
    trainer.save_model()
    trainer.accelerator.print("  ".join(f"{name} {metrics[f'eval_{name}']:.3f}" for name in METRICS))


if __name__ == "__main__":
    with plain_errors("quality_estimation.py"):
        main()
