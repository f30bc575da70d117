"""Scenarios under ZeRO, which every rank checks against one process. `test_distributed.py` launches this."""

import copy
import itertools
import json
import os
import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import deepspeed
import pytest
import reference
import seeing
import tiny
import torch
import torch.distributed as dist
import transformers
import whole_commands
from accelerate import DistributedType, PartialState
from accelerate.state import AcceleratorState
from evaluation.test_generation import GENERATES, assert_generates_as_alone, prompted
from objectives import test_preference
from on_ranks import BEYOND_LLAMA, FIVE, RANK, RANKS, assert_sees_as_one_process, assert_trains_as_one_process, run
from reference import assert_equal
from training.test_memory_levels import LONG_TAIL
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from hf_pack import DataCollatorForPacking, PackingArguments, PackingTrainer, enable_packing

FOLDER, STAGES = Path(sys.argv[1]), (1, 2, 3)
MANY_PASSES = {"max_tokens_per_forward": 20, "logits_chunk_tokens": 4, "per_batch": 2, "accumulation": 1}
AUTO = dict.fromkeys(["train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"], "auto")


def config(stage, offloads=False, **more):
    """With buckets so small that backward communicates on its way."""
    zero = {"stage": stage, "reduce_bucket_size": 2000, "stage3_param_persistence_threshold": 0}
    zero["contiguous_gradients"] = stage != 1
    if offloads:
        zero |= {name: {"device": "cpu"} for name in ["offload_optimizer", "offload_param"][: stage - 1 or 1]}
    return AUTO | {"zero_optimization": zero, "zero_force_ds_cpu_optimizer": False} | more


@contextmanager
def under(stage, **more):
    """Yields arguments. One process has one config, unless it is made to forget."""
    AcceleratorState._reset_state(reset_partial_state=True)
    yield {"deepspeed": config(stage, **more), "use_cpu": False}
    unset_hf_deepspeed_config()


def assert_trains_alike(stage, model, examples, head="causal", offloads=False, **options):
    stock = copy.deepcopy(model)
    with under(stage, offloads=offloads) as engine:
        trainer = assert_trains_as_one_process(model, stock, examples, head, **engine, **options)
        wanted = reference.mean_loss(stock, examples, head).item()
        assert trainer.evaluate(examples)["eval_loss"] == pytest.approx(wanted, rel=1e-4)
    assert trainer._session.report.packed
    return trainer


def updates():
    assert_trains_alike(1, tiny.model(tie_word_embeddings=True), tiny.examples(FIVE))
    assert_trains_alike(2, tiny.model(tie_word_embeddings=False), tiny.examples(FIVE), offloads=True, **MANY_PASSES)
    assert_trains_alike(3, tiny.model(tie_word_embeddings=True), tiny.examples(FIVE), **MANY_PASSES)


def every_stage():
    for stage, offloads in itertools.product((0, *STAGES), (False, True)):
        if stage or not offloads:
            full, adapted = tiny.model(tie_word_embeddings=offloads), tiny.with_lora(tiny.model())
            assert_trains_alike(stage, full, tiny.examples(FIVE), offloads=offloads, max_tokens_per_forward=20)
            options = MANY_PASSES | {"gradient_checkpointing": offloads, "offloads": offloads}
            assert_trains_alike(stage, adapted, tiny.examples(FIVE), **options)


def families():
    for stage, (family, head) in itertools.product((2, 3), BEYOND_LLAMA):
        assert_trains_alike(stage, tiny.model(family, head), tiny.examples(FIVE, head), head, **MANY_PASSES)


def images():
    for stage, order in itertools.product(STAGES, [range(8), (0, 3)]):
        models = seeing.model("qwen3_vl"), seeing.model("qwen3_vl")
        with under(stage) as engine:
            assert_sees_as_one_process("qwen3_vl", *models, order, **engine)


def sizing():
    for stage in STAGES:
        model, options = tiny.model(num_hidden_layers=6), {"per_batch": 11, "accumulation": 1}
        trainer = assert_trains_alike(stage, model, LONG_TAIL[-22:], memory_limit=f"{1500 + 200 * RANK}KiB", **options)
        assert trainer._session.passes.budget.basis == "measured on the device"


def preferences():
    for stage, lora, data in [(2, False, list), (3, False, iter), (3, True, list)]:
        model, stock = (test_preference.build("dpo", lora) for _ in range(2))
        options = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 1, "max_steps": 2, "max_length": 32}
        with under(stage) as engine:
            test_preference.assert_follows_the_formula("dpo", model, stock, RANKS, data, **engine, **options)


def partitioned_as_they_load():
    """A model and a reference. The model is evaluated and saved before it is trained, and trained twice."""
    stock, examples, folder = tiny.model(), tiny.examples(FIVE), FOLDER / "model"
    stock.save_pretrained(folder)
    dist.barrier()
    with under(3) as engine:
        args = PackingArguments(**reference.settings(**engine, **reference.in_order(2), **GENERATES))
        model, other = (transformers.AutoModelForCausalLM.from_pretrained(folder) for _ in range(2))
        assert not model.lm_head.weight.numel()
        trainer = PackingTrainer(model, args, train_dataset=examples)
        assert_generates_as_alone(stock, prompted(5), trainer)
        trainer.save_model(str(FOLDER / "early"))
        assert RANK or (FOLDER / "early/model.safetensors").read_bytes() == (folder / "model.safetensors").read_bytes()
        for _ in range(2):
            trainer.train()
            reference.descend(stock, reference.chunks(examples, 2 * RANKS))
        assert_equal(reference.whole_weights(model), reference.weights(stock), 1e-4)
        args = PackingArguments(**reference.settings(**engine, preference_beta=test_preference.BETA))
        pairs = test_preference.pairs(3)
        found = PackingTrainer(model, args, eval_dataset=pairs, ref_model=other).evaluate()["eval_loss"]
    start = tiny.model()
    wanted = [test_preference.formula("dpo", stock, start, pair).item() for pair in pairs]
    assert found == pytest.approx(sum(wanted) / 3, rel=1e-3)


def a_teacher_and_a_rank_without_examples():
    teacher, examples = tiny.model(num_hidden_layers=1), tiny.examples((5, 7, 6))
    teacher.save_pretrained(FOLDER / "teacher")
    dist.barrier()
    with torch.no_grad():
        got, taught = (reference.all_logits(one, examples)[0].log_softmax(-1) for one in (tiny.model(), teacher))
    divergences = (taught.exp() * (taught - got)).sum(-1).split([5, 7, 6])
    wanted, student = torch.cat([one[:-1] for one in divergences]).mean().item(), tiny.model()
    with under(3) as engine:
        args = PackingArguments(**reference.settings(**engine, **reference.in_order(1), learning_rate=0))
        teacher = transformers.AutoModelForCausalLM.from_pretrained(FOLDER / "teacher")
        records = [{"input_ids": one["input_ids"]} for one in examples]
        (trainer := PackingTrainer(student, args, train_dataset=records, teacher=teacher)).train()
        assert trainer.evaluate(records)["eval_loss"] == pytest.approx(wanted, rel=1e-4)


def resuming_needs_the_same_engine_and_rate():
    def trainer(**options):
        saving = {"save_strategy": "steps", "save_steps": 1, "output_dir": FOLDER / "run", "max_steps": 1}
        return reference.trainer(tiny.model(), tiny.examples(FIVE), **saving, **options)

    with under(2) as engine:
        del engine["deepspeed"]["gradient_clipping"]
        (first := trainer(**engine, max_grad_norm=0.25)).train()
        assert first.deepspeed.gradient_clipping() == 0.25
    with under(2) as engine:
        pytest.raises(ValueError, trainer(**engine, learning_rate=0.5).train, True).match("learning_rate=0.1, not 0.5")
    with under(3) as engine:
        pytest.raises(ValueError, trainer(**engine).train, True).match("under ZeRO-2 on 2 processes, and .* ZeRO-3")
    with under(2), mock.patch.dict(os.environ, ACCELERATE_USE_DEEPSPEED="false"):
        pytest.raises(ValueError, trainer().train, True).match("this run is without DeepSpeed")


def stock_trainers():
    """One rank's first batch has no padding, and so is not packed by `enable_packing`."""
    examples = tiny.examples((3, 5, 8, 8, 10, 7, 4, 6))
    for stage, collates, lora in itertools.product((2, 3), (False, True), (False, True)):
        stock = copy.deepcopy(model := tiny.with_lora(tiny.model()) if lora else tiny.model())
        padding = transformers.DataCollatorForSeq2Seq(tiny.tokenizer())
        collator = DataCollatorForPacking(model=model) if collates else enable_packing(model) and padding
        with under(stage) as engine:
            options = {"per_device_train_batch_size": 2, "train_sampling_strategy": "sequential"}
            transformers.Trainer(model, reference.stock_arguments(**options, **engine), collator, examples).train()
            reference.descend(stock, reference.chunks(examples, 2 * RANKS))
            assert_equal(reference.whole_weights(model), reference.weights(stock), 1e-4)


def grpo():
    """TRL gathers all weights to sample, and takes DeepSpeed's hooks off meanwhile."""
    from compat.test_trl import trained

    for stage, lora in [(2, True), (3, False), (3, True)]:
        weights = []
        for line in (None, "before"):
            with under(stage) as engine:
                trainer = trained("GRPO", line, lora=lora, gradient_accumulation_steps=2, **engine)
                weights.append(reference.whole_weights(trainer.model))
        assert_equal(*weights, 1e-4)


def auto_values_follow_the_defaults():
    """The rate for adapters is chosen after the arguments have filled in the config."""
    optimizer = {"type": "AdamW", "params": {"lr": "auto", "torch_adam": True}}
    with under(2, optimizer=optimizer, bf16={"enabled": "auto"}) as engine:
        settings = reference.settings(**engine, bf16=True, **reference.in_order(2))
        del settings["learning_rate"]
        given = {"train_dataset": tiny.examples(FIVE), "peft_config": tiny.lora_config()}
        with mock.patch("transformers.training_args.is_torch_bf16_gpu_available", lambda: True):
            (trainer := PackingTrainer(tiny.model(), PackingArguments(**settings), **given)).train()
    assert trainer.optimizer.param_groups[0]["lr"] == trainer.args.learning_rate == 3e-4


def _command(job, stage):
    folder = FOLDER / f"node{RANK}" if (FOLDER / "node0").exists() else FOLDER
    for kind, more in (("spread", ()), ("resumed", whole_commands.resuming(job))):
        with under(stage) as engine:
            (file := FOLDER / f"zero{RANK}.json").write_text(json.dumps(engine["deepspeed"]))
            whole_commands.run(folder, job, kind, "--deepspeed", str(file), *more)


if __name__ == "__main__":
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would be compiled, for minutes
    mock.patch.object(PartialState, "_prepare_backend", return_value=("gloo", DistributedType.MULTI_CPU)).start()
    run(
        globals() | {f"{job}-{stage}": partial(_command, job, stage) for job in whole_commands.JOBS for stage in STAGES}
    )
