"""What is saved stops, loaded by the plain library call, also where the base model has never learned to."""

import peft
import pytest
import reference
import tiny
import torch
from end_to_end.test_commands import written
from end_to_end.test_config import TEMPLATE
from objectives.test_preference import turns
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.chats import tokenizer_for, trl_templates
from hf_pack import PackingTrainer
from hf_pack.cli import main
from hf_pack.data.chat.template import Template

CHATS = [{"messages": turns("q" * (1 + at % 4), "ok")} for at in range(4)]
LEARNS = {"optim": "adamw_torch", "learning_rate": 1e-2, "max_steps": 20}


def base(row, tied=False):
    """A model and its tokenizer, in which the stop token's row is crowded, missing, or else unlike any other."""
    tokenizer = tiny.tokenizer(TEMPLATE, ["<|end|>"])
    stop = tokenizer.convert_tokens_to_ids("<|end|>")
    size = stop if row == "missing" else stop + 8
    model = tiny.model(vocab_size=size, tie_word_embeddings=tied, hidden_size=64, num_hidden_layers=1)
    if row == "crowded":
        head = model.lm_head.weight.data
        head[stop:] = head[stop] * (1 + 0.001 * torch.randn_like(head[stop:]))
    if row in ("missing", "spare"):
        (tokenizer := tiny.tokenizer()).chat_template = TEMPLATE
    return model, tokenizer, stop


def on_disk(folder, row, tied=False):
    model, tokenizer, _ = base(row, tied)
    model.save_pretrained(folder)
    return AutoModelForCausalLM.from_pretrained(folder), tokenizer


def reply(folder, kind=AutoModelForCausalLM):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(turns("qq"), add_generation_prompt=True, return_tensors="pt")["input_ids"]
    ids = kind.from_pretrained(folder).generate(input_ids=prompt, max_new_tokens=20)[0, prompt.shape[1] :]
    return tokenizer.decode(ids)


@pytest.mark.parametrize("row", ["crowded", "missing", "spare", "learned"])
def test_only_a_row_that_was_never_learned_starts_from_eos(row):
    model, tokenizer, stop = base(row)
    expected = torch.zeros(max(stop + 1, model.config.vocab_size), model.config.hidden_size)
    expected[: model.config.vocab_size] = model.lm_head.weight.data
    if row != "learned":
        expected[stop] = expected[tiny.EOS]
    reference.trainer(model, CHATS[:2], given={"processing_class": tokenizer}, learning_rate=0).train()
    assert torch.equal(model.lm_head.weight, expected)


def test_the_row_is_left_alone_unless_some_reply_ends_with_it():
    model, tokenizer, _ = base("crowded")
    before, data = model.lm_head.weight.clone(), [{"text": "ok"}]
    reference.trainer(model, data, given={"processing_class": tokenizer}, learning_rate=0).train()
    assert torch.equal(model.lm_head.weight, before)


@pytest.mark.parametrize(
    ("row", "tied", "adapters"),
    [
        ("crowded", True, {}),
        ("crowded", False, {"trainable_token_indices": [7]}),
        ("crowded", False, {"modules_to_save": ["lm_head"]}),
        ("crowded", True, {"target_modules": ["embed_tokens", "q_proj", "v_proj", "up_proj", "down_proj"]}),
        ("missing", False, {}),
        ("learned", False, {}),
    ],
    ids=str,
)
def test_a_scripts_own_adapter_stops_and_so_does_its_merged_model(row, tied, adapters, tmp_path):
    model, tokenizer = on_disk(tmp_path / "base", row, tied)
    model.generation_config.eos_token_id = [tiny.EOS, len(tiny.tokenizer())]  # which no adapter saves
    model = tiny.with_lora(model, r=16, lora_alpha=32, init_lora_weights=True, task_type="CAUSAL_LM", **adapters)
    (trainer := reference.trainer(model, CHATS, given={"processing_class": tokenizer}, **LEARNS)).train()
    trainer.save_model(out := tmp_path / "out")
    trainer.save_merged_model(out / "merged")
    assert reply(out, AutoPeftModelForCausalLM) == "ok<|end|></s>" and reply(out / "merged") == "ok<|end|>"
    ids = torch.tensor([[5, 7, len(tokenizer) - 1, 9]])
    reference.assert_equal(AutoPeftModelForCausalLM.from_pretrained(out)(ids).logits, model.eval()(ids).logits, 1e-4)


@pytest.mark.parametrize(("row", "objective"), [("crowded", "auto"), ("missing", "orpo")])
def test_the_command_gives_a_base_model_that_stops(row, objective, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    _, tokenizer = on_disk("model", row)
    (tiny.tokenizer() if row == "missing" else tokenizer).save_pretrained("model")
    (tmp_path / "chat.jinja").write_text(TEMPLATE)
    pairs = [{"prompt": chat["messages"][:1], "chosen": chat["messages"][1:], "rejected": "no"} for chat in CHATS]
    flags = (
        f"--model_name_or_path model --output_dir out --merge --max_steps 25 --do_eval false --objective {objective} "
    )
    flags += "--learning_rate 0.01" + (" --chat_template chat.jinja" if row == "missing" else "")
    main(["train", *flags.split(), "--dataset", written(tmp_path / "a.jsonl", CHATS if objective == "auto" else pairs)])
    assert capsys.readouterr().out.count("has not learned <|end|>") == 1
    assert reply("out", AutoPeftModelForCausalLM) == "ok<|end|></s>" and reply("out/merged") == "ok<|end|>"
    flags = "--model_name_or_path out --output_dir scorer --objective reward --max_steps 1 --do_eval false"
    main(["train", *flags.split(), "--dataset", written(tmp_path / "b.jsonl", pairs)])


def test_a_stop_that_the_model_knows_as_several_tokens_is_followed_by_eos(tmp_path):
    tokenizer = tiny.tokenizer(TEMPLATE)
    trainer = reference.trainer(tiny.model(hidden_size=64), CHATS, given={"processing_class": tokenizer}, **LEARNS)
    trainer.train()
    trainer.save_model(tmp_path)
    assert reply(tmp_path) == "ok<|end|></s>" and len(tokenizer) == len(tiny.tokenizer())


@pytest.mark.parametrize(
    ("options", "adapter", "trained"),
    [
        ({}, False, "a<|end|>b<|end|>"),
        ({}, True, "a<|end|>b<|end|></s>"),
        ({"completion_only_loss": False}, True, "u]q<|end|>\n[a]a<|end|>[u]r<|end|>\n[a]b<|end|></s>"),
    ],
)
def test_only_an_adapter_is_taught_eos_and_nothing_else_after_a_reply(options, adapter, trained):
    model, tokenizer, _ = base("learned")
    tokenizer.chat_template = TEMPLATE.replace("<|end|>", "<|end|>{{ '\\n' }}")
    given = {"processing_class": tokenizer, "peft_config": tiny.lora_config() if adapter else None}
    trainer = reference.trainer(model, data := [{"messages": turns("q", "a", "r", "b")}], given=given, **options)
    labels = trainer.get_train_dataloader().source.first.labels[1:]
    assert tokenizer.decode(labels[labels != -100]) == trained
    assert tiny.EOS not in trainer.get_eval_dataloader(data).source.first.input_ids


def test_adapters_that_cannot_train_the_row_are_refused():
    model, tokenizer, _ = base("crowded")
    given = {"processing_class": tokenizer, "peft_config": peft.LoHaConfig(target_modules=["q_proj"])}
    with pytest.raises(ValueError, match="Add the head to modules_to_save"):
        reference.trainer(model, CHATS, given=given).train()
    given["peft_config"].modules_to_save = ["lm_head"]
    reference.trainer(base("crowded")[0], CHATS[:2], given=given).train()


def test_a_token_that_also_closes_reasoning_does_not_stop_generation():
    template = Template(tokenizer_for(source := trl_templates()["gptoss"]), source, {})
    assert "<|end|>" in template.stops.every and template.final_stops == ("<|return|>", "<|call|>")


@pytest.mark.parametrize("row", ["crowded", "missing", "spare"])
def test_the_base_weights_stay_and_every_model_that_shares_the_tokenizer_gets_its_row(row):
    model, tokenizer, stop = base(row)
    before = model.lm_head.weight.clone()
    unloaded = [] if row == "missing" else [model]  # once more, without the adapter that it has had
    for each in (model, base(row)[0], *unloaded):
        given = {"processing_class": tokenizer, "peft_config": tiny.lora_config()}
        (trainer := reference.trainer(each, CHATS[:2], given=given, learning_rate=0)).train()
        assert torch.equal(each.lm_head.weight[stop], before[tiny.EOS])
        assert torch.equal(trainer.model.unload().lm_head.weight[: len(before)], before)


def test_a_scripts_own_optimizer_trains_the_row(capsys):
    model, tokenizer, stop = base("crowded")
    optimizer = torch.optim.SGD((model := tiny.with_lora(model)).parameters(), 0.02)
    given = {"processing_class": tokenizer, "optimizers": (optimizer, None)}
    reference.trainer(model, CHATS[:2], given=given).train()
    assert 0 < (model.lm_head.weight[stop] - model.lm_head.weight[tiny.EOS]).norm() < 0.1
    assert "learning rate of 0.02" in capsys.readouterr().out


def test_dpo_starts_at_a_given_reference():
    (model, tokenizer, _), pairs = base("crowded"), [{"prompt": turns("q"), "chosen": "ok", "rejected": "no"}]
    trainer = reference.trainer(model, pairs, given={"processing_class": tokenizer, "ref_model": base("crowded")[0]})
    assert trainer.train().training_loss == pytest.approx(0.693147)


def test_the_templates_stop_is_saved_without_raw_chats_too(tmp_path):
    model, tokenizer, stop = base("learned")
    PackingTrainer(tiny.with_lora(model), reference.stock_arguments(), processing_class=tokenizer).save_merged_model(
        tmp_path
    )
    (trainer := reference.trainer(base("learned")[0], tiny.examples(), given={"processing_class": tokenizer})).train()
    for model in (AutoModelForCausalLM.from_pretrained(tmp_path), trainer.model):
        assert model.generation_config.eos_token_id == [tiny.EOS, stop]
