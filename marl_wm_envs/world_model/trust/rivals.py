"""How much of a model's error is noise. What a simple rival avoids, or the model on its own steps, is not."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from marl_wm_envs.data.dataset import Dataset
from marl_wm_envs.nn.actions import ActionEncoder
from marl_wm_envs.training.perceptron import fitted_perceptron
from marl_wm_envs.training.trainer import Trainer
from marl_wm_envs.world_model.dynamics.forecasts import squared_error_of_mean
from marl_wm_envs.world_model.dynamics.latent.kalman import with_one
from marl_wm_envs.world_model.dynamics.latent.regression import ridge
from marl_wm_envs.world_model.imagination import Imagination
from marl_wm_envs.world_model.trust.features import LoggedFeatures
from marl_wm_envs.world_model.trust.held_out import Draws

LAGS, MOST_CELLS, MOST_ROWS, MOST_JUDGED, FEWEST_ROWS, LIMIT = 3, 4_000_000, 20_000, 4000, 20, 8.0


class Errors(NamedTuple):
    """Mean squares [columns] in standard scores, of the features, each agent's reward, the ending, and each death."""

    model: np.ndarray
    linear: np.ndarray  # the others are cut off at LIMIT, but this one is shown beside the model's whole error
    noise: np.ndarray
    luck: np.ndarray  # the standard error of `model`, if it were all noise
    plain: np.ndarray  # of no change for a feature, and else of the mean

    def avoidable(self, columns: Any) -> float:
        """The share of the plain error in those `columns` that the model surely leaves without need."""
        excess = (self.model - self.noise)[columns].sum() - 2 * np.linalg.norm(self.luck[columns])
        return float(max(excess, 0) / total) if (total := self.plain[columns].sum()) else 0.0


def one_step_errors(
    imagination: Imagination,
    data: Dataset,
    rows: np.ndarray,
    fitted: np.ndarray,
    features: LoggedFeatures,
    reward_stds: np.ndarray,
    seed: int,
) -> Errors:
    """On the steps `rows`. The model was `fitted` on other ones, which may be none."""
    rng, size = np.random.default_rng(seed), len(features.std)
    most = min(MOST_ROWS, MOST_CELLS // size)
    rows, fitted = np.sort(rng.permutation(rows)[: min(most, MOST_JUDGED)]), rng.permutation(fitted)[:most]
    std = np.concatenate([features.std, np.where(reward_stds > 0, reward_stds, np.inf), np.ones(1 + len(reward_stds))])

    def logged(steps: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The targets, their plain forecast, and which count. Each is [steps, columns]."""
        now, ended = data.step_frames[steps], data.team_ended[steps, None]
        before, acting = features.logged(data, now).astype(float), data.alive[now]
        died = data.terminated[steps] & ~ended
        values = np.hstack([features.logged(data, now + 1), data.rewards[steps], ended, died])
        shown = features.shown(acting) & features.moves & data.logged_frames[now + 1, None]
        counted = np.hstack([shown, acting, np.ones_like(ended), acting])
        means = (values * counted).sum(0) / counted.sum(0).clip(min=1)
        return values, np.hstack([before, np.tile(means[size:], (len(steps), 1))]), counted

    def squares_of_model(steps: np.ndarray) -> np.ndarray:
        drawn, (values, _, counted) = Draws.of(imagination, data, steps, seed), logged(steps)
        seen = np.stack(
            [features.joined(*pair) for pair in zip(drawn.expected_states, drawn.observations, strict=True)]
        )
        seen[..., : data.spec.state_size] = drawn.expected_states
        ended = ~drawn.alive.any(2, keepdims=True)
        guesses = np.dstack([seen, drawn.rewards, ended, ~drawn.not_terminated & ~ended])
        return np.where(counted, squared_error_of_mean(((guesses - values) / std).clip(-LIMIT, LIMIT)), np.nan)

    def mean(squares: np.ndarray) -> np.ndarray:
        return (np.nansum(squares, 0) / (~np.isnan(squares)).sum(0).clip(min=1)).clip(min=0)

    everything = np.append(rows, fitted)
    values, plain, counted = logged(everything)
    whole = (values - plain) / std * counted
    changes = torch.from_numpy(whole.clip(-LIMIT, LIMIT)).float()
    inputs, judged = _inputs(data, everything, features), np.arange(len(everything)) < len(rows)
    halves = judged & (np.arange(len(everything)) < len(rows) // 2)
    guesses = torch.zeros(2, *changes.shape)
    with Trainer(seed=seed, device="cpu") as trainer:
        for asked in [judged] if len(fitted) >= len(rows) else [halves, judged & ~halves]:
            if (~asked).sum() >= FEWEST_ROWS:
                new = torch.from_numpy(asked)
                guesses[:, new] = _rivals(
                    inputs[~new], changes[~new], torch.tensor(counted[~asked]), inputs[new], trainer
                )
    of_plain, linear, network = (
        mean(np.where(counted, (guess - changes).square(), np.nan)[judged]) for guess in (0 * changes, *guesses)
    )
    squares = squares_of_model(rows)
    model, count = mean(squares), counted[judged].sum(0).clip(min=1)
    # The rivals profit from what the logged actions give away, which a model with hints has learned not to do.
    floors = [model] if imagination.dynamics.uses_hints else [model, linear, network]
    floors, variance = [*floors, of_plain], mean(np.square(squares - model)) / count
    if len(fitted) >= FEWEST_ROWS:
        own = squares_of_model(fitted[:MOST_JUDGED])
        floors.append(np.where(np.isnan(own).all(0), model, mean(own)))
    noise = np.min(floors, 0)
    uncut = mean(np.where(counted, np.square(guesses[0].numpy() - whole), np.nan)[judged])
    return Errors(model, uncut, noise, np.sqrt(variance) * noise / model.clip(min=1e-300), of_plain)


def _inputs(data: Dataset, steps: np.ndarray, features: LoggedFeatures) -> Tensor:
    """[steps, columns] in standard scores: the last LAGS frames and actions."""
    encoder, parts = ActionEncoder(data.spec), []
    for at in (steps - np.minimum(lag, data.step_ages[steps]) for lag in range(LAGS)):
        actions = encoder(torch.from_numpy(data.actions[at]), torch.from_numpy(data.alive[data.step_frames[at]]))
        parts.append(np.hstack([features.logged(data, data.step_frames[at]), actions.flatten(1)], dtype=float))
    joined = np.hstack([parts[0], parts[0] - parts[1], parts[1] - parts[2]])
    joined = joined[:, np.ptp(joined, axis=0) > 0] - joined[0, np.ptp(joined, axis=0) > 0]
    return torch.from_numpy(((joined - joined.mean(0)) / joined.std(0)).clip(-LIMIT, LIMIT)).float()


def _rivals(inputs: Tensor, targets: Tensor, counted: Tensor, asked: Tensor, trainer: Trainer) -> Tensor:
    """[2, asked, columns]: a linear fit, and that with a network on top."""
    inputs, asked = (nn.functional.pad(part, (0, 1)) for part in (inputs, asked))  # in case no input varies
    weights = torch.zeros(inputs.shape[1] + 1, targets.shape[1])
    # A last step has a reward and no next frame, so the steps that count differ between the features and the rest.
    complete = counted[:, counted.any(0)].all(1)
    for columns, rows in (
        (counted.all(0), torch.ones_like(complete)),
        (~counted.all(0), complete | (complete.sum() < FEWEST_ROWS)),
    ):
        own, wanted, cut = inputs[rows], targets[rows][:, columns], int(rows.sum()) // 5
        if columns.any():
            weights[:, columns] = ridge(own[cut:], wanted[cut:], own[:cut], wanted[:cut])
    errors = (targets - with_one(inputs) @ weights) * counted
    unit, linear = errors.square().mean(0).sqrt().clamp(min=1e-6), with_one(asked) @ weights
    return torch.stack([linear, linear + unit * fitted_perceptron(inputs, errors / unit, 500, trainer)(asked)])
