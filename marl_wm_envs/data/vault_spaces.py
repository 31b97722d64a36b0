"""The TaskSpec that a Vault's arrays imply. OG-MARL pads every agent to the widest with zeros."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from marl_wm_envs.core.errors import DataError
from marl_wm_envs.core.spaces import unbounded
from marl_wm_envs.core.spec import TaskSpec, default_agents, joined_state_space
from marl_wm_envs.data import reading
from marl_wm_envs.data.precision import in_double_precision


class Shapes(NamedTuple):
    """Of one step."""

    observations: tuple[int, int]
    state: tuple[int, ...] | None
    masks: tuple[int, int] | None


def vault_spec(folder: Path, shapes: Shapes, actions: np.ndarray, task: TaskSpec | None, dtype: type) -> TaskSpec:
    """`actions` is [steps, agents] or [steps, agents, width]. Without a task, the horizon is still to be set."""
    n_agents, features = shapes.observations
    agents, sizes = default_agents(n_agents), [features] * n_agents
    action_spaces = [_action_space(shapes, actions, task, dtype)] * n_agents
    if task is not None and task.n_agents == n_agents:
        if max(task.observation_sizes) == features:
            sizes = list(task.observation_sizes)
        if _widest(task.flat_action_spaces) == _widest(action_spaces):
            action_spaces = [task.action_spaces[agent] for agent in task.agents]
    observation_spaces = [unbounded(size) for size in sizes]
    joined = joined_state_space(observation_spaces)
    found = TaskSpec(
        agents,
        dict(zip(agents, observation_spaces, strict=True)),
        dict(zip(agents, action_spaces, strict=True)),
        unbounded(math.prod(shapes.state)) if shapes.state else joined,
        horizon=1,
    )
    if task is not None and not shapes.state and not task.state_is_observations:
        task = replace(task, state_space=joined, layout=task.layout and replace(task.layout, state=()))
    return reading.adopted(folder, in_double_precision(found) if dtype is np.float64 else found, task, 1)


def _widest(action_spaces: Sequence[spaces.Space]) -> tuple[int, int]:
    """The most discrete actions, and the most columns."""
    counts = [int(getattr(space, "n", 0)) for space in action_spaces]
    return max(counts), max(math.prod(space.shape or ()) for space in action_spaces)


def _action_space(shapes: Shapes, actions: np.ndarray, task: TaskSpec | None, dtype: type) -> spaces.Space:
    """Indices may be stored as floats, and continuous actions may have as many legal flags as columns."""
    finite = np.nan_to_num(actions, posinf=0, neginf=0).reshape(*actions.shape[:2], -1)
    legal = shapes.masks[1] if shapes.masks else 0
    if finite.shape[2] == 1:
        if legal > 1:
            return spaces.Discrete(legal)
        indices = (actions.ndim == 2 or actions.dtype.kind != "f") and (finite == np.round(finite)).all()
        if all(task.action_counts) if task else indices:
            return spaces.Discrete(max(int(finite.max()) + 1, *(task.action_counts if task else [1])))
    return spaces.Box(finite.min((0, 1)).astype(dtype), finite.max((0, 1)).astype(dtype), dtype=dtype)


def check_padding(folder: Path, observations: np.ndarray, frames: np.ndarray, spec: TaskSpec) -> None:
    """`observations` is [frames, agents, features], and `frames` [steps] has each row's frame."""
    for index, size in enumerate(spec.observation_sizes):
        if (padding := observations[:, index, size:]).any():
            frame, column = np.argwhere(padding)[0]
            raise DataError(
                f"{folder}: {spec.agents[index]} has {size} features in {spec.name}, but its column {size + column} "
                f"holds {padding[frame, column]:g} in row {np.searchsorted(frames, frame)}, where zeros should pad it"
            )
