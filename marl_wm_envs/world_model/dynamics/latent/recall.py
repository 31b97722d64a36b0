"""The last reward, as a sign of what no sensor shows. A reward for speed tells of the speed, which changes slowly."""

from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from marl_wm_envs.data.dataset import Dataset
from marl_wm_envs.nn.scaler import Scaler
from marl_wm_envs.nn.tables import Tables
from marl_wm_envs.world_model.dynamics.latent.system import System

LIMIT = 8.0  # standard deviations


class Recall(Tables):
    """Each agent's last reward and the effort that it paid for, and a one. All are zero before the first step."""

    scale: Scaler

    @classmethod
    def fit(cls, data: Dataset, rows: np.ndarray) -> Self:
        return cls(scale=Scaler.fit(data.rewards[rows], data.alive[data.step_frames[rows]], data.spec.dtype, LIMIT))

    @property
    def size(self) -> int:
        return 2 * len(self.scale.mean) + 1

    def forward(self, system: System, rewards: Tensor, alive: Tensor, actions: Tensor) -> Tensor:
        """[batch, size], after a step with those `rewards` and `alive` [batch, agents] and encoded `actions`."""
        effort = system.wiring.actions(actions).square().mean(2)
        return nn.functional.pad(torch.cat([self.scale(rewards) * alive, effort * alive], 1), (0, 1), value=1)

    def logged(self, system: System, data: Dataset, rows: np.ndarray) -> Tensor:
        """[rows, size], before those steps of the logs."""
        has_past = data.step_ages[rows] > 0
        last = rows - has_past
        arrays = data.rewards[last], data.alive[data.step_frames[last]], data.actions[last], has_past[:, None]
        rewards, alive, actions, known = (torch.from_numpy(array).to(self.scale.mean.device) for array in arrays)
        return self(system, rewards, alive, system.format.encode_actions(actions, alive)) * known
