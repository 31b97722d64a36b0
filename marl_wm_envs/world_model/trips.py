"""Limits that end an episode, such as a safety cut-out, where the logs hold too few such endings for a network.

If the only two endings in 100,000 steps are also the two hottest moments, that is no accident.
"""

from typing import Self

import numpy as np
import scipy
import torch
from torch import Tensor

from marl_wm_envs.data.dataset import Dataset
from marl_wm_envs.nn.tables import Tables
from marl_wm_envs.world_model.dynamics.base import Prediction
from marl_wm_envs.world_model.frames import FrameFormat
from marl_wm_envs.world_model.support import Support

FEWEST_ENDINGS, MOST_ENDINGS = 2, 7  # beyond a limit, and in all. More are left to the model's own rules and networks.
LARGEST_CHANCE = 1e-3  # that unrelated endings would be so extreme in some feature
CHUNK = 8192


class Trips(Tables):
    """No logged episode went on beyond one of its limits."""

    limits: Tensor  # [2, features]: on each feature, and on its negative. Infinite where there is none.
    rewards: Tensor  # [agents]: what the endings beyond them paid on average

    @classmethod
    def none(cls, format: FrameFormat) -> Self:
        limits = np.full((2, format.observation_offsets[-1]), np.inf)
        return cls(format.spec.dtype, limits=limits, rewards=np.full(format.spec.n_agents, np.inf))

    @classmethod
    def fit(cls, format: FrameFormat, data: Dataset, rows: np.ndarray) -> Self:
        """From the steps `rows` of the logs. The `format` is on the CPU."""
        rows = rows[data.logged_frames[data.step_frames[rows] + 1]]
        endings, others = rows[data.team_ended[rows]], rows[~data.team_ended[rows]]
        if not FEWEST_ENDINGS <= len(endings) <= MOST_ENDINGS or not len(others):
            return cls.none(format)

        def signed(steps: np.ndarray, later: int) -> np.ndarray:
            now = data.step_frames[steps]
            frames, acting = map(torch.from_numpy, (format.logged(data, now + later), data.alive[now]))
            return _signed(format, frames, acting).numpy()

        chunks = np.split(others, range(CHUNK, len(others), CHUNK))
        survived = [signed(endings, 0).max(0), *(signed(chunk, later).max(0) for chunk in chunks for later in (0, 1))]
        furthest, last = np.max(survived, 0), signed(endings, 1)
        beyond = last > furthest
        counts, ways = beyond.sum(0), scipy.special.comb
        chances = counts.size * ways(len(endings), counts) / ways(len(rows), counts)
        if not (found := (counts >= FEWEST_ENDINGS) & (chances <= LARGEST_CHANCE)).any():
            return cls.none(format)
        limits = np.full(found.shape, np.inf)
        limits[found] = (furthest[found] + np.where(beyond, last, np.inf).min(0)[found]) / 2
        return cls(data.spec.dtype, limits=limits, rewards=data.rewards[endings[(beyond & found).any((1, 2))]].mean(0))

    @property
    def exist(self) -> bool:
        return bool(self.limits.isfinite().any())

    def joined(self, own: Support, other: "Trips", others: Support) -> "Trips":
        """Of two logs, each with its support. A limit stands unless the other logs went on beyond it."""
        limits = torch.stack([self.limits, other.limits])
        reaches = torch.stack([torch.stack([s.high, -s.low])[:, : limits.shape[2]] for s in (own, others)])
        furthest = torch.where(limits.isfinite(), limits, reaches).amax(0)
        kept = torch.where((limits == furthest).any(0), furthest, torch.inf)
        return Trips(None, limits=kept, rewards=self.rewards.minimum(other.rewards))

    def applied(self, format: FrameFormat, acting: Tensor, found: Prediction) -> Prediction:
        """`found` with the endings that it missed. They cost what logged ones did, or they would be a free way out."""
        assert found.truncated is not None
        beyond = (_signed(format, found.frame, acting) > self.limits).flatten(1).any(1)
        missed = (beyond & found.alive.any(1))[:, None]
        rewards = torch.where(missed, torch.minimum(found.rewards, self.rewards), found.rewards)
        return found._replace(rewards=rewards, alive=found.alive & ~missed, truncated=found.truncated & ~missed)


def _signed(format: FrameFormat, frames: Tensor, acting: Tensor) -> Tensor:
    """[batch, 2, features]: each feature and its negative. Both are -inf for an agent that is not `acting`."""
    features = format.observation_offsets[-1]
    both = torch.stack([frames[:, :features], -frames[:, :features]], 1)
    return torch.where(format.shown(acting)[:, None, :features], both, -torch.inf)
