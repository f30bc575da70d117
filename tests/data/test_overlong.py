"""Examples over max_length, and the scan that measures a dataset."""

import string

import numpy as np
import pytest
import reference
import tiny
import torch
from datasets import Dataset
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModelForQuestionAnswering

from data.test_records import CHAT, CHATML, SPECIALS
from hf_pack.core.traits import Task, Traits
from hf_pack.data.options import DataOptions
from hf_pack.data.overlong import Removed
from hf_pack.data.schemas import Schema
from hf_pack.data.source import Corpus, scan
from hf_pack.objectives.usual import schema_for


def corpus(records, task=Task.CAUSAL, **options):
    data_options = DataOptions(schema_for(Traits(task, tiny.VOCAB, tiny.VOCAB)), tiny.tokenizer(), **options)
    return Corpus(records, data_options)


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
    data_options = DataOptions(
        schema_for(Traits(Task.SEQUENCE, outputs=2, token_types=2)),
        tiny.tokenizer(frame="<s> $A </s>"),
        max_length=9,
        overlong="truncate",
    )
    (pair,) = Corpus([{"text": "abcdefghij", "text_pair": "XY", "label": 1}], data_options)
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
    return [{name: values[name] for name in sorted(names)} for values in rows]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(records(), st.sampled_from([Task.CAUSAL, Task.MASKED, Task.TOKENS, Task.SEQ2SEQ]))
def test_the_arrow_scan_agrees_with_the_parser(rows, task):
    shuffled = Dataset.from_list(rows).shuffle(seed=0)
    assert np.array_equal(
        scan(shuffled, schema_for(Traits(task, 10, 10))),
        scan(list(shuffled), schema_for(Traits(task, 10, 10))),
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
    data_options = DataOptions(schema_for(Traits(task)), tiny.tokenizer(), max_length=8)
    pieces = Corpus(container([record]), data_options)
    wanted = pieces.overlong.pieces(pieces.spec.schema.parse(record, 0), pieces.removed)
    monkeypatch.setattr(Corpus, "_read", None)
    assert [piece.input_ids.tolist() for piece in pieces] == [piece.input_ids.tolist() for piece in wanted]


def trainer_of(model, data=None, **options):
    return reference.trainer(model, data, given={"processing_class": tiny.tokenizer(frame="<s> $A </s>")}, **options)


@pytest.mark.parametrize(
    ("head", "record"),
    [
        ("causal", {"instruction": "Translate.", "input": "a" * 40, "output": "b"}),
        ("causal", {"instruction": "Count.", "output": "b" * 40}),
        ("causal", {"input_ids": [5] * 40, "labels": [-100] * 20 + [5] * 20}),
        ("causal", {"prompt": "a" * 40, "chosen": "b", "rejected": "c"}),
        ("seq2seq", {"source": "a", "target": "b" * 40}),
        ("sequence", {"text": "a" * 40, "label": 1}),
    ],
)
def test_by_default_nothing_is_cut_and_the_error_says_what_fits(head, record):
    model = tiny.model("bart" if head == "seq2seq" else "llama", head)
    with pytest.raises(
        ValueError, match=r"Example 0: .*Too long: 2 of 2 examples.*max_length=(\d+) fits them all"
    ) as error:
        trainer_of(model, [record] * 2, max_length=32)
    trainer_of(model, [record], max_length=int(str(error.value).partition("max_length=")[2].split()[0]))
    whole = trainer_of(model).evaluate([record])
    assert trainer_of(model, max_length=32).evaluate([record])["eval_loss"] == pytest.approx(whole["eval_loss"])


def test_what_the_model_cannot_read_is_refused_in_evaluation_too():
    with pytest.raises(ValueError, match="the model reads at most 128") as error:
        trainer_of(tiny.model("bert", "sequence")).predict([{"text": "a" * 200}])
    assert "fits them all" not in str(error.value)


def test_a_chat_that_is_given_as_text_is_not_split():
    tokenizer = tiny.tokenizer(CHATML, SPECIALS)
    data_options = DataOptions(schema_for(Traits(Task.CAUSAL)), tokenizer, max_length=16)
    assert len(Corpus([{"text": "a" * 30}], data_options)) == 2
    with pytest.raises(ValueError, match="Too long: 1 of 1"):
        Corpus([{"text": tokenizer.apply_chat_template(CHAT, tokenize=False)}], data_options)


def test_a_cut_target_has_no_stop_token():
    data_options = DataOptions(
        schema_for(Traits(Task.SEQ2SEQ)), tiny.tokenizer(frame="$A </s>"), max_length=4, overlong="truncate"
    )
    (example,) = Corpus([{"source": "a", "target": "bcdefg"}], data_options)
    assert tiny.tokenizer().decode(example.labels) == "bcde"


def test_a_stream_refuses_a_long_example_at_its_head_and_leaves_out_a_later_one():
    short, long = {"question": "a", "answer": "b"}, {"question": "a" * 40, "answer": "b"}
    with pytest.raises(ValueError, match="Example 3: .*1 of the stream's first 4"):
        trainer_of(tiny.model(), iter([short] * 3 + [long]), max_length=16, max_steps=1)
    trainer = trainer_of(tiny.model(), iter([short] * 70 + [long]), max_length=16, max_steps=1)
    with pytest.warns(UserWarning, match="1 examples over 16 tokens dropped"):
        trainer.train()


@pytest.mark.parametrize("container", [list, Dataset.from_list, iter])
def test_a_tagger_is_scored_on_every_word(container):
    model = tiny.model("bert", "token", max_position_embeddings=32)
    model.classifier.weight.data.zero_()
    model.classifier.bias.data = torch.tensor([1.0, 0.0])
    record = {"tokens": list("ab" * 32), "tags": [0] * 32 + [1] * 32}
    output = trainer_of(model, eval_metrics=["accuracy"]).predict(container([record]))
    assert output.metrics["test_accuracy"] == 0.5 and output.metrics["test_examples"] == 1
    assert output.predictions.shape == (1, 66, 2) and output.label_ids[0].tolist() == [-100, *record["tags"], -100]


@pytest.mark.parametrize("answer", [(0, 0), (2, 3), (50, 52), (18, 38), (59, 59)])
def test_every_part_of_a_context_is_in_a_window_and_one_holds_the_answer(answer):
    config = tiny.config("bert", max_position_embeddings=32)
    model, context = AutoModelForQuestionAnswering.from_config(config), (string.ascii_letters + string.digits)[:60]
    text = context[answer[0] : answer[1] + 1]
    record = {"question": "who?", "context": context, "answers": {"text": [text], "answer_start": [answer[0]]}}
    trainer = trainer_of(model, [record])
    windows, found = list(trainer.get_train_dataloader().source), []
    for window in windows:
        ends = np.flatnonzero(window.labels > 0)
        found.append(tiny.tokenizer().decode(window.input_ids[ends[0] : ends[-1] + 1]))
    assert text in found and set(found) <= {text, "<s>"} and set(context) <= set("".join(decoded(windows)))
    assert all(window.startswith("<s>who?</s>") and window.endswith("</s>") for window in decoded(windows))
    output = trainer.predict([record])
    assert [int(end[0]) - 6 for end in output.label_ids] == list(answer) and output.predictions[0].shape == (1, 67)
    last = windows[-1].sequences["input_ids"]
    alone = model.eval()(torch.tensor(last.input_ids[None]), token_type_ids=torch.tensor(last.token_type_ids[None]))
    assert output.predictions[0][0, -2] >= alone.start_logits[0, -2].item() - 1e-5
