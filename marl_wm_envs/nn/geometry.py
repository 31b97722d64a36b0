"""How pairs of entities lie to each other."""

from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor

from marl_wm_envs.core.entities import Entity
from marl_wm_envs.core.scaling import fences, scale_of
from marl_wm_envs.nn.tables import SparseLinear, Tables

# Entities mostly interact when they are close, so that is where distance is resolved finely.
KNOT_QUANTILES = (0, 0.005, 0.015, 0.03, 0.05, 0.08, 0.12, 0.2, 0.3, 0.45, 0.6, 0.8, 0.95)
FAR = 1e9
LEAST_REACH, FARTHEST = 8.0, 1e3  # typical distances
# Of a typical distance. On a grid, rounding would otherwise choose the nearest, differently on each device.
TIED = 1e-4


class Geometry(Tables):
    """Offset, direction and distance for every ordered pair, and whether one is the nearest of its kind to the other.

    All are zero where either entity has no position or is absent, or where they lie far beyond any logged distance.
    """

    places: SparseLinear  # to [entities * axes]
    presence: SparseLinear  # to [entities], zero for one that is absent or has no position
    same_kind: Tensor  # [kinds, entities]
    knots: Tensor  # [knots]
    unit: Tensor  # a typical distance
    reach: Tensor  # in typical distances. Further apart, one position is a code such as -999.

    @classmethod
    def fit(cls, entities: Sequence[Entity], rows: np.ndarray) -> Self:
        """Choose the scales from examples [rows, columns]."""
        axes = max(len(entity.position) for entity in entities)
        placed = [bool(entity.position or entity.at_origin) for entity in entities]
        if sum(placed) < 2:
            axes = 0
        sums = [
            {columns[axis]: 1.0 for columns in (entity.position, entity.origin) if columns and entity.position}
            for entity in entities
            for axis in range(axes)
        ]
        flags = [
            {e.presence: 1.0} if has and e.presence is not None else {} for e, has in zip(entities, placed, strict=True)
        ]
        kinds = dict.fromkeys(entity.kind for entity in entities)
        tables = {
            "places": SparseLinear.of(sums, dtype=rows.dtype),
            "presence": SparseLinear.of(flags, [has and not flag for has, flag in zip(placed, flags, strict=True)]),
            "same_kind": [[entity.kind == kind for entity in entities] for kind in kinds],
        }
        knots, unit, reach = np.zeros(0), 1.0, np.inf
        if axes:
            sample = torch.from_numpy(rows[:: max(1, len(rows) * len(entities) ** 2 // 500_000)].T)
            _, distance, related = cls(rows.dtype, **tables, knots=knots, unit=unit, reach=reach).offsets(sample)
            if (found := distance[related].numpy()).any():
                unit = float(scale_of(found).mean) or float(found.mean())
                reach, found = max(fences(found)[1] / unit, LEAST_REACH), found / unit
                knots = np.unique(np.quantile(found[found <= reach], KNOT_QUANTILES, method="lower").round(4))
        return cls(rows.dtype, **tables, knots=knots, unit=unit, reach=reach)

    @property
    def size(self) -> int:
        axes = len(self.places.bias) // len(self.presence.bias)
        return 2 * axes + len(self.knots) + 4 if len(self.knots) else 0

    def offsets(self, columns: Tensor, first_only: bool = False) -> tuple[Tensor, Tensor, Tensor]:
        """Offsets [entities, entities, axes, batch], then distances and validity [entities, entities, batch].

        With `first_only`, the first axis holds only the first entity.
        """
        present, rows = self.presence(columns) != 0, slice(1 if first_only else None)
        places = self.places(columns).unflatten(0, (len(present), -1))
        # Subtracted first, so that a distant origin costs no precision.
        offsets = ((places[None] - places[rows, None]) / self.unit).clamp(-FARTHEST, FARTHEST).float()
        distance = offsets.square().sum(2).sqrt()
        others = ~torch.eye(len(present), dtype=torch.bool, device=columns.device)[rows]
        return offsets, distance, present[None] & present[rows, None] & others[..., None] & (distance <= self.reach)

    def forward(self, columns: Tensor, first_only: bool = False) -> Tensor:
        """[columns, batch] to float32 [entities, or 1 if `first_only`, entities, size, batch]."""
        if not self.size:
            return columns.new_zeros(len(self.presence.bias), len(self.presence.bias), 0, columns.shape[1]).float()
        offsets, distance, related = self.offsets(columns, first_only)
        rivals = torch.where(self.same_kind[:, None, :, None] & related, distance, FAR)
        closest = (rivals <= rivals.amin(2, keepdim=True) + TIED).logical_and(rivals < FAR).any(0).float()[:, :, None]
        distance = distance[:, :, None]
        within = ((self.knots[1:, None] - distance) / self.knots.diff()[:, None]).clamp(0, 1).float()
        parts = [offsets, offsets / distance.clamp(min=1e-6), distance, within, closest, closest * distance]
        mutual = 0 * closest if first_only else closest.transpose(0, 1)
        return torch.cat([*parts, mutual, torch.ones_like(distance)], 2) * related[:, :, None]


def with_unlimited_reach(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Format 1 related entities at any distance."""
    units = {name: unit for name, unit in tensors.items() if name.endswith("geometry.unit")}
    return {name.removesuffix("unit") + "reach": torch.inf + unit for name, unit in units.items()} | dict(tensors)
