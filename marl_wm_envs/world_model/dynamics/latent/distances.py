"""Distances between things, as inputs for a network."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from marl_wm_envs.nn.tables import Tables

# Things mostly interact when they are close, so that is where a distance is resolved finely.
KNOT_QUANTILES = (0, 0.005, 0.012, 0.022, 0.035, 0.055, 0.085, 0.13, 0.2, 0.32, 0.5, 0.72, 0.95)
MOST_AXES = 3
NARROWEST_RAMP = 1e-3  # of the mean distance


class Axis(NamedTuple):
    """A weighted sum of a frame's columns, less `origin`."""

    terms: tuple[tuple[int, float], ...]
    origin: float = 0.0

    def __call__(self, frames: np.ndarray) -> np.ndarray:
        """[rows, columns] to [rows]."""
        return np.sum([weight * frames[:, column] for column, weight in self.terms], 0) - self.origin

    def scaled(self, factor: float) -> "Axis":
        return Axis(tuple((column, factor * weight) for column, weight in self.terms), factor * self.origin)


Offset = tuple[Axis, ...]
"""A vector from one thing to another."""
Distance = tuple[Offset, ...]
"""The length of the shortest of some offsets."""


def lengths_of(distance: Distance, frames: np.ndarray) -> np.ndarray:
    """[rows], from `frames` [rows, columns]."""
    return np.sqrt(np.min([np.sum([axis(frames) ** 2 for axis in offset], 0) for offset in distance], 0))


class Distances(Tables):
    """Each distance as ramps that fall from 1 to 0 between two of its knots, from which any curve can be summed."""

    projection: Tensor  # [inputs, offsets * axes]
    shift: Tensor  # [offsets * axes]
    members: Tensor  # [distances, most offsets]
    ends: Tensor  # [distances, ramps]: where each reaches 0
    slopes: Tensor  # [distances, ramps]
    lowest: Tensor  # [ramps]. The last goes on falling, so that going ever further away is never free.
    directed: Tensor  # whether each distance is one offset, whose ramps are also multiplied by its direction

    @classmethod
    def fit(
        cls, distances: Sequence[Distance], inputs: Tensor, frames_of: Callable[[Tensor], np.ndarray], directed: bool
    ) -> Self:
        """`frames_of` is the linear map to frames [rows, columns] from such `inputs` [rows, inputs] as the logs'."""
        size, frames = inputs.shape[1], frames_of(inputs)
        basis = frames_of(nn.functional.pad(torch.eye(size), (0, 0, 0, 1))) if distances else frames
        axes = max((len(offset) for distance in distances for offset in distance), default=1)
        maps, members, knots = list[np.ndarray](), [], []
        for distance in distances:
            unit = (lengths := lengths_of(distance, frames)).mean() or 1.0
            members.append(np.resize(len(maps) + np.arange(len(distance)), max(map(len, distances))))
            maps += [
                np.pad([a(basis) / unit for a in offset], ((0, axes - len(offset)), (0, 0))) for offset in distance
            ]
            knots.append(np.quantile(lengths / unit, KNOT_QUANTILES))
        joined, table = np.reshape(maps, (-1, size + 1)).T, np.reshape(knots, (-1, len(KNOT_QUANTILES)))
        return cls(
            projection=joined[:-1] - joined[-1],
            shift=joined[-1],
            members=np.array(members, int),
            ends=table[:, 1:],
            slopes=1 / np.diff(table).clip(NARROWEST_RAMP),
            lowest=[0.0] * (len(KNOT_QUANTILES) - 2) + [0.0 if directed else -np.inf],
            directed=directed,
        )

    def __init__(self, dtype: type | None = np.float32, /, **values: object) -> None:
        super().__init__(dtype, **values)
        self.is_directed, self.count = bool(self.directed), len(self.members)
        self.offsets = int(self.members.max()) + 1 if self.count else 0
        self.size = self.ends.numel() * (1 + self.is_directed * len(self.shift) // max(self.offsets, 1))

    def forward(self, inputs: Tensor) -> Tensor:
        """[batch, inputs] to [batch, size]."""
        if not self.count:
            return inputs[:, :0]
        offsets = torch.addmm(self.shift, inputs, self.projection).view(len(inputs), self.offsets, -1)
        lengths = offsets.square().sum(2, keepdim=True).sqrt()
        shortest = lengths if self.offsets == self.count else lengths[:, self.members].amin(2)
        ramps = torch.maximum(((self.ends - shortest) * self.slopes).clamp(max=1), self.lowest)
        if self.is_directed:
            directions = nn.functional.pad(offsets / lengths.clamp(min=1e-6), (0, 1), value=1)
            ramps = directions[..., None] * ramps[:, :, None]
        return ramps.flatten(1)
