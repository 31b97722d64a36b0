"""MAPPO's equations."""

import torch
from torch import Tensor


def generalised_advantages(
    rewards: Tensor, values: Tensor, next_values: Tensor, over: Tensor, gamma: float, trace: float
) -> Tensor:
    """Schulman et al. (2016), eq. 16. All are [steps, episodes], and a trace stops where an episode is `over`.

    `next_values` are zero after an ending, but not after a time limit.
    """
    advantages = rewards + gamma * next_values - values
    for step in reversed(range(len(rewards) - 1)):
        advantages[step] += gamma * trace * ~over[step] * advantages[step + 1]
    return advantages


def clipped_surrogate(ratios: Tensor, advantages: Tensor, clip: float) -> Tensor:
    """Schulman et al. (2017), eq. 7, element by element."""
    return torch.minimum(ratios * advantages, ratios.clamp(1 - clip, 1 + clip) * advantages)
