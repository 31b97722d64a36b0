"""Transitions on the device, and batches of them."""

from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from marl_wm_agents.networks.actions import ActionCodec
from marl_wm_agents.values import ValueScale
from marl_wm_envs.data.episodes import Episodes


class Frames(NamedTuple):
    """Moments of episodes."""

    states: Tensor
    """[batch, features]"""
    observations: Tensor
    """[batch, agents, features]"""
    masks: Tensor
    """[batch, agents, actions]"""
    alive: Tensor
    """[batch, agents]"""

    def take(self, rows: Tensor) -> "Frames":
        return Frames(*(part.index_select(0, rows) for part in self))


class Batch(NamedTuple):
    now: Frames
    actions: Tensor
    """[batch, agents, width], as codes."""
    rewards: Tensor
    """[batch]: the team's, in the critic's units."""
    after: Frames
    """Nobody is alive here if the task ended. After a time limit they are, so that a learner bootstraps."""

    def joined(self, other: "Batch") -> "Batch":
        now, after = (
            Frames(*map(torch.cat, zip(ours, theirs, strict=True)))
            for ours, theirs in ((self.now, other.now), (self.after, other.after))
        )
        return Batch(now, torch.cat([self.actions, other.actions]), torch.cat([self.rewards, other.rewards]), after)


def steps_with_outcome(data: Episodes) -> np.ndarray:
    """[steps]: false where the task went on but the next frame was not logged."""
    return data.logged_frames[data.step_frames + 1] | data.team_ended


class Replay:
    """Steps to draw batches from. `starts` [steps] is the row of `frames` at which each begins."""

    def __init__(self, frames: Frames, starts: Tensor, actions: Tensor, rewards: Tensor) -> None:
        self.frames, self.starts, self.actions, self.rewards = frames, starts, actions, rewards

    @classmethod
    def of(cls, data: Episodes, codes: ActionCodec, values: ValueScale | None = None) -> Self:
        """On the device of `codes`. For a critic with those `values`, only the steps whose outcome is known."""

        def placed(array: np.ndarray) -> Tensor:
            return torch.as_tensor(array, device=codes.box.device)

        frames = Frames(*map(placed, (data.states, data.observations, data.masks, data.alive)))
        steps = slice(None) if values is None else steps_with_outcome(data)
        rewards = (np.zeros(data.n_transitions) if values is None else values.rewards(data)[steps]).astype(np.float32)
        actions = codes.encode(data)[placed(np.arange(data.n_transitions)[steps])]
        return cls(frames, placed(data.step_frames[steps]), actions, placed(rewards))

    def emptied(self) -> "Replay":
        """One with no steps, on the same device."""
        return Replay(self.frames.take(self.starts[:0]), self.starts[:0], self.actions[:0], self.rewards[:0])

    def state_dict(self) -> dict[str, Tensor]:
        return self.frames._asdict() | {"starts": self.starts, "actions": self.actions, "rewards": self.rewards}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        placed = {name: tensor.to(self.starts.device) for name, tensor in state.items()}
        self.starts, self.actions, self.rewards = (placed.pop(name) for name in ("starts", "actions", "rewards"))
        self.frames = Frames(**placed)

    def sample(self, size: int) -> Batch:
        return self.take(torch.randint(len(self.starts), (size,), device=self.starts.device))

    def take(self, steps: Tensor) -> Batch:
        rows = self.starts[steps]
        return Batch(self.frames.take(rows), self.actions[steps], self.rewards[steps], self.frames.take(rows + 1))
