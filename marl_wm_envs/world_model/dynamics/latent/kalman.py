"""A linear state-space model with Gaussian noise: its filter, its smoother, and one step of EM. All is in float64.

Covariances are [1, state, state] where all runs share them, and [runs, state, state] where readings have gaps.
"""

from collections.abc import Iterator
from inspect import get_annotations
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from marl_wm_envs.nn.tables import Tables
from marl_wm_envs.world_model.dynamics.latent.runs import Series

# In standard scores. No noise is taken to be smaller, so that every covariance can be inverted.
LEAST_NOISE = 1e-4
RIDGE = 1e-9
STARTS_PER_DIMENSION = 4


class Gaussian(Tables):
    mean: Tensor  # [state]
    covariance: Tensor  # [state, state]

    @classmethod
    def of(cls, samples: Tensor, unsure: Tensor | float = 0.0) -> Self:
        """Of `samples` [rows, state], each of which is itself uncertain by the covariance `unsure`."""
        centred = samples - samples.mean(0)
        return cls(None, mean=samples.mean(0), covariance=floored(centred.T @ centred / len(samples) + unsure))


class StateSpace(Tables):
    """next state = [state, inputs, 1] @ transition + noise, and readings = [state, 1] @ readout + noise."""

    transition: Tensor  # [state + inputs + 1, state]
    process_noise: Tensor  # [state, state]
    readout: Tensor  # [state + 1, sensors]
    sensor_noise: Tensor  # [sensors], variances
    start: Gaussian  # of the state with which a run starts
    usual: Gaussian  # of the state at any moment

    @property
    def size(self) -> int:
        return self.transition.shape[1]

    def changed(self, **values: Tensor | Gaussian) -> "StateSpace":
        return StateSpace(None, **({name: getattr(self, name) for name in get_annotations(StateSpace)} | values))

    def predict(self, mean: Tensor, root: Tensor, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """The next mean and covariance of the first runs, as many as there are `inputs` [runs, inputs]."""
        spread = self.transition[: self.size].T @ root[: len(inputs)]
        return with_one(mean[: len(inputs)], inputs) @ self.transition, spread @ spread.mT + self.process_noise

    def update(self, mean: Tensor, covariance: Tensor, readings: Tensor, seen: Tensor, has_gaps: bool) -> "Belief":
        """Condition on those `readings` [runs, sensors] that are `seen`. The cost is linear in the sensors."""
        loadings, weights = self.readout[:-1], seen / self.sensor_noise
        factor, shared = torch.linalg.cholesky(covariance), weights if has_gaps else 1 / self.sensor_noise[None]
        information = factor.mT @ ((loadings * shared[:, None]) @ loadings.T) @ factor
        inner = torch.linalg.cholesky(information + torch.eye(self.size).to(factor))
        root = torch.linalg.solve_triangular(inner, factor.mT, upper=False).mT
        errors = readings - with_one(mean) @ self.readout
        pull = times((errors * weights) @ loadings.T, root)
        surprise = (errors.square() * weights).sum(1) - pull.square().sum(1) + (seen * self.sensor_noise.log()).sum(1)
        volume = inner.diagonal(dim1=1, dim2=2).log().sum(1) * seen.any(1)
        return Belief(mean + times(pull, root.mT), root, -surprise / 2 - volume)


class Belief(NamedTuple):
    mean: Tensor  # [runs, state]
    root: Tensor  # [1 or runs, state, state]: its product with its transpose is the covariance
    likelihood: Tensor  # [runs]: the logarithm of the readings' density, up to a constant


class Smoothed(NamedTuple):
    """The states given whole runs, and sums of their covariances."""

    states: Tensor  # [moments, state]
    likelihood: float
    first: Tensor  # [state, state], over the starts of the runs
    before: Tensor  # over the starts of the steps
    after: Tensor  # over their ends
    across: Tensor  # of the end of each step with its start
    seen: Tensor  # [sensors or 1, state, state], over the moments at which each sensor was read

    def unexplained(self, model: StateSpace) -> Tensor:
        """[state, state]: the summed covariance of the process noise around its smoothed value."""
        moves = model.transition[: model.size]
        mixed = self.across @ moves
        return self.after - mixed - mixed.T + moves.T @ self.before @ moves


def filtered(model: StateSpace, series: Series) -> Tensor:
    """[moments, state]: the mean of each state, given its past."""
    return torch.cat([b.mean for slices in series.runs.by_group() for *_, b in _forward(model, series, slices, None)])


def _forward(
    model: StateSpace, series: Series, slices: list[slice], offsets: Tensor | None
) -> Iterator[tuple[slice, tuple[Tensor, Tensor], Belief]]:
    """For each age of one group of runs: its moments, their predicted mean and covariance, and the belief."""
    prior = model.start.mean[None], model.start.covariance[None]
    for now, later in zip(slices, [*slices[1:], None], strict=True):
        yield now, prior, (belief := model.update(*prior, series.readings[now], series.seen[now], series.runs.has_gaps))
        if later is not None:
            mean, covariance = model.predict(belief.mean, belief.root, series.inputs[now][: later.stop - later.start])
            prior = mean if offsets is None else mean + offsets[later], covariance


def smooth(model: StateSpace, series: Series, offsets: Tensor | None = None) -> Smoothed:
    """Rauch, Tung and Striebel's smoother. `offsets` [moments, state] are added to the prediction of each moment."""
    runs, size, likelihood = series.runs, model.size, 0.0
    states = series.readings.new_zeros(len(runs.ages), size)
    first, before, after, across = states.new_zeros(4, size, size)
    seen = states.new_zeros(series.seen.shape[1] if runs.has_gaps else 1, size, size)

    def total(covariances: Tensor, count: int) -> Tensor:
        return covariances.mean(0) * count

    for slices in runs.by_group():
        priors, roots = [], []
        for now, prior, belief in _forward(model, series, slices, offsets):
            states[now], likelihood = belief.mean, likelihood + float(belief.likelihood.sum())
            priors.append(prior)
            roots.append(belief.root)

        later = torch.zeros(0)
        for age, now in reversed(list(enumerate(slices))):
            covariance, count = roots[age] @ roots[age].mT, now.stop - now.start
            if age + 1 < len(slices):
                (mean, predicted), going = priors[age + 1], len(priors[age + 1][0])
                gain = torch.linalg.solve(predicted, model.transition[:size].T @ covariance[:going])
                states[now][:going] += times(states[slices[age + 1]] - mean, gain)
                change = gain.mT @ (later - predicted) @ gain
                before += total(covariance[:going] + change, going)
                after += total(later, going)
                across += total(later @ gain, going)
                # A shared covariance is the mean over the runs, which is all that EM needs.
                covariance[:going] += change if runs.has_gaps else change * going / count
            read = series.seen[now].T.double() if runs.has_gaps else series.seen[now].any(1).sum().double().view(1, 1)
            seen += (read @ covariance.flatten(1)).view_as(seen)
            later = covariance
        first += total(later, slices[0].stop - slices[0].start)
    return Smoothed(states, likelihood, first, before, after, across, seen)


def maximised(model: StateSpace, series: Series, found: Smoothed) -> StateSpace:
    """The parameters under which the smoothed states are likeliest."""
    runs, size, states = series.runs, model.size, found.states
    causes = with_one(states[runs.before], series.inputs[runs.before])
    gram, moments = causes.T @ causes, causes.T @ (states[runs.after] - states[runs.before])
    gram[:size, :size] += found.before
    moments[:size] += found.across.T - found.before
    # Changes are fitted, so that a direction which the logs never excite stays as it is.
    transition = solved(gram, moments) + torch.eye(*moments.shape).to(gram)

    design, seen = with_one(states), series.seen.double()
    grams = torch.stack([(design.T * rows) @ design for rows in (seen.T if runs.has_gaps else seen.T[:1])])
    grams[:, :size, :size] += found.seen
    moments = design.T @ (series.readings * seen)
    readout = solved(grams, moments.T[..., None])[..., 0].T if runs.has_gaps else solved(grams[0], moments)
    return with_noise(model.changed(transition=transition, readout=readout), series, found)


def with_noise(model: StateSpace, series: Series, found: Smoothed, offsets: Tensor | None = None) -> StateSpace:
    """The same, for the noise and the start alone."""
    runs, states, loadings = series.runs, found.states, model.readout[:-1]
    misses = residuals(model, series, states) - (0 if offsets is None else offsets[runs.after])
    errors = ((series.readings - with_one(states) @ model.readout) * series.seen).square().sum(0)
    errors += (times(loadings.T, found.seen) * loadings.T).sum(1)
    usual = Gaussian.of(states, found.after / len(misses))
    return model.changed(
        process_noise=floored((misses.T @ misses + found.unexplained(model)) / len(misses)),
        sensor_noise=(errors / series.seen.sum(0).clamp(min=1)).clamp(min=LEAST_NOISE**2),
        start=start_of(states[runs.ages == 0], found.first / (runs.ages == 0).sum(), usual),
        usual=usual,
    )


def start_of(states: Tensor, unsure: Tensor | float, usual: Gaussian) -> Gaussian:
    """Of the first `states` [starts, state]. It counts one usual state too, so that no start is ruled out."""
    if len(states) < STARTS_PER_DIMENSION * states.shape[1]:
        return usual
    return Gaussian.of(states, unsure + usual.covariance / len(states))


def residuals(model: StateSpace, series: Series, states: Tensor) -> Tensor:
    """[transitions, state]: what the linear part leaves of each step between `states` [moments, state]."""
    before = series.runs.before
    return states[series.runs.after] - with_one(states[before], series.inputs[before]) @ model.transition


def floored(covariance: Tensor) -> Tensor:
    values, vectors = torch.linalg.eigh((covariance + covariance.T) / 2)
    return (vectors * values.clamp(min=LEAST_NOISE**2)) @ vectors.T


def solved(gram: Tensor, moments: Tensor) -> Tensor:
    """Least squares from its normal equations, [..., regressors, regressors] and [..., regressors, targets]."""
    ridge = RIDGE * gram.diagonal(dim1=-2, dim2=-1).mean(-1).clamp(min=1)[..., None, None]
    return torch.linalg.solve(gram + ridge * torch.eye(gram.shape[-1]).to(gram), moments)


def with_one(*parts: Tensor) -> Tensor:
    """[rows, columns] joined, and then a column of ones."""
    return nn.functional.pad(torch.cat(parts, 1), (0, 1), value=1)


def times(rows: Tensor, matrices: Tensor) -> Tensor:
    """Each of `rows` [rows, a] times its own of `matrices` [1 or rows, a, b]."""
    return rows @ matrices[0] if len(matrices) == 1 else (rows[:, None] @ matrices)[:, 0]
