"""The unmodified smacv2 package, with a fake in place of the game. docs/simulators.md says how to install it."""

from importlib.util import find_spec
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest

from conformance import check_conformance, check_pickling, shortened
from marl_wm_envs import make, record
from marl_wm_envs.core.entities import observed_entities, state_entities

pytestmark = pytest.mark.skipif(find_spec("smacv2") is None, reason="smacv2 is not on PyPI, and is not installed")
ATTACK = 23


class FakeGame:
    """Units walk where they are sent, an attack takes 40 health, and an enemy hits whoever is nearest if close."""

    def __init__(self):
        from s2clientprotocol import sc2api_pb2

        self.protocol, self.units, self.tags, self.controller = sc2api_pb2, {}, count(1), self
        self.create_game = self.join_game = self.close = self.step = lambda *_: None

    def game_info(self):
        info = self.protocol.ResponseGameInfo()
        raw = info.start_raw
        raw.map_size.x = raw.map_size.y = raw.playable_area.p1.x = raw.playable_area.p1.y = 32
        raw.pathing_grid.bits_per_pixel, raw.pathing_grid.data = 1, b"\xff" * 128
        raw.terrain_height.data = bytes(1024)
        return info

    def data(self):
        return SimpleNamespace(units=range(2000))

    def debug(self, commands):
        from s2clientprotocol.raw_pb2 import Unit

        for command in commands:
            for tag in command.kill_unit.tag:
                self.units.pop(tag, None)
            if (new := command.create_unit).quantity:
                tag, health = next(self.tags), 50 + new.unit_type % 7 * 10
                self.units[tag] = Unit(
                    tag=tag, unit_type=new.unit_type, owner=new.owner, health=health, health_max=health
                )
                self.units[tag].pos.x, self.units[tag].pos.y = new.pos.x, new.pos.y

    def actions(self, request):
        for order in (action.action_raw.unit_command for action in request.actions):
            if order.HasField("target_world_space_pos"):
                unit, goal = self.units[order.unit_tags[0]], order.target_world_space_pos
                unit.pos.x, unit.pos.y = goal.x, goal.y
            elif order.ability_id == ATTACK:
                self.units[order.target_unit_tag].health -= 40
        allies = [unit for unit in self.units.values() if unit.owner == 1]
        for enemy in (unit for unit in self.units.values() if unit.owner == 2):
            gaps = [complex(ally.pos.x - enemy.pos.x, ally.pos.y - enemy.pos.y) for ally in allies]
            nearest = np.argmin(np.abs(gaps))
            if abs(gaps[nearest]) > 1.5:
                stride = gaps[nearest] / abs(gaps[nearest])
                enemy.pos.x, enemy.pos.y = enemy.pos.x + stride.real, enemy.pos.y + stride.imag
            else:
                allies[nearest].health -= 15
        self.units = {tag: unit for tag, unit in self.units.items() if unit.health > 0}

    def observe(self):
        seen = self.protocol.ResponseObservation()
        seen.observation.raw_data.units.extend(self.units.values())
        return seen


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    from smacv2.env.starcraft2 import starcraft2

    games = []
    config = SimpleNamespace(
        version=None, map_data=lambda _: b"", start=lambda **_: games.append(FakeGame()) or games[-1]
    )
    monkeypatch.setattr(starcraft2.run_configs, "get", lambda version: config)
    return games


def attack(observations, infos):
    legal = {agent: np.flatnonzero(infos[agent]["action_mask"]) for agent in observations}
    return {agent: actions[-1] if actions[-1] > 5 else 1 for agent, actions in legal.items()}


@pytest.mark.parametrize("name", ["protoss_5_vs_5", "terran_3_vs_4", "zerg_3_vs_3-sparse"])
def test_it_conforms(name):
    check_conformance(shortened(f"smacv2/{name}", 10), skip=[check_pickling])


@pytest.mark.parametrize("race", ["protoss", "terran", "zerg"])
def test_whole_episodes_read_as_the_layout_says(race, launches):
    data = record(make(f"smacv2/{race}_5_vs_5"), attack, episodes=12)
    world = {entity.name: entity.columns for entity in state_entities(data.spec)}
    own, *others = observed_entities(data.spec, "agent_2")
    seen, states = data.observations[data.alive[:, 2], 2], data.states[data.alive[:, 2]]
    np.testing.assert_allclose(seen[:, own.columns["map_x"]] - 0.5, states[:, world["agent_2"]["x"]], atol=1e-6)
    for entity in (own, *others):
        shown = seen[:, entity.columns["health"]] > 0
        for feature in ("health", "type_0", "type_1", "type_2"):
            assert np.array_equal(seen[shown, entity.columns[feature]], states[shown, world[entity.name][feature]])
    final = data.states[data.first_frames + data.lengths]
    routed = ~final[:, [world[f"enemy_{index}"]["health"] for index in range(5)]].any(1)
    won = routed & final[:, [world[agent]["health"] for agent in data.spec.agents]].any(1)
    assert won.any() and data.returns[won] == pytest.approx(20, abs=1e-4) and len(launches) == 1
