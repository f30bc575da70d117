"""Wherever a run is killed, and whatever is damaged afterwards, it resumes to the unbroken run's weights."""

import itertools
import os
import shutil
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest

from hf_pack.training import checkpoints
from training.test_resume import assert_identical, build

STEPS = {"max_steps": 3}
_WATCHERS = []


def _audit(event, arguments):
    if _WATCHERS and event in ("open", "os.rename", "os.mkdir", "os.remove", "os.rmdir"):
        _WATCHERS[0](str(arguments[0]))


def at_each_write(folder, run, then):
    """Runs once, and calls `then` on a copy of `folder` as a kill would leave it before each change to it."""
    if not hasattr(sys, "_audited"):
        sys._audited = sys.addaudithook(_audit)
    copies = {}

    def copy(path):
        watcher = _WATCHERS.pop()
        with suppress(OSError):  # another rank is moving files
            state = tuple(sorted((str(entry), entry.stat().st_size) for entry in folder.rglob("*") if entry.is_file()))
            if state not in copies:
                copies[state] = Path(shutil.copytree(folder, tempfile.mkdtemp(dir=folder.parent), dirs_exist_ok=True))
        _WATCHERS.append(watcher)

    _WATCHERS.append(copy)
    try:
        run()
    finally:
        _WATCHERS.clear()
    return [then(entry) for entry in copies.values()]


@pytest.mark.filterwarnings("ignore:.*earlier attempt")
def test_killed_at_each_write_over_an_earlier_attempt(tmp_path):
    build(folder := tmp_path / "run", learning_rate=0.5, **STEPS).train()
    unbroken, states = build(folder, save_total_limit=3, **STEPS), set()

    def resumes(copy):
        found = sorted(copy.glob("checkpoint-*"))
        assert [checkpoints.damage(path) for path in found] == [None] * len(found)
        assert (
            len([*copy.glob("_earlier/1/checkpoint-*"), *(path for path in found if checkpoints._number(path) <= 3)])
            == 3
        )
        if not found:
            return
        last = Path(checkpoints.to_resume(True, str(copy)))
        state = last.name, checkpoints._number(last), tuple(path.name for path in found)
        if state[1] > 3 and state not in states:  # this attempt has a checkpoint
            states.add(state)
            (resumed := build(copy, save_strategy="no", **STEPS)).train(True)
            assert_identical(resumed, unbroken)

    assert len(at_each_write(folder, unbroken.train, resumes)) > 30 and len(states) >= 3


@pytest.mark.parametrize("manifest", [True, False], ids=["ours", "0.1.0"])
def test_a_damaged_checkpoint_is_passed_over_by_name(manifest, tmp_path):
    (unbroken := build(tmp_path / "run", **STEPS)).train()
    names = ("model.safetensors", "optimizer.pt", "scheduler.pt", "rng_state.pth", "trainer_state.json")
    for name, missing in itertools.product(names, (False, True)):
        last = shutil.copytree(tmp_path / "run", folder := tmp_path / f"{name}{missing}") / "checkpoint-3"
        for path in () if manifest else folder.glob(f"*/{checkpoints.MANIFEST}"):
            path.unlink()
        (last / name).unlink() if missing else os.truncate(last / name, (last / name).stat().st_size // 2)
        with pytest.warns(UserWarning, match=f"checkpoint-3 is incomplete: {name} is"):
            assert checkpoints.to_resume("True", str(folder)) == str(folder / "checkpoint-2")
    with pytest.raises(ValueError, match="trainer_state.json is missing. Pass resume_from_checkpoint=True"):
        build(folder, **STEPS).train(last)
    with pytest.warns(UserWarning, match="incomplete"):
        (resumed := build(folder, **STEPS)).train(True)
    assert_identical(resumed, unbroken)


def test_rotation_keeps_the_best_and_the_newest(tmp_path):
    """The metric never changes, so the first checkpoint stays the best."""
    options = {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "targets", "greater_is_better": True}
    (trainer := build(tmp_path, max_steps=4, save_total_limit=2, load_best_model_at_end=True, **options)).train()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["checkpoint-1", "checkpoint-4"]
    assert trainer.state.best_model_checkpoint == str(tmp_path / "checkpoint-1")
