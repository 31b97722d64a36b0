"""Small foreign ParallelEnvs with obvious rules. None uses our base classes or has a task_spec."""

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv


def box(low, high, size):
    return spaces.Box(low, high, (size,), np.float32)


class Toy(ParallelEnv):
    """The episode loop. Whoever has not terminated after `horizon` steps is truncated."""

    names = ("a", "b")
    horizon = 10
    render_mode = None

    def __init__(self, observation_spaces, action_spaces):
        self.metadata = {"name": type(self).__name__.lower()}
        self.possible_agents, self.agents = list(self.names), []
        self.observation_spaces = dict(zip(self.names, observation_spaces, strict=True))
        self.action_spaces = dict(zip(self.names, action_spaces, strict=True))
        self.rng = np.random.default_rng()

    def observation_space(self, agent):
        return self.observation_spaces[agent]

    def action_space(self, agent):
        return self.action_spaces[agent]

    def info(self, agent):
        return {}

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        self.agents, self.steps = list(self.possible_agents), 0
        self.start()
        return {a: self.observe(a) for a in self.agents}, {a: self.info(a) for a in self.agents}

    def step(self, actions):
        acting = self.agents
        rewards, ended = self.advance(actions)
        self.steps += 1
        terminated = {a: a in ended for a in acting}
        truncated = {a: a not in ended and self.steps >= self.horizon for a in acting}
        self.agents = [a for a in acting if not terminated[a] and not truncated[a]]
        observations, infos = {a: self.observe(a) for a in acting}, {a: self.info(a) for a in acting}
        return observations, {a: float(rewards[a]) for a in acting}, terminated, truncated, infos


class Corridor(Toy):
    """Agents "a" and "b" walk on the cells 0 to 4, each starting on 0, 1 or 2.

    Actions: 0 stays, 1 goes left, 2 goes right; info["action_mask"] forbids walking into a wall. An agent observes
    [own cell, the other's cell], and the state is [a's cell, b's cell]. When both stand on cell 4, each gets 1 and
    the episode terminates. It is truncated after 10 steps.
    """

    goal = 4

    def __init__(self):
        super().__init__([box(0, self.goal, 2) for _ in self.names], [spaces.Discrete(3) for _ in self.names])
        self.state_space = box(0, self.goal, 2)

    def start(self):
        self.cells = self.rng.integers(3, size=2)

    def advance(self, actions):
        self.cells = np.clip(self.cells + np.array([(0, -1, 1)[actions[a]] for a in self.names]), 0, self.goal)
        won = (self.cells == self.goal).all()
        return dict.fromkeys(self.names, won), self.names if won else ()

    def state(self):
        return self.cells.astype(np.float32)

    def observe(self, agent):
        return np.roll(self.state(), self.names.index(agent))

    def info(self, agent):
        cell = self.cells[self.names.index(agent)]
        return {"action_mask": np.array([1, cell > 0, cell < self.goal], np.int8)}


def walk_right(observations, infos):
    """Corridor's best policy: it wins in 4 - min(starting cells) steps."""
    return {agent: 2 if observation[0] < Corridor.goal else 0 for agent, observation in observations.items()}


class Drift(Toy):
    """Agents "a" and "b" each steer a point in the plane, which starts uniformly in [-1, 1]^2.

    An action lies in [-1, 1]^2, and the point moves by 0.2 * action plus independent Gaussian noise of standard
    deviation 0.05 on each axis. An agent observes its own point. Both get minus the mean squared distance of the new
    points from the origin. There is no state(), and episodes are truncated after 10 steps.
    """

    speed, noise = 0.2, 0.05

    def __init__(self):
        super().__init__([box(-np.inf, np.inf, 2) for _ in self.names], [box(-1, 1, 2) for _ in self.names])

    def start(self):
        self.points = self.rng.uniform(-1, 1, (2, 2))

    def advance(self, actions):
        pushes = np.array([actions[a] for a in self.names])
        self.points = self.points + self.speed * pushes + self.rng.normal(0, self.noise, (2, 2))
        return dict.fromkeys(self.names, -(self.points**2).sum(1).mean()), ()

    def observe(self, agent):
        return self.points[self.names.index(agent)].astype(np.float32)


class Mixed(Toy):
    """A "walker" and a "pusher" with different spaces and their own rewards.

    The walker starts on cell 0 or 1 of the cells 0 to 3. Its actions: 0 stays, 1 goes left, 2 goes right. It observes
    {"observation": [cell, level], "action_mask": ...}, and may not go left on cell 0. It gets 1 for each step that it
    survives. Cell 3 is a pit: stepping into it pays -1 and terminates the walker alone.

    The pusher's action is one number in [-1, 1], and moves the level, which starts uniformly in [-0.5, 0.5] and is
    clipped to [-1, 1], by 0.25 * action. It observes [level] and gets the new level as its reward.

    There is no state(), and episodes are truncated after 8 steps.
    """

    names = ("walker", "pusher")
    horizon = 8
    pit = 3

    def __init__(self):
        seen = spaces.Box(np.array([0, -1], np.float32), np.array([self.pit, 1], np.float32))
        walker = spaces.Dict({"observation": seen, "action_mask": spaces.Box(0, 1, (3,), np.int8)})
        super().__init__([walker, box(-1, 1, 1)], [spaces.Discrete(3), box(-1, 1, 1)])

    def start(self):
        self.cell, self.level = int(self.rng.integers(2)), self.rng.uniform(-0.5, 0.5)

    def advance(self, actions):
        if "walker" in self.agents:
            self.cell = max(0, self.cell + (0, -1, 1)[actions["walker"]])
        self.level = float(np.clip(self.level + 0.25 * float(actions["pusher"][0]), -1, 1))
        fell = self.cell == self.pit
        return {"walker": -1 if fell else 1, "pusher": self.level}, ("walker",) if fell else ()

    def observe(self, agent):
        if agent == "pusher":
            return np.array([self.level], np.float32)
        mask = np.array([1, self.cell > 0, 1], np.int8)
        return {"observation": np.array([self.cell, self.level], np.float32), "action_mask": mask}


class Coin(Toy):
    """Agents "a" and "b" both observe [face], one shared number that starts uniformly on 0, 1 or 2.

    Whatever they do, the face rises by 0, 1 or 2, modulo 3, with probabilities 0.6, 0.3 and 0.1. An action names a
    face, and both get the share of agents who named the one that they saw. There is no state(), and episodes are
    truncated after 10 steps.
    """

    jumps = (0.6, 0.3, 0.1)

    def __init__(self):
        super().__init__([box(0, 2, 1) for _ in self.names], [spaces.Discrete(3) for _ in self.names])

    def start(self):
        self.face = int(self.rng.integers(3))

    def advance(self, actions):
        reward = np.mean([actions[a] == self.face for a in self.names])
        self.face = (self.face + int(self.rng.choice(3, p=self.jumps))) % 3
        return dict.fromkeys(self.names, reward), ()

    def observe(self, agent):
        return np.array([self.face], np.float32)


class Delayed(Toy):
    """Agents "a" and "b" each observe [lamp], which shows their own action, 0 or 1, of one step earlier.

    So the action of step t is hidden in the observation t + 1 and shows in the observation t + 2. Lamps are 0 in the
    first two observations. Both get the mean of the new lamps. There is no state(), and episodes are truncated after
    10 steps.
    """

    def __init__(self):
        super().__init__([box(0, 1, 1) for _ in self.names], [spaces.Discrete(2) for _ in self.names])

    def start(self):
        self.lamps = self.pending = dict.fromkeys(self.names, 0)

    def advance(self, actions):
        self.lamps, self.pending = self.pending, {a: int(actions[a]) for a in self.names}
        return dict.fromkeys(self.names, np.mean(list(self.lamps.values()))), ()

    def observe(self, agent):
        return np.array([self.lamps[agent]], np.float32)


class Ledge(Toy):
    """Agents "agent_0" and "agent_1" walk on the cells 0 to 3, each starting on 1 or 2.

    Actions: 0 stays, 1 goes left, 2 goes right; info["action_mask"] forbids going right on cell 3, and doing so is an
    error. Cell 0 is a drop, which terminates that agent alone. An agent observes [own cell], and gets 1 for each step
    that it ends on cell 3. The state is both cells, and episodes are truncated after 6 steps.
    """

    names = ("agent_0", "agent_1")
    horizon = 6
    best_return = 5.5

    def __init__(self):
        super().__init__([box(0, 3, 1) for _ in self.names], [spaces.Discrete(3) for _ in self.names])
        self.state_space = box(0, 3, 2)

    def start(self):
        self.cells = dict(zip(self.names, self.rng.integers(1, 3, size=2).tolist(), strict=True))

    def advance(self, actions):
        for agent in self.agents:
            assert self.info(agent)["action_mask"][actions[agent]]
            self.cells[agent] += (0, -1, 1)[actions[agent]]
        return {a: cell == 3 for a, cell in self.cells.items()}, [a for a, cell in self.cells.items() if cell == 0]

    def state(self):
        return np.array(list(self.cells.values()), np.float32)

    def observe(self, agent):
        return np.array([self.cells[agent]], np.float32)

    def info(self, agent):
        return {"action_mask": np.array([1, 1, self.cells[agent] < 3], np.int8)}


TOYS = (Corridor, Drift, Mixed, Coin, Delayed)
