"""Every column is used, harmless, or named in an error. All sample data here is model-written."""

import json

import numpy as np
import pandas as pd
import pytest
import reference
import tiny
from datasets import Dataset
from end_to_end.test_commands import saved, written

from benchmarks.chats import say
from data.test_records import CHAT, CHATML, GEMMA, SPECIALS, read
from hf_pack import load_examples
from hf_pack.cli import main
from hf_pack.core.traits import Task, Traits
from hf_pack.data.options import DataOptions
from hf_pack.data.pairs import Pairs
from hf_pack.data.shapes import Columns
from hf_pack.data.source import Corpus
from hf_pack.scripts import held_out

PROSE = "The harbour dries out at every low water in spring."
ASKED = {"question": "Tide?", "answer": "At six."}
PAIR = {"prompt": "Tide?", "chosen": "Six.", "rejected": "No."}
TOOLS = [{"name": "look_up", "parameters": {}}]


def chatml():
    return tiny.tokenizer(CHATML, SPECIALS)


def sides(record, tokenizer):
    (example,) = Corpus([record], DataOptions(Pairs(Traits(Task.CAUSAL)), tokenizer))
    return [tokenizer.decode(side.input_ids) for side in example.sequences.values()]


@pytest.mark.parametrize("container", [list, Dataset.from_list])
@pytest.mark.parametrize(
    ("record", "wanted"),
    [
        (ASKED | {"system_prompt": "Be brief."}, "system\nBe brief.<|im_end|>"),
        ({"messages": CHAT, "System Message": "Be brief."}, "system\nBe brief.<|im_end|>"),
        ({"prompt": "Tide?", "completion": "Six.", "context": "Port."}, "user\nPort.\n\nTide?<|im_end|>"),
        ({"query": "Tide?", "response": "Six.", "input": "A", "context": ["B", "C"]}, "Tide?\n\nA\n\nB\nC<|im_end|>"),
        ({"prompt": "Tide?", "completion": "Six.", "tools": json.dumps(TOOLS)}, '"name": "look_up"'),
        ({"instruction": "Risk?", "output": "High.", "history": "Smokes."}, "user\nSmokes.\n\nRisk?<|im_end|>"),
        ({"instruction": "Translate.", "source": "Flut", "target": "Tide"}, "Translate.\n\nFlut<|im_end|>"),
        (ASKED | {"Complex_CoT": "Moon."}, "assistant\n<think>\nMoon.\n</think>\n\nAt six.<|im_end|>"),
    ],
)
def test_a_column_that_belongs_to_the_example_reaches_it(record, wanted, container):
    assert wanted in read(record, chatml(), container=container)[0]


def test_the_same_holds_for_pairs():
    assert "Brief." in sides(PAIR | {"messages": [say("system", "Brief."), say("user", "Tide?"), CHAT[1]]}, chatml())[0]
    with pytest.raises(ValueError, match="its prompt is not in its conversation"):
        sides(PAIR | {"messages": CHAT[:1]}, chatml())
    for side in sides(PAIR | {"context": "Port.", "system_prompt": "Brief.", "tools": TOOLS}, chatml()):
        assert "Brief." in side and "look_up" in side and "user\nPort.\n\nTide?" in side


@pytest.mark.parametrize(
    ("record", "name"),
    [
        (ASKED | {"passage": "Port."}, "passage"),
        (ASKED | {"choices": [6, 9]}, "choices"),
        (ASKED | {"B": "Nine"}, "B"),
        (ASKED | {"original_text": "Flut"}, "original_text"),
        (ASKED | {"source": PROSE * 2}, "source"),
        (ASKED | {"passage": f"Tide? At six. {PROSE}"}, "passage"),
        ({"messages": CHAT, "history": "[Doctor] Smokes."}, "history"),
        (ASKED | {"feedback": "thumbs_down"}, "feedback"),
        (ASKED | {"harbour_notes": PROSE}, "harbour_notes"),
        (ASKED | {"beizhu": "港口在每次大潮的低潮时都会完全干涸"}, "beizhu"),
        ({"messages": [say("user", "Tide?"), say("assistant", "Six.")] * 2, "context": "Port."}, "context"),
        ({"messages": CHAT, "documents": [{"text": "Port."}]}, "documents"),
        ({"prompt": CHAT[:1], "completion": "Six.", "context": "Port."}, "context"),
        ({"text": "Tide.", "abstract": PROSE}, "abstract"),
        ({"messages": CHAT, "label": 0}, "label"),
        ({"messages": CHAT, "label": "FALSE"}, "label"),
        (ASKED | {"is_correct": False}, "is_correct"),
    ],
)
def test_a_column_that_would_be_lost_is_named_with_a_fix_that_works(record, name):
    with pytest.raises(ValueError, match=rf"Example 0: .*unused_columns=\['{name}'\]"):
        read(record, chatml())
    without = {key: value for key, value in record.items() if key != name}
    assert read(record, chatml(), columns=Columns(unused=(name,))) == read(without, chatml())


def test_several_columns_make_a_prompt_in_the_order_named():
    assert read(ASKED | {"passage": PROSE}, columns=Columns(prompt="passage,question"))[0].startswith(
        f"<s>{PROSE}\n\nTide?"
    )


@pytest.mark.parametrize("record", [ASKED | {"system": "Brief."}, {"text": "a", "context": "Port.", "label": 1}])
def test_other_tasks_lose_no_column_either(record):
    traits = Traits(Task.SEQ2SEQ) if "system" in record else Traits(Task.SEQUENCE, outputs=2)
    with pytest.raises(ValueError, match="holds text that would be left out"):
        read(record, traits=traits)


@pytest.mark.parametrize(
    "spare",
    [
        {"id": PROSE, "source": "wiki", "category": "open qa", "url": "https://example.org/a/b/c/d/e/f/g", "label": 3},
        {
            "title": PROSE,
            "meta": {"note": PROSE},
            "license": PROSE,
            "difficulty": "very hard",
            "turns": 2,
            "reasoning": "off",
            "input": float("nan"),
        },
        {"text": "Below is a task. Do it well, and be brief.\n### Tide?\n### At six.", "context": "", "prompt_id": "a"},
    ],
)
def test_spare_columns_are_harmless(spare):
    assert read(ASKED | spare, chatml()) == read(ASKED, chatml())
    record = {"messages": [say("user", "Tide?"), say("assistant", "At six.")]}
    assert read(record | ASKED | spare, chatml()) == read(record, chatml())


def test_a_bad_reply_is_no_target_even_where_all_tokens_are():
    record = {"messages": [CHAT[0], CHAT[1] | {"content": "BAD", "label": 0}, *CHAT[2:]]}
    text, targets = read(record, chatml(), completion_only=False)
    assert "BAD" in text and "BAD" not in "".join(targets) and "".join(targets).count("say hi") == 2


@pytest.mark.parametrize(("template", "stop"), [(CHATML, "<|im_end|>"), (GEMMA, "<end>")])
@pytest.mark.parametrize("column", ["prompt", "instruction"])
def test_a_prompt_goes_through_the_template_exactly_once(template, stop, column):
    tokenizer = tiny.tokenizer(template, SPECIALS)
    whole = tokenizer.apply_chat_template([say("user", "Tide?"), say("assistant", "Six.")], tokenize=False)
    prompt = whole.partition("Six.")[0]
    assert read({column: "Tide?", "completion": "Six.</s>"}, tokenizer) == (whole, [f"Six.{stop}"])
    for completion in ("Six.", f"Six.{stop}"):
        text, targets = read({column: prompt, "completion": completion}, tokenizer)
        assert text == "<s>" + whole.removeprefix("<s>").rstrip() and targets == [f"Six.{stop}"]
    with pytest.raises(ValueError, match="it has 'system', but its prompt is in the chat template's form already"):
        read({column: prompt, "completion": "Six.", "system": "Brief."}, tokenizer)


@pytest.mark.parametrize("spell", [json.dumps, repr, lambda turns: str(np.array(turns))])
def test_turns_in_a_cell_are_turns(spell):
    asked, good, bad = [say("user", "Tide?")], [say("assistant", "It's six.")], [say("assistant", "No.")]
    for record in (
        {"prompt": asked, "completion": good},
        {"prompt": "Tide?", "completion": good},
        {"messages": asked + good},
    ):
        spelled = {name: value if isinstance(value, str) else spell(value) for name, value in record.items()}
        assert read(spelled, chatml()) == read(record, chatml())
    pair = {"chosen": asked + good, "rejected": asked + bad}
    assert sides({name: spell(value) for name, value in pair.items()}, chatml()) == sides(pair, chatml())
    with pytest.raises(ValueError, match="messages_column='text'"):
        read({"text": spell(asked + good)}, chatml())


@pytest.mark.parametrize("answer", [[{"role": "admin", "content": "a"}], {"a": 1}, CHAT[1], CHAT[:2]])
def test_an_answer_that_is_json_stays_text(answer):
    assert read({"prompt": "Write JSON.", "completion": json.dumps(answer)}, chatml())[1] == [
        f"{json.dumps(answer)}<|im_end|>"
    ]


def test_a_prompt_beside_ids_has_to_be_in_them():
    tokenizer = tiny.tokenizer()
    record = {
        "prompt": "Capital?",
        "chosen_ids": tokenizer("Paris").input_ids,
        "rejected_ids": tokenizer("Rome").input_ids,
    }
    with pytest.raises(ValueError, match="its 'prompt' is text that the ids of its sides do not begin with"):
        sides(record, tokenizer)
    record |= {
        "chosen_ids": tokenizer("Capital? Paris").input_ids,
        "rejected_ids": tokenizer("Capital? Rome").input_ids,
    }
    assert sides(record, tokenizer) == ["<s>Capital? Paris", "<s>Capital? Rome"]


@pytest.mark.parametrize(
    ("name", "row", "flags", "place"),
    [
        ("a.csv", 30, [], "line 33"),
        ("a.csv", 27, [], "line 30"),
        ("a.jsonl", 30, ["--streaming", "--max_steps", "1"], "line 31"),
        ("a.parquet", 30, [], "row 31"),
    ],
)
def test_an_error_names_the_users_own_line(name, row, flags, place, tmp_path):
    records = [{"prompt": f"q{at}" + "\nmore" * (at == 1), "completion": "" if at == row else "a"} for at in range(40)]
    frame, path = pd.DataFrame(records), tmp_path / name
    if name == "a.jsonl":
        written(path, records)
    else:
        (frame.to_csv if name == "a.csv" else frame.to_parquet)(path, index=False)
    flags = [*flags, "--output_dir", str(tmp_path / "out")]
    with pytest.raises(SystemExit, match=rf"Example {row} \(.*{name}, {place}\): 'completion' is empty"):
        main(["train", "--model_name_or_path", saved(tmp_path), "--dataset", str(path), *flags])


def test_the_line_is_found_in_a_shuffled_part_of_several_files(tmp_path):
    for name in "ab":
        written(
            tmp_path / f"{name}.jsonl",
            [{"text": f"{name}{at}" * (1 + 99 * ((name, at) == ("b", 2)))} for at in range(5)],
        )
    data = load_examples(tmp_path).shuffle(seed=1).filter(lambda record: record["text"] != "a0")
    with pytest.raises(ValueError, match=r"Example 7 \(.*b.jsonl, line 3\): it has 202 tokens"):
        reference.trainer(tiny.model(), data, given={"processing_class": tiny.tokenizer()}, overlong="error")


def test_a_saved_datasets_row_is_named_after_a_split(tmp_path):
    Dataset.from_list([{"text": "" if at == 30 else f"a{at}"} for at in range(40)]).save_to_disk(tmp_path)
    with pytest.raises(ValueError, match="Example 30 .*'text' is empty"):
        reference.trainer(
            tiny.model(), held_out(load_examples(tmp_path))[0], given={"processing_class": tiny.tokenizer()}
        )
