"""Tells what actions do from what they only give away.

A logger that sees more than the logs show acts on it. Its choice is then a hint of the hidden state, and a plain fit
credits the action with all that follows. An exploratory action hints at nothing. So the hint of each deliberate action
is an input of its own while the model is fitted, and zero in imagination, where no action is the logger's.
"""

from itertools import pairwise
from typing import Any

import numpy as np
import scipy
import torch
from torch import Tensor, nn

from marl_wm_envs.data.dataset import Dataset
from marl_wm_envs.nn.layers import EnsembleLinear
from marl_wm_envs.nn.optimiser import Optimiser
from marl_wm_envs.nn.scaler import Scaler
from marl_wm_envs.training.loop import Loop
from marl_wm_envs.training.trainer import Trainer
from marl_wm_envs.world_model.dynamics.latent.identification import errors_of, recent_past
from marl_wm_envs.world_model.dynamics.latent.kalman import with_one
from marl_wm_envs.world_model.dynamics.latent.runs import Series
from marl_wm_envs.world_model.frames import FrameFormat

LAGS, WIDTH, BATCH_SIZE, MOST_UPDATES, LEARNING_RATE, WEIGHT_DECAY, LIMIT = 3, 64, 128, 800, 1e-2, 0.5, 8.0
FEWEST_STEPS, MOST_CELLS = 1000, 30_000_000
# Exploration is a floor under the rate of the unlikeliest actions. It must hold for FLAT of the BINS, within LEEWAY.
BINS, FLAT, LEEWAY = 10, 3, 1.1
FLOORS = (0.02, 0.8)  # as shares of the mean rate: too little exploration to learn from, and nothing else
# Hints count if they remove this share of a reading's error, with this small a chance of doing so by luck.
LEAST_GAIN, CHANCE, MOST_REGRESSORS = 0.005, 1e-4, 300


def logged_hints(format: FrameFormat, data: Dataset, most_updates: int, trainer: Trainer) -> Tensor | None:
    """[steps, agents * width]: each deliberate action less the usual one. None unless others are exploratory."""
    size = data.n_transitions * data.observations[0].size * LAGS
    if not all(data.spec.action_counts) or data.n_transitions < FEWEST_STEPS or size > MOST_CELLS:
        return None
    acting = torch.from_numpy(data.alive[data.step_frames])
    taken = format.encode_actions(torch.from_numpy(data.actions), acting).float()
    legal = torch.from_numpy(data.masks[data.step_frames]) & acting[..., None]
    chances = _cloned(data, taken, legal, min(most_updates, MOST_UPDATES), trainer)
    if (limit := exploration_limit(chances[legal], taken[legal])) is None:
        return None
    usual = nn.functional.normalize(chances * (chances > limit), 1, 2)
    return ((taken - usual) * (taken * usual).any(2, keepdim=True) / taken.std(0).clamp(min=0.1)).flatten(1)


def exploration_limit(chances: Tensor, taken: Tensor) -> float | None:
    """The chance up to which actions are `taken` equally often, whatever a clone's `chances` are. Both are [pairs]."""
    bins = chances.argsort().tensor_split(BINS)
    rates = torch.stack([taken[rows].mean() for rows in bins])
    floor = rates[: FLAT - 1].mean()
    flat = int((rates <= LEEWAY * floor + (floor / len(bins[0])).sqrt()).cumprod(0).sum())
    return (
        float(chances[bins[flat - 1]].max()) if flat >= FLAT and FLOORS[0] < floor / rates.mean() < FLOORS[1] else None
    )


def hints_matter(series: Series, hints: Tensor) -> bool:
    """Whether `hints` [steps, columns] tell of a next reading beyond the actions and the past, by an F-test."""
    runs, readings = series.runs, series.readings.double()
    lags = min(LAGS, MOST_REGRESSORS // (readings.shape[1] + series.inputs.shape[1]))
    given = with_one(recent_past(series, readings, lags), series.inputs)[runs.before]
    hinted = hints[runs.steps[runs.before]].double()
    if (freedom := len(given) - given.shape[1] - hinted.shape[1]) < 1:
        return False
    errors = errors_of(given, readings[runs.after]) * series.seen[runs.after]
    before, after = (part.square().mean(0) + 1e-8 for part in (errors, errors_of(errors_of(given, hinted), errors)))
    gain = float((before / after).max()) - 1
    chance = scipy.stats.f.sf(gain * freedom / hinted.shape[1], hinted.shape[1], freedom) * len(before)
    return bool(gain > LEAST_GAIN and chance < CHANCE)


def _cloned(data: Dataset, taken: Tensor, legal: Tensor, updates: int, trainer: Trainer) -> Tensor:
    """[steps, agents, width]: the chance of each action, by a clone of the other half of the episodes."""
    steps, ages = np.arange(data.n_transitions), data.step_ages
    frames = [data.observations[data.step_frames - np.minimum(lag, ages)] for lag in range(LAGS)]
    seen = np.concatenate([frames[0], *(later - earlier for later, earlier in pairwise(frames))], 2)
    scores = Scaler.fit(seen, legal.any(2, keepdim=True).numpy(), data.spec.dtype, LIMIT)(torch.from_numpy(seen))
    names = torch.eye(data.spec.n_agents).expand(len(steps), -1, -1)
    inputs = torch.cat([scores, taken[steps - 1] * torch.from_numpy(ages > 0)[:, None, None], names], 2)
    side = torch.from_numpy(data.step_episodes % 2 if data.n_episodes > 1 else 2 * steps // len(steps))
    halves = [(side == half).nonzero()[:, 0] for half in (0, 1)]
    network = nn.Sequential(
        EnsembleLinear(2, inputs.shape[2], WIDTH), nn.SiLU(), EnsembleLinear(2, WIDTH, taken.shape[2])
    )
    optimiser = Optimiser(network, LEARNING_RATE, updates, WEIGHT_DECAY)

    def log_chances(rows: Tensor) -> Tensor:
        return network(inputs[rows]).masked_fill(~legal[rows], -1e4).log_softmax(3)

    def step(index: int) -> dict[str, Any]:
        rows = torch.stack([half[torch.randint(len(half), (BATCH_SIZE,))] for half in halves])
        optimiser.minimise(loss := -(log_chances(rows) * taken[rows]).sum(3).mean())
        return {"loss": loss}

    trainer.train(Loop(name="clone", steps=updates, step=step, networks=network, state={"optimiser": optimiser}))
    with torch.no_grad():
        both = torch.cat([log_chances(rows.expand(2, -1)) for rows in torch.from_numpy(steps).split(4096)], 1)
    return both[1 - side, steps].exp()
