"""Turns logs with one row per step into episodes."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from marl_wm_envs.core.errors import DataError, check_counts
from marl_wm_envs.core.spaces import check_observation_space, unbounded
from marl_wm_envs.core.spec import TaskSpec, default_agents, joined_state_space, padded
from marl_wm_envs.data.columns import Columns
from marl_wm_envs.data.episodes import locate, ranges

PerAgent = ArrayLike | Mapping[str, ArrayLike]
LONGEST_UNCUT = 500
CUT_LENGTH = 100
TIME_BLOCKS = 20


def read_plain_arrays(
    given: Mapping[str, Any],
    episode_ids: ArrayLike | None,
    horizon: int | None,
    action_space: spaces.Space | Mapping[str, spaces.Space] | None,
    task: TaskSpec | None,
) -> dict[str, Any]:
    """The fields of a Dataset, from the arguments of `Dataset.from_arrays`."""
    columns = Columns(given, episode_ids, task.agents if task else None)
    agents, steps = columns.agents or default_agents(columns.n_agents), columns.n_steps
    terminated, truncated = columns.flags("terminated"), columns.flags("truncated")
    logged_alive = columns.flags("alive") if "alive" in given else None
    first_rows, alive = _runs(columns, terminated | truncated, logged_alive)
    columns.check_finite(first_rows, alive)

    spec = _infer_spec(columns, agents, alive, action_space or (task and task.action_spaces))
    if task is not None:
        if "states" not in given and (task.layout is None or task.layout.state or not task.state_is_observations):
            layout = task.layout and replace(task.layout, state=())
            task = replace(task, state_space=spec.state_space, layout=layout, state_is_observations=True)
        if task.describe_shapes() != spec.describe_shapes():
            raise DataError(f"the arrays have {spec.describe_shapes()}, but {task.name} has {task.describe_shapes()}")
        spec = task

    run_lengths = np.diff(first_rows, append=steps)
    if horizon is None:
        endless = not terminated.any() and (run_lengths.max() > LONGEST_UNCUT or len(first_rows) == 1)
        horizon = task.horizon if task else min(CUT_LENGTH, steps // 10 or 1) if endless else int(run_lengths.max())
    check_counts(horizon=horizon)
    starts = np.concatenate([np.arange(a, a + n, horizon) for a, n in zip(first_rows, run_lengths, strict=True)])
    lengths = np.diff(starts, append=steps)
    last = starts + lengths - 1
    continues = np.append(~np.isin(starts[1:], first_rows), False)

    # A cut episode's final frame is the next row; any other's comes from the next_* arrays, or is missing.
    rows, finals = np.minimum(ranges(starts, lengths + 1), steps - 1), np.cumsum(lengths + 1) - 1
    now, after = _frames(columns, spec, ""), _frames(columns, spec, "next_") if "next_observations" in given else None
    frames = {name: array[rows] for name, array in now.items()}
    for name, array in frames.items():
        array[finals[~continues]] = after[name][last[~continues]] if after else 0
    frames["alive"] = alive[rows]
    frames["alive"][finals[~continues]] = (alive & ~terminated)[last[~continues]]
    truncated[last] = alive[last] & ~terminated[last]

    joined = np.array_equal(frames["states"], spec.join(frames["observations"]))
    return {
        "spec": replace(spec, horizon=horizon, state_is_observations=joined),
        **frames,
        "actions": np.where(alive[..., None], padded(columns.rows("actions")), 0).reshape(steps, *spec.action_shape),
        "rewards": np.where(alive, columns.scalars("rewards"), 0),
        "terminated": terminated & alive,
        "truncated": truncated & alive,
        "lengths": lengths,
        "has_final": continues | (after is not None),
        "blocks": np.arange(len(starts)) * min(len(starts), TIME_BLOCKS if continues.any() else steps) // len(starts),
    }


def _runs(columns: Columns, done: np.ndarray, logged_alive: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """Each unbroken run's first row, and who acts at each row [steps, agents]."""
    alive, first_rows = np.ones_like(done), []
    new_id = np.isin(np.arange(len(done)), columns.id_starts)
    present = np.zeros(done.shape[1], bool)
    for row in range(len(done)):
        if new_id[row] or not present.any():
            if not new_id[row] and columns.has_ids:
                raise DataError(f"{locate(columns.id_starts, row - 1)}: every agent has ended, but the episode goes on")
            first_rows.append(row)
            present = np.ones_like(present)
        alive[row] = present if logged_alive is None else logged_alive[row]
        present = alive[row] & ~done[row]
    return np.array(first_rows), alive


def _infer_spec(columns: Columns, agents: list[str], alive: np.ndarray, action_space: Any) -> TaskSpec:
    observation_spaces = {a: unbounded(*(o.shape[1:] or (1,))) for a, o in zip(agents, columns["observations"], strict=True)}
    for agent, space in observation_spaces.items():
        check_observation_space(space, f"the observation of {agent}")
    if action_space is None:
        action_spaces = dict(zip(agents, _infer_action_spaces(columns, alive), strict=True))
    else:
        action_spaces = dict(action_space) if isinstance(action_space, Mapping) else dict.fromkeys(agents, action_space)
    state_space = joined_state_space(list(observation_spaces.values()))
    if "states" in columns:
        state_space = unbounded(*(columns["states"][0].shape[1:] or (1,)))
    spec = TaskSpec(agents, observation_spaces, action_spaces, state_space, horizon=1)
    if (widths := tuple(array.shape[1] for array in columns.rows("actions"))) != spec.action_sizes:
        raise DataError(f"the agents' actions have {widths} columns, but their spaces have {spec.action_sizes}")
    return spec


def _infer_action_spaces(columns: Columns, alive: np.ndarray) -> list[spaces.Space]:
    """Single whole numbers are discrete. Agents that came in one array share one space."""
    used = [actions[alive[:, index]] for index, actions in enumerate(columns.rows("actions"))]
    if not columns.came_by_agent("actions"):
        used = [np.concatenate(used)] * len(used)
    found: list[spaces.Space] = []
    for index, actions in enumerate(used):
        if "action_masks" in columns:
            found.append(spaces.Discrete(columns.rows("action_masks")[index].shape[1]))
        elif actions.shape[1] == 1 and (actions == np.round(actions)).all():
            if actions.min(initial=0) < 0:
                raise DataError(
                    f"actions are whole numbers down to {actions.min():g}: pass action_space to say whether they "
                    "are a Discrete with a negative start or a Box"
                )
            found.append(spaces.Discrete(int(actions.max(initial=0)) + 1))
        else:
            found.append(spaces.Box(actions.min(0).astype(np.float32), actions.max(0).astype(np.float32)))
    return found


def _frames(columns: Columns, spec: TaskSpec, prefix: str) -> dict[str, np.ndarray]:
    observations = np.nan_to_num(padded(columns.rows(f"{prefix}observations")))  # only absent agents' are NaN by now
    masks = np.broadcast_to(spec.full_masks, (columns.n_steps, *spec.full_masks.shape))
    if "action_masks" in columns:
        masks = np.nan_to_num(padded(columns.rows(f"{prefix}action_masks"))) != 0
    states = columns.rows(f"{prefix}states")[0] if "states" in columns else spec.join(observations)
    return {"observations": observations, "states": states, "masks": masks}
