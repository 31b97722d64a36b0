"""Specs of the StarCraft Multi-Agent Challenge's maps, so that their logs load without the game."""

from typing import NamedTuple

from gymnasium import spaces

from marl_wm_envs.core.layout import Layout, Slot
from marl_wm_envs.core.spaces import unbounded
from marl_wm_envs.core.spec import TaskSpec, default_agents

UNAIMED_ACTIONS = 6  # no-op, stop and four moves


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
    "3s_vs_5z": Map(3, 5, 250, True, True),
    "2c_vs_64zg": Map(2, 64, 400, ally_shields=True),
    "6h_vs_8z": Map(6, 8, 150, enemy_shields=True),
    "corridor": Map(6, 24, 400, ally_shields=True),
}


def smac_spec(map_name: str) -> TaskSpec:
    battle = MAPS[map_name]
    agents, enemies = default_agents(battle.allies), [f"enemy_{index}" for index in range(battle.enemies)]
    n_actions = UNAIMED_ACTIONS + battle.enemies
    types = "".join(f" type_{index}" for index in range(battle.unit_types))
    ally, enemy = " shield" * battle.ally_shields + types, " shield" * battle.enemy_shields + types
    observations = {
        agent: [
            Slot(agent, "self", "north south east west"),
            *(Slot(name, "enemy", "attackable distance x y health" + enemy, relative=True) for name in enemies),
            *(Slot(a, "ally", "visible distance x y health" + ally, relative=True) for a in agents if a != agent),
            Slot(agent, "self", "health" + ally),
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
        name=f"smac/{map_name}",
        simulator="smac",
    )
