"""The command line and the example scripts, run as a user runs them."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import torch
from objectives.test_preference import TEMPLATE
from peft import PeftModel
from transformers import AutoModelForCausalLM

from hf_pack.cli import main

ROOT = Path(__file__).parent.parent.parent


def saved(folder, family="llama", head="causal", **settings):
    tiny.model(family, head, **settings).save_pretrained(folder / "model")
    tiny.tokenizer(frame="<s> $A" if head == "causal" else "<s> $A </s>").save_pretrained(folder / "model")
    return str(folder / "model")


def written(path, records):
    path.write_text("\n".join(map(json.dumps, records)))
    return str(path)


def pairs(folder):
    records = [{"prompt": "ab" * (1 + number % 9), "completion": "xyz"} for number in range(40)]
    return written(folder / "pairs.jsonl", records)


def test_help_does_not_import_torch():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "hf_pack", "--help"], capture_output=True, text=True, cwd=ROOT
    )
    assert done.returncode == 0 and "profile" in done.stdout
    assert "hf_pack.cli" in done.stderr and "torch" not in done.stderr


def test_training_on_tokenised_data_needs_neither_datasets_nor_evaluate():
    program = (
        "import sys; sys.modules['datasets'] = sys.modules['evaluate'] = None; import reference, tiny; t = "
        "reference.trainer(tiny.model(), tiny.examples(), eval_metrics='f1'); t.train(); "
        "print(t.evaluate(tiny.examples()))"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, cwd=ROOT / "tests")
    assert "eval_f1" in done.stdout, done.stderr


def test_profile(tmp_path, capsys):
    arguments = ["profile", pairs(tmp_path), "--tokenizer", saved(tmp_path), "--max_length", "20", "--batch_size", "2"]
    main([*arguments, "--json", "--plot", str(tmp_path / "plot.png")])
    report = json.loads(capsys.readouterr().out)
    assert report["examples"] == sum(row["examples"] for row in report["histogram"]) == 40 and report["waste"] == 0
    assert {"max_length": 20, "examples": 8, "tokens": 16} in report["truncation"]
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    main([*arguments, "--preview"])
    printed = capsys.readouterr().out
    assert all(part in printed for part in ("length grouping", "packed (auto)", "tokens cut", "<s>ab[[xyz</s>]]"))


def test_check_and_fit(tmp_path, capsys):
    main(["check", model := saved(tmp_path), "--json"])
    assert json.loads(capsys.readouterr().out).items() >= {"exact": True, "packed": True}.items()
    main(["fit", model, "--memory_limit", "1030MiB", "--json"])
    report = json.loads(capsys.readouterr().out)
    tokens = {(row["method"], row["checkpointing"]): row["max_tokens_per_forward"] for row in report["rows"]}
    assert len(tokens) == 6 and report["max_tokens_per_forward"] == tokens["lora", True] > tokens["lora", False] > 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["profile", "missing.jsonl"], "No data file matches"),
        (["profile", "PAIRS"], "Pass --tokenizer"),
        (["profile", "PAIRS", "--tokenizer", "MODEL", "--text_column", "body"], "text_column is 'body'"),
        (["fit", "MODEL", "--memory_limit", "much"], "memory_limit='much' is not a size"),
        (["check", "MODEL", "--device", "abacus"], "cannot be moved to abacus"),
    ],
)
def test_a_mistake_gives_one_message(arguments, message, tmp_path):
    names = {"PAIRS": pairs(tmp_path), "MODEL": saved(tmp_path)}
    with pytest.raises(SystemExit, match=f"hf-pack: error: .*{message}"):
        main([names.get(argument, argument) for argument in arguments])


@pytest.fixture
def example(tmp_path, monkeypatch, capsys):
    def run(name, model, *flags):
        common = ["--model_name_or_path", model, "--output_dir", str(tmp_path / "out"), "--use_cpu"]
        common += ["--disable_tqdm", "true"]
        monkeypatch.setattr(sys, "argv", [name, *common, *map(str, flags)])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def losses(printed):
    words = printed.rpartition("Held-out loss: ")[2].split()
    return float(words[0]), float(words[2])


def test_finetune_lowers_the_loss_and_saves_what_plain_libraries_load(example, tmp_path):
    model = saved(tmp_path)
    flags = ["--dataset", pairs(tmp_path), "--learning_rate", 0.01, "--packing_ratio", 1, "--max_steps", 6, "--merge"]
    before, after = losses(example("finetune.py", model, *flags))
    assert after < before
    ids = torch.tensor([[5, 6, 7]])
    adapted = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(model), tmp_path / "out")
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "out" / "merged")
    torch.testing.assert_close(merged(ids).logits, adapted(ids).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("flags", [["--no_lora"], ["--load_in_4bit", "--bf16"]], ids=str)
def test_finetune_brings_its_own_data(flags, example, tmp_path):
    model = saved(tmp_path, hidden_size=64, intermediate_size=64, num_hidden_layers=1)
    before, after = losses(example("finetune.py", model, "--max_steps", 2, "--learning_rate", 0.01, *flags))
    assert after < before


def test_grpo_rewards_the_last_number_and_saves_an_adapter(example, tmp_path):
    is_right = runpy.run_path(str(ROOT / "examples" / "grpo.py"))["is_right"]
    replies = [[{"content": text}] for text in ("So 3 + 4 make $1,200.0.", "1,200, or 7", "No idea")]
    assert is_right(replies, ["3 * 400 = <<3*400=1200>>1200\n#### 1200"] * 3) == [1, 0, 0]
    rows = [{"question": f"{at} + 1?", "answer": f"#### {at + 1}"} for at in range(6)]
    (file := tmp_path / "sums.jsonl").write_text("\n".join(map(json.dumps, rows)))
    tiny.tokenizer(TEMPLATE).save_pretrained(model := saved(tmp_path, max_position_embeddings=256))
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "adapter_model.safetensors").write_text("of an earlier run")
    printed = example("grpo.py", model, "--dataset", file, "--held_out", 2, "--max_completion_length", 3)
    assert "Right answers: " in printed
    assert (tmp_path / "out" / "adapter_model.safetensors").exists()
    assert (tmp_path / "out" / "_earlier" / "1" / "adapter_model.safetensors").read_text() == "of an earlier run"


@pytest.mark.parametrize("flags", [[], ["--lora", "--max_tokens_per_forward", 128]], ids=str)
def test_embeddings_learn_to_find_their_documents(flags, example, tmp_path):
    rows = [f"{letter * 3}{at},{letter.upper() * 5}" for at in range(8) for letter in "abcdefghijklmnop"]
    (table := tmp_path / "a.csv").write_text("\n".join(["question,answer", *rows]))
    flags = ["--dataset", table, "--learning_rate", 0.003, "--num_train_epochs", 4, *flags]
    flags += ["--per_device_train_batch_size", 16]
    before, after = losses(example("embeddings.py", saved(tmp_path, "bert", "masked"), *flags))
    assert after < 0.7 * before


def test_protein_metrics_do_not_depend_on_the_batch_size(example, tmp_path):
    (fasta := tmp_path / "a.fasta").write_text(
        "".join(f">p{number}\n{'MKVLA' * (1 + number % 8)}{'G' * (number // 8)}\n" for number in range(40))
    )
    model, columns = saved(tmp_path, "esm", "masked"), []
    for size in (8, 2):
        printed = example(
            "protein_mlm.py", model, "--dataset", fasta, "--max_steps", 2, "--per_device_eval_batch_size", size
        )
        columns.append(
            {name: [float(value) for value in values] for name, *values in map(str.split, printed.splitlines()[-7:])}
        )
    assert list(columns[0]) == ["loss", "perplexity", "accuracy", "precision", "recall", "f1", "mcc"]
    assert all(columns[0][name] == pytest.approx(columns[1][name], rel=1e-4) for name in columns[0])


@pytest.mark.parametrize(("columns", "flags"), [("src,mt,ref", []), ("src,mt", ["--lora"])])
def test_quality_estimation_learns_after_its_encoder_unfreezes(columns, flags, example, tmp_path):
    rows = [
        ",".join(
            ["good " * (number % 5) + "bad " * (5 - number % 5) + str(number)] * len(columns.split(","))
            + [str(number % 5 / 4)]
        )
        for number in range(100)
    ]
    (table := tmp_path / "a.csv").write_text("\n".join([f"{columns},score", *rows]))
    flags = ["--dataset", table, "--learning_rate", 0.003, "--num_train_epochs", 2, *flags]
    assert float(example("quality_estimation.py", saved(tmp_path, "xlm-roberta", "masked"), *flags).split()[-1]) > 0.8


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "text,category\n" + "".join(f"aaa{at},first\nzzz{at},second\n" for at in range(40))),
        ("a.conll", "".join(f"a O\nz B-x\n{at} O\n\n" for at in range(80))),
    ],
    ids=["texts", "words"],
)
def test_classify_learns_labels_by_name(name, content, example, tmp_path):
    (tmp_path / name).write_text(content)
    flags = ["--dataset", tmp_path / name, "--learning_rate", 0.01, "--num_train_epochs", 3]
    printed = example("classify.py", saved(tmp_path, "bert", "masked"), *flags)
    assert ["eval_accuracy", "=", "1.0"] in map(str.split, printed.splitlines())
