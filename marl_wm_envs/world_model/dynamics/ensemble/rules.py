"""Rules that mark the steps on which a rare ending or reward happens. The outcome predictor reads their flags."""

from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from marl_wm_envs.nn.geometry import FAR, Geometry

NORMS = {
    "euclidean": lambda offsets: offsets.square().sum(2).sqrt(),
    "manhattan": lambda offsets: offsets.abs().sum(2),
    "chebyshev": lambda offsets: offsets.abs().amax(2),
}


class Condition(NamedTuple):
    """At least `least` of a `group` lie within `limit`, or the opposite if `negated`.

    Without a `norm`, the group are step columns and the limit is on their values. With one, they are entities, and
    each counts if that many `neighbours` among `others` lie within the limit. If `exclusive`, every one of the group
    needs a neighbour that no other takes.
    """

    group: list[int]
    least: int
    norm: str | None = None
    frame: int = 0  # the step column at which the frame with the positions starts
    others: list[int] | None = None
    neighbours: int = 1
    exclusive: bool = False
    limit: float = 0.0
    negated: bool = False


def distances(geometry: Geometry, frame: Tensor, norm: str) -> Tensor:
    """[entities, entities, batch] from `frame` [columns, batch]. Nothing is near itself or an absent entity."""
    offsets, _, related = geometry.offsets(frame)
    return torch.where(related, NORMS[norm](offsets), FAR)


def subsets(size: int) -> list[tuple[int, ...]]:
    """By Hall's theorem, all can have a neighbour to themselves if each of these has as many neighbours as members."""
    return [subset for count in range(1, size + 1) for subset in combinations(range(size), count)]


class Check(nn.Module):
    """A condition with its tables on the device."""

    group: Tensor
    others: Tensor
    subsets: Tensor  # [subsets, group], ones for the members

    def __init__(self, condition: Condition) -> None:
        super().__init__()
        self.condition, size = condition, len(condition.group) if condition.exclusive else 0
        members = [[float(member in subset) for member in range(size)] for subset in subsets(size)]
        for name, table in {"group": condition.group, "others": condition.others or [], "subsets": members}.items():
            self.register_buffer(name, torch.tensor(table), persistent=False)

    def forward(self, step: Tensor, geometry: Geometry) -> Tensor:
        """Whether it holds [batch] in `step` [columns, batch]."""
        condition = self.condition
        if condition.norm is None:
            holds = (step.index_select(0, self.group) <= condition.limit).float().sum(0) >= condition.least
        else:
            apart = distances(geometry, step[condition.frame :], condition.norm)
            near = (apart.index_select(0, self.group).index_select(1, self.others) <= condition.limit).float()
            if condition.exclusive:
                reached = (self.subsets @ near.flatten(1)).clamp(max=1).unflatten(1, near.shape[1:]).sum(1)
                holds = (reached - self.subsets.sum(1, keepdim=True)).amin(0) >= 0
            else:
                holds = (near.sum(1) >= condition.neighbours).float().sum(0) >= condition.least
        return ~holds if condition.negated else holds


class Rules(nn.Module):
    """A rule holds if all of its conditions do."""

    def __init__(self, geometry: Geometry, rules: Sequence[Sequence[Condition]]) -> None:
        super().__init__()
        self.geometry, self.rules = geometry, rules
        self.checks = nn.ModuleList(Check(condition) for rule in rules for condition in rule)

    @classmethod
    def read(cls, header: Sequence[Sequence[Mapping[str, Any]]], tensors: Mapping[str, Tensor], prefix: str) -> "Rules":
        rules = [[Condition(**fields) for fields in rule] for rule in header]
        return cls(Geometry.read(tensors, f"{prefix}.geometry"), rules)

    def header(self) -> list[list[dict[str, Any]]]:
        return [[condition._asdict() for condition in rule] for rule in self.rules]

    def forward(self, step: Tensor) -> Tensor:
        """`step` [columns, batch] to flags [rules, batch] of its dtype."""
        held = torch.stack([check(step, self.geometry) for check in self.checks]).to(step.dtype)
        return torch.stack([part.amin(0) for part in held.split([len(rule) for rule in self.rules])])
