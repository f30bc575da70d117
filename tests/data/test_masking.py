"""Masks for masked language modelling."""

import numpy as np
import pytest
import reference
import tiny
import torch
import transformers

from hf_pack import DataCollatorForPacking

TEXTS = [{"input_ids": [tiny.BOS, *row["input_ids"], tiny.EOS]} for row in tiny.examples([100] * 60)]


def trainer(**options):
    given = {"processing_class": tiny.tokenizer()} | options.pop("given", {})
    return reference.trainer(tiny.model("esm", "masked"), TEXTS, given=given, **options)


def test_rates_are_followed_and_special_tokens_are_spared():
    torch.manual_seed(0)
    rates = {"mlm_probability": 0.4, "mask_replace_prob": 0.5, "random_replace_prob": 0.3}
    batch = DataCollatorForPacking(tiny.tokenizer(), model=tiny.model("bert", "masked"), **rates)(TEXTS)
    original = torch.tensor([token for text in TEXTS for token in text["input_ids"]])
    ids, chosen = batch["input_ids"][0], batch["labels"][0] != -100
    assert torch.equal(batch["labels"][0][chosen], original[chosen]) and torch.equal(ids[~chosen], original[~chosen])
    assert original[chosen].min() > 3 and ids[chosen].min() == tiny.MASK
    shares = [chosen[original > 3], ids[chosen] == tiny.MASK, ids[chosen] == original[chosen]]
    assert [share.float().mean().item() for share in shares] == pytest.approx([0.4, 0.5, 0.2], abs=0.03)


def masks(loader):
    return {example.index: example.labels.tolist() for batch in loader for example in batch["pack"].examples}


def test_training_masks_change_each_epoch_but_not_with_the_batch_size():
    loader = trainer().get_train_dataloader()
    first = masks(loader)
    assert first == masks(trainer(per_device_train_batch_size=1).get_train_dataloader())
    loader.set_epoch(1)
    assert all(labels != first[index] for index, labels in masks(loader).items())


def test_evaluation_masks_depend_only_on_the_seed_and_the_example():
    def evaluate(data=TEXTS, **options):
        metrics = trainer(eval_metrics=["f1", "mcc"], eval_mlm_probability=0.3, **options).evaluate(data)
        return [metrics[f"eval_{name}"] for name in ("targets", "loss", "f1", "mcc")]

    wanted = evaluate()
    assert evaluate(TEXTS[::-1], per_device_eval_batch_size=2, mlm_probability=0.9) == pytest.approx(wanted)
    assert wanted[0] == pytest.approx(0.3 * 6000, rel=0.06) and evaluate(seed=1) != pytest.approx(wanted)


def test_the_rates_of_a_stock_collator_are_adopted():
    stock = transformers.DataCollatorForLanguageModeling(tiny.tokenizer(), mlm_probability=0.5)
    labels = np.array(list(masks(trainer(given={"data_collator": stock}).get_train_dataloader()).values()))
    assert (labels != -100).mean() == pytest.approx(0.49, abs=0.03)


def test_masking_needs_a_tokenizer_and_sensible_rates():
    with pytest.raises(ValueError, match="needs labels, or a tokenizer"):
        DataCollatorForPacking(model=tiny.model("bert", "masked"))(TEXTS)
    with pytest.raises(ValueError, match="add up to at most 1"):
        trainer(mask_replace_prob=0.95)
