"""A resumed run ends on the weights of an unbroken one, or says why it cannot."""

import datetime
import json
from unittest import mock

import pytest
import reference
import seeing
import tiny
import torch
import transformers
from datasets import Dataset
from objectives.test_preference import TEMPLATE, turns
from safetensors.torch import load_file
from transformers.utils import chat_template_utils

from hf_pack.core.traits import Task, Traits
from hf_pack.data.options import DataOptions
from hf_pack.data.source import Corpus
from hf_pack.objectives.usual import schema_for

EXAMPLES = [{"input_ids": row["input_ids"]} for row in tiny.examples([3 + 7 * number % 23 for number in range(40)])]


def build(folder, data=EXAMPLES, **options):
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
    given = {"processing_class": tiny.tokenizer(), "eval_dataset": EXAMPLES[:6]}
    model = tiny.model("bert", "masked", hidden_dropout_prob=0.1, num_hidden_layers=1)
    return reference.trainer(model, data, given=given, output_dir=str(folder), **options)


def assert_identical(trainer, other):
    torch.testing.assert_close(reference.weights(trainer.model), reference.weights(other.model), atol=0, rtol=0)


@pytest.mark.parametrize(
    "options",
    [{}, {"packing_ratio": None, "data": EXAMPLES[:16]}, {"data": lambda: iter(EXAMPLES[:16])}],
    ids=["auto", "stock", "stream"],
)
def test_any_checkpoint_leads_to_the_same_weights(options, tmp_path):
    """Within the first epoch, at its end, and within the second."""
    options = {"data": EXAMPLES[:24], "max_steps": 6} | options
    (unbroken := build(tmp_path, **options)).train()
    assert unbroken.state.epoch > 1
    for step in (1, 3, 4):
        resumed = build(tmp_path / "again", save_strategy="no", **options)
        resumed.train(str(tmp_path / f"checkpoint-{step}"))
        assert_identical(resumed, unbroken)
        assert resumed.state.num_input_tokens_seen == unbroken.state.num_input_tokens_seen


def test_evaluating_in_between_changes_nothing(tmp_path):
    options = {"data": EXAMPLES[:12], "num_train_epochs": 2, "save_strategy": "no"}
    (plain := build(tmp_path, **options)).train()
    (evaluated := build(tmp_path, eval_strategy="steps", eval_steps=1, eval_on_start=True, **options)).train()
    assert_identical(evaluated, plain)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    build(folder := tmp_path_factory.mktemp("run"), max_steps=1).train()
    return folder / "checkpoint-1"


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
def test_a_change_of_data_or_arguments_is_named(change, message, checkpoint, tmp_path):
    options = {"max_steps": 2, "save_strategy": "no"} | change
    with pytest.raises(ValueError, match=f"{message}.*ignore_data_skip"):
        build(tmp_path, **options).train(checkpoint)
    with pytest.warns(UserWarning, match=message):
        assert build(tmp_path, ignore_data_skip=True, **options).train(checkpoint).global_step == 2


def test_the_checkpoints_format_has_a_version(tmp_path):
    build(tmp_path, max_steps=1).train()
    state = json.loads((file := tmp_path / "checkpoint-1" / "packing_state.json").read_text())
    assert state["version"] == 1
    file.write_text(json.dumps(state | {"version": 2}))
    with pytest.raises(ValueError, match="newer hf_pack"):
        build(tmp_path, max_steps=2).train(True)


TEXTS = [{"text": "ab" * size} for size in range(1, 7)]


def on_texts(folder, data, checkpoint=None, frame="<s> $A"):
    options = {"output_dir": str(folder), "save_strategy": "steps", "save_steps": 1, "max_steps": 2, "max_length": 16}
    given = {"processing_class": tiny.tokenizer(frame=frame)}
    return reference.trainer(tiny.model(), data, given=given, **options).train(checkpoint)


@pytest.mark.parametrize(
    "form",
    [list, lambda rows: lambda: iter(rows), lambda rows: [TEXTS, Dataset.from_list(rows)]],
    ids=["list", "stream", "mixture"],
)
def test_changed_records_stop_a_resume_and_other_tokens_do_unless_the_release_is_another(form, tmp_path):
    on_texts(tmp_path / "run", form(TEXTS))
    checkpoint, swapped = tmp_path / "run" / "checkpoint-1", form([{"text": "ba"}, *TEXTS[1:]])  # with the same sum
    with pytest.raises(ValueError, match="the training data changed"):
        on_texts(tmp_path / "again", form(TEXTS), checkpoint, frame="$A")
    file = checkpoint / "packing_state.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"release": "0.3.9"}))
    with pytest.raises(ValueError, match="the training data changed"):
        on_texts(tmp_path / "again", swapped, checkpoint)
    with pytest.warns(UserWarning, match="is of release 0.3.9.* The records are the same"):
        assert on_texts(tmp_path / "again", form(TEXTS), checkpoint, frame="$A").global_step == 2


def test_the_records_fingerprint_stays_and_is_blind_to_storage_and_spare_columns():
    rows = [{"messages": [*turns("q"), {"role": "assistant", "content": "a", "weight": 1}]}]
    stored = Dataset.from_list([{"id": 7, "messages": [*turns("q"), rows[0]["messages"][1] | {"weight": 1.0}]}])
    options = DataOptions(schema_for(Traits(Task.CAUSAL)), tiny.tokenizer(TEMPLATE))
    assert (
        Corpus(rows, options).records_fingerprint == Corpus(stored, options).records_fingerprint == "7b8dafb094a00f86"
    )


def adapted(folder, model=None, adapters=None, **options):
    given = {"peft_config": tiny.lora_config(**adapters or {})} if adapters != "none" else {}
    options = {"save_strategy": "steps", "save_steps": 1, "max_steps": 2, "optim": "adamw_torch"} | options
    return reference.trainer(model or tiny.model(), EXAMPLES[:8], given=given, output_dir=str(folder), **options)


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


def test_a_template_that_writes_the_date_resumes_on_another_day(tmp_path):
    template = "{{ strftime_now('%d %B') }}{% for m in messages %}[{{ m.role[0] }}]{{ m.content }}</s>{% endfor %}"

    def run(day, folder, checkpoint=None):
        chats = Dataset.from_list([{"messages": turns("q" * at, "ok")} for at in range(1, 9)])
        given = {"processing_class": tiny.tokenizer(template)}
        options = {"output_dir": str(folder), "save_strategy": "steps", "save_steps": 1, "max_steps": 2}
        with mock.patch.object(chat_template_utils, "datetime", mock.Mock(now=lambda: day)):
            (trainer := reference.trainer(tiny.model(), chats, given=given, **options)).train(checkpoint)
        return trainer

    unbroken, tomorrow = run(datetime.datetime(2026, 4, 30), tmp_path), datetime.datetime(2026, 5, 1)
    assert_identical(run(tomorrow, tmp_path / "again", str(tmp_path / "checkpoint-1")), unbroken)
    assert not run(tomorrow, tmp_path / "new").model.lm_head.weight.equal(unbroken.model.lm_head.weight)


@pytest.mark.parametrize("family", ["mixtral", "llava"])
def test_weights_that_are_saved_under_other_names_come_back(family, tmp_path):
    """To resume, and as the best model, which here is the first."""
    kind = transformers.AutoModelForCausalLM if family == "mixtral" else transformers.AutoModelForImageTextToText
    (tiny.model(family) if family == "mixtral" else seeing.model(family)).save_pretrained(tmp_path / "base")

    def trained(name, checkpoint=None, **options):
        options |= {"save_strategy": "steps", "save_steps": 1, "max_steps": 2, "output_dir": tmp_path / name}
        model, data = kind.from_pretrained(tmp_path / "base"), [{"input_ids": [5, 6, 7, 8]}]
        reference.trainer(model, data, given={"eval_dataset": data}, **options).train(checkpoint)
        return reference.weights(model)

    unbroken, first = trained("run"), tmp_path / "run" / "checkpoint-1"
    assert not load_file(first / "model.safetensors").keys() <= unbroken.keys()
    reference.assert_equal(trained("resumed", first), unbroken, 0)
    best = {"eval_strategy": "steps", "load_best_model_at_end": True, "greater_is_better": True}
    reference.assert_equal(trained("best", eval_steps=1, **best), reference.weights(kind.from_pretrained(first)), 0)
