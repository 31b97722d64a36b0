"""Who is present in each row, as the ending flags say, and whether the rows of the absent hold only filler."""

import numpy as np


def follow_agents(
    done: np.ndarray, starts: np.ndarray, logged: np.ndarray | None = None, breaks: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each episode's first row, who acts [steps, agents], and the last rows of the episodes that only a break ends.

    An episode begins at each of `starts`, after all its agents are `done` [steps, agents], and after a row in which
    `breaks` [steps, agents] is true for one who stays. `logged` [steps, agents] says who acts, if that is known.
    """
    breaks = np.zeros_like(done) if breaks is None else breaks
    begins = np.isin(np.arange(len(done) + 1), [*starts, len(done)])
    unflagged = np.zeros(len(done), bool)
    if logged is not None:
        alive, staying = logged, logged & ~done
        unflagged = (staying & breaks & np.roll(logged, -1, axis=0)).any(1) & ~begins[1:]
        begins[1:] |= unflagged | (logged.any(1) & ~staying.any(1))
    else:
        begins[1:] |= done.all(1)
        alive, present, first = np.ones_like(done), np.ones(done.shape[1], bool), 0
        events = np.flatnonzero(begins[1:] | (done | breaks).any(1))
        if (done.any(1) & ~begins[1:]).any():
            for row in events.tolist():
                alive[first : row + 1] = present
                present, first = present & ~done[row], row + 1
                unflagged[row] = not begins[first] and (present & breaks[row]).any()
                if begins[first] or unflagged[row] or not present.any():
                    begins[first], present = True, np.ones_like(present)
        else:
            unflagged = breaks.any(1) & ~begins[1:]
            begins[1:] |= unflagged
    return np.flatnonzero(begins[:-1]), alive, np.flatnonzero(unflagged)


def first_real_observation(
    seen: np.ndarray, acts: np.ndarray, live_range: tuple[float, float]
) -> tuple[int, int] | None:
    """The row and column at which `seen` [steps, features] is no filler, though the agent has left.

    `acts` is [steps], and `live_range` spans what any agent saw while it acted. The row after its last action is its
    final observation. Filler is NaN, zeros, the row before, or a code such as -999.
    """
    rows = np.flatnonzero(~acts[1:] & ~acts[:-1]) + 1
    values, (low, high) = seen[rows], live_range
    changed = (values != seen[rows - 1]) & np.isfinite(values) & (values != 0)
    if not changed.any():
        return None
    outside = (np.ptp(values.astype(float), axis=1) == 0) & ((values[:, 0] < low) | (values[:, 0] > high))
    _, kinds, counts = np.unique(values, axis=0, return_inverse=True, return_counts=True)
    usual = (kinds.ravel() == counts.argmax()) & (counts.max() > max(1, len(rows) / 2))
    if not (real := changed & ~(outside | usual)[:, None]).any():
        return None
    row, column = np.argwhere(real)[0]
    return int(rows[row]), int(column)


def own_rewards(rewards: np.ndarray, alive: np.ndarray) -> np.ndarray:
    """[steps, agents]: where an absent agent's reward is not NaN, zero, its last one held, or a copy of the team's."""
    rows = np.flatnonzero(~alive.all(1))
    given, acting, found = rewards[rows].astype(float), alive[rows], np.zeros_like(alive)
    paid = np.where(acting, given, 0)
    teams = [paid.sum(1), paid.sum(1) / np.maximum(1, acting.sum(1))]
    copied = np.any([np.isclose(given, team[:, None], atol=0) for team in teams], axis=0)
    found[rows] = ~acting & np.isfinite(given) & (given != 0) & ~copied
    return found & (rewards != np.roll(rewards, 1, axis=0))
