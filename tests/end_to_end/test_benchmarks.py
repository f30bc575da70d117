"""The arithmetic behind the published figures, and that the pages show what is stored."""

import json
import math
import shlex
import sys
import time
from unittest import mock

import pytest
import torch
from reference import exhaustive

from benchmarks import gpu, pages, tools
from benchmarks.gpu import Bench
from benchmarks.harness import SetUp, contest

# In miniature, these differ from another stage only in the size of a model that is then made tiny.
REPEATED_STAGES = ("lora-8b", "qlora-1b", "updates-1b")
# Stands in for unsloth, with the two calls of its interface and PEFT behind them.
UNSLOTH = """
import peft, transformers

class FastLanguageModel:
    def from_pretrained(name, dtype, **others):
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
        return model, transformers.AutoTokenizer.from_pretrained(name)

    def get_peft_model(model, use_gradient_checkpointing, **lora):
        return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **lora))
"""


def test_hf_pack_takes_turns_with_the_fastest_other_and_medians_count():
    seconds = {"hf_pack": [1, 5, 2], "slow": [9], "fast": [4, 4, 8], "slower": [10]}
    order, retired = [], []

    def run(set_up):
        order.append(set_up.name)
        return {"tokens": 8, "seconds": seconds[set_up.name].pop(0)}

    runs = contest([SetUp(name, 1) for name in seconds], run, retire=lambda set_up: retired.append(set_up.name))
    assert order == [*seconds, "hf_pack", "fast", "hf_pack", "fast"] and retired == ["slow", "slower"]
    assert [run["speed"] for run in runs] == [4, 8 / 9, 2, 0.8]


def test_a_rival_goes_up_to_its_best_batch_size_and_checkpoints_when_it_must():
    speeds = {(2, False): 50, (4, False): 80, (8, True): 70, (16, True): 90, (32, True): 60, (64, True): 999}

    def measure(set_up, checkpointing):
        if (set_up.batch_size, checkpointing) not in speeds:
            raise torch.OutOfMemoryError
        return {"tokens_per_second": speeds[set_up.batch_size, checkpointing]}

    with mock.patch.object(Bench, "reset_peak"):
        results = list(gpu.BatchSizeSearch(Bench(False, math.inf), measure).results("flattening"))
    assert [run.get("tokens_per_second") for run in results] == [50, 80, None, 70, 90, 60]
    late = list(gpu.BatchSizeSearch(Bench(False, 0.0), measure).results("padded"))
    assert gpu.verdict([*results, *late, {"contender": "hf_pack", "tokens_per_second": 135}]) == {
        "hf_pack_against_the_fastest": 1.5,
        "fastest": "flattening",
        "not_fully_measured": ["padded"],
    }


def test_the_gpu_command_saves_what_it_has_when_a_stage_fails(tmp_path, monkeypatch):
    def stage(bench):
        yield {"first": 1}
        assert json.loads((tmp_path / "tests.json").read_text())["results"] == [{"first": 1}]
        raise RuntimeError("the card fell off the bus")

    monkeypatch.setitem(gpu.STAGES, "tests", stage)
    monkeypatch.setenv("PATH", "")  # no git
    monkeypatch.setitem(gpu.STAGES, "job", lambda bench: iter([{"second": 2}]))
    monkeypatch.setattr(sys, "argv", ["gpu", "--miniature", "--output", str(tmp_path), "tests", "job"])
    with pytest.raises(SystemExit, match="^Failed: tests$"):
        gpu.main()
    failed, passed = (json.loads((tmp_path / f"{name}.json").read_text())["results"] for name in ("tests", "job"))
    assert "RuntimeError: the card" in failed[1]["failed"] and passed == [{"second": 2}]


@pytest.mark.parametrize(
    "stage",
    [
        *exhaustive("tests", "job"),
        *(stage for stage in gpu.STAGES if stage not in (*REPEATED_STAGES, "tools", "tests", "job")),
    ],
)
def test_every_stage_of_the_gpu_command_is_rehearsed(stage, tmp_path, monkeypatch):
    """The first is `test_gpu.py`, as far as it can run on a CPU."""
    monkeypatch.setattr(gpu, "CASES", gpu.CASES[::5])  # LoRA with checkpointing, and QLoRA without
    monkeypatch.setattr(gpu, "LONGEST", gpu.LONGEST[-1:])
    monkeypatch.setattr(gpu, "MIXTURES", {"gpt-oss-20b": 0})
    passed = gpu.run_stage(stage, Bench(True, time.monotonic() + 600), tmp_path)
    results = json.loads((tmp_path / f"{stage}.json").read_text())["results"]
    assert passed and results and not [result for result in results if "skipped" in result], results
    if stage in ("updates-8b", "hybrid", "mixture", "gemma4"):
        assert results[0]["passes"] == 1 and results[0]["computed"] < results[0]["tokens"] / 3
    if stage == "trl-1b":
        assert [run["computed"] < 1.5 * run["least"] for run in results if run["work"] == "GRPO"] == [True, False]
    if "lora" in stage:
        assert results[-1]["hf_pack_against_the_fastest"] > 0


def environment(folder, command):
    (python := folder / "bin" / "python").parent.mkdir(parents=True)
    python.write_text(f"#!/bin/sh\n{command}\n")
    python.chmod(0o755)


@pytest.mark.exhaustive
def test_the_stage_of_other_tools_is_rehearsed_and_reports_those_that_fail(tmp_path, monkeypatch):
    pytest.importorskip("trl")
    (tmp_path / "unsloth.py").write_text(UNSLOTH)
    (tmp_path / "axolotl.py").write_text("raise RuntimeError('You need a GPU.')")
    python = f'PYTHONPATH={shlex.quote(str(tmp_path))} exec {shlex.quote(sys.executable)} "$@"'
    commands = {"unsloth": python, "axolotl": python, "llamafactory": "echo 'Illegal instruction' >&2; exit 132"}
    for tool, command in commands.items():
        environment(tmp_path / "tools" / tool, command)
    monkeypatch.setenv(tools.VARIABLE, str(tmp_path / "tools"))
    monkeypatch.setattr(tools, "ON_GPU", {f"{tool}, group_by_length": (4,) for tool in commands})
    assert not gpu.run_stage("tools", Bench(True, time.monotonic() + 600), tmp_path)
    results = json.loads((tmp_path / "tools.json").read_text())["results"]
    assert len(results) == 8, results
    for ours, ran, raised, ended in (results[:4], results[4:]):
        assert ran["computed"] > ran["tokens"] == ours["tokens"] and ran["updates"] == ours["updates"]
        assert ours["against_the_fastest"] == ours["speed"] / ran["speed"]
        assert raised["failed"] == "RuntimeError: You need a GPU."
        assert ended["failed"] == "it ended with status 132: Illegal instruction"
    assert "| RuntimeError: You need a GPU. |" in pages.tools({"dolly": results[:4]})


def test_tools_that_are_not_installed_are_named(tmp_path, monkeypatch):
    monkeypatch.setenv(tools.VARIABLE, str(tmp_path))
    assert gpu.run_stage("tools", Bench(True, math.inf), tmp_path)
    results = json.loads((tmp_path / "tools.json").read_text())["results"]
    assert results == [{"name": name, "skipped": "not installed"} for name in ("axolotl", "llamafactory", "unsloth")]


def test_a_tool_that_hangs_is_ended(tmp_path):
    environment(tmp_path, "exec sleep 60")
    worker = tools.Worker(tmp_path / "bin" / "python", "axolotl", tmp_path, on_gpu=False)
    assert worker.run(tools.Job("", [], "", 1, 1, 8, "float32", 0), seconds=0.1) == {"skipped": "out of time"}
    worker.close()


@pytest.mark.parametrize(
    "change", [{"tokens": 89}, {"targets": 90}, {"trained_weights": 8}, {"checkpointing": True}, {"loss": 2.001}]
)
def test_a_tool_that_did_other_work_has_no_speed(change):
    work = {"tokens": 90, "targets": 20, "trained_weights": 16, "dtype": "float32", "checkpointing": False}
    ours = work | {"loss": 2.0, "updates": 1, "seconds": 1.0, "versions": {}}
    assert tools.checked(ours | {"loss": 2.00001}, ours)["seconds"] == 1.0
    ((name, value),) = change.items()
    assert tools.checked(ours | change, ours) == {
        "failed": f"other work: {name} {value}, not {ours[name]}",
        "versions": {},
    }


def test_a_packing_tool_gets_the_shortest_rows_that_keep_the_updates():
    assert tools.packs([600, 500, 300, 100], per_update=4, longest=1024) == (2, 808)
    assert tools.packs([600, 500, 300, 100], per_update=2, longest=1024) == (1, 808)


@pytest.mark.parametrize(
    "page", [pages.ROOT / "README.md", *sorted(pages.DOCS.glob("*.md"))], ids=lambda page: page.name
)
def test_a_page_shows_the_stored_results(page):
    assert pages.filled(page.read_text()) == page.read_text()
