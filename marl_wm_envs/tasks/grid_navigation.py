"""Cooperative navigation on a grid, by the rules under which ODIS's logs were recorded."""

from dataclasses import dataclass
from itertools import permutations

import numpy as np
from gymnasium import spaces

from marl_wm_envs.core.errors import ConfigError
from marl_wm_envs.core.layout import Layout, Slot
from marl_wm_envs.core.policy import BatchPolicy
from marl_wm_envs.core.spec import TaskSpec, default_agents
from marl_wm_envs.tasks.base import Outcome, TeamTask
from marl_wm_envs.tasks.options import Settings

RULES_VERSION = "1"
REACH = 2
MOVES = np.array([(0, 0), (-1, 0), (1, 0), (0, -1), (0, 1)])
FEATURES = "row column"


@dataclass(frozen=True)
class Grid(Settings):
    agents: int

    def __post_init__(self) -> None:
        if not 2 <= self.agents <= 5:
            raise ConfigError(f"grid navigation takes 2 to 5 agents, not {self.agents}")

    @property
    def stem(self) -> str:
        return f"grid-cn/{self.agents}"

    @property
    def side(self) -> int:
        return 2 * self.agents + 2

    @property
    def matchings(self) -> np.ndarray:
        """[matchings, agents]: each agent's landmark."""
        return np.array(list(permutations(range(self.agents))))

    @property
    def views(self) -> np.ndarray:
        """[agents, entities]: the order in which each agent sees the state's entities."""
        n = self.agents
        return np.array([[own, *(index for index in range(2 * n) if index != own)] for own in range(n)])


def grid_spec(grid: Grid) -> TaskSpec:
    agents = default_agents(grid.agents)
    landmarks = [Slot(f"landmark_{index}", "landmark", FEATURES) for index in range(grid.agents)]
    layout = Layout(
        {
            agent: [
                Slot(agent, "self", FEATURES),
                *(Slot(a, "ally", FEATURES) for a in agents if a != agent),
                *landmarks,
            ]
            for agent in agents
        },
        state=[*(Slot(agent, "agent", FEATURES) for agent in agents), *landmarks],
        position="column row",
    )
    box = spaces.Box(1, grid.side, (4 * grid.agents,), np.float32)
    return TaskSpec(
        agents,
        dict.fromkeys(agents, box),
        dict.fromkeys(agents, spaces.Discrete(len(MOVES))),
        box,
        horizon=50,
        layout=layout,
        name=grid.name,
        simulator="grid-cn",
        simulator_version=RULES_VERSION,
    )


class GridNavigation(TeamTask):
    """The team earns 1, and the episode ends, once each landmark has an agent of its own within reach."""

    def __init__(self, grid: Grid, render_mode: str | None = None) -> None:
        spec = grid_spec(grid)
        super().__init__(spec, np.outer([1, grid.side], np.ones(spec.state_size)), render_mode)
        self._side, self._matchings, self._views = grid.side, grid.matchings, grid.views
        self._team = np.arange(grid.agents)
        self._rng = np.random.default_rng()

    def place(self, cells: np.ndarray) -> None:
        """`cells` [agents and then landmarks, 2]"""
        self._cells = cells
        after = cells[self._team, None] + MOVES
        self._masks = ((after >= 1) & (after <= self._side)).all(-1)

    def _restart(self, seed: int | None) -> None:
        if seed is not None:
            self._rng = np.random.default_rng(seed)
        board, n = np.argwhere(np.ones((self._side, self._side))) + 1, len(self._team)
        free = board[:0]
        while len(free) < n:
            agents = self._rng.choice(board, n, replace=False)
            free = board[~_within_reach(agents, board).any(0)]
        self.place(np.concatenate([agents, self._rng.choice(free, n, replace=False)]))

    def _advance(self, actions: np.ndarray) -> Outcome:
        agents, landmarks = self._cells[: len(actions)], self._cells[len(actions) :]
        wanted = agents + MOVES[actions]
        contested = (wanted[:, None] == wanted).all(-1).sum(1) > 1
        agents = np.where(contested[:, None], agents, wanted)
        self.place(np.concatenate([agents, landmarks]))
        won = bool(_within_reach(agents, landmarks)[self._team, self._matchings].all(1).any())
        return Outcome(float(won), won)

    def _state(self) -> np.ndarray:
        return self._cells.astype(np.float32).ravel()

    def _observations(self) -> np.ndarray:
        return self._cells[self._views].reshape(len(self._views), -1)


class GridExpert(BatchPolicy):
    """Agents take landmarks by the shortest matching and walk into reach of them, around each other."""

    def __init__(self, grid: Grid) -> None:
        super().__init__(grid_spec(grid))
        self.matchings, self.in_state_order = grid.matchings, grid.views.argsort(1)

    def act_batch(self, observations: np.ndarray, masks: np.ndarray) -> np.ndarray:
        n, team = self.spec.n_agents, np.arange(self.spec.n_agents)
        seen = observations.reshape(len(observations), n, -1, 2)
        cells = seen[:, team[:, None], self.in_state_order]  # so that all observers break ties alike
        walks = _walk(cells[:, :, :n, None], cells[:, :, None, n:])
        best = np.square(walks)[:, :, team, self.matchings].sum(-1).argmin(-1)
        goals = np.take_along_axis(seen[:, :, n:], self.matchings[best, team][..., None, None], 2)
        after = seen[:, :, :1] + MOVES
        taken = (after[:, :, :, None] == seen[:, :, None, 1:n]).all(-1).any(-1)
        costs = _walk(after, goals) + 9 * taken + 0.5 * self.rng.random(taken.shape)
        # Two who want one cell would both stay for ever, unless one of them sometimes gives way.
        crowded = (abs(seen[:, :, 1:n] - seen[:, :, :1]).sum(-1) == 2).any(-1)
        waits = (_walk(after, goals)[..., 0] == 0) | (crowded & (self.rng.random(crowded.shape) < 0.15))
        costs[..., 0] += np.where(waits, -2, 2)
        return np.where(masks, costs, np.inf).argmin(-1)


def _within_reach(agents: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """[agents, 2] and [cells, 2] to [agents, cells]."""
    return abs(agents[:, None] - cells).max(-1) <= REACH


def _walk(starts: np.ndarray, landmarks: np.ndarray) -> np.ndarray:
    """Steps until a landmark is within reach. Both are [..., 2]."""
    return np.maximum(abs(starts - landmarks) - REACH, 0).sum(-1)
