"""Builds the arrays of a Dataset from a table."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from gymnasium import spaces

from marl_wm_envs.core.errors import ConfigError, DataError
from marl_wm_envs.core.files import PathLike
from marl_wm_envs.core.memory import check_memory
from marl_wm_envs.core.scaling import needs_double
from marl_wm_envs.core.spaces import MAX_FEATURES, unbounded
from marl_wm_envs.core.spec import MAX_AGENTS, TaskSpec, default_agents, joined_state_space, padded
from marl_wm_envs.core.table import DAY_OF_WEEK, NO_VALUE, TIME_OF_DAY, Column, TableFormat, joint_actions, tidy
from marl_wm_envs.data import cutting
from marl_wm_envs.data.action_bounds import with_tame_bounds
from marl_wm_envs.data.episodes import ranges, without_far_actions
from marl_wm_envs.data.jumps import LoggedFrames
from marl_wm_envs.data.plain_arrays import LONGEST_UNCUT
from marl_wm_envs.data.resets import overwritten_finals
from marl_wm_envs.data.tables import describing
from marl_wm_envs.data.tables.arguments import Arguments, names_in
from marl_wm_envs.data.tables.cells import Cells
from marl_wm_envs.data.tables.grid import Grid
from marl_wm_envs.data.tables.rewards import paid_by
from marl_wm_envs.data.tables.times import DAY, Times

FEWEST_IN_A_DAY = 8
FEW_UNKNOWN = 0.1  # of a large team, which would otherwise have hardly a whole step


def read_table(
    table: PathLike | pd.DataFrame, task: TaskSpec | None = None, action_space: spaces.Space | None = None, **given: Any
) -> dict[str, Any]:
    """The fields of a Dataset, from those arguments of `Dataset.from_table` that were given."""
    if not isinstance(table, str | os.PathLike | pd.DataFrame):
        raise ConfigError(f"from_table takes a path or a DataFrame, not {type(table).__name__}")
    if task is not None:
        given = {**(task.table.arguments if task.table else {"clock": False}), "horizon": task.horizon} | given
        action_space = action_space or _shared_space(task)
    if lacking := [name for name in ("action", "reward") if name not in given]:
        raise ConfigError(f"to read a table, name its {' and its '.join(lacking)}")
    return TableReader(table, Arguments(**given), task).fields(action_space)


def _shared_space(task: TaskSpec) -> spaces.Space | None:
    """That of all agents' actions. An earlier table's are recoded instead, as its bounds were only inferred."""
    first, *others = task.action_spaces.values()
    return first if task.table is None and all(first == other for other in others) else None


class TableReader:
    """`like` is the spec of an earlier table. Its agents, columns and kinds of column are then taken over."""

    def __init__(self, source: PathLike | pd.DataFrame, given: Arguments, like: TaskSpec | None) -> None:
        needed = [*given.roles, *names_in(given.observations), *names_in(given.exogenous)]
        labels = names_in([name for name in (given.agent, given.time, given.episode) if name])
        self.cells = cells = Cells.read(source, needed, labels, given.decimal, given.encoding)
        self.given, rows = given, len(cells.table)
        earlier = (
            [c for own in (*like.table.observations, *like.table.actions) for c in own] if like and like.table else []
        )
        self.earlier = {column.name: column.kind == "text" for column in earlier}
        self.name = "table" if isinstance(source, pd.DataFrame) else Path(source).stem
        owners, episodes = np.zeros((2, rows), int)
        self.agents = list(map(tidy, given.action)) if isinstance(given.action, Mapping) else default_agents(1)
        if given.agent is not None:
            owners, self.agents = cells.required_labels(given.agent)
            if len(self.agents) > MAX_AGENTS:
                raise DataError(f"the column {given.agent!r} names {len(self.agents):,} agents, over {MAX_AGENTS}")
            if like and like.table and set(self.agents) <= set(like.agents):  # some may have stayed away
                owners, self.agents = np.array([*map(like.agents.index, self.agents)])[owners], list(like.agents)
        if given.episode is not None:
            episodes = cells.required_labels(given.episode)[0]
        if given.time is None:
            self.times = Times(pd.Series(owners).groupby([episodes, owners]).cumcount().to_numpy(float))
        else:
            self.times = Times.read(cells, given.time, given.zone, given.time_format)
        grid = Grid.of(
            cells, given.time or "", self.times.instants, owners, episodes, len(self.agents) if given.agent else 1
        )
        self.grid = grid if given.agent is not None else grid._replace(rows=grid.rows.repeat(len(self.agents), 1))
        self.ends = self._flags("terminated")
        self.grid = self._parted_at_endings()
        self.alive = self.grid.present(self.ends)

    def fields(self, action_space: spaces.Space | None) -> dict[str, Any]:
        """Those of a Dataset."""
        readings, (columns, values), rewards = self._readings(), self._actions(action_space), self._rewards()
        unknown = np.isnan(rewards) | np.stack([np.isnan(own).any(1) for own in values], 1)
        filled = (unknown & self.alive).sum(1) > FEW_UNKNOWN * self.alive.sum(1)
        if (empty := np.isnan(rewards)[self.grid.rows >= 0]).mean() > 0.5:
            raise DataError(
                f"{self.cells.source} has no reward in {empty.mean():.0%} of its rows. Write 0 where nothing was paid"
            )
        if filled.all():
            raise DataError(f"{self.cells.source} has no step with an action and a reward for each of its agents")
        values = [self._filled(own, False) for own in values]
        rewards = self._filled(rewards, True) * self.alive
        logged = [*(v for own in readings for c, v in own if c.kind == "number"), *rewards.T]
        double = any(needs_double(part[~np.isnan(part)]) for part in logged) or any(map(needs_double, values))
        dtype: type[np.floating] = np.float64 if double else np.float32

        observed, seen = zip(*(self._encoded(own, dtype) for own in readings), strict=True)
        plain = self.given.plain() | {"zone": self.times.zone, "time_format": self.times.form}
        table = TableFormat(observed, tuple(map(tuple, columns)), plain)
        spec = self._spec(table, [part.shape[1] for part in seen], values, action_space, dtype)
        actions = padded([joint_actions(*pair) for pair in zip(columns, values, strict=True)])
        self._check_within(spec, actions)
        fields: dict[str, Any] = self._episodes(spec, padded(seen))
        fields |= {
            "actions": (actions * self.alive[..., None]).reshape(-1, *spec.action_shape),
            "rewards": rewards,
            "filled": filled if filled.any() else None,
            "randomised": None if self.given.randomised is None else self._flags("randomised") & ~unknown,
        }
        restarted = _restarted(fields, table) if fields["has_final"].any() else fields["has_final"]
        cutting.forget_finals(fields, restarted)
        fields = cutting.cut(fields, spec.horizon)
        fields = cutting.noted(fields, filled_steps=filled.sum(), overwritten_finals=restarted.sum())
        return fields | {"spec": spec} if action_space is not None else with_tame_bounds(fields | {"spec": spec})

    def _flags(self, argument: str) -> np.ndarray:
        """[steps, agents]"""
        found = np.zeros(self.grid.rows.shape, bool)
        if names_in(getattr(self.given, argument)):
            names = [self.given.single(argument, agent) for agent in self.agents]
            taken = {name: self.grid.take(self.cells.flags(name), False) for name in dict.fromkeys(names)}
            found = np.stack([taken[name][:, index] for index, name in enumerate(names)], 1)
        return found

    def _parted_at_endings(self) -> Grid:
        grid, over = self.grid, (self.ends | (self.grid.rows < 0)).all(1)
        lasts = np.union1d(np.cumsum(grid.lengths) - 1, np.flatnonzero(over))
        runs = grid.runs[lasts]
        return grid._replace(
            lengths=np.diff(lasts, prepend=-1), episodes=grid.episodes[runs], goes_on=grid.goes_on[runs] & ~over[lasts]
        )

    def _readings(self) -> list[list[tuple[Column, np.ndarray]]]:
        """For each agent, its columns with their values [steps]."""
        cells, given, grid, exogenous = self.cells, self.given, self.grid, names_in(self.given.exogenous)
        others = list(self.earlier) or [n for n in cells.table.columns if cells.table[n].notna().any()]
        others = [
            n for n in others if n not in given.roles and (n in cells.table or n not in (TIME_OF_DAY, DAY_OF_WEEK))
        ]
        cells.check_has(others if given.observations is None else ())
        names = [others if given.observations is None else given.of("observations", agent) for agent in self.agents]
        everyones = [name for name in exogenous if not any(name in own for own in names)]
        names = [list(dict.fromkeys(own + everyones)) for own in names]
        if acted := set(names_in(given.action)) & set(exogenous):
            raise ConfigError(f"{min(acted)!r} is an action, so it cannot be exogenous")
        if (widest := max(map(len, names))) > MAX_FEATURES:
            raise DataError(f"{cells.source} has {widest:,} observations, more than the limit of {MAX_FEATURES}")
        check_memory(16 * grid.rows.size * widest, "reading the table", steps=len(grid.rows), columns=widest)
        read = {}
        for name in dict.fromkeys(name for own in names for name in own):
            column, values = describing.read_column(cells, name, name in exogenous, self.earlier.get(name, False))
            values = grid.take(values, -1 if column.kind == "text" else np.nan)
            values = _shared(values, column) if column.exogenous else values
            if column.kind == "text" and (values[self.alive] < 0).any():
                column = replace(column, levels=(*column.levels, None))
            read[name] = column, values
        clock = []
        if given.clock and self.times.local is not None:
            clock = describing.clock_columns(self.times.local[grid.rows.max(1)], grid.step, list(self.earlier) or None)
        clock = [pair for pair in clock if pair[0].name not in read]
        found = [[(read[n][0], read[n][1][:, index]) for n in own] + clock for index, own in enumerate(names)]
        if not all(found):
            raise DataError(f"{cells.source} has no column to observe. Add one, even if it is a constant")
        return found

    def _encoded(
        self, readings: list[tuple[Column, np.ndarray]], dtype: type[np.floating]
    ) -> tuple[tuple[Column, ...], np.ndarray]:
        """One agent's columns, and its observations [steps, features]."""
        columns = [replace(c, code=describing.missing_code(v, dtype)) if c.kind == "number" else c for c, v in readings]
        parts = [column.encoded(values).astype(dtype) for column, (_, values) in zip(columns, readings, strict=True)]
        return tuple(columns), np.hstack(parts)

    def _actions(self, space: spaces.Space | None) -> tuple[list[list[Column]], list[np.ndarray]]:
        """For each agent, its columns and their values [steps, columns], with NaN where one is unknown."""
        read, names = {}, [self.given.of("action", agent) for agent in self.agents]
        for name in dict.fromkeys(name for own in names for name in own):
            is_text = self.earlier.get(name, False) or self.cells.is_text(name, NO_VALUE | {"-"})  # "none" is an action
            column, values = describing.read_column(self.cells, name, is_text=is_text)
            values = self.grid.take(np.where(values < 0, np.nan, values) if column.kind == "text" else values, np.nan)
            if np.isnan(values).all():
                raise DataError(f"{self.cells.source}, column {name!r}: it holds no action")
            read[name] = describing.action_column(column, values, space), values
        values_of = [np.stack([read[name][1][:, index] for name in own], 1) for index, own in enumerate(names)]
        return [[read[name][0] for name in own] for own in names], values_of

    def _rewards(self) -> np.ndarray:
        """[steps, agents], with NaN where one is unknown."""
        cells, grid, reward = self.cells, self.grid, self.given.reward
        if not callable(reward):
            names = [self.given.single("reward", agent) for agent in self.agents]
            read = {name: np.append(cells.numbers(name), np.nan) for name in dict.fromkeys(names)}
            return np.stack([read[name][rows] for name, rows in zip(names, grid.rows.T, strict=True)], 1)
        return paid_by(reward, cells, self.given, self.times, self.agents, grid.rows)

    def _filled(self, values: np.ndarray, smooth: bool) -> np.ndarray:
        """`values` [steps, columns] with each NaN replaced from its neighbours. Nothing learns from such a step."""
        frame = pd.DataFrame(values)
        return (frame.interpolate() if smooth else frame).ffill().bfill().fillna(0).to_numpy()

    def _spec(
        self,
        table: TableFormat,
        sizes: list[int],
        values: list[np.ndarray],
        space: spaces.Space | None,
        dtype: type[np.floating],
    ) -> TaskSpec:
        by_agent = {agent: unbounded(size, dtype=dtype) for agent, size in zip(self.agents, sizes, strict=True)}
        if self.given.agent is not None:
            values = [np.stack(values, 1)[self.alive]] * len(values)
        found = [describing.action_space_of(*pair, dtype) for pair in zip(table.actions, values, strict=True)]
        for own in found:
            if space is not None and (
                own.shape != space.shape or (isinstance(space, spaces.Discrete) and own != space)
            ):
                raise ConfigError(f"action_space is {space}, but the action's columns need one like {own}")
        return TaskSpec(
            self.agents,
            by_agent,
            {agent: own if space is None else space for agent, own in zip(self.agents, found, strict=True)},
            joined_state_space(list(by_agent.values()), dtype),
            self.given.horizon or self._horizon(),
            name=self.name,
            state_is_observations=True,
            double_precision=dtype is np.float64,
            table=table,
        )

    def _check_within(self, spec: TaskSpec, actions: np.ndarray) -> None:
        """`actions` [steps, agents, size] against a space that the user gave. A far one is a wild cell."""
        tame, (low, high) = without_far_actions(spec, actions).astype(spec.dtype), spec.action_bounds
        if (outside := (self.grid.rows >= 0)[..., None] & ((tame < low) | (tame > high))).any():
            step, agent, place = np.argwhere(outside)[0]
            name, space = self.given.of("action", self.agents[agent])[place], spec.action_spaces[self.agents[agent]]
            raise self.cells.error(
                self.grid.rows[step, agent], name, f"{tame[step, agent, place]:g} is outside {space}"
            )

    def _horizon(self) -> int:
        """The longest episode. Logs that mark none are cut into days, or else into ten or more pieces."""
        lengths, longest = self.grid.lengths, int(self.grid.lengths.max())
        if len(lengths) > 1 and (self.given.episode or self.ends.any()):
            return longest
        in_a_day = round(DAY / self.grid.step) if self.times.local is not None else 0
        if FEWEST_IN_A_DAY <= in_a_day <= min(LONGEST_UNCUT, longest // 2):
            return in_a_day
        return (
            longest
            if len(lengths) >= cutting.TIME_BLOCKS and longest <= LONGEST_UNCUT
            else cutting.piece_length(longest)
        )

    def _ended(self) -> np.ndarray:
        """[runs]: whether the task ended there, where no column says so. Otherwise the logs were cut."""
        grid, given = self.grid, self.given
        is_last = np.append(np.diff(grid.episodes) != 0, True)
        if given.terminated is not None or given.episode is None:
            return is_last & (given.terminated is True)
        totals = np.bincount(grid.episodes, grid.lengths)[grid.episodes]
        is_whole = np.bincount(grid.episodes)[grid.episodes] == 1
        short = (
            is_last & (totals + ~is_whole * np.bincount(grid.episodes)[grid.episodes] < totals.max()) & ~grid.goes_on
        )
        # On a shared clock, a few short days are outages. If most episodes are short, as trips are, they end.
        return short & (grid.restarts or 2 * short.sum() > is_last.sum())

    def _episodes(self, spec: TaskSpec, seen: np.ndarray) -> dict[str, Any]:
        """From the observations `seen` [steps, agents, features]."""
        grid, alive = self.grid, self.alive
        lasts, finals = np.cumsum(grid.lengths) - 1, np.cumsum(grid.lengths + 1) - 1
        terminated = self.ends & alive
        terminated[lasts] |= alive[lasts] & self._ended()[:, None]
        frames = np.minimum(ranges(lasts + 1 - grid.lengths, grid.lengths + 1), len(alive) - 1)
        present = alive[frames]
        present[finals] = (alive & ~terminated)[lasts]
        later = present[np.arange(len(alive)) + grid.runs + 1]
        terminated &= ~later
        truncated = alive & ~later & ~terminated
        truncated[lasts] |= present[finals]
        # An agent shows in the frame after its last action, where all its readings are missing.
        shown = present | np.roll(present, 1, 0)
        shown[finals + 1 - grid.lengths - 1] = alive[lasts + 1 - grid.lengths]
        shown[finals] = alive[lasts] & grid.goes_on[:, None]
        observations = seen[frames] * shown[..., None]
        return {
            "observations": observations,
            "states": spec.join(observations),
            "masks": np.tile(spec.full_masks, (len(frames), 1, 1)),
            "alive": present,
            "terminated": terminated,
            "truncated": truncated,
            "lengths": grid.lengths,
            "has_final": grid.goes_on,
            "blocks": grid.episodes if self.given.episode and grid.episodes.any() else np.arange(len(lasts)),
        }


def _restarted(fields: dict[str, Any], table: TableFormat) -> np.ndarray:
    """[episodes]: after which the clock runs on, but the plant is reset. Exogenous columns outlast that."""
    moved = [feature for column, place in table.joined_places() if not column.exogenous for feature in place]
    states = fields["states"][:, moved]
    frames = LoggedFrames(states[:, None, :1], states, fields["lengths"])
    return fields["has_final"] & overwritten_finals(frames, np.zeros_like(fields["has_final"]))


def _shared(values: np.ndarray, column: Column) -> np.ndarray:
    """`values` [steps, agents]. If all agents always have the same, as with the weather, one fills another's gap."""
    known = np.where(values < 0, np.nan, values) if column.kind == "text" else values
    low, high = np.fmin.reduce(known, 1), np.fmax.reduce(known, 1)
    if (low < high).any():
        return values
    return np.broadcast_to((np.nan_to_num(low, nan=-1) if column.kind == "text" else low)[:, None], values.shape)
