"""Knowing what fits, and surviving when it does not."""

import copy
from math import inf

import faults
import pytest
import reference
import tiny
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import assert_equal

from benchmarks.workloads import SHAPES
from hf_pack import DataCollatorForPacking, estimate_fit
from hf_pack.core.memory import MemoryLevel
from hf_pack.core.text import GIB, parse_size
from hf_pack.model.adapters import add_adapters
from hf_pack.training.budget import most_tokens
from hf_pack.training.counting import LiveBytes

EXAMPLES = tiny.examples([4 + 5 * number % 17 for number in range(40)])


def undisturbed(examples=EXAMPLES, per_update=4):
    losses = reference.descend(stock := tiny.model(), reference.chunks(examples, per_update))
    return reference.weights(stock), losses


@pytest.mark.parametrize("where", ["forward", "backward"])
@pytest.mark.parametrize("on_call", [13, 14], ids=["first pass", "later pass"])
def test_an_update_that_runs_out_of_memory_is_redone(where, on_call):
    faults.fail_once(model := tiny.model(), where, on_call)
    trainer = reference.trainer(
        model, EXAMPLES, **reference.in_order(2, gradient_accumulation_steps=2, max_tokens_per_forward=32)
    )
    with pytest.warns(UserWarning, match="out of memory on a pass"):
        metrics = trainer.train().metrics
    weights, losses = undisturbed()
    assert_equal(reference.weights(model), weights, 1e-4)
    assert reference.logged(trainer) == pytest.approx(losses, rel=1e-4)
    assert (metrics["train_oom_recoveries"], metrics["train_examples"]) == (1, 40)


def test_the_smaller_size_is_remembered_in_training_and_evaluation():
    faults.fail_above(model := tiny.model(), 35)
    trainer = reference.trainer(model, EXAMPLES, eval_metrics="f1", **reference.in_order(8))
    with pytest.warns(UserWarning, match="out of memory"):
        first = trainer.evaluate(EXAMPLES)
    wanted = reference.trainer(tiny.model(), eval_metrics="f1").evaluate(EXAMPLES)
    assert [first[name] for name in ("eval_loss", "eval_f1")] == pytest.approx(
        [wanted[name] for name in ("eval_loss", "eval_f1")]
    )
    assert trainer.train().metrics["train_oom_recoveries"] <= 5
    assert_equal(reference.weights(model), undisturbed(per_update=8)[0], 1e-4)


def test_an_example_that_can_never_fit_stops_the_run_or_is_skipped():
    examples = [*EXAMPLES[:3], *tiny.examples([100]), *EXAMPLES[3:7]]
    options = reference.in_order(2, gradient_accumulation_steps=2)
    faults.fail_above(model := tiny.model(), 50)
    with pytest.raises(torch.OutOfMemoryError, match=r"Example 3 \(100 tokens\) does not fit.*skip_oom_examples"):
        reference.trainer(copy.deepcopy(model), examples, **options).train()
    with pytest.raises(torch.OutOfMemoryError, match="recover_from_oom is off"):
        reference.trainer(copy.deepcopy(model), examples, recover_from_oom=False, **options).train()
    with pytest.raises(torch.OutOfMemoryError, match="Example 3"):
        reference.trainer(copy.deepcopy(model)).evaluate(examples)
    metrics = reference.trainer(model, examples, skip_oom_examples=True, **options).train().metrics
    reference.descend(stock := tiny.model(), [EXAMPLES[:3], EXAMPLES[3:7]])
    assert_equal(reference.weights(model), reference.weights(stock))
    assert (metrics["train_skipped_examples"], metrics["train_examples"]) == (1, 7)


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.integers(0, 9000), st.integers(1, 500), st.booleans())
def test_the_search_returns_nearly_the_most_that_fits(most, low, measures):
    found = most_tokens(lambda tokens: tokens if measures else inf if tokens > most else 0, most, low, 8000)
    assert found == 0 if most < low else 0.95 * min(most, 8000) - 1 <= found <= most


LONG = [*tiny.examples([10] * 99), *tiny.examples([128])]


def deep_model():
    return tiny.model(num_hidden_layers=6)


def test_a_memory_limit_is_honoured_on_a_cpu(capsys):
    model = deep_model()
    stock, trainer = (
        copy.deepcopy(model),
        reference.trainer(
            model, LONG, max_length=128, memory_limit="8MiB", auto_checkpointing=False, per_device_train_batch_size=16
        ),
    )
    peaks = []

    class Measure(transformers.TrainerCallback):
        def on_step_begin(self, *args, **kwargs):
            self.counter = LiveBytes(model.parameters()).__enter__()

        def on_step_end(self, *args, **kwargs):
            self.counter.__exit__(None, None, None)
            peaks.append(self.counter.peak)

    trainer.add_callback(Measure)
    trainer.train()
    reference.descend(stock, [LONG])
    assert_equal(reference.weights(model), reference.weights(stock))
    assert 4 * 2**20 < max(peaks) < 8 * 2**20 and "measured on" in capsys.readouterr().out


def test_an_example_that_cannot_fit_is_refused_at_start_up():
    trainer = reference.trainer(deep_model(), LONG, max_length=128, memory_limit="600KiB")
    with pytest.raises(
        torch.OutOfMemoryError, match="longest example, 128 tokens, does not fit in 600.0 KiB.*Lower max_length"
    ):
        trainer.train()
    assert trainer.state.global_step == 0


def test_trying_on_the_device_finds_a_size_that_fits_and_leaves_no_trace(monkeypatch):
    faults.only_yes_or_no(monkeypatch)
    options = {"optim": "adamw_torch", "learning_rate": 1e-2, "num_train_epochs": 2, "auto_checkpointing": False}
    model = tiny.model(num_hidden_layers=3, attention_dropout=0.1)
    twin, trainer = copy.deepcopy(model), reference.trainer(model, LONG, max_length=128, **options)
    with faults.SmallCard(model, 8 * 2**20):
        metrics = trainer.train().metrics
    tokens = trainer._session.passes.budget.tokens
    reference.trainer(twin, LONG, max_length=128, max_tokens_per_forward=tokens, **options).train()
    assert 128 < tokens < 1024 and "train_oom_recoveries" not in metrics
    assert_equal(reference.weights(model), reference.weights(twin), 0)


def test_passes_are_planned_again_when_the_backbone_unfreezes():
    model, sizes = deep_model(), []

    class Unfreeze(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            model.model.requires_grad_(state.global_step > 0)

        def on_step_end(self, *args, **kwargs):
            sizes.append(trainer._session.passes.budget.tokens)

    trainer = reference.trainer(
        model, LONG, max_length=128, given={"callbacks": [Unfreeze]}, memory_limit="8MiB", auto_checkpointing=False
    )
    trainer.train()
    assert sizes[0] == 1024 and sizes[1] < 800


@pytest.mark.parametrize(("method", "checkpointing"), [("full", False), ("lora", True)])
@pytest.mark.parametrize(("family", "head"), [("llama", "causal"), ("xlm-roberta", "masked")])
def test_the_estimate_equals_a_real_run(family, head, method, checkpointing):
    model = tiny.model(family, head).train()
    options = {"method": method, "checkpointing": checkpointing, "dtype": "float32", "device": "cpu", "compare": False}
    (row,) = estimate_fit(model.config, "2MiB", task=head, max_length=100, tokens=300, **options).rows
    model = add_adapters(model, tiny.lora_config(r=16), False) if method == "lora" else model
    batch = DataCollatorForPacking(model=model)([{"input_ids": [5] * 100, "labels": [5] * 100}] * 3)
    batch = reference.on_level(batch, MemoryLevel(2 * checkpointing))
    model(**batch).loss.backward()
    with LiveBytes([*model.parameters(), *(p.grad for p in model.parameters() if p.grad is not None)]) as real:
        model(**batch).loss.backward()
    assert row.activations + row.logits == pytest.approx(real.peak, rel=0.05)


def test_sizes_are_read_as_people_write_them():
    assert [parse_size(size, "") for size in ("24GiB", "1.5 gb", 512, "2KiB")] == [24 * GIB, 1.5 * GIB, 512, 2048]


def test_recovery_works_under_a_compiler_too():
    faults.fail_above(model := tiny.model(), 35)
    options = reference.in_order(4, torch_compile=True, torch_compile_backend="eager")
    assert reference.trainer(model, EXAMPLES[:8], **options).train().metrics["train_oom_recoveries"] >= 1
    assert_equal(reference.weights(model), undisturbed(EXAMPLES[:8])[0])


def test_the_pass_and_the_longest_example_of_an_8b_llama_in_24_gib():
    fit = estimate_fit(shape := SHAPES["Llama-3.1-8B"], "24GiB", compare=False)
    assert fit.max_tokens_per_forward >= 8192 and fit.rows[0].total + fit.allowance <= 24 * GIB
    assert fit.rows[0].weights == pytest.approx(2 * 8.03e9, rel=0.01) and fit.rows[0].logits < GIB
    assert f"--max_tokens_per_forward {fit.max_tokens_per_forward}" in fit.flags
    (longest,) = fit.longest
    assert fit.longest_example == longest.tokens >= 40_000 and longest.total + fit.allowance <= 24 * GIB
    checkpoints = longest.tokens * shape.num_hidden_layers * shape.hidden_size * 2
    assert longest.host_memory <= checkpoints + 1.5 * GIB and 0.4 < longest.added_work < 0.5


def test_the_estimate_takes_dropout_and_the_optimizer():
    def row(**options):
        fit = estimate_fit(tiny.config(), "2GiB", tokens=128, checkpointing=False, compare=False, **options)
        return fit.rows[0], fit.flags

    (plain, _), (other, flags) = row(), row(lora_dropout=0.1, optim="paged_adamw_8bit")
    assert other.activations > plain.activations and other.optimizer * 4 == plain.optimizer
    assert "--lora_dropout 0.1" in flags and "--optim paged_adamw_8bit" in flags and "checkpointing" not in flags
    with pytest.raises(ValueError, match="adam_w is not a valid"):
        row(optim="adam_w")


def test_the_longest_example_by_the_estimate_trains_and_a_longer_one_does_not():
    """Wide enough that the buffers of the CPU's attention kernel, which no estimate sees, are a small part."""
    sizes = {"hidden_size": 64, "intermediate_size": 4096, "max_position_embeddings": 8192}
    fit = estimate_fit(tiny.config(**sizes), "24MiB", dtype="float32", device="cpu", lora_r=4, compare=False)
    longest = fit.longest_example

    def train(length):
        model = tiny.with_lora(tiny.model(**sizes))
        options = {"memory_limit": "24MiB", "optim": "adamw_torch", "max_tokens_per_forward": 32}
        return reference.trainer(model, tiny.examples([length]), **options).train()

    assert train(longest).global_step == 1
    with pytest.raises(torch.OutOfMemoryError, match="runs MLPs in tiles"):
        train(int(longest * 1.2))


def test_several_cards_get_the_way_with_the_least_traffic_that_fits():
    sizes = {"hidden_size": 2048, "intermediate_size": 7168, "num_hidden_layers": 48, "vocab_size": 1000}
    config = transformers.LlamaConfig(**sizes, max_position_embeddings=256)  # 2.9B parameters, in 43 GiB

    def fit(cards, limit):
        return estimate_fit(config, limit, method="full", compare=False, cards=cards)

    fits = [fit(2, "80GB"), fit(8, "24GB"), fit(8, "12GB"), fit(2, "12GB")]
    assert [one.longest[0].spread for one in fits] == ["DDP", "ZeRO-2", "FSDP2", "FSDP2 with its shards in RAM"]
    assert "needs 44 GiB of RAM" in fits[-1].verdict and "RAM" not in fits[-2].verdict
    assert fits[1].command.startswith("accelerate launch --num_processes 8 --use_deepspeed --zero_stage 2 -m hf_pack")
