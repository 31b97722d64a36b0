"""Finds the linear model of some sensors: whether they are noisy, how much is hidden, and how the state moves."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import scipy
import torch
from torch import Tensor

from marl_wm_envs.world_model.dynamics.latent.kalman import (
    LEAST_NOISE,
    Gaussian,
    StateSpace,
    filtered,
    floored,
    maximised,
    smooth,
    solved,
    start_of,
    with_one,
)
from marl_wm_envs.world_model.dynamics.latent.regression import ridge
from marl_wm_envs.world_model.dynamics.latent.runs import Series

MOST_LAGS, MOST_REGRESSORS, ROWS_PER_REGRESSOR = 12, 256, 8
MOST_HIDDEN = 32
CORRELATIONS = (0.9, 0.5, 0.0)  # each gives a candidate: the directions of the past that predict the future this well
# A sensor that the past cannot explain at all may be noise or a fresh draw. A reward can only depend on the latter.
UNEXPLAINED = 0.7
LEAST_GAIN = 0.01  # in nats for each reading, for which a larger state is preferred
LEAST_EXACT = 0.4  # of the steps
AUTOREGRESSIVE_LAGS, MOST_AUTOREGRESSIVE, FORECAST_STEPS = (2, 3, 5, 8, 12), 64, 10
LEAST_LEAD = 0.03  # of the forecast error, by which one of those must beat the state-space model
WAVES, CURVED_LEAD = 256, 0.9  # random Fourier features, and the share of the squared error that they must get under
TRIAL_SHARE = 0.15  # of the iterations of EM


class Identified(NamedTuple):
    model: StateSpace
    exact: bool = False  # the state is the readings, and most steps follow the linear part to within rounding


def identify(series: Series, held: Series, iterations: int, noisy: bool = True) -> Identified:
    """Tries the readings themselves as the state, then with some of their past, and as `noisy` views of a state."""
    readings = _filled(series)
    direct = readings @ whitening(readings, LEAST_NOISE)
    if (exact := _exact_transition(series, direct)) is not None:
        return Identified(_aligned(_fitted_to(series, direct, readings).changed(transition=exact)), True)

    best, highest, count = None, -np.inf, float(series.seen.sum() + held.seen.sum())
    for model in sorted(_candidates(series, readings, direct, noisy), key=lambda model: model.size):
        model, likelihood = _improved(model, series, round(TRIAL_SHARE * iterations))
        # Few episodes are held out, so the others count too, less Akaike's penalty for the model's parameters.
        likelihood += smooth(model, held).likelihood - model.transition.numel() - model.size * readings.shape[1]
        if best is None or likelihood > highest + LEAST_GAIN * count:
            best, highest = model, likelihood
    assert best is not None
    if _is_only_nonlinear(best, series, held):
        return Identified(_aligned(_fitted_to(series, direct, readings)))
    rivals = [_improved(best, series, iterations)[0], *_autoregressions(series, readings, direct)]
    errors = [np.sqrt(_forecast_error(model, series) * _forecast_error(model, held)) for model in rivals]
    return Identified(_aligned(rivals[np.argmin(errors) if min(errors) < (1 - LEAST_LEAD) * errors[0] else 0]))


def _is_only_nonlinear(model: StateSpace, series: Series, held: Series) -> bool:
    """Whether a curved function of the present readings predicts held-out ones better than `model` does from the past.

    A linear model passes curvature off as noise and hidden states, which would then hinder the network.
    """
    generator, width = torch.Generator().manual_seed(0), series.readings.shape[1] + series.inputs.shape[1]
    waves = torch.randn(width + 1, WAVES, generator=generator).double() / width**0.5
    sides = []
    for part in (series, held):
        (before, after), readings = _known_steps(part), _filled(part)
        causes = torch.cat([readings, part.inputs], 1)[before]
        sides += [torch.cat([causes, (with_one(causes) @ waves + torch.arange(WAVES)).sin()], 1), readings[after]]
    if len(sides[0]) < WAVES or not len(after):
        return False
    curved = with_one(sides[2]) @ ridge(*sides).double()
    linear = with_one(with_one(filtered(model, held), held.inputs)[before] @ model.transition) @ model.readout
    errors = [((guess - sides[3]) * held.seen[after]).square().mean(0) + LEAST_NOISE**2 for guess in (curved, linear)]
    return bool((errors[0] / errors[1]).log().mean() < np.log(CURVED_LEAD))


def _autoregressions(series: Series, readings: Tensor, direct: Tensor) -> Iterator[StateSpace]:
    """Plain linear fits with lags, so that the choice is never worse than they are. The state is the recent past."""
    width = direct.shape[1] + series.inputs.shape[1]
    for lags in AUTOREGRESSIVE_LAGS:
        if lags * width <= min(MOST_AUTOREGRESSIVE, len(series.runs.after) // ROWS_PER_REGRESSOR):
            yield _fitted_to(series, recent_past(series, direct, lags), readings)


def recent_past(series: Series, values: Tensor, lags: int) -> Tensor:
    """[moments, columns]: the latest `lags` of `values` [moments, width], and the inputs between them."""
    runs, at, parts = series.runs, np.arange(len(values)), [values]
    for lag in range(1, lags):
        at = runs.previous[at]
        parts += [values[at], series.inputs[at] * torch.from_numpy(runs.ages >= lag)[:, None]]
    return torch.cat(parts, 1)


def _forecast_error(model: StateSpace, series: Series) -> float:
    """The root mean square error of the readings, in forecasts of up to FORECAST_STEPS steps from filtered states."""
    runs, states, squares, count = series.runs, filtered(model, series), 0.0, 1.0
    later = np.full(len(states), -1)
    later[runs.before] = runs.after
    # The first moments of a run, whose past is unknown, would hide what a long memory gains.
    at = np.flatnonzero(runs.ages >= min(MOST_LAGS, runs.ages.max() // 3))
    states = states[at]
    for _ in range(FORECAST_STEPS):
        going = np.flatnonzero(later[at] >= 0)
        states, at = states[going], at[going]
        states, at = with_one(states, series.inputs[at]) @ model.transition, later[at]
        squares += float(((with_one(states) @ model.readout - series.readings[at]) * series.seen[at]).square().sum())
        count += float(series.seen[at].sum())
    return (squares / count) ** 0.5


def _improved(model: StateSpace, series: Series, iterations: int) -> tuple[StateSpace, float]:
    """By EM, with its log-likelihood."""
    found = smooth(model, series)
    for _ in range(iterations):
        model = maximised(model, series, found)
        last, found = found, smooth(model, series)
        if found.likelihood - last.likelihood < 1e-5 * float(series.seen.sum()):
            break
    return model, found.likelihood


def _candidates(series: Series, readings: Tensor, direct: Tensor, noisy: bool) -> Iterator[StateSpace]:
    """Hidden states are canonical variates of the past and the future (Larimore)."""
    yield (plain := _fitted_to(series, direct, readings))
    runs, inputs = series.runs, series.inputs
    regressors = min(MOST_REGRESSORS, len(runs.after) // ROWS_PER_REGRESSOR)
    lags = min(max(regressors // (direct.shape[1] + inputs.shape[1]), 2), MOST_LAGS, max(runs.ages.max() // 4, 2))
    later = [np.flatnonzero(runs.ages >= 2 * lags - 1)]
    if len(later[0]) < 2 * lags * (direct.shape[1] + inputs.shape[1]):
        return
    for _ in range(lags):
        later.insert(0, runs.previous[later[0]])
    past, now = recent_past(series, direct, lags), later[0]
    future, planned = torch.cat([direct[at] for at in later[1:]], 1), torch.cat([inputs[at] for at in later[:-1]], 1)

    for hidden in _variates(past[now], future, with_one(planned, direct[now]), MOST_HIDDEN):
        yield _fitted_to(series, torch.cat([direct, past @ hidden], 1), readings)
    if not noisy:
        return
    one_step = (plain.readout[:-1].T @ plain.process_noise * plain.readout[:-1].T).sum(1)
    for directions in _variates(past[now], future, with_one(planned), direct.shape[1] + MOST_HIDDEN):
        states = past @ directions
        fresh = errors_of(with_one(states), readings).square().mean(0) > UNEXPLAINED
        model = _fitted_to(series, torch.cat([states, readings[:, fresh]], 1), readings)
        # EM is slow to leave a noise of zero.
        yield model.changed(sensor_noise=torch.maximum(model.sensor_noise, 0.1 * one_step * ~fresh))


def _variates(past: Tensor, future: Tensor, given: Tensor, most: int) -> Iterator[Tensor]:
    """Ever more directions [past's columns, count] that tell of the `future` beyond what is `given`."""
    past, future = errors_of(given, past), errors_of(given, future)
    of_past, of_future = whitening(past, LEAST_NOISE), whitening(future, LEAST_NOISE)
    directions, correlations, _ = torch.linalg.svd(of_past.T @ (past.T @ future / len(past)) @ of_future, False)
    # Unrelated columns correlate up to this edge by chance alone.
    chance = 1.1 * (of_past.shape[1] ** 0.5 + of_future.shape[1] ** 0.5) / max(len(past) - given.shape[1], 1) ** 0.5
    for count in sorted({min(int((correlations > max(least, chance)).sum()), most) for least in CORRELATIONS} - {0}):
        yield of_past @ directions[:, :count]


def _fitted_to(series: Series, states: Tensor, readings: Tensor) -> StateSpace:
    """By least squares, as if `states` [moments, state] were known."""
    runs, known = series.runs, series.seen.any(1)
    if not torch.allclose(torch.atleast_2d(states.T.cov(correction=0)), torch.eye(states.shape[1]).double(), atol=1e-6):
        states = states @ whitening(states, LEAST_NOISE)
    before, after = _known_steps(series)
    causes, design = with_one(states[before], series.inputs[before]), with_one(states[known])
    changes = solved(causes.T @ causes, causes.T @ (states[after] - states[before]))
    misses = states[after] - states[before] - causes @ changes
    readout, usual = solved(design.T @ design, design.T @ readings[known]), Gaussian.of(states)
    return StateSpace(
        None,
        transition=changes + torch.eye(*changes.shape),
        process_noise=floored(misses.T @ misses / max(len(misses), 1)),
        readout=readout,
        sensor_noise=(readings[known] - design @ readout).square().mean(0).clamp(min=LEAST_NOISE**2),
        start=start_of(states[runs.ages == 0], 0.0, usual),
        usual=usual,
    )


def _exact_transition(series: Series, states: Tensor) -> Tensor | None:
    """One that gives most steps between `states` [moments, state] exactly, as for bodies that now and then collide."""
    before, after = _known_steps(series)
    causes, changes = with_one(states[before], series.inputs[before]), states[after] - states[before]
    if len(causes) < 4 * causes.shape[1]:
        return None
    trust = torch.ones(len(causes)).double()
    for attempt in range(24):  # least absolute deviations first, then ever less patience with outliers
        weighted = causes.T * trust / trust.mean()
        errors = (causes @ solved(weighted @ causes, weighted @ changes) - changes).norm(dim=1)
        trust = 1 / errors.clamp(min=max(LEAST_NOISE, float(errors.quantile(0.3)))) ** (1 if attempt < 10 else 2)
    if (fits := errors < LEAST_NOISE).double().mean() < LEAST_EXACT:
        return None
    moves = solved(causes[fits].T @ causes[fits], causes[fits].T @ changes[fits])
    return moves + torch.eye(*moves.shape)


def _aligned(model: StateSpace) -> StateSpace:
    """The same model, with denoised sensors as the first axes of its state. A network learns best from those."""
    size, root = model.size, torch.linalg.cholesky(model.usual.covariance)
    signals = root.T @ model.readout[:-1]
    chosen = pivots(signals, 0.05)
    hidden = torch.linalg.svd(signals[:, chosen])[0][:, len(chosen) :]
    forth = torch.cat([model.readout[:-1, chosen], torch.linalg.solve(root.T, hidden)], 1)
    back, mean = torch.linalg.inv(forth), model.usual.mean
    moves, inputs, drift = model.transition.split([size, len(model.transition) - size - 1, 1])

    def moved(gaussian: Gaussian) -> Gaussian:
        covariance = floored(forth.T @ gaussian.covariance @ forth)
        return Gaussian(None, mean=(gaussian.mean - mean) @ forth, covariance=covariance)

    return model.changed(
        transition=torch.cat([back @ moves, inputs, drift + mean @ moves - mean]) @ forth,
        process_noise=floored(forth.T @ model.process_noise @ forth),
        readout=torch.cat([back @ model.readout[:-1], with_one(mean[None]) @ model.readout]),
        start=moved(model.start),
        usual=moved(model.usual),
    )


def pivots(columns: Tensor, least: float) -> list[int]:
    """Those `columns` that span the others, up to a length of `least`."""
    _, triangle, order = scipy.linalg.qr(columns.numpy(), mode="economic", pivoting=True)
    return sorted(order[: (abs(triangle.diagonal()) > least).sum()].tolist())


def whitening(rows: Tensor, least: float) -> Tensor:
    """[columns, rank]: to uncorrelated scores, without the directions whose standard deviation is under `least`."""
    centred = rows - rows.mean(0)
    variances, directions = torch.linalg.eigh(centred.T @ centred / len(rows))
    kept = variances > least**2
    return directions[:, kept] / variances[kept].sqrt()


def errors_of(design: Tensor, targets: Tensor) -> Tensor:
    """What least squares on `design` [rows, regressors] leaves of `targets` [rows, columns]."""
    return targets - design @ solved(design.T @ design, design.T @ targets)


def _known_steps(series: Series) -> tuple[np.ndarray, np.ndarray]:
    """The moments before and after each step at whose end something was read."""
    after = series.runs.after[series.seen.any(1).numpy()[series.runs.after]]
    return series.runs.previous[after], after


def _filled(series: Series) -> Tensor:
    """[moments, sensors]: each missing reading is the last one that was seen, or else the mean."""
    filled = series.readings * series.seen
    for age in range(1, series.runs.ages.max() + 1):
        now = np.flatnonzero(series.runs.ages == age)
        filled[now] = torch.where(series.seen[now], filled[now], filled[series.runs.previous[now]])
    return filled
