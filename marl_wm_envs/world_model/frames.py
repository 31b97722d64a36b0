"""A moment of an episode as one vector, and batches of such moments."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from marl_wm_envs.core.spaces import flat_bounds
from marl_wm_envs.core.spec import TaskSpec
from marl_wm_envs.data.dataset import Dataset
from marl_wm_envs.nn.actions import ActionEncoder


class ModelState(NamedTuple):
    """All that a model knows before a step."""

    frame: Tensor
    """[batch, frame_size]"""
    alive: Tensor
    """[batch, agents]"""
    steps: Tensor
    """[batch]: steps taken in the episode."""
    memory: Tensor
    """[batch, ...]: the model's own, from its `initial` and its `step`."""
    strayed: Tensor
    """[batch]: how far outside the logs the episode has lately been, in their standard deviations."""

    @classmethod
    def of(cls, frame: Tensor, alive: Tensor, steps: Tensor, memory: Tensor) -> "ModelState":
        """One that has not left the logs."""
        return cls(frame, alive, steps, memory, torch.zeros_like(steps, dtype=torch.float32))

    def take(self, rows: Tensor | slice) -> "ModelState":
        return ModelState(*(part[rows] for part in self))

    def to(self, device: torch.device) -> "ModelState":
        return ModelState(*(part.to(device) for part in self))

    def replaced(self, rows: Tensor, other: "ModelState") -> "ModelState":
        """With `other` wherever `rows` [batch] is true."""
        pairs = zip(self, other, strict=True)
        return ModelState(*(torch.where(rows.view(-1, *[1] * (old.ndim - 1)), new, old) for old, new in pairs))


class FrameFormat(nn.Module):
    """A frame is [state, observations joined, masks joined]. A state that is the observations stands once."""

    observation_columns: Tensor
    mask_columns: Tensor
    column_owners: Tensor
    limits: Tensor

    def __init__(self, spec: TaskSpec) -> None:
        super().__init__()
        self.spec = spec
        self.encode_actions = ActionEncoder(spec)
        first = 0 if spec.state_is_observations else spec.state_size
        self.observation_offsets = (first + np.cumsum([0, *spec.observation_sizes])).tolist()
        self.mask_offsets = (self.observation_offsets[-1] + np.cumsum([0, *spec.action_counts])).tolist()
        self.size = self.mask_offsets[-1]
        places = spec.table.joined_places() if spec.table else ()
        self._categories = [(place.start, place.stop) for column, place in places if column.kind == "text"]
        self.owners, self._places = np.full(self.size, -1), list[np.ndarray]()
        for name, offsets in (("observation_columns", self.observation_offsets), ("mask_columns", self.mask_offsets)):
            columns = np.full((spec.n_agents, max(np.diff(offsets))), self.size)  # padding reads an appended zero
            for agent, (start, end) in enumerate(pairwise(offsets)):
                columns[agent, : end - start], self.owners[start:end] = range(start, end), agent
            self._places.append(columns)
            self.register_buffer(name, torch.from_numpy(columns), persistent=False)
        self.register_buffer("column_owners", torch.from_numpy(self.owners % (spec.n_agents + 1)), persistent=False)
        self.register_buffer("limits", torch.from_numpy(self.bounds()), persistent=False)

    def shown(self, agents: Tensor) -> Tensor:
        """[..., columns]: false for the observations and masks of all but `agents` [..., agents]."""
        return nn.functional.pad(agents, (0, 1), value=True).index_select(-1, self.column_owners)

    def within_spaces(self, frames: Tensor) -> Tensor:
        """[..., columns]"""
        frames = frames.clamp(*self.limits)
        for start, stop in self._categories:  # a text has exactly one
            places = torch.arange(stop - start, device=frames.device)
            frames[..., start:stop] = (frames[..., start:stop].argmax(-1, True) == places).to(frames.dtype)
        return frames

    def bounds(self) -> np.ndarray:
        """[2, columns]: what the spaces allow."""
        masks = np.stack([np.zeros_like(self.spec.full_masks), self.spec.full_masks])
        return self.pack(flat_bounds(self.spec.state_space, self.spec.dtype), self.spec.observation_bounds, masks)

    def pack(self, states: np.ndarray, observations: np.ndarray, masks: np.ndarray) -> np.ndarray:
        """[rows, ...] arrays to frames [rows, columns]."""
        parts = [self.spec.join(observations), masks[:, self.spec.full_masks]]
        return np.concatenate(parts if self.spec.state_is_observations else [states, *parts], 1, dtype=self.spec.dtype)

    def logged(self, data: Dataset, frames: np.ndarray) -> np.ndarray:
        """Those `frames` [rows] of the logs, as [rows, columns]."""
        return self.pack(data.states[frames], data.observations[frames], data.masks[frames])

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
