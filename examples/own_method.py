"""A continual method of your own: one small clone for each task, each started from the one before.

From this folder: marl-wm stream lbf --method own_method:ChainOfClones
"""

from copy import deepcopy

import torch
from torch import nn

from marl_wm_agents import run_stream
from marl_wm_envs import Dataset


class ChainOfClones:
    def __init__(self) -> None:
        self.clones: list[nn.Module] = []

    def learn(self, dataset: Dataset, updates: int) -> None:
        seen = torch.tensor(dataset.observations[dataset.step_frames]).flatten(0, 1)  # [steps * agents, features]
        taken = torch.tensor(dataset.actions).flatten()
        fresh = nn.Sequential(nn.Linear(seen.shape[1], 128), nn.ReLU(), nn.Linear(128, dataset.masks.shape[-1]))
        self.clones.append(clone := deepcopy(self.clones[-1]) if self.clones else fresh)
        optimiser = torch.optim.Adam(clone.parameters(), 3e-3)
        for rows in torch.randint(len(seen), (updates, 256)):
            optimiser.zero_grad()
            nn.functional.cross_entropy(clone(seen[rows]), taken[rows]).backward()
            optimiser.step()

    def policy(self, task: int):
        def act(observation, mask) -> int:
            scores = self.clones[task](torch.tensor(observation)).masked_fill(torch.tensor(mask) == 0, -torch.inf)
            return int(torch.distributions.Categorical(logits=scores).sample())

        return lambda observations, infos: {a: act(o, infos[a]["action_mask"]) for a, o in observations.items()}


if __name__ == "__main__":
    result = run_stream(ChainOfClones(), "lbf", quality="expert", seed=0)
    print(f"performance {result.performance:.1f}, backward transfer {result.backward_transfer:.1f}")
