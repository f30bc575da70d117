"""From records to token ids and targets. The templates are model-written, in the styles of well-known ones."""

import json
from itertools import groupby

import pytest
import reference
import tiny
from datasets import Dataset
from transformers import EsmTokenizer

from hf_pack.core.traits import Task, Traits
from hf_pack.data.options import DataOptions
from hf_pack.data.shapes import Columns
from hf_pack.data.source import Corpus
from hf_pack.objectives.usual import schema_for

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role + '\\n' + m.content }}<|im_end|>\n{% endfor %}{% if "
    "add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
LLAMA = (
    "{{ bos_token }}{% for m in messages %}<|start|>{{ m.role }}<|end|>\n\n{{ m.content | trim }}<|eot|>{% endfor %}"
)
GEMMA = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('no system role') "
    "}}{% endif %}"
    "<start>{{ 'model' if m.role == 'assistant' else m.role }}\n{{ m.content | trim }}<end>\n{% endfor %}"
)
# The last turn is rendered differently from the same turn once another follows it.
QWEN = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.role == 'assistant' and loop.last %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif "
    "%}{{ m.content }}"
    "{% for c in m.tool_calls %}<call>{{ c.function.name }}{{ c.function.arguments | tojson }}</call>{% "
    "endfor %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SPECIALS = [
    "<|im_start|>",
    "<|im_end|>",
    "<|start|>",
    "<|end|>",
    "<|eot|>",
    "<start>",
    "<end>",
    "<think>",
    "</think>",
    "<call>",
    "</call>",
]
CHAT = [
    {"role": role, "content": text}
    for role, text in [("user", "say hi"), ("assistant", "hi"), ("user", "hi"), ("assistant", "say hi")]
]


def read(record, tokenizer=None, task=Task.CAUSAL, container=list, traits=None, **options):
    """The example's text, and each stretch of its targets."""
    tokenizer = tokenizer or tiny.tokenizer()
    data_options = DataOptions(schema_for(traits or Traits(task)), tokenizer, **options)
    (example,) = Corpus(container([record]), data_options)
    stretches = [
        list(group) for kept, group in groupby(example.labels.reshape(-1), lambda label: label != -100) if kept
    ]
    return tokenizer.decode(example.input_ids), [
        stretch if traits else tokenizer.decode(stretch) for stretch in stretches
    ]


@pytest.mark.parametrize("container", [list, Dataset.from_list])
@pytest.mark.parametrize(
    ("template", "end"), [(CHATML, "<|im_end|>"), (LLAMA, "<|eot|>"), (GEMMA, "<end>"), (QWEN, "<|im_end|>")]
)
def test_targets_are_the_replies_and_their_end_of_turn(template, end, container):
    tokenizer = tiny.tokenizer(template, SPECIALS)
    text, targets = read({"messages": CHAT}, tokenizer, container=container)
    assert text == tokenizer.apply_chat_template(CHAT, tokenize=False) and text.count("<s>") == (
        "bos_token" in template
    )
    assert targets == [f"hi{end}", "<think>\n\n</think>\n\n" * (template == QWEN) + f"say hi{end}"]


def test_reasoning_and_tool_calls_are_targets():
    call = {"type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
    messages = [
        CHAT[0],
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "2"},
        {"role": "assistant", "content": "two", "reasoning_content": "hm"},
    ]
    text, targets = read(
        {"messages": messages, "tools": [{"name": "add"}]}, tiny.tokenizer(QWEN, SPECIALS), container=Dataset.from_list
    )
    assert (
        targets == ['<call>add{"a": 1}</call><|im_end|>', "<think>\nhm\n</think>\n\ntwo<|im_end|>"]
        and '"name": "add"' in text
    )


def test_what_a_template_cannot_render_is_written_out():
    turns = [
        ("system", "be brief"),
        ("human", "sum"),
        ("function_call", '{"name": "add", "arguments": {}}'),
        ("observation", "2"),
        ("gpt", "two"),
    ]
    record = {
        "conversations": [{"from": who, "value": text} for who, text in turns],
        "tools": json.dumps([{"name": "add"}]),
    }
    text, targets = read(record, tiny.tokenizer(GEMMA, SPECIALS))
    assert targets == ['<tool_call>\n{"name": "add", "arguments": {}}\n</tool_call><end>', "two<end>"]
    assert text.startswith("<s><start>user\nbe brief\n\n<tools>") and "\n2<end>" in text


@pytest.mark.parametrize(
    ("record", "options", "text", "targets"),
    [
        ({"text": "abc", "id": 7}, {}, "<s>abc</s>", ["<s>abc</s>"]),
        ({"Text": "<s>abc</s>"}, {}, "<s>abc</s>", ["<s>abc</s>"]),
        ({"prompt": "a:", "completion": " b"}, {}, "<s>a: b</s>", [" b</s>"]),
        ({"prompt": "a:", "response": "b</s>"}, {"completion_only": False}, "<s>a:b</s>", ["<s>a:b</s>"]),
        ({"question": "a?", "answer": 42}, {}, "<s>a?\n42</s>", ["42</s>"]),
        ({"instruction": "add", "input": "1 2", "output": "3"}, {}, "<s>add\n\n1 2\n3</s>", ["3</s>"]),
        ({"x": "a", "y": "b", "text": "c"}, {"columns": Columns(prompt="x", completion="y")}, "<s>a\nb</s>", ["b</s>"]),
    ],
)
def test_plain_shapes_get_bos_and_eos_once(record, options, text, targets):
    assert read(record, tiny.tokenizer(pad="</s>"), **options) == (text, targets)


def test_pairs_use_the_chat_template_unless_they_are_formatted_already():
    tokenizer = tiny.tokenizer(LLAMA, SPECIALS)
    assert read({"question": "a", "answer": "b"}, tokenizer)[1] == ["b<|eot|>"]
    assert read({"prompt": "a", "answer": "b"}, tokenizer)[1] == ["b<|eot|>"]
    assert read({"prompt": "a", "answer": "b"}, tokenizer, pair_format="plain") == ("<s>ab</s>", ["b</s>"])
    assert read({"prompt": CHAT[:3], "completion": CHAT[3:]}, tokenizer)[1] == ["say hi<|eot|>"]


def test_labels_may_be_names_lists_of_names_or_scores():
    named = Traits(Task.SEQUENCE, outputs=3, label2id={"a": 0, "b": 1, "c": 2})
    assert read({"premise": "x", "hypothesis": "y", "label": "c"}, traits=named) == ("<s>xy</s>", [[2]])
    assert read({"text": "x", "labels": ["c", "a"]}, traits=named)[1] == [[1, 0, 1]]
    assert read({"text": "x", "score": "0.5"}, traits=Traits(Task.SEQUENCE, outputs=1))[1] == [[0.5]]
    assert read({"tokens": ["xy", "z"], "tags": ["b", "c"]}, traits=Traits(Task.TOKENS, label2id=named.label2id))[
        1
    ] == [[1], [2]]
    assert read({"source": "ab", "target": "c"}, task=Task.SEQ2SEQ) == ("<s>ab", ["<s>c"])


def test_a_new_classifier_takes_its_label_names_from_the_data():
    data, given = [{"text": "a", "category": name} for name in ("spam", "ham")], {"processing_class": tiny.tokenizer()}
    assert reference.trainer(tiny.model("bert", "sequence"), data, given=given).model.config.id2label == {
        0: "ham",
        1: "spam",
    }
    with pytest.raises(ValueError, match="num_labels=2"):
        reference.trainer(tiny.model("bert", "sequence", num_labels=5), data, given=given)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"foo": "a", "bar": "b"}, r"\['foo', 'bar'\] fit no known shape.*prompt_column"),
        ({"text": "a", "prompt": "b", "completion": "c"}, "its 'text' holds text that would be left out"),
        ({"prompt": "a", "answer": "b", "response": "c"}, "could be the completion. Set completion_column"),
        ({"text": "a", "image": "b.png"}, "'image' cannot be packed"),
        ({"text": " "}, "Example 0: 'text' is empty"),
        ({"messages": [{"role": "narrator", "content": "a"}]}, "Example 0: a message has the role 'narrator'"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "holds an image"),
        ({"messages": CHAT}, "no chat template"),
    ],
)
def test_records_that_cannot_be_read_say_what_to_do(record, message):
    with pytest.raises(ValueError, match=message):
        read(record)


def test_the_preview_marks_boundaries_and_targets(capsys):
    data = [{"prompt": "a:", "completion": "b", "id": 1}, {"prompt": "cd:", "completion": "e", "id": 2}]
    reference.trainer(
        tiny.model(), data, given={"processing_class": tiny.tokenizer()}, **reference.in_order(2, preview=2)
    ).train()
    printed = capsys.readouterr().out
    assert (
        "<s>a:[[b</s>]]\n--- example 1: 6 tokens, 2 targets\n<s>cd:[[e</s>]]" in printed and "not used: id" in printed
    )


@pytest.mark.parametrize("wrap", [list, iter])
def test_an_optional_column_that_only_later_records_have_is_read(wrap):
    records = [{"instruction": "a", "output": "b"}] * 300 + [{"instruction": "a", "input": "xyz", "output": "b"}]
    trainer = reference.trainer(tiny.model(), given={"processing_class": tiny.tokenizer()})
    assert [len(result.logits) for result in trainer.iter_predictions(wrap(records))][-2:] == [5, 10]


def test_one_bad_cell_does_not_turn_scores_into_classes():
    data = [{"text": "a", "score": score} for score in ("0.5", "0.25", "(0.1)", "1.5")]
    with pytest.raises(ValueError, match=r"look like scores, but '\(0.1\)' is not a number"):
        reference.trainer(
            tiny.model("bert", "sequence", num_labels=4), data, given={"processing_class": tiny.tokenizer()}
        )


def test_text_that_a_template_ended_gets_no_second_eos():
    assert read({"text": "<s>a</s>\n"})[0] == "<s>a</s>\n"
    assert read({"prompt": "a", "completion": "b</s>\n"})[0] == "<s>ab</s>\n"


def test_alpacas_history_is_read_with_and_without_a_template():
    record = {"instruction": "c", "input": "", "output": "d", "history": [["a", "b"]], "system": "s"}
    assert read(record) == ("<s>s\n\na\nb</s>c\nd</s>", ["b</s>", "d</s>"])
    text, targets = read(record, tiny.tokenizer(CHATML, SPECIALS))
    assert targets == ["b<|im_end|>", "d<|im_end|>"] and text.startswith("<|im_start|>system\ns<|im_end|>")


@pytest.mark.parametrize(
    "flag", [{"loss": False}, {"weight": 0}, {"train": "false"}, {"loss_weight": 0.0}, {"masked": True}]
)
@pytest.mark.parametrize("container", [list, Dataset.from_list])
def test_a_turn_can_say_that_it_is_no_target(flag, container):
    record = {"messages": [CHAT[0], CHAT[1] | flag, *CHAT[2:]]}
    assert read(record, tiny.tokenizer(CHATML, SPECIALS), container=container)[1] == ["say hi<|im_end|>"]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"messages": CHAT, "label": False}, "'label' is False, which is unpaired feedback, as for KTO"),
        ({"prompt": "a", "completion": "b", "label": True}, "KTO"),
        ({"messages": [CHAT[0], CHAT[1] | {"weight": 0.5}]}, "weight=0.5.*weight_column"),
        ({"messages": [CHAT[0], CHAT[1] | {"tool_calls": [{"arguments": {}}]}]}, "a tool call must be like"),
        ({"messages": [CHAT[0], {"role": "assistant", "content": [{"type": "text"}]}]}, "under 'text'"),
        ({"messages": CHAT, "chat_template_kwargs": {"tokenize": True}}, "sets itself"),
        ({"instruction": "a", "output": "b", "history": ["c"]}, "history must be"),
    ],
)
def test_conversations_that_cannot_be_trained_as_written_say_so(record, message):
    with pytest.raises(ValueError, match=message):
        read(record, tiny.tokenizer(CHATML, SPECIALS))


def test_words_are_tagged_with_a_tokenizer_that_has_no_offsets(tmp_path):
    (tmp_path / "vocab.txt").write_text("\n".join(["<cls>", "<pad>", "<eos>", "<unk>", "<mask>", *"MKV"]))
    tokenizer, traits = EsmTokenizer(str(tmp_path / "vocab.txt")), Traits(Task.TOKENS, label2id={"H": 0, "E": 1})
    (example,) = Corpus(
        [{"tokens": ["M", "KV", "J", "K"], "tags": list("HEEH")}], DataOptions(schema_for(traits), tokenizer)
    )
    assert example.input_ids.tolist() == [0, 5, 6, 7, 3, 6, 2]
    assert example.labels.tolist() == [-100, 0, 1, -100, 1, 0, -100]
