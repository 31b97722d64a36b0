"""What the bundled potentials share, and the logs that they are fitted to."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple, Self

import numpy as np

from marl_wm_envs.core.errors import ConfigError, DataError
from marl_wm_envs.core.spaces import flatten
from marl_wm_envs.core.spec import TaskSpec
from marl_wm_envs.data.episodes import Episodes
from marl_wm_envs.shaping.equations import returns_to_go


class Experience(NamedTuple):
    """Episodes end to end, with a row for each frame. That of an episode's final frame has no reward."""

    vectors: np.ndarray  # [frames, columns]
    rewards: np.ndarray  # [frames], the team's
    final: np.ndarray  # [frames]
    ended: np.ndarray  # [frames]: final, and the task itself has ended

    @classmethod
    def of(cls, data: Episodes, reads_observations: bool) -> Self:
        if not isinstance(data, Episodes):
            raise ConfigError(f"expected a Dataset, not a {type(data).__name__}: see Dataset.load")
        vectors = joined(data.spec, data.states, data.observations if reads_observations else None)
        rewards, final = np.zeros(len(vectors)), np.ones(len(vectors), bool)
        rewards[data.step_frames], final[data.step_frames] = data.team_rewards, False
        # The frame before stands in for one that was not logged, which is all zeros.
        return cls(vectors[np.arange(len(vectors)) - ~data.logged_frames], rewards, final, ~np.any(data.alive, axis=1))

    def values(self, gamma: float, tails: np.ndarray | float = 0.0) -> np.ndarray:
        """[frames]: the discounted return that followed. After a time limit come `tails` [frames]."""
        rewards = np.where(self.final, tails * ~self.ended, self.rewards)
        return returns_to_go(rewards, self.final, gamma)

    def sample(self) -> np.ndarray:
        """Enough of the vectors to read scales from, in random order."""
        return self.vectors[np.random.default_rng(0).permutation(len(self.vectors))[:4096]]

    def neutral_frames(self) -> np.ndarray:
        """Where a potential should be zero on average: just before an ending, or else everywhere.

        An ending takes P back. If P is high there, a learner puts off winning until its critic has seen through that.
        """
        return np.flatnonzero(self.ended) - 1 if self.ended.any() else np.arange(len(self.ended))

    def reward_scale(self, gamma: float) -> float:
        """The range of the discounted returns, which a perfect potential would span. 1 while no reward was seen."""
        return float(np.ptp(self.values(gamma))) or 1.0


def joined(spec: TaskSpec, states: np.ndarray, observations: np.ndarray | None) -> np.ndarray:
    """[rows, features], and then, if given, the columns of `observations` [rows, agents, features]."""
    return states if observations is None else np.concatenate([states, spec.join(observations)], 1)


def spreads(vectors: np.ndarray) -> np.ndarray:
    """[columns]: the standard deviation, or infinity for a column that says nothing."""
    spread = vectors.std(0, dtype=float)
    return np.where(spread > 1e-6 * abs(vectors).max(0), spread, np.inf)


class Potential(ABC):
    """A function of the state that also takes batches. All that it has learned is in `arrays`."""

    reads_observations = False
    """Whether a vector is the state and then the joined observations, as where a Layout describes only those."""

    def __init__(self, spec: TaskSpec, arrays: dict[str, np.ndarray]) -> None:
        self.spec, self.arrays = spec, arrays

    @abstractmethod
    def _values(self, vectors: np.ndarray) -> np.ndarray: ...

    def values(self, vectors: np.ndarray) -> np.ndarray:
        """[rows, columns] to [rows]."""
        return self._values(self._checked(vectors))

    def __call__(self, state: Any) -> float:
        vector = flatten(self.spec.state_space, state) if isinstance(state, dict) else np.ravel(state)
        return float(self.values(vector[None])[0])

    def _checked(self, vectors: np.ndarray) -> np.ndarray:
        vectors, extra = np.asarray(vectors, np.float32), sum(self.spec.observation_sizes) * self.reads_observations
        if vectors.shape[1:] != (self.spec.state_size + extra,):
            what = f"a state of {self.spec.state_size} features" + f" and then {extra} of observations" * bool(extra)
            raise DataError(f"this potential of {self.spec.name} reads {what}, not rows of shape {vectors.shape[1:]}")
        return vectors
