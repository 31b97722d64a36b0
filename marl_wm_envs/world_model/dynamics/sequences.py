"""Logged steps as the sequences from which a `Dynamics` learns."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from marl_wm_envs.data.dataset import Dataset
from marl_wm_envs.data.wild import tame_steps
from marl_wm_envs.training.sequences import SequenceSampler
from marl_wm_envs.world_model.frames import FrameFormat


class Sequences(NamedTuple):
    """What `Dynamics.loss` learns from, in the task's own units. A sequence may start within an episode."""

    frames: Tensor
    """[batch, time + 1, frame_size]. An absent agent's columns are zeros."""
    alive: Tensor
    """[batch, time + 1, agents]. Agents are still alive after a time limit."""
    actions: Tensor
    """[batch, time, agents, width]: one-hot for a discrete agent, and zeros for an absent one."""
    rewards: Tensor
    """[batch, time, agents]"""
    truncated: Tensor
    """[batch, time, agents]: true for an agent that left before its team without having ended."""
    valid: Tensor
    """[batch, time]: false for padding."""
    next_logged: Tensor
    """[batch, time]: false for padding, and for a last step whose next frame the logs lack."""


class LoggedSequences:
    """Draws from the steps `rows` of the logs, which are sorted. No sequence crosses a gap between them."""

    def __init__(self, data: Dataset, rows: np.ndarray, format: FrameFormat, length: int) -> None:
        now, device = data.step_frames[rows], format.observation_columns.device
        starts = np.flatnonzero(np.diff(now, prepend=-2) != 1)
        ages = np.arange(len(rows)) - np.repeat(starts, np.diff(starts, append=len(rows)))
        self._sampler = SequenceSampler(torch.tensor(ages, device=device), length)
        used, places = np.unique([now, now + 1], return_inverse=True)
        arrays = {
            "frames": format.logged(data, used),
            "alive": data.alive[used],
            "now": places.reshape(2, -1)[0],
            "actions": data.actions[rows],
            "rewards": data.rewards[rows],
            "truncated": (data.truncated & ~data.terminated)[rows] & ~data.alive[now + 1],
            "next_logged": data.logged_frames[now + 1],
        }
        self._format, self._arrays = format, {name: torch.tensor(a, device=device) for name, a in arrays.items()}

    def sample(self, size: int) -> Sequences:
        (steps, valid), arrays = self._sampler.draw(size), self._arrays
        now = arrays["now"][steps]
        moments = torch.cat([now[:, :1], now + 1], 1)
        alive = arrays["alive"][moments]
        shown = self._format.shown(alive | torch.cat([alive[:, :1], alive[:, :-1]], 1))
        actions = self._format.encode_actions(arrays["actions"][steps], alive[:, :-1])
        outcomes = arrays["rewards"][steps], arrays["truncated"][steps], valid, valid & arrays["next_logged"][steps]
        return Sequences(arrays["frames"][moments] * shown, alive, actions, *outcomes)


def usable_steps(data: Dataset, history: int) -> np.ndarray:
    """[steps]: false for one that has a wild cell in it, or in the `history` frames that a model sees of it."""
    usable, ages = tame_steps(data), data.step_ages
    for _ in range(min(history - 1, ages.max())):
        usable = usable & (np.roll(usable, 1) | (ages == 0))
    return usable
