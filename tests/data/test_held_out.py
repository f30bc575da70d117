"""The held-out part shares no prompt with training. All sample data here is model-written."""

from collections import Counter

import numpy as np
import pytest
from datasets import Dataset
from end_to_end.test_commands import pairs, saved
from hypothesis import given, settings
from hypothesis import strategies as st
from objectives.test_preference import turns

from hf_pack import PackingArguments
from hf_pack.cli import main
from hf_pack.scripts import held_out, held_out_of_each

SHAPES = {
    "pair": lambda question, at: {"question": question, "answer": f"a{at}", "system": f"s{at}"},
    "spelling": lambda question, at: {"prompt": f" {question.upper()}" if at % 2 else question, "completion": "a"},
    "alpaca": lambda question, at: {"instruction": "Translate.", "input": question, "output": f"a{at}"},
    "chat": lambda question, at: {"messages": turns(question, f"a{at}", f"b{at}", "c")},
    "whole pair": lambda question, at: {
        "chosen": turns(question, f"a{at}"),
        "rejected": turns(question, "b"),
        "source": "x",
    },
    "whole texts": lambda question, at: {"chosen": f"Q: {question}\nA: x {at}", "rejected": f"Q: {question}\nA: y"},
    "labelled": lambda question, at: {"text": question, "label": at % 3},
    "tokens": lambda question, at: {
        "input_ids": [7, *map(ord, question), at],
        "labels": [-100] * (1 + len(question)) + [at],
    },
    "greeting": lambda question, at: {"messages": turns("Hi", "Hello", question, f"a{at}")},
    "one task": lambda question, at: {"prompt": "Write a poem.", "completion": question},
    "with a source": lambda question, at: {"source": "ab"[at % 2], "text": question, "label": 1, "summary": "s"},
    "choices": lambda question, at: {"activity": f"a{at}", "ctx": question, "endings": ["a", "b"]},
    "padded": lambda question, at: {
        "input_ids": [1] * (at % 2) + list(map(ord, question)),
        "attention_mask": [0] * (at % 2) + [1] * len(question),
    },
    "pair of ids": lambda question, at: {
        "chosen_ids": [*map(ord, question), 200 + at],
        "rejected_ids": [*map(ord, question), 5],
    },
    "named": lambda question, at: {"topic": f"t{at}", "asked": question, "said": f"a{at}"},
}


@pytest.mark.parametrize(
    "container", [list, Dataset.from_list, lambda rows: Dataset.from_list(rows).to_iterable_dataset()]
)
@pytest.mark.parametrize("shape", SHAPES)
def test_records_with_one_prompt_stay_on_one_side(shape, container):
    records = [{"id": at} | SHAPES[shape](f"q{at // 2}", at) for at in range(100)]
    args = PackingArguments("out", prompt_column="asked") if shape == "named" else None
    train, evaluation = ([record["id"] for record in part] for part in held_out(container(records), args))
    assert len(evaluation) == 10 and sorted(train + evaluation) == list(range(100))
    assert {at // 2 for at in train}.isdisjoint(at // 2 for at in evaluation)


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 12), min_size=2, max_size=60))
def test_both_parts_always_have_something_and_nothing_is_lost(questions):
    records = [{"question": f"q{question}", "answer": str(at)} for at, question in enumerate(questions)]
    train, evaluation = held_out(records)
    assert train and evaluation and len(train) + len(evaluation) == len(records)
    assert min(Counter(questions).values()) > max(1, len(records) // 4) or {
        row["question"] for row in train
    }.isdisjoint(row["question"] for row in evaluation)


def test_distinct_records_are_held_out_at_random_and_equal_ones_not_at_all():
    wanted = sorted(np.random.default_rng(0).permutation(50)[:5])
    assert held_out([{"text": str(at)} for at in range(50)])[1] == [{"text": str(at)} for at in wanted]
    with pytest.raises(ValueError, match="No two examples differ"):
        held_out([{"text": "a"}] * 20)


def test_the_training_data_is_not_evaluated_by_accident(tmp_path):
    data = pairs(tmp_path)
    with pytest.raises(SystemExit, match="would be both trained on and evaluated"):
        main(["train", "--model_name_or_path", saved(tmp_path), "--dataset", data, "--eval_dataset", data])


def test_a_prompt_that_one_dataset_holds_out_is_not_trained_on_in_another():
    asked = [{"question": f"q{at}", "answer": "a"} for at in range(50)]
    chats = [{"messages": turns(f"q{at}", "b")} for at in range(60, 0, -1)]
    (trained, held), (trained_chats, held_chats) = held_out_of_each([asked, chats], None)
    train, evaluation = (
        {row.get("question") or row["messages"][0]["content"] for row in rows}
        for rows in (trained + trained_chats, held + held_chats)
    )
    assert len(evaluation) >= 10 and train.isdisjoint(evaluation)
