"""Steps, counts, inherited options and refusals of PackingTrainer."""

import copy
import inspect
import itertools
import pickle
import weakref

import numpy as np
import pytest
import reference
import tiny
import torch
import torch.nn.functional as F
import transformers
from datasets import Dataset
from reference import assert_equal

from hf_pack import DataCollatorForPacking, PackingArguments, PackingTrainer


def tagged(count, seed=0, longest=30):
    """Each example's first two tokens spell its number."""
    lengths = np.random.default_rng(seed).integers(1, longest, count)
    return [{"input_ids": [4 + number // 50, 4 + number % 50] + [9] * length} for number, length in enumerate(lengths)]


class Recording(PackingTrainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        if not inputs["pack"].dummy:
            numbers = [(own.input_ids[0] - 4) * 50 + own.input_ids[1] - 4 for own in inputs["pack"].examples]
            vars(self).setdefault("batches", []).append(numbers)
        return super().training_step(model, inputs, num_items_in_batch)

    @property
    def seen(self):
        return [number for batch in self.batches for number in batch]


def test_steps_schedule_and_counts_are_exact(capsys):
    options = {
        "max_length": 64,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "num_train_epochs": 3,
    }
    trainer = reference.trainer(tiny.model(), tiny.examples([16] * 96), lr_scheduler_type="linear", **options)
    with pytest.warns(UserWarning, match="only 18 updates, where the unpacked run has 72.*leave packing_ratio out"):
        metrics = trainer.train().metrics
    state = trainer.state
    assert (state.global_step, state.epoch, state.num_input_tokens_seen) == (18, 3.0, 4608)
    assert trainer.lr_scheduler.get_last_lr()[0] == 0
    assert (metrics["train_examples"], metrics["train_tokens"]) == (288, 4608)
    assert metrics["train_samples_per_second"] == pytest.approx(288 / metrics["train_runtime"], rel=1e-3)
    assert len(rates := reference.logged(trainer, "tokens_per_second")) == 18 and min(rates) > 0
    printed = capsys.readouterr().out
    for part in (
        "96 examples, 1,536 tokens",
        "ratio 4.00",
        "24 packs",
        "16.0 examples each, 6 per epoch, 18 in all",
        "unpacked: 4 each, 24 per epoch",
        "SDPA per example; matches",
    ):
        assert part in printed


@pytest.mark.parametrize("options", [{}, {"dataloader_num_workers": 2, "dataloader_persistent_workers": True}])
def test_each_example_is_seen_once_per_epoch_in_new_packs(options):
    trainer = reference.trainer(
        tiny.model(),
        tagged(101),
        kind=Recording,
        num_train_epochs=2,
        per_device_train_batch_size=3,
        gradient_accumulation_steps=4,
        **options,
    )
    trainer.train()
    assert sorted(trainer.seen[:101]) == sorted(trainer.seen[101:]) == list(range(101))
    assert len({frozenset(batch) for batch in trainer.batches}) > 0.9 * len(trainer.batches)
    assert trainer.state.global_step == trainer.state.max_steps


def test_max_steps_runs_that_many_and_one_example_is_enough():
    examples = tiny.examples([5])
    trainer = reference.trainer(tiny.model(), examples, max_steps=50, max_length=2048)
    before = trainer.evaluate(examples)["eval_loss"]
    assert trainer.train().global_step == 50 and trainer.evaluate(examples)["eval_loss"] < before / 2


@pytest.mark.parametrize("data_seed", [None, 7])
def test_ratio_one_reproduces_the_padded_trainers_curve(data_seed):
    examples, options = (
        tiny.examples(range(3, 25)),
        {
            "per_device_train_batch_size": 4,
            "num_train_epochs": 2,
            "optim": "adamw_torch",
            "learning_rate": 1e-2,
            "data_seed": data_seed,
        },
    )
    stock = transformers.Trainer(
        tiny.model(),
        reference.stock_arguments(**options),
        transformers.DataCollatorForSeq2Seq(tiny.tokenizer()),
        examples,
    )
    stock.train()
    ours = reference.trainer(tiny.model(), examples, packing_ratio=1, **options)
    ours.train()
    assert (
        reference.logged(ours) == pytest.approx(reference.logged(stock), rel=1e-4) and len(reference.logged(ours)) == 12
    )


@pytest.mark.parametrize(("family", "head"), [("llama", "causal"), ("bert", "masked"), ("bert", "sequence")])
@pytest.mark.parametrize(
    "options",
    [
        reference.in_order(4),
        reference.in_order(1, gradient_accumulation_steps=4),
        reference.in_order(4, max_tokens_per_forward=30),
        reference.in_order(1, packing_ratio=4),
    ],
    ids=["1x4", "4x1", "passes", "overflow"],
)
def test_an_update_does_not_depend_on_how_it_is_divided(family, head, options):
    model, examples = tiny.model(family, head), tiny.examples((2, 8, 33, 80, 12), head)
    stock = copy.deepcopy(model)
    reference.trainer(model, examples, **options).train()
    reference.descend(stock, reference.chunks(examples, 4), head)
    assert_equal(reference.weights(model), reference.weights(stock))


def test_a_micro_batch_without_targets_adds_nothing():
    model, examples = tiny.model(), [{"input_ids": [5, 6], "labels": [-100, -100]}, *tiny.examples([9])]
    stock = copy.deepcopy(model)
    with pytest.warns(UserWarning, match="1 training examples have no target"):
        reference.trainer(model, examples, **reference.in_order(1, gradient_accumulation_steps=2)).train()
    reference.descend(stock, [examples])
    assert_equal(reference.weights(model), reference.weights(stock))


def test_label_smoothing_means_what_it_meant():
    model, examples = tiny.model(), tiny.examples()
    stock, trainer = (
        copy.deepcopy(model),
        reference.trainer(model, examples, label_smoothing_factor=0.2, logits_chunk_tokens=5),
    )
    trainer.train()
    reference.descend(stock, [examples], smoothing=0.2)
    assert_equal(reference.weights(model), reference.weights(stock))
    metrics = trainer.evaluate(examples)
    assert metrics["eval_loss"] == pytest.approx(reference.mean_loss(stock, examples, smoothing=0.2).item(), rel=1e-5)
    assert metrics["eval_perplexity"] == pytest.approx(reference.mean_loss(stock, examples).exp().item(), rel=1e-4)


def smoothed(logits, labels, reduction):
    return F.cross_entropy(
        logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), label_smoothing=0.3, reduction=reduction
    )


class OwnLoss(PackingTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return smoothed(model(**inputs).logits, inputs["labels"], "mean")


@pytest.mark.parametrize(
    "how",
    [
        {
            "given": {
                "compute_loss_func": lambda out, labels, num_items_in_batch: (
                    smoothed(out.logits, labels, "sum") / num_items_in_batch
                )
            }
        },
        {"given": {"compute_loss_func": lambda out, labels, num_items_in_batch: smoothed(out.logits, labels, "mean")}},
        {"kind": OwnLoss},
    ],
    ids=["divides", "averages", "subclass"],
)
def test_a_users_loss_is_weighted_over_the_whole_update(how):
    model, examples = tiny.model(), tiny.examples()
    stock = copy.deepcopy(model)
    trainer = reference.trainer(
        model, examples, **how, **reference.in_order(3, gradient_accumulation_steps=2, max_tokens_per_forward=11)
    )
    trainer.train()
    reference.descend(stock, [examples], smoothing=0.3)
    assert_equal(reference.weights(model), reference.weights(stock))
    assert trainer.evaluate(examples)["eval_loss"] == pytest.approx(
        reference.mean_loss(stock, examples, smoothing=0.3).item(), rel=1e-5
    )


def test_neftune_noise_follows_each_examples_length():
    model, inputs = tiny.model(), []
    clean = model.get_input_embeddings().weight[5].detach().clone()
    model.model.layers[0].input_layernorm.register_forward_pre_hook(
        lambda layer, args: inputs.append(args[0][0].detach()) if layer.training else None
    )
    reference.trainer(
        model, [{"input_ids": [5] * 4}, {"input_ids": [5] * 100}], **reference.in_order(2, neftune_noise_alpha=5.0)
    ).train()
    largest = [float((part - clean).abs().max()) for part in inputs[-1].split([4, 100])]
    assert largest == pytest.approx([5 / np.sqrt(4 * 32), 5 / np.sqrt(100 * 32)], rel=0.05)


def test_sampling_strategies_keep_their_meaning():
    data = tagged(60)

    def run(strategy):
        trainer = reference.trainer(
            tiny.model(), data, kind=Recording, per_device_train_batch_size=3, train_sampling_strategy=strategy
        )
        trainer.train()
        assert sorted(trainer.seen) == list(range(60))
        return trainer

    def spread(trainer):
        return np.mean([np.ptp([len(data[number]["input_ids"]) for number in batch]) for batch in trainer.batches])

    assert run("sequential").seen == list(range(60))
    assert spread(run("group_by_length")) < spread(run("random")) / 3


@pytest.mark.parametrize("ratio", [1, "auto"])
def test_drop_last_drops_the_incomplete_batch_and_says_so(ratio, capsys):
    trainer = reference.trainer(
        tiny.model(),
        tiny.examples([6] * 10),
        packing_ratio=ratio,
        per_device_train_batch_size=4,
        dataloader_drop_last=True,
    )
    assert trainer.train().metrics["train_examples"] == 8
    assert "leaves out 2 examples" in capsys.readouterr().out


def test_liger_keeps_its_kernels_but_not_its_loss(monkeypatch):
    configs = []
    monkeypatch.setattr(transformers.trainer, "apply_liger_kernel", lambda model, config: configs.append(config))
    reference.trainer(tiny.model(), tiny.examples(), use_liger_kernel=True, liger_kernel_config={"rope": False}).train()
    assert configs == [{"rope": False, "fused_linear_cross_entropy": False}]


def test_plain_arguments_model_init_and_a_padding_collator_are_taken():
    examples = tiny.examples()
    collator = transformers.DataCollatorForSeq2Seq(tiny.tokenizer())
    trainer = PackingTrainer(
        None,
        reference.stock_arguments(),
        collator,
        examples,
        model_init=lambda: tiny.model(),
        peft_config=tiny.lora_config(init_lora_weights=True),
    )
    assert trainer.train().training_loss == pytest.approx(reference.mean_loss(tiny.model(), examples).item(), rel=1e-5)
    assert set(inspect.signature(transformers.TrainingArguments).parameters) < set(
        inspect.signature(PackingArguments).parameters
    )


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
@pytest.mark.parametrize("stock", [False, True])
def test_a_copy_made_after_mixed_precision_training_is_independent(stock, duplicate):
    model, examples, ids = tiny.model(), tiny.examples(), torch.tensor([[5, 6, 7]])
    args, collator = reference.stock_arguments(bf16=True), DataCollatorForPacking(model=model)
    (transformers.Trainer if stock else PackingTrainer)(model, args, collator, examples).train()
    twin, before = duplicate(model), model(ids).logits
    twin.lm_head.weight.data.zero_()
    assert not twin(ids).logits.any() and not twin(**DataCollatorForPacking(model=twin)(examples)).logits.any()
    assert torch.equal(model(ids).logits, before) and "completion_mask" in inspect.signature(model.forward).parameters


def test_model_init_leaves_one_model_in_memory():
    built, alive = [], []

    def build():
        built.append(weakref.ref(model := tiny.model()))
        return model

    class Count(transformers.TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            alive.append(sum(model() is not None for model in built))

    trainer = reference.trainer(None, tiny.examples(), given={"model_init": build, "callbacks": [Count]})
    trainer.train(), trainer.train()
    assert len(built) == 3 and alive == [1, 1]


def test_a_private_method_that_transformers_has_dropped_is_named(monkeypatch):
    overridden = [
        name for name in vars(PackingTrainer) if name[0] == "_" != name[1] and hasattr(transformers.Trainer, name)
    ]
    assert overridden
    for name in overridden:
        with monkeypatch.context() as patch, pytest.raises(ImportError, match=f"Trainer.{name}, which transformers"):
            patch.delattr(transformers.Trainer, name)
            reference.trainer(tiny.model())


def test_a_collator_that_does_more_than_pad_is_applied_to_each_example():
    def collate(records):
        return {"input_ids": torch.tensor([[5 + number for number in record["numbers"]] for record in records])}

    trainer = reference.trainer(
        tiny.model(), [{"numbers": [1, 2, 3]}, {"numbers": [4, 5]}], given={"data_collator": collate}
    )
    wanted = reference.mean_loss(tiny.model(), [{"input_ids": [6, 7, 8]}, {"input_ids": [9, 10]}])
    assert trainer.train().training_loss == pytest.approx(wanted.item(), rel=1e-5)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "wrap",
    [lambda data: lambda: iter(data), iter, lambda data: Dataset.from_list(data).to_iterable_dataset(3)],
    ids=["function", "generator", "datasets"],
)
def test_a_finite_stream_is_seen_once_with_its_tail(wrap, workers):
    class OneEpoch(transformers.TrainerCallback):
        def on_epoch_end(self, args, state, control, **kwargs):
            control.should_training_stop = True

    options = {
        "max_length": 64,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 4,
        "stream_buffer_size": 30,
    }
    trainer = reference.trainer(
        tiny.model(),
        wrap(tagged(101)),
        kind=Recording,
        given={"callbacks": [OneEpoch]},
        max_steps=99,
        dataloader_num_workers=workers,
        **options,
    )
    assert trainer.train().metrics["train_examples"] == 101
    assert sorted(trainer.seen) == list(range(101))


def test_an_endless_stream_is_read_only_a_little_ahead():
    counter = itertools.count()
    stream = ({"input_ids": [4 + number % 50] * 8} for number in counter)
    trainer = reference.trainer(tiny.model(), stream, max_steps=10, max_length=16, stream_buffer_size=50)
    assert trainer.train().metrics["train_examples"] == 160 and next(counter) < 160 + 50 + 128


def test_shared_prefixes_are_reported_and_can_be_turned_off(capsys):
    examples = [{"input_ids": list(range(10, 40)) + own["input_ids"]} for own in tiny.examples([10] * 8)]
    weights = []
    for share in (True, False):
        reference.trainer(model := tiny.model(), examples, share_prefixes=share).train()
        assert ("66% of the tokens are shared" in capsys.readouterr().out) is share
        weights.append(reference.weights(model))
    assert_equal(*weights)


def test_compiled_training_is_exact_and_never_recompiles():
    from torch._dynamo.utils import counters

    class Graphs(transformers.TrainerCallback):
        counts = []

        def on_step_end(self, *args, **kwargs):
            self.counts.append(counters["stats"]["unique_graphs"])

    torch._dynamo.reset()
    counters.clear()
    model, examples = tiny.with_lora(tiny.model("mistral")), tiny.examples(range(2, 20))
    stock = copy.deepcopy(model)
    options = reference.in_order(3, torch_compile=True, torch_compile_backend="aot_eager", gradient_checkpointing=True)
    reference.trainer(model, examples, given={"callbacks": [Graphs]}, **options).train()
    reference.descend(stock, reference.chunks(examples, 3))
    assert_equal(reference.weights(model), reference.weights(stock), 1e-4)
    assert Graphs.counts[0] == Graphs.counts[-1] > 0


def test_compiled_training_computes_no_filler():
    model, seen = tiny.model(), []

    class Watch(transformers.TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            reference.watch_ids(model, lambda ids: seen.append(ids.numel()))

    options = {"torch_compile": True, "torch_compile_backend": "eager", "max_tokens_per_forward": 4096}
    reference.trainer(model, tiny.examples(), given={"callbacks": [Watch]}, **options).train()
    assert seen == [34]


@pytest.mark.parametrize("container", [list, Dataset.from_list])
@pytest.mark.parametrize(
    ("records", "message"),
    [
        ([], "dataset is empty"),
        ([{"input_ids": [5, 6]}, {"input_ids": []}], "Example 1: input_ids is empty"),
        (
            [{"input_ids": [5, 6], "labels": [5, 6]}, {"input_ids": [5, 6], "labels": [5]}],
            "Example 1: labels has length 1",
        ),
        ([{"input_ids": [5, 6]}, {"input_ids": [5, 500]}], "Example 1: token id 500 is outside"),
        ([{"input_ids": [5, 6], "labels": [5, -100]}], "No example has a target"),
        ([{"input_ids": [5, 6], "pixel_values": [0.1]}], "'pixel_values' cannot be packed"),
        ([{"prompt": "a", "chosen": "b"}], "no 'rejected'"),
        ([{"text": "a"}], "Pass a tokenizer"),
    ],
)
def test_bad_data_is_refused_at_construction(records, message, container):
    with pytest.raises(ValueError, match=message):
        reference.trainer(tiny.model(), container(records))


@pytest.mark.parametrize(
    "options",
    [
        {"auto_find_batch_size": True},
        {"ddp_static_graph": True},
        {"optim": "lomo"},
        {"label_names": ["tags"]},
        {"dataloader_in_order": False, "dataloader_num_workers": 1},
        {"accelerator_config": {"split_batches": True}},
        {"packing_ratio": "dense"},
        {"packing_ratio": 0.01},
        {"overlong": "wrap"},
        {"max_length": 0},
        {"memory_limit": "lots"},
        {"max_tokens_per_forward": -1},
    ],
    ids=str,
)
def test_options_that_cannot_work_are_refused_by_name(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        reference.trainer(tiny.model(), tiny.examples(), **options)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("_n_gpu", 2, "DataParallel.*accelerate launch"),
        ("deepspeed", {"tensor_parallel": {"autotp_size": 2}}, "only ZeRO.*tensor_parallel"),
        ("parallelism_config", type("Config", (), {"cp_size": 2}), "cp_size"),
    ],
)
def test_other_kinds_of_parallelism_are_refused_by_name(name, value, message):
    args = reference.stock_arguments()
    setattr(args, name, value)
    with pytest.raises(ValueError, match=message):
        PackingTrainer(tiny.model(), args, train_dataset=tiny.examples())
