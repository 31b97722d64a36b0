"""Any environment as a batch of episodes that restart by themselves."""

from collections.abc import Callable
from contextlib import ExitStack
from copy import deepcopy
from itertools import islice
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
import torch
from pettingzoo import ParallelEnv

from marl_wm_envs.core.arrays import check_actions, pack_observations, unpack_actions
from marl_wm_envs.core.describing import describe
from marl_wm_envs.core.errors import ActionError, ConfigError, DataError
from marl_wm_envs.core.evaluation import check_parallel, check_same_spaces, live_agents
from marl_wm_envs.core.spaces import MASK_KEY, flatten
from marl_wm_envs.core.spec import TaskSpec
from marl_wm_envs.runs.parts import State
from marl_wm_envs.tasks.registry import make
from marl_wm_envs.world_model.model import WorldModel
from marl_wm_envs.world_model.vector_env import VectorWorldModelEnv, episodes_of, resume_episodes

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

    def state_dict(self) -> State: ...

    def load_state_dict(self, state: State) -> None: ...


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
        self._seeds = [0] * len(envs)
        self._taken: list[list[np.ndarray]] = [[] for _ in envs]  # the actions of each running episode
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            envs[0].reset(seed=seed)
            self.spec, self._has_state, _ = describe(envs[0])
            self.now = _stacked([self._restart(index) for index in range(len(envs))])
            on_failure.pop_all()

    def step(self, actions: np.ndarray) -> Turn:
        rewards, over, after, now = np.zeros(len(actions)), np.zeros(len(actions), bool), [], []
        for index, joint in enumerate(actions):
            rewards[index], over[index], sight = self._advance(index, joint, self.now.alive[index])
            after.append(sight)
            now.append(self._restart(index) if over[index] else sight)
        self.now = _stacked(now)
        if not (np.isfinite(rewards).all() and np.isfinite(self.now.observations).all()):
            raise DataError(f"{self.spec.name} gave a reward or an observation that is NaN or infinite")
        return Turn(rewards, over, _stacked(after) if over.any() else self.now)

    def close(self) -> None:
        for env in self._envs:
            env.close()

    def state_dict(self) -> State:
        """An environment can be stored only by pickling it, so this keeps what replays each running episode."""
        actions: np.ndarray = np.array([joint for taken in self._taken for joint in taken], self.spec.action_dtype)
        episodes = {"seeds": self._seeds, "lengths": list(map(len, self._taken)), "actions": torch.from_numpy(actions)}
        return episodes | {"rng": self._rng.bit_generator.state}

    def load_state_dict(self, state: State) -> None:
        now, actions = [], iter(state["actions"].numpy())
        for index, (seed, length) in enumerate(zip(state["seeds"], state["lengths"], strict=True)):
            sight, over = self._restart(index, seed), False
            for joint in islice(actions, length):
                # An environment that a seed does not fix may go another way, and then plays on from there.
                if not over and self._allows(sight, joint):
                    _, over, sight = self._advance(index, joint, sight.alive)
            now.append(self._restart(index) if over else sight)
        self.now, self._rng.bit_generator.state = _stacked(now), state["rng"]

    def _allows(self, sight: Sight, joint: np.ndarray) -> bool:
        try:
            check_actions(self.spec, joint[None], sight.alive[None], sight.masks[None], str)
        except ActionError:
            return False
        return True

    def _advance(self, index: int, actions: np.ndarray, alive: np.ndarray) -> tuple[float, bool, Sight]:
        """The team's reward, whether the episode is over, and what follows."""
        env, joint = self._envs[index], unpack_actions(self.spec, actions, alive)
        self._taken[index].append(actions)
        observations, paid, terminated, truncated, infos = env.step(joint)
        live = live_agents(env, terminated, truncated)
        survivors = [agent for agent in joint if not terminated.get(agent)]
        reward = sum(paid.get(agent, 0.0) for agent in joint) / len(joint)
        return reward, not live, self._see(env, observations, infos, live or survivors)

    def _restart(self, index: int, seed: int | None = None) -> Sight:
        env, self._taken[index] = self._envs[index], []
        self._seeds[index] = int(self._rng.integers(2**31)) if seed is None else seed
        observations, infos = env.reset(seed=self._seeds[index])
        check_same_spaces(env, self.spec)
        return self._see(env, observations, infos, env.agents)

    def _see(self, env: ParallelEnv, observations: dict[str, Any], infos: dict[str, Any], alive: list[str]) -> Sight:
        packed, masks = pack_observations(self.spec, observations, infos)
        state = flatten(self.spec.state_space, env.state()) if self._has_state else self.spec.join(packed)
        return Sight(packed, masks, state, np.array([agent in alive for agent in self.spec.agents]))


class Imagined:
    """A world model, which steps all episodes at once."""

    def __init__(self, env: VectorWorldModelEnv, seed: int) -> None:
        self._env, self.spec, self.model = env, env.task_spec, env.model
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

    def state_dict(self) -> State:
        return episodes_of(self._env)

    def load_state_dict(self, state: State) -> None:
        self.now = _sight(*resume_episodes(self._env, state))


def _array(values: Any) -> np.ndarray:
    return values if isinstance(values, np.ndarray) else values.cpu().numpy()


def _sight(observations: Any, info: dict[str, Any]) -> Sight:
    return Sight(_array(observations), _array(info[MASK_KEY]) > 0, _array(info["state"]), _array(info["alive"]))


def _stacked(sights: list[Sight]) -> Sight:
    return Sight(*map(np.array, zip(*sights, strict=True)))
