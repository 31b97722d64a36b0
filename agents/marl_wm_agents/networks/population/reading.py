"""How one vector of a task reads as entities. Kinds that tasks have in common read alike in all of them."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from marl_wm_agents.networks.population.growing import key_of
from marl_wm_envs.core.entities import Entity
from marl_wm_envs.nn.features import CLIP
from marl_wm_envs.nn.geometry import Geometry
from marl_wm_envs.nn.tables import Tables

KNOTS = (0, 0.1, 0.2, 0.35, 0.5, 0.7, 0.9, 1.2, 1.6, 2.2)  # in typical distances

Scales = dict[str, list[list[float]]]
"""For each key, a list of means and one of standard deviations, which are zero for constants."""

Owner = int | str
"""Whose vector it is: an agent's, by its index, or the STATE."""
STATE = "state"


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


def own_key(key: str, owner: Owner, rank: int) -> str:
    """Of the scale of one entity in one vector, where that is not its kind's. `rank` counts within the kind."""
    return f"{key} {owner} {rank}"


def scale_in(scales: Scales, key: str, owner: Owner, rank: int = 0) -> np.ndarray:
    """[2, features]"""
    return np.array(scales.get(own_key(key, owner, rank)) or scales[key])


def space_key(entities: Sequence[Entity]) -> str:
    return key_of("space", kind_key(entities[0]), max(len(entity.position) for entity in entities))


class KindScaler(Tables):
    columns: Tensor  # [entities, features]
    mean: Tensor  # [entities, owners, 1, features], as is the scale
    scale: Tensor

    def forward(self, columns: Tensor) -> Tensor:
        """[columns, rows] to clipped float32 scores [1, entities, rows, features]. Rows are each owner's in turn."""
        values = columns[self.columns].transpose(1, 2).unflatten(1, (self.mean.shape[1], -1))
        return ((values - self.mean) * self.scale).clamp(-CLIP, CLIP).float().flatten(1, 2)[None]


def kinds_of(entities: Sequence[Entity], scales: Scales, owners: Sequence[Owner], dtype: type) -> nn.ModuleDict:
    kinds = nn.ModuleDict()
    for key, columns in columns_by_kind(entities).items():
        table = np.array([[scale_in(scales, key, owner, rank) for owner in owners] for rank in range(len(columns))])
        mean, std = np.split(table, 2, 2)
        kinds[key] = KindScaler(dtype, columns=columns, mean=mean, scale=1 / np.where(std > 0, std, np.inf))
    return kinds


class EntityReader(nn.Module):
    """Of a vector of `dtype` that all `owners` have. Their distances must have one unit."""

    order: Tensor  # from the entities sorted by kind to their own order

    def __init__(self, entities: Sequence[Entity], scales: Scales, owners: Sequence[Owner], dtype: type) -> None:
        super().__init__()
        self.kinds, self.space = kinds_of(entities, scales, owners, dtype), space_key(entities)
        self.register_buffer("order", torch.tensor(np.concatenate([*members_by_kind(entities).values()]).argsort()))
        width = 1 + max(int(columns.max()) for columns in columns_by_kind(entities).values())
        self.geometry = Geometry.fit(entities, np.zeros((1, width), dtype))
        if len(self.geometry.places.bias):
            self.geometry.knots = torch.tensor(KNOTS)
            reach, unit = scale_in(scales, self.space, owners[0])[:, 0]
            self.geometry.unit.fill_(unit)
            self.geometry.reach.fill_(reach or np.inf)
