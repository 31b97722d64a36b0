"""How one vector of a task reads as entities. Kinds that tasks have in common read alike in all of them."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from marl_wm_agents.continual.growing import key_of
from marl_wm_envs.core.entities import Entity
from marl_wm_envs.nn.features import CLIP
from marl_wm_envs.nn.geometry import Geometry
from marl_wm_envs.nn.tables import Tables

KNOTS = (0, 0.1, 0.2, 0.35, 0.5, 0.7, 0.9, 1.2, 1.6, 2.2)  # in typical distances

Scales = dict[str, list[list[float]]]
"""For each key, a list of centres and one of spreads."""


def kind_key(entity: Entity) -> str:
    """Two entities are of one kind if their kinds and all their features have the same names."""
    return key_of(entity.kind, *entity.columns)


def members_by_kind(entities: Sequence[Entity]) -> dict[str, list[int]]:
    members = defaultdict(list)
    for index, entity in enumerate(entities):
        members[kind_key(entity)].append(index)
    return members


def columns_by_kind(entities: Sequence[Entity]) -> dict[str, np.ndarray]:
    """[entities, features] for each kind. One without features reads the first column, since a layer needs an input."""
    return {
        key: np.array([list(entities[index].columns.values()) or [0] for index in members])
        for key, members in members_by_kind(entities).items()
    }


def values_by_kind(entities: Sequence[Entity], rows: np.ndarray) -> dict[str, np.ndarray]:
    """Examples [rows, columns] to [rows * entities, features] for each kind."""
    return {key: rows[:, part].reshape(-1, part.shape[1]) for key, part in columns_by_kind(entities).items()}


def standard_scale(values: np.ndarray) -> list[list[float]]:
    """Of [rows, features]. A constant keeps its own units, because a later task may vary it."""
    centre, spread = values.mean(0, dtype=float), values.std(0, dtype=float)
    return [centre.tolist(), np.where(spread > 1e-6 * np.abs(centre) + 1e-12, spread, 1).tolist()]


def fit_scales(entities: Sequence[Entity], rows: np.ndarray) -> Scales:
    """From examples [rows, columns]."""
    scales = {key: standard_scale(values) for key, values in values_by_kind(entities, rows).items()}
    return scales | {_space_key(entities): [[0.0], [float(Geometry.fit(entities, rows).unit)]]}


def _space_key(entities: Sequence[Entity]) -> str:
    return key_of("space", kind_key(entities[0]), max(len(entity.position) for entity in entities))


class Kind(Tables):
    columns: Tensor  # [entities, features]
    centre: Tensor  # [features], as is the spread
    spread: Tensor

    def forward(self, columns: Tensor) -> Tensor:
        """[columns, rows] to clipped scores [1, entities, rows, features]."""
        return ((columns[self.columns].transpose(1, 2) - self.centre) / self.spread).clamp(-CLIP, CLIP)[None]


def kinds_of(entities: Sequence[Entity], scales: Scales) -> nn.ModuleDict:
    return nn.ModuleDict(
        {
            key: Kind(columns=columns, centre=scales[key][0], spread=scales[key][1])
            for key, columns in columns_by_kind(entities).items()
        }
    )


class Reading(nn.Module):
    order: Tensor  # from the entities sorted by kind to their own order

    def __init__(self, entities: Sequence[Entity], scales: Scales) -> None:
        super().__init__()
        self.kinds, self.space = kinds_of(entities, scales), _space_key(entities)
        self.register_buffer("order", torch.tensor(np.concatenate([*members_by_kind(entities).values()]).argsort()))
        width = 1 + max(int(columns.max()) for columns in columns_by_kind(entities).values())
        self.geometry = Geometry.fit(entities, np.zeros((1, width), np.float32))
        if len(self.geometry.places.bias):
            self.geometry.knots, self.geometry.unit = torch.tensor(KNOTS), torch.tensor(scales[self.space][1][0])
