"""Users' arrays and lists as checked numbers, one array per agent."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from marl_wm_envs.core.errors import DataError
from marl_wm_envs.data.episodes import locate

REQUIRED = ("observations", "actions", "rewards")
MASKS = ("action_masks", "next_action_masks")
TEAM_WIDE = ("states", "next_states")
SCALARS = ("rewards", "terminated", "truncated", "alive")


class Columns(dict[str, list[np.ndarray]]):
    """For each name, one [steps, ...] array per agent; for states, a single one."""

    def __init__(self, given: Mapping[str, Any], episode_ids: ArrayLike | None, agents: Sequence[str] | None) -> None:
        self._given, self.has_ids = given, episode_ids is not None
        self.id_starts = np.array([0]) if episode_ids is None else _id_starts(episode_ids)
        if missing := [name for name in REQUIRED if name not in given]:
            raise DataError(f"{missing[0]} are required, but are None")
        self.agents = list(agents or next((value for value in given.values() if isinstance(value, Mapping)), []))
        self["observations"] = self._per_agent("observations")
        self.n_agents, self.n_steps = len(self["observations"]), len(self["observations"][0])
        if self.agents and len(self.agents) != self.n_agents:
            raise DataError(f"observations are for {self.n_agents} agents, but these are expected: {self.agents}")
        for name in given:
            if name not in self:
                self[name] = [self._numbers(name, given[name])] if name in TEAM_WIDE else self._per_agent(name)
        self._check_shapes(None if episode_ids is None else np.size(episode_ids))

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
        if (odd := ~np.isin(self.scalars(name), (0, 1)).all(1)).any():
            row = int(odd.argmax())
            raise DataError(f"{locate(self.id_starts, row)}: {name} must be 0 or 1, not {self.scalars(name)[row]}")
        return self.scalars(name) != 0

    def check_finite(self, first_rows: np.ndarray, alive: np.ndarray) -> None:
        """NaN may stand only for an agent that is not `alive` [steps, agents]."""
        stays = alive & np.roll(alive, -1, axis=0)
        stays[first_rows - 1] = alive[first_rows - 1]
        for name in self:
            present = stays if name.startswith("next_") else alive
            for index, array in enumerate(self.rows(name)):
                bad = ~np.isfinite(array).all(1) & (name in TEAM_WIDE or present[:, index])
                if bad.any():
                    raise DataError(f"{locate(first_rows, int(bad.argmax()))}: {name} hold NaN or an infinite value")

    def _per_agent(self, name: str) -> list[np.ndarray]:
        value = self._given[name]
        if isinstance(value, Mapping):
            if name in MASKS:  # an agent with continuous actions has none
                value = dict.fromkeys(self.agents, np.ones((self.n_steps, 0), bool)) | dict(value)
            if not value or set(value) != set(self.agents):
                raise DataError(f"{name} are for the agents {list(value)}, but these are expected: {self.agents}")
            return [self._numbers(f"{name} of {agent}", value[agent]) for agent in self.agents]
        array = self._numbers(name, value)
        if name in SCALARS and array.size == len(array):
            return [array] * self.n_agents
        if array.ndim < 2 or array.shape[1] == 0:
            raise DataError(f"{name} have shape {array.shape}, not [steps, agents, ...]")
        return list(array.swapaxes(0, 1))

    def _numbers(self, name: str, value: Any) -> np.ndarray:
        try:
            array = np.asarray(value)
            if array.dtype.kind not in "biuf":
                array = array.astype(np.float64)
        except (ValueError, TypeError) as error:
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
                return f"{locate(self.id_starts, row)}: {name} are ragged, this row's shape differs from the others'"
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


def _id_starts(episode_ids: ArrayLike) -> np.ndarray:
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
