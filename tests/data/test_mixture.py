"""Several datasets in one run."""

from collections import Counter

import pytest
import reference
import tiny
from datasets import Dataset, DatasetDict

TEXTS = [{"body_text": "a" * size} for size in range(3, 15)]
PAIRS = [{"prompt": "b" * size, "completion": "c"} for size in range(2, 6)]
TOKENISED = [{"input_ids": [9] * size} for size in (4, 7)]


def trainer_for(data, **options):
    options = {"text_column": "body_text", "per_device_train_batch_size": 2} | options
    return reference.trainer(tiny.model(), data, given={"processing_class": tiny.tokenizer()}, **options)


def seen(trainer):
    return [example for batch in trainer.get_train_dataloader() for example in batch["pack"].examples]


def test_each_dataset_keeps_its_shape_and_the_update_is_that_of_all_examples(capsys):
    data = {"texts": Dataset.from_list(TEXTS), "pairs": PAIRS, "ids": TOKENISED}
    trainer, expected = trainer_for(data, **reference.in_order(18)), tiny.model()
    examples = seen(trainer)
    assert [example.targets for example in examples] == [*range(4, 16), 2, 2, 2, 2, 3, 6]
    plain = [{"input_ids": example.input_ids.tolist(), "labels": example.labels.tolist()} for example in examples]
    reference.descend(expected, [plain])
    trainer.train()
    reference.assert_equal(reference.weights(trainer.model), reference.weights(expected))
    assert "pairs: prompt, completion; joined" in capsys.readouterr().out


def test_weights_are_shares_and_no_example_is_left_out():
    counts = Counter(
        (example.dataset, example.index) for example in seen(trainer_for([TEXTS, PAIRS], dataset_weights=[6, 5]))
    )
    assert [counts[0, row] for row in range(12)] == [1] * 12
    assert sorted(counts[1, row] for row in range(4)) == [2, 2, 3, 3]


def test_each_dataset_has_its_own_way_with_long_examples():
    assert len(seen(trainer_for([TEXTS], max_length=6))) > len(TEXTS)
    with pytest.raises(ValueError, match="In the dataset '1': Example 2: it has 7 tokens"):
        trainer_for([TEXTS, PAIRS], max_length=6)


@pytest.mark.parametrize("weights", [None, [1, 3]])
def test_streams_are_mixed_too(weights):
    data = [lambda: iter(TEXTS * 20), PAIRS]
    counts = Counter(example.dataset for example in seen(trainer_for(data, dataset_weights=weights, max_steps=1)))
    assert counts[0] == 240 and counts[1] == (pytest.approx(720, rel=0.2) if weights else 4)


@pytest.mark.parametrize("texts", [TEXTS, lambda: iter(TEXTS)])
def test_a_mixture_resumes_exactly_or_says_what_changed(texts, tmp_path):
    options = {"output_dir": str(tmp_path), "max_steps": 10, "max_length": 16, "dataset_weights": [1, 1]}
    (whole := trainer_for([texts, PAIRS], save_strategy="steps", save_steps=5, **options)).train()
    (resumed := trainer_for([texts, PAIRS], **options)).train(str(tmp_path / "checkpoint-5"))
    reference.assert_equal(reference.weights(resumed.model), reference.weights(whole.model), 1e-7)
    with pytest.raises(ValueError, match="the training data changed"):
        trainer_for([texts, PAIRS], **options | {"dataset_weights": [2, 1]}).train(str(tmp_path / "checkpoint-5"))


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (
            DatasetDict(train_sft=Dataset.from_list(TEXTS), test_sft=Dataset.from_list(TEXTS)),
            {},
            "'test_sft' would be trained on",
        ),
        ([TEXTS, PAIRS], {"dataset_weights": [1]}, "1 dataset_weights for 2 datasets"),
        ([TEXTS, PAIRS], {"dataset_weights": [1, 0]}, "positive number"),
        (TEXTS, {"dataset_weights": [1, 2]}, "needs several datasets"),
        ([PAIRS, PAIRS], {}, "'body_text' is named in the arguments, but no dataset has it"),
        ({"good": TEXTS, "bad": [{"text": " "}]}, {}, "In the dataset 'bad': Example 0"),
        ({"text": ["a", "b"]}, {}, "Dataset.from_dict"),
    ],
)
def test_what_cannot_be_mixed_is_named(data, options, message):
    with pytest.raises(ValueError, match=message):
        trainer_for(data, **options)


def test_shares_count_pieces_in_a_stream_too():
    long = [{"body_text": "a" * 60}] * 20
    with pytest.warns(UserWarning, match="cannot start again"):
        seen(trainer_for([iter(long), PAIRS * 100], dataset_weights=[1, 1], max_steps=1))
    counts = Counter(
        example.dataset
        for example in seen(trainer_for([lambda: iter(long), PAIRS], dataset_weights=[1, 1], max_length=8, max_steps=1))
    )
    assert counts[0] == 160 and counts[1] == pytest.approx(160, rel=0.25)
