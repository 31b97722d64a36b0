"""What the bundled potentials share, and the logs that they are fitted to."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple, Self

import numpy as np
from gymnasium import spaces

from marl_wm_envs.core.errors import ConfigError, DataError
from marl_wm_envs.core.scaling import scale_of
from marl_wm_envs.core.spaces import MAX_FEATURES, flatten, unbounded
from marl_wm_envs.core.spec import TaskSpec
from marl_wm_envs.data.episodes import Episodes
from marl_wm_envs.data.wild import tame_steps, without_wild_steps
from marl_wm_envs.shaping.equations import returns_to_go

CLIP = 8.0  # standard deviations
LARGEST, RATE = 1e37, 3e-3


class Experience(NamedTuple):
    """Episodes end to end, with a row for each frame. That of an episode's final frame has no reward."""

    vectors: np.ndarray  # [frames, columns]
    rewards: np.ndarray  # [frames], the team's
    final: np.ndarray  # [frames]
    ended: np.ndarray  # [frames]: final, and the task itself has ended
    is_usable: bool = False  # known to hold no wild cell and no missing reward

    @classmethod
    def of(cls, data: Episodes, reads_observations: bool) -> Self:
        _check_logs(data)
        vectors = joined(data.spec, data.states, data.observations if reads_observations else None)
        rewards, final = np.zeros(len(vectors)), np.ones(len(vectors), bool)
        rewards[data.step_frames], final[data.step_frames] = data.team_rewards, False
        # The frame before stands in for one that was not logged, which is all zeros.
        return cls(vectors[np.arange(len(vectors)) - ~data.logged_frames], rewards, final, ~np.any(data.alive, axis=1))

    @classmethod
    def to_fit(cls, data: Episodes, reads_observations: bool) -> Self:
        """Of the usable steps. The actions and each agent's own reward help to tell which those are."""
        _check_logs(data)
        return cls.of(without_wild_steps(data), reads_observations)._replace(is_usable=True)

    def usable(self) -> "Experience":
        """Without the steps that touch a wild cell or lack their reward. Episodes are cut there, as by a time limit."""
        if self.is_usable:
            return self
        starts = np.zeros(len(self.final), bool)
        starts[~self.final] = tame_steps(self._as_episodes())
        kept = starts | np.roll(starts, 1)
        return Experience(self.vectors[kept], (self.rewards * starts)[kept], ~starts[kept], self.ended[kept], True)

    def _as_episodes(self) -> Episodes:
        """Of one agent, which sees nothing and has no choice."""
        states, steps, ends = self.vectors[:, :MAX_FEATURES], np.flatnonzero(~self.final), np.flatnonzero(self.final)
        seen, taken = {"team": unbounded(1)}, {"team": spaces.Discrete(1)}
        spec = TaskSpec(["team"], seen, taken, unbounded(states.shape[1]), 1, double_precision=True)
        return Episodes(
            spec,
            observations=np.zeros((len(states), 1, 1)),
            states=states,
            masks=np.ones((len(states), 1, 1), bool),
            alive=~self.ended[:, None],
            actions=np.zeros((len(steps), 1), int),
            rewards=self.rewards[steps, None],
            terminated=self.ended[steps + 1, None],
            truncated=(self.final & ~self.ended)[steps + 1, None],
            lengths=np.diff(ends, prepend=-1) - 1,
            has_final=np.ones(len(ends), bool),
            blocks=np.arange(len(ends)),
        )

    def values(self, gamma: float, tails: np.ndarray | float = 0.0) -> np.ndarray:
        """[frames]: the discounted return that followed. After a time limit come `tails` [frames]."""
        rewards = np.where(self.final, tails * ~self.ended, self.rewards)
        return returns_to_go(rewards, self.final, gamma)

    def usual_value(self, gamma: float) -> float:
        """The return if rewards and endings went on as in the mean. Zero if that has no limit."""
        lost = 1 - gamma * (1 - self.ended.sum() / (~self.final).sum())
        return float(self.rewards[~self.final].mean() / lost) if lost else 0.0

    def centred(self) -> "Experience":
        """Where nothing ends, what every step pays says nothing about a state. This takes it off."""
        paid = self.rewards[~self.final]
        if self.ended.any() or not np.ptp(paid):
            return self
        return self._replace(rewards=(self.rewards - paid.mean()) * ~self.final)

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
        return float(np.ptp(self.usable().centred().values(gamma))) or 1.0


def _check_logs(data: Episodes) -> None:
    if not isinstance(data, Episodes):
        raise ConfigError(f"expected a Dataset, not a {type(data).__name__}: see Dataset.load")


def joined(spec: TaskSpec, states: np.ndarray, observations: np.ndarray | None) -> np.ndarray:
    """[rows, features], and then, if given, the columns of `observations` [rows, agents, features]."""
    return states if observations is None else np.concatenate([states, spec.join(observations)], 1)


def scale_arrays(vectors: np.ndarray) -> dict[str, np.ndarray]:
    """The mean and standard deviation of each column. The latter is infinite for one that says nothing."""
    mean, std, _, _ = scale_of(vectors)
    return {"mean": mean, "std": np.where(std > 0, std, np.inf)}


def scores(arrays: dict[str, np.ndarray], vectors: np.ndarray) -> np.ndarray:
    """[rows, columns] in standard scores, by the `scale_arrays` among `arrays`."""
    return (vectors - arrays["mean"]) / arrays["std"]


def without_far_cells(sample: np.ndarray) -> np.ndarray:
    """[rows, columns], with the column's mean in place of each, so that no code for a missing reading sets a scale."""
    mean, _, low, high = scale_of(sample)
    return np.where((sample >= low) & (sample <= high), sample, mean)


def learning_rate(done: float) -> float:
    """Of a potential's network, with that share of its updates done."""
    return RATE * min(1, 2 * (1 - done))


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
        vector = (
            flatten(self.spec.state_space, state, np.float64) if isinstance(state, dict | tuple) else np.ravel(state)
        )
        return float(self.values(vector[None])[0])

    def _checked(self, vectors: np.ndarray) -> np.ndarray:
        vectors, extra = np.asarray(vectors, float), sum(self.spec.observation_sizes) * self.reads_observations
        if vectors.shape[1:] != (self.spec.state_size + extra,):
            what = f"a state of {self.spec.state_size} features" + f" and then {extra} of observations" * bool(extra)
            raise DataError(f"this potential of {self.spec.name} reads {what}, not rows of shape {vectors.shape[1:]}")
        return np.where(np.isinf(vectors), vectors, vectors.clip(-LARGEST, LARGEST))  # so that no square overflows
