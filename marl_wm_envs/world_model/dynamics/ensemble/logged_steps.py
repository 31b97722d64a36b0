"""Logged steps in the columns that the predictors learn from."""

from typing import NamedTuple

import numpy as np
import torch

from marl_wm_envs.data.dataset import Dataset
from marl_wm_envs.world_model.dynamics.base import Dynamics
from marl_wm_envs.world_model.dynamics.ensemble.step_columns import StepColumns
from marl_wm_envs.world_model.dynamics.ensemble.targets import Examples

CHUNK = 16_384
SAMPLE = 50_000


class Transitions(NamedTuple):
    """One row per step."""

    inputs: np.ndarray  # [steps, step columns]
    after: np.ndarray  # [steps, frame columns], a view of `inputs`
    shown: np.ndarray  # [steps, frame columns]: false for the columns of absent agents
    logged: np.ndarray  # [steps]: whether the next frame is known
    acting: np.ndarray  # [steps, agents]
    alive_after: np.ndarray  # [steps, agents]
    rewards: np.ndarray  # [steps, agents]
    truncated: np.ndarray  # [steps, agents]

    @classmethod
    def of(cls, data: Dataset, dynamics: Dynamics, columns: StepColumns, steps: np.ndarray) -> "Transitions":
        """Of the `steps` [rows] of the logs. The `columns` are on the CPU."""
        format, now = columns.format, data.step_frames[steps]
        acting = data.alive[now]
        shown = columns.shown(torch.from_numpy(acting | dynamics.agents_join))
        inputs = np.empty((len(steps), columns.size), format.spec.dtype)
        for start in range(0, len(now), CHUNK):
            rows = np.arange(start, min(start + CHUNK, len(now)))
            state, later = dynamics.logged_states(data, steps[rows]).to(torch.device("cpu")), now[rows] + 1
            actions = format.encode_actions(torch.from_numpy(data.actions[steps[rows]]), state.alive)
            after = torch.from_numpy(format.logged(data, later))
            after = after.T * columns.shown(torch.from_numpy(acting[rows] | data.alive[later]))
            inputs[rows] = columns.whole(columns.before(state, actions), after).T.numpy()
        after_columns = inputs[:, columns.after[0] : columns.change[0]]
        logged = data.logged_frames[now + 1]
        outcomes = data.alive[now + 1], data.rewards[steps], (data.truncated & ~data.terminated)[steps]
        return cls(inputs, after_columns, shown.T.numpy(), logged, acting, *outcomes)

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


def sampled(usable: np.ndarray) -> np.ndarray:
    """Enough of the rows that are `usable` [rows] to choose scales from. Logs drift, so they come from all over."""
    rows = np.flatnonzero(usable | ~usable.any())
    return np.sort(np.random.default_rng(0).permutation(rows)[:SAMPLE])
