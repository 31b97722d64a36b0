import json
from dataclasses import replace

import numpy as np
import pytest
from gymnasium import spaces

from marl_wm_envs import ConfigError, Layout, Slot, SpaceError, TaskSpec
from marl_wm_envs.core.spec import joined_state_space, padded
from marl_wm_envs.tasks.registry import task_spec
from toys import box

SPEC = TaskSpec(
    ["a", "b"],
    {"a": box(1, 2, 3), "b": box(-4, -3, 1)},
    {"a": spaces.Discrete(3, start=1), "b": box(-1, 1, 2)},
    box(0, 1, 2),
    horizon=5,
)
SLOTS = {"a": [Slot("a", "self", "x y load")], "b": [Slot("b", "self", "load")]}


def through_json(spec):
    return TaskSpec.from_dict(json.loads(json.dumps(spec.to_dict())))


def test_agents_that_differ_are_padded():
    assert (SPEC.observation_sizes, SPEC.action_counts, SPEC.action_sizes) == ((3, 1), (3, 0), (1, 2))
    assert (SPEC.action_shape, SPEC.action_dtype) == ((2, 2), np.float32)
    assert SPEC.action_bounds.tolist() == [[[1, 0], [-1, -1]], [[3, 0], [1, 1]]]
    assert SPEC.full_masks.tolist() == [[True] * 3, [False] * 3]
    assert SPEC.join(np.array([[1, 2, 3], [4, 0, 0]])).tolist() == [1, 2, 3, 4]


def test_padding_keeps_the_fractions_of_an_agent_after_an_integer_one():
    assert padded([np.array([[1]]), np.array([[0.5, 0.25]])]).tolist() == [[[1, 0], [0.5, 0.25]]]


def test_a_joined_state_has_room_for_the_zeros_of_absent_agents():
    space = joined_state_space(list(SPEC.observation_spaces.values()))
    assert space.low.tolist() == [0, 0, 0, -4] and space.high.tolist() == [2, 2, 2, 0]


@pytest.mark.parametrize("name", ["lbf/8x8-2p-2f-coop", "cn/3", "smac/2s3z"])
def test_a_built_in_spec_survives_json(name):
    assert through_json(task_spec(name)) == task_spec(name)


def test_integer_agent_names_survive_json_with_a_layout():
    slots = {agent: [Slot(agent, "self", "x"), Slot(1 - agent, "ally", "x")] for agent in (0, 1)}
    layout = Layout(slots, position="x", targets={0: {1: 1}})
    spec = TaskSpec(
        [0, 1], dict.fromkeys(slots, box(0, 1, 2)), dict.fromkeys(slots, spaces.Discrete(2)), box(0, 1, 1), 3
    )
    spec = replace(spec, layout=layout)
    assert through_json(spec) == spec


@pytest.mark.parametrize(
    ("change", "error", "cause"),
    [
        ({"horizon": 0}, ConfigError, "horizon must be a whole number of at least 1"),
        ({"agents": []}, ConfigError, "1 to 128 agents"),
        ({"agents": ["a", "a"]}, ConfigError, "distinct names"),
        ({"agents": ["a", "c"]}, SpaceError, "c lacks an observation space"),
        ({"state_space": spaces.Box(0, 1, (16, 16, 3))}, SpaceError, "the state .* images"),
        ({"state_is_observations": True}, ConfigError, "2 features cannot be the observations, which have 4"),
        ({"layout": SLOTS}, ConfigError, "must be a Layout, not dict"),
        ({"layout": Layout({"a": SLOTS["a"]})}, ConfigError, r"describes the agents \['a'\]"),
        ({"layout": Layout(SLOTS | {"b": SLOTS["a"]})}, ConfigError, "3 columns of the observation of b, which has 1"),
        ({"layout": Layout(SLOTS, state=SLOTS["a"])}, ConfigError, "3 columns of the state, which has 2"),
        ({"layout": Layout(SLOTS, targets={"a": {3: "b"}})}, ConfigError, "aims an action that a"),
    ],
)
def test_a_wrong_spec_is_refused(change, error, cause):
    with pytest.raises(error, match=cause):
        replace(SPEC, **change)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"observations": {"a": [("a", "self", "x y")]}}, "made of Slot"),
        ({"observations": {"a": [Slot("a", "self", "x"), Slot("a", "self", "x")]}}, "twice"),
        ({"position": "row column"}, r"position names .*\['column', 'row'\]"),
        ({"presence": "health"}, "presence names .*health"),
        ({"targets": {"a": {0: "shelf"}}}, "unknown entities.*shelf"),
    ],
)
def test_a_wrong_layout_is_refused(change, cause):
    with pytest.raises(ConfigError, match=cause):
        Layout(**{"observations": SLOTS} | change)


def test_features_are_a_string_or_a_sequence():
    assert Slot("a", "self", "x, y load") == Slot("a", "self", ["x", "y", "load"])
