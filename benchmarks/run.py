"""Measures the world model's and the agents' targets. Stopped at any point, it goes on from its last whole stage."""

import json
import os
import platform
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from multiprocessing import get_context
from pathlib import Path

import torch
import tyro

import simulated
import starcraft
import targets
from marl_wm_envs.core.files import atomic_path
from simulated import Figures, Run

TASKS = (*simulated.LOG_NOISE, starcraft.TASK)
PACKAGES = ("torch", "stable-baselines3", "lbforaging", "mpe2")

Stages = Sequence[Callable[[Run], Figures]]


def measure(run: Run, stages: Stages) -> Figures:
    torch.set_num_threads(1)
    run.folder.mkdir(parents=True, exist_ok=True)
    figures = {}
    for stage in stages:
        if not (path := run.folder / f"{stage.__name__}.json").exists():
            text = json.dumps(stage(run))
            with atomic_path(path) as scratch:
                scratch.write_text(text, encoding="utf-8")
            print(run.folder.name, stage.__name__, text, flush=True)
        figures[stage.__name__] = json.loads(path.read_text(encoding="utf-8"))
    return figures


def main(
    tasks: tuple[str, ...] = TASKS,
    seeds: tuple[int, ...] = (0, 1, 2),
    workers: int = 2,
    out: Path = Path("runs/benchmarks"),
) -> None:
    """Writes results.json and results.md in `out`. Delete that folder to measure afresh.

    Args:
        tasks: smac/3m needs its logs in the folder that MARL_WM_TEST_DATA names.
        seeds: Each has its own logs, model and learners.
        workers: Processes of one thread each.
        out: Keeps the logs, the models and each stage's figures.
    """
    if unknown := set(tasks) - set(TASKS):
        raise SystemExit(f"unknown tasks {sorted(unknown)}: choose from {list(TASKS)}")
    if starcraft.TASK in tasks and starcraft.logs_path() is None:
        print(f"Leaving out {starcraft.TASK}: MARL_WM_TEST_DATA is not set")
        tasks = tuple(task for task in tasks if task != starcraft.TASK)

    def folder(task: str, name: object) -> Path:
        return out / f"{task.replace('/', '-')}-{name}"

    os.environ["OMP_NUM_THREADS"] = "1"
    with ProcessPoolExecutor(workers, get_context("spawn")) as pool:
        runs, references = {}, {}
        for task in tasks:
            kind, stages = (starcraft.Battles, starcraft.STAGES) if task == starcraft.TASK else (Run, simulated.STAGES)
            runs[task] = {seed: pool.submit(measure, kind(task, seed, folder(task, seed)), stages) for seed in seeds}
            if task != starcraft.TASK:
                references[task] = pool.submit(measure, Run(task, 0, folder(task, "real")), [simulated.reference])
        results = {task: {"seeds": {str(seed): run.result() for seed, run in runs[task].items()}} for task in tasks}
        for task, reference in references.items():
            results[task] |= reference.result()

    versions = {"python": platform.python_version()} | {name: version(name) for name in PACKAGES}
    (out / "results.json").write_text(json.dumps({"versions": versions, **results}, indent=1) + "\n", encoding="utf-8")
    tables = "\n".join(targets.table(task, figures) for task, figures in results.items())
    (out / "results.md").write_text(tables, encoding="utf-8")
    print(tables)


if __name__ == "__main__":
    tyro.cli(main)
