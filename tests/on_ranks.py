"""Scenarios that every rank runs and checks against the one-process reference. `test_distributed.py` launches this."""

import contextlib
import copy
import gc
import itertools
import json
import os
import signal
import sys
import traceback
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import faults
import numpy as np
import pytest
import reference
import seeing
import tiny
import torch
import torch.distributed as dist
import transformers
import whole_commands
from evaluation.test_generation import GENERATES, assert_generates_as_alone, prompted
from objectives import test_preference
from objectives.test_objectives import CASES, assert_learns_the_plain_way
from reference import assert_equal
from remembered import remembering_verify
from trainer.test_trainer import Recording, tagged
from training import test_routers
from training.test_memory_levels import LONG_TAIL, every_level, on_levels
from training.test_resume import EXAMPLES, assert_identical, build
from training.test_updates import questions, train
from training.test_users_code import Unfreeze

from hf_pack.core.machine import gather
from hf_pack.model import slices
from hf_pack.model.parallel import Parallel
from hf_pack.model.towers import tower_parts
from hf_pack.planning.prefixes import distinct_tokens
from hf_pack.scripts import plain_errors
from hf_pack.training.checkpoints import damage

FOLDER = Path(sys.argv[1]) if __name__ == "__main__" else None
RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
FIVE = (2, 8, 33, 80, 12)
BEYOND_LLAMA = [("mixtral", "causal"), ("qwen3_5_text", "causal"), ("bert", "masked"), ("bert", "sequence")]
BEYOND_LLAMA += [("t5", "seq2seq")]


def assert_trains_as_one_process(model, stock, examples, head="causal", per_batch=1, accumulation=2, **options):
    trainer = reference.trainer(
        model, examples, **reference.in_order(per_batch, gradient_accumulation_steps=accumulation, **options)
    )
    metrics = trainer.train().metrics
    losses = reference.descend(stock, reference.chunks(examples, per_batch * accumulation * RANKS), head)
    assert_equal(reference.whole_weights(trainer.model), reference.weights(stock), 1e-4)
    assert reference.logged(trainer) == pytest.approx(losses, rel=1e-4) and metrics["train_examples"] == len(examples)
    return trainer


def ddp_updates():
    for (family, head), lengths in itertools.product(
        [("llama", "causal"), ("bert", "masked"), ("bert", "sequence")], [FIVE, (9,)]
    ):
        for options in (
            {},
            {"recover_from_oom": False, "max_tokens_per_forward": 10, "per_batch": 2, "accumulation": 1},
        ):
            assert_trains_as_one_process(
                tiny.model(family, head), tiny.model(family, head), tiny.examples(lengths, head), head, **options
            )


def whatever_ran_before_gradients_are_joined():
    examples = tiny.examples(FIVE)
    for before, precision in [("evaluate", {}), ("evaluate", {"bf16": True}), ("predict", {}), ("another trainer", {})]:
        model, stock = tiny.with_lora(tiny.model()), tiny.with_lora(tiny.model())
        trainer = reference.trainer(model, examples, **reference.in_order(3, logging_steps=9, **precision))
        if before == "another trainer":
            (earlier := reference.trainer(model, examples, learning_rate=0, **precision)).train()
            assert earlier.model_wrapped is not model
        else:
            getattr(trainer, before)(examples)
        assert [trainer.train().training_loss] == pytest.approx(reference.descend(stock, [examples]), rel=0.01)
        assert_equal(reference.weights(model), reference.weights(stock), 3e-3 if precision else 1e-4)
        assert_equal(*gather(reference.weights(model)), 0)


def every_command():
    whole_commands.run_all(FOLDER, RANKS)


def on_nodes_with_their_own_disks():
    """Each rank is the only one of its node."""
    whole_commands.run(FOLDER / f"node{RANK}", "lora", "spread")
    whole_commands.run(FOLDER / f"node{RANK}", "lora", "resumed", *whole_commands.resuming("lora"))


def a_rank_dies():
    class Die(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if RANK:
                os.kill(os.getpid(), signal.SIGKILL)

    with plain_errors("script"):
        reference.trainer(
            tiny.model(), tiny.examples(FIVE * 2), given={"callbacks": [Die]}, **reference.in_order(1)
        ).train()


def ranks_that_nothing_joins_are_refused():
    trainer = reference.trainer(tiny.model(), tiny.examples())
    with mock.patch.object(trainer.accelerator, "prepare_model", lambda model, **_: model):
        pytest.raises(ValueError, trainer.train).match("nothing would join their gradients")


def every_spelling_of_an_update_runs_the_same_passes():
    data, stock = questions(4, 8), tiny.model()
    reference.descend(stock, [data])
    runs = [train(data, size, 16 // size, max_tokens_per_forward=70) for size in (1, 4, 16)]
    for trainer, rows in runs:
        assert rows.updates == runs[0][1].updates
        assert_equal(reference.weights(trainer.model), reference.weights(stock))
    computed = sum(gather(sum(map(len, rows.updates[0]))))
    assert computed == distinct_tokens([np.array(own["input_ids"]) for own in data])
    assert_trains_as_one_process(tiny.model(), tiny.model(), data[:9], accumulation=4, recover_from_oom=False)


def a_router_loss_is_that_of_all_ranks():
    for data in (test_routers.DATA, test_routers.DATA[:1]):
        weights, loss = test_routers.stepped(test_routers.mixture(), data)
        trainer, _ = train(data, 2, 3, test_routers.mixture(), max_tokens_per_forward=30)
        assert_equal(reference.weights(trainer.model), weights)
        assert reference.logged(trainer) == pytest.approx([loss], rel=1e-5)


def fsdp_with_a_router_loss():
    model, stock = _sharded(False, False, family="mixtral", output_router_logits=True, router_aux_loss_coef=0.5)
    train(data := test_routers.DATA[:7], 4, 1, model, max_tokens_per_forward=30)
    whole = {name: weight.full_tensor() for name, weight in reference.weights(model).items()}
    assert_equal(whole, test_routers.stepped(stock, data)[0])


def ddp_lora_with_checkpointing():
    model = tiny.with_lora(tiny.model())
    assert_trains_as_one_process(
        model, copy.deepcopy(model), tiny.examples(FIVE), gradient_checkpointing=True, ddp_find_unused_parameters=False
    )


def automatic_packs_make_the_one_process_updates():
    from hf_pack.planning.sampler import Batching, PackSampler

    examples = tiny.examples([3 + 7 * number % 23 for number in range(17)])
    trainer = reference.trainer(model := tiny.model(), examples, max_length=50, per_device_train_batch_size=1)
    loader = trainer.get_train_dataloader()
    assert RANK or len(loader) == 3  # on one rank alone, this must not wait for the others
    packs = list(PackSampler(loader.source.lengths, Batching(50, seed=42)).plan(0))
    trainer.train()
    reference.descend(
        stock := tiny.model(), [[examples[at] for pack in own for at in pack] for own in reference.chunks(packs, RANKS)]
    )
    assert len(packs) == 5
    assert_equal(reference.weights(model), reference.weights(stock))


def objectives():
    for build_case in CASES.values():
        assert_learns_the_plain_way(build_case(), 12, RANKS)
    assert_learns_the_plain_way(CASES["negatives in a module"](), 12, RANKS, recover_from_oom=False)


def preferences():
    for loss in test_preference.LOSSES:
        models = (test_preference.build(loss, lora=loss == "dpo") for _ in range(2))
        test_preference.assert_follows_the_formula(loss, *models, RANKS, max_tokens_per_forward=30)


def fsdp_preferences():
    for lora, data in ((False, list), (True, iter)):
        model, stock = _sharded(tied=False, lora=lora)
        options = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 1, "max_steps": 2, "max_length": 32}
        start, new = copy.deepcopy(stock), test_preference.pairs(1, seed=3)
        trainer = test_preference.assert_follows_the_formula("dpo", model, stock, RANKS, data, **options)
        wanted = test_preference.formula("dpo", stock, start, new[0]).item()
        assert trainer.evaluate(new)["eval_loss"] == pytest.approx(wanted, rel=1e-3)


def fsdp_objectives():
    for name in ("weights", "distillation", "pairs", "coupled log-probabilities"):
        case = CASES[name]()
        case.model, stock = _sharded(tied=False, lora=False)
        case.model.config.distributed_config = SimpleNamespace(dp_replicate_size=1)  # read when accumulating
        assert_learns_the_plain_way(case, 24, RANKS, stock)


def stock_trainer_with_the_collator():
    from hf_pack import DataCollatorForPacking

    model, examples = tiny.model(), tiny.examples((3, 5, 8, 2, 10, 7, 4, 6))
    args = reference.stock_arguments(per_device_train_batch_size=2, train_sampling_strategy="sequential")
    transformers.Trainer(model, args, DataCollatorForPacking(model=model), examples).train()
    reference.descend(stock := tiny.model(), reference.chunks(examples, 4))
    assert_equal(reference.weights(model), reference.weights(stock))


def stock_trainer_with_enable_packing():
    from hf_pack import enable_packing

    weights, examples = [], tiny.examples((3, 5, 8, 8, 10, 7, 4, 6))  # one rank's first batch has no padding
    for model in (tiny.model(), enable_packing(tiny.model())):
        args = reference.stock_arguments(per_device_train_batch_size=2, train_sampling_strategy="sequential")
        transformers.Trainer(model, args, transformers.DataCollatorForSeq2Seq(tiny.tokenizer()), examples).train()
        weights.append(reference.weights(model))
    assert_equal(*weights)


def _sharded(tied, lora, **settings):
    """Units as accelerate makes them: each layer, the embeddings, the final norm with the head, and the root."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    base, mesh = tiny.model(tie_word_embeddings=tied, **settings), init_device_mesh("cpu", (RANKS,))
    model = tiny.with_lora(base) if lora else base
    stock = copy.deepcopy(model)
    for layer in base.model.layers:
        fully_shard(layer, mesh=mesh)
    if not tied:
        fully_shard(base.model.embed_tokens, mesh=mesh)
        fully_shard([base.model.norm, base.lm_head], mesh=mesh, reshard_after_forward=False)
    fully_shard(model, mesh=mesh)
    base._is_distributed_loading_by_transformers = True  # the one way in which the Trainer takes FSDP2 on a CPU
    return model, stock


def fsdp_updates_and_evaluation():
    for (tied, lora), lengths in [
        ((False, False), FIVE),
        ((True, False), (9,)),
        ((False, True), FIVE),
        ((False, True), (9,)),
    ]:
        (model, stock), examples = _sharded(tied, lora), tiny.examples(lengths)
        options = {"logits_chunk_tokens": 4, "max_tokens_per_forward": 20, "gradient_checkpointing": lora}
        trainer = assert_trains_as_one_process(model, stock, examples, per_batch=2, accumulation=1, **options)
        assert trainer.evaluate(examples)["eval_loss"] == pytest.approx(
            reference.mean_loss(stock, examples).item(), rel=1e-4
        )


def assert_sees_as_one_process(family, model, stock, order, **options):
    """Of two ranks, one has a pass without a picture, or has none at all."""
    reader, records = seeing.processor(family), [seeing.records(family)[at] for at in order]
    options = reference.in_order(len(order) // 2, max_tokens_per_forward=50, **options)
    (trainer := reference.trainer(model, records, given={"processing_class": reader}, **options)).train()
    if options.get("vision_tower") == "frozen":
        for part in tower_parts(stock).values():
            part.requires_grad_(False)
    examples = [seeing.processed(reader, record) for record in records]
    for name, gradient in reference.gradients(stock, seeing.mean_loss(stock, examples)).items():
        stock.get_parameter(name).data -= reference.LEARNING_RATE * gradient
    assert_equal(reference.whole_weights(trainer.model), reference.weights(stock), 1e-4)
    assert trainer.evaluate(records)["eval_loss"] == pytest.approx(seeing.mean_loss(stock, examples).item(), rel=1e-4)


def images():
    for order, options in itertools.product(
        [range(8), (0, 3)], [{}, {"recover_from_oom": False, "ddp_find_unused_parameters": False}]
    ):
        assert_sees_as_one_process("qwen3_vl", seeing.model("qwen3_vl"), seeing.model("qwen3_vl"), order, **options)


def fsdp_images():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    for family, order, tower in [
        ("qwen3_vl", range(8), "full"),
        ("gemma3", (0, 3), "full"),
        ("idefics3", range(8), "frozen"),
    ]:
        model, mesh = seeing.model(family), init_device_mesh("cpu", (RANKS,))
        layers = [part for part in model.modules() if isinstance(part, transformers.GradientCheckpointingLayer)]
        for part in tower_parts(model).values():
            part.requires_grad_(tower == "full")
        for part in (*layers, model):
            fully_shard(part, mesh=mesh)
        model._is_distributed_loading_by_transformers = True
        assert_sees_as_one_process(family, model, seeing.model(family), order, vision_tower=tower)


def every_level_in_one_update():
    model = tiny.with_lora(tiny.model())
    with on_levels(*every_level()):
        assert_trains_as_one_process(model, copy.deepcopy(model), tiny.examples(range(4, 80, 5)), per_batch=4)


def fsdp_on_every_level():
    for lora in (False, True):
        with on_levels(*every_level(embedding=False)):
            assert_trains_as_one_process(
                *_sharded(False, lora), tiny.examples(range(4, 80, 5)), per_batch=8, accumulation=1
            )


def fsdp_sizes_its_passes_alike():
    model, stock = _sharded(tied=False, lora=False, num_hidden_layers=6)
    options = {"per_batch": 11, "accumulation": 1, "memory_limit": f"{1300 + 200 * RANK}KiB"}
    trainer = assert_trains_as_one_process(model, stock, LONG_TAIL[-22:], **options)
    budget = trainer._session.passes.budget
    assert 20 < budget.tokens < 128 and budget.memory_plan.level_for(128).recomputed, budget
    assert gather((budget.tokens, budget.memory_plan)) == [(budget.tokens, budget.memory_plan)] * RANKS


def fsdp_with_a_users_loss():
    from trainer.test_trainer import smoothed

    model, stock = _sharded(tied=False, lora=False)
    given = {"compute_loss_func": lambda output, labels, **_: smoothed(output.logits, labels, "mean")}
    reference.trainer(model, examples := tiny.examples([9]), given=given).train()
    reference.descend(stock, [examples], smoothing=0.3)
    assert_equal({name: own.full_tensor() for name, own in reference.weights(model).items()}, reference.weights(stock))


def fsdp_as_transformers_loads_it():
    from transformers.distributed import DistributedConfig

    if RANK == 0:
        tiny.model().save_pretrained(FOLDER / "model")
    dist.barrier()
    model = transformers.AutoModelForCausalLM.from_pretrained(
        FOLDER / "model", distributed_config=DistributedConfig(fsdp_size=RANKS)
    )
    assert_trains_as_one_process(model, tiny.model(), tiny.examples(FIVE), logits_chunk_tokens=4)


@contextlib.contextmanager
def _accelerate_shards_on_a_cpu():
    """accelerate takes its FSDP plugin on GPUs only. Beyond that one condition, everything is its own code."""
    from accelerate.state import AcceleratorState, DistributedType, PartialState

    start = AcceleratorState.__init__

    def with_the_plugin(self, *args, fsdp_plugin=None, **kwargs):
        start(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            if self.mixed_precision != "no":
                fsdp_plugin.set_mixed_precision(self.mixed_precision)
            self.distributed_type = PartialState._shared_state["distributed_type"] = DistributedType.FSDP
            self.fsdp_plugin = fsdp_plugin

    with mock.patch.object(AcceleratorState, "__init__", with_the_plugin), mock.patch.dict(os.environ):
        yield


def fsdp_in_bf16_as_accelerate_prepares_it():
    def change(after, before):
        whole = {name: getattr(own, "full_tensor", own.clone)().float() for name, own in after.items()}
        return torch.cat([(whole[name] - own).flatten() for name, own in before.items()])

    examples = tiny.examples((12, 8, 33, 20, 12, 5, 17))
    for lora, tied, evaluates_first in [
        (False, False, False),
        (False, True, True),
        (True, False, True),
        (True, True, False),
    ]:
        base = tiny.model(tie_word_embeddings=tied).bfloat16().to(torch.bfloat16 if lora else torch.float32)
        model = tiny.with_lora(base) if lora else base
        stock = copy.deepcopy(model).float()
        before, first = reference.weights(stock), reference.mean_loss(stock, examples).item()
        options = {"fsdp": True, "fsdp_config": {"version": 2}, "bf16": True, "logits_chunk_tokens": 8}
        with _accelerate_shards_on_a_cpu():
            trainer = reference.trainer(
                model, examples, **reference.in_order(1, gradient_accumulation_steps=2, **options)
            )
            if evaluates_first:  # as the examples do
                assert trainer.evaluate(examples)["eval_loss"] == pytest.approx(first, rel=0.01)
            trainer.train()
            last = trainer.evaluate(examples)["eval_loss"]
        report = trainer._session.report
        assert Parallel.of(trainer.model).units and report.packed and report.exact and report.reason is None, report
        losses = reference.descend(stock, reference.chunks(examples, 2 * RANKS))
        assert reference.logged(trainer) == pytest.approx(losses, rel=0.01)
        assert last == pytest.approx(reference.mean_loss(stock, examples).item(), rel=0.01)
        Parallel.of(trainer.model).reshard()
        got, wanted = (change(reference.weights(own), before) for own in (trainer.model, stock))
        assert (got - wanted).norm() < 0.08 * wanted.norm(), (lora, tied, (got - wanted).norm() / wanted.norm())


def fsdp_beyond_llama():
    for family, head in BEYOND_LLAMA:
        model, stock, examples = tiny.model(family, head), tiny.model(family, head), tiny.examples(FIVE, head)
        with _accelerate_shards_on_a_cpu():
            options = {"fsdp": True, "max_tokens_per_forward": 20, "per_batch": 2, "accumulation": 1}
            trainer = assert_trains_as_one_process(model, stock, examples, head, **options)
            wanted = reference.mean_loss(stock, examples, head).item()
            assert trainer.evaluate(examples)["eval_loss"] == pytest.approx(wanted, rel=1e-4)
        assert len(Parallel.of(model).units) > 2 and trainer._session.report.packed
    with _accelerate_shards_on_a_cpu():
        assert_sees_as_one_process("gemma3", seeing.model("gemma3"), seeing.model("gemma3"), range(8), fsdp=True)


def fsdp_command(job, **config):
    flags = ("--fsdp", "true", "--fsdp_config", json.dumps(config))
    with _accelerate_shards_on_a_cpu(), mock.patch.object(torch.Tensor, "pin_memory", lambda own, **_: own):
        whole_commands.run(FOLDER, job, "spread", *flags)
        whole_commands.run(FOLDER, job, "resumed", *flags, *whole_commands.resuming(job))


def fsdp_qlora_command():
    """`whole_commands` has run it in one process."""
    held, keep = [], slices.keep_a_slice

    def noting(weight):
        keep(weight)
        held.append(weight.nbytes / (weight.quant_state.shape.numel() / 2))

    with mock.patch("hf_pack.model.quantising.keep_a_slice", noting):
        fsdp_command("qlora")
    assert held and max(held) < 1 / RANKS + 0.01


def ddp_reduces_without_another_pass():
    """Also with a communication hook, a gradient hook, and a layer that no rank uses."""
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    model, stock, examples, passes, buckets = tiny.model(), tiny.model(), tiny.examples((4, 8, 9, 7) * 2), [], []
    for own in (model, stock):
        own.spare = torch.nn.Linear(2, 2)
        torch.nn.init.ones_(own.spare.weight), torch.nn.init.ones_(own.spare.bias)
        own.model.layers[0].mlp.up_proj.weight.register_hook(lambda grad: grad * 0.5)
        own.couples_examples = False

    def counted(group, bucket):
        buckets.append(bucket.index())
        return allreduce_hook(group, bucket)

    class Watch(transformers.TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            trainer.model_wrapped.register_comm_hook(None, counted)
            reference.watch_ids(model, passes.append)

        def on_pre_optimizer_step(self, *args, **kwargs):
            assert model.spare.weight.grad is None

    trainer = reference.trainer(
        model, examples, given={"callbacks": [Watch]}, **reference.in_order(1, gradient_accumulation_steps=2)
    )
    trainer.train()
    reference.descend(stock, reference.chunks(examples, 4))
    assert_equal(reference.weights(model), reference.weights(stock), 1e-4)
    assert len(passes) == 2 and buckets == [0, 0]


def ddp_refuses_to_wait_for_frozen_parameters():
    class Freeze(transformers.TrainerCallback):
        def on_train_begin(self, *args, model, **kwargs):
            model.lm_head.requires_grad_(False)

    def train(finds, **options):
        given = {"callbacks": [Freeze]}
        (
            trainer := reference.trainer(
                tiny.model(), tiny.examples(FIVE), given=given, ddp_find_unused_parameters=finds, **options
            )
        ).train()
        return trainer.model.lm_head.weight

    with pytest.raises(ValueError, match="ddp_find_unused_parameters=True"):
        train(False)
    with pytest.MonkeyPatch.context() as patch:
        faults.only_yes_or_no(patch)  # so that real passes are run, in which the head is not yet frozen
        for recovers in (True, False):
            assert torch.equal(train(True, recover_from_oom=recovers), tiny.model().lm_head.weight)


def unfreezing(model=None):
    stock, examples = tiny.model(), tiny.examples(range(4, 12))
    model = model or tiny.model()
    for either in (model, stock):
        either.model.layers[0].requires_grad_(False)
    options = reference.in_order(2, ddp_find_unused_parameters=False, given={"callbacks": [Unfreeze]})
    reference.trainer(model, examples, **options).train()
    reference.descend(stock, [examples[:4]])
    reference.descend(stock.requires_grad_(True), [examples[4:]])
    got = {name: getattr(weight, "full_tensor", weight.clone)() for name, weight in reference.weights(model).items()}
    assert_equal(got, reference.weights(stock), 1e-4)


def fsdp_unfreezing():
    unfreezing(_sharded(tied=False, lora=False)[0])


def a_hook_on_one_rank():
    model = tiny.model()
    if RANK == 0:
        model.model.layers[0].register_forward_hook(lambda *_: None)
    trainer = assert_trains_as_one_process(model, tiny.model(), data := questions(2, 6), per_batch=2)
    assert trainer.evaluate(data)["eval_loss"] == pytest.approx(reference.mean_loss(model, data).item(), rel=1e-4)


def recovery_on_one_rank():
    examples = tiny.examples([4 + 5 * number % 17 for number in range(24)])
    for where, on_call in itertools.product(["forward", "backward"], [1, 4]):
        calls = faults.fail_once(model := tiny.model(), where, on_call if RANK == 1 else 0)
        trainer = assert_trains_as_one_process(model, tiny.model(), examples, per_batch=2, max_tokens_per_forward=32)
        assert calls and trainer._session.passes.budget.recoveries == (RANK == 1)


def all_ranks_stop_when_one_cannot_recover():
    faults.fail_above(model := tiny.model(), 50)
    with pytest.raises(torch.OutOfMemoryError, match=r"On rank 0: Example 1 \(80 tokens\)"):
        reference.trainer(model, tiny.examples((5, 80)), **reference.in_order(1)).train()


def streams():
    class OneEpoch(transformers.TrainerCallback):
        def on_epoch_end(self, args, state, control, **kwargs):
            control.should_training_stop = True

    data = tagged(101)

    def endless():
        return ({"input_ids": [4 + number // 50 % 50, 4 + number % 50, 9]} for number in itertools.count())

    def seen(source, **options):
        options = {"max_length": 32, "per_device_train_batch_size": 2, "stream_buffer_size": 40} | options
        trainer = reference.trainer(tiny.model(), source, kind=Recording, given={"callbacks": [OneEpoch]}, **options)
        steps = trainer.train().global_step
        assert len(set(gather(steps))) == 1
        return steps, sorted(number for own in gather(trainer.seen) for number in own)

    steps, numbers = seen(endless, max_steps=10, dataloader_num_workers=2)
    assert steps == 10 and len(set(numbers)) == len(numbers) > 300
    assert seen(lambda: iter(data), max_steps=99, gradient_accumulation_steps=2)[1] == list(range(101))
    assert seen(lambda: iter(data[:90] if RANK else data[90:]), max_steps=99)[1] == list(range(101))  # rank 0 runs dry


def resume_in_a_later_epoch():
    (unbroken := build(FOLDER / "run", gradient_accumulation_steps=1)).train()
    dist.barrier()
    (resumed := build(FOLDER / "again", gradient_accumulation_steps=1, save_strategy="no")).train(
        str(FOLDER / "run" / "checkpoint-6")
    )
    assert_identical(resumed, unbroken)


def killed_at_each_write():
    """Rank 0 looks at the folder before each of its own writes, while rank 1 is at any point of its."""
    from training.test_checkpoints import at_each_write

    unbroken = build(folder := FOLDER / "killed" / "run", max_steps=2, gradient_accumulation_steps=1)
    folder.mkdir(parents=True, exist_ok=True)
    seen = set() if RANK else at_each_write(folder, unbroken.train, lambda left: left)
    if RANK:
        unbroken.train()
    by_content = {tuple(sorted(own.name for own in left.glob("checkpoint-*"))): left for left in gather(seen)[0]}
    assert len(by_content) == 3
    for left in gather(seen)[0]:
        assert all((own / "rng_state_1.pth").exists() and not damage(own) for own in left.glob("checkpoint-*"))
    (resumed := build(by_content["checkpoint-1",], max_steps=2, gradient_accumulation_steps=1)).train(True)
    assert_identical(resumed, unbroken)


def resume_with_a_stream_per_rank():
    options = {"data": lambda: iter(EXAMPLES[RANK::RANKS]), "max_steps": 3, "max_length": 25}
    (unbroken := build(FOLDER / "streams", **options)).train()
    (resumed := build(FOLDER / "again", save_strategy="no", **options)).train(FOLDER / "streams" / "checkpoint-1")
    assert_identical(resumed, unbroken)


def generation():
    assert_generates_as_alone(tiny.model(), prompted())
    assert_generates_as_alone(tiny.model(), prompted(1))


def fsdp_generation():
    for lora in (False, True):
        model, stock = _sharded(tied=lora, lora=lora)
        trainer = reference.trainer(model, generation_batch_limit=2, **GENERATES)
        with mock.patch.object(model, "generate", wraps=model.generate) as generate:
            assert_generates_as_alone(stock, prompted(11), trainer)
        assert sum(len(call.kwargs["input_ids"]) for call in generate.call_args_list) < 11


def evaluation():
    from evaluation.test_evaluation import LENGTHS, SCORES, assert_metrics, expected_scores

    model = tiny.model("bert", "token")
    for lengths, batch_size in [(LENGTHS, 1), (LENGTHS, 3), (LENGTHS, 64), ((9,), 1)]:
        examples = tiny.examples(lengths, "token")
        best = reference.all_logits(model, examples, "token")[0].argmax(-1)
        labels = torch.tensor([label for own in examples for label in own["labels"]])
        wanted = expected_scores(best[labels != -100], labels[labels != -100])
        wanted |= {"loss": reference.mean_loss(model, examples, "token").item(), "examples": len(examples)}
        trainer = reference.trainer(model, eval_metrics=SCORES, per_device_eval_batch_size=batch_size, max_length=60)
        assert_metrics(trainer.evaluate(examples), wanted)
        assert_metrics(trainer.evaluate(iter(examples)), wanted)


def predictions():
    model, examples = tiny.model(), [{"input_ids": own["input_ids"]} for own in tiny.examples((*range(2, 13), 6, 30))]
    examples[11] = examples[4]
    faults.fail_once(model, "evaluation", 16 if RANK == 1 else 0)
    trainer = reference.trainer(
        model, max_length=20, overlong="truncate", per_device_eval_batch_size=1, eval_host_memory="1KiB"
    )
    logits = trainer.predict(examples).predictions
    assert len(logits) == 13 and [own.index for own in trainer.iter_predictions(examples)] == list(range(13))
    for row, example in zip(logits, examples, strict=True):
        wanted = tiny.model()(torch.tensor([example["input_ids"][:20]])).logits[0].detach().numpy()
        assert_equal(row[: len(wanted)], wanted)


def tokenising_happens_once():
    from datasets import Dataset

    from hf_pack.data import encode

    calls, texts = [], encode.text_of
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(encode, "text_of", lambda *args, **kwargs: calls.append(1) or texts(*args, **kwargs))
        reference.trainer(
            tiny.model(), Dataset.from_dict({"text": ["ab", "cde"] * 50}), given={"processing_class": tiny.tokenizer()}
        )
    assert [count >= 100 for count in gather(len(calls))] == [True, False]


def run(scenarios):
    assert dist.get_world_size() == RANKS > 1
    gc.freeze()
    mock.patch("hf_pack.model.runner.verify", remembering_verify).start()
    outcomes = {}
    for name in sys.argv[2:]:
        try:
            outcomes[name] = scenarios[name]()
        except BaseException:
            outcomes[name] = traceback.format_exc()
            raise
        finally:
            Path(sys.argv[1], f"rank{RANK}.json").write_text(json.dumps(outcomes))
    dist.destroy_process_group()


if __name__ == "__main__":
    reference.stock_arguments(ddp_timeout=60).device  # noqa: B018  starts the process group
    ways = {"fsdp": {}, "shards": {"state_dict_type": "SHARDED_STATE_DICT"}, "offload": {"cpu_offload": True}}
    jobs = itertools.product(whole_commands.JOBS, ways)
    run(globals() | {f"{job}-{way}": partial(fsdp_command, job, **ways[way]) for job, way in jobs})
