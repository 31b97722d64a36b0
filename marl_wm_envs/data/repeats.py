"""Finds what a dataset holds more than once, and tells copies from what repeats by chance."""

from collections.abc import Iterator

import numpy as np

from marl_wm_envs.data.episodes import Episodes

# More identical episodes than this are common. Logs are seldom copied so often, unless they are copied whole.
MOST_COPIES = 4
REPETITIVE = 1 / 3  # the share of common episodes in the logs of a task that repeats itself
IMPROBABLE = 0.01
OVERLAPS = (1, 2, 4, 8, 16, 32, 64)
ROWS_AT_ONCE = 4096
BASE = 0x9E3779B97F4A7C15


def mixed(values: np.ndarray) -> np.ndarray:
    """A 64-bit hash of each of the uint64 `values` (SplitMix64). hashlib would take a call for each."""
    values = values + np.uint64(BASE)
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def step_hashes(data: Episodes, frames: np.ndarray, actions: np.ndarray, dtype: type = np.float64) -> np.ndarray:
    """[steps]: of `frames` [frames, ...] before each step and its `actions` [steps, ...], both rounded to `dtype`."""
    now, found = data.step_frames, np.zeros(data.n_transitions, np.uint64)
    for start in range(0, len(now), ROWS_AT_ONCE):
        rows = slice(start, start + ROWS_AT_ONCE)
        table = np.column_stack([part.reshape(len(part), -1) for part in (frames[now[rows]], actions[rows])])
        bits = (table.astype(dtype).astype(np.float64) + 0.0).view(np.uint64)  # adding zero makes -0.0 positive
        found[rows] = mixed(bits ^ mixed(np.arange(bits.shape[1], dtype=np.uint64))).sum(1)
    return found


class Runs:
    """Hashes any run of consecutive `symbols` [steps] in constant time, wherever it stands."""

    def __init__(self, symbols: np.ndarray) -> None:
        powers, self._inverses = (np.full(len(symbols), b, np.uint64).cumprod() for b in (BASE, pow(BASE, -1, 2**64)))
        self._sums = np.append(np.uint64(0), (mixed(symbols.astype(np.uint64)) * powers).cumsum())

    def __call__(self, starts: np.ndarray, lengths: np.ndarray | int) -> np.ndarray:
        return (self._sums[starts + lengths] - self._sums[starts]) * self._inverses[starts]


def occurrences(keys: np.ndarray) -> np.ndarray:
    """[rows]: how many rows have each row's key."""
    _, kinds, counts = np.unique(keys, return_inverse=True, return_counts=True)
    return counts[kinds]


def turns(keys: np.ndarray, priority: np.ndarray | None = None) -> np.ndarray:
    """[rows]: how many rows with the same key come before each, in the order of `priority` and then their own."""
    order = np.lexsort((keys,) if priority is None else (priority, keys))
    found = np.empty(len(keys), np.int64)
    found[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return found


def surprise(symbols: np.ndarray, previous: np.ndarray) -> np.ndarray:
    """[steps]: minus the log of each symbol's chance after the `previous` one, going by how often it follows it."""
    before = mixed(previous.astype(np.uint64))
    return np.log(occurrences(before) / occurrences(before + symbols.astype(np.uint64)))


def times_joined(counts: np.ndarray) -> int:
    """How often logs were joined to themselves, if their distinct episodes stand `counts` [kinds] times each.

    Chance leaves the counts no common factor, but a few episodes may well be played in turn many times.
    """
    factor = int(np.gcd.reduce(counts))
    return factor if len(counts) > 1 and factor <= max(MOST_COPIES, len(counts)) else 1


def copy_groups(data: Episodes) -> tuple[np.ndarray, np.ndarray]:
    """For each episode, a number that only its copies share, and whether it also repeats by chance.

    An episode in which the agents have swapped their parts is a copy.
    """
    return _copies(data, _symbols(data))


def shared_parts(data: Episodes) -> tuple[np.ndarray, np.ndarray]:
    """Pairs of an episode and a number, both [pairs]. Episodes with one number are copies, wholly or in part."""
    symbols = _symbols(data)
    groups, natural = _copies(data, symbols)
    copied = np.flatnonzero(occurrences(groups) > 1)
    pairs = [(copied, groups[copied]), *_overlaps(data, symbols, ~natural & (turns(groups) == 0))]
    episodes, parts = (np.concatenate(side) for side in zip(*pairs, strict=True))
    return episodes, np.unique(parts, return_inverse=True)[1]


def _symbols(data: Episodes) -> np.ndarray:
    """[steps, agents]: what each saw and did, and whether that was its end."""
    symbols = np.column_stack(
        [step_hashes(data, data.observations[:, i], data.actions[:, i]) for i in range(data.spec.n_agents)]
    )
    if not data.spec.state_is_observations:
        symbols += mixed(step_hashes(data, data.states, data.actions[:, :0]))[:, None]
    return symbols + data.terminated


def _joint(symbols: np.ndarray) -> np.ndarray:
    return mixed(symbols ^ mixed(np.arange(symbols.shape[1], dtype=np.uint64))).sum(1)


def _copies(data: Episodes, symbols: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    first_steps, episodes = data.first_steps, data.step_episodes
    keys = np.sum([mixed(Runs(own)(first_steps, data.lengths)) for own in symbols.T], axis=0)
    _, kinds, counts = np.unique(keys, return_inverse=True, return_counts=True)
    joins, turn = times_joined(counts), turns(kinds)
    counts = counts[kinds] // joins
    natural = common = counts > MOST_COPIES
    if common.any():
        steps = mixed(symbols).sum(1)
        if common.mean() >= REPETITIVE:
            # The rarer ones are chance too, if a Markov chain fitted to the logs would play them again.
            previous = np.roll(steps, 1)
            previous[first_steps] = 0
            chances = np.exp(-np.add.reduceat(surprise(steps, previous), first_steps))
            natural = common | (chances * data.n_episodes > IMPROBABLE * counts * joins)
        else:
            # Among episodes that differ, a common one is chance only if others take its steps too.
            once = (turn == 0)[episodes]
            known, kind = np.unique(np.column_stack([steps, kinds[episodes].astype(np.uint64)])[once], axis=0).T
            natural = common & np.isin(kinds, kind[occurrences(known) > 1])
    # A rare episode may be a copy even where chance could explain it, and keeping its twins together costs little.
    return mixed(keys + np.where(natural & common, turn % counts, 0).astype(np.uint64)), natural


def _overlaps(data: Episodes, symbols: np.ndarray, searched: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Episodes and hashes of the runs that they share, where the `searched` [episodes] were cut from one log.

    Two such pieces agree as far as both go. Episodes that meet by chance part again, or came from different places.
    So runs of some length count only if the first is the rule among them.
    """
    runs, episodes = Runs(_joint(symbols)), data.step_episodes
    behind = np.arange(len(episodes)) - data.first_steps[episodes]
    ahead, rows = data.lengths[episodes] - behind, np.flatnonzero(searched[episodes])
    for length in OVERLAPS:
        rows = rows[ahead[rows] >= length]
        rows = rows[occurrences(runs(rows, length)) > 1]
        rows = rows[np.argsort(runs(rows, length), kind="stable")]
        keys = runs(rows, length)
        met = np.flatnonzero((keys[1:] == keys[:-1]) & (episodes[rows[1:]] != episodes[rows[:-1]]))
        pairs = np.stack([rows[met], rows[met + 1]])
        back, forth = behind[pairs].min(0), ahead[pairs].min(0)
        agree = np.equal(*runs(pairs - back, back + forth))
        if agree.sum() >= 4 * (~agree).sum():
            places = mixed(keys[met]) + np.cumsum(~agree, dtype=np.uint64)  # one run may stand in two places of a log
            yield episodes[pairs[:, agree]].ravel(), np.tile(places[agree], 2)
        if agree.all():
            return
