"""The TaskSpec that plain arrays imply."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import spaces

from marl_wm_envs.core.arrays import check_can_mask
from marl_wm_envs.core.errors import DataError, SpaceError
from marl_wm_envs.core.scaling import MOST_VALUES, needs_double
from marl_wm_envs.core.spaces import MAX_FEATURES, check_observation_space, flat_bounds, unbounded
from marl_wm_envs.core.spec import TaskSpec, joined_state_space
from marl_wm_envs.data.action_bounds import LEAST_STEPS
from marl_wm_envs.data.columns import MASKS, Columns
from marl_wm_envs.data.stacking import RESHAPE


def infer_spec(
    columns: Columns,
    alive: np.ndarray,
    action_space: spaces.Space | Mapping[str, spaces.Space] | None,
    task: TaskSpec | None,
) -> TaskSpec:
    """`task` if the arrays fit it, or else a spec read from them, whose horizon is still to be set."""
    agents = columns.agents
    observed = zip(agents, columns["observations"], strict=True)
    observation_spaces = {agent: _space_of(array, f"the observation of {agent}") for agent, array in observed}
    if action_space is None:
        action_space = task.action_spaces if task else dict(zip(agents, _action_spaces(columns, alive), strict=True))
    shared = isinstance(action_space, spaces.Dict) and not set(agents) <= set(action_space)
    by_agent = dict(action_space) if isinstance(action_space, Mapping) and not shared else None
    action_spaces: dict[str, Any] = dict.fromkeys(agents, action_space) if by_agent is None else by_agent
    state_space = joined_state_space(list(observation_spaces.values()))
    if "states" in columns:
        state_space = _space_of(columns["states"][0], "the state")
    found = TaskSpec(agents, observation_spaces, action_spaces, state_space, horizon=1)
    _encode_parts(columns, alive, found)
    _check_widths(columns, found)
    if task is None:
        return found
    if "states" not in columns:
        task = task.without_state()
    if task.describe_shapes() != found.describe_shapes():
        raise DataError(f"the arrays have {found.describe_shapes()}, but {task.name} has {task.describe_shapes()}")
    return replace(task, action_spaces=action_spaces)


def _space_of(array: np.ndarray, owner: str) -> spaces.Box:
    shape = array.shape[1:] or (1,)
    if array.size == 0:
        raise DataError(f"{owner} has no features")
    space = unbounded(*shape)
    check_observation_space(spaces.Box(0, 255, shape, np.uint8) if array.dtype == np.uint8 else space, owner)
    return space


def _encode_parts(columns: Columns, alive: np.ndarray, spec: TaskSpec) -> None:
    """A composite action may come as its parts' values and masks, or as a Dataset holds it."""
    for index, code in enumerate(spec.action_codes):
        if code is None or (values := columns.rows("actions")[index]).shape[1] != len(code.counts):
            continue
        values = np.where(alive[:, index, None], values, flat_bounds(code.source, float)[0])
        if not (fine := code.holds(values)).all():
            row, column = np.argwhere(~fine)[0]
            raise columns.error(row, f"the action {values[row]} does not fit {code.source}", index, column)
        columns["actions"][index] = code.encode(values)
        for name in set(MASKS) & set(columns):
            if (masks := columns.rows(name)[index]).shape[1] == sum(code.counts):
                check_can_mask(code, masks[alive[:, index]], spec.agents[index])
                columns[name][index] = code.encode_masks(masks) if code.is_index else masks[:, :0]


def _check_widths(columns: Columns, spec: TaskSpec) -> None:
    if (widths := tuple(array.shape[1] for array in columns.rows("actions"))) != spec.action_sizes:
        raise DataError(f"the agents' actions have {widths} columns, but their spaces have {spec.action_sizes}")
    for agent, width, count in zip(spec.agents, _mask_widths(columns), spec.action_counts, strict=True):
        if width not in (0, count):
            raise DataError(f"action_masks of {agent} have {width} columns, but it has {count} discrete actions")


def _mask_widths(columns: Columns) -> list[int]:
    """0 for an agent that has no mask."""
    if "action_masks" not in columns:
        return [0] * columns.n_agents
    return [masks.shape[1] for masks in columns.rows("action_masks")]


def _action_spaces(columns: Columns, alive: np.ndarray) -> list[spaces.Space]:
    """Agents that came in one array share one space."""
    everyone, widths = range(columns.n_agents), _mask_widths(columns)
    found: list[spaces.Space] = []
    for group in [[index] for index in everyone] if columns.came_by_agent("actions") else [list(everyone)]:
        logged = None if all(widths[index] for index in group) else _logged_space(columns, alive, group)
        found += [logged if logged is not None and not widths[i] else spaces.Discrete(widths[i]) for i in group]
    return found


def _logged_space(columns: Columns, alive: np.ndarray, group: list[int]) -> spaces.Space:
    """The space that the actions of a `group` of agents span."""
    rows, members = np.nonzero(alive[:, group])
    actions = np.stack([columns.rows("actions")[index] for index in group], axis=1)[rows, members]

    def refusal(at: int, column: int, cause: str, cure: str) -> DataError:
        return columns.error(rows[at], cause, group[members[at]], column, cure)

    if actions.size == 0:
        raise DataError(f"{columns.agents[group[0]]} never acts, so its action space is unknown: pass action_space")
    whole = bool((actions == np.round(actions.astype(float))).all())
    if actions.shape[1] > 1 and actions.dtype.kind != "f":
        raise SpaceError(
            f"an action is {actions.shape[1]} integers: pass a MultiDiscrete or a Box as action_space, or give "
            "[steps, agents] with one index per action. If the arrays are [episodes, steps, agents], give one row "
            f"per step, as in {RESHAPE}"
        )
    if actions.shape[1] > 1 and np.isin(actions, (0, 1)).all() and (actions.sum(1) == 1).all():
        raise refusal(0, 0, "the actions are one-hot", "Pass actions.argmax(-1), or a Box as action_space")
    if actions.shape[1] == 1 and whole:
        values = actions[:, 0].astype(float)
        wild = _beyond_a_gap(values)
        if not _are_amounts(actions[~wild]):
            if wild.any():
                cause = f"the action {values[wild][0]:g} lies far from all the others, so the action space is unclear"
                raise refusal(int(wild.argmax()), 0, cause, "Correct it, or pass an action_space that holds it")
            if values.min() < 0:
                cause = f"actions are whole numbers down to {values.min():g}: pass action_space to say whether they "
                raise refusal(int(values.argmin()), 0, cause + "are a Discrete with a negative start or a Box", "")
            return spaces.Discrete(int(values.max()) + 1)
    dtype = np.float64 if needs_double(actions) else np.float32
    return spaces.Box(actions.min(0).astype(dtype), actions.max(0).astype(dtype), dtype=dtype)


def _are_amounts(actions: np.ndarray) -> bool:
    """Whether whole floats [rows, 1] are settings such as 0, 50 and 100 per cent, which skip most indices."""
    indices = actions.max() - min(actions.min(), 0) + 1
    sparse = indices > MOST_VALUES and 4 * len(np.unique(actions)) < min(indices, len(actions))
    return actions.dtype.kind == "f" and bool(sparse or indices > MAX_FEATURES)


def _beyond_a_gap(indices: np.ndarray) -> np.ndarray:
    """[rows]: true for the few `indices` [rows] that a long stretch of unused ones parts from the rest."""
    found, few = np.zeros(len(indices), bool), max(1, len(indices) // 100)
    for values in (indices, -indices) if len(indices) >= LEAST_STEPS else ():
        low, high = np.partition(values, [few, -1 - few])[[few, -1 - few]]
        highest = np.unique(values[values >= high])
        # A policy may leave some actions out, but not several times as many as it uses.
        gaps = np.diff(highest) > np.maximum(5 * (highest[:-1] - low), MOST_VALUES)
        if gaps.any():
            found |= values > highest[gaps.argmax()]
    return found
