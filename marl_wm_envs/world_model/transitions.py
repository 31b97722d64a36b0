"""Logged steps in the columns that the stages learn from."""

from typing import NamedTuple

import numpy as np
import torch

from marl_wm_envs.data.episodes import Episodes
from marl_wm_envs.world_model.step_columns import StepColumns
from marl_wm_envs.world_model.targets import Examples

CHUNK = 16_384


class Transitions(NamedTuple):
    """One row per step."""

    inputs: np.ndarray  # [steps, step columns]
    after: np.ndarray  # [steps, frame columns], a view of `inputs`
    shown: np.ndarray  # [steps, frame columns]: false for the columns of absent agents
    logged: np.ndarray  # [steps]: whether the next frame is known
    acting: np.ndarray  # [steps, agents]
    alive_after: np.ndarray  # [steps, agents]
    rewards: np.ndarray  # [steps, agents]

    @classmethod
    def of(cls, data: Episodes, columns: StepColumns, agents_join: bool) -> "Transitions":
        format, now = columns.format, data.step_frames
        acting = data.alive[now]
        shown = columns.shown(torch.from_numpy(acting | agents_join))
        inputs = np.empty((data.n_transitions, columns.size), np.float32)
        for start in range(0, len(now), CHUNK):
            rows = np.arange(start, min(start + CHUNK, len(now)))
            situation, later = format.situations(data, rows, len(columns.frames)), now[rows] + 1
            actions = format.encode_actions(torch.from_numpy(data.actions[rows]), situation.alive)
            after = torch.from_numpy(format.pack(data.states[later], data.observations[later], data.masks[later]))
            after = after.T * columns.shown(torch.from_numpy(acting[rows] | data.alive[later]))
            inputs[rows] = columns.whole(columns.before(situation, actions), after).T.numpy()
        after_columns = inputs[:, columns.after[0] : columns.change[0]]
        logged = data.logged_frames[now + 1]
        return cls(inputs, after_columns, shown.T.numpy(), logged, acting, data.alive[now + 1], data.rewards)

    @property
    def valid(self) -> np.ndarray:
        """[steps, frame columns]: where `after` can be learned from."""
        return self.shown & self.logged[:, None]

    @property
    def next_frames(self) -> Examples:
        return Examples(self.inputs, self.after, self.valid, self.shown)

    @property
    def ended(self) -> np.ndarray:
        """[steps]"""
        return ~np.any(self.alive_after, axis=1)

    def sample(self, most: int = 50_000) -> np.ndarray:
        """[rows, step columns]: enough whole rows to choose scales from."""
        rows = np.flatnonzero(self.logged) if self.logged.any() else np.arange(len(self.logged))
        return self.inputs[np.sort(np.random.default_rng(0).permutation(rows)[:most])]
