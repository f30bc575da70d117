"""What the size of an update does to the held-out loss, and where the default batches end."""

import json
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.gpu.bench import tokenizer
from benchmarks.markdown import stored, table
from hf_pack import PackingArguments, PackingTrainer, load_examples
from hf_pack.finetuning import Job

SMALL, PRETRAINED = "random", "distilbert/distilgpt2"
# Each file, its flags, and how a text becomes one more of its records.
DATA: dict[str, tuple[str, str, Any]] = {
    "Dolly": (
        "dolly_hhrlhf_small.jsonl",
        "--pair_format plain",
        lambda text: {"prompt": text, "response": text[:2000]},
    ),
    "Glaive": (
        "glaive_toolcall_sharegpt.json",
        "",
        lambda text: {"conversations": [{"from": "human", "value": text}, {"from": "gpt", "value": text[:2000]}]},
    ),
    "Banking77": (
        "banking77_train.csv",
        "--prompt_column text --completion_column category",
        lambda text: {"text": text, "category": "card_arrival"},
    ),
}
LONG_TEXT, LONG_CHARACTERS = "wiki_demo.txt", 18_000
_ALL_WEIGHTS = "--no_lora --learning_rate 5e-5"
# The model, the data, further flags, and the examples per update.
SWEEPS = [
    (PRETRAINED, "Banking77", "", (2, 4)),
    (SMALL, "Banking77", "", (2, 4, 8, 16, 32)),
    (SMALL, "Dolly", "", (2, 4, 8)),
    (SMALL, "Glaive", "", (2, 4, 8)),
    (SMALL, "Banking77", _ALL_WEIGHTS, (2, 4, 8)),
    (SMALL, "Banking77", f"{_ALL_WEIGHTS} --num_train_epochs 4", (2, 4, 8)),
]


def small_model(folder: Path) -> str:
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 2, "num_attention_heads": 4}
    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.LlamaConfig(vocab_size=512, max_position_embeddings=16_384, **sizes, **ids)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


def command(words: list[str]) -> dict[str, Any]:
    """`hf-pack train` with these flags."""
    with tempfile.TemporaryDirectory() as folder:
        job = Job([*words, "--output_dir", folder, "--save_strategy", "no", "--disable_tqdm", "true"])
        data = job.train_dataset, job.eval_dataset, job.tokenizer
        return _outcome(PackingTrainer(job.load_model(), job.args, None, *data, peft_config=job.adapters))


def both_trainers(words: list[str]) -> dict[str, Any]:
    """One epoch on all weights, with otherwise default arguments, on the command's examples and held-out part."""
    with tempfile.TemporaryDirectory() as folder:
        job = Job([*words, "--no_lora", "--output_dir", folder])
        options: dict[str, Any] = {"num_train_epochs": 1, "disable_tqdm": True}
        reader = PackingTrainer(job.load_model(), job.args, None, job.train_dataset, job.eval_dataset, job.tokenizer)
        train, held_out = (
            [{"input_ids": each.input_ids.tolist(), "labels": each.labels.tolist()} for each in loader.source]  # type: ignore[union-attr]
            for loader in (reader.get_train_dataloader(), reader.get_eval_dataloader())
        )
        args, collator = (
            transformers.TrainingArguments(folder, **options),
            transformers.DataCollatorForSeq2Seq(job.tokenizer),
        )
        updates = (stock := transformers.Trainer(job.load_model(), args, collator, train)).train().global_step
        ours = PackingTrainer(job.load_model(), PackingArguments(folder, **options), None, train, held_out)
        # The stock evaluation would give a mean of batch means.
        loss = PackingTrainer(stock.model, PackingArguments(folder)).evaluate(held_out)["eval_loss"]
        return {"stock": {"updates": updates, "loss": loss}, "trainer": _outcome(ours)}


def _outcome(trainer: PackingTrainer) -> dict[str, Any]:
    return {"updates": trainer.train().global_step, "loss": trainer.evaluate()["eval_loss"]}


def _words(model: str, name: str, file: Path) -> list[str]:
    return ["--model_name_or_path", model, "--dataset", str(file), *DATA[name][1].split()]


def measure_sizes(data: Path) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        paths, results = {SMALL: small_model(Path(folder))}, []
        for model, name, flags, sizes in SWEEPS:
            words = [*_words(paths.get(model, model), name, data / DATA[name][0]), *flags.split()]
            runs = [
                {"examples": size} | command([*words, "--per_device_train_batch_size", str(size)]) for size in sizes
            ]
            results.append({"model": model, "data": name, "flags": flags, "runs": runs})
    return results


def measure_default(data: Path, name: str, long: bool) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        file = data / DATA[name][0]
        if long:  # as the first record
            records = [DATA[name][2]((data / LONG_TEXT).read_text()[:LONG_CHARACTERS]), *load_examples(str(file))]
            (file := Path(folder, "data.jsonl")).write_text("\n".join(map(json.dumps, records)))
        words = _words(small_model(Path(folder, "model")), name, file)
        runs = {"command": command(words), "ratio 1": command([*words, "--packing_ratio", "1"])}
        return {"data": name, "long": long} | both_trainers(words) | runs


def measure_defaults(data: Path) -> list[dict[str, Any]]:
    return [measure_default(data, name, long) for name in DATA for long in (False, True)]


def update_sizes() -> str:
    rows = []
    for sweep in stored("update_sizes")["results"]:
        first, *others = sweep["runs"]
        cells = [f"{run['updates']:,}: {run['loss'] / first['loss'] - 1:+.1%}" for run in others]
        method = "all weights" if "--no_lora" in sweep["flags"] else "LoRA"
        epochs = sweep["flags"].partition("--num_train_epochs ")[2] or 1
        model = sweep["model"].rpartition("/")[2]
        rows.append([f"{model}, {method}", sweep["data"], epochs, f"{first['updates']:,}: {first['loss']:.3f}", *cells])
    return table(["model", "data", "epochs", "2 examples", "4", "8", "16", "32"], rows)


def default_batches() -> str:
    rows = [
        [
            run["data"] + ", and a long record" * run["long"],
            *(
                f"{run[name]['updates']:,}: {run[name]['loss']:.5f}"
                for name in ("stock", "trainer", "ratio 1", "command")
            ),
        ]
        for run in stored("default_batches")["results"]
    ]
    return table(
        ["", "stock `Trainer`", "`PackingTrainer`", "`hf-pack train --packing_ratio 1`", "`hf-pack train`"], rows
    )
