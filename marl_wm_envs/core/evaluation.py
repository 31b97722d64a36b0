"""Plays a policy in any environment."""

import sys
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from pettingzoo import ParallelEnv

from marl_wm_envs.core.adapters import AnyEnv, as_parallel
from marl_wm_envs.core.env import Infos, SpecEnv, StepResult, layers
from marl_wm_envs.core.errors import ConfigError, DataError, SimulatorVersionWarning, check_counts
from marl_wm_envs.core.legality import check_legal
from marl_wm_envs.core.policy import Policy, episode_seeds, note_reward, reset_policy
from marl_wm_envs.core.progress import counted
from marl_wm_envs.core.spec import MAX_EPISODE_STEPS, TaskSpec
from marl_wm_envs.core.unshaped import unshaped


@dataclass(frozen=True)
class Evaluation:
    """The team's undiscounted return and the number of steps, one per episode."""

    returns: np.ndarray
    lengths: np.ndarray

    @property
    def mean(self) -> float:
        return float(self.returns.mean())

    @property
    def standard_error(self) -> float:
        return float(self.returns.std(ddof=1) / np.sqrt(len(self.returns))) if len(self.returns) > 1 else 0.0

    def __repr__(self) -> str:
        return (
            f"Evaluation({len(self.returns)} episodes: mean {self.mean:.4g}, standard error {self.standard_error:.2g})"
        )


def check_policy(policy: Any) -> None:
    if not callable(policy):
        raise ConfigError(f"a policy is a callable (observations, infos) -> actions, not {type(policy).__name__}")


def warn_of_another_version(env: ParallelEnv, policy: Policy) -> None:
    """A bundled agent's `spec` is that of its logs, which names their simulator's version. A stream has `specs`."""
    theirs, tasks = getattr(policy, "spec", None), getattr(env, "specs", [getattr(env, "task_spec", None)])
    if isinstance(theirs, TaskSpec) and (there := theirs.simulator_version):
        found = {t.simulator_version for t in tasks if isinstance(t, TaskSpec) and t.simulator == theirs.simulator}
        for here in found - {there, None}:
            message = f"this policy comes from {theirs.simulator} {there}, but plays in {here}: scores may not compare"
            warnings.warn(message, SimulatorVersionWarning, stacklevel=3)


def check_same_spaces(env: ParallelEnv, spec: TaskSpec) -> None:
    """After a reset, where one spec must hold for all episodes."""
    if getattr(env, "native", False) and env.task_spec.describe_shapes() != spec.describe_shapes():
        raise DataError(
            f"the stream has moved from {spec.name} to {env.task_spec.name}, which has other spaces: "
            "leave out native=True, or take one task at a time with set_task and no steps_per_task"
        )


def check_episode_ends(episode: int, step: int) -> None:
    if step >= MAX_EPISODE_STEPS:
        raise DataError(f"episode {episode} has not ended after {MAX_EPISODE_STEPS} steps: pass max_steps")


def live_agents(env: ParallelEnv, terminated: dict[str, Any], truncated: dict[str, Any]) -> list[str]:
    """Whose next step counts. Some environments leave those who have ended in `env.agents`."""
    return [agent for agent in env.agents if not (terminated.get(agent) or truncated.get(agent))]


def ask(policy: Policy, env: ParallelEnv, observations: dict[str, Any], infos: dict[str, Any]) -> dict[str, Any]:
    """The policy's actions, having shown it only the agents for which `env` wants one."""
    agents = [agent for agent in env.agents if agent in observations]
    return policy({agent: observations[agent] for agent in agents}, {agent: infos.get(agent, {}) for agent in agents})


def in_play(env: ParallelEnv, acting: list[str], infos: Infos) -> list[str]:
    """Without those whom a view keeps in the team after they have left. Their zeros would lower the team's mean."""
    present = [agent for agent in acting if (infos.get(agent) or {}).get("alive") is not False]
    kept = len(present) < len(acting) and any(hasattr(type(layer), "keeps_absent_agents") for layer in layers(env))
    return present if kept and present else acting


def raw_step(env: ParallelEnv, actions: dict[str, Any], where: str) -> StepResult:
    """A step with the task's own rewards."""
    result = unshaped(env.step, actions)
    if not isinstance(result, tuple | list) or len(result) != 5:
        raise DataError(f"{where}: step() must give observations, rewards, terminations, truncations and infos")
    for name, part in zip(("observations", "rewards", "terminations", "truncations", "infos"), result, strict=True):
        if type(part) is not dict and not isinstance(part, Mapping):
            raise DataError(f"{where}: the {name} must be a dict by agent, not {type(part).__name__}")
    return tuple(result)


def reward_of(agent: str, rewards: Mapping[str, Any], where: str, largest: float = sys.float_info.max) -> float:
    given = rewards.get(agent, 0.0)
    try:
        reward = float(given) if isinstance(given, float) else np.asarray(given, np.float64).item()
    except (ValueError, TypeError) as error:
        raise DataError(f"{where}: the reward of {agent} is not one number: {given!r}") from error
    if not abs(reward) <= largest:
        raise DataError(f"{where}: rewards hold NaN or an infinite value: that of {agent} is {given}")
    return reward


def evaluate(
    env: AnyEnv,
    policy: Policy,
    episodes: int = 32,
    seed: int | None = 0,
    *,
    max_steps: int | None = None,
    progress: bool = False,
) -> Evaluation:
    """Play `episodes` episodes. The team's reward at a step is the mean over the agents that acted.

    The rewards are the task's own, and shaping wrappers are left as they were. A bad action raises ActionError.
    """
    env = as_parallel(env)
    check_policy(policy)
    warn_of_another_version(env, policy)
    check_counts(episodes=episodes, max_steps=1 if max_steps is None else max_steps)
    seeds = episode_seeds(seed, episodes)
    returns, lengths = np.zeros(episodes), np.zeros(episodes, np.int64)
    for episode in counted(episodes, "Evaluating", progress):
        observations, infos = unshaped(env.reset, seed=seeds[episode][0])
        reset_policy(policy, seeds[episode][1])
        acting = list(env.agents)
        while acting and lengths[episode] != max_steps:
            if max_steps is None:
                check_episode_ends(episode, lengths[episode])
            actions, where = ask(policy, env, observations, infos), f"episode {episode}, step {lengths[episode]}"
            if not isinstance(env, SpecEnv):  # ours check for themselves
                check_legal(env, actions, acting, observations, infos, where)
            paid = in_play(env, acting, infos)
            observations, rewards, terminated, truncated, infos = raw_step(env, actions, where)
            note_reward(policy, reward := float(np.mean([reward_of(agent, rewards, where) for agent in paid])))
            returns[episode] += reward
            lengths[episode] += 1
            acting = live_agents(env, terminated, truncated)
    return Evaluation(returns, lengths)
