"""Stable-Baselines3's own PPO, from random weights, with one set of settings for every task."""

from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from marl_wm_envs import TaskSpec, WorldModel
from marl_wm_envs.interop.sb3 import SB3Policy, WorldModelVecEnv

GAMMA, EPISODES = 0.9, 256
IMAGINED_STEPS = 1_000_000


def train_ppo(model: WorldModel, seed: int) -> SB3Policy:
    """The environment has its default options: no pessimism, and no truncation by uncertainty."""
    return train_ppo_in(WorldModelVecEnv(model, EPISODES), model.spec, seed, IMAGINED_STEPS)


def train_ppo_in(env: VecEnv, spec: TaskSpec, seed: int, steps: int) -> SB3Policy:
    learner = PPO(
        "MlpPolicy",
        VecNormalize(env, gamma=GAMMA),
        learning_rate=lambda remaining: 2e-3 * min(1, 2 * remaining),
        n_steps=25,
        batch_size=1600,
        n_epochs=5,
        gamma=GAMMA,
        gae_lambda=0.8,
        ent_coef=0.01,
        policy_kwargs={"net_arch": [128, 128]},
        seed=seed,
        device="cpu",
    )
    return SB3Policy(learner.learn(steps * spec.n_agents), spec)
