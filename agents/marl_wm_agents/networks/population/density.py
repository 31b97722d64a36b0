"""How much a state looks like those from which a head learned, by noise contrast."""

import numpy as np
import torch
from torch import Tensor, nn

from marl_wm_agents.networks.inputs import shares_scales
from marl_wm_agents.networks.population.growing import KeyedLinear
from marl_wm_agents.networks.population.reading import STATE, Scales, columns_by_kind, kinds_of, own_key
from marl_wm_agents.networks.population.scales import entity_scales, state_rows
from marl_wm_envs.core.entities import state_entities
from marl_wm_envs.core.spec import TaskSpec
from marl_wm_envs.data.episodes import Episodes
from marl_wm_envs.nn.layers import EnsembleLinear

LARGEST_ENERGY = 5.0
LEAST_RANGE = 1e-30  # of a constant zero. Its inverse fits in float32.


def fit_ranges(data: Episodes, kinds: TaskSpec) -> Scales:
    """The middle and half the range of each feature of the state. Any change to a constant lies far outside it."""
    rows, ranges = state_rows(data), Scales()
    for key, columns in columns_by_kind(state_entities(kinds)).items():
        for rank, (_, _, low, high) in enumerate(entity_scales(rows[:, columns], shares_scales(data))):
            rounding = np.maximum(np.spacing(abs(high).astype(rows.dtype)), LEAST_RANGE)
            found = [((low + high) / 2).tolist(), np.where(low < high, (high - low) / 2, rounding).tolist()]
            if ranges.setdefault(key, found) != found:  # the first entity's also serves those that this task lacks
                ranges[own_key(key, STATE, rank)] = found
    return ranges


def population(spec: TaskSpec) -> dict[str, int]:
    """How many entities of each kind a state has."""
    return {key: len(columns) for key, columns in columns_by_kind(state_entities(spec)).items()}


class DensityEncoder(nn.Module):
    """COMAD's F^E, which all estimators share."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width, self.embed, self.deepen = width, KeyedLinear(gain=2.0), EnsembleLinear(1, 2 * width, width, 1.4)

    def forward(self, scores: dict[str, Tensor]) -> Tensor:
        """[1, entities, rows, features] of each kind to [1, entities, rows, width]."""
        tokens = torch.cat([self.embed(key, values, 2 * self.width) for key, values in scores.items()], 1)
        return self.deepen(tokens.relu()).relu()


class Estimator(nn.Module):
    """COMAD's G^E. Each entity that looks odd among the others lowers the energy."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.own, self.others = EnsembleLinear(1, width, width, 1.4), EnsembleLinear(1, width, width)
        self.oddness = EnsembleLinear(1, width, 1, gain=0.5)

    def forward(self, tokens: Tensor) -> Tensor:
        """[1, entities, rows, width] to [rows]."""
        hidden = (self.own(tokens) + self.others(tokens.mean(1, keepdim=True))).relu()
        return LARGEST_ENERGY - nn.functional.softplus(self.oddness(hidden)[0, ..., 0]).sum(0)


class Density(nn.Module):
    """One estimator, applied to one task. A state's energy is its log odds of being logged rather than noisy."""

    def __init__(self, encoder: DensityEncoder, estimator: Estimator, spec: TaskSpec, ranges: Scales) -> None:
        super().__init__()
        self.encoder, self.estimator = encoder, estimator
        self.kinds = kinds_of(state_entities(spec), ranges, [STATE], spec.dtype)

    def forward(self, columns: Tensor) -> Tensor:
        """[columns, batch] to [batch]."""
        return self.estimator(self.encoder({key: kind(columns) for key, kind in self.kinds.items()}))

    def losses(self, columns: Tensor, noise: float) -> Tensor:
        """[batch]. The steadiest feature alone would give away noise on all, so it falls on a random share."""
        scores = {key: kind(columns) for key, kind in self.kinds.items()}
        count = sum(values.shape[1] * values.shape[3] for values in scores.values())
        share = (-np.log(count) * torch.rand(columns.shape[1], 1, device=columns.device)).exp()

        def noisy(values: Tensor) -> Tensor:
            chosen = torch.rand(values.shape, device=values.device) < share
            return values + noise * chosen * torch.randn(values.shape, device=values.device)

        contrast = {key: noisy(values) for key, values in scores.items()}
        return contrastive_loss(self.estimator(self.encoder(scores)), self.estimator(self.encoder(contrast)))


def contrastive_loss(logged: Tensor, noisy: Tensor) -> Tensor:
    """COMAD eq. 10, from the energies of logged and of noisy states, element by element."""
    return nn.functional.softplus(-logged) + nn.functional.softplus(noisy)
