import gc
import itertools
import os
import tempfile
from contextlib import nullcontext
from unittest import mock

import pytest
import torch

os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
FINISHED = itertools.count()
VERIFYING = ("test_verification", "test_precision", "test_own_loss", "test_gpu", "test_pretrained")


def pytest_configure(config):
    if os.environ.get("PYTEST_XDIST_WORKER"):
        torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu" in item.keywords and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


def pytest_collection_finish():
    gc.freeze()  # or each collection, as after running out of memory, walks through all of torch and transformers


def pytest_runtest_logfinish():
    if next(FINISHED) % 10 == 0:
        gc.collect()
        gc.freeze()  # with what those tests imported


@pytest.fixture(autouse=True, scope="session")
def scratch_folders(tmp_path_factory):
    """Output folders and dataset caches go where pytest cleans up."""
    folder = tmp_path_factory.mktemp("scratch")
    tempfile.tempdir = str(folder)
    os.environ["HF_DATASETS_CACHE"] = str(folder / "datasets")
    try:
        import datasets
    except ImportError:  # the GPU tests need none
        return
    datasets.config.HF_DATASETS_CACHE = folder / "datasets"


@pytest.fixture(autouse=True)
def remembered_verification(request):
    """Not where verification is what is tested, nor where a test changes what it would run."""
    from remembered import remembering_verify

    is_subject = request.path.stem in VERIFYING or "monkeypatch" in request.fixturenames
    with nullcontext() if is_subject else mock.patch("hf_pack.model.runner.verify", remembering_verify):
        yield
