"""Keeps a few wild actions, such as one of -999, from stretching a Box or from costing the whole log."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import spaces

from marl_wm_envs.core.arrays import check_actions
from marl_wm_envs.core.errors import DataError
from marl_wm_envs.core.scaling import fences
from marl_wm_envs.core.spec import TaskSpec
from marl_wm_envs.data.episodes import Episodes, far_outside, without_far_actions
from marl_wm_envs.data.wild import FEW, LARGEST_SHARE, wild_cells

LEAST_STEPS = 20  # for each wild action. In fewer, nothing says that it is the exception.


def check_logged_actions(
    spec: TaskSpec, actions: np.ndarray, acting: np.ndarray, masks: np.ndarray, where: Callable[[int], str]
) -> None:
    """As `check_actions`, but a few may lie far outside their Box. Many would mean that the Box is wrong."""
    tame = without_far_actions(spec, actions)
    far = (tame != actions).reshape(*acting.shape, -1) & acting[..., None]
    steps = acting.sum(0)[:, None]
    few = far.sum(0) <= np.minimum(np.maximum(FEW, LARGEST_SHARE * steps), steps / LEAST_STEPS)
    check_actions(spec, tame if few.all() else actions, acting, masks, where, DataError)


def with_tame_bounds(fields: dict[str, Any]) -> dict[str, Any]:
    """The fields of a Dataset whose Boxes were read from its actions, with Boxes that leave out the wild ones."""
    spec, lengths = fields["spec"], fields["lengths"]
    actions = fields["actions"].reshape(lengths.sum(), spec.n_agents, -1)
    acting = np.delete(fields["alive"], np.cumsum(lengths + 1) - 1, axis=0)
    boxes = [index for index, count in enumerate(spec.action_counts) if not count]
    if not any(_has_far_values(column) for index in boxes for column in actions[acting[:, index], index].T):
        return fields

    tame = np.where(acting[..., None], actions, np.nan)
    for cells in wild_cells(Episodes(**{name: value for name, value in fields.items() if name != "metadata"})):
        if cells.array == "actions":
            tame[cells.rows, spec.agents.index(cells.agent), cells.column] = np.nan
    found = dict(spec.action_spaces)
    for index in boxes:
        space, size = found[spec.agents[index]], spec.action_sizes[index]
        group = [other for other in boxes if spec.action_spaces[spec.agents[other]] == space]
        logged, usual = (array[:, group, :size][acting[:, group]] for array in (actions, tame))
        kept = np.where(far_outside(logged, np.nanmin(usual, 0), np.nanmax(usual, 0)), np.nan, logged)
        low, high = (extreme(kept, 0).astype(space.dtype) for extreme in (np.nanmin, np.nanmax))
        found[spec.agents[index]] = spaces.Box(low, high, dtype=space.dtype)
    return fields | {"spec": replace(spec, action_spaces=found)}


def _has_far_values(values: np.ndarray) -> bool:
    if not len(values):
        return False
    low, high = fences(values)
    return bool(values.min() < low or values.max() > high)
