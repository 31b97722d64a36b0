"""Do poor logs help an online learner, through `SolarShaping(env, data=logs)`? Run again, it goes on."""

from pathlib import Path

import numpy as np
import supersuit
import torch
import tyro
from pettingzoo import ParallelEnv
from stable_baselines3 import PPO
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import VecNormalize

from marl_wm_agents import MAPPO
from marl_wm_envs import SolarShaping, behaviour_policy, evaluate, make, record
from marl_wm_envs.core.policy import Policy
from marl_wm_envs.interop import UniformTeam
from marl_wm_envs.interop.sb3 import SB3Policy
from resumable import complete
from simulated import EVALUATION_SEED, LOGGED_EPISODES, Figures

STEPS, EPISODES, PPO_GAMMA = 300_000, 300, 0.95


def mappo(task: str, env: ParallelEnv, seed: int) -> Policy:
    return MAPPO(seed=seed, device="cpu").learn(env, STEPS)


def ppo(task: str, env: ParallelEnv, seed: int) -> Policy:
    """With the settings of examples/sb3_shaping.py. It counts each agent's steps."""
    env = UniformTeam(env, replace_illegal=True, flag_time_limits=True)
    env.reset(seed=seed)
    envs = supersuit.concat_vec_envs_v1(supersuit.pettingzoo_env_to_vec_env_v1(env), 16, base_class="stable_baselines3")
    set_random_seed(seed)
    normalised = VecNormalize(envs, gamma=PPO_GAMMA)
    learner = PPO("MlpPolicy", normalised, 1e-3, 64, 512, 4, PPO_GAMMA, 0.8, ent_coef=0.01, device="cpu")
    return SB3Policy(learner.learn(STEPS * len(env.possible_agents)), make(task).task_spec)


LEARNERS = {"mappo": (mappo, MAPPO(device="cpu").config.gamma), "ppo": (ppo, PPO_GAMMA)}


def measure(task: str, row: str, seed: int) -> Figures:
    """A `row` is a learner, and then `shaped` or `unshaped`. Each seed has its own logs."""
    torch.set_num_threads(1)
    (learn, gamma), env = LEARNERS[row.split()[0]], make(task)
    if row.split()[1] == "shaped":
        logs = record(make(task), behaviour_policy(task, "poor"), LOGGED_EPISODES, seed)
        env = SolarShaping(env, gamma, data=logs, throttle=None, progress=False)
    returns = evaluate(make(task), learn(task, env, seed), EPISODES, EVALUATION_SEED + seed).returns
    return {"success": 100 * float((returns > 0.99).mean())}


def main(
    tasks: tuple[str, ...] = ("lbf/8x8-2p-2f-coop",),
    rows: tuple[str, ...] = ("mappo shaped", "ppo shaped", "mappo unshaped", "ppo unshaped"),
    seeds: tuple[int, ...] = (0, 1, 2, 3, 4),
    workers: int = 2,
    out: Path = Path("runs/solar"),
) -> None:
    """Prints the final success in percent, as mean ± standard deviation and for each seed."""
    out.mkdir(parents=True, exist_ok=True)
    planned = [(task, row, seed) for task in tasks for row in rows for seed in seeds]
    results = complete(out / "shaping-online.json", planned, measure, workers)
    for task in tasks:
        for row in rows:
            found = [results[task][row][str(seed)]["success"] for seed in seeds]
            each = ", ".join(f"{success:.0f}" for success in found)
            print(f"| {task} | {row} | {np.mean(found):.0f} ± {np.std(found, ddof=len(found) > 1):.0f} | {each} |")


if __name__ == "__main__":
    tyro.cli(main)
