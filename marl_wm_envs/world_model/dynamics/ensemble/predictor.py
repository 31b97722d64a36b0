"""A network that predicts some columns from others."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor, nn

from marl_wm_envs.core.entities import Entity
from marl_wm_envs.nn.encoder import EncoderSize, EntityInputs
from marl_wm_envs.world_model.dynamics.ensemble.crowd import CrowdEncoder
from marl_wm_envs.world_model.dynamics.ensemble.distribution import Support
from marl_wm_envs.world_model.dynamics.ensemble.head import ColumnHead
from marl_wm_envs.world_model.dynamics.ensemble.targets import Targets


class Predictor(nn.Module):
    def __init__(self, encoder: nn.Module, targets: Targets, members: int, width: int, across: bool) -> None:
        super().__init__()
        self.encoder = encoder
        self.head = ColumnHead(targets, members, width, across)

    @classmethod
    def ensemble(cls, reads: EntityInputs, targets: Targets, size: EncoderSize) -> "Predictor":
        return cls(CrowdEncoder(reads, size), targets, size.members, size.width, across=True)

    @classmethod
    def read_ensemble(cls, tensors: Mapping[str, Tensor], prefix: str, size: EncoderSize) -> "Predictor | None":
        if f"{prefix}.head.targets.column" not in tensors:
            return None
        reads = EntityInputs.read(tensors, f"{prefix}.encoder.inputs")
        return cls.ensemble(reads, Targets.read(tensors, f"{prefix}.head.targets"), size)

    @property
    def targets(self) -> Targets:
        return self.head.targets

    def forward(self, inputs: Tensor) -> tuple[Tensor, Support]:
        """`inputs` [input columns, batch] to the head's first two arguments."""
        return self.encoder(inputs), Support.of(self.targets, inputs)


def placed(entities: Sequence[Entity], frame: np.ndarray, usable: np.ndarray) -> list[Entity]:
    """Entities whose geometry is read from the step columns `frame`, as far as those are `usable` [frame columns]."""
    moved = []
    for entity in entities:
        has_place = usable[[*entity.position, *entity.origin]].all()
        position, origin = (tuple(frame[list(c)]) if has_place else () for c in (entity.position, entity.origin))
        presence = frame[entity.presence] if entity.presence is not None and usable[entity.presence] else None
        moved.append(replace(entity, position=position, origin=origin, presence=presence))
    return moved
