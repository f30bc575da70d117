"""The CUDA path as far as a CPU can check it: shapes, the kernel's arguments, and the absence of synchronisation."""

import contextlib
import re
from datetime import timedelta
from unittest import mock

import pytest
import reference
import tiny
import torch
import torch.nn.functional as F

from hf_pack import DataCollatorForPacking, verify_packing
from hf_pack.attention import portable, varlen
from hf_pack.attention.segments import Segments
from hf_pack.attention.varlen import check_kernel, check_sdpa
from hf_pack.core import machine
from hf_pack.evaluation import reader
from hf_pack.model.inputs import Strategy
from hf_pack.model.runner import runner_of
from hf_pack.training import measuring
from hf_pack.training.counting import optimizer_bytes
from hf_pack.training.forward import Request
from model.test_exactness import assert_packs_exactly, with_prefixes

MODELS = [("mistral", "causal"), ("modernbert", "masked"), ("esm", "masked"), ("bert", "sequence"), ("bart", "seq2seq")]


def uses_varlen(family):
    """Softcap takes the portable path. So does T5's relative bias, but its cross-attention has none."""
    return family != "gemma2"


def documented_kernel(query, key, value, query_bounds, key_bounds, max_q, max_k, dropout, causal, _, **options):
    """What the kernel is documented to compute: inclusive windows, with queries aligned to the last keys."""
    queries, keys = query_bounds.diff().tolist(), key_bounds.diff().tolist()
    assert query_bounds.dtype == key_bounds.dtype == torch.int32 and (max_q, max_k) == (max(queries), max(keys))
    left, right = (options[name] if options[name] >= 0 else 10**6 for name in ("window_size_left", "window_size_right"))
    assert not causal or right == 0
    outputs = []
    for q, k, v in zip(query.split(queries), key.split(keys), value.split(keys), strict=True):
        distance = (torch.arange(len(q)) + len(k) - len(q))[:, None] - torch.arange(len(k))
        heads = [tensor.transpose(0, 1).float() for tensor in (q, k, v)]
        mask = (distance <= left) & (distance >= -right)
        outputs.append(F.scaled_dot_product_attention(*heads, mask, dropout, scale=options["scale"], enable_gqa=True))
    return (torch.cat(outputs, dim=1).transpose(0, 1).to(query.dtype),)


@pytest.fixture
def kernel(monkeypatch):
    """A CPU that passes for an RTX 3090. Set `side_effect` for a kernel that is wrong."""
    monkeypatch.setattr(varlen, "KERNEL", stand_in := mock.Mock(side_effect=documented_kernel))
    monkeypatch.setattr(varlen, "runs_on", lambda device: True)
    check_kernel.cache_clear()
    yield stand_in
    check_kernel.cache_clear()


@pytest.mark.parametrize(("family", "head"), MODELS)
def test_the_kernel_is_given_arguments_that_make_it_exact(family, head, kernel, monkeypatch):
    monkeypatch.setattr(varlen, "DTYPES", (torch.float32,))
    model = tiny.model(family, head)
    examples = with_prefixes() if head == "causal" else tiny.examples(head=head)
    assert_packs_exactly(model, examples, head, share_prefixes=True)
    key_heads = getattr(model.config, "num_key_value_heads", None) or model.config.num_attention_heads
    assert {call.args[1].shape[1] for call in kernel.call_args_list} == {key_heads}  # never repeated
    report = verify_packing(model)
    assert report.kernel == "varlen attention" and report.strategy.sharing is (head == "causal")


@pytest.mark.parametrize("family", ["mistral", "gemma2", "modernbert", "t5"])
def test_the_gpu_tests_expect_the_kernel_where_it_is_used(family, kernel):
    head = {"modernbert": "masked", "t5": "seq2seq"}.get(family, "causal")
    report = verify_packing(tiny.model(family, head).bfloat16())
    assert report.reason is None and ("varlen" in report.kernel) is uses_varlen(family)


def wrong_backward(when):
    def attend(query, key, value, *arguments, **options):
        if when(query, arguments[4]):
            key = 2 * key - key.detach()  # the same value, with twice the gradient
        return documented_kernel(query, key, value, *arguments, **options)

    return attend


def wrong_without_gradients(*arguments, **options):
    return (
        documented_kernel(*arguments, **options)[0] * (1 if arguments[0].requires_grad or arguments[5] < 128 else 2),
    )


def ignoring_dropout(*arguments, **options):
    return documented_kernel(*arguments[:7], 0.0, *arguments[8:], **options)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (wrong_backward(lambda query, dropout: query.shape[-1] == 24), "key gradient is wrong at head size 24"),
        (wrong_backward(lambda query, dropout: query.dtype == torch.bfloat16), "key gradient is wrong"),
        (wrong_backward(lambda query, dropout: dropout == 0.15), "key gradient is wrong .* with dropout 0.15"),
        (wrong_backward(lambda query, dropout: len(query) > 128), "key gradient is wrong"),
        (ignoring_dropout, "drops 0.00 of the weights instead of 0.15"),
        (wrong_without_gradients, "output without gradients is wrong"),
    ],
    ids=["head size", "dtype", "dropout", "length", "no dropout", "no gradients"],
)
def test_a_kernel_that_is_wrong_only_as_this_model_trains_is_not_used(fault, message, kernel):
    model = tiny.model(head_dim=24, attention_dropout=0.15).bfloat16().eval()
    assert verify_packing(model).kernel == "varlen attention"
    kernel.side_effect = fault
    check_kernel.cache_clear()
    report = verify_packing(model)
    assert report.exact and report.kernel == "SDPA per example" and re.search(message, report.reason)


@pytest.mark.parametrize(
    ("capability", "size", "dropout", "kernel_runs"),
    [
        ((8, 6), 256, 0.1, False),
        ((8, 9), 224, 0.0, False),
        ((12, 0), 256, 0.1, False),
        ((8, 6), 256, 0.0, True),
        ((8, 9), 192, 0.1, True),
        ((8, 0), 256, 0.1, True),
        ((9, 0), 224, 0.1, True),
        ((9, 0), 512, 0.0, False),
        ((7, 5), 64, 0.0, False),
    ],
)
def test_heads_that_have_no_backward_on_a_card_take_the_portable_path(
    capability, size, dropout, kernel_runs, kernel, monkeypatch
):
    monkeypatch.setattr(varlen, "COUNTED_CARD", capability)
    model = tiny.model(head_dim=size, attention_dropout=dropout, num_hidden_layers=1).bfloat16().train()
    model.gradient_checkpointing_enable({"use_reentrant": True})  # whose first run has no gradients
    batch = DataCollatorForPacking(model=model)(tiny.examples())
    assert ("varlen" in verify_packing(model).kernel) is kernel_runs
    kernel.reset_mock()
    model(**batch).loss.backward()
    assert kernel.call_count == 2 * kernel_runs


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2", "gpt_oss"])
def test_a_t4_keeps_no_repeated_keys(family, monkeypatch):
    monkeypatch.setattr(portable, "NATIVE_GQA", ())
    monkeypatch.setattr(torch.Tensor, "repeat_interleave", None)
    for examples in (with_prefixes(), tiny.examples([100, 3, 4]), tiny.examples([30])):
        assert_packs_exactly(tiny.model(family), examples, share_prefixes=True)


@pytest.mark.parametrize(
    ("family", "head", "dropout"),
    [("llama", "causal", 0.0), *((*model, 0.1) for model in (*MODELS, ("gemma2", "causal"), ("t5", "seq2seq")))],
)
def test_a_pass_never_reads_a_value_back_from_the_device(family, head, dropout):
    """A meta tensor has no values, so `.item()`, `nonzero` or a copy to the host would raise."""
    names = {"bert": "attention_probs_dropout_prob", "esm": "attention_probs_dropout_prob", "t5": "dropout_rate"}
    rate = names.get(family, "attention_dropout")
    model = tiny.with_lora(tiny.model(family, head, **{rate: dropout})).to("meta", torch.bfloat16).train()
    batch = DataCollatorForPacking(model=model, share_prefixes=True)(
        with_prefixes() if head == "causal" else tiny.examples(head=head)
    )
    runner_of(model.get_base_model()).assume(Strategy(varlen=True, sharing=True, fused=True))
    with torch.profiler.profile() as profile:
        model(**{name: value.to("meta") for name, value in batch.items()}, pack_request=Request()).loss.backward()
    operators = " ".join(event.key for event in profile.key_averages())
    assert ("_flash_attention_backward" in operators) is uses_varlen(family)
    assert any(parameter.grad is not None for parameter in model.parameters())


def test_offloading_alternates_between_two_buffers(monkeypatch):
    buffers = []
    monkeypatch.setattr(reader, "_pinned", lambda size: buffers.append(size) or torch.empty(size, dtype=torch.uint8))
    for name, replacement in (
        ("Stream", mock.Mock()),
        ("current_stream", mock.Mock()),
        ("stream", contextlib.nullcontext),
    ):
        monkeypatch.setattr(torch.cuda, name, replacement)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda *_: None)
    source, destination, offloader = torch.randn(18, 5), torch.zeros(18, 5), reader.Offloader()
    for chunk, place in zip(source.split(4), destination.split(4), strict=True):
        offloader._stage(chunk, place)
    assert not destination[12:].any()  # the last two copies are still under way
    offloader.wait()
    assert torch.equal(destination, source) and buffers == [80, 80]


@pytest.fixture
def efficient_kernel(monkeypatch):
    """SDPA as the memory-efficient CUDA kernel has it: with its output's layout, and its fault in the last tile."""
    stock = F.scaled_dot_product_attention

    def attend(q, k, v, attn_mask=None, *arguments, **options):
        mask, learns = attn_mask, torch.is_grad_enabled() and q.requires_grad
        stand_in.cudnn.add(torch.backends.cuda.cudnn_sdp_enabled())
        stand_in.strides.update(() if mask is None else mask.stride()[:-1])
        shortcut = stand_in.always or k.stride(1) == v.stride(1) == 0
        if mask is not None and q.shape[2] % 64 == 1 and shortcut and not learns:
            mask = torch.cat([mask[:, :, :-1], mask[:, :, :1]], dim=2)
        return stock(q, k, v, mask, *arguments, **options).transpose(1, 2).contiguous().transpose(1, 2)

    stand_in = mock.Mock(always=False, cudnn=set(), strides=set())
    monkeypatch.setattr(F, "scaled_dot_product_attention", attend)
    monkeypatch.setattr(portable, "NATIVE_GQA", ())
    torch.backends.cuda.enable_cudnn_sdp(True)
    check_sdpa.cache_clear()
    yield stand_in
    check_sdpa.cache_clear()


@pytest.mark.parametrize("lengths", [[65], [65, 65], [129, 7]], ids=str)
def test_a_query_that_is_alone_in_its_tile_gets_its_own_mask(lengths, efficient_kernel):
    model, examples = tiny.model("mistral", max_position_embeddings=256).eval(), tiny.examples(lengths)
    with torch.no_grad():
        logits = model(**DataCollatorForPacking(model=model)(examples)).logits
        reference.assert_equal(logits, reference.all_logits(model, examples))
    assert verify_packing(model).kernel == "SDPA per example"
    assert efficient_kernel.cudnn == {False} and torch.backends.cuda.cudnn_sdp_enabled()
    assert {stride % 8 for stride in efficient_kernel.strides} == {0}


def test_verification_finds_a_fault_at_the_edge_of_a_tile(efficient_kernel):
    efficient_kernel.always = True
    report = verify_packing(tiny.model("mistral"))
    assert report.exact and "SDPA" not in report.kernel


def test_a_lone_examples_output_is_contiguous(efficient_kernel):
    model, examples = tiny.model("afmoe", num_key_value_heads=2, head_dim=8, num_dense_layers=2), tiny.examples([9])
    logits = model(**DataCollatorForPacking(model=model)(examples)).logits
    reference.assert_equal(logits, reference.all_logits(model, examples))
    assert verify_packing(model).kernel == "SDPA per example"


@pytest.mark.parametrize("shared", [False, True])
def test_sequences_beyond_the_grid_take_further_launches(shared, kernel, monkeypatch):
    monkeypatch.setattr(varlen, "MOST_SEQUENCES", 2)
    source = torch.tensor([0, 1, 2, 0, 1, 3, 4, 5, 6, 0, 7, 8, 9]).numpy()
    segments = Segments([3, 1, 3, 2, 1], [3, 3, 3, 3, 1], source) if shared else Segments([3, 1, 3, 2, 1])
    tensors, scoring = torch.randn(3, 10, 2, 8), portable.Scoring(None, (-1, 0))
    reference.assert_equal(varlen.attend(*tensors, segments, scoring), portable.attend(*tensors, segments, scoring))
    assert [len(call.args[3]) - 1 for call in kernel.call_args_list] == [2, 2, 1]


def test_pinned_memory_is_given_back_round_sizing_and_after_training(monkeypatch):
    trainer, steps = reference.trainer(tiny.model(), tiny.examples()), []
    card = mock.Mock(wraps=torch, OutOfMemoryError=torch.OutOfMemoryError, cuda=mock.Mock(), device=torch.device)
    card.accelerator.empty_host_cache = lambda: steps.append(trainer.state.global_step)
    monkeypatch.setattr(measuring, "torch", card)
    monkeypatch.setattr(measuring, "_backend", lambda _: None)
    trainer.train()
    assert steps == [0, 0, 1]


def test_the_state_of_an_8_bit_optimizer_is_counted_as_the_trainer_holds_it():
    pytest.importorskip("bitsandbytes")
    model = tiny.model(vocab_size=8192, hidden_size=128, intermediate_size=128, tie_word_embeddings=True)
    (trainer := reference.trainer(model, tiny.examples(), optim="adamw_bnb_8bit")).train()
    states = [state[name] for state in trainer.optimizer.state.values() for name in ("state1", "state2")]
    counted = optimizer_bytes(trainer.optimizer, model, list(model.parameters()))
    assert counted == pytest.approx(sum(state.nbytes for state in states), rel=0.01)


def test_the_host_group_waits_as_long_as_ddp_does(monkeypatch):
    reference.trainer(tiny.model(), ddp_timeout=7200)
    nccl = mock.Mock(**{"get_world_size.return_value": 2, "get_backend.return_value": "nccl"})
    monkeypatch.setattr(machine, "dist", nccl)
    machine.gather(None)
    nccl.new_group.assert_called_once_with(backend="gloo", timeout=timedelta(hours=2))
