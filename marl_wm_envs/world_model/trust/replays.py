"""How well a model follows the logs over several steps, when it is fed their actions."""

import numpy as np
import torch

from marl_wm_envs.data.dataset import Dataset
from marl_wm_envs.world_model.frames import ModelState
from marl_wm_envs.world_model.imagination import Imagination
from marl_wm_envs.world_model.trust.features import LoggedFeatures
from marl_wm_envs.world_model.trust.held_out import Measures, squared_error_of_mean

HORIZONS = (1, 2, 3, 5, 10, 15, 20)
REPLAYS, PATHS = 384, 3
FEWEST_REPLAYS = 5
LONGEST_EXAMPLE = 500


def by_horizon(
    imagination: Imagination, data: Dataset, rows: np.ndarray, features: LoggedFeatures, seed: int
) -> list[Measures]:
    """The error of the model's mean after logged actions from some of the steps `rows`, beside that of no change."""
    remaining = _run_lengths(data, rows)
    remaining -= ~data.logged_frames[data.step_frames[rows + remaining - 1] + 1]
    chosen = np.random.default_rng(seed).permutation(np.flatnonzero(remaining))[:REPLAYS]
    if len(chosen) < FEWEST_REPLAYS:
        return []
    rows, remaining = rows[chosen], np.minimum(remaining[chosen], max(HORIZONS))
    paths = replay(imagination, data, np.tile(rows, PATHS), np.tile(remaining, PATHS))[0]
    paths, frames, found = paths.reshape(PATHS, len(rows), *paths.shape[1:]), data.step_frames[rows], []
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


def example_episode(imagination: Imagination, data: Dataset, rows: np.ndarray, seed: int) -> Measures:
    """An unbroken run of the steps `rows`, and the model's path from its start under the same actions."""
    lengths = _run_lengths(data, rows)
    chosen = np.random.default_rng(seed).choice(np.flatnonzero(np.roll(lengths, 1) == 1))
    step, length = rows[chosen], min(lengths[chosen], LONGEST_EXAMPLE)
    _, states, rewards = (part[0] for part in replay(imagination, data, np.array([step]), np.array([length])))
    frame = data.step_frames[step]
    shown, start = length + data.logged_frames[frame + length], data.states[frame][None]
    return {
        "logged_states": data.states[frame : frame + shown].tolist(),
        "imagined_states": np.concatenate([start, states])[:shown].tolist(),
        "logged_rewards": data.team_rewards[step : step + length].tolist(),
        "imagined_rewards": rewards.tolist(),
    }


def replay(
    imagination: Imagination, data: Dataset, rows: np.ndarray, lengths: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Feed `lengths` logged actions from the steps `rows` on. Agents live as long as they did in the logs.

    Returns expected and sampled states [rows, steps, features], and the team's rewards [rows, steps].
    """
    device, frames, spec = imagination.device, data.step_frames, imagination.spec
    expected, sampled = np.zeros((2, len(rows), lengths.max(), spec.state_size), spec.dtype)
    rewards, state, going = np.zeros(expected.shape[:2]), imagination.logged(data, rows), np.arange(len(rows))
    for step in range(lengths.max()):
        state = state.take(torch.from_numpy(lengths[going] > step).to(device))
        going = going[lengths[going] > step]
        at = rows[going] + step
        logged = data.alive[frames[at]], data.actions[at].astype(spec.action_dtype)
        acting, actions = (torch.from_numpy(part).to(device) for part in logged)
        found = imagination.dynamics.predict(state._replace(alive=acting), actions, imagination.generator)
        state = ModelState.of(found.frame, found.alive, state.steps + 1, found.memory)
        mean = found.frame if found.expected_frame is None else found.expected_frame
        expected[going, step], sampled[going, step] = (imagination.format.states(f).cpu() for f in (mean, found.frame))
        rewards[going, step] = (found.rewards.sum(1) / acting.sum(1)).cpu()
    return expected, sampled, rewards


def _run_lengths(data: Dataset, rows: np.ndarray) -> np.ndarray:
    """[rows]: how many of the sorted steps `rows` follow each other in one episode, from each on."""
    lasts = np.flatnonzero(np.diff(data.step_frames[rows], append=-1) != 1)
    return np.repeat(lasts + 1, np.diff(lasts, prepend=-1)) - np.arange(len(rows))
