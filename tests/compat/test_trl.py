"""TRL's trainers with the one line: the same updates and logs as without it, from the least work."""

import traceback
import warnings

import numpy as np
import pytest
import reference
import tiny
import torch
from datasets import Dataset
from reference import assert_equal

from hf_pack import enable_packing
from hf_pack.planning.prefixes import distinct_tokens

trl = pytest.importorskip("trl")

PROMPTS = [letter * 3 + "the same words follow" + "?" * (3 * at) for at, letter in enumerate("abcdefgh")]
PAIRS = [
    {"prompt": prompt, "chosen": "bcd"[: 1 + at % 3] * 2, "rejected": "xy" * (1 + at % 4)}
    for at, prompt in enumerate(PROMPTS)
]
DATA = {
    "SFT": [{"prompt": pair["prompt"], "completion": pair["chosen"]} for pair in PAIRS],
    "DPO": PAIRS,
    "Reward": PAIRS,
    "KTO": [
        {"prompt": pair["prompt"], "completion": pair[side], "label": side == "chosen"}
        for pair in PAIRS[:4]
        for side in ("chosen", "rejected")
    ],
}
SAMPLING = {"num_generations": 4, "max_completion_length": 8, "gradient_accumulation_steps": 4, "max_steps": 2}
STOPS = list(range(10, 22))  # so that answers differ in length


@pytest.fixture(autouse=True)
def several_chunks(monkeypatch):
    monkeypatch.setattr("hf_pack.compat.trl.CPU_CHUNK", 7)


def reward(completion_ids, **_):
    return [float(sum(ids) % 7) for ids in completion_ids]


def trained(name, line="before", *, lora=True, family="llama", kind=None, saved=None, dropout=0.0, **options):
    """The trainer after its run, with the tokens that its models `computed` and the `answers` that it sampled."""
    model = tiny.model(family, "sequence", num_labels=1) if name == "Reward" else tiny.model(family)
    if saved:  # TRL loads a separate reference by the model's name
        model.save_pretrained(saved)
        model = type(model).from_pretrained(saved)
    samples, answers, given = name not in DATA, [], {}
    if samples:
        options = SAMPLING | options
        given["reward_funcs"] = lambda completion_ids, prompts, **_: (
            answers.extend(zip(prompts, completion_ids, strict=True)) or reward(completion_ids)
        )
    if lora:
        given["peft_config"] = tiny.lora_config(target_modules=["q_proj", "o_proj"], lora_dropout=dropout)
    args = getattr(trl, f"{name}Config")(**reference.settings(per_device_train_batch_size=4, bf16=False) | options)
    data = Dataset.from_list([{"prompt": prompt} for prompt in PROMPTS] if samples else DATA[name])
    torch.manual_seed(0)
    trainer = (kind or getattr(trl, f"{name}Trainer"))(
        enable_packing(model) if line == "before" else model,
        args=args,
        train_dataset=data,
        processing_class=tiny.tokenizer(),
        **given,
    )
    if line == "after":
        enable_packing(trainer.model)
    if samples:
        trainer.eos_token_ids = trainer.generation_config.eos_token_id = STOPS
    trainer.computed, trainer.answers = [], answers
    for net in filter(None, [model, getattr(trainer, "ref_model", None)]):
        reference.watch_ids(net, lambda ids: is_a_check() or trainer.computed.append(ids.numel()))
    trainer.train()
    return trainer


def is_a_check():
    names = {frame.f_code.co_name for frame, _ in traceback.walk_stack(None)}
    return bool(names & {"verify", "_is_exact"})


def logs(trainer):
    timed = ("time", "second", "flos", "mfu", "memory")
    return [
        {name: value for name, value in entry.items() if not any(word in name for word in timed)}
        for entry in trainer.state.log_history
    ]


def assert_same_run(ours, stock):
    assert ours.answers == stock.answers
    assert_equal(reference.weights(ours.model), reference.weights(stock.model), 1e-4)
    for got, wanted in zip(logs(ours), logs(stock), strict=True):
        assert got == pytest.approx(wanted, rel=2e-3, abs=2e-4)


def least(trainer, per_update=16):
    """Sampling and training each compute every distinct prefix once."""
    texts = [np.array(tiny.tokenizer()(prompt)["input_ids"] + answer[:-1]) for prompt, answer in trainer.answers]
    return 2 * sum(map(distinct_tokens, reference.chunks(texts, per_update)))


def test_a_routers_loss_counts_once_however_many_chunks_the_head_takes():
    options = {"family": "mixtral", "router_aux_loss_coef": 0.5, "max_steps": 1}
    assert_same_run(trained("SFT", **options), trained("SFT", None, **options))


@pytest.mark.parametrize("name", ["SFT", "DPO", "KTO", "Reward"])
def test_the_run_is_the_same(name):
    ours, stock = trained(name), trained(name, None)
    assert_same_run(ours, stock)
    assert sum(ours.computed) < (0.9 if name in ("SFT", "KTO") else 0.6) * sum(stock.computed)


@pytest.mark.parametrize("line", ["before", "after"])
def test_a_separate_reference_is_packed_too_and_the_heads_see_targets_alone(line, tmp_path):
    runs, rows = [], []
    for way in (line, None):
        with _HeadRows() as counted:
            runs.append(trained("DPO", way, lora=False, saved=tmp_path, gradient_checkpointing=False))
        rows.append(counted.rows)
    assert_same_run(*runs)
    assert runs[0].computed[::2] == runs[0].computed[1::2]
    targets = sum(len(pair["chosen"]) + len(pair["rejected"]) + 2 for pair in PAIRS)
    assert rows[0] == 2 * targets < rows[1] / 4


class _HeadRows:
    def __enter__(self):
        function, self.rows, self.patch = trl.trainer.utils._ChunkedLogProbFunction, 0, pytest.MonkeyPatch()
        apply = function.apply

        def counting(hidden, *args):
            self.rows += len(hidden)
            return apply(hidden, *args)

        self.patch.setattr(function, "apply", counting)
        return self

    def __exit__(self, *_):
        self.patch.undo()


@pytest.mark.parametrize(("batch", "accumulation"), [(16, 1), (4, 4)])
def test_grpo_computes_little_more_than_the_least(batch, accumulation):
    options = {"per_device_train_batch_size": batch, "gradient_accumulation_steps": accumulation}
    ours, stock = trained("GRPO", **options), trained("GRPO", None, **options)
    assert_same_run(ours, stock)
    assert len({len(answer) for _, answer in ours.answers}) > 3
    assert sum(ours.computed) < 1.15 * least(ours) < sum(stock.computed) / 2


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("RLOO", {}),
        ("GRPO", {"loss_type": "grpo", "beta": 0.1, "num_iterations": 2, "mask_truncated_completions": True}),
        ("GRPO", {"steps_per_generation": 4, "gradient_accumulation_steps": 3, "max_steps": 3, "line": "after"}),
        ("GRPO", {"family": "qwen3_5_text", "loss_type": "dr_grpo", "max_steps": 1}),
    ],
    ids=str,
)
def test_sampling_trainers_make_the_same_updates(name, options):
    ours, stock = trained(name, **options), trained(name, **options | {"line": None})
    assert_same_run(ours, stock)
    assert sum(ours.computed) < 0.5 * sum(stock.computed)


class PerMicroBatch(trl.GRPOTrainer):
    def _compute_loss(self, model, inputs):
        return super()._compute_loss(model, inputs) / inputs["completion_mask"].sum()


@pytest.mark.parametrize(
    ("options", "said"),
    [({"loss_type": "bnpo"}, "bnpo"), ({"entropy_coef": 0.1}, "entropy bonus"), ({"kind": PerMicroBatch}, "code of")],
)
def test_a_loss_that_depends_on_the_micro_batch_keeps_trls(options, said):
    with pytest.warns(UserWarning, match=said):
        ours = trained("GRPO", max_steps=1, **options)
    assert_same_run(ours, trained("GRPO", None, max_steps=1, **options))


def test_a_false_promise_of_a_sum_stops_the_run_before_its_update():
    kind = type("Promising", (PerMicroBatch,), {"couples_examples": False})
    with pytest.raises(RuntimeError, match="couples_examples = True"):
        trained("GRPO", kind=kind)
    kind.couples_examples = True
    assert trained("GRPO", kind=kind, max_steps=1).state.global_step == 1


def test_dropout_stays_each_answers_own_and_says_how_to_share():
    with pytest.warns(UserWarning, match="disable_dropout=True"):
        noisy = trained("GRPO", dropout=0.1, max_steps=1)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "hf_pack")
        quiet = trained("GRPO", dropout=0.1, max_steps=1, disable_dropout=True)
    assert sum(quiet.computed) < 1.15 * least(quiet) < sum(noisy.computed) / 2
