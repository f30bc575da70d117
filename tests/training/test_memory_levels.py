"""Each pass takes the cheapest way that fits, and every way gives the same gradient."""

import copy
from unittest import mock

import faults
import pytest
import reference
import tiny
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from model.test_exactness import with_prefixes
from reference import assert_equal

from hf_pack import DataCollatorForPacking, PackingTrainer, estimate_fit, verify_packing
from hf_pack.core.memory import MemoryLevel, MemoryPlan
from hf_pack.model import recompute
from hf_pack.model.recompute import savings_of
from hf_pack.training import budget, measuring, sizing
from hf_pack.training.budget import Budget
from hf_pack.training.counting import Counter, LiveBytes, allocator_peak
from hf_pack.training.forward import Request

MIB = 2**20
LONG_TAIL = tiny.examples([*(8 + number % 9 for number in range(99)), 128])
TOP = MemoryLevel(2, 2, True)


def every_level(embedding=True):
    """Passes of 14 tokens, and a level higher for every 10 more."""
    memory_plan = MemoryPlan.of(2, 2, True, embedding)
    memory_plan.max_tokens[:-1] = [14 + 10 * index for index in range(len(memory_plan.levels) - 1)]
    return 14, memory_plan


def on_levels(tokens, memory_plan):
    return mock.patch.object(sizing, "size_passes", lambda *_: Budget(tokens, "given", copy.deepcopy(memory_plan)))


def gradients_on(level, model, examples, seed=0):
    batch = DataCollatorForPacking(model=model, share_prefixes=True)(examples)
    verify_packing(model)
    torch.manual_seed(seed)
    return reference.gradients(model, model(**reference.on_level(batch, level)).loss)


class Runs(transformers.TrainerCallback):
    """How often the layers run forward for each token, and the peak of the tensors."""

    def __init__(self, model):
        self.model, self.layers, self.tokens, self.peak = model, 0, 0, 0

    def on_train_begin(self, *args, **kwargs):
        for layer in (layers := self.model.get_decoder().layers):
            layer.self_attn.register_forward_pre_hook(
                lambda _, __, named: self._add(named, len(layers)), with_kwargs=True
            )

    def on_step_begin(self, *args, **kwargs):
        self.live = LiveBytes(self.model.parameters()).__enter__()

    def on_step_end(self, *args, **kwargs):
        self.live.__exit__(None, None, None)
        self.peak = max(self.peak, self.live.peak)

    def _add(self, named, layers):
        self.layers += named["hidden_states"].shape[1] / layers
        self.tokens += named["hidden_states"].shape[1] / layers * (torch._C._current_graph_task_id() < 0)

    @property
    def per_token(self):
        return self.layers / self.tokens


@pytest.mark.parametrize(
    ("family", "head"),
    [
        *((family, "causal") for family in ("llama", "qwen3", "gemma2", "gemma3_text", "gpt_oss", "mixtral")),
        *((family, "causal") for family in ("gpt2", "qwen3_5_text", "bloom")),
        ("bert", "sequence"),
        ("esm", "masked"),
        ("t5", "seq2seq"),
    ],
)
def test_every_level_gives_the_reference_gradient(family, head):
    model = tiny.model(family, head).train()
    examples = with_prefixes() if head == "causal" else tiny.examples(head=head)
    wanted = reference.gradients(model, reference.mean_loss(model, examples, head))
    for level in (MemoryLevel(1), MemoryLevel(2, 1), MemoryLevel(4, 4, True)):
        assert_equal(gradients_on(level, model, examples), wanted, 1e-4)
    assert verify_packing(model).strategy.tiles and not model.is_gradient_checkpointing


@pytest.mark.parametrize("kind", ["full", "lora", "qlora", "own checkpointing", "padded fallback"])
def test_all_levels_in_one_update(kind, monkeypatch):
    def build():
        base = tiny.quantised() if kind == "qlora" else tiny.model()
        return base if kind == "full" else tiny.with_lora(base)

    if kind == "padded fallback":
        monkeypatch.setattr("hf_pack.model.verification._can_be_flat", lambda _: False)
    examples, model, stock = [*tiny.examples(range(4, 80, 5)), *with_prefixes()], build(), build().train()
    options = reference.in_order(len(examples), gradient_checkpointing=kind == "own checkpointing")
    with on_levels(*every_level()), mock.patch.object(recompute, "_fetch", wraps=recompute._fetch) as fetch:
        reference.trainer(model, examples, **options).train()
    reference.descend(stock, [examples])
    assert_equal(reference.weights(model), reference.weights(stock), 1e-4)
    assert fetch.call_count >= 10


def test_recomputing_and_offloading_draw_the_same_dropout():
    model = tiny.with_lora(tiny.model(attention_dropout=0.2), lora_dropout=0.3).train()
    wanted = gradients_on(MemoryLevel(), model, with_prefixes())
    assert_equal(gradients_on(MemoryLevel(2, 1), model, with_prefixes()), wanted, 1e-6)
    with pytest.raises(AssertionError):
        assert_equal(gradients_on(MemoryLevel(), model, with_prefixes(), seed=1), wanted)


def test_tiles_get_the_gradient_of_the_dropout_that_they_drew(monkeypatch):
    model = tiny.with_lora(tiny.model(attention_dropout=0.2), lora_dropout=0.3).train()
    got, after = gradients_on(TOP, model, with_prefixes()), torch.rand(1)
    monkeypatch.setattr(
        "hf_pack.model.recompute.in_tiles", lambda f, x, _: torch.cat([f(own) for own in x.chunk(8, 1)], 1)
    )
    assert_equal(got, gradients_on(MemoryLevel(tiled=True), model, with_prefixes()))
    assert torch.rand(1) == after


def test_tiles_compute_a_closing_mlp_no_more_often_than_checkpointing():
    model, examples, calls = tiny.model().train(), tiny.examples([64]), []
    batch = DataCollatorForPacking(model=model)(examples)
    verify_packing(model)
    with mock.patch(
        "hf_pack.model.fusing.gated", side_effect=lambda _, gate, up, __: calls.append(gate.shape[1]) or gate * up
    ):
        model(**reference.on_level(batch, TOP)).loss.backward()
    assert calls == [8] * (8 * 2 * 2)  # tiles, layers, and forward and backward


def test_hooks_and_switches_are_as_in_the_forward_pass():
    def gradients(level):
        model, kept = tiny.with_lora(tiny.model()).train(), []
        mlp, batch = model.get_decoder().layers[0].mlp, DataCollatorForPacking(model=model)(tiny.examples())
        verify_packing(model)
        mlp.down_proj.lora_A["default"].weight.register_hook(lambda grad: grad * 0.1)
        hook = mlp.up_proj.register_forward_hook(lambda *call: kept.append(call[2].square().mean()) or call[2] * 2)
        loss = model(**reference.on_level(batch, level)).loss + kept[0]
        hook.remove()
        mlp.gate_proj.set_scale("default", 0.5)
        return reference.gradients(model, loss)

    assert_equal(gradients(TOP), gradients(MemoryLevel()))


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.integers(1, 40), st.integers(300, 30_000), st.integers(1, 20_000), st.integers(0, 200))
def test_every_length_gets_a_level_that_fits_and_nearly_the_cheapest(layers, room, longest, chunk):
    def share(level, tokens):
        kept = (layers - level.recomputed) * 10 + level.recomputed - level.offloaded + (4 if level.tiled else 9)
        return (tokens * kept + min(tokens, chunk)) / (10 * room)

    memory_plan = MemoryPlan.of(layers, layers, True)
    tokens, fits = budget.size_memory_plan(
        memory_plan, [share], [], longest=longest, wanted=max(longest, 500), efficient=32
    )
    assert fits == (share(memory_plan.levels[-1], longest) <= 1) and memory_plan.max_tokens == sorted(
        memory_plan.max_tokens
    )
    for length in [tokens, *range(longest, 31, -1 - longest // 40)] if fits else ():
        assert share(memory_plan.level_for(length), length) <= 1.02
        index = memory_plan.levels.index(memory_plan.level_for(length))
        assert index < 3 or share(memory_plan.levels[index - 3], length) > 0.9


def deep():
    return tiny.with_lora(tiny.model(num_hidden_layers=12, max_position_embeddings=4096))


def limit_that_holds(model, tokens):
    options = {"dtype": "float32", "device": "cpu", "compare": False, "checkpointing": False, "lora_r": 4}
    return int(estimate_fit(model.config, 1, max_length=tokens, tokens=tokens, **options).rows[0].total / 0.92)


def test_one_long_example_does_not_make_the_others_recompute(capsys):
    model, stock, examples = deep(), deep(), tiny.examples([*(12 + 7 * number % 51 for number in range(50)), 375])
    runs, limit = Runs(model), limit_that_holds(model, 150)
    reference.trainer(model, examples, given={"callbacks": [runs]}, memory_limit=str(limit), max_length=375).train()
    assert 1.05 < runs.per_token < 1.15 and 0.75 * limit < runs.peak < limit
    assert "1 examples over" in capsys.readouterr().out
    stock.set_attn_implementation("sdpa")
    reference.descend(stock, [examples])
    assert_equal(reference.weights(model), reference.weights(stock))


def test_examples_a_little_too_long_recompute_only_some_layers():
    runs, limit = Runs(model := deep()), limit_that_holds(model, 200)
    reference.trainer(
        model, tiny.examples([280] * 2), given={"callbacks": [runs]}, memory_limit=str(limit), max_tokens_per_forward=32
    ).train()
    assert 1.2 < runs.per_token <= 1.5 and runs.peak < limit


@pytest.mark.parametrize(
    "build", [tiny.quantised, lambda **settings: tiny.model("mixtral", **settings)], ids=["4-bit", "experts"]
)
def test_a_limit_holds_for_models_whose_passes_need_values(build):
    runs = Runs(model := tiny.with_lora(build(num_hidden_layers=4), target_modules=["q_proj", "v_proj"]))
    reference.trainer(
        model, LONG_TAIL[-9:], max_length=128, given={"callbacks": [runs]}, memory_limit="1600KiB"
    ).train()
    assert runs.per_token > 1 and runs.peak < 1600 * 1024


@pytest.mark.parametrize(
    ("limit", "says"), [(None, "not needed: every example fits"), ("1MiB", "not needed for short passes")]
)
def test_a_users_checkpointing_is_kept_and_remarked_on(limit, says, capsys):
    runs = Runs(model := tiny.with_lora(tiny.model(num_hidden_layers=6)))
    options = {"memory_limit": limit, "gradient_checkpointing": True}
    reference.trainer(model, LONG_TAIL[-9:], max_length=128, given={"callbacks": [runs]}, **options).train()
    assert runs.per_token == pytest.approx(2) and says in capsys.readouterr().out


def test_running_out_of_memory_raises_the_memory_level():
    model, stock, examples = deep(), deep(), tiny.examples([12, 128, 9, 10])
    trainer = reference.trainer(model, examples, **reference.in_order(2))
    with faults.SmallCard(model, 1.5 * MIB), pytest.warns(UserWarning, match=r"now recomputes \d+ of 12 layers"):
        trainer.train()
    reference.descend(stock, reference.chunks(examples, 2))
    assert_equal(reference.weights(model), reference.weights(stock))
    assert trainer._session.passes.budget.memory_plan.level_for(19) == MemoryLevel()


@pytest.mark.exhaustive
def test_host_memory_is_checked_before_the_first_step(monkeypatch, capsys):
    def on_the_device(step):  # a CPU's allocator would count the host's part too
        with LiveBytes(model.parameters()) as live:
            step()
        return live.peak

    for module in (budget, sizing):
        monkeypatch.setattr(module, "has_host", lambda _: True)
    monkeypatch.setattr(measuring, "allocator_peak", on_the_device)
    model, examples = tiny.with_lora(tiny.model(num_hidden_layers=6, max_position_embeddings=512)), tiny.examples([500])
    options = {"memory_limit": "1200KiB", "logits_chunk_tokens": 32, "max_tokens_per_forward": 32}
    reference.trainer(model, examples, **options).train()
    assert "of host memory" in capsys.readouterr().out
    monkeypatch.setattr(sizing, "free_host_bytes", lambda: 100_000)
    with pytest.raises(torch.OutOfMemoryError, match="would take 375.0 KiB of host memory, and this process can have"):
        reference.trainer(model, examples, **options).train()


def test_only_a_frozen_untied_embedding_moves_and_it_comes_back():
    frozen, tied = (tiny.with_lora(tiny.model(tie_word_embeddings=own)) for own in (False, True))
    assert recompute.movable_embedding(tied) is recompute.movable_embedding(tiny.model()) is None
    table = recompute.movable_embedding(frozen)
    with mock.patch.object(table, "cpu") as away, mock.patch.object(table, "to") as back, pytest.raises(KeyError):  # noqa: SIM117
        with measuring.placed_for(frozen, MemoryLevel(host_embedding=True)):
            assert away.called and not back.called
            raise KeyError
    assert back.call_args == mock.call(table.weight.device) and "forward" not in vars(table)


@pytest.mark.parametrize(
    ("family", "level"),
    [("llama", MemoryLevel()), ("gemma3_text", MemoryLevel(2)), ("llama", MemoryLevel(6, 0, True))],
    ids=str,
)
def test_the_count_is_the_allocators_peak_on_every_level(family, level):
    kinds = (
        {"layer_types": ["sliding_attention", "sliding_attention", "full_attention"] * 2} if family != "llama" else {}
    )
    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 6, "max_position_embeddings": 1024}
    model = tiny.with_lora(tiny.model(family, **sizes, **kinds)).train()
    batch = reference.on_level(DataCollatorForPacking(model=model)(tiny.examples([1000])), level)

    def step():
        model(**batch, pack_request=Request()).loss.backward()

    step()
    counted = Counter(model).peak(step, savings_of(model.get_base_model(), level))
    assert counted == pytest.approx(allocator_peak(step), rel=0.05)


def test_a_loss_that_sees_the_batch_whole_gets_a_level_for_each_pass():
    class Whole(PackingTrainer):
        def compute_loss(self, model, inputs, **kwargs):
            return super().compute_loss(model, inputs, **kwargs)

    examples, model = tiny.examples(range(4, 80, 9), "sequence"), tiny.model("bert", "sequence")
    with (
        on_levels(*every_level(embedding=False)),
        mock.patch.object(recompute, "_fetch", wraps=recompute._fetch) as fetch,
    ):
        reference.trainer(model, examples, kind=Whole, **reference.in_order(len(examples))).train()
    reference.descend(stock := tiny.model("bert", "sequence"), [examples], "sequence")
    assert_equal(reference.weights(model), reference.weights(stock))
    assert fetch.called


def test_a_users_code_in_an_mlp_is_not_tiled():
    model, examples = tiny.model().train(), tiny.examples()
    model.steer, mlp = torch.nn.Parameter(torch.ones(model.config.hidden_size)), model.model.layers[0].mlp
    mlp.forward = lambda x, inner=mlp.forward: inner(x) * model.steer
    wanted = reference.gradients(model, reference.mean_loss(model, examples, "causal"))
    assert_equal(gradients_on(TOP, model, examples), wanted)


@pytest.mark.parametrize("family", ["mixtral", "llama4_text"])
def test_experts_that_flatten_or_jitter_their_input_are_tiled(family):
    model, examples = tiny.model(family, router_jitter_noise=1e-6, intermediate_size_mlp=32).train(), tiny.examples()
    assert_equal(gradients_on(TOP, model, examples), gradients_on(MemoryLevel(), model, examples), 1e-4)
    assert verify_packing(model).strategy.tiles
