"""Puts a table's rows, in any order, on a grid of steps and agents, and finds the episodes."""

from typing import NamedTuple, Self

import numpy as np

from marl_wm_envs.core.memory import check_memory
from marl_wm_envs.data.tables.cells import Cells

GAP = 1.5  # usual steps. Times that are less than half a step apart are one step.
MOST_FILLED = 3  # rows in a row. An agent that lacks more is absent.


class Grid(NamedTuple):
    """A run is an unbroken stretch of one episode."""

    rows: np.ndarray  # [steps, agents]: positions in the table, or -1
    lengths: np.ndarray  # [runs]
    episodes: np.ndarray  # [runs]
    goes_on: np.ndarray  # [runs]: the next run starts one step later
    restarts: bool  # each episode counts its own time
    step: float

    @classmethod
    def of(
        cls, cells: Cells, time: str, instants: np.ndarray, agents: np.ndarray, episodes: np.ndarray, count: int
    ) -> Self:
        """From the rows' `instants`, and the numbers of their `agents` and `episodes`, all [rows]. `count` may act."""
        np.minimum.at(starts := np.full(episodes.max() + 1, np.inf), episodes, instants)
        episodes = starts.argsort(kind="stable").argsort()[episodes]
        order = np.lexsort((instants, agents, episodes))
        waits = np.diff(instants[order])[(np.diff(agents[order]) == 0) & (np.diff(episodes[order]) == 0)]
        step = float(np.quantile(waits[waits > 0], 0.4, method="lower")) if (waits > 0).any() else 1.0
        step = float(usual.mean()) if len(usual := waits[abs(waits / step - 1) <= GAP - 1]) and np.ptp(usual) else step

        order = np.lexsort((instants, episodes))
        if (np.diff(instants[order]) > step / 2).sum() < len(order) / count / 2 and len(order) > 3 * count:
            # Agents that are polled in turn leave no pause between the steps. Each one's own delay is taken off.
            turns = np.exp(2j * np.pi * (instants - starts.min()) / step)
            angles = np.angle(np.bincount(agents, turns.real) + 1j * np.bincount(agents, turns.imag))
            instants = instants - step * (((angles - angles[agents[order[0]]]) / (2 * np.pi) + 1e-9) % 1)[agents]
            order = np.lexsort((instants, episodes))
        opens = np.diff(episodes[order], prepend=-1) != 0
        is_new = opens | (np.diff(instants[order], prepend=-np.inf) > step / 2)
        steps = np.cumsum(is_new) - 1
        check_memory(8 * int(is_new.sum()) * count, "reading the table", steps=int(is_new.sum()), agents=count)
        rows = np.full((is_new.sum(), count), -1)
        rows[steps, agents[order]] = order
        if len(twice := np.flatnonzero(rows[steps, agents[order]] != order)):
            _check_copies(cells, time, order[twice], rows[steps[twice], agents[order[twice]]])

        waits = np.diff(instants[order[is_new]], prepend=-np.inf) / step
        firsts = np.flatnonzero(opens[is_new] | (waits > GAP))
        restarts = bool((waits[firsts] <= 0).any())
        goes_on = np.append((waits[firsts[1:]] > 0.5) & (waits[firsts[1:]] <= GAP), False) & (not restarts)
        return cls(rows, np.diff(firsts, append=len(rows)), episodes[order[is_new]][firsts], goes_on, restarts, step)

    @property
    def runs(self) -> np.ndarray:
        """[steps]: each one's run."""
        return np.repeat(np.arange(len(self.lengths)), self.lengths)

    def neighbours(self, known: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The nearest step of the run at or before each, and at or after it, that is `known` [steps, agents].

        Where there is none, it is the step just outside the run.
        """
        steps, ends = np.arange(len(known))[:, None], np.cumsum(self.lengths)[self.runs, None]
        before = np.maximum.accumulate(np.where(known, steps, ends - self.lengths[self.runs, None] - 1))
        return before, np.minimum.accumulate(np.where(known, steps, ends)[::-1])[::-1]

    def present(self, ends: np.ndarray) -> np.ndarray:
        """[steps, agents]: who has a row, or lacks a few. None is lacking after one that `ends` [steps, agents]."""
        before, after = self.neighbours(has_row := self.rows >= 0)
        has_ended = np.take_along_axis(ends, before.clip(0), 0) & (self.runs[before.clip(0)] == self.runs[:, None])
        missing = after - before - 1
        return has_row | ((missing <= MOST_FILLED) & (missing < self.lengths[self.runs, None]) & ~has_ended)

    def take(self, values: np.ndarray, empty: float) -> np.ndarray:
        """`values` [rows] as [steps, agents]."""
        return np.append(values, empty)[self.rows]


def _check_copies(cells: Cells, time: str, dropped: np.ndarray, kept: np.ndarray) -> None:
    """A row that stands twice counts once. Two different rows for one step are refused."""
    first, second = (cells.table.iloc[rows].astype(str).fillna("").to_numpy() for rows in (dropped, kept))
    if (differ := (first != second).any(1)).any():
        other = cells.table.index[kept[differ.argmax()]]
        raise cells.error(
            dropped[differ.argmax()],
            time,
            f"row {other} has other values for the same agent at the same step. Name the agent and episode columns, "
            "give times their offsets if the clocks changed, or delete one of the rows",
        )
