import gc
import os

import pytest
import torch

from offrl.spelling import in_shell


def pytest_configure():
    # The test networks are tiny, and a second thread only waits.
    torch.set_num_threads(1)
    # The test processes inherit this. NumPy's threads would spin on the cores that the others need.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    # torch's modules are very many objects that stay, and each full collection would walk them all.
    gc.set_threshold(100_000, 20, 100)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture
def hasty_estimator(monkeypatch):
    """For tests that check that an estimate is made, and not how good it is."""
    monkeypatch.setattr("offrl.ope.networks.UPDATES", 20)


@pytest.fixture(autouse=True)
def _messages_as_written():
    """With flags, as the source has them. ``test_spelling.py`` holds Python's form of them all."""
    with in_shell():
        yield
