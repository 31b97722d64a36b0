"""A dataset as a long table, with a row for each agent and step."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from marl_wm_envs.core.table import Column
from marl_wm_envs.data.episodes import Episodes

Named = tuple[str, Any]


def data_frame(data: Episodes, next_observations: bool, states: bool, masks: bool) -> pd.DataFrame:
    spec, table = data.spec, data.spec._columns
    theirs = {column.name for own in (*table.observations, *table.actions) for column in own}
    parts = []
    for index, agent in enumerate(spec.agents):
        steps = np.flatnonzero(data.alive[data.step_frames, index])
        now = data.step_frames[steps]
        head: list[Named] = [("episode", data.step_episodes[steps]), ("step", data.step_ages[steps]), ("agent", agent)]
        tail: list[Named] = [("reward", data.rewards[steps, index])]
        tail += [(name, getattr(data, name)[steps, index]) for name in ("terminated", "truncated")]
        if data.randomised is not None:
            tail.append(("randomised", data.randomised[steps, index]))
        if data.filled is not None:
            tail.append(("filled", data.filled[steps]))
        if next_observations:
            known = data.logged_frames[now + 1]
            tail += [(f"next {name}", pd.Series(own).where(known)) for name, own in _seen(data, index, now + 1)]
        if states:
            tail += [(f"state[{column}]", values) for column, values in enumerate(data.states[now].T)]
        if masks:
            legal = data.masks[now, index, : spec.action_counts[index]]
            tail += [(f"legal[{action}]", own) for action, own in enumerate(legal.T, spec.action_starts[index])]
        columns: dict[str, Any] = {}
        for named, taken in (
            (head, theirs),
            ([*_seen(data, index, now), *_taken(data, index, steps)], ()),
            (tail, theirs),
        ):
            for name, values in named:
                while name in columns or name in taken:  # the task's own columns keep their names
                    name = f"_{name}"
                columns[name] = values
        parts.append(pd.DataFrame(columns).set_axis(steps * spec.n_agents + index))
    return pd.concat(parts).sort_index().reset_index(drop=True)


def _seen(data: Episodes, agent: int, frames: np.ndarray) -> Iterator[Named]:
    observations = data.observations[frames, agent]
    for column, place in data.spec._columns.places(agent):
        features = observations[:, place]
        if column.kind == "text":
            yield column.name, _levels(column.levels, np.where(features.any(1), features.argmax(1), -1))
        elif column.kind == "hour":
            yield column.name, np.round(np.arctan2(*features.T, dtype=float) * 43200 / np.pi) % 86400 / 3600
        else:
            yield column.name, np.where(features[:, 0].astype(float) == column.code, np.nan, features[:, 0])


def _taken(data: Episodes, agent: int, steps: np.ndarray) -> Iterator[Named]:
    spec, code = data.spec, data.spec.action_codes[agent]
    columns: Sequence[Column] = spec._columns.actions[agent]
    values = data.actions.reshape(data.n_transitions, spec.n_agents, -1)[steps, agent, : spec.action_sizes[agent]]
    if len(columns) > 1 and all(column.levels for column in columns):
        places = np.unravel_index(values[:, 0].astype(int), [len(column.levels) for column in columns])
        yield from ((c.name, _levels(c.levels, own)) for c, own in zip(columns, places, strict=True))
        return
    values, counts = (
        (values, [spec.action_counts[agent]] * len(columns)) if code is None else (code.decode(values), code.counts)
    )
    for column, own, count in zip(columns, values.T, counts, strict=True):
        own = own.round().astype(np.int64) if count or column.levels else own.astype(spec.dtype)
        yield column.name, _levels(column.levels, own) if column.kind == "text" else own


def _levels(levels: Sequence[Any], indices: np.ndarray) -> list[Any]:
    """An index of -1 is a missing value."""
    return np.array([*levels, None], object)[indices].tolist()
