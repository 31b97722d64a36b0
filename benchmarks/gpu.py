"""Runs every CUDA check in a process of its own, since a CUDA error spoils all that follows it in its process."""

import os
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import tyro

ROOT = Path(__file__).resolve().parents[1]
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
TESTS = "tests/world_model/test_cuda.py"
TIMINGS = ("default", "paper", "cql")
DESCRIBE = """import sys, torch
from marl_wm_envs.nn.devices import pick_device
device = pick_device(sys.argv[1])
print(torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU", "torch", torch.__version__)"""
LAST_LINES = 40

Commands = Mapping[str, Sequence[str]]


class Outcome(NamedTuple):
    name: str
    failure: str | None
    output: str


def run(name: str, command: Sequence[str], seconds: float) -> Outcome:
    if seconds <= 0:
        return Outcome(name, "not started, since the time was up", "")
    try:
        done = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, timeout=seconds)
    except subprocess.TimeoutExpired as late:
        return Outcome(name, f"stopped after {seconds:.0f} seconds", (late.stdout or b"").decode(errors="replace"))
    lines = (output := done.stdout.decode(errors="replace").rstrip()).splitlines()
    cause = next((line[1:] for line in lines if line.startswith("E  ")), lines[-1] if lines else "").strip()
    return Outcome(name, f"exit status {done.returncode}: {cause[:200]}" if done.returncode else None, output)


def run_all(commands: Commands, workers: int, seconds_each: float, deadline: float) -> list[Outcome]:
    def one(name: str) -> Outcome:
        started = time.monotonic()
        outcome = run(name, commands[name], min(seconds_each, deadline - started))
        lines = [f"{'FAILED' if outcome.failure else 'passed'} {name} in {time.monotonic() - started:.0f} s"]
        print("\n".join(lines + outcome.output.splitlines()[-LAST_LINES:] * bool(outcome.failure)), flush=True)
        return outcome

    with ThreadPoolExecutor(workers) as threads:
        return list(threads.map(one, commands))


def conclude(outcomes: Sequence[Outcome]) -> None:
    failed = [outcome for outcome in outcomes if outcome.failure]
    print(f"\n{len(outcomes) - len(failed)} of {len(outcomes)} checks passed")
    for outcome in failed:
        print(f"FAILED {outcome.name}: {outcome.failure}")
    if failed:
        raise SystemExit(1)


def main(
    names: tuple[str, ...] = (),
    /,
    device: str = "cuda",
    workers: int = min(8, os.cpu_count() or 1),
    seconds: float = 560,
    seconds_each: float = 240,
    scale: float = 1.0,
) -> None:
    """Reports every failure at the end, and then exits with status 1.

    Args:
        names: Run only the checks whose names contain one of these, such as "test_" or "speed".
        device: "cpu" tries the checks themselves.
        workers: Checks that share the GPU at once. Timings run alone.
        seconds: For all checks together. Those that are left count as failed.
        seconds_each: For one check.
        scale: Below one, shortens the checks at full size.
    """
    deadline = time.monotonic() + seconds
    os.environ |= {"MARL_WM_TEST_DEVICE": device, "OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}
    found = run("the device", [sys.executable, "-c", DESCRIBE, device], seconds)
    if found.failure:
        conclude([found])
    listed = run("collecting the tests", [*PYTEST, "--collect-only", TESTS], seconds)
    tests = [line for line in listed.output.splitlines() if line.startswith(f"{TESTS}::")]

    def at_full_size(name: str) -> list[str]:
        return [sys.executable, "benchmarks/gpu_speed.py", name, "--device", device, "--scale", str(scale)]

    def chosen(commands: Commands) -> Commands:
        return {name: command for name, command in commands.items() if any(part in name for part in names or [""])}

    shared = chosen({"learning": at_full_size("learning")} | {t.partition("::")[2]: [*PYTEST, t] for t in tests})
    alone = chosen({f"speed-{name}": at_full_size(name) for name in TIMINGS})
    if not (shared or alone or listed.failure):
        raise SystemExit(f"no check's name contains any of {names}")
    outcomes = run_all(shared, workers, seconds_each, deadline) + run_all(alone, 1, seconds_each, deadline)
    print(f"\n{found.output}")
    for outcome in outcomes:
        if table := [line for line in outcome.output.splitlines() if line.startswith("|")]:
            print("\n".join(["", outcome.name, *table]))
    conclude([listed] * bool(listed.failure) + outcomes)


if __name__ == "__main__":
    tyro.cli(main)
