"""Stable-Baselines3's PPO, trained only in a model and then tried in the real task. Run `marl-wm demo` first."""

from pathlib import Path

import tyro
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import VecNormalize

from marl_wm_envs import WorldModel, WorldModelEnv, evaluate, make
from marl_wm_envs.interop.sb3 import SB3Policy, WorldModelVecEnv


def main(run: Path = Path("runs/demo"), agent_steps: int = 2_000_000) -> None:
    model = WorldModel.load(run / "model.safetensors")
    learner = PPO(
        "MlpPolicy",
        VecNormalize(WorldModelVecEnv(model, episodes=256), gamma=0.9),
        learning_rate=lambda remaining: 2e-3 * min(1, 2 * remaining),
        n_steps=25,
        batch_size=1600,
        n_epochs=5,
        gamma=0.9,
        gae_lambda=0.8,
        ent_coef=0.01,
        policy_kwargs={"net_arch": [128, 128]},
        seed=0,
    )
    policy = SB3Policy(learner.learn(agent_steps), model.spec)
    imagined, real = (evaluate(env, policy).mean for env in (WorldModelEnv(model), make(model.spec.name)))
    print(f"imagined return {imagined:.2f}, real {real:.2f}")


if __name__ == "__main__":
    tyro.cli(main)
