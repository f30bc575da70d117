import gc
import os
import tempfile

import pytest
import torch

os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")


def pytest_configure(config):
    if os.environ.get("PYTEST_XDIST_WORKER"):
        torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu" in item.keywords and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


def pytest_collection_finish():
    gc.freeze()  # or each collection, as after running out of memory, walks through all of torch and transformers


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
