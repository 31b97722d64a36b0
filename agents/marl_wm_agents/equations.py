"""The agents' equations as pure functions. Each names its paper."""

import math

import numpy as np
import torch
from torch import Tensor

from marl_wm_envs.core.scaling import scale_of

ENTROPY_BONUS = 0.05
LOG_STD_RANGE = math.log(0.02), math.log(2.0)  # in standard deviations of the logged actions
LEAST_ANCHOR, ANCHOR_PER_ODDS = 0.05, 4.0
STEADY = 8.0  # standard deviations from zero, beyond which a reward mostly pays or charges for time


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
    """From one agent's [rows, features] and codes [rows, size]: grows with the odds that the first explain the second.

    Random logs try every action everywhere, and hold an actor to none. Purposeful ones show only their own.
    """
    mean, std, low, high = scale_of(observations)
    usual = (observations >= low) & (observations <= high)
    rows = usual.all(1) | (usual.all(1).mean() < 0.5)  # a far reading would bend the whole fit
    seen, taken = (np.where(usual, observations - mean, 0) / np.where(std > 0, std, 1))[rows], actions[rows]
    seen, taken = seen - seen.mean(0), taken - taken.mean(0, dtype=float)
    weights, _, rank, _ = np.linalg.lstsq(seen, taken, rcond=1e-5)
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
    """Roughly the mean and standard deviation of a return, were `rewards` and `ended` [steps] drawn independently.

    The steps are usable ones, so a far reward is a real one, and counts.
    """
    decay, mean = gamma * (1 - float(ended.mean())), float(rewards[0] + (rewards - rewards[0]).mean())
    std = float((rewards - rewards[0]).std())
    if ended.any() or not std:  # where rewards hardly vary, an episode's length is what counts
        std = max(std, abs(mean) - STEADY * std) or 1.0
    return mean / (1 - decay), std / math.sqrt(1 - decay**2)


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
