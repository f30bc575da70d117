"""The whole LoRA path: train, save, reload with plain peft, and merge for plain transformers."""

import pytest
import reference
import tiny
import torch
from peft import LoraConfig, PeftModel
from reference import assert_equal
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, BitsAndBytesConfig

IDS = torch.tensor([[5, 9, 30, 41, 7]])


def train(model, data, tokenizer=None, lora=None, **options):
    given = {"peft_config": lora or LoraConfig(r=4, target_modules="all-linear"), "processing_class": tokenizer}
    trainer = reference.trainer(
        model, data, given=given, **{"max_steps": 4, "optim": "adamw_torch", "learning_rate": 1e-2} | options
    )
    trainer.train()
    trainer.save_model()
    trainer.model.eval()
    return trainer


@pytest.mark.parametrize("tied", [False, True])
def test_added_tokens_are_trained_saved_and_merged(tied, tmp_path):
    tiny.model(tie_word_embeddings=tied).save_pretrained(tmp_path / "base")
    model, ids = AutoModelForCausalLM.from_pretrained(tmp_path / "base"), torch.tensor([[5, 96, 97, 7]])
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens([f"<spare{number}>" for number in range(tiny.VOCAB - len(tokenizer))])
    trainer = train(model, [{"text": "a<new>b<other>"}] * 4, tokenizer, add_tokens=["<new>", "<other>"], max_steps=30)
    wanted = trainer.model(ids).logits
    assert trainer.model(torch.tensor([tokenizer("a").input_ids])).logits[0, -1].argmax() == 96
    trainer.save_merged_model(tmp_path / "merged")
    assert_equal(AutoModelForCausalLM.from_pretrained(tmp_path / "merged")(ids).logits, wanted, 1e-4)
    assert AutoTokenizer.from_pretrained(tmp_path / "merged").convert_tokens_to_ids("<other>") == 97
    assert torch.equal(trainer.model(ids).logits, wanted)
    (base := AutoModelForCausalLM.from_pretrained(tmp_path / "base")).resize_token_embeddings(98)
    assert_equal(PeftModel.from_pretrained(base, trainer.args.output_dir)(ids).logits, wanted)


@pytest.mark.parametrize("family", ["bert", "distilbert", "modernbert", "xlm-roberta"])
def test_a_new_head_is_saved_whole(family, tmp_path):
    tiny.model(family, "masked").save_pretrained(tmp_path)
    trainer = train(AutoModelForSequenceClassification.from_pretrained(tmp_path), tiny.examples(head="sequence"))
    torch.manual_seed(123)  # the missing weights start differently this time
    reloaded = PeftModel.from_pretrained(
        AutoModelForSequenceClassification.from_pretrained(tmp_path), trainer.args.output_dir
    )
    assert_equal(reloaded(IDS).logits, trainer.model(IDS).logits)
    trainer.save_merged_model(tmp_path / "merged")
    assert_equal(
        AutoModelForSequenceClassification.from_pretrained(tmp_path / "merged")(IDS).logits, trainer.model(IDS).logits
    )


def test_qlora_trains_saves_reloads_and_merges(tmp_path):
    pytest.importorskip("bitsandbytes")
    tiny.model(hidden_size=64, intermediate_size=128).save_pretrained(tmp_path)

    def load():
        config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
        return AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config, device_map="cpu")

    examples, given = tiny.examples(), {"peft_config": LoraConfig(r=4, target_modules="all-linear")}
    trainer = reference.trainer(
        load(), examples, given=given, max_steps=8, optim="adamw_torch", learning_rate=1e-2, gradient_checkpointing=True
    )
    before = trainer.evaluate(examples)["eval_loss"]
    trainer.train()
    after = trainer.evaluate(examples)["eval_loss"]
    assert after < 0.7 * before
    trainer.save_model()
    trainer.save_merged_model(tmp_path / "merged")
    reloaded = PeftModel.from_pretrained(load(), trainer.args.output_dir).train()
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert all(parameter.dtype == torch.float32 for parameter in merged.parameters())
    assert [reference.mean_loss(model, examples).item() for model in (reloaded, merged)] == pytest.approx(
        [after] * 2, rel=1e-4
    )


@pytest.mark.parametrize(
    ("dtype", "options"), [(torch.bfloat16, {"bf16": True}), (torch.bfloat16, {}), (torch.float16, {"fp16": True})]
)
def test_half_precision_follows_the_full_precision_run(dtype, options):
    exact, half = (
        train(tiny.model().to(weights), tiny.examples(), **flags)
        for weights, flags in ((torch.float32, {}), (dtype, options))
    )
    assert reference.logged(half) == pytest.approx(reference.logged(exact), rel=0.03)
    assert {parameter.dtype for parameter in half.model.parameters() if parameter.requires_grad} == {torch.float32}


def test_lora_dropout_is_applied():
    losses = [
        reference.logged(train(tiny.model(), tiny.examples(), lora=tiny.lora_config(lora_dropout=rate), max_steps=1))
        for rate in (0.0, 0.5)
    ]
    assert losses[0] != pytest.approx(losses[1], rel=1e-3)


def test_frozen_embeddings_stay_as_they_were():
    before = reference.weights(model := tiny.model())
    reference.trainer(model, tiny.examples(), freeze_embeddings=True).train()
    assert [name for name, weight in reference.weights(model).items() if torch.equal(weight, before[name])] == [
        "model.embed_tokens.weight"
    ]


def test_adapters_are_not_added_twice():
    with pytest.raises(ValueError, match="already has adapters"):
        reference.trainer(tiny.with_lora(tiny.model()), given={"peft_config": tiny.lora_config()})


def test_tokens_can_be_added_to_a_head_that_keeps_its_bias_apart(tmp_path):
    tokenizer = tiny.tokenizer()
    model, options = (
        tiny.model("esm", "masked", vocab_size=len(tokenizer)),
        {"add_tokens": ["<J>"], "mlm_probability": 0.9},
    )
    reference.trainer(model, [{"text": "a<J><J>b"}], given={"processing_class": tokenizer}, **options).train()
    model.save_pretrained(tmp_path)
    assert type(model).from_pretrained(tmp_path).lm_head.bias[-1] == model.lm_head.bias[-1] != 0
