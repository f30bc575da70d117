"""A loss in a user's model is taken for the usual one only where its code shows that it is."""

import copy

import pytest
import reference
import tiny
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from transformers.modeling_outputs import CausalLMOutput

from hf_pack import verify_packing
from hf_pack.model.inspection import read_traits

VOCAB, RARE = 5000, 4999


def shifted(logits, labels, **options):
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), **options)


def with_loss(loss, family="llama", head="causal", **settings):
    """A subclass whose forward returns `loss(self, logits, labels, input_ids, attention_mask)`."""
    model = tiny.model(family, head, num_hidden_layers=1, **settings)

    class Subclass(type(model)):
        def forward(self, input_ids=None, attention_mask=None, labels=None, **kwargs):
            output = super().forward(input_ids=input_ids, attention_mask=attention_mask, **kwargs)
            if labels is None:
                return output
            return type(output)(**output, loss=loss(self, output.logits, labels, input_ids, attention_mask))

    model.__class__, model.step = Subclass, 0
    return model


def weighs_a_rare_label(self, logits, labels, ids, mask):
    weights = 1.0 + 49 * (labels[:, 1:].flatten() == RARE)
    return (shifted(logits, labels, reduction="none") * weights).sum() / (labels[:, 1:] != -100).sum()


def weighs_a_rare_input(self, logits, labels, ids, mask):
    return shifted(logits, labels) * (1 + (ids == RARE).float().mean())


def weighs_a_class(self, logits, labels, ids, mask):
    return nn.CrossEntropyLoss(1.0 + (torch.arange(VOCAB) == RARE))(logits[:, :-1].transpose(1, 2), labels[:, 1:])


def looks_for_a_rare_label(self, logits, labels, ids, mask):
    loss = shifted(logits, labels)
    return 2 * loss if (labels == RARE).any() else loss


def looks_for_a_rare_input(self, logits, labels, ids, mask):
    loss = shifted(logits, labels)
    return 2 * loss if RARE in ids else loss


def hides_a_rare_label(self, logits, labels, ids, mask):
    labels = labels.clone()
    labels[labels == RARE] = -100
    return shifted(logits, labels)


def scales_the_logits_of_a_rare_input(self, logits, labels, ids, mask):
    return shifted(logits * (1 + (ids == RARE))[..., None], labels)


def has_a_margin(self, logits, labels, ids, mask):
    return shifted(logits, labels) + F.relu(logits - 100).mean()


def doubles_long_inputs(self, logits, labels, ids, mask):
    loss = shifted(logits, labels)
    if ids.shape[1] > 20:
        loss = 2 * loss
    return loss


def reads_only_the_end(self, logits, labels, ids, mask):
    return shifted(logits[:, -20:], labels[:, -20:])


def warms_up_a_term(self, logits, labels, ids, mask):
    return shifted(logits, labels) + self.step * logits.square().mean()


def starts_a_term_later(self, logits, labels, ids, mask):
    loss = shifted(logits, labels)
    self.step += 1
    if self.step > 1000:
        loss = loss + logits.square().mean()
    return loss


def warms_up_smoothing(self, logits, labels, ids, mask):
    return shifted(logits, labels, label_smoothing=self.step / 100)


def doubles_in_training(self, logits, labels, ids, mask):
    return 2 * shifted(logits, labels) if self.training else shifted(logits, labels)


def doubles_in_evaluation(self, logits, labels, ids, mask):
    return shifted(logits, labels) if self.training else 2 * shifted(logits, labels)


def shifts_the_wrong_way(self, logits, labels, ids, mask):
    return F.cross_entropy(logits[:, 1:].flatten(0, 1), labels[:, :-1].flatten())


@pytest.mark.parametrize(
    "loss",
    [
        weighs_a_rare_label,
        weighs_a_rare_input,
        weighs_a_class,
        looks_for_a_rare_label,
        looks_for_a_rare_input,
        hides_a_rare_label,
        scales_the_logits_of_a_rare_input,
        has_a_margin,
        doubles_long_inputs,
        reads_only_the_end,
        warms_up_a_term,
        starts_a_term_later,
        warms_up_smoothing,
        doubles_in_training,
        doubles_in_evaluation,
        shifts_the_wrong_way,
    ],
)
def test_a_loss_that_may_differ_from_the_usual_one_is_left_to_the_model(loss):
    report = verify_packing(model := with_loss(loss, vocab_size=VOCAB))
    assert report.exact and report.strategy.own_loss and model.step == 0


def test_the_same_subclass_with_the_usual_loss_packs():
    assert verify_packing(with_loss(lambda self, logits, labels, *_: shifted(logits, labels))).packed


def assert_trains_on_its_own_loss(model, examples):
    stock = copy.deepcopy(model).train()
    wanted = stock(**transformers.DataCollatorForSeq2Seq(tiny.tokenizer())(examples)).loss
    grads = reference.gradients(stock, wanted)
    trainer = reference.trainer(model, examples, **reference.in_order(len(examples), max_tokens_per_forward=40))
    assert trainer.train().training_loss == pytest.approx(wanted.item(), rel=1e-5)
    stepped = {name: weight - reference.LEARNING_RATE * grads[name] for name, weight in stock.named_parameters()}
    reference.assert_equal(reference.weights(model), stepped)


@pytest.mark.parametrize("way", ["forward", "attribute", "method"])
def test_the_update_is_that_of_a_loss_that_weighs_one_token_in_thousands(way):
    def loss_function(logits, labels, **_):
        return weighs_a_rare_label(None, logits, labels, None, None)

    model = with_loss(weighs_a_rare_label, vocab_size=VOCAB) if way == "forward" else tiny.model(vocab_size=VOCAB)
    if way == "attribute":
        model.loss_function = loss_function
    elif way == "method":
        model.__class__ = type("OwnForCausalLM", (type(model),), {"loss_function": staticmethod(loss_function)})
    examples = tiny.examples((5, 9, 30, 7))
    examples[2]["input_ids"][-1] = examples[2]["labels"][-1] = RARE
    assert_trains_on_its_own_loss(model, examples)


def test_a_model_that_cannot_be_probed_keeps_its_loss():
    def doubled(self, logits, labels, ids, mask):
        return 2 * F.cross_entropy(logits.transpose(1, 2), labels)

    model, examples = with_loss(doubled, "nystromformer", "masked"), tiny.examples([9], "masked")
    assert_trains_on_its_own_loss(model, examples)


def test_evaluation_reports_the_models_own_loss():
    model, examples = with_loss(doubles_in_evaluation), tiny.examples((3, 5, 8))
    wanted = 2 * reference.mean_loss(model, examples).item()
    assert reference.trainer(model).evaluate(examples)["eval_loss"] == pytest.approx(wanted, rel=1e-5)


def classifies(self, logits, labels, ids, mask):
    if self.config.problem_type == "regression":
        return nn.MSELoss()(logits.squeeze(), labels.squeeze())
    if self.num_labels > 1 and labels.dtype == torch.long:
        return nn.CrossEntropyLoss()(logits.view(-1, self.num_labels), labels.view(-1))
    return nn.BCEWithLogitsLoss()(logits, labels)


def tags_where_the_mask_is_set(self, logits, labels, ids, mask):
    active = torch.where(mask.view(-1) == 1, labels.view(-1), torch.tensor(-100).type_as(labels))
    return F.cross_entropy(logits.view(-1, self.num_labels), active)


@pytest.mark.parametrize("margin", [False, True])
@pytest.mark.parametrize(
    ("loss", "head", "settings"),
    [
        (classifies, "sequence", {"num_labels": 200}),
        (classifies, "sequence", {"num_labels": 1, "problem_type": "regression"}),
        (classifies, "sequence", {"num_labels": 3, "problem_type": "multi_label_classification"}),
        (tags_where_the_mask_is_set, "token", {"num_labels": 200}),
    ],
    ids=["classes", "scores", "multi-hot", "tags"],
)
def test_a_classifier_or_a_tagger_packs_unless_its_loss_has_another_term(loss, head, settings, margin):
    def with_a_margin(self, logits, *more):
        return loss(self, logits, *more) + F.relu(logits - 100).mean()

    report = verify_packing(with_loss(with_a_margin if margin else loss, "bert", head, **settings))
    assert report.exact and report.packed is not margin


def test_weights_on_a_librarys_own_loss_module_are_noticed():
    model = tiny.model("distilbert", "masked", vocab_size=VOCAB)
    model.mlm_loss_fct = nn.CrossEntropyLoss(1.0 + (torch.arange(VOCAB) == RARE))
    assert verify_packing(model).strategy.own_loss


@pytest.mark.parametrize(
    ("family", "head", "settings"),
    [
        ("llama", "causal", {}),
        ("mixtral", "causal", {"output_router_logits": True}),
        ("bert", "sequence", {}),
        ("t5", "seq2seq", {}),
    ],
)
def test_a_subclass_that_only_calls_the_stock_forward_packs(family, head, settings):
    model = tiny.model(family, head, **settings)

    class Subclass(type(model)):
        def forward(self, *args, **kwargs):
            return super().forward(*args, **kwargs)

    traits, model.__class__ = read_traits(model), Subclass
    assert verify_packing(model).packed and read_traits(model).token_types == traits.token_types


class AsksForAWeight(transformers.LlamaForCausalLM):
    def forward(self, *args, **kwargs):
        output = super().forward(*args, **kwargs)
        if "labels" in kwargs and kwargs.get("penalty"):
            output.loss = output.loss + kwargs["penalty"] * output.logits.square().mean()
        return output


class SharpensForItsLoss(transformers.LlamaForCausalLM):
    def forward(self, input_ids=None, labels=None, **kwargs):
        logits = super().forward(input_ids, **kwargs).logits * (1 if labels is None else 2)
        return CausalLMOutput(None if labels is None else shifted(logits, labels), logits)


@pytest.mark.parametrize("kind", [AsksForAWeight, SharpensForItsLoss])
def test_a_forward_that_depends_on_its_arguments_keeps_its_loss(kind):
    assert verify_packing(kind(tiny.config(num_hidden_layers=1))).strategy.own_loss


def test_an_encoder_decoder_that_shifts_its_labels_itself_packs():
    class Shifting(transformers.T5ForConditionalGeneration):
        def forward(self, input_ids=None, decoder_input_ids=None, labels=None, **kwargs):
            if decoder_input_ids is None:
                decoder_input_ids = F.pad(labels[:, :-1], (1, 0), value=tiny.PAD).clamp(min=0)
            return super().forward(input_ids, decoder_input_ids=decoder_input_ids, labels=labels, **kwargs)

    assert verify_packing(Shifting(tiny.config("t5"))).packed


def test_labels_that_arrive_in_kwargs_are_followed():
    class Doubled(transformers.LlamaForCausalLM):
        def forward(self, input_ids=None, attention_mask=None, **kwargs):
            output = super().forward(input_ids, attention_mask, **kwargs)
            if output.loss is not None:
                output.loss = 2 * output.loss
            return output

    assert_trains_on_its_own_loss(Doubled(tiny.config()), tiny.examples())


class RemoteForCausalLM(transformers.LlamaForCausalLM):
    """As code on the Hub has it."""

    def forward(self, input_ids=None, attention_mask=None, position_ids=None, labels=None, return_dict=None, **kwargs):
        return_dict = return_dict if return_dict is not None else self.config.return_dict
        outputs = self.model(input_ids=input_ids, attention_mask=attention_mask, position_ids=position_ids, **kwargs)
        logits = self.lm_head(outputs[0]).float()
        loss = None
        if labels is not None:
            shift_logits = logits[..., :-1, :].contiguous().view(-1, self.config.vocab_size)
            shift_labels = labels[..., 1:].contiguous().view(-1).to(shift_logits.device)
            loss = nn.CrossEntropyLoss()(shift_logits, shift_labels)
        if not return_dict:
            output = (logits, *outputs[1:])
            return (loss, *output) if loss is not None else output
        return CausalLMOutput(loss=loss, logits=logits)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_usual_loss_written_out_packs(dtype):
    report = verify_packing(tiny.with_lora(RemoteForCausalLM(tiny.config()).to(dtype)))
    assert report.packed and report.strategy.split_head and report.reason is None
