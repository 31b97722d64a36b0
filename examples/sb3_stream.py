"""PPO with masks along a shaped stream: first a model, then the real task. docs/trainers.md makes the model."""

from functools import partial
from pathlib import Path

import tyro
from sb3_contrib import MaskablePPO
from stable_baselines3.common.vec_env import VecNormalize

from marl_wm_envs import SolarShaping, TaskStream, WorldModel, WorldModelEnv, evaluate
from marl_wm_envs.interop.sb3 import ParallelVecEnv, SB3Policy

GAMMA, COPIES = 0.95, 8


def main(
    checkpoint: Path = Path("runs/grid/model.safetensors"), steps: int = 30_000, episodes: int = 200, seed: int = 0
) -> None:
    model = WorldModel.load(checkpoint, "cpu")
    # Each copy counts its own steps.
    stream = TaskStream([partial(WorldModelEnv, model), model.spec.name], steps_per_task=steps * 3 // 4 // COPIES)
    envs = VecNormalize(ParallelVecEnv(SolarShaping(stream, GAMMA), COPIES), gamma=GAMMA)
    learner = MaskablePPO("MlpPolicy", envs, 3e-3, 64, 256, 4, GAMMA, 0.8, ent_coef=0.01, seed=seed, device="cpu")
    policy = SB3Policy(learner.learn(steps * model.spec.n_agents), stream.task_spec)
    stream.set_task(1)
    print(f"real return {evaluate(stream, policy, episodes, seed=1).mean:.2f}")


if __name__ == "__main__":
    tyro.cli(main)
