"""`PackingTrainer` in the place of another trainer honours what the script says, or refuses it by name."""

import pytest
import reference
import tiny
import torch
import torch.nn.functional as F
import transformers
from datasets import Dataset
from reference import assert_equal
from torch import nn

from hf_pack import DataCollatorForPacking, PackingTrainer, encode_pack

ENDED = [{"input_ids": [*row["input_ids"], tiny.EOS]} for row in tiny.examples()]


def loss_of(model, data, collator=None, args=None, **given):
    return PackingTrainer(model, args or reference.stock_arguments(), collator, data, **given).train().training_loss


def hiding_eos(records):
    ids = torch.tensor([record["input_ids"] for record in records])
    return {"input_ids": ids, "labels": ids, "attention_mask": ids != tiny.EOS}


@pytest.mark.parametrize("way", ["collator", "list", "arrow"])
def test_a_closing_eos_that_the_mask_hides_stays_a_target(way):
    hidden = [{name: values[0].long().tolist() for name, values in hiding_eos([row]).items()} for row in ENDED]
    data, collator = {
        "collator": (ENDED, hiding_eos),
        "list": (hidden, None),
        "arrow": (Dataset.from_list(hidden), None),
    }[way]
    assert loss_of(tiny.model(), data, collator) == pytest.approx(
        reference.mean_loss(tiny.model(), ENDED).item(), rel=1e-5
    )


def test_a_collator_that_hides_tokens_inside_an_example_is_refused():
    with pytest.raises(ValueError, match="hides tokens inside an example"):
        loss_of(tiny.model(), [{"input_ids": [5, tiny.EOS, 6, 7]}], hiding_eos)


@pytest.mark.parametrize(("pad", "container"), [("<pad>", list), ("</s>", list), ("</s>", Dataset.from_list)])
def test_the_language_modelling_collators_labels_are_the_ones_trained(pad, container):
    collator = transformers.DataCollatorForLanguageModeling(tokenizer := tiny.tokenizer(pad=pad), mlm=False)
    rows = [{"input_ids": (row["input_ids"] + [tokenizer.pad_token_id] * 12)[:12]} for row in ENDED]
    wanted = tiny.model()(**collator(rows)).loss.item()
    assert loss_of(tiny.model(), container(rows), collator) == pytest.approx(wanted, rel=1e-5)


def test_the_collators_masking_rate_holds_in_evaluation():
    collator = transformers.DataCollatorForLanguageModeling(tiny.tokenizer(), mlm_probability=0.4)
    data = [{"input_ids": row["input_ids"]} for row in tiny.examples([100] * 10)]
    assert (
        350
        < PackingTrainer(tiny.model("bert", "masked"), reference.stock_arguments(), collator).evaluate(data)[
            "eval_targets"
        ]
        < 450
    )


def test_a_text_column_is_removed_before_a_collator_that_pads():
    def collate(records):
        return tiny.tokenizer().pad(records, return_tensors="pt")

    wanted = reference.mean_loss(tiny.model(), ENDED).item()
    assert loss_of(tiny.model(), [row | {"text": "kept"} for row in ENDED], collate) == pytest.approx(wanted, rel=1e-5)


@pytest.mark.parametrize("way", ["keyword", "attribute", "neither"])
def test_a_packing_field_can_be_set_beside_plain_arguments(way):
    args = reference.stock_arguments(per_device_train_batch_size=2)
    if way == "attribute":
        args.packing_ratio = 5
    given = {"packing_ratio": 5} if way == "keyword" else {}
    steps = PackingTrainer(tiny.model(), args, train_dataset=tiny.examples([2] * 9 + [20]), **given).train().global_step
    assert steps == (5 if way == "neither" else 1)


def test_an_sft_config_and_a_model_by_name(tmp_path):
    trl = pytest.importorskip("trl")
    tiny.model().save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    data, settings = Dataset.from_dict({"story": ["abcdefghijklmnop", "xyz"] * 3}), reference.settings(bf16=False)
    settings |= {"max_length": 10, "dataset_text_field": "story", "per_device_train_batch_size": 2}
    trainers = [
        kind(str(tmp_path), trl.SFTConfig(**settings), train_dataset=data) for kind in (trl.SFTTrainer, PackingTrainer)
    ]
    assert [trainer.train().global_step for trainer in trainers] == [3, 3]
    assert_equal(*(reference.weights(trainer.model) for trainer in trainers), 1e-4)
    with pytest.raises(ValueError, match="SFTConfig's loss_type='dft'"):
        PackingTrainer(tiny.model(), trl.SFTConfig(**settings, loss_type="dft"))


def test_a_formatting_function_makes_the_text():
    given = {"processing_class": tiny.tokenizer()}
    formatted = loss_of(tiny.model(), [{"a": "x", "b": "yz"}], formatting_func=lambda row: row["a"] + row["b"], **given)
    assert formatted == loss_of(tiny.model(), [{"text": "xyz"}], **given)


@pytest.mark.parametrize("method", ["prediction_step", "_get_train_sampler", "get_train_dataloader"])
def test_an_override_that_would_be_ignored_is_refused(method):
    kind = type("Mine", (PackingTrainer,), {method: lambda self, *args, **kwargs: torch.utils.data.DataLoader([1])})
    with pytest.raises(ValueError, match=f"{method}.*enable_packing"):
        reference.trainer(tiny.model(), ENDED, given={"eval_dataset": ENDED}, kind=kind).train()


class Scorer(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.head = tiny.model("bert", "base"), nn.Linear(32, 1)

    def forward(self, input_ids, attention_mask=None, labels=None):
        return self.scored(self.encoder(input_ids, attention_mask)[0][:, 0], labels)

    def scored(self, vectors, labels):
        scores = self.head(vectors)[:, 0]
        return {"scores": scores} if labels is None else {"loss": F.mse_loss(scores, labels), "scores": scores}


class PackScorer(Scorer):
    def forward(self, pack, labels=None):
        return self.scored(encode_pack(self.encoder, pack).pool("first"), labels)


@pytest.mark.parametrize("kind", [Scorer, PackScorer])
def test_a_modules_predictions_keep_their_shape_whatever_they_are_called(kind):
    model, data = kind(), [row | {"labels": 0.5} for row in ENDED]
    wanted = torch.cat([Scorer.forward(model, torch.tensor([row["input_ids"]]))["scores"] for row in data])
    assert_equal(reference.trainer(model).predict(data).predictions, wanted.detach().numpy())
    with pytest.raises(ValueError, match="ignore_keys"):
        reference.trainer(model).predict(data, ignore_keys=["logits"])


def test_a_subclass_that_returns_only_loss_and_logits_trains():
    class Brief(transformers.BertPreTrainedModel):
        def __init__(self, config):
            super().__init__(config)
            self.bert, self.head = transformers.BertModel(config), nn.Linear(32, 2)

        def forward(self, input_ids, attention_mask=None, labels=None):
            logits = self.head(self.bert(input_ids, attention_mask).pooler_output)
            loss = None if labels is None else F.cross_entropy(logits, labels)
            return transformers.modeling_outputs.SequenceClassifierOutput(loss, logits)

    model, data = Brief(tiny.config("bert")), tiny.examples(head="sequence")
    wanted = reference.mean_loss(model, data, "sequence").item()
    assert loss_of(model, data) == pytest.approx(wanted, rel=1e-5)


def test_a_leftover_mlm_flag_has_to_agree_with_the_model():
    assert "labels" in DataCollatorForPacking(model=tiny.model(), mlm=False)(ENDED)
    with pytest.raises(ValueError, match="mlm=True does not suit"):
        DataCollatorForPacking(model=tiny.model(), mlm=True)
