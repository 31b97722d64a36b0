import os
from pathlib import Path

import pytest

# The tests' networks are tiny, so more threads only contend. torch reads this when it is first imported.
os.environ["OMP_NUM_THREADS"] = "1"


@pytest.fixture(scope="session")
def real_logs():
    """The folder of logs that are not ours to ship."""
    if not (folder := os.environ.get("MARL_WM_TEST_DATA")):
        pytest.skip("set MARL_WM_TEST_DATA to a folder that holds ODIS's logs under pymarl/")
    return Path(folder)


@pytest.fixture
def unfused(monkeypatch):
    """For a few steps of a model, compiling and tracing take longer than all the rest."""
    monkeypatch.setenv("MARL_WM_FUSION", "0")
