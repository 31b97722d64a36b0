"""Cooperative Navigation, on mpe2's simple_spread."""

from dataclasses import dataclass
from importlib.metadata import version
from itertools import permutations
from typing import Any

import numpy as np
from gymnasium import spaces

from marl_wm_envs.core.errors import ConfigError
from marl_wm_envs.core.layout import Layout, Slot
from marl_wm_envs.core.policy import BatchPolicy
from marl_wm_envs.core.spaces import unbounded
from marl_wm_envs.core.spec import TaskSpec, default_agents
from marl_wm_envs.tasks.base import Outcome, TeamTask
from marl_wm_envs.tasks.options import Settings

PUSHES = np.array([(0, 0), (-1, 0), (1, 0), (0, -1), (0, 1)])
PYGAME_PARTS = ("screen", "game_font")


@dataclass(frozen=True)
class Spread(Settings):
    agents: int

    def __post_init__(self) -> None:
        if not 2 <= self.agents <= 5:
            raise ConfigError(f"navigation takes 2 to 5 agents, not {self.agents}")

    @property
    def stem(self) -> str:
        return f"cn/{self.agents}"


def navigation_spec(spread: Spread) -> TaskSpec:
    n_agents = spread.agents
    agents, landmarks = default_agents(n_agents), [f"landmark_{index}" for index in range(n_agents)]
    layout = Layout(
        {
            agent: [
                Slot(agent, "self", "vx vy x y"),
                *(Slot(name, "landmark", "x y", relative=True) for name in landmarks),
                *(Slot(other, "ally", "x y", relative=True) for other in agents if other != agent),
                *(Slot(other, "ally", "word_0 word_1") for other in agents if other != agent),
            ]
            for agent in agents
        },
        state=[*(Slot(a, "agent", "vx vy x y") for a in agents), *(Slot(m, "landmark", "x y") for m in landmarks)],
    )
    return TaskSpec(
        agents,
        dict.fromkeys(agents, unbounded(6 * n_agents)),
        dict.fromkeys(agents, spaces.Discrete(5)),
        unbounded(6 * n_agents),
        horizon=25,
        layout=layout,
        name=spread.name,
        simulator="mpe2",
        simulator_version=version("mpe2"),
    )


class Navigation(TeamTask):
    """Every agent gets the mean of mpe2's rewards. The state lists each agent and landmark once."""

    def __init__(self, spread: Spread, render_mode: str | None = None) -> None:
        from mpe2 import simple_spread_v4

        spec = navigation_spec(spread)
        super().__init__(spec, np.outer([-1.1, 1.1], np.ones(spec.state_size)), render_mode)
        self._simulator = simple_spread_v4.raw_env(N=spread.agents, max_cycles=spec.horizon)

    def _restart(self, seed: int | None) -> None:
        self._simulator.reset(seed=seed)

    def _advance(self, actions: np.ndarray) -> Outcome:
        for action in actions.tolist():
            self._simulator.step(action)
        return Outcome(float(sum(self._simulator.rewards.values())) / len(actions), False)

    def _observations(self) -> list[np.ndarray]:
        return [self._simulator.observe(agent) for agent in self.possible_agents]

    def _state(self) -> np.ndarray:
        world = self._simulator.world
        parts = [part for agent in world.agents for part in (agent.state.p_vel, agent.state.p_pos)]
        return np.concatenate(parts + [landmark.state.p_pos for landmark in world.landmarks], dtype=np.float32)

    # mpe2 pickles its constructor's arguments alone, which would lose the running episode.
    def __getstate__(self) -> tuple[dict[str, Any], dict[str, Any]]:
        return self.__dict__, {key: value for key, value in vars(self._simulator).items() if key not in PYGAME_PARTS}

    def __setstate__(self, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
        self.__dict__.update(state[0])
        vars(self._simulator).update(state[1])


class NavigationExpert(BatchPolicy):
    """Agents take landmarks by the shortest matching, and push so that they would coast onto them."""

    def __init__(self, spread: Spread) -> None:
        super().__init__(navigation_spec(spread))
        self.matchings = np.array(list(permutations(range(spread.agents))))

    def act_batch(self, observations: np.ndarray, masks: np.ndarray) -> np.ndarray:
        n = self.spec.n_agents
        pairs = observations.reshape(len(observations), n, -1, 2)
        velocity, landmarks = pairs[:, :, 0], pairs[:, :, 2 : 2 + n]
        team = np.concatenate([np.zeros_like(pairs[:, :, :1]), pairs[:, :, 2 + n : 1 + 2 * n]], axis=2)
        distances = np.linalg.norm(team[:, :, :, None] - landmarks[:, :, None], axis=-1)
        best = distances[:, :, np.arange(n), self.matchings].sum(-1).argmin(-1)
        goal = np.take_along_axis(landmarks, self.matchings[best, 0][..., None, None], axis=2)
        coasted = 0.25 * velocity[:, :, None] + 0.1 * PUSHES
        return np.linalg.norm(goal - coasted, axis=-1).argmin(-1)
