"""The encoder's sum over pairs for many entities that have no positions, without a tensor of all the pairs."""

import torch
from torch import Tensor

from marl_wm_envs.nn.encoder import EntityEncoder

CROWD = 12  # more entities than this


class CrowdEncoder(EntityEncoder):
    """Has the weights of an `EntityEncoder`, and gives its results up to rounding."""

    def sum_over_pairs(self, own: Tensor, other: Tensor, columns: Tensor) -> Tensor:
        if self.relation is not None or self.n_entities <= CROWD:
            return super().sum_over_pairs(own, other, columns)
        if self.training:
            return _sum_by_sorting(own, other)
        total = torch.zeros_like(own)  # a step is fused, and a sort cannot be
        for partner in other.split(1, 1):
            total += (own + partner).relu_()
        return total


def _sum_by_sorting(own: Tensor, other: Tensor) -> Tensor:
    """The sum over j of relu(own[:, i] + other[:, j]). Its terms above zero are those of the largest `other`."""
    own, other = (part.movedim(1, -1).contiguous() for part in (own, other))
    rising = (-other).sort(-1).values
    active = torch.searchsorted(rising.detach(), own.detach())
    sums = torch.nn.functional.pad(rising.cumsum(-1), (1, 0))
    return (active * own - sums.gather(-1, active)).movedim(-1, 1)
