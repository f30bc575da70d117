"""Whole runs with images: how often the tower runs, what of it is trained, pairs, resuming, memory and commands."""

import json
import runpy
import sys
from pathlib import Path

import datasets
import pytest
import reference
import seeing
import tiny
import torch
import torch.nn.functional as F
import transformers
import trl
from peft import PeftModel
from reference import exhaustive

from hf_pack import DataCollatorForPacking, enable_packing, estimate_fit
from hf_pack.cli import main
from hf_pack.model.families import is_for_images
from images.test_families import Clearing, placeholders, wanted


def trainer_of(model, family, records, given=None, **options):
    return reference.trainer(
        model, records, given={"processing_class": seeing.processor(family)} | (given or {}), **options
    )


def steps_of(trainer):
    before = reference.weights(trainer.model)
    trainer.train()
    return {
        name: (before[name] - now) / reference.LEARNING_RATE for name, now in reference.weights(trainer.model).items()
    }


def examples_of(family, records=None):
    reader = seeing.processor(family)
    return [seeing.processed(reader, record) for record in records or seeing.records(family)]


@pytest.mark.parametrize("family", ["qwen3_vl", *exhaustive("idefics3", "paligemma")])
@pytest.mark.parametrize("tower", ["frozen", "full"])
def test_the_tower_sees_an_image_once_in_an_update_of_many_passes(family, tower):
    records = [record for record in seeing.records(family) if len(record["images"]) < 2 or tower == "frozen"]
    model, examples = seeing.model(family), examples_of(family, records)
    options = reference.in_order(1, gradient_accumulation_steps=8, max_tokens_per_forward=1, vision_tower=tower)
    trainer = trainer_of(model, family, records, **options)
    trainer.add_callback(Clearing(calls := seeing.watch_tower(model)))
    gradients = wanted(family, examples)[1]
    frozen = {name: 0 * values for name, values in gradients.items() if tower == "frozen" and is_for_images(name)}
    reference.assert_equal(steps_of(trainer), gradients | frozen)
    distinct = {
        one["images"][0].tobytes(): example
        for one, example in zip(records, examples, strict=True)
        if len(one["images"]) == 1
    }
    assert sum(calls) == sum(placeholders(model, example) for example in distinct.values())


@pytest.mark.parametrize("family", ["qwen2_5_vl", *exhaustive("gemma4", "idefics3", "llava")])
@pytest.mark.parametrize("tower", [None, "lora", "full"])
def test_adapters_leave_the_tower_alone_unless_asked_and_merge(family, tower, tmp_path):
    given, examples = {"peft_config": tiny.lora_config()}, examples_of(family)
    trainer = trainer_of(seeing.model(family), family, examples, given, **reference.in_order(8, vision_tower=tower))
    gradients = reference.gradients(trainer.model, seeing.mean_loss(trainer.model, examples))
    trainer.model.zero_grad()
    steps = steps_of(trainer)
    reference.assert_equal({name: steps[name] for name in gradients}, gradients)
    kinds = {"lora" if ".lora_" in name else "full" for name in steps if is_for_images(name) and steps[name].any()}
    assert kinds == {tower} - {None}
    trainer.processing_class = None  # most of these processors could not be saved without torchvision
    trainer.save_merged_model(tmp_path)
    merged = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path, attn_implementation="eager")
    reference.assert_equal(seeing.mean_loss(merged, examples), seeing.mean_loss(trainer.model, examples))


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3", "paligemma"])
def test_dpo_compares_two_answers_on_the_same_image(family):
    records, start = seeing.records(family), seeing.model(family)
    pairs = [
        {"images": one["images"], "prompt": one["question"], "chosen": one["answer"], "rejected": "No."}
        for one in records
    ]
    sides = list(
        zip(examples_of(family), examples_of(family, [one | {"answer": "No."} for one in records]), strict=True)
    )
    model, losses = seeing.model(family), []
    for _ in range(2):
        gains = torch.stack(
            [
                torch.stack(
                    [seeing.summed_loss(start, side).detach() - seeing.summed_loss(model, side) for side in pair]
                )
                for pair in sides
            ]
        )
        losses.append(-F.logsigmoid(0.1 * (gains[:, 0] - gains[:, 1])).mean())
        for name, gradient in reference.gradients(model, losses[-1]).items():
            model.get_parameter(name).data -= reference.LEARNING_RATE * gradient
    trainer = trainer_of(
        seeing.model(family), family, pairs, **reference.in_order(8, num_train_epochs=2, max_tokens_per_forward=80)
    )
    trainer.train()
    reference.assert_equal(reference.weights(trainer.model), reference.weights(model), 1e-4)


def test_group_by_prefix_brings_questions_on_one_image_together_wherever_it_stands():
    records = [{"image": seeing.image(at % 6), "question": f"{at}: <image>", "answer": "a"} for at in range(24)]
    trainer = trainer_of(
        seeing.model("llava"), "llava", records, packing_ratio=1, per_device_train_batch_size=4, group_by_prefix=True
    )
    assert [len({one.key for one in batch["pack"].pictures}) for batch in trainer.get_train_dataloader()] == [1] * 6


def test_workers_decode_the_images_and_the_main_process_does_not(monkeypatch):
    family, records = "idefics3", seeing.records("idefics3")
    options = reference.in_order(8, dataloader_num_workers=1, vision_tower="frozen")
    trainer, gradients = (
        trainer_of(seeing.model(family), family, records, **options),
        wanted(family, examples_of(family))[1],
    )
    monkeypatch.setattr("hf_pack.data.images.processing._processed", None)
    reference.assert_equal(steps_of(trainer), {name: gradients[name] * (not is_for_images(name)) for name in gradients})


@pytest.mark.parametrize("family", ["qwen3_vl", *exhaustive("gemma3", seeing.UNKNOWN)])
@pytest.mark.parametrize("how", ["measured", "checkpointing", "hook", "whole batch"])
def test_slower_paths_give_the_same_update(family, how):
    model, options, given = seeing.model(family), {}, {}
    if how == "hook":
        model.get_input_embeddings().register_forward_hook(lambda *call: None)
    elif how == "whole batch":
        options = {"max_tokens_per_forward": 70}
        given["compute_loss_func"] = lambda output, labels, **_: F.cross_entropy(
            output.logits[:, :-1].mT, labels[:, 1:]
        )
    else:
        options = {"memory_limit": "1GB"} if how == "measured" else {"gradient_checkpointing": True}
    trainer = trainer_of(model, family, seeing.records(family), given, **reference.in_order(8, **options))
    reference.assert_equal(steps_of(trainer), wanted(family, examples_of(family))[1])


@pytest.mark.exhaustive
def test_a_trained_tower_makes_passes_smaller():
    def tokens(tower):
        records = [{"image": seeing.image(at, (64, 64)), "question": "?", "answer": "a"} for at in range(64)]
        options = {"memory_limit": "12MB", "vision_tower": tower, "auto_checkpointing": False, "max_steps": 1}
        trainer = trainer_of(seeing.model("gemma4"), "gemma4", records, **reference.in_order(64, **options))
        trainer.train()
        return trainer._session.passes.budget.tokens

    assert 1.5 * tokens("full") < tokens("frozen")


def test_a_stock_trainer_with_the_collator_keeps_the_raw_columns():
    family, model = "gemma3", seeing.model("gemma3")
    collator = DataCollatorForPacking(seeing.processor(family), model=model)
    trainer = transformers.Trainer(model, reference.stock_arguments(), collator, seeing.records(family))
    reference.assert_equal(steps_of(trainer), wanted(family, examples_of(family))[1])


@pytest.mark.parametrize("kind", ["SFT", "DPO"])
@pytest.mark.filterwarnings("error:hf_pack")
def test_trls_trainers_learn_the_same_with_the_line(kind):
    def run(change):
        family = "gemma3"
        records = [one for one in seeing.records(family) if one["images"]]
        other = [{"role": "assistant", "content": [{"type": "text", "text": "No."}]}]
        chats = [(one["images"], *seeing.messages(one)) for one in records]
        answers = (
            (lambda reply: {"completion": [reply]})
            if kind == "SFT"
            else lambda reply: {"chosen": [reply], "rejected": other}
        )
        rows = [{"images": images, "prompt": [asked], **answers(reply)} for images, asked, reply in chats]
        args = getattr(trl, f"{kind}Config")(**reference.settings(bf16=False, max_length=None))
        given = {"ref_model": seeing.model(family)} if kind == "DPO" else {}
        given |= {"train_dataset": datasets.Dataset.from_list(rows), "processing_class": seeing.processor(family)}
        calls = seeing.watch_tower(model := change(seeing.model(family)))
        return steps_of(getattr(trl, f"{kind}Trainer")(model, args=args, **given)), sum(calls)

    (steps, tokens), (stock_steps, stock_tokens) = run(enable_packing), run(lambda model: model)
    reference.assert_equal(steps, stock_steps)
    assert tokens <= stock_tokens / 2


@pytest.fixture
def charts(tmp_path):
    """A model's folder, and a file of questions in another."""
    seeing.model("idefics3").save_pretrained(model := tmp_path / "model")
    seeing.processor("idefics3").save_pretrained(model)
    (folder := tmp_path / "data" / "images").mkdir(parents=True)
    for at in range(10):
        seeing.image(at).save(folder / f"{at}.png")
    records = [{"image": f"images/{at % 10}.png", "question": f"{at // 10}?", "answer": "ab"} for at in range(40)]
    (file := folder.parent / "charts.jsonl").write_text("\n".join(map(json.dumps, records)))
    return str(model), str(file)


def test_the_commands_train_resume_merge_evaluate_and_predict(charts, tmp_path, capsys):
    (model, file), out = charts, tmp_path / "out"
    settings = '{"do_image_splitting": false}'
    words = ["train", "--model", model, "--dataset", file, "--processor_kwargs", settings, "--vision_tower", "lora"]
    words += ["--per_device_train_batch_size", "12", "--save_steps", "2", "--learning_rate", "0.01", "--merge"]
    main([*words, "--output_dir", str(out)])
    assert "in 36 examples" in (printed := capsys.readouterr().out) and "images included" in printed
    main([*words, "--output_dir", str(tmp_path / "again"), "--resume_from_checkpoint", str(out / "checkpoint-2")])
    weights = [(folder / "adapter_model.safetensors").read_bytes() for folder in (out, tmp_path / "again")]
    assert weights[0] == weights[1]

    reader = transformers.AutoProcessor.from_pretrained(out / "merged")
    assert not reader.image_processor.do_image_splitting
    names = {"folder": out}
    exec((out / "README.md").read_text().partition("```python\n")[2].partition("```")[0], names)
    records = [json.loads(line) for line in Path(file).read_text().splitlines()]
    rows = [
        one | {"images": [seeing.image(at % 10)], "question": f"<image>{one['question']}"}
        for at, one in enumerate(records)
    ]
    with torch.no_grad():
        loss = float(seeing.mean_loss(names["model"], [seeing.processed(reader, row) for row in rows]))
    assert isinstance(names["model"], PeftModel)
    main(["merge", str(out), "--output_dir", str(tmp_path / "alone")])
    for folder in (out, out / "merged", tmp_path / "alone"):
        capsys.readouterr()
        main(["evaluate", str(folder), "--dataset", file, "--json"])
        assert json.loads(capsys.readouterr().out)["eval_loss"] == pytest.approx(loss, rel=1e-4)
    main(["predict", str(out), "--dataset", file, "--output", str(tmp_path / "a.jsonl"), "--max_new_tokens", "2"])
    first = json.loads((tmp_path / "a.jsonl").read_text().splitlines()[0])
    prompt = seeing.processed(reader, rows[0], prompt_only=True)
    text = reader.decode(
        names["model"].generate(**prompt, max_new_tokens=2)[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True
    )
    assert first == records[0] | {"prediction": text.strip()}

    seeing.image(99).save(Path(file).parent / "images" / "3.png")
    with pytest.raises(SystemExit, match="data"):
        main([*words, "--output_dir", str(tmp_path / "other"), "--resume_from_checkpoint", str(out / "checkpoint-2")])


def test_the_command_freezes_the_tower_without_adapters_too(charts, tmp_path):
    main(
        [
            "train",
            "--model",
            charts[0],
            "--dataset",
            charts[1],
            "--no_lora",
            "--held_out",
            "0",
            "--max_steps",
            "1",
            "--output_dir",
            str(tmp_path / "out"),
        ]
    )
    before, after = (
        reference.weights(transformers.AutoModelForImageTextToText.from_pretrained(at))
        for at in (charts[0], tmp_path / "out")
    )
    assert {is_for_images(name) for name in before if not torch.equal(before[name], after[name])} == {False}


def test_profile_check_and_fit_read_the_images(charts, capsys):
    def result(*words):
        main([*words, "--json"])
        return json.loads(capsys.readouterr().out)

    model, file = charts
    tower = result("profile", file, "--tokenizer", model, "--batch_size", "4")["tower_tokens"]
    assert (
        tower["stock"] == 4 * tower["group_by_prefix"] and tower["group_by_prefix"] < tower["hf_pack"] <= tower["stock"]
    )
    checked = result("check", model, "--dataset", file)
    assert (
        "with images" in checked["compared"] and checked["dataset"]["exact"] and checked["dataset"]["with_images"] == 40
    )
    assert result("fit", model, "--dataset", file, "--no-compare")["max_length"] == 47
    frozen, trained = (
        estimate_fit(model, pictures=[4] * 9, vision_tower=one, tokens=64, compare=False, checkpointing=False)
        for one in (None, "lora")
    )
    assert trained.rows[0].activations > frozen.rows[0].activations


def test_the_example_says_the_exact_match(charts, tmp_path, monkeypatch, capsys):
    words = [
        "--model_name_or_path",
        charts[0],
        "--dataset",
        charts[1],
        "--longest_edge",
        "16",
        "--output_dir",
        str(tmp_path / "out"),
    ]
    monkeypatch.setattr(sys, "argv", ["charts.py", *words, "--learning_rate", "0.02", "--num_train_epochs", "8"])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "charts.py"), run_name="__main__")
    assert "Exact match on 4 held-out questions: 0.0% before, 100.0% after" in capsys.readouterr().out
