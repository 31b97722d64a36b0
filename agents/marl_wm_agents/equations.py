"""The agents' equations as pure functions. Each names its paper."""

import math

import numpy as np
import torch
from torch import Tensor

ENTROPY_BONUS = 0.05
LOG_STD_RANGE = math.log(0.02), math.log(2.0)  # in standard deviations of the logged actions
LEAST_ANCHOR, ANCHOR_PER_ODDS = 0.05, 4.0


def bellman_target(rewards: Tensor, continues: Tensor, next_values: Tensor, gamma: float) -> Tensor:
    """SOLAR eq. 14. `next_values` [batch, samples] are for joint actions that the actors drew; the rest is [batch]."""
    return rewards + gamma * continues * next_values.mean(-1)


def conservative_penalty(proposed: Tensor, logged: Tensor) -> Tensor:
    """The bracket of SOLAR eq. 15, from values of `proposed` [..., samples] and `logged` [...] joint actions.

    The logged action counts among the samples, which bounds the penalty from below.
    """
    values = torch.cat([logged[..., None], proposed], -1)
    return values.logsumexp(-1) - math.log(values.shape[-1]) - logged


def value_spreads(values: Tensor, eligible: Tensor) -> Tensor:
    """The standard deviation of the `eligible` among `values`, from [..., candidates] to [...]."""
    shares = eligible / eligible.sum(-1, keepdim=True).clamp(min=1)
    return (shares * (values - (shares * values).sum(-1, keepdim=True)).square()).sum(-1).sqrt()


def improved_policy(values: Tensor, eligible: Tensor, tau: Tensor) -> Tensor:
    """softmax(Q / tau), which maximises the actors' objective of SOLAR section 3.4 with an entropy bonus.

    All are [agents, batch, candidates], but `tau` [agents]. A row with nothing eligible gets zeros.
    """
    scores = values / tau.clamp(min=1e-9)[:, None, None]
    return scores.masked_fill(~eligible, torch.finfo(scores.dtype).min).softmax(-1) * eligible


def box_anchor(mean: Tensor, log_std: Tensor, logged: Tensor, weight: Tensor) -> Tensor:
    """TD3+BC's term (Fujimoto and Gu, 2021) in standard scores of the logs, element by element.

    Alone, it gives the logs' mean action, with a deviation of sqrt(ENTROPY_BONUS / 2).
    """
    return weight * (mean - logged).square() + (2 * log_std).exp() - ENTROPY_BONUS * log_std


def anchor_weight(observations: np.ndarray, actions: np.ndarray) -> float:
    """From one agent's [rows, features] and [rows, size]: grows with the odds that its observation explains its action.

    Random logs try every action everywhere, and hold an actor to none. Purposeful ones show only their own.
    """
    seen, taken = (part - part.mean(0, dtype=float) for part in (observations, actions))
    weights, _, rank, _ = np.linalg.lstsq(seen, taken, rcond=None)
    freedom = (len(seen) - 1) / max(len(seen) - 1 - rank, 1)  # or few rows would explain anything
    unexplained = freedom * np.square(taken - seen @ weights).sum() / max(np.square(taken).sum(), 1e-12)
    return LEAST_ANCHOR + ANCHOR_PER_ODDS * float(1 / np.clip(unexplained, 0.1, 1) - 1)


def bounded_log_std(outputs: Tensor) -> Tensor:
    """Element by element. It starts about as wide as the logs."""
    low, high = LOG_STD_RANGE
    return low + (high - low) * (outputs + 1.5).sigmoid()


def gaussian_log_density(points: Tensor, mean: Tensor, log_std: Tensor) -> Tensor:
    """Element by element."""
    return -0.5 * ((points - mean) * (-log_std).exp()).square() - log_std - 0.5 * math.log(2 * math.pi)


def value_bounds(rewards: np.ndarray, ended: np.ndarray, gamma: float) -> tuple[float, float]:
    """The lowest and highest discounted return that any sequence of these `rewards` [steps] adds up to.

    A reward that `ended` [steps] the task is earned once, and any other at most for ever.
    """
    extremes = np.where(ended, rewards, rewards / (1 - gamma))
    return float(extremes.min()), float(extremes.max())


def value_moments(rewards: np.ndarray, ended: np.ndarray, gamma: float) -> tuple[float, float]:
    """Roughly the mean and standard deviation of a return, were `rewards` and `ended` [steps] drawn independently."""
    decay = gamma * (1 - float(ended.mean()))
    spread = float(rewards.std())
    if spread <= 1e-6 * (size := float(np.abs(rewards).max())):  # constant rewards: only an episode's length counts
        spread = size or 1.0
    return float(rewards.mean()) / (1 - decay), spread / math.sqrt(1 - decay**2)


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
