"""The one way in which a column is scaled and typed. No result depends on its units, its origin or a few wild cells."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

MOST_VALUES = 32
# The core of a column leaves out this share of it at each end, and a value this many of its spans beyond is far.
TRIMMED, FAR = 0.02, 4.0
# It leaves out this larger share where that makes it this many times narrower, as jumps to and from a code do.
CLUSTER, APART = 0.2, 100.0
ENOUGH_ROWS = 20_000
# Columns of one feature are in different units if together they span this many times the range of one of them.
UNLIKE = 16.0


class Scale(NamedTuple):
    """Of a column without its far values: numbers, or arrays with one entry for each column. All are float64."""

    mean: np.ndarray
    std: np.ndarray
    """Exactly zero for a constant."""
    low: np.ndarray
    high: np.ndarray


def scale_of(examples: np.ndarray) -> Scale:
    """For each column of `examples` [rows, ...].

    >>> [float(part) for part in scale_of(np.array([1.0, 3.0] * 10 + [-999.0]))]
    [2.0, 1.0, 1.0, 3.0]
    """
    found = np.zeros((4, *examples.shape[1:]))
    for column in np.ndindex(examples.shape[1:]):
        values = examples[:, *column].astype(float)
        low, high = fences(examples[:, *column])
        values = values[(values >= low) & (values <= high)]
        low, high = values.min(), values.max()
        found[:, *column] = low + (values - low).mean(), (values - low).std(), low, high
    return Scale(*found)


def fences(examples: np.ndarray) -> tuple[float, float]:
    """The limits beyond which a value of the column `examples` [rows] is far from the others."""
    low, high = _core(_enough(examples))
    if low == high and len(examples) > ENOUGH_ROWS:  # the sample may have missed all that varies
        low, high = _core(examples)
    return (low - FAR * (high - low), high + FAR * (high - low)) if low < high else (-np.inf, np.inf)


def _enough(examples: np.ndarray) -> np.ndarray:
    """Drawn at random, since a stride can match an episode's length."""
    if len(examples) <= ENOUGH_ROWS:
        return examples
    return examples[np.random.default_rng(0).integers(len(examples), size=ENOUGH_ROWS)]


def _core(examples: np.ndarray) -> tuple[float, float]:
    ordered = np.sort(examples).astype(float)
    # However often the extremes stand, they may be codes such as -999 for a missing reading.
    inner = ordered[(ordered > ordered[0]) & (ordered < ordered[-1])]
    if not len(inner):
        return ordered[0], ordered[-1]
    middle = ordered[len(ordered) // 2]
    rounding = 0 if _is_whole(ordered) else 4 * _precision(examples) * abs(middle)
    if (ordered == 0).any():  # beside a true zero, cos(pi / 2) is one too
        rounding = max(rounding, 4 * np.finfo(np.float32).eps * min(1, abs(ordered).max()))
    # A middle value may have passed through float32, and its few copies differ by that alone.
    coarse = 4 * np.finfo(np.float32).eps * abs(middle)
    if inner[-1] - inner[0] <= coarse < min(middle - ordered[0], ordered[-1] - middle) and len(set(inner)) <= 3:
        rounding = max(rounding, coarse)
    (low, high), (inner_low, inner_high) = (
        (max(ordered[trimmed], inner[0]), min(ordered[-1 - trimmed], inner[-1]))
        for trimmed in (min(max(5, int(TRIMMED * len(ordered))), len(ordered) // 10), int(CLUSTER * len(ordered)))
    )
    # Where a column mostly rests on one value, as a range finder does, trimming may leave only a sliver of the others.
    others = inner[abs(inner - middle) > rounding]
    held = ((others >= inner_low) & (others <= inner_high)).sum()
    if rounding < inner_high - inner_low < (high - low) / APART and held >= CLUSTER * len(others):
        return inner_low, inner_high
    if high - low > rounding:
        quartiles = others[[len(others) // 4, -1 - len(others) // 4]] if len(others) else (low, high)
        return min(low, quartiles[0]), max(high, quartiles[1])
    # Nearly all is one value, as in a sparse reward. The others then say what a usual distance from it is.
    distances = abs(ordered - middle)
    usual = np.median(distances[distances > rounding]) if (distances > rounding).any() else 0
    return max(middle - usual, ordered[0]), min(middle + usual, ordered[-1])


def _precision(examples: np.ndarray) -> float:
    return float(np.finfo(np.float32 if examples.dtype == np.float32 else np.float64).eps)


def _is_whole(examples: np.ndarray) -> bool:
    return bool((examples == np.round(examples)).all())


def tolerance(examples: np.ndarray, changes: np.ndarray | None = None) -> np.ndarray:
    """The largest difference that counts as rounding, for each column of `examples` [rows, ...].

    Given the `changes` [steps, ...] from one step to the next, it is also far less than a usual one of those.
    """
    _, _, low, high = scale_of(examples)
    unit = _precision(examples) * np.maximum(-low, high)
    found = np.array(np.maximum(1e-5 * (high - low), np.minimum(4 * unit, 1e-3 * (high - low))))
    if changes is not None:
        for column in np.ndindex(found.shape):
            step = usual_change(changes[:, *column])
            if step > unit[column] or (step and _is_whole(examples[:, *column])):
                found[column] = min(found[column], 0.02 * step)
    return np.maximum(found, 1e-30)


def usual_change(changes: np.ndarray) -> float:
    """The median size of those `changes` [steps] that are not zero."""
    moves = _enough(changes[changes != 0])
    return float(np.median(abs(moves))) if len(moves) else 0.0


def needs_double(examples: np.ndarray) -> bool:
    """Whether float32 would blur a column of `examples` [rows, ...], whose rows are in the order of time.

    >>> needs_double(np.arange(100.0) / 3), needs_double(1.7e9 + np.arange(100.0))
    (False, True)
    """
    if np.can_cast(examples.dtype, np.float32):
        return False
    for column in np.ndindex(examples.shape[1:]):
        values = examples[:, *column].astype(float)
        values = values[abs(values) <= np.finfo(np.float32).max]  # a Dataset refuses the others by name
        if len(values) and (values != values.astype(np.float32)).any():
            low, high = fences(values)
            values = values[(values >= low) & (values <= high)]
            error = abs(values - values.astype(np.float32)).max()
            detail = min(usual_change(np.diff(values)), (values - values[0]).std())
            if detail > 4 * _precision(values) * abs(values).max() and error > 1e-3 * detail:
                return True
    return False


def few_values(examples: np.ndarray, slack: float | None = None) -> np.ndarray | None:
    """The sorted values of a feature that takes few, each of them often; None for any other.

    Values within `slack` are one, by default within the tolerance.
    """
    values, counts = np.unique(examples, return_counts=True)
    slack = float(tolerance(examples)) if slack is None else slack
    starts = np.flatnonzero(np.diff(values.astype(float), prepend=-np.inf) > slack)
    # In enough data the neighbours of a continuous feature all lie close, but they do not stay near one value.
    if len(starts) > MOST_VALUES or (np.maximum.reduceat(values, starts) - values[starts] > 4 * slack).any():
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
    low, high = fences(examples)
    codes = counts * ((values < low) | (values > high))
    if codes.max() >= 5:
        return float(values[codes.argmax()])
    return float(values[counts.argmax()]) if counts.max() >= max(5, 0.01 * examples.size) else None


def nearest(values: np.ndarray, examples: np.ndarray) -> np.ndarray:
    """For each example, the index of the nearest of the sorted `values`."""
    return np.searchsorted((values[1:].astype(float) + values[:-1]) / 2, examples)


def in_same_units(columns: Sequence[np.ndarray]) -> bool:
    """Whether `columns`, each [rows], to which a Layout gives one name, can share a scale."""
    # A column that mostly rests on one value has not shown its range.
    samples = [_enough(column) for column in columns if len(column) >= 100]
    scales = [scale_of(sample) for sample in samples if (sample == np.median(sample)).mean() < 0.5]
    if len(scales) < 2:
        return True
    whole = max(scale.high for scale in scales) - min(scale.low for scale in scales)
    return all(whole <= UNLIKE * (scale.high - scale.low) for scale in scales)
