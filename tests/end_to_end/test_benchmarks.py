"""The arithmetic behind the published figures, and that the pages show what is stored."""

import json
import math
import sys
import time

import pytest
import torch

from benchmarks import pages
from benchmarks.gpu import __main__ as gpu
from benchmarks.gpu import speed
from benchmarks.gpu.bench import Bench
from benchmarks.pace import Pace, Pause
from benchmarks.speed_tables import levelled
from benchmarks.training import contest
from benchmarks.workloads import SetUp


def test_pauses_are_not_counted_and_only_nearby_ones_give_the_rate():
    pace = Pace()
    pace.pauses = [Pause(0, 1, 999), Pause(9.5, 10.5, 100), Pause(14, 15, 200), Pause(30, 31, 999)]
    assert pace.figures(850, (10, 20)) == {"tokens_per_second": 100, "matmul_rate": 150}


def test_runs_are_compared_at_one_speed_of_the_machine():
    runs = [{"tokens_per_second": 50, "matmul_rate": 1}, {"tokens_per_second": 150, "matmul_rate": 3}, {"failed": "x"}]
    assert [run["speed"] for run in levelled(runs)[0]] == [100, 100, 0]


def test_hf_pack_takes_turns_with_the_fastest_other_and_medians_count():
    seconds, order = {"hf_pack": [1, 5, 2], "slow": [9], "fast": [4, 4, 8]}, []
    runs = contest(
        [SetUp(name, 1) for name in seconds],
        lambda own: order.append(own.name) or {"tokens": 8, "seconds": seconds[own.name].pop(0)},
    )
    assert order == ["hf_pack", "slow", "fast", *["hf_pack", "fast"] * 2] and [run["speed"] for run in runs] == [
        4,
        8 / 9,
        2,
    ]


def test_a_rival_climbs_to_its_best_batch_size_and_checkpoints_when_it_must(monkeypatch):
    speeds = {(2, False): 50, (4, False): 80, (8, True): 70, (16, True): 90, (32, True): 60, (64, True): 999}

    def measure(_, contender, size, checkpointing):
        if (size, checkpointing) not in speeds:
            raise torch.OutOfMemoryError
        return {"tokens_per_second": speeds[size, checkpointing]}

    monkeypatch.setattr(speed._Race, "_measure", measure)
    results = list(speed._Race(Bench(False, math.inf), None, None, [], []).raise_level("flattening"))
    assert [own.get("tokens_per_second") for own in results] == [50, 80, None, 70, 90, 60]
    late = list(speed._Race(Bench(False, 0.0), None, None, [], []).raise_level("padded"))
    assert speed.verdict([*results, *late, {"contender": "hf_pack", "tokens_per_second": 135}]) == {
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


@pytest.mark.parametrize("stage", gpu.STAGES)
def test_every_stage_of_the_gpu_command_is_rehearsed(stage, tmp_path):
    """The first is `test_gpu.py`, as far as it can run on a CPU."""
    passed = gpu.run(stage, Bench(True, time.monotonic() + 600), tmp_path)
    results = json.loads((tmp_path / f"{stage}.json").read_text())["results"]
    assert passed and results and not [result for result in results if "skipped" in result], results
    if stage.startswith("updates"):
        assert results[0]["passes"] == 1 and results[0]["computed"] < results[0]["tokens"] / 3
    if "lora" in stage:
        assert results[-1]["hf_pack_against_the_fastest"] > 0


@pytest.mark.parametrize(
    "page", [pages.ROOT / "README.md", *sorted(pages.DOCS.glob("*.md"))], ids=lambda page: page.name
)
def test_a_page_shows_the_stored_results(page):
    assert pages.filled(page.read_text()) == page.read_text()
