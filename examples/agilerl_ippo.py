"""AgileRL's IPPO, trained only in a shaped model and then tried in the real task. Run `marl-wm demo` first."""

from pathlib import Path

import numpy as np
import torch
import tyro
from agilerl.algorithms import IPPO
from agilerl.training.train_multi_agent_on_policy import train_multi_agent_on_policy

from marl_wm_envs import Dataset, SolarShaping, WorldModelEnv, evaluate, make
from marl_wm_envs.interop import UniformTeam

GAMMA, ROUND = 0.95, 1000


class SeparateIPPO(IPPO):
    """Avoids two faults of AgileRL 2.58."""

    def get_group_id(self, agent_id: str) -> str:
        """A network for each agent. A shared one pairs its agents' observations with the wrong advantages."""
        return agent_id

    def extract_action_masks(self, infos: dict) -> dict:
        """It raises on any mask, so the environment replaces its illegal actions instead."""
        return dict.fromkeys(self.observation_space)


def main(run: Path = Path("runs/demo"), steps: int = 100_000, episodes: int = 500, seed: int = 0) -> None:
    torch.manual_seed(seed)
    np.random.seed(seed)
    model = WorldModelEnv.from_checkpoint(run / "model.safetensors")
    # AgileRL takes a time limit for an ending, and the shaping has to know that.
    shaped = SolarShaping(model, GAMMA, data=Dataset.load(run / "data.h5"), learner_bootstraps=False)
    env = UniformTeam(shaped, replace_illegal=True)
    env.reset(seed=seed)

    agents = env.possible_agents
    spaces = [env.observation_space(agent) for agent in agents], [env.action_space(agent) for agent in agents]
    settings = {"learn_step": min(steps, ROUND), "batch_size": 250, "lr": 1e-3, "gamma": GAMMA, "gae_lambda": 0.9}
    learner = SeparateIPPO(*spaces, agents, update_epochs=8, **settings)
    train_multi_agent_on_policy(env, "model", "IPPO", [learner], max_steps=steps, evo_steps=steps, verbose=False)

    def policy(observations: dict, infos: dict) -> dict:
        actions = learner.get_action({agent: seen[None] for agent, seen in observations.items()})[0]
        return {agent: action.item() for agent, action in actions.items()}

    real = UniformTeam(make(model.task_spec.name), replace_illegal=True)
    print(f"real return {evaluate(real, policy, episodes, seed=1).mean:.2f}")


if __name__ == "__main__":
    tyro.cli(main)
