"""Any environment as a batch of episodes that restart by themselves."""

from collections.abc import Callable
from contextlib import ExitStack
from copy import deepcopy
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
import torch
from pettingzoo import ParallelEnv

from marl_wm_agents.online.wrappers import resume_shaped_episode, resume_stores, shapers_of, shaping_state
from marl_wm_envs.core.adapters import AnyEnv, adapted, as_parallel, made_parallel
from marl_wm_envs.core.arrays import check_actions, pack_observations, unpack_actions
from marl_wm_envs.core.describing import describe, with_seen_precision
from marl_wm_envs.core.env import stream_in
from marl_wm_envs.core.errors import ActionError, ConfigError, DataError
from marl_wm_envs.core.evaluation import check_same_spaces, live_agents
from marl_wm_envs.core.memory import many
from marl_wm_envs.core.spaces import MASK_KEY, flatten
from marl_wm_envs.core.spec import TaskSpec
from marl_wm_envs.core.state import HeldState
from marl_wm_envs.shaping.rule import raw_and_bonus, team_raw_reward
from marl_wm_envs.tasks.registry import make
from marl_wm_envs.training.state import State
from marl_wm_envs.world_model.model import WorldModel
from marl_wm_envs.world_model.vector_env import VectorWorldModelEnv, episodes_of, resume_episodes

EnvSource: TypeAlias = str | AnyEnv | Callable[[], AnyEnv] | WorldModel | VectorWorldModelEnv


class FrameArrays(NamedTuple):
    """All are [episodes, ...], as in a Dataset's frames."""

    observations: np.ndarray
    masks: np.ndarray
    states: np.ndarray
    alive: np.ndarray


class BatchStep(NamedTuple):
    """All are [episodes, ...]."""

    rewards: np.ndarray
    """The team's."""
    over: np.ndarray
    after: FrameArrays
    """Before any restart. Nobody is alive if the task ended. After a time limit they are, so that values bootstrap."""
    raw_rewards: np.ndarray
    """The team's, without any shaping."""


class EnvBatch(Protocol):
    spec: TaskSpec
    now: FrameArrays

    def step(self, actions: np.ndarray) -> BatchStep: ...

    def close(self) -> None: ...

    def state_dict(self) -> State: ...

    def load_state_dict(self, state: State) -> None: ...


def open_batch(env: EnvSource, episodes: int, seed: int, gamma: float) -> EnvBatch:
    def copies(make_one: Callable[[], ParallelEnv]) -> list[ParallelEnv]:
        return many(make_one, "MAPPO's copies of the environment", "episodes", episodes)

    if isinstance(env, WorldModel):
        env = VectorWorldModelEnv(env, episodes, autoreset_mode="same-step")
    if isinstance(env, VectorWorldModelEnv):
        return ModelEnvBatch(env, seed)
    if isinstance(env, str):
        return ParallelEnvBatch(copies(partial(make, env)), seed, gamma)
    make_one = partial(made_parallel, env) if callable(env) else partial(deepcopy, as_parallel(env))
    return ParallelEnvBatch(copies(make_one), seed, gamma, make_one)


class ParallelEnvBatch:
    """ParallelEnvs, stepped one after another. `make` gives a further one, unless their name says all about them."""

    def __init__(
        self, envs: list[ParallelEnv], seed: int, gamma: float, make: Callable[[], ParallelEnv] | None = None
    ) -> None:
        if len({id(adapted(env)) for env in envs}) < len(envs):
            raise ConfigError("the factory gave the same environment twice: it must make a new one on each call")
        self.envs, self.make, self._rng = envs, make, np.random.default_rng(seed)
        self._gamma, self._states = gamma, list(map(HeldState, envs))
        self._streams = list(map(stream_in, envs))
        self._positions: list[State | None] = [None] * len(envs)  # of the streams, before each running episode
        self._seeds = [0] * len(envs)
        self._taken: list[list[np.ndarray]] = [[] for _ in envs]  # the actions of each running episode
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            observations = envs[0].reset(seed=seed)[0]
            spec, self._has_state, _ = describe(envs[0])
            self.spec = with_seen_precision(spec, observations, envs[0].state() if self._has_state else None)
            self.now = _stacked([self._restart(index) for index in range(len(envs))])
            on_failure.pop_all()

    def step(self, actions: np.ndarray) -> BatchStep:
        rewards, over, after, now = np.zeros((2, len(actions))), np.zeros(len(actions), bool), [], []
        for index, joint in enumerate(actions):
            before = FrameArrays(*(part[index] for part in self.now))
            rewards[:, index], over[index], frame = self._advance(index, joint, before)
            after.append(frame)
            now.append(self._restart(index) if over[index] else frame)
        self.now = _stacked(now)
        result = BatchStep(rewards[0], over, _stacked(after) if over.any() else self.now, rewards[1])
        if not all(np.isfinite(part).all() for part in (rewards, self.now.observations, self.now.states)):
            raise DataError(f"{self.spec.name} gave a reward, an observation or a state that is NaN or infinite")
        return result

    def close(self) -> None:
        for env in self.envs:
            env.close()

    def state_dict(self) -> State:
        """An environment can be stored only by pickling it, so this keeps what replays each running episode."""
        actions: np.ndarray = np.array([joint for taken in self._taken for joint in taken], self.spec.action_dtype)
        episodes = {"seeds": self._seeds, "lengths": list(map(len, self._taken)), "actions": torch.from_numpy(actions)}
        return (
            episodes | {"rng": self._rng.bit_generator.state, "positions": self._positions} | shaping_state(self.envs)
        )

    def load_state_dict(self, state: State) -> None:
        now, actions = [], iter(state["actions"].numpy())
        for index, (seed, length) in enumerate(zip(state["seeds"], state["lengths"], strict=True)):
            if (stream := self._streams[index]) is not None and stream.training:
                stream.load_state_dict(state["positions"][index])
            frame, over = self._restart(index, seed), False
            resume_shaped_episode(self.envs[index], state, index)
            for joint in islice(actions, length):
                # An environment that a seed does not fix may go another way, and then plays on from there.
                if not over and self._allows(frame, joint):
                    _, over, frame = self._advance(index, joint, frame)
            now.append(self._restart(index) if over else frame)
        self.now, self._rng.bit_generator.state = _stacked(now), state["rng"]
        resume_stores(self.envs, state)

    def _allows(self, frame: FrameArrays, joint: np.ndarray) -> bool:
        try:
            check_actions(self.spec, joint[None], frame.alive[None], frame.masks[None], str)
        except ActionError:
            return False
        return True

    def _advance(
        self, index: int, actions: np.ndarray, before: FrameArrays
    ) -> tuple[tuple[float, float], bool, FrameArrays]:
        """The team's reward with shaping and without, whether the episode is over, and what follows."""
        env, joint = self.envs[index], unpack_actions(self.spec, actions, before.alive)
        self._taken[index].append(actions)
        observations, paid, terminated, truncated, infos = env.step(joint)
        live = live_agents(env, terminated, truncated)
        survivors = [agent for agent in joint if not terminated.get(agent)]
        reward = sum(paid.get(agent, 0.0) for agent in joint) / len(joint)
        bonuses = {a: raw_and_bonus(0, infos.get(a, {}))[1] for a in joint if infos.get(a, {}).get("dummy") is not True}
        if len(set(bonuses.values())) > 1:  # one that leaves gives its potential back, but the team's goes on
            staying = max(bonuses, key=lambda agent: (agent in live, agent in survivors))
            reward += bonuses[staying] - sum(bonuses.values()) / len(bonuses)
        frame = self._observe(index, observations, infos, live or survivors)
        if not self._has_state and (unseen := frame.alive & [a not in observations for a in self.spec.agents]).any():
            # The critic bootstraps from this, so zeros must not stand in for a last observation that was withheld.
            frame = frame._replace(
                states=self.spec.join(np.where(unseen[:, None], before.observations, frame.observations))
            )
        return (reward, team_raw_reward(list(joint), paid, infos)), not live, frame

    def _restart(self, index: int, seed: int | None = None) -> FrameArrays:
        env, self._taken[index] = self.envs[index], []
        if (stream := self._streams[index]) is not None:
            self._positions[index] = stream.state_dict()
        self._seeds[index] = int(self._rng.integers(2**31)) if seed is None else seed
        observations, infos = env.reset(seed=self._seeds[index])
        check_same_spaces(env, self.spec)
        for shaper in shapers_of(env):  # with any discount but the learner's, a bonus changes which policy is best
            shaper.gamma = self._gamma
        return self._observe(index, observations, infos, env.agents)

    def _observe(
        self, index: int, observations: dict[str, Any], infos: dict[str, Any], alive: list[str]
    ) -> FrameArrays:
        packed, masks = pack_observations(self.spec, observations, infos)
        spec = self.spec
        state = flatten(spec.state_space, self._states[index](), spec.dtype) if self._has_state else spec.join(packed)
        return FrameArrays(packed, masks, state, np.array([agent in alive for agent in self.spec.agents]))


class ModelEnvBatch:
    """A world model, which steps all episodes at once."""

    def __init__(self, env: VectorWorldModelEnv, seed: int) -> None:
        self.env, self.spec = env, env.task_spec
        self.now = _frame(*env.reset(seed=seed))

    def step(self, actions: np.ndarray) -> BatchStep:
        observations, rewards, _, truncated, info = self.env.step(actions)
        if "final_info" not in info:
            raise ConfigError("MAPPO needs a VectorWorldModelEnv with autoreset_mode='same-step'")
        acted, self.now = self.now.alive, _frame(observations, info)
        team, over = (_array(rewards) * acted).sum(1, dtype=float) / acted.sum(1), _array(info["episode_over"])
        after = _frame(info["final_obs"], info["final_info"])
        # One that is truncated as the others terminate has left, but would have gone on.
        return BatchStep(team, over, after._replace(alive=after.alive | (_array(truncated) & over[:, None])), team)

    def close(self) -> None:
        pass

    def state_dict(self) -> State:
        return episodes_of(self.env)

    def load_state_dict(self, state: State) -> None:
        self.now = _frame(*resume_episodes(self.env, state))


def _array(values: Any) -> np.ndarray:
    return values if isinstance(values, np.ndarray) else values.cpu().numpy()


def _frame(observations: Any, info: dict[str, Any]) -> FrameArrays:
    return FrameArrays(_array(observations), _array(info[MASK_KEY]) > 0, _array(info["state"]), _array(info["alive"]))


def _stacked(frames: list[FrameArrays]) -> FrameArrays:
    return FrameArrays(*map(np.array, zip(*frames, strict=True)))
