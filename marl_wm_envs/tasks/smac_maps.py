"""Specs of SMAC's maps and SMACv2's scenarios, so that their logs load without the game."""

from dataclasses import dataclass
from typing import NamedTuple

from gymnasium import spaces

from marl_wm_envs.core.errors import ConfigError
from marl_wm_envs.core.extras import installed_version
from marl_wm_envs.core.layout import Layout, Slot
from marl_wm_envs.core.spaces import unbounded
from marl_wm_envs.core.spec import TaskSpec, default_agents
from marl_wm_envs.tasks.options import Settings, option

UNAIMED_ACTIONS = 6  # no-op, stop and four moves
MOST_UNITS = 30


class Map(NamedTuple):
    allies: int
    enemies: int
    limit: int
    ally_shields: bool = False
    enemy_shields: bool = False
    unit_types: int = 0


MAPS = {
    "3m": Map(3, 3, 60),
    "8m": Map(8, 8, 120),
    "25m": Map(25, 25, 150),
    "5m_vs_6m": Map(5, 6, 70),
    "8m_vs_9m": Map(8, 9, 120),
    "10m_vs_11m": Map(10, 11, 150),
    "27m_vs_30m": Map(27, 30, 180),
    "2s3z": Map(5, 5, 120, True, True, 2),
    "3s5z": Map(8, 8, 150, True, True, 2),
    "3s5z_vs_3s6z": Map(8, 9, 170, True, True, 2),
    "1c3s5z": Map(9, 9, 180, True, True, 3),
    "3s_vs_3z": Map(3, 3, 150, True, True),
    "3s_vs_4z": Map(3, 4, 200, True, True),
    "3s_vs_5z": Map(3, 5, 250, True, True),
    "2c_vs_64zg": Map(2, 64, 400, ally_shields=True),
    "6h_vs_8z": Map(6, 8, 150, enemy_shields=True),
    "corridor": Map(6, 24, 400, ally_shields=True),
    "MMM": Map(10, 10, 150, unit_types=3),
    "MMM2": Map(10, 12, 180, unit_types=3),
    "2m_vs_1z": Map(2, 1, 150, enemy_shields=True),
    "2s_vs_1sc": Map(2, 1, 300, ally_shields=True),
    "so_many_baneling": Map(7, 32, 100, ally_shields=True),
    "bane_vs_bane": Map(24, 24, 200, unit_types=2),
}


@dataclass(frozen=True)
class Scenario(Settings):
    """A classic `map`, or one of SMACv2's races with the teams' sizes."""

    map: str
    teams: tuple[int, int] | None = None
    sparse: bool = option(False, bool)

    def __post_init__(self) -> None:
        if self.teams and not 1 <= self.teams[0] <= self.teams[1] <= MOST_UNITS:
            raise ConfigError(f"SMACv2 takes at least as many enemies as allies, and 1 to {MOST_UNITS} of each")

    @property
    def package(self) -> str:
        return "smacv2" if self.teams else "smac"

    @property
    def stem(self) -> str:
        return f"smacv2/{self.map}_{self.teams[0]}_vs_{self.teams[1]}" if self.teams else f"smac/{self.map}"

    @property
    def sizes(self) -> Map:
        shields = self.map == "protoss"
        return Map(*self.teams, 200, shields, shields, 3) if self.teams else MAPS[self.map]


def smac_spec(scenario: Scenario) -> TaskSpec:
    battle = scenario.sizes
    agents, enemies = default_agents(battle.allies), [f"enemy_{index}" for index in range(battle.enemies)]
    n_actions = UNAIMED_ACTIONS + battle.enemies
    types = "".join(f" type_{index}" for index in range(battle.unit_types))
    ally, enemy = " shield" * battle.ally_shields + types, " shield" * battle.enemy_shields + types
    # Not named x and y, because it is in other units than the offsets of the others.
    own = " shield" * battle.ally_shields + " map_x map_y" * bool(scenario.teams) + types
    observations = {
        agent: [
            Slot(agent, "self", "north south east west"),
            *(Slot(name, "enemy", "attackable distance x y health" + enemy, relative=True) for name in enemies),
            *(Slot(a, "ally", "visible distance x y health" + ally, relative=True) for a in agents if a != agent),
            Slot(agent, "self", "health" + own),
        ]
        for agent in agents
    }
    state = [
        *(Slot(agent, "agent", "health cooldown x y" + ally) for agent in agents),
        *(Slot(name, "enemy", "health x y" + enemy) for name in enemies),
        *(Slot(agent, "agent", [f"last_action_{index}" for index in range(n_actions)]) for agent in agents),
    ]
    targets = {agent: dict(enumerate(enemies, UNAIMED_ACTIONS)) for agent in agents}
    return TaskSpec(
        agents,
        {agent: unbounded(sum(len(slot.features) for slot in observations[agent])) for agent in agents},
        dict.fromkeys(agents, spaces.Discrete(n_actions)),
        unbounded(sum(len(slot.features) for slot in state)),
        horizon=battle.limit,
        layout=Layout(observations, state, presence="health", targets=targets),
        name=scenario.name,
        simulator=scenario.package,
        simulator_version=installed_version(scenario.package),
    )
