"""Verification catches what would train wrongly, stays quiet on what would not, and the fallback is exact."""

import copy
from functools import partial

import peft
import pytest
import reference
import tiny
import torch
import torch.nn.functional as F
from reference import assert_equal
from torch import nn
from transformers import BertForPreTraining
from transformers.modeling_outputs import CausalLMOutput

from hf_pack import DataCollatorForPacking, verify_packing
from hf_pack.attention import segments, varlen
from hf_pack.model import families, inspection
from hf_pack.model.inputs import Layout


def lose_the_window(monkeypatch):
    monkeypatch.setattr(segments.Pattern, "band", lambda self, length: segments.CAUSAL)
    return tiny.model("mistral", sliding_window=4096)  # far beyond the probe's own length


def lose_the_offset(monkeypatch):
    monkeypatch.setattr(inspection, "position_pad_id", lambda model: None)
    return tiny.model("xlm-roberta", "masked")


def lose_the_scaling(monkeypatch):
    monkeypatch.setattr(families, "quirks", lambda *_: [])
    return tiny.model("esm", "masked")


def lose_the_convolution(monkeypatch):
    monkeypatch.setattr(families, "is_mixer", lambda kind: False)
    return tiny.model("lfm2")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("sabotage", [lose_the_window, lose_the_offset, lose_the_scaling, lose_the_convolution])
def test_a_broken_fast_path_is_caught(sabotage, dtype, monkeypatch):
    report = verify_packing(sabotage(monkeypatch).to(dtype))
    assert report.exact and report.strategy.layout is not Layout.FLAT


@pytest.mark.parametrize(
    ("family", "head", "dtype"),
    [
        ("llama", "causal", torch.bfloat16),
        ("llama", "causal", torch.float16),
        ("gemma2", "causal", torch.bfloat16),
        ("mixtral", "causal", torch.bfloat16),
        ("esm", "masked", torch.float16),
        ("bert", "sequence", torch.bfloat16),
        ("t5", "seq2seq", torch.float16),
    ],
)
def test_half_precision_raises_no_alarm(family, head, dtype):
    report = verify_packing(tiny.model(family, head).to(dtype))
    assert report.exact and report.strategy.layout is Layout.FLAT and report.reason is None


def test_a_model_that_is_exact_to_the_least_tolerance_is_run_few_times():
    model, calls = tiny.with_lora(tiny.model()), []
    reference.watch_ids(model, calls.append)
    strategy = verify_packing(model).strategy
    assert strategy.fused and strategy.sharing and strategy.thins and strategy.tiles
    assert len(calls) == 12  # alone: 4, its loss 1, its gradient 2; packed: plain, best, gradient, thinned, tiled


def test_a_model_that_magnifies_rounding_gets_a_wider_tolerance():
    model = tiny.model()
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: (output * 1e4).sin())
    report = verify_packing(model)
    assert report.exact and report.strategy.layout is Layout.FLAT and 1e-4 < report.error < report.tolerance


def test_verification_leaves_no_trace():
    model = tiny.model("bert", "sequence", hidden_dropout_prob=0.1).train()
    state, config = torch.get_rng_state(), model.config.to_dict()
    verify_packing(model)
    assert torch.equal(state, torch.get_rng_state()) and config == model.config.to_dict()
    assert all(module.training and "forward" not in vars(module) for module in model.modules())
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_kernel_that_fails_gives_way_to_the_portable_one(monkeypatch):
    monkeypatch.setattr(varlen, "runs_on", lambda device: True)  # on a CPU, the real kernel raises
    report = verify_packing(tiny.model().bfloat16())
    assert report.packed and report.kernel == "SDPA per example" and "the varlen kernel raised" in report.reason


class Recurrent(nn.Module):
    """Unknown to transformers, and deaf to position ids."""

    def __init__(self, bidirectional=False):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head = nn.Embedding(tiny.VOCAB, 8), nn.Linear(8 * (1 + bidirectional), tiny.VOCAB)
        self.rnn = nn.GRU(8, 8, batch_first=True, bidirectional=bidirectional)

    def forward(self, input_ids, labels=None, **kwargs):
        logits = self.head(self.rnn(self.embed(input_ids))[0])
        if labels is None:
            return CausalLMOutput(logits=logits)
        scores, targets = (logits, labels) if self.rnn.bidirectional else (logits[:, :-1], labels[:, 1:])
        return CausalLMOutput(loss=F.cross_entropy(scores.flatten(0, 1), targets.flatten()), logits=logits)


@pytest.mark.parametrize(
    ("build", "head", "layout"),
    [
        (Recurrent, "causal", Layout.PADDED),
        (lambda: Recurrent(bidirectional=True), "masked", Layout.SINGLE),  # padding would reach its tokens
        (lambda: tiny.model("fnet", "masked"), "masked", Layout.SINGLE),
        (lambda: tiny.model("bart", "sequence"), "sequence", Layout.PADDED),
    ],
)
def test_the_fallback_gives_the_same_update_and_metrics(build, head, layout, capsys):
    model, examples = build(), tiny.examples((3, 25, 8, 2, 10, 30, 12), head)
    for example in examples if head == "sequence" else ():
        example["input_ids"][-1] = tiny.EOS
    stock, trainer = (
        copy.deepcopy(model),
        reference.trainer(model, examples, **reference.in_order(2, gradient_accumulation_steps=2)),
    )
    trainer.train()
    reference.descend(stock, reference.chunks(examples, 4), head)
    assert_equal(reference.weights(model), reference.weights(stock))
    assert trainer.evaluate(examples)["eval_loss"] == pytest.approx(
        reference.mean_loss(stock, examples, head).item(), rel=1e-4
    )
    assert capsys.readouterr().out.count("padded fallback") == 1
    assert verify_packing(model).strategy.layout is layout


def test_a_stock_trainer_is_told_of_the_fallback():
    model, examples = Recurrent(), tiny.examples()
    with pytest.warns(UserWarning, match="Recurrent runs as padded fallback"):
        logits = model(**DataCollatorForPacking(model=model)(examples)).logits
    assert_equal(logits, reference.all_logits(model, examples))


def test_heads_that_cannot_be_packed_are_refused():
    with pytest.raises(ValueError, match="BertForPreTraining has a head that only enable_packing"):
        DataCollatorForPacking(model=BertForPreTraining(tiny.config("bert")))
    with pytest.raises(ValueError, match="has no head"):
        DataCollatorForPacking(model=tiny.model("bert", "base"))


def with_own_checkpointing(family, reentrant):
    """As older code on the Hub has it: the model calls `checkpoint` itself, here where its forward does not show it."""

    class Recomputed(nn.Module):
        def __init__(self, layer):
            super().__init__()
            self.layer = layer

        def forward(self, hidden, *args, **kwargs):
            return (
                self.again(partial(self.layer, **kwargs), hidden, *args)
                if self.training
                else self.layer(hidden, *args, **kwargs)
            )

        def again(self, *call):
            return torch.utils.checkpoint.checkpoint(*call, use_reentrant=reentrant)

    model = tiny.model(family, use_cache=False)
    layers = model.transformer.h if family == "bloom" else model.model.layers
    for number, layer in enumerate(layers):
        layers[number] = Recomputed(layer)
    return model.train()


@pytest.mark.parametrize(("family", "reentrant"), [("llama", False), ("llama", True), ("bloom", False)])
def test_a_model_that_checkpoints_its_layers_by_itself_gets_the_right_gradients(family, reentrant):
    model, examples = with_own_checkpointing(family, reentrant), tiny.examples()
    with pytest.warns(UserWarning, match="padded fallback"):
        loss = model(**DataCollatorForPacking(model=model)(examples)).loss
    assert_equal(reference.gradients(model, loss), reference.gradients(model, reference.mean_loss(model, examples)))


def test_a_model_that_mixes_examples_only_in_training_is_caught():
    model = tiny.model()
    model.model.norm.register_forward_hook(
        lambda norm, _, output: output - norm.training * output.mean(1, keepdim=True)
    )
    assert verify_packing(model).strategy.layout is Layout.SINGLE


@pytest.mark.parametrize("token", [tiny.BOS, tiny.EOS, tiny.PAD])
def test_a_model_that_mixes_examples_only_at_a_special_token_is_caught(token):
    model = tiny.model()
    model.model.embed_tokens.register_forward_hook(
        lambda _, ids, output: output + (ids[0] == token).cumsum(1)[..., None]
    )
    assert not verify_packing(model).packed


@pytest.mark.parametrize("late", [False, True])
def test_an_adapter_that_mixes_tokens_but_starts_at_zero_is_not_packed(late):
    model, examples = tiny.model(), tiny.examples()
    collator = DataCollatorForPacking(model=model)
    if late:
        model(**collator(examples))
    model = peft.get_peft_model(model, peft.LilyConfig(r=4, target_modules=["q_proj", "v_proj"]))
    before = reference.weights(model)
    model(**collator(examples))
    assert_equal(reference.weights(model), before, 0)
    for parameter in filter(lambda parameter: parameter.requires_grad, model.parameters()):
        parameter.data.normal_(std=0.3)
    assert_equal(model(**collator(examples)).logits, reference.all_logits(model, examples))


def test_the_report_says_what_was_compared():
    model = tiny.with_lora(tiny.model(attention_dropout=0.5), init_lora_weights=True, lora_dropout=0.5)
    report = verify_packing(model)
    assert report.untested is None and report.strategy.fused
    assert "compared outputs, loss and gradient in training mode, zero weights moved off zero" in str(report)
    model.get_base_model().model.norm.register_forward_hook(
        lambda norm, _, output: F.dropout(output, 0.5, norm.training)
    )
    report = verify_packing(model)
    assert report.packed and "NOT TESTED: the gradient" in str(report) and "loss and gradient" not in str(report)


def test_the_report_says_what_was_not_tested():
    def objects(module, inputs):
        assert model.config.sliding_window == 4096

    model = tiny.model("mistral", sliding_window=4096)
    assert verify_packing(model).untested is None
    model.model.norm.register_forward_pre_hook(objects)
    assert "NOT TESTED: examples longer than its sliding_window" in str(verify_packing(model))
    alone = str(verify_packing(tiny.model("nystromformer", "masked")))
    assert "nothing compared" in alone and "matches" not in alone
