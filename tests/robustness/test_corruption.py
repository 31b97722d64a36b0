"""A corrupted file loads whole or raises our own error: no hang, no changed data, no code run, no other file read."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

STORED = Path(__file__).parents[1] / "compatibility" / "format-1"
CASES = {"data.h5": 2000, "model.safetensors": 600, "solar.safetensors": 300, "comad.safetensors": 300}


@pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory is Linux's")
@pytest.mark.parametrize("name", CASES)
def test_seeded_corruptions(name, tmp_path):
    command = [sys.executable, Path(__file__).with_name("corrupting.py"), STORED / name, tmp_path, str(CASES[name])]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-1000:]
    outcomes = json.loads(done.stdout)
    assert outcomes.keys() == {"loaded", "refused"} and outcomes["refused"] > CASES[name] / 2
