"""Summaries over seeds, after Agarwal et al. (2021), "Deep RL at the edge of the statistical precipice"."""

from collections.abc import Callable, Sequence

import numpy as np
import scipy

RESAMPLES = 10_000

Statistic = Callable[[np.ndarray], np.ndarray]
"""Reduces the last axis."""


def mean(scores: np.ndarray) -> np.ndarray:
    return scores.mean(-1)


def interquartile_mean(scores: np.ndarray) -> np.ndarray:
    """The mean without the lowest and the highest quarter, each rounded down.

    >>> float(interquartile_mean(np.array([0, 2, 4, 100])))
    3.0
    """
    return scipy.stats.trim_mean(scores, 0.25, axis=-1)


def bootstrap_interval(statistic: Statistic, tasks: Sequence[np.ndarray]) -> np.ndarray | None:
    """The 95% percentile interval [2, ...] of a statistic over all runs. None where a task has one run.

    Each of `tasks` is [..., seeds], and is resampled on its own, so that every draw holds every task.
    """
    if min(scores.shape[-1] for scores in tasks) < 2:
        return None
    rng = np.random.default_rng(0)
    draws = [scores[..., rng.integers(scores.shape[-1], size=(RESAMPLES, scores.shape[-1]))] for scores in tasks]
    return np.quantile(statistic(np.concatenate(draws, -1)), [0.025, 0.975], axis=-1)
