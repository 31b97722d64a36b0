"""SOLAR's equations as pure functions."""

from typing import Any

import numpy as np

Numbers = Any
"""Floats or arrays, element by element."""


def invariant_bonus(before: Numbers, after: Numbers, ended: Numbers, gamma: float) -> Numbers:
    """gamma P' - P, where P has the gate, the weight and the throttle in it, and is zero once `ended`.

    >>> invariant_bonus(1.0, 4.0, False, gamma=0.5), invariant_bonus(1.0, 4.0, True, gamma=0.5)
    (1.0, -1.0)
    """
    return gamma * after * (1 - ended) - before


def keeps_potential(alive: np.ndarray, truncated: np.ndarray, learner_bootstraps: bool) -> np.ndarray:
    """Whose P' counts. One that is truncated before its team is not `alive` afterwards, but would have gone on.

    >>> keeps_potential(np.array([True, False, False]), np.array([False, True, False]), True).tolist()
    [True, True, False]
    """
    return alive | truncated if learner_bootstraps else alive & ~truncated


def paper_bonus(before: Numbers, after: Numbers, factor: Numbers, gamma: float) -> Numbers:
    """Eq. 11 as printed. `factor` is the step's gate, weight and throttle, so the bonuses do not telescope.

    >>> paper_bonus(1.0, 4.0, factor=0.25, gamma=0.5)
    0.25
    """
    return factor * (gamma * after - before)


def gain_p_value(new: np.ndarray, old: np.ndarray, paired: bool, resamples: int, rng: np.random.Generator) -> float:
    """Eq. 20, mended: how often a bootstrap that is centred on no gain shows as much as `new` has over `old`."""

    def resampled(values: np.ndarray) -> np.ndarray:
        return rng.choice(values - values.mean(), (resamples, len(values))).mean(1)

    by_chance = resampled(new - old) if paired else resampled(new) - resampled(old)
    rounding = 1e-9 * max(abs(new).max(), abs(old).max())
    return float((by_chance >= new.mean() - old.mean() - rounding).mean())


def search_step(directions: np.ndarray, scores: np.ndarray, top: int, sigma: float, rate: float) -> np.ndarray:
    """Eq. 40's change of the weights, from `directions` [count, weights] and `scores` [count, (along, against)].

    >>> search_step(np.array([[1.0, 0.0]]), np.array([[3.0, 1.0]]), top=1, sigma=0.05, rate=0.02).round(6).tolist()
    [0.4, 0.0]
    """
    best = np.argsort(-scores.max(1), kind="stable")[:top]
    slopes = (scores[best, 0] - scores[best, 1]) / (2 * sigma * max(scores.std(), 1e-30))
    return rate * (slopes[:, None] * directions[best]).mean(0)


def returns_to_go(rewards: np.ndarray, last: np.ndarray, gamma: float) -> np.ndarray:
    """Discounted sums, which stop at each step that is the `last` of its episode. Both are [steps].

    >>> returns_to_go(np.array([1.0, 2.0, 5.0]), np.array([False, True, True]), 0.5).tolist()
    [2.0, 2.0, 5.0]
    """
    sums, ahead = [], 0.0
    for reward, is_last in zip(rewards[::-1].tolist(), last[::-1].tolist(), strict=True):
        sums.append(ahead := reward + gamma * (0.0 if is_last else ahead))
    return np.array(sums[::-1])
