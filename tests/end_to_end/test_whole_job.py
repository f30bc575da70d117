"""From a file to a model in use, with commands alone. What they give is compared with plain transformers and PEFT."""

import csv
import io
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
from datetime import date
from decimal import Decimal
from pathlib import Path
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiny
import torch
import yaml
from objectives.test_preference import turns
from safetensors.torch import load_file
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    AutoTokenizer,
    pipeline,
)

from end_to_end.test_commands import ROOT, saved, written
from hf_pack import PackingArguments, PackingTrainer, help
from hf_pack.cli import main
from hf_pack.finetuning import Job
from hf_pack.training.session import Session

CHATS = [{"messages": turns("q" * (1 + at % 5) + str(at), "ok")} for at in range(30)]
PAIRS = [{"prompt": "q" * (1 + at % 7) + str(at), "chosen": "yes", "rejected": "no"} for at in range(20)]
LABELLED = [{"text": f"{letter * 3}{at}", "intent": letter.upper() * 2} for at in range(14) for letter in "az"]
QUIET = " --disable_tqdm true"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command line in a folder that has a language model `lm/model` and an encoder `bert/model`."""
    monkeypatch.chdir(tmp_path)
    saved(Path("lm"), num_hidden_layers=1, hidden_size=64, intermediate_size=64)
    saved(Path("bert"), "bert", "masked", num_hidden_layers=1)
    for name, records in {"chats": CHATS, "pairs": PAIRS, "labelled": LABELLED}.items():
        written(Path(f"{name}.jsonl"), records)

    def run(line, typed=""):
        capsys.readouterr()
        with mock.patch.object(sys, "stdin", io.StringIO(typed)):
            main(shlex.split(line + QUIET * line.startswith("train")))
        run.out, run.err = capsys.readouterr()
        return run.out

    return run


def rows_of(name):
    return [json.loads(line) for line in Path(name).read_text().splitlines()]


def last_figures(line):
    """Those of the last evaluation of a run."""
    seen, evaluate = [], PackingTrainer.evaluate
    with mock.patch.object(PackingTrainer, "evaluate", lambda *a, **k: seen.append(evaluate(*a, **k)) or seen[-1]):
        main(shlex.split(line + QUIET))
    return {name: value for name, value in seen[-1].items() if not name.endswith(("time", "second", "epoch"))}


def test_a_chat_file_becomes_a_model_that_answers(run):
    Path("run.yaml").write_text("model_name_or_path: lm/model\ndataset: chats.jsonl\nchat_template: chatml\n")
    printed = run("train run.yaml --output_dir out --learning_rate 0.02 --max_steps 30 --merge")
    lines = [line.split(maxsplit=1) for line in printed.splitlines() if line.startswith("  ")]
    shown = dict(line for line in lines if len(line) == 2)
    assert shown["after"] == shown["expected"] == "ok" != shown["before"] and shown["input"].startswith("q")
    assert printed.index("rank 16") < printed.index("  check") < printed.index("eval_loss") < printed.index("'loss'")
    assert "hf-pack chat out" in printed and "mean_token_accuracy" in printed and "starting" in run.err
    run("merge out/checkpoint-30 --output_dir later")
    torch.testing.assert_close(*(load_file(f"{name}/model.safetensors") for name in ("later", "out/merged")))
    assert "Updates: 30" in (card := Path("later/README.md").read_text()) and "peft" not in card
    for folder in ("out", "out/checkpoint-30", "later"):
        assert run(f"chat {folder}", "qq3\n\nq7\n").splitlines()[0] == "ok" and len(run.out.splitlines()) == 2
    Path("new.csv").write_text("ID,Question,Notes\n007,qq1,these are some words that nobody should read\n")
    run("predict out --dataset new.csv --output new.jsonl")
    assert rows_of("new.jsonl") == [
        {"ID": "007", "Question": "qq1", "Notes": "these are some words that nobody should read", "prediction": "ok"}
    ]


@pytest.mark.parametrize("template", [True, False])
def test_chat_writes_what_generate_writes(template, run):
    frame = (
        "{% for m in messages %}[{{ m.role[0] }}]{{ m.content }}</s>{% endfor %}{{ '[a]' if add_generation_prompt }}"
    )
    (tokenizer := tiny.tokenizer(frame if template else None)).save_pretrained("lm/model")
    model, messages, wanted = AutoModelForCausalLM.from_pretrained("lm/model"), [], []
    for line in ("one", "two"):
        messages.append({"role": "user", "content": line})
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True) if template else tokenizer(line)
        new = model.generate(torch.tensor([ids["input_ids"]]), max_new_tokens=6)[0, len(ids["input_ids"]) :]
        wanted.append(tokenizer.decode(new, skip_special_tokens=True))
        messages.append({"role": "assistant", "content": wanted[-1].strip()})
    assert run("chat lm/model --max_new_tokens 6", "one\ntwo\n") == "".join(f"{text.lstrip()}\n" for text in wanted)
    assert len(run("chat lm/model --max_new_tokens 30", "one\n" * 6)) > 150  # past the context
    assert ("forgotten" in run.err) is template


@pytest.mark.parametrize("flags", ["--merge", "--no_lora", "--model lm/model --task sequence --merge"])
def test_a_classifier_keeps_the_columns_and_adds_the_names(flags, run):
    printed = run(f"train --model bert/model --dataset labelled.jsonl --output_dir out --learning_rate 0.01 {flags}")
    assert "2 classes: AA, ZZ" in printed and "Held-out macro F1" in printed and "hf-pack predict out" in printed
    table = [
        ["No.", "Text", "intent", "body", "prediction"],
        ["007", "aaa1", "", "b", "x"],
        ["8", "zzz, 2", "?", "c", "y"],
    ]
    with Path("new.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=";").writerows(table)
    run("predict out --dataset new.csv --output scored.csv")
    scored = list(csv.reader(Path("scored.csv").read_text(encoding="utf-8-sig").splitlines()))
    assert [row[:5] for row in scored] == table and scored[0][5:] == ["prediction_2", "probability_2"]
    plain = pipeline("text-classification", "out" if "no_lora" in flags else "out/merged")(["aaa1", "zzz, 2"])
    assert [row[5] for row in scored[1:]] == [row["label"] for row in plain] == ["AA", "ZZ"]
    assert [float(row[6]) for row in scored[1:]] == pytest.approx([row["score"] for row in plain], abs=1e-4)


@pytest.mark.parametrize(
    ("label", "flags", "read"),
    [
        (lambda at: at % 3 + 1, "", lambda logits: int(logits.argmax()) + 1),
        (lambda at: at % 3 + 1, "--task regression", lambda logits: pytest.approx(logits.item(), abs=1e-4)),
        (lambda at: ["x", "y"][: at % 3], "", lambda row: ["xy"[at] for at in (-row).argsort() if row[at] > 0]),
    ],
    ids=["ratings", "scores", "several"],
)
def test_each_kind_of_label_comes_back_as_it_was_written(label, flags, read, run):
    written(Path("a.jsonl"), [{"review": f"t{at}", "stars": label(at)} for at in range(12)])
    run(
        f"train --model bert/model --dataset a.jsonl --output_dir out --text_column review --label_column stars {flags}"
    )
    run("merge out --output_dir whole")
    table = pa.table({"review": ["t1", "other"], "weight": pa.array([1, None], pa.int8())})
    pq.write_table(table, "new.parquet")
    run("predict out --dataset new.parquet --output scored.parquet")
    model, tokenizer = (kind.from_pretrained("whole") for kind in (AutoModelForSequenceClassification, AutoTokenizer))
    wanted = [read(model(**tokenizer(text, return_tensors="pt")).logits[0]) for text in ("t1", "other")]
    scored = pq.read_table("scored.parquet")
    assert scored["prediction"].to_pylist() == wanted and scored.select(table.column_names).equals(table)


def test_a_tagger_tags_each_word_of_a_text_and_is_scored_by_entities(run):
    Path("a.conll").write_text("".join(f"a O\nzz B-x\ny I-x\n{at} O\n\n" for at in range(30)))
    printed = run("train --model bert/model --dataset a.conll --output_dir out --no_lora --learning_rate 0.01")
    assert "1.000 after" in printed.partition("Held-out entity F1")[2].splitlines()[0]
    written(Path("new.jsonl"), [{"text": "a zz y, 5"}])
    run("predict out --dataset new.jsonl --output new.jsonl")
    (row,), model = rows_of("new.jsonl"), AutoModelForTokenClassification.from_pretrained("out")
    logits = model(**AutoTokenizer.from_pretrained("out")("azzy,5", return_tensors="pt")).logits[0, [1, 2, 4, 5, 6]]
    assert row["tokens"] == ["a", "zz", "y", ",", "5"] and Path("_earlier/1/new.jsonl").is_file()
    assert row["prediction"] == [model.config.id2label[at] for at in logits.argmax(-1).tolist()]


def test_a_masked_lm_fills_in_masks(run):
    Path("a.txt").write_text("".join(f"abcabc{at}\n" for at in range(20)))
    assert "masked language" in run("train --model bert/model --dataset a.txt --output_dir out --merge --held_out 9")
    written(Path("new.jsonl"), [{"text": "ab<mask>"}])
    run("predict out --dataset new.jsonl --output filled.jsonl")
    guesses = [guess["token_str"] for guess in pipeline("fill-mask", "out/merged")("ab<mask>")]
    assert rows_of("filled.jsonl")[0]["prediction"] == "ab" + next(text for text in guesses if len(text) == 1).strip()


@pytest.mark.parametrize(
    "flags",
    [
        "--dataset chats.jsonl --chat_template chatml --completion_only_loss false --label_smoothing_factor 0.1",
        "--dataset labelled.jsonl --prompt_column text --completion_column intent --load_in_4bit --bf16",
        "--dataset labelled.jsonl --text_column text --no_lora --save_dtype bfloat16 --max_length 4",
        '--dataset pairs.jsonl --preference_beta 0.5 --lora_config \'{"init_lora_weights": "pissa"}\'',
        "--dataset pairs.jsonl --objective reward",
        "--dataset labelled.jsonl --text_column text --teacher teacher/model --distillation_temperature 2",
        "--dataset labelled.jsonl --model bert/model --max_examples 20",
        "--dataset labelled.jsonl --model bert/model --task masked --seed 3 --eval_mlm_probability 0.6",
    ],
)
def test_evaluate_repeats_the_last_figures(flags, run):
    saved(Path("teacher"), num_hidden_layers=1)
    figures = last_figures(
        f"train --model lm/model --output_dir out --max_steps 2 --learning_rate 0.01 {flags} --held_out 5"
    )
    again = json.loads(run("evaluate out --json"))
    assert {name: again[name] for name in figures} == pytest.approx(figures, rel=1e-4) and again["eval_examples"] == 5


def test_a_folder_that_is_copied_elsewhere_is_still_read_as_in_training(run):
    written(Path("test.jsonl"), [{"text": "bb", "intent": "AA"}, {"text": "c", "intent": "ZZ"}])
    columns = "--prompt_column text --completion_column intent --predict_with_generate --generation_max_new_tokens 3"
    figures = last_figures(
        f"train --model lm/model --dataset labelled.jsonl --eval_dataset test.jsonl {columns} --merge --max_steps 2"
    )
    shutil.copytree("outputs/finetune/merged", "copy")
    again = json.loads(run("evaluate copy --dataset test.jsonl --json"))
    assert {name: again[name] for name in figures} == pytest.approx(figures, rel=1e-4) and "eval_exact_match" in figures
    assert str(Path.cwd()) not in Path("copy/packing_run.json").read_text()
    assert "exact match" in run("evaluate outputs/finetune --dataset labelled.jsonl") and "has trained on" in run.err
    pytest.raises(SystemExit, run, "evaluate copy").match("Pass --dataset")


def test_a_new_stop_token_is_the_whole_models_eos_and_texts_are_evaluated_with_the_old_one(run):
    data = "--dataset chats.jsonl labelled.jsonl --text_column text --chat_template chatml"
    figures = last_figures(f"train --model lm/model {data} --output_dir out --no_lora --max_steps 2")
    run("merge out/checkpoint-2 --output_dir later")
    assert {AutoTokenizer.from_pretrained(name).eos_token for name in ("out", "later")} == {"<|im_end|>"}
    again = json.loads(run("evaluate out --json"))
    assert {name: again[name] for name in figures} == pytest.approx(figures, rel=1e-4)


def test_a_held_out_part_that_has_changed_is_not_evaluated(run):
    run("train --model bert/model --dataset labelled.jsonl --output_dir out --max_steps 1")
    written(Path("labelled.jsonl"), LABELLED[3:])
    pytest.raises(SystemExit, run, "evaluate out").match("has changed since the run")
    pytest.raises(SystemExit, run, "chat out").match("writes no text")
    pytest.raises(SystemExit, run, "merge out --output_dir out").match("a folder of its own")
    pytest.raises(SystemExit, run, "merge out --output_dir bert/model").match("is the base model")


def test_an_adapter_finds_its_base_from_elsewhere_and_takes_no_other(run, monkeypatch):
    figures = last_figures("train --model bert/model --dataset labelled.jsonl --output_dir out --max_steps 1")
    run("merge out --output_dir apart")
    assert json.loads(run("evaluate apart --json"))["eval_loss"] == pytest.approx(figures["eval_loss"], rel=1e-4)
    Path("indexed.csv").write_text(",text\n0,aaa\n1,zzz\n")
    written(Path("two.jsonl"), [{"sentence1": "aa", "sentence2": "zz"}])
    monkeypatch.chdir("lm")
    assert "2 rows" in run("predict ../out --dataset ../indexed.csv --output new.csv")
    pytest.raises(SystemExit, run, "predict ../out --dataset ../two.jsonl --output new.csv").match("single texts")
    monkeypatch.chdir("..")
    shutil.copyfile("apart/model.safetensors", "bert/model/model.safetensors")
    for line in ("evaluate out", "train --model out --dataset labelled.jsonl --output_dir next"):
        pytest.raises(SystemExit, run, line).match("bert/model holds other weights")
    shutil.rmtree("bert/model")
    pytest.raises(SystemExit, run, "evaluate out").match("adapter for bert/model, which could not be read")


def test_columns_that_the_run_did_not_have_only_go_along_as_they_are(run):
    written(Path("qa.jsonl"), [{"question": f"q{at}", "answer": "ok"} for at in range(8)])
    run("train --model lm/model --dataset qa.jsonl --output_dir out --max_steps 1")
    row = {
        "question": "q1",
        "context": "ticket 55",
        "system": "Windows",
        "on": date(2020, 1, 2),
        "fee": Decimal("1.10"),
    }
    pq.write_table(pa.Table.from_pylist([row]), "new.parquet")
    run("predict out --dataset new.parquet --output new.csv")
    assert "reading the column question." in run.out + run.err
    assert "q1,ticket 55,Windows,2020-01-02,1.10," in Path("new.csv").read_text()
    run("predict out --dataset new.parquet --output new.csv --prompt_column context,question")
    assert "context" in run.out + run.err


def test_a_whole_model_is_merged_by_copying_it_in_the_precision_asked_for(run):
    run("merge lm/model --output_dir half --save_dtype bfloat16")
    before, after = (load_file(f"{name}/model.safetensors") for name in ("lm/model", "half"))
    assert all(after[name].equal(weight.bfloat16()) for name, weight in before.items())
    assert AutoModelForCausalLM.from_pretrained("half").dtype == torch.bfloat16


def test_a_model_with_another_head_is_not_given_a_random_one(run):
    saved(Path("bare"), "bert", "base")
    pytest.raises(SystemExit, run, "evaluate bare/model --dataset labelled.jsonl").match("would be random")


def test_ctrl_c_saves_a_checkpoint_from_which_the_printed_command_goes_on(run, capsys):
    line, step = "train --model lm/model --dataset labelled.jsonl --text_column text --save_strategy no", Session.step
    calls, handler = iter(range(100)), signal.getsignal(signal.SIGINT)

    def interrupted(*args, **kwargs):
        if next(calls) == 2:
            os.kill(os.getpid(), signal.SIGINT)
        return step(*args, **kwargs)

    with mock.patch.object(Session, "step", interrupted), pytest.raises(SystemExit) as stop:
        run(f"{line} --output_dir 'an out' --save_only_model")
    message = capsys.readouterr().err
    assert stop.value.code == 130 and "an out/checkpoint-3" in message
    assert signal.getsignal(signal.SIGINT) is handler
    resumed = run(message.rpartition("hf-pack ")[2])
    whole = run(f"{line} --output_dir whole")
    torch.testing.assert_close(*(load_file(f"{name}/adapter_model.safetensors") for name in ("an out", "whole")))
    assert resumed.partition("Held-out loss")[2].splitlines()[0] == whole.partition("Held-out loss")[2].splitlines()[0]


def test_early_stopping_keeps_the_best_model(run):
    written(Path("test.jsonl"), [{"text": "aaa1", "intent": "ZZ"}, {"text": "zzz1", "intent": "AA"}])
    line = "train --model bert/model --dataset labelled.jsonl --eval_dataset test.jsonl --output_dir out --no_lora"
    printed = run(f"{line} --learning_rate 0.003 --max_steps 50 --early_stopping_patience 2")
    state = json.loads(max(Path("out").glob("*/trainer_state.json"), key=os.path.getmtime).read_text())
    assert state["global_step"] == state["best_global_step"] + 10 < 50 and "Stopped early" in printed
    assert json.loads(run("evaluate out --json"))["eval_loss"] == pytest.approx(state["best_metric"], rel=1e-5)


@pytest.mark.parametrize(
    ("flags", "sizes"),
    [("--held_out 4", (24, 4)), ("--held_out 0.25", (21, 7)), ("--held_out 0", (28, 0)), ("--max_examples 10", (9, 1))],
)
def test_the_held_out_part_has_the_size_asked_for(flags, sizes, run):
    job = Job(f"--model bert/model --dataset labelled.jsonl {flags}".split())
    assert (len(job.train_dataset), len(job.eval_dataset or ())) == sizes and job.args.do_eval is bool(sizes[1])


def test_any_field_of_lora_config_is_trained_with_and_saved(run):
    Path("run.yaml").write_text("lora_r: 2\nlora_config: {use_dora: true, modules_to_save: [norm]}\nmax_steps: 1\n")
    run("train run.yaml --model lm/model --dataset chats.jsonl --chat_template chatml --output_dir out --held_out 0")
    config = json.loads(Path("out/adapter_config.json").read_text())
    assert (config["r"], config["use_dora"], config["modules_to_save"]) == (2, True, ["norm"])
    assert yaml.safe_load(Path("out/resolved_config.yaml").read_text())["lora_config"]["use_dora"]


def test_a_revision_is_that_of_the_config_the_tokenizer_and_the_weights(run, monkeypatch):
    for revision, hidden_size in (("main", 32), ("old", 48)):
        repository, commit = Path("hub/models--owner--name"), f"{hidden_size}" * 20
        shutil.copytree(saved(Path(revision), hidden_size=hidden_size), repository / "snapshots" / commit)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs" / revision).write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(Path("hub").resolve()))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    run("train --model owner/name --model_revision old --dataset pairs.jsonl --output_dir out --max_steps 1")
    run("merge out --output_dir whole")
    assert AutoModelForCausalLM.from_pretrained("whole").config.hidden_size == 48
    assert "eval_rewards/accuracies" in run("evaluate out --json")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train --model lm/model --dataset labelled.jsonl", "--task sequence .* --text_column text"),
        ("train --model bert/model --dataset mood.csv", "--label_column mood. .* --task masked"),
        ("train --model bert/model --dataset labelled.jsonl --streaming --max_steps 1", "Remove --streaming"),
        ("train --model lm/model --dataset chats.jsonl --task masked", "cannot be a masked LM"),
        ("train --model lm/model --dataset chats.jsonl --held_out 30", "none of the 30"),
        ("train --model lm/model --held_out 2.5", "whole number"),
        ("train --model lm/model --held_out 0 --early_stopping_patience 1", "nothing with --held_out 0"),
        ("train --model lm/model --save_dtype bfloat16", "Add --merge"),
        ("train --model lm/model --chat_template chatlm", "no file"),
        ("train --model lm/model --lora_config '{\"use_doraa\": true}'", "Did you mean use_dora"),
        ("train --model lm/model --lora_r 4 --lora_config '{\"r\": 8}'", "sets that too"),
        ("train --model lm/model --model_revision v1", "has no revisions"),
        ("train --lr 0.1", "Here that is --learning_rate"),
        ("train --lerning_rate 0.1", "Did you mean --learning_rate"),
        ("train --use_dora", "goes in --lora_config"),
        ("train --min_length 3", r"no flag of this script\. --help"),
        ("train --batch 3", r"no flag of this script\. --help"),
        ("train chats.jsonl", "--dataset chats.jsonl"),
        ("evaluat out", "Did you mean evaluate"),
        ("chat lm/model --temprature 1", "Did you mean --temperature"),
        ("chat missing", "is no folder"),
        ("chat lm", "holds no saved model"),
        ("predict lm/model --dataset chats.jsonl --output a.xlsx", "names no format"),
    ],
)
def test_a_mistake_is_named_with_its_fix(line, message, run):
    Path("mood.csv").write_text("text,mood\na,good\nb,bad\n")
    pytest.raises(SystemExit, run, line).match(message)


def test_the_help_is_one_screen_of_flags_that_exist_and_needs_no_torch(capsys):
    command = [sys.executable, "-X", "importtime", "-m", "hf_pack", "train", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert done.stdout == help.TRAIN and len(help.TRAIN.splitlines()) <= 24 and "torch" not in done.stderr
    pytest.raises(SystemExit, main, ["train", "--help", "all"])
    listed = {word for word in capsys.readouterr().out.split() if word.startswith("--")}
    named = {word.strip(",;") for word in help.TRAIN.split() if word.startswith("--")} - {"--help"}
    assert named < listed and "--weight_decay" in listed and "--parallelism_config" not in listed


def test_the_verdicts_come_first_and_their_commands_run(run):
    verdict, *_, command = run("fit lm/model --memory_limit 24GB").partition("\n\n")[0].splitlines()
    assert verdict == "It fits in 24 GB with LoRA."
    assert Job(shlex.split(command.replace("FILE", "pairs.jsonl") + " --use_cpu")[2:]).args.memory_limit == "24GB"
    assert run("fit lm/model --memory_limit 1GB").startswith("It does not fit")
    written(Path("a.jsonl"), [{"input_ids": [5 + at] * length} for at, length in enumerate([2, 2, 2, 6])])
    lines = run("profile a.jsonl --batch_size 4 --tokenizer lm/model").splitlines()
    assert lines[0].startswith("Packing saves 50% of the work") and "12 tokens with hf_pack, 24 with" in lines[1]
    assert Job(shlex.split(lines[3])[2:]).args.per_device_train_batch_size == 4


@pytest.mark.parametrize("options", [{}, {"logits_chunk_tokens": 3, "gradient_accumulation_steps": 2}], ids=str)
def test_token_accuracy_is_the_share_of_targets_that_are_ranked_first(options, tmp_path):
    model, examples, hits = tiny.model(), tiny.examples([5, 9, 7, 4]), []
    for example in examples:
        ids = example["input_ids"] = model.generate(torch.tensor([example["input_ids"]]), max_new_tokens=3)[0].tolist()
        example["labels"] = [-100, -100, *ids[2:]]
        hits += (model(torch.tensor([ids])).logits[0, 1:-1].argmax(-1) == torch.tensor(ids[2:])).tolist()
    size = 4 // options.get("gradient_accumulation_steps", 1)
    args = PackingArguments(
        str(tmp_path),
        per_device_train_batch_size=size,
        max_steps=1,
        logging_steps=1,
        save_strategy="no",
        use_cpu=True,
        **options,
    )
    trainer, wanted = PackingTrainer(model, args, train_dataset=examples), pytest.approx(sum(hits) / len(hits))
    assert trainer.evaluate(examples)["eval_mean_token_accuracy"] == wanted and 0 < sum(hits) < len(hits)
    trainer.train()
    assert trainer.state.log_history[0]["mean_token_accuracy"] == wanted
