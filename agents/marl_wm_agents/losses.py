"""Terms that several algorithms share."""

import torch
from torch import Tensor

LARGEST_WEIGHT = 100.0


def mean_where(counted: Tensor, values: Tensor) -> Tensor:
    """The mean of the `values` that are `counted`, or zero if none is."""
    return (values * counted).sum() / counted.sum().clamp(min=1)


def expectile_loss(errors: Tensor, expectile: float) -> Tensor:
    """Element by element. The `errors` are targets less predictions."""
    return torch.where(errors < 0, 1 - expectile, expectile) * errors.square()


def standardised(values: Tensor, counted: Tensor) -> Tensor:
    """In standard scores of those that are `counted`, so that one temperature suits every task."""
    centred = values - mean_where(counted, values)
    return centred / mean_where(counted, centred.square()).sqrt().clamp(min=1e-6)


def advantage_weights(scores: Tensor, counted: Tensor) -> Tensor:
    """exp(`scores`) up to a cap, divided by its mean where it is `counted`. That is B times a softmax over B rows."""
    weights = scores.exp().clamp(max=LARGEST_WEIGHT)
    return weights / mean_where(counted, weights).clamp(min=1e-12)


def generalised_advantages(
    rewards: Tensor, values: Tensor, next_values: Tensor, over: Tensor, gamma: float, trace: float
) -> Tensor:
    """Schulman et al. (2016), eq. 16. All are [episodes, steps, ...], and a trace stops where an episode is `over`.

    `next_values` are zero after an ending, but not after a time limit.
    """
    advantages = rewards + gamma * next_values - values
    for step in reversed(range(rewards.shape[1] - 1)):
        advantages[:, step] += gamma * trace * ~over[:, step] * advantages[:, step + 1]
    return advantages


def clipped_surrogate(ratios: Tensor, advantages: Tensor, clip: float) -> Tensor:
    """Schulman et al. (2017), eq. 7, element by element."""
    return torch.minimum(ratios * advantages, ratios.clamp(1 - clip, 1 + clip) * advantages)


def double_q(online: Tensor, target: Tensor, allowed: Tensor) -> Tensor:
    """[...]: the `target`'s value of the `allowed` action that is best `online`. All are [..., actions]."""
    return target.gather(-1, online.masked_fill(~allowed, -1e9).argmax(-1, keepdim=True))[..., 0]
