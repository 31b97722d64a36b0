"""Finds the few things that decide an outcome, so that a network cannot lean on anything else."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from marl_wm_envs.core.scaling import few_values, nearest, tolerance

# Shares of the rows whose outcome is not the commonest one.
TOLERATED_EXCEPTIONS = 0.005
LEAST_REPEATED = 0.25
LEAST_REPEATS = 20


class Causes(NamedTuple):
    groups: list[Hashable]
    certain: bool  # no logged row is an exception


def find_causes(
    rows: np.ndarray, groups: Mapping[Hashable, Sequence[int]], outcomes: np.ndarray, rounding: np.ndarray | None = None
) -> Causes | None:
    """Few-valued `groups` of columns of `rows` that fix `outcomes` [rows, outputs], none of which can be spared.

    Any table of distinct rows fixes anything, so the answer counts only if many of its rows were seen twice.
    `rounding` [columns] is what each column of `rows` may be off by.
    """
    rng, rounding = np.random.default_rng(0), np.zeros(rows.shape[1]) if rounding is None else rounding
    if (outcome_keys := _keys(outcomes, np.zeros(outcomes.shape[1]), rng)) is None:
        return None
    _, labels, counts = np.unique(outcome_keys, return_inverse=True, return_counts=True)
    unusual = labels != counts.argmax()
    hashed = {name: _keys(rows[:, columns], rounding[list(columns)], rng) for name, columns in groups.items()}
    keys = {name: found for name, found in hashed.items() if found is not None}

    def cells(names: Sequence[Hashable]) -> np.ndarray:
        return np.unique(sum((keys[name] for name in names), np.zeros(len(rows), np.uint64)), return_inverse=True)[1]

    def exceptions(names: Sequence[Hashable]) -> int:
        pairs, sizes = np.unique(cells(names) * len(counts) + labels, return_counts=True)
        starts = np.flatnonzero(np.diff(pairs // len(counts), prepend=-1))
        return len(rows) - int(np.maximum.reduceat(sizes, starts).sum())

    kept, tolerated = list(keys), TOLERATED_EXCEPTIONS * unusual.sum()
    if not unusual.any() or exceptions(kept) > tolerated:
        return None
    for name in sorted(keys, key=lambda name: -len(np.unique(keys[name]))):
        if exceptions(fewer := [other for other in kept if other != name]) <= tolerated:
            kept = fewer
    cell = cells(kept)
    repeated = (np.bincount(cell)[cell] > 1)[unusual]
    if repeated.sum() < max(LEAST_REPEATS, LEAST_REPEATED * len(repeated)):
        return None
    return Causes(kept, exceptions(kept) == 0)


def _keys(table: np.ndarray, rounding: np.ndarray, rng: np.random.Generator) -> np.ndarray | None:
    """A hash of each row of `table` [rows, columns], or None unless every column has few values."""
    keys = np.zeros(len(table), np.uint64)
    for column, least in zip(table.T, rounding, strict=True):
        if (values := few_values(column, max(least, float(tolerance(column))))) is None:
            return None
        keys += rng.integers(2**64, size=len(values), dtype=np.uint64)[nearest(values, column)]
    return keys
