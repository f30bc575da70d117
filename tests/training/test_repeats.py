"""Sizing on a CPU leaves out repeated arithmetic, and still finds the peak of the whole pass."""

import pytest
import reference
import tiny
import torch

from hf_pack import DataCollatorForPacking
from hf_pack.core.memory import MemoryLevel
from hf_pack.training import measuring
from hf_pack.training.counting import allocator_peak
from hf_pack.training.repeats import _Repeats, peak_without_repeats


@pytest.mark.parametrize(
    ("family", "head", "dtype", "level"),
    [
        ("llama", "causal", torch.float32, MemoryLevel()),
        ("llama", "causal", torch.bfloat16, MemoryLevel(4, 0, True)),
        ("gemma2", "causal", torch.float32, MemoryLevel(2)),
        ("lfm2", "causal", torch.float32, MemoryLevel()),
        ("bert", "masked", torch.float32, MemoryLevel()),
    ],
    ids=str,
)
def test_the_peak_is_never_below_that_of_the_whole_computation(family, head, dtype, level):
    depth = {} if family == "lfm2" else {"num_hidden_layers": 4}
    model = tiny.model(family, head, **depth).to(dtype).train()
    batch = reference.on_level(DataCollatorForPacking(model=model)(tiny.examples([120, 120, 30], head)), level)

    def step():
        model(**batch).loss.backward()

    step()
    assert (whole := allocator_peak(step)) <= peak_without_repeats(step) <= 1.05 * whole


def test_a_repeat_is_not_computed_but_is_charged_its_workspace():
    x = torch.ones(1, 1, 512, 8)

    def work():
        torch.nn.functional.scaled_dot_product_attention(x, x, x)
        held = torch.empty(2**20, dtype=torch.uint8)
        return held, torch.nn.functional.scaled_dot_product_attention(x, x, x)

    assert peak_without_repeats(work) == allocator_peak(work) > 2**20 + 2 * x.nbytes
    with _Repeats():
        assert not work()[1].any()


@pytest.mark.parametrize("kind", ["llama", "mixtral", "a user's layer"])
def test_a_run_is_sized_alike_and_a_router_or_a_users_layer_gets_real_values(kind, monkeypatch):
    def train():
        model = tiny.model("mixtral" if kind == "mixtral" else "llama")
        if kind == "a user's layer":
            mlp = model.model.layers[1].mlp
            mlp.__class__ = type("Own", (type(mlp),), {})
        options = {"memory_limit": "2MiB", "auto_checkpointing": False, "per_device_train_batch_size": 40}
        (trainer := reference.trainer(model, tiny.examples([20] * 40), **options)).train()
        return trainer._session.passes.budget.tokens, reference.weights(model)

    tokens, weights = train()
    calls = []
    monkeypatch.setattr(measuring, "FEW_WEIGHTS", 0)
    monkeypatch.setattr(measuring, "peak_without_repeats", lambda work: calls.append(1) or peak_without_repeats(work))
    fewer, trained = train()
    assert 0.9 * tokens <= fewer <= 1.03 * tokens < 800 and bool(calls) == (kind == "llama")
    reference.assert_equal(trained, weights)
