"""Questions on charts: one update by hf_pack and by its rivals, and the host's memory as the dataset grows.

Everybody starts from the image files, so decoding them is in the time.
"""

import json
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
import transformers
from peft import LoraConfig, get_peft_model

from benchmarks.harness import OURS, Run, SetUp, anonymous_peak, contest_in_processes, isolated, quiet_folder
from benchmarks.rivals import ONE_EPOCH, Positions, Stopwatch
from benchmarks.workloads import Record, twin
from hf_pack import PackingArguments, PackingTrainer, load_examples

MODEL, FILE = "HuggingFaceTB/SmolVLM-256M-Instruct", "chartinsights/chartinsights.jsonl"
LONGEST_EDGE, PER_UPDATE = 1024, 4
SET_UPS = [SetUp(OURS, PER_UPDATE), *(SetUp(name, size) for name in ("padded", "TRL") for size in (1, PER_UPDATE))]
RECORDS = (1000, 10_000)


def speed(folder: Path) -> dict[str, list[Run]]:
    """By the number of questions that each image has in the update."""
    charts = [list(group) for _, group in groupby(load_examples(folder / FILE), itemgetter("image"))]
    updates = {str(PER_UPDATE): charts[0][:PER_UPDATE], "1": [chart[0] for chart in charts[:PER_UPDATE]]}
    return {name: contest_in_processes(SET_UPS, partial(Update.of, records)) for name, records in updates.items()}


@dataclass
class Update:
    """LoRA on the language model, in fp32, with the loss on the answers."""

    records: list[Record]
    set_up: SetUp
    model: Any
    processor: Any

    @classmethod
    def of(cls, records: list[Record], set_up: SetUp) -> "Update":
        model = transformers.AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
        model = get_peft_model(model, LoraConfig(r=16, target_modules=r".*text_model.*_proj", task_type="CAUSAL_LM"))
        small, processor = (
            transformers.AutoProcessor.from_pretrained(MODEL, size={"longest_edge": edge})
            for edge in (512, LONGEST_EDGE)
        )
        cls(records[:1], set_up, model, small)()  # the warm-up
        return cls(records, set_up, model, processor)

    def __call__(self) -> Run:
        batches = [self._collate([record]) for record in self.records]
        targets = sum(int((batch["labels"] != -100).sum()) for batch in batches)
        with quiet_folder() as folder:
            trainer = self._trainer(folder)
            for callback in (stopwatch := Stopwatch(), positions := Positions(), tiles := _Tiles()):
                trainer.add_callback(callback)
            with positions.counting(trainer.model), mock.patch.object(F, "conv2d", partial(tiles.count, F.conv2d)):
                loss = trainer.train().training_loss
        computed, tokens = sum(positions.calls), sum(batch["input_ids"].numel() for batch in batches)
        flops = self._flops(sum(tiles.calls), computed, targets if self.set_up.is_ours else computed)
        counts = {"tokens": tokens, "computed": computed, "tiles": sum(tiles.calls), "flops": flops}
        return counts | {"seconds": stopwatch.seconds, "loss": loss}

    def _trainer(self, folder: str) -> transformers.Trainer:
        name, size = self.set_up
        settings: dict[str, Any] = {"output_dir": folder, "per_device_train_batch_size": size, "learning_rate": 0.0}
        settings |= ONE_EPOCH
        settings["gradient_accumulation_steps"] = PER_UPDATE // size
        model, given = twin(self.model), {"train_dataset": self.records, "processing_class": self.processor}
        if self.set_up.is_ours:
            return PackingTrainer(model, PackingArguments(**settings), **given)
        if name == "padded":
            args = transformers.TrainingArguments(**settings, remove_unused_columns=False)
            return transformers.Trainer(model, args, self._collate, **given)
        from datasets import Dataset, Image
        from trl import SFTConfig, SFTTrainer

        rows = [
            {"image": row["image"], "prompt": turns[:1], "completion": turns[1:]}
            for row in self.records
            for turns in [_chat(row)]
        ]
        given["train_dataset"] = Dataset.from_list(rows).cast_column("image", Image())
        return SFTTrainer(model, SFTConfig(**settings, max_length=None), **given)

    def _collate(self, records: list[Record]) -> dict[str, torch.Tensor]:
        from PIL import Image

        images = [[Image.open(record["image"])] for record in records]
        texts = [self.processor.apply_chat_template(_chat(record)).rstrip() for record in records]
        batch = dict(self.processor(text=texts, images=images, padding=True, padding_side="right", return_tensors="pt"))
        answers = self.processor.tokenizer([f" {record['answer']}" for record in records])["input_ids"]
        left = batch["attention_mask"].flip(1).cumsum(1).flip(1)
        is_answer = (left > 0) & (left <= torch.tensor([[len(answer) + 1] for answer in answers]))
        return batch | {"labels": batch["input_ids"].where(is_answer, -100)}

    def _flops(self, tiles: int, tokens: int, head_positions: int) -> float:
        """Of the weights' matmuls, and of the tower's attention. The tower runs forward only."""

        def weights(part: str) -> int:
            named = self.model.named_parameters()
            return sum(weight.numel() for name, weight in named if part in name and weight.ndim == 2)

        vision = self.model.config.vision_config
        patches = (vision.image_size // vision.patch_size) ** 2
        attention = 4 * patches * vision.hidden_size * vision.num_hidden_layers
        tower = tiles * patches * (2 * weights("vision_model.encoder") + attention)
        return tower + 4 * (tokens * weights("text_model.layers") + head_positions * weights("lm_head"))


class _Tiles(Positions):
    def count(self, convolution: Any, pixels: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        self.calls.append(len(pixels))
        return convolution(pixels, *args, **kwargs)


def _chat(record: Record) -> list[Record]:
    asked = [{"type": "image"}, {"type": "text", "text": record["question"]}]
    return [
        {"role": "user", "content": asked},
        {"role": "assistant", "content": [{"type": "text", "text": record["answer"]}]},
    ]


def host_memory(folder: Path) -> list[Run]:
    """Each record has an image file of its own: a chart, with a number after its end."""
    records = list(load_examples(folder / FILE))
    with quiet_folder() as scratch:
        rows = []
        for number in range(max(RECORDS)):
            record = records[number % len(records)]
            Path(scratch, f"{number}.png").write_bytes(Path(record["image"]).read_bytes() + str(number).encode())
            rows.append(json.dumps(record | {"image": f"{number}.png"}))
        for count in RECORDS:
            Path(scratch, f"{count}.jsonl").write_text("\n".join(rows[:count]))
        return [{"records": count} | isolated(partial(_start, Path(scratch, f"{count}.jsonl"))) for count in RECORDS]


def _start(file: Path) -> Run:
    """Reading, checking, planning and four updates, with the real processor and a model of next to nothing."""
    config = transformers.AutoConfig.from_pretrained(MODEL)
    for part in (config.vision_config, config.text_config):
        part.update({"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1})
    config.text_config.update({"num_key_value_heads": 1, "head_dim": 16})
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    processor, stopwatch = transformers.AutoProcessor.from_pretrained(MODEL), Stopwatch()
    with quiet_folder() as folder, anonymous_peak() as peak:
        stopwatch.on_train_begin()
        settings: dict[str, Any] = ONE_EPOCH | {"per_device_train_batch_size": PER_UPDATE, "max_steps": 4}
        args = PackingArguments(folder, vision_tower="frozen", **settings)
        PackingTrainer(model, args, train_dataset=load_examples(file), processing_class=processor).train()
        stopwatch.on_train_end()
    return {"peak_gib": peak[0], "seconds": stopwatch.seconds}
