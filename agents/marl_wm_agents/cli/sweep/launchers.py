"""Runs trials in processes of their own, here or on a Ray cluster. Both yield each as it ends, with any fault."""

import os
import re
import socket
import subprocess
import sys
import time
from collections import Counter, deque
from collections.abc import Generator, Sequence
from ipaddress import ip_address
from typing import Any

import torch

from marl_wm_agents.cli.sweep.trials import ERROR, FAILED, LOG, Trial, carry_out
from marl_wm_envs.core.errors import ConfigError
from marl_wm_envs.core.extras import require

Endings = Generator[tuple[Trial, str | None], None, None]
ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}


def local_slots(device: torch.device, workers: int | None, gpu_share: float) -> Sequence[str | None]:
    """For each run that may go on at once, the GPU that it sees."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if device.type != "cuda":
        return [None] * (workers or cores)
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")[: torch.cuda.device_count()]
    gpus = gpus if gpus[0] else list(map(str, range(torch.cuda.device_count())))
    gpus = gpus if device.index is None else [gpus[device.index]]
    return [*gpus * int(1 / gpu_share + 1e-9)][: workers or cores]


def run_locally(trials: Sequence[Trial], slots: Sequence[str | None], gpu_share: float, retries: int) -> Endings:
    waiting, free, losses = deque(trials), deque(slots), Counter[str]()
    running: dict[subprocess.Popen[bytes], tuple[Trial, str | None]] = {}
    try:
        while waiting or running:
            while waiting and free:
                trial, gpu = waiting.popleft(), free.popleft()
                running[_start(trial, gpu, gpu_share)] = trial, gpu
            time.sleep(0.05)
            for process in [process for process in running if process.poll() is not None]:
                trial, gpu = running.pop(process)
                free.append(gpu)
                if process.returncode == 0:
                    yield trial, None
                elif process.returncode == FAILED:
                    cause = trial.folder / ERROR
                    yield trial, cause.read_text("utf-8") if cause.exists() else f"cannot write in {trial.folder}"
                elif (lost := losses[str(trial)] + 1) > retries:
                    yield trial, f"lost {lost} times, last with exit status {process.returncode}"
                else:
                    losses[str(trial)] = lost
                    waiting.appendleft(trial)
    finally:
        for process in running:
            process.kill()
            process.wait()


def _start(trial: Trial, gpu: str | None, gpu_share: float) -> "subprocess.Popen[bytes]":
    environment = {**os.environ, **ONE_THREAD, **({} if gpu is None else {"CUDA_VISIBLE_DEVICES": gpu})}
    command = [sys.executable, "-P", "-m", "marl_wm_agents.cli.sweep.worker", trial.order(gpu_share if gpu else 0)]
    with (trial.folder / LOG).open("ab") as log:
        return subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment)


def join_cluster(address: str) -> Any:
    """Ray, connected to a running cluster.

    This never starts one: even with its dashboard and statistics off, a new head asks the cloud providers' metadata
    addresses where it is. docs/runs.md shows how to start one that does not.
    """
    if not (parts := re.fullmatch(r"\[?([\w.:-]+?)\]?:\d+", address)):
        raise ConfigError(f"--ray takes the HOST:PORT of a running cluster's head, not {address!r}")
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if _is_loopback(parts[1]):  # or Ray looks for this machine's outer address, by a route to a public name server
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    try:  # Ray itself would keep trying for many minutes
        socket.create_connection((parts[1], int(address.rpartition(":")[2])), 10).close()
    except (OSError, OverflowError) as error:
        raise ConfigError(f"no Ray cluster answers at {address}: {error}") from error
    ray = require("ray", "ray")
    try:
        ray.init(address, log_to_driver=False, logging_level="error")
    except (ray.exceptions.RayError, RuntimeError) as error:  # such as a missing token, or another version of Ray
        raise ConfigError(f"cannot join the Ray cluster at {address}: {error}") from error
    return ray


def _is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def run_on_ray(ray: Any, trials: Sequence[Trial], gpu_share: float, retries: int) -> Endings:
    """Ray repeats a task whose worker or machine is lost, and the run then resumes from its checkpoint."""
    remote = ray.remote(num_cpus=1, num_gpus=gpu_share, max_retries=retries, max_calls=1)(carry_out)
    running = {remote.remote(trial.order(gpu_share)): trial for trial in trials}
    while running:
        (ended,), _ = ray.wait(list(running))
        try:
            cause = ray.get(ended)
        except ray.exceptions.RayError as error:
            cause = f"lost: {str(error).strip().splitlines()[-1]}"
        yield running.pop(ended), cause
