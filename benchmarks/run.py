"""Measures world models and the agents that learn in them. A stopped run resumes from its last finished step."""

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

import families
import model_tables
import simulated
import starcraft
from marl_wm_envs.core.files import write_text
from marl_wm_envs.training.source import source_hash, stamp
from simulated import Figures, Run

PLANS = {
    **dict.fromkeys(simulated.LOG_NOISE, (Run, simulated.STAGES)),
    f"cn/3{simulated.NO_LAYOUT}": (simulated.Undeclared, simulated.STAGES),
    starcraft.TASK: (starcraft.Battles, starcraft.STAGES),
    **families.PLANS,
}
TASKS, FROM_REAL_LOGS = tuple(PLANS), (starcraft.TASK, families.GRID)
PACKAGES = ("torch", "stable-baselines3", "lbforaging", "mpe2", "jaxmarl", "gymnasium-robotics", "mujoco")

Stages = Sequence[Callable[[Run], Figures]]


def measure(run: Run, stages: Stages) -> Figures:
    run.folder.mkdir(parents=True, exist_ok=True)
    figures = {}
    for stage in stages:
        if not (path := run.folder / f"{stage.__name__}.json").exists():
            torch.set_num_threads(1)
            text = json.dumps(stage(run) | stamp())
            write_text(path, text)
            print(run.folder.name, stage.__name__, text, flush=True)
        figures[stage.__name__] = found = json.loads(path.read_text(encoding="utf-8"))
        if found.get("source") != source_hash():
            print(f"STALE: {path} is from other code ({found.get('commit')}). Delete it to measure again.")
    return figures


def main(
    tasks: tuple[str, ...] = TASKS,
    seeds: tuple[int, ...] = (0, 1, 2),
    workers: int = 2,
    fit_threads: int = 1,
    cql: bool = True,
    out: Path = Path("runs/benchmarks"),
) -> None:
    """Prints a table for each task, and writes its figures as JSON in `out`. Delete that folder to measure afresh.

    Args:
        tasks: smac/3m and grid-cn/2 need their logs in the folder that MARL_WM_TEST_DATA names.
        seeds: Each has its own logs, model and learners.
        workers: Processes of one thread each.
        fit_threads: Threads while a model is fitted. To time a fit on two cores, give 2 and one worker.
        cql: Whether to train CQL too, which takes longer than all the rest.
        out: Keeps the logs, the models and each stage's figures.
    """
    if unknown := set(tasks) - set(TASKS):
        raise SystemExit(f"unknown tasks {sorted(unknown)}: choose from {list(TASKS)}")
    if not os.environ.get("MARL_WM_TEST_DATA"):
        print(f"Leaving out {' and '.join(FROM_REAL_LOGS)}: MARL_WM_TEST_DATA is not set")
        tasks = tuple(task for task in tasks if task not in FROM_REAL_LOGS)

    def folder(task: str, name: object) -> Path:
        return out / f"{task.replace('/', '-')}-{name}"

    os.environ["OMP_NUM_THREADS"] = "1"
    with ProcessPoolExecutor(workers, get_context("spawn")) as pool:
        runs, references = {}, {}
        for task in tasks:
            kind, stages = PLANS[task]
            stages = [stage for stage in stages if cql or stage is not simulated.cql]
            planned = [kind(task, seed, folder(task, seed), fit_threads) for seed in seeds]
            runs[task] = {run.seed: pool.submit(measure, run, stages) for run in planned}
            if simulated.fixed_policies in stages:
                references[task] = pool.submit(measure, kind(task, 0, folder(task, "real")), [simulated.reference])
        results = {task: {"seeds": {str(seed): run.result() for seed, run in runs[task].items()}} for task in tasks}
        for task, reference in references.items():
            results[task] |= reference.result()

    versions = {"python": platform.python_version()} | {name: version(name) for name in PACKAGES}
    for task, figures in results.items():
        text = json.dumps({"task": task, "versions": versions, **figures}, indent=1)
        (out / f"{task.replace('/', '-')}.json").write_text(text + "\n", encoding="utf-8")
        print(model_tables.table(task, figures))


if __name__ == "__main__":
    tyro.cli(main)
