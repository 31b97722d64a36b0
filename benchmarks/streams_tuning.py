"""Tunes COMAD's rivals for each stream, on logs and a seed that no published figure uses. Run again, it goes on."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import tyro

from marl_wm_agents import run_stream
from marl_wm_agents.continual.sources import kept_recording
from marl_wm_agents.registry import METHODS
from marl_wm_envs.streams.named import named_stream
from marl_wm_envs.training.run import locked
from resumable import complete

SEED, EPISODES, FILE = 100, 100, "streams-tuning.json"
LADDERS = {"passes": (0.5, 1.5, 5.0, 15.0, None), "penalty": (0.001, 0.01, 0.1, 1.0, 100.0, 10_000.0)}
SCARCE = "grid-cn-scarce expert", "cn-scarce expert", "lbf-combined expert", "grid-cn-100 medium"
STARTS = {
    **{(name, "owl"): {"passes": 5.0, "penalty": 100.0} for name in SCARCE},
    **{(name, "finetune"): {"passes": 5.0} for name in SCARCE},
    ("grid-cn medium", "owl"): {"penalty": 100.0},
    **{(f"{name} expert", "ewc"): {"penalty": 1.0} for name in ("grid-cn", "lbf")},
}
"""Where the search begins, by experiment and method. It changes only these settings."""


def measure(out: Path, experiment: str, row: str, seed: int) -> dict:
    torch.set_num_threads(1)
    (name, quality), (method, changes) = experiment.split(), json.loads(row)
    stream, kind = named_stream(name), METHODS.find(method)
    sizes = zip(stream.tasks, stream.episodes, strict=True)
    with locked(folder := out / "data" / name, wait=True):
        datasets = [kept_recording(folder, task, quality, episodes, seed, False) for task, episodes in sizes]
    agent = kind(kind.config_type(**changes), device="cpu")
    result = run_stream(agent, name, seed=seed, datasets=datasets, evaluations=1, episodes=EPISODES)
    return {"performance": result.performance}


def climb(best: dict, score: Callable[[dict], float]) -> dict:
    """Moves one setting after another along its ladder, for as long as that gains."""
    for setting in best:
        ladder, before = LADDERS[setting], None
        while best != before:
            before, rung = best, ladder.index(best[setting])
            best = max([best, *(best | {setting: value} for value in ladder[max(rung - 1, 0) : rung + 2])], key=score)
    return best


def measured_score(path: Path, experiment: str, method: str, changes: dict) -> float:
    row = json.dumps([method, changes])
    results = complete(path, [(experiment, row, SEED)], partial(measure, path.parent), 1)
    return results[experiment][row][str(SEED)]["performance"]


def tuned(path: Path, experiment: str, method: str) -> dict:
    """The settings at which the search ended. An experiment without a search of its own has the defaults."""
    if (experiment, method) not in STARTS:
        return {}
    try:
        runs = json.loads(path.read_text(encoding="utf-8"))[experiment]
        return climb(STARTS[experiment, method], lambda c: runs[json.dumps([method, c])][str(SEED)]["performance"])
    except (FileNotFoundError, KeyError):
        raise RuntimeError(f"the search for {method} on {experiment} is unfinished: run streams_tuning.py") from None


def main(experiments: tuple[str, ...] = (), methods: tuple[str, ...] = (), out: Path = Path("runs/streams")) -> None:
    """Searches for those `experiments` and `methods`, or for all. streams.py reads the result from `out`."""
    out.mkdir(parents=True, exist_ok=True)
    for experiment, method in STARTS:
        if experiment in (experiments or [experiment]) and method in (methods or [method]):
            best = climb(STARTS[experiment, method], partial(measured_score, out / FILE, experiment, method))
            print(experiment, method, best, flush=True)


if __name__ == "__main__":
    tyro.cli(main)
