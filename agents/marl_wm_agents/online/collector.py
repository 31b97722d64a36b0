"""Plays one round in a batch of environments."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from marl_wm_agents.networks.actions import ActionCodec
from marl_wm_agents.networks.distribution import ActionDistribution
from marl_wm_agents.online.environments import EnvBatch, FrameArrays
from marl_wm_envs.core.policy import BatchPolicy, Memory, NoisyPolicy
from marl_wm_envs.training.state import Attributes, State


class RolloutBuffer(NamedTuple):
    """All but `memory` are [episodes, steps, ...]. A state is joined with who is alive, and actions are encoded."""

    observations: Tensor
    masks: Tensor
    alive: Tensor
    states: Tensor
    actions: Tensor
    log_probs: Tensor
    teacher_actions: Tensor
    rewards: Tensor
    over: Tensor
    next_states: Tensor
    continues: Tensor
    memory: Tensor | None
    """The actors' before the first step."""


class RolloutCollector:
    """Episodes go on from one round to the next."""

    def __init__(self, envs: EnvBatch, codec: ActionCodec, teacher: BatchPolicy | None, seed: int) -> None:
        self.envs, self.codec, self.teacher = envs, codec, teacher
        self.rng, self.running_returns = np.random.default_rng([seed, 1]), np.zeros(len(envs.now.alive))
        self.memory: Tensor | None = None
        self.teacher_memory: Tensor | None = None
        self.mean_return: float | None = None
        """Raw, of the episodes that finished in the last round."""
        self.teacher_rngs: list[np.random.Generator] = []
        if teacher is not None:
            teacher.reset(int(self.rng.integers(2**32)))
        while teacher is not None:  # a noisy policy draws from its own generator, and from that of the one within
            self.teacher_rngs.append(teacher.rng)
            teacher = teacher.base if isinstance(teacher, NoisyPolicy) else None
        self._state = Attributes(self, "envs", "rng", "running_returns", "memory", "teacher_memory", "teacher_rngs")

    @torch.no_grad()
    def collect(self, actors: Callable[..., tuple[ActionDistribution, Tensor | None]], steps: int) -> RolloutBuffer:
        spec, device, rows, returns = self.envs.spec, self.codec.box.device, [], []
        first_memory = self.memory = None if self.memory is None else self.memory.to(device)
        box = self.codec.box.cpu().numpy()
        for _ in range(steps):
            now = self.envs.now
            policy, memory = actors(
                *(torch.tensor(a, device=device) for a in (now.observations, now.masks)), self.memory
            )
            drawn = policy.choose(self.rng)
            one_hot = drawn.argmax(-1)[..., None] == np.arange(drawn.shape[-1])
            actions = np.where(box.any(-1, keepdims=True), drawn * box, one_hot).astype(np.float32)
            taught = actions if self.teacher is None else self._ask(self.teacher, now)
            rewards, over, after, raw_rewards = self.envs.step(self.codec.decode(spec, drawn))
            outcome = rewards, over, _with_alive(after), after.alive.any(1)
            rows.append((now.observations, now.masks, now.alive, _with_alive(now), actions, taught, *outcome))
            self.memory, self.teacher_memory = (_cleared(kept, over) for kept in (memory, self.teacher_memory))
            self.running_returns += raw_rewards
            returns += self.running_returns[over].tolist()
            self.running_returns[over] = 0
        self.mean_return = float(np.mean(returns)) if returns else None
        observations, masks, alive, states, taken, *rest = (
            torch.from_numpy(np.stack(column, 1)).to(device) for column in zip(*rows, strict=True)
        )
        log_probs = actors(observations, masks, first_memory, rest[2])[0].log_prob(taken)
        return RolloutBuffer._make([observations, masks, alive, states, taken, log_probs, *rest, first_memory])

    def state_dict(self) -> State:
        return self._state.state_dict()

    def load_state_dict(self, state: State) -> None:
        self._state.load_state_dict(state)

    def _ask(self, teacher: BatchPolicy, now: FrameArrays) -> np.ndarray:
        memory: Memory = None if self.teacher_memory is None else self.teacher_memory.numpy()
        actions, memory = teacher.act_with_memory(now.observations, now.masks, memory)
        self.teacher_memory = None if memory is None else torch.tensor(memory)
        return self.codec.encode_rows(self.envs.spec, actions, now.alive).cpu().numpy()


def _cleared(memory: Tensor | None, over: np.ndarray) -> Tensor | None:
    return None if memory is None else memory.index_fill(0, torch.tensor(over.nonzero()[0], device=memory.device), 0)


def _with_alive(frame: FrameArrays) -> np.ndarray:
    return np.concatenate([frame.states, frame.alive], 1)
