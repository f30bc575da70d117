"""`hf-pack train` and every example, from their command lines, for any number of processes."""

import json
import os
import runpy
import sys
from contextlib import chdir
from unittest import mock

import pytest
import reference
import tiny
import torch
from end_to_end.test_commands import ROOT, saved, written
from safetensors.torch import load_file

from hf_pack.scripts import held_out

TEXTS = [{"text": "ab" * (1 + at % 7) + "xyz"[at % 3]} for at in range(21)]
# The first word is the script, or the module. Only the embeddings have a batch of their own, which is one process's.
COMMANDS = {
    "full": "hf_pack train --model_name_or_path llama/model --dataset texts.jsonl --no_lora",
    "merged": "finetune.py --model_name_or_path llama/model --dataset texts.jsonl --merge --bf16 false",
    "dpo": "hf_pack train --model_name_or_path llama/model --dataset pairs.jsonl",
    "labels": "hf_pack train --model_name_or_path bert/model --dataset labelled.jsonl --num_train_epochs 1",
    "classify": "classify.py --model_name_or_path bert/model --dataset labelled.jsonl --lora",
    "proteins": "protein_mlm.py --model_name_or_path esm/model --dataset texts.jsonl",
    "quality": "quality_estimation.py --model_name_or_path bert/model --dataset scores.jsonl",
    "embeddings": "embeddings.py --model_name_or_path bert/model --dataset scores.jsonl --packing_ratio 0.05",
}
# With checkpoints and a merge, in updates of six examples.
_WHOLE_JOB = "hf_pack train --save_steps 1 --packing_ratio 1 --model_name_or_path {} --dataset {}"
JOBS = {
    "lora": _WHOLE_JOB.format("llama/model", "texts.jsonl --merge"),
    "qlora": _WHOLE_JOB.format("wide/model", "texts.jsonl --merge --load_in_4bit"),
    "all": _WHOLE_JOB.format("llama/model", "texts.jsonl --no_lora"),
    "pairs": _WHOLE_JOB.format("llama/model", "pairs.jsonl --num_train_epochs 2"),
}
PLAIN_SGD = "--optim sgd --learning_rate 0.1 --lr_scheduler_type constant --max_grad_norm 0 --disable_tqdm true"


def prepare(folder):
    for family, head in (("llama", "causal"), ("bert", "masked"), ("esm", "masked")):
        saved(folder / family, family, head)
    saved(folder / "wide", hidden_size=64, intermediate_size=192)
    texts = [record["text"] for record in TEXTS]
    written(folder / "texts.jsonl", TEXTS)
    written(folder / "pairs.jsonl", [{"prompt": text, "chosen": "yes", "rejected": "no"} for text in texts[:9]])
    written(folder / "labelled.jsonl", [{"text": text, "label": text[-1]} for text in texts])
    written(folder / "scores.jsonl", [{"src": text, "mt": text[::-1], "score": len(text) / 20} for text in texts])


def run_all(folder, ranks):
    for name, command in COMMANDS.items():
        words = [*command.split(), *PLAIN_SGD.split(), "--output_dir", f"{name}-{ranks}"]
        if name == "embeddings":
            words += ["--gradient_accumulation_steps", str(2 // ranks)]
        if name == "full":
            words += ["--train_sampling_strategy", "sequential"]
        _execute(folder, words)


def run(folder, job, kind, *more):
    """With Adam, whose state a checkpoint has to hold. Its epsilon keeps an update in proportion to the gradient."""
    words = [*JOBS[job].split(), *PLAIN_SGD.split(), "--optim", "adamw_torch", "--adam_epsilon", "0.5", *more]
    words += ["--gradient_accumulation_steps", str(6 // int(os.environ.get("WORLD_SIZE", 1)))]
    _execute(folder, [*words, "--per_device_train_batch_size", "1", "--output_dir", f"{job}-{kind}"])


def resuming(job):
    return "--resume_from_checkpoint", f"{job}-spread/checkpoint-1"


def assert_as_in_one_process(folder, job):
    """Of the runs "spread" and "resumed"."""
    run(folder, job, "alone")
    alone, spread, resumed = (saved_weights(folder / f"{job}-{kind}") for kind in ("alone", "spread", "resumed"))
    reference.assert_equal(spread, alone, 1e-5)
    torch.testing.assert_close(resumed, spread, atol=0, rtol=0)
    states = (max(folder.glob(f"{job}-{kind}/checkpoint-*/trainer_state.json")) for kind in ("alone", "spread"))
    one, many = (
        [log["eval_loss"] for log in json.loads(at.read_text())["log_history"] if "eval_loss" in log] for at in states
    )
    assert one and many == pytest.approx(one, rel=1e-4)


def _execute(folder, words):
    with chdir(folder), mock.patch.object(sys, "argv", words):
        if words[0] == "hf_pack":
            runpy.run_module("hf_pack", run_name="__main__")
        else:
            runpy.run_path(str(ROOT / "examples" / words[0]), run_name="__main__")


def saved_weights(folder):
    files = [path for pattern in ("*model.safetensors", "merged/model.safetensors") for path in folder.glob(pattern)]
    assert files
    return [load_file(path) for path in files]


def assert_the_first_is_plain_descent(folder):
    model, tokenizer = tiny.model(), tiny.tokenizer()
    examples = [{"input_ids": [*tokenizer(record["text"]).input_ids, tiny.EOS]} for record in held_out(TEXTS)[0]]
    reference.descend(model, reference.chunks(examples, 2))
    reference.assert_equal(saved_weights(folder / "full-2")[0], reference.weights(model), 1e-4)
