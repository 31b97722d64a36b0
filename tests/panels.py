"""Toys whose actions have several parts, and Gymnasium ones."""

import gymnasium
import numpy as np
from gymnasium import spaces

from marl_wm_envs.core.spaces import flat_bounds, flatten, leaves
from toys import Toy, box

ACTIONS = {
    "multi-discrete": spaces.MultiDiscrete([3, 2], start=[1, -1]),
    "multi-binary": spaces.MultiBinary(2),
    "tuple": spaces.Tuple([spaces.Discrete(2), spaces.MultiBinary(1)]),
    "many": spaces.MultiDiscrete([7, 7, 7]),
    "dict": spaces.Dict({"gear": spaces.Discrete(3, start=2), "pedal": box(0, 1, 1)}),
}


class Panel(Toy):
    """Each agent sees a lamp and a small grid. A step pays the share of its range by which each part of the action
    lies towards the end that the lamp shows: the top while it is lit, and else the bottom. Random play earns 0.5.
    """

    horizon = 4

    def __init__(self, action):
        seen = spaces.Tuple([spaces.Discrete(2), spaces.Box(0, 1, (3, 3, 2), np.uint8)])
        super().__init__([seen] * 2, [action] * 2)
        self.action = action

    def start(self):
        self.lamps = self.rng.integers(2, size=2)

    def observe(self, agent):
        lamp = self.lamps[self.names.index(agent)]
        return lamp, np.full((3, 3, 2), lamp, np.uint8)

    def advance(self, actions):
        assert all(action in self.action for action in actions.values()), actions
        low, high = flat_bounds(self.action)
        shares = [((flatten(self.action, actions[a]) - low) / (high - low)).mean() for a in self.names]
        rewards = dict(zip(self.names, np.where(self.lamps, shares, 1 - np.array(shares)), strict=True))
        self.lamps = 1 - self.lamps
        return rewards, ()


class MaskedPanel(Panel):
    """While its lamp is lit, an agent may not take the first option of its first part."""

    def info(self, agent):
        masks = [
            np.ones(int(n), np.int8) for leaf in leaves(self.action) for n in np.ptp(flat_bounds(leaf), axis=0) + 1
        ]
        masks[0][0] = not self.observe(agent)[0]
        return {"action_mask": tuple(masks)}

    def advance(self, actions):
        for agent, action in actions.items():
            assert not self.observe(agent)[0] or flatten(self.action, action)[0] > flat_bounds(self.action)[0, 0]
        return super().advance(actions)


class Counter(gymnasium.Env):
    """Two agents add their action, 0 or 1, to their own count, and are paid it. One whose count is 2 has left.

    After `max_steps` the episode is over, which it reports as an ending.
    """

    def __init__(self, names=None, max_steps=3):
        self.names, self.max_steps = names, max_steps
        self.observation_space, self.action_space = (
            spaces.Dict(self.joined([space] * 2)) if names else spaces.Tuple([space] * 2)
            for space in (box(0, 9, 1), spaces.Discrete(2))
        )

    def joined(self, parts):
        return dict(zip(self.names, parts, strict=True)) if self.names else tuple(parts)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.counts, self.steps = np.zeros((2, 1), np.float32), 0
        return self.joined(self.counts.copy()), {}

    def step(self, action):
        added = np.array([action[key] for key in self.names or (0, 1)], float)
        self.counts, self.steps = self.counts + added[:, None].astype(np.float32), self.steps + 1
        ended = (self.counts[:, 0] >= 2) | (self.steps == self.max_steps)
        paid, flags = (self.joined(part) if self.names else part.tolist() for part in (added, ended))
        return self.joined(self.counts.copy()), paid, flags, False, {}


class OnePanel(gymnasium.Env):
    """Agent "a" of a Panel, whose partner does the same."""

    def __init__(self, action, kind=Panel):
        self.panel = kind(action)
        self.observation_space, self.action_space = self.panel.observation_space("a"), action

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.panel.reset(seed)
        self.panel.lamps[1] = self.panel.lamps[0]
        return self.panel.observe("a"), self.panel.info("a")

    def step(self, action):
        return tuple(part["a"] for part in self.panel.step({"a": action, "b": action}))
