"""Finds the cells of a dataset that are faults of the logging, such as one reading of -999. Nothing learns them."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple, TypeVar

import numpy as np

from marl_wm_envs.core.scaling import FAR, fences
from marl_wm_envs.data.causes import has_a_cause, onsets
from marl_wm_envs.data.episodes import MARKS, PER_FRAME, PER_STEP, Episodes, ranges

# Far values that stand more often than this are part of the task.
FEW, LARGEST_SHARE, MOST_REWARDS = 5, 0.02, 20
IMPLAUSIBLE, ABSURD = 2e3, 1e6  # in spans of a column's core
# What loggers write for a missing value: nines, or the limit of a 16-bit integer.
CODE = re.compile(r"9{3,}(\.9+|\.25)?|3276[78]|65535")
GAP = 3.0  # times as far out as the value before it. The values of a heavy tail follow each other more closely.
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
    """Cells that lie far from the rest of their column, are few or a code, and follow from nothing else in the logs."""
    found = []
    for array, agent, column, rows, values in _columns(data):
        for group, spans in _isolated(values):
            cells = WildCells(array, agent, column, rows[group], values[group])
            if _is_suspect(cells, spans, len(rows)) and not has_a_cause(data, array, cells.rows, rows):
                found.append(cells)
    found.sort(key=lambda cells: len(cells.rows))
    while found and _untouched(data, found).mean() < LEAST_KEPT:
        found.pop()
    return found


def tame_steps(data: Episodes) -> np.ndarray:
    """[steps]: false for one that holds a wild cell, starts from one or leads to one, or that was filled in."""
    return _untouched(data, wild_cells(data)) & (True if data.filled is None else ~data.filled)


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
    arrays |= {name: getattr(data, name)[kept] for name in PER_STEP + MARKS if getattr(data, name) is not None}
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


def _isolated(values: np.ndarray) -> Iterator[tuple[np.ndarray, float]]:
    """The indices of each group of far `values` [rows] that gaps part from the others, and how many spans out it is."""
    low, high = fences(values)
    span = (high - low) / (1 + 2 * FAR)
    for side in (-1, 1) if ((values < low) | (values > high)).any() else ():
        distances = side * (values.astype(float) - (low + high) / 2)
        ordered = np.sort(distances)
        starts = ordered[1:][(ordered[1:] > (high - low) / 2) & (ordered[1:] > GAP * ordered[:-1])]
        for start, end in pairwise([*starts, np.inf]):
            yield np.flatnonzero((distances >= start) & (distances < end)), start / span


def _is_suspect(cells: WildCells, spans: float, total: int) -> bool:
    """Whether far cells, `spans` out in a column of `total`, look like a fault and not like something that recurs."""
    count, most = len(cells.rows), max(FEW, LARGEST_SHARE * total)
    if not np.ptp(cells.values) and (spans > ABSURD or CODE.fullmatch(f"{abs(cells.values[0]):.6g}")):
        # A learner can read a code among its inputs, but it would take a reward or an action at its word.
        return count <= most or cells.array not in PER_FRAME
    if spans > IMPLAUSIBLE:
        return count <= (min(most, MOST_REWARDS) if cells.array == "rewards" else most)
    return count <= most and len(onsets(cells.rows)) <= FEW
