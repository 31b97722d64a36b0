"""COMAD's three measures of continual learning, as pure functions.

`scores` is [evaluations, tasks]: every task's score at evenly spaced points of the whole stream, the last of each
task's period falling at its end. So there are as many evaluations in each period, and none before any learning.
"""

import numpy as np
from numpy.typing import ArrayLike

from marl_wm_envs.core.errors import DataError


def average_performance(scores: ArrayLike) -> float:
    """P(T): the mean score at the end of the stream.

    >>> average_performance([[80, 0], [60, 90]])
    75.0
    """
    return _mean(_by_period(scores, "scores")[-1, -1], "scores at the end")


def forward_transfer(scores: ArrayLike, baseline: ArrayLike) -> float:
    """FwT: by how much each task's curve, in its own period, lies above that of a `baseline` that starts afresh.

    >>> forward_transfer([[80, 0], [60, 90]], baseline=[[80, 0], [0, 70]])
    10.0
    """
    ours, theirs = _by_period(scores, "scores"), _by_period(baseline, "baseline")
    if ours.shape != theirs.shape:
        raise DataError(f"scores have shape {np.shape(scores)}, but the baseline has {np.shape(baseline)}")
    return _mean(np.diagonal(ours - theirs, axis1=0, axis2=2), "scores of each task in its own period")


def backward_transfer(scores: ArrayLike) -> float:
    """BwT: the mean change of a task's score from the end of its period to the end of the stream. Forgetting is < 0.

    As in COMAD, the last task counts, with a change of zero.

    >>> backward_transfer([[80, 0], [60, 90]])
    -10.0
    """
    ends = _by_period(scores, "scores")[:, -1]
    return _mean(ends[-1] - np.diagonal(ends), "scores at the ends of the periods")


def _by_period(scores: ArrayLike, name: str) -> np.ndarray:
    """[periods, evaluations in each, tasks]"""
    try:
        table = np.asarray(scores, np.float64)
    except (ValueError, TypeError) as error:
        raise DataError(f"{name} are ragged or not numbers: {error}") from error
    if table.ndim != 2 or table.size == 0 or len(table) % table.shape[1]:
        raise DataError(
            f"{name} must be [evaluations, tasks], with as many evaluations for each task, not {table.shape}"
        )
    return table.reshape(table.shape[1], -1, table.shape[1])


def _mean(values: np.ndarray, name: str) -> float:
    """NaN may stand for a score that was not measured, unless it is needed."""
    if not np.isfinite(values).all():
        raise DataError(f"the {name} hold NaN or an infinite value")
    return float(values.mean())
