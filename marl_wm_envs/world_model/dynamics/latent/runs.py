"""Unbroken stretches of the logs, packed so that a filter takes one step of all of them at once."""

from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np
from torch import Tensor

from marl_wm_envs.data.dataset import Dataset

LONGEST_RUN = 128
# With gaps in the readings each run has covariances of its own, so fewer runs are filtered together.
GROUP_WITH_GAPS, GROUP = 4096, 65_536


class Runs(NamedTuple):
    """A moment is one frame of one run. Moments are ordered by group, then by age, and then from the longest run."""

    frames: np.ndarray  # [moments], of the logs
    steps: np.ndarray  # [moments]: the step of the logs that starts there, or -1 at the end of a run
    run: np.ndarray  # [moments]
    ages: np.ndarray  # [moments]
    previous: np.ndarray  # [moments]: the moment before, or itself at the start of a run
    groups: list[list[int]]  # for each group and age, how many runs reach it
    has_gaps: bool

    @classmethod
    def of(cls, data: Dataset, first: np.ndarray, lengths: np.ndarray, has_gaps: bool) -> Self:
        """Runs that start at the steps `first` [runs] and take `lengths` [runs] steps, which may be none."""
        order = np.argsort(-lengths, kind="stable")
        run = np.repeat(order, lengths[order] + 1)
        starts = np.cumsum(lengths[order] + 1) - lengths[order] - 1
        group = np.repeat(starts // (GROUP_WITH_GAPS if has_gaps else GROUP), lengths[order] + 1)
        ages = np.arange(len(run)) - np.repeat(starts, lengths[order] + 1)
        packed = np.lexsort((ages, group))
        previous = np.argsort(packed)[packed - (ages[packed] > 0)]
        groups = [np.bincount(ages[group == index]).tolist() for index in np.unique(group)]
        run, ages = run[packed], ages[packed]
        steps = np.where(ages < lengths[run], first[run] + ages, -1)
        return cls(data.step_frames[first][run] + ages, steps, run, ages, previous, groups, has_gaps)

    @classmethod
    def cut(cls, data: Dataset, rows: np.ndarray, has_gaps: bool, most: int) -> Self:
        """Of the sorted steps `rows`: random whole runs with about `most` steps in all."""
        breaks = np.flatnonzero(np.diff(data.step_frames[rows], prepend=-2) != 1)
        ages = np.arange(len(rows)) - np.repeat(breaks, np.diff(breaks, append=len(rows)))
        starts = np.flatnonzero(ages % LONGEST_RUN == 0)
        lengths, order = np.diff(starts, append=len(rows)), np.random.default_rng(0).permutation(len(starts))
        kept = np.sort(order[np.cumsum(lengths[order]) - lengths[order] < most])
        return cls.of(data, rows[starts[kept]], lengths[kept], has_gaps)

    @property
    def after(self) -> np.ndarray:
        """[transitions]: the moments that follow a step."""
        return np.flatnonzero(self.ages)

    @property
    def before(self) -> np.ndarray:
        """[transitions]: the moments from which those steps start."""
        return self.previous[self.after]

    def by_group(self) -> Iterator[list[slice]]:
        """The moments of each age. The runs that go on are the first of the age before."""
        start = 0
        for sizes in self.groups:
            ends = (start + np.cumsum(sizes)).tolist()
            yield [slice(end - size, end) for end, size in zip(ends, sizes, strict=True)]
            start = ends[-1]


class Series(NamedTuple):
    """What was read and done at each moment of some runs, in standard scores."""

    runs: Runs
    readings: Tensor  # [moments, sensors]
    seen: Tensor  # [moments, sensors]
    inputs: Tensor  # [moments, inputs]: known causes of the next state, such as the actions

    def part(self, sensors: Tensor, inputs: Tensor) -> "Series":
        """With those columns alone, in float64."""
        readings, causes = self.readings[:, sensors].double(), self.inputs[:, inputs].double()
        return Series(self.runs, readings, self.seen[:, sensors], causes)
