"""More starts than short logs hold, so that a learner cannot know them all by heart."""

import torch
from torch import Tensor

ENOUGH_STARTS, FEWEST_STARTS = 1000, 20
COPIES = 10_000
LEAST_STD = 0.1  # in standard scores. Along a narrower direction the starts are alike, and stay as they are.
BANDWIDTHS = (0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 1.0)


def start_moves(states: Tensor) -> Tensor | None:
    """[copies, starts, state]: changes of the logged `states` [starts, state] that keep their mean and covariance.

    It is a smoothed bootstrap, with the bandwidth under which each start is likeliest given the others. Starts that
    repeat or lie on a thin manifold prefer the narrowest, and are left alone.
    """
    if not FEWEST_STARTS <= len(states) < ENOUGH_STARTS:
        return None
    centred = states.double() - states.double().mean(0)
    variances, axes = torch.linalg.eigh(centred.T @ centred / len(states))
    std, axes = variances[variances > LEAST_STD**2].sqrt(), axes[:, variances > LEAST_STD**2]
    scores = centred @ axes / std
    if not 0 < 2 * len(std) <= len(states) or len(scores.round(decimals=3).unique(dim=0)) < 0.9 * len(states):
        return None

    def likelihood(width: float) -> float:
        logs = -torch.cdist(scores, (1 - width**2) ** 0.5 * scores).square().fill_diagonal_(torch.inf) / (2 * width**2)
        return float(logs.logsumexp(1).mean() - len(std) * torch.tensor(width).log())

    if (width := max(BANDWIDTHS, key=likelihood)) == BANDWIDTHS[0]:
        return None
    noise = torch.randn(COPIES // len(states), *scores.shape, generator=torch.Generator().manual_seed(0))
    return ((((1 - width**2) ** 0.5 - 1) * scores + width * noise) * std @ axes.T).float()
