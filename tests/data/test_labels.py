"""A label means the same in every format and spelling. All sample data here is model-written."""

import csv
import runpy
import sys

import pytest
import reference
import tiny
from datasets import ClassLabel, Dataset
from end_to_end.test_commands import ROOT, saved, written
from transformers import AutoConfig

from hf_pack import PackingArguments, load_examples
from hf_pack.scripts import describe_labels


def encoded(data, **settings):
    """The model's label names, and each example's label."""
    data = [{"text": "a", "label": label} for label in data] if isinstance(data, list) else data
    trainer = reference.trainer(
        tiny.model("bert", "sequence", **settings), data, given={"processing_class": tiny.tokenizer()}
    )
    return list(trainer.model.config.id2label.values()), [
        example.label.tolist() for example in trainer.get_train_dataloader().source
    ]


def in_a_file(labels, path):
    if path.suffix == ".csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([("text", "labels"), *(("a", label) for label in labels)])
        return load_examples(path)
    return load_examples(written(path, [{"text": "a", "labels": label} for label in labels]))


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
@pytest.mark.parametrize(
    ("labels", "names", "wanted"),
    [
        (["Positive", "positive", "negative", "positive "], ["negative", "positive"], [1, 1, 0, 1]),
        (["not spam", "Not_Spam", "spam", "not-spam", "not spam"], ["not spam", "spam"], [0, 0, 1, 0, 0]),
        (["True", "TRUE", "false"], ["false", "True"], [1, 1, 0]),
        (["C", "c", "C++", "C#"], ["C", "C#", "C++", "c"], [0, 3, 2, 1]),
        ([1, 2, 10, "2"], ["1", "2", "10"], [0, 1, 2, 1]),
        ([4040, 101, 205], ["101", "205", "4040"], [2, 0, 1]),
        ([-1, 0, 1], ["-1", "0", "1"], [0, 1, 2]),
        ([1, 0, 2], ["LABEL_0", "LABEL_1", "LABEL_2"], [1, 0, 2]),
        (["0.5", "2"], ["LABEL_0"], [0.5, 2]),
        ([["a"], ["b", "a"], ["c"], []], ["a", "b", "c"], [[1, 0, 0], [1, 1, 0], [0, 0, 1], [0, 0, 0]]),
        ([[True, False], [False, True]], ["LABEL_0", "LABEL_1"], [[1, 0], [0, 1]]),
        (["[a, b]", "[a]", "('b',)", "{'a', 'b'}"], ["a", "b"], [[1, 1], [1, 0], [0, 1], [1, 1]]),
        (["True", "0", "1", "False"], ["False", "True"], [1, 0, 1, 0]),
        ([[0], [1]], ["0", "1"], [[1, 0], [0, 1]]),
        ([[1, 0], [1, 1]], ["LABEL_0", "LABEL_1"], [[1, 0], [1, 1]]),
        ([[0, 2], [3, 4]], ["0", "2", "3", "4"], [[1, 1, 0, 0], [0, 0, 1, 1]]),
        ([[0], [0, 1], [1]], ["0", "1"], [[1, 0], [1, 1], [0, 1]]),
    ],
    ids=str,
)
def test_the_head_fits_the_labels_as_they_are_meant(labels, names, wanted, name, tmp_path):
    data = in_a_file(labels, tmp_path / name)
    _, head = describe_labels(data, PackingArguments("out"))
    del head["ignore_mismatched_sizes"]
    assert encoded(data, **head) == (names, wanted)


@pytest.mark.parametrize(
    "labels", [["a", "a,b", "c"], ["a b", "b", "a"], ["x;y", "y;x"], ["3 5", "7"], ["8,20", "3", "7"]]
)
@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
def test_a_cell_that_may_hold_several_labels_is_named(labels, name, tmp_path):
    with pytest.raises(ValueError, match="may be one class or several"):
        describe_labels(in_a_file(labels, tmp_path / name), PackingArguments("out"))


def test_a_number_and_its_text_are_one_class():
    assert encoded(["1", "2", "3", 1], num_labels=3) == (["1", "2", "3"], [0, 1, 2, 0])
    assert encoded(["1", 2, 1.0], num_labels=3)[1] == [1, 2, 1]
    with pytest.raises(ValueError, match="its label 0 is not one of the model's"):
        encoded([0, 1], id2label={0: "1", 1: "2"}, label2id={"1": 0, "2": 1})
    with pytest.raises(ValueError, match="Example 0: .* the same length"):
        encoded([[1, 0, 0], [0, 1]], num_labels=2)
    with pytest.raises(ValueError, match="4 different labels.*num_labels=4"):
        encoded([[0, 2], [3, 4]], num_labels=2)


def test_a_datasets_own_class_names_are_followed():
    data = Dataset.from_dict({"text": ["a", "b"], "label": [0, 1]}).cast_column(
        "label", ClassLabel(names=["yes", "no"])
    )
    assert encoded(data) == (["yes", "no"], [0, 1])
    other = data.remove_columns("label").add_column("label", [0, 1], feature=ClassLabel(names=["no", "yes"]))
    assert encoded({"a": data, "b": other, "c": [{"text": "c", "label": "no"}]}) == (["yes", "no"], [0, 1, 1, 0, 1])
    assert encoded(data, id2label={0: "NO", 1: "YES"}, label2id={"NO": 0, "YES": 1})[1] == [1, 0]


@pytest.mark.parametrize(("labels", "wanted"), [(["b", "a"], ["a", "b"]), (["Y", "X", "zz"], ["ZZ", "Y", "X"])])
def test_a_model_with_a_head_gets_a_new_one_or_keeps_its_order(labels, wanted, tmp_path, monkeypatch):
    names = {"id2label": dict(enumerate(["ZZ", "Y", "X"])), "label2id": {"ZZ": 0, "Y": 1, "X": 2}}
    model = saved(tmp_path, "bert", "sequence", **names)
    data = written(tmp_path / "a.jsonl", [{"text": f"t{at}", "label": label} for at, label in enumerate(labels * 5)])
    monkeypatch.setattr(
        sys, "argv", ["script", "--model_name_or_path", model, "--dataset", data, "--output_dir", str(tmp_path / "out")]
    )
    runpy.run_path(str(ROOT / "examples" / "classify.py"), run_name="__main__")
    assert list(AutoConfig.from_pretrained(tmp_path / "out").id2label.values()) == wanted
