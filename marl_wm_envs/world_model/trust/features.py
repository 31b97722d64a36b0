"""The columns in which a report compares the model with the logs, and their scales."""

from typing import NamedTuple, Self

import numpy as np

from marl_wm_envs.core.scaling import ENOUGH_ROWS, scale_of, tolerance
from marl_wm_envs.core.spec import TaskSpec
from marl_wm_envs.core.table import DAY_OF_WEEK, TIME_OF_DAY
from marl_wm_envs.data.dataset import Dataset


class LoggedFeatures(NamedTuple):
    """The state's features, and then the observations' unless they are the state. Arrays are [features].

    All comes from the logs, so a model that takes a feature for constant cannot hide it.
    """

    spec: TaskSpec
    names: list[str]
    owners: np.ndarray  # the agent that observes each, or -1
    std: np.ndarray  # infinite for a constant, in which no error counts
    rounding: np.ndarray
    moves: np.ndarray  # whether it changes within an episode

    @classmethod
    def of(cls, data: Dataset, spec: TaskSpec, usable: np.ndarray) -> Self:
        """From the `usable` [steps] of the logs, for a model of `spec`."""
        sizes = dict(zip(spec.agents, spec.observation_sizes, strict=True))
        own = 0 if spec.state_is_observations else spec.state_size
        names = [f"state[{column}]" for column in range(own)]
        names += [f"{agent}'s {name}" for agent, own in spec.feature_names.items() for name in own]
        owners = np.repeat(np.arange(-1, spec.n_agents), [own, *sizes.values()])
        found = cls(spec, names, owners, np.full(len(names), np.inf), np.zeros(len(names)), np.zeros(len(names), bool))
        now = np.random.default_rng(0).permutation(data.step_frames[usable])[: 2 * ENOUGH_ROWS]
        before, after, known = found.logged(data, now), found.logged(data, now + 1), data.logged_frames[now + 1]
        for column, shown in enumerate(found.shown(data.alive[now]).T):
            if shown.any():
                values = np.append(before[shown, column], after[shown & known, column])
                changes = after[shown & known, column] - before[shown & known, column]
                found.rounding[column] = tolerance(values, changes)
                found.std[column] = scale_of(values).std or np.inf
                found.moves[column] = (abs(changes) > found.rounding[column]).any()
        return found

    @property
    def of_the_clock(self) -> np.ndarray:
        places = self.spec.table.joined_places() if self.spec.table else ()
        clock = [i for column, place in places if column.name in (TIME_OF_DAY, DAY_OF_WEEK) for i in place]
        return np.isin(np.arange(len(self.names)), clock)

    @property
    def judged(self) -> np.ndarray:
        """Those that the actions may move, if there are any. The others are replayed where a decision is made."""
        own = ~np.isin(np.arange(len(self.names)), self.spec.exogenous)
        return own | ~(own & self.moves).any()

    def joined(self, states: np.ndarray, observations: np.ndarray) -> np.ndarray:
        """[rows, features], from arrays [rows, ...] as in a Dataset."""
        seen = self.spec.join(observations)
        return seen if self.spec.state_is_observations else np.concatenate([states, seen], 1)

    def logged(self, data: Dataset, frames: np.ndarray) -> np.ndarray:
        return self.joined(data.states[frames], data.observations[frames])

    def shown(self, acting: np.ndarray) -> np.ndarray:
        """[rows, features]: false for those of agents that are not `acting` [rows, agents], which hold filler."""
        return acting[:, self.owners] | (self.owners < 0)

    def state_errors(self, predicted: np.ndarray, logged: np.ndarray, acting: np.ndarray) -> np.ndarray:
        """[..., rows, state features that move], in standard deviations, from states [..., rows, features]."""
        size = self.spec.state_size
        errors = np.subtract(predicted, logged, dtype=float) / self.std[:size] * self.shown(acting)[:, :size]
        return errors[..., self.moves[:size]] if self.moves[:size].any() else errors
