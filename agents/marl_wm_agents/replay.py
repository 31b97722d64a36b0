"""The logs on the device, and batches of single steps or of sequences from them."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from marl_wm_agents.batch import Batch, Frames
from marl_wm_agents.networks.actions import ActionCodec
from marl_wm_agents.networks.values import ValueScale
from marl_wm_envs.data.episodes import Episodes
from marl_wm_envs.training.sequences import SequenceSampler


def steps_with_outcome(data: Episodes) -> np.ndarray:
    """[steps]: false where the task went on but the next frame was not logged."""
    return data.logged_frames[data.step_frames + 1] | data.team_ended


class Steps(NamedTuple):
    """Episodes on the device. All but `frames` are [steps, ...]."""

    frames: Frames
    starts: Tensor  # the frame from which each step starts
    ages: Tensor  # the steps before it in its episode
    actions: Tensor
    rewards: Tensor


class Replay:
    """Draws batches from logs, on the device of `actions`. Every step is equally likely to be drawn.

    Args:
        data: The logs.
        actions: Encodes their actions.
        returns: Scales their rewards, for the discount `gamma`. Only steps with a known outcome are then drawn.
            Without it, all steps are drawn, and their rewards are zero.
        history: Earlier observations that come with each step. An episode's first one stands for all before it.
    """

    def __init__(
        self, data: Episodes, actions: ActionCodec, returns: ValueScale | None, gamma: float, history: int = 0
    ) -> None:
        self.codec, self.returns, self.gamma, self.history = actions, returns, gamma, history
        self.device = actions.box.device
        self.steps = self.load(data)
        bounds = (0.0, 0.0) if returns is None else returns.bounds(data.team_rewards, data.team_ended, gamma)
        self.value_bounds = torch.tensor(bounds, device=self.device)
        """[2]: the lowest and the highest value that the rewards can add up to."""
        self._samplers: dict[int, SequenceSampler] = {}

    def load(self, data: Episodes) -> Steps:
        """Other episodes of the task, scaled like the logs."""

        def placed(array: np.ndarray) -> Tensor:
            return torch.as_tensor(array, device=self.device)

        steps, rewards = np.arange(data.n_transitions), np.zeros(data.n_transitions)
        if self.returns is not None:
            steps, rewards = steps[steps_with_outcome(data)], self.returns.rewards(data, self.gamma)
        frames = Frames(*map(placed, (data.states, data.observations, data.masks, data.alive)))
        ages, actions = data.step_ages[steps], self.codec.encode(data)[placed(steps)]
        return Steps(frames, placed(data.step_frames[steps]), placed(ages), actions, placed(rewards[steps]).float())

    def advance(self, update: int) -> None:
        """Called before each update, with its index. The logs never change."""

    def sample(self, size: int, length: int | None = None) -> Batch:
        """`size` single steps, or as many sequences of at most `length` steps. No sequence crosses an episode's end."""
        return self.take(self.steps, *self.draw(size, length))

    def targets(self, batch: Batch, later: Tensor) -> Tensor:
        """The rewards plus the discounted next values `later`: the team's [...], or each agent's [..., agents].

        Those are held within `value_bounds`, or errors that an actor seeks out would feed on themselves.
        """
        rewards, continues = batch.rewards, batch.continues
        if later.ndim > rewards.ndim:
            rewards, continues = rewards[..., None], continues[..., None]
        return rewards + self.gamma * continues * later.clamp(*self.value_bounds)

    def draw(self, size: int, length: int | None) -> tuple[Tensor, Tensor]:
        """The indices of steps, and which of them are valid. Both are [size] or [size, time]."""
        if length is None:
            indices = torch.randint(len(self.steps.starts), (size,), device=self.device)
            return indices, torch.ones_like(indices, dtype=torch.bool)
        return self.sequences(length).draw(size)

    def sequences(self, length: int) -> SequenceSampler:
        if length not in self._samplers:
            self._samplers[length] = SequenceSampler(self.steps.ages, length)
        return self._samplers[length]

    def take(self, steps: Steps, indices: Tensor, valid: Tensor, logged: bool = True) -> Batch:
        rows, earlier = steps.starts[indices], None
        if self.history:
            lags = torch.arange(1, self.history + 1, device=self.device).minimum(steps.ages[indices][..., None])
            earlier = steps.frames.observations[rows[..., None] - lags]
        now, after = (Frames(*(_rows(part, at) for part in steps.frames)) for at in (rows, rows + 1))
        actions, rewards = steps.actions[indices], steps.rewards[indices]
        return Batch(now, actions, rewards, after, valid, torch.full_like(valid, logged), earlier)


def _rows(table: Tensor, rows: Tensor) -> Tensor:
    """Several times faster than `table[rows]` on a CPU."""
    return table.index_select(0, rows.flatten()).unflatten(0, rows.shape)
