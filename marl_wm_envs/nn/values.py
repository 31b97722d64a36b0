"""Finds out from examples whether a feature is constant, few-valued or continuous."""

import numpy as np

MOST_VALUES = 32


def tolerance(examples: np.ndarray) -> np.ndarray:
    """The largest difference that counts as rounding, for each column of `examples` [rows, ...]."""
    low, high = examples.min(0).astype(float), examples.max(0).astype(float)
    return np.maximum(np.maximum(1e-5 * (high - low), 4e-7 * np.maximum(-low, high)), 1e-30)


def few_values(examples: np.ndarray) -> np.ndarray | None:
    """The sorted values of a feature that takes few, each of them often; None for any other."""
    values, counts = np.unique(examples, return_counts=True)
    starts = np.flatnonzero(np.diff(values, prepend=-np.inf) > tolerance(values))
    if len(starts) > MOST_VALUES:
        return None
    # The share of values seen once estimates the chance that the next one is new (Good and Turing).
    if len(starts) > 2 and (np.add.reduceat(counts, starts) == 1).sum() > 0.02 * examples.size:
        return None
    return np.array(
        [run[seen.argmax()] for run, seen in zip(*(np.split(a, starts[1:]) for a in (values, counts)), strict=True)]
    )


def sentinel(examples: np.ndarray) -> float | None:
    """The value on which an otherwise continuous feature often sits, such as zero for an absent entity."""
    values, counts = np.unique(examples, return_counts=True)
    return float(values[counts.argmax()]) if counts.max() >= max(5, 0.01 * examples.size) else None


def nearest(values: np.ndarray, examples: np.ndarray) -> np.ndarray:
    """For each example, the index of the nearest of the sorted `values`."""
    return np.searchsorted((values[1:] + values[:-1]) / 2, examples)
