"""Writes the logs of one table as another's were written, since each table finds its own categories and codes."""

from dataclasses import replace
from typing import TypeVar

import numpy as np
from gymnasium import spaces

from marl_wm_envs.core.errors import ActionError, DataError
from marl_wm_envs.core.spec import TaskSpec, check_shapes, padded
from marl_wm_envs.core.table import Column
from marl_wm_envs.data.episodes import Episodes

Data = TypeVar("Data", bound=Episodes)


def recoded(data: Data, spec: TaskSpec) -> Data:
    """`data` in the columns of `spec`, if both came from tables. Its name and horizon stay, and a Box may widen."""
    ours, theirs = data.spec.table, spec.table
    if ours is None or theirs is None or (ours.observations, ours.actions) == (theirs.observations, theirs.actions):
        return data
    if set(data.spec.agents) != set(spec.agents):
        raise DataError(f"these logs have the agents {list(data.spec.agents)}, but {spec.name} has {list(spec.agents)}")
    order, seen, taken, action_spaces = list(map(data.spec.agents.index, spec.agents)), [], [], {}
    for place, (agent, index) in enumerate(zip(spec.agents, order, strict=True)):
        own = {column.name: (column, data.observations[:, index, at]) for column, at in ours.places(index)}
        if lacking := [column.name for column in theirs.observations[place] if column.name not in own]:
            raise DataError(f"these logs lack {lacking[0]!r}, which {spec.name} has: read them with task=model.spec")
        parts = [_features(*own[column.name], column) for column in theirs.observations[place]]
        seen.append(np.hstack(parts) * data.observations[:, index].any(1, keepdims=True))

        acting, size = data.alive[data.step_frames, index], data.spec.action_sizes[index]
        distinct, which = np.unique(
            data.actions[:, index].reshape(len(acting), -1)[acting, :size], axis=0, return_inverse=True
        )
        try:
            values = [theirs.encode_action(place, ours.decode_action(index, action)) for action in distinct]
        except ActionError as error:
            raise DataError(f"these logs do not fit {spec.name}: {error}") from None
        taken.append(np.zeros((len(acting), spec.action_sizes[place])))
        taken[-1][acting] = np.reshape(values, (-1, spec.action_sizes[place]))[which.ravel()]
        action_spaces[agent] = _holding(spec.action_spaces[agent], data.spec.action_spaces[agent], taken[-1][acting])
    spec = replace(spec, action_spaces=action_spaces, name=data.spec.name, horizon=data.spec.horizon)
    by_agent = ("alive", "rewards", "terminated", "truncated", *["randomised"] * (data.randomised is not None))
    return replace(
        data,
        spec=spec,
        observations=(observations := padded(seen)),
        states=spec.join(observations),
        masks=np.broadcast_to(spec.full_masks, (len(observations), *spec.full_masks.shape)),
        actions=padded(taken).reshape(-1, *spec.action_shape),
        **{name: getattr(data, name)[:, order] for name in by_agent},
    )


def as_task(data: Data, task: TaskSpec) -> Data:
    """Logs from a table, whose columns are the features of a `task` that has no table."""
    if data.spec.agents != tuple(map(str, task.agents)):
        raise DataError(f"the table has the agents {list(data.spec.agents)}, but {task.name} has {list(task.agents)}")
    check_shapes(data.spec, "the table", task := task.without_state())
    return replace(data, spec=replace(task, horizon=data.spec.horizon, double_precision=data.spec.double_precision))


def _features(source: Column, features: np.ndarray, target: Column) -> np.ndarray:
    """[frames, the target's features], from the `features` [frames, the source's]."""
    if source.kind != target.kind:
        raise DataError(f"{source.name!r} is a {source.kind} in these logs, but was a {target.kind}")
    if source.kind == "text":
        used = [level if features[:, place].any() else None for place, level in enumerate(source.levels)]
        places = np.array([target.read(level) for level in used])
        return target.encoded(places[features.argmax(1)])
    values = features.astype(float)
    return values if source.kind == "hour" else target.encoded(np.where(values == source.code, np.nan, values)[:, 0])


def _holding(space: spaces.Space, own: spaces.Space, actions: np.ndarray) -> spaces.Space:
    if not isinstance(space, spaces.Box) or not len(actions):
        return space
    low, high = (own.low, own.high) if isinstance(own, spaces.Box) else (actions.min(0), actions.max(0))
    return spaces.Box(
        np.minimum(space.low, low).astype(space.dtype),
        np.maximum(space.high, high).astype(space.dtype),
        dtype=space.low.dtype.type,
    )
