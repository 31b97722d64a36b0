"""Tells what actions do from what they only give away.

A logger that sees more than the logs show acts on it. Its choice is then a hint of the hidden state, and a plain fit
credits the action with all that follows. An exploratory action hints at nothing. So the hint of each deliberate action
is an input of its own while the model is fitted, and zero in imagination, where no action is the logger's.
"""

from typing import NamedTuple

import numpy as np
import scipy
import torch
from torch import Tensor, nn

from marl_wm_envs.data.dataset import Dataset
from marl_wm_envs.training.perceptron import fitted_perceptron
from marl_wm_envs.training.trainer import Trainer
from marl_wm_envs.world_model.clone import LAGS, Clone
from marl_wm_envs.world_model.dynamics.latent.identification import Identified, errors_of, identify, recent_past
from marl_wm_envs.world_model.dynamics.latent.kalman import smooth, with_noise, with_one
from marl_wm_envs.world_model.dynamics.latent.runs import Series

MOST_UPDATES, FEWEST_STEPS, MOST_CELLS, NOISE_ITERATIONS = 800, 1000, 30_000_000, 8
# Exploration is a floor under the rate of the unlikeliest actions. It must hold for FLAT of the BINS, within LEEWAY.
BINS, FLAT, LEEWAY = 10, 3, 1.1
FLOORS = (0.02, 0.8)  # as shares of the mean rate: too little exploration to learn from, and nothing else
# Hints count if they remove this share of a reading's error, with this small a chance of doing so by luck.
LEAST_GAIN, LEAST_CAUSE, CHANCE, MOST_REGRESSORS = 0.005, 0.1, 1e-4, 300
LEAST_CURVED = 0.1  # of a usual action's variance. One that is more linear cannot be told from the state.


class Hints(NamedTuple):
    columns: Tensor
    """[steps, agents * width]: each deliberate action less the usual one. In a trial, also who acted deliberately."""
    usual: Tensor
    """[steps, agents * width]: the action that a clone expects."""


def has_trial(data: Dataset) -> bool:
    """Whether the logs mark some actions as randomised, and some as not."""
    return data.randomised is not None and 0 < data.randomised[data.alive[data.step_frames]].mean() < 1


def logged_hints(data: Dataset, most_updates: int, trainer: Trainer) -> Hints | None:
    """None unless some actions are exploratory."""
    if has_trial(data):
        assert data.randomised is not None
        clone = Clone(data, min(most_updates, MOST_UPDATES), trainer, ~data.randomised)
        deliberate = (clone.acting & ~torch.from_numpy(data.randomised)).float()
        departures = ((clone.taken - clone.means) * deliberate[..., None]).flatten(1)
        return Hints(torch.cat([departures, deliberate], 1), clone.means.flatten(1))
    size = data.n_transitions * data.observations[0].size * LAGS
    if not all(data.spec.action_counts) or data.n_transitions < FEWEST_STEPS or size > MOST_CELLS:
        return None
    clone = Clone(data, min(most_updates, MOST_UPDATES), trainer)
    taken, chances = clone.taken, clone.means
    legal = torch.from_numpy(data.masks[data.step_frames]) & clone.acting[..., None]
    if (limit := exploration_limit(chances[legal], taken[legal])) is None:
        return None
    # A timid clone would leave the usual action in the hints, and with it what the visible state foretells.
    bins = chances[legal].argsort().tensor_split(4 * BINS)
    said, rates = ([float(part[rows].mean()) for rows in bins] for part in (chances[legal], taken[legal]))
    calibrated = torch.from_numpy(np.interp(chances, said, scipy.optimize.isotonic_regression(rates).x)).float()
    usual = nn.functional.normalize(calibrated * (chances > limit), 1, 2)
    departures = (taken - usual) * (taken * usual).any(2, keepdim=True) / taken.std(0).clamp(min=0.1)
    return Hints(departures.flatten(1), chances.flatten(1))


def identify_beside(usual: Tensor, series: Series, held: Series, iterations: int) -> Identified:
    """As `identify`, with the `usual` actions [steps, columns] as further inputs that are then dropped.

    They are a curved function of the state. Without them, a linear model would credit the actions with whatever else
    follows that curve, and the network would not learn it.
    """
    before = series.runs.before
    logged = usual[series.runs.steps[before]].double()
    curved = errors_of(with_one(series.readings[before]), logged).var(0) > LEAST_CURVED * logged.var(0)
    further = (usual - logged.mean(0))[:, curved]
    wider = [part._replace(inputs=torch.cat([part.inputs, further[part.runs.steps]], 1)) for part in (series, held)]
    found = identify(wider[0], wider[1], iterations)
    rows = found.model.transition
    model = found.model.changed(transition=torch.cat([rows[: found.model.size + series.inputs.shape[1]], rows[-1:]]))
    for _ in range(0 if found.exact else NOISE_ITERATIONS):
        model = with_noise(model, series, smooth(model, series))
    return found._replace(model=model)


def exploration_limit(chances: Tensor, taken: Tensor) -> float | None:
    """The chance up to which actions are `taken` equally often, whatever a clone's `chances` are. Both are [pairs]."""
    bins = chances.argsort().tensor_split(BINS)
    rates = torch.stack([taken[rows].mean() for rows in bins])
    floor = rates[: FLAT - 1].mean()
    luck = (floor / len(bins[0])).sqrt()
    flat = int((rates <= floor + max((LEEWAY - 1) * floor + luck, 3.5 * luck)).cumprod(0).sum())
    return (
        float(chances[bins[flat - 1]].max()) if flat >= FLAT and FLOORS[0] < floor / rates.mean() < FLOORS[1] else None
    )


def hints_matter(series: Series, hints: Tensor, rewards: Tensor | None, trainer: Trainer) -> bool:
    """Whether `hints` [steps, columns] tell of a next reading, by an F-test.

    A trial also tests its `rewards` [steps, agents]. Its finding is reported, so curves must not pass for a cause.
    """
    runs, readings = series.runs, series.readings.double()
    lags = min(LAGS, MOST_REGRESSORS // (readings.shape[1] + series.inputs.shape[1]))
    given = with_one(recent_past(series, readings, lags), series.inputs)[runs.before]
    hinted = hints[runs.steps[runs.before]].double()
    if (freedom := len(given) - given.shape[1] - hinted.shape[1]) < 1:
        return False
    errors = errors_of(given, readings[runs.after]) * series.seen[runs.after]
    if rewards is not None:
        errors = torch.cat([errors, errors_of(given, rewards[runs.steps[runs.before]].double())], 1)
        unit = errors.std(0).clamp(min=1e-4)
        curves = fitted_perceptron(given.float(), (errors / unit).float(), MOST_UPDATES, trainer)
        errors = errors - unit * curves(given.float()) * (errors != 0)
    before, after = (part.square().mean(0) + 1e-8 for part in (errors, errors_of(errors_of(given, hinted), errors)))
    gain = float((before / after).max()) - 1
    chance = scipy.stats.f.sf(gain * freedom / hinted.shape[1], hinted.shape[1], freedom) * len(before)
    return bool(gain > (LEAST_GAIN if rewards is None else LEAST_CAUSE) and chance < CHANCE)
