"""The fused layers are used where they apply, give what the stock ones give, and fall back for anything unusual."""

import copy
from functools import partial, wraps
from itertools import product

import pytest
import reference
import tiny
import torch
from model.test_exactness import assert_packs_exactly
from peft.tuners.lora import Linear as LoraLinear
from reference import assert_equal
from transformers.models.llama import modeling_llama as llama

from hf_pack import DataCollatorForPacking, fused, verify_packing
from hf_pack.core.patches import patched
from hf_pack.model import fusing

EVERY_KERNEL = {"_Projection", "_Gated", "_RMSNorm"}
one_layer = partial(tiny.model, num_hidden_layers=1)


def with_uneven_norms(model):
    """A weight of ones would hide a mistake in where it is applied."""
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "norm" in name:
                parameter.add_(torch.linspace(-0.5, 0.5, parameter.numel()).view_as(parameter))
    return model


def packed_loss(model):
    return model.train()(**DataCollatorForPacking(model=model)(tiny.examples())).loss


def kernels_in(loss, kernels=EVERY_KERNEL):
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return {node.name().removesuffix("Backward").removesuffix("MLP") for node in seen} & kernels


@pytest.mark.parametrize(
    ("family", "wanted"),
    [
        ("llama", EVERY_KERNEL),
        ("qwen3", EVERY_KERNEL),
        ("mistral", EVERY_KERNEL),
        ("gemma2", EVERY_KERNEL - {"_RMSNorm"}),  # its norm scales by 1 + weight
        ("cohere", {"_Projection", "_Gated"}),
        ("opt", {"_Projection"}),
    ],
)
def test_a_layer_is_fused_only_if_its_code_is_the_known_one(family, wanted):
    model = tiny.with_lora(with_uneven_norms(tiny.model(family)))
    assert kernels_in(packed_loss(copy.deepcopy(model))) == wanted
    assert_packs_exactly(model, tiny.examples())


@pytest.mark.parametrize(("family", "head"), [("gpt2", "causal"), ("esm", "masked")])
def test_a_gelu_that_is_spelled_out_takes_one_operator(family, head):
    model, examples = one_layer(family, head), tiny.examples(head=head)
    packed = copy.deepcopy(model).train()
    loss = packed(**DataCollatorForPacking(model=packed)(examples)).loss
    assert kernels_in(loss, {"GeluBackward0"}) > kernels_in(
        reference.mean_loss(model, examples, head), {"GeluBackward0"}
    )
    assert_packs_exactly(model, examples, head)


@pytest.mark.parametrize(
    ("activation", "lora"),
    [
        *(("silu", {"target_modules": [name]}) for name in ("down_proj", "up_proj")),
        *product(["silu", "gelu_pytorch_tanh", "relu"], [None, {"bias": "all"}]),
        ("silu", {"use_dora": True}),
    ],
    ids=str,
)
def test_every_mix_of_trained_and_frozen_tensors_gets_its_gradients(activation, lora):
    model = with_uneven_norms(one_layer(hidden_act=activation, mlp_bias=True, attention_bias=True))
    assert_packs_exactly(model if lora is None else tiny.with_lora(model, **lora), tiny.examples())


@pytest.mark.parametrize("avx512", [False, True])
def test_either_matmul_library_is_exact(avx512, monkeypatch):
    monkeypatch.setattr(fused, "MIN_WORK", 0)
    monkeypatch.setattr(fused, "has_onednn_gain", torch.backends.mkldnn.is_available)
    monkeypatch.setattr(fused, "has_avx512", lambda: avx512)
    assert_packs_exactly(tiny.with_lora(tiny.model("qwen2")), tiny.examples(), logits_chunk_tokens=7)
    assert_packs_exactly(tiny.model("bert", "masked"), tiny.examples(head="masked"), "masked", logits_chunk_tokens=7)


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize(
    ("dtype", "autocast"), [(torch.float32, True), (torch.bfloat16, True), (torch.bfloat16, False)]
)
def test_half_precision_gradients_are_as_close_to_fp32_as_the_stock_ones(dtype, autocast, lora):
    def build(dtype):
        model = with_uneven_norms(one_layer()).bfloat16().to(dtype)
        return tiny.with_lora(model) if lora else model

    def gradient(model, loss_of, mixed):
        with torch.autocast("cpu", torch.bfloat16, mixed):
            loss = loss_of(model)
        return torch.cat([grad.float().flatten() for grad in reference.gradients(model, loss).values()])

    def alone(model):
        return reference.mean_loss(model, tiny.examples())

    exact = gradient(build(dtype).float(), alone, False)
    stock, ours = (gradient(build(dtype), loss_of, autocast) for loss_of in (alone, packed_loss))
    assert 0 < (ours - exact).norm() < 1.5 * (stock - exact).norm()


@pytest.mark.parametrize("part", ["act_fn", "down_proj", "down_proj.base_layer", "up_proj.lora_B.default"])
@pytest.mark.parametrize("way", ["hook", "forward"])
def test_what_a_user_attached_to_a_layer_still_runs(part, way):
    def build():
        model = tiny.with_lora(one_layer())
        module = model.get_submodule(f"base_model.model.model.layers.0.mlp.{part}")
        if way == "hook":  # only in training, where verification would not notice its absence
            module.register_forward_hook(lambda layer, _, output: output * (1 + layer.training))
        else:
            module.forward = lambda x, stock=module.forward: stock(x) * (1 + module.training)
        return model.train()

    loss = packed_loss(build())
    assert_equal(loss, reference.mean_loss(build(), tiny.examples()))
    assert not torch.isclose(loss, reference.mean_loss(tiny.with_lora(one_layer()), tiny.examples()))


@pytest.mark.parametrize("kind", [llama.LlamaMLP, llama.LlamaRMSNorm, LoraLinear, torch.nn.Linear])
def test_a_class_that_a_library_patched_keeps_its_patch(kind, monkeypatch):
    stock = kind.forward
    monkeypatch.setattr(kind, "forward", wraps(stock)(lambda self, x: stock(self, x) * (1 + self.training)))
    assert_packs_exactly(tiny.with_lora(one_layer()).train(), tiny.examples())


def test_a_model_that_checkpoints_an_mlp_by_itself_still_trains():
    class Recomputed(torch.nn.Module):
        def __init__(self, mlp):
            super().__init__()
            self.mlp = mlp

        def forward(self, x):
            return torch.utils.checkpoint.checkpoint(self.mlp, x, use_reentrant=False)

    layer = (model := tiny.model()).model.layers[0]
    layer.mlp = Recomputed(layer.mlp)
    assert_packs_exactly(model, tiny.examples())


@pytest.mark.parametrize("lora", [False, True])
def test_an_expert_that_gets_no_token_returns_no_rows(lora):
    model = tiny.with_lora(tiny.model()) if lora else tiny.model()
    mlp = next(module for module in model.modules() if isinstance(module, llama.LlamaMLP))
    with patched(patch for module in mlp.modules() for patch in fusing.fused_forms(module)):
        output = mlp(torch.zeros(0, mlp.hidden_size))
    assert output.shape == (0, mlp.hidden_size) and "_Gated" in kernels_in(output)
    assert not any(gradient.any() for gradient in reference.gradients(mlp, output.sum()).values())


def test_the_norm_that_a_gpu_gets_is_exact(monkeypatch):
    monkeypatch.setattr(fused, "FUSED_BY_PYTORCH", ("cpu",))
    model = with_uneven_norms(tiny.model())
    assert "_RMSNorm" not in kernels_in(packed_loss(copy.deepcopy(model)))
    assert verify_packing(model).strategy.fused
    assert_packs_exactly(model, tiny.examples())


@pytest.mark.parametrize("function", [fused._Gated, fused._GatedMLP, fused._RMSNorm, fused._Projection])
def test_a_wrong_gradient_is_caught_at_start_up(function, monkeypatch):
    right = function.backward
    monkeypatch.setattr(function, "backward", lambda ctx, *grads: right(ctx, *(1.2 * grad for grad in grads)))
    report = verify_packing(tiny.model() if function is fused._Gated else tiny.with_lora(tiny.model()))
    assert report.packed and not report.strategy.fused and "fusing its layers changed the gradient" in report.reason


def test_the_check_of_gradients_passes_in_any_mode():
    model = tiny.model()
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        report = verify_packing(model)
    assert report.strategy.fused and report.untested is None


def test_no_global_of_the_models_library_is_replaced():
    before, model, seen = dict(vars(llama)), tiny.with_lora(tiny.model()), []
    model.get_base_model().model.layers[0].self_attn.register_forward_hook(lambda *_: seen.append(dict(vars(llama))))
    packed_loss(model)
    assert seen and all(now == before for now in seen)


def test_a_wrong_kernel_is_caught_and_the_model_is_packed_without_any(monkeypatch):
    monkeypatch.setattr(fusing, "rms_norm", lambda x, weight, eps: x * weight)
    report = verify_packing(model := tiny.with_lora(tiny.model()))
    assert report.exact and report.packed and report.strategy.sharing and "fusing its layers changed" in report.reason
    assert kernels_in(packed_loss(copy.deepcopy(model))) == set()
    assert_packs_exactly(model, tiny.examples())


def kept_for_backward(model, loss_of):
    """Bytes of activations."""
    storages = {}
    loss_of(model)

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss = loss_of(model)
    weights = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
    assert loss.requires_grad
    return sum(size for address, size in storages.items() if address not in weights)


def test_fused_layers_keep_less_for_backward(monkeypatch):
    kept = kept_for_backward(tiny.with_lora(tiny.model(intermediate_size=128)), packed_loss)
    monkeypatch.setattr(fusing, "ACTIVATIONS", {})
    assert kept < 0.8 * kept_for_backward(tiny.with_lora(tiny.model(intermediate_size=128)), packed_loss)


ONE = tiny.examples([60])  # so that a seed gives the pack and the stock model the same dropout masks


def seeded(packed, autocast=False):
    def loss_of(model):
        batch = DataCollatorForPacking(model=model)(ONE)
        torch.manual_seed(3)
        with torch.autocast("cpu", torch.bfloat16, autocast):
            return model(**batch).loss if packed else reference.mean_loss(model, ONE)

    return loss_of


def adapted(quantised, dropout, dtype=torch.float32, compute=None, lora=None, **settings):
    settings |= {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 1}
    base = tiny.quantised("cpu", dtype, compute, **settings) if quantised else tiny.model(attention="sdpa", **settings)
    return tiny.with_lora(base if quantised else base.to(dtype), lora_dropout=dropout, **lora or {}).train()


@pytest.mark.parametrize(
    ("quantised", "dropout", "checkpointing"),
    [
        (True, 0.0, None),
        (True, 0.2, {"use_reentrant": False}),
        (True, 0.2, {"use_reentrant": True}),
        (False, 0.2, None),
        (False, 0.2, {"use_reentrant": False}),
    ],
    ids=str,
)
def test_qlora_and_adapter_dropout_are_fused_and_give_pefts_gradients(quantised, dropout, checkpointing):
    model = adapted(quantised, dropout)
    assert kernels_in(seeded(True)(model)) == EVERY_KERNEL
    assert kept_for_backward(model, seeded(True)) < 0.75 * kept_for_backward(model, seeded(False))
    if checkpointing:
        model.gradient_checkpointing_enable(checkpointing)
    assert_equal(*(reference.gradients(model, seeded(packed)(model)) for packed in (True, False)))


@pytest.mark.parametrize("targets", ["all-linear", ["down_proj"], ["gate_proj", "q_proj"]], ids=str)
def test_quantised_layers_with_a_bias_or_without_an_adapter(targets):
    model = adapted(True, 0.0, lora={"target_modules": targets}, mlp_bias=True, attention_bias=True)
    loss, wanted = packed_loss(model), reference.mean_loss(model, tiny.examples())
    assert_equal(reference.gradients(model, loss), reference.gradients(model, wanted))


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(
    ("quantised", "dtype", "compute"),
    [
        (False, torch.bfloat16, None),
        (True, torch.bfloat16, None),
        (True, torch.bfloat16, torch.float32),
        (True, torch.float32, torch.bfloat16),  # as after prepare_model_for_kbit_training
    ],
    ids=str,
)
def test_fused_adapters_in_half_precision_err_no_more_than_pefts(quantised, dtype, compute, autocast):
    def gradient(model, loss_of):
        return torch.cat([grad.float().flatten() for grad in reference.gradients(model, loss_of(model)).values()])

    model, exact = adapted(quantised, 0.2, dtype, compute), adapted(quantised, 0.2, dtype, torch.float32).float()
    truth = gradient(exact, seeded(False))
    ours, stock = (gradient(model, seeded(packed, autocast)) for packed in (True, False))
    assert "_Projection" in kernels_in(seeded(True, autocast)(model))
    assert (ours - truth).norm() < 1.5 * (stock - truth).norm() < 0.2 * truth.norm()


@pytest.mark.parametrize("way", ["eval", "rate", "module"])
def test_adapter_dropout_that_is_switched_off_stays_off(way):
    model = adapted(False, 0.5)
    for dropout in (module for module in model.modules() if isinstance(module, torch.nn.Dropout)):
        {"eval": model.eval, "rate": partial(setattr, dropout, "p", 0.0), "module": dropout.eval}[way]()
    assert_equal(seeded(True)(model), seeded(False)(adapted(False, 0.0)))


def test_a_fused_layers_output_can_be_edited_in_place():
    model = tiny.with_lora(tiny.model("olmo", clip_qkv=0.5, attention_bias=True))
    assert_packs_exactly(model, tiny.examples())
    assert verify_packing(model).strategy.fused
