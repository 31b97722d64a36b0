"""The TaskSpec of any ParallelEnv."""

from dataclasses import replace

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

from marl_wm_envs.core.spaces import check_action_space, check_observation_space, is_wide, unbounded
from marl_wm_envs.core.spec import MAX_EPISODE_STEPS, TaskSpec, joined_state_space


def describe(env: ParallelEnv) -> tuple[TaskSpec, bool, bool]:
    """The spec of a running `env`, whether it has a state, and whether the spec's horizon is its own."""
    agents = list(env.possible_agents)
    observation_spaces = {agent: env.observation_space(agent) for agent in agents}
    action_spaces = {agent: env.action_space(agent) for agent in agents}
    for agent, space in observation_spaces.items():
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
        own = replace(own, observation_spaces=observation_spaces, action_spaces=action_spaces, state_space=state_space)
        return own, state is not None, own.horizon < MAX_EPISODE_STEPS
    return found, state is not None, False
