"""On a real card. With HF_PACK_TEST_DEVICE=cpu, those that can are rehearsed on the CPU."""

import copy
import os

import faults
import numpy as np
import pytest
import reference
import seeing
import tiny
import torch
import transformers
from model.test_cuda_path import uses_varlen
from model.test_exactness import with_prefixes
from reference import assert_equal

from hf_pack import DataCollatorForPacking, verify_packing
from hf_pack.attention import portable, varlen
from hf_pack.attention.portable import Scoring
from hf_pack.attention.segments import Segments
from hf_pack.attention.varlen import check_kernel, check_sdpa
from hf_pack.core.machine import has_bf16
from hf_pack.planning.prefixes import find_sharing
from hf_pack.training.forward import Request
from hf_pack.training.measuring import release_memory

ON_CPU = os.environ.get("HF_PACK_TEST_DEVICE") == "cpu"
DEVICE = torch.device("cpu" if ON_CPU else "cuda:0")
HALF, MIXED = (torch.bfloat16, {"bf16": True}) if ON_CPU or has_bf16() else (torch.float16, {"fp16": True})
pytestmark = [] if ON_CPU else [pytest.mark.gpu]
needs_cuda = pytest.mark.gpu
needs_varlen = pytest.mark.skipif(
    not (torch.cuda.is_available() and varlen.runs_on(DEVICE)), reason="needs Ampere or newer"
)


@needs_varlen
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
        output = attend(*tensors, segments, Scoring(0.1, band))
        results.append([own.float() for own in (output, *torch.autograd.grad(output.square().sum(), tensors))])
    torch.testing.assert_close(*results, atol=3e-2, rtol=2e-2)


@needs_varlen
@pytest.mark.parametrize("dropout", [0.0, 0.1])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("size", [8, 64, 80, 128, 192, 224, 256])
def test_every_head_size_that_is_given_to_the_kernel_trains(size, dtype, dropout):
    if not varlen.has_backward(torch.cuda.get_device_capability(DEVICE), size, dropout):
        pytest.skip("this card takes the portable path here")
    for band in ((-1, 0), (-1, -1), (20, 0)):
        check_kernel(varlen.Use(DEVICE, dtype, 8, 2, size, band, dropout))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("band", [(-1, 0), (3, 0), (-1, -1)])
def test_grouped_keys_need_no_copies_on_the_portable_path(band, dtype, monkeypatch):
    monkeypatch.setattr(portable, "NATIVE_GQA", ())
    torch.manual_seed(0)
    inputs, results = [torch.randn(533, heads, 64).to(dtype) for heads in (8, 2, 2)], []
    for device, own, repeats in ((DEVICE, dtype, 1), ("cpu", torch.float32, 4)):
        query, key, value = (tensor.to(device, own).detach().requires_grad_() for tensor in inputs)
        grouped = (tensor.repeat_interleave(repeats, dim=1) for tensor in (key, value))
        output = portable.attend(query, *grouped, Segments([9, 500, 13, 11]), Scoring(None, band))
        results.append([output, *torch.autograd.grad(output.square().sum(), (query, key, value))])
    for got, wanted in zip(*results, strict=True):
        assert (got.cpu() - wanted).norm() < 0.01 * wanted.norm()


@pytest.mark.parametrize("dtype", [torch.float32, HALF], ids=str)
@pytest.mark.parametrize("size", [64, 256])
def test_sdpa_is_right_at_the_edges_of_its_tiles(size, dtype, monkeypatch):
    """Among them 33, 65 and 129 queries with a mask and without gradients."""
    monkeypatch.setattr(portable, "NATIVE_GQA", ())
    for band in ((-1, 0), (20, 0), (-1, -1)):
        check_sdpa.__wrapped__(varlen.Use(DEVICE, dtype, 8, 2, size, band, 0.0))


@needs_cuda
@pytest.mark.parametrize("dtype", [torch.float32, HALF], ids=str)
def test_more_sequences_than_a_grid_holds(dtype):
    values = torch.randn(70_000, 2, 8, device=DEVICE).to(dtype).repeat_interleave(2, dim=0)
    attend = varlen.attend if dtype is HALF and varlen.runs_on(DEVICE) else portable.attend
    assert_equal(attend(values, values, values, Segments([2] * 70_000), Scoring(None, (-1, 0))), values, 1e-2)


@needs_varlen
def test_attention_dropout_stays_in_the_kernel_and_keeps_the_mean():
    ones = torch.ones(600, 4, 64, dtype=torch.bfloat16, device=DEVICE)
    output = varlen.attend(ones, ones, ones, Segments([200, 400]), Scoring(None, (-1, -1), dropout=0.3)).float()
    assert output.mean().item() == pytest.approx(1, abs=0.02) and output.std() > 0.01


@pytest.mark.parametrize(
    ("family", "head"), [("mistral", "causal"), ("gemma2", "causal"), ("modernbert", "masked"), ("t5", "seq2seq")]
)
def test_half_precision_errs_at_most_twice_as_much_as_it_does_unpacked(family, head):
    exact, examples = tiny.model(family, head).to(DEVICE), tiny.examples((30, 5, 80, 17, 44), head)
    half = copy.deepcopy(exact).to(HALF)

    def outcome(model, logits, loss):
        return logits.float(), torch.cat([grad.flatten().float() for grad in reference.gradients(model, loss).values()])

    wanted, alone = (
        outcome(own, reference.all_logits(own, examples, head), reference.mean_loss(own, examples, head))
        for own in (exact, half)
    )
    output = half(**{name: value.to(DEVICE) for name, value in DataCollatorForPacking(model=half)(examples).items()})
    for packed, plain, truth in zip(outcome(half, output.logits, output.loss), alone, wanted, strict=True):
        assert (packed - truth).norm() <= 2 * (plain - truth).norm()
    report = verify_packing(half)
    assert report.reason is None and ("varlen" in report.kernel) is (varlen.runs_on(DEVICE) and uses_varlen(family))


@needs_cuda
def test_a_pass_does_not_synchronise():
    model = tiny.with_lora(tiny.model("mistral")).to(DEVICE, HALF).train()
    batch = {
        name: value.to(DEVICE)
        for name, value in DataCollatorForPacking(model=model, share_prefixes=True)(with_prefixes()).items()
    }
    wanted = model(**batch).loss
    torch.cuda.set_sync_debug_mode("error")
    try:
        (loss := model(**batch, pack_request=Request()).loss).backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_equal(loss, wanted)


@needs_cuda
def test_the_micro_batches_of_an_update_do_not_synchronise():
    class Forbid(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            torch.cuda.set_sync_debug_mode("error" if state.global_step else "default")

        def on_pre_optimizer_step(self, *args, **kwargs):
            torch.cuda.set_sync_debug_mode("default")

    given = {"peft_config": tiny.lora_config(lora_dropout=0.1), "callbacks": [Forbid]}
    options = reference.in_order(3, gradient_accumulation_steps=2, max_tokens_per_forward=20, **MIXED)
    try:
        trainer = reference.trainer(
            tiny.model().to(HALF), tiny.examples([12] * 18), given=given, use_cpu=False, **options
        )
        assert trainer.train().global_step == 3
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("dropout", [0.0, 0.3])
@pytest.mark.parametrize("quantised", [False, True], ids=["lora", "qlora"])
def test_fused_adapters_give_pefts_gradients(quantised, dropout):
    """In fp32, where one seed gives both the same dropout masks."""
    if quantised:
        pytest.importorskip("bitsandbytes")
    base = tiny.quantised(DEVICE) if quantised else tiny.model().to(DEVICE)
    model, examples = tiny.with_lora(base, lora_dropout=dropout).train(), tiny.examples([40])
    batch = {name: value.to(DEVICE) for name, value in DataCollatorForPacking(model=model)(examples).items()}
    gradients = []
    for loss in (lambda: model(**batch).loss, lambda: reference.mean_loss(model, examples)):
        torch.manual_seed(0)
        gradients.append(reference.gradients(model, loss()))
    assert_equal(*gradients, 1e-3)
    assert verify_packing(model).strategy.fused


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3", "idefics3"])
@pytest.mark.parametrize("tower", ["frozen", "full"])
def test_images_in_mixed_precision_give_the_update_of_each_example_alone(family, tower):
    reader, records, model = seeing.processor(family), seeing.records(family), seeing.model(family)
    wanted = reference.gradients(model, seeing.mean_loss(model, [seeing.processed(reader, one) for one in records]))
    options = reference.in_order(8, max_tokens_per_forward=80, vision_tower=tower, use_cpu=ON_CPU, **MIXED)
    before = reference.weights(model)
    reference.trainer(model, records, given={"processing_class": reader}, **options).train()
    names = [name for name, weight in model.named_parameters() if weight.requires_grad]
    steps = torch.cat([(before[name] - model.get_parameter(name).detach().cpu()).flatten() for name in names])
    truth = reference.LEARNING_RATE * torch.cat([wanted[name].flatten() for name in names])
    assert (steps - truth).norm() < 0.1 * truth.norm()
    assert "with images" in (report := verify_packing(model)).compared and report.packed


def test_offloaded_logits_equal_those_on_the_device():
    model, examples = tiny.model(vocab_size=32_000), tiny.examples((100, 7, 128, 31) * 3)
    trainer = reference.trainer(model, use_cpu=ON_CPU, logits_chunk_tokens=16, eval_host_memory="1MiB")
    for row, example in zip(trainer.predict(examples).predictions, examples, strict=True):
        wanted = reference.alone(model, example)[0].detach().cpu().numpy()
        assert_equal(row[: len(wanted)], wanted, 1e-3)


class TakeMemory(transformers.TrainerCallback):
    """Once the passes are sized, as another program might."""

    def on_train_begin(self, args, state, control, model, **kwargs):
        if ON_CPU:
            faults.fail_above(model, 1024)
        else:
            release_memory()
            allowed = torch.cuda.get_per_process_memory_fraction() * torch.cuda.mem_get_info()[1]
            self.taken = torch.empty(
                int(0.6 * (allowed - torch.cuda.memory_reserved())), dtype=torch.uint8, device=DEVICE
            )


@pytest.mark.parametrize("callbacks", [[], [TakeMemory]], ids=["sized", "recovered"])
def test_a_small_card_gives_the_same_update(callbacks):
    """Sizing avoids running out of memory. Where memory goes afterwards, recovery has to."""
    count, results = 16 if ON_CPU else 512, []
    for given, options in (
        ({}, {"max_tokens_per_forward": 512}),
        ({"callbacks": callbacks}, {"memory_limit": "1.5GiB"}),
    ):
        model, examples = tiny.model(hidden_size=128, intermediate_size=2048), tiny.examples([128] * count)
        options |= {"use_cpu": ON_CPU, "per_device_train_batch_size": count}
        metrics = reference.trainer(model, examples, given=given, **options).train().metrics
        results.append(reference.weights(model))
    assert ("train_oom_recoveries" in metrics) is bool(callbacks)
    assert_equal(*results, 1e-3)
