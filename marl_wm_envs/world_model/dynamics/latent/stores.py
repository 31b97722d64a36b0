"""Finds the stores, such as batteries, tanks and queues, whose level stops at a limit."""

from typing import Self

import torch
from torch import Tensor

from marl_wm_envs.core.scaling import MOST_VALUES
from marl_wm_envs.nn.tables import Tables
from marl_wm_envs.world_model.dynamics.latent.block import MARGIN, NEGLIGIBLE, stops
from marl_wm_envs.world_model.dynamics.latent.kalman import solved, with_one
from marl_wm_envs.world_model.dynamics.latent.regression import Selection, most_related

MOST_STORES, FEWEST_ROWS, MOST_LINEAR, MOST_CAUSES = 64, 30, 64, 8
LEAST_GAIN = 0.1  # of the error that a linear fit leaves of its level


class Stores(Tables):
    """For each, how far a step would take it below its floor, above its ceiling, and upwards, if there were no limit.

    What a full store cannot take goes elsewhere, and filling one often costs more than emptying it gives. A network
    needs far more logs to find such corners.
    """

    projection: Tensor  # [inputs, 3 * stores]
    shift: Tensor  # [3 * stores]

    @classmethod
    def none(cls, inputs: int) -> Self:
        return cls(projection=torch.zeros(inputs, 0), shift=torch.zeros(0))

    @classmethod
    def fit(cls, causes: Tensor, after: Tensor, fold: Tensor) -> Self:
        """From steps: their `causes` [rows, state + inputs], the state `after` [rows, state], and a half [rows]."""
        found = [torch.zeros(causes.shape[1] + 1, 0)]
        for axis in stops(after).any(0).nonzero()[:, 0].tolist():
            level, (low, high) = after[:, axis], after[:, axis].aminmax()
            inside = (level > low + MARGIN * (high - low)) & (level < high - MARGIN * (high - low))
            if len(found) > MOST_STORES or len((level / NEGLIGIBLE).round().unique()) <= MOST_VALUES:
                continue
            change = (level - causes[:, axis])[:, None]
            fall, rise = (_linear(causes, change, inside & (sign * change[:, 0] > 0), fold) for sign in (-1, 1))
            own, one = torch.eye(len(rise))[[axis, -1], :, None]
            corners = torch.cat([low * one - own - fall, own + rise - high * one, rise], 1)
            plain = Selection(causes[:, most_related(causes, level[:, None], MOST_LINEAR)], level[:, None], fold)
            if plain.gain_with(torch.addmm(corners[-1], causes, corners[:-1]).relu()) > LEAST_GAIN:
                found.append(corners)
        joined = torch.cat(found, 1)
        return cls(projection=joined[:-1], shift=joined[-1])

    def forward(self, causes: Tensor) -> Tensor:
        """[batch, inputs] to [batch, 3 * stores]."""
        return torch.addmm(self.shift, causes, self.projection).relu()


def _linear(causes: Tensor, change: Tensor, rows: Tensor, fold: Tensor) -> Tensor:
    """Weights [inputs + 1, 1] of the few `causes` that explain a `change` [rows, 1] in those `rows`."""
    weights = torch.zeros(causes.shape[1] + 1, 1)
    if min(int((rows & side).sum()) for side in (fold, ~fold)) < FEWEST_ROWS:
        return weights
    causes, selection = causes[rows], Selection(causes[rows, :0], change[rows], fold[rows])
    for _ in range(MOST_CAUSES):
        best = int(most_related(causes, selection.residuals(), 1)[0])
        if selection.gain_with(causes[:, [best]]) < LEAST_GAIN:
            break
        selection.add(best, causes[:, [best]])
    design = with_one(causes[:, selection.chosen]).double()
    weights[[*selection.chosen, -1]] = solved(design.T @ design, design.T @ change[rows].double()).float()
    return weights
