"""A backbone inside a user's own module."""

import copy

import pytest
import reference
import tiny
import torch
from peft import PeftModel
from reference import assert_equal
from torch import nn

from hf_pack import DataCollatorForPacking, encode_pack, verify_packing


class Scorer(nn.Module):
    def __init__(self, family="xlm-roberta"):
        super().__init__()
        self.encoder, self.head = tiny.model(family, "base"), nn.Linear(96, 1)

    def forward(self, pack, weight=None, labels=None):
        states = encode_pack(self.encoder, pack, output_hidden_states=True)
        source, translation = states["src"], states["mt"]
        mixed = translation.with_states(sum(translation.hidden_states))
        scores = self.head(torch.cat([source.pool("first"), source.pool("last"), mixed.pool()], dim=-1))[:, 0]
        return {"loss": (weight * (scores - labels) ** 2).mean(), "logits": scores}

    def alone(self, example):
        source, translation = (
            self.encoder(torch.tensor([example[f"{name}_input_ids"]]), output_hidden_states=True)
            for name in ("src", "mt")
        )
        features = [source[0][0, 0], source[0][0, -1], sum(translation.hidden_states)[0].mean(0)]
        score = self.head(torch.cat(features))[0]
        return score, example["weight"] * (score - example["labels"]) ** 2


EXAMPLES = [
    {
        "src_input_ids": source["input_ids"],
        "mt_input_ids": translation["input_ids"],
        "weight": 1.0 + number % 2,
        "labels": number / 5,
    }
    for number, (source, translation) in enumerate(
        zip(tiny.examples(), tiny.examples((9, 2, 4, 11, 3, 6), seed=1), strict=True)
    )
]


@pytest.mark.parametrize("family", ["xlm-roberta", "mpnet", "fnet", "llama"])
def test_training_and_evaluation_equal_the_texts_encoded_alone(family):
    stock = copy.deepcopy(model := Scorer(family))
    trainer = reference.trainer(
        model,
        EXAMPLES,
        eval_metrics="mse",
        **reference.in_order(4, gradient_accumulation_steps=2, max_tokens_per_forward=30),
    )
    scores, losses = map(torch.stack, zip(*map(stock.alone, EXAMPLES), strict=True))
    output = trainer.predict(EXAMPLES)
    assert_equal(output.predictions, scores.detach().numpy())
    assert output.metrics["test_loss"] == pytest.approx(losses.mean().item(), rel=1e-5)
    assert output.metrics["test_mse"] == pytest.approx(((scores - torch.arange(6) / 5) ** 2).mean().item(), rel=1e-5)
    trainer.train()
    grads = reference.gradients(stock, losses.mean())
    assert_equal(
        reference.weights(model),
        {name: weight - 0.1 * grads[name] for name, weight in reference.weights(stock).items()},
    )
    assert verify_packing(model).packed is (family != "fnet")


def test_an_examples_texts_go_through_one_pass():
    batch, passes = DataCollatorForPacking(model=(model := Scorer()))(EXAMPLES), []
    model(**batch)
    model.encoder.embeddings.register_forward_hook(lambda _, __, output: passes.append(output.shape[:2]))
    states = encode_pack(model.encoder, batch["pack"])
    assert passes == [(1, 69)] and set(batch) == {"pack", "weight", "labels"}
    assert states["mt"].pad().shape == (6, 11, 32)
    assert list(map(len, states["src"].split())) == [3, 5, 8, 1, 10, 7]
    with pytest.raises(KeyError, match="none named 'ref'"):
        states["ref"]


def test_adapters_go_on_the_backbone_and_the_head_is_saved_whole():
    trainer = reference.trainer(Scorer(), EXAMPLES, given={"peft_config": tiny.lora_config()}, max_steps=2)
    trainer.train()
    trainer.save_model()
    fresh = Scorer()
    fresh.head.reset_parameters()
    reloaded = reference.trainer(PeftModel.from_pretrained(fresh, trainer.args.output_dir))
    assert_equal(reloaded.predict(EXAMPLES).predictions, trainer.predict(EXAMPLES).predictions)
