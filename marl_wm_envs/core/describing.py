"""The TaskSpec of any ParallelEnv."""

from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

from marl_wm_envs.core.arrays import pack_observations
from marl_wm_envs.core.env import Observations
from marl_wm_envs.core.errors import SpaceError
from marl_wm_envs.core.precision import are_large
from marl_wm_envs.core.spaces import MASK_KEY, check_action_space, check_observation_space, flatten, is_wide, unbounded
from marl_wm_envs.core.spec import MAX_EPISODE_STEPS, TaskSpec, joined_state_space


def is_supported(action_space: spaces.Space) -> bool:
    try:
        check_action_space(action_space, "")
    except SpaceError:
        return False
    return True


def describe(env: ParallelEnv, any_actions: bool = False) -> tuple[TaskSpec, bool, bool]:
    """The spec of a running `env`, whether it has a state, and whether the spec's horizon is its own.

    With `any_actions`, for a caller that never reads them, a Box stands in for each unsupported action space.
    """
    agents = list(env.possible_agents)
    observation_spaces = {agent: env.observation_space(agent) for agent in agents}
    action_spaces = {agent: env.action_space(agent) for agent in agents}
    for agent, space in observation_spaces.items():
        if any_actions and not is_supported(action_spaces[agent]):
            action_spaces[agent] = unbounded(1)
            if isinstance(space, spaces.Dict):  # its mask is as foreign as its actions
                space = observation_spaces[agent] = spaces.Dict([p for p in space.items() if p[0] != MASK_KEY])
        check_observation_space(space, f"the observation of {agent}")
        check_action_space(action_spaces[agent], f"the action of {agent}")
    try:
        state = env.state()
    except (NotImplementedError, AttributeError):
        state = None
    # Nothing is known of a foreign task's values, so it keeps the precision that it declares.
    wide = any(map(is_wide, [*observation_spaces.values(), *action_spaces.values()]))
    state_space: spaces.Space = joined_state_space(
        list(observation_spaces.values()), np.float64 if wide else np.float32
    )
    if state is not None:
        if hasattr(env, "state_space"):
            state_space = env.state_space
        else:
            state_space = unbounded(*np.shape(state), dtype=np.result_type(np.asarray(state), np.float32).type)
        check_observation_space(state_space, "the state")
        wide |= is_wide(state_space)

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
        return own, state is not None, own.horizon < MAX_EPISODE_STEPS
    return found, state is not None, False


def with_seen_precision(spec: TaskSpec, observations: Observations, state: Any) -> TaskSpec:
    """In double precision too if an environment declares float32, and then gives values that are too large for it."""
    double = replace(spec, double_precision=True)
    values = [pack_observations(double, observations, {})[0]]
    values += [] if state is None else [flatten(spec.state_space, state, np.float64)]
    return double if any(map(are_large, values)) else spec
