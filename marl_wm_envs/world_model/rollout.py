"""Plays a policy in the model, many episodes at once."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from marl_wm_envs.core.arrays import check_actions, pack_actions, unpack_observations
from marl_wm_envs.core.errors import ActionError
from marl_wm_envs.core.evaluation import check_policy
from marl_wm_envs.core.memory import check_memory
from marl_wm_envs.core.policy import (
    BatchPolicy,
    Memory,
    Policy,
    RandomPolicy,
    episode_seeds,
    reset_policy,
)
from marl_wm_envs.core.spec import TaskSpec
from marl_wm_envs.data.dataset import Dataset
from marl_wm_envs.data.episodes import PER_FRAME, PER_STEP
from marl_wm_envs.world_model.frames import ModelState
from marl_wm_envs.world_model.imagination import Imagination, Step


@dataclass(frozen=True, eq=False, repr=False)
class Rollout:
    """Imagined trajectories. Past the end of one, its arrays hold zeros."""

    spec: TaskSpec
    states: np.ndarray
    """[samples, steps + 1, features]"""
    observations: np.ndarray
    """[samples, steps + 1, agents, features]"""
    masks: np.ndarray
    """[samples, steps + 1, agents, actions]"""
    alive: np.ndarray
    """[samples, steps + 1, agents]"""
    actions: np.ndarray
    """[samples, steps, agents, ...]"""
    rewards: np.ndarray
    """[samples, steps, agents]"""
    terminated: np.ndarray
    """[samples, steps, agents]"""
    truncated: np.ndarray
    """[samples, steps, agents]"""
    uncertainty: np.ndarray
    """[samples, steps]"""
    lengths: np.ndarray
    """[samples]: the steps that each took."""

    @property
    def returns(self) -> np.ndarray:
        """[samples]: the team's undiscounted return."""
        return (self.rewards.sum(2, dtype=float) / np.maximum(self.alive[:, :-1].sum(2), 1)).sum(1)

    @property
    def taken(self) -> np.ndarray:
        """[samples, steps]: false past the end."""
        return np.arange(self.uncertainty.shape[1]) < self.lengths[:, None]

    def to_dataset(self) -> Dataset:
        frames = np.arange(self.states.shape[1]) <= self.lengths[:, None]
        arrays = {name: getattr(self, name)[frames] for name in PER_FRAME}
        arrays |= {name: getattr(self, name)[self.taken] for name in PER_STEP}
        count = len(self.lengths)
        return Dataset(
            self.spec, lengths=self.lengths, has_final=np.ones(count, bool), blocks=np.arange(count), **arrays
        )

    def __repr__(self) -> str:
        return (
            f"Rollout({len(self.lengths)} samples, mean return {self.returns.mean():.3f}, "
            f"mean uncertainty {self.uncertainty[self.taken].mean():.3f})"
        )


Advance = Callable[[ModelState, torch.Tensor, np.ndarray, int], Step]
"""Takes a step, given the states, the actions, which samples these are, and how many steps they have taken."""
Entries = defaultdict[str, list[tuple[np.ndarray, int, np.ndarray]]]
"""For each array of a Rollout, (samples, step, their values)."""


def rollout_bytes(imagination: Imagination, samples: int, horizon: int | None) -> int:
    """The least that `play` takes: the Rollout, and once more each frame that is sure to be played."""
    played = 1 if imagination.dynamics.terminates else int(horizon or imagination.horizon)
    return int(samples) * (2 + int(horizon or played) + played) * imagination.spec.frame_bytes


def play(
    imagination: Imagination,
    starts: ModelState,
    policy: Policy | None,
    horizon: int | None,
    seed: int | None,
    memory: Memory = None,
    advance: Advance | None = None,
) -> Rollout:
    """One episode from each of `starts`. A BatchPolicy begins with `memory`; any other with a `reset` plays in turn."""
    policy = RandomPolicy(imagination.spec) if policy is None else policy
    check_policy(policy)
    count = len(starts.steps)
    groups = _groups(policy, count)
    advance = advance or (lambda state, actions, *_: imagination.step(state, actions, timed=horizon is None))
    entries: Entries = defaultdict(list)
    for samples, (_, policy_seed) in zip(groups, episode_seeds(seed, len(groups)), strict=True):
        reset_policy(policy, policy_seed)
        state = starts.take(slice(samples[0], samples[-1] + 1))
        _play_together(imagination, advance, state, samples, policy, memory, horizon, entries)

    lengths = np.zeros(count, np.int64)
    for samples, step, _ in entries["actions"]:
        lengths[samples] = step + 1
    arrays = {}
    for name, rows in entries.items():
        steps, example = (horizon or lengths.max()) + (name in PER_FRAME), rows[0][2]
        arrays[name] = np.zeros((count, steps, *example.shape[1:]), example.dtype)
        for samples, step, values in rows:
            arrays[name][samples, step] = values
    return Rollout(imagination.spec, lengths=lengths, **arrays)


def actions_along(
    policy: Policy, data: Dataset, observations: np.ndarray, masks: np.ndarray, alive: np.ndarray, seed: int
) -> np.ndarray:
    """[frames, agents, ...]: what `policy` would do at each frame of the episodes of `data`, if they showed these."""
    actions, first = np.zeros((len(alive), *data.spec.action_shape), data.spec.action_dtype), data.first_frames
    groups, shown = _groups(policy, data.n_episodes), data.logged_frames & (alive | data.alive).any(1)
    alive = np.where(alive.any(1, keepdims=True), alive, data.alive)
    for episodes, (_, policy_seed) in zip(groups, episode_seeds(seed, len(groups)), strict=True):
        reset_policy(policy, policy_seed)
        memory = None
        for age in range(data.lengths[episodes].max() + 1):
            going = (data.lengths[episodes] >= age) & shown[np.minimum(first[episodes] + age, len(shown) - 1)]
            episodes, memory = episodes[going], None if memory is None else memory[going]
            if len(at := first[episodes] + age):
                seen = {"observations": observations[at], "masks": masks[at], "alive": alive[at]}
                actions[at], memory = _act(data.spec, policy, seen, memory, np.zeros(len(at)), episodes, age)
    return actions


def _groups(policy: Policy, count: int) -> np.ndarray:
    """[groups, episodes] that are played together. A policy that keeps its own state plays one at a time."""
    return np.arange(count).reshape(count if hasattr(policy, "reset") and not hasattr(policy, "act_batch") else 1, -1)


def _play_together(
    imagination: Imagination,
    advance: Advance,
    state: ModelState,
    samples: np.ndarray,
    policy: Policy,
    memory: Memory,
    horizon: int | None,
    entries: Entries,
) -> None:
    format, step, count = imagination.format, 0, len(samples)

    def note(step: int, **tensors: torch.Tensor) -> dict[str, np.ndarray]:
        arrays = {name: tensor.cpu().numpy() for name, tensor in tensors.items()}
        for name, array in arrays.items():
            entries[name].append((samples, step, array))
        return arrays

    def note_frame() -> dict[str, np.ndarray]:
        frames = state.frame
        views = {"observations": format.observations(frames), "masks": format.masks(frames)}
        return note(step, states=format.states(frames), alive=state.alive, **views)

    seen, uncertainty = note_frame(), np.zeros(len(samples))
    going = np.ones(len(samples), bool)
    while len(samples):
        seen = {name: array[going] for name, array in seen.items()}
        chosen, memory = _act(imagination.spec, policy, seen, memory, uncertainty, samples, step)
        actions = torch.from_numpy(chosen)
        result = advance(state, actions.to(imagination.device), samples, step)
        result = result._replace(cut=result.cut | (step + 1 == horizon))
        flags = {"terminated": result.terminated, "truncated": result.truncated}
        noted = note(step, actions=actions, rewards=result.rewards, uncertainty=result.uncertainty, **flags)
        state, step = result.state, step + 1
        check_memory(2 * len(samples) * step * imagination.spec.frame_bytes, "a rollout", samples=count, steps=step)
        seen, going = note_frame(), ~result.over.cpu().numpy()
        memory = None if memory is None else memory[going]
        state, samples, uncertainty = state.take(~result.over), samples[going], noted["uncertainty"][going]


def _act(
    spec: TaskSpec,
    policy: Policy,
    seen: dict[str, np.ndarray],
    memory: Memory,
    uncertainty: np.ndarray,
    samples: np.ndarray,
    step: int,
) -> tuple[np.ndarray, Memory]:
    """The policy's checked actions [batch, agents, ...], zero for absent agents, and its memory."""
    observations, masks, alive = seen["observations"], seen["masks"], seen["alive"]

    def where(row: int) -> str:
        return f"episode {samples[row]}, step {step}"

    if hasattr(policy, "act_batch"):
        if isinstance(policy, BatchPolicy):
            actions, memory = policy.act_with_memory(observations, masks, memory)
        else:
            actions = policy.act_batch(observations, masks)
        actions = np.asarray(actions)
        if actions.shape != (expected := (len(samples), *spec.action_shape)):
            raise ActionError(f"{where(0)}: act_batch gave actions of shape {actions.shape}, not {expected}")
        check_actions(spec, actions, alive, masks, where)
        return np.where(alive if actions.ndim == 2 else alive[..., None], actions, 0).astype(spec.action_dtype), memory
    chosen = []
    for row in range(len(samples)):
        views, infos = unpack_observations(spec, observations[row], masks[row], alive[row])
        infos = {agent: info | {"uncertainty": float(uncertainty[row])} for agent, info in infos.items()}
        if isinstance(given := policy(views, infos), dict) and spec.table is not None:
            given = spec.encode_actions(given)  # it may answer in the table's own values
        chosen.append(pack_actions(spec, given, alive[row], masks[row], where(row)))
    return np.stack(chosen), None
