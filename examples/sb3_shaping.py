"""Stable-Baselines3's PPO on sparse foraging, through SuperSuit. Shaping is one added line."""

import supersuit
import tyro
from stable_baselines3 import PPO
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import VecNormalize

from marl_wm_envs import SolarShaping, evaluate, make
from marl_wm_envs.interop import UniformTeam
from marl_wm_envs.interop.sb3 import SB3Policy

GAMMA = 0.95


def main(task: str = "lbf/6x6-2p-1f-coop", agent_steps: int = 300_000, shaped: bool = True, seed: int = 0) -> None:
    env = make(task)
    if shaped:
        env = SolarShaping(env, gamma=GAMMA)
    env = UniformTeam(env, replace_illegal=True, flag_time_limits=True)
    env.reset(seed=seed)  # which fixes the episodes of all the copies
    envs = supersuit.concat_vec_envs_v1(supersuit.pettingzoo_env_to_vec_env_v1(env), 16, base_class="stable_baselines3")
    set_random_seed(seed)  # PPO(seed=...) fails on SuperSuit's environments
    learner = PPO(
        "MlpPolicy", VecNormalize(envs, gamma=GAMMA), 1e-3, 64, 512, 4, GAMMA, 0.8, ent_coef=0.01, device="cpu"
    )
    policy = SB3Policy(learner.learn(agent_steps), make(task).task_spec)
    print(f"real return {evaluate(make(task), policy, 100, seed=1).mean:.2f}")


if __name__ == "__main__":
    tyro.cli(main)
