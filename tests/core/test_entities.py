from dataclasses import replace

import numpy as np
from gymnasium import spaces

from marl_wm_envs import Layout, Slot, TaskSpec
from marl_wm_envs.core.entities import Entity, aimed_entities, observed_entities, state_entities
from marl_wm_envs.core.rendering import PALETTE, Renderer
from marl_wm_envs.tasks.registry import task_spec
from toys import box

AGENTS = ["a", "b"]
PLAIN = TaskSpec(
    AGENTS,
    dict.fromkeys(AGENTS, box(-9, 9, 5)),
    dict.fromkeys(AGENTS, spaces.Discrete(2)),
    box(-9, 9, 10),
    horizon=5,
    state_is_observations=True,
)
SHELF = Slot("shelf", "shelf", "x y load", relative=True)
WAREHOUSE = replace(PLAIN, layout=Layout({a: [Slot(a, "robot", "x y"), SHELF] for a in AGENTS}, presence="load"))


def test_without_a_layout_each_agent_is_an_entity_and_equal_spaces_are_one_kind():
    a, b = state_entities(PLAIN)
    assert (a.name, b.name, list(b.columns.values()), b.position) == ("a", "b", [5, 6, 7, 8, 9], ())
    assert a.kind == b.kind
    a, b = state_entities(replace(PLAIN, action_spaces={"a": spaces.Discrete(2), "b": spaces.Discrete(3)}))
    assert a.kind != b.kind


def test_a_state_without_slots_is_one_more_entity_before_the_observations_columns():
    entities = state_entities(replace(PLAIN, state_space=box(0, 1, 2), state_is_observations=False))
    assert [list(e.columns.values()) for e in entities] == [[2, 3, 4, 5, 6], [7, 8, 9, 10, 11], [0, 1]]


def test_a_relative_position_is_measured_from_the_observer():
    assert observed_entities(WAREHOUSE, "b", offset=5) == [
        Entity("b", "robot", {"x": 5, "y": 6}, position=(5, 6)),
        Entity("shelf", "shelf", {"x": 7, "y": 8, "load": 9}, position=(7, 8), origin=(5, 6), presence=9),
    ]


def test_an_entity_seen_by_two_observers_is_one_entity_with_both_views():
    *_, shelf = entities = state_entities(WAREHOUSE)
    assert [entity.name for entity in entities] == ["a", "b", "shelf"]
    assert list(shelf.columns.values()) == [2, 3, 4, 7, 8, 9] and (shelf.position, shelf.origin) == ((2, 3), (0, 1))


def test_columns_of_no_entity_go_to_their_observer():
    layout = Layout({a: [Slot(a, "robot", "x y"), Slot(None, "clock", "h m s")] for a in AGENTS})
    assert [list(e.columns.values()) for e in state_entities(replace(PLAIN, layout=layout))] == [
        [0, 1, 2, 3, 4],
        [5, 6, 7, 8, 9],
    ]


def test_slots_with_one_name_join_and_attacks_aim_at_enemies():
    spec = task_spec("smac/3m")
    own, *others = entities = observed_entities(spec, "agent_1")
    assert own.columns == {"north": 0, "south": 1, "east": 2, "west": 3, "health": 29} and own.at_origin
    assert [entity.name for entity in others] == ["enemy_0", "enemy_1", "enemy_2", "agent_0", "agent_2"]
    assert aimed_entities(spec, "agent_1", entities) == {6: 1, 7: 2, 8: 3}
    assert aimed_entities(spec, "agent_1", state_entities(spec)) == {6: 3, 7: 4, 8: 5}


def test_entities_are_drawn_where_they_stand_and_only_while_present():
    # The examples span 0 to 10, so the view spans -1.5 to 11.5: 0, 5 and 10 fall on pixels 29, 127 and 226.
    renderer = Renderer(WAREHOUSE, np.array([[0, 0, 0, 0, 1, 10, 10, 0, 0, 1]], float))
    vector = np.array([10, 0, -5, 5, 1, 0, 10, 5, -5, 1], float)
    picture = renderer.draw(vector)
    assert [picture[at].tolist() for at in [(29, 226), (226, 29), (127, 127)]] == PALETTE[[0, 0, 1]].tolist()
    vector[4] = 0
    assert renderer.draw(vector)[127, 127].tolist() == picture[0, 0].tolist() == [245] * 3


def test_without_positions_each_feature_is_a_bar():
    picture = Renderer(PLAIN, np.outer([0, 10], np.ones(10))).draw(np.array([0.0] * 5 + [10.0] * 5))
    heights = (picture == PALETTE[0]).all(-1).sum(0)
    assert (heights[0], heights[-1]) == (29, 226)
