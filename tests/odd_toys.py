"""Toys with unusual values or endings."""

import numpy as np
from gymnasium import spaces

from toys import Delayed, Toy


class Clock(Toy):
    """Both agents observe [origin + steps] in float64, whatever `dtype` they declare, and earn action * steps."""

    horizon = 6

    def __init__(self, origin=1.7e9, dtype=np.float64):
        super().__init__([spaces.Box(-np.inf, np.inf, (1,), dtype)] * 2, [spaces.Discrete(2)] * 2)
        self.origin = origin

    def start(self):
        pass

    def advance(self, actions):
        return {agent: action * self.steps for agent, action in actions.items()}, ()

    def observe(self, agent):
        return np.array([self.origin + self.steps])


class Leaving(Delayed):
    """Agent "a" is truncated at its second step, and "b" terminates at step `b_dies_at`. Both always earn 1."""

    def __init__(self, b_dies_at=4):
        super().__init__()
        self.b_dies_at = b_dies_at

    def advance(self, actions):
        self.lamps = dict.fromkeys(self.names, 1)
        return self.lamps, ("b",) * (self.steps + 1 == self.b_dies_at)

    def step(self, actions):
        observations, rewards, terminated, truncated, infos = super().step(actions)
        if self.steps == 2:
            truncated["a"], self.agents = True, self.agents[1:]
        return observations, rewards, terminated, truncated, infos
