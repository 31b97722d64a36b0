"""A moment of an episode as one vector, and batches of such moments."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from marl_wm_envs.core.spaces import flat_bounds
from marl_wm_envs.core.spec import TaskSpec
from marl_wm_envs.data.episodes import Episodes
from marl_wm_envs.nn.actions import ActionEncoder


class Situation(NamedTuple):
    """All that the model knows before a step."""

    frames: Tensor
    """[batch, history, columns], the present first. An episode's first frame stands in for those before it."""
    past_actions: Tensor
    """[batch, history - 1, agents, width], encoded, the latest first."""
    alive: Tensor
    """[batch, agents]"""
    steps: Tensor
    """[batch]: steps taken in the episode."""

    def take(self, rows: Tensor | slice) -> "Situation":
        return Situation(*(part[rows] for part in self))

    def to(self, device: torch.device) -> "Situation":
        return Situation(*(part.to(device) for part in self))

    def replaced(self, rows: Tensor, other: "Situation") -> "Situation":
        """With `other` wherever `rows` [batch] is true."""
        pairs = zip(self, other, strict=True)
        return Situation(*(torch.where(rows.view(-1, *[1] * (old.ndim - 1)), new, old) for old, new in pairs))

    def advanced(self, actions: Tensor, frame: Tensor, alive: Tensor) -> "Situation":
        """After the encoded `actions` [batch, agents, width] led to `frame` [batch, columns]."""
        frames = torch.cat([frame[:, None], self.frames], 1)[:, :-1]
        return Situation(frames, torch.cat([actions[:, None], self.past_actions], 1)[:, :-1], alive, self.steps + 1)


class FrameFormat(nn.Module):
    """A frame is [state, observations joined, masks joined]. A state that is the observations stands once."""

    observation_columns: Tensor
    mask_columns: Tensor

    def __init__(self, spec: TaskSpec) -> None:
        super().__init__()
        self.spec = spec
        self.encode_actions = ActionEncoder(spec)
        first = 0 if spec.state_is_observations else spec.state_size
        self.observation_offsets = (first + np.cumsum([0, *spec.observation_sizes])).tolist()
        self.mask_offsets = (self.observation_offsets[-1] + np.cumsum([0, *spec.action_counts])).tolist()
        self.size = self.mask_offsets[-1]
        self.owners, self._places = np.full(self.size, -1), list[np.ndarray]()
        for name, offsets in (("observation_columns", self.observation_offsets), ("mask_columns", self.mask_offsets)):
            columns = np.full((spec.n_agents, max(np.diff(offsets))), self.size)  # padding reads an appended zero
            for agent, (start, end) in enumerate(pairwise(offsets)):
                columns[agent, : end - start], self.owners[start:end] = range(start, end), agent
            self._places.append(columns)
            self.register_buffer(name, torch.from_numpy(columns), persistent=False)

    def bounds(self) -> np.ndarray:
        """[2, columns]: what the spaces allow."""
        masks = np.stack([np.zeros_like(self.spec.full_masks), self.spec.full_masks])
        return self.pack(flat_bounds(self.spec.state_space, self.spec.dtype), self.spec.observation_bounds, masks)

    def pack(self, states: np.ndarray, observations: np.ndarray, masks: np.ndarray) -> np.ndarray:
        """[rows, ...] arrays to frames [rows, columns]."""
        parts = [self.spec.join(observations), masks[:, self.spec.full_masks]]
        return np.concatenate(parts if self.spec.state_is_observations else [states, *parts], 1, dtype=self.spec.dtype)

    def unpack(self, frame: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`observations` and `masks` of one frame [columns], for which NumPy is several times faster."""
        padded = np.zeros(self.size + 1, self.spec.dtype)
        padded[:-1] = frame
        observations, masks = padded.take(self._places[0]), padded.take(self._places[1]) > 0.5
        if not all(map(any, masks.tolist())):
            masks = np.where(masks.any(-1, keepdims=True), masks, self.spec.full_masks)
        return observations, masks

    def states(self, frames: Tensor) -> Tensor:
        """[..., columns] to [..., features]."""
        return frames[..., : self.spec.state_size].clone()

    def observations(self, frames: Tensor) -> Tensor:
        """[..., columns] to [..., agents, features]."""
        return nn.functional.pad(frames, (0, 1))[..., self.observation_columns]

    def masks(self, frames: Tensor) -> Tensor:
        """[..., columns] to [..., agents, actions]. An agent that is left with no legal action may take any."""
        masks = nn.functional.pad(frames, (0, 1))[..., self.mask_columns] > 0.5
        return masks | (~masks.any(-1, keepdim=True) & (self.mask_columns < self.size))

    def situations(self, data: Episodes, rows: np.ndarray, history: int) -> Situation:
        """What the model would have known before the steps `rows` [batch] of the logs, on the CPU."""
        first_steps = data.first_steps
        episodes = np.searchsorted(first_steps, rows, "right") - 1
        steps = rows - first_steps[episodes]
        earlier = rows[:, None] - np.minimum(np.arange(history), steps[:, None])
        at = earlier + episodes[:, None]
        flat = at.ravel()
        frames = self.pack(data.states[flat], data.observations[flat], data.masks[flat]).reshape(*at.shape, self.size)
        acted = data.alive[at[:, 1:]] & (np.arange(1, history) <= steps[:, None])[..., None]
        past = ActionEncoder(self.spec)(torch.from_numpy(data.actions[earlier[:, 1:]]), torch.from_numpy(acted))
        return Situation(
            torch.from_numpy(frames), past, torch.from_numpy(data.alive[at[:, 0]]), torch.from_numpy(steps)
        )
