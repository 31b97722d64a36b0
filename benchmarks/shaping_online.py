"""Do poor logs help an online learner, through `SolarShaping(env, data=logs)`? Run again, it goes on."""

from collections.abc import Iterator
from pathlib import Path
from typing import ClassVar

import numpy as np
import supersuit
import torch
import tyro
from pettingzoo import ParallelEnv
from pettingzoo.utils import BaseParallelWrapper
from stable_baselines3 import PPO
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import VecNormalize

from marl_wm_agents import MAPPO
from marl_wm_envs import SolarShaping, TaskSpec
from marl_wm_envs.core.policy import Policy
from marl_wm_envs.interop import UniformTeam
from marl_wm_envs.interop.sb3 import SB3Policy
from resumable import Results, complete
from rows import spread
from simulated import EVALUATION_SEED, Figures
from sparse_tasks import FORAGING, ONLINE

STEPS, EPISODES, PPO_GAMMA, POINTS = 300_000, 300, 0.95, 20


class Tally(BaseParallelWrapper):
    """Keeps the raw return and the length of each training episode, in one list for all copies."""

    episodes: ClassVar[list[tuple[float, int]]] = []

    def reset(self, *arguments: object, **options: object) -> tuple:
        self.earned, self.length = 0.0, 0
        return self.env.reset(*arguments, **options)

    def step(self, actions: dict) -> tuple:
        result = self.env.step(actions)
        self.earned, self.length = self.earned + sum(result[1].values()) / len(result[1]), self.length + 1
        if not self.agents:
            self.episodes.append((self.earned, self.length))
        return result


def mappo(spec: TaskSpec, env: ParallelEnv, seed: int) -> Policy:
    return MAPPO(seed=seed, device="cpu").learn(env, STEPS)


def ppo(spec: TaskSpec, env: ParallelEnv, seed: int) -> Policy:
    """With the settings of examples/sb3_shaping.py. It counts each agent's steps."""
    env = UniformTeam(env, replace_illegal=True, flag_time_limits=True)
    env.reset(seed=seed)
    envs = supersuit.concat_vec_envs_v1(supersuit.pettingzoo_env_to_vec_env_v1(env), 16, base_class="stable_baselines3")
    set_random_seed(seed)
    normalised = VecNormalize(envs, gamma=PPO_GAMMA)
    learner = PPO("MlpPolicy", normalised, 1e-3, 64, 512, 4, PPO_GAMMA, 0.8, ent_coef=0.01, device="cpu")
    return SB3Policy(learner.learn(STEPS * len(env.possible_agents)), spec)


LEARNERS = {"MAPPO": (mappo, MAPPO(device="cpu").config.gamma), "PPO": (ppo, PPO_GAMMA)}
SHAPINGS = {"shaped": {}, "always shaped": {"gate": None}}
BOTH = "MAPPO", "MAPPO, shaped", "PPO", "PPO, shaped"
ROWS = (*BOTH, "MAPPO, always shaped")
PLAN = dict.fromkeys(ONLINE, BOTH) | {FORAGING: ROWS, f"{FORAGING}, no Layout": ("MAPPO, shaped",)}


def measure(name: str, row: str, seed: int) -> Figures:
    """Each seed has its own logs. The curve is of the training episodes, in equal shares of the steps."""
    torch.set_num_threads(1)
    task, (learner, _, shaping) = ONLINE[name], row.partition(", ")
    (learn, gamma), env = LEARNERS[learner], Tally(task.make())
    if shaping:
        env = SolarShaping(env, gamma, data=task.logs(seed), progress=False, **SHAPINGS[shaping])
    Tally.episodes.clear()
    policy = learn(task._replace(episodes=1).logs(seed).spec, env, seed)
    returns, lengths = np.array(Tally.episodes).T
    points = (lengths.cumsum() * POINTS // STEPS).clip(max=POINTS - 1)
    curve = [round(float(task.scores(returns[points == point]).mean()), 1) for point in range(POINTS)]
    return {"curve": curve, "final": task.score(policy, EPISODES, EVALUATION_SEED + seed)}


def table(results: Results) -> Iterator[str]:
    yield "| Task | Learner | Final score | Each seed | Mean of the curve | Steps to the unshaped final |"
    yield "| --- " * 6 + "|"
    for name, rows in PLAN.items():
        found = {row: list(runs.values()) for row, runs in results.get(name, {}).items()}
        curves = {row: np.array([run["curve"] for run in runs]) for row, runs in found.items()}
        for row in sorted(set(rows) & set(found)):
            finals, steps = [run["final"] for run in found[row]], ""
            if (learner := row.partition(",")[0]) != row and learner in curves:
                reached = np.flatnonzero(curves[row].mean(0) >= curves[learner][:, -1].mean())
                steps = f"{(reached[0] + 1) / POINTS:.0%}" if len(reached) else "never"
            each = ", ".join(f"{final:.0f}" for final in finals)
            yield f"| {name} | {row} | {spread(finals)} | {each} | {spread(curves[row].mean(1))} | {steps} |"


def main(
    tasks: tuple[str, ...] = tuple(PLAN),
    rows: tuple[str, ...] = ROWS,
    seeds: tuple[int, ...] = (0, 1, 2, 3, 4),
    workers: int = 2,
    out: Path = Path("runs/solar"),
) -> None:
    """Prints the table, and keeps the figures behind it in `out`/shaping-online.json."""
    out.mkdir(parents=True, exist_ok=True)
    planned = [(task, row, seed) for seed in seeds for task in tasks for row in rows if row in PLAN[task]]
    print("\n".join(table(complete(out / "shaping-online.json", planned, measure, workers))))


if __name__ == "__main__":
    tyro.cli(main)
