"""`use_liger_kernel` with the real library, where it is installed."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(importlib.util.find_spec("liger_kernel") is None, reason="needs liger-kernel")
def test_training_with_liger_equals_training_without():
    tests = Path(__file__).parent.parent
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tests.parent), *sys.path])}
    done = subprocess.run([sys.executable, tests / "with_liger.py"], env=environment, capture_output=True, text=True)
    assert "Liger agrees" in done.stdout, done.stderr[-3000:]
