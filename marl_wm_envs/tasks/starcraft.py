"""StarCraft II, through oxwhirl's smac and smacv2 packages."""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np

from marl_wm_envs.core.errors import ConfigError, MissingDependencyError
from marl_wm_envs.tasks.base import Outcome, TeamTask
from marl_wm_envs.tasks.smac_maps import Scenario, smac_spec

BEST_RETURN = 20
FACTS = ("battle_won", "dead_allies", "dead_enemies", "crashed")
RACES = {  # units, their shares, and those that never make up a whole team
    "protoss": (["stalker", "zealot", "colossus"], [0.45, 0.45, 0.1], []),
    "terran": (["marine", "marauder", "medivac"], [0.45, 0.45, 0.1], ["medivac"]),
    "zerg": (["zergling", "baneling", "hydralisk"], [0.45, 0.1, 0.45], ["baneling"]),
}
WITHOUT_THE_GAME = "Logs load without it, by Dataset.load(path, task=...), and the smax/ battles need no game"


class StarCraft(TeamTask):
    """The game starts at the first reset. A pickled copy starts its own, and so does not keep the episode."""

    def __init__(self, scenario: Scenario, render_mode: str | None = None) -> None:
        spec = smac_spec(scenario)
        view = np.outer([-0.5, 0.5], np.ones(spec.state_size))
        super().__init__(spec, view, render_mode, *FACTS)
        _import_package(scenario.package)
        self._scenario = scenario
        self._game: Any = None
        self._rng = np.random.default_rng()

    def _restart(self, seed: int | None) -> None:
        if seed is not None:
            self._rng = np.random.default_rng(seed)
        game_seed, team_seed = self._rng.integers(2**31, size=2).tolist()
        if self._game is None:
            self._launch(game_seed, team_seed)
        else:
            _reset(self._game, team_seed)
        self._read()
        # The packages scale by the first episode's enemies, who differ from this one's in SMACv2.
        game = self._game
        worth = sum(unit.health_max + unit.shield_max + game.reward_death_value for unit in game.enemies.values())
        self._scale = 1 if self._scenario.sparse else BEST_RETURN / (worth + game.reward_win)

    def _launch(self, game_seed: int, team_seed: int) -> None:
        game = _build(self._scenario, game_seed)
        try:
            _reset(game, team_seed)
        except Exception as error:  # pysc2 has a different error for each missing piece
            game.close()
            raise MissingDependencyError(
                f"StarCraft II did not start ({error}). Install the game, point SC2PATH at it, and put "
                f"{self._scenario.package}'s maps in its Maps/SMAC_Maps: see docs/simulators.md. {WITHOUT_THE_GAME}"
            ) from error
        mark_launched(getattr(game, "env", game))
        self._game = game

    def _advance(self, actions: np.ndarray) -> Outcome:
        reward, over, info = self._game.step(actions.tolist())
        if over and not info:  # the game crashed and was restarted, so there is nothing new to read
            self.facts["crashed"] = 1.0
            return Outcome(0.0, False, cut=True)
        self.facts = {name: float(info.get(name, 0)) for name in self.facts}
        self._read()
        timed_out = bool(info.get("episode_limit"))
        return Outcome(float(reward * self._scale), bool(over) and not timed_out, timed_out)

    def _read(self) -> None:
        game, spec = self._game, self.task_spec
        with _seeded_random(int(self._rng.integers(2**31))):
            self._seen, self._world = np.array(game.get_obs(), np.float32), np.array(game.get_state(), np.float32)
        self._masks = np.array(game.get_avail_actions(), bool)
        self._alive = ~self._masks[:, 0]  # only the dead may do nothing
        found = self._seen.shape, self._world.shape, self._masks.shape
        if found != (needed := ((spec.n_agents, spec.observation_sizes[0]), (spec.state_size,), spec.full_masks.shape)):
            raise ConfigError(f"the installed package gives {spec.name} the shapes {found}, but its spec has {needed}")

    def _observations(self) -> np.ndarray:
        return self._seen

    def _state(self) -> np.ndarray:
        return self._world.copy()

    def close(self) -> None:
        if self._game is not None:
            self._game.close()
        self._game, self.agents = None, []

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_game": None, "agents": []}


def mark_launched(game: Any) -> None:
    """Until an episode has ended, each reset of a StarCraft2Env would launch one more game, and shrink the rewards."""
    game._episode_count = max(game._episode_count, 1)


def _import_package(package: str) -> ModuleType:
    other = {"smac": "smacv2", "smacv2": "smac"}[package]
    if f"{other}.env" in sys.modules:
        raise ConfigError(f"{other} is loaded, and {package} registers the same maps: use each in a process of its own")
    try:
        return import_module(f"{package}.env")
    except ImportError as error:
        raise MissingDependencyError(
            f"this needs StarCraft II and oxwhirl's {package}, which is not on PyPI: "
            f"pip install 'git+https://github.com/oxwhirl/{package}.git' 'protobuf<3.21', and see docs/simulators.md. "
            f"{WITHOUT_THE_GAME}"
        ) from error


def _build(scenario: Scenario, seed: int) -> Any:
    package = _import_package(scenario.package)
    shared = {"seed": seed, "reward_sparse": scenario.sparse, "reward_scale": False, "continuing_episode": True}
    if scenario.teams is None:
        return package.StarCraft2Env(map_name=scenario.map, **shared)
    units, shares, never_alone = RACES[scenario.map]
    capabilities = {
        "n_units": scenario.teams[0],
        "n_enemies": scenario.teams[1],
        "team_gen": {
            "dist_type": "weighted_teams",
            "unit_types": list(units),
            "weights": list(shares),
            "exception_unit_types": list(never_alone),
            "observe": True,
        },
        "start_positions": {"dist_type": "surrounded_and_reflect", "p": 0.5, "map_x": 32, "map_y": 32},
    }
    official = {"obs_own_pos": True, "use_unit_ranges": True, "min_attack_range": 2, "conic_fov": False}
    return package.StarCraftCapabilityEnvWrapper(
        map_name=f"10gen_{scenario.map}", capability_config=capabilities, **official, **shared
    )


def _reset(game: Any, seed: int) -> None:
    """SMACv2 draws teams and places from generators that no seed reaches."""
    rng = np.random.default_rng(seed)
    for distribution in _distributions(getattr(game, "env_key_to_distribution_map", {})):
        distribution.rng = rng
    with _seeded_random(seed):
        game.reset()


@contextmanager
def _seeded_random(seed: int) -> Iterator[None]:
    """SMACv2 shuffles its teams with the `random` module, and also who sights an enemy first."""
    callers = random.getstate()
    random.seed(seed)
    try:
        yield
    finally:
        random.setstate(callers)


def _distributions(holder: dict[str, Any]) -> Iterator[Any]:
    for part in holder.values():
        if hasattr(part, "generate"):
            yield part
            yield from _distributions(vars(part))
