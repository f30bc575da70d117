"""Examples over max_length, and the scan that measures a dataset."""

import numpy as np
import pytest
import tiny
from datasets import Dataset
from hypothesis import given, settings
from hypothesis import strategies as st

from hf_pack.core.traits import Task, Traits
from hf_pack.data import scan as scanning
from hf_pack.data.overlong import Removed
from hf_pack.data.preparation import Preparation
from hf_pack.data.schemas import Schema
from hf_pack.data.source import Corpus
from hf_pack.objectives.usual import schema_for


def corpus(records, task=Task.CAUSAL, **options):
    preparation = Preparation(schema_for(Traits(task, tiny.VOCAB, tiny.VOCAB)), tiny.tokenizer(), **options)
    return Corpus(records, preparation)


DOCUMENTS = [{"input_ids": list(range(10, 10 + length))} for length in (3, 8, 9, 20)]


@pytest.mark.parametrize("container", [list, Dataset.from_list])
@pytest.mark.parametrize(
    ("policy", "lengths", "removed"),
    [
        ("truncate", [3, 8, 8, 8], Removed(2, 13, 13)),
        ("split", [3, 8, 8, 1, 8, 8, 4], Removed(2, 0, 3)),
        ("auto", [3, 8, 8, 1, 8, 8, 4], Removed(2, 0, 3)),
        ("drop", [3, 8], Removed(2, 29, 27, dropped=2)),
    ],
)
def test_each_policy_counts_what_it_removes(policy, lengths, removed, container):
    result = corpus(container(DOCUMENTS), max_length=8, overlong=policy)
    assert result.lengths.tolist() == [len(example.input_ids) for example in result] == lengths
    assert result.removed == removed and result.targets == sum(lengths) - len(lengths)


def test_the_error_policy_names_the_example():
    with pytest.raises(ValueError, match="Example 2: it has 9 tokens but max_length is 8"):
        corpus(DOCUMENTS, max_length=8, overlong="error")


def decoded(examples):
    return [tiny.tokenizer().decode(example.input_ids) for example in examples]


def test_a_long_prompt_is_cut_at_the_front_so_that_a_target_is_left():
    result = corpus(
        [{"prompt": "abcdefghijkl", "completion": "XY"}, {"prompt": "ab", "completion": "STUVWXYZ"}],
        max_length=8,
        overlong="truncate",
    )
    assert decoded(result) == ["<s>ijklXY</s>", "<s>abSTUVW"]
    assert [example.targets for example in result] == [3, 5] and result.removed.prompts_cut == 1


def test_an_encoder_keeps_its_special_tokens():
    preparation = Preparation(
        schema_for(Traits(Task.SEQUENCE, outputs=2, token_types=2)),
        tiny.tokenizer(frame="<s> $A </s>"),
        max_length=9,
        overlong="truncate",
    )
    (pair,) = Corpus([{"text": "abcdefghij", "text_pair": "XY", "label": 1}], preparation)
    assert (
        decoded([pair]) == ["<s>abcd</s>XY</s>"]
        and pair.sequences["input_ids"].token_type_ids.tolist() == [0] * 6 + [1] * 3
    )
    protein = [{"input_ids": tiny.tokenizer(frame="<s> $A </s>")("ABCDEFG").input_ids}]
    assert decoded(corpus(protein, Task.MASKED, max_length=5)) == ["<s>ABC</s>", "<s>DEF</s>", "<s>G</s>"]
    with pytest.raises(ValueError, match="overlong='split' needs a label per token"):
        corpus([{"input_ids": [5], "labels": 1}], Task.SEQUENCE, overlong="split")


@st.composite
def records(draw):
    def row(length):
        def column(values):
            return draw(st.lists(values, min_size=length, max_size=length))

        mask = column(st.integers(0, 1))
        mask[draw(st.integers(0, length - 1))] = 1
        bits = column(st.integers(0, 1))
        return {
            "input_ids": column(st.integers(0, 9)),
            "labels": column(st.sampled_from([-100, 1, 2])),
            "attention_mask": mask,
            "completion_mask": bits,
        }

    names = draw(st.sets(st.sampled_from(["labels", "attention_mask", "completion_mask"]))) | {"input_ids"}
    rows = [row(length) for length in draw(st.lists(st.integers(1, 6), min_size=1, max_size=6))]
    return [{name: own[name] for name in sorted(names)} for own in rows]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(records(), st.sampled_from([Task.CAUSAL, Task.MASKED, Task.TOKENS, Task.SEQ2SEQ]))
def test_the_arrow_scan_agrees_with_the_parser(rows, task):
    shuffled = Dataset.from_list(rows).shuffle(seed=0)
    assert np.array_equal(
        scanning.scan(shuffled, schema_for(Traits(task, 10, 10))),
        scanning.scan(list(shuffled), schema_for(Traits(task, 10, 10))),
    )


def test_an_arrow_dataset_is_measured_without_visiting_its_rows(monkeypatch):
    monkeypatch.setattr(Schema, "parse", lambda *_: pytest.fail("a row was parsed"))
    dataset = Dataset.from_list([*tiny.examples([5, 9] * 500), {"input_ids": [999], "labels": [999]}]).select(
        range(999, -1, -1)
    )
    assert corpus(dataset).lengths.tolist() == [9, 5] * 500


@pytest.mark.parametrize("task", [Task.CAUSAL, Task.MASKED])
@pytest.mark.parametrize("container", [list, Dataset.from_list])
def test_a_piece_of_a_split_document_is_read_without_the_rest(task, container, monkeypatch):
    record = {"input_ids": [tiny.BOS, *range(10, 60), tiny.EOS], "attention_mask": [1] * 52}
    preparation = Preparation(schema_for(Traits(task)), tiny.tokenizer(), max_length=8)
    pieces = Corpus(container([record]), preparation)
    wanted = pieces.overlong.pieces(pieces.reading.schema.parse(record, 0), pieces.removed)
    monkeypatch.setattr(Corpus, "_read", None)
    assert [own.input_ids.tolist() for own in pieces] == [own.input_ids.tolist() for own in wanted]
