"""Every family, by every way in, against each example alone."""

import pytest
import reference
import seeing
import torch
from reference import exhaustive
from seeing import FAMILIES, UNKNOWN
from transformers import TrainerCallback

from hf_pack import DataCollatorForPacking, enable_packing, verify_packing


def wanted(family, examples):
    model = seeing.model(family)
    loss = seeing.mean_loss(model, examples)
    return loss.detach(), reference.gradients(model, loss)


def assert_learns_alike(model, loss, expected):
    reference.assert_equal(loss.detach(), expected[0])
    reference.assert_equal(reference.gradients(model, loss), expected[1])


@pytest.mark.parametrize("family", FAMILIES)
def test_a_pack_of_raw_or_tokenised_records_gives_the_loss_and_all_gradients(family):
    reader, records, model = seeing.processor(family), seeing.records(family), seeing.model(family)
    examples = [seeing.processed(reader, record) for record in records]
    expected = wanted(family, examples)
    assert all(grad.any() for name, grad in expected[1].items() if "patch_embed" in name and "weight" in name)
    for given, options in ((records, {"share_prefixes": True}), (examples, {"pad_to_multiple_of": 64})):
        batch = DataCollatorForPacking(reader, model=model, **options)(given)
        assert (batch["pack"].sharing is not None) == (given is records and family != "paligemma")
        assert_learns_alike(model, model(**batch).loss, expected)
    report = verify_packing(model)
    assert report.packed and report.strategy.sharing and "with images" in report.compared


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("side", ["left", *exhaustive("right")])
@pytest.mark.filterwarnings("error:hf_pack")
def test_enable_packing_takes_a_processors_batch_and_encodes_each_picture_once(family, side):
    reader, model = seeing.processor(family), enable_packing(seeing.model(family))
    records = [record for record in seeing.records(family) if record["images"]]
    examples, batch = [seeing.processed(reader, record) for record in records], seeing.padded(reader, records, side)
    model(**batch)
    calls = seeing.watch_tower(model)
    assert_learns_alike(model, model(**batch).loss, wanted(family, examples))
    assert 0 < sum(calls) <= sum(placeholders(model, examples[at]) for at in (0, 1, 3))


def placeholders(model, example):
    return int((example["input_ids"] == model.config.image_token_id).sum())


class Clearing(TrainerCallback):
    def __init__(self, calls):
        self.calls = calls

    def on_train_begin(self, *args, **kwargs):
        self.calls.clear()


@pytest.mark.parametrize("family", [*FAMILIES[::3], UNKNOWN, *exhaustive(*FAMILIES[1::3], *FAMILIES[2::3])])
def test_an_update_in_many_passes_trains_the_tower_too(family, capsys):
    reader, records, model = seeing.processor(family), seeing.records(family), seeing.model(family)
    examples, before = [seeing.processed(reader, record) for record in records], reference.weights(model)
    longest = max(example["input_ids"].shape[1] for example in examples)
    options = reference.in_order(2, gradient_accumulation_steps=4, max_tokens_per_forward=longest)
    trainer = reference.trainer(model, records, given={"processing_class": reader}, **options)
    trainer.train()
    loss, gradients = wanted(family, examples)
    reference.assert_equal(reference.logged(trainer)[0], float(loss), 1e-4)
    steps = {name: (before[name] - now) / reference.LEARNING_RATE for name, now in reference.weights(model).items()}
    reference.assert_equal(steps, gradients)
    assert ("cannot pack the images of this family" in capsys.readouterr().out) == (family == UNKNOWN)


@pytest.mark.parametrize("family", [*FAMILIES, UNKNOWN])
@pytest.mark.filterwarnings("ignore:hf_pack")
def test_generated_texts_are_those_of_each_prompt_alone(family):
    reader, records, model = seeing.processor(family), seeing.records(family), seeing.model(family).eval()
    prompts = [seeing.processed(reader, record, prompt_only=True) for record in records]
    settings = {"max_new_tokens": 4, "suppress_tokens": [model.config.image_token_id]}
    alone = [model.generate(**one, **settings)[0, one["input_ids"].shape[1] :].tolist() for one in prompts]
    trainer = reference.trainer(model, given={"processing_class": reader}, predict_with_generate=True)
    output = trainer.predict(records, **settings)
    assert [row[: len(text)] for row, text in zip(output.predictions.tolist(), alone, strict=True)] == alone
    assert len(set(map(tuple, alone))) > 1
    with torch.no_grad():
        loss = seeing.mean_loss(model, [seeing.processed(reader, record) for record in records])
    reference.assert_equal(output.metrics["test_loss"], float(loss))


def test_another_family_packs_text_and_says_that_it_does_not_pack_images():
    report = verify_packing(seeing.model(UNKNOWN))
    assert report.packed and "with images" not in report.compared and "images" in report.untested
