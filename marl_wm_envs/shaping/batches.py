"""Shapes logged transitions."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, get_args

import numpy as np
from numpy.typing import ArrayLike

from marl_wm_envs.core.errors import ConfigError, DataError
from marl_wm_envs.core.uncertainty import UncertaintyModel, state_uncertainty
from marl_wm_envs.data.dataset import Dataset
from marl_wm_envs.shaping.equations import keeps_potential
from marl_wm_envs.shaping.potential import Experience
from marl_wm_envs.shaping.rule import Mode, ShapingRule, potentials_of, reads_observations, refuse_throttle

ROWS_AT_ONCE = 8192


def transition_bonuses(
    states: ArrayLike,
    next_states: ArrayLike,
    terminated: ArrayLike,
    potential: Callable[[Any], Any],
    *,
    uncertainty: ArrayLike | None = None,
    next_uncertainty: ArrayLike | None = None,
    **options: Any,
) -> np.ndarray:
    """What to add to the rewards of a batch from a replay buffer, shaped as `terminated` [rows] or [rows, agents].

    Call it when a batch is drawn, so that old and new transitions have today's potential. `options` are `gamma`,
    `weight`, `gate`, `throttle` and `mode`, as for PotentialShaping. A throttle needs the `uncertainty` of each state
    and of each next one, or in paper mode that of each step.

    >>> transition_bonuses([[1], [2]], [[4], [4]], [False, True], sum, gamma=0.5, weight=1.0).tolist()
    [1.0, -2.0]
    """
    if unknown := options.keys() - {"gamma", "weight", "gate", "throttle", "mode"}:
        raise ConfigError(f"transition_bonuses takes no {' or '.join(sorted(unknown))}: see shape_dataset")
    rule, ended = ShapingRule(potential, **options), np.asarray(terminated, bool)
    uncertainties = [uncertainty, next_uncertainty][: 0 if rule.throttle is None else 1 + (rule.mode == "invariant")]
    if any(each is None for each in uncertainties):
        raise ConfigError("a throttle needs a source of uncertainty: pass uncertainty= and next_uncertainty=")
    now, later, *given = map(np.asarray, (states, next_states, *uncertainties))
    if not now.ndim or now.shape != later.shape or ended.shape[:1] != now.shape[:1] or ended.ndim > 2:
        raise DataError(
            f"states {now.shape}, next_states {later.shape} and terminated {ended.shape} differ in their rows"
        )
    if any(each.shape != now.shape[:1] for each in given):
        raise DataError(f"an uncertainty must have one number for each of the {len(now)} rows")
    kept = [rule._throttled(each) for each in given] or [1.0]
    weight, before, after = (
        rule.weight * rule._is_open(),
        potentials_of(potential, now),
        potentials_of(potential, later),
    )
    if rule.mode == "invariant":
        before, after = weight * kept[0] * before, weight * kept[-1] * after
    return np.broadcast_to(rule._bonus(before, after, ~ended.T, None, weight * kept[0]), ended.T.shape).T.copy()


def shape_dataset(data: Dataset, potential: Callable[[Any], Any], **options: Any) -> Dataset:
    """A copy with the rewards that PotentialShaping would have paid, given the same `options`."""
    rule, vectors = ShapingRule(potential, **options), Experience.of(data, reads_observations(potential)).vectors
    bonuses = rule.weight * logged_bonuses(data, potentials_of(potential, vectors), rule)
    rewards = np.where(data.alive[data.step_frames] & rule._is_open(), data.rewards + bonuses, data.rewards)
    return replace(data, rewards=rewards, metadata={**data.metadata, "shaped": rule.mode})


def is_shaped(metadata: Mapping[str, Any]) -> bool:
    """Whether a Dataset, or one of those that it was joined from, came from `shape_dataset`."""
    parts = metadata.get("parts")
    within = isinstance(parts, list) and any(isinstance(part, Mapping) and is_shaped(part) for part in parts)
    return within or metadata.get("shaped") in get_args(Mode)


def logged_shares(data: Dataset, rule: ShapingRule) -> np.ndarray:
    """The throttle of each frame, or in paper mode of each step."""
    rows = data.step_frames if rule.mode == "paper" else np.arange(len(data.states)) - ~data.logged_frames
    if rule.throttle is None:
        return np.ones(len(rows))
    if (model := rule.model) is None:
        refuse_throttle("a dataset")
    rule._check_model_fits(data.spec)
    uncertainties = [
        _uncertainties(model, data, rows, slice(i, i + ROWS_AT_ONCE), rule) for i in range(0, len(rows), ROWS_AT_ONCE)
    ]
    return rule._throttled(np.concatenate(uncertainties))


def _uncertainties(
    model: UncertaintyModel, data: Dataset, rows: np.ndarray, part: slice, rule: ShapingRule
) -> np.ndarray:
    states, observations, masks, alive = (
        a[rows[part]] for a in (data.states, data.observations, data.masks, data.alive)
    )
    if rule.mode == "paper":
        return model.uncertainty(states, observations, masks, alive, data.actions[part])
    return state_uncertainty(model, states, observations, masks, alive)


def logged_bonuses(data: Dataset, values: np.ndarray, rule: ShapingRule) -> np.ndarray:
    """From potentials [..., frames] to bonuses [..., steps, agents or 1], with an open gate and a weight of 1."""
    now, kept = data.step_frames, logged_shares(data, rule)
    valued = keeps_potential(data.alive[now + 1], data.truncated & ~data.terminated, rule.learner_bootstraps)
    if not rule.learner_bootstraps:
        valued[data.first_steps + data.lengths - 1] = False
    values = (values if rule.mode == "paper" else kept * values)[..., None]
    return rule._bonus(
        values[..., now, :], values[..., now + 1, :], valued, np.any(valued, 1, keepdims=True), kept[:, None]
    )
