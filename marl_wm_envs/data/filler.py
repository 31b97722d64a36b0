"""Tells the filler in plain arrays from their data: the padding after an episode, and the rows of absent agents."""

import numpy as np

from marl_wm_envs.data.columns import Columns
from marl_wm_envs.data.presence import first_real_observation, own_rewards

FLAG_CURE = (
    "If one agent's flag ends the episode, pass flags.any(1) or episode_ids. If the agent goes on, clear its flag. "
    "If it has left, pass alive, and clear the flags that stand before its last action"
)


def drop_padding(columns: Columns) -> bool:
    """Drop the rows that only fill episodes up to one length. Says whether there were any."""
    names = [name for name in ("terminated", "truncated") if name in columns]
    if not (names or "alive" in columns or columns.stacked_steps):
        return False
    done = np.zeros((columns.n_steps, columns.n_agents), bool)
    for name in names:
        done |= columns.scalars(name) == 1
    empty, held = np.ones((2, columns.n_steps), bool)
    held[0] = False
    for array in (*columns.rows("observations"), columns.scalars("rewards")):
        empty &= ((array == 0) | np.isnan(array)).all(1)
    for array in (*columns.rows("observations"), *columns.rows("actions"), columns.scalars("rewards")):
        held[1:] &= ((array[1:] == array[:-1]) | (array[1:] == 0)).all(1)

    if not (columns.has_ids or columns.stacked_steps):
        padding = _between_equal_stretches(empty | held, np.all(done, axis=1))
    else:
        starts = columns.id_starts
        episodes = np.searchsorted(starts, np.arange(columns.n_steps), "right") - 1
        before = np.cumsum(done, axis=0) - done
        ended = (before > before[starts][episodes]).all(1)
        padding = ended & (empty | held)
        if "alive" in columns:
            padding |= (columns.scalars("alive") != 1).all(1) & (empty | held | bool(columns.stacked_steps))
        if columns.stacked_steps and _zeros_are_no_readings(columns, empty):
            padding |= empty
        last_real = np.maximum.reduceat(np.where(padding, -1, np.arange(columns.n_steps)), starts)
        padding = np.arange(columns.n_steps) > np.maximum(last_real, starts)[episodes]
    if padding.any():
        columns.keep(~padding)
    return bool(padding.any())


def _zeros_are_no_readings(columns: Columns, empty: np.ndarray) -> bool:
    """Whether nothing is done in the `empty` [steps] rows, and some feature is never zero in any other."""
    idle = not any(np.nan_to_num(actions[empty]).any() for actions in columns.rows("actions"))
    seen = np.nan_to_num(columns.rows("observations")[0][~empty].astype(float))
    return bool(idle and len(seen) and ((seen != 0).all(0) & (seen != np.round(seen)).any(0)).any())


def _between_equal_stretches(blank: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """[steps]: the `blank` rows after `ends`, if with them every episode takes the same number of rows."""
    rows = np.arange(len(blank))
    last_real = np.maximum.accumulate(np.where(blank, 0, rows))
    padding = blank & ends[last_real] & (rows > 0)
    starts = np.flatnonzero(~padding & np.append(True, ends[:-1] | padding[:-1]))
    stretches = np.diff(starts, append=len(blank))
    lengths = np.add.reduceat(~padding, starts)
    return padding & (np.ptp(stretches) == 0 and np.ptp(lengths) > 0)


def check_absent_agents(columns: Columns, alive: np.ndarray) -> None:
    """Refuse to drop what an agent saw or earned after its flag. `alive` is [steps, agents]."""
    done = columns.flags("terminated") | columns.flags("truncated")
    inner = np.ones((columns.n_steps, 1), bool)
    inner[columns.first_rows - 1] = False

    def refusal(row: int, agent: int, what: str, column: int | None = None) -> Exception:
        flag = np.flatnonzero((done & alive)[:row, agent])[-1]
        return columns.error(row, f"an agent is flagged in {columns.row(flag)}, but {what}", agent, column, FLAG_CURE)

    if (back := alive & done & inner & np.roll(alive, -1, axis=0)).any():
        row, agent = np.argwhere(back)[0]
        raise refusal(row + 1, agent, "alive says that it acts again")
    if alive.all():
        return
    if "alive" not in columns:
        live = [seen[acts] for seen, acts in zip(columns.rows("observations"), alive.T, strict=True)]
        live_range = min(seen.min() for seen in live), max(seen.max() for seen in live)
        for agent, seen in enumerate(columns.rows("observations")):
            if found := first_real_observation(seen, alive[:, agent], live_range):
                raise refusal(found[0], agent, "its observations go on changing", found[1])
        if (again := done & ~np.roll(done, 1, axis=0) & ~alive & inner).any():
            row, agent = np.argwhere(again)[0]
            raise refusal(row, agent, "its flag goes off and comes on again")

    rewards = columns.scalars("rewards")
    own = own_rewards(rewards, alive)
    for agent in np.flatnonzero(own.any(0)):  # one code, such as -999, may fill all of an agent's row
        rows = own[:, agent]
        codes = [columns.rows(name)[agent][rows] == rewards[rows, agent, None] for name in ("actions", "observations")]
        own[rows, agent] = not (np.ptp(rewards[rows, agent]) == 0 and (codes[0].all() or codes[1].all()))
    if own.any():
        row, agent = np.argwhere(own)[0]
        cure = "Add it to the reward of its last action, pass the team's rewards as [steps], or set it to zero"
        raise columns.error(
            row, f"an agent that does not act has a reward of {rewards[row, agent]:g}", agent, cure=cure
        )
