"""Finds the few cells of a dataset that are faults of the logging, such as one reading of -999. Nothing learns them."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple, TypeVar

import numpy as np

from marl_wm_envs.core.scaling import fences
from marl_wm_envs.data.episodes import PER_FRAME, PER_STEP, Episodes, ranges

# Far values that stand more often than this are part of the task.
FEW, LARGEST_SHARE, MOST_REWARDS = 5, 0.01, 20
GAP = 3.0  # times as far out as the value before it. The values of a heavy tail follow each other more closely.
COINCIDENCE = 0.01
LEAST_KEPT = 0.5  # of the steps

Data = TypeVar("Data", bound=Episodes)


class WildCells(NamedTuple):
    """Those of one column."""

    array: str
    """"observations", "states", "actions" or "rewards"."""
    agent: str | None
    column: int
    rows: np.ndarray
    """Of that array: frames for the first two, and else steps."""
    values: np.ndarray


def wild_cells(data: Episodes) -> list[WildCells]:
    """Cells that are few, lie far from all the rest of their column, and follow from nothing else in the logs."""
    found = []
    for array, agent, column, rows, values in _columns(data):
        most = max(FEW, LARGEST_SHARE * len(rows))
        for side in _isolated(values, min(most, MOST_REWARDS) if array == "rewards" else most):
            cells = WildCells(array, agent, column, rows[side], values[side])
            if not _has_a_cause(data, cells):
                found.append(cells)
    found.sort(key=lambda cells: len(cells.rows))
    while found and _untouched(data, found).mean() < LEAST_KEPT:
        found.pop()
    return found


def tame_steps(data: Episodes) -> np.ndarray:
    """[steps]: false for one that holds a wild cell, starts from one or leads to one."""
    return _untouched(data, wild_cells(data))


def without_wild_steps(data: Data) -> Data:
    """`data` itself if it has no wild cell. Else its episodes are cut, as by a time limit, around those steps."""
    if (kept := tame_steps(data)).all():
        return data
    follows = np.append(False, kept[:-1])
    follows[data.first_steps] = False
    first = np.flatnonzero(kept & ~follows)
    lengths = np.add.reduceat(kept, first)
    frames = ranges(data.step_frames[first], lengths + 1)
    arrays = {name: getattr(data, name)[frames] for name in PER_FRAME}
    arrays |= {name: getattr(data, name)[kept] for name in PER_STEP}
    last_steps, last_frames = np.cumsum(lengths) - 1, np.cumsum(lengths + 1) - 1
    arrays["truncated"][last_steps] |= arrays["alive"][last_frames] & arrays["alive"][last_frames - 1]
    has_final, blocks = data.logged_frames[frames[last_frames]], data.blocks[data.step_episodes[first]]
    return replace(data, **arrays, lengths=lengths, has_final=has_final, blocks=blocks)


def _untouched(data: Episodes, found: list[WildCells]) -> np.ndarray:
    frames, steps = np.zeros(len(data.states), bool), np.zeros(data.n_transitions, bool)
    for cells in found:
        (frames if cells.array in PER_FRAME else steps)[cells.rows] = True
    return ~(steps | frames[data.step_frames] | frames[data.step_frames + 1])


def _columns(data: Episodes) -> Iterator[tuple[str, str | None, int, np.ndarray, np.ndarray]]:
    """Each column's array, agent and number, the rows in which it is real, and its values there."""
    spec, now, logged = data.spec, data.step_frames, data.logged_frames
    for index, agent in enumerate(spec.agents):
        steps, shown = np.flatnonzero(data.alive[now, index]), data.alive[:, index].copy()
        shown[now[steps] + 1] = True
        parts = [("observations", np.flatnonzero(shown & logged), spec.observation_sizes[index]), ("rewards", steps, 1)]
        if not spec.action_counts[index]:
            parts.append(("actions", steps, spec.action_sizes[index]))
        for array, rows, size in parts:
            table = getattr(data, array)[:, index].reshape(len(getattr(data, array)), -1)
            for column in range(size if len(rows) else 0):
                yield array, agent, column, rows, table[rows, column]
    rows = np.flatnonzero(logged)
    for column in range(0 if spec.state_is_observations else spec.state_size):
        yield "states", None, column, rows, data.states[rows, column]


def _isolated(values: np.ndarray, most: float) -> Iterator[np.ndarray]:
    """For each side that has any, the indices of at `most` far `values` [rows] that a gap parts from the others."""
    low, high = fences(values)
    for side in (-1, 1) if ((values < low) | (values > high)).any() else ():
        distances = side * (values.astype(float) - (low + high) / 2)
        ordered = np.sort(distances)[-1 - int(most) :]
        if len(gaps := np.flatnonzero((ordered[1:] > (high - low) / 2) & (ordered[1:] > GAP * ordered[:-1]))):
            yield np.flatnonzero(distances > ordered[gaps[0]])


def _has_a_cause(data: Episodes, cells: WildCells) -> bool:
    """Whether the steps that lead to the cells have more in common than chance explains, as a rare bonus's do."""
    now = data.step_frames
    onsets = cells.rows[np.diff(cells.rows, prepend=-2) > 1]  # a sensor that fails for a while fails once
    steps = np.searchsorted(now, onsets - 1).clip(max=len(now) - 1) if cells.array in PER_FRAME else onsets
    ended = np.any(data.terminated, axis=1)
    if cells.array == "rewards" and ended[steps].mean() > 0.5 and ended.mean() ** ended[steps].sum() < 0.2:
        return True
    if (count := len(steps)) < 2:
        return False
    others = np.random.default_rng(0).integers(len(now), size=5000)
    rows, ages = np.append(steps, others), np.arange(len(now)) - data.first_steps[data.step_episodes]
    arrays = [array[now[rows] + later] for array in (data.states, data.observations) for later in (0, 1)]
    arrays += [data.actions[rows], ended[rows], ages[rows]]
    table = np.column_stack([array.reshape(len(rows), -1) for array in arrays])
    low, high = table[:count].min(0), table[:count].max(0)
    shares = ((table[count:] >= low) & (table[count:] <= high)).mean(0).clip(min=1 / len(others))
    for column in np.flatnonzero(count * shares ** (count - 1) * len(shares) < COINCIDENCE):
        lowest, highest = fences(table[count:, column])
        # Columns that go wild together are no evidence for each other.
        if lowest <= low[column] and high[column] <= highest:
            return True
    return False
