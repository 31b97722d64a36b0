"""Chooses the kind of dynamics and its history for the user, by what forecasts held-out episodes best."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from marl_wm_envs.core.errors import ConfigError, DivergenceError
from marl_wm_envs.core.scaling import ENOUGH_ROWS, few_values
from marl_wm_envs.data.dataset import Dataset
from marl_wm_envs.training.trainer import Trainer
from marl_wm_envs.world_model.dynamics.base import Dynamics
from marl_wm_envs.world_model.dynamics.bundled_config import WorldModelConfig
from marl_wm_envs.world_model.dynamics.config import DynamicsConfig
from marl_wm_envs.world_model.dynamics.ensemble.model import Ensemble
from marl_wm_envs.world_model.dynamics.forecasts import Forecasts, Score, stretches
from marl_wm_envs.world_model.dynamics.latent.hints import has_trial
from marl_wm_envs.world_model.dynamics.latent.model import Latent
from marl_wm_envs.world_model.frames import FrameFormat

TRIAL_SHARE = 0.05  # of the configured updates
LONGER_HISTORY = 4
STARTS, STEPS, PATHS, MOST_CELLS = 192, 10, 6, 20_000
# In nats: the lead over a trial that more updates are not expected to close, and the gain that is worth a history.
CLEAR_LEAD, WORTH_HISTORY = 0.2, 0.03
WORTH_FORGETTING = 0.1  # the lead of a fresh trial over an adapted model
RESTLESS = 0.9  # of the steps
LAGS_HELP, MOST_PROBED = 0.05, 128

Fit = Callable[[type[Dynamics], DynamicsConfig, Trainer], Dynamics]


def scored_stretches(data: Dataset, rows: np.ndarray, frame_size: int) -> tuple[np.ndarray, np.ndarray]:
    """The starts and lengths, among the steps `rows`, on which models are held against each other."""
    return stretches(data, rows, min(STARTS, MOST_CELLS // frame_size + 2), STEPS, 0)


class Candidate(NamedTuple):
    dynamics: Dynamics
    score: Score
    feature_error: float

    def describe(self) -> dict[str, Any]:
        return {
            "model": self.dynamics.description,
            "updates": int(self.dynamics.config.updates),
            **self.score._asdict(),
        }


class Chooser:
    """`fit` makes one model from the training episodes. All are scored on the same stretches of `held_out` [rows]."""

    def __init__(self, fit: Fit, data: Dataset, trainer: Trainer, training: np.ndarray, held_out: np.ndarray) -> None:
        self.fit, self.data, self.training, self.trainer = fit, data, training, trainer
        self.held_out, self.format = held_out if len(held_out) else training, FrameFormat(data.spec)
        self.stretches = scored_stretches(data, self.held_out, self.format.size)
        self.candidates, self.reasons = list[Candidate](), list[str]()

    @property
    def record(self) -> dict[str, Any]:
        """For the model's file and its report."""
        return {"reasons": self.reasons, "candidates": [candidate.describe() for candidate in self.candidates]}

    def choose(self, kind: type[Dynamics] | None, config: DynamicsConfig) -> Dynamics:
        """What the caller has fixed stays: a `kind`, a history, or sizes that only the Transformers have."""
        if not isinstance(config, WorldModelConfig) or kind not in (None, Ensemble):
            assert kind is not None
            self.reasons.append("This kind of dynamics was asked for.")
            return self.fit(kind, config, self.trainer)
        wants_transformers = kind is Ensemble or config.sizes_transformers
        table = self.data.spec.table
        named = config.exogenous or (table and table.arguments.get("exogenous"))
        if wants_transformers and (named or has_trial(self.data)):
            raise ConfigError(
                "only the latent model takes exogenous features or randomised rows: drop the Transformers' settings"
            )
        if not wants_transformers and (named or self.data.spec.exogenous or has_trial(self.data)):
            self.reasons.append("Only the latent model heeds exogenous features and randomised rows.")
            return self.fit(Latent, config, self.trainer)
        if wants_transformers or not self._is_continuous():
            reason = "Transformers were asked for." if wants_transformers else "The features are mostly categories."
            self.reasons.append(reason)
            return self.fit(Ensemble, self._with_history(config), self.trainer)

        try:
            latent = self._scored(Latent, config, self.trainer)
        except DivergenceError:
            self.reasons.append("The latent model diverged on these logs.")
            return self.fit(Ensemble, self._with_history(config), self.trainer)
        trial = self._trial(config, config.history or 1)
        if latent.score.loss < trial.score.loss - CLEAR_LEAD:
            self.reasons.append("The latent model forecast held-out episodes far better than a trial of Transformers.")
            return latent.dynamics
        ensemble = self._scored(Ensemble, self._with_history(config, trial), self.trainer)
        # Likelihood alone may not decide: it pays for repeating a rounded reading, which forecasts nothing.
        if ensemble.score.loss < latent.score.loss and ensemble.feature_error < latent.feature_error:
            self.reasons.append("Both kinds were fitted in full, and the Transformers forecast better.")
            return ensemble.dynamics
        self.reasons.append("Both kinds were fitted in full, and the Transformers forecast no better.")
        return latent.dynamics

    def choose_update(self, old: Dynamics, adapted: Dynamics | None) -> Dynamics:
        """The `adapted` model, unless the newer logs contradict its structure so that a fresh one does far better."""
        kind, config = type(old), old.config
        if adapted is not None:
            short = replace(config, updates=max(round(TRIAL_SHARE * config.updates), 1))
            warm, trial = self._judged(adapted), self._scored(kind, short, self.trainer.within("trial"))
            if warm.score.loss < trial.score.loss + WORTH_FORGETTING:
                self.reasons.append("It went on learning from an earlier model.")
                return adapted
        self.reasons.append("The newer logs did not fit the earlier model, so it was fitted on them alone.")
        return self.fit(kind, config, self.trainer)

    def _with_history(self, config: WorldModelConfig, short: Candidate | None = None) -> WorldModelConfig:
        if config.history is not None:
            return config
        if not self._lags_help():
            self.reasons.append("Earlier frames add nothing to a linear forecast, so one frame is enough.")
            return replace(config, history=1)
        short, long = short or self._trial(config, 1), self._trial(config, LONGER_HISTORY)
        history = LONGER_HISTORY if long.score.loss < short.score.loss - WORTH_HISTORY else 1
        self.reasons.append(
            f"In trials, earlier frames {'improved' if history > 1 else 'did not improve'} its forecasts."
        )
        return replace(config, history=history)

    def _trial(self, config: WorldModelConfig, history: int) -> Candidate:
        short = replace(config, history=history, updates=max(round(TRIAL_SHARE * config.updates), 1))
        return self._scored(Ensemble, short, self.trainer.within(f"trial-{history}"))

    def _scored(self, kind: type[Dynamics], config: DynamicsConfig, trainer: Trainer) -> Candidate:
        return self._judged(self.fit(kind, config, trainer))

    def _judged(self, dynamics: Dynamics) -> Candidate:
        found = Forecasts.of(dynamics, self.data, *self.stretches, PATHS) if len(self.stretches[0]) else None
        scores = (Score(0, 0), 0.0) if found is None else (found.score(), found.feature_error())
        self.candidates.append(Candidate(dynamics, *scores))
        return self.candidates[-1]

    def _features(self, frames: np.ndarray) -> np.ndarray:
        """[frames, features]"""
        return self.format.logged(self.data, frames)[:, : self.format.observation_offsets[-1]]

    def _starts(self, rows: np.ndarray) -> np.ndarray:
        """Enough of the steps `rows` whose next frame is logged."""
        rows = rows[self.data.logged_frames[self.data.step_frames[rows] + 1]]
        return np.random.default_rng(0).permutation(rows)[:ENOUGH_ROWS]

    def _is_continuous(self) -> bool:
        """Whether most features are, or any changes at nearly every step, as a noisy one does."""
        now = self.data.step_frames[self._starts(self.training)]
        if not len(now):
            return False
        before, after = self._features(now), self._features(now + 1)
        varies = np.ptp(after, axis=0) > 0
        continuous = np.array([few_values(column) is None for column in after.T[varies]], bool)
        restless = (after != before).mean(0)[varies] > RESTLESS
        return bool(2 * continuous.sum() > len(continuous) or (continuous & restless).any())

    def _lags_help(self) -> bool:
        """Whether earlier frames and actions lower the held-out error of a linear forecast of a feature or a reward."""
        data, sides = self.data, []
        columns = np.random.default_rng(0).permutation(self.format.observation_offsets[-1])[:MOST_PROBED]
        for rows in map(self._starts, (self.training, self.held_out)):
            if len(rows) < 2:
                return False
            lagged = [rows - np.minimum(lag, data.step_ages[rows]) for lag in range(LONGER_HISTORY)]
            inputs = [np.hstack([self._features(data.step_frames[at])[:, columns], self._actions(at)]) for at in lagged]
            targets = np.hstack([self._features(data.step_frames[rows] + 1)[:, columns], data.rewards[rows]])
            sides.append(np.hstack([targets, *inputs], dtype=float))
        std, count = sides[0].std(0), targets.shape[1]
        fitted, held = ((side - sides[0].mean(0)) / np.where(np.ptp(sides[0], axis=0), std, np.inf) for side in sides)
        gram, errors = fitted.T @ fitted / len(fitted), []
        for end in (count + inputs[0].shape[1], None):
            own = gram[count:end, count:end]
            weights = np.linalg.solve(own + 1e-6 * np.eye(len(own)), gram[count:end, :count])
            errors.append(np.square(held[:, count:end] @ weights - held[:, :count]).mean(0) + 1e-8)
        return bool((errors[1] < (1 - LAGS_HELP) * errors[0]).any())

    def _actions(self, rows: np.ndarray) -> np.ndarray:
        arrays = self.data.actions[rows], self.data.alive[self.data.step_frames[rows]]
        return self.format.encode_actions(*map(torch.from_numpy, arrays)).flatten(1).numpy()[:, :MOST_PROBED]
