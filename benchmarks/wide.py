"""What fitting costs on wide logs: no Layout, no state, and continuous features. Each row has its own process."""

import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from statistics import median
from unittest.mock import patch

import numpy as np
import torch
import tyro

from marl_wm_envs import Dataset, WorldModel
from marl_wm_envs.training.loop import Loop, Metrics
from marl_wm_envs.training.trainer import Trainer

SHAPES = ((15, 50), (30, 50), (60, 50), (3, 250), (3, 500), (3, 1000))
EPISODE_STEPS, ACTIONS, UPDATES = 50, 5, 8
COLUMNS = {"Seconds per update": ".2f", "Seconds of set-up": ".0f", "Seconds of the rest": ".0f", "Peak GB": ".2f"}


def wide_logs(agents: int, features: int, episodes: int, seed: int = 0) -> Dataset:
    """Each feature is a noisy, saturating mix of its agent's features and action."""
    rng = np.random.default_rng(seed)
    mixing, pushes = rng.normal(size=(features, features)) / features**0.5, rng.normal(size=(ACTIONS, features))
    actions = rng.integers(ACTIONS, size=(episodes, EPISODE_STEPS, agents))
    seen = rng.standard_normal((episodes, EPISODE_STEPS, agents, features), np.float32)
    for step in range(1, EPISODE_STEPS):
        last = seen[:, step - 1]
        seen[:, step] = 0.7 * last + 0.5 * np.tanh(last @ mixing + pushes[actions[:, step - 1]]) + 0.1 * seen[:, step]
    return Dataset.from_arrays(
        observations=seen.reshape(-1, agents, features),
        actions=actions.reshape(-1, agents),
        rewards=seen[..., 0].mean(-1).ravel(),
        episode_ids=np.repeat(np.arange(episodes), EPISODE_STEPS),
    )


def measure(dynamics: str, agents: int, features: int, episodes: int) -> list[float]:
    """A whole fit with the default sizes, in which each loop stops after a few updates. The slowest loop counts."""
    torch.set_num_threads(1)
    data, train = wide_logs(agents, features, episodes), Trainer.train
    loops: list[list[tuple[float, float]]] = []

    def train_briefly(trainer: Trainer, loop: Loop) -> None:
        def step(index: int) -> Metrics | None:
            began = time.process_time()
            metrics = loop.step(index)
            loops[-1].append((began, time.process_time() - began))
            return metrics

        loops.append([])
        train(trainer, replace(loop, steps=min(loop.steps, UPDATES), step=step))

    started = time.process_time()
    with patch.object(Trainer, "train", train_briefly):
        WorldModel.fit(data, dynamics=dynamics, device="cpu")
    set_up, updating = loops[0][0][0] - started, sum(seconds for loop in loops for _, seconds in loop)
    rest = time.process_time() - started - set_up - updating
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    return [max(median(seconds for _, seconds in loop) for loop in loops), set_up, rest, peak]


def main(
    dynamics: tuple[str, ...] = ("ensemble", "latent"),
    shapes: tuple[tuple[int, int], ...] = SHAPES,
    episodes: int = 200,
) -> None:
    """Prints the table. `shapes` are pairs of agents and features, and an episode has 50 steps.

    The set-up is all that precedes the first update. The rest is what follows it apart from updates, such as
    calibration. The peak is that of the whole process, with its logs.
    """
    print(f"| Dynamics | Agents | Features | {' | '.join(COLUMNS)} |\n" + "| --- " * (3 + len(COLUMNS)) + "|")
    for name in dynamics:
        for agents, features in shapes:
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                figures = pool.submit(measure, name, agents, features, episodes).result()
            cells = " | ".join(map(format, figures, COLUMNS.values()))
            print(f"| {name} | {agents} | {features} | {cells} |", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
