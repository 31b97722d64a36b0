"""Replays logged actions in a model, and scores what it forecasts. Fitting, its choices and the report share this."""

from typing import NamedTuple, Self

import numpy as np
import torch

from marl_wm_envs.core.scaling import scale_of
from marl_wm_envs.data.dataset import Dataset
from marl_wm_envs.world_model.dynamics.base import Dynamics
from marl_wm_envs.world_model.frames import ModelState

BAND, BAND_PATHS = 0.9, 19  # a twentieth path of the same law lies between the extremes of 19 with that chance
BAND_HORIZONS = (1, 5, 20)
# In standard deviations. A forecast is blurred by each of these widths, so that exact and rough ones compare.
BLURS = (0.003, 0.03, 0.3)
TIED = 1e-4
ENOUGH_STEPS = 5000


class Replay(NamedTuple):
    """All are [paths, starts, steps, ...], and zero past the end of a stretch."""

    expected: np.ndarray  # [..., frame columns]
    frames: np.ndarray  # [..., frame columns]
    rewards: np.ndarray  # [..., agents]
    alive: np.ndarray  # [..., agents]


def replay(
    dynamics: Dynamics, data: Dataset, rows: np.ndarray, lengths: np.ndarray, paths: int, generator: torch.Generator
) -> Replay:
    """Feed `lengths` [starts] logged actions from the steps `rows` on. Agents live as long as they did in the logs."""
    device, spec, (rows, lengths) = generator.device, dynamics.spec, (np.tile(part, paths) for part in (rows, lengths))
    widths = dynamics.frame_size, dynamics.frame_size, spec.n_agents, spec.n_agents
    arrays = [np.zeros((len(rows), lengths.max(), width), spec.dtype) for width in widths]
    state, going = dynamics.logged_states(data, rows, generator), np.arange(len(rows))
    for step in range(lengths.max()):
        state = state.take(torch.from_numpy(lengths[going] > step).to(device))
        going = going[lengths[going] > step]
        at = rows[going] + step
        logged = data.alive[data.step_frames[at]], data.actions[at].astype(spec.action_dtype)
        acting, actions = (torch.from_numpy(part).to(device) for part in logged)
        found = dynamics.predict(state._replace(alive=acting), actions, generator)
        state = ModelState.of(found.frame, found.alive, state.steps + 1, found.memory)
        mean = found.frame if found.expected_frame is None else found.expected_frame
        for array, part in zip(arrays, (mean, found.frame, found.rewards, found.alive), strict=True):
            array[going, step] = part.cpu().numpy()
    return Replay(*(array.reshape(paths, -1, *array.shape[1:]) for array in arrays))


def stretches(data: Dataset, rows: np.ndarray, count: int, steps: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Up to `count` random ones of the sorted `rows`, and for how many `steps` each goes on with logged frames."""
    remaining = run_lengths(data, rows)
    remaining -= ~data.logged_frames[data.step_frames[rows + remaining - 1] + 1]
    chosen = np.random.default_rng(seed).permutation(np.flatnonzero(remaining))[:count]
    return rows[chosen], np.minimum(remaining[chosen], steps)


def run_lengths(data: Dataset, rows: np.ndarray) -> np.ndarray:
    """[rows]: how many of the sorted steps `rows` follow each other in one episode, from each on."""
    lasts = np.flatnonzero(np.diff(data.step_frames[rows], append=-1) != 1)
    return np.repeat(lasts + 1, np.diff(lasts, prepend=-1)) - np.arange(len(rows))


class Score(NamedTuple):
    """Of forecasts on held-out steps. The features count for half, and the rewards and endings for the other half."""

    error: float
    """The root mean square error of the forecasts' mean, in standard deviations of the logs."""
    likelihood: float
    """The mean logarithm of the forecasts' density at what was logged."""

    @property
    def loss(self) -> float:
        """Both in nats: the logarithm of an error is the loss of a Gaussian that is as wide."""
        return float(np.log(self.error + BLURS[0]) - self.likelihood) / 2


class Forecasts(NamedTuple):
    """A column is a feature, or then an agent's reward or whether it is alive. Only those that vary are counted."""

    errors: np.ndarray  # [paths, starts, steps, columns], in standard deviations of the logs
    counted: np.ndarray  # [starts, steps, columns]
    features: int

    @classmethod
    def of(
        cls, dynamics: Dynamics, data: Dataset, rows: np.ndarray, lengths: np.ndarray, paths: int, seed: int = 0
    ) -> Self:
        """For the stretches of `lengths` [starts] steps from the steps `rows`."""
        format, size = dynamics.format, dynamics.format.observation_offsets[-1]

        def logged(steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            later, acting = data.step_frames[steps] + 1, data.alive[data.step_frames[steps]]
            frames = format.logged(data, later)[:, :size]
            shown = (acting[:, format.owners] | (format.owners < 0))[:, :size] & data.logged_frames[later, None]
            return np.hstack([frames, data.rewards[steps], data.alive[later]]), np.hstack([shown, acting, acting])

        values, real = logged(np.random.default_rng(0).permutation(data.n_transitions)[:ENOUGH_STEPS])
        std = np.array([scale_of(v[r]).std if r.any() else 0.0 for v, r in zip(values.T, real.T, strict=True)])
        found = replay(dynamics, data, rows, lengths, paths, torch.Generator(format.limits.device).manual_seed(seed))
        ahead = np.arange(lengths.max())
        values, real = logged((rows[:, None] + np.minimum(ahead, lengths[:, None] - 1)).ravel())
        errors = np.concatenate([found.frames[..., :size], found.rewards, found.alive], 3)
        errors -= values.reshape(errors.shape[1:])
        errors /= np.where(std > 0, std, np.inf)
        counted = real.reshape(errors.shape[1:]) & (std > 0) & (ahead < lengths[:, None])[..., None]
        return cls(errors.astype(np.float32, copy=False), counted, size)

    def of_features(self, columns: np.ndarray) -> Self:
        """With only those features counted."""
        return self._replace(counted=self.counted & np.isin(np.arange(self.counted.shape[2]), columns))

    def feature_error(self) -> float:
        """A geometric mean over the horizons, so that far ones, at which any model is lost, do not decide alone."""
        pairs = zip(np.moveaxis(self.errors, 2, 0), self.counted.swapaxes(0, 1), strict=True)
        found = [_error_of_mean(e[..., : self.features][:, c[:, : self.features]].clip(-5, 5)) for e, c in pairs]
        return float(np.exp(np.log(np.add(found, TIED)).mean()))

    def _counted(self, columns: slice) -> np.ndarray:
        """[paths, entries]. A missing reading may be written as -999, and is then one miss among others."""
        return self.errors[..., columns][:, self.counted[..., columns]].clip(-5, 5)

    def score(self) -> Score:
        errors, likelihoods = [], []
        for columns in (slice(self.features), slice(self.features, None)):
            if (found := self._counted(columns)).size:
                errors.append(_error_of_mean(found))
                densities = [(blur / (blur**2 + np.square(found))).mean(0) / np.pi for blur in BLURS]
                likelihoods.append(np.log(np.mean(densities, 0)).mean())
        if not errors:
            return Score(0.0, 0.0)
        return Score(float(np.exp(np.log(np.add(errors, BLURS[0])).mean()) - BLURS[0]), float(np.mean(likelihoods)))

    def coverage(self) -> dict[int, float]:
        """By horizon: the share of logged features within the paths' band. A tie takes a random rank."""
        found = {}
        for horizon in (h for h in BAND_HORIZONS if h <= len(self.counted[0])):
            errors = self.errors[:, :, horizon - 1, : self.features][:, self.counted[:, horizon - 1, : self.features]]
            if errors.size:
                outside = (errors >= -TIED).all(0).astype(float) + (errors <= TIED).all(0)
                found[horizon] = float(1 - (outside / (1 + (abs(errors) <= TIED).sum(0))).mean())
        return found


def squared_error_of_mean(errors: np.ndarray) -> np.ndarray:
    """An unbiased estimate [...] of the squared error of a model's mean, from those of its samples [draws, ...].

    The mean of a few samples still has some of their noise, which is taken off. Single estimates may be negative.

    >>> float(squared_error_of_mean(np.array([1.0, 3.0])))
    3.0
    """
    return np.square(errors.mean(0)) - (errors.var(0, ddof=1) / len(errors) if len(errors) > 1 else 0)


def _error_of_mean(errors: np.ndarray) -> float:
    """The root mean square of the mean of `errors` [paths, entries], less what is due to there being few paths."""
    squares = squared_error_of_mean(errors)
    return float(np.sqrt(max(squares.mean(), 0))) if squares.size else 0.0


def band_stretches(data: Dataset, rows: np.ndarray, count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """As `stretches`, but half of them are the longest that there are, so that far horizons are measured too."""
    starts, lengths = stretches(data, rows, len(rows), max(BAND_HORIZONS), seed)
    kept = np.union1d(np.argsort(-lengths, kind="stable")[: count // 2], np.arange(len(starts))[: count // 2])
    return starts[kept], lengths[kept]
