"""Other kinds of environment as a ParallelEnv, which is what the rest of the library plays."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from numbers import Integral
from typing import Any, TypeAlias

import gymnasium
import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv
from pettingzoo.utils import aec_to_parallel

from marl_wm_envs.core.env import Infos, Observations, StepResult, layers
from marl_wm_envs.core.errors import ActionError, ConfigError, DataError, ResetNeededError
from marl_wm_envs.core.spaces import CONTAINERS, MASK_KEY, parts
from marl_wm_envs.core.spec import MAX_EPISODE_STEPS, default_agents
from marl_wm_envs.core.unshaped import unshaped

AnyEnv: TypeAlias = ParallelEnv | AECEnv | gymnasium.Env
EVERYONE = "__all__"  # RLlib's key for a flag of the whole team
LIMIT_NAMES = ("max_cycles", "max_steps", "max_episode_steps", "_max_episode_steps")


def as_parallel(env: AnyEnv) -> ParallelEnv:
    """A ParallelEnv as it is, or a view of an AECEnv whose agents act at once, or of a Gymnasium environment.

    >>> as_parallel(gymnasium.make("CartPole-v1")).possible_agents
    ['agent_0']
    """
    if hasattr(env, "agent_iter"):
        metadata = getattr(env, "metadata", {})
        if not metadata.get("is_parallelizable"):
            raise ConfigError(
                f"{metadata.get('name', type(env).__name__)} is turn-based, and this library needs agents that act at "
                "the same time. If it changes only once all have acted, set metadata['is_parallelizable'] = True"
            )
        return aec_to_parallel(env)
    if isinstance(env, gymnasium.Env) and not hasattr(env, "possible_agents"):
        return FromGymnasium(env)
    if not hasattr(env, "possible_agents"):
        raise ConfigError(f"expected a PettingZoo ParallelEnv or AECEnv, or a Gymnasium Env, not {type(env).__name__}")
    return env


def made_parallel(make: Callable[[], AnyEnv]) -> ParallelEnv:
    return as_parallel(make())


def adapted(env: ParallelEnv) -> AnyEnv:
    """What `as_parallel` was given."""
    return env.env if isinstance(env, FromGymnasium) else getattr(env, "__dict__", {}).get("aec_env", env)


def declared_limit(env: Any) -> int | None:
    """The shortest time limit that a layer of `env` keeps under one of the usual names."""
    return limit_among([getattr(layer, "__dict__", {}) for layer in layers(env)])


def limit_among(settings: list[Mapping[str, Any]]) -> int | None:
    found = [own.get(name) for own in settings for name in LIMIT_NAMES]
    return min((int(n) for n in found if isinstance(n, Integral) and 0 < int(n) <= MAX_EPISODE_STEPS), default=None)


def paired_keys(seen: spaces.Space, taken: spaces.Space) -> list[Any]:
    """The keys or indices of two spaces that could have a part for each agent. Otherwise none."""
    if isinstance(seen, CONTAINERS) and isinstance(taken, CONTAINERS):
        keys = [key for key, _ in parts(taken)]
        if {key for key, _ in parts(seen)} == set(keys):
            return keys
    return []


def team_keys(env: gymnasium.Env) -> list[Any]:
    """Where its spaces keep each agent's part. None are found for one agent whose action has several parts."""
    if not (keys := paired_keys(env.observation_space, env.action_space)):
        return []
    for name in ("n_agents", "num_agents"):
        if isinstance(count := getattr(env.unwrapped, name, None), Integral):
            return keys if count == len(keys) else []
    unshaped(env.reset)
    reward: Any = unshaped(env.step, deepcopy(env.action_space).sample())[1]
    return keys if isinstance(reward, Mapping) or np.shape(reward)[:1] == (len(keys),) else []


class FromGymnasium(ParallelEnv):
    """One agent, or a team whose observations and actions are Tuples or Dicts with a part for each member."""

    def __init__(self, env: gymnasium.Env) -> None:
        self.env, keys = env, team_keys(env)
        names = keys if keys and isinstance(env.action_space, spaces.Dict) else default_agents(len(keys) or 1)
        self.possible_agents, self._keys = list(names), dict(zip(names, keys, strict=False))
        self.observation_spaces = self._split(env.observation_space)
        self.action_spaces = self._split(env.action_space)
        self.metadata = {**env.metadata, "name": env.spec.id if env.spec else type(env.unwrapped).__name__}
        self.render_mode = env.render_mode
        # Teams come from before Gymnasium told the two endings apart, and most still call their time limit an ending.
        self._limit = declared_limit(env) if keys else None
        self.agents: list[str] = []

    @property
    def unwrapped(self) -> ParallelEnv:
        """A world model that lies beneath, or else this."""
        inner = next((layer for layer in layers(self.env) if isinstance(layer, ParallelEnv)), None)
        return self if inner is None else inner.unwrapped

    def observation_space(self, agent: str) -> spaces.Space:
        return self.observation_spaces[agent]

    def action_space(self, agent: str) -> spaces.Space:
        return self.action_spaces[agent]

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Observations, Infos]:
        observations, info = self.env.reset(seed=seed, options=options)
        self.agents, self._steps, self._actions = list(self.possible_agents), 0, dict[str, Any]()
        self._shown = self._split(observations)
        return dict(self._shown), self._infos(observations, info)

    def step(self, actions: dict[str, Any]) -> StepResult:
        if not (acting := self.agents):
            raise ResetNeededError("no episode is running: call reset() before step()")
        if not isinstance(actions, Mapping):
            raise ActionError(
                f"this is now a ParallelEnv, which takes a dict with an action for each of {acting}: "
                "for a Gymnasium trainer, wrap it in marl_wm_envs.interop.SingleAgentView, or GymView for a team"
            )
        self._actions |= {agent: actions[agent] for agent in acting}
        joint: Any = self._actions[acting[0]]
        if self._keys:  # one that has left repeats its last action, for as long as the environment shows it
            by_name = isinstance(self.env.action_space, spaces.Dict)
            joint = {agent: self._actions[agent] for agent in self._shown} if by_name else (*self._actions.values(),)
        observations, reward, terminated, truncated, info = self.env.step(joint)
        self._steps, self._shown = self._steps + 1, self._split(observations)
        rewards = self._numbers("reward", reward, float)
        ended, cut = self._numbers("terminated", terminated, bool), self._numbers("truncated", truncated, bool)
        if self._steps == self._limit and not any(cut.values()):
            ended, cut = cut, ended
        seen = {agent: self._shown[agent] for agent in acting if agent in self._shown}
        infos, self.agents = self._infos(observations, info), [a for a in acting if not (ended[a] or cut[a])]
        return seen, rewards, ended, cut, infos

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()

    def _split(self, value: Any) -> dict[str, Any]:
        """By agent, from what is shaped as the environment's spaces."""
        if not self._keys:
            return {self.possible_agents[0]: value}
        shown = set(value) if isinstance(value, Mapping) else self._keys.values()
        return {agent: value[key] for agent, key in self._keys.items() if key in shown}

    def _numbers(self, name: str, given: Any, kind: type) -> dict[str, Any]:
        """For each agent that has acted, from one for each or one for all."""
        try:
            if isinstance(given, Mapping):
                everyone = kind is bool and bool(given.get(EVERYONE))
                return {agent: everyone or np.asarray(given[agent], kind).item() for agent in self.agents}
            values = np.broadcast_to(np.asarray(given, kind).ravel(), len(self.possible_agents)).tolist()
        except (ValueError, TypeError, KeyError) as error:
            raise DataError(f"{name} must be one value, or one for each of {self.agents}: {given!r}") from error
        return {agent: value for agent, value in zip(self.possible_agents, values, strict=True) if agent in self.agents}

    def _infos(self, observations: Any, info: Any) -> Infos:
        """Of the live agents. A team's may be shared, by name, or a list."""
        if not self._keys:
            return {self.possible_agents[0]: dict(info)}
        info = info if isinstance(info, Mapping) else dict(zip(self.possible_agents, info, strict=False))
        shared = {key: value for key, value in info.items() if key not in self._keys and key != MASK_KEY}
        infos = {a: shared | (dict(own) if isinstance(own := info.get(a), Mapping) else {}) for a in self.agents}
        holder = observations if isinstance(observations, Mapping) and MASK_KEY in observations else info
        masks = {} if holder.get(MASK_KEY) is None else self._split(holder[MASK_KEY])
        return {agent: own | ({MASK_KEY: masks[agent]} if agent in masks else {}) for agent, own in infos.items()}
