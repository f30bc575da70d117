"""A resumed run ends on the weights of an unbroken one, or says why it cannot."""

import datetime
import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import reference
import tiny
import torch
from datasets import Dataset
from objectives.test_preference import turns
from transformers import TrainerCallback
from transformers.utils import chat_template_utils

EXAMPLES = [{"input_ids": own["input_ids"]} for own in tiny.examples([3 + 7 * number % 23 for number in range(40)])]


def build(folder, data=EXAMPLES, callbacks=(), **options):
    """A masked LM with dropout, so that the packs, the masks and the random state all have to be restored."""
    options = {
        "optim": "adamw_torch",
        "learning_rate": 1e-2,
        "num_train_epochs": 3,
        "per_device_train_batch_size": 3,
        "gradient_accumulation_steps": 2,
        "save_strategy": "steps",
        "save_steps": 1,
    } | options
    given = {"processing_class": tiny.tokenizer(), "eval_dataset": EXAMPLES, "callbacks": list(callbacks)}
    return reference.trainer(
        tiny.model("bert", "masked", hidden_dropout_prob=0.1), data, given=given, output_dir=str(folder), **options
    )


def assert_identical(trainer, other):
    torch.testing.assert_close(reference.weights(trainer.model), reference.weights(other.model), atol=0, rtol=0)


@pytest.mark.parametrize(
    "options",
    [{}, {"packing_ratio": None}, {"data": lambda: iter(EXAMPLES), "max_steps": 10}],
    ids=["auto", "stock", "stream"],
)
def test_any_checkpoint_leads_to_the_same_weights(options, tmp_path):
    (unbroken := build(tmp_path, **options)).train()
    for step in (1, 4, 6, 8):
        resumed = build(tmp_path / "again", save_strategy="no", **options)
        resumed.train(str(tmp_path / f"checkpoint-{step}"))
        assert_identical(resumed, unbroken)
        assert resumed.state.num_input_tokens_seen == unbroken.state.num_input_tokens_seen


def test_evaluating_in_between_changes_nothing(tmp_path):
    (plain := build(tmp_path, save_strategy="no")).train()
    (evaluated := build(tmp_path, save_strategy="no", eval_strategy="steps", eval_steps=1, eval_on_start=True)).train()
    assert_identical(evaluated, plain)


class Kill(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == 6:
            (Path(args.output_dir) / "checkpoint-6").mkdir()  # as if saving had just begun
            signal.raise_signal(signal.SIGKILL)


def test_a_killed_run_resumes_from_its_last_complete_checkpoint(tmp_path):
    program = (
        f"import torch, test_resume as t; torch.set_num_threads({torch.get_num_threads()}); "
        f"t.build({str(tmp_path)!r}, callbacks=[t.Kill]).train()"
    )
    assert (
        subprocess.run(
            [sys.executable, "-c", program], cwd=Path(__file__).parent.parent, capture_output=True
        ).returncode
        == -signal.SIGKILL
    )
    with pytest.warns(UserWarning, match="checkpoint-6 is incomplete"):
        (resumed := build(tmp_path)).train(resume_from_checkpoint=True)
    (unbroken := build(tmp_path / "unbroken", save_strategy="no")).train()
    assert_identical(resumed, unbroken)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data": [{"input_ids": [7] * 3}, *EXAMPLES[1:]]}, "the training data changed"),
        ({"max_length": 20}, "max_length changed from 25 to 20"),
        ({"packing_ratio": 2}, "examples per batch changed"),
        ({"per_device_train_batch_size": 4}, "tokens per batch changed"),
        ({"data_seed": 1}, "the data seed changed"),
    ],
)
def test_a_change_of_data_or_arguments_is_named(change, message, tmp_path):
    build(tmp_path, max_steps=2).train()
    with pytest.raises(ValueError, match=f"{message}.*ignore_data_skip"):
        build(tmp_path, max_steps=3, **change).train(True)
    with pytest.warns(UserWarning, match=message):
        assert build(tmp_path, max_steps=3, ignore_data_skip=True, **change).train(True).global_step == 3


def test_the_checkpoints_format_has_a_version(tmp_path):
    build(tmp_path, max_steps=1).train()
    state = json.loads((file := tmp_path / "checkpoint-1" / "packing_state.json").read_text())
    assert state["version"] == 1
    file.write_text(json.dumps(state | {"version": 2}))
    with pytest.raises(ValueError, match="newer hf_pack"):
        build(tmp_path, max_steps=2).train(True)


def adapted(folder, model=None, adapters=None, **options):
    given = {"peft_config": tiny.lora_config(**adapters or {})} if adapters != "none" else {}
    options = {"save_strategy": "steps", "save_steps": 1, "max_steps": 2, "optim": "adamw_torch"} | options
    return reference.trainer(model or tiny.model(), EXAMPLES, given=given, output_dir=str(folder), **options)


def test_another_model_or_optimizer_is_refused_and_another_name_is_not(tmp_path):
    (unbroken := adapted(tmp_path)).train()
    (other := tiny.model()).model.layers[1].mlp.up_proj.weight.data.mul_(1.01)
    for change, message in (
        ({"model": other}, "has other weights"),
        ({"adapters": {"lora_alpha": 64}}, "lora_alpha was 6 and is 64"),
        ({"adapters": {"r": 2}}, "r was 4 and is 2"),
        ({"adapters": {"target_modules": ["q_proj"]}}, "on other layers"),
        ({"adapters": "none"}, "holds an adapter"),
        ({"weight_decay": 0.1}, "weight_decay=0, not 0.1"),
    ):
        pytest.raises(ValueError, adapted(tmp_path, **change).train, str(tmp_path / "checkpoint-1")).match(message)
    (renamed := tiny.model()).name_or_path = "moved"
    (resumed := adapted(tmp_path / "again", renamed)).train(str(tmp_path / "checkpoint-1"))
    assert_identical(resumed, unbroken)


@pytest.mark.parametrize("form", [list, Dataset.from_list], ids=["list", "arrow"])
def test_a_template_that_writes_the_date_resumes_on_another_day(form, tmp_path, monkeypatch):
    template = "{{ strftime_now('%d %B') }}{% for m in messages %}[{{ m.role[0] }}]{{ m.content }}</s>{% endfor %}"

    def run(day, folder, checkpoint=None):
        monkeypatch.setattr(chat_template_utils, "datetime", type("Clock", (), {"now": lambda: day}))
        chats, given = (
            [{"messages": turns("q" * at, "ok")} for at in range(1, 9)],
            {"processing_class": tiny.tokenizer(template)},
        )
        options = {"output_dir": str(folder), "save_strategy": "steps", "save_steps": 1, "max_steps": 2}
        (trainer := reference.trainer(tiny.model(), form(chats), given=given, **options)).train(checkpoint)
        return trainer

    unbroken, tomorrow = run(datetime.datetime(2026, 4, 30), tmp_path), datetime.datetime(2026, 5, 1)
    assert_identical(run(tomorrow, tmp_path / "again", str(tmp_path / "checkpoint-1")), unbroken)
    assert not run(tomorrow, tmp_path / "new").model.lm_head.weight.equal(unbroken.model.lm_head.weight)
