"""`make gpu-check` goes on past each kind of failure, and names them all."""

import runpy
import sys
import time
from pathlib import Path

import pytest

GPU = runpy.run_path(Path(__file__).parents[1] / "benchmarks" / "gpu.py")


def python(code):
    return [sys.executable, "-S", "-c", code]


def test_every_failure_is_reported_at_the_end(capsys):
    commands = {"raises": python("1 / 0"), "dies": python("import os; os._exit(9)"), "works": python("pass")}
    outcomes = GPU["run_all"](commands, 1, 100, time.monotonic() + 300)
    outcomes += GPU["run_all"]({"hangs": python("import time; time.sleep(99)")}, 1, 0.1, time.monotonic() + 300)
    outcomes += GPU["run_all"]({"comes late": python("pass")}, 1, 100, time.monotonic())
    with pytest.raises(SystemExit, match="1"):
        GPU["conclude"](outcomes)
    assert capsys.readouterr().out.splitlines()[-5:] == [
        "1 of 5 checks passed",
        "FAILED raises: exit status 1: ZeroDivisionError: division by zero",
        "FAILED dies: exit status 9: ",
        "FAILED hangs: stopped after 0 seconds",
        "FAILED comes late: not started, since the time was up",
    ]
    GPU["conclude"](outcomes[2:3])
