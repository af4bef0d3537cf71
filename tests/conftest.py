import functools
import os
from pathlib import Path

import pytest
import torch

# Test processes run side by side, and a run's last bits depend on its number of threads.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)


@pytest.fixture
def real_data():
    if not os.environ.get("TREADLE_DATA"):
        pytest.skip("TREADLE_DATA is not set")
    return Path(os.environ["TREADLE_DATA"])


@pytest.fixture(autouse=True)
def scratch_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True, scope="session")
def scratch_cache(tmp_path_factory):
    os.environ["TREADLE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


def pytest_configure(config):
    if config.option.markexpr != "gpu":  # The other tests compare bits with results from the CPU.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        torch.backends.mps.is_available = functools.cache(lambda: False)  # The compiler unwraps it.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device and -m gpu")
