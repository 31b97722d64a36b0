"""What kind of feature or action each column of a table is."""

import math
from collections.abc import Sequence

import numpy as np
from gymnasium import spaces

from marl_wm_envs.core.errors import DataError, SpaceError
from marl_wm_envs.core.scaling import MOST_VALUES, scale_of
from marl_wm_envs.core.spaces import MAX_FEATURES
from marl_wm_envs.core.table import DAY_OF_WEEK, NO_VALUE, TIME_OF_DAY, WEEKDAYS, Column
from marl_wm_envs.data.tables.cells import Cells
from marl_wm_envs.data.tables.times import DAY

MOST_CATEGORIES = 64
# In days: the span from which logs can show a daily rhythm, and a weekly one.
DAILY, WEEKLY = 0.5, 13.0


def read_column(cells: Cells, name: str, exogenous: bool = False, is_text: bool = False) -> tuple[Column, np.ndarray]:
    """With its values [rows], as `Column.encoded` takes them. It may be known that the column `is_text`."""
    if not is_text and not cells.is_text(name):
        return Column(name, exogenous=exogenous), cells.numbers(name)
    codes, levels = cells.labels(name, NO_VALUE)
    if len(levels) > MOST_CATEGORIES:
        raise DataError(
            f"{cells.source}, column {name!r}: it has {len(levels):,} different texts, such as {levels[0]!r}, and the "
            f"limit for categories is {MOST_CATEGORIES}. Name it as the time or the episode if it is one, "
            "or leave it out by listing the observations"
        )
    return Column(name, "text", tuple(levels), exogenous=exogenous), codes


def missing_code(values: np.ndarray, dtype: type[np.floating]) -> float:
    """A number near the mean of `values` [rows] that none of them is. It is not round, so no later one will be."""
    known = np.sort(values[~np.isnan(values)]).astype(dtype)
    code = dtype(scale_of(known).mean if len(known) else 0)
    code = max(np.nextafter(code, dtype(np.inf)), dtype(1e-20)) if code >= 0 else np.nextafter(code, dtype(0))
    while (known == code).any():
        code = np.nextafter(code, dtype(np.inf))
    return float(code)


def clock_columns(local: np.ndarray, step: float, always: Sequence[str] | None) -> list[tuple[Column, np.ndarray]]:
    """From `local` [steps] seconds: those that the logs are long and fine enough for, or else those named `always`."""
    days = np.ptp(local) / DAY
    hours = Column(TIME_OF_DAY, "hour", exogenous=True), np.floor(local % DAY) / 3600
    weekdays = Column(DAY_OF_WEEK, "text", WEEKDAYS, exogenous=True), (local // DAY + 3) % 7  # 1970 began on a Thursday
    shown = {TIME_OF_DAY: step < DAY / 1.5 and days >= DAILY, DAY_OF_WEEK: step < 4 * DAY and days >= WEEKLY}
    return [pair for pair in (hours, weekdays) if (shown[pair[0].name] if always is None else pair[0].name in always)]


def action_column(column: Column, values: np.ndarray, space: spaces.Space | None) -> Column:
    """A few whole numbers that lie close together are choices, and others are amounts. A `space` overrules that."""
    if column.kind == "text" or isinstance(space, spaces.Box):
        return column
    if isinstance(space, spaces.Discrete):
        return Column(column.name, levels=tuple(range(space.start, space.start + space.n)))
    distinct = np.unique(values[~np.isnan(values)])
    span = np.ptp(distinct) + 1
    if (distinct != distinct.round()).any() or span > min(MOST_VALUES, 2 * len(distinct)):
        return column
    return Column(column.name, levels=tuple(range(int(distinct[0]), int(distinct[-1]) + 1)))


def action_space_of(columns: Sequence[Column], values: np.ndarray, dtype: type[np.floating]) -> spaces.Space:
    """For the logged `values` [rows, columns]."""
    if not all(column.levels for column in columns):
        return spaces.Box(values.min(0).astype(dtype), values.max(0).astype(dtype), dtype=dtype)
    if (count := math.prod(len(column.levels) for column in columns)) > MAX_FEATURES:
        raise SpaceError(f"the action's columns have {count:,} combinations: pass a Box as action_space")
    return spaces.Discrete(count, start=columns[0].levels[0] if len(columns) == 1 and columns[0].kind != "text" else 0)
