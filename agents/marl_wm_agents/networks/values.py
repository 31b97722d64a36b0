"""Returns in standard scores. The critics meet no other units, so the reward's own cost them no precision."""

import math
from typing import Self

import numpy as np
from torch import Tensor

from marl_wm_envs.data.episodes import Episodes
from marl_wm_envs.nn.tables import Tables

STEADY = 8.0  # standard deviations from zero, beyond which a reward mostly pays or charges for time


class ValueScale(Tables):
    """A return is `mean + std * value`."""

    mean: Tensor
    std: Tensor

    @classmethod
    def fit(cls, data: Episodes, gamma: float) -> Self:
        mean, std = value_moments(data.team_rewards, data.team_ended, gamma)
        return cls(np.float64, mean=mean, std=std)

    def rewards(self, data: Episodes, gamma: float) -> np.ndarray:
        """[steps]: the team's rewards for which Bellman's equation holds between values."""
        return (data.team_rewards - (1 - gamma * ~data.team_ended) * float(self.mean)) / float(self.std)

    def bounds(self, rewards: np.ndarray, ended: np.ndarray, gamma: float) -> tuple[float, float]:
        """The lowest and highest value that the task's `rewards` [steps] can add up to."""
        (low, high), mean, std = value_bounds(rewards, ended, gamma), float(self.mean), float(self.std)
        return (low - mean) / std, (high - mean) / std

    def forward(self, values: Tensor) -> Tensor:
        """As returns, in the task's own units."""
        return self.mean + self.std * values.double()


def value_bounds(rewards: np.ndarray, ended: np.ndarray, gamma: float) -> tuple[float, float]:
    """The lowest and highest discounted return that any sequence of these `rewards` [steps] adds up to.

    A reward that `ended` [steps] the task is earned once, and any other at most for ever.
    """
    extremes = np.where(ended, rewards, rewards / (1 - gamma))
    return float(extremes.min()), float(extremes.max())


def value_moments(rewards: np.ndarray, ended: np.ndarray, gamma: float) -> tuple[float, float]:
    """Roughly the mean and standard deviation of a return, were `rewards` and `ended` [steps] drawn independently.

    The steps are usable ones, so a far reward is a real one, and counts.
    """
    decay, mean = gamma * (1 - float(ended.mean())), float(rewards[0] + (rewards - rewards[0]).mean())
    std = float((rewards - rewards[0]).std())
    if ended.any() or not std:  # where rewards hardly vary, an episode's length is what counts
        std = max(std, abs(mean) - STEADY * std) or 1.0
    return mean / (1 - decay), std / math.sqrt(1 - decay**2)
