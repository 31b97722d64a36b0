"""The TaskSpec that plain arrays imply."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from gymnasium import spaces

from marl_wm_envs.core.errors import DataError, SpaceError
from marl_wm_envs.core.spaces import check_observation_space, unbounded
from marl_wm_envs.core.spec import TaskSpec, default_agents, joined_state_space
from marl_wm_envs.data.columns import Columns


def infer_spec(
    columns: Columns,
    alive: np.ndarray,
    action_space: spaces.Space | Mapping[str, spaces.Space] | None,
    task: TaskSpec | None,
) -> TaskSpec:
    """`task` if the arrays fit it, or else a spec read from them, whose horizon is still to be set."""
    agents = columns.agents or default_agents(columns.n_agents)
    observed = zip(agents, columns["observations"], strict=True)
    observation_spaces = {agent: _space_of(array, f"the observation of {agent}") for agent, array in observed}
    if action_space is None:
        action_space = task.action_spaces if task else dict(zip(agents, _action_spaces(columns, alive), strict=True))
    action_spaces = dict(action_space) if isinstance(action_space, Mapping) else dict.fromkeys(agents, action_space)
    state_space = joined_state_space(list(observation_spaces.values()))
    if "states" in columns:
        state_space = _space_of(columns["states"][0], "the state")
    found = TaskSpec(agents, observation_spaces, action_spaces, state_space, horizon=1)
    _check_widths(columns, found)
    if task is None:
        return found
    if "states" not in columns:
        layout = task.layout and replace(task.layout, state=task.layout.state if task.state_is_observations else ())
        joined = joined_state_space([task.observation_spaces[agent] for agent in agents])
        task = replace(task, state_space=joined, layout=layout)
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
    used = [actions[alive[:, index]] for index, actions in enumerate(columns.rows("actions"))]
    if not columns.came_by_agent("actions"):
        used = [np.concatenate(used)] * len(used)
    return [spaces.Discrete(n) if n else _action_space(a) for a, n in zip(used, _mask_widths(columns), strict=True)]


def _action_space(actions: np.ndarray) -> spaces.Space:
    """From `actions` [rows, width]. Single whole numbers are discrete."""
    if actions.size == 0:
        raise DataError("an agent never acts, so its action space is unknown: pass action_space")
    if actions.shape[1] == 1 and (actions == np.round(actions)).all():
        if actions.min() < 0:
            raise DataError(
                f"actions are whole numbers down to {actions.min():g}: pass action_space to say whether they "
                "are a Discrete with a negative start or a Box"
            )
        return spaces.Discrete(int(actions.max()) + 1)
    if actions.dtype.kind != "f":
        raise SpaceError(
            f"an action is {actions.shape[1]} integers, which is unsupported: give [steps, agents] with one index "
            "per action, or pass a Box as action_space"
        )
    return spaces.Box(actions.min(0).astype(np.float32), actions.max(0).astype(np.float32))
