"""RLlib's PPO along a shaped stream: first a model, then the real task. docs/trainers.md makes the model."""

from functools import partial
from pathlib import Path

import numpy as np
import ray
import torch
import tyro
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.env.wrappers.pettingzoo_env import ParallelPettingZooEnv
from ray.tune.registry import register_env

from marl_wm_envs import SolarShaping, TaskStream, WorldModel, WorldModelEnv, evaluate
from marl_wm_envs.interop import UniformTeam

GAMMA, ROUND = 0.95, 1000


def main(checkpoint: Path = Path("runs/grid/model.safetensors"), steps: int = 30_000, seed: int = 0) -> None:
    model = WorldModel.load(checkpoint, "cpu")
    stream = TaskStream([partial(WorldModelEnv, model), model.spec.name], steps_per_task=steps * 3 // 4)
    env = SolarShaping(stream, GAMMA)
    register_env("stack", lambda _: ParallelPettingZooEnv(UniformTeam(env, replace_illegal=True)))

    ray.init("auto")  # joins a running head, and never starts one
    config = (
        PPOConfig()
        .environment("stack")
        .env_runners(num_env_runners=1)
        .multi_agent(policies={"shared"}, policy_mapping_fn=lambda *_, **__: "shared")
        .rl_module(model_config={"fcnet_hiddens": [64, 64]})
        .training(lr=3e-3, gamma=GAMMA, lambda_=0.8, train_batch_size=ROUND, num_epochs=4, minibatch_size=250)
        .debugging(seed=seed)
    )
    learner = config.build_algo()
    for _ in range(steps // ROUND):
        learner.train()
    module = learner.get_module("shared")

    def policy(observations: dict, infos: dict) -> dict:
        logits = module.forward_inference({"obs": torch.tensor(np.array(list(observations.values())))})
        chosen = torch.distributions.Categorical(logits=logits["action_dist_inputs"]).sample()
        legal = {agent: np.flatnonzero(info["action_mask"]) for agent, info in infos.items()}
        return {
            a: c if c in legal[a] else np.random.choice(legal[a]) for a, c in zip(legal, chosen.tolist(), strict=True)
        }

    stream.set_task(1)
    print(f"the worker's gate, seen from here: {env.gate}")
    print(f"real return {evaluate(stream, policy, 200, seed=1).mean:.2f}")
    learner.stop()


if __name__ == "__main__":
    tyro.cli(main)
