"""Summaries over seeds, after Agarwal et al. (2021), "Deep RL at the edge of the statistical precipice"."""

from collections.abc import Callable, Sequence

import numpy as np
import scipy

RESAMPLES, ENDS = 10_000, (0.025, 0.975)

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


def probability_of_improvement(ours: Sequence[np.ndarray], theirs: Sequence[np.ndarray]) -> np.ndarray:
    """The chance that a run of ours beats one of theirs on a random task. A tie counts half.

    Each has an array [..., seeds] for each task.

    >>> float(probability_of_improvement([np.array([1, 3])], [np.array([1, 2])]))
    0.625
    """
    signs = [np.sign(a[..., None] - b[..., None, :]).mean((-2, -1)) for a, b in zip(ours, theirs, strict=True)]
    return (1 + np.mean(signs, 0)) / 2


def improvement_interval(ours: Sequence[np.ndarray], theirs: Sequence[np.ndarray]) -> np.ndarray | None:
    """Its 95% percentile interval [2]. None where a task has one run."""
    if (draws := _resampled([*ours, *theirs], RESAMPLES // 5)) is None:
        return None
    return np.quantile(probability_of_improvement(draws[: len(ours)], draws[len(ours) :]), ENDS)


def bootstrap_interval(statistic: Statistic, tasks: Sequence[np.ndarray]) -> np.ndarray | None:
    """The 95% percentile interval [2, ...] of a statistic over all runs. None where a task has one run.

    Each of `tasks` is [..., seeds], and is resampled on its own, so that every draw holds every task.
    """
    draws = _resampled(tasks, RESAMPLES)
    return None if draws is None else np.quantile(statistic(np.concatenate(draws, -1)), ENDS, axis=-1)


def _resampled(tasks: Sequence[np.ndarray], count: int) -> list[np.ndarray] | None:
    """Each of `tasks` [..., seeds] as [..., count, seeds]."""
    if min(scores.shape[-1] for scores in tasks) < 2:
        return None
    rng = np.random.default_rng(0)
    return [scores[..., rng.integers(scores.shape[-1], size=(count, scores.shape[-1]))] for scores in tasks]
