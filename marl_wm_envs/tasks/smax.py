"""StarCraft-like battles with no game, on jaxmarl's SMAX."""

from typing import Any

import numpy as np

from marl_wm_envs.core.extras import require
from marl_wm_envs.tasks.base import Outcome, TeamTask
from marl_wm_envs.tasks.smax_maps import Battle, smax_spec


def _engine(battle: Battle) -> Any:
    from marl_wm_envs.tasks.smax_engine import engine_of

    return engine_of(battle.map)


class Smax(TeamTask):
    """Allies against jaxmarl's scripted enemy. The first reset and step of a map compile it."""

    def __init__(self, battle: Battle, render_mode: str | None = None) -> None:
        require("jaxmarl", "smax")
        spec = smax_spec(battle)
        view = np.outer([0.1, 0.9], np.ones(spec.state_size))
        super().__init__(spec, view, render_mode, "battle_won", "dead_allies", "dead_enemies")
        self._battle, self._rng = battle, np.random.default_rng()
        self._ends = np.cumsum([sum(spec.observation_sizes), spec.full_masks.size, spec.state_size]).tolist()

    def _restart(self, seed: int | None) -> None:
        if seed is not None:
            self._rng = np.random.default_rng(seed)
        self._read(*_engine(self._battle).flat_reset(self._rng.integers(2**32, dtype=np.uint32)))

    def _advance(self, actions: np.ndarray) -> Outcome:
        reward, alive = self._read(*_engine(self._battle).flat_step(self._carry, actions.astype(np.int32)))
        allies, enemies = alive[: len(actions)], alive[len(actions) :]
        won = float(any(allies) and not any(enemies))
        self.facts = {"battle_won": won, "dead_allies": float(allies.count(0)), "dead_enemies": float(enemies.count(0))}
        return Outcome(won if self._battle.sparse else reward, not (any(allies) and any(enemies)))

    def _read(self, carry: Any, view: Any) -> tuple[float, list[float]]:
        """Keeps what the agents see, and gives the reward and which units are alive."""
        flat, n, (observations, masks, state) = np.asarray(view), self.task_spec.n_agents, self._ends
        self._carry, self._seen, self._world = carry, flat[:observations].reshape(n, -1), flat[masks:state]
        self._masks, self._alive = flat[observations:masks].reshape(n, -1) > 0, flat[state : state + n] > 0
        *alive, reward = flat[state:].tolist()
        return reward, alive

    def _observations(self) -> np.ndarray:
        return self._seen

    def _state(self) -> np.ndarray:
        return self._world.copy()

    def __setstate__(self, state: dict[str, Any]) -> None:
        require("jaxmarl", "smax")
        self.__dict__.update(state)
