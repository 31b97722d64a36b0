"""Returns in standard scores. The critics meet no other units, so the reward's own cost them no precision."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from marl_wm_agents.equations import value_bounds
from marl_wm_envs.data.episodes import Episodes


class ValueScale(NamedTuple):
    """A return is `mean + std * value`."""

    mean: float
    std: float
    gamma: float

    def rewards(self, data: Episodes) -> np.ndarray:
        """[steps]: the team's rewards for which Bellman's equation holds between values."""
        return (data.team_rewards - (1 - self.gamma * ~data.team_ended) * self.mean) / self.std

    def bounds(self, rewards: np.ndarray, ended: np.ndarray) -> tuple[float, float]:
        """The lowest and highest value that the task's `rewards` [steps] can add up to."""
        low, high = value_bounds(rewards, ended, self.gamma)
        return (low - self.mean) / self.std, (high - self.mean) / self.std

    def reported(self, measures: dict[str, Tensor]) -> dict[str, Tensor]:
        """An update's metrics, with its `value` as a return."""
        return measures | {"value": self.mean + self.std * measures["value"].double()}
