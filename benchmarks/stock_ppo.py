"""Stable-Baselines3's own PPO, from random weights, with one set of settings for every task."""

from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import VecNormalize

from marl_wm_envs import WorldModel
from marl_wm_envs.interop.sb3 import SB3Policy, WorldModelVecEnv

GAMMA = 0.9
IMAGINED_STEPS = 1_000_000


def train_ppo(model: WorldModel, seed: int) -> SB3Policy:
    """The environment has its default options: no pessimism, and no truncation by uncertainty."""
    env = VecNormalize(WorldModelVecEnv(model, episodes=256), gamma=GAMMA)
    learner = PPO(
        "MlpPolicy",
        env,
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
    return SB3Policy(learner.learn(IMAGINED_STEPS * model.spec.n_agents), model.spec)
