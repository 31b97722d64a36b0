"""How well a model follows the logs over several steps, when it is fed their actions."""

import numpy as np

from marl_wm_envs.data.dataset import Dataset
from marl_wm_envs.world_model.dynamics.forecasts import (
    BAND_PATHS,
    Forecasts,
    band_stretches,
    replay,
    run_lengths,
    squared_error_of_mean,
    stretches,
)
from marl_wm_envs.world_model.imagination import Imagination
from marl_wm_envs.world_model.trust.features import LoggedFeatures
from marl_wm_envs.world_model.trust.held_out import Measures

HORIZONS = (1, 2, 3, 5, 10, 15, 20)
REPLAYS, PATHS, BAND_STARTS = 384, 3, 32
FEWEST_REPLAYS = 5
LONGEST_EXAMPLE = 500


def by_horizon(
    imagination: Imagination, data: Dataset, rows: np.ndarray, features: LoggedFeatures, seed: int
) -> list[Measures]:
    """The error of the model's mean after logged actions from some of the steps `rows`, beside that of no change."""
    rows, remaining = stretches(data, rows, REPLAYS, max(HORIZONS), seed)
    if len(rows) < FEWEST_REPLAYS:
        return []
    paths = replay(imagination.dynamics, data, rows, remaining, PATHS, imagination.generator).expected
    paths, frames, found = paths[..., : data.spec.state_size], data.step_frames[rows], []
    for horizon in HORIZONS:
        if (reached := remaining >= horizon).sum() >= FEWEST_REPLAYS:
            start, end = frames[reached], frames[reached] + horizon
            acting = data.alive[start] & data.alive[end - 1]
            model, no_change = (
                float(
                    np.sqrt(
                        squared_error_of_mean(features.state_errors(guess, data.states[end], acting)).mean().clip(0)
                    )
                )
                for guess in (paths[:, reached, horizon - 1], data.states[start][None])
            )
            found.append({"steps": horizon, "replays": int(reached.sum()), "model": model, "no_change": no_change})
    return found


def bands(imagination: Imagination, data: Dataset, rows: np.ndarray, seed: int) -> list[Measures]:
    """How often the model's 90% band holds a logged feature, after logged actions from some of the steps `rows`."""
    rows, lengths = band_stretches(data, rows, BAND_STARTS, seed)
    if len(rows) < FEWEST_REPLAYS:
        return []
    covered = Forecasts.of(imagination.dynamics, data, rows, lengths, BAND_PATHS, seed).coverage()
    return [{"steps": horizon, "coverage": share} for horizon, share in covered.items()]


def example_episode(imagination: Imagination, data: Dataset, rows: np.ndarray, seed: int) -> Measures:
    """An unbroken run of the steps `rows`, and the model's path from its start under the same actions."""
    lengths = run_lengths(data, rows)
    chosen = np.random.default_rng(seed).choice(np.flatnonzero(np.roll(lengths, 1) == 1))
    step, length = rows[chosen], min(lengths[chosen], LONGEST_EXAMPLE)
    played = replay(imagination.dynamics, data, np.array([step]), np.array([length]), 1, imagination.generator)
    states = played.frames[0, 0, :, : data.spec.state_size]
    rewards = played.rewards[0, 0].sum(1) / data.alive[data.step_frames[step : step + length]].sum(1)
    frame = data.step_frames[step]
    shown, start = length + data.logged_frames[frame + length], data.states[frame][None]
    return {
        "logged_states": data.states[frame : frame + shown].tolist(),
        "imagined_states": np.concatenate([start, states])[:shown].tolist(),
        "logged_rewards": data.team_rewards[step : step + length].tolist(),
        "imagined_rewards": rewards.tolist(),
    }
