"""SOLAR's random search over a potential's weights (appendix H)."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import scipy
from numpy.typing import ArrayLike

from marl_wm_envs.core.errors import ConfigError, DataError, check_counts, check_range
from marl_wm_envs.core.evaluation import Evaluation
from marl_wm_envs.shaping.equations import search_step

Probe = Callable[[np.ndarray], ArrayLike | Evaluation]


class WeightSearch:
    """Moves weights from 0 to 1 towards those under which a learner does best. The defaults are the paper's table 7.

    Args:
        weights: Where the search starts.
        directions: Random directions in a step. Each is probed both ways.
        top: How many of the best directions the step follows.
        sigma: How far the probes lie from the weights.
        learning_rate: Eq. 40's eta.
        alpha: A step is skipped unless its two probes differ, in some direction, at this level. 1 never skips.
        seed: Of the directions.

    >>> search = WeightSearch([0.1, 0.9])
    >>> search.step(lambda weights: weights[0] - weights[1])
    True
    >>> bool(search.weights[0] - search.weights[1] > -0.8)
    True
    """

    def __init__(
        self,
        weights: ArrayLike = (0.1, 0.1, 0.1),
        *,
        directions: int = 4,
        top: int = 2,
        sigma: float = 0.05,
        learning_rate: float = 0.02,
        alpha: float = 0.05,
        seed: int = 0,
    ) -> None:
        check_counts(directions=directions, top=top)
        check_range(1, directions, top=top)
        check_range(1e-6, 1, sigma=sigma, learning_rate=learning_rate, alpha=alpha)
        check_counts(0, seed=seed)
        self.directions, self.top, self.sigma, self.learning_rate = directions, top, sigma, learning_rate
        self.alpha, self.seed = alpha, seed
        self.weights, self.steps = checked_weights(weights), 0

    def step(self, probe: Probe) -> bool:
        """Call `probe(weights)` twice for each direction, and say whether the weights moved.

        A probe trains a throw-away copy of the learner with those weights, and gives its raw returns, one for each
        episode. All calls of one step must use the same seeds. A single number is taken to have no noise.
        """
        if not callable(probe):
            raise ConfigError(f"a probe is a function from weights to returns, not a {type(probe).__name__}")
        directions = np.random.default_rng([self.seed, self.steps]).normal(size=(self.directions, len(self.weights)))
        tried = (self.weights + self.sigma * np.stack([directions, -directions], 1)).clip(0, 1)
        found = [_returns(probe(weights.copy())) for pair in tried for weights in pair]
        if len(lengths := set(map(len, found))) > 1:
            raise DataError(f"paired returns must be of equal length, but the probes gave {sorted(lengths)}")
        returns = np.reshape(found, (self.directions, 2, -1))
        self.steps += 1
        if not self._beyond_noise(returns[:, 0] - returns[:, 1]):
            return False
        change = search_step(directions, returns.mean(2), self.top, self.sigma, self.learning_rate)
        before, self.weights = self.weights, (self.weights + change).clip(0, 1)
        return bool((self.weights != before).any())

    def _beyond_noise(self, gaps: np.ndarray) -> bool:
        """A paired t-test for each of `gaps` [directions, episodes], with Šidák's correction."""
        if (episodes := gaps.shape[1]) == 1:
            return bool(gaps.any())
        errors = np.maximum(gaps.std(1, ddof=1) / episodes**0.5, 1e-300)
        with np.errstate(over="ignore"):
            chances = 2 * scipy.special.stdtr(episodes - 1, -abs(gaps.mean(1)) / errors)
        return bool(1 - (1 - chances.min()) ** len(gaps) <= self.alpha)

    def state_dict(self) -> dict[str, Any]:
        """Its position, as data that JSON can hold."""
        return {"weights": self.weights.tolist(), "steps": self.steps}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if not {"weights", "steps"} <= state.keys():
            raise ConfigError("this is not a state from WeightSearch.state_dict")
        check_counts(0, steps=state["steps"])
        self.weights, self.steps = checked_weights(state["weights"]), state["steps"]


def checked_weights(weights: Any) -> np.ndarray:
    if np.ndim(weights) != 1 or not len(weights):
        raise ConfigError(f"weights must be a list of numbers from 0 to 1, not {weights!r}")
    for weight in weights:
        check_range(0, 1, weight=weight)
    return np.array(weights, float)


def _returns(given: Any) -> np.ndarray:
    values = np.ravel(getattr(given, "returns", given))
    if values.dtype.kind not in "biuf" or not values.size or not np.isfinite(values).all():
        raise DataError(f"a probe must give one or more finite returns, not {given!r}")
    return values.astype(float)
