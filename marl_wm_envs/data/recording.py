"""Records play in any ParallelEnv."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np
from pettingzoo import ParallelEnv

from marl_wm_envs.core.arrays import pack_actions, pack_observations
from marl_wm_envs.core.describing import describe
from marl_wm_envs.core.errors import DataError, check_counts
from marl_wm_envs.core.evaluation import (
    ask,
    check_episode_ends,
    check_parallel,
    check_policy,
    check_same_spaces,
    live_agents,
    warn_of_another_version,
)
from marl_wm_envs.core.layout import Layout
from marl_wm_envs.core.policy import Policy, RandomPolicy, episode_seeds, reset_policy
from marl_wm_envs.core.progress import counted
from marl_wm_envs.core.spaces import flatten
from marl_wm_envs.core.spec import TaskSpec, check_horizon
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
    check_counts(episodes=episodes)
    check_horizon(max_steps=max_steps)
    seeds = episode_seeds(seed, episodes)
    env.reset(seed=seeds[0][0])
    spec, has_state, knows_horizon = describe(env)
    spec = replace(spec, layout=layout or spec.layout)
    policy = RandomPolicy(spec) if policy is None else policy
    check_policy(policy)
    warn_of_another_version(env, policy)

    parts: Log = defaultdict(list)
    for episode in counted(episodes, "Recording", progress):
        for name, rows in _play(env, policy, spec, has_state, episode, seeds[episode], max_steps).items():
            parts[name].append(np.array(rows))
    arrays = {name: np.concatenate(rows) for name, rows in parts.items()}

    limit = min(spec.horizon, max_steps or spec.horizon) if knows_horizon else 1
    if max_steps and not knows_horizon and not arrays["truncated"].any():
        limit = max_steps  # the logs show no limit of the environment's own
    spec = replace(
        spec,
        horizon=max(limit, int(arrays["lengths"].max())),
        state_is_observations=np.array_equal(arrays["states"], spec.join(arrays["observations"])),
    )
    return Dataset(spec, metadata=dict(getattr(policy, "provenance", {})), blocks=np.arange(episodes), **arrays)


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

    def log_frame(present: list[str]) -> None:
        try:
            packed, masks = pack_observations(spec, observations, infos)
            state = _state_of(env, spec) if has_state else spec.join(packed)
            if blind := [agent for agent in live if agent not in observations]:
                raise DataError(f"the live agents {blind} have no observation")
        except DataError as error:
            raise DataError(f"episode {episode}, step {step}: {error}") from error
        for name, value in (("observations", packed), ("masks", masks), ("states", state), ("alive", among(present))):
            log[name].append(value)

    def among(agents: list[str]) -> np.ndarray:
        return np.array([agent in agents for agent in spec.agents])

    observations, infos = env.reset(seed=seeds[0])
    check_same_spaces(env, spec)
    reset_policy(policy, seeds[1])
    live, step = list(env.agents), 0
    if not live:
        raise DataError(f"episode {episode}: no agent is alive after reset()")
    log_frame(live)
    while live:
        if max_steps is None:
            check_episode_ends(episode, step)
        acting, where = live, f"episode {episode}, step {step}"
        actions = ask(policy, env, observations, infos)
        log["actions"].append(pack_actions(spec, actions, log["alive"][-1], log["masks"][-1], where))
        observations, rewards, terminated, truncated, infos = env.step(actions)
        step += 1
        live = [] if step == max_steps else live_agents(env, terminated, truncated)
        survivors = [agent for agent in acting if not terminated.get(agent)]
        log["rewards"].append([_reward_of(agent, rewards, where) if agent in acting else 0.0 for agent in spec.agents])
        log["terminated"].append(among(acting) & ~among(survivors))
        log["truncated"].append(among([agent for agent in survivors if truncated.get(agent) or not live]))
        log_frame(live or survivors)
    log["lengths"].append(step)
    log["has_final"].append(any(agent in observations for agent in acting))
    return log


def _state_of(env: ParallelEnv, spec: TaskSpec) -> np.ndarray:
    state = env.state()
    try:
        return flatten(spec.state_space, state)
    except (ValueError, TypeError, KeyError, IndexError) as error:
        raise DataError(f"the state does not fit its space {spec.state_space}: {error}") from error


def _reward_of(agent: str, rewards: dict[str, Any], where: str) -> float:
    try:
        return np.asarray(rewards.get(agent, 0), np.float64).item()
    except (ValueError, TypeError) as error:
        raise DataError(f"{where}: the reward of {agent} is not one number: {rewards[agent]!r}") from error
