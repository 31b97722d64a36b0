"""Rewards from a function of the user's, which gets the same table whether it came from a file or a DataFrame."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from marl_wm_envs.core.errors import ConfigError
from marl_wm_envs.core.table import tidy
from marl_wm_envs.data.tables.arguments import Arguments
from marl_wm_envs.data.tables.cells import Cells
from marl_wm_envs.data.tables.times import Times


def paid_by(
    reward: Callable[[Any], Any], cells: Cells, given: Arguments, times: Times, agents: list[str], rows: np.ndarray
) -> np.ndarray:
    """[steps, agents], for the table's `rows` [steps, agents]. It is NaN where there is none."""
    order = pd.unique(rows[rows >= 0])
    table = _typed(cells, given, times).iloc[order]
    try:
        paid = reward(table)
    except (ValueError, TypeError):  # it was written for one row, with an `if` or a `max`
        each = [reward(row) for _, row in table.astype(object).iterrows()]
        paid = pd.DataFrame(each, table.index) if isinstance(each[0], Mapping) else each
    if isinstance(paid, Mapping) or (isinstance(paid, pd.DataFrame) and paid.shape[1] > 1):
        named = {tidy(agent): own for agent, own in paid.items()}
        if named.keys() != set(agents):
            raise ConfigError(f"reward gives columns for {list(named)}, but the agents are {agents}")
        paid = pd.DataFrame(named, table.index)[agents]
    if isinstance(paid, pd.Series | pd.DataFrame) and paid.index.is_unique and table.index.isin(paid.index).all():
        paid = paid.loc[table.index]
    paid = np.asarray(paid, float)
    if paid.shape not in ((len(order),), (len(order), 1), (len(order), len(agents))):
        raise ConfigError(f"reward must give a number for each of the {len(order):,} rows, not the shape {paid.shape}")
    by_row = np.full((len(cells.table) + 1, len(agents)), np.nan)
    by_row[order] = paid.reshape(len(order), -1)
    if np.isinf(by_row).any():
        raise cells.error(np.isinf(by_row).any(1).argmax(), "reward", "the function gave an infinite value")
    return np.take_along_axis(by_row, rows, 0)


def _typed(cells: Cells, given: Arguments, times: Times) -> pd.DataFrame:
    """With numbers as numbers, texts tidied, and timestamps as the clock showed them."""
    table = cells.table.copy()
    for name in table.columns:
        if name == given.time and times.local is not None:
            table[name] = pd.to_datetime(times.local, unit="s")
        elif table[name].dtype.kind == "O":
            codes, texts = cells.distinct(name)
            is_number = texts.str.fullmatch(r"-?(0|[1-9]\d*)").all()
            if is_number if name in (given.agent, given.episode) else not cells.is_text(name):
                table[name] = cells.numbers(name)
            else:
                table[name] = np.append(texts.to_numpy(), np.nan)[codes]
    return table
