"""From a config file to a model that works."""

import copy
import csv
import json
import runpy
import sys
from pathlib import Path

import pytest
import tiny
import torch
import yaml
from objectives.test_preference import turns
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from benchmarks.workloads import SHAPES
from end_to_end.test_commands import ROOT, pairs, saved, written
from hf_pack import PackingArguments, PackingTrainer, estimate_fit
from hf_pack.cli import main
from hf_pack.finetuning import Flags, Job
from hf_pack.flags import parse
from hf_pack.model.adapters import add_adapters

TEMPLATE = (
    "{% for m in messages %}[{{ m.role[0] }}]{{ m.content }}<|end|>{% endfor %}{{ '[a]' if add_generation_prompt }}"
)


def test_one_file_goes_from_chats_to_a_merged_model_that_stops_and_repeats(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved(tmp_path, hidden_size=64, num_hidden_layers=1)
    written(Path("chats.jsonl"), [{"messages": turns("q" * (1 + at % 4), "ok")} for at in range(40)])
    Path("chat.jinja").write_text(TEMPLATE)
    Path("run.yaml").write_text(
        "model_name_or_path: model\ndataset: chats.jsonl\nchat_template: chat.jinja\noutput_dir: out\nmerge: true\n"
        "learning_rate: 2e-2\nmax_steps: 1\nsave_strategy: no\nlora_target_modules: all-linear\n"
        "report_to: [tensorboard]\n"
    )
    main(["train", "--config", "run.yaml", "--max_steps", "25"])
    tokenizer, model = (kind.from_pretrained("out/merged") for kind in (AutoTokenizer, AutoModelForCausalLM))
    prompt = tokenizer.apply_chat_template(turns("qq"), add_generation_prompt=True, return_tensors="pt")["input_ids"]
    assert tokenizer.decode(model.generate(prompt, max_new_tokens=20)[0, prompt.shape[1] :]) == "ok<|end|>"
    assert list(Path("out/runs").rglob("events*")) and not Path("runs").exists()
    assert "chats.jsonl" in Path("out/merged/README.md").read_text()
    monkeypatch.chdir(tmp_path / "model")
    main(["--config", "../out/resolved_config.yaml", "--output_dir", "../again", "--report_to", "none"])
    torch.testing.assert_close(
        *(load_file(tmp_path / name / "adapter_model.safetensors") for name in ("out", "again")), atol=0, rtol=0
    )


def test_pairs_need_no_flags_and_may_follow_an_adapter(tmp_path, capsys):
    records = [{"prompt": "q" * (1 + at % 7), "chosen": "yes", "rejected": "no"} for at in range(16)]
    data, model = ["--dataset", written(tmp_path / "prefer.jsonl", records)], ["--model_name_or_path", saved(tmp_path)]
    sft = str(tmp_path / "sft")
    main(["train", *model, "--dataset", pairs(tmp_path), "--max_steps", "2", "--output_dir", sft])
    main(["check", sft])
    main(["train", "--model_name_or_path", sft, *data, "--output_dir", str(tmp_path / "dpo")])
    assert "Held-out reward accuracy: 0.000 before, 1.000 after" in capsys.readouterr().out
    assert yaml.safe_load((tmp_path / "dpo" / "resolved_config.yaml").read_text())["learning_rate"] < 1e-4
    main(["train", *model, *data, "--objective", "reward", "--merge", "--learning_rate", "0.01", "--output_dir", sft])
    scorer, tokenizer = (
        kind.from_pretrained(f"{sft}/merged") for kind in (AutoModelForSequenceClassification, AutoTokenizer)
    )
    good, bad = (scorer(torch.tensor([tokenizer(f"qq{name}</s>")["input_ids"]])).logits for name in ("yes", "no"))
    assert good > bad


def parsed(tmp_path, text, *words, name="run.yaml"):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return parse(Flags, PackingArguments, {}, ["--config", str(tmp_path / name), *words])


def test_values_mean_what_the_flags_mean(tmp_path):
    text = "lora: no\nmax-length: 1e3\npacking_ratio: 2\nchat_template_kwargs: {enable_thinking: false}\nseed: 1\n"
    for content, name in (
        (text.encode("utf-16"), "run.yaml"),
        (json.dumps(yaml.safe_load(text), indent="\t"), "a.json"),
    ):
        flags, args = parsed(tmp_path, content, "--seed", "2", name=name)
        assert (flags.lora, args.max_length, args.packing_ratio, args.seed) == (False, 1000, 2, 2)
        assert args.chat_template_kwargs == {"enable_thinking": False}


@pytest.mark.parametrize(
    ("text", "words", "message"),
    [
        ("learning_rat: 1", [], "'learning_rat' is no key .* Did you mean learning_rate"),
        ("sequence_len: 8", [], "Here that is max_length"),
        ("seed: 1", ["--lora_rank", "4"], "--lora_rank is no flag .* Here that is --lora_r"),
        ("seed: 1\nseed: 2", [], "sets 'seed' twice"),
        ("max_length: 1.5", [], "max_length is 1.5, but must be a whole number"),
        ("overlong: cut", [], "must be one of auto, truncate"),
        ("merge: {enabled: false}", [], "merge is .*must be true or false"),
        ("add_tokens: <a>, <b>", [], "or a list of such"),
        ("- a", [], "must hold flags"),
        ("a: [", [], "cannot be read"),
    ],
)
def test_a_mistake_is_named(text, words, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        parsed(tmp_path, text, *words)


@pytest.mark.parametrize("recipe", sorted((ROOT / "examples" / "recipes").iterdir()), ids=lambda path: path.stem)
def test_each_recipe_fits_its_card(recipe):
    flags, args = parse(Flags, PackingArguments, {}, ["--config", str(recipe)])
    shape = copy.deepcopy(SHAPES[flags.model_name_or_path.partition("/")[2].removesuffix("-Instruct")])
    tokens, text = args.max_length * (2 if args.objective == "dpo" else 1), shape.get_text_config()
    text.max_position_embeddings = min(text.max_position_embeddings, tokens)  # no search for longer examples
    options = {"method": "qlora" if flags.load_in_4bit else "lora", "lora_r": flags.lora_r, "max_length": tokens}
    options |= {"pictures": [64]} if flags.processor_kwargs else {}
    options |= {"cards": 2} if args.fsdp else {}
    fit = estimate_fit(shape, args.memory_limit, compare=False, **options)
    assert fit.longest_example >= tokens and fit.longest[0].total + fit.allowance <= 24 * 2**30


@pytest.mark.parametrize("flags", [[], ["--lora"]], ids=str)
def test_the_quality_estimator_is_loaded_again_and_scores_a_file(flags, tmp_path, monkeypatch):
    def run(*words):
        monkeypatch.setattr(sys, "argv", ["script", *map(str, words), "--output_dir", str(tmp_path / "out")])
        runpy.run_path(str(ROOT / "examples" / "quality_estimation.py"), run_name="__main__")

    def save_model(trainer):
        trained.extend(trainer.predict(rows[:20]).predictions)
        save(trainer)

    trained, save = [], PackingTrainer.save_model
    monkeypatch.setattr(PackingTrainer, "save_model", save_model)
    rows = [{"src": "s", "mt": "good " * (at % 5) + "bad " * (5 - at % 5), "score": at % 5 / 4} for at in range(40)]
    model, data = saved(tmp_path, "xlm-roberta", "masked"), written(tmp_path / "a.jsonl", rows)
    run("--model_name_or_path", model, "--dataset", data, "--learning_rate", 0.003, "--save_strategy", "no", *flags)
    run("--load", tmp_path / "out", "--score", written(tmp_path / "b.jsonl", rows[:20]))
    with (tmp_path / "out" / "scores.csv").open() as table:
        assert [float(row["prediction"]) for row in csv.DictReader(table)] == pytest.approx(trained, abs=1e-5)
    assert max(trained) - min(trained) > 0.01


def test_a_config_repeats_with_several_datasets_and_a_resume_names_what_changed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved(tmp_path)
    for name in "ab":
        written(Path(f"{name}.jsonl"), [{"prompt": name * (1 + at % 3), "completion": "ok"} for at in range(12)])
    Path("run.yaml").write_text(
        "model_name_or_path: model\ndataset: [a.jsonl, b.jsonl]\noutput_dir: out\nmax_steps: 2\nlogging_steps: 500\n"
        "lr_scheduler_type: cosine_with_min_lr\nlr_scheduler_kwargs: {min_lr: 1e-5}\nload_best_model_at_end: true\n"
        "eval_strategy: epoch\nsave_strategy: epoch\n"
    )
    with pytest.raises(SystemExit, match="--metric_for_best_model a.jsonl_loss"):
        main(["train", "--config", "run.yaml"])
    main(["train", "--config", "run.yaml", "--metric_for_best_model", "a.jsonl_loss"])
    first = (file := Path("out/resolved_config.yaml")).read_text()
    assert yaml.safe_load(first)["logging_steps"] == 500
    resume = ["train", "--config", str(file), "--resume_from_checkpoint", "True", "--max_steps", "4"]
    pytest.raises(SystemExit, main, [*resume, "--learning_rate", "0.1"]).match("learning_rate=0.0003, not 0.1")
    with pytest.warns(UserWarning, match="max_steps. The new ones are in resolved_config.resumed.yaml"):
        main(resume)
    assert file.read_text() == first


def test_a_reward_model_starts_from_an_sft_adapter_and_goes_on_as_one(tmp_path):
    records = [{"prompt": "q" * (1 + at % 7), "chosen": "yes", "rejected": "no"} for at in range(12)]
    data = ["--dataset", written(tmp_path / "prefer.jsonl", records), "--max_steps", "1", "--streaming"]
    sft, first, second = (str(tmp_path / name) for name in ("sft", "first", "second"))
    texts = ["--dataset", pairs(tmp_path), "--max_steps", "2"]
    main(["train", "--model_name_or_path", saved(tmp_path), *texts, "--output_dir", sft])
    frozen = ["--objective", "reward", "--learning_rate", "0"]
    main(["train", "--model_name_or_path", sft, *data, *frozen, "--output_dir", first])
    main(["train", "--model_name_or_path", first, *data, "--output_dir", second])
    before, after, last = (load_file(f"{name}/adapter_model.safetensors") for name in (sft, first, second))
    assert all(after[name].equal(before[name]) for name in before) and last.keys() == after.keys() > before.keys()


def test_text_stays_as_it_was_written(tmp_path):
    text = "output_dir: 2026_01_05\nrun_name: 1.10\ndataset_config: no\nadd_tokens: [yes, null, 010]\n"
    flags, args = parsed(tmp_path, text + "seed: 010\nmax_length:\n<<: {lora: off, seed: 3}\nsave_strategy: false")
    assert (args.output_dir, args.run_name, flags.dataset_config) == ("2026_01_05", "1.10", "no")
    assert (args.add_tokens, args.seed, args.max_length, flags.lora) == (["yes", "null", "010"], 10, None, False)
    assert parsed(tmp_path, '{"run_name": 1.10, "lora": false}', name="a.json")[1].run_name == "1.10"


ALIASES = "".join(f"  k{at + 1}: &k{at + 1} [{', '.join([f'*k{at}'] * 9)}]\n" for at in range(9))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.yaml", f"chat_template_kwargs:\n  k0: &k0 [a]\n{ALIASES}", "over 65,536 values"),
        ("a.yaml", "- {text: a}\n" * 900_000, "too large for a config"),
        ("a.yaml", "".join(f"k{at}: 1\n" for at in range(2000)), "Nor are 1,995 more"),
        ("a.yaml", "seed: " + "[" * 600 + "]" * 600, "nested more than 32"),
        ("a.json", '{"seed": ' + "[" * 600 + "]" * 600 + "}", "nested more than 32"),
        ("a.yaml", "chat_template_kwargs: &a {b: *a}", "holds itself"),
        ("a.yaml", "max_steps: " + "9" * 400, "at most 18 digits"),
    ],
    ids=range(7),
)
def test_a_config_has_limits(name, text, message, tmp_path):
    with pytest.raises(ValueError, match=message) as error:
        parsed(tmp_path, text, name=name)
    assert len(str(error.value)) < 1000


@pytest.mark.parametrize("names", ["q_proj, v_proj", "'[q_proj,v_proj]'", ".*\\.(q|v)_proj"])
def test_every_spelling_of_target_modules_adapts_them_all(names, tmp_path):
    (config := tmp_path / "a.yaml").write_text(f"lora_target_modules: {names}")
    job = Job(["--config", str(config), "--model_name_or_path", saved(tmp_path), "--dataset", pairs(tmp_path)])
    model = add_adapters(job.load_model(), job.adapters, False)
    assert {name.split(".")[-4] for name, _ in model.named_parameters() if "lora_" in name} == {"q_proj", "v_proj"}


@pytest.mark.parametrize("names", [["q_proj", "v_prj"], ["all"], ".*v_prj"])
def test_a_target_that_matches_no_layer_is_named(names):
    with pytest.raises(ValueError, match="(v_prj|all)' matches no layer .* down_proj, gate_proj.*all-linear"):
        add_adapters(tiny.model(), tiny.lora_config(target_modules=names), False)


@pytest.mark.parametrize("family", ["mamba", "mamba2", "jamba"])
def test_every_default_adapter_learns(family):
    settings = (
        {"num_key_value_heads": 2, "num_experts": 1, "attn_layer_period": 2, "attn_layer_offset": 1}
        if family == "jamba"
        else {}
    )
    model = add_adapters(tiny.model(family, **settings), tiny.lora_config(), False)
    model(ids := torch.tensor([[5, 6, 7, 8]]), labels=ids).loss.backward()
    gradients = [weight.grad for weight in model.parameters() if weight.requires_grad]
    assert gradients and all(gradient is not None and gradient.any() for gradient in gradients)


def test_experts_are_targets_only_under_names_that_reach_them():
    with pytest.raises(ValueError, match="'mlp.w4' matches no layer"):
        add_adapters(tiny.model("mixtral"), tiny.lora_config(target_modules=["down_proj", "mlp.w4"]), False)
