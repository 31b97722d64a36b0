"""Records play in any ParallelEnv."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

from marl_wm_envs.core.arrays import pack_actions, pack_observations
from marl_wm_envs.core.errors import DataError, check_counts
from marl_wm_envs.core.evaluation import ask, check_episode_ends, check_parallel
from marl_wm_envs.core.layout import Layout
from marl_wm_envs.core.policy import Policy, RandomPolicy, episode_seeds, reset_policy
from marl_wm_envs.core.progress import counted
from marl_wm_envs.core.spaces import check_observation_space, flatten, unbounded
from marl_wm_envs.core.spec import TaskSpec, joined_state_space
from marl_wm_envs.data.dataset import Dataset

Log = defaultdict[str, list[Any]]


def record(
    env: ParallelEnv,
    policy: Policy | None = None,
    episodes: int = 100,
    seed: int | None = 0,
    *,
    layout: Layout | None = None,
    max_steps: int | None = None,
    progress: bool = False,
) -> Dataset:
    """Play `policy`, or legal random actions, and keep everything. `max_steps` truncates episodes.

    >>> from marl_wm_envs import make
    >>> record(make("cn/2"), episodes=3).n_transitions
    75
    """
    check_parallel(env)
    check_counts(episodes=episodes, max_steps=1 if max_steps is None else max_steps)
    seeds = episode_seeds(seed, episodes)
    env.reset(seed=seeds[0][0])
    spec, has_state, knows_horizon = _describe(env)
    spec = replace(spec, layout=layout or spec.layout)
    policy = RandomPolicy(spec) if policy is None else policy

    parts: Log = defaultdict(list)
    for episode in counted(episodes, "Recording", progress):
        for name, rows in _play(env, policy, spec, has_state, episode, seeds[episode], max_steps).items():
            parts[name].append(np.array(rows))
    arrays = {name: np.concatenate(rows) for name, rows in parts.items()}

    longest = int(arrays["lengths"].max())
    spec = replace(
        spec,
        horizon=min(spec.horizon, max_steps or spec.horizon) if knows_horizon else longest,
        state_is_observations=np.array_equal(arrays["states"], spec.join(arrays["observations"])),
    )
    return Dataset(spec, has_final=np.ones(episodes, bool), blocks=np.arange(episodes), **arrays)


def _describe(env: ParallelEnv) -> tuple[TaskSpec, bool, bool]:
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
        return replace(own, observation_spaces=observation_spaces, action_spaces=action_spaces), state is not None, True
    return found, state is not None, False


def _play(
    env: ParallelEnv,
    policy: Policy,
    spec: TaskSpec,
    has_state: bool,
    episode: int,
    seeds: list[int],
    max_steps: int | None,
) -> Log:
    log: Log = defaultdict(list)

    def log_frame(alive: np.ndarray) -> None:
        try:
            packed, masks = pack_observations(spec, observations, infos)
            state = flatten(spec.state_space, env.state()) if has_state else spec.join(packed)
            if blind := [agent for agent in env.agents if agent not in observations]:
                raise DataError(f"the live agents {blind} have no observation")
        except ValueError as error:
            raise DataError(f"episode {episode}, step {len(log['states'])}: {error}") from error
        for name, value in (("observations", packed), ("masks", masks), ("states", state), ("alive", alive)):
            log[name].append(value)

    observations, infos = env.reset(seed=seeds[0])
    reset_policy(policy, seeds[1])
    if not env.agents:
        raise DataError(f"episode {episode}: no agent is alive after reset()")
    log_frame(np.array([agent in env.agents for agent in spec.agents]))
    over, step = False, 0
    while not over:
        if max_steps is None:
            check_episode_ends(episode, step)
        acting, actions = log["alive"][-1], ask(policy, env, observations, infos)
        log["actions"].append(pack_actions(spec, actions, acting, log["masks"][-1], f"episode {episode}, step {step}"))
        observations, *outcomes, infos = env.step(actions)
        rewards, terminated, truncated = (
            np.array([np.asarray(outcome.get(agent, 0), np.float64).item() for agent in spec.agents])
            for outcome in outcomes
        )
        terminated, truncated, step = acting & (terminated != 0), acting & (truncated != 0), step + 1
        alive = np.array([agent in env.agents for agent in spec.agents]) & ~terminated & ~truncated
        if over := not alive.any() or step == max_steps:
            alive = acting & ~terminated
            truncated |= alive
        log["rewards"].append(np.where(acting, rewards, 0))
        log["terminated"].append(terminated)
        log["truncated"].append(truncated)
        log_frame(alive)
    log["lengths"].append(step)
    return log
