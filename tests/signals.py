"""Tiny tasks that conflict, for learners that go from one to the next."""

from functools import cache, partial

import numpy as np
from gymnasium import spaces

from marl_wm_envs import record
from toys import Toy, box

SMALL = {"width": 8, "layers": 0, "batch_size": 32, "updates": 6}
RANGE = [(0.5, 1)]  # random play, and the best


class Signal(Toy):
    """Both agents see one coin, 0 or 1. An agent is right if it plays the coin, or with `flipped` the other action.

    The one step pays the share who are right. The state is [coin, flipped], so only it tells the two tasks apart.
    """

    def __init__(self, flipped=False):
        super().__init__([box(0, 1, 1) for _ in self.names], [spaces.Discrete(2) for _ in self.names])
        self.flipped, self.state_space, self.metadata = flipped, box(0, 1, 2), {"name": f"signal {flipped}"}

    def start(self):
        self.coin = int(self.rng.integers(2))

    def advance(self, actions):
        right = np.mean([actions[a] == self.coin ^ self.flipped for a in self.names])
        return dict.fromkeys(self.names, right), self.names

    def state(self):
        return np.array([self.coin, self.flipped], np.float32)

    def observe(self, agent):
        return self.state()[:1]


class Cue(Signal):
    """The coin shows in the first observation only, and the second action is the one that counts."""

    def advance(self, actions):
        return super().advance(actions) if self.steps else (dict.fromkeys(self.names, 0), ())

    def observe(self, agent):
        return np.array([0.5 if self.steps else self.coin], np.float32)


def tasks(*flips):
    return [partial(Signal, bool(flipped)) for flipped in flips]


@cache
def signal_logs(flipped):
    """Of random play."""
    return record(Signal(bool(flipped)), None, 200, seed=0)


def along(*flips):
    """The arguments of `run_stream` for these tasks."""
    datasets = [signal_logs(flipped) for flipped in flips]
    return {"stream": tasks(*flips), "datasets": datasets, "reference_returns": RANGE * len(flips)}
