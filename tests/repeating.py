"""Logs that repeat themselves by their nature or not at all, and ways to cut them anew."""

from dataclasses import replace

import numpy as np

from marl_wm_envs import Dataset


def shift(steps=2000, seed=0, faces=None):
    """The arrays of one unbroken log: a noisy level, or a die of so many `faces`."""
    rng = np.random.default_rng(seed)
    actions = rng.integers(2, size=(steps, 2))
    level = np.convolve(actions.sum(1) + rng.normal(0, 0.1, steps + 1)[1:], 0.8 ** np.arange(20))[:steps]
    seen = level if faces is None else rng.integers(faces, size=steps)
    return {"observations": np.repeat(seen[:, None, None], 2, 1), "actions": actions, "rewards": np.zeros(steps)}


def cut(arrays, rows, length):
    """Episodes of `length` steps from the `rows` of a shift. Each step's reward is its row, which no hash reads."""
    chosen = {name: array[rows] for name, array in arrays.items()} | {"rewards": np.asarray(rows, float)}
    return Dataset.from_arrays(**chosen, episode_ids=np.arange(len(rows)) // length)


def games(count=1500, seed=0):
    """Short games of two moves, in which each player sees its last one. Most of them are played many times."""
    rng = np.random.default_rng(seed)
    ids = np.repeat(np.arange(count), rng.geometric(0.4, count))
    actions, last = (rng.random((len(ids), 2)) < 0.25).astype(int), np.diff(ids, append=count) > 0
    before = np.where(np.roll(last, 1)[:, None], 2, np.roll(actions, 1, 0))
    seen = {"observations": before[..., None], "next_observations": actions[..., None]}
    return Dataset.from_arrays(**seen, actions=actions, rewards=actions, terminated=last, episode_ids=ids)


def played(data, episodes):
    """These episodes, as if each had been logged on its own."""
    return replace(data.select(episodes), blocks=np.arange(len(episodes)))
