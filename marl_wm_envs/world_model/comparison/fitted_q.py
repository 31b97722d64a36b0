"""Fitted Q evaluation, which values a policy from the logged steps alone. It is linear in a network's features."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from marl_wm_envs.data.dataset import Dataset
from marl_wm_envs.nn.scaler import Scaler
from marl_wm_envs.training.perceptron import fitted_perceptron
from marl_wm_envs.training.trainer import Trainer
from marl_wm_envs.world_model.clone import Clone

UPDATES, LIMIT = 1500, 5.0
DISCOUNTS = (0.0, 0.7, 0.95)  # of the returns that the features are trained to predict
RIDGES = (1e-3, 1e-2, 1e-1, 1.0)  # the first under which the values stay possible is used
MOST_LINEAR = 200


class Frames(NamedTuple):
    """Laid out as in a Dataset. Each follows from the logged frame before it."""

    states: np.ndarray
    observations: np.ndarray
    masks: np.ndarray
    alive: np.ndarray


class Opinion(NamedTuple):
    """The arrays are [episodes], and add up to an error. Their spread gives its standard error."""

    value: float
    noise: np.ndarray
    model_error: np.ndarray
    """How much higher the value would be if each step had gone as a model says."""
    unexplained: float
    """The standard deviation of a step's outcome around its Q."""


class FittedQ:
    """Returns are undiscounted, so each number of steps to go has its own weights.

    Args:
        data: The logs.
        usable: [steps], those to learn from.
        allowed: [episodes], how many steps each may take.
        clone: Of these logs, which writes the actions.
        hints: [steps, columns], as the latent model has them. They are zero for the policies that are valued.
    """

    def __init__(
        self, data: Dataset, usable: np.ndarray, allowed: np.ndarray, clone: Clone, hints: Tensor, trainer: Trainer
    ) -> None:
        self.data, self.allowed, self.clone, now = data, allowed, clone, data.step_frames
        self.rows = np.flatnonzero(usable & (data.logged_frames[now + 1] | data.team_ended))
        self.scale = Scaler.fit(self._joined(data)[now], True, data.spec.dtype, LIMIT)
        self.rewards, self.hints = data.team_rewards.clip(*np.sort(data.team_rewards[usable])[[0, -1]]), hints.shape[1]
        inputs = self._inputs(Frames(data.states, data.observations, data.masks, data.alive), now, clone.taken)
        self.linear = torch.randperm(inputs.shape[1])[:MOST_LINEAR]
        self.layers = fitted_perceptron(
            torch.cat([inputs, hints], 1)[self.rows], self._returns()[self.rows], UPDATES, trainer
        )
        features = self._features(inputs[self.rows], hints[self.rows])
        self.design, self.gram = features, features.T @ features / len(features)

    def opinion(
        self, actions: np.ndarray, imagined: Frames, its_actions: np.ndarray, paid: np.ndarray
    ) -> Opinion | None:
        """None if the values run away.

        A policy takes `actions` [frames, agents, ...] at the logged frames, and `its_actions` at a model's `imagined`
        ones, on the way to which that pays `paid` [steps].
        """
        data, later = self.data, self.data.step_frames[self.rows] + 1
        logged = Frames(data.states, data.observations, data.masks, data.alive)
        first, real = (self._under(logged, at, actions) for at in (data.first_frames, later))
        modelled, rewards = self._under(imagined, later, its_actions), torch.from_numpy(self.rewards[self.rows])
        steps, count = int(self.allowed.max()), len(later)
        moments = self.design.T @ torch.cat([rewards[:, None], real], 1) / count
        lowest, highest = steps * rewards.min().clamp(max=0), steps * rewards.max().clamp(min=0)
        for ridge in RIDGES:
            inverse = torch.linalg.inv(self.gram + ridge * torch.diag(1.0 - torch.eye(len(self.gram))[0]))
            base, moves = inverse @ moments[:, 0], inverse @ moments[:, 1:]
            weights = [0 * base]
            for _ in range(steps):
                weights.append(base + moves @ weights[-1])
            table = torch.stack(weights)
            values = (first * table[self.allowed]).sum(1)
            if lowest <= values.quantile(0.02) and values.quantile(0.98) <= highest:
                break
        else:
            return None
        # Each logged step counts as often as the policy would take one like it.
        visits = [0 * base]
        for left in range(steps, 0, -1):
            visits.append(first[self.allowed == left].sum(0) / len(first) + moves.T @ visits[-1])
        shares = self.design @ (inverse @ torch.stack(visits[:0:-1]).T) / count
        surprises = rewards[:, None] + real @ table[:-1].T - self.design @ table[1:].T
        errors = (torch.from_numpy(paid[self.rows]) - rewards)[:, None] + (modelled - real) @ table[:-1].T
        episodes = data.step_episodes[self.rows]
        noise, error = (np.bincount(episodes, (shares * part).sum(1), data.n_episodes) for part in (surprises, errors))
        return Opinion(float(values.mean()), noise, error, float(surprises.square().mean().sqrt()))

    def _joined(self, frames: Frames | Dataset) -> np.ndarray:
        return np.hstack([frames.states, frames.alive])

    def _inputs(self, frames: Frames, at: np.ndarray, codes: Tensor) -> Tensor:
        """The last change and the last action count too, or an effect that shows only later would be missed."""
        data = self.data
        episodes = np.searchsorted(data.first_frames, at, "right") - 1
        has_past = at > data.first_frames[episodes]
        now, before = (
            self.scale(torch.from_numpy(part)) for part in (self._joined(frames)[at], self._joined(data)[at - has_past])
        )
        last = self.clone.taken[at - episodes - 1] * torch.from_numpy(has_past)[:, None, None]
        return torch.cat([now, now - before, last.flatten(1), codes.flatten(1)], 1)

    def _under(self, frames: Frames, at: np.ndarray, actions: np.ndarray) -> Tensor:
        """[at, features], which are zero where the task has ended."""
        inputs = self._inputs(frames, at, self.clone.codes(actions[at], frames.alive[at]))
        return self._features(inputs, torch.zeros(len(at), self.hints)) * torch.from_numpy(frames.alive[at]).any(
            1, True
        )

    def _features(self, inputs: Tensor, hints: Tensor) -> Tensor:
        first = self.layers[:2](torch.cat([inputs, hints], 1))
        parts = [torch.ones(len(inputs), 1), inputs[:, self.linear], hints, first, self.layers[2:4](first)]
        return torch.cat(parts, 1).double()

    def _returns(self) -> Tensor:
        """[steps, discounts], of rewards in standard scores."""
        scores, ages = (self.rewards - self.rewards.mean()) / (self.rewards.std() or 1), self.data.step_ages
        returns = np.repeat(scores[:, None], len(DISCOUNTS), 1)
        for age in range(ages.max(), 0, -1):
            rows = np.flatnonzero(ages == age)
            returns[rows - 1] += DISCOUNTS * returns[rows]
        return torch.from_numpy(returns / returns.std(0).clip(1e-9)).float()
