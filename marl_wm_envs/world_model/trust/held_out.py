"""How well a model predicts logged steps that it was not fitted on."""

from copy import deepcopy
from typing import Any

import numpy as np
import scipy
import torch

from marl_wm_envs.core.scaling import tolerance
from marl_wm_envs.data.dataset import Dataset
from marl_wm_envs.world_model.imagination import Imagination
from marl_wm_envs.world_model.network import ROUNDING
from marl_wm_envs.world_model.provenance import CHUNK, predict_logged
from marl_wm_envs.world_model.transitions import Transitions

HORIZONS = (1, 2, 3, 5, 10, 15, 20)
REPLAYS = 1024
FEWEST_REPLAYS = 5
BINS = 10

Measures = dict[str, Any]


def state_errors(imagination: Imagination, predicted: np.ndarray, logged: np.ndarray) -> np.ndarray:
    """[rows]: the root mean square over the features that change, each in standard deviations of the logs."""
    structure, size = imagination.network.structure, imagination.spec.state_size
    spread = structure.spread[:size].cpu().numpy()
    used = (spread > 0) & ~structure.static[:size].cpu().numpy()
    if not used.any():
        return np.zeros(len(logged))
    return np.sqrt(np.square((predicted - logged)[:, used] / spread[used], dtype=float).mean(1))


def r_squared(predicted: np.ndarray, logged: np.ndarray) -> float | None:
    """None where the logged values do not vary.

    >>> r_squared(np.array([0.0, 1, 3]), np.array([0.0, 1, 2]))
    0.5
    """
    if not logged.size or logged.min() == logged.max():
        return None
    return float(1 - np.square(predicted - logged, dtype=float).mean() / logged.var(dtype=float))


def detection(predicted: np.ndarray, logged: np.ndarray) -> Measures:
    """Of two arrays of flags.

    >>> detection(np.array([True, True, False]), np.array([True, False, False]))
    {'logged': 1, 'predicted': 2, 'precision': 0.5, 'recall': 1.0}
    """
    hits, said, real = (int(flags.sum()) for flags in (predicted & logged, predicted, logged))
    return {"logged": real, "predicted": said, "precision": _share(hits, said), "recall": _share(hits, real)}


def one_step(imagination: Imagination, data: Dataset, seed: int) -> Measures:
    """Each step is sampled from its logged situation and actions, as the environments would."""
    network, format, now = imagination.network, imagination.format, data.step_frames
    chunks = [
        (
            found.expected_state,
            format.observations(found.situation.frames[:, 0]),
            format.masks(found.situation.frames[:, 0]),
            found.situation.alive,
            found.rewards,
            imagination.provenance.uncertainty(found),
        )
        for found in predict_logged(network, data, np.arange(data.n_transitions), seed)
    ]
    states, observations, masks, alive, rewards, uncertainty = (
        torch.cat(parts).cpu().numpy() for parts in zip(*chunks, strict=True)
    )
    acting, known, alive_after = data.alive[now], data.logged_frames[now + 1], data.alive[now + 1]

    wrong = abs(observations - data.observations[now + 1]) > 10 * tolerance(data.observations)
    exact = ~(wrong.any(2) & acting).any(1)[known]
    judged = (alive & alive_after & known[:, None])[..., None] & imagination.spec.full_masks
    legal = data.masks[now + 1][judged]
    goes_on = ~data.team_ended & alive.any(1)
    return {
        "exact_observations": _share(exact.sum(), len(exact)),
        "reward": {
            "r2": r_squared(rewards[acting], data.rewards[acting]),
            "r2_given_next_state": _reward_given_next_state(imagination, data),
            "mean_error": float((rewards - data.rewards)[acting].mean()),
        },
        "endings": detection(~np.any(alive, axis=1), data.team_ended),
        "deaths": detection((acting & ~alive)[goes_on], (acting & ~alive_after)[goes_on]),
        "masks": {
            "accuracy": None if legal.all() else float((masks[judged] == legal).mean()),
            "illegal_allowed": _share((masks[judged] & ~legal).sum(), (~legal).sum()),
        },
        "uncertainty": ranking(uncertainty[known], state_errors(imagination, states, data.states[now + 1])[known]),
    }


def by_horizon(imagination: Imagination, data: Dataset, seed: int) -> list[Measures]:
    """The error after replaying logged actions from random steps, beside that of predicting no change."""
    rows = np.random.default_rng(seed).permutation(data.n_transitions)[:REPLAYS]
    episodes, frames = data.step_episodes[rows], data.step_frames[rows]
    remaining = (data.first_steps + data.lengths - ~data.has_final)[episodes] - rows
    predicted = replay(imagination, data, rows, np.minimum(remaining, max(HORIZONS)))[0]
    found = []
    for horizon in HORIZONS:
        if (reached := remaining >= horizon).sum() >= FEWEST_REPLAYS:
            start, logged = data.states[frames[reached]], data.states[frames[reached] + horizon]
            model, no_change = (
                float(np.sqrt(np.square(state_errors(imagination, guess, logged)).mean()))
                for guess in (predicted[reached, horizon - 1], start)
            )
            found.append({"steps": horizon, "replays": int(reached.sum()), "model": model, "no_change": no_change})
    return found


def example_episode(imagination: Imagination, data: Dataset, seed: int) -> Measures:
    """A logged episode, and the model's course from its start under the same actions."""
    episode = int(np.random.default_rng(seed).integers(data.n_episodes))
    step, frame, length = data.first_steps[episode], data.first_frames[episode], data.lengths[episode]
    _, states, rewards = (part[0] for part in replay(imagination, data, np.array([step]), np.array([length])))
    shown, start = length + data.has_final[episode], data.states[frame][None]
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
    device, frames = imagination.device, data.step_frames
    expected, sampled = np.zeros((2, len(rows), lengths.max(), imagination.spec.state_size), np.float32)
    rewards, situation, going = np.zeros(expected.shape[:2]), imagination.logged(data, rows), np.arange(len(rows))
    for step in range(lengths.max()):
        situation = situation.take(torch.from_numpy(lengths[going] > step).to(device))
        going = going[lengths[going] > step]
        at = rows[going] + step
        acting, actions = (torch.from_numpy(part).to(device) for part in (data.alive[frames[at]], data.actions[at]))
        found = imagination.network(situation._replace(alive=acting), actions, imagination.generator)
        situation = found.situation
        expected[going, step] = found.expected_state.cpu()
        sampled[going, step] = imagination.format.states(situation.frames[:, 0]).cpu()
        rewards[going, step] = (found.rewards.sum(1) / acting.sum(1)).cpu()
    return expected, sampled, rewards


def _reward_given_next_state(imagination: Imagination, data: Dataset) -> float | None:
    """This leaves out the luck of a random task, and shows the reward's own faults."""
    network, device = imagination.network, imagination.device
    steps = Transitions.of(data, deepcopy(network.columns).cpu(), network.agents_join)
    usable = steps.logged | network.facts.blind
    inputs, acting = (torch.from_numpy(part[usable]).to(device) for part in (steps.inputs, steps.acting))
    if not usable.any():
        return None
    expected = [
        network.settle(step.T.contiguous(), agents, imagination.generator)[1].mean(0)
        for step, agents in zip(inputs.split(CHUNK), acting.split(CHUNK), strict=True)
    ]
    return r_squared(torch.cat(expected)[acting].cpu().numpy(), steps.rewards[usable][steps.acting[usable]])


def ranking(uncertainty: np.ndarray, errors: np.ndarray) -> Measures:
    """How well `uncertainty` [rows] orders `errors` [rows]. Steps that are right up to rounding are tied."""
    wrong = errors > ROUNDING
    order = np.argsort(uncertainty, kind="stable")
    # Most steps of an accurate model have no uncertainty. They get one bin, and the others share the rest.
    sure, unsure = np.split(order, [(uncertainty == 0).sum()])
    bins = [rows for rows in (sure, *np.array_split(unsure, BINS)) if len(rows)]
    return {
        "spearman": _spearman(uncertainty, errors * wrong),
        "spearman_where_wrong": _spearman(uncertainty[wrong], errors[wrong]),
        "spearman_with_rounding": _spearman(uncertainty, errors),
        "share_wrong": _share(wrong.sum(), len(wrong)),
        "bins": [
            {"steps": len(rows), "uncertainty": float(uncertainty[rows].mean()), "error": float(errors[rows].mean())}
            for rows in bins
        ],
    }


def _spearman(uncertainty: np.ndarray, errors: np.ndarray) -> float | None:
    if len(errors) < BINS or not np.ptp(errors):
        return None
    return float(scipy.stats.spearmanr(uncertainty, errors).statistic) if np.ptp(uncertainty) else 0.0


def _share(part: float, whole: float) -> float | None:
    return float(part / whole) if whole else None
