"""mpe2's navigation and tag for many episodes at once. `check` holds each against mpe2 itself, step by step.

mpe2 takes minutes for the steps that one learner needs, and the benchmark trains dozens.
"""

from abc import ABC, abstractmethod
from importlib import import_module

import numpy as np

PUSHES = np.array([(0, 0), (-1, 0), (1, 0), (0, -1), (0, 1)])
HORIZON, TEAM = 25, 3


class Particles(ABC):
    """Arrays are [episodes, bodies, 2]. The team's bodies come first, then any other that moves, then the landmarks."""

    module: str
    sizes: np.ndarray  # of the bodies that collide
    forces: np.ndarray  # of the bodies that move
    top_speeds: np.ndarray
    landmarks: int
    spread: float

    def reset(self, episodes: int, rng: np.random.Generator) -> np.ndarray:
        """Observations [episodes, team, features]."""
        self.rng, self.steps, moving = rng, 0, len(self.forces)
        self.places = rng.uniform(-1, 1, (episodes, moving + self.landmarks, 2))
        self.places[:, moving:] *= self.spread
        self.speeds = np.zeros((episodes, moving, 2))
        return self.observations()

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Observations, and rewards [episodes, team], after `actions` [episodes, team]."""
        moving, solid, self.moves = len(self.forces), len(self.sizes), self.joint(actions)
        offsets = self.places[:, :moving, None] - self.places[:, None, :solid]
        gaps = np.linalg.norm(offsets, axis=3) + 1e9 * np.eye(moving, solid)
        overlaps = 1e-3 * np.logaddexp(0, (self.sizes[:moving, None] + self.sizes - gaps) / 1e-3)
        force = self.forces[:, None] * PUSHES[self.moves] + (100 * offsets * (overlaps / gaps)[..., None]).sum(2)
        self.places[:, :moving] += 0.1 * self.speeds
        speeds = 0.75 * self.speeds + 0.1 * force
        self.speeds = speeds / np.maximum(np.linalg.norm(speeds, axis=2) / self.top_speeds, 1)[..., None]
        self.steps += 1
        return self.observations(), self.rewards()

    def observations(self) -> np.ndarray:
        moving, views = len(self.forces), []
        for me in range(TEAM):
            others = [*range(moving, moving + self.landmarks), *(body for body in range(moving) if body != me)]
            offsets = (self.places[:, others] - self.places[:, [me]]).reshape(len(self.places), -1)
            views.append(np.hstack([self.speeds[:, me], self.places[:, me], offsets, self.rest()]))
        return np.stack(views, 1).astype(np.float32)

    def joint(self, actions: np.ndarray) -> np.ndarray:
        return actions

    def coasted(self, goals: np.ndarray) -> np.ndarray:
        """[episodes, team]: the push with which each would come to rest nearest to its goal [episodes, team, 2]."""
        rest = self.places[:, :TEAM, None] + 0.25 * self.speeds[:, :TEAM, None] + 0.1 * PUSHES
        return np.linalg.norm(goals[:, :, None] - rest, axis=3).argmin(2)

    @abstractmethod
    def rest(self) -> np.ndarray:
        """The last features of every observation."""

    @abstractmethod
    def rewards(self) -> np.ndarray: ...

    @abstractmethod
    def scripted(self) -> np.ndarray:
        """The actions of a team that sees the true state."""

    def check(self, episodes: int = 8) -> None:
        """Raises unless mpe2 gives the same observations and rewards from the same starts and actions."""
        env = import_module(f"mpe2.{self.module}").parallel_env()
        for seed in range(episodes):
            self.reset(1, np.random.default_rng(seed))
            env.reset(seed=seed)
            self.places[0] = [body.state.p_pos for body in env.unwrapped.world.entities]
            for step in range(HORIZON):
                seen, paid = self.step(self.scripted() if step % 4 else self.rng.integers(5, size=(1, TEAM)))
                theirs, their_pay, *_ = env.step(dict(zip(env.agents, self.moves[0].tolist(), strict=True)))
                np.testing.assert_allclose(seen[0], list(theirs.values())[:TEAM], atol=1e-4)
                np.testing.assert_allclose(paid[0], list(their_pay.values())[:TEAM], atol=1e-4)


class Navigation(Particles):
    module, landmarks, spread = "simple_spread_v4", 3, 1.0
    sizes, forces, top_speeds = np.full(3, 0.15), np.full(3, 5.0), np.full(3, np.inf)

    def rest(self) -> np.ndarray:
        return np.zeros((len(self.places), 4))

    def rewards(self) -> np.ndarray:
        gaps = np.linalg.norm(self.places[:, :TEAM, None] - self.places[:, None], axis=3)
        return -0.5 * gaps[..., TEAM:].min(1).sum(1, keepdims=True) - 0.5 * ((gaps[..., :TEAM] < 0.3).sum(2) - 1)

    def scripted(self) -> np.ndarray:
        orders = np.array([(0, 1, 2), (0, 2, 1), (1, 0, 2), (1, 2, 0), (2, 0, 1), (2, 1, 0)])
        gaps = np.linalg.norm(self.places[:, :TEAM, None] - self.places[:, None, TEAM:], axis=3)
        best = orders[gaps[:, np.arange(TEAM), orders].sum(2).argmin(1)]
        return self.coasted(np.take_along_axis(self.places[:, TEAM:], best[..., None], 1))


class Tag(Particles):
    """Three hunters are the team. The prey runs from them and keeps to the field, with 20% random moves."""

    module, landmarks, spread = "simple_tag_v4", 2, 0.9
    sizes = np.array([0.075, 0.075, 0.075, 0.05, 0.2, 0.2])
    forces, top_speeds = np.array([3.0, 3, 3, 4]), np.array([1.0, 1, 1, 1.3])

    def joint(self, actions: np.ndarray) -> np.ndarray:
        prey = self.places[:, TEAM]
        offsets = prey[:, None] - self.places[:, :TEAM]
        away = (offsets / np.square(offsets).sum(2, keepdims=True)).sum(1) - 4 * prey**3
        random = self.rng.random(len(prey)) < 0.2
        return np.column_stack(
            [actions, np.where(random, self.rng.integers(5, size=len(prey)), (away @ PUSHES.T).argmax(1))]
        )

    def rest(self) -> np.ndarray:
        return self.speeds[:, TEAM]

    def rewards(self) -> np.ndarray:
        caught = (np.linalg.norm(self.places[:, :TEAM] - self.places[:, [TEAM]], axis=2) < 0.125).sum(1)
        return np.repeat(10.0 * caught[:, None], TEAM, 1)

    def scripted(self) -> np.ndarray:
        return self.coasted(self.places[:, [TEAM] * TEAM] + 0.25 * self.speeds[:, [TEAM] * TEAM])
