"""The CUDA path as far as a CPU can check it: shapes, the kernel's arguments, and the absence of synchronisation."""

import contextlib
from unittest import mock

import pytest
import tiny
import torch
import torch.nn.functional as F
from test_exactness import assert_packs_exactly, with_prefixes

from hf_pack import DataCollatorForPacking, verify_packing
from hf_pack.evaluation import offload
from hf_pack.modeling import varlen
from hf_pack.modeling.call import Strategy
from hf_pack.modeling.forward import Request
from hf_pack.modeling.prepare import runtime_of

MODELS = [("mistral", "causal"), ("modernbert", "masked"), ("esm", "masked"), ("bert", "sequence"), ("bart", "seq2seq")]


def documented_kernel(
    query, key, value, query_bounds, key_bounds, max_q, max_k, *, scale, window_size, enable_gqa=False
):
    """What `varlen_attn` is documented to compute: inclusive windows, with queries aligned to the last keys."""
    assert query_bounds.dtype == key_bounds.dtype == torch.int32 and (enable_gqa or query.shape[1] == key.shape[1])
    queries, keys = query_bounds.diff().tolist(), key_bounds.diff().tolist()
    assert (max_q, max_k) == (max(queries), max(keys))
    left, right = (side if side >= 0 else 10**6 for side in window_size)
    outputs = []
    for q, k, v in zip(query.split(queries), key.split(keys), value.split(keys), strict=True):
        distance = (torch.arange(len(q)) + len(k) - len(q))[:, None] - torch.arange(len(k))
        heads = [tensor.transpose(0, 1) for tensor in (q, k, v)]
        mask = (distance <= left) & (distance >= -right)
        outputs.append(F.scaled_dot_product_attention(*heads, mask, scale=scale, enable_gqa=True).transpose(0, 1))
    return torch.cat(outputs)


@pytest.mark.parametrize("native_gqa", [False, True])
@pytest.mark.parametrize(("family", "head"), MODELS)
def test_the_kernel_is_given_arguments_that_make_it_exact(family, head, native_gqa, monkeypatch):
    replacements = {
        "varlen_attn": documented_kernel,
        "NATIVE_GQA": native_gqa,
        "runs_on": lambda _: True,
        "supports": lambda *_: True,
        "check_backward": lambda _: None,
    }
    for name, replacement in replacements.items():
        monkeypatch.setattr(varlen, name, replacement)
    model = tiny.model(family, head)
    assert_packs_exactly(
        model, with_prefixes() if head == "causal" else tiny.examples(head=head), head, share_prefixes=True
    )
    report = verify_packing(model)
    assert report.kernel == "varlen attention" and report.strategy.sharing is (head == "causal")


@pytest.mark.parametrize("dropout", [0.0, 0.1])
@pytest.mark.parametrize(("family", "head"), [*MODELS, ("gemma2", "causal"), ("t5", "seq2seq")])
def test_a_pass_never_reads_a_value_back_from_the_device(family, head, dropout):
    """A meta tensor has no values, so `.item()`, `nonzero` or a copy to the host would raise."""
    rate = (
        "attention_probs_dropout_prob"
        if family in ("bert", "esm")
        else "dropout_rate"
        if family == "t5"
        else "attention_dropout"
    )
    model = tiny.with_lora(tiny.model(family, head, **{rate: dropout})).to("meta", torch.bfloat16).train()
    batch = DataCollatorForPacking(model=model, share_prefixes=True)(
        with_prefixes() if head == "causal" else tiny.examples(head=head)
    )
    runtime_of(model.get_base_model()).assume(Strategy(varlen=True, sharing=True, shortcuts=True))
    with torch.profiler.profile() as profile:
        model(**{name: value.to("meta") for name, value in batch.items()}, pack_request=Request()).loss.backward()
    operators = " ".join(event.key for event in profile.key_averages())
    fused = "_flash_attention_backward" if dropout else "_varlen_attn_backward"
    assert (fused in operators) is (family != "gemma2")  # softcap takes the portable path
    assert any(parameter.grad is not None for parameter in model.parameters())


def test_offloading_alternates_between_two_buffers(monkeypatch):
    buffers = []
    monkeypatch.setattr(offload, "_pinned", lambda size: buffers.append(size) or torch.empty(size, dtype=torch.uint8))
    for name, replacement in (
        ("Stream", mock.Mock()),
        ("current_stream", mock.Mock()),
        ("stream", contextlib.nullcontext),
    ):
        monkeypatch.setattr(torch.cuda, name, replacement)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda *_: None)
    source, destination, offloader = torch.randn(18, 5), torch.zeros(18, 5), offload.Offloader()
    for chunk, place in zip(source.split(4), destination.split(4), strict=True):
        offloader._stage(chunk, place)
    assert not destination[12:].any()  # the last two copies are still under way
    offloader.wait()
    assert torch.equal(destination, source) and buffers == [80, 80]
