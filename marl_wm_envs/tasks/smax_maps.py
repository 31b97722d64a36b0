"""SMAX's battles and their specs. Nothing here needs JAX."""

import re
from dataclasses import dataclass

from gymnasium import spaces

from marl_wm_envs.core.errors import ConfigError
from marl_wm_envs.core.extras import installed_version
from marl_wm_envs.core.layout import Layout, Slot
from marl_wm_envs.core.spaces import unbounded
from marl_wm_envs.core.spec import TaskSpec, default_agents
from marl_wm_envs.tasks.options import Settings, option

UNITS = ("marine", "marauder", "stalker", "zealot", "zergling", "hydralisk")
LETTERS = {"m": 0, "s": 2, "z": 3, "h": 5}
RACES = {"terran": (0, 1), "protoss": (2, 3), "zerg": (4, 5)}
ARMY = rf"(?:\d+[{''.join(LETTERS)}])+"
MAP_PATTERN = rf"{ARMY}(?:_vs_{ARMY})?|(?:{'|'.join(RACES)})_\d+_vs_\d+"
MOST_UNITS = 30
MAP_SIDE = 32
UNAIMED_ACTIONS = 5  # north, east, south, west and stop
STOP = 4
TYPES = " ".join(UNITS)
UNIT_FEATURES = f"health x y move_x move_y target cooldown {TYPES}"
# Not named x and y, because it is in other units than the offsets of the others.
OWN_FEATURES = f"health map_x map_y cooldown {TYPES}"


@dataclass(frozen=True)
class Battle(Settings):
    """`map` is one army for both sides, such as 2s3z, two armies, or a race and the sizes of its random teams."""

    map: str
    sparse: bool = option(False, bool)

    def __post_init__(self) -> None:
        if not all(1 <= size <= MOST_UNITS for size in self.sizes):
            raise ConfigError(f"SMAX takes 1 to {MOST_UNITS} units a side, not {self.sizes}")

    @property
    def stem(self) -> str:
        return f"smax/{self.map}"

    @property
    def race(self) -> str | None:
        return first if (first := self.map.partition("_")[0]) in RACES else None

    @property
    def armies(self) -> list[list[tuple[int, int]]]:
        """For allies and enemies, (count, unit type) pairs. A race's first type stands for its random units."""
        if self.race:
            return [[(int(count), RACES[self.race][0])] for count in re.findall(r"\d+", self.map)]
        sides = (self.map.split("_vs_") * 2)[:2]
        return [[(int(count), LETTERS[unit]) for count, unit in re.findall(r"(\d+)(\D)", side)] for side in sides]

    @property
    def sizes(self) -> tuple[int, int]:
        allies, enemies = (sum(count for count, _ in army) for army in self.armies)
        return allies, enemies


def smax_spec(battle: Battle) -> TaskSpec:
    n_allies, n_enemies = battle.sizes
    agents, enemies = default_agents(n_allies), [f"enemy_{index}" for index in range(n_enemies)]
    observations = {
        agent: [
            *(Slot(other, "ally", UNIT_FEATURES, relative=True) for other in agents if other != agent),
            *(Slot(name, "enemy", UNIT_FEATURES, relative=True) for name in enemies),
            Slot(agent, "self", OWN_FEATURES),
        ]
        for agent in agents
    }
    state = [*(Slot(a, "agent", UNIT_FEATURES) for a in agents), *(Slot(e, "enemy", UNIT_FEATURES) for e in enemies)]
    targets = {agent: dict(enumerate(enemies, UNAIMED_ACTIONS)) for agent in agents}
    return TaskSpec(
        agents,
        {agent: unbounded(sum(len(slot.features) for slot in observations[agent])) for agent in agents},
        dict.fromkeys(agents, spaces.Discrete(UNAIMED_ACTIONS + n_enemies)),
        unbounded(sum(len(slot.features) for slot in state)),
        horizon=100,
        layout=Layout(observations, state, presence="health", targets=targets),
        name=battle.name,
        simulator="jaxmarl",
        simulator_version=installed_version("jaxmarl"),
    )
