"""The TaskSpec of any ParallelEnv."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

from marl_wm_envs.core.action_codes import check_action_space, is_composite
from marl_wm_envs.core.arrays import pack_observations
from marl_wm_envs.core.env import Observations
from marl_wm_envs.core.errors import SpaceError, StateWarning
from marl_wm_envs.core.precision import are_large
from marl_wm_envs.core.spaces import MASK_KEY, check_observation_space, flatten, is_wide, unbounded
from marl_wm_envs.core.spec import MAX_EPISODE_STEPS, TaskSpec, joined_state_space
from marl_wm_envs.core.state import JOINED, state_or_none


def is_plain(action_space: spaces.Space) -> bool:
    """Whether logs can hold its actions in only one form."""
    try:
        check_action_space(action_space, "")
    except SpaceError:
        return False
    return not is_composite(action_space)


def describe(env: ParallelEnv, any_actions: bool = False) -> tuple[TaskSpec, bool, bool]:
    """The spec of a running `env`, whether it has a state that arrays can hold, and whether the horizon is its own.

    With `any_actions`, for a caller that never reads them, a Box stands in for each action space that is not plain.
    """
    agents = list(env.possible_agents)
    observation_spaces = {agent: env.observation_space(agent) for agent in agents}
    action_spaces = {agent: env.action_space(agent) for agent in agents}
    for agent, space in observation_spaces.items():
        if any_actions and not is_plain(action_spaces[agent]):
            action_spaces[agent] = unbounded(1)
            if isinstance(space, spaces.Dict):  # its mask is as foreign as its actions
                space = observation_spaces[agent] = spaces.Dict([p for p in space.items() if p[0] != MASK_KEY])
        check_observation_space(space, f"the observation of {agent}")
        check_action_space(action_spaces[agent], f"the action of {agent}")
    own_space = _state_space(env)
    # Nothing is known of a foreign task's values, so it keeps the precision that it declares.
    wide = any(map(is_wide, [*observation_spaces.values(), *action_spaces.values()]))
    joined = joined_state_space(list(observation_spaces.values()), np.float64 if wide else np.float32)
    state_space, has_state = joined if own_space is None else own_space, own_space is not None
    wide |= has_state and is_wide(state_space)

    name = str(getattr(env, "metadata", {}).get("name", type(env).__name__))
    found = TaskSpec(
        agents, observation_spaces, action_spaces, state_space, horizon=1, name=name, double_precision=wide
    )
    own = getattr(env, "task_spec", None)
    # A wrapper passes task_spec through even when it has changed the spaces.
    if isinstance(own, TaskSpec) and own.describe_shapes() == found.describe_shapes() and own.agents == found.agents:
        own_spaces = [*own.observation_spaces.values(), *own.action_spaces.values(), own.state_space]
        own = replace(own, double_precision=own.double_precision or (wide and not any(map(is_wide, own_spaces))))
        own = replace(own, observation_spaces=observation_spaces, action_spaces=action_spaces, state_space=state_space)
        return own, has_state, own.horizon < MAX_EPISODE_STEPS
    return found, has_state, False


def _state_space(env: ParallelEnv) -> spaces.Space | None:
    if (state := state_or_none(env)) is None:
        return None
    space = getattr(env, "state_space", None)
    try:
        check_observation_space(space := _space_of(state) if space is None else space, "the state")
    except SpaceError as error:
        warnings.warn(f"{JOINED}, because {error}", StateWarning, stacklevel=1)
        return None
    return space


def _space_of(state: Any) -> spaces.Space:
    if isinstance(state, Mapping):
        return spaces.Dict([(key, _space_of(part)) for key, part in state.items()])
    if isinstance(state, tuple) and len(set(map(np.shape, state))) > 1:
        return spaces.Tuple(map(_space_of, state))
    if (array := np.asarray(state)).dtype.kind not in "biuf":
        raise SpaceError(f"the state is a {type(state).__name__} that holds other things than numbers")
    if array.dtype == np.uint8:
        check_observation_space(spaces.Box(0, 255, array.shape, np.uint8), "the state")
    return unbounded(*array.shape, dtype=np.result_type(array, np.float32).type)


def with_seen_precision(spec: TaskSpec, observations: Observations, state: Any) -> TaskSpec:
    """In double precision too if an environment declares float32, and then gives values that are too large for it."""
    double = replace(spec, double_precision=True)
    values = [pack_observations(double, observations, {})[0]]
    values += [] if state is None else [flatten(spec.state_space, state, np.float64)]
    return double if any(map(are_large, values)) else spec
