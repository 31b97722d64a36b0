"""Finds a code such as -999 that stands for many missing rewards or actions, which a learner would take at its word."""

from dataclasses import replace
from statistics import NormalDist

import numpy as np

from marl_wm_envs.core.scaling import fences, sentinel
from marl_wm_envs.data.episodes import PER_FRAME, PER_STEP, Episodes
from marl_wm_envs.data.wild import COINCIDENCE, LEAST_KEPT, Data, WildCells, _has_a_cause, tame_steps

COMPARED_STEPS = 4000


def usable_steps(data: Episodes) -> np.ndarray:
    """[steps]: false for one that touches a wild cell, or whose reward or Box action is missing."""
    spec, usable = data.spec, tame_steps(data)
    for index, agent in enumerate(spec.agents):
        steps = np.flatnonzero(data.alive[data.step_frames, index])
        columns = [("rewards", 0, data.rewards[steps, index])] if len(steps) else []
        if len(steps) and not spec.action_counts[index]:
            columns += [("actions", k, data.actions[steps, index, k]) for k in range(spec.action_sizes[index])]
        for array, column, values in columns:
            if (code := _far_code(values)) is None:
                continue
            cells = WildCells(array, agent, column, steps[values == code], values[values == code])
            rest = usable.copy()
            rest[cells.rows] = False
            undecided = usable[cells.rows].any() and rest.mean() >= LEAST_KEPT
            if undecided and not _has_a_cause(data, cells) and not _stand_out(data, cells, steps):
                usable = rest
    return usable


def usable(data: Data) -> Data:
    """`data` itself if all its steps are usable. Else its episodes are cut, as by a time limit, around the others."""
    if (kept := usable_steps(data)).all():
        return data
    starts = data.step_frames[kept]
    last = np.append(np.diff(starts) > 1, True)
    frames, finals = np.union1d(starts, starts + 1), starts[last] + 1
    arrays = {name: getattr(data, name)[frames] for name in PER_FRAME}
    arrays |= {name: getattr(data, name)[kept] for name in PER_STEP}
    arrays["truncated"][last] |= data.alive[finals] & data.alive[finals - 1]
    lengths, blocks = np.diff(np.flatnonzero(last), prepend=-1), data.blocks[data.step_episodes[kept][last]]
    return replace(data, **arrays, lengths=lengths, has_final=data.logged_frames[finals], blocks=blocks)


def _far_code(values: np.ndarray) -> float | None:
    """A value that stands several times in `values` [rows], far from the others."""
    low, high = fences(values)
    if ((values >= low) & (values <= high)).all() or (code := sentinel(values)) is None:
        return None
    return None if low <= code <= high else code


def _stand_out(data: Episodes, cells: WildCells, steps: np.ndarray) -> bool:
    """Whether the cells' steps differ from all `steps` in a column, or in how two go together, as collisions do."""
    rng, code = np.random.default_rng(0), cells.values[0]
    onsets = cells.rows[np.diff(data.step_frames[cells.rows], prepend=-2) > 1]
    onsets = rng.permutation(onsets)[:COMPARED_STEPS]
    rows = np.append(onsets, rng.permutation(steps)[:COMPARED_STEPS])
    frames = data.step_frames[rows]

    def table(*arrays: np.ndarray) -> np.ndarray:
        return np.column_stack([array.reshape(len(rows), -1) for array in arrays])

    def uncoded(columns: np.ndarray) -> np.ndarray:
        """Columns that are missing together are no evidence for each other."""
        return np.array([_far_code(column) != code for column in columns.T])

    now, after = (
        table(data.states[at], data.observations[at]) for at in (frames, frames + data.logged_frames[frames + 1])
    )
    rest = table(data.actions[rows], data.rewards[rows], data.terminated[rows].any(1))
    seen = uncoded(now) & uncoded(after)
    columns = table(now[:, seen], (after - now)[:, seen], rest[:, uncoded(rest)])
    ranks = np.column_stack([_ranks(column) for column in columns.T if np.ptp(column)] + [np.ones(len(rows))])
    theirs, others = ranks[: len(onsets)], ranks[len(onsets) :]
    usual = others.T @ others / len(others)
    variance = np.square(others).T @ np.square(others) / len(others) - np.square(usual)
    noise = np.sqrt(np.maximum(variance, 1e-12) * (1 / len(theirs) + 1 / len(others)))
    by_chance = NormalDist().inv_cdf(1 - COINCIDENCE / usual.size) * noise
    return bool((abs(theirs.T @ theirs / len(theirs) - usual) > by_chance).any())


def _ranks(values: np.ndarray) -> np.ndarray:
    """From -1 to 1, with a mean of zero. Equal values have one rank."""
    ordered = np.sort(values)
    return (np.searchsorted(ordered, values) + np.searchsorted(ordered, values, "right")) / len(values) - 1
