"""A base model whose unused rows are nearly equal is taught to stop."""

import warnings

import pytest
import reference
import tiny
import torch
from peft import AutoPeftModelForCausalLM
from test_config import TEMPLATE, written
from test_preference import turns
from transformers import AutoModelForCausalLM

from hf_pack.cli import main
from hf_pack.finetuning import Job
from hf_pack.model.stop_rows import start_from_eos

CHATS = [{"messages": turns("q" * (1 + at % 4), "ok")} for at in range(20)]


def base(row, tied=False):
    """A model and its tokenizer, in which the stop token's row is crowded, missing, or else unlike any other."""
    tokenizer = tiny.tokenizer(TEMPLATE, ["<|end|>"])
    stop = tokenizer.convert_tokens_to_ids("<|end|>")
    model = tiny.model(vocab_size=stop if row == "missing" else stop + 8, tie_word_embeddings=tied)
    if row == "crowded":
        head = model.lm_head.weight.data
        head[stop:] = head[stop] * (1 + 0.01 * torch.randn_like(head[stop:]))
    return model, tokenizer, stop


@pytest.mark.parametrize("row", ["crowded", "missing", "spare", "learned"])
def test_only_a_row_that_was_never_learned_starts_from_eos(row):
    model, tokenizer, stop = base(row)
    expected = torch.zeros(max(stop + 1, model.config.vocab_size), model.config.hidden_size)
    expected[: model.config.vocab_size] = model.lm_head.weight.data
    if row != "learned":
        expected[stop] = expected[tiny.EOS]
    assert start_from_eos(model, tokenizer, {"<|end|>": row == "spare"}) == ["<|end|>"] * (row != "learned")
    assert torch.equal(model.lm_head.weight, expected)


@pytest.mark.parametrize(("row", "tied"), [("crowded", True), ("crowded", False), ("missing", False)])
def test_the_adapter_and_the_merged_model_keep_that_start(tmp_path, monkeypatch, capsys, row, tied):
    monkeypatch.chdir(tmp_path)
    model, tokenizer, stop = base(row, tied)
    model.save_pretrained("model")
    (tiny.tokenizer() if row == "missing" else tokenizer).save_pretrained("model")
    (tmp_path / "chat.jinja").write_text(TEMPLATE)
    flags = "--model_name_or_path model --chat_template chat.jinja --output_dir out --merge --max_steps 2"
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*may not stop there")
        main(["train", *flags.split(), "--dataset", written(tmp_path / "chats.jsonl", CHATS)])
    assert "has not learned <|end|>" in capsys.readouterr().out
    merged, ids = AutoModelForCausalLM.from_pretrained("out/merged"), torch.tensor([[5, 9, 33, 7]])
    assert 0 < (merged.lm_head.weight[stop] - model.lm_head.weight[tiny.EOS]).abs().max() < 1e-3
    torch.testing.assert_close(AutoPeftModelForCausalLM.from_pretrained("out")(ids).logits, merged(ids).logits)


@pytest.mark.parametrize("with_chats", [False, True])
def test_the_row_is_left_alone_unless_some_reply_ends_with_it(tmp_path, monkeypatch, with_chats):
    monkeypatch.chdir(tmp_path)
    model, tokenizer, stop = base("crowded")
    model.save_pretrained("model")
    tokenizer.save_pretrained("model")
    (tmp_path / "chat.jinja").write_text(TEMPLATE)
    data = [written(tmp_path / "plain.jsonl", [{"prompt": "q" * at, "completion": "ok"} for at in range(1, 21)])]
    data += [written(tmp_path / "chats.jsonl", CHATS)] * with_chats
    job = Job(["--model_name_or_path", "model", "--chat_template", "chat.jinja", "--dataset", *data])
    assert torch.equal(job.load_model().lm_head.weight[stop], model.lm_head.weight[tiny.EOS if with_chats else stop])


@pytest.mark.parametrize("row", ["crowded", "learned"])
def test_a_script_keeps_its_row_and_is_warned_of_a_crowded_one(row, recwarn):
    model, tokenizer, _ = base(row)
    before = model.lm_head.weight.clone()
    given = {"processing_class": tokenizer, "peft_config": tiny.lora_config()}
    reference.trainer(model, CHATS[:2], given=given).train()
    assert any("may not stop there" in str(own.message) for own in recwarn) == (row == "crowded")
    assert torch.equal(model.lm_head.weight, before)


def test_texts_beside_chats_get_no_warning_that_eos_resembles_the_stop_token(recwarn):
    model, tokenizer, _ = base("crowded")
    start_from_eos(model, tokenizer, {"<|end|>": False})
    data = {"texts": [{"text": "ok"}], "chats": CHATS[:2]}
    reference.trainer(model, data, given={"processing_class": tokenizer}).train()
    assert not [own for own in recwarn if "may not stop there" in str(own.message)]
