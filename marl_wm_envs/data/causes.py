"""Whether anything else in the logs explains some far values of a column, as a collision explains a penalty."""

from statistics import NormalDist

import numpy as np

from marl_wm_envs.core.scaling import fences
from marl_wm_envs.data.episodes import PER_FRAME, Episodes

# The chance that is taken for no accident. Many steps with a real cause show it far beyond doubt.
COINCIDENCE, AMONG_MANY = 0.01, 1e-4
COMPARED_STEPS, COMPARED_PAIRS = 4000, 16
MANY = 15  # steps, from which a mean is about normal


def onsets(rows: np.ndarray) -> np.ndarray:
    """The first of each run of sorted `rows`. A sensor that fails for a while fails once."""
    return rows[np.diff(rows, prepend=-2) > 1]


def has_a_cause(data: Episodes, array: str, rows: np.ndarray, among: np.ndarray) -> bool:
    """Whether the steps that lead to some `rows` of an array are more alike than a draw from the rows `among` is."""
    now, ended, rng = data.step_frames, np.asarray(data.terminated.any(1)), np.random.default_rng(0)
    steps, others = (
        np.searchsorted(now, part - 1).clip(max=len(now) - 1) if array in PER_FRAME else part
        for part in (onsets(rows), rng.choice(among, COMPARED_STEPS))
    )
    if array == "rewards" and ended[steps].mean() > 0.5 and ended.mean() ** ended[steps].sum() < 0.2:
        return True
    if (count := min(len(steps), COMPARED_STEPS)) < 2:
        return False
    steps = np.append(rng.permutation(steps)[:count], others)
    frames, ages = now[steps], data.step_ages[steps]
    arrays = [data.observations] if data.spec.state_is_observations else [data.states, data.observations]
    before, after = (_table(*(a[at] for a in arrays)) for at in (frames, frames + data.logged_frames[frames + 1]))
    rest = _table(data.actions[steps], ended[steps], ages)
    # Columns that go wild together are no evidence for each other.
    seen = _ordinary(before, count) & _ordinary(after, count)
    before, after, rest = before[:, seen], after[:, seen], rest[:, _ordinary(rest, count)]
    table = np.hstack([before, after, rest])
    if _agree(table, count, table.shape[1]):
        return True
    if array in PER_FRAME:
        return False
    if any(_agree(_steadiest_differences(frame, count), count, frame.shape[1] ** 2) for frame in (before, after)):
        return True
    paid = data.rewards[steps]
    table = np.hstack([before, after - before, rest, paid[:, _ordinary(paid, count) & (array != "rewards")]])
    return count >= MANY and _stand_out(table, count)


def _table(*arrays: np.ndarray) -> np.ndarray:
    return np.column_stack([array.reshape(len(array), -1) for array in arrays]).astype(float)


def _ordinary(table: np.ndarray, count: int) -> np.ndarray:
    """[columns]: false for one that is far in many of the first `count` rows of `table` [rows, columns]."""
    low, high = np.transpose([fences(column) for column in table[count:].T])
    return ((table[:count] < low) | (table[:count] > high)).mean(0) < 0.25


def _agree(table: np.ndarray, count: int, tried: int) -> bool:
    """Whether in one of `tried` columns the first `count` rows of `table` [rows, columns] lie improbably close."""
    theirs, others = table[:count], table[count:]
    shares = ((others >= theirs.min(0)) & (others <= theirs.max(0))).mean(0).clip(min=1 / len(others))
    return bool((count * shares ** (count - 1) * tried < (COINCIDENCE if count < MANY else AMONG_MANY)).any())


def _steadiest_differences(table: np.ndarray, count: int) -> np.ndarray:
    """[rows, pairs]: of two columns of `table` [rows, columns], such as the places of bodies that touch."""
    table = table[:, np.ptp(table[:count], axis=0) > 0]
    theirs, (first, second) = table[: min(count, MANY)], np.triu_indices(table.shape[1], 1)
    spans = np.ptp(theirs, axis=0)
    shrinking = np.ptp(theirs[:, first] - theirs[:, second], axis=0) / (spans[first] + spans[second]).clip(min=1e-300)
    best = np.argsort(shrinking)[:COMPARED_PAIRS]
    return table[:, first[best]] - table[:, second[best]]


def _stand_out(table: np.ndarray, count: int) -> bool:
    """Whether the first `count` rows of `table` [rows, columns] differ in a column, or in how two go together."""
    ranks = np.column_stack([_ranks(column) for column in table.T if np.ptp(column)] + [np.ones(len(table))])
    theirs, others = ranks[:count], ranks[count:]
    usual = others.T @ others / len(others)
    variance = np.square(others).T @ np.square(others) / len(others) - np.square(usual)
    # A few rows of a skewed column, such as a rare flag, stray further than a normal mean does.
    noise = np.sqrt(np.maximum(variance, 1 / count) * (1 / count + 1 / len(others)))
    by_chance = NormalDist().inv_cdf(1 - AMONG_MANY / usual.size) * noise
    return bool((abs(theirs.T @ theirs / count - usual) > by_chance).any())


def _ranks(values: np.ndarray) -> np.ndarray:
    """From -1 to 1, with a mean of zero. Equal values have one rank."""
    ordered = np.sort(values)
    return (np.searchsorted(ordered, values) + np.searchsorted(ordered, values, "right")) / len(values) - 1
