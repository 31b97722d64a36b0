"""PPO trained only in a model of random play, against the same PPO trained in the task. Run again, it goes on."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import torch
import tyro
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

from marl_wm_envs import WorldModel, evaluate, record
from resumable import Results, complete
from rows import spread
from simulated import EVALUATION_SEED, Figures

LOGGED_EPISODES, STEPS, EPISODES = 200, 100_000, 100
IN_TASK, IN_MODEL = "In the task", "In the model"
# Those that RL Baselines3 Zoo tuned on the real tasks. The first number is of environments side by side.
SETTINGS = {
    "CartPole-v1": (
        8,
        {"n_steps": 32, "batch_size": 256, "gae_lambda": 0.8, "gamma": 0.98, "n_epochs": 20}
        | {"learning_rate": lambda left: 1e-3 * left, "clip_range": lambda left: 0.2 * left},
    ),
    "Pendulum-v1": (4, {"n_steps": 1024, "gamma": 0.9, "learning_rate": 1e-3, "use_sde": True, "sde_sample_freq": 4}),
}


def mean_return(learner: PPO, env: gymnasium.Env, seed: int) -> float:
    def policy(observations: dict, _: dict) -> dict:
        return {agent: learner.predict(seen, deterministic=True)[0] for agent, seen in observations.items()}

    return evaluate(env, policy, EPISODES, EVALUATION_SEED + seed).mean


def trained(task: str, make_env: Callable[[], gymnasium.Env], seed: int) -> PPO:
    count, settings = SETTINGS[task]
    return PPO("MlpPolicy", make_vec_env(make_env, count, seed), **settings, seed=seed, device="cpu").learn(STEPS)


def measure(task: str, row: str, seed: int) -> Figures:
    torch.set_num_threads(1)
    real = partial(gymnasium.make, task)
    if row == IN_TASK:
        return {"real": mean_return(trained(task, real, seed), real(), seed)}
    data = record(real(), None, LOGGED_EPISODES, seed)
    with tempfile.TemporaryDirectory() as folder:
        (model := WorldModel.fit(data, seed=seed, device="cpu")).save(checkpoint := Path(folder, "model.safetensors"))
        imagined = partial(gymnasium.make, "marl_wm/WorldModel-v0", checkpoint=checkpoint)
        learner = trained(task, imagined, seed)
        figures = {"real": mean_return(learner, real(), seed), "imagined": mean_return(learner, imagined(), seed)}
    return figures | {"logged": float(data.returns.mean()), "kind": model.dynamics.description}


def table(results: Results, seeds: tuple[int, ...]) -> str:
    lines = [["Task", "Random play", "Trained in the task", "Trained in the model", "Its imagined return", "Share"]]
    lines.append(["---"] * len(lines[0]))
    for task, rows in results.items():
        keys = (IN_MODEL, "logged"), (IN_TASK, "real"), (IN_MODEL, "real"), (IN_MODEL, "imagined")
        columns = [[rows[row][str(seed)][key] for seed in seeds] for row, key in keys]
        best, ours = np.mean(columns[1:3], 1)
        lines.append([f"`{task}`", *map(spread, columns), f"{ours / best if best > 0 else best / ours:.0%}"])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def main(
    tasks: tuple[str, ...] = tuple(SETTINGS),
    seeds: tuple[int, ...] = (0, 1, 2),
    workers: int = 2,
    out: Path = Path("runs/classic-control"),
) -> None:
    """The share is of the return in the task or, where returns are costs, that cost over the model's."""
    planned = [(task, row, seed) for seed in seeds for task in tasks for row in (IN_MODEL, IN_TASK)]
    results = complete(out / "classic-control.json", planned, measure, workers)
    print(table({task: results[task] for task in tasks}, seeds))


if __name__ == "__main__":
    tyro.cli(main)
