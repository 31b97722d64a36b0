"""Arrays shaped [episodes, steps, ...], told from those with one row per step and turned into such."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from marl_wm_envs.core.errors import DataError
from marl_wm_envs.core.spaces import flat_size
from marl_wm_envs.core.spec import MAX_AGENTS, TaskSpec

FRAMES = ("observations", "states", "action_masks")
SCALARS = ("rewards", "terminated", "truncated", "alive")
RESHAPE = "array.reshape(-1, *array.shape[2:])"


class Rows(NamedTuple):
    """Each array is [steps, ...], or a dict of such by agent."""

    given: Mapping[str, Any]
    episode_ids: Any
    stacked_steps: int = 0
    """The length of the second axis, if the caller's arrays were [episodes, steps, ...]."""


def as_rows(given: Mapping[str, Any], episode_ids: Any, action_space: Any, task: TaskSpec | None) -> Rows:
    """`given` holds arrays of numbers, or dicts of them by agent."""
    seen, actions = _one(given["observations"]), _one(given["actions"])
    if seen.ndim < 2 or actions.ndim < 2 or len(seen) != len(actions):
        return Rows(given, episode_ids)
    episodes, steps = actions.shape[:2]
    fits = steps > 1 and seen.shape[1] in (steps, steps + 1)
    if not fits or any(_one(value).shape[1:2] not in ((steps,), (steps + 1,)) for value in given.values()):
        return Rows(given, episode_ids)
    ids = None if episode_ids is None else np.asarray(episode_ids)
    if ids is not None and (len(ids) != episodes or len(set(ids.reshape(episodes, -1)[:, 0])) < episodes):
        return Rows(given, episode_ids)

    by_agent = isinstance(given["observations"], Mapping)
    has_agents = by_agent or _has_agents_axis(given, action_space, task)
    shown = _shapes_show(given) if by_agent else has_agents or _one_agent_shows(given, ids, task)
    if not shown:
        if not by_agent and (steps > MAX_AGENTS or (task is None and _may_be_time(given))):
            raise DataError(
                f"observations have shape {seen.shape} and would be {steps} agents, but the second axis looks like "
                f"time. Give one row per step, as in {RESHAPE}, with an axis of agents and episode_ids. "
                "If these are agents, pass a dict of one array for each"
            )
        return Rows(given, episode_ids)
    for axis in (0, 2)[: 1 + (has_agents and not by_agent)]:
        if _time_runs_along(seen, axis):
            raise DataError(
                f"observations have shape {seen.shape} and would be [episodes, steps, ...], but time runs along "
                f"axis {axis}: pass array.swapaxes({axis}, 1)"
            )
    if ids is not None:
        ids = ids.repeat(steps) if ids.size == episodes else ids.ravel()
    return Rows(_flattened(given, steps, has_agents), ids, steps)


def _one(value: Any) -> np.ndarray:
    return next(iter(value.values()), np.zeros(0)) if isinstance(value, Mapping) else value


def _shapes_show(given: Mapping[str, Any]) -> bool:
    """For dicts by agent: whether there is more than one reward for each row and agent."""
    rewards = given["rewards"]
    return isinstance(rewards, Mapping) or rewards.ndim > 2 or rewards.shape[1] != len(given["observations"])


def _has_agents_axis(given: Mapping[str, Any], action_space: Any, task: TaskSpec | None) -> bool:
    """Whether the third axis is the agents', where one row per step would have features."""
    seen, actions = given["observations"], _one(given["actions"])
    if seen.ndim < 3 or actions.ndim < 3 or seen.shape[2] != actions.shape[2]:
        return False
    if any(np.prod(_one(given[name]).shape[2:]) > 1 for name in SCALARS if name in given):
        return True
    if task is not None:
        return task.n_agents == seen.shape[2] and (task.n_agents != seen.shape[1] or _indices(actions, task))
    if seen.ndim < 4:
        return False
    if isinstance(action_space, spaces.Space) and actions.shape[2:] in (action_space.shape, (flat_size(action_space),)):
        return _flags_show(given)
    masks = _one(given.get("action_masks", actions))
    return masks.ndim > 3 or _indices(actions, task) or _flags_show(given) or _frames_show(given)


def _indices(actions: np.ndarray, task: TaskSpec | None) -> bool:
    """Whether `actions` [rows, n, m] are several indices, which one agent's action cannot be."""
    discrete = all(task.action_counts) and not any(task.action_codes) if task else actions.dtype.kind != "f"
    return discrete and actions.shape[2] > 1


def _one_agent_shows(given: Mapping[str, Any], ids: np.ndarray | None, task: TaskSpec | None) -> bool:
    if task is not None:
        return task.n_agents == 1
    if ids is not None and ids.shape == _one(given["actions"]).shape[:2]:
        return True
    return _flags_show(given) or _frames_show(given)


def _flags_show(given: Mapping[str, Any]) -> bool:
    """Whether the flags mark an ending in each row, at its last step or before its padding."""
    flags = [_one(given[name]) for name in ("terminated", "truncated") if name in given]
    if not flags or any(array.shape != flags[0].shape or array.size != np.prod(array.shape[:2]) for array in flags):
        return False
    flagged = np.any([array != 0 for array in flags], axis=0).reshape(len(flags[0]), -1)
    if len(flagged) < 2 or flagged[:, 0].mean() > 0.5:
        return False
    if flagged[:, -1].all() and not flagged[:, :-1].any():
        return True
    # Or episodes of several lengths, padded with rows that pay nothing and show nothing new.
    seen, padding = np.nan_to_num(_one(given["observations"])), np.cumsum(flagged, axis=1) > flagged
    seen = seen.reshape(*seen.shape[:2], -1)[:, : flagged.shape[1]]
    blank = ~seen.any(2) | (seen == np.roll(seen, 1, axis=1)).all(2)
    unpaid = not np.nan_to_num(_one(given["rewards"])[padding]).any()
    # An agent's own flag would stand in the same place row after row, and a few agents could fit by chance.
    lengths_vary = (np.diff(flagged.argmax(1)) != 0).mean() > 0.5
    shown = (~blank[:, 1:] | padding[:, 1:]).mean() > 0.5
    padded = padding.any() and blank[padding].all() and unpaid
    return bool(flagged.shape[1] > 3 and padded and lengths_vary and shown)


def _frames_show(given: Mapping[str, Any]) -> bool:
    """Whether the observations go on along the second axis by one more frame, or in `next_observations`."""
    seen, after = given["observations"], given.get("next_observations")
    if seen.shape[1] > _one(given["actions"]).shape[1]:
        return seen.shape[1] > 3
    if not isinstance(after, np.ndarray) or after.shape != seen.shape:
        return False
    return np.array_equal(after[:, :-1], seen[:, 1:], equal_nan=True) and (after[:, :-1] != seen[:, :-1]).mean() > 0.1


def _may_be_time(given: Mapping[str, Any]) -> bool:
    """Whether the second axis looks like time, and nothing shows that each row is a step of its own."""
    seen, after = given["observations"], given.get("next_observations")
    if (
        isinstance(after, np.ndarray)
        and after.shape == seen.shape
        and np.isclose(after[:200, :-1], seen[:200, 1:], rtol=1e-3, atol=1e-4).mean() < 0.5
    ):
        return False
    if any(_one(given[name]).all() for name in ("terminated", "truncated") if name in given):
        return False
    return _time_runs_along(seen, 1)


def _time_runs_along(seen: np.ndarray, axis: int) -> bool:
    """Whether neighbours along `axis` resemble each other, while those along the axis taken for time do not."""
    seen = np.nan_to_num(seen[:200, :200].astype(float), posinf=0, neginf=0)
    other = 0 if axis == 1 else 1
    length = seen.shape[axis]
    # A short axis shows a pattern only over many rows.
    if length < 4 or seen.shape[other] < (2 if length >= 8 else 20):
        return False

    def apart(along: int, lag: int) -> np.ndarray:
        moved = np.moveaxis(seen, along, 0)
        gaps = np.moveaxis(abs(moved[lag:] - moved[:-lag]), 0, along)
        return gaps.reshape(-1, seen.shape[-1] if seen.ndim > max(2, axis + 1) else 1).mean(0)

    near, far, across = apart(axis, 1), apart(axis, max(length // 2, min(length - 1, 4))), apart(other, 1)
    # Agents in a line also resemble their neighbours, but then so do the rows, more than distant rows do.
    ordered = (near < 0.6 * far) & (near < 0.5 * across) & (near > 0)
    unordered = across >= 0.7 * apart(other, seen.shape[other] // 2)
    return bool(ordered.sum() > 0.5 * (near > 0).sum() and unordered[ordered].mean() > 0.9)


def _flattened(given: Mapping[str, Any], steps: int, has_agents: bool) -> dict[str, Any]:
    """Frames that are one more than the steps include the final ones."""

    def rows(name: str, value: Any, part: slice) -> Any:
        if isinstance(value, Mapping):
            return {agent: _merged(array[:, part]) for agent, array in value.items()}
        return _merged(value[:, part]) if has_agents or name.endswith("states") else _merged(value[:, part])[:, None]

    longer = [name for name in FRAMES if name in given and _one(given[name]).shape[1] > steps]
    flat = {name: rows(name, value, slice(steps if name in longer else None)) for name, value in given.items()}
    return {f"next_{name}": rows(name, given[name], slice(1, None)) for name in longer} | flat


def _merged(array: np.ndarray) -> np.ndarray:
    return array.reshape(array.shape[0] * array.shape[1], *array.shape[2:])
