"""For tests that stop real processes."""

import sys
import time
from pathlib import Path

COMMAND = Path(sys.executable).with_name("marl-wm")
PATIENCE = 300


def wait_for(condition):
    """Gives the condition's first true value."""
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "the awaited moment never came"
        time.sleep(0.02)
    return value


def lines_in(path):
    return path.read_bytes().count(b"\n") if path.exists() else 0


def trainer_in(folder):
    """The process that holds a run's lock, once the run has a checkpoint beyond its first. Linux only."""
    wait_for(lambda: lines_in(folder / "metrics.jsonl") >= 3)
    for process in Path("/proc").glob("[0-9]*"):
        try:
            if any(link.readlink() == folder / ".lock" for link in (process / "fd").iterdir()):
                return int(process.name)
        except OSError:  # it has ended, or is another user's
            continue
    raise AssertionError("the run ended before it could be killed")
