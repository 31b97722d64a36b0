"""Logs of two pucks that slide in the plane, for the tests of what happens to logs on their way in."""

import numpy as np


def pucks(lengths=(20,) * 40, seed=0):
    """Rows with their true `next_observations`, and each row's episode. Every episode starts at random."""
    rng, ids = np.random.default_rng(seed), np.repeat(np.arange(len(lengths)), lengths)
    actions = rng.integers(3, size=(len(ids), 2))
    moves = 0.05 * (actions[..., None] - 1) + rng.normal(0, 0.02, (len(ids), 2, 2))
    travelled = np.cumsum(moves, axis=0)
    first = np.cumsum(lengths) - lengths
    after = travelled + (rng.uniform(-1, 1, (len(lengths), 2, 2)) - (travelled - moves)[first])[ids]
    seen = np.roll(after, 1, axis=0)
    seen[first] = (after - moves)[first]
    return {"observations": seen, "next_observations": after, "actions": actions, "rewards": rng.random(len(ids))}, ids


def last_rows(ids):
    return np.append(np.diff(ids) != 0, True)


def without_next(logs):
    return {name: array for name, array in logs.items() if name != "next_observations"}


def transitions(data):
    """What each step starts from and leads to."""
    return data.observations[data.step_frames], data.observations[data.step_frames + 1]
