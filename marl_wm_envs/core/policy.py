"""The policy protocol, and policies that act on whole batches."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

import numpy as np

from marl_wm_envs.core.arrays import pack_observations, unpack_actions
from marl_wm_envs.core.errors import check_counts, check_range
from marl_wm_envs.core.memory import check_memory
from marl_wm_envs.core.spec import TaskSpec

Policy = Callable[[dict[str, Any], dict[str, Any]], dict[str, Any]]
"""(observations, infos) -> actions over the live agents. `reset(seed)`, if it exists, is called before an episode."""
EPISODE_BYTES = 144  # of its pair of seeds alone


def reset_policy(policy: Policy, seed: int) -> None:
    if hasattr(policy, "reset"):
        policy.reset(seed)


def episode_seeds(seed: int | None, episodes: int) -> list[list[int]]:
    """An (environment, policy) pair of seeds per episode. Runs with different seeds share no episodes."""
    if seed is not None:
        check_counts(0, seed=seed)
    check_memory(EPISODE_BYTES * int(episodes), "playing", episodes=episodes)
    return np.random.SeedSequence(seed).generate_state(2 * episodes).reshape(-1, 2).tolist()


def remembered(observations: np.ndarray, earlier: np.ndarray | None, memory: int) -> np.ndarray:
    """The `earlier` [batch, memory, agents, features] of the next step, for a policy that has a `memory`.

    >>> remembered(np.array([[[3]]]), remembered(np.array([[[1]]]), None, 2), 2).ravel().tolist()
    [3, 1]
    """
    now = observations[:, None]
    return now.repeat(memory, 1) if earlier is None else np.concatenate([now, earlier], 1)[:, :memory]


def recalled(earlier: np.ndarray | None) -> tuple[np.ndarray, ...]:
    """The further arguments of `act_batch`, which one with no memory does not take."""
    return () if earlier is None else (earlier,)


class BatchPolicy(ABC):
    """A policy that acts on arrays, and through them on PettingZoo's dicts. `act_batch` remembers nothing.

    One with a `memory` takes that many `earlier` observations as a third argument, in an episode or a rollout.
    """

    provenance: Mapping[str, Any] = MappingProxyType({})
    """What `record` notes in a dataset's metadata."""

    memory = 0
    _earlier: np.ndarray | None = None

    def __init__(self, spec: TaskSpec) -> None:
        self.spec = spec
        self.rng = np.random.default_rng()

    def reset(self, seed: int | None = None) -> None:
        self.rng, self._earlier = np.random.default_rng(seed), None

    @abstractmethod
    def act_batch(self, observations: np.ndarray, masks: np.ndarray) -> np.ndarray:
        """Observations [batch, agents, features] and masks [batch, agents, actions] to actions [batch, agents, ...]."""

    def __call__(self, observations: dict[str, Any], infos: dict[str, Any] | None = None) -> dict[str, Any]:
        packed, masks = pack_observations(self.spec, observations, infos or {})
        actions = self.act_batch(packed[None], masks[None], *recalled(self._earlier))[0]
        if self.memory:
            self._earlier = remembered(packed[None], self._earlier, self.memory)
        return unpack_actions(self.spec, actions, [agent in observations for agent in self.spec.agents])


class RandomPolicy(BatchPolicy):
    """Uniform over legal actions; standard normal along an unbounded axis."""

    provenance: Mapping[str, Any] = MappingProxyType({"behaviour": "random"})

    def act_batch(self, observations: np.ndarray, masks: np.ndarray) -> np.ndarray:
        spec, (low, high) = self.spec, self.spec.action_bounds
        shape, bounded = (len(observations), *low.shape), np.isfinite(low) & np.isfinite(high)
        uniform = self.rng.uniform(np.where(bounded, low, 0), np.where(bounded, high, 0), shape)
        actions = np.where(bounded, uniform, np.clip(self.rng.normal(size=shape), low, high))
        if any(spec.action_counts):
            chosen = (self.rng.random(masks.shape) * masks).argmax(-1) + low[:, 0]
            actions[..., 0] = np.where(spec.action_counts, chosen, actions[..., 0])
        return actions.reshape(-1, *spec.action_shape).astype(spec.action_dtype)


class NoisyPolicy(RandomPolicy):
    """Each agent, on its own at each step, acts at random with probability `noise` and follows `base` otherwise."""

    def __init__(self, base: BatchPolicy, noise: float) -> None:
        check_range(0, 1, noise=noise)
        super().__init__(base.spec)
        self.base, self.noise, self.memory = base, noise, base.memory
        self.provenance = {**base.provenance, "noise": float(noise)}

    def reset(self, seed: int | None = None) -> None:
        super().reset(seed)
        self.base.reset(int(self.rng.integers(2**32)))

    def act_batch(self, observations: np.ndarray, masks: np.ndarray, earlier: np.ndarray | None = None) -> np.ndarray:
        actions = super().act_batch(observations, masks)
        follows = self.rng.random(actions.shape[:2]) >= self.noise
        if follows.any():
            actions[follows] = self.base.act_batch(observations, masks, *recalled(earlier))[follows]
        return actions
