"""Shapes logged transitions."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, get_args

import numpy as np
from numpy.typing import ArrayLike

from marl_wm_envs.core.errors import ConfigError, DataError
from marl_wm_envs.core.uncertainty import UncertaintyModel, state_uncertainty
from marl_wm_envs.data.dataset import Dataset
from marl_wm_envs.shaping.equations import invariant_bonus, keeps_potential, paper_bonus
from marl_wm_envs.shaping.potential import Experience
from marl_wm_envs.shaping.recipe import Mode, Recipe, potentials_of, reads_observations, refuse_throttle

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
    recipe, ended = Recipe(potential, **options), np.asarray(terminated, bool)
    doubts = [uncertainty, next_uncertainty][: 0 if recipe.throttle is None else 1 + (recipe.mode == "invariant")]
    if any(doubt is None for doubt in doubts):
        raise ConfigError("a throttle needs a source of uncertainty: pass uncertainty= and next_uncertainty=")
    now, later, *given = map(np.asarray, (states, next_states, *doubts))
    if not now.ndim or now.shape != later.shape or ended.shape[:1] != now.shape[:1] or ended.ndim > 2:
        raise DataError(
            f"states {now.shape}, next_states {later.shape} and terminated {ended.shape} differ in their rows"
        )
    if any(doubt.shape != now.shape[:1] for doubt in given):
        raise DataError(f"an uncertainty must have one number for each of the {len(now)} rows")
    kept = [recipe._throttled(doubt) for doubt in given] or [1.0]
    weight, before, after = (
        recipe.weight * recipe._is_open(),
        potentials_of(potential, now),
        potentials_of(potential, later),
    )
    if recipe.mode == "paper":
        return np.broadcast_to(paper_bonus(before, after, weight * kept[0], recipe.gamma), ended.T.shape).T.copy()
    return invariant_bonus(weight * kept[0] * before, weight * kept[-1] * after, ended.T, recipe.gamma).T


def shape_dataset(data: Dataset, potential: Callable[[Any], Any], **options: Any) -> Dataset:
    """A copy with the rewards that PotentialShaping would have paid, given the same `options`."""
    recipe, vectors = Recipe(potential, **options), Experience.of(data, reads_observations(potential)).vectors
    bonuses = recipe.weight * logged_bonuses(data, potentials_of(potential, vectors), recipe)
    rewards = np.where(data.alive[data.step_frames] & recipe._is_open(), data.rewards + bonuses, data.rewards)
    return replace(data, rewards=rewards, metadata={**data.metadata, "shaped": recipe.mode})


def is_shaped(metadata: Mapping[str, Any]) -> bool:
    """Whether a Dataset, or one of those that it was joined from, came from `shape_dataset`."""
    parts = metadata.get("parts")
    within = isinstance(parts, list) and any(isinstance(part, Mapping) and is_shaped(part) for part in parts)
    return within or metadata.get("shaped") in get_args(Mode)


def logged_shares(data: Dataset, recipe: Recipe) -> np.ndarray:
    """The throttle of each frame, or in paper mode of each step."""
    rows = data.step_frames if recipe.mode == "paper" else np.arange(len(data.states)) - ~data.logged_frames
    if recipe.throttle is None:
        return np.ones(len(rows))
    if (model := recipe.model) is None:
        refuse_throttle("a dataset")
    recipe._check_model_fits(data.spec)
    doubts = [_doubts(model, data, rows, slice(i, i + ROWS_AT_ONCE), recipe) for i in range(0, len(rows), ROWS_AT_ONCE)]
    return recipe._throttled(np.concatenate(doubts))


def _doubts(model: UncertaintyModel, data: Dataset, rows: np.ndarray, part: slice, recipe: Recipe) -> np.ndarray:
    states, observations, masks, alive = (
        a[rows[part]] for a in (data.states, data.observations, data.masks, data.alive)
    )
    if recipe.mode == "paper":
        return model.uncertainty(states, observations, masks, alive, data.actions[part])
    return state_uncertainty(model, states, observations, masks, alive)


def logged_bonuses(data: Dataset, values: np.ndarray, recipe: Recipe) -> np.ndarray:
    """From potentials [..., frames] to bonuses [..., steps, agents or 1], with an open gate and a weight of 1."""
    now, kept = data.step_frames, logged_shares(data, recipe)
    if recipe.mode == "paper":
        return paper_bonus(values[..., now], values[..., now + 1], kept, recipe.gamma)[..., None]
    valued = keeps_potential(data.alive[now + 1], data.truncated & ~data.terminated, recipe.learner_bootstraps)
    if not recipe.learner_bootstraps:
        valued[data.first_steps + data.lengths - 1] = False
    valued, values = (
        np.any(valued, axis=1, keepdims=True) if recipe.central_critic else valued,
        (kept * values)[..., None],
    )
    return invariant_bonus(values[..., now, :], values[..., now + 1, :], ~valued, recipe.gamma)
