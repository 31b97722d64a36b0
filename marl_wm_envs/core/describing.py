"""The TaskSpec of any ParallelEnv."""

from dataclasses import replace

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

from marl_wm_envs.core.spaces import check_observation_space, unbounded
from marl_wm_envs.core.spec import MAX_EPISODE_STEPS, TaskSpec, joined_state_space


def describe(env: ParallelEnv) -> tuple[TaskSpec, bool, bool]:
    """The spec of a running `env`, whether it has a state, and whether the spec's horizon is its own."""
    agents = list(env.possible_agents)
    observation_spaces = {agent: env.observation_space(agent) for agent in agents}
    action_spaces = {agent: env.action_space(agent) for agent in agents}
    for agent, space in observation_spaces.items():
        check_observation_space(space, f"the observation of {agent}")
    try:
        state = env.state()
    except (NotImplementedError, AttributeError):
        state = None
    state_space: spaces.Space = joined_state_space(list(observation_spaces.values()))
    if state is not None:
        state_space = env.state_space if hasattr(env, "state_space") else unbounded(*np.shape(state))

    name = str(getattr(env, "metadata", {}).get("name", type(env).__name__))
    found = TaskSpec(agents, observation_spaces, action_spaces, state_space, horizon=1, name=name)
    own = getattr(env, "task_spec", None)
    # A wrapper passes task_spec through even when it has changed the spaces.
    if isinstance(own, TaskSpec) and own.describe_shapes() == found.describe_shapes() and own.agents == found.agents:
        own = replace(own, observation_spaces=observation_spaces, action_spaces=action_spaces, state_space=state_space)
        return own, state is not None, own.horizon < MAX_EPISODE_STEPS
    return found, state is not None, False
