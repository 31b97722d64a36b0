"""Users' arrays and lists as checked numbers, one array per agent."""

from collections import Counter
from collections.abc import Mapping
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from marl_wm_envs.core.errors import DataError
from marl_wm_envs.core.spec import TaskSpec, default_agents
from marl_wm_envs.data.episodes import locate
from marl_wm_envs.data.precision import LARGEST, MERGED, MERGED_CURE, merged_integers
from marl_wm_envs.data.stacking import SCALARS, as_rows

REQUIRED = ("observations", "actions", "rewards")
MASKS = ("action_masks", "next_action_masks")
TEAM_WIDE = ("states", "next_states")


class Columns(dict[str, list[np.ndarray]]):
    """For each name, one [steps, ...] array per agent; for states, a single one."""

    def __init__(
        self, given: Mapping[str, Any], episode_ids: ArrayLike | None, action_space: Any, task: TaskSpec | None
    ) -> None:
        self.has_ids, self.id_starts = episode_ids is not None, _id_starts(episode_ids)
        if missing := [name for name in REQUIRED if name not in given]:
            raise DataError(f"{missing[0]} are required, but are None")
        numbers = {name: self._converted(name, value) for name, value in given.items()}
        self._given, episode_ids, self.stacked_steps = as_rows(numbers, episode_ids, action_space, task)
        named: Any = next((value for value in self._given.values() if isinstance(value, Mapping)), [])
        self.agents = list(task.agents if task else named)
        self["observations"] = self._per_agent("observations")
        self.n_agents, self.n_steps = len(self["observations"]), len(self["observations"][0])
        if self.agents and len(self.agents) != self.n_agents:
            raise DataError(f"observations are for {self.n_agents} agents, but these are expected: {self.agents}")
        self.agents = self.agents or default_agents(self.n_agents)
        for name in self._given:
            if name not in self:
                self[name] = [self._given[name]] if name in TEAM_WIDE else self._per_agent(name)
        self._check_shapes(None if episode_ids is None else np.size(episode_ids))
        self.row_numbers = np.arange(self.n_steps)
        if self.stacked_steps:
            self.id_starts = self.row_numbers[:: self.stacked_steps]
        self.first_rows = self.id_starts  # of the episodes that are known so far, by which an error counts

    def keep(self, rows: np.ndarray) -> None:
        """Drop all but `rows` [steps], which include each id's first. Errors go on naming the caller's rows."""
        self.update({name: [array[rows] for array in arrays] for name, arrays in self.items()})
        self.id_starts = self.first_rows = np.cumsum(rows)[self.id_starts] - 1
        self.row_numbers, self.n_steps = self.row_numbers[rows], int(rows.sum())

    def row(self, row: int) -> str:
        number = int(self.row_numbers[row])
        return f"row {list(divmod(number, self.stacked_steps)) if self.stacked_steps else number}"

    def error(
        self, row: int, cause: str, agent: int | None = None, column: int | None = None, cure: str = ""
    ) -> DataError:
        place = [self.row(row), *([] if agent is None else [str(self.agents[agent])])]
        place += [] if column is None else [f"column {column}"]
        return DataError(f"{locate(self.first_rows, row)}: {cause} ({', '.join(place)}){cure and '. '}{cure}")

    def came_by_agent(self, name: str) -> bool:
        return isinstance(self._given[name], Mapping)

    def rows(self, name: str) -> list[np.ndarray]:
        """One [steps, width] array per agent."""
        return [array.reshape(self.n_steps, -1) for array in self[name]]

    def scalars(self, name: str) -> np.ndarray:
        """[steps, agents]"""
        return np.concatenate(self.rows(name), axis=1)

    def flags(self, name: str) -> np.ndarray:
        """[steps, agents], all false if not given."""
        if name not in self:
            return np.zeros((self.n_steps, self.n_agents), bool)
        values = self.scalars(name)
        if (odd := ~np.isin(values, (0, 1))).any():
            row, agent = np.argwhere(odd)[0]
            raise self.error(row, f"{name} must be 0 or 1, not {values[row, agent]}", agent)
        return values != 0

    def check_values(self, alive: np.ndarray, starts: np.ndarray) -> None:
        """NaN may stand only for an agent that is not `alive` [steps, agents]. Episodes begin at `starts`."""
        stays = alive & np.roll(alive, -1, axis=0)
        stays[starts - 1] = alive[starts - 1]
        for name in self:
            present = stays if name.startswith("next_") else alive
            for index, array in enumerate(self.rows(name)):
                agent, counted = (None, True) if name in TEAM_WIDE else (index, present[:, index, None])
                if array.dtype.kind == "f" and (bad := ~(abs(array) <= LARGEST) & counted).any():
                    row, column = np.argwhere(bad)[0]
                    raise self.error(row, f"{name} hold NaN or an infinite value", agent, column)
                if found := merged_integers(array):
                    raise self.error(found[0], f"{name} hold {MERGED}", agent, found[1], MERGED_CURE)

    def _per_agent(self, name: str) -> list[np.ndarray]:
        value = self._given[name]
        if isinstance(value, Mapping):
            if name in MASKS:  # an agent with continuous actions has none
                value = dict.fromkeys(self.agents, np.ones((self.n_steps, 0), bool)) | dict(value)
            if not value or set(value) != set(self.agents):
                raise DataError(f"{name} are for the agents {list(value)}, but these are expected: {self.agents}")
            return [value[agent] for agent in self.agents]
        if name in SCALARS and value.size == len(value):
            return [value] * self.n_agents
        if value.ndim < 2 or value.shape[1] == 0:
            raise DataError(f"{name} have shape {value.shape}, not [steps, agents, ...]")
        return list(value.swapaxes(0, 1))

    def _converted(self, name: str, value: Any) -> np.ndarray | dict[str, np.ndarray]:
        if isinstance(value, Mapping) and name not in TEAM_WIDE:
            return {agent: self._numbers(f"{name} of {agent}", rows) for agent, rows in value.items()}
        return self._numbers(name, value)

    def _numbers(self, name: str, value: Any) -> np.ndarray:
        try:
            array = _real(np.asarray(value))
            if np.ma.is_masked(value):
                array = np.where(np.ma.getmaskarray(value), np.nan, array)
        except (ValueError, TypeError, OverflowError) as error:
            raise DataError(self._explain(name, value, error)) from error
        if array.ndim == 0 or len(array) == 0:
            raise DataError(f"the dataset is empty: {name} have no rows")
        return array

    def _explain(self, name: str, rows: Any, error: Exception) -> str:
        def shape(row: Any) -> Any:
            return tuple(map(shape, row)) if isinstance(row, list | tuple) else np.shape(row)

        if isinstance(rows, list | tuple | np.ndarray):
            shapes = [shape(row) for row in rows]
            if len(set(shapes)) > 1:
                usual = Counter(shapes).most_common(1)[0][0]
                row = next(index for index, found in enumerate(shapes) if found != usual)
                return (
                    f"{locate(self.id_starts, row)}: {name} are ragged, the shape of row {row} differs from the "
                    "others'. If each entry is an episode, join them with np.concatenate and pass episode_ids"
                )
        return f"{name} are ragged or not numbers (pass a dict of arrays if the agents' sizes differ): {error}"

    def _check_shapes(self, n_ids: int | None) -> None:
        if n_ids not in (None, self.n_steps):
            raise DataError(f"episode_ids have {n_ids} rows, but observations have {self.n_steps}")
        for name, arrays in self.items():
            if name not in TEAM_WIDE and len(arrays) != self.n_agents:
                raise DataError(f"{name} are for {len(arrays)} agents, but observations for {self.n_agents}")
            for array in arrays:
                if len(array) != self.n_steps:
                    raise DataError(f"{name} have {len(array)} rows, but observations have {self.n_steps}")
                if name in SCALARS and array.size != self.n_steps:
                    raise DataError(f"{name} must be [steps] or [steps, agents], not {array.shape} for each agent")
        if any(name.startswith("next_") for name in self):
            for name in ("observations", "states", "action_masks"):
                now, after = ([array.shape for array in self.get(key, [])] for key in (name, f"next_{name}"))
                if now != after:
                    shapes = f"{after or None} and {now or None}"
                    raise DataError(f"next_{name} must match {name}, but their shapes are {shapes}")


def _real(array: np.ndarray) -> np.ndarray:
    """Whole numbers and times stay whole, since float64 may merge them."""
    if array.dtype.kind in "mM":
        return (
            np.where(np.isnat(array), np.nan, array.astype(np.int64))
            if np.isnat(array).any()
            else array.astype(np.int64)
        )
    if array.dtype.kind == "c":
        raise TypeError("give the two parts of a complex number as two columns")
    if array.dtype.kind == "O" and all(isinstance(value, Integral) for value in array.flat):
        return array.astype(np.int64)
    return array if array.dtype.kind in "biuf" else array.astype(np.float64)


def _id_starts(episode_ids: ArrayLike | None) -> np.ndarray:
    if episode_ids is None:
        return np.array([0])
    try:
        ids = np.ravel(episode_ids)
    except ValueError as error:
        raise DataError("episode_ids are ragged: give one id for each row") from error
    if len(ids) == 0:
        raise DataError("the dataset is empty: episode_ids have no rows")
    if (missing := ids != ids).any():
        raise DataError(f"episode_ids hold NaN at row {missing.argmax()}")
    starts, seen = np.flatnonzero(np.append(True, ids[1:] != ids[:-1])), set()
    for row in starts:
        if ids[row] in seen:
            raise DataError(
                f"episode id {ids[row]} comes back at row {row}: sort the rows by episode and time, "
                "or give each episode its own id"
            )
        seen.add(ids[row])
    return starts
