"""Real runs of two and three processes, over gloo on the loopback interface."""

import json
import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import transformers
import whole_commands
from reference import assert_equal, exhaustive

OLD_TRAINER = not hasattr(transformers.Trainer, "_defer_fsdp_gradient_reduction")  # transformers 5.17
RUNS = {
    "ddp": (
        2,
        [
            "ddp_updates",
            "whatever_ran_before_gradients_are_joined",
            "ranks_that_nothing_joins_are_refused",
            "every_spelling_of_an_update_runs_the_same_passes",
            "a_router_loss_is_that_of_all_ranks",
            "ddp_lora_with_checkpointing",
            "every_level_in_one_update",
            "ddp_reduces_without_another_pass",
            "ddp_refuses_to_wait_for_frozen_parameters",
            "automatic_packs_make_the_one_process_updates",
            "objectives",
            "preferences",
            "stock_trainer_with_the_collator",
            "stock_trainer_with_enable_packing",
            "unfreezing",
            "a_hook_on_one_rank",
            "recovery_on_one_rank",
            "all_ranks_stop_when_one_cannot_recover",
            "resume_in_a_later_epoch",
            "killed_at_each_write",
            "resume_with_a_stream_per_rank",
            "generation",
            "streams",
            "tokenising_happens_once",
            "evaluation",
            "predictions",
        ],
    ),
    "fsdp": (
        2,
        ["fsdp_as_transformers_loads_it", "fsdp_updates_and_evaluation", "fsdp_generation", "fsdp_beyond_llama"],
    ),
    "fsdp, with more": (
        2,
        [
            "fsdp_with_a_users_loss",
            "fsdp_with_a_router_loss",
            "fsdp_unfreezing",
            "fsdp_objectives",
            "fsdp_preferences",
            "fsdp_images",
            "fsdp_on_every_level",
            "fsdp_sizes_its_passes_alike",
        ],
    ),
    "ddp, with images": (2, ["images"]),
    "plugin": (2, ["fsdp_in_bf16_as_accelerate_prepares_it"]),
    "three": (3, ["evaluation", "predictions", "ddp_lora_with_checkpointing"]),
}
# The ranks are forked once the libraries are imported, which takes longer than most scenarios. A launcher's store would
# listen on every interface, so they meet through a file instead.
START = """
import datetime, os, runpy, sys, torch.distributed as dist
from hf_pack import PackingTrainer
ranks, children = int(os.environ["WORLD_SIZE"]), []
for rank in range(ranks):
    if child := os.fork():
        children.append(child)
        continue
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank % int(os.environ["LOCAL_WORLD_SIZE"])))
    log = os.open(f"{sys.argv[1]}/log{rank}", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1), os.dup2(log, 2)
    dist.init_process_group("gloo", f"file://{sys.argv[1]}/store", datetime.timedelta(seconds=60), ranks, rank)
    runpy.run_path(os.environ["SCENARIOS"], run_name="__main__")
    sys.exit()
sys.exit(any([os.waitpid(child, 0)[1] for child in children]))
"""


@pytest.mark.parametrize("run", ["ddp", "fsdp", *exhaustive(*list(RUNS)[2:])])
def test_several_processes_do_what_one_does(run, tmp_path):
    if run.startswith("fsdp") and OLD_TRAINER:
        pytest.skip("this Trainer takes FSDP2 on GPUs only")
    ranks, scenarios = RUNS[run]
    if OLD_TRAINER:  # it cannot load an optimizer onto the device "cpu:0"
        scenarios = [name for name in scenarios if not name.startswith(("resume", "killed"))]
    launch(ranks, scenarios, tmp_path)


def test_every_command_saves_the_same_weights_on_one_process_and_on_two(tmp_path):
    whole_commands.prepare(tmp_path)
    whole_commands.run_all(tmp_path, ranks=1)
    launch(2, ["every_command"], tmp_path)
    for name in whole_commands.COMMANDS:
        one, two = (whole_commands.saved_weights(tmp_path / f"{name}-{ranks}") for ranks in (1, 2))
        assert_equal(two, one, 1e-5)
        assert (
            json.loads(next((tmp_path / f"{name}-1").glob("checkpoint-*/trainer_state.json")).read_text())[
                "global_step"
            ]
            > 2
        )
    whole_commands.assert_the_first_is_plain_descent(tmp_path)


@pytest.mark.parametrize(
    ("ranks", "script", "scenarios"),
    [
        (2, "on_deepspeed.py", "updates stock_trainers a_teacher_and_a_rank_without_examples lora-3"),
        *exhaustive(
            (2, "on_deepspeed.py", "every_stage families images sizing preferences grpo"),
            (2, "on_deepspeed.py", "partitioned_as_they_load resuming_needs_the_same_engine_and_rate all-1 qlora-3"),
            (2, "on_deepspeed.py", "auto_values_follow_the_defaults pairs-2"),
            (3, "on_deepspeed.py", "lora-1 qlora-2 all-3"),
            (3, "on_deepspeed.py", "all-2 pairs-3"),
            *((ranks, "on_ranks.py", "all-fsdp lora-shards pairs-fsdp qlora-offload") for ranks in (2, 3)),
        ),
    ],
)
def test_each_engine_does_what_one_process_does(ranks, script, scenarios, tmp_path):
    """A name such as "lora-3" is a whole command, and then the same resumed."""
    whole_commands.prepare(tmp_path)
    launch(ranks, scenarios.split(), tmp_path, script)
    for job in re.findall(r"(\w+)-", scenarios):
        whole_commands.assert_as_in_one_process(tmp_path, job)


def test_qlora_under_fsdp_is_loaded_in_slices_resumes_and_merges(tmp_path):
    whole_commands.prepare(tmp_path)
    launch(2, ["fsdp_qlora_command"], tmp_path)
    whole_commands.assert_as_in_one_process(tmp_path, "qlora")


def test_nodes_without_a_common_disk_each_have_whole_checkpoints(tmp_path):
    for node in (nodes := [tmp_path / "node0", tmp_path / "node1"]):
        whole_commands.prepare(node)
    launch(2, ["on_nodes_with_their_own_disks"], tmp_path, nodes=2)
    whole_commands.assert_as_in_one_process(nodes[0], "lora")
    first, second = (
        {path.name: path.read_bytes() for path in node.glob("lora-spread/checkpoint-2/*")} for node in nodes
    )
    assert first == second and {"rng_state_0.pth", "rng_state_1.pth", "optimizer.pt"} < set(first)


@pytest.mark.exhaustive
def test_when_a_rank_dies_the_other_ends_and_says_so(tmp_path):
    assert run_ranks(2, ["a_rank_dies"], tmp_path, nodes=2)
    assert "error: another process of this run has ended" in (tmp_path / "log0").read_text()


def launch(ranks, scenarios, tmp_path, script="on_ranks.py", nodes=1):
    code = run_ranks(ranks, scenarios, tmp_path, script, nodes)
    assert code == 0, "\n".join(log.read_text()[-3000:] for log in sorted(tmp_path.glob("log?")))
    for rank in range(ranks):
        assert json.loads((tmp_path / f"rank{rank}.json").read_text()) == dict.fromkeys(scenarios)


def run_ranks(ranks, scenarios, tmp_path, script="on_ranks.py", nodes=1):
    common = {
        "SCENARIOS": script,
        "DS_ACCELERATOR": "cpu",
        "WORLD_SIZE": ranks,
        "LOCAL_WORLD_SIZE": ranks // nodes,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": 0,
        "OMP_NUM_THREADS": 1,
    }
    common |= {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "HF_DATASETS_CACHE": tmp_path / "cache",
        "TMPDIR": tmp_path,
    }
    environment = os.environ | {name: str(value) for name, value in common.items()}
    command = [sys.executable, "-c", START, str(tmp_path), *scenarios]
    with subprocess.Popen(
        command, env=environment, cwd=Path(__file__).parent.parent, start_new_session=True
    ) as process:
        try:
            return process.wait(timeout=600)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
