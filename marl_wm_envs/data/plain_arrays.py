"""Turns logs with one row per step into episodes."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from marl_wm_envs.core.errors import DataError, check_counts
from marl_wm_envs.core.scaling import needs_double
from marl_wm_envs.core.spec import MAX_EPISODE_STEPS, TaskSpec, padded
from marl_wm_envs.data import cutting, resets
from marl_wm_envs.data.action_bounds import check_logged_actions, with_tame_bounds
from marl_wm_envs.data.boundaries import find_boundaries, moving_cure
from marl_wm_envs.data.columns import TEAM_WIDE, Columns
from marl_wm_envs.data.episodes import locate, ranges
from marl_wm_envs.data.filler import check_absent_agents, drop_padding
from marl_wm_envs.data.inference import infer_spec
from marl_wm_envs.data.jumps import LoggedFrames
from marl_wm_envs.data.precision import in_double_precision

PerAgent = ArrayLike | Mapping[str, ArrayLike]
LONGEST_UNCUT = 500


def read_plain_arrays(
    given: Mapping[str, Any],
    episode_ids: ArrayLike | None,
    horizon: int | None,
    action_space: spaces.Space | Mapping[str, spaces.Space] | None,
    task: TaskSpec | None,
) -> dict[str, Any]:
    """The fields of a Dataset, from the arguments of `Dataset.from_arrays`."""
    columns = Columns(given, episode_ids, action_space, task)
    was_padded = drop_padding(columns)
    # Without padding, a row of stacked arrays may hold several episodes, as a vector environment's does.
    alive = find_boundaries(columns, columns.has_ids or (was_padded and columns.stacked_steps > 0))
    check_absent_agents(columns, alive)
    spec = infer_spec(columns, alive, action_space, task)
    if _needs_double(columns, alive, spec):
        spec = in_double_precision(spec)

    fields = _without_resets(columns, _episodes(columns, alive, spec))
    if horizon is None:
        horizon = _default_horizon(columns, fields["lengths"], task)
    check_counts(horizon=horizon)
    fields = cutting.cut(fields, horizon)
    joined = np.array_equal(fields["states"], spec.join(fields["observations"]))
    fields["spec"] = replace(spec, horizon=horizon, state_is_observations=joined)
    return with_tame_bounds(fields) if action_space is None and task is None else fields


def _needs_double(columns: Columns, alive: np.ndarray, spec: TaskSpec) -> bool:
    return any(
        needs_double(array if name in TEAM_WIDE or alive[:, index].all() else array[alive[:, index]])
        for name in ("observations", "states", "rewards", "actions")
        if name in columns
        for index, array in enumerate(columns.rows(name))
        if not (name == "actions" and spec.action_counts[index])
    )


def _episodes(columns: Columns, alive: np.ndarray, spec: TaskSpec) -> dict[str, Any]:
    """The fields of a Dataset, with one episode for each unbroken stretch of rows."""
    starts, steps = columns.first_rows, columns.n_steps
    lengths = np.diff(starts, append=steps)
    last = starts + lengths - 1
    acted = np.roll(alive, 1, axis=0)
    acted[starts] = False
    leaves = np.roll(acted & ~alive, -1, axis=0)

    # An agent shows in the frame after its last action, and then no more.
    now = _frames(columns, spec, "", alive | acted)
    actions = np.where(alive[..., None], padded(columns.rows("actions")), 0)
    check_logged_actions(spec, actions, alive, now["masks"], lambda row: f"{columns.row(row)}, {locate(starts, row)}")
    rows, finals = np.minimum(ranges(starts, lengths + 1), steps - 1), np.cumsum(lengths + 1) - 1
    frames = {name: array[rows] for name, array in now.items()}
    after = _frames(columns, spec, "next_", alive) if "next_observations" in columns else None
    for name, array in frames.items():
        array[finals] = after[name][last] if after else 0
    if after:  # the next row may hold filler for an agent that has just left
        step, agent = np.nonzero(leaves & np.isfinite(padded(columns.rows("next_observations"))).all(-1))
        for name in ("observations", "masks"):
            frames[name][step + np.searchsorted(starts, step, "right"), agent] = after[name][step, agent]
    if "states" not in columns:
        frames["states"] = spec.join(frames["observations"])

    terminated, truncated = columns.flags("terminated"), columns.flags("truncated")
    # A flag may come in the first row in which `alive` has the agent absent.
    stopped = truncated | np.roll(
        truncated & ~terminated & alive.any(1, keepdims=True) & ~truncated.all(1, keepdims=True), -1, axis=0
    )
    terminated |= leaves & ~stopped
    truncated |= leaves
    truncated[last] = True
    frames["alive"] = alive[rows]
    frames["alive"][finals] = (alive & ~terminated)[last]
    return {
        **frames,
        "actions": actions.reshape(steps, *spec.action_shape),
        "rewards": np.where(alive, columns.scalars("rewards"), 0),
        "terminated": terminated & alive,
        "truncated": truncated & ~terminated & alive,
        "lengths": lengths,
        "has_final": np.full(len(starts), after is not None),
        "blocks": np.arange(len(starts)),
    }


def _frames(columns: Columns, spec: TaskSpec, prefix: str, shown: np.ndarray) -> dict[str, np.ndarray]:
    """An agent that is not `shown` [steps, agents] has zeros and a full mask, whatever filler the logs hold for it."""

    def or_else(values: np.ndarray, filler: Any) -> np.ndarray:
        return np.where((shown & np.isfinite(values).all(-1))[..., None], values, filler)

    masks = np.broadcast_to(spec.full_masks, (columns.n_steps, *spec.full_masks.shape))
    if "action_masks" in columns:
        given = zip(columns.rows(f"{prefix}action_masks"), spec.action_counts, strict=True)
        masks = or_else(padded([m if m.size else np.ones((len(m), count), bool) for m, count in given]), masks) != 0
    with np.errstate(over="ignore"):  # the dataset's own checks name such values
        frames = {"observations": or_else(padded(columns.rows(f"{prefix}observations")), 0).astype(spec.dtype)}
    frames["states"] = columns.rows(f"{prefix}states")[0] if "states" in columns else np.zeros((columns.n_steps, 0))
    return frames | {"states": frames["states"].astype(spec.dtype), "masks": masks}


def _without_resets(columns: Columns, fields: dict[str, Any]) -> dict[str, Any]:
    """No reset stays a step. One that contradicts the caller's ids or flags is refused."""
    states = fields["states"] if "states" in columns else fields["states"][:, :0]
    frames = LoggedFrames(fields["observations"], states, fields["lengths"])
    ended, has_next = fields["terminated"][frames.last_steps].any(1), "next_observations" in columns

    def refusal(found: resets.Resets, cure: str) -> DataError:
        name = "states" if found.agent is None else "observations"
        cause = f"the {name} jump after this step as in a reset, as they do at {len(found.steps)} steps inside episodes"
        return columns.error(int(found.steps[0]), cause, found.agent, found.column, cure)

    if not columns.has_ids and (found := resets.inverted_ends(frames)):
        raise refusal(found, "They go on smoothly wherever a flag is set. If the flags mean 'not done', invert them")
    if found := resets.misplaced_ends(frames, ended):
        raise refusal(found, moving_cure(found.lateness))
    overwritten = resets.overwritten_finals(frames, ended) if has_next else np.zeros_like(ended)
    # A logger that marks ends and keeps their true final frames does not pass resets off as steps.
    flagged = (columns.flags("terminated") | columns.flags("truncated"))[frames.last_steps].any(1)
    own_final = ~resets.ends_in_next_start(frames)
    keeps_finals = own_final.any() if columns.has_ids else (flagged & own_final)[:-1].any()
    vouched_for = has_next and keeps_finals and not overwritten.any()
    found = None if vouched_for else resets.hidden_resets(frames)
    if found and columns.has_ids:
        cure = "Correct episode_ids, or leave them out to end the episodes there. If these are steps of the task, "
        raise refusal(found, cure + "pass next_observations with the ids")
    if found:  # what hid these resets will have overwritten the other final frames too
        overwritten |= has_next
    if has_next:
        overwritten |= resets.placeholder_finals(frames, ended)
    cutting.forget_finals(fields, overwritten)
    fields = cutting.noted(fields, overwritten_finals=overwritten.sum())
    return cutting.part_at_resets(fields, found.steps) if found else fields


def _default_horizon(columns: Columns, lengths: np.ndarray, task: TaskSpec | None) -> int:
    """The longest episode, unless nothing marks episodes and the runs look like shifts."""
    longest = int(lengths.max())
    flagged = columns.flags("terminated").any() or columns.flags("truncated").any()
    marked = flagged or columns.has_ids or columns.stacked_steps
    if marked and longest > MAX_EPISODE_STEPS:
        cause = f"this episode has {longest:,} steps, more than the limit of {MAX_EPISODE_STEPS:,}"
        raise columns.error(int(lengths[: lengths.argmax()].sum()), cause, cure="Pass a horizon at which to cut it")
    repeated = (lengths == longest).sum() > 1 and longest <= MAX_EPISODE_STEPS
    if marked or repeated or (len(lengths) > 1 and longest <= LONGEST_UNCUT):
        return max(longest, task.horizon if task else 1)
    return task.horizon if task else cutting.piece_length(longest)
