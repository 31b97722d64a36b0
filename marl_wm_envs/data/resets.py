"""Finds the resets that a log passes off as steps.

A reset makes the columns jump together and leaves no trace of what was before. An angle that wraps, a clock, or a
target that moves elsewhere makes only some jump, while the others go on as usual and so vouch for the step.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from marl_wm_envs.data import reading
from marl_wm_envs.data.jumps import FEW, Jumps, LoggedFrames, correlations, mean, some

LONGEST_PERIOD = 20_000
SHIFTS = (1, -1, 2, -2)  # rows by which a logger may miss an end, the likeliest first


class Resets(NamedTuple):
    steps: np.ndarray
    """The last step before each."""
    agent: int | None
    column: int
    """One that jumps. With no agent it is the state's."""
    lateness: int = 0
    """By how many rows the logged ends miss them; zero if no end was logged."""


def overwritten_finals(frames: LoggedFrames, ended: np.ndarray) -> np.ndarray:
    """[episodes]: whose final frame is a fresh start. `ended` [episodes] is false for those that were truncated."""
    found = np.zeros(len(ended), bool)
    if not len(frames.columns):
        return found
    copied, starts = ends_in_next_start(frames), frames[some(frames.starts)]
    for kind in (ended, ~ended):  # a logger may treat endings and time-outs differently
        if (suspects := kind & copied).any() and _finals_are_resets(frames, suspects, kind is ended):
            # If it did so nearly always, it also did where the next start is not in the logs.
            found |= kind if suspects.sum() >= 0.9 * kind.sum() - 1 else suspects
        if (others := kind & ~copied & ~found).sum() >= FEW:
            jumps = Jumps(frames, frames.last_steps[others], finals=True)
            if _outweighs(jumps, jumps.fresh & jumps.moving) and jumps.end_like(starts):
                found |= kind
    return found


def placeholder_finals(frames: LoggedFrames, ended: np.ndarray) -> np.ndarray:
    """[episodes]: the truncated ones, if a logger that had no final frame wrote zeros or repeated the frame before.

    A time limit does not change what a step does, so no real step would do that there and nowhere else.
    """
    finals, usual = some((frames.starts + frames.lengths)[~ended]), frames.step_frames[frames.usual_steps] + 1
    if not len(frames.columns) or len(finals) < FEW or len(usual) < 3 * FEW:
        return np.zeros_like(ended)

    def is_filler(rows: np.ndarray) -> np.ndarray:
        return frames.shows_nothing(rows) | (frames[rows] == frames[rows - 1]).all(1)

    return ~ended & (is_filler(finals).mean() >= 0.9 and not is_filler(usual).any())


def ends_in_next_start(frames: LoggedFrames) -> np.ndarray:
    """[episodes]. An agent that has left shows zeros in the final frame, whatever overwrote it."""
    finals, following, found = frames.starts + frames.lengths, np.roll(frames.starts, -1), []
    for rows in reading.blocks(len(finals), 2**14):
        final = frames[finals[rows]]
        same = ~(abs(final - frames[following[rows]]) > 1e-4)
        found.append((same | frames.blank(finals[rows])).all(1) & same.any(1))
    return np.concatenate(found)


def _finals_are_resets(frames: LoggedFrames, copied: np.ndarray, ended: bool) -> bool:
    """A log that goes on through its ids or time-outs also has final frames that are the next start."""
    jumps = Jumps(frames, frames.last_steps[copied], finals=True)
    if _outweighs(jumps, jumps.fresh & (jumps.varied | ended | _by_no_clock(jumps))):
        return True
    # The task cannot end in the very state in which the next episode starts, other than by chance.
    starts = frames[some(frames.starts)]
    by_chance = (starts == np.roll(starts, 2, axis=0)).all(1).mean()
    return ended and copied.sum() >= FEW and by_chance < 0.01 and not jumps.continuous.any()


def _by_no_clock(jumps: Jumps) -> bool:
    """Where a clock falls back, a jump that is always the same may belong to the time of day."""
    return not (jumps.large & jumps.counter & ~jumps.varied).any()


def _irregular(ends: np.ndarray) -> bool:
    """Whether no timetable could explain a jump at each of them."""
    return len(np.unique(np.diff(ends))) > 3


def _outweighs(jumps: Jumps, evidence: np.ndarray) -> bool:
    """Whether more columns speak for a reset than against. Some, like the weather, may outlast one."""
    against = (jumps.continuous & jumps.moving & ~jumps.counter).sum()
    return bool((evidence & (jumps.moving | (not against))).sum() > against)


def inverted_ends(frames: LoggedFrames) -> Resets | None:
    """The resets, if most rows end an episode, though the logs run on there and jump at all the other rows."""
    if not len(frames.columns) or not FEW <= len(frames.inner_steps) < len(frames.lengths) / 2:
        return None
    ends = Jumps(frames, frames.last_steps[:-1])
    inverted = ends.usual_size > 4 * ends.size
    if inverted.mean() <= 0.75 or (ends.size > 0).mean() <= 0.5:  # in a repeated game, all starts are the same
        return None
    return Resets(frames.inner_steps, *frames.agent_and_column(int(inverted.argmax())))


def misplaced_ends(frames: LoggedFrames, ended: np.ndarray) -> Resets | None:
    """The resets, if the logs run on smoothly through their ends and jump a row or two away from them."""
    if not len(frames.columns):
        return None
    for kind in (ended[:-1], ~ended[:-1]):
        if len(logged := frames.last_steps[:-1][kind]) < 2:
            continue
        at_ends = Jumps(frames, logged)
        for lateness in SHIFTS:
            steps = np.intersect1d(logged - lateness, frames.inner_steps, assume_unique=True)
            if len(steps) < 0.8 * len(logged):  # the episodes are too short to tell
                continue
            jumps = Jumps(frames, steps)
            evidence = jumps.fresh & jumps.moving & (jumps.varied | _irregular(logged))
            smooth = (at_ends.size <= 0.6 * jumps.size) & ~at_ends.large
            if _outweighs(jumps, evidence) and smooth[jumps.large].mean() >= 0.9 and at_ends.large.mean() <= 0.1:
                return _named(frames, steps, jumps, evidence)._replace(lateness=lateness)
    return None


def hidden_resets(frames: LoggedFrames) -> Resets | None:
    """The resets inside episodes. They come at a fixed period, or else each one stands out by itself."""
    if not len(frames.columns) or len(frames.inner_steps) < 2 * FEW:
        return None
    usual, known = Jumps(frames, frames.inner_steps[:0]), _known_resets(frames)
    # A column that is drawn afresh at every step has a size near 1 and can show no reset. Nor can a mere clock.
    telling = (usual.usual_size < 0.75) & (~usual.counter | (known.large if known else False))
    if not telling.any():
        return None
    sizes, unusual_columns = [], []
    for changes in _changes(frames):
        relative = abs(changes) / np.maximum(usual.usual_size, 1e-9)
        sizes.append(np.minimum(relative, 10)[:, telling].mean(1))  # capped, so that no one column decides
        unusual_columns.append(usual.beyond_limits(changes).sum(1))
    found = _periodic_resets(frames, np.concatenate(sizes), known)
    found = found or _scattered_resets(frames, np.concatenate(unusual_columns), usual, known)
    # A jump that comes straight after a logged reset is how the task begins.
    if found and known and np.isin(found.steps - 1, frames.last_steps).mean() > 0.5:
        return None
    return found


def _periodic_resets(frames: LoggedFrames, sizes: np.ndarray, known: Jumps | None) -> Resets | None:
    """Those of a time limit. `sizes` [inner steps] says how large each step is."""
    if not len(steps := _periodic(frames, sizes)):
        return None
    jumps = Jumps(frames, steps)
    if not (evidence := _evidence(frames, jumps, known)).any():
        return None
    # Where some resets come off the period, it holds only until an episode ends early.
    if len(np.setdiff1d(_alike(frames, jumps, 0.9), steps)) > max(2, 0.1 * len(steps)):
        steps = _alike(frames, jumps)
    return _named(frames, steps, jumps, evidence)


def _scattered_resets(frames: LoggedFrames, counts: np.ndarray, usual: Jumps, known: Jumps | None) -> Resets | None:
    """Starts from the steps in which most columns change unusually, by their `counts` [inner steps]."""
    expected = np.median(usual.beyond_limits(known.changes).sum(1)) if known else 0
    ordered = np.sort(counts)
    highest = ordered[-FEW] if ordered[-FEW] > ordered[-1] / 2 else ordered[-1]  # one freak step sets no standard
    steps = frames.inner_steps[counts >= max(2, 0.7 * highest, 0.5 * expected)]
    if not len(steps := _without_outages(frames, steps, frozen=True)):
        return None
    jumps = Jumps(frames, steps)
    if jumps.total >= FEW:
        if not len(steps := _alike(frames, jumps)):
            return None
        jumps = Jumps(frames, steps)
    evidence = _evidence(frames, jumps, known) & jumps.rare
    return _named(frames, steps, jumps, evidence) if _stand_out(jumps, evidence, known) else None


def _known_resets(frames: LoggedFrames) -> Jumps | None:
    """The logged ends, unless the logs run on through them."""
    if len(frames.lengths) < 3:
        return None
    ends = Jumps(frames, frames.last_steps[:-1])
    return ends if _outweighs(ends, ends.large & ends.moving & (ends.varied | _irregular(frames.last_steps))) else None


def _alike(frames: LoggedFrames, jumps: Jumps, share: float = 0.45) -> np.ndarray:
    """The steps that have a `share` of what sets `jumps` apart and lead to such frames. A reset may land nearby."""
    theirs, usual = (mean(jumps.beyond_limits(changes)) for changes in (jumps.changes, jumps.usual_changes))
    # Each unusual change counts by its log odds, as in naive Bayes.
    weights = np.log(np.maximum(1, theirs / np.maximum(usual, 0.002)))
    needed = share * np.median(jumps.beyond_limits(jumps.changes) @ weights)
    scores = np.concatenate([jumps.beyond_limits(changes) @ weights for changes in _changes(frames)])
    steps = _without_outages(frames, frames.inner_steps[(scores > 0) & (scores >= needed)])
    low, high = np.quantile(np.where(np.isnan(jumps.after), mean(jumps.after), jumps.after), [0.12, 0.88], axis=0)
    # Resets land where other resets do, in nearly all columns. Few of them show less of that range.
    slack, after = (1 + 5 / len(jumps.after)) * (high - low) + 1e-6, frames[frames.step_frames[steps + 1]]
    return steps[((after < low - slack) | (after > high + slack)).mean(1) <= 0.15]


def _changes(frames: LoggedFrames) -> Iterator[np.ndarray]:
    """[steps, columns]: the changes inside episodes, a block at a time."""
    for rows in reading.blocks(len(frames.inner_steps), 2**11):
        now = frames.step_frames[frames.inner_steps[rows]]
        changes = np.diff(frames[np.arange(now[0], now[-1] + 2)], axis=0)[now - now[0]]
        yield np.where(changes == changes, changes, 0)


def _periodic(frames: LoggedFrames, scores: np.ndarray) -> np.ndarray:
    """Every n-th step of each episode, for the n at which `scores` [inner steps] are highest."""
    places = frames.inner_steps + 1 - np.repeat(frames.last_steps + 1 - frames.lengths, frames.lengths - 1)
    sums, counts = np.bincount(places, scores - scores.mean()), np.bincount(places)
    periods = np.arange(2, min(len(sums), LONGEST_PERIOD))
    heights = np.array([sums[n::n].sum() / np.sqrt(counts[n::n].sum()) for n in periods])
    if not len(periods) or heights.max() <= 3 * scores.std():
        return places[:0]
    steps = frames.inner_steps[places % periods[heights.argmax()] == 0]
    sample = some(steps, 100)
    return steps if len(steps) >= FEW and len(_without_outages(frames, sample)) > len(sample) / 2 else steps[:0]


def _without_outages(frames: LoggedFrames, steps: np.ndarray, frozen: bool = False) -> np.ndarray:
    """Readings that drop out come back, and stand still meanwhile."""
    rows = np.clip(steps + np.arange(-1, 3)[:, None], 0, len(frames.step_frames) - 1)
    earlier, before, after, later = (frames[frames.step_frames[row]] for row in rows)

    def apart(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return mean(abs(first - second).T)

    real = np.minimum(apart(before, later), apart(earlier, after)) > 0.5 * apart(before, after)
    if frozen:
        real &= (apart(earlier, before) > 0) & (apart(after, later) > 0)
    return steps[real]


def _evidence(frames: LoggedFrames, jumps: Jumps, known: Jumps | None) -> np.ndarray:
    """[columns]: those that show a reset; none if others speak against it. The logged ends are the `known` resets."""
    evidence = jumps.fresh & jumps.moving
    if known is None:
        evidence &= jumps.varied & ~jumps.counter
        going_on = (jumps.remembers | jumps.depends | jumps.often_usual) & jumps.moving & ~jumps.counter
        return evidence & (going_on.sum() <= 0.1 * evidence.sum())
    milder = (jumps.size < 0.3 * known.size) | (jumps.often_usual & ~known.often_usual)
    spared = known.fresh & (milder | jumps.depends)
    # In a few resets, more columns land near their old value by chance.
    allowed = (0.1 if jumps.total >= FEW else 0.3) * known.large.sum()
    return evidence & (spared.sum() <= allowed and jumps.end_like(frames[some(frames.starts)]))


def _stand_out(jumps: Jumps, evidence: np.ndarray, known: Jumps | None) -> bool:
    """Whether jumps at irregular times are more than a target that moves on, seen from one or more agents."""
    if jumps.total < FEW:  # so few need many columns, or logged ends that look the same
        return bool(evidence.sum() >= (2 if known else 8))
    if evidence.sum() < 2:
        return False
    if jumps.from_one_place[evidence].mean() > 0.5 and not (known and known.from_one_place[evidence].mean() > 0.5):
        return False
    # Agents that watch one target jump in step with each other, though they do not otherwise move so.
    ordinary = jumps.usual_changes[~jumps.beyond_limits(jumps.usual_changes)[:, np.tile(evidence, 2)].any(1)]
    now, usually = (abs(correlations(changes[:, evidence])) for changes in (jumps.changes, ordinary))
    return bool(((now > 0.9) & (usually < now - 0.15)).any(1).mean() < 0.75)


def _named(frames: LoggedFrames, steps: np.ndarray, jumps: Jumps, evidence: np.ndarray) -> Resets:
    clearest = np.where(evidence, np.nan_to_num(abs(jumps.changes[0])), -1).argmax()
    return Resets(steps, *frames.agent_and_column(int(clearest)))
