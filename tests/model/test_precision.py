"""Half precision: a reference to trust, a tolerance that fits the arithmetic, and gradients that fit fp16."""

import copy
from types import SimpleNamespace

import pytest
import reference
import tiny
import torch

from hf_pack import DataCollatorForPacking, verify_packing
from hf_pack.model import running
from hf_pack.model.inputs import Layout
from hf_pack.model.verification import baseline
from model.test_verification import lose_the_window


def with_large_scores(bias, dtype, attention="sdpa"):
    """As in Qwen2 and Pythia, q.k has a large part in common, on a dimension that the rotation hardly turns."""
    model = tiny.model("qwen2", attention=attention, hidden_size=128, num_attention_heads=2, rope_theta=1e6)
    for layer in model.model.layers:
        for projection in (layer.self_attn.q_proj, layer.self_attn.k_proj):
            projection.bias.data.view(2, -1)[:, -1] = bias
    return model.to(dtype)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize(("bias", "dtype"), [(100, torch.bfloat16), (300, torch.float16)], ids=["rounds", "overflows"])
def test_scores_that_eager_attention_cannot_hold_are_no_obstacle(bias, dtype, attention):
    examples = tiny.examples()
    truth = reference.all_logits(with_large_scores(bias, dtype, "sdpa"), examples).float()
    eager = reference.all_logits(with_large_scores(bias, dtype, "eager"), examples)
    assert not (eager - truth).norm() < 0.1 * truth.norm()
    report = verify_packing(model := with_large_scores(bias, dtype, attention))
    assert report.exact and report.strategy.layout is Layout.FLAT and report.reason is None and report.tolerance < 0.3
    assert (model(**DataCollatorForPacking(model=model)(examples)).logits - truth).norm() < 0.05 * truth.norm()


@pytest.mark.parametrize(("family", "value"), [("llama", "nan"), ("llama", "inf"), ("llama", "-inf"), ("bloom", "nan")])
def test_outputs_that_are_not_finite_never_match(family, value):
    model = tiny.model(family)
    model.lm_head.register_forward_hook(lambda *call: torch.full_like(call[2], float(value)))
    report = verify_packing(model)
    assert not report.exact and "not finite" in str(report) and "matches" not in str(report)


def test_a_model_that_overflows_in_fp16_is_refused_with_a_fix_that_works():
    model = tiny.model()
    model.model.layers[0].mlp.down_proj.weight.data *= 1e5
    with pytest.raises(ValueError, match="in float16 its outputs are not finite.*Use bf16"):
        reference.trainer(copy.deepcopy(model).half(), tiny.examples()).train()
    assert reference.trainer(model.bfloat16(), tiny.examples()).train().training_loss < 10


@pytest.mark.parametrize(("lowest", "dtype"), [("-inf", torch.float32), ("min", torch.float16)])
def test_tokens_that_a_head_forbids_do_not_hide_a_fault(lowest, dtype, monkeypatch):
    def forbidding(model):
        value = float("-inf") if lowest == "-inf" else torch.finfo(dtype).min
        model.lm_head.register_forward_hook(lambda *call: call[2].index_fill(-1, torch.tensor([tiny.PAD]), value))
        return model.to(dtype)

    assert verify_packing(forbidding(tiny.model("mistral"))).strategy.layout is Layout.FLAT
    assert verify_packing(forbidding(lose_the_window(monkeypatch))).strategy.layout is not Layout.FLAT


def test_a_pack_that_is_not_finite_does_not_match(monkeypatch):
    monkeypatch.setattr(running, "_joined", lambda parts: parts[0] * float("nan"))
    assert verify_packing(tiny.model().bfloat16()).strategy.layout is Layout.PADDED


def test_no_noise_makes_the_check_unable_to_fail(monkeypatch):
    model = lose_the_window(monkeypatch)
    for layer in model.model.layers:
        layer.self_attn.q_proj.weight.data *= 100  # one rounding now moves attention to another token
    report = verify_packing(model.bfloat16())
    assert report.exact and report.tolerance <= 0.5 and report.strategy.layout is not Layout.FLAT


def test_the_tolerance_follows_the_arithmetic_and_not_the_weights():
    unused, casting = tiny.model(), tiny.model()
    unused.spare = torch.nn.Linear(2, 2, dtype=torch.bfloat16)
    assert verify_packing(unused).tolerance == 1e-4
    for layer in (module for module in casting.modules() if isinstance(module, torch.nn.Linear)):
        layer.forward = lambda x, weight=layer.weight: (x.bfloat16() @ weight.bfloat16().t()).float()
    report = verify_packing(casting)
    assert report.packed and report.reason is None and report.tolerance > 0.01


def test_tf32_counts_as_the_arithmetic_that_it_is(monkeypatch):
    assert baseline.single_precision_on("cuda") is torch.float32
    monkeypatch.setattr(torch.backends.cuda, "matmul", SimpleNamespace(fp32_precision="tf32"))
    assert (
        baseline.single_precision_on("cuda") is torch.float16 and baseline.single_precision_on("cpu") is torch.float32
    )


@pytest.mark.parametrize("autocast", [True, False])
@pytest.mark.parametrize("scale", [1.0, 1024.0])
def test_a_trained_head_gets_the_stock_gradient_in_fp16(scale, autocast):
    """Most tags are alike and the states have a large feature, so the sum over the tokens would pass 65,504."""
    model = tiny.model("roberta", "token", num_labels=9, num_hidden_layers=1)
    model.roberta.encoder.layer[0].output.LayerNorm.bias.data[0] = 50
    model.classifier.weight.data[:, 0] = 0
    examples = [row | {"labels": [0] * 84 + [1, 2, 3, 4] * 4} for row in tiny.examples([100] * 30)]
    wanted = reference.gradients(model, reference.mean_loss(model, examples, "token"))["classifier.weight"]
    assert wanted.abs().max() * 3000 > 65_504
    batch = DataCollatorForPacking(model=model.train() if autocast else model.half().train())(examples)
    with torch.autocast("cpu", torch.float16, autocast):
        loss = model(**batch).loss
    got = reference.gradients(model, loss * scale)["classifier.weight"].float() / scale
    assert (got - wanted).norm() < 0.01 * wanted.norm()


@pytest.mark.parametrize("lora", [False, True])
def test_fp16_in_chunks_follows_fp32(lora):
    model, examples = tiny.with_lora(tiny.model()) if lora else tiny.model(tie_word_embeddings=True), tiny.examples()
    wanted = reference.gradients(model, reference.mean_loss(model, examples))
    with torch.autocast("cpu", torch.float16):
        loss = model(**DataCollatorForPacking(model=model, logits_chunk_tokens=5)(examples)).loss
    for name, got in reference.gradients(model, loss * 256).items():
        assert (got / 256 - wanted[name]).norm() < 0.02 * wanted[name].norm(), name
