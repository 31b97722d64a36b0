"""Where episodes begin, as ids, flags and next observations say, and who acts in each row."""

import numpy as np

from marl_wm_envs.core.scaling import usual_change
from marl_wm_envs.data.columns import TEAM_WIDE, Columns
from marl_wm_envs.data.presence import follow_agents

FOLLOWING = ("observations", "states", "action_masks")
LEAST_BREAKS = 20  # fewer may form a pattern by chance


def find_boundaries(columns: Columns, ids_are_episodes: bool) -> np.ndarray:
    """Who acts at each row [steps, agents]. It sets `columns.first_rows`."""
    done = columns.flags("terminated") | columns.flags("truncated")
    logged = columns.flags("alive") if "alive" in columns else None
    differs = {name: _differs(columns, name) for name in FOLLOWING if f"next_{name}" in columns}
    breaks = np.zeros_like(done)
    for found in differs.values():
        breaks |= found
    starts, alive, unflagged = follow_agents(done, columns.id_starts, logged, breaks)
    columns.first_rows = columns.id_starts if columns.has_ids else np.setdiff1d(starts, unflagged + 1)
    columns.check_values(alive, starts)
    staying, ends = alive & ~done, starts[1:] - 1
    inside = ends[~np.isin(ends + 1, columns.id_starts)]
    if differs:
        _check_flags_meet_breaks(columns, unflagged, np.setdiff1d(inside, unflagged), (breaks & alive).any(1))
    if len(unflagged):
        _check_direction(columns, unflagged)
        only_masks = not any(
            (found & alive)[unflagged].any() for name, found in differs.items() if name != FOLLOWING[2]
        )
        if only_masks or columns.has_ids:
            raise _contradiction(columns, differs, int(unflagged[0]), staying)
    if ids_are_episodes and len(flagged := np.setdiff1d(inside, unflagged)):
        # Others may take over from those who have ended.
        again = (alive[flagged] & alive[flagged + 1]).any(1)
        if again.any():
            columns.first_rows = columns.id_starts
            cure = "Check that the flags stand in each episode's last row, or leave out episode_ids"
            raise columns.error(flagged[again.argmax()], "every agent has ended, but the episode goes on", cure=cure)
        starts = np.setdiff1d(starts, flagged + 1)
    columns.first_rows = starts
    if (deserted := ~alive.any(1)).any():
        raise columns.error(int(deserted.argmax()), "no agent is alive")
    return alive


def _differs(columns: Columns, name: str) -> np.ndarray:
    """[steps, agents or 1]: whether what is said to follow a row differs from the next row."""
    found = np.zeros((columns.n_steps, len(columns[name])), bool)
    for index, (now, after) in enumerate(zip(columns.rows(name), columns.rows(f"next_{name}"), strict=True)):
        found[:-1, index] = _differing_cells(name, now, after).any(1)
    return found


def _differing_cells(name: str, now: np.ndarray, after: np.ndarray) -> np.ndarray:
    """[steps - 1, columns]. Rounding is no difference, and NaN is named elsewhere."""
    if name == "action_masks":
        return ((now[1:] != 0) != (after[:-1] != 0)) & np.isfinite(now[1:]) & np.isfinite(after[:-1])
    differs = now[1:] != after[:-1]
    eps = max(np.finfo(array.dtype if array.dtype.kind == "f" else float).eps for array in (now, after))
    for column in np.flatnonzero(differs.any(0)):
        values, given = (
            np.where(np.isfinite(a), a, np.nan).astype(float) for a in (now[:, column], after[:-1, column])
        )
        step, size = usual_change(np.nan_to_num(np.diff(values))), abs(values[1:])
        # One copy may have passed through float32, or have been printed with fewer digits.
        single, printed = np.minimum(4 * np.finfo(np.float32).eps * size, 0.1 * step), 1e-3 * step
        slack = np.maximum(printed, np.maximum(eps * size, single)) if step else 1e-6 * np.maximum(1, size)
        differs[:, column] = abs(values[1:] - given) > slack
    return differs


def _check_flags_meet_breaks(columns: Columns, unflagged: np.ndarray, flagged: np.ndarray, broken: np.ndarray) -> None:
    """Refuse ends at which the logs run on, if they break beside them."""
    smooth = flagged[~broken[flagged]]
    for lateness in (1, -1, 2, -2):
        missed = np.intersect1d(smooth - lateness, unflagged)
        if len(missed) > 0.5 * max(len(smooth), len(unflagged)):
            cause = (
                f"next_observations show an episode's end here, but its flag is in {columns.row(missed[0] + lateness)}"
            )
            raise columns.error(missed[0], cause, cure=moving_cure(lateness))


def _check_direction(columns: Columns, unflagged: np.ndarray) -> None:
    """Most rows may break, as in a shuffled buffer, but not because `next_observations` look the wrong way."""
    if len(unflagged) < max(LEAST_BREAKS, columns.n_steps / 2):
        return
    now, after = (np.hstack(columns.rows(name)) for name in ("observations", "next_observations"))
    rows = unflagged[unflagged > 0]
    # Shuffled steps of a task that mostly stands still repeat themselves too, but not every one of them.
    if (after[rows] == now[rows]).all():
        cure = "Copy each observation before the next step overwrites it"
        raise columns.error(rows[0], "next_observations repeat the observations of their own row", cure=cure)
    backwards, by_chance = ((after[rows] == now[rows - lag]).all(1) for lag in (1, columns.n_steps // 2))
    if backwards.mean() > 0.5 and by_chance.mean() < 0.1:
        cause = "next_observations are the observations of the row before"
        cure = "Swap the two arrays, or put the rows in the order of time"
        raise columns.error(rows[backwards.argmax()], cause, cure=cure)


def moving_cure(lateness: int) -> str:
    rows = "one row" if abs(lateness) == 1 else f"{abs(lateness)} rows"
    cure = f"The ends are marked {rows} {'late' if lateness > 0 else 'early'}: use np.roll(marks, {-lateness}, axis=0)"
    if lateness == -1:
        cure += ". Or drop the row after each end, if a vector environment spent that step on its reset"
    return cure


def _contradiction(columns: Columns, differs: dict[str, np.ndarray], row: int, staying: np.ndarray) -> Exception:
    name = next(name for name, found in differs.items() if (found[row] & staying[row]).any())
    index = 0 if name in TEAM_WIDE else int((differs[name][row] & staying[row]).argmax())
    now, after = columns.rows(name)[index], columns.rows(f"next_{name}")[index]
    column = int(_differing_cells(name, now, after)[row].argmax())
    cause = f"next_{name} hold {after[row, column]}, but the next row of this episode holds {now[row + 1, column]}"
    cure = "Correct one of them, or leave out episode_ids to end an episode wherever they differ" * columns.has_ids
    return columns.error(row, cause, None if name in TEAM_WIDE else index, column, cure)
