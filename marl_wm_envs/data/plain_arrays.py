"""Turns logs with one row per step into episodes."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from marl_wm_envs.core.arrays import check_actions
from marl_wm_envs.core.errors import DataError, check_counts
from marl_wm_envs.core.spec import TaskSpec, padded
from marl_wm_envs.data.columns import Columns
from marl_wm_envs.data.episodes import locate, ranges
from marl_wm_envs.data.inference import infer_spec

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
    terminated, truncated, steps = columns.flags("terminated"), columns.flags("truncated"), columns.n_steps
    flagged = terminated | truncated
    first_rows, alive = _runs(columns, flagged)
    columns.check_finite(first_rows, alive)
    spec = infer_spec(columns, alive, action_space, task)

    # An agent shows in the frame after its last action, and then no more.
    acted = np.roll(alive, 1, axis=0)
    acted[first_rows] = False
    now = _frames(columns, spec, "", alive | acted)
    after = _frames(columns, spec, "next_", alive) if "next_observations" in columns else None
    actions = np.where(alive[..., None], padded(columns.rows("actions")), 0)
    # Checked before the cutting, so that an error counts episodes and steps as the caller does.
    check_actions(spec, actions, alive, now["masks"], partial(locate, first_rows), DataError)

    run_lengths = np.diff(first_rows, append=steps)
    if horizon is None:
        horizon = task.horizon if task else _default_horizon(int(run_lengths.max()), flagged.any(), columns.has_ids)
    check_counts(horizon=horizon)
    starts = np.concatenate([np.arange(a, a + n, horizon) for a, n in zip(first_rows, run_lengths, strict=True)])
    lengths = np.diff(starts, append=steps)
    last = starts + lengths - 1
    continues = np.append(~np.isin(starts[1:], first_rows), False)

    # A cut episode's final frame is the next row; any other's comes from the next_* arrays, or is missing.
    rows, finals = np.minimum(ranges(starts, lengths + 1), steps - 1), np.cumsum(lengths + 1) - 1
    frames = {name: array[rows] for name, array in now.items()}
    for name, array in frames.items():
        array[finals[~continues]] = after[name][last[~continues]] if after else 0
    frames["alive"] = alive[rows]
    frames["alive"][finals[~continues]] = (alive & ~terminated)[last[~continues]]
    terminated |= np.roll(acted & ~alive, -1, axis=0) & ~truncated
    truncated[last] = ~terminated[last]

    joined = np.array_equal(frames["states"], spec.join(frames["observations"]))
    return {
        "spec": replace(spec, horizon=horizon, state_is_observations=joined),
        **frames,
        "actions": actions.reshape(steps, *spec.action_shape),
        "rewards": np.where(alive, columns.scalars("rewards"), 0),
        "terminated": terminated & alive,
        "truncated": truncated & alive,
        "lengths": lengths,
        "has_final": continues | (after is not None),
        "blocks": np.arange(len(starts)) * min(len(starts), TIME_BLOCKS if continues.any() else steps) // len(starts),
    }


def _default_horizon(longest: int, has_flags: bool, has_ids: bool) -> int:
    """The longest run, unless the runs look like shifts rather than episodes."""
    if has_flags or (has_ids and longest <= LONGEST_UNCUT):
        return longest
    return int(np.clip(longest // 10, 1, CUT_LENGTH))


def _runs(columns: Columns, done: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each unbroken run's first row, and who acts at each row [steps, agents]."""
    is_logged = "alive" in columns
    alive = columns.flags("alive") if is_logged else np.ones_like(done)
    first_rows, id_starts, present = [], set(columns.id_starts), np.zeros(done.shape[1], bool)
    changes = np.union1d(columns.id_starts, np.append(np.flatnonzero(done.any(1)) + 1, len(done)))
    for start, end in pairwise(changes):
        if start in id_starts or not present.any():
            if start not in id_starts and columns.has_ids:
                where = locate(columns.id_starts, start - 1)
                raise DataError(f"{where}: every agent has ended, but the episode goes on")
            first_rows.append(start)
            present = np.ones_like(present)
        if not is_logged:
            alive[start:end] = present
        present = alive[end - 1] & ~done[end - 1]
    if (deserted := ~alive.any(1)).any():
        raise DataError(f"{locate(np.array(first_rows), int(deserted.argmax()))}: no agent is alive")
    return np.array(first_rows), alive


def _frames(columns: Columns, spec: TaskSpec, prefix: str, shown: np.ndarray) -> dict[str, np.ndarray]:
    """An agent that is not `shown` [steps, agents] has zeros and a full mask, whatever filler the logs hold for it."""

    def or_else(values: np.ndarray, filler: Any) -> np.ndarray:
        return np.where((shown & np.isfinite(values).all(-1))[..., None], values, filler)

    masks = np.broadcast_to(spec.full_masks, (columns.n_steps, *spec.full_masks.shape))
    if "action_masks" in columns:
        given = zip(columns.rows(f"{prefix}action_masks"), spec.action_counts, strict=True)
        masks = or_else(padded([m if m.size else np.ones((len(m), count), bool) for m, count in given]), masks) != 0
    with np.errstate(over="ignore"):  # the dataset's own checks name such values
        observations = or_else(padded(columns.rows(f"{prefix}observations")), 0).astype(np.float32)
        states = columns.rows(f"{prefix}states")[0] if "states" in columns else spec.join(observations)
        return {"observations": observations, "states": states.astype(np.float32), "masks": masks}
