"""How well a model predicts single logged steps that it was not fitted on."""

from typing import Any, NamedTuple

import numpy as np
import scipy
import torch

from marl_wm_envs.data.dataset import Dataset
from marl_wm_envs.world_model.dynamics.base import ROUNDING
from marl_wm_envs.world_model.dynamics.forecasts import squared_error_of_mean
from marl_wm_envs.world_model.imagination import Imagination
from marl_wm_envs.world_model.provenance import predict_logged
from marl_wm_envs.world_model.trust.features import LoggedFeatures

BINS = 10
# Each step is sampled twice, and more often while that makes no more samples than this.
ENOUGH_SAMPLES, MOST_DRAWS = 2048, 8
EXACT = 10  # times a feature's rounding

Measures = dict[str, Any]


class Draws(NamedTuple):
    """Several samples of each step. All are [draws, rows, ...]."""

    expected_states: np.ndarray
    states: np.ndarray
    observations: np.ndarray
    masks: np.ndarray
    alive: np.ndarray
    not_terminated: np.ndarray
    rewards: np.ndarray
    uncertainty: np.ndarray

    @classmethod
    def of(cls, imagination: Imagination, data: Dataset, rows: np.ndarray, seed: int) -> "Draws":
        format, draws = imagination.format, int(np.clip(ENOUGH_SAMPLES // len(rows), 2, MOST_DRAWS))
        chunks = [
            (
                format.states(found.frame if found.expected_frame is None else found.expected_frame),
                *(part(found.frame) for part in (format.states, format.observations, format.masks)),
                found.alive,
                found.alive if found.truncated is None else found.alive | found.truncated,
                found.rewards,
                imagination.provenance.uncertainty(found),
            )
            for found in predict_logged(imagination.dynamics, data, np.tile(rows, draws), seed)
        ]
        return cls(*(torch.cat(parts).unflatten(0, (draws, -1)).cpu().numpy() for parts in zip(*chunks, strict=True)))


def r_squared(sampled: np.ndarray, logged: np.ndarray, acting: np.ndarray, std: np.ndarray) -> float | None:
    """Of the mean of `sampled` [draws, rows, agents] rewards, each agent's in its `std`. None if none `logged` varies.

    >>> r_squared(np.array([[[0.0], [1], [3]]]), np.array([[0.0], [1], [2]]), np.ones((3, 1), bool), np.ones(1))
    0.5
    """
    unexplained = total = 0.0
    for agent in np.flatnonzero(acting.any(0) & (std > 0)):
        own = logged[acting[:, agent], agent].astype(float)
        unexplained += squared_error_of_mean((sampled[:, acting[:, agent], agent] - own) / std[agent]).sum()
        total += len(own) * ((own - own[0]) / std[agent]).var()
    return float(1 - max(unexplained, 0) / total) if total else None


def detection(predicted: np.ndarray, logged: np.ndarray) -> Measures:
    """Of two arrays of flags.

    >>> detection(np.array([True, True, False]), np.array([True, False, False]))
    {'logged': 1, 'predicted': 2, 'precision': 0.5, 'recall': 1.0}
    """
    hits, said, real = (int(flags.sum()) for flags in (predicted & logged, predicted, logged))
    return {"logged": real, "predicted": said, "precision": _share(hits, said), "recall": _share(hits, real)}


def one_step(
    imagination: Imagination, data: Dataset, rows: np.ndarray, features: LoggedFeatures, std: np.ndarray, seed: int
) -> Measures:
    """Each of the steps `rows` is sampled as the environments would. `std` [agents] is that of the logged rewards."""
    drawn, now = Draws.of(imagination, data, rows, seed), data.step_frames[rows]
    acting, known, rewards = data.alive[now], data.logged_frames[now + 1], data.rewards[rows]
    sampled = np.stack([features.joined(*pair) for pair in zip(drawn.states, drawn.observations, strict=True)])
    shown = features.shown(acting)
    wrong = abs(sampled[0] - features.logged(data, now + 1)) > EXACT * features.rounding
    exact = ~(wrong & shown & (features.owners >= 0)).any(1)[known]
    errors = features.state_errors(drawn.expected_states[0], data.states[now + 1], acting)[known]

    events = _events(data, rows, drawn.alive[0], acting & ~drawn.not_terminated[0])
    # This leaves out the luck of a random task, and shows the faults of the rewards and endings themselves.
    given = imagination.dynamics.given_next_frame(data, rows, imagination.generator)
    given_events = {} if given is None else _events(data, rows[given.asked], given.alive, given.terminated)
    return {
        "exact_observations": _share(exact.sum(), len(exact)),
        "features": _by_feature(data, now[known], features, sampled[:, known], drawn.expected_states[:, known]),
        "reward": {
            "r2": r_squared(drawn.rewards, rewards, acting, std),
            "r2_given_next_state": given and r_squared(given.rewards, rewards[given.asked], acting[given.asked], std),
            "mean_error": float(np.subtract(drawn.rewards, rewards, dtype=float)[:, acting].mean()),
        },
        **{name: found | {"given_next_state": given_events.get(name)} for name, found in events.items()},
        "masks": _masks(data, now, drawn),
        "uncertainty": ranking(drawn.uncertainty[0, known], np.sqrt(np.square(errors).mean(1))),
    }


def _by_feature(
    data: Dataset, now: np.ndarray, features: LoggedFeatures, sampled: np.ndarray, expected_states: np.ndarray
) -> list[Measures]:
    """For each feature that moves, from `sampled` [draws, rows, features] successors of the frames `now` [rows]."""
    before, after, found = features.logged(data, now), features.logged(data, now + 1), []
    listed, outside = features.moves & ~features.of_the_clock, np.array(features.spec.exogenous, int)
    listed[np.delete(outside, np.unique(before[:, outside], axis=1, return_index=True)[1])] = False  # others' copies
    for column, shown in enumerate(features.shown(data.alive[now]).T):
        if listed[column] and shown.any():
            start, end, drawn = before[shown, column], after[shown, column].astype(float), sampled[:, shown, column]
            guesses = expected_states[:, shown, column] if column < features.spec.state_size else drawn
            model, no_change = (
                float(np.sqrt(squared_error_of_mean((guess - end) / features.std[column]).mean().clip(0)))
                for guess in (guesses, start[None])
            )
            logged, predicted = ((abs(values - start) > features.rounding[column]) for values in (end, drawn))
            moves = {"logged_moves": int(logged.sum()), "predicted_moves": float(predicted.sum() / len(drawn))}
            found.append({"name": features.names[column], "model": model, "no_change": no_change, **moves})
    return found


def _events(data: Dataset, rows: np.ndarray, alive: np.ndarray, terminated: np.ndarray) -> dict[str, Measures]:
    """Of the steps `rows`, after which the model has `alive` and `terminated` [rows, agents]."""
    now, ended = data.step_frames[rows], ~np.any(alive, axis=1)  # the last to be truncated stay alive
    died = data.alive[now] & ~data.alive[now + 1] & (data.terminated | ~data.truncated)[rows]
    goes_on = ~data.team_ended[rows] & ~ended
    return {"endings": detection(ended, data.team_ended[rows]), "deaths": detection(terminated[goes_on], died[goes_on])}


def _masks(data: Dataset, now: np.ndarray, drawn: Draws) -> Measures:
    present = drawn.alive[0] & data.alive[now + 1] & data.logged_frames[now + 1, None]
    judged = present[..., None] & data.spec.full_masks
    legal, masks = data.masks[now + 1][judged], drawn.masks[0][judged]
    # A right model of a random task samples another next state than the logs did, as two of its own samples do.
    states, alive, others = (np.roll(part, 1, 0) for part in (drawn.states, drawn.alive, drawn.masks))
    forbidden = (drawn.alive & alive)[..., None] & data.spec.full_masks & ~others
    by_luck = forbidden & drawn.masks & (drawn.states != states).any(2)[..., None, None]
    return {
        "accuracy": None if legal.all() else float((masks == legal).mean()),
        "illegal_allowed": _share((masks & ~legal).sum(), (~legal).sum()),
        "illegal_allowed_by_luck": _share(by_luck.sum(), forbidden.sum()) or 0.0,
    }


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
