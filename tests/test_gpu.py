"""On a real card. With HF_PACK_TEST_DEVICE=cpu, those that can are rehearsed on the CPU."""

import copy
import os

import numpy as np
import pytest
import reference
import tiny
import torch
from reference import assert_equal
from test_exactness import with_prefixes

from hf_pack import DataCollatorForPacking, verify_packing
from hf_pack.modeling import portable, varlen
from hf_pack.modeling.forward import Request
from hf_pack.modeling.segments import Segments
from hf_pack.planning.sharing import find_sharing

DEVICE = torch.device(os.environ.get("HF_PACK_TEST_DEVICE", "cuda"))
ON_CPU = DEVICE.type == "cpu"
pytestmark = [] if ON_CPU else [pytest.mark.gpu]
needs_cuda = pytest.mark.gpu


@needs_cuda
@pytest.mark.parametrize("band", [(-1, 0), (3, 0), (-1, -1), (2, 2)])
@pytest.mark.parametrize("shared", [False, True])
def test_the_kernel_equals_the_portable_path(band, shared):
    texts = [np.array(own["input_ids"]) for own in with_prefixes()]
    sharing, lengths = find_sharing(texts), [len(text) for text in texts]
    segments = Segments(sharing.queries, lengths, sharing.source) if shared else Segments(lengths)
    torch.manual_seed(0)
    inputs = [torch.randn(segments.queries.sum(), heads, 64, device=DEVICE).half() for heads in (8, 2, 2)]
    results = []
    for attend, dtype in ((varlen.attend, torch.float16), (portable.attend, torch.float32)):
        tensors = [tensor.to(dtype).detach().requires_grad_() for tensor in inputs]
        output = attend(*tensors, segments, portable.Scoring(0.1, band))
        results.append([own.float() for own in (output, *torch.autograd.grad(output.square().sum(), tensors))])
    torch.testing.assert_close(*results, atol=3e-2, rtol=2e-2)


@needs_cuda
def test_attention_dropout_stays_in_the_kernel_and_keeps_the_mean():
    ones = torch.ones(600, 4, 64, dtype=torch.bfloat16, device=DEVICE)
    output = varlen.attend(
        ones, ones, ones, Segments([200, 400]), portable.Scoring(None, (-1, -1), dropout=0.3)
    ).float()
    assert output.mean().item() == pytest.approx(1, abs=0.02) and output.std() > 0.01


@pytest.mark.parametrize(
    ("family", "head"), [("mistral", "causal"), ("gemma2", "causal"), ("modernbert", "masked"), ("t5", "seq2seq")]
)
def test_bf16_errs_at_most_twice_as_much_as_it_does_unpacked(family, head):
    exact, examples = tiny.model(family, head).to(DEVICE), tiny.examples((30, 5, 80, 17, 44), head)
    half = copy.deepcopy(exact).bfloat16()

    def outcome(model, logits, loss):
        return logits.float(), torch.cat([grad.flatten().float() for grad in reference.gradients(model, loss).values()])

    wanted, alone = (
        outcome(own, reference.all_logits(own, examples, head), reference.mean_loss(own, examples, head))
        for own in (exact, half)
    )
    output = half(**{name: value.to(DEVICE) for name, value in DataCollatorForPacking(model=half)(examples).items()})
    for packed, plain, truth in zip(outcome(half, output.logits, output.loss), alone, wanted, strict=True):
        assert (packed - truth).norm() <= 2 * (plain - truth).norm()
    assert ("varlen" in verify_packing(half).kernel) is (varlen.runs_on(DEVICE) and family in ("mistral", "modernbert"))


@needs_cuda
def test_a_forward_pass_does_not_synchronise():
    model = tiny.with_lora(tiny.model("mistral")).to(DEVICE, torch.bfloat16).train()
    batch = {
        name: value.to(DEVICE)
        for name, value in DataCollatorForPacking(model=model, share_prefixes=True)(with_prefixes()).items()
    }
    wanted = model(**batch).loss
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = model(**batch, pack_request=Request()).loss
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_equal(loss, wanted)


def test_offloaded_logits_equal_those_on_the_device():
    model, examples = tiny.model(vocab_size=32_000), tiny.examples((100, 7, 128, 31) * 3)
    trainer = reference.trainer(model, use_cpu=ON_CPU, logits_chunk_tokens=16, eval_host_memory="1MiB")
    for row, example in zip(trainer.predict(examples).predictions, examples, strict=True):
        wanted = reference.alone(model, example)[0].detach().cpu().numpy()
        assert_equal(row[: len(wanted)], wanted, 1e-3)


@pytest.fixture
def uncapped():
    yield
    torch.cuda.set_per_process_memory_fraction(1.0)


@needs_cuda
@pytest.mark.parametrize("tokens", ["auto", 65_536])
def test_a_small_card_gives_the_same_update(tokens, uncapped):
    """Under 'auto' the probe avoids running out of memory; with too large a size given, recovery has to."""
    examples, results = tiny.examples([128] * 512), []
    for options in ({"max_tokens_per_forward": 2048}, {"max_tokens_per_forward": tokens, "memory_limit": "1.5GiB"}):
        model = tiny.model(hidden_size=128, intermediate_size=2048)
        metrics = (
            reference.trainer(model, examples, use_cpu=False, per_device_train_batch_size=512, **options)
            .train()
            .metrics
        )
        results.append(reference.weights(model))
    assert ("train_oom_recoveries" in metrics) is (tokens != "auto")
    assert_equal(*results, 1e-3)
