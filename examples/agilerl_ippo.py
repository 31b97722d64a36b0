"""AgileRL's IPPO, trained only in a shaped model and then tried in the real task. Run `marl-wm demo` first."""

from pathlib import Path

import numpy as np
import torch
import tyro
from agilerl.algorithms import IPPO
from agilerl.training.train_multi_agent_on_policy import train_multi_agent_on_policy

from marl_wm_envs import Dataset, SolarShaping, WorldModelEnv, evaluate, make

GAMMA, ROUND = 0.95, 1000


def main(run: Path = Path("runs/demo"), steps: int = 100_000, episodes: int = 500, seed: int = 0) -> None:
    torch.manual_seed(seed)
    np.random.seed(seed)
    model = WorldModelEnv.from_checkpoint(run / "model.safetensors")
    # AgileRL takes a time limit for an ending, and the shaping has to know that.
    env = SolarShaping(model, GAMMA, data=Dataset.load(run / "data.h5"), learner_bootstraps=False)
    env.reset(seed=seed)

    agents = env.possible_agents
    spaces = [env.observation_space(agent) for agent in agents], [env.action_space(agent) for agent in agents]
    settings = {"learn_step": min(steps, ROUND), "batch_size": 250, "lr": 1e-3, "gamma": GAMMA, "gae_lambda": 0.9}
    learner = IPPO(*spaces, agents, update_epochs=8, **settings)
    train_multi_agent_on_policy(env, "model", "IPPO", [learner], max_steps=steps, evo_steps=steps, verbose=False)

    def policy(observations: dict, infos: dict) -> dict:
        masks = {agent: {"action_mask": info["action_mask"][None]} for agent, info in infos.items()}
        actions = learner.get_action({agent: seen[None] for agent, seen in observations.items()}, masks)[0]
        return {agent: action.item() for agent, action in actions.items()}

    print(f"real return {evaluate(make(model.task_spec.name), policy, episodes, seed=1).mean:.2f}")


if __name__ == "__main__":
    tyro.cli(main)
