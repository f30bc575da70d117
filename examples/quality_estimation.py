"""Train a COMET-style model that scores translations, on a file with the columns src, mt, score and perhaps ref.

    accelerate launch examples/quality_estimation.py --dataset scores.csv
    python examples/quality_estimation.py --load outputs/quality_estimation --score new.csv

It shows how a module of one's own packs its encoder: the forward takes `pack` and hands it to `encode_pack`. An
example's texts are encoded separately, in the same pass. It prints Kendall, Spearman and Pearson on held-out rows.
With `--score`, it writes the rows of that file to `output_dir/scores.csv`, each with its `prediction`.
"""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel
from safetensors.torch import load_model
from torch import nn
from transformers import AutoModel, AutoTokenizer, TrainerCallback, set_seed

from hf_pack import PackingArguments, PackingTrainer, encode_pack, load_examples
from hf_pack.scripts import (
    held_out,
    load_held_out,
    parse_flags,
    plain_errors,
    refuse_switches,
    save_config,
    save_with_column,
    weights_dtype,
)

METRICS = ["kendall", "spearman", "pearson"]
DESCRIPTION, FORMAT_VERSION = "estimator.json", 1


@dataclass
class Flags:
    dataset: str | None = field(
        default=None, metadata={"help": "A file with the columns src, mt, score and perhaps ref."}
    )
    eval_dataset: str | None = field(default=None, metadata={"help": "Default: a tenth of the data, at most 500."})
    model_name_or_path: str = "FacebookAI/xlm-roberta-base"
    lora: bool = field(default=False, metadata={"help": "Train adapters instead of the encoder's weights."})
    frozen_share: float = field(default=0.3, metadata={"help": "Share of the first epoch that trains the head only."})
    load: str | None = field(default=None, metadata={"help": "The output_dir of an earlier run, to score with."})
    score: str | None = field(default=None, metadata={"help": "A file with the columns src, mt and perhaps ref."})


class QualityEstimator(nn.Module):
    """Compares the translation's mean vector with those of the other texts."""

    couples_examples = False  # each is scored alone, so a large batch can be divided instead of being run twice

    def __init__(self, encoder: Any, others: list[str]) -> None:
        super().__init__()
        self.encoder, self.others = encoder, others
        width, dropout = encoder.config.hidden_size, getattr(encoder.config, "hidden_dropout_prob", 0.1)
        self.head = nn.Sequential(
            nn.Linear((1 + 3 * len(others)) * width, width), nn.Tanh(), nn.Dropout(dropout), nn.Linear(width, 1)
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


def build(name: str, others: list[str], dtype: str) -> QualityEstimator:
    encoder = AutoModel.from_pretrained(name, dtype=dtype)
    encoder.pooler = None
    return QualityEstimator(encoder, others)


def load(folder: Path, flags: Flags, args: Any, columns: list[str]) -> tuple[nn.Module, list[str]]:
    """A saved estimator, and the columns that it reads beside mt. Release 0.1.0 saved no description."""
    saved: dict[str, Any] = {
        "version": 1,
        "encoder": flags.model_name_or_path,
        "others": [own for own in ("src", "ref") if own in columns],
    }
    saved = json.loads((folder / DESCRIPTION).read_bytes()) if (folder / DESCRIPTION).exists() else saved
    if saved["version"] > FORMAT_VERSION:
        raise ValueError(f"{folder} was written by a newer hf_pack. Upgrade to load it.")
    adapter = (folder / "adapter_config.json").exists()
    model = build(saved["encoder"], saved["others"], weights_dtype(args, frozen=adapter))
    if not adapter:
        load_model(model, folder / "model.safetensors")
    return PeftModel.from_pretrained(model, folder) if adapter else model, saved["others"]


def train(flags: Flags, args: Any, dataset: str) -> None:
    data = load_examples(dataset)
    if not {"src", "mt", "score"} <= set(data.column_names):
        raise ValueError(f"The columns are {data.column_names}, but src, mt and score are needed.")
    rows, evaluation = (data, load_held_out(flags.eval_dataset)) if flags.eval_dataset else held_out(data, args)
    set_seed(args.seed)
    others = [name for name in ("src", "ref") if name in data.column_names]
    model = build(flags.model_name_or_path, others, weights_dtype(args, frozen=flags.lora))
    trainer = PackingTrainer(
        model=model,
        args=args,
        train_dataset=rows,
        eval_dataset=evaluation,
        processing_class=AutoTokenizer.from_pretrained(flags.model_name_or_path),
        peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear") if flags.lora else None,
        eval_metrics=METRICS,
    )
    trainer.add_callback(UnfreezeLater(model.encoder, flags.frozen_share))
    save_config(flags, args)
    trainer.train(args.resume_from_checkpoint)
    metrics = trainer.evaluate()
    trainer.save_model()
    if args.should_save:
        origin = Path(flags.model_name_or_path)
        description = {
            "version": FORMAT_VERSION,
            "encoder": str(origin.resolve() if origin.exists() else flags.model_name_or_path),
            "others": others,
        }
        Path(args.output_dir, DESCRIPTION).write_text(json.dumps(description, indent=2))
    trainer.accelerator.print("  ".join(f"{name} {metrics[f'eval_{name}']:.3f}" for name in METRICS))
    trainer.accelerator.wait_for_everyone()


def score(flags: Flags, args: Any, file: str) -> None:
    data, folder = load_examples(file), Path(flags.load or args.output_dir)
    model, others = load(folder, flags, args, data.column_names)
    if not {"mt", *others} <= set(data.column_names):
        raise ValueError(f"The columns are {data.column_names}, but this estimator reads {['mt', *others]}.")
    trainer = PackingTrainer(model, args, processing_class=AutoTokenizer.from_pretrained(folder))
    scores = trainer.predict(data.select_columns(["mt", *others])).predictions.tolist()
    if args.should_save:
        save_with_column(file, path := Path(args.output_dir, "scores.csv"), "prediction", scores)
        print(f"{len(scores):,} scores are in {path}.")


def main() -> None:
    flags, args = parse_flags(
        Flags,
        PackingArguments,
        output_dir="outputs/quality_estimation",
        per_device_train_batch_size=4,
        num_train_epochs=1,
        freeze_embeddings=True,
    )
    refuse_switches(args)
    if not (flags.dataset or flags.score) or (flags.dataset and flags.load):
        raise ValueError("Pass --dataset to train, or --load with --score to use an estimator that is trained.")
    if flags.dataset:
        train(flags, args, flags.dataset)
    if flags.score:
        score(flags, args, flags.score)


if __name__ == "__main__":
    with plain_errors("quality_estimation.py"):
        main()
