"""What is decided for hardware that a CPU does not have: each test stands in for the card, and checks the decision."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import faults
import numpy as np
import pytest
import reference
import tiny
import torch
import transformers
from reference import exhaustive
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks import support
from hf_pack import PackingArguments, PackingTrainer, estimate_fit, verify_packing
from hf_pack.core import modes
from hf_pack.core.modes import CheckedIndices
from hf_pack.core.pack import on_device
from hf_pack.core.text import GIB
from hf_pack.scripts import parse_flags, weights_dtype
from hf_pack.trainer import _finite_or
from hf_pack.training import measuring
from hf_pack.training.counting import LiveBytes
from training.test_memory import LONG

MIB = 2**20


class SpillingCard(LiveBytes):
    """`torch.cuda` over a driver that never refuses memory. Only the allocator's own cap raises, if `enforces`."""

    total, fraction = 24 * GIB, 1.0

    def __init__(self, model, free, enforces):
        super().__init__(model.parameters())
        self.free, self.enforces = free + measuring.HEADROOM, enforces

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        before, result = self.live, super().__torch_dispatch__(func, types, args, kwargs)
        if self.enforces and self.live > max(before, self.fraction * self.total):
            raise torch.OutOfMemoryError("CUDA out of memory (simulated)")
        return result

    def mem_get_info(self, _):
        return self.free - self.live, self.total

    def memory_reserved(self, _):
        return self.live

    def max_memory_allocated(self, _):
        return self.peak

    def reset_peak_memory_stats(self, _):
        self.peak = self.live

    def get_per_process_memory_fraction(self, _):
        return self.fraction

    def set_per_process_memory_fraction(self, fraction, _):
        assert 0 <= fraction <= 1
        self.fraction = fraction

    def current_device(self):
        return 0


@pytest.mark.parametrize("enforces", [False, True])
def test_passes_fit_the_free_memory_though_the_driver_never_objects(enforces, monkeypatch):
    card = SpillingCard(model := tiny.model(num_hidden_layers=3), 6 * MIB, enforces)
    monkeypatch.setattr(measuring.MemoryMeter, "has_plenty", lambda *_: False)
    monkeypatch.setattr(measuring, "_backend", lambda _: card)

    class Watch(transformers.TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            card.reset_peak_memory_stats(None)
            assert card.fraction * card.total == pytest.approx(6 * MIB)

    trainer = reference.trainer(model, LONG, max_length=128, given={"callbacks": [Watch]}, auto_checkpointing=False)
    with card:
        metrics = trainer.train().metrics
    assert 2 * MIB < card.peak <= 6 * MIB and "train_oom_recoveries" not in metrics and card.fraction == 1


def test_the_room_is_the_least_of_what_is_free_allowed_and_asked_for(monkeypatch):
    card, cuda = SpillingCard(torch.nn.Identity(), 20 * GIB, False), torch.device("cuda", 0)
    monkeypatch.setattr(measuring, "_backend", lambda _: card)
    assert (measuring.free_bytes(cuda, None), measuring.free_bytes(cuda, 16 * GIB)) == (20 * GIB, 15 * GIB)
    card.fraction = 0.5  # the user's own
    with measuring.capped([cuda], 16 * GIB):
        assert measuring.free_bytes(cuda, None) == 12 * GIB
    assert card.fraction == 0.5
    card.fraction = 2**64 / card.total  # "no limit", as the cudaMallocAsync allocator says it
    with measuring.capped([cuda], None):
        assert card.fraction * card.total == pytest.approx(20 * GIB)
    assert card.fraction == 1


@pytest.mark.parametrize(
    "status", ["CUBLAS_STATUS_ALLOC_FAILED", "CUDNN_STATUS_ALLOC_FAILED", "CUBLAS_STATUS_NOT_INITIALIZED"]
)
def test_a_librarys_word_for_a_lack_of_memory_is_understood(status):
    assert measuring.is_out_of_memory(RuntimeError(f"CUDA error: {status} when calling `create(handle)`"))
    assert not measuring.is_out_of_memory(RuntimeError("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED"))


def test_sizing_also_tries_a_pass_full_of_the_shortest_examples(monkeypatch):
    """The card here holds any number of tokens, but only 40 examples."""
    faults.only_yes_or_no(monkeypatch)

    class Crowded(PackingTrainer):
        couples_examples = False

        def compute_loss(self, model, inputs, **kwargs):
            if len(inputs["pack"]) > 40:
                raise torch.OutOfMemoryError("CUDA out of memory (injected)")
            return super().compute_loss(model, inputs, **kwargs)

    trainer = reference.trainer(tiny.model(), LONG, max_length=128, kind=Crowded, auto_checkpointing=False)
    assert "train_oom_recoveries" not in trainer.train().metrics and 350 < trainer._session.passes.budget.tokens <= 400


def test_the_estimate_counts_the_kernels_workspace_for_each_example():
    config = tiny.config(num_hidden_layers=1, num_attention_heads=32, head_dim=128, num_key_value_heads=8)

    def activations(**lengths):
        return estimate_fit(config, 1, tokens=8192, checkpointing=False, compare=False, **lengths).rows[0].activations

    long, short = activations(max_length=2048), activations(max_length=20)
    assert short - long == pytest.approx((0.93 - 0.14) * GIB, rel=0.03)
    assert activations(max_length=2048, min_length=20) == short


@pytest.mark.parametrize(("kind", "unblocked"), [("cuda", True), ("mps", False), ("xpu", False)])
def test_only_pinned_memory_is_copied_without_blocking(kind, unblocked, monkeypatch):
    pinned = mock.Mock()
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda _: pinned)
    monkeypatch.setattr(torch.Tensor, "to", blocking := mock.Mock())
    on_device(np.arange(3), target := torch.device(kind))
    assert pinned.to.call_args_list == [mock.call(target, non_blocking=True)] * unblocked
    assert blocking.call_args_list == [mock.call(target)] * (not unblocked)


def test_the_trainer_copies_its_batches_that_way():
    trainer = reference.trainer(tiny.model(), tiny.examples())
    batch = trainer.data_collator(tiny.examples())
    with mock.patch("hf_pack.trainer.on_device") as copy:
        moved = trainer._prepare_inputs(batch)
    assert copy.call_count == 4 and moved["labels"] is copy.return_value and moved["pack"] is batch["pack"]


@pytest.mark.parametrize("filters", [False, True])
def test_a_loss_that_is_not_finite_is_logged_as_the_stock_trainer_logs_it(filters):
    def losses(kind):
        class Spoiling(kind):
            def compute_loss(self, *args, **kwargs):
                return super().compute_loss(*args, **kwargs) + (float("inf") if self.state.global_step == 2 else 0)

        options = {"logging_steps": 4, "logging_nan_inf_filter": filters, "per_device_train_batch_size": 1}
        args = PackingArguments(**reference.settings(**options), packing_ratio=1, train_sampling_strategy="sequential")
        trainer = Spoiling(tiny.model(), args, train_dataset=tiny.examples([6] * 8))
        trainer.train()
        return reference.logged(trainer)

    wanted = losses(transformers.Trainer)
    assert losses(PackingTrainer) == pytest.approx(wanted, rel=1e-4, nan_ok=True) and np.isfinite(wanted[0]) == filters


def test_the_loop_need_not_ask_the_device_whether_a_loss_is_finite():
    loss = _finite_or(*torch.empty(2, device="meta"))  # reading a meta tensor raises
    assert not (torch.isnan(loss) or torch.isinf(loss)) and type(loss * 2) is torch.Tensor


def test_a_model_spread_over_two_cards_is_not_data_parallel():
    model, stock, examples = tiny.model(), tiny.model(), tiny.examples()
    model.hf_device_map = {"model.embed_tokens": 0, "model.layers": 0, "model.norm": 1, "lm_head": 1}
    args = PackingArguments(**reference.settings())
    args._n_gpu = 2
    PackingTrainer(model, args, train_dataset=examples).train()
    reference.descend(stock, [examples])
    reference.assert_equal(reference.weights(model), reference.weights(stock))


class FatalIndices(TorchDispatchMode):
    """Notes the operators that were let run into an index error. On a GPU, nothing would work after the first."""

    def __init__(self):
        super().__init__()
        self.fatal = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        try:
            return func(*args, **(kwargs or {}))
        except (IndexError, RuntimeError):
            self.fatal.append(func)
            raise


def looks_up_the_row():
    """Its table is long enough for every example, but it indexes it by the position in the row."""
    model, table = tiny.model(), torch.zeros(16, 32)
    model.model.norm.register_forward_hook(lambda *call: call[2] + table[torch.arange(call[2].shape[1])])
    return model


def inkling():
    if not hasattr(transformers, "Inkling2ForCausalLM"):
        pytest.skip("needs a newer transformers")
    return support.build("Inkling2ForCausalLM", causal=True)


@pytest.mark.parametrize("build", [inkling, looks_up_the_row])
def test_verification_never_runs_into_an_index_error(build, monkeypatch):
    monkeypatch.setattr(modes, "RECOVERS", ())
    model = build()
    with FatalIndices() as card:
        report = verify_packing(model)
    assert report.exact and report.kernel != "SDPA per example" and card.fatal == []


@pytest.mark.parametrize(
    "use",
    [
        lambda x, index: x[index],
        lambda x, index: x.t()[torch.ones(5, dtype=torch.bool), -1 - index],
        lambda x, index: x.index_put_((index,), x[0].clone()),
        lambda x, index: x.index_select(0, index),
        lambda x, index: x.gather(0, index[None]),
        lambda x, index: x.scatter_add_(0, index[None], x.clone()),
        lambda x, index: x.index_add(0, index, x[:1]),
        lambda x, index: torch.nn.functional.embedding(index, x),
        lambda x, index: torch.nn.functional.cross_entropy(x.t()[:2], torch.cat([index, torch.tensor([-100])])),
    ],
)
def test_an_index_is_checked_before_the_operator_runs(use):
    with FatalIndices() as card, CheckedIndices():
        use(torch.zeros(3, 5), torch.tensor([2]))
        with pytest.raises(IndexError, match="size 3"):
            use(torch.zeros(3, 5), torch.tensor([3]))
    assert card.fatal == []


@dataclass
class NoFlags:
    pass


@dataclass
class Unchecked:
    """`TrainingArguments` itself would look for the GPU."""

    bf16: bool = False
    fp16: bool = False
    tf32: bool | None = None
    use_cpu: bool = False


@pytest.mark.parametrize(
    ("native_bf16", "flags", "launcher", "wanted", "says"),
    [
        (True, "", "no", "bf16", True),
        (False, "", "no", "fp16", True),
        (True, "--fp16", "no", "fp16", False),
        (True, "--bf16 false", "no", None, False),
        (False, "--fp16 false", "no", None, False),
        (True, "--tf32 true", "no", None, False),
        (True, "--use_cpu", "no", None, False),
        (True, "", "fp16", None, False),  # the arguments take it from there
    ],
)
def test_the_examples_choose_the_precision_that_the_card_has(
    native_bf16, flags, launcher, wanted, says, monkeypatch, capsys
):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(
        torch.cuda, "is_bf16_supported", lambda including_emulation=True: native_bf16 or including_emulation
    )
    monkeypatch.setattr(sys, "argv", ["script.py", *flags.split()])
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", launcher)
    args = parse_flags(NoFlags, Unchecked)[1]
    assert (args.bf16, args.fp16) == (wanted == "bf16", wanted == "fp16")
    assert (f"computing in {wanted}" in capsys.readouterr().out) is says


def test_frozen_weights_are_loaded_in_the_launchers_precision(monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    args = reference.stock_arguments()
    assert (weights_dtype(args, frozen=True), weights_dtype(args, frozen=False)) == ("bfloat16", "float32")


THREADS = """
import psutil, os, torch, dataclasses
from hf_pack.core.machine import launched_with_a_precision
from hf_pack.scripts import parse_flags
psutil.cpu_count, os.sched_getaffinity = lambda logical: 6, lambda _: range(5)
parse_flags(*(dataclasses.make_dataclass(name, []) for name in "AB"), use_cpu=True)
print("threads", torch.get_num_threads(), "precision", launched_with_a_precision())
"""


@pytest.mark.parametrize(
    ("flags", "variables", "wanted"),
    [
        ([], {}, 5),
        *exhaustive(
            (["--mixed_precision", "no"], {"OMP_NUM_THREADS": "1"}, 1), (["--num_cpu_threads_per_process", "1"], {}, 1)
        ),
    ],
)
def test_what_the_launcher_was_asked_for_is_told_from_its_defaults(flags, variables, wanted, tmp_path):
    (script := tmp_path / "script.py").write_text(THREADS)
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")} | variables
    command = [sys.executable, "-m", "accelerate.commands.launch", "--num_processes", "1", *flags, script]
    environment["PYTHONPATH"] = str(Path(__file__).parent.parent.parent)
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert f"threads {wanted} precision {'no' in flags}" in done.stdout, done.stderr
