"""Some sensors with their part of the state. Wide logs have many blocks, so that their cost grows linearly."""

from collections.abc import Iterator
from typing import Self

import numpy as np
import torch
from torch import Tensor

from marl_wm_envs.nn.tables import Tables
from marl_wm_envs.world_model.dynamics.latent.identification import Identified, pivots
from marl_wm_envs.world_model.dynamics.latent.kalman import LEAST_NOISE, StateSpace, residuals, smooth, solved
from marl_wm_envs.world_model.dynamics.latent.runs import Series

MOST_TOGETHER, MOST_IN_BLOCK = 200, 64
NEGLIGIBLE = 3 * LEAST_NOISE
LEAST_SPREAD = 0.2  # in standard scores: the unit of a direction in which the logs never vary
AT_LIMIT, MARGIN, PILED = 0.005, 0.02, 3  # shares of the rows and of the range, and a ratio of densities
INNER = 5  # margins. A limit that wears, as a battery's capacity does, smears its pile over the first of them.


def stops(states: Tensor) -> Tensor:
    """[2, state]: whether `states` [rows, state] rest on their lowest and their highest value, or pile up there."""
    low, high = states.aminmax(dim=0)
    gaps, least = torch.stack([states - low, high - states]), 2 + AT_LIMIT * len(states)
    within = torch.stack([(gaps < (count + 1) * MARGIN * (high - low)).sum(1) for count in range(1 + INNER)])
    usual = within.diff(dim=0).median(0).values
    return ((gaps < NEGLIGIBLE).sum(1) > least) | (within[0] > least + PILED * usual)


def split_sensors(sensors: np.ndarray, owners: np.ndarray) -> Iterator[tuple[np.ndarray, int]]:
    """The `sensors` of each block, and the agent that `owners` [all sensors] gives them, or -1 for all agents."""
    if 0 < len(sensors) <= MOST_TOGETHER:
        yield sensors, -1
        return
    for owner in np.unique(owners[sensors]):
        own = sensors[owners[sensors] == owner]
        yield from ((part, int(owner)) for part in np.array_split(own, -(-len(own) // MOST_IN_BLOCK)))


class Block(Tables):
    """What the linear part leaves of a step is its surprise, whose uncorrelated scores the network predicts."""

    sensors: Tensor
    inputs: Tensor
    model: StateSpace
    exact: Tensor  # most steps have no surprise
    whiten: Tensor  # [state, surprises]
    colour: Tensor  # [surprises, state]
    reach: Tensor  # [2, state], which stops a runaway
    spill: Tensor  # [state, state]: how all axes move when one is held at its limit, as the surprises do together
    # To scores of [state, inputs] that are uncorrelated in the logs, and the longest vector of them that was logged.
    centre: Tensor
    metric: Tensor
    furthest: Tensor
    standard_error: Tensor  # of the linear part, for each unit of that length

    @classmethod
    def fit(cls, sensors: Tensor, inputs: Tensor, found: Identified, series: Series, outside: int) -> Self:
        """Of the block's own `series`, whose last `outside` inputs are exogenous. With no inputs, it is so itself."""
        model, smoothed = found.model, smooth(found.model, series)
        states, misses = smoothed.states, residuals(model, series, smoothed.states)
        if found.exact:
            misses = misses[misses.norm(dim=1) > NEGLIGIBLE]
        covariance = (misses.T @ misses + (not found.exact) * smoothed.unexplained(model)) / max(len(misses), 1)
        variances, axes = torch.linalg.eigh(covariance)
        chosen = pivots((axes * variances.clamp(min=0).sqrt()).T, NEGLIGIBLE)
        std = covariance.diagonal()[chosen].sqrt()
        # The symmetric root keeps each score close to one axis of the state.
        variances, axes = torch.linalg.eigh(covariance[chosen][:, chosen] / std / std[:, None])
        whiten = states.new_zeros(model.size, len(chosen))
        whiten[chosen] = (axes / variances.sqrt()) @ axes.T / std[:, None]

        low, high = states.aminmax(dim=0)
        is_hard = stops(states) | (not len(inputs))
        causes = torch.cat([states, series.inputs], 1)[series.runs.before]
        causes[:, causes.shape[1] - outside :] = 0
        causes -= (centre := causes.mean(0))
        variances, axes = torch.linalg.eigh(causes.T @ causes / len(causes))
        metric = axes / (variances + LEAST_SPREAD**2).sqrt()
        metric[len(metric) - outside :] = 0
        spill, held = torch.zeros_like(covariance), is_hard.any(0)
        spill[held] = solved(covariance[held][:, held] + NEGLIGIBLE**2 * torch.eye(int(held.sum())), covariance[held])
        floats = {
            "spill": spill,
            "whiten": whiten,
            "colour": whiten.T @ covariance,
            "reach": torch.stack([low - (high - low) * ~is_hard[0], high + (high - low) * ~is_hard[1]]),
            "centre": -centre @ metric,
            "metric": metric,
            "furthest": (causes @ metric).norm(dim=1).max(),
            "standard_error": (covariance.diagonal().mean() * len(misses)).sqrt() / len(causes) * (not found.exact),
        }
        tables = {name: value.float() for name, value in floats.items()}
        return cls(None, sensors=sensors, inputs=inputs, model=model, exact=found.exact, **tables)

    def widen(self, states: Tensor, series: Series) -> None:
        """So that it reaches the `states` [moments, state] of a newer `series`."""
        low, high = states.float().aminmax(dim=0)
        slack = (high - low) * ((low < self.reach[0] - NEGLIGIBLE) | (high > self.reach[1] + NEGLIGIBLE))
        self.reach = torch.stack([self.reach[0].minimum(low - slack), self.reach[1].maximum(high + slack)])
        causes = torch.cat([states.float(), series.inputs[:, self.inputs]], 1)[series.runs.before]
        self.furthest = self.furthest.maximum(torch.addmm(self.centre, causes, self.metric).norm(dim=1).max())

    @property
    def sensor_std(self) -> Tensor:
        """[sensors], in standard scores."""
        return (self.model.sensor_noise.sqrt() * (self.model.sensor_noise > NEGLIGIBLE**2)).float()

    @property
    def hidden(self) -> int:
        """How many axes of the state are not a denoised sensor."""
        return self.model.size - int(((self.model.readout[:-1] - 1).abs() < 1e-6).any(1).sum())

    @property
    def is_direct(self) -> bool:
        """Whether one set of readings tells the whole state."""
        return not (self.hidden or self.sensor_std.any())
