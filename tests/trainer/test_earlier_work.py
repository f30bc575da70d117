"""No run, save or merge destroys earlier work, leaves a stale model beside a new one, or gives a secret away."""

import fnmatch
import json
import resource
import shutil
from concurrent.futures import Future
from contextlib import chdir, contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import huggingface_hub
import pytest
import reference
import tiny
import torch
import transformers
from end_to_end.test_commands import pairs, saved
from peft import AutoPeftModelForCausalLM
from reference import assert_equal
from transformers import AutoModelForCausalLM

from hf_pack import PackingTrainer
from hf_pack.cli import main
from trainer.test_saving import IDS

TOKEN = "hf_madeUpForThisTest"


@pytest.fixture
def train(tmp_path):
    saved(tmp_path, num_hidden_layers=1)
    words = ["train", "--model_name_or_path", "model", "--dataset", pairs(tmp_path), "--output_dir", "out"]
    with chdir(tmp_path):
        yield lambda flags="": main([*words, "--max_steps", "2", "--learning_rate", "0.01", *flags.split()])


def files(folder):
    paths = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def logits(folder):
    adapter = Path(folder, "adapter_config.json").exists()
    return (AutoPeftModelForCausalLM if adapter else AutoModelForCausalLM).from_pretrained(folder)(IDS).logits


def test_a_second_run_keeps_the_first_whole_and_apart(train):
    train("--merge")
    first = files("out")
    for name in (mine := ("notes.txt", "vocab.csv", "spam.model", "human_results.json", "config.json")):
        Path("out", name).write_text("{}")
    train("--seed 1")
    second = {name: content for name, content in files("out").items() if not name.startswith(("_earlier", *mine))}
    assert files("out/_earlier/1") == first and set(second) == {name for name in first if "merged" not in name}
    train("--no_lora --save_strategy no")
    assert files("out/_earlier/2") == second and files("out/_earlier/1") == first
    assert files("out/_earlier/3") == {"config.json": b"{}"}  # the whole model needs that name
    assert not [*Path("out").glob("adapter*"), *Path("out").glob("checkpoint*")] and Path("out/notes.txt").exists()
    assert "lora: false" in Path("out/resolved_config.yaml").read_text()


def test_a_run_that_never_saves_moves_nothing(train):
    train("--merge")
    before = files("out")
    pytest.raises(SystemExit, train, "--memory_limit 1KiB")
    train("--do_train false")
    assert files("out") == before


def test_an_adapters_base_model_is_never_replaced(train):
    train("--merge")
    before = files("out")
    with pytest.raises(SystemExit, match="out/merged is the base model .* another output_dir"):
        train("--model_name_or_path out/merged --merge")
    assert files("out") == before
    train("--model_name_or_path out/merged")
    train("--model_name_or_path out/merged --output_dir out/inside")
    second, inside = logits("out"), logits("out/inside")
    assert files("out/merged") == {name[7:]: before[name] for name in before if name.startswith("merged/")}
    train("--merge --seed 1")  # now the base moves too, and the adapter follows it
    assert_equal([logits("out/_earlier/2"), logits("out/inside")], [second, inside])


def test_a_run_never_replaces_or_moves_the_model_that_it_starts_from(train):
    train("--merge")
    for flags in ("--model_name_or_path out/checkpoint-2", "--output_dir model"):
        pytest.raises(SystemExit, train, flags).match("starts from the model in .* another output_dir")
    merged = files("out/merged")
    train("--model_name_or_path out/merged --no_lora")
    assert files("out/merged") == merged


def test_a_model_that_is_trained_on_in_its_own_folder_stays_until_it_is_replaced(train):
    train()
    first = files("out")["adapter_model.safetensors"]
    with mock.patch.object(PackingTrainer, "_finalize_training", None):  # as if killed after the last checkpoint
        pytest.raises(TypeError, train, "--model_name_or_path out")
    assert files("out")["adapter_model.safetensors"] == first
    train("--model_name_or_path out --resume_from_checkpoint True")
    assert files("out")["adapter_model.safetensors"] != first and first in files("out/_earlier").values()


def test_every_save_into_one_folder_stays_and_loads(tmp_path):
    tiny.model().save_pretrained(base := tmp_path / "base")
    given, out, wanted = {"peft_config": tiny.lora_config()}, tmp_path / "out", []
    trainer = reference.trainer(AutoModelForCausalLM.from_pretrained(base), tiny.examples(), given=given)
    for saves in ("adapter merged", "adapter adapter merged", "merged"):
        trainer.train()
        for kind in saves.split():
            (trainer.save_model if kind == "adapter" else trainer.save_merged_model)(out)
            assert_equal(AutoModelForCausalLM.from_pretrained(out)(IDS).logits, trainer.model.eval()(IDS).logits, 1e-4)
        wanted += [trainer.model(IDS).logits] * 2
    assert_equal([logits(folder) for folder in sorted((out / "_earlier").iterdir())], wanted[:4], 1e-4)
    trainer.save_model(base)
    assert (base / "model.safetensors").exists() and (base / "config.json").exists()


def test_saves_during_training_replace_each_other_and_a_scripts_files_stay(tmp_path):
    class Save(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            trainer.save_model()

    for _ in range(2):
        tiny.tokenizer().save_pretrained(tmp_path)
        given = {"callbacks": [Save]}
        trainer = reference.trainer(tiny.model(), tiny.examples(), given=given, max_steps=3, output_dir=str(tmp_path))
        trainer.train()
        (card := tmp_path / "README.md").write_text(card.read_text() + "A word of mine.")
        trainer.save_model()
    assert [path.name for path in (tmp_path / "_earlier").iterdir()] == ["1"] and (tmp_path / "tokenizer.json").exists()
    assert all(path.read_text().endswith("mine.") for path in (card, tmp_path / "_earlier/1/README.md"))


def test_resuming_from_an_earlier_step_keeps_the_later_checkpoints(train):
    train("--save_steps 1")
    later = files("out/checkpoint-2")
    train("--save_steps 1 --resume_from_checkpoint out/checkpoint-1 --max_grad_norm 0.001")
    assert files("out/_earlier/1/checkpoint-2") == later != files("out/checkpoint-2")


def test_pefts_card_is_not_taken_for_the_users(tmp_path):
    (model := tiny.with_lora(tiny.model())).save_pretrained(tmp_path)
    reference.trainer(model).save_model(tmp_path)
    assert "Training with hf_pack" in (tmp_path / "README.md").read_text()


@pytest.fixture
def hub():
    """The files of each upload."""

    def upload_folder(self, *, folder_path, token, ignore_patterns=(), run_as_future=False, **_):
        assert token == TOKEN
        found = files(folder_path).items()
        uploads.append(
            {name: data for name, data in found if not any(fnmatch.fnmatch(name, p) for p in ignore_patterns)}
        )
        (done := Future()).set_result(None)
        return done

    def create_repo(self, name, token, **_):
        assert token == TOKEN
        return SimpleNamespace(repo_id=name)

    uploads = []
    with mock.patch.multiple(huggingface_hub.HfApi, upload_folder=upload_folder, create_repo=create_repo):
        yield uploads


def test_a_push_holds_the_new_model_and_no_secret_path_or_earlier_work(train, hub, tmp_path):
    train("--no_lora")
    train("--no_lora --output_dir out/final")
    earlier = files("out")["model.safetensors"]
    train(f"--push_to_hub --hub_token {TOKEN} --hub_strategy checkpoint --save_steps 1 --merge --report_to tensorboard")
    assert len(hub) == 5 and {"adapter_model.safetensors", "merged/model.safetensors"} <= set(hub[-1])
    assert b"Training with hf_pack" in hub[-1]["README.md"] and len(list(Path("out/_earlier").iterdir())) == 1
    for content in (content for upload in hub for content in upload.values()):
        assert content != earlier and str(tmp_path / "pairs.jsonl").encode() not in content
    assert not [name for name, content in files("out").items() if TOKEN.encode() in content]
    assert torch.load("out/training_args.bin", weights_only=False).learning_rate == 0.01


def test_a_scripts_token_is_used_and_written_nowhere(hub, tmp_path):
    trl, name = pytest.importorskip("trl"), saved(tmp_path)
    options = reference.settings(output_dir=str(tmp_path / "out"), save_strategy="epoch", report_to="tensorboard")
    args = trl.SFTConfig(**options, bf16=False, hub_token=TOKEN, model_init_kwargs={"token": TOKEN})
    args.judge_token, args.headers = TOKEN, {"Authorization": f"Bearer {TOKEN}"}
    (trainer := PackingTrainer(name, args, train_dataset=tiny.examples())).train()
    trainer.push_to_hub()
    assert hub and not [name for name, content in files(tmp_path / "out").items() if TOKEN.encode() in content]
    assert (args.hub_token, args.model_init_kwargs) == (TOKEN, {"token": TOKEN})


@contextmanager
def files_of_at_most(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize(
    ("size", "flags", "file"),
    [
        (10_000, "", "out/adapter_model.safetensors"),
        (45_000, "", "out/checkpoint-2/optimizer.pt"),
        (35_000, "--lora_r 1 --merge", "out/merged/model.safetensors"),
    ],
)
def test_a_full_disk_is_named_and_leaves_no_partial_files(size, flags, file, train, capsys):
    train("--do_train false")  # the data is cached
    with files_of_at_most(size):
        pytest.raises(SystemExit, train, flags).match(f"{file} could not be written: File too large.*resume")
    assert not list(Path().rglob("_unfinished")) and not Path("out/merged").exists()
    assert ("train_loss" in capsys.readouterr().out) is ("merge" in flags)


def test_what_would_make_a_save_fail_stops_the_run_before_its_first_step(monkeypatch):
    trainer = reference.trainer(model := tiny.model(), tiny.examples(), save_strategy="epoch")
    model.config.max_length = 20
    pytest.raises(ValueError, trainer.train).match("(?s)could not be saved .*generation_config")
    del model.config.max_length
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=10**9, free=100_000))
    pytest.raises(OSError, trainer.train).match("will take about .* another output_dir")
    assert trainer.state.global_step == 0


def test_a_published_generation_config_is_saved_whatever_it_says(train):
    published = {"temperature": 0.9, "eos_token_id": 5}
    Path("model/generation_config.json").write_text(json.dumps(published))
    for flags, folder in (("--no_lora", "out"), ("--merge", "out/merged")):
        train(flags)
        model = AutoModelForCausalLM.from_pretrained(folder)
        assert model.generation_config.temperature == 0.9 and set(model.generation_config.eos_token_id) == {5, tiny.EOS}
        assert model.config.use_cache
