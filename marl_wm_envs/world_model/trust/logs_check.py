"""What the logs themselves can and cannot teach a model."""

from itertools import islice

import numpy as np

from marl_wm_envs.core.scaling import scale_of
from marl_wm_envs.data.dataset import Dataset
from marl_wm_envs.data.episodes import PER_FRAME, locate
from marl_wm_envs.data.wild import WildCells, wild_cells
from marl_wm_envs.world_model.trust.held_out import Measures

NAMED = 5  # the most things that a warning lists


def about_logs(data: Dataset, usable: np.ndarray, reward_stds: np.ndarray) -> Measures:
    """`usable` [steps] is false around wild cells."""
    returns, wild = tame_returns(data, usable), wild_cells(data)
    acting = data.alive[data.step_frames] & usable[:, None]
    return {
        "mean_return": float(returns.mean()),
        "best_return": float(returns.max()),
        "distinct_starts": len(np.unique(data.states[data.first_frames], axis=0)),
        "unlogged_actions": _unlogged_actions(data),
        "constant_rewards": {
            str(data.spec.agents[agent]): float(data.rewards[acting[:, agent].argmax(), agent])
            for agent in np.flatnonzero((reward_stds == 0) & acting.any(0)).tolist()
        },
        "wild_cells": sum(len(cells.rows) for cells in wild),
        "first_wild_cells": list(
            islice((_described(data, cells, index) for cells in wild for index in range(len(cells.rows))), NAMED)
        ),
    }


def tame_returns(data: Dataset, usable: np.ndarray) -> np.ndarray:
    """[episodes]. A reward that is not `usable` [steps] is brought within the range of the others."""
    rewards = data.team_rewards
    return np.add.reduceat(rewards.clip(rewards[usable].min(), rewards[usable].max()), data.first_steps)


def reward_stds(data: Dataset, usable: np.ndarray) -> np.ndarray:
    """[agents], over the `usable` [steps] in which each acted. Zero for a reward that never varies."""
    acting = data.alive[data.step_frames] & usable[:, None]
    paid = (rewards[steps] for rewards, steps in zip(data.rewards.T, acting.T, strict=True))
    return np.array([scale_of(own).std or (own - own[0]).std(dtype=float) if len(own) else 0.0 for own in paid])


def _described(data: Dataset, cells: WildCells, index: int) -> str:
    place = locate(data.first_frames if cells.array in PER_FRAME else data.first_steps, int(cells.rows[index]))
    owner = "" if cells.agent is None else f" of {cells.agent}"
    named = (
        data.spec.table and cells.array == "observations" and data.spec.feature_names[str(cells.agent)][cells.column]
    )
    return f"{cells.values[index]:g} in {cells.array}{owner}, column {repr(named) if named else cells.column}, {place}"


def _unlogged_actions(data: Dataset) -> dict[str, list[int]]:
    """For each agent, the discrete actions that were legal at some time and never taken."""
    spec, now, found = data.spec, data.step_frames, {}
    actions = data.actions.reshape(data.n_transitions, spec.n_agents, -1)[..., 0]
    for index in np.flatnonzero(spec.action_counts).tolist():
        acted = data.alive[now, index]
        legal = np.flatnonzero(data.masks[now[acted], index].any(0)) + int(spec.action_bounds[0, index, 0])
        if missing := legal[~np.isin(legal, actions[acted, index])].tolist():
            found[str(spec.agents[index])] = missing
    return found
