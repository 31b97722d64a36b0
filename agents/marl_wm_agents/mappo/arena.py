"""Any environment as a batch of episodes that restart by themselves."""

from collections.abc import Callable
from contextlib import ExitStack
from copy import deepcopy
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from pettingzoo import ParallelEnv

from marl_wm_envs.core.arrays import pack_observations, unpack_actions
from marl_wm_envs.core.describing import describe
from marl_wm_envs.core.errors import ConfigError, DataError
from marl_wm_envs.core.evaluation import check_parallel, check_same_spaces, live_agents
from marl_wm_envs.core.spaces import MASK_KEY, flatten
from marl_wm_envs.core.spec import TaskSpec
from marl_wm_envs.tasks.registry import make
from marl_wm_envs.world_model.model import WorldModel
from marl_wm_envs.world_model.vector_env import VectorWorldModelEnv

Playground: TypeAlias = str | ParallelEnv | Callable[[], ParallelEnv] | WorldModel | VectorWorldModelEnv


class Sight(NamedTuple):
    """All are [episodes, ...], as in a Dataset's frames."""

    observations: np.ndarray
    masks: np.ndarray
    states: np.ndarray
    alive: np.ndarray


class Turn(NamedTuple):
    """All are [episodes, ...]."""

    rewards: np.ndarray
    """The team's."""
    over: np.ndarray
    after: Sight
    """Before any restart. Nobody is alive if the task ended. After a time limit they are, so that values bootstrap."""


class Arena(Protocol):
    spec: TaskSpec
    now: Sight

    def step(self, actions: np.ndarray) -> Turn: ...

    def close(self) -> None: ...


def open_arena(env: Playground, episodes: int, seed: int) -> Arena:
    if isinstance(env, WorldModel):
        env = VectorWorldModelEnv(env, episodes, autoreset_mode="same-step")
    if isinstance(env, VectorWorldModelEnv):
        return Imagined(env, seed)
    if isinstance(env, str):
        return Copies([make(env) for _ in range(episodes)], seed)
    if callable(env):
        return Copies([env() for _ in range(episodes)], seed)
    check_parallel(env)
    return Copies([deepcopy(env) for _ in range(episodes)], seed)


class Copies:
    """ParallelEnvs, stepped one after another."""

    def __init__(self, envs: list[ParallelEnv], seed: int) -> None:
        check_parallel(envs[0])
        if len(set(map(id, envs))) < len(envs):
            raise ConfigError("the factory gave the same environment twice: it must make a new one on each call")
        self._envs, self._rng = envs, np.random.default_rng(seed)
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            envs[0].reset(seed=seed)
            self.spec, self._has_state, _ = describe(envs[0])
            self.now = _stacked([self._restart(env) for env in envs])
            on_failure.pop_all()

    def step(self, actions: np.ndarray) -> Turn:
        rewards, over, after, now = np.zeros(len(actions)), np.zeros(len(actions), bool), [], []
        for index, env in enumerate(self._envs):
            joint = unpack_actions(self.spec, actions[index], self.now.alive[index])
            observations, paid, terminated, truncated, infos = env.step(joint)
            rewards[index] = sum(paid.get(agent, 0.0) for agent in joint) / len(joint)
            live = live_agents(env, terminated, truncated)
            survivors = [agent for agent in joint if not terminated.get(agent)]
            after.append(self._see(env, observations, infos, live or survivors))
            over[index] = not live
            now.append(after[-1] if live else self._restart(env))
        self.now = _stacked(now)
        if not (np.isfinite(rewards).all() and np.isfinite(self.now.observations).all()):
            raise DataError(f"{self.spec.name} gave a reward or an observation that is NaN or infinite")
        return Turn(rewards, over, _stacked(after) if over.any() else self.now)

    def close(self) -> None:
        for env in self._envs:
            env.close()

    def _restart(self, env: ParallelEnv) -> Sight:
        observations, infos = env.reset(seed=int(self._rng.integers(2**31)))
        check_same_spaces(env, self.spec)
        return self._see(env, observations, infos, env.agents)

    def _see(self, env: ParallelEnv, observations: dict[str, Any], infos: dict[str, Any], alive: list[str]) -> Sight:
        packed, masks = pack_observations(self.spec, observations, infos)
        state = flatten(self.spec.state_space, env.state()) if self._has_state else self.spec.join(packed)
        return Sight(packed, masks, state, np.array([agent in alive for agent in self.spec.agents]))


class Imagined:
    """A world model, which steps all episodes at once."""

    def __init__(self, env: VectorWorldModelEnv, seed: int) -> None:
        self._env, self.spec = env, env.task_spec
        self.now = _sight(*env.reset(seed=seed))

    def step(self, actions: np.ndarray) -> Turn:
        observations, rewards, _, _, info = self._env.step(actions)
        if "final_info" not in info:
            raise ConfigError("MAPPO needs a VectorWorldModelEnv with autoreset_mode='same-step'")
        acted, self.now = self.now.alive, _sight(observations, info)
        team = (_array(rewards) * acted).sum(1) / acted.sum(1)
        return Turn(team, _array(info["episode_over"]), _sight(info["final_obs"], info["final_info"]))

    def close(self) -> None:
        pass


def _array(values: Any) -> np.ndarray:
    return values if isinstance(values, np.ndarray) else values.cpu().numpy()


def _sight(observations: Any, info: dict[str, Any]) -> Sight:
    return Sight(_array(observations), _array(info[MASK_KEY]) > 0, _array(info["state"]), _array(info["alive"]))


def _stacked(sights: list[Sight]) -> Sight:
    return Sight(*map(np.array, zip(*sights, strict=True)))
