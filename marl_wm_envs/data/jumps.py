"""How a set of transitions differs from the usual ones, column by column and free of units."""

from functools import cached_property

import numpy as np

from marl_wm_envs.core.scaling import fences

MOST_COLUMNS, MOST_ROWS, MOST_JUMPS = 128, 5000, 1000  # samples, which keep the cost small in large logs
FEW = 5  # fewer transitions than this say nothing about a distribution
SURPRISE = 14  # in nats: about once in a million
LONGEST_CYCLE = 25  # of jumps that come again in the same order
LARGEST = 1e100  # its square still fits float64


class LoggedFrames:
    """The varying columns of a log, each on its own scale. Wild cells read as NaN.

    Takes `observations` [frames, agents, features], `states` [frames, features] and `lengths` [episodes].
    """

    def __init__(self, observations: np.ndarray, states: np.ndarray, lengths: np.ndarray) -> None:
        self.lengths, self.last_steps = lengths, np.cumsum(lengths) - 1
        self.step_frames = np.arange(lengths.sum()) + np.repeat(np.arange(len(lengths)), lengths)
        self.starts = self.step_frames[self.last_steps - lengths + 1]
        self.inner_steps = np.delete(np.arange(lengths.sum()), self.last_steps)
        self.usual_steps = some(self.inner_steps)
        self.n_features, self._seen, self._states = observations.shape[2], observations, states

        sample = some(self.step_frames)
        self.columns = self._distinct_columns(some(sample, 500))
        values = self._raw(sample)
        values[~np.isfinite(values)] = 0
        self._fences = np.array([fences(column) for column in values.T]).reshape(-1, 2).T
        self._origin, self._unit = values[0], np.ones(len(self.columns))
        std = distance(self[sample], self[sample])
        self._unit = np.where(std > 0, std, 1)
        self.before, self.after = self.around(self.usual_steps)

    def _distinct_columns(self, frames: np.ndarray) -> np.ndarray:
        """One of each set that differs only in units, since copies of a reading are no further evidence."""
        values = np.hstack([self._seen[frames].reshape(len(frames), -1), self._states[frames]]).astype(float)
        values = np.where(abs(values) < LARGEST, values, 0)
        varying = np.flatnonzero(np.ptp(values, axis=0) > 0)
        varying = some(varying, 8 * MOST_COLUMNS)
        centred = values[:, varying] - values[:, varying].mean(0)
        centred /= abs(centred).max(0)
        changes = np.diff(centred, axis=0)
        changes = np.clip(changes, *np.quantile(changes, [0.02, 0.98], axis=0)) if len(changes) else changes
        copies = np.tril((abs(correlations(centred)) > 1 - 1e-9) | (abs(correlations(changes)) > 1 - 1e-9), -1)
        return some(varying[~copies.any(1)], MOST_COLUMNS)

    def _raw(self, frames: np.ndarray) -> np.ndarray:
        width, frames = self._seen[0].size, frames[:, None]
        agents, features = np.divmod(self.columns[self.columns < width], self.n_features)
        parts = self._seen[frames, agents, features], self._states[frames, self.columns[self.columns >= width] - width]
        return np.hstack(parts, dtype=float)

    def __getitem__(self, frames: np.ndarray) -> np.ndarray:
        """[frames, columns]"""
        values, (low, high) = self._raw(frames), self._fences
        tame = (values >= low) & (values <= high) & (abs(values) < LARGEST)
        return (np.where(tame, values, np.nan) - self._origin) / self._unit

    def blank(self, frames: np.ndarray) -> np.ndarray:
        """[frames, columns]: true for the columns of an agent that shows only zeros."""
        agents = np.pad(~np.any(self._seen[frames], axis=2), [(0, 0), (0, 1)])
        return agents[:, np.minimum(self.columns // self.n_features, self._seen.shape[1])]

    def shows_nothing(self, frames: np.ndarray) -> np.ndarray:
        """[frames]: whether every agent shows only zeros."""
        return ~np.any(self._seen[frames], axis=(1, 2))

    def around(self, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The frames from which these steps and the steps in the next rows start."""
        return self[self.step_frames[steps]], self[self.step_frames[steps + 1]]

    def agent_and_column(self, index: int) -> tuple[int | None, int]:
        """No agent stands for the state."""
        column, width = int(self.columns[index]), self._seen[0].size
        return divmod(column, self.n_features) if column < width else (None, column - width)


class Jumps:
    """The transitions of `steps` against all others. Each property has one entry for each column.

    A step leads to the next row, or with `finals` to its episode's final frame.
    """

    def __init__(self, frames: LoggedFrames, steps: np.ndarray, finals: bool = False) -> None:
        self.total, self._others = len(steps), len(frames.inner_steps)
        chosen = steps[max(0, len(steps) // 2 - MOST_JUMPS // 2) :][:MOST_JUMPS]
        self.before = frames[frames.step_frames[chosen]]
        self.after = frames[frames.step_frames[chosen] + 1 if finals else frames.step_frames[chosen + 1]]
        if finals:  # an agent that has left shows zeros, whatever overwrote the frame
            self.after[frames.blank(frames.step_frames[chosen] + 1)] = np.nan
        self.changes = self.after - self.before
        self.size = mean(abs(self.changes))
        usual = ~np.isin(frames.usual_steps, steps)
        self.usual_after, self.usual_changes = frames.after[usual], (frames.after - frames.before)[usual]
        self.usual_sizes = np.nan_to_num(abs(self.usual_changes))
        self.usual_size = mean(self.usual_sizes)

    @cached_property
    def large(self) -> np.ndarray:
        """Whether these changes are beyond the usual ones, and too much so for chance."""
        if len(self.usual_sizes) < 3 * FEW:
            return np.zeros(len(self.size), bool)
        if len(self.changes) < FEW:  # so few must each be far beyond nearly all the others
            return self.size > 2 * np.quantile(self.usual_sizes, 0.99, axis=0, method="higher")
        share = mean(self._beyond).clip(0.03, 0.999)
        chance = mean(self.usual_sizes > self._usual_most).clip(0.02)
        # Chernoff's bound on seeing this share by chance.
        surprise = len(self.changes) * (
            share * np.log(share / chance) + (1 - share) * np.log((1 - share) / (1 - chance))
        )
        # Many transitions make even a slight difference significant, so it must also be sizeable.
        return (share >= 0.25) & (surprise >= SURPRISE) & (self.size > 1.5 * self.usual_size)

    @cached_property
    def _usual_most(self) -> np.ndarray:
        return 1.001 * np.quantile(self.usual_sizes, 0.95, axis=0) if len(self.usual_sizes) else 0 * self.size

    @cached_property
    def _beyond(self) -> np.ndarray:
        """[transitions, columns]"""
        return abs(self.changes) > self._usual_most

    @cached_property
    def _limits(self) -> np.ndarray:
        """[2, columns]: twice the usual fall and rise. A counter's limit in one direction is zero."""
        changes = np.nan_to_num(self.usual_changes) if len(self.usual_changes) else np.zeros((1, len(self.size)))
        both_ways = np.minimum(mean(changes < 0), mean(changes > 0)) > 0.1
        # These quantiles stay among the ordinary steps even if one step in ten is a reset.
        signed = np.quantile(changes, [0.08, 0.92], axis=0)
        return 2 * np.where(both_ways, np.array([[-1], [1]]) * np.quantile(abs(changes), 0.88, axis=0), signed)

    def beyond_limits(self, changes: np.ndarray) -> np.ndarray:
        """[steps, 2 * columns]: the falls and then the rises among `changes` [steps, columns] that are unusual."""
        low, high = self._limits
        return np.hstack([changes < np.minimum(low, 0) - 1e-9, changes > np.maximum(high, 0) + 1e-9])

    @property
    def rare(self) -> np.ndarray:
        """Whether changes of this size seldom happen elsewhere."""
        typical = np.median(np.nan_to_num(abs(self.changes)), axis=0)
        return mean(self.usual_sizes >= typical) * self._others <= self.total

    @property
    def moving(self) -> np.ndarray:
        """False for a column that mostly stands still, such as a target or a tariff."""
        return mean(self.usual_sizes > 0) >= 0.1

    @cached_property
    def varied(self) -> np.ndarray:
        """False where each jump is the same, as when an angle wraps or a load comes on at its hour."""
        if len(sizes := abs(self.changes)) < FEW:
            return np.ones(len(self.size), bool)
        jumps = np.where(self._beyond & (sizes > self.size / 3), sizes, np.nan)  # noise also passes the usual at times
        cycles = [mean(abs(sizes[lag:] - sizes[:-lag])) for lag in range(1, min(LONGEST_CYCLE, len(sizes) - 1))]
        return (np.min(cycles, axis=0) > 1.5 * self.usual_size) & (distance(jumps, jumps) > 2 * self.usual_size)

    @cached_property
    def counter(self) -> np.ndarray:
        """Whether it runs one way and falls back, if ever, to one value: a clock, a counter or a meter."""
        changes, after = np.vstack([self.usual_changes, self.changes]), np.vstack([self.usual_after, self.after])
        forwards = np.where((self.usual_changes > 0).sum(0) >= (self.usual_changes < 0).sum(0), 1, -1)
        landings = np.where(changes * forwards < 0, after, np.nan)
        return mean(abs(landings - mean(landings))) <= 0.5 * self.usual_size

    @cached_property
    def remembers(self) -> np.ndarray:
        """Whether the value afterwards is nearer to the one before than an unrelated value would be."""
        return self.size < 0.5 * (distance(self.before, self.after) if len(self.changes) >= FEW else 1)

    @cached_property
    def depends(self) -> np.ndarray:
        """Whether the value afterwards follows from the one before, as after a delivery or a switch. No start does."""
        if len(self.changes) < 2 * FEW:
            return np.zeros(len(self.size), bool)
        # Differences take out a drift of the starts over the log. Neighbours share an episode, so one is skipped.
        follows = _correlation(self.before[2:] - self.before[:-2], self.after[2:] - self.after[:-2])
        by_chance = np.tanh(4 / np.sqrt(len(self.changes) - 5))  # Fisher's bound, at about one in a thousand
        # Picking out large jumps itself makes the two sides somewhat opposed, so only a clear flip counts.
        return (follows > max(0.3, by_chance)) | (_correlation(self.before, self.after) < -max(0.8, by_chance))

    @cached_property
    def switches_back(self) -> np.ndarray:
        """Whether it jumps one way here and about as often as far back elsewhere, as between day and night."""
        if len(self.changes) < FEW:
            return np.zeros(len(self.size), bool)
        typical = np.median(np.nan_to_num(self.changes), axis=0)
        one_way = mean(self.changes * typical > 0) >= 0.9
        back = mean(self.usual_changes * typical < -0.7 * typical**2) * self._others
        return one_way & (back >= 0.5 * self.total)

    @property
    def fresh(self) -> np.ndarray:
        """Whether it jumps as in a reset, which keeps no trace of what was before and is not undone."""
        return self.large & ~self.depends & ~self.switches_back

    @cached_property
    def often_usual(self) -> np.ndarray:
        """Whether many more of these changes are of the usual size than a fresh draw would leave."""
        if len(self.changes) < FEW:
            return np.zeros(len(self.size), bool)
        unrelated = np.vstack([np.roll(self.after, shift, axis=0) - self.before for shift in (2, 3, -2, -3)])
        return mean(abs(unrelated) > self._usual_most) - mean(self._beyond) > 0.3

    @property
    def continuous(self) -> np.ndarray:
        """Whether it goes on as in any other step."""
        return self.remembers & (self.size <= 3 * self.usual_size)

    @property
    def from_one_place(self) -> np.ndarray:
        """Whether all these steps start from about one value, as when a target is reached and moves on."""
        return distance(self.before, self.before) < 0.5 * distance(self.usual_after, self.usual_after)

    def end_like(self, starts: np.ndarray) -> bool:
        """Whether the frames afterwards are distributed as `starts` [frames, columns], by their energy distance."""
        across = distance(self.after, starts)
        within = distance(self.after, self.after) if len(self.after) > 1 else distance(starts, starts)
        energy = 2 * across - within - distance(starts, starts)
        # Small samples differ by chance, and a tenth of the columns may outlast a reset.
        slack = 0.15 + 1.5 / np.sqrt(min(len(self.after), len(starts)))
        return bool((energy > slack * across + 0.05).mean() <= 0.1)


def some(rows: np.ndarray, most: int = MOST_ROWS) -> np.ndarray:
    """In their order. Drawn at random, since a stride can match an episode's length."""
    return rows if len(rows) <= most else rows[np.sort(np.random.default_rng(0).choice(len(rows), most, replace=False))]


def mean(values: np.ndarray) -> np.ndarray:
    """Of each column without its NaN; zero if nothing is left."""
    return np.nansum(values, 0) / np.maximum(1, (values == values).sum(0))


def distance(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """For each column, the mean difference between a row of `first` and an unrelated row of `second`."""
    if not (len(first) and len(second)):
        return np.zeros(first.shape[1])
    ours, theirs = np.random.default_rng(0).integers([[len(first)], [len(second)]], size=(2, 2000))
    return mean(abs(first[ours] - second[theirs])[ours != theirs if len(first) == len(second) > 1 else slice(None)])


def correlations(values: np.ndarray) -> np.ndarray:
    """[columns, columns], zero for a constant."""
    scaled = _standardised(values)
    return scaled.T @ scaled


def _correlation(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """[columns]: of each column of `first` [rows, columns] with the same one of `second`."""
    return (_standardised(first) * _standardised(second)).sum(0)


def _standardised(values: np.ndarray) -> np.ndarray:
    """Each column with mean zero and length one. One that varies only by rounding stays near zero."""
    centred = np.nan_to_num(values - mean(values))
    return centred / np.maximum(np.linalg.norm(centred, axis=0), 1e-9)
